"""The innermost loop of every product: a small tile of sums that stays in vector registers."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial

from fusile.backends.cpu.access import pick
from fusile.backends.cpu.emit import Emitter, Val
from fusile.dialects.types import DType

Factor = Callable[[Val, int], Val]
"""From a step along the inner axis, and a row or column of the tile, to a scalar or a register of an operand."""


def zeros(emit: Emitter, dtype: DType, count: int) -> list[Val]:
    return [emit.constant(0, dtype, emit.target.vector_bytes // dtype.itemsize)] * count


def multiply_add(sums: Sequence[Val], width: int, step: Val, left: Factor, right: Factor) -> list[Val]:
    """One step, for sums in rows of `width`. It needs a register for each column and one more, beside theirs."""
    emit, lanes = step.emit, sums[0].lanes
    columns, after = [emit.splat(right(step, number), lanes) for number in range(width)], []
    for start in range(0, len(sums), width):
        factor = emit.splat(left(step, start // width), lanes)
        after += [emit.fma(factor, column, before) for column, before in zip(columns, sums[start:])]
    return after


def accumulate(
    sums: Sequence[Val],
    width: int,
    steps: int | Val,
    left: Factor,
    right: Factor,
    unroll: int = 1,
    meanwhile: Sequence[Callable[[Val], None]] = (),
) -> list[Val]:
    """All the steps, `unroll` to a turn, which is a power of two. Each of `meanwhile` gets a whole turn's first."""
    emit = sums[0].emit

    def turn(count: int, step: Val, *now: Val) -> Sequence[Val]:
        after: Sequence[Val] = now
        for task in meanwhile if count == unroll else ():
            task(step)
        for number in range(count):
            after = multiply_add(after, width, step + number if number else step, left, right)
        return after

    edge = steps & -unroll if unroll > 1 else steps
    if not isinstance(edge, int) or edge:
        sums = emit.long_loop(edge, unroll, sums, partial(turn, unroll))
    is_done = edge is steps or isinstance(steps, int) and edge == steps
    return list(sums) if is_done else emit.loop(edge, steps, 1, sums, partial(turn, 1))


def keep(places: Sequence[Val], sums: Sequence[Val], is_first: Val) -> None:
    """Store a tile's sums over one slab, or after the first add them."""
    emit = is_first.emit

    def store(add: bool) -> None:
        for place, value in zip(places, sums):
            emit.store(place, emit.load(place, value.dtype, value.lanes) + value if add else value)

    emit.branch(is_first, lambda: store(add=False), lambda: store(add=True))


def totals(registers: Sequence[Val]) -> Val:
    """A lane for each register, with the sum of that register's lanes."""
    emit, count = registers[0].emit, len(registers)
    width = 1 << (count - 1).bit_length()
    parts = [pick(register, range(register.lanes), max(width, register.lanes)) for register in registers]
    while (half := parts[0].lanes // 2) >= width:
        parts = [pick(x, range(half), half) + pick(x, range(half, 2 * half), half) for x in parts]
    parts += parts[-1:] * (width - count)
    evens, odds = range(0, 2 * width, 2), range(1, 2 * width, 2)
    while len(parts) > 1:
        parts = [emit.shuffle(a, b, evens) + emit.shuffle(a, b, odds) for a, b in zip(parts[::2], parts[1::2])]
    return pick(parts[0], range(count), count)

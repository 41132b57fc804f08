"""A chain's products. Each multiplies a panel by a matrix whose elements are broadcast, so it needs no packing."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

from mlir import ir

from fusile.backends.cpu.access import pick
from fusile.backends.cpu.blocks import Span
from fusile.backends.cpu.chains.panels import Axis, Panels, Place
from fusile.backends.cpu.chains.tile import Tile
from fusile.backends.cpu.emit import Val
from fusile.backends.cpu.indices import smaller
from fusile.backends.cpu.loops import sweep
from fusile.dialects.reading import Op
from fusile.dialects.sizes import ceil_divide, coefficient_of, symbols_of
from fusile.passes.tiling.chains.schedules import register_rows
from fusile.passes.tiling.schedule import crowds_cache

_FEW_SUMS = 12
"""With no more vectors than this in a register tile, the loop costs enough to take two steps a turn."""


class Matrix(NamedTuple):
    pointer: Val
    """To its first element in the tile."""
    strides: dict[str, int | Val]
    location: ir.Location


def stream(tile: Tile, at: Place, dot: Op) -> Matrix:
    """A dot's right operand for one block of keys: where it lies if it can be, or else computed into scratch memory."""
    emit, value, dtype, summed = tile.emit, dot.operands[1], dot.type.dtype, dot.attributes["axis"]
    keys, other = tile.axes[tile.key], tile.axes[tile.other_axis(dot.result) or "" if summed == tile.key else summed]
    ops = tile.formulas.cone([value])
    if len(ops) == 1 and ops[0].name == "load" and not ops[0].attributes["guards"]:
        (buffer, *variables), offset = ops[0].operands, ops[0].attributes["offset"]
        slopes = {name: x for name in (keys.name, other.name) if (x := coefficient_of(offset, name)) is not None}
        is_regular = len(slopes) == 2 and symbols_of(*slopes.values()).issubset(at.scope.symbols)
        if is_regular and not crowds_cache(slopes[summed], dtype):
            corner = at.along(keys, Span(0)).along(other, Span(0)).scope.position(variables, {}).first(offset)
            strides = {name: tile.size(slope) for name, slope in slopes.items()}
            return Matrix(emit.address(at.scope.values[buffer], corner, dtype), strides, dot.location)

    offsets = [op.attributes["offset"] for op in ops if op.name == "load"]
    is_transposed = offsets and all(coefficient_of(offset, keys.name) in (0, 1) for offset in offsets)
    slow, fast = (other, keys) if is_transposed else (keys, other)
    lanes = emit.target.vector_bytes // dtype.itemsize
    length = ceil_divide(fast.most, lanes) * lanes
    length += lanes * crowds_cache(length, dtype)
    pointer, pitch = tile.memory((dot, "stream"), slow.most * length, dtype), tile.size(length)

    def line(step: Val) -> None:
        def vector(span: Span, _: object) -> None:
            part = tile.formulas.compute(at.along(slow, Span(step)).along(fast, span), [value])[0].at({})
            emit.store(
                emit.address(pointer, step * pitch + span.start, dtype), pick(part, range(part.lanes), span.size)
            )

        sweep(emit, 0, fast.length, lanes, True, fast.ragged(lanes), [], vector)

    emit.loop(0, slow.length, 1, [], line)
    return Matrix(pointer, {slow.name: pitch, fast.name: 1}, dot.location)


def multiply(
    tile: Tile,
    at: Place,
    matrix: Matrix,
    panels: Panels,
    kept: Axis,
    summed: Axis,
    finish: Callable[[Place, Val], None],
    ahead: Callable[[int | Val], None] = lambda _: None,
) -> None:
    """Sum `matrix[kept, summed] * panels[summed]` in register tiles, and hand each step of `kept` to `finish`.

    `ahead` is told where each whole register tile starts.
    """
    emit, dtype, width, corner = tile.emit, panels.dtype, panels.width, panels.address(at)
    pitch, stride = matrix.strides[kept.name], matrix.strides[summed.name]
    height = register_rows(emit.target, width * dtype.itemsize, kept.length if isinstance(kept.length, int) else None)

    def register_tile(first: int | Val, lines: Sequence[int | Val], unrolled: int) -> list[Val]:
        emit.location = matrix.location
        start = emit.address(matrix.pointer, first * pitch, dtype)
        pointers = [emit.address(start, line * pitch, dtype) for line in lines]

        def multiply_add(span: Span, sums: Sequence[Val]) -> Sequence[Val]:
            vectors = emit.address(corner, span.start * width, dtype)
            factors = [emit.address(pointer, span.start * stride, dtype) for pointer in pointers]
            for step in range(span.size):
                vector, offset = emit.load(emit.address(vectors, step * width, dtype), dtype, width), step * stride
                sums = [
                    emit.fma(emit.load(emit.address(factor, offset, dtype), dtype), vector, total)
                    for factor, total in zip(factors, sums)
                ]
            return sums

        zeros = [emit.constant(0, dtype, width)] * len(lines)
        return sweep(emit, 0, summed.length, unrolled, False, summed.ragged(unrolled), zeros, multiply_add)

    def hand_on(first: int | Val, sums: Sequence[Val]) -> None:
        for number, total in enumerate(sums):
            finish(at.along(kept, Span(first + number)), total)

    def whole(first: Val) -> None:
        ahead(first)
        is_small = height * width * dtype.itemsize <= _FEW_SUMS * emit.target.vector_bytes
        hand_on(first, register_tile(first, range(height), 2 if is_small else 1))

    def ragged(count: Val) -> None:
        """The tile repeats its last line, and drops those sums."""
        for number, total in enumerate(register_tile(edge, [smaller(count - 1, n) for n in range(height - 1)], 1)):
            emit.branch(count > number, functools.partial(hand_on, edge + number, [total]))

    rest = kept.length % height
    edge = kept.length - rest
    emit.loop(0, edge, height, [], whole)
    if isinstance(rest, Val):
        emit.branch(rest > 0, functools.partial(ragged, rest))
    elif rest:
        hand_on(edge, register_tile(edge, range(rest), 1))

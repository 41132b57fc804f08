"""Offsets that repeat along a loop, as those of packed numbers and of their blocks' scales do.

`k // 32` is hard to put across vector lanes. With the loop unrolled over 32 steps, it is one number.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence

from fusile.dialects.sizes import Call, Size, coefficient_of, evaluate, remembered, symbol, symbols_of, terms_of, total
from fusile.dialects.types import DType

_LONGEST_PERIOD = 256


@remembered
def _moving_part(size: Size, name: str) -> Size | None:
    """The terms that change with `name`, unless one of them has another symbol too."""
    terms = [(atoms, factor) for atoms, factor in terms_of(size) if name in symbols_of(*map(symbol, atoms))]
    if any(len(atoms) > 1 or symbols_of(symbol(atoms[0])) != {name} for atoms, _ in terms):
        return None
    return total(symbol(atom) * factor for (atom,), factor in terms)


def _period_of(sizes: Iterable[Size], name: str) -> int | None:
    """So many steps along `name` add a constant to each of `sizes`. None if no short period does."""
    period = 1
    for size in sizes:
        if (part := _moving_part(size, name)) is None:
            return None
        for call in (atom for atoms, _ in terms_of(part) for atom in atoms if isinstance(atom, Call)):
            slope = coefficient_of(call.left, name)
            if call.function != "//" or not isinstance(call.right, int) or not isinstance(slope, int):
                return None
            period = math.lcm(period, call.right // math.gcd(call.right, slope))
    return period if period <= _LONGEST_PERIOD else None


def decoding_turn(
    loads: Sequence[tuple[Size, DType]], sizes: Iterable[Size], name: str, extent: Size, dtype: DType, lanes: int
) -> int | None:
    """For an operand of `dtype` that is made from narrower numbers along `name`, how many steps to unroll.

    They are whole periods and whole vectors, and divide `extent`. `loads` are offsets with their dtypes, and `sizes`
    are all its expressions.
    """
    if dtype.kind != "f" or not isinstance(extent, int):
        return None
    if not any(x.itemsize < dtype.itemsize and name in symbols_of(at) for at, x in loads):
        return None
    period = _period_of(sizes, name)
    if period is None or not all(0 <= advance(at, name, period) <= 2 * period for at, _ in loads):
        return None
    turns = (math.lcm(period, vectors * lanes) for vectors in (8, 4, 2, 1))
    return next((turn for turn in turns if extent % turn == 0 and turn <= _LONGEST_PERIOD), None)


@remembered
def advance(size: Size, name: str, steps: int) -> int:
    """What the first `steps` along `name` add to a size that has a period."""
    part = _moving_part(size, name)
    assert part is not None
    return evaluate(part, {name: steps}) - evaluate(part, {name: 0})

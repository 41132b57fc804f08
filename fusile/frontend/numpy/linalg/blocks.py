"""How a factorisation is cut up.

A loop's arrays have fixed shapes, so each turn works on all of a matrix though it needs only what is left. Blocks make
most of that work a product. Stages, each a loop of its own on what the last left over, bound the waste.
"""

from __future__ import annotations

from fusile.dialects.sizes import Size, ceil_divide, product
from fusile.frontend.arrays import Tracer, values
from fusile.frontend.numpy.common import cut, np_, positions
from fusile.frontend.trace import current

WIDTH = 16
"""Wide enough for a product to run at full speed. The work within a block, a column at a time, grows with it."""
STAGES = 3
_WORTH_A_STAGE = 1 << 20
"""Multiply-adds in the loop that it would shorten."""


def are_worthwhile(size: Size) -> bool:
    return current().hint(size) > 2 * WIDTH


def first_stage(x: Tracer, stages: int) -> int | None:
    """For a loop along the last axis that works on all of `x` in each turn, how many to take before the next stage."""
    size = x.sizes[-1]
    if stages < 2 or not isinstance(size, int) or size < 4 or current().hint(product(x.sizes)) * size < _WORTH_A_STAGE:
        return None
    unit = WIDTH if are_worthwhile(size) else 1
    return round(size / (stages + 0.5) / unit) * unit


def count(size: Size) -> Size:
    return ceil_divide(size, WIDTH)


def indices(turn: Tracer) -> Tracer:
    """Those of a ragged last block run past the end, where `pick` repeats the last row. Its results are dropped."""
    return turn * WIDTH + positions((WIDTH,), 0)


def joined(blocks: Tracer, axis: int, size: Size) -> Tracer:
    """What a loop has stacked along axis 0, as one run of `size` along `axis`, which counts from the end."""
    moved = np_.moveaxis(blocks, 0, axis - 1)
    at = moved.ndim + axis - 1
    shape = (*moved.sizes[:at], moved.sizes[at] * moved.sizes[at + 1], *moved.sizes[at + 2 :])
    return cut(Tracer.new(values.reshape(moved.load(), shape)), at, 0, size)

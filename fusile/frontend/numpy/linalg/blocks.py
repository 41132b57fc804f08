"""How a factorisation is cut up.

A loop's arrays have fixed shapes, so each turn works on all of a matrix though it needs only what is left. Blocks make
most of that work a product. Stages, each a loop of its own on what the last left over, bound the waste.
"""

from __future__ import annotations

from fusile.dialects.sizes import Size, ceil_divide, product
from fusile.frontend.arrays import Tracer, values
from fusile.frontend.numpy.common import cut, np_, positions
from fusile.frontend.trace import current

_BLOCK = (32,)
STAGES = 3
_WORTH_A_STAGE = 1 << 20
"""Elements that the loop would otherwise update, counted once for each column."""


def widths(size: Size) -> tuple[int, ...]:
    """The widths of the blocks to work in, from the outermost. Within the last, the work is a column at a time."""
    return tuple(width for width in _BLOCK if 1.5 * width < current().hint(size))


def first_stage(a: Tracer, stages: int) -> Size | None:
    """How many rows of a square matrix to finish before going on with the rest, if that is worth more code."""
    size = a.sizes[-1]
    if stages < 2 or not isinstance(size, int) or current().hint(product(a.sizes)) * size < _WORTH_A_STAGE:
        return None
    unit = max(widths(size), default=1)
    return max(1, round(size / (stages + 0.5) / unit)) * unit


def block_indices(turn: Tracer, width: int) -> Tracer:
    """Those of a ragged last block run past the end, where `pick` repeats the last row. `joined` drops the results."""
    return turn * width + positions((width,), 0)


def whole_blocks(size: Size, width: int) -> Size:
    return ceil_divide(size, width) * width


def joined(blocks: Tracer, axis: int, size: Size) -> Tracer:
    """What a loop has stacked along axis 0, as one run of `size` along `axis`, which counts from the end."""
    moved = np_.moveaxis(blocks, 0, axis - 1)
    at = moved.ndim + axis - 1
    shape = (*moved.sizes[:at], moved.sizes[at] * moved.sizes[at + 1], *moved.sizes[at + 2 :])
    return cut(Tracer.new(values.reshape(moved.load(), shape)), at, 0, size)

"""Substitution in triangular systems. It is linear in the right side, and its loops have derivatives of their own."""

from __future__ import annotations

from fusile.frontend.arrays import Tracer, values
from fusile.frontend.numpy.algorithms import filled, pick, placed, scan, stored
from fusile.frontend.numpy.common import cut, np_
from fusile.frontend.numpy.linalg import blocks
from fusile.frontend.numpy.linalg.operands import columns_of, offsets, stacked_like


def solve_lower(lower: Tracer, b: Tracer, stages: int = blocks.STAGES) -> Tracer:
    """`x` such that `lower @ x == b`. What is above the diagonal is ignored."""
    b = stacked_like(b, values.common_shape(lower.sizes[:-2], b.sizes[:-2]))
    return _in_stages(lower, b, stages)


def solve_upper(upper: Tracer, b: Tracer) -> Tracer:
    return solve_lower(upper[..., ::-1, ::-1], b[..., ::-1, :])[..., ::-1, :]


def _in_stages(lower: Tracer, b: Tracer, stages: int) -> Tracer:
    size, count = b.sizes[-2], blocks.first_stage(b.mT, stages)
    if count is None:
        return _substitute(stored(np_.where(offsets(lower) <= 0, lower, 0)), b, blocks.are_worthwhile(size))
    first = _in_stages(lower[..., :count, :count], b[..., :count, :], 1)
    rest = b[..., count:, :] - lower[..., count:, :count] @ first
    return np_.concatenate([first, _in_stages(lower[..., count:, count:], rest, stages - 1)], -2)


def _substitute(lower: Tracer, b: Tracer, in_blocks: bool) -> Tracer:
    """The rows of `x` that are not yet known are zeros, so a product with all of it sums just the known ones."""
    *stack, size, count = b.sizes

    def by_row(k: Tracer, x: Tracer) -> list[Tracer]:
        row = pick(lower, -2, k)
        known = (np_.where(columns_of(row) < k, row, 0)[..., None] * x).sum(-2)
        return [placed(x, -2, k, (pick(b, -2, k) - known) / pick(row, -1, k)[..., None])]

    def by_block(k: Tracer, x: Tracer) -> list[Tracer]:
        index = blocks.indices(k)
        rows = stored(pick(lower, -2, index))
        rest = pick(b, -2, index) - rows @ cut(x, x.ndim - 2, 0, size)
        return [placed(x, -2, index, _substitute(pick(rows, -1, index), rest, in_blocks=False))]

    if not in_blocks:
        return scan(size, by_row, filled(0, b, b.sizes))[0]
    zeros = filled(0, b, (*stack, blocks.count(size) * blocks.WIDTH, count))
    return cut(scan(blocks.count(size), by_block, zeros)[0], len(stack), 0, size)

"""Gaussian elimination with partial pivoting."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from fusile.dialects.sizes import Size
from fusile.dialects.types import BOOL
from fusile.frontend.arrays import Tracer, values
from fusile.frontend.numpy.algorithms import filled, pick, pick_each, scan, stored, with_slope
from fusile.frontend.numpy.common import cut, np_, without_derivative
from fusile.frontend.numpy.linalg import blocks
from fusile.frontend.numpy.linalg.operands import columns_of, diagonal, magnitude, offsets, stacked_like
from fusile.frontend.numpy.linalg.triangular import solve_lower, solve_upper


class LU(NamedTuple):
    """`a[order] == lower @ upper`, with ones on the diagonal of `lower`."""

    lower: Tracer
    upper: Tracer
    order: Tracer

    @staticmethod
    def of(a: Tracer) -> LU:
        """The factors have no derivative until `varying_with` gives them one."""
        return LU.solving(a, a[..., :0])[0]

    @staticmethod
    def solving(a: Tracer, b: Tracer) -> tuple[LU, Tracer]:
        """`of(a)` and its `solve(b)`. Eliminating in `b` as in more columns of `a` spares putting `lower` together."""
        a, b, size = without_derivative(a), without_derivative(b), a.sizes[-1]
        if values.common_shape(a.sizes[:-2], b.sizes[:-2]) != a.sizes[:-2]:
            lu = LU.of(a)
            return lu, lu.solve(b)
        columns = np_.concatenate([a.mT, stacked_like(b, a.sizes[:-2]).mT], -2)
        lower, rows, order = _in_stages(columns, blocks.STAGES)
        upper, reduced = cut(rows, a.ndim - 1, 0, size), cut(rows, a.ndim - 1, size, b.sizes[-1])
        side = offsets(a)
        lu = LU(np_.where(side < 0, lower.mT, side == 0), np_.where(side < 0, 0, upper), order)
        return lu, solve_upper(upper, reduced)

    def varying_with(self, a: Tracer) -> LU:
        return LU(*with_slope(self[:2], [a, self.order], _slope), self.order)  # type: ignore[call-arg]

    @property
    def pivots(self) -> Tracer:
        return diagonal(self.upper)

    @property
    def is_odd(self) -> Tracer:
        """Whether the rows were exchanged an odd number of times."""
        inversions = (self.order[..., :, None] > self.order[..., None, :]) & (offsets(self.upper) > 0)
        return inversions.sum((-2, -1)) % 2 == 1

    def solve(self, b: Tracer) -> Tracer:
        return solve_upper(self.upper, solve_lower(self.lower, _reordered(b, self.order)))


def _reordered(b: Tracer, order: Tracer) -> Tracer:
    stack = values.common_shape(order.sizes[:-1], b.sizes[:-2])
    return pick_each(stacked_like(b, stack), -2, stacked_like(order[..., None], stack)[..., 0])


def _slope(factors: Sequence[Tracer], inputs: Sequence[Tracer], tangents: Sequence[Tracer]) -> list[Tracer]:
    lower, upper = factors
    inner = solve_lower(upper.mT, solve_lower(lower, _reordered(tangents[0], inputs[1])).mT).mT
    return [lower @ np_.tril(inner, -1), np_.triu(inner) @ upper]


def _in_stages(columns: Tracer, stages: int) -> tuple[Tracer, Tracer, Tracer]:
    """The columns of the lower factor, the rows of the upper, and the order. Their other triangles hold anything."""
    *stack, total, size = columns.sizes
    count, axis = blocks.first_stage(columns, stages), len(stack)
    free = Tracer.new(values.constant(True, BOOL, (*stack, size)))
    columns, free, lower, upper, order = _eliminate(columns, free, count or size, blocks.are_worthwhile(size))
    if count is None:
        return pick_each(lower, -1, order), upper, order
    left = size - count
    rest = cut((~free).argsort(), axis, 0, left)
    *factors, later = _in_stages(pick_each(cut(columns, axis, count, total - count), -1, rest), stages - 1)
    order = np_.concatenate([order, pick_each(rest[..., None], -2, later)[..., 0]], -1)
    below, beside = (np_.concatenate([filled(0, x, (*stack, left, count)), x], -1) for x in factors)
    return np_.concatenate([pick_each(lower, -1, order), below], -2), np_.concatenate([upper, beside], -2), order


def _eliminate(columns: Tracer, free: Tracer, count: Size, in_blocks: bool) -> list[Tracer]:
    """Eliminate the first `count` of some columns, which lie along the last axis. Rows stay where they are.

    `free` marks the rows that have not been a pivot's. It gives both as they end up, and for each column its
    multipliers, its pivot's row and that row's index. Finished rows and columns are updated too, but never read again.
    """

    def by_column(k: Tracer, columns: Tracer, free: Tracer) -> list[Tracer]:
        column = pick(columns, -2, k)
        merits = np_.where(free, magnitude(column), -1)
        best = Tracer.new(values.op("argreduce", merits.load(), combine="maximum", axis=merits.ndim - 1))
        row, free = stored(pick_each(columns, -1, best)), free & (columns_of(free) != best[..., None])
        pivot = pick(row, -1, k)[..., None]
        factors = stored(np_.where(free, column / np_.where(pivot == 0, 1, pivot), 0))
        return [columns - row[..., :, None] * factors[..., None, :], free, factors, row, best]

    def by_block(k: Tracer, columns: Tracer, free: Tracer) -> list[Tracer]:
        panel = pick(columns, -2, blocks.indices(k))
        _, free, factors, corner, best = _eliminate(panel, free, blocks.WIDTH, in_blocks=False)
        lower = np_.where(offsets(corner) == 0, 1, pick_each(factors, -1, best).mT)
        rows = solve_lower(lower, pick_each(columns, -1, best).mT, stages=1)
        # The pivots are to be the very numbers that were divided by.
        within = columns_of(rows) - k * blocks.WIDTH
        rows = stored(np_.where(within < blocks.WIDTH, pick(corner, -1, within), rows))
        return [columns - rows.mT @ factors, free, factors, rows, best]

    if not in_blocks:
        columns, free, *found = scan(count, by_column, columns, free)
        return [columns, free, *(np_.moveaxis(x, 0, free.ndim - 1) for x in found)]
    columns, free, *found = scan(blocks.count(count), by_block, columns, free)
    return [columns, free, *(blocks.joined(x, axis, count) for x, axis in zip(found, (-2, -2, -1)))]

"""The Cholesky factorisation. It builds the upper factor, whose rows are contiguous."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from fusile.frontend.arrays import Tracer
from fusile.frontend.numpy.algorithms import filled, pick, placed, scan, stored, with_slope
from fusile.frontend.numpy.common import cut, np_, size_scalar, without_derivative
from fusile.frontend.numpy.constants import implements_or_folds
from fusile.frontend.numpy.linalg import blocks
from fusile.frontend.numpy.linalg.operands import (
    adjoint,
    columns_of,
    hermitian,
    in_double,
    offsets,
    require,
    result,
    square,
)
from fusile.frontend.numpy.linalg.tiny import is_tiny, tiny_cholesky
from fusile.frontend.numpy.linalg.triangular import solve_lower


@implements_or_folds(np.linalg.cholesky)
def cholesky(a: Any, /, *, upper: bool = False) -> Tracer:
    dtype, (a,) = in_double(square(a))
    a = a if upper else a.mT
    if is_tiny(a):
        factor, squares = tiny_cholesky(a)
    else:
        factor, squares = _in_stages(without_derivative(a), blocks.STAGES)
        (factor,) = with_slope([factor], [a], _slope)
    fix = "check the matrix, or add a small multiple of the identity."
    require(~(squares <= 0), "Matrix is not positive definite", fix)
    return result(factor if upper else factor.mT, dtype)


def _slope(found: Sequence[Tracer], _: Sequence[Tracer], tangents: Sequence[Tracer]) -> list[Tracer]:
    (upper,), (da,) = found, tangents
    inner = solve_lower(adjoint(upper), adjoint(solve_lower(adjoint(upper), hermitian(da))))
    return [np_.triu(np_.where(offsets(da) == 0, inner / 2, inner)) @ upper]


def _in_stages(a: Tracer, stages: int) -> Sequence[Tracer]:
    *stack, size, _ = a.sizes
    count, axis = blocks.first_stage(a, stages), len(stack)
    rows, squares = _finish(cut(a, axis, 0, count or size), size_scalar(0), blocks.are_worthwhile(size))
    if count is None:
        return rows, squares
    beside = rows[..., count:]
    below, later = _in_stages(a[..., count:, count:] - adjoint(beside) @ beside, stages - 1)
    below = np_.concatenate([filled(0, a, (*stack, size - count, count)), below], -1)
    return np_.concatenate([rows, below], -2), np_.concatenate([squares, later], -1)


def _finish(rows: Tracer, start: Tracer, in_blocks: bool) -> list[Tracer]:
    """The factor's rows from `start` on, and the squares of their diagonal, given `rows` less all earlier rows' parts.

    Rows that are not yet known are zeros, so a product with all of them sums just the known ones.
    """
    *stack, count, size = rows.sizes

    def by_row(k: Tracer, factor: Tracer) -> list[Tracer]:
        row = stored(pick(rows, -2, k) - (pick(factor, -1, start + k).conj()[..., None] * factor).sum(-2))
        square, side = pick(row, -1, start + k).real, columns_of(row) - (start + k)
        root = np_.sqrt(square)[..., None]
        return [placed(factor, -2, k, np_.where(side > 0, row / root, np_.where(side == 0, root, 0))), square]

    def by_block(k: Tracer, factor: Tracer) -> list[Tracer]:
        index = blocks.indices(k)
        rest = pick(rows, -2, index) - adjoint(stored(pick(factor, -1, start + index))) @ factor
        block, squares = _finish(rest, start + k * blocks.WIDTH, in_blocks=False)
        return [placed(factor, -2, index, block), squares]

    if not in_blocks:
        factor, squares = scan(count, by_row, filled(0, rows, rows.sizes))
        return [factor, np_.moveaxis(squares, 0, -1)]
    zeros = filled(0, rows, (*stack, blocks.count(count) * blocks.WIDTH, size))
    factor, squares = scan(blocks.count(count), by_block, zeros)
    return [cut(factor, len(stack), 0, count), blocks.joined(squares, -1, count)]

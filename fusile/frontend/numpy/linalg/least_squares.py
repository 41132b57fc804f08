"""Pseudoinverses and least squares, of any rank, from the singular value decomposition."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from fusile.dialects.sizes import maximum
from fusile.dialects.types import INT32, part_dtype
from fusile.frontend.arrays import Tracer, values
from fusile.frontend.arrays.convert import as_tracer
from fusile.frontend.numpy.algorithms import filled, with_slope
from fusile.frontend.numpy.common import NO_VALUE, converted, np_, size_scalar, squared_size, without_derivative
from fusile.frontend.numpy.constants import implements_or_folds
from fusile.frontend.numpy.linalg.jacobi import decomposed
from fusile.frontend.numpy.linalg.operands import adjoint, in_double, result
from fusile.frontend.numpy.linalg.singular_values import finished, whole
from fusile.frontend.scalars import from_size
from fusile.frontend.trace import current, fail

_Arrays = Sequence[Tracer]


class _Pseudoinverse:
    """Singular values of at most `cutoff` times the largest count as zeros."""

    def __init__(self, a: Tracer, cutoff: Any) -> None:
        u, s, v = decomposed(a)
        self.s = finished(s, a)
        is_kept = self.s > as_tracer(cutoff)[..., None] * self.s.max(-1, keepdims=True, initial=0)
        self._a, self.rank = a, is_kept.sum(-1)
        self._factors = v * np_.where(is_kept, 1 / without_derivative(self.s), 0)[..., None, :], adjoint(u)

    def matrix(self) -> Tracer:
        return with_slope([self._factors[0] @ self._factors[1]], [self._a], _slope)[0]

    def times(self, b: Tracer) -> Tracer:
        """One factor at a time, which leaves a smaller residual than the whole matrix would."""
        x = self._factors[0] @ (self._factors[1] @ b)
        return with_slope([x], [self.matrix(), b], lambda _, given, moved: [moved[0] @ given[1] + given[0] @ moved[1]])[
            0
        ]


def _slope(found: _Arrays, inputs: _Arrays, tangents: _Arrays) -> list[Tracer]:
    """For a change that keeps the rank."""
    (p,), (a,), (da,) = found, inputs, tangents
    left, right = p @ adjoint(p) @ adjoint(da), adjoint(da) @ adjoint(p)
    return [left - left @ a @ p + (right - p @ (a @ right) - p @ da) @ p]


@implements_or_folds(np.linalg.pinv)
def pinv(a: Any, rcond: Any = None, hermitian: bool = False, *, rtol: Any = NO_VALUE) -> Tracer:
    given = as_tracer(a).dtype
    dtype, (a,) = in_double(whole(a, hermitian))
    if rcond is not None and rtol is not NO_VALUE:
        raise ValueError("`rtol` and `rcond` can't be both set.")
    if rcond is None:
        by_size = size_scalar(maximum(*a.sizes[-2:])) * np.finfo(dtype).eps
        rcond = 1e-15 if rtol is NO_VALUE else by_size if rtol is None else rtol
    if given.kind in "biu" and not current().holds(a.sizes[-2] * a.sizes[-1] - 1):
        dtype = given  # NumPy converts no empty matrix.
    return result(_Pseudoinverse(a, rcond).matrix(), dtype)


@implements_or_folds(np.linalg.lstsq)
def lstsq(a: Any, b: Any, rcond: Any = None) -> tuple[Tracer, ...]:
    return _fitted(as_tracer(a), as_tracer(b), rcond, gives_residuals=True)


def _fitted(a: Tracer, b: Tracer, rcond: Any, gives_residuals: bool) -> tuple[Tracer, ...]:
    dtype, (a, sides) = in_double(a, b[:, None] if b.ndim == 1 else b)
    if (a.ndim, sides.ndim) != (2, 2) or not current().equal(a.sizes[0], sides.sizes[0]):
        cause = f"Incompatible dimensions: {values.show(a.sizes)} and {values.show(b.sizes)}"
        raise fail(cause, "pass one matrix, and a vector or a matrix with as many rows.", np.linalg.LinAlgError)
    (rows, columns), eps = a.sizes, np.finfo(float).eps
    cutoff = size_scalar(maximum(rows, columns)) * eps if rcond is None else as_tracer(rcond)
    inverse = _Pseudoinverse(a, np_.where((cutoff > 0) & (cutoff < 1), cutoff, eps / 2))
    x, residuals = inverse.times(sides), filled(0, inverse.s, (0,))
    if gives_residuals and current().holds(rows - columns - 1):
        cause = "The matrix has rank {}, which is not full, so the residuals do not have the shape that was compiled."
        fix = "for the solution alone, use `np.linalg.pinv(a) @ b`."
        is_short = inverse.rank < size_scalar(columns)
        current().check(is_short.load(), inverse.rank.load(), lambda rank: fail(cause.format(rank), fix))
        residuals = squared_size(sides - a @ x).sum(0)
    x, real = x[:, 0] if b.ndim == 1 else x, part_dtype(dtype)
    return result(x, dtype), result(residuals, real), result(inverse.rank, INT32), result(inverse.s, real)


@implements_or_folds(np.polyfit)
def polyfit(
    x: Any, y: Any, deg: Any, rcond: Any = None, full: bool = False, w: Any = None, cov: Any = False
) -> Tracer | tuple[Any, ...]:
    x, y, order = as_tracer(x) + 0.0, as_tracer(y) + 0.0, int(deg) + 1
    if order < 1:
        raise ValueError("expected deg >= 0")
    if x.ndim != 1 or not current().holds(x.sizes[0] - 1):
        raise TypeError("expected a non-empty 1D vector for x")
    if y.ndim not in (1, 2) or not current().equal(x.sizes[0], y.sizes[0]):
        raise TypeError("expected a 1D or 2D array for y, of the same length as x")
    rcond = from_size(x.sizes[0]) * as_tracer(np.finfo(x.dtype).eps) if rcond is None else rcond
    powers = np_.vander(x, order)
    if w is not None:
        if not values.same_shape(as_tracer(w).sizes, x.sizes):
            raise TypeError("expected a 1-d array for weights, of the same length as y")
        powers, y = powers * as_tracer(w)[:, None], converted(y.T * as_tracer(w), y.dtype).T
    scale = np_.sqrt((powers * powers).sum(0))
    powers = powers / scale
    scaled, residuals, rank, s = _fitted(powers, y, rcond, gives_residuals=full or cov not in (False, "unscaled"))
    coefficients = (scaled.T / scale).T
    if full or not cov:
        return (coefficients, residuals, rank, s, rcond) if full else coefficients
    spread = np_.linalg.inv(powers.T @ powers) / np_.outer(scale, scale)
    spread = spread if y.ndim == 1 else spread[..., None]
    if cov == "unscaled":
        return coefficients, spread
    if not current().holds(x.sizes[0] - order - 1):
        raise ValueError("the number of data points must exceed order to scale the covariance matrix")
    return coefficients, spread * (residuals / from_size(x.sizes[0] - order))

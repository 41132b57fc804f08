"""The eigenvalues of Hermitian matrices: reduction to tridiagonal form, and then bisection for all of them at once."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from fusile.dialects.types import part_dtype
from fusile.frontend.arrays import Tracer
from fusile.frontend.numpy.algorithms import filled, pick, scan, with_no_slope, with_slope
from fusile.frontend.numpy.common import np_, without_derivative
from fusile.frontend.numpy.constants import implements_or_folds
from fusile.frontend.numpy.linalg.householder import tridiagonal
from fusile.frontend.numpy.linalg.jacobi import decomposed
from fusile.frontend.numpy.linalg.operands import (
    columns_of,
    hermitian,
    identity_like,
    in_double,
    power_of_two_near,
    result,
    square,
)
from fusile.frontend.numpy.statistics.order_statistics import halfway

_TINY = 1e-300


@implements_or_folds(np.linalg.eigvalsh)
def eigvalsh(a: Any, UPLO: str = "L") -> Tracer:
    if UPLO.upper() not in ("L", "U"):
        raise ValueError("UPLO argument must be 'L' or 'U'")
    dtype, (a,) = in_double(square(a))
    a = hermitian(a if UPLO.upper() == "U" else a.mT)
    scale = power_of_two_near(a, (-2, -1))
    diagonal, beside = tridiagonal(without_derivative(a) / scale)
    found = bisected(diagonal, beside, columns_of(a)) * scale[..., 0]
    found = np_.where(np_.isfinite(a).all((-2, -1))[..., None], found, np.nan)
    return result(with_slope([found], [a], _slope)[0], part_dtype(dtype))


def bisected(diagonal: Tracer, beside: Tracer, ranks: Tracer) -> Tracer:
    """The eigenvalues of these `ranks`, along a last axis, of symmetric tridiagonal matrices that lie along axis 0.

    Each step halves the floats between an eigenvalue's bounds, so 64 leave one, however small it is.
    """
    zeros, squares = filled(0, diagonal, ranks.sizes + diagonal.sizes[1:]), beside * beside

    def count_up_to(shift: Tracer) -> Tracer:
        """There are as many eigenvalues below a shift as there are negative pivots in the shifted matrix."""

        def eliminate(k: Tracer, owed: Tracer, count: Tracer) -> list[Tracer]:
            pivot = pick(diagonal, 0, k) - shift - owed
            return [pick(squares, 0, k) / np_.where(pivot == 0, -_TINY, pivot), count + (pivot <= 0)]

        return scan(diagonal.sizes[0], eliminate, zeros, zeros.astype(int))[1]

    def halve(_: Tracer, low: Tracer, high: Tracer) -> list[Tracer]:
        middle = halfway(low, high)
        is_under = count_up_to(middle) > ranks[(..., *[None] * (zeros.ndim - 1))]
        return [np_.where(is_under, low, middle), np_.where(is_under, middle, high)]

    return np_.moveaxis(scan(64, halve, zeros - 1 / _TINY, zeros + 1 / _TINY)[1] + 0.0, 0, -1)


def _slope(_: Sequence[Tracer], inputs: Sequence[Tracer], tangents: Sequence[Tracer]) -> list[Tracer]:
    """Once it is shifted to be positive definite, a matrix's singular vectors are its eigenvectors."""
    (a,), (da,) = inputs, tangents
    shift = 2 * abs(a).sum(-1, keepdims=True).max(-2, keepdims=True, initial=0)
    vectors = decomposed(a + shift * identity_like(a))[0][..., ::-1]
    (vectors,) = with_no_slope([vectors], [a], "A second derivative of `eigvalsh`")
    return [(vectors.conj() * (da @ vectors)).sum(-2).real]

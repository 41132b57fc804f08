"""Singular values, and the rank and the condition number that follow from them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from fusile.dialects.sizes import maximum, product
from fusile.dialects.types import part_dtype
from fusile.frontend.arrays import Tracer
from fusile.frontend.arrays.convert import as_tracer
from fusile.frontend.arrays.dispatch import unsupported
from fusile.frontend.numpy.algorithms import filled, with_no_slope, with_slope
from fusile.frontend.numpy.common import converted, np_, size_scalar, without_derivative
from fusile.frontend.numpy.constants import folded, implements_or_folds
from fusile.frontend.numpy.linalg.eigenvalues import bisected
from fusile.frontend.numpy.linalg.householder import bidiagonal
from fusile.frontend.numpy.linalg.jacobi import decomposed
from fusile.frontend.numpy.linalg.operands import (
    columns_of,
    hermitian,
    identity_like,
    in_double,
    matrices,
    power_of_two_near,
    require,
    result,
    square,
)
from fusile.frontend.numpy.linalg.systems import solved
from fusile.frontend.numpy.protocols import are_known
from fusile.frontend.scalars import concrete
from fusile.frontend.trace import current, fail


def singular_values(a: Tracer) -> Tracer:
    """With their negatives, they are the eigenvalues of a bidiagonal form's entries laid beside a diagonal of zeros."""
    tall = without_derivative(a if current().holds(a.sizes[-2] - a.sizes[-1]) else a.mT)
    scale = power_of_two_near(tall, (-2, -1))
    beside = bidiagonal(tall / scale)
    ranks = size_scalar(beside.sizes[0] - 1) - columns_of(tall)
    return finished(abs(bisected(filled(0, beside, beside.sizes), beside, ranks)) * scale[..., 0], a)


def finished(s: Tracer, a: Tracer) -> Tracer:
    """The singular values `s` of `a`, with their derivative, and NumPy's outcome if `a` is not finite."""
    require(a == a, "SVD did not converge", "check the matrix for NaN.")
    return with_slope([np_.where(np_.isfinite(a).all((-2, -1))[..., None], s, np.nan)], [a], _slope)[0]


def _slope(_: Sequence[Tracer], inputs: Sequence[Tracer], tangents: Sequence[Tracer]) -> list[Tracer]:
    u, v = with_no_slope(decomposed(inputs[0])[::2], inputs, "A second derivative of singular values")
    return [(u.conj() * (tangents[0] @ v)).sum(-2).real]


def whole(item: Any, is_hermitian: bool) -> Tracer:
    """NumPy reads only the lower triangle of a matrix that is said to be Hermitian."""
    return hermitian(square(item).mT).mT if is_hermitian else matrices(item)


@implements_or_folds(np.linalg.svdvals)
def svdvals(x: Any, /) -> Tracer:
    dtype, (a,) = in_double(matrices(x))
    return result(singular_values(a), part_dtype(dtype))


@implements_or_folds(np.linalg.svd)
def svd(a: Any, full_matrices: bool = True, compute_uv: bool = True, hermitian: bool = False) -> Any:
    if not compute_uv:
        return svdvals(whole(a, hermitian))
    if are_known(as_tracer(a)):
        return folded(np.linalg.svd, a, full_matrices, compute_uv, hermitian)
    what = "`svd` with singular vectors, whose signs depend on LAPACK,"
    raise unsupported(what, "use svdvals, pinv or lstsq, or call it outside the compiled function.")


@implements_or_folds(np.linalg.matrix_rank)
def matrix_rank(A: Any, tol: Any = None, hermitian: bool = False, *, rtol: Any = None) -> Tracer:
    a = as_tracer(A)
    if tol is not None and rtol is not None:
        raise ValueError("`tol` and `rtol` can't be both set.")
    if a.ndim < 2:
        return (a != 0).any().astype(int).item()
    s = svdvals(whole(a, hermitian))
    if tol is None:
        rtol = size_scalar(maximum(*a.sizes[-2:])) * np.finfo(s.dtype).eps if rtol is None else as_tracer(rtol)
        tol = s.max(-1, initial=0) * rtol
    return (s > as_tracer(tol)[..., None]).sum(-1)


@implements_or_folds(np.linalg.cond)
def cond(x: Any, p: Any = None) -> Tracer:
    (dtype, (a,)), p = in_double(matrices(x)), concrete(p)
    if current().equal(product(a.sizes[-2:]), 0):
        raise fail("cond is not defined on empty arrays", "pass a matrix with elements.", np.linalg.LinAlgError)
    if p in (None, 2, -2):
        s = svdvals(a)
        ratio = s[..., -1] / s[..., 0] if p == -2 else s[..., 0] / s[..., -1]
    else:
        a = square(a)
        inverse, pivots = solved(a, identity_like(a))
        ratio = np_.linalg.matrix_norm(a, ord=p) * np_.linalg.matrix_norm(inverse, ord=p)
        ratio = np_.where((pivots == 0).any(-1), np.nan, ratio)
    return converted(np_.where((ratio != ratio) & (a == a).all((-2, -1)), np.inf, ratio)[()], part_dtype(dtype))

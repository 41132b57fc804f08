"""Linear systems, inverses and determinants."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.linalg._linalg import SlogdetResult

from fusile.dialects.sizes import product
from fusile.dialects.types import part_dtype
from fusile.frontend.arrays import Tracer, values
from fusile.frontend.arrays.convert import as_tracer
from fusile.frontend.numpy.algorithms import with_slope
from fusile.frontend.numpy.common import np_, size_scalar, without_derivative
from fusile.frontend.numpy.constants import implements_or_folds
from fusile.frontend.numpy.linalg.lu import LU
from fusile.frontend.numpy.linalg.operands import identity_like, in_double, offsets, require, result, square
from fusile.frontend.numpy.linalg.tiny import TinyLU, is_tiny
from fusile.frontend.trace import current, fail

_Arrays = Sequence[Tracer]


@implements_or_folds(np.linalg.solve)
def solve(a: Any, b: Any) -> Tracer:
    dtype, (a, b) = in_double(square(a), as_tracer(b))
    sides = b[:, None] if b.ndim == 1 else b
    if not b.ndim or not current().equal(sides.sizes[-2], a.sizes[-1]):
        raise ValueError(f"solve: b of shape {values.show(b.sizes)} does not fit a of shape {values.show(a.sizes)}")
    x = _checked(a, Tracer.new(values.restate(sides.load(), (*sides.sizes[:-2], a.sizes[-1], sides.sizes[-1]))))
    return result(x[..., 0] if b.ndim == 1 else x, dtype)


@implements_or_folds(np.linalg.inv)
def inv(a: Any) -> Tracer:
    dtype, (a,) = in_double(square(a))
    return result(_checked(a, identity_like(a)), dtype)


def _checked(a: Tracer, b: Tracer) -> Tracer:
    x, pivots = solved(a, b)
    is_unused = size_scalar(product(x.sizes[:-2])) == 0
    require((pivots != 0) | is_unused, "Singular matrix", "check the matrix, or add a small multiple of the identity.")
    return x


def solved(a: Tracer, b: Tracer) -> tuple[Tracer, Tracer]:
    """The solution, and the pivots."""
    if is_tiny(a):
        small = TinyLU(a)
        return small.solve(b), small.pivots
    lu, x = LU.solving(a, b)
    return with_slope([x], [a, b, *lu], _solution_slope)[0], lu.pivots


def _solution_slope(found: _Arrays, inputs: _Arrays, tangents: _Arrays) -> list[Tracer]:
    (x,), (a, _, *factors), (da, db, *_) = found, inputs, tangents
    return [LU(*factors).varying_with(a).solve(db - da @ x)]


@implements_or_folds(np.linalg.slogdet)
def slogdet(a: Any) -> Any:
    dtype, (a,) = in_double(square(a))
    sign, size = with_slope(_signed_logarithm(_factored(a)), [a], _logarithm_slope)
    return SlogdetResult(result(sign, dtype), result(size, part_dtype(dtype)))


@implements_or_folds(np.linalg.det)
def det(a: Any) -> Tracer:
    dtype, (a,) = in_double(square(a))
    return result(with_slope([_determinant(_factored(a))], [a], _determinant_slope)[0], dtype)


def _factored(a: Tracer) -> LU | TinyLU:
    return TinyLU(without_derivative(a)) if is_tiny(a) else LU.of(a)


def _signed_logarithm(lu: LU | TinyLU) -> list[Tracer]:
    pivots = lu.pivots
    signs = pivots / abs(pivots) if pivots.kind == "c" else np_.where(pivots < 0, -1.0, 1.0)
    sign, is_singular = np_.where(lu.is_odd, -1, 1) * signs.prod(-1), (pivots == 0).any(-1)
    return [np_.where(is_singular, 0, sign), np_.where(is_singular, -np.inf, np_.log(abs(pivots)).sum(-1))]


def _determinant(lu: LU | TinyLU) -> Tracer:
    """By logarithms, as in NumPy, since a running product of the pivots may overflow where the whole does not."""
    sign, size = _signed_logarithm(lu)
    return sign * np_.exp(size)


def _logarithm_slope(found: _Arrays, inputs: _Arrays, tangents: _Arrays) -> list[Tracer]:
    (sign, _), (a,), (da,) = found, inputs, tangents
    change = (solved(a, identity_like(a))[0].mT * da).sum((-2, -1))
    return [sign * (change - change.real), change.real]


def _determinant_slope(_: _Arrays, inputs: _Arrays, tangents: _Arrays) -> list[Tracer]:
    """The cofactors are the determinant times the inverse. A singular matrix has them too, as a limit."""
    (a,), (da,) = inputs, tangents
    lu = LU.of(a)
    scale = abs(lu.upper).max((-2, -1), keepdims=True, initial=0)
    nudge = 2.0**-80 * np_.where(scale == 0, 1, scale)
    lu = lu._replace(upper=np_.where((offsets(a) == 0) & (lu.upper == 0), nudge, lu.upper)).varying_with(a)
    return [_determinant(lu) * (lu.solve(identity_like(a)).mT * da).sum((-2, -1))]


@implements_or_folds(np.linalg.tensorsolve)
def tensorsolve(a: Any, b: Any, axes: Any = None) -> Tracer:
    a, b = as_tracer(a), as_tracer(b)
    if axes is not None:
        a = np_.moveaxis(a, axes, range(a.ndim - len(axes), a.ndim))
    shape = a.sizes[b.ndim :]
    if not current().equal(product(a.sizes[: b.ndim]), product(shape)):
        cause = "Input arrays must satisfy the requirement prod(a.shape[b.ndim:]) == prod(a.shape[:b.ndim])"
        raise fail(cause, "give as many equations as unknowns.", np.linalg.LinAlgError)
    x = solve(Tracer.new(values.reshape(a.load(), (product(shape),) * 2)), b.ravel())
    return Tracer.new(values.reshape(x.load(), shape))


@implements_or_folds(np.linalg.tensorinv)
def tensorinv(a: Any, ind: Any = 2) -> Tracer:
    a, ind = as_tracer(a), operator.index(ind)
    if ind <= 0:
        raise ValueError("Invalid ind argument.")
    first, last = a.sizes[:ind], a.sizes[ind:]
    inverse = inv(Tracer.new(values.reshape(a.load(), (product(last), product(first)))))
    return Tracer.new(values.reshape(inverse.load(), last + first))

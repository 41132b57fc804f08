"""What `np.linalg` asks of its operands, and small formulas that its methods share."""

from __future__ import annotations

from typing import Any

import numpy as np

from fusile.dialects.types import COMPLEX128, FLOAT64, INT64, DType, Shape
from fusile.frontend.arrays import Tracer, values
from fusile.frontend.arrays.convert import as_dtype, as_tracer
from fusile.frontend.numpy.common import converted, np_, positions, without_derivative
from fusile.frontend.trace import current, fail


def matrices(item: Any) -> Tracer:
    a = as_tracer(item)
    if a.ndim < 2:
        cause = f"{a.ndim}-dimensional array given. Array must be at least two-dimensional"
        raise fail(cause, "pass a matrix, or a stack of them.", np.linalg.LinAlgError)
    return a


def square(item: Any) -> Tracer:
    a = matrices(item)
    if not current().equal(*a.sizes[-2:]):
        raise fail("Last 2 dimensions of the array must be square", "pass a square matrix.", np.linalg.LinAlgError)
    size = a.sizes[-1] if isinstance(a.sizes[-1], int) else a.sizes[-2]
    return Tracer.new(values.restate(a.load(), (*a.sizes[:-2], size, size)))


def in_double(*arrays: Tracer) -> tuple[DType, list[Tracer]]:
    """The result's dtype, and the arrays in double precision, which NumPy computes in whatever that is."""
    for x in arrays:
        if x.dtype == np.float16:
            raise TypeError(f"array type {x.dtype.name} is unsupported in linalg")
    dtype = as_dtype(np.result_type(*(x.dtype if x.dtype.kind in "fc" else FLOAT64 for x in arrays)))
    return dtype, [converted(x, COMPLEX128 if dtype.kind == "c" else FLOAT64) for x in arrays]


def result(x: Tracer, dtype: DType) -> Tracer:
    """A new array in C order, or a scalar."""
    return Tracer.new(values.cast(x.load(), dtype), scalar=True)


def require(holds: Tracer, cause: str, fix: str) -> None:
    """Raise `LinAlgError` at run time unless all of `holds` is true."""
    failed, detail = (~holds).any().load(), values.constant(0, INT64)
    current().check(failed, detail, lambda _: fail(cause, fix, np.linalg.LinAlgError))


def columns_of(x: Tracer) -> Tracer:
    """The indices along the last axis."""
    return positions(x.sizes[-1:], 0)


def offsets(x: Tracer) -> Tracer:
    """How far each element of a matrix is to the right of the diagonal."""
    return positions(x.sizes[-2:], 1) - positions(x.sizes[-2:], 0)


def identity_like(a: Tracer) -> Tracer:
    return (offsets(a) == 0).astype(a.dtype)


def diagonal(a: Tracer) -> Tracer:
    return a.diagonal(0, -2, -1)


def adjoint(a: Tracer) -> Tracer:
    return a.mT.conj()


def hermitian(a: Tracer) -> Tracer:
    """The matrix that the upper triangle of `a` stands for."""
    return np_.where(offsets(a) > 0, a, np_.where(offsets(a) < 0, adjoint(a), a.real))


def stacked_like(x: Tracer, stack: Shape) -> Tracer:
    return Tracer.new(values.broadcast(x.load(), stack + x.sizes[-2:]))


def power_of_two_near(x: Tracer, axes: tuple[int, ...]) -> Tracer:
    """Dividing by it is exact, and keeps the squares of the largest elements in range."""
    largest = abs(without_derivative(x)).max(axes, keepdims=True, initial=0)
    return np_.ldexp(0.5, np_.frexp(largest)[1])


def magnitude(x: Tracer) -> Tracer:
    """What LAPACK picks pivots by. A NaN is as good as any, since it spreads wherever it is."""
    size = abs(x.real) + abs(x.imag) if x.kind == "c" else abs(x)
    return np_.where(size < np.inf, size, np.inf)

"""Diagonals and triangles."""

from __future__ import annotations

import functools
import operator
from typing import Any

import numpy as np

from fusile.dialects.sizes import Size
from fusile.dialects.types import BOOL, FLOAT64
from fusile.frontend.arrays import Tracer, values, wrap_known
from fusile.frontend.arrays.convert import as_tracer, to_shape, to_size
from fusile.frontend.arrays.dispatch import implements, unsupported
from fusile.frontend.arrays.lengths import count_within
from fusile.frontend.arrays.views import Pick
from fusile.frontend.numpy.common import axis_index, cut, destination, np_, operand, positions
from fusile.frontend.numpy.creation import check_placement
from fusile.frontend.trace import current


def diagonal_view(x: Tracer, offset: Size, first: int, second: int) -> Tracer:
    """A writeable view, with the diagonal as its last axis."""
    row, column = (0, offset) if current().holds(offset) else (-offset, 0)
    length = count_within(x.sizes[first] - row, x.sizes[second] - column)
    square = cut(cut(x, first, row, length), second, column, length)
    index = values.op("iota", shape=(length,))
    rest = [axis for axis in range(x.ndim) if axis not in (first, second)]
    shape = (length, *(x.sizes[axis] for axis in rest))
    strides = (x.spacing[first] + x.spacing[second], *(x.spacing[axis] for axis in rest))
    return np_.moveaxis(square.derive(Pick((first, second), (index, index)), shape, strides), 0, -1)


@implements(np.diagonal, method="diagonal")
def diagonal(a: Any, offset: Any = 0, axis1: Any = 0, axis2: Any = 1) -> Tracer:
    x = as_tracer(a)
    if x.ndim < 2:
        raise ValueError("diag requires an array of at least two dimensions")
    first, second = axis_index(axis1, x.ndim), axis_index(axis2, x.ndim)
    if first == second:
        raise ValueError("axis1 and axis2 cannot be the same")
    view = diagonal_view(x, to_size(offset), first, second)
    view.writeable = False
    return view


@implements(np.trace, method="trace")
def trace(a: Any, offset: Any = 0, axis1: Any = 0, axis2: Any = 1, dtype: Any = None, out: Any = None) -> Tracer:
    return diagonal(a, offset, axis1, axis2).sum(-1, dtype, out)


implements(np.linalg.diagonal)(lambda x, /, *, offset=0: diagonal(x, offset, -2, -1))
implements(np.linalg.trace)(lambda x, /, *, offset=0, dtype=None: trace(x, offset, -2, -1, dtype))


@implements(np.diag)
def diag(v: Any, k: Any = 0) -> Tracer:
    x = as_tracer(v)
    if x.ndim == 2:
        return diagonal(x, k)
    if x.ndim != 1:
        raise ValueError("Input must be 1- or 2-d.")
    row = np_.pad(x, (k, 0) if current().holds(to_size(k)) else (0, -k))
    return np_.where(_above(row.sizes * 2) == k, row, x.dtype.type(0))


@implements(np.diagflat)
def diagflat(v: Any, k: Any = 0) -> Tracer:
    return diag(as_tracer(v).ravel(), k)


@implements(np.fill_diagonal)
def fill_diagonal(a: Any, val: Any, wrap: bool = False) -> None:
    x = destination(a)
    if x.ndim < 2:
        raise ValueError("array must be at least 2-d")
    if wrap:
        raise unsupported("`np.fill_diagonal` with wrap=True", "assign to `a.flat[:: a.shape[1] + 1]`.")
    if x.ndim > 2:
        _square_side(x)
    while x.ndim > 1:
        x = diagonal_view(x, 0, 0, 1)
    source = as_tracer(val, x.dtype)
    x[...] = np_.resize(source, x.shape) if source.ndim else source


@implements(np.diag_indices)
def diag_indices(n: Any, ndim: int = 2) -> tuple[Tracer, ...]:
    return (positions(to_shape((n,)), 0),) * ndim


def _square_side(arr: Any) -> Any:
    x = as_tracer(arr)
    if x.ndim < 2 or not values.same_shape(x.sizes, x.sizes[:1] * x.ndim):
        raise ValueError("input array must be at least 2-d, with all dimensions of equal length")
    return x.shape[0]


def _triangle_indices(function: Any, /, arr: Any, k: Any = 0) -> tuple[Tracer, ...]:
    x = as_tracer(arr)
    if x.ndim != 2:
        raise ValueError("input array must be 2-d")
    rows, columns = map(current().specialize, x.sizes)
    return tuple(map(wrap_known, function(rows, operator.index(k), columns)))


implements(np.diag_indices_from)(lambda arr: diag_indices(_square_side(arr), as_tracer(arr).ndim))
implements(np.tril_indices_from)(functools.partial(_triangle_indices, np.tril_indices))
implements(np.triu_indices_from)(functools.partial(_triangle_indices, np.triu_indices))


def _above(shape: tuple[Size, ...]) -> Tracer:
    """How far above the main diagonal each element of a matrix lies."""
    return positions(shape, 1) - positions(shape, 0)


@implements(np.eye)
def eye(
    N: Any, M: Any = None, k: Any = 0, dtype: Any = FLOAT64, order: str = "C", *, device: Any = None, like: Any = None
) -> Tracer:
    check_placement(device, like)
    return (_above(to_shape((N, N if M is None else M))) == operand(k)).astype(dtype, order)


@implements(np.identity)
def identity(n: Any, dtype: Any = None, *, like: Any = None) -> Tracer:
    return eye(n, dtype=dtype, like=like)


@implements(np.tri)
def tri(N: Any, M: Any = None, k: Any = 0, dtype: Any = FLOAT64, *, like: Any = None) -> Tracer:
    check_placement(None, like)
    return (_above(to_shape((N, N if M is None else M))) <= operand(k)).astype(dtype)


def _lower(x: Tracer, k: Any) -> Tracer:
    if not x.ndim:
        raise TypeError("a triangle needs an array with at least one axis")
    return tri(x.shape[-2:][0], x.shape[-1], k, BOOL)


@implements(np.tril)
def tril(m: Any, k: Any = 0) -> Tracer:
    x = as_tracer(m)
    return np_.where(_lower(x, k), x, x.dtype.type(0))


@implements(np.triu)
def triu(m: Any, k: Any = 0) -> Tracer:
    x = as_tracer(m)
    return np_.where(_lower(x, k - 1), x.dtype.type(0), x)

"""Evenly spaced values, and grids of them."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from fusile.dialects.sizes import maximum
from fusile.dialects.types import INT64, is_inexact
from fusile.frontend.arrays import Tracer, values, wrap_known
from fusile.frontend.arrays.convert import as_dtype, as_tracer, to_shape, to_size, weak_type
from fusile.frontend.arrays.dispatch import implements
from fusile.frontend.arrays.lengths import count_within
from fusile.frontend.numpy import bounds
from fusile.frontend.numpy.common import converted, np_, operand, positions, result_dtype, stand_in, working
from fusile.frontend.numpy.constants import implements_or_folds
from fusile.frontend.numpy.creation import check_placement
from fusile.frontend.scalars import concrete, from_size
from fusile.frontend.trace import current


@implements(np.arange)
def arange(
    start: Any = None, stop: Any = None, step: Any = None, dtype: Any = None, *, device: Any = None, like: Any = None
) -> Tracer:
    check_placement(device, like)
    if stop is None:
        start, stop = 0, start
    if stop is None:
        raise TypeError("arange() requires stop to be specified.")
    fix = "for a fixed number n of values, write `start + step * np.arange(n)`."
    start, stop, step = (
        item.contents("The length of `np.arange`", fix)[()] if isinstance(item, Tracer) else item
        for item in (0 if start is None else start, stop, concrete(1 if step is None else step))
    )
    if any(np.iscomplexobj(stand_in(item)) for item in (start, stop, step)):
        return wrap_known(np_.arange(concrete(start), concrete(stop), step, dtype))
    if step == 0:
        raise ZeroDivisionError("the step of np.arange cannot be zero")
    stand_ins = (type(item)(1) if isinstance(item, np.generic) else stand_in(item) for item in (start, stop, step))
    dtype = as_dtype(np_.arange(*stand_ins).dtype if dtype is None else dtype)
    if all(weak_type(item) is int or isinstance(item, np.integer) for item in (start, stop, step)):
        start, stop, step = (int(item) if isinstance(item, np.integer) else item for item in (start, stop, step))
        span = to_size(stop) - to_size(start) if step > 0 else to_size(start) - to_size(stop)
        length = count_within(span, step=abs(step))
    else:
        start, stop = concrete(start), concrete(stop)
        quotient = (stop - start) / step
        if not math.isfinite(quotient):
            raise ValueError("arange: cannot compute length")
        length = max(math.ceil(quotient), 0)
    if dtype.kind == "b" and not current().holds(2 - length):
        raise TypeError("arange() is only supported for booleans when the result has at most length 2.")
    index = positions((length,), 0)
    if length == 0 or (type(start) is int and (start, step) == (0, 1)):
        return index.astype(dtype)
    # NumPy rounds the first two values to the dtype, and steps by their difference.
    wide = working(dtype) if is_inexact(dtype) else INT64
    if wide == dtype == INT64 and type(step) is int and weak_type(start) is int:
        return (index if step == 1 else index * step) + start
    first, second = (converted(converted(item, dtype), wide) for item in (start, start + step * (length != 1)))
    return (first + index.astype(wide) * (second - first)).astype(dtype)


@implements(np.linspace)
def linspace(
    start: Any,
    stop: Any,
    num: Any = 50,
    endpoint: bool = True,
    retstep: bool = False,
    dtype: Any = None,
    axis: Any = 0,
    *,
    device: Any = None,
) -> Any:
    check_placement(device, None)
    start, stop, (count,) = operand(start), operand(stop), to_shape((num,))
    own = result_dtype(np.linspace, start, stop, num=1)
    first, last = converted(start, own), converted(stop, own)
    span = last - first
    index = positions((count, *[1] * span.ndim), 0)
    intervals = count - 1 if endpoint else count
    # With no interval, the only index is 0, and any divisor will do.
    divisor, steps = from_size(maximum(intervals, 1)), index.astype(own)
    step = span / divisor
    # A step too small to represent is 0, though its multiples may not be.
    result = np_.where((step == 0).any(), steps / divisor * span, steps * step) + first
    if endpoint:
        result = np_.where(index == divisor, last, result)
    result = np_.moveaxis(result, 0, axis)
    if dtype is not None:
        result = (np_.floor(result) if as_dtype(dtype).kind in "iu" else result).astype(dtype)
    return (result, step if current().holds(intervals - 1) else math.nan) if retstep else result


@implements(np.logspace)
def logspace(
    start: Any, stop: Any, num: Any = 50, endpoint: bool = True, base: Any = 10.0, dtype: Any = None, axis: Any = 0
) -> Tracer:
    start, stop, base = map(operand, (start, stop, base))
    if not weak_type(base) and base.ndim:
        start, stop, base = np_.broadcast_arrays(start, stop, base)
    result = np_.moveaxis(np_.power(base, linspace(start, stop, num, endpoint)), 0, axis)
    return result if dtype is None else result.astype(dtype)


@implements_or_folds(np.geomspace)
def geomspace(start: Any, stop: Any, num: Any = 50, endpoint: bool = True, dtype: Any = None, axis: Any = 0) -> Tracer:
    ends = as_tracer(start), as_tracer(stop)
    own = as_dtype(np.result_type(*(end.dtype for end in ends), np.dtype(dtype), 1.0))
    start, stop = np_.broadcast_arrays(*(converted(end, own) for end in ends))
    bounds.require(((start == 0) | (stop == 0)).any(), ValueError, lambda _: "Geometric sequence cannot include zero")
    sign = np_.sign(start)
    result = logspace(np_.log10(start / sign), np_.log10(stop / sign), num, endpoint) * sign
    index = positions(result.sizes, 0)
    result = np_.where(index == num - 1, stop, result) if endpoint else result
    return converted(np_.moveaxis(np_.where(index == 0, start, result), 0, axis), as_dtype(dtype or own))


@implements(np.meshgrid)
def meshgrid(*xi: Any, copy: bool = True, sparse: bool = False, indexing: str = "xy") -> tuple[Tracer, ...]:
    if indexing not in ("xy", "ij"):
        raise ValueError("Valid values for `indexing` are 'xy' and 'ij'.")
    rank = len(xi)
    axes = [1, 0, *range(2, rank)] if indexing == "xy" and rank > 1 else range(rank)
    grids = [as_tracer(x).reshape([-1 if k == axis else 1 for k in range(rank)]) for x, axis in zip(xi, axes)]
    grids = grids if sparse or not grids else np_.broadcast_arrays(*grids)
    return tuple(grid.copy() if copy else grid for grid in grids)


@implements(np.indices)
def indices(dimensions: Any, dtype: Any = int, sparse: bool = False) -> Any:
    shape = to_shape(dimensions)
    grids = meshgrid(*(positions((size,), 0).astype(dtype) for size in shape), sparse=sparse, indexing="ij")
    if sparse:
        return grids
    return np_.stack(grids) if grids else Tracer.new(values.constant(0, as_dtype(dtype), (0,)))


@implements(np.fromfunction)
def fromfunction(function: Any, shape: Any, *, dtype: Any = float, like: Any = None, **keywords: Any) -> Any:
    check_placement(None, like)
    return function(*indices(shape, dtype), **keywords)

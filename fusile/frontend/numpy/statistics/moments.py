"""Means and variances. The variance takes two passes, so that it does not cancel."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np

from fusile.dialects.sizes import product
from fusile.dialects.types import BOOL, FLOAT64, DType, is_inexact, part_dtype
from fusile.frontend.arrays import Tracer, values
from fusile.frontend.arrays.convert import as_dtype, as_tracer, as_value
from fusile.frontend.arrays.dispatch import implements
from fusile.frontend.numpy import bounds
from fusile.frontend.numpy.common import (
    NO_VALUE,
    axis_tuple,
    converted,
    deliver,
    np_,
    order_for,
    result_dtype,
    squared_size,
    working,
)
from fusile.frontend.numpy.ufuncs import as_mask
from fusile.frontend.scalars import from_size


class _Sample:
    """The elements of an array that each result is taken over, in the dtype that they are summed in."""

    def __init__(self, a: Any, axis: Any, dtype: Any, where: Any, skips_nan: bool) -> None:
        x = as_tracer(a)
        self.dtype: DType = as_dtype(dtype) if dtype is not None else x.dtype if x.kind in "fc" else FLOAT64
        # NumPy skips NaN by way of `sum`, which lets a scalar have the axis 0.
        is_lenient = skips_nan and x.dtype.kind in "fc" and not x.ndim and axis in (0, -1)
        self.axes = axis_tuple(None if is_lenient else axis, x.ndim)
        self.mask: Any = True if where is NO_VALUE or where is True else as_mask(where)
        if skips_nan and x.dtype.kind in "fc":
            if not is_inexact(self.dtype):
                raise TypeError("If a is inexact, then dtype must be inexact")
            self.mask = (x == x) & self.mask
        self.x = converted(converted(x, self.dtype), working(self.dtype))
        if self.x is not x:
            # NumPy casts inside its ufuncs, which order an axis that repeats otherwise than a copy does.
            self.x = Tracer.new(self.x.load(), order_for("K", x.ndim, [x]), scalar=x.is_scalar)

    def count(self, keepdims: Any) -> Any:
        if self.mask is True:
            return from_size(product(self.x.sizes[axis] for axis in self.axes))
        return Tracer.new(as_value(self.mask, BOOL, self.x.sizes)).sum(self.axes, keepdims=keepdims)

    def mean_of(self, terms: Tracer, keepdims: Any, count: Any) -> Tracer:
        total = terms.sum(self.axes, working(self.dtype), keepdims=keepdims, where=self.mask)
        return converted(total / converted(count, total.dtype if total.kind in "fc" else FLOAT64), total.dtype)

    def mean(self, keepdims: Any) -> Tracer:
        return self.mean_of(self.x, keepdims, self.count(keepdims))


def _mean(
    skips_nan: bool,
    /,
    a: Any,
    axis: Any = None,
    dtype: Any = None,
    out: Any = None,
    keepdims: Any = False,
    *,
    where: Any = True,
) -> Tracer:
    sample = _Sample(a, axis, dtype, where, skips_nan)
    mean = sample.mean(keepdims)
    return converted(mean, sample.dtype) if out is None else deliver(mean, out)


def _spread(
    skips_nan: bool,
    is_root: bool,
    /,
    a: Any,
    axis: Any = None,
    dtype: Any = None,
    out: Any = None,
    ddof: Any = 0,
    keepdims: Any = False,
    *,
    where: Any = True,
    mean: Any = NO_VALUE,
    correction: Any = NO_VALUE,
) -> Tracer:
    if correction is not NO_VALUE:
        if ddof != 0:
            raise ValueError("ddof and correction can't be provided simultaneously.")
        ddof = correction
    a = as_tracer(a)
    sample = _Sample(a, axis, dtype, where, skips_nan)
    centre = sample.mean(True) if mean is NO_VALUE or mean is None else as_tracer(mean)
    if dtype is None:
        sample.dtype = np.result_type(sample.dtype, centre.dtype) if isinstance(mean, Tracer) else sample.dtype
        sample.x = converted(sample.x, working(sample.dtype))
    deviations = (sample.x if dtype is None else a) - centre
    sample.dtype = part_dtype(sample.dtype) if dtype is None and a.kind == "c" else sample.dtype
    freedom = sample.count(keepdims) - ddof
    freedom = np_.maximum(as_tracer(freedom), 0) if type(freedom) is not int else max(freedom, 0)
    result = sample.mean_of(squared_size(deviations) if a.kind == "c" else deviations * deviations, keepdims, freedom)
    if skips_nan and a.dtype.kind in "fc":
        result = np_.where(as_tracer(freedom) > 0, result, np.nan)[()]
    result = np_.sqrt(result) if is_root else result
    return converted(result, sample.dtype) if out is None else deliver(result, out)


implements(np.mean, method="mean")(functools.partial(_mean, False))
implements(np.nanmean)(functools.partial(_mean, True))
implements(np.var, method="var")(functools.partial(_spread, False, False))
implements(np.std, method="std")(functools.partial(_spread, False, True))
implements(np.nanvar)(functools.partial(_spread, True, False))
implements(np.nanstd)(functools.partial(_spread, True, True))


@implements(np.average)
def average(a: Any, axis: Any = None, weights: Any = None, returned: bool = False, *, keepdims: Any = False) -> Any:
    x = as_tracer(a)
    axes = axis_tuple(axis, x.ndim)
    if weights is None:
        mean = x.mean(axes, keepdims=keepdims)
        scale = as_tracer(from_size(product(x.sizes[axis] for axis in axes)))
    else:
        weights = weights_along(x, weights, axis)
        dtype = result_dtype(lambda x, weights: np.average(x.ravel(), weights=weights.ravel()), x, weights)
        weights = converted(weights, working(dtype))
        scale = weights.sum(axes, keepdims=keepdims)
        bounds.require((scale == 0).any(), ZeroDivisionError, lambda _: "Weights sum to zero, can't be normalized")
        mean = converted((converted(x, working(dtype)) * weights).sum(axes, keepdims=keepdims) / scale, dtype)
    return (mean, Tracer.new(as_value(scale, mean.dtype, mean.sizes), scalar=True)) if returned else mean


def weights_along(x: Tracer, item: Any, axis: Any) -> Tracer:
    """Weights with the shape of `x` or of its `axis`, as an array that broadcasts to `x`."""
    weights, axes = as_tracer(item), axis_tuple(axis, x.ndim)
    if values.same_shape(weights.sizes, x.sizes):
        return weights
    if axis is None:
        raise TypeError("Axis must be specified when shapes of a and weights differ.")
    if not values.same_shape(weights.sizes, tuple(x.sizes[axis] for axis in axes)):
        raise ValueError("Shape of weights must be consistent with shape of a along specified axis.")
    others = tuple(axis for axis in range(x.ndim) if axis not in axes)
    return np_.expand_dims(weights.transpose(values.inverse(axes)), others)

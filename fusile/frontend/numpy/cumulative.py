"""Running sums and products, and differences of neighbours."""

from __future__ import annotations

import operator
from typing import Any

import numpy as np

from fusile.frontend.arrays import Tracer, values
from fusile.frontend.arrays.convert import as_tracer, as_value, join
from fusile.frontend.arrays.dispatch import implements
from fusile.frontend.numpy.common import NO_VALUE, along, axis_index, cut, deliver, np_, resized
from fusile.frontend.numpy.reductions import without_nan
from fusile.frontend.numpy.ufunc_methods import accumulate


def _register(ufunc: np.ufunc, function: Any, skipping: Any, standard_name: str) -> None:
    def running(a: Any, axis: Any = None, dtype: Any = None, out: Any = None) -> Tracer:
        return accumulate(ufunc, *along(a, axis), dtype, out)

    def skipping_nan(a: Any, axis: Any = None, dtype: Any = None, out: Any = None) -> Tracer:
        return running(without_nan(a, ufunc.identity), axis, dtype, out)

    def standard(
        x: Any, /, *, axis: Any = None, dtype: Any = None, out: Any = None, include_initial: bool = False
    ) -> Tracer:
        x = as_tracer(x)
        if axis is None and x.ndim > 1:
            raise ValueError("For arrays which have more than one dimension ``axis`` argument is required.")
        if not include_initial:
            return running(x, axis, dtype, out)
        result, axis = along(running(x, axis, dtype), axis)
        first = values.constant(ufunc.identity, result.dtype, resized(result.sizes, axis, 1))
        return deliver(Tracer.new(join([first, result.load()], axis)), out)

    implements(function, method=function.__name__)(running)
    implements(skipping)(skipping_nan)
    implements(standard_name)(standard)


_register(np.add, np.cumsum, np.nancumsum, "cumulative_sum")
_register(np.multiply, np.cumprod, np.nancumprod, "cumulative_prod")


def _neighbours(x: Tracer, axis: int) -> tuple[Tracer, Tracer]:
    leading = (slice(None),) * axis
    later = x[(*leading, slice(1, None))]
    return later, cut(x, axis, 0, later.sizes[axis])


@implements(np.diff)
def diff(a: Any, n: Any = 1, axis: Any = -1, prepend: Any = NO_VALUE, append: Any = NO_VALUE) -> Tracer:
    x, n = as_tracer(a), operator.index(n)
    if n == 0:
        return x
    if n < 0:
        raise ValueError(f"order must be non-negative but got {n}")
    if not x.ndim:
        raise ValueError("diff requires input that is at least one dimensional")
    axis = axis_index(axis, x.ndim)
    parts = [as_tracer(part) for part in (prepend, x, append) if part is not NO_VALUE]
    if len(parts) > 1:
        edge = resized(x.sizes, axis, 1)
        x = np_.concatenate(
            [part if part.ndim else Tracer.new(as_value(part, part.dtype, edge)) for part in parts], axis
        )
    for _ in range(n):
        x = (np_.not_equal if x.kind == "b" else np_.subtract)(*_neighbours(x, axis))
    return x


@implements(np.trapezoid)
def trapezoid(y: Any, x: Any = None, dx: Any = 1.0, axis: Any = -1) -> Tracer:
    y = as_tracer(y)
    axis = axis_index(axis, y.ndim)
    if x is not None:
        x = as_tracer(x)
        dx = diff(x)[(..., *[None] * (y.ndim - 1 - axis))] if x.ndim == 1 else diff(x, axis=axis)
    return (np_.add(*_neighbours(y, axis)) * dx / 2.0).sum(axis)

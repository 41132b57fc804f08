"""Sums, products, extrema and their indices, and the forms of them that skip NaN."""

from __future__ import annotations

import functools
import math
from typing import Any

import numpy as np

from fusile.dialects.types import BOOL
from fusile.frontend.arrays import Tracer, values
from fusile.frontend.arrays.convert import as_tracer
from fusile.frontend.arrays.dispatch import implements
from fusile.frontend.numpy import bounds
from fusile.frontend.numpy.common import NO_VALUE, along, converted, deliver, np_
from fusile.frontend.numpy.ufunc_methods import reduce
from fusile.frontend.trace import current


def without_nan(a: Any, replacement: Any) -> Tracer:
    x = as_tracer(a)
    # As in NumPy, whose functions that skip NaN do not know that bfloat16 has one.
    return np_.where(x != x, replacement, x) if x.dtype.kind in "fc" else x


def _register_arithmetic(ufunc: np.ufunc, function: Any, skipping: Any) -> None:
    def total(
        a: Any,
        axis: Any = None,
        dtype: Any = None,
        out: Any = None,
        keepdims: Any = False,
        initial: Any = NO_VALUE,
        where: Any = True,
    ) -> Tracer:
        return reduce(ufunc, a, axis, dtype, out, keepdims, initial, where)

    def total_skipping_nan(a: Any, *arguments: Any, **keywords: Any) -> Tracer:
        return total(without_nan(a, ufunc.identity), *arguments, **keywords)

    implements(function, method=function.__name__)(total)
    implements(skipping)(total_skipping_nan)


def _extremum(
    ufunc: np.ufunc,
    /,
    a: Any,
    axis: Any = None,
    out: Any = None,
    keepdims: Any = False,
    initial: Any = NO_VALUE,
    where: Any = True,
) -> Tracer:
    return reduce(ufunc, a, axis, None, out, keepdims, initial, where)


def _truth(
    ufunc: np.ufunc, /, a: Any, axis: Any = None, out: Any = None, keepdims: Any = False, *, where: Any = True
) -> Tracer:
    return reduce(ufunc, a, axis, BOOL, out, keepdims, where=where)


def _index_of(combine: str, /, a: Any, axis: Any = None, out: Any = None, *, keepdims: Any = False) -> Tracer:
    a = as_tracer(a)
    x, searched = along(a, axis)
    if not current().holds(x.sizes[searched] - 1):
        raise ValueError(f"attempt to get arg{combine[:3]} of an empty sequence")
    x = converted(x, np.dtype(np.uint8)) if x.kind == "b" else x
    value = values.op("argreduce", x.load(), combine=combine, axis=searched)
    if keepdims is not NO_VALUE and keepdims:
        value = values.reshape(value, tuple(1 if axis is None or k == searched else n for k, n in enumerate(a.sizes)))
    return deliver(Tracer.new(value, scalar=True), out, "same_kind")


def _index_skipping_nan(combine: str, /, a: Any, axis: Any = None, out: Any = None, *, keepdims: Any = False) -> Tracer:
    a = as_tracer(a)
    result = _index_of(
        combine, without_nan(a, -math.inf if combine == "maximum" else math.inf), axis, keepdims=keepdims
    )
    if a.dtype.kind in "fc":
        bounds.require((a != a).all(axis).any(), ValueError, lambda _: "All-NaN slice encountered")
    return deliver(result, out, "same_kind")


_register_arithmetic(np.add, np.sum, np.nansum)
_register_arithmetic(np.multiply, np.prod, np.nanprod)
implements(np.max, np.amax, method="max")(functools.partial(_extremum, np.maximum))
implements(np.min, np.amin, method="min")(functools.partial(_extremum, np.minimum))
implements(np.nanmax)(functools.partial(_extremum, np.fmax))
implements(np.nanmin)(functools.partial(_extremum, np.fmin))
implements(np.any, method="any")(functools.partial(_truth, np.logical_or))
implements(np.all, method="all")(functools.partial(_truth, np.logical_and))
implements(np.argmax, method="argmax")(functools.partial(_index_of, "maximum"))
implements(np.argmin, method="argmin")(functools.partial(_index_of, "minimum"))
implements(np.nanargmax)(functools.partial(_index_skipping_nan, "maximum"))
implements(np.nanargmin)(functools.partial(_index_skipping_nan, "minimum"))


@implements(np.ptp)
def ptp(a: Any, axis: Any = None, out: Any = None, keepdims: Any = False) -> Tracer:
    x = as_tracer(a)
    return np_.subtract(x.max(axis, None, keepdims), x.min(axis, None, keepdims), out=out)


@implements(np.count_nonzero)
def count_nonzero(a: Any, axis: Any = None, *, keepdims: bool = False) -> Tracer:
    return converted(a, BOOL).sum(axis, keepdims=keepdims)

"""Comparing whole arrays, comparing within a tolerance, and finding special values."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from fusile.frontend.arrays import Tracer, values
from fusile.frontend.arrays.convert import as_tracer, weak_type
from fusile.frontend.arrays.dispatch import implements
from fusile.frontend.numpy.common import converted, np_, operand, promoted
from fusile.frontend.numpy.ufuncs import call


@implements(np.isclose)
def isclose(a: Any, b: Any, rtol: Any = 1e-5, atol: Any = 1e-8, equal_nan: bool = False) -> Tracer:
    x, y, rtol, atol = map(operand, (a, b, rtol, atol))
    if weak_type(y):
        x, y = as_tracer(x), y if weak_type(y) is complex else y * 1.0
    else:
        y = converted(y, promoted(y, 1.0))
    result = (abs(x - y) <= atol + rtol * abs(y)) & call(np.isfinite, y) | (x == y)
    return result | ((x != x) & (y != y)) if equal_nan else result


@implements(np.allclose)
def allclose(a: Any, b: Any, rtol: Any = 1e-5, atol: Any = 1e-8, equal_nan: bool = False) -> Tracer:
    return isclose(a, b, rtol, atol, equal_nan).all()


@implements(np.array_equal)
def array_equal(a1: Any, a2: Any, equal_nan: bool = False) -> Any:
    x, y = as_tracer(a1), as_tracer(a2)
    if not values.same_shape(x.sizes, y.sizes):
        return False
    return ((x == y) | ((x != x) & (y != y)) if equal_nan else x == y).all()


@implements(np.array_equiv)
def array_equiv(a1: Any, a2: Any) -> Any:
    x, y = as_tracer(a1), as_tracer(a2)
    try:
        values.common_shape(x.sizes, y.sizes)
    except ValueError:
        return False
    return (x == y).all()


def _signed(x: Any) -> Tracer:
    x = as_tracer(x)
    if x.kind == "c":
        raise TypeError(f"This operation is not supported for {x.dtype} values because it would be ambiguous.")
    return x


@implements(np.isposinf)
def isposinf(x: Any, out: Any = None) -> Tracer:
    return call(np.equal, _signed(x), math.inf, out=out)


@implements(np.isneginf)
def isneginf(x: Any, out: Any = None) -> Tracer:
    return call(np.equal, _signed(x), -math.inf, out=out)


@implements(np.nan_to_num)
def nan_to_num(x: Any, copy: bool = True, nan: Any = 0.0, posinf: Any = None, neginf: Any = None) -> Tracer:
    x = as_tracer(x)
    result = x.copy("K")[...] if copy or x.is_scalar else x
    if x.kind == "c":
        for part in (result.real, result.imag):
            nan_to_num(part, False, nan, posinf, neginf)
    elif x.dtype.kind == "f":
        limits = np.finfo(x.dtype)
        cases = [
            (x != x, nan),
            (x == math.inf, limits.max if posinf is None else posinf),
            (x == -math.inf, limits.min if neginf is None else neginf),
        ]
        for found, replacement in cases:
            np_.copyto(result, replacement, where=found)
    return result if result.ndim else result[()]

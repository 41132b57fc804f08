"""Elementwise functions that are not ufuncs."""

from __future__ import annotations

import math
import operator
from typing import Any

import numpy as np

from fusile.dialects.types import FLOAT64
from fusile.frontend.arrays import Tracer
from fusile.frontend.arrays.convert import as_tracer
from fusile.frontend.arrays.dispatch import implements
from fusile.frontend.numpy.common import converted, deliver, from_parts, np_, result_dtype, working
from fusile.frontend.numpy.constants import implements_or_folds

_ASYMPTOTIC, _SERIES_TERMS, _ASYMPTOTIC_TERMS = 20, 35, 25
"""From where `i0` takes its asymptotic expansion, and the terms that give float64's digits on either side."""


@implements(np.round, np.around, method="round")
def round_(a: Any, decimals: Any = 0, out: Any = None) -> Tracer:
    """Each step rounds to the array's dtype, as in NumPy: here, more precision would give other whole numbers."""
    x, decimals = as_tracer(a), operator.index(decimals)
    dtype = result_dtype(np.round, x, decimals=decimals)
    if x.kind == "c":
        result = from_parts(round_(x.real, decimals), round_(x.imag, decimals))
    elif x.kind in "iu" and decimals >= 0:
        result = +x
    elif decimals == 0:
        result = np_.rint(x)
    else:
        x, scale = x if x.kind == "f" else converted(x, FLOAT64), float(f"1e{abs(decimals)}")
        result = np_.rint(x * scale) / scale if decimals > 0 else np_.rint(x / scale) * scale
    return deliver(converted(result, dtype), out, "same_kind")


@implements(np.fix)
def fix(x: Any, out: Any = None) -> Tracer:
    return np_.trunc(as_tracer(x), out=out)


@implements(np.sinc)
def sinc(x: Any) -> Tracer:
    x = as_tracer(x)
    dtype = result_dtype(np.sinc, x)
    angle = converted(x, working(dtype)) * math.pi
    # Near 0 the quotient's derivatives cancel, and those of its series do not.
    square = angle * angle
    series = 1 + square * (-1 / 6 + square * (1 / 120 + square * (-1 / 5040 + square * (1 / 362880))))
    return converted(
        np_.where((abs(square) if x.kind == "c" else square) < 0.01, series, np_.sin(angle) / angle)[()], dtype
    )


@implements_or_folds(np.i0)
def i0(x: Any) -> Tracer:
    """The Bessel function of Kaiser's window. Both sums have only positive terms."""
    x = as_tracer(x)
    if x.kind == "c":
        raise TypeError("i0 not supported for complex values")
    dtype = x.dtype if x.dtype.kind == "f" else FLOAT64
    size = abs(converted(x, FLOAT64))
    is_small = size < _ASYMPTOTIC
    small, large = np_.where(is_small, size, 0), np_.where(is_small, _ASYMPTOTIC, size)
    series = _nested(small * small / 4, [1 / k**2 for k in range(1, _SERIES_TERMS)])
    expansion = _nested(1 / large, [(2 * k - 1) ** 2 / (8 * k) for k in range(1, _ASYMPTOTIC_TERMS)])
    return converted(np_.where(is_small, series, np_.exp(large) * expansion / np_.sqrt(2 * np.pi * large)), dtype)


def _nested(x: Tracer, ratios: list[float]) -> Any:
    """The power series that starts at 1, each of whose coefficients is so many times the one before."""
    total: Any = 1
    for ratio in reversed(ratios):
        total = 1 + x * ratio * total
    return total

"""`scipy.special`. SciPy is never imported: a function of it can only be called once the user has done that."""

from __future__ import annotations

import sys
from types import FunctionType
from typing import Any

import numpy as np

from fusile.frontend.arrays import Tracer
from fusile.frontend.arrays.convert import as_tracer
from fusile.frontend.arrays.dispatch import Implementation, reporting
from fusile.frontend.numpy.common import converted, np_, promoted, without_derivative, working


def is_scipys(function: Any) -> bool:
    """With SCIPY_ARRAY_API set, each ufunc has a wrapper."""
    found = getattr(sys.modules.get("scipy.special"), function.__name__, None)
    return found is function or getattr(found, "__wrapped__", None) is function


def function_for(function: Any) -> Implementation | None:
    if type(function) is FunctionType and function.__name__ in _FUNCTIONS and is_scipys(function):
        return reporting(_FUNCTIONS[function.__name__], function.__name__)
    return None


def _peak(x: Tracer, axis: Any, **options: Any) -> Tracer:
    """A shift that changes no result, and so needs no derivative."""
    return without_derivative(x).max(axis, keepdims=True, **options)


def _finite_peak(x: Tracer, axis: Any) -> Tracer:
    peak = _peak(x, axis, initial=-np.inf if x.kind == "f" else None)
    return np_.where(np_.isfinite(peak), peak, 0)


def softmax(x: Any, axis: Any = None) -> Tracer:
    x = as_tracer(x)
    wide = converted(x, working(x.dtype))
    weights = np_.exp(wide - _peak(wide, axis))
    result = weights / weights.sum(axis, keepdims=True)
    return converted(result, x.dtype) if x.kind == "f" else result


def log_softmax(x: Any, axis: Any = None) -> Tracer:
    x = as_tracer(x)
    wide = converted(x, working(x.dtype))
    shifted = wide - _finite_peak(wide, axis)
    result = shifted - np_.log(np_.exp(shifted).sum(axis, keepdims=True))
    return converted(result, x.dtype) if x.kind == "f" else result


def logsumexp(a: Any, axis: Any = None, *, keepdims: bool = False) -> Tracer:
    """The largest terms are counted apart from the rest, so that `log1p` keeps a result near 0 accurate."""
    a = as_tracer(a)
    if a.kind == "c":
        shift = _finite_peak(a.real, axis)
        total = np_.log(np_.exp(a - shift).sum(axis, keepdims=True)) + shift
        return (total if keepdims else total.squeeze(axis))[()]
    dtype = promoted(a, 0.0)
    x = np_.atleast_1d(converted(a, working(dtype)))
    peak = _peak(x, axis, initial=-np.inf)
    is_peak = x == peak
    count = is_peak.sum(axis, x.dtype, keepdims=True)
    rest = (np_.exp(x - peak) - is_peak).sum(axis, keepdims=True)
    result = np_.where(np_.isfinite(peak), np_.log1p(rest / count) + np_.log(count) + peak, peak)
    return converted(result if keepdims else result.squeeze(axis), dtype)[()]


_FUNCTIONS: dict[str, Implementation] = {"softmax": softmax, "log_softmax": log_softmax, "logsumexp": logsumexp}

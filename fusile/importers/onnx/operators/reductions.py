"""Reductions, running totals, and the places of the greatest and least elements."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

import fusile as fs
from fusile.importers.onnx.operators.elementwise import divide
from fusile.importers.onnx.operators.options import only
from fusile.importers.onnx.registry import operator
from fusile.nn.activations import peak_of
from fusile.nn.floats import narrowed, widened
from fusile.nn.module import Array
from fusile.nn.options import axis_of
from fusile.nn.paths import is_float

Axes = tuple[int, ...]


def _working(x: Array) -> Array:
    """Floats in 32 bits or more. Integers stay exact."""
    return widened(x)[0] if is_float(x) else x


def _extremes(x: Array) -> tuple[Any, Any]:
    """The maximum and the minimum of no elements."""
    if x.dtype == bool:
        return False, True
    return (-np.inf, np.inf) if is_float(x) else (np.iinfo(x.dtype).min, np.iinfo(x.dtype).max)


def _total(x: Array, axes: Axes) -> Array:
    return x.sum(axes, keepdims=True)


def _mean(x: Array, axes: Axes) -> Array:
    total = _total(x, axes)
    return divide(total, math.prod([x.shape[axis] for axis in axes]))


def log_normaliser(shifted: Array, axes: Axes) -> Array:
    """log(sum(exp(shifted))), where the greatest is 0. Its term of 1 stays out of the sum, which keeps small ones."""
    ones = (shifted == 0).astype(shifted.dtype)
    return np.log1p(_total(np.exp(shifted) - ones, axes) + (_total(ones, axes) - 1))


def _log_sum_exp(x: Array, axes: Axes) -> Array:
    x = widened(x)[0]
    peak = peak_of(x, axes)
    peak = np.where(np.isfinite(peak), peak, 0)
    return log_normaliser(x - peak, axes) + peak


REDUCTIONS: dict[str, Callable[[Array, Axes], Array]] = {
    "ReduceSum": _total,
    "ReduceMean": _mean,
    "ReduceProd": lambda x, axes: x.prod(axes, keepdims=True),
    "ReduceMax": lambda x, axes: x.max(axes, keepdims=True, initial=_extremes(x)[0]),
    "ReduceMin": lambda x, axes: x.min(axes, keepdims=True, initial=_extremes(x)[1]),
    "ReduceL1": lambda x, axes: _total(np.abs(x), axes),
    "ReduceL2": lambda x, axes: np.sqrt(_total(np.square(widened(x)[0]), axes)),
    "ReduceSumSquare": lambda x, axes: _total(np.square(x), axes),
    "ReduceLogSum": lambda x, axes: np.log(_total(x, axes)),
    "ReduceLogSumExp": _log_sum_exp,
}
"""Each keeps the axes that it reduces."""


def _register_reduction(name: str, function: Callable[[Array, Axes], Array]) -> None:
    @operator(name, since=13 if name == "ReduceSum" else 18, known=("axes",))
    def reduce(x: Array, axes: Any = None, *, keepdims: int = 1, noop_with_empty_axes: int = 0) -> Array:
        listed = [axes] if isinstance(axes, int) else axes or ([] if noop_with_empty_axes else range(x.ndim))
        reduced = tuple(sorted({axis_of(x.shape, axis) for axis in listed}))
        y = function(_working(x), reduced)
        return narrowed(y if keepdims else np.squeeze(y, reduced), x.dtype)

    @operator(name)
    def reduce_by_attribute(x: Array, *, axes: Sequence[int] | None = None, keepdims: int = 1) -> Array:
        return reduce(x, axes, keepdims=keepdims)


def _register_search(name: str, function: Callable[..., Array]) -> None:
    @operator(name)
    def search(x: Array, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0) -> Array:
        if select_last_index:
            return x.shape[axis] - 1 - search(np.flip(x, axis), axis=axis, keepdims=keepdims)
        return function(x, axis, keepdims=bool(keepdims))


def _register_running(name: str, combine: np.ufunc) -> None:
    @operator(name, known=("axis",))
    def accumulate(x: Array, axis: Any, *, exclusive: int = 0, reverse: int = 0) -> Array:
        axis = axis_of(x.shape, only("axis", axis))
        terms = _working(np.flip(x, axis) if reverse else x)
        totals = combine.accumulate(terms, axis, terms.dtype)
        if exclusive:
            widths = [(int(other == axis), 0) for other in range(x.ndim)]
            totals = np.pad(totals, widths, constant_values=combine.identity)[(*[slice(None)] * axis, slice(-1))]
        return narrowed(np.flip(totals, axis) if reverse else totals, x.dtype)


for name, function in REDUCTIONS.items():
    _register_reduction(name, function)
_register_search("ArgMax", np.argmax)
_register_search("ArgMin", np.argmin)
_register_running("CumSum", np.add)
_register_running("CumProd", np.multiply)


@operator("LogCumSumExp")
def log_cumsum_exp(x: Array, *, axis: int = 0) -> Array:
    return narrowed(np.logaddexp.accumulate(_working(x), axis), x.dtype)


@operator("TopK", since=10, known=("k",))
def top(x: Array, k: Any, *, axis: int = -1, largest: int = 1, sorted: int = 1) -> tuple[Array, Array]:
    """The results are always sorted. NaN is the greatest, and of equal elements the first comes first."""
    axis, k = axis_of(x.shape, axis), only("k", k)
    fs.require(0 <= k <= x.shape[axis], "k must lie between 0 and the size of the axis.")
    keys, before = _working(x), (slice(None),) * axis
    if largest:
        size, backward = x.shape[axis], np.argsort(np.flip(keys, axis), axis, stable=True)
        places = size - 1 - np.flip(backward[(*before, slice(size - k, None))], axis)
    else:
        places = np.argsort(keys, axis, stable=True)[(*before, slice(k))]
    return np.take_along_axis(x, places, axis), places


@operator("TopK")
def top_by_attribute(x: Array, *, k: int, axis: int = -1) -> tuple[Array, Array]:
    return top(x, k, axis=axis)

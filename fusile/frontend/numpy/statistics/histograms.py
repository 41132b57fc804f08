"""Counting values, and the bins that they fall in. Each count is one scatter."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from fusile.dialects.sizes import Size, product
from fusile.dialects.types import FLOAT64, INT64
from fusile.errors import Error
from fusile.frontend.arrays import Tracer, values
from fusile.frontend.arrays.convert import as_tracer, is_sequence, to_size
from fusile.frontend.numpy import bounds
from fusile.frontend.numpy.algorithms import branch, filled, pick, placed, stored
from fusile.frontend.numpy.common import (
    check_cast,
    converted,
    cut,
    np_,
    operand,
    promoted,
    size_scalar,
)
from fusile.frontend.numpy.constants import folded, implements_or_folds
from fusile.frontend.numpy.protocols import are_known
from fusile.frontend.numpy.statistics.binning import bin_along_line, bin_among_equals, bin_of
from fusile.frontend.scalars import from_size
from fusile.frontend.trace import current, fail


@implements_or_folds(np.bincount)
def bincount(x: Any, /, weights: Any = None, minlength: Any = 0) -> Tracer:
    x, length = as_tracer(x), to_size(minlength)
    if x.kind not in "biu":
        check_cast(x.dtype, INT64, "safe")
    if x.ndim != 1:
        raise ValueError(f"object {'too deep' if x.ndim else 'of too small depth'} for desired array")
    if not current().holds(length):
        raise ValueError("'minlength' must not be negative")
    if weights is not None:
        weights = as_tracer(weights)
        check_cast(weights.dtype, FLOAT64, "safe")
        if not values.same_shape(weights.sizes, x.sizes):
            raise ValueError("The weights and list don't have the same length.")
    if are_known(x, weights):
        return folded(np.bincount, x, weights, minlength)
    if are_known(x):
        length = folded(np.bincount, x, None, minlength).sizes[0]
    elif length == 0 and 0 not in x.sizes:
        raise fail(
            "The length of `np.bincount` depends on array values, which are unknown until the compiled function runs.",
            "give `minlength`, a number that every value is below.",
        )
    index = converted(x, INT64)
    weights = None if weights is None or 0 in x.sizes else converted(weights, FLOAT64)
    if bounds.is_within(bounds.interval(index.load()), 0, length - 1):
        return _counted(index, weights, length)
    if weights is not None:
        _require_below(index, length)
        return _counted(index, weights, length)
    # A bin at each end catches the values out of range, which spares a pass to look for them.
    counts = _counted(index + 1, None, length + 2)
    branch(counts[0] + counts[-1] > 0, lambda: _require_below(index, length), lambda: [])
    return cut(counts, 0, 1, length).copy()


def _require_below(index: Tracer, length: Size) -> list[Tracer]:
    def error(found: int) -> Error:
        if found < 0:
            return fail("'list' argument must have no negative elements", "check the values.", ValueError)
        cause = f"`np.bincount` was given the value {found}, but is compiled for a result of `minlength` counts."
        return fail(cause, "give a `minlength` that every value is below.")

    # As an unsigned number a negative one is the largest, so one pass finds either fault.
    worst = index.astype(np.uint64).max(initial=0).astype(INT64)
    failed = ((worst < 0) | (worst >= size_scalar(length))) & (size_scalar(index.sizes[0]) > 0)
    current().check(failed.load(), worst.load(), error)
    return []


def _counted(index: Tracer, weights: Tracer | None, length: Size) -> Tracer:
    terms = (
        filled(1, index, index.sizes) if weights is None else Tracer.new(values.restate(weights.load(), index.sizes))
    )
    return placed(filled(0, terms, (length,)), 0, index, terms, "add")


class _Bins:
    """The bins along one axis. Each includes its left edge, and the last includes its right edge too."""

    def __init__(self, x: Tracer, bins: Any, range: Any, keeps_precision: bool) -> None:
        """With `keeps_precision`, equal bins are in the dtype of the data, and rounding must leave each a width."""
        self._x, self._are_equal = x, keeps_precision and not is_sequence(bins)
        if is_sequence(bins):
            self.edges = edges = as_tracer(bins)
            if edges.ndim != 1:
                raise ValueError("`bins` must be 1d, when an array")
            message = "`bins` must increase monotonically, when an array"
            bounds.require((edges[:-1] > edges[1:]).any(), ValueError, lambda _: message)
            self.count = edges[1:].sizes[0]
            return
        self.count = to_size(bins)
        if not current().holds(self.count - 1):
            raise ValueError("`bins` must be positive, when an integer")
        first, last = _outer_edges(x, range)
        dtype = promoted(first, last, x) if keeps_precision else promoted(first, last)
        dtype = FLOAT64 if dtype.kind in "biu" else dtype
        is_point = as_tracer(first == last)
        first, last = (as_tracer(end, promoted(first, last, 0.5)) for end in (first, last))
        first, last = np_.where(is_point, first - 0.5, first), np_.where(is_point, last + 0.5, last)
        self.edges = edges = np_.linspace(first, last, from_size(self.count + 1), dtype=dtype)
        if keeps_precision:
            message = "Too many bins for data range. Cannot create {} finite-sized bins."
            bounds.require((edges[:-1] >= edges[1:]).any(), ValueError, message.format, size_scalar(self.count))

    def index(self) -> Tracer:
        """Each value's bin, or `count` if it is in none."""
        dtype, count = promoted(self._x, self.edges), size_scalar(self.count)
        x, edges = converted(self._x, dtype), converted(self.edges, dtype)
        is_inside = (x >= pick(edges, 0, size_scalar(0))) & (x <= pick(edges, 0, count))
        if self._are_equal and dtype.kind == "c":
            found = bin_along_line(x, edges, is_inside)
        else:
            found = bin_among_equals(x, edges) if self._are_equal else bin_of(x, edges)
        return np_.where(is_inside, found, count)


def _outer_edges(x: Tracer, range: Any) -> tuple[Any, Any]:
    if range is not None:
        first, last = map(operand, range)
        bounds.require(as_tracer(first > last), ValueError, lambda _: "max must be larger than min in range parameter.")
    elif current().equal(x.sizes[0], 0):
        return 0, 1
    else:
        first, last = x.min(), x.max()
    message = f"{'autodetected' if range is None else 'supplied'} range is not finite"
    bounds.require(~(np_.isfinite(as_tracer(first)) & np_.isfinite(as_tracer(last))), ValueError, lambda _: message)
    return first, last


def _flattened(a: Any, bins: Any, weights: Any) -> tuple[Tracer, Tracer | None]:
    x = as_tracer(a)
    if isinstance(bins, str):
        np.histogram_bin_edges([], bins)
        cause = f"With bins={bins!r} the number of bins depends on values that are unknown until the function runs."
        raise fail(cause, "give a number of bins, or their edges.")
    if weights is not None:
        weights = as_tracer(weights)
        if not values.same_shape(weights.sizes, x.sizes):
            raise ValueError("weights should have the same shape as a.")
    return (x.astype(np.uint8) if x.kind == "b" else x).ravel(), None if weights is None else weights.ravel()


@implements_or_folds(np.histogram_bin_edges)
def histogram_bin_edges(a: Any, bins: Any = 10, range: Any = None, weights: Any = None) -> Tracer:
    return _Bins(_flattened(a, bins, weights)[0], bins, range, keeps_precision=True).edges


@implements_or_folds(np.histogram)
def histogram(
    a: Any, bins: Any = 10, range: Any = None, density: Any = None, weights: Any = None
) -> tuple[Tracer, Tracer]:
    x, weights = _flattened(a, bins, weights)
    axis = _Bins(x, bins, range, keeps_precision=True)
    wide = (
        None
        if weights is None
        else converted(weights, promoted(weights, as_tracer(0.0 if weights.kind in "fc" else 0)))
    )
    counts = cut(_counted(stored(axis.index()), wide, axis.count + 1), 0, 0, axis.count)
    counts = counts.astype(INT64 if weights is None else weights.dtype)
    return counts / np_.diff(axis.edges).astype(FLOAT64) / counts.sum() if density else counts, axis.edges


@implements_or_folds(np.histogramdd)
def histogramdd(
    sample: Any, bins: Any = 10, range: Any = None, density: Any = None, weights: Any = None
) -> tuple[Tracer, list[Tracer]]:
    is_table = isinstance(sample, Tracer | np.ndarray) and sample.ndim == 2
    columns: Sequence[Tracer] = list(as_tracer(sample).T if is_table else np_.atleast_2d(as_tracer(sample)))
    if columns[0].ndim != 1:
        raise ValueError("sample must have at most two axes")
    bins = list(bins) if is_sequence(bins) else [bins] * len(columns)
    ranges = [None] * len(columns) if range is None else list(range)
    if len(bins) != len(columns):
        raise ValueError("The dimension of bins must be equal to the dimension of the sample x.")
    if len(ranges) != len(columns):
        raise ValueError("range argument must have one entry per dimension")
    if weights is not None:
        weights = converted(weights, FLOAT64)
        if not values.same_shape(weights.sizes, columns[0].sizes):
            raise ValueError("The weights and list don't have the same length.")
    axes = [_Bins(*parts, keeps_precision=False) for parts in zip(columns, bins, ranges)]
    index, shape = size_scalar(0), tuple(axis.count + 1 for axis in axes)
    for axis, size in zip(axes, shape):
        index = index * size_scalar(size) + axis.index()
    counts = Tracer.new(values.reshape(_counted(stored(index), weights, product(shape)).load(), shape)).astype(FLOAT64)
    result = counts = counts[(slice(-1),) * len(axes)]
    if density:
        for widths in np_.meshgrid(*(np_.diff(axis.edges) for axis in axes), sparse=True, indexing="ij"):
            result = result / widths
        result = result / counts.sum()
    return result, [axis.edges for axis in axes]


@implements_or_folds(np.histogram2d)
def histogram2d(
    x: Any, y: Any, bins: Any = 10, range: Any = None, density: Any = None, weights: Any = None
) -> tuple[Tracer, ...]:
    x, y = as_tracer(x), as_tracer(y)
    if not values.same_shape(x.sizes, y.sizes):
        raise ValueError("x and y must have the same length.")
    if is_sequence(bins):
        count = bins.sizes[0] if isinstance(bins, Tracer) else len(bins)
        bins = [bins, bins] if current().holds(count - 3) else bins
    counts, edges = histogramdd([x, y], bins, range, density, weights)
    return counts, *edges

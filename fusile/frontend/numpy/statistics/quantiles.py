"""Medians, quantiles and percentiles. Each is one element of the sorted sample, or lies between two."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from fusile.dialects.sizes import product
from fusile.dialects.types import FLOAT64, INT64, Shape
from fusile.frontend.arrays import Tracer, values
from fusile.frontend.arrays.convert import as_tracer, weak_type
from fusile.frontend.numpy import bounds
from fusile.frontend.numpy.common import (
    NO_VALUE,
    axis_tuple,
    converted,
    deliver,
    np_,
    result_dtype,
    size_scalar,
    working,
)
from fusile.frontend.numpy.constants import implements_or_folds
from fusile.frontend.numpy.statistics.moments import weights_along
from fusile.frontend.numpy.statistics.order_statistics import neighbours
from fusile.frontend.trace import current


class Padded(NamedTuple):
    """A sample with gaps, which hold a number that sorts last."""

    array: Tracer
    present: Tracer


class _Rows:
    """An array with the axes to reduce merged into its last."""

    def __init__(self, a: Any, axis: Any, keepdims: Any, skips_nan: bool) -> None:
        a, present = a if isinstance(a, Padded) else (a, None)
        self.array = x = as_tracer(a)
        self.axes = axis_tuple(axis, x.ndim)
        self._kept = [axis for axis in range(x.ndim) if axis not in self.axes]
        self.x, self._skips_nan = self.merged(x), skips_nan and x.kind in "fc"
        self.count = (self.x == self.x).sum(-1) if self._skips_nan else size_scalar(self.x.sizes[-1])
        if present is not None:
            self.count = self.count - self.merged(~present).sum(-1)
        self._shape = self.x.sizes[:-1]
        self._keeps = keepdims is not NO_VALUE and bool(keepdims)
        if self._keeps:
            self._shape = tuple(1 if axis in self.axes else size for axis, size in enumerate(x.sizes))

    def merged(self, x: Tracer) -> Tracer:
        shape = (*(x.sizes[axis] for axis in self._kept), product(x.sizes[axis] for axis in self.axes))
        return Tracer.new(values.reshape(values.transpose(x.load(), [*self._kept, *sorted(self.axes)]), shape))

    def leading(self, item: Tracer) -> Tracer:
        """One number for each row, or for all, with an axis in front and one for each of the rows' own."""
        return item[(None,) * (self.x.ndim - item.ndim)]

    def finish(self, result: Tracer, leading: Shape, out: Any) -> Tracer:
        if result.kind in "fc":
            is_void = self.count == 0
            if self.x.kind in "fc" and not self._skips_nan:
                is_void = is_void | (self.x != self.x).any(-1)
            result = np_.where(is_void, result.dtype.type(np.nan), result)
            if result.kind == "c" and not self._skips_nan:  # The mean of nothing is 0 / 0 in both parts.
                result = np_.where(self.count == 0, result.dtype.type(complex(np.nan, np.nan)), result)
        return deliver(Tracer.new(values.reshape(result.load(), leading + self._shape), scalar=not self._keeps), out)


def _median(
    skips_nan: bool, /, a: Any, axis: Any = None, out: Any = None, overwrite_input: Any = False, keepdims: Any = False
) -> Tracer:
    rows = _Rows(a, axis, keepdims, skips_nan)
    dtype, length = rows.x.dtype if rows.x.kind in "fc" else FLOAT64, rows.x.sizes[-1]
    pair = neighbours(rows.x, rows.leading(np_.maximum(rows.count - 1, 0) // 2))
    middle, following = (converted(item, working(dtype)) for item in pair)
    if skips_nan or isinstance(a, Padded) or not isinstance(length, int) or length % 2 == 0:
        middle = np_.where(rows.count % 2 == 1, middle, (middle + following) / 2)
    return rows.finish(converted(middle, dtype), (), out)


def _plotting_position(alpha: float, beta: float) -> Callable[[Tracer, Tracer], Tracer]:
    return lambda n, q: n * q + (alpha + q * (1 - alpha - beta)) - 1


def _nearest_even_order(n: Tracer, q: Tracer) -> Tracer:
    place = n * q - 1 - 0.5
    return np_.where(place % 2 == 1, place, np_.floor(place) + 1)


_DISCRETE: dict[str, Callable[[Tracer, Tracer], Tracer]] = {
    "inverted_cdf": lambda n, q: np_.ceil(n * q - 1),
    "closest_observation": _nearest_even_order,
    "lower": lambda n, q: np_.floor((n - 1) * q),
    "higher": lambda n, q: np_.ceil((n - 1) * q),
    "nearest": lambda n, q: np_.rint((n - 1) * q),
}
"""The rank of quantile `q` among `n` values."""

_CONTINUOUS: dict[str, Callable[[Tracer, Tracer], Tracer]] = {
    "linear": lambda n, q: (n - 1) * q,
    "midpoint": lambda n, q: 0.5 * (np_.floor((n - 1) * q) + np_.ceil((n - 1) * q)),
    "averaged_inverted_cdf": lambda n, q: n * q - 1,
    "interpolated_inverted_cdf": _plotting_position(0, 1),
    "hazen": _plotting_position(0.5, 0.5),
    "weibull": _plotting_position(0, 0),
    "median_unbiased": _plotting_position(1 / 3, 1 / 3),
    "normal_unbiased": _plotting_position(3 / 8, 3 / 8),
}
"""Likewise, but a fraction lies between two ranks."""


def _quantile(
    skips_nan: bool,
    whole: int,
    /,
    a: Any,
    q: Any,
    axis: Any = None,
    out: Any = None,
    overwrite_input: Any = False,
    method: str = "linear",
    keepdims: Any = False,
    *,
    weights: Any = None,
) -> Tracer:
    rows, is_weak, q = _Rows(a, axis, keepdims, skips_nan), weak_type(q) is not None, as_tracer(q)
    if rows.x.kind == "c":
        raise TypeError("a must be an array of real numbers")
    if method not in _DISCRETE | _CONTINUOUS:
        raise ValueError(f"{method!r} is not a valid method. Use one of: {', '.join(_DISCRETE | _CONTINUOUS)}")
    if q.ndim > 2:
        raise ValueError("q must be a scalar or 1d")
    q = q if whole == 1 else q / whole
    message = f"{'Quantiles' if whole == 1 else 'Percentiles'} must be in the range [0, {whole}]"
    bounds.require(~((q >= 0) & (q <= 1)).all(), ValueError, lambda _: message)
    if skips_nan and 0 in rows.array.sizes:
        return np_.nanmean(rows.array, axis, out=out, keepdims=keepdims)
    if not (skips_nan and rows.x.kind == "f" or current().holds(rows.x.sizes[-1] - 1, IndexError)):
        raise IndexError("index -1 is out of bounds for axis 0 with size 0")
    levels = q.ravel()[(..., *[None] * (rows.x.ndim - 1))]
    if weights is None:
        return rows.finish(_unweighted(rows, levels, method, is_weak), q.sizes, out)
    if method != "inverted_cdf":
        raise ValueError(f"Only method 'inverted_cdf' supports weights. Got: {method}.")
    weights = rows.merged(np_.broadcast_to(weights_along(rows.array, weights, axis), rows.array.shape))
    return rows.finish(_weighted(rows.x, levels, weights, skips_nan), q.sizes, out)


def _unweighted(rows: _Rows, q: Tracer, method: str, is_weak: bool) -> Tracer:
    count, last = converted(rows.count, q.dtype if q.kind == "f" else INT64), np_.maximum(rows.count - 1, 0)
    place = (_DISCRETE | _CONTINUOUS)[method](count, q)
    rank = np_.floor(place).astype(INT64)
    lower, upper = neighbours(rows.x, np_.clip(rank, 0, last))
    if method in _DISCRETE or method == "linear" and q.kind != "f":
        return lower
    upper, share = np_.where((rank < 0) | (rank >= last), lower, upper), place - np_.floor(place)
    if method == "averaged_inverted_cdf":
        share = np_.where(share == 0, 0.5, 1.0).astype(share.dtype)
    # From the nearer end, so that the result is monotonic and reaches both.
    span, dtype = upper - lower, result_dtype(np.multiply, lower, 0.5 if is_weak else share)
    return np_.where(share < 0.5, lower + span * converted(share, dtype), upper - span * converted(1 - share, dtype))


def _weighted(x: Tracer, q: Tracer, weights: Tracer, skips_nan: bool) -> Tracer:
    bounds.require((weights < 0).any(), ValueError, lambda _: "Weights must be non-negative.")
    order = x.argsort(-1)
    x, weights = (np_.take_along_axis(item, order, -1) for item in (x, converted(weights, FLOAT64)))
    counts = x == x if skips_nan else np_.ones_like(x, bool)
    totals = np_.where(counts, weights, 0).cumsum(-1)
    shares = totals / totals[..., -1:]
    message = "Weights included NaN, inf or were all zero."
    bounds.require((np_.isnan(shares) & counts).any(), ValueError, lambda _: message)
    shares = shares.astype(q.dtype) if q.kind == "f" else shares
    rank = ((shares < q[..., None]) | (shares == 0)).sum(-1, keepdims=True)
    return np_.take_along_axis(x[None], rank, -1)[..., 0]


implements_or_folds(np.median)(functools.partial(_median, False))
implements_or_folds(np.nanmedian)(functools.partial(_median, True))
implements_or_folds(np.quantile)(functools.partial(_quantile, False, 1))
implements_or_folds(np.nanquantile)(functools.partial(_quantile, True, 1))
implements_or_folds(np.percentile)(functools.partial(_quantile, False, 100))
implements_or_folds(np.nanpercentile)(functools.partial(_quantile, True, 100))

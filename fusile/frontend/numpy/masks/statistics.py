"""Order statistics, histograms, covariance and interpolation. Most take the mask as a weight."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from fusile.dialects.types import BOOL, INT64
from fusile.frontend.arrays import Tracer
from fusile.frontend.arrays.convert import as_tracer, as_value
from fusile.frontend.arrays.dispatch import Implementation
from fusile.frontend.numpy.common import NO_VALUE, axis_tuple, np_, positions
from fusile.frontend.numpy.masks.alignment import aligned, common_extent
from fusile.frontend.numpy.masks.elementwise import looking_up
from fusile.frontend.numpy.masks.mask import Extent, Mask, count_of, flags_of, gathered
from fusile.frontend.numpy.masks.reductions import reduced, require_elements, weakest
from fusile.frontend.numpy.masks.selection import (
    Selection,
    filled,
    inside,
    keyword_rule,
    parts,
    rule,
    selections_in,
)
from fusile.frontend.numpy.statistics.quantiles import Padded
from fusile.frontend.trace import current


@keyword_rule("median nanmedian nanquantile nanpercentile", False)
@keyword_rule("quantile percentile", True)
def _ranked(
    needs_elements: bool, plain: Implementation, a: Any, axis: Any = None, out: Any = None, **rest: Any
) -> Tracer:
    (full, extents), keepdims = parts(a), rest.get("keepdims", NO_VALUE)
    axes = axis_tuple(axis, full.ndim)
    if others := selections_in([rest.get("q")]):
        raise others[0].error
    if needs_elements:
        require_elements(extents, axes, IndexError, "index -1 is out of bounds for axis 0 with size 0")
    if rest.get("weights") is not None:
        own = extents if np_.ndim(rest["weights"]) == full.ndim else [extents[k] for k in axes]
        rest["weights"] = aligned(rest["weights"], own)
    present = Tracer.new(as_value(inside(extents, axes), BOOL, full.sizes))
    result = plain(Padded(filled(a, weakest("minimum", full)), present), axis=axis, **rest)
    kept = [
        1 if k in axes else e for k, e in enumerate(extents) if k not in axes or keepdims is not NO_VALUE and keepdims
    ]
    return reduced(result, [*[1] * (result.ndim - len(kept)), *kept], (), out)


def _samples(*items: Any) -> tuple[Extent, list[Any]]:
    """The extent that some arrays of one axis share, and their full forms for it. None passes through."""
    arrays = [None if item is None else as_tracer(item) for item in items]
    if any(x is not None and x.ndim != 1 for x in arrays):
        raise ValueError("each array of samples must have one axis")
    extent = common_extent([parts(x)[1][0] for x in arrays if x is not None], stretches=False)
    return extent, [None if x is None else aligned(x, [extent]) for x in arrays]


@rule("bincount")
def _bincount(plain: Implementation, x: Any, /, weights: Any = None, minlength: Any = 0) -> Tracer:
    extent, (x, weights) = _samples(x, weights)
    return plain(x, flags_of(extent), minlength).astype(INT64) if weights is None else plain(x, weights, minlength)


def _range_of(x: Tracer, extent: Extent) -> tuple[Tracer, Tracer]:
    x, flags, is_empty = x.astype(np.uint8) if x.kind == "b" else x, flags_of(extent), count_of(extent) == 0
    low, high = x.min(where=flags, initial=weakest("minimum", x)), x.max(where=flags, initial=weakest("maximum", x))
    return np_.where(is_empty, 0, low)[()], np_.where(is_empty, 1, high)[()]


@keyword_rule("histogram histogram_bin_edges")
def _histogram(plain: Implementation, a: Any, range: Any = None, weights: Any = None, **rest: Any) -> Any:
    extent, (x, weights) = _samples(as_tracer(a).ravel(), None if weights is None else as_tracer(weights).ravel())
    weights = flags_of(extent).astype(INT64) if weights is None else weights
    return plain(x, range=_range_of(x, extent) if range is None else range, weights=weights, **rest)


def _binning(columns: Sequence[Any], range: Any, weights: Any) -> tuple[list[Tracer], dict[str, Any]]:
    extent, (*fulls, weights) = _samples(*columns, weights)
    given = [None] * len(fulls) if range is None else range
    ranges = [_range_of(x, extent) if ends is None else ends for x, ends in zip(fulls, given, strict=True)]
    return fulls, {"range": ranges, "weights": flags_of(extent) if weights is None else weights}


@keyword_rule("histogram2d")
def _histogram2d(plain: Implementation, x: Any, y: Any, range: Any = None, weights: Any = None, **rest: Any) -> Any:
    fulls, keywords = _binning([x, y], range, weights)
    return plain(*fulls, **keywords, **rest)


@keyword_rule("histogramdd")
def _histogramdd(plain: Implementation, sample: Any, range: Any = None, weights: Any = None, **rest: Any) -> Any:
    columns = sample if not isinstance(sample, Tracer) else list(sample.T) if sample.ndim > 1 else [sample]
    fulls, keywords = _binning(columns, range, weights)
    return plain(fulls, **keywords, **rest)


@keyword_rule("cov")
def _cov(plain: Implementation, m: Any, y: Any = None, rowvar: Any = True, **rest: Any) -> Tracer:
    arrays = [as_tracer(item) for item in (m, y) if item is not None]
    x = np_.concatenate([np_.atleast_2d(part) if rowvar or part.ndim < 2 else part.T for part in arrays])
    variables, observations = parts(x)[1]
    if isinstance(variables, Mask):
        raise variables.error
    given = {name: rest.pop(name, None) for name in ("fweights", "aweights")}
    weights = {name: aligned(item, [observations]) for name, item in given.items() if item is not None}
    if current().equal(parts(x)[0].sizes[1], 0):
        return plain(filled(x, 0), **weights, **rest)
    is_void = count_of(observations) == 0
    # With no observation the result is NaN, where weights that are all zero would be an error.
    counts = weights.get("fweights", flags_of(observations) | is_void)
    result = plain(filled(x, 0), **weights | {"fweights": counts}, **rest)
    result = np_.where(is_void, math.nan, result)
    return result if weights or rest.get("dtype") is None else result.astype(rest["dtype"])


@keyword_rule("interp")
def _interp(plain: Implementation, x: Any, xp: Any, fp: Any, **rest: Any) -> Tracer:
    if Selection in (type(xp), type(fp)):
        extent, (xp, fp) = _samples(xp, fp)
        if isinstance(extent, Mask):
            require_elements([extent], [0], ValueError, "array of sample points is empty")
            # The last point is repeated to fill the table.
            places = extent.places(np_.minimum(positions(xp.sizes, 0), extent.count() - 1))
            xp, fp = gathered(xp, places, 0), gathered(fp, places, 0)
    return looking_up("x", plain, x=x, xp=xp, fp=fp, **rest)

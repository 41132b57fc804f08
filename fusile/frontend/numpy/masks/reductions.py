"""Reductions. The empty places are left out by `where=`, or hold a number that changes nothing."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from fusile.dialects.elementwise import REDUCIBLE, identity
from fusile.dialects.types import FLOAT64
from fusile.frontend.arrays import Tracer
from fusile.frontend.arrays.convert import as_tracer
from fusile.frontend.arrays.dispatch import Implementation
from fusile.frontend.numpy import bounds
from fusile.frontend.numpy.common import NO_VALUE, axis_index, axis_tuple, deliver, np_, positions
from fusile.frontend.numpy.masks.alignment import assign, fitted
from fusile.frontend.numpy.masks.mask import Extent, Mask, count_of, gathered
from fusile.frontend.numpy.masks.merging import split
from fusile.frontend.numpy.masks.selection import (
    Selection,
    filled,
    inside,
    keyword_rule,
    masked_axes,
    parts,
    selected,
    selections_in,
    ufunc_rule,
)
from fusile.frontend.scalars import concrete


def reduced(result: Tracer, extents: Sequence[Extent], axes: Sequence[int], out: Any = None) -> Tracer:
    """The result of reducing a full form over `axes`, which it may have kept, with the masks that remain."""
    kept = [1 if k in axes else e for k, e in enumerate(extents) if k not in axes or result.ndim == len(extents)]
    result = selected(result, kept)
    if out is None or Selection not in (type(result), type(out)):
        return deliver(result, out)
    assign(out, selected(fitted(result, parts(out)[1], stretches=False), parts(out)[1]))
    return out


def require_elements(extents: Sequence[Extent], axes: Sequence[int], kind: type[Exception], message: str) -> None:
    for axis in set(axes).intersection(masked_axes(extents)):
        bounds.require(count_of(extents[axis]) == 0, kind, lambda _: message)


@keyword_rule("sum prod nansum nanprod any all mean nanmean var nanvar std nanstd")
def _with_where(plain: Implementation, a: Any, axis: Any = None, out: Any = None, **rest: Any) -> Tracer:
    full, extents = parts(a)
    axes = axis_tuple(axis, full.ndim)
    if type(rest.get("mean")) is Selection:
        rest["mean"] = fitted(rest["mean"], extents)
    where, given = inside(extents, axes), rest.pop("where", True)
    if given is not True and given is not NO_VALUE:
        where = where & fitted(given, extents)
    elif full.ndim == 1 and axes and isinstance(mask := extents[0], Mask) and mask.shape[1:] and not _keeps_axes(rest):
        full, where = (Tracer.new(split(x.load(), mask.shape)) for x in (full, where))
        return plain(full, axis=None, out=out, where=where, **rest)
    if type(out) is Tracer and set(axes).issuperset(masked_axes(extents)):
        return plain(full, axis=axis, out=out, where=where, **rest)
    return reduced(plain(full, axis=axis, where=where, **rest), extents, axes, out)


def _keeps_axes(keywords: dict[str, Any]) -> bool:
    return "keepdims" in keywords or "mean" in keywords


@keyword_rule("max amax", "maximum")
@keyword_rule("min amin", "minimum")
@keyword_rule("nanmax", "fmax")
@keyword_rule("nanmin", "fmin")
def _extremum(combine: str, plain: Implementation, a: Any, axis: Any = None, **rest: Any) -> Tracer:
    full, extents = parts(a)
    axes = axis_tuple(axis, full.ndim)
    has_start = not any(rest.get("initial") is absent for absent in (None, NO_VALUE))
    if not has_start and rest.get("where", True) is True and masked_axes([extents[k] for k in axes]):
        message = f"zero-size array to reduction operation {combine} which has no identity"
        require_elements(extents, axes, ValueError, message)
        rest["initial"] = weakest(combine, full)
    return _with_where(plain, a, axis, **rest)


def weakest(combine: str, x: Tracer) -> Any:
    """The number that loses every comparison."""
    if x.kind == "b":
        return combine in ("minimum", "fmin")
    number = identity(combine, x.real.dtype)
    return x.dtype.type(complex(number, number)) if x.kind == "c" else number


@ufunc_rule("reduce")
def _reduce(plain: Implementation, ufunc: np.ufunc, /, array: Any, axis: Any = 0, *rest: Any, **named: Any) -> Tracer:
    named |= dict(zip(("dtype", "out", "keepdims", "initial", "where"), rest))

    def fold(x: Tracer, **keywords: Any) -> Tracer:
        return plain(ufunc, x, **keywords)

    if ufunc.identity is not None:
        return _with_where(fold, array, axis, **named)
    if ufunc.__name__ in REDUCIBLE:
        return _extremum(ufunc.__name__, fold, array, axis, **named)
    raise selections_in([array, *named.values()])[0].error


@keyword_rule("argmax nanargmax", "maximum")
@keyword_rule("argmin nanargmin", "minimum")
def _index_of(combine: str, plain: Implementation, a: Any, axis: Any = None, out: Any = None, **rest: Any) -> Tracer:
    a, keepdims = as_tracer(a), rest.get("keepdims", NO_VALUE)
    if axis is None and a.ndim != 1:
        index = _index_of(combine, plain, a.ravel())
        return deliver(index[(None,) * a.ndim] if keepdims is not NO_VALUE and keepdims else index, out)
    full, extents = parts(a)
    axis = axis_index(0 if axis is None else axis, full.ndim)
    require_elements(extents, [axis], ValueError, f"attempt to get arg{combine[:3]} of an empty sequence")
    mask, others = extents[axis], [k for k in range(full.ndim) if k != axis]
    if not isinstance(mask, Mask):
        return reduced(plain(filled(a, 0), axis=axis, **rest), extents, [axis], out)
    searched = filled(selected(filled(a, weakest(combine, full), [axis]), extents), 0, others)
    # An empty place wins only a tie with every element, and then it has none before it.
    place = plain(searched, axis=axis, **rest)
    if place.ndim:
        index = gathered(mask.flags.cumsum() - mask.flags, place, 0)
    else:
        index = (mask.flags & (positions(full.sizes, 0) < place)).sum()
    return reduced(index, extents, [axis], out)


@keyword_rule("nanargmax nanargmin")
def _index_skipping_nan(index_of: Implementation, a: Any, axis: Any = None, **rest: Any) -> Tracer:
    bounds.require(np_.isnan(a).all(axis).any(), ValueError, lambda _: "All-NaN slice encountered")
    return index_of(a, axis=axis, **rest)


@keyword_rule("linalg.norm", True)
@keyword_rule("linalg.vector_norm", False)
def _norm(takes_matrices: bool, plain: Implementation, x: Selection, axis: Any = None, **rest: Any) -> Tracer:
    axes, order = axis_tuple(axis, x.ndim), concrete(rest.get("ord"))
    is_negative = order is not None and not isinstance(order, str) and order < 0
    if is_negative and takes_matrices and len(axes) == 2:
        raise x.error
    if is_negative and order == -math.inf:
        require_elements(
            x.extents, axes, ValueError, "zero-size array to reduction operation minimum which has no identity"
        )
    padded = filled(x if x.kind in "fc" else x.astype(FLOAT64), math.inf if is_negative else 0)
    return reduced(plain(padded, axis=axis, **rest), x.extents, axes)


@keyword_rule("average")
def _average(plain: Implementation, a: Any, axis: Any = None, weights: Any = None, **rest: Any) -> Any:
    a = as_tracer(a)
    axes, keepdims = axis_tuple(axis, a.ndim), rest.get("keepdims", False)
    extents = parts(a)[1]
    if weights is None:
        mean = a.mean(axis, keepdims=keepdims)
        scale = math.prod(count_of(extents[k]) for k in axes)
        return (mean, np_.full_like(mean, scale)[()]) if rest.get("returned") else mean
    weights = as_tracer(weights)
    own = extents if weights.ndim == a.ndim else [extents[k] for k in axes]
    if weights.ndim != len(own) or axis is None and weights.ndim != a.ndim:
        raise TypeError("Axis must be specified when shapes of a and weights differ.")
    weights = selected(fitted(weights, own, stretches=False, kind=TypeError if axis is None else ValueError), own)
    # A row that is not there has no weights that could sum to zero.
    places = range(a.ndim) if weights.ndim == a.ndim else axes
    summed = [n for n, k in enumerate(places) if k in axes]
    weights = filled(selected(filled(weights, 0, summed), own), 1, set(range(len(own))).difference(summed))
    found = plain(filled(a, 0), axis=axis, weights=weights, **rest)
    return tuple(reduced(x, extents, axes) for x in found) if type(found) is tuple else reduced(found, extents, axes)

"""Functions whose results have a length that depends on values."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from fusile.dialects.types import BOOL
from fusile.frontend.arrays import Tracer, values
from fusile.frontend.arrays.convert import as_tracer
from fusile.frontend.arrays.dispatch import Implementation, implements, value_dependent
from fusile.frontend.numpy.common import along, np_, positions
from fusile.frontend.numpy.masks.mask import Extent, Mask, gathered, ranks_of
from fusile.frontend.numpy.masks.selection import Selection, filled, inside, masked_axes, parts, selected
from fusile.frontend.numpy.protocols import are_known, on_known_values


def _finds(function: Any, method: str | None = None) -> Any:
    """Register an implementation for unknown values. For known ones NumPy's own gives a result of a known shape."""

    def register(implementation: Implementation) -> Implementation:
        def call(*arguments: Any, **keywords: Any) -> Any:
            if "out" not in keywords and are_known(arguments, keywords):
                return on_known_values(function.__name__, function, arguments, keywords)
            return implementation(*arguments, **keywords)

        return implements(function, method=method)(call)

    return register


@dataclass(frozen=True, eq=False)
class _Found(Mask):
    """The mask of `np.nonzero`'s results. It remembers them, so that indexing by them all can use it instead."""

    coordinates: tuple[Any, ...] = ()


def source_of(indices: Sequence[Tracer], extents: Sequence[Extent]) -> Mask | None:
    """The mask that selects what `indices` do from axes of these `extents`, if `np.nonzero` made them from it."""
    mask = parts(indices[0])[1][0]
    if not isinstance(mask, _Found) or masked_axes(extents) or len(indices) != len(mask.coordinates):
        return None
    for index, value in zip(indices, mask.coordinates):
        if type(index) is not Selection or index.extents != (mask,) or index.full.load() != value:
            return None
    return mask if values.same_shape(mask.shape, tuple(e for e in extents if not isinstance(e, Mask))) else None


@_finds(np.nonzero, method="nonzero")
def nonzero(a: Any) -> tuple[Tracer, ...]:
    x = as_tracer(a)
    if not x.ndim:
        raise ValueError("Calling nonzero on 0d arrays is not allowed. Use np.atleast_1d(scalar).nonzero() instead.")
    flags, extents = filled(x.astype(BOOL), False), parts(x)[1]
    mask = Mask.of(flags, value_dependent("the indices of an array's nonzero elements"))
    spread = (values.spread(ranks_of(extent).load(), flags.sizes, (axis,)) for axis, extent in enumerate(extents))
    coordinates = tuple(values.reshape(value, (mask.size,)) for value in spread)
    if type(x) is not Selection:
        mask = _Found(mask.flags, mask.error, None, flags.sizes, coordinates)
    return tuple(Selection(Tracer.new(value), [mask]) for value in coordinates)


@_finds(np.flatnonzero)
def flatnonzero(a: Any) -> Tracer:
    return np_.nonzero(as_tracer(a).ravel())[0]


@_finds(np.argwhere)
def argwhere(a: Any) -> Tracer:
    x = as_tracer(a)
    return np_.stack(np_.nonzero(np_.atleast_1d(x))).T[:, : x.ndim]


@_finds(np.extract)
def extract(condition: Any, arr: Any) -> Tracer:
    return as_tracer(arr).ravel().take(flatnonzero(condition))


@_finds(np.compress)
def compress(condition: Any, a: Any, axis: Any = None, out: Any = None) -> Tracer:
    condition = as_tracer(condition)
    if condition.ndim != 1:
        raise ValueError("condition must be a 1-d array")
    return as_tracer(a).take(flatnonzero(condition), axis, out)


implements(method="compress")(lambda a, condition, axis=None, out=None: compress(condition, a, axis, out))


@_finds(np.unique)
def unique(
    ar: Any,
    return_index: bool = False,
    return_inverse: bool = False,
    return_counts: bool = False,
    axis: Any = None,
    *,
    equal_nan: bool = True,
    sorted: bool = True,
) -> Any:
    """The first of each run of equal elements in the sorted array."""
    x, error = as_tracer(ar), value_dependent("the result of `np.unique`")
    if axis is not None and (x.ndim != 1 or along(x, axis)[1]):
        raise error
    flat = x.ravel()
    order = flat.argsort()
    (ordered, extents), places = parts(flat[order]), parts(order)[0]
    place = positions(ordered.sizes, 0)
    before = gathered(ordered, np_.maximum(place - 1, 0), 0)
    differs = ordered != before
    if equal_nan and x.kind in "fc":
        differs &= ~(np_.isnan(ordered) & np_.isnan(before))
    firsts = Mask((differs | (place == 0)) & inside(extents), error)
    results = [Selection(ordered, [firsts])]
    if return_index:
        results.append(Selection(places.copy(), [firsts]))
    if return_inverse:
        inverse = np_.empty_like(order)
        inverse[order] = selected(firsts.ranks(), extents)
        results.append(inverse if x.ndim == 1 else inverse.reshape(x.shape))
    if return_counts:
        ends = np_.append(Selection(place, [firsts]), as_tracer(flat.size))
        results.append(np_.diff(ends))
    return results[0] if len(results) == 1 else tuple(results)


def _register_unique(name: str, fields: tuple[str, ...]) -> None:
    """The Array API's forms, which keep NaNs apart and name their results."""
    function = getattr(np, name)

    def implementation(x: Any, /) -> Any:
        found = unique(x, *(field in fields for field in ("index", "inverse", "counts")), equal_nan=False)
        return type(function(np.empty(0)))(*found) if fields else found

    _finds(function)(implementation)


_register_unique("unique_values", ())
_register_unique("unique_counts", ("counts",))
_register_unique("unique_inverse", ("inverse",))
_register_unique("unique_all", ("index", "inverse", "counts"))

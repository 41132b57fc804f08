"""Inserting into an array, and filling parts of one."""

from __future__ import annotations

from typing import Any

import numpy as np

from fusile.dialects.types import BOOL, INT64
from fusile.frontend.arrays import Tracer
from fusile.frontend.arrays.convert import as_tracer, as_value, is_sequence, to_size, weak_type
from fusile.frontend.arrays.dispatch import implements
from fusile.frontend.numpy import bounds
from fusile.frontend.numpy.algorithms import filled, pick, placed
from fusile.frontend.numpy.common import (
    along,
    axis_index,
    check_cast,
    converted,
    cut,
    destination,
    np_,
    order_for,
    positions,
    resized,
    size_scalar,
)
from fusile.frontend.numpy.constants import implements_or_folds
from fusile.frontend.numpy.indexing import assignable
from fusile.frontend.trace import current


@implements_or_folds(np.insert)
def insert(arr: Any, obj: Any, values: Any, axis: Any = None) -> Tracer:
    array = as_tracer(arr)
    x, axis = along(array, axis if axis is None else axis_index(axis, array.ndim))
    size, new = x.sizes[axis], converted(values, x.dtype)
    places = None if weak_type(obj) is int and not isinstance(obj, Tracer) else _places(obj, x, axis)
    if places is None or places.ravel().sizes == (1,):
        # One place takes any number of values.
        new = new[(None,) * (x.ndim - new.ndim)]
        new = new if places is not None and places.ndim else np_.moveaxis(new, 0, axis)
        shape = resized(x.sizes, axis, new.sizes[axis])
    else:
        shape = resized(x.sizes, axis, places.sizes[0])
    new = Tracer.new(assignable(new, x.dtype, shape))
    if places is None:
        place = to_size(obj)
        if not (current().holds(size + place, IndexError) and current().holds(size - place, IndexError)):
            raise IndexError(bounds.out_of_bounds(place, axis, size))
        place = place if current().holds(place) else place + size
        result = np_.concatenate([cut(x, axis, 0, place), new, cut(x, axis, place, size - place)], axis)
    else:
        bounds.require_within(places.load(), -size, size, IndexError, lambda at: bounds.out_of_bounds(at, axis, size))
        places = np_.where(places < 0, places + size_scalar(size), places)
        result = _interleaved(x, new, axis, Tracer.new(as_value(places, INT64, shape[axis : axis + 1])))
    return Tracer.new(result.load(), order_for("A", x.ndim, [array]))


def _places(obj: Any, x: Tracer, axis: int) -> Tracer:
    if isinstance(obj, slice):
        return as_tracer(np.arange(*obj.indices(current().specialize(x.sizes[axis]))))
    places = as_tracer(obj)
    if places.ndim > 1:
        raise ValueError("index array argument obj to insert must be one dimensional or scalar")
    if places.kind == "b":
        return np_.flatnonzero(places)
    if places.kind not in "iu" and places.sizes != (0,):
        raise (IndexError if places.ndim else TypeError)("the places to insert at must be integers")
    return converted(places, INT64)


def _interleaved(x: Tracer, new: Tracer, axis: int, places: Tracer) -> Tracer:
    """Each element moves on by the number of new ones that go before it."""
    order, old = places.argsort(), positions(x.sizes[axis : axis + 1], 0)
    places = pick(places, 0, order)
    result = filled(0, x, resized(x.sizes, axis, x.sizes[axis] + new.sizes[axis]))
    result = placed(result, axis, old + np_.searchsorted(places, old, "right"), x)
    return placed(result, axis, places + positions(places.sizes, 0), pick(new, axis, order))


@implements(np.place)
def place(arr: Any, mask: Any, vals: Any) -> None:
    x, mask = destination(arr), converted(mask, BOOL).ravel()
    if isinstance(vals, np.ndarray):
        check_cast(vals.dtype, x.dtype, "safe")
    new = converted(vals, x.dtype).ravel()
    if not current().equal(mask.sizes[0], x.ravel().sizes[0]):
        raise ValueError("place: mask and data must be the same size")
    count = size_scalar(new.sizes[0])
    bounds.require(mask.any() & (count == 0), ValueError, lambda _: "Cannot insert from an empty array!")
    x[...] = np_.where(mask, pick(new, 0, (mask.cumsum() - 1) % count), x.ravel()).reshape(x.shape)


@implements(np.piecewise)
def piecewise(x: Any, condlist: Any, funclist: Any, *args: Any, **kw: Any) -> Tracer:
    x = Tracer.new(as_tracer(x).load(), as_tracer(x).order)
    is_one = not is_sequence(condlist) or x.ndim and not is_sequence(condlist[0])
    masks = [converted(mask, BOOL) for mask in ([condlist] if is_one else condlist)]
    if len(funclist) == len(masks) + 1:
        masks.append(~np_.stack(masks).any(0))
    if len(funclist) != len(masks):
        raise ValueError(
            f"with {len(masks)} condition(s), either {len(masks)} or {len(masks) + 1} functions are expected"
        )
    y = np_.zeros_like(x)
    for mask, piece in zip(masks, funclist):
        y[mask] = piece(x[mask], *args, **kw) if callable(piece) else piece
    return y

"""`x[key]` and `x[key] = value`, where `x`, the key or the value has a length that only the program knows."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from fusile.dialects.types import BOOL, INT64
from fusile.errors import Error
from fusile.frontend.arrays import Tracer, known, values
from fusile.frontend.arrays.convert import as_tracer, as_value, is_sequence, weak_type
from fusile.frontend.arrays.dispatch import Implementation, value_dependent
from fusile.frontend.numpy import bounds, indexing, windows
from fusile.frontend.numpy.common import along, check_cast, destination, np_, size_scalar
from fusile.frontend.numpy.masks import finding
from fusile.frontend.numpy.masks.alignment import assign, assignable_to, broadcast, fitted
from fusile.frontend.numpy.masks.mask import Extent, Mask, count_of, ranks_of, size_of
from fusile.frontend.numpy.masks.merging import merged
from fusile.frontend.numpy.masks.reductions import reduced
from fusile.frontend.numpy.masks.selection import (
    Selection,
    filled,
    inside,
    masked_axes,
    parts,
    rule,
    selected,
    selections_in,
    ufunc_rule,
)
from fusile.frontend.numpy.protocols import are_known
from fusile.frontend.scalars import from_size

_ALL = slice(None)


def _items(key: Any) -> tuple[Any, ...]:
    return key if isinstance(key, tuple) else (key,)


def _is_mask(item: Any) -> bool:
    return isinstance(item, Tracer) and item.kind == "b"


def _selects(item: Any) -> bool:
    if type(item) is slice:
        return windows.has_unknown_length(item)
    return type(item) is Tracer and item.kind == "b" and not known.is_known(item.load())


def _needs_masks(arguments: Sequence[Any]) -> bool:
    """For an array, a key, and perhaps a value."""
    return bool(selections_in(arguments)) or any(map(_selects, _items(arguments[1])))


def _writes_by_mask(arguments: Sequence[Any]) -> bool:
    """`x[mask] = 0` has the same effect whether the mask is known or not, and costs no table of indices this way."""
    _, key, value = arguments
    return _needs_masks(arguments) or not is_sequence(value) and any(map(_is_mask, _items(key)))


class _Subscript:
    """A key in two steps: a view, whose first axes are those that arrays index, and those arrays."""

    def __init__(self, x: Tracer, key: Any) -> None:
        full, extents = parts(x)
        items = [item if type(item) is Selection else indexing.normalized(item) for item in _items(key)]
        if any(type(item) is Selection and item.kind not in "biu" for item in items):
            raise IndexError("arrays used as indices must be of integer (or boolean) type")
        self.is_element = len(items) == x.ndim and all(map(indexing.is_integer, items))
        items = indexing.expand_ellipsis(items, x.ndim)
        self.arrays: list[Tracer] = []
        self.axes: list[int] = []
        """For each axis that the arrays index, its number in `x`."""
        basic: list[Any] = []
        own: list[Extent] = []
        indexed: list[int] = []
        axis, first = 0, None
        for item in items:
            count = indexing.consumed(item)
            first = len(own) if first is None and indexing.is_advanced(item) else first
            if type(item) is slice:
                item, extent = _sliced(extents[axis], item)
                basic.append(item)
                own.append(extent)
            elif isinstance(item, Tracer) and (item.ndim or item.kind == "b"):
                self.arrays.append(np_.atleast_1d(item))
                self.axes += range(axis, axis + max(count, 1))
                indexed += range(len(own), len(own) + max(count, 1))
                basic += [_ALL] * count or [None]
                own += extents[axis : axis + count] or [1]
            elif item is None:
                basic.append(None)
                own.append(1)
            elif item is not ...:
                basic.append(_place(extents[axis], item, axis))
            axis += count
        advanced = [place for place, item in enumerate(items) if indexing.is_advanced(item)]
        self.first = first or 0 if advanced and advanced[-1] - advanced[0] < len(advanced) else 0
        """Where the arrays' axes go in the result."""
        view = selected(full[(*basic, ...)], own)
        self.view: Tracer = np_.moveaxis(view, indexed, range(len(indexed))) if indexed else view

    def by_mask(self, is_write: bool) -> Tracer | None:
        """A view of all that the key selects, if its arrays amount to one mask. Its first axis is the masked one."""
        full, extents = parts(self.view)
        rank = len(self.axes)
        if len(self.arrays) == 1 and _is_mask(self.arrays[0]):
            flags, own = parts(self.arrays[0])
            if not (is_write or masked_axes([*own, *extents[:rank]]) or _selects(flags)):
                return None
            flags = fitted(self.arrays[0], extents[:rank], stretches=False, kind=IndexError)
            indexing.require_mask_shape(flags.sizes, full.sizes[:rank])
            within = inside(extents[:rank])
            error = value_dependent("an array indexed by a boolean mask")
            mask = Mask.of(flags if within is True else flags & within, error)
        elif (found := finding.source_of(self.arrays, extents[:rank])) is not None:
            mask = found
        else:
            return None
        return Selection(merged(full, rank), [mask, *extents[rank:]])

    def by_places(self) -> tuple[list[Tracer], list[Extent]]:
        """The places in the view's full form that the arrays pick, all of one shape, and their extents."""
        extents = parts(self.view)[1]
        indices: list[Tracer] = []
        for array in self.arrays:
            if _is_mask(array):
                covered = extents[len(indices) : len(indices) + array.ndim]
                flags = fitted(array, covered, stretches=False, kind=IndexError)
                indexing.require_mask_shape(flags.sizes, parts(self.view)[0].sizes[len(indices) :][: array.ndim])
                array = selected(flags, covered)
            indices += np_.nonzero(array) if _is_mask(array) else [array]
        fulls, own = broadcast(indices, IndexError)
        shape = indexing.common_index_shape([x.sizes for x in fulls])
        fulls = [Tracer.new(as_value(x, INT64, shape)) for x in fulls]
        own = list(parts(selected(fulls[0], own))[1])
        return [_places(*row, inside(own)) for row in zip(extents, fulls, self.axes)], own

    def placed(self, x: Tracer, rank: int) -> Tracer:
        """`x`, with its first `rank` axes where NumPy has them."""
        return np_.moveaxis(x, range(rank), range(self.first, self.first + rank)) if self.first else x

    def read(self) -> Tracer:
        if not self.arrays:
            return self.view[()] if self.is_element else self.view
        if (view := self.by_mask(is_write=False)) is not None:
            return self.placed(view.copy(), 1)
        (full, extents), (places, own) = parts(self.view), self.by_places()
        value = values.op("gather", full.load(), *(x.load() for x in places), axes=tuple(range(len(places))))
        return self.placed(selected(Tracer.new(value), [*own, *extents[len(places) :]]), len(own))

    def write(self, item: Any) -> None:
        if self.is_element and is_sequence(item):
            raise ValueError("setting an array element with a sequence.")
        view = self.by_mask(is_write=True) if self.arrays else self.view
        if view is None:
            self.scatter(operator.setitem, item)
        else:
            assign(self.placed(view, 1) if self.arrays else view, item)

    def scatter(self, update: Callable[..., None], *items: Any) -> None:
        """Call `update(array, key, *items)` on a copy with a margin, which takes the writes of the empty places."""
        (full, extents), (places, own) = parts(self.view), self.by_places()
        rank, flags = len(places), inside(own)
        whole = (*(slice(from_size(size)) for size in full.sizes[:rank]), ...)
        wider = Tracer.new(
            values.constant(0, full.dtype, tuple(n + (axis < rank) for axis, n in enumerate(full.sizes)))
        )
        wider[whole] = full
        key = [np_.where(flags, x, size_scalar(size)) for x, size in zip(places, full.sizes)]
        rest = extents[rank:]
        shape = [*rest[: self.first], *own, *rest[self.first :]]
        # With the indexed axes back at `first`, the plain function lays the operands out as NumPy does.
        array = np_.moveaxis(wider, range(rank), range(self.first, self.first + rank))
        update(array, (*[_ALL] * self.first, *key), *(_operand(item, shape, full.dtype) for item in items))
        assign(self.view, selected(wider[whole], extents))


def _operand(item: Any, extents: Sequence[Extent], dtype: Any) -> Any:
    """What is scattered. Its empty places hold 1, which no check refuses."""
    if type(item) is not Selection:
        return assignable_to(item, extents, dtype)
    return assignable_to(selected(filled(item, 1), item.extents), extents, dtype)


def _integer(item: Any) -> Tracer:
    if isinstance(item, Tracer) and (item.ndim or item.kind not in "iu") or weak_type(item) is float:
        raise TypeError("slice indices must be integers or None or have an __index__ method")
    return Tracer.new(as_value(item if isinstance(item, Tracer) or weak_type(item) else operator.index(item), INT64))


def _sliced(extent: Extent, item: slice) -> tuple[slice, Extent]:
    """A slice of the full form, and the extent of what `item` keeps in it."""
    step = indexing.step_of(item)
    if not isinstance(extent, Mask) and not windows.has_unknown_length(item):
        return item, extent
    if item.start is None and item.stop is None and step == 1:
        return item, extent
    error: Error = extent.error if isinstance(extent, Mask) else windows.unknown_length()
    count = count_of(extent)

    def limit(bound: Any, default: Tracer) -> Tracer:
        """Counted in the direction of the step."""
        if bound is None:
            return default
        index = _integer(bound)
        index = np_.where(index < 0, index + count, index)
        return np_.minimum(np_.maximum(index if step > 0 else count - 1 - index, 0), count)

    start, stop = limit(item.start, size_scalar(0)), limit(item.stop, count)
    if step < 0 and isinstance(extent, Mask):
        extent = Mask(extent.flags[::-1], error)
    direction = slice(None, None, 1 if step > 0 else -1)
    if abs(step) == 1 and (not isinstance(extent, Mask) or extent.run):
        first = extent.places(start) if isinstance(extent, Mask) else start
        return direction, Mask.consecutive(size_of(extent), np_.maximum(stop - start, 0), error, first)
    if item.start is None and item.stop is None and step == -1:
        return direction, extent
    index = ranks_of(extent)
    flags = (index >= start) & (index < stop) & ((index - start) % abs(step) == 0)
    return direction, Mask(flags & extent.flags if isinstance(extent, Mask) else flags, error)


def _place(extent: Extent, index: Any, axis: int) -> Any:
    """The index into the full form for one integer, which may be a size."""
    if not isinstance(extent, Mask):
        return index if isinstance(index, Tracer) else from_size(index)
    number = Tracer.new(as_value(index, INT64)) if isinstance(index, Tracer) else size_scalar(index)
    if extent.run or not (isinstance(index, int) and index in (0, -1)):
        return Tracer.new(_places(extent, number, axis, True).load(), scalar=True)
    bounds.require(extent.count() == 0, IndexError, lambda _: bounds.out_of_bounds(index, axis, 0))
    return extent.end(is_last=index == -1)


def _places(extent: Extent, index: Tracer, axis: int, counts: Any) -> Tracer:
    """The places of the elements at `index`. One out of range is an error only where it `counts`."""
    count, shown = count_of(extent), "" if isinstance(extent, Mask) else f" with size {extent}"
    outside = ((index < -count) | (index >= count)) & counts
    culprit = index.max(where=outside, initial=np.iinfo(INT64).min)
    bounds.require(outside.any(), IndexError, lambda n: f"index {n} is out of bounds for axis {axis}{shown}", culprit)
    index = np_.where(index < 0, index + count, index)
    return extent.places(index) if isinstance(extent, Mask) else index


@rule("__getitem__", _needs_masks)
def _getitem(plain: Implementation, x: Tracer, key: Any) -> Tracer:
    return _Subscript(x, key).read()


@rule("__setitem__", _writes_by_mask)
def _setitem(plain: Implementation, x: Tracer, key: Any, item: Any) -> None:
    if x.is_scalar:
        raise TypeError(f"'numpy.{x.dtype}' object does not support item assignment")
    item = item if weak_type(item) else as_tracer(item, x.dtype)
    if _is_mask(key) and key.ndim == x.ndim and np_.ndim(item) > 1:
        raise TypeError(f"a boolean mask of every axis takes a 0 or 1-dimensional input, not {item.ndim} dimensions")
    _Subscript(x, key).write(item)


@ufunc_rule("at", lambda arguments: len(arguments) > 2 and _needs_masks(arguments[1:]))
def _at(plain: Implementation, ufunc: Any, a: Any, indices: Any, /, *others: Any) -> None:
    subscript, operands = _Subscript(destination(a), indices), [as_tracer(item) for item in others]
    view = subscript.by_mask(is_write=True) if subscript.arrays else subscript.view
    if view is None:
        subscript.scatter(lambda *arguments: plain(ufunc, *arguments), *operands)
    else:
        view = subscript.placed(view, 1) if subscript.arrays else view
        assign(view, ufunc(view, *operands))


@rule("take")
def _take(plain: Implementation, a: Any, indices: Any, axis: Any = None, out: Any = None, mode: str = "raise") -> Any:
    (x, axis), index = along(a, axis), as_tracer(indices, INT64)
    check_cast(index.dtype, INT64, "same_kind")
    index, count = index.astype(INT64), count_of(parts(x)[1][axis])
    if mode != "raise":
        index = index % count if mode == "wrap" else np_.minimum(np_.maximum(index, 0), count - 1)
        bounds.by_mode(count, 1, mode)
    full, extents = parts(x[(*[_ALL] * axis, index)])
    return reduced(Tracer.new(full.load(), scalar=True), extents, (), out)


@rule("take_along_axis")
def _take_along_axis(plain: Implementation, arr: Any, indices: Any, axis: Any = -1) -> Tracer:
    (x, axis), index = along(arr, axis), as_tracer(indices)
    if index.kind not in "iu":
        raise IndexError("`indices` must be an integer array")
    if index.ndim != x.ndim:
        raise ValueError("`indices` and `arr` must have the same number of dimensions")
    ranks = [selected(ranks_of(extent), [extent]) for extent in parts(x)[1]]
    return x[tuple(index if k == axis else own[(..., *[None] * (x.ndim - 1 - k))] for k, own in enumerate(ranks))]


@rule("delete", lambda arguments: selections_in(arguments) or not are_known(arguments[1:2]))
def _delete(plain: Implementation, arr: Any, obj: Any, axis: Any = None) -> Tracer:
    x, axis = along(arr, axis)
    extent = parts(x)[1][axis]
    kept = selected(Tracer.new(values.constant(True, BOOL, (size_of(extent),))), [extent])
    kept[obj] = False
    return x[(*[_ALL] * axis, kept)]


@rule("put")
def _put(plain: Implementation, a: Any, ind: Any, v: Any, mode: str = "raise") -> None:
    if mode != "raise" or is_sequence(v):
        raise selections_in([a, ind, v])[0].error
    flat = destination(a).flatten()
    flat[as_tracer(ind).ravel()] = v
    assign(a, flat if a.ndim == 1 else flat.reshape(a.shape))

"""Bringing elements of equal index to the same places, so that arrays can meet in their full forms."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

from fusile.dialects import sizes
from fusile.dialects.types import BOOL
from fusile.frontend.arrays import Tracer, values
from fusile.frontend.arrays.convert import as_tracer, as_value, weak_type
from fusile.frontend.numpy import bounds
from fusile.frontend.numpy.common import np_
from fusile.frontend.numpy.indexing import assignable
from fusile.frontend.numpy.masks.mask import Extent, Mask, count_of, gathered, ranks_of
from fusile.frontend.numpy.masks.selection import filled, inside, parts, selected
from fusile.frontend.trace import current

_LARGEST_SHOWN = 2**31 - 1


def _is_one(extent: Extent) -> bool:
    return not isinstance(extent, Mask) and current().equal(extent, 1)


def common_extent(extents: Sequence[Extent], stretches: bool = True) -> Extent:
    """What axes that meet have in common, if their lengths agree. With `stretches`, one of length 1 gives way."""
    masks = [extent for extent in extents if isinstance(extent, Mask)]
    if not masks:
        return next((size for size in extents if size != 1), 1)
    for extent in extents:
        if not isinstance(extent, Mask) and not (stretches and _is_one(extent)):
            return extent
    if not stretches or all(map(masks[0].is_surely, masks)):
        return masks[0]
    count = functools.reduce(lambda a, b: np_.where(a == 1, b, a), map(Mask.count, masks))
    return Mask.consecutive(functools.reduce(sizes.maximum, (mask.size for mask in masks)), count, masks[0].error)


def conformed(
    full: Tracer, axis: int, source: Extent, target: Extent, stretches: bool, kind: type[Exception] = ValueError
) -> Tracer:
    """`full`, with the elements of one axis moved to the places of `target`. Lengths that differ raise `kind`."""
    if isinstance(source, Mask):
        if isinstance(target, Mask) and source.is_surely(target):
            return full
    elif not isinstance(target, Mask) or stretches and _is_one(source):
        return full
    given, wanted, index = count_of(source), count_of(target), ranks_of(target)
    failed = given != wanted
    if stretches:
        failed, index = failed & (given != 1), np_.where(given == 1, 0, index)
    # A check reports one number, so both lengths ride in it.
    both = np_.minimum(given, _LARGEST_SHOWN) << 32 | np_.minimum(wanted, _LARGEST_SHOWN)
    message = "shape mismatch: an axis of length {} meets one of length {}"
    bounds.require(failed, kind, lambda found: message.format(*divmod(found, 2**32)), both)
    return gathered(full, source.places(index) if isinstance(source, Mask) else index, axis)


def fitted(item: Any, extents: Sequence[Extent], stretches: bool = True, kind: type[Exception] = ValueError) -> Tracer:
    """The full form of `item`, with its last axes conformed to `extents`."""
    full, own = parts(item)
    for axis, target in zip(reversed(range(len(own))), reversed(extents)):
        full = conformed(full, axis, own[axis], target, stretches, kind)
    return full


def aligned(item: Any, extents: Sequence[Extent]) -> Tracer:
    """A full form for `extents`, with zeros in the empty places."""
    return filled(selected(fitted(item, extents, stretches=False), extents), 0)


def broadcast(items: Sequence[Any], kind: type[Exception] = ValueError) -> tuple[list[Any], list[Extent]]:
    """Full forms that broadcast together as `items` do, and the extents of the result. Python's numbers stay."""
    items = [item if weak_type(item) else as_tracer(item) for item in items]
    shapes = [parts(item)[1] for item in items if not weak_type(item)]
    rank = max(map(len, shapes), default=0)
    extents = [common_extent([shape[axis] for shape in shapes if len(shape) >= -axis]) for axis in range(-rank, 0)]
    return [item if weak_type(item) else fitted(item, extents, kind=kind) for item in items], extents


def assignable_to(item: Any, extents: Sequence[Extent], dtype: Any) -> Any:
    """The right side of an assignment to an array of `extents`, in a full form that broadcasts to that array's."""
    if weak_type(item):
        return item
    item = as_tracer(item, dtype)
    return fitted(item, [*[1] * (item.ndim - len(extents)), *extents])


def assign(target: Tracer, item: Any) -> None:
    """`target[...] = item`."""
    full, extents = parts(target)
    value = assignable(assignable_to(item, extents, full.dtype), full.dtype, full.sizes)
    if (flags := inside(extents)) is not True:
        value = values.op("where", as_value(flags, BOOL, full.sizes), value, full.load())
    full.store(value)

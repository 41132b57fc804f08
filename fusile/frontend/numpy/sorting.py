"""Sorting, which is always stable, and searching in what is sorted."""

from __future__ import annotations

from typing import Any

import numpy as np

from fusile.dialects.types import INT64
from fusile.frontend.arrays import Tracer, values
from fusile.frontend.arrays.convert import as_tracer, to_sizes
from fusile.frontend.arrays.dispatch import implements
from fusile.frontend.numpy import bounds
from fusile.frontend.numpy.common import along, axis_index, converted, np_, promoted, size_scalar
from fusile.frontend.trace import current

_SYMBOLIC_STEPS = 32
"""Enough steps of a binary search for an array of symbolic size, so that one program serves all sizes."""


@implements(np.argsort, method="argsort")
def argsort(a: Any, axis: Any = -1, kind: Any = None, order: Any = None, *, stable: Any = None) -> Tracer:
    np.argsort(np.empty(0), kind=kind, order=order, stable=stable)
    x, axis = along(a, axis)
    return Tracer.new(values.op("argsort", x.load(), axis=axis))


@implements(np.sort)
def sort(a: Any, axis: Any = -1, kind: Any = None, order: Any = None, *, stable: Any = None) -> Tracer:
    x = as_tracer(a)
    x, axis = along(x, axis if axis is None else axis_index(axis, x.ndim))
    return Tracer.new(np_.take_along_axis(x, argsort(x, axis, kind, order, stable=stable), axis).load(), x.order)


@implements(method="sort")
def sort_in_place(x: Tracer, axis: Any = -1, kind: Any = None, order: Any = None, *, stable: Any = None) -> None:
    x.store(sort(x, axis_index(axis, x.ndim), kind, order, stable=stable).load())


def _partitioned(a: Any, kth: Any, axis: Any, kind: Any, order: Any) -> Tracer:
    """Check the arguments of a partition. A sorted array is partitioned at every place."""
    np.partition(np.empty(1), 0, kind=kind, order=order)
    a = as_tracer(a)
    x, axis = along(a, axis)
    size, holds = x.sizes[axis], current().holds
    for place in to_sizes(kth):
        if not (holds(place + size) and holds(size - 1 - place)) and all(holds(n - 1) for n in x.sizes):
            raise ValueError(f"kth(={place}) out of bounds ({size})")
    return a


@implements(np.partition)
def partition(a: Any, kth: Any, axis: Any = -1, kind: Any = "introselect", order: Any = None) -> Tracer:
    return sort(_partitioned(a, kth, axis, kind, order), axis)


@implements(np.argpartition, method="argpartition")
def argpartition(a: Any, kth: Any, axis: Any = -1, kind: Any = "introselect", order: Any = None) -> Tracer:
    return argsort(_partitioned(a, kth, axis, kind, order), axis)


@implements(method="partition")
def partition_in_place(x: Tracer, kth: Any, axis: Any = -1, kind: Any = "introselect", order: Any = None) -> None:
    sort_in_place(_partitioned(x, kth, axis, kind, order), axis)


@implements(np.lexsort)
def lexsort(keys: Any, axis: Any = -1) -> Tracer:
    columns = [as_tracer(key) for key in keys]
    if not columns:
        raise TypeError("need sequence of keys with len > 0 in lexsort")
    if not all(values.same_shape(column.sizes, columns[0].sizes) for column in columns):
        raise ValueError("all keys need to be the same shape")
    order = argsort(columns[0], axis)
    if not columns[0].ndim:
        return order[0]
    for column in columns[1:]:
        order = np_.take_along_axis(order, argsort(np_.take_along_axis(column, order, axis), axis), axis)
    return order


def _precedes(x: Tracer, y: Tracer) -> Tracer:
    if x.kind == "c":
        first, second = ((2 * np_.isnan(z.real) + np_.isnan(z.imag), z.real, z.imag) for z in (x, y))
        result = _precedes(first[2], second[2])
        for a, b in zip(first[1::-1], second[1::-1]):
            result = _precedes(a, b) | result & ~_precedes(b, a)
        return result
    return (x < y) | ((y != y) & (x == x)) if x.kind == "f" else x < y


@implements(np.searchsorted, method="searchsorted")
def searchsorted(a: Any, v: Any, side: str = "left", sorter: Any = None) -> Tracer:
    """Builds the count of elements before each value, one bit at a time from the highest."""
    table, sought = as_tracer(a), as_tracer(v)
    if side not in ("left", "right"):
        raise ValueError(f"search side must be 'left' or 'right' (got {side!r})")
    if table.ndim != 1:
        raise ValueError(f"the array to search must have one axis, not {table.ndim}")
    if sorter is not None:
        sorter = as_tracer(sorter)
        if not values.same_shape(sorter.sizes, table.sizes):
            raise ValueError("sorter.size must equal a.size")
        table = table[sorter]
    dtype, (size,) = promoted(table, sought), table.sizes
    table, sought = converted(table, dtype), converted(sought, dtype)
    steps = size.bit_length() if isinstance(size, int) else _SYMBOLIC_STEPS
    while not current().holds(2**steps - 1 - size):
        steps += 1
    count, limit = Tracer.new(values.constant(0, INT64, sought.sizes)), size_scalar(size)
    for bit in reversed(range(steps)):
        last = count + (2**bit - 1)
        element = Tracer.new(values.op("gather", table.load(), last.load(), axes=(0,)))
        is_before = _precedes(element, sought) if side == "left" else ~_precedes(sought, element)
        count = np_.where(is_before & (last < limit), last + 1, count)
    return Tracer.new(count.load(), scalar=True)


@implements(np.digitize)
def digitize(x: Any, bins: Any, right: bool = False) -> Tracer:
    x, bins = as_tracer(x), as_tracer(bins)
    if "c" in (x.kind, bins.kind):
        raise TypeError("x and bins may not be complex")
    if bins.ndim != 1:
        raise ValueError(f"bins must have one axis, not {bins.ndim}")
    rising = ~(bins[1:] < bins[:-1]).any()
    message = "bins must be monotonically increasing or decreasing"
    bounds.require(~rising & (bins[1:] > bins[:-1]).any(), ValueError, lambda _: message)
    count = searchsorted(np_.where(rising, bins, bins[::-1]), x, "left" if right else "right")
    return np_.where(rising, count, size_scalar(bins.sizes[0]) - count)[()]

"""Sorting, which is always stable, and searching in what is sorted."""

from __future__ import annotations

from typing import Any

import numpy as np

from fusile.dialects.segments import OWNERS
from fusile.dialects.sizes import product
from fusile.dialects.types import BFLOAT16, FLOAT64, INT32, INT64
from fusile.frontend.arrays import Tracer, values
from fusile.frontend.arrays.convert import as_tracer, to_sizes
from fusile.frontend.arrays.dispatch import implements
from fusile.frontend.numpy import bounds
from fusile.frontend.numpy.algorithms import branch, filled, pick, placed
from fusile.frontend.numpy.common import along, axis_index, converted, np_, promoted, size_scalar, without_derivative
from fusile.frontend.trace import current

_SYMBOLIC_STEPS = 32
"""Enough steps of a binary search for an array of symbolic size, so that one program serves all sizes."""
_CELLS_EACH = 8
_STEPS_IN_A_CELL = 3
_LENGTHS_WITH_CELLS = range(64, 1 << 19)
"""A shorter table has few steps to spare, and the cells of a longer one would leave the cache."""
_WORTH_CELLS = 1 << 15
"""Fewer values than this are found before the cells' kernels would have started."""
_MOST_EDGES_EACH = 16
"""Counting passes over the whole table, so that may have at most so many elements for each position sought."""
_MOST_COMPARED = 48
"""Comparing a value with so many others, in vectors, takes as long as a search."""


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
    try:
        dtype = promoted(table, sought)
    except np.exceptions.DTypePromotionError:
        dtype = promoted(table.dtype if table.dtype != BFLOAT16 else sought.dtype, FLOAT64)  # NumPy compares objects.
    source = current().producer(sought.load())
    is_counting = source is not None and source.name == "iota" and dtype == INT64
    table, sought = (converted(without_derivative(x), dtype) for x in (table, sought))
    size, asked = (current().hint(product(x.sizes)) for x in (table, sought))
    if is_counting and size <= _MOST_EDGES_EACH * asked:
        (length,) = sought.sizes
        edges = table if side == "right" else np_.minimum(table, size_scalar(length)) + 1
        return Tracer.new(values.op(OWNERS, edges.load(), length=length))
    has_many = size in _LENGTHS_WITH_CELLS and asked >= max(_WORTH_CELLS, 2 * size)
    search = _search_by_cells if has_many and table.kind != "c" else _search_all
    return Tracer.new(search(table, sought, side).load(), scalar=True)


def _search_all(table: Tracer, sought: Tracer, side: str) -> Tracer:
    (size,) = table.sizes
    steps = size.bit_length() if isinstance(size, int) else _SYMBOLIC_STEPS
    while not current().holds(2**steps - 1 - size):
        steps += 1
    return _search(table, sought, side, Tracer.new(values.constant(0, INT64, sought.sizes)), steps)


def _search_by_cells(table: Tracer, sought: Tracer, side: str) -> Tracer:
    """Cuts the table's range into equal cells. Unless one is crowded, a value's cell leaves only a few steps.

    Rounding never reverses two numbers, so all that lies in other cells is on the right side of the value.
    """
    cells = _CELLS_EACH * current().hint(table.sizes[0])
    low, high = (converted(pick(table, 0, size_scalar(at)), FLOAT64) for at in (0, table.sizes[0] - 1))
    scale = cells / (high - low)

    def cell(x: Tracer) -> Tracer:
        place = (converted(x, FLOAT64) - low) * scale
        return np_.where(place < cells, np_.where(place > 0, place, 0), cells).astype(INT32).astype(INT64)

    homes = cell(table)
    counts = placed(filled(0, homes, (cells + 1,)), 0, homes, filled(1, homes, homes.sizes), "add")

    def nearby() -> list[Tracer]:
        return [_search(table, sought, side, pick(counts.cumsum() - counts, 0, cell(sought)), _STEPS_IN_A_CELL)]

    is_even = (scale > 0) & (scale < np.inf) & (counts.max() < 2**_STEPS_IN_A_CELL)
    return branch(is_even, nearby, lambda: [_search_all(table, sought, side)])[0]


def _search(table: Tracer, sought: Tracer, side: str, count: Tracer, steps: int) -> Tracer:
    """Adds to a count of elements that go before each value, one bit at a time from the highest."""
    limit = size_scalar(table.sizes[0])
    for bit in reversed(range(steps)):
        last = count + (2**bit - 1)
        element = pick(table, 0, last)
        is_before = _precedes(element, sought) if side == "left" else ~_precedes(sought, element)
        count = np_.where(is_before & (last < limit), last + 1, count)
    return count


@implements(np.isin)
def isin(element: Any, test_elements: Any, assume_unique: bool = False, invert: bool = False) -> Tracer:
    x, tests, hint = as_tracer(element), as_tracer(test_elements).ravel(), current().hint
    # A search compares in one dtype, and none holds both int64 and uint64.
    is_exact = promoted(x, tests).kind != "f" or "f" in (x.kind, tests.kind)
    if is_exact and min(hint(product(x.sizes)), hint(tests.sizes[0])) > _MOST_COMPARED:
        table = sort(converted(tests, promoted(x, tests)))
        found = (pick(table, 0, searchsorted(table, x)) == x) & (size_scalar(table.sizes[0]) > 0)
    else:
        found = (x[..., None] == tests).any(-1)
    return Tracer.new((~found if invert else found).load())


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

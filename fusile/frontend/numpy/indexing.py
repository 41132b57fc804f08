"""`x[key]` and `x[key] = value`."""

from __future__ import annotations

import dataclasses
import operator
from dataclasses import dataclass
from typing import Any

import numpy as np

from fusile.dialects.sizes import Size, symbols_of
from fusile.dialects.types import INT64, Shape
from fusile.frontend.arrays import Tracer, known, values, wrap_known
from fusile.frontend.arrays.convert import as_tracer, as_value, is_sequence, to_size, weak_type
from fusile.frontend.arrays.dispatch import implements, value_dependent
from fusile.frontend.arrays.layout import Order
from fusile.frontend.arrays.lengths import resolve_slice
from fusile.frontend.arrays.views import Pick, Region
from fusile.frontend.limits import require_rank
from fusile.frontend.numpy import bounds, windows
from fusile.frontend.numpy.common import np_, order_for
from fusile.frontend.trace import current

_INVALID = "only integers, slices (`:`), ellipsis (`...`), None and integer or boolean arrays are valid indices"


@dataclass
class Slice:
    """What basic indexing selects: a view."""

    view: Tracer
    is_element: bool

    def read(self) -> Tracer:
        return Tracer.new(self.view.load(), scalar=True) if self.is_element else self.view

    def write(self, item: Any) -> None:
        view = self.view
        # `x[i] += y` has written through the view already, and then assigns the view to itself.
        if type(item) is Tracer and item.buffer is view.buffer and item.steps == view.steps and view.writeable:
            return
        if self.is_element and is_sequence(item):
            raise ValueError("setting an array element with a sequence.")
        view.store(assignable(item, view.dtype, view.sizes))


@dataclass
class Gathered:
    """What integer arrays select. Their axes come first in `pick`, and from `first` on in NumPy's result."""

    view: Tracer
    pick: Pick
    first: int
    is_element: bool
    index_order: Order
    """The memory order of the index arrays, which the result keeps if it has one element for each index."""

    def _layout(self) -> tuple[Shape, list[int]]:
        """The shape of the gather, and the permutation from it to the result."""
        leading = values.shape_of(self.pick.indices[0])
        shape = leading + tuple(size for axis, size in enumerate(self.view.sizes) if axis not in self.pick.axes)
        rest = range(len(leading), len(shape))
        return shape, [*rest[: self.first], *range(len(leading)), *rest[self.first :]]

    def may_repeat(self) -> bool:
        return bool(values.shape_of(self.pick.indices[0]))

    def read(self) -> Tracer:
        shape, permutation = self._layout()
        free = [axis for axis in range(self.view.ndim) if axis not in self.pick.axes]
        rank = len(shape) - len(free)
        leading = self.index_order if set(shape[rank:]) <= {1} else range(rank)
        order = [*leading, *(rank + free.index(axis) for axis in self.view.order if axis in free)]
        value = values.transpose(self.pick.read(self.view.load()), permutation)
        return Tracer.new(value, [permutation.index(axis) for axis in order], scalar=self.is_element)

    def write(self, item: Any, combine: str = "replace") -> None:
        shape, permutation = self._layout()
        update = assignable(item, self.view.dtype, tuple(shape[axis] for axis in permutation))
        target = self.view.derive(dataclasses.replace(self.pick, combine=combine), shape, shape, None)
        target.store(values.transpose(update, values.inverse(permutation)))


@implements(method="__getitem__")
def getitem(x: Tracer, key: Any) -> Tracer:
    return locate(x, key).read()


@implements(method="__setitem__")
def setitem(x: Tracer, key: Any, item: Any) -> None:
    if x.is_scalar:
        raise TypeError(f"'numpy.{x.dtype}' object does not support item assignment")
    item = item if weak_type(item) else as_tracer(item, x.dtype)
    locate(x, key).write(item)


def assignable(item: Any, dtype: Any, shape: Shape) -> Any:
    """The right side of an assignment, which may have extra leading axes of size 1."""
    if isinstance(item, Tracer):
        extra = item.sizes[: max(0, item.ndim - len(shape))]
        if extra and all(current().equal(size, 1) for size in extra):
            item = item[(0,) * len(extra)]
    return as_value(item, dtype, shape)


def locate(x: Tracer, key: Any) -> Slice | Gathered:
    """Split `key` into the view that its basic part gives, and the arrays that select from that view."""
    items = [normalized(item) for item in (key if isinstance(key, tuple) else (key,))]
    is_element = len(items) == x.ndim and all(is_integer(item) for item in items)
    items = expand_ellipsis(items, x.ndim)
    for place, item in enumerate(items):
        if windows.is_moving(item):
            x, items[place] = windows.window(x, sum(map(consumed, items[:place])), item, step_of(item)), slice(None)
    shape: list[Size] = []
    rows: list[tuple[Size, int, int | None]] = []
    arrays: list[tuple[Tracer, int, int]] = []
    """Each with the first axis that it indexes, in the view and in `x`."""
    first = None
    for item in items:
        axis = len(rows)
        if first is None and is_advanced(item):
            first = len(shape)
        if item is None:
            shape.append(1)
        elif type(item) is slice:
            start, step, length = _resolve_slice(item, x.sizes[axis])
            rows.append((start, step, len(shape)))
            shape.append(length)
        elif isinstance(item, Tracer):
            arrays.append((item, len(shape), axis))
            for size in x.sizes[axis : axis + consumed(item)]:
                rows.append((0, 1, len(shape)))
                shape.append(size)
            if not consumed(item):
                shape.append(1)
        elif item is not ...:
            rows.append((resolve_integer(item, x.sizes[axis], axis), 1, None))
    starts, steps, axes = zip(*rows) if rows else ((), (), ())
    view = x.region(Region(tuple(shape), starts, steps, axes))
    if first is None or not arrays:
        return Slice(view, is_element)
    # NumPy puts the selected axes first if anything stands between the indices that select.
    advanced = [place for place, item in enumerate(items) if is_advanced(item)]
    adjacent = advanced[-1] - advanced[0] < len(advanced)
    return _select(view, arrays, first if adjacent else 0, is_element)


def _select(view: Tracer, arrays: list[tuple[Tracer, int, int]], first: int, is_element: bool) -> Slice | Gathered:
    indexed: list[tuple[Tracer, int, int]] = []
    for array, at, axis in arrays:
        if array.kind != "b":
            indexed.append((array, at, axis))
            continue
        mask = np_.atleast_1d(array)
        require_mask_shape(mask.sizes, view.sizes[at : at + mask.ndim])
        if not known.is_known(mask.load()):
            raise value_dependent("an array indexed by a list of traced bools")
        indexed += [(wrap_known(part), at + k, axis + k) for k, part in enumerate(np.nonzero(mask.contents()))]
    shape = common_index_shape([array.sizes for array, _, _ in indexed])
    indices = tuple(bounds.position(array, shape, view.sizes[at], axis) for array, at, axis in indexed)
    pick = Pick(tuple(at for _, at, _ in indexed), indices)
    if all(array.is_scalar and array.kind != "b" for array, _, _ in arrays):
        rest = [axis for axis in range(view.ndim) if axis not in pick.axes]
        sizes, strides = (tuple(row[axis] for axis in rest) for row in (view.sizes, view.spacing))
        return Slice(view.derive(pick, sizes, strides, None), is_element)
    return Gathered(view, pick, first, is_element, order_for("K", len(shape), [array for array, _, _ in indexed]))


def require_mask_shape(shape: Shape, covered: Shape) -> None:
    if not values.same_shape(shape, covered):
        shapes = f"{values.show(shape)} did not match the indexed axes, of shape {values.show(covered)}"
        raise IndexError(f"boolean index of shape {shapes}")


def common_index_shape(shapes: list[Shape]) -> Shape:
    try:
        return values.common_shape(*shapes)
    except ValueError:
        shown = " ".join(map(values.show, shapes))
        raise IndexError(
            f"shape mismatch: indexing arrays could not be broadcast together with shapes {shown}"
        ) from None


def normalized(item: Any) -> Any:
    """None, an ellipsis, a slice, an integer as a size, or a tracer of integers or bools."""
    if item is None or item is ... or type(item) in (slice, int):
        return item
    if weak_type(item) is int and not isinstance(item, Tracer):
        return to_size(item)
    if not isinstance(item, Tracer | np.ndarray | np.generic | list | tuple | range) and weak_type(item) is not bool:
        if weak_type(item) or not hasattr(item, "__index__"):
            raise IndexError(_INVALID)
        return operator.index(item)
    array = as_tracer(item)
    if 0 in array.sizes and not isinstance(item, Tracer | np.ndarray):
        array = array.astype(INT64)
    if array.kind in "fc":
        raise IndexError(_INVALID if array.is_scalar else "arrays used as indices must be of integer (or boolean) type")
    if array.is_scalar and array.kind != "b" and known.is_fixed(array.load()):
        return operator.index(array)
    return array


def is_advanced(item: Any) -> bool:
    """Beside an array, a plain integer counts as one."""
    return not (item is None or item is ... or type(item) is slice)


def is_integer(item: Any) -> bool:
    return not item.ndim and item.kind != "b" if isinstance(item, Tracer) else is_advanced(item)


def consumed(item: Any) -> int:
    if isinstance(item, Tracer) and item.kind == "b":
        return item.ndim
    return 0 if item is None or item is ... else 1


def expand_ellipsis(items: list[Any], rank: int) -> list[Any]:
    """Add a full slice for each axis that is not indexed. The ellipsis stays, as it separates indices even if empty."""
    used = sum(map(consumed, items))
    if used > rank:
        raise IndexError(f"too many indices for array: array is {rank}-dimensional, but {used} were indexed")
    require_rank(rank - used + sum(item is None or type(item) is slice for item in items), IndexError)
    places = [place for place, item in enumerate(items) if item is ...]
    if len(places) > 1:
        raise IndexError("an index can only have a single ellipsis ('...')")
    place = places[0] if places else len(items)
    return items[:place] + [slice(None)] * (rank - used) + items[place:]


def resolve_integer(index: Size, size: Size, axis: int) -> Size:
    holds = current().holds
    start = index if holds(index) else index + size
    if not (holds(start, IndexError) and holds(size - 1 - start, IndexError)):
        shown = current().hint(index) if current().integers.issuperset(symbols_of(index)) else index
        raise IndexError(bounds.out_of_bounds(shown, axis, size))
    return start


def _resolve_slice(item: slice, size: Size) -> tuple[Size, int, Size]:
    """The start, step and length."""
    step = step_of(item)
    start, length = resolve_slice(_bound(item.start), _bound(item.stop), step, size)
    return (0, 1, 0) if length == 0 else (start, step, length)


def step_of(item: slice) -> int:
    step = 1 if item.step is None else operator.index(item.step)
    if not step:
        raise ValueError("slice step cannot be zero")
    return step


def _bound(bound: Any) -> Size | None:
    return None if bound is None else windows.size_of(bound)

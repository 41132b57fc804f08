"""Joining, splitting and repeating arrays."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from fusile.dialects.sizes import Size, ceil_divide, is_nonnegative, maximum, product
from fusile.dialects.types import INT64
from fusile.frontend.arrays import Tracer, known, layout, values, wrap_known
from fusile.frontend.arrays.convert import (
    as_dtype,
    as_tracer,
    as_value,
    is_sequence,
    join,
    to_shape,
    to_size,
    weak_type,
)
from fusile.frontend.arrays.dispatch import implements, value_dependent
from fusile.frontend.numpy.common import (
    along,
    axis_index,
    check_cast,
    cut,
    deliver,
    destination,
    np_,
    operand,
    order_for,
    positions,
    promoted,
    resized,
    size_scalar,
)
from fusile.frontend.numpy.indexing import resolve_integer
from fusile.frontend.trace import current, turns


def _parts(arrays: Any) -> list[Any]:
    if not hasattr(arrays, "__getitem__"):
        raise TypeError("the arrays to join must be passed as a sequence, such as a list or a tuple")
    parts = [operand(item) for item in arrays]
    if not parts:
        raise ValueError("need at least one array to join")
    return parts


@implements(np.concatenate)
def concatenate(
    arrays: Any, /, axis: Any = 0, out: Any = None, *, dtype: Any = None, casting: str = "same_kind"
) -> Tracer:
    items = _parts(arrays)
    if out is not None and dtype is not None:
        raise TypeError("concatenate() only takes `out` or `dtype` as an argument, but both were provided.")
    dtype = destination(out).dtype if out is not None else promoted(*items) if dtype is None else as_dtype(dtype)
    parts = [as_tracer(item, dtype) for item in items]
    if axis is None:
        parts, axis = [part.ravel() for part in parts], 0
    first = parts[0]
    if not first.ndim:
        raise ValueError("zero-dimensional arrays cannot be concatenated")
    axis = axis_index(axis, first.ndim)
    pieces = []
    for number, part in enumerate(turns(parts)):
        shape = resized(first.sizes, axis, part.sizes[axis]) if part.ndim == first.ndim else first.sizes
        if not values.same_shape(part.sizes, shape):
            raise ValueError(
                f"arrays to concatenate may differ only along axis {axis}, but the one at index 0 has shape "
                f"{values.show(first.sizes)} and the one at index {number} has shape {values.show(part.sizes)}"
            )
        check_cast(part.dtype, dtype, casting)
        pieces.append(values.restate(values.cast(part.load(), dtype), shape))
    filled = [piece for piece in pieces if values.shape_of(piece)[axis] != 0] or pieces[:1]
    result = Tracer.new(join(filled, axis), layout.joined_order(first.ndim, [(x.sizes, x.spacing) for x in parts]))
    if out is None or not values.same_shape(out.sizes, result.sizes):
        return deliver(result, out)
    # NumPy copies one part at a time, so a later part sees what an earlier one wrote.
    start: Size = 0
    for part in parts:
        cut(out, axis, start, part.sizes[axis])[...] = part
        start += part.sizes[axis]
    return out


@implements(np.stack)
def stack(arrays: Any, axis: Any = 0, out: Any = None, *, dtype: Any = None, casting: str = "same_kind") -> Tracer:
    parts = [as_tracer(item) for item in _parts(arrays)]
    if not all(values.same_shape(part.sizes, parts[0].sizes) for part in parts):
        raise ValueError("all input arrays must have the same shape")
    axis = axis_index(axis, parts[0].ndim + 1)
    return concatenate([np_.expand_dims(part, axis) for part in parts], axis, out, dtype=dtype, casting=casting)


@implements(np.vstack)
def vstack(tup: Any, *, dtype: Any = None, casting: str = "same_kind") -> Tracer:
    return concatenate([np_.atleast_2d(as_tracer(item)) for item in _parts(tup)], dtype=dtype, casting=casting)


@implements(np.hstack)
def hstack(tup: Any, *, dtype: Any = None, casting: str = "same_kind") -> Tracer:
    parts = [np_.atleast_1d(as_tracer(item)) for item in _parts(tup)]
    return concatenate(parts, min(parts[0].ndim - 1, 1), dtype=dtype, casting=casting)


@implements(np.dstack)
def dstack(tup: Any) -> Tracer:
    return concatenate([np_.atleast_3d(as_tracer(item)) for item in _parts(tup)], 2)


@implements(np.column_stack)
def column_stack(tup: Any) -> Tracer:
    return concatenate([x if x.ndim > 1 else x.reshape(-1, 1) for x in map(as_tracer, _parts(tup))], 1)


@implements(np.append)
def append(arr: Any, values: Any, axis: Any = None) -> Tracer:
    return concatenate([as_tracer(arr), as_tracer(values)], axis)


@implements(np.block)
def block(arrays: Any) -> Tracer:
    def measure(item: Any) -> tuple[Any, int, int]:
        """The item with tracers for leaves, its depth of lists, and its leaves' highest rank."""
        if type(item) is tuple:
            raise TypeError("only lists can arrange blocks, not tuples")
        if type(item) is not list:
            leaf = as_tracer(item)
            return leaf, 0, leaf.ndim
        if not item:
            raise ValueError("a list of blocks cannot be empty")
        parts, depths, ranks = zip(*map(measure, item))
        if len(set(depths)) > 1:
            raise ValueError("List depths are mismatched.")
        return parts, depths[0] + 1, max(ranks)

    def assemble(item: Any, levels: int) -> Tracer:
        if not levels:
            return np_.expand_dims(item, tuple(range(max(rank, depth) - item.ndim)))
        return concatenate([assemble(part, levels - 1) for part in item], -levels)

    tree, depth, rank = measure(arrays)
    return assemble(tree, depth).copy("K")


@implements(np.array_split)
def array_split(ary: Any, indices_or_sections: Any, axis: Any = 0) -> list[Tracer]:
    x = as_tracer(ary)
    axis = axis_index(axis, x.ndim)
    if is_sequence(indices_or_sections):
        places = [0, *indices_or_sections, None]
        return [x[(*[slice(None)] * axis, slice(*ends))] for ends in zip(places, places[1:])]
    count, size = int(indices_or_sections), x.sizes[axis]
    if count <= 0:
        raise ValueError("number sections must be larger than 0.")
    lengths = [ceil_divide(size - number, count) for number in range(count)]
    return [cut(x, axis, sum(lengths[:number]), length) for number, length in enumerate(lengths)]


@implements(np.split)
def split(ary: Any, indices_or_sections: Any, axis: Any = 0) -> list[Tracer]:
    if is_sequence(indices_or_sections) or int(indices_or_sections) < 0:
        return array_split(ary, indices_or_sections, axis)
    x, count = as_tracer(ary), int(indices_or_sections)
    axis = axis_index(axis, x.ndim)
    if not count:
        raise ZeroDivisionError("an array cannot be split into 0 sections")
    length = x.sizes[axis] // count
    if not current().equal(length * count, x.sizes[axis]):
        raise ValueError("array split does not result in an equal division")
    return [cut(x, axis, length * number, length) for number in range(count)]


def _split_along(axis: int, rank: int, /, ary: Any, indices_or_sections: Any) -> list[Tracer]:
    x = as_tracer(ary)
    if x.ndim < rank:
        raise ValueError(f"this split only works on arrays of {rank} or more dimensions")
    return split(x, indices_or_sections, min(axis, x.ndim - 1))


implements(np.vsplit)(functools.partial(_split_along, 0, 2))
implements(np.hsplit)(functools.partial(_split_along, 1, 1))
implements(np.dsplit)(functools.partial(_split_along, 2, 3))


@implements("unstack")
def unstack(x: Any, /, *, axis: Any = 0) -> tuple[Tracer, ...]:
    return tuple(np_.moveaxis(as_tracer(x), axis, 0))


def _repeated(x: Tracer, before: Sequence[Size], after: Sequence[Size]) -> Tracer:
    """Along each axis, `before` copies of the whole, with `after` copies of each element."""
    shape: list[Size] = []
    axes = []
    for outer, size, inner in zip(before, x.sizes, after):
        shape += [outer] * (outer != 1)
        axes.append(len(shape))
        shape += [size] + [inner] * (inner != 1)
    value = values.spread(x.load(), tuple(shape), tuple(axes))
    return Tracer.new(values.reshape(value, tuple(map(product, zip(before, x.sizes, after)))))


@implements(np.tile)
def tile(A: Any, reps: Any) -> Tracer:
    x, counts = as_tracer(A), to_shape(reps)
    x = np_.expand_dims(x, tuple(range(len(counts) - x.ndim)))
    return _repeated(x, (1,) * (x.ndim - len(counts)) + counts, (1,) * x.ndim)


@implements(np.repeat, method="repeat")
def repeat(a: Any, repeats: Any, axis: Any = None) -> Tracer:
    x, axis = along(a, axis)
    if not weak_type(repeats):
        counts = as_tracer(repeats)
        if not known.is_known(counts.load()):
            raise value_dependent("the result of `np.repeat` with traced counts")
        if counts.ndim and counts.sizes != (1,):
            return x.take(
                wrap_known(np.repeat(np.arange(current().specialize(x.sizes[axis])), counts.contents())), axis
            )
        repeats = counts.contents().item()
    ones = (1,) * x.ndim
    return _repeated(x, ones, resized(ones, axis, *to_shape(repeats)))


@implements(np.resize)
def resize(a: Any, new_shape: Any) -> Tracer:
    x, shape = as_tracer(a).ravel(), to_shape(new_shape)
    size, needed = x.sizes[0], product(shape)
    if not current().holds(size - 1):
        return Tracer.new(values.constant(0, x.dtype, shape))
    copies = 1 if size == needed else ceil_divide(needed, size)
    return Tracer.new(values.reshape(cut(_repeated(x, [copies], [1]), 0, 0, needed).load(), shape))


@implements(np.roll)
def roll(a: Any, shift: Any, axis: Any = None) -> Tracer:
    x = as_tracer(a)
    if axis is None:
        return Tracer.new(values.reshape(roll(x.ravel(), shift, 0).load(), x.sizes))
    shifts, axes = (list(item) if is_sequence(item) else [item] for item in (shift, axis))
    (count,) = np.broadcast_shapes(len(shifts), len(axes))
    rolled = x
    for number in range(count):
        rolled = _rolled(rolled, shifts[number % len(shifts)], axis_index(axes[number % len(axes)], x.ndim))
    return Tracer.new(rolled.load(), x.order)


def _rolled(x: Tracer, shift: Any, axis: int) -> Tracer:
    size = x.sizes[axis]
    if size == 0:
        return x
    if isinstance(shift, Tracer) and not known.is_fixed(shift.load()):
        return x.take((positions((size,), 0) - Tracer.new(as_value(shift, INT64))) % size_scalar(size), axis)
    shift, period = to_size(shift), maximum(size, 1)
    moved = size - -shift % period if is_nonnegative(-shift) else shift % period
    return concatenate([cut(x, axis, size - moved, moved), cut(x, axis, 0, size - moved)], axis)


@implements(np.delete)
def delete(arr: Any, obj: Any, axis: Any = None) -> Tracer:
    x, axis = along(arr, axis if axis is None else axis_index(axis, as_tracer(arr).ndim))
    if weak_type(obj) is int:
        place = resolve_integer(to_size(obj), x.sizes[axis], axis)
        kept = concatenate([cut(x, axis, 0, place), cut(x, axis, place + 1, x.sizes[axis] - place - 1)], axis)
        return Tracer.new(kept.load(), order_for("A", x.ndim, [x]))
    if not isinstance(obj, slice):
        places = as_tracer(obj)
        if not known.is_known(places.load()):
            raise value_dependent("the result of `np.delete` at traced places")
        obj = [] if places.sizes == (0,) else places.contents()
    return x.take(wrap_known(np.delete(np.arange(current().specialize(x.sizes[axis])), obj)), axis)

"""Functions that give a view of their argument, or a copy where NumPy has to."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from fusile.dialects.sizes import exact_quotient, product
from fusile.dialects.types import Shape
from fusile.frontend.arrays import Tracer, layout, values
from fusile.frontend.arrays.convert import as_tracer, as_value, is_sequence, to_shape, to_sizes
from fusile.frontend.arrays.dispatch import implements, unsupported
from fusile.frontend.arrays.tracer import Twins
from fusile.frontend.arrays.views import Pick, Region, Reshape, Window
from fusile.frontend.numpy.common import (
    axis_index,
    axis_tuple,
    cut,
    is_c,
    order_letter,
    positions,
    resized,
    size_scalar,
)
from fusile.frontend.trace import current


def _like_source(view: Tracer, x: Tracer) -> Tracer:
    """A NumPy scalar stays one through a function that leaves it with no axes."""
    return x if x.is_scalar and not view.ndim else view


def _permuted(x: Tracer, permutation: Sequence[int]) -> Tracer:
    view = x.region(Region.rearranging(tuple(x.sizes[axis] for axis in permutation), values.inverse(permutation)))
    return _like_source(view, x)


@implements(np.transpose, attribute="T")
def transpose(a: Any, axes: Any = None) -> Tracer:
    x = as_tracer(a)
    permutation = range(x.ndim)[::-1] if axes is None else axis_tuple(axes, x.ndim)
    if len(permutation) != x.ndim:
        raise ValueError("axes don't match array")
    return _permuted(x, permutation)


@implements(method="transpose")
def _transpose_method(x: Tracer, *axes: Any) -> Tracer:
    return transpose(x, axes[0] if len(axes) == 1 else axes or None)


@implements(np.swapaxes, method="swapaxes")
def swapaxes(a: Any, axis1: Any, axis2: Any) -> Tracer:
    x = as_tracer(a)
    first, second = axis_index(axis1, x.ndim), axis_index(axis2, x.ndim)
    return _permuted(x, [{first: second, second: first}.get(axis, axis) for axis in range(x.ndim)])


@implements(np.matrix_transpose, np.linalg.matrix_transpose, attribute="mT")
def matrix_transpose(x: Any, /) -> Tracer:
    x = as_tracer(x)
    if x.ndim < 2:
        raise ValueError("matrix transpose with ndim < 2 is undefined")
    return swapaxes(x, -1, -2)


@implements(np.moveaxis)
def moveaxis(a: Any, source: Any, destination: Any) -> Tracer:
    x = as_tracer(a)
    moved, places = axis_tuple(source, x.ndim), axis_tuple(destination, x.ndim)
    if len(moved) != len(places):
        raise ValueError("`source` and `destination` arguments must have the same number of elements")
    staying = (axis for axis in range(x.ndim) if axis not in moved)
    return _permuted(x, [moved[places.index(place)] if place in places else next(staying) for place in range(x.ndim)])


@implements(np.rollaxis)
def rollaxis(a: Any, axis: Any, start: Any = 0) -> Tracer:
    x = as_tracer(a)
    axis, start = axis_index(axis, x.ndim), x.ndim if start == x.ndim else axis_index(start, x.ndim)
    return moveaxis(x, axis, start - (axis < start))


@implements(np.expand_dims)
def expand_dims(a: Any, axis: Any) -> Tracer:
    x = as_tracer(a)
    rank = x.ndim + (len(axis) if is_sequence(axis) else 1)
    added = axis_tuple(axis if is_sequence(axis) else (axis,), rank)
    kept = tuple(place for place in range(rank) if place not in added)
    sizes = dict(zip(kept, x.sizes))
    return x.region(Region.rearranging(tuple(sizes.get(place, 1) for place in range(rank)), kept))


@implements(np.squeeze, method="squeeze")
def squeeze(a: Any, axis: Any = None) -> Tracer:
    x = as_tracer(a)
    asked = axis_tuple(None if not x.ndim and axis in (0, -1) else axis, x.ndim)
    dropped = [k for k in asked if current().equal(x.sizes[k], 1)]
    if axis is not None and len(dropped) < len(asked):
        raise ValueError("cannot select an axis to squeeze out which has size not equal to one")
    kept = [k for k in range(x.ndim) if k not in dropped]
    axes = tuple(kept.index(k) if k in kept else None for k in range(x.ndim))
    return _like_source(x.region(Region.rearranging(tuple(x.sizes[k] for k in kept), axes)), x)


def _at_least(rank: int, arrays: Sequence[Any]) -> Any:
    added: list[tuple[int, ...]] = [(0, 1, 2), (0, 2), (2,)] if rank == 3 else [tuple(range(rank)), (0,)]
    results = tuple(x if x.ndim >= rank else expand_dims(x, added[x.ndim]) for x in map(as_tracer, arrays))
    return results[0] if len(results) == 1 else results


implements(np.atleast_1d)(lambda *arrays: _at_least(1, arrays))
implements(np.atleast_2d)(lambda *arrays: _at_least(2, arrays))
implements(np.atleast_3d)(lambda *arrays: _at_least(3, arrays))


def _resolved(shape: Shape, x: Tracer) -> Shape:
    """`shape`, with its one negative size worked out."""
    trace, size = current(), product(x.sizes)
    unknown = [axis for axis, length in enumerate(shape) if not trace.holds(length)]
    if len(unknown) > 1:
        raise ValueError("can only specify one unknown dimension")
    given, fits = shape, True
    if unknown:
        rest = product(resized(shape, unknown[0], 1))
        length = exact_quotient(size, rest)
        fits = trace.holds(rest - 1)
        shape = resized(shape, unknown[0], size // rest if fits and length is None else length or 0)
    if not (fits and trace.equal(product(shape), size)):
        raise ValueError(f"cannot reshape array of size {size} into shape {values.show(given)}")
    return shape


def _reshaped(x: Tracer, shape: Shape, copy: bool | None, needs_dense: bool = False) -> Tracer:
    if copy:
        return Tracer.new(values.reshape(x.load(), shape))
    coincidences = layout.Coincidences(copy is not None or not x.writeable or current().outside.history.needs_views)
    for equal in (operator.eq, coincidences):
        if needs_dense and not layout.is_dense(x.sizes, x.spacing, range(x.ndim), equal):
            continue
        if [size for size in shape if size != 1] == [size for size in x.sizes if size != 1]:
            places = (place for place, size in enumerate(shape) if size != 1)
            return x.region(Region.rearranging(shape, tuple(None if size == 1 else next(places) for size in x.sizes)))
        if (strides := layout.reshaped_strides(x.sizes, x.spacing, shape, equal)) is not None:
            return x.derive(Reshape(shape), shape, strides)
    if copy is not None:
        raise ValueError("Unable to avoid creating a copy while reshaping.")
    result = _reshaped(x, shape, True)
    if coincidences.denied:
        twins = x.buffer.twins or Twins(has_argument=x.buffer.argument is not None)
        twins.unequal.update(coincidences.denied)
        x.buffer.twins = result.buffer.twins = twins
    return result


@implements(np.reshape)
def reshape(a: Any, /, shape: Any, order: str = "C", *, copy: bool | None = None) -> Tracer:
    x = as_tracer(a)
    sizes, letter = _resolved(to_sizes(shape), x), order_letter(order, "C", [x])
    if letter == "K":
        raise ValueError("order 'K' is not permitted for reshaping")
    return _like_source(_reshaped(x, sizes, copy) if letter == "C" else _reshaped(x.T, sizes[::-1], copy).T, x)


@implements(method="reshape")
def _reshape_method(x: Tracer, first: Any, /, *rest: Any, order: str = "C", copy: bool | None = None) -> Tracer:
    return reshape(x, (first, *rest) if rest else first, order, copy=copy)


def _in_order(x: Tracer, order: str) -> Tracer:
    """A view whose C order is the `order` of `x`."""
    letter = order_letter(order, "C", [x])
    if letter == "K":
        return _permuted(x, layout.shared_order(x.ndim, [(x.sizes, x.spacing)]))
    return x if letter == "C" else x.T


@implements(np.ravel, method="ravel")
def ravel(a: Any, order: str = "C") -> Tracer:
    """Unlike `reshape`, this copies unless the array is contiguous."""
    x = as_tracer(a)
    return _reshaped(_in_order(x, order), (product(x.sizes),), None, needs_dense=True)


@implements(method="flatten")
def flatten(x: Tracer, order: str = "C") -> Tracer:
    return _reshaped(_in_order(x, order), (product(x.sizes),), copy=True)


@implements(np.flip)
def flip(m: Any, axis: Any = None) -> Tracer:
    x = as_tracer(m)
    for k in axis_tuple(axis, x.ndim):
        x = cut(x, k, x.sizes[k] - 1, x.sizes[k], -1)
    return x if x.ndim else x[()]


implements(np.flipud)(lambda m: flip(m, 0))
implements(np.fliplr)(lambda m: flip(m, 1))


@implements(np.rot90)
def rot90(m: Any, k: Any = 1, axes: Any = (0, 1)) -> Tracer:
    x, turns = as_tracer(m), operator.index(k) % 4
    first, second = axis_tuple(axes, x.ndim)
    x = flip(x, [(), (second,), (first, second), (first,)][turns])
    return swapaxes(x, first, second) if turns % 2 else x[...]


def _broadcast_view(x: Tracer, shape: Shape) -> Tracer:
    # This raises if the shapes do not fit.
    as_value(x, x.dtype, shape)
    first = len(shape) - x.ndim
    axes = tuple(k if size != 1 and values.spans(size, shape[k]) else None for k, size in enumerate(x.sizes, first))
    view = x.region(Region.rearranging(shape, axes))
    view.writeable = False
    return view


@implements(np.broadcast_to)
def broadcast_to(array: Any, shape: Any, subok: bool = False) -> Tracer:
    return _broadcast_view(as_tracer(array), to_shape(shape))


@implements(np.broadcast_arrays)
def broadcast_arrays(*args: Any, subok: bool = False) -> tuple[Tracer, ...]:
    arrays = [as_tracer(item) for item in args]
    shape = values.common_shape(*(x.sizes for x in arrays))
    return tuple(x if x.sizes == shape and not x.is_scalar else _broadcast_view(x, shape) for x in arrays)


@implements(np.lib.stride_tricks.sliding_window_view)
def sliding_window_view(
    x: Any, window_shape: Any, axis: Any = None, *, subok: bool = False, writeable: bool = False
) -> Tracer:
    if writeable:
        raise unsupported("A writeable view of windows", "write to slices of the array itself.")
    view, lengths = as_tracer(x)[...], to_shape(window_shape)
    given = range(view.ndim) if axis is None else axis if is_sequence(axis) else (axis,)
    axes = [axis_index(item, view.ndim) for item in given]
    if len(axes) != len(lengths):
        raise ValueError(f"window_shape has {len(lengths)} elements for {len(axes)} axes")
    for k, length in zip(axes, lengths):
        if not current().holds(view.sizes[k] - length):
            raise ValueError("window shape cannot be larger than input array shape")
        shape = (*resized(view.sizes, k, view.sizes[k] - length + 1), length)
        view = view.derive(Window(k, length), shape, (*view.spacing, view.spacing[k]))
    view.writeable = False
    return view


@implements(np.lib.stride_tricks.as_strided)
def as_strided(x: Any, shape: Any = None, strides: Any = None, subok: bool = False, writeable: bool = True) -> Tracer:
    """The view must stay within the memory of an array that has no gaps."""
    x, trace = as_tracer(x)[...], current()
    sizes = x.sizes if shape is None else to_shape(shape)
    default = x.spacing if shape is None or not is_c(x) else layout.dense_strides(sizes)
    steps = default if strides is None else tuple(exact_quotient(n, x.dtype.itemsize) for n in to_sizes(strides))
    spacing = tuple(step for step in steps if step is not None)
    if len(steps) != len(sizes):
        raise ValueError("mismatch in length of strides and shape")
    whole = Tracer(x.buffer, writeable=x.writeable and writeable)
    is_dense = layout.is_dense(whole.sizes, whole.spacing, whole.order)
    if x.offset is None or len(spacing) < len(steps) or not is_dense or whole.dtype != x.dtype:
        raise unsupported("`as_strided` with these strides", "use sliding_window_view, and slice its result.")
    low = high = start = x.offset // x.unit
    index = Tracer.new(values.filled(start, sizes))
    for axis, (size, step) in enumerate(zip(sizes, spacing)):
        low, high = (low, high + step * (size - 1)) if trace.holds(step) else (low + step * (size - 1), high)
        index = index + positions(sizes, axis) * size_scalar(step)
    if 0 not in sizes and not (trace.holds(low) and trace.holds(product(whole.sizes) - 1 - high)):
        raise IndexError("`as_strided` asks for memory outside the array")
    return _permuted(whole, whole.order).ravel().derive(Pick((0,), (index.load(),)), sizes, spacing, start)

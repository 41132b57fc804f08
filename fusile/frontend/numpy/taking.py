"""Indexing spelled as functions."""

from __future__ import annotations

from typing import Any

import numpy as np

from fusile.dialects.sizes import product
from fusile.dialects.types import INT64, Shape
from fusile.frontend.arrays import Tracer, layout
from fusile.frontend.arrays.convert import as_tracer, is_sequence, to_shape
from fusile.frontend.arrays.dispatch import implements
from fusile.frontend.numpy import bounds
from fusile.frontend.numpy.common import (
    along,
    axis_index,
    check_cast,
    converted,
    deliver,
    destination,
    np_,
    order_for,
    positions,
    resized,
    size_scalar,
)
from fusile.frontend.trace import current, turns


def _indices(indices: Any) -> Tracer:
    index = as_tracer(indices, INT64)
    check_cast(index.dtype, INT64, "same_kind")
    return converted(index, INT64)


@implements(np.take, method="take")
def take(a: Any, indices: Any, axis: Any = None, out: Any = None, mode: str = "raise") -> Tracer:
    x, axis = along(a, axis)
    taken = x[(*[slice(None)] * axis, bounds.by_mode(_indices(indices), x.sizes[axis], mode))]
    return deliver(Tracer.new(taken.load(), scalar=True), out)


@implements(np.put, method="put")
def put(a: Any, ind: Any, v: Any, mode: str = "raise") -> None:
    target = destination(a)
    index, source = _indices(ind).ravel(), as_tracer(v, target.dtype)
    if source.size:
        target.flat[bounds.by_mode(index, product(target.sizes), mode)] = np_.resize(source, index.shape)


def _key_along(x: Tracer, indices: Any, axis: int) -> tuple[Tracer, ...]:
    index = as_tracer(indices)
    if index.kind not in "iu":
        raise IndexError("`indices` must be an integer array")
    if index.ndim != x.ndim:
        raise ValueError("`indices` and `arr` must have the same number of dimensions")
    ones = (1,) * x.ndim
    return tuple(index if k == axis else positions(resized(ones, k, size), k) for k, size in enumerate(x.sizes))


@implements(np.take_along_axis)
def take_along_axis(arr: Any, indices: Any, axis: Any = -1) -> Tracer:
    x, axis = along(arr, axis)
    return x[_key_along(x, indices, axis)]


@implements(np.put_along_axis)
def put_along_axis(arr: Any, indices: Any, values: Any, axis: Any) -> None:
    target = destination(arr)
    if axis is None:
        target.flat[_key_along(target.ravel(), indices, 0)] = values
    else:
        target[_key_along(target, indices, axis_index(axis, target.ndim))] = values


@implements(np.unravel_index)
def unravel_index(indices: Any, shape: Any, order: str = "C") -> tuple[Tracer, ...]:
    index, sizes = as_tracer(indices), to_shape(shape)
    index, size = _indices(index), product(sizes)
    bounds.require_within(
        index.load(),
        0,
        size - 1,
        ValueError,
        lambda found: f"index {found} is out of bounds for array with size {size}",
    )
    strides = _strides(sizes, order)
    return tuple(index // size_scalar(stride) % size_scalar(length) for stride, length in zip(strides, sizes))


@implements(np.ravel_multi_index)
def ravel_multi_index(multi_index: Any, dims: Any, mode: Any = "raise", order: str = "C") -> Tracer:
    coordinates, sizes = [_indices(item) for item in multi_index], to_shape(dims)
    modes = [mode] * len(sizes) if isinstance(mode, str) else mode
    if not len(coordinates) == len(modes) == len(sizes):
        raise ValueError(f"parameter multi_index must be a sequence of length {len(sizes)}")
    flat = size_scalar(0)
    for index, size, stride, own_mode in zip(coordinates, sizes, _strides(sizes, order), modes):
        index = bounds.by_mode(index, size, own_mode)
        bounds.require_within(index.load(), 0, size - 1, ValueError, lambda _: "invalid entry in coordinates array")
        flat = flat + index * size_scalar(stride)
    return flat


def _strides(shape: Shape, order: str) -> Shape:
    return layout.dense_strides(shape, order_for(order, len(shape), []))


@implements(np.apply_over_axes)
def apply_over_axes(func: Any, a: Any, axes: Any) -> Tracer:
    x = as_tracer(a)
    for axis in axes if is_sequence(axes) else (axes,):
        axis = axis + x.ndim if axis < 0 else axis
        y = as_tracer(func(x, axis))
        if y.ndim not in (x.ndim, x.ndim - 1):
            raise ValueError("function is not returning an array of the correct shape")
        x = y if y.ndim == x.ndim else np_.expand_dims(y, axis)
    return x


@implements(np.apply_along_axis)
def apply_along_axis(func1d: Any, axis: Any, arr: Any, *args: Any, **kwargs: Any) -> Tracer:
    """Like any Python loop, this is traced turn by turn, and then rolled."""
    x = as_tracer(arr)
    axis = axis_index(axis, x.ndim)
    rows = np_.moveaxis(x, axis, -1)
    outer = tuple(map(current().specialize, rows.sizes[:-1]))
    if 0 in outer:
        raise ValueError("Cannot apply_along_axis when any iteration dimensions are 0")
    results = [as_tracer(func1d(rows[index], *args, **kwargs)).copy() for index in turns(list(np.ndindex(outer)))]
    first = results[0]
    stacked = np_.stack(results, dtype=first.dtype, casting="unsafe").reshape(outer + first.shape)
    return np_.moveaxis(stacked, range(len(outer), stacked.ndim), range(axis, axis + first.ndim))


@implements(np.ix_)
def ix_(*sequences: Any) -> tuple[Tracer, ...]:
    def axis_of(sequence: Any, axis: int) -> Tracer:
        index = as_tracer(sequence)
        if index.ndim != 1:
            raise ValueError("Cross index must be 1 dimensional")
        index = np_.nonzero(index)[0] if index.kind == "b" else index if index.sizes[0] else index.astype(INT64)
        return index[tuple(slice(None) if k == axis else None for k in range(len(sequences)))]

    return tuple(axis_of(sequence, axis) for axis, sequence in enumerate(sequences))

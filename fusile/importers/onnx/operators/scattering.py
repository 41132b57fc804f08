"""Reading and writing single elements and slices by arrays of indices."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

import fusile as fs
from fusile.importers.onnx.operators.options import chosen, only
from fusile.importers.onnx.registry import operator
from fusile.nn.floats import narrowed
from fusile.nn.module import Array
from fusile.nn.options import axis_of
from fusile.nn.paths import is_float

Key = tuple[Array, ...]


def positions(x: Array, axis: int) -> Array:
    """Each element's index along an axis, in a shape that broadcasts against `x`."""
    return np.arange(x.shape[axis])[(..., *[None] * (x.ndim - 1 - axis))]


def _elements(data: Array, indices: Array, axis: int) -> Key:
    """Along the other axes `indices` may be shorter than `data`, which `np.take_along_axis` would broadcast."""
    fs.require(indices.ndim == data.ndim, "The indices must have as many axes as the data.")
    axis = axis_of(data.shape, axis)
    return tuple(indices if other == axis else positions(indices, other) for other in range(data.ndim))


def _coordinates(indices: Array) -> Key:
    return tuple(indices[..., place] for place in range(indices.shape[-1]))


@operator("GatherElements")
def gather_elements(data: Array, indices: Array, *, axis: int = 0) -> Array:
    return data[_elements(data, indices, axis)]


@operator("GatherND")
def gather_slices(data: Array, indices: Array, *, batch_dims: int = 0) -> Array:
    fs.require(
        indices.shape[:batch_dims] == data.shape[:batch_dims], "The data and indices differ in their batch axes."
    )
    batch = [positions(indices, axis)[..., 0] for axis in range(batch_dims)]
    return data[(*batch, *_coordinates(indices))]


def _assigned(data: Array, key: Key, updates: Array) -> Array:
    result = data.copy()
    result[key] = updates
    return result


def _combined(combine: np.ufunc, data: Array, key: Key, updates: Array) -> Array:
    result = data.copy()
    combine.at(result, key, updates)
    return result


def _averaged(data: Array, key: Key, updates: Array) -> Array:
    """The mean of each element and its updates. That of integers is rounded down."""
    wide = np.float64 if is_float(data) else np.uint64 if data.dtype.kind == "u" else np.int64
    counts = _combined(np.add, np.ones(data.shape, wide), key, np.ones(updates.shape, wide))
    own, others = data.astype(wide), updates.astype(wide)
    if is_float(data):
        return narrowed(_combined(np.add, own, key, others) / counts, data.dtype)
    # The sum itself could overflow. Those of the quotients and of the remainders cannot.
    pairs = zip(np.divmod(own, counts), np.divmod(others, counts[key]))
    quotients, remainders = [_combined(np.add, first, key, rest) for first, rest in pairs]
    return narrowed(quotients + remainders // counts, data.dtype)


SCATTERS: dict[str, Callable[[Array, Key, Array], Array]] = {
    "none": _assigned,
    "add": functools.partial(_combined, np.add),
    "mul": functools.partial(_combined, np.multiply),
    "max": functools.partial(_combined, np.maximum),
    "min": functools.partial(_combined, np.minimum),
    "mean": _averaged,
}


@operator("Scatter")
@operator("ScatterElements")
def scatter_elements(data: Array, indices: Array, updates: Array, *, axis: int = 0, reduction: str = "none") -> Array:
    fs.require(updates.shape == indices.shape, "The updates must have the shape of the indices.")
    return chosen("reduction", reduction, SCATTERS)(data, _elements(data, indices, axis), updates)


@operator("ScatterND")
def scatter_slices(data: Array, indices: Array, updates: Array, *, reduction: str = "none") -> Array:
    scatter = chosen("reduction", reduction, SCATTERS)
    fits = updates.shape == (*indices.shape[:-1], *data.shape[indices.shape[-1] :])
    fs.require(fits, "The updates must have one slice of the data for each index.")
    if indices.shape[-1] == 0:  # An index with no coordinates stands for the whole of the data.
        return scatter(data[None], (np.zeros(indices.shape[:-1], np.int64),), updates)[0]
    return scatter(data, _coordinates(indices), updates)


@operator("TensorScatter")
def write_cache(cache: Array, update: Array, starts: Array = None, *, axis: int = -2, mode: str = "linear") -> Array:
    """Each member of the batch has its update written along `axis`, from its own start on."""
    axis = axis_of(cache.shape, axis)
    fs.require(axis > 0, "The axis of the sequence cannot be that of the batch.")
    places = np.arange(update.shape[axis]) + (0 if starts is None else starts[:, None])
    if chosen("mode", mode, {"linear": False, "circular": True}):
        places = places % cache.shape[axis]
    else:
        fs.require(places >= 0, "TensorScatter is given the negative write index {}.", places)
    key = np.arange(cache.shape[0])[:, None], *[slice(None)] * (axis - 1), places
    return _assigned(cache, key, np.moveaxis(update, axis, 1))


@operator("ReverseSequence")
def reverse_sequences(x: Array, lengths: Array, *, batch_axis: int = 1, time_axis: int = 0) -> Array:
    fs.require({batch_axis, time_axis} == {0, 1}, "One of batch_axis and time_axis must be 0, and the other 1.")
    fits = (lengths >= 0) & (lengths <= x.shape[time_axis])
    fs.require(fits, "ReverseSequence is given the length {}, which does not fit the time axis.", lengths)
    time, lengths = positions(x, time_axis), lengths[positions(x, batch_axis)]
    sources = np.where(time < lengths, lengths - 1 - time, time)
    return np.take_along_axis(x, np.broadcast_to(sources, x.shape), time_axis)


@operator("OneHot", known=("depth",))
def one_hot(indices: Array, depth: Any, values: Array, *, axis: int = -1) -> Array:
    """`values` is [off, on]. An index out of range turns nothing on."""
    classes = np.arange(int(only("depth", depth)))
    return np.moveaxis(np.where(indices.astype(np.int64)[..., None] == classes, values[1], values[0]), -1, axis)


@operator("OneHot", since=11, known=("depth",))
def one_hot_from_either_end(indices: Array, depth: Any, values: Array, *, axis: int = -1) -> Array:
    indices = indices.astype(np.int64)
    return one_hot(np.where(indices < 0, indices + int(only("depth", depth)), indices), depth, values, axis=axis)

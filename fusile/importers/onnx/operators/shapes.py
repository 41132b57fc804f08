"""Operators that keep a tensor's elements and arrange them anew."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from fusile.importers.onnx.registry import operator
from fusile.nn.module import Array


@operator("Identity")
def identity(value: Any) -> Any:
    return value


@operator("Reshape", since=5, known=("shape",))
def reshape(data: Array, shape: Sequence[int], *, allowzero: int = 0) -> Array:
    """A size of 0 stands for that of the same axis of `data`, unless `allowzero`."""
    if any(size < -1 for size in shape):
        raise ValueError(f"the shape {tuple(shape)} has a size below -1")
    sizes = list(shape)
    for axis, (size, own) in enumerate(zip(shape, () if allowzero else data.shape)):
        if _is_copied(size, own):
            sizes[axis] = own
    if not allowzero and any(size == 0 for size in shape[data.ndim :]):
        raise ValueError(f"the shape {tuple(shape)} copies an axis that {data.shape} lacks")
    return _reshaped(data, sizes)


def _reshaped(data: Array, shape: Sequence[int]) -> Array:
    """Whether a reshape is a view may hang on a size being 1, which a trace would guard. Its copy costs nothing."""
    return data.copy().reshape(shape)


def _is_copied(size: int, own: int) -> bool:
    """One condition, which holds for every value of a symbolic size that is the axis's own."""
    return not (size != 0) | (own == 0)


@operator("Reshape")
def reshape_by_attribute(data: Array, *, shape: Sequence[int]) -> Array:
    return reshape(data, shape)


@operator("Flatten")
def flatten(data: Array, *, axis: int = 1) -> Array:
    if not -data.ndim <= axis <= data.ndim:
        raise IndexError(f"the axis {axis} is out of range for {data.ndim} axes")
    return _reshaped(data, (math.prod(data.shape[:axis]), math.prod(data.shape[axis:])))


@operator("Squeeze", since=13, known=("axes",))
def squeeze(data: Array, axes: Sequence[int] | None = None) -> Array:
    return np.squeeze(data, None if axes is None else _axes(axes))


@operator("Squeeze")
def squeeze_by_attribute(data: Array, *, axes: Sequence[int] | None = None) -> Array:
    return squeeze(data, axes or None)


@operator("Unsqueeze", since=13, known=("axes",))
def unsqueeze(data: Array, axes: Sequence[int]) -> Array:
    return np.expand_dims(data, _axes(axes))


@operator("Unsqueeze")
def unsqueeze_by_attribute(data: Array, *, axes: Sequence[int]) -> Array:
    return unsqueeze(data, axes)


def _axes(axes: int | Sequence[int]) -> tuple[int, ...]:
    """Some exporters give one axis as a tensor of rank 0."""
    return (axes,) if isinstance(axes, int) else tuple(axes)


@operator("Transpose")
def transpose(data: Array, *, perm: Sequence[int] | None = None) -> Array:
    return np.transpose(data, perm)


@operator("Expand", since=8, known=("shape",))
def expand(data: Array, shape: Sequence[int]) -> Array:
    return np.broadcast_to(data, np.broadcast_shapes(data.shape, tuple(shape)))


@operator("Tile", since=6, known=("repeats",))
def tile(data: Array, repeats: Sequence[int]) -> Array:
    if len(repeats) != data.ndim:
        raise ValueError(f"it has {len(repeats)} repeats for {data.ndim} axes")
    pairs = list(zip(repeats, data.shape))
    spread = data.reshape([size for _, own in pairs for size in (1, own)])
    return _reshaped(np.broadcast_to(spread, [size for pair in pairs for size in pair]), [a * b for a, b in pairs])


@operator("Tile", known=("tiles", "axis"))
def tile_one_axis(data: Array, tiles: int, axis: int) -> Array:
    axis = normalize_axis_index(int(axis), data.ndim)
    return tile(data, [int(tiles) if each == axis else 1 for each in range(data.ndim)])


@operator("Concat")
def concat(*inputs: Array, axis: int = 1) -> Array:
    return np.concatenate(inputs, axis)

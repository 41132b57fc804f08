"""Arrays as sequences of patches, for any number of axes after the channels."""

from __future__ import annotations

import math

import numpy as np

from fusile.nn.module import Array
from fusile.nn.time_embedding import sinusoidal_embedding


def to_patches(x: Array, size: int) -> Array:
    """(batch, channels, *sides) as (batch, patches, channels * size ** len(sides)), with both in C order."""
    batch, channels, *sides = x.shape
    x = x.reshape(batch, channels, *(length for side in sides for length in (side // size, size)))
    x = x.transpose(_order(len(sides)))
    return x.reshape(batch, math.prod(side // size for side in sides), channels * size ** len(sides))


def from_patches(x: Array, size: int, shape: tuple[int, ...]) -> Array:
    """The inverse of `to_patches`, for samples of the shape (channels, *sides)."""
    batch, (channels, *sides) = x.shape[0], shape
    order = _order(len(sides))
    x = x.reshape(batch, *(side // size for side in sides), channels, *[size] * len(sides))
    return x.transpose([order.index(axis) for axis in range(x.ndim)]).reshape(batch, *shape)


def _order(rank: int) -> list[int]:
    """The batch, the axes over patches, the channels, and the axes within a patch."""
    return [0, *range(2, 2 + 2 * rank, 2), *range(1, 2 + 2 * rank, 2)]


def position_table(grid: list[int], width: int) -> Array:
    """(patches, width): the sinusoidal embedding of each coordinate in turn, and zeros in what is left."""
    table = np.zeros((math.prod(grid), width))
    for axis, coordinates in enumerate(np.indices(grid)):
        share = width // len(grid)
        table[:, axis * share : (axis + 1) * share] = sinusoidal_embedding(coordinates.ravel(), share)
    return table

"""Attention within the windows of a grid."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

import fusile as fs
from fusile.nn import init
from fusile.nn.checks import layer_error, whole
from fusile.nn.errors import bad_value
from fusile.nn.module import Array, Module
from fusile.nn.multi_head import MultiHeadAttention
from fusile.nn.options import sizes_of
from fusile.nn.windows import Sizes, per_axis, require_floats


class ShiftedWindowAttention(Module):
    """y = attention(x) within windows, for x of shape (..., rows, columns, width).

    Each place i attends to those j with the same (i - shift) // window.
    Its scores get a learned bias for each head and each offset i - j. An axis that one window covers is not shifted.
    A `window` of one size or of three, such as (8,), is for a grid of that many axes. From "Swin Transformer".
    """

    attention: MultiHeadAttention
    relative_position_bias_table: Array | None
    """Of shape (offsets, heads). The offsets run from 1 - window to window - 1 on each axis, in C order."""
    window: tuple[int, ...]
    shift: tuple[int, ...]

    def __init__(
        self,
        width: int,
        heads: int,
        window: Sizes,
        shift: Sizes = 0,
        *,
        head_width: int | None = None,
        relative_bias: bool = True,
        bias: bool = True,
        dropout: float = 0.0,
        dtype: Any = np.float32,
        key: Array,
    ) -> None:
        self.window = sizes_of("window", window) if isinstance(window, tuple | list) else (whole("window", window),) * 2
        if not self.window:
            raise bad_value("`window` must have one size or more, but is empty.")
        self.shift = per_axis("shift", shift, len(self.window), 0)
        if any(by >= size for by, size in zip(self.shift, self.window)):
            raise bad_value(f"`shift` must be less than window={window}, but is {shift}.", "Swin shifts by half.")
        first, second = fs.random.split(key)
        self.attention = MultiHeadAttention(
            width, heads, head_width=head_width, bias=bias, dropout=dropout, dtype=dtype, key=first
        )
        shape = math.prod(2 * size - 1 for size in self.window), heads
        self.relative_position_bias_table = init.normal(second, shape, std=0.02, dtype=dtype) if relative_bias else None

    def __call__(self, x: Array, key: Array | None = None) -> Array:
        require_floats(self, x)
        rank = len(self.window)
        if x.ndim <= rank:
            cause = f"takes a grid of {rank} axes and then the features, but its input has the shape {x.shape}."
            raise layer_error(self, cause)
        grid, axes = x.shape[-rank - 1 : -1], tuple(range(x.ndim - rank - 1, x.ndim - 1))
        counts = tuple((length + size - 1) // size for length, size in zip(grid, self.window))
        shift = tuple(by if by and length > size else 0 for by, length, size in zip(self.shift, grid, self.window))
        extra = [(0, count * size - length) for count, size, length in zip(counts, self.window, grid)]

        # Rolling the grid joins the part windows at its two edges into whole ones, in which a mask keeps them apart.
        rolled = np.roll(np.pad(x, [(0, 0)] * axes[0] + extra + [(0, 0)]), [-by for by in shift], axes)
        windows, mask = _partitioned(rolled, counts, self.window), self._mask(grid, counts, shift)
        y = self.attention(windows, mask=mask[(None,) * axes[0]], key=key)
        y = np.roll(_assembled(y, counts, self.window), shift, axes)
        return y[(..., *[slice(length) for length in grid], slice(None))]

    def _mask(self, grid: tuple[int, ...], counts: tuple[int, ...], shift: tuple[int, ...]) -> Array:
        """What to add to the scores or where to keep them. It broadcasts to (windows, heads, places, places)."""
        regions = np.zeros((), np.int32)
        for length, count, size, by in zip(grid, counts, self.window, shift):
            place = np.roll(np.arange(count * size), -by)
            regions = 3 * regions[..., None] + np.where(place < by, 1, np.where(place < length, 0, 2))
        regions = _partitioned(regions[..., None], counts, self.window)[:, None]
        is_seen, table = regions == regions.mT, self.relative_position_bias_table
        return is_seen if table is None else np.where(is_seen, table.T[:, _offsets(self.window)], -np.inf)


def _offsets(window: tuple[int, ...]) -> Array:
    """For each two places of a window, their offset's row in the table."""
    places = np.zeros(1, np.int64)
    for size in window:
        places = (places[:, None] * (2 * size - 1) + np.arange(size)).ravel()
    return places[:, None] - places + places[-1]


def _partitioned(x: Array, counts: tuple[int, ...], window: tuple[int, ...]) -> Array:
    """(..., *grid, features) as (..., windows, places, features)."""
    batch, features = x.shape[: -len(window) - 1], x.shape[-1]
    x = x.reshape(*batch, *[size for pair in zip(counts, window) for size in pair], features)
    x = np.moveaxis(x, *_inner_axes(len(window)))
    return x.reshape(*batch, math.prod(counts), math.prod(window), features)


def _assembled(x: Array, counts: tuple[int, ...], window: tuple[int, ...]) -> Array:
    """The inverse of `_partitioned`."""
    batch, features = x.shape[:-3], x.shape[-1]
    x = np.moveaxis(x.reshape(*batch, *counts, *window, features), *_inner_axes(len(window))[::-1])
    return x.reshape(*batch, *[count * size for count, size in zip(counts, window)], features)


def _inner_axes(rank: int) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """Where the axes within a window stand when each follows its count, and when they follow all the counts."""
    return tuple(range(-2 * rank, -1, 2)), tuple(range(-rank - 1, -1))

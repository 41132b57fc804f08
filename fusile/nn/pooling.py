"""The maximum or the mean of each window, or of a whole channel."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

import fusile as fs
from fusile.nn.errors import bad_value
from fusile.nn.floats import narrowed, widened
from fusile.nn.module import Array
from fusile.nn.paths import is_float
from fusile.nn.windows import Sizes, Window, padded, per_axis, require_spatial, spans


def max_pool1d(
    x: Array,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Sizes = 0,
    *,
    dilation: Sizes = 1,
    ceil_mode: bool = False,
) -> Array:
    """`max_pool2d` along one axis, for x of shape ([batch,] channels, length)."""
    return max_pool("max_pool1d", x, window_for(1, kernel_size, stride, padding, dilation, ceil_mode))


def max_pool2d(
    x: Array,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Sizes = 0,
    *,
    dilation: Sizes = 1,
    ceil_mode: bool = False,
) -> Array:
    """y[p] = max over k of x[p * stride + k * dilation - padding], for x of shape ([batch,] channels, height, width).

    The stride is `kernel_size` unless given. `ceil_mode` keeps a last window that runs over the end.
    """
    return max_pool("max_pool2d", x, window_for(2, kernel_size, stride, padding, dilation, ceil_mode))


def avg_pool1d(
    x: Array,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Sizes = 0,
    *,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
) -> Array:
    """`avg_pool2d` along one axis, for x of shape ([batch,] channels, length)."""
    return avg_pool("avg_pool1d", x, window_for(1, kernel_size, stride, padding, 1, ceil_mode), count_include_pad)


def avg_pool2d(
    x: Array,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Sizes = 0,
    *,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
) -> Array:
    """y[p] = mean over k of x[p * stride + k - padding], for x of shape ([batch,] channels, height, width).

    Padding counts as zeros if `count_include_pad`. What `ceil_mode` adds beyond the padding never counts.
    """
    return avg_pool("avg_pool2d", x, window_for(2, kernel_size, stride, padding, 1, ceil_mode), count_include_pad)


def global_max_pool1d(x: Array) -> Array:
    """The maximum of each channel: ([batch,] channels, length) to ([batch,] channels)."""
    return global_max_pool("global_max_pool1d", x, 1)


def global_max_pool2d(x: Array) -> Array:
    """The maximum of each channel: ([batch,] channels, height, width) to ([batch,] channels)."""
    return global_max_pool("global_max_pool2d", x, 2)


def global_avg_pool1d(x: Array) -> Array:
    """The mean of each channel: ([batch,] channels, length) to ([batch,] channels)."""
    return global_avg_pool("global_avg_pool1d", x, 1)


def global_avg_pool2d(x: Array) -> Array:
    """The mean of each channel: ([batch,] channels, height, width) to ([batch,] channels)."""
    return global_avg_pool("global_avg_pool2d", x, 2)


def window_for(rank: int, kernel_size: Any, stride: Any, padding: Any, dilation: Any, ceil_mode: bool) -> Window:
    size, dilation = per_axis("kernel_size", kernel_size, rank), per_axis("dilation", dilation, rank)
    stride, sides = size if stride is None else per_axis("stride", stride, rank), per_axis("padding", padding, rank, 0)
    if any(2 * side > count for side, count in zip(sides, size)):
        raise bad_value(f"`padding` must be at most half of the kernel's size {size}, but is {sides}.")
    # Rounding up is padding by stride - 1 more, but no window may start after the input's end.
    ends = [min(side + step - 1, span - 1) for side, step, span in zip(sides, stride, spans(size, dilation))]
    return Window(size, stride, dilation, tuple(zip(sides, ends if ceil_mode else sides)))


def max_pool(caller: Any, x: Array, window: Window) -> Array:
    rank = len(window.size)
    require_spatial(caller, x, rank)
    window.require_fit(caller, x)
    least = -np.inf if is_float(x) else False if x.dtype == bool else np.iinfo(x.dtype).min
    for part in _passes(window):
        x = _greatest(rank, part.over(x, least), part.over(np.ones(x.shape[-rank:], bool)))
    return x


def _passes(window: Window) -> list[Window]:
    """Windows that do the same one after another. If they overlap, one axis at a time reads and masks far fewer taps.

    The last axis goes first, so that of equal maxima the first in C order is still chosen.
    """
    overlaps = sum(size > step for size, step in zip(window.size, window.stride))
    if overlaps < 2 or not sum(map(sum, window.padding)):
        return [window]
    axes, unit = range(len(window.size)), (1, 1, 1, (0, 0))
    along = list(zip(*window))
    return [Window(*zip(*[along[axis] if axis == own else unit for axis in axes])) for own in reversed(axes)]


def _window_sums(x: Array, window: Window) -> Array:
    for part in _passes(window):
        x = part.over(x).sum(axis=_last(len(part.size)))
    return x


def global_max_pool(caller: Any, x: Array, rank: int) -> Array:
    require_spatial(caller, x, rank)
    return _greatest(rank, x, np.True_)


def _last(rank: int) -> tuple[int, ...]:
    return tuple(range(-rank, 0))


@fs.custom_jvp(nondiff_argnums=(0,))
def _greatest(rank: int, windows: Array, is_inside: Array) -> Array:
    return windows.max(axis=_last(rank))


@_greatest.defjvp
def _greatest_jvp(rank: int, primals: tuple[Array, Array], tangents: tuple[Array, Any]) -> tuple[Array, Array]:
    """PyTorch's choice: the last NaN, or else the first maximum. Padding is never chosen, though it ties with -inf."""
    (windows, is_inside), axes = primals, _last(rank)
    size, top = windows.shape[-rank:], _greatest(rank, *primals)
    order = np.arange(1, math.prod(size) + 1, dtype=np.int32).reshape(size)
    is_top = is_inside & (windows == np.expand_dims(top, axes))
    turn = np.where(np.isnan(windows), -order, np.where(is_top, order, np.iinfo(np.int32).max))
    is_chosen = order == np.abs(turn.min(axis=axes, keepdims=True))
    return top, np.where(is_chosen, tangents[0], 0).sum(axis=axes)


def avg_pool(caller: Any, x: Array, window: Window, count_include_pad: bool) -> Array:
    counted = tuple((before, before) if count_include_pad else (0, 0) for before, _ in window.padding)
    return window_means(caller, x, window, counted)


def window_means(caller: Any, x: Array, window: Window, counted: tuple[tuple[int, int], ...]) -> Array:
    """The mean of each window, in which only the `counted` part of the padding counts as zeros."""
    rank = len(window.size)
    require_spatial(caller, x, rank)
    window.require_fit(caller, x)
    x, dtype = widened(x)
    sums = _window_sums(x, window)
    if sum(map(sum, counted)) == sum(map(sum, window.padding)):
        return narrowed(sums / math.prod(window.size), dtype)
    uncounted = tuple((before - head, after - tail) for (before, after), (head, tail) in zip(window.padding, counted))
    ones = padded(np.ones(x.shape[-rank:], x.dtype), counted, 1)
    counts = window._replace(padding=uncounted).over(ones).sum(axis=_last(rank))
    return narrowed(sums / counts, dtype)


def global_avg_pool(caller: Any, x: Array, rank: int) -> Array:
    require_spatial(caller, x, rank)
    x, dtype = widened(x)
    return narrowed(x.mean(axis=_last(rank)), dtype)

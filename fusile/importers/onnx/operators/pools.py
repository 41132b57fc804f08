"""Pooling over windows and over whole channels, and its inverse."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

import fusile as fs
from fusile.importers.onnx.errors import Unsupported
from fusile.importers.onnx.operators.sliding import Ints, explicit_window, window_over
from fusile.importers.onnx.registry import operator
from fusile.nn import pooling
from fusile.nn.floats import narrowed, widened
from fusile.nn.module import Array
from fusile.nn.windows import Window, spans

_CALLER = "The pool"


def _rounded(window: Window, ceil_mode: int, auto_pad: str) -> Window:
    """Rounding the number of windows up is padding by stride - 1 more, but none may start after the input's end."""
    if not ceil_mode or auto_pad.startswith("SAME"):
        return window
    sides = zip(window.padding, window.stride, spans(window.size, window.dilation))
    padding = tuple((before, min(after + step - 1, span - 1)) for (before, after), step, span in sides)
    return window._replace(padding=padding)


def _spatial(x: Array) -> tuple[int, ...]:
    return tuple(range(2, x.ndim))


def _taps(window: Window) -> tuple[int, ...]:
    return tuple(range(-len(window.size), 0))


@operator("MaxPool")
def max_pool(
    x: Array,
    *,
    kernel_shape: Sequence[int],
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    dilations: Ints = None,
    pads: Ints = None,
    storage_order: int = 0,
    strides: Ints = None,
    outputs: int,
) -> Array:
    window = _rounded(window_over(x, kernel_shape, strides, dilations, pads, auto_pad), ceil_mode, auto_pad)
    y = pooling.max_pool(_CALLER, x, window)
    return y if outputs == 1 else (y, _indices(x, y, window, storage_order))


def _indices(x: Array, top: Array, window: Window, is_column_major: int) -> Array:
    """Where in the flattened x each window has its first maximum."""
    (batch, channels, *spatial), windows = x.shape, window.over(x)
    pixels = math.prod(spatial)
    is_top = (windows == np.expand_dims(top, _taps(window))) | np.isnan(windows)
    # Padding comes after every pixel, so it wins no tie.
    index = np.where(is_top, window.over(np.arange(pixels).reshape(spatial), pixels), pixels).min(_taps(window))
    if is_column_major:
        index = np.arange(pixels).reshape(spatial[::-1]).T.reshape(-1)[index]
    return index + pixels * np.arange(batch * channels).reshape(batch, channels, *[1] * len(spatial))


@operator("AveragePool")
def average_pool(
    x: Array,
    *,
    kernel_shape: Sequence[int],
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    count_include_pad: int = 0,
    dilations: Ints = None,
    pads: Ints = None,
    strides: Ints = None,
) -> Array:
    window = window_over(x, kernel_shape, strides, dilations, pads, auto_pad)
    rounded = _rounded(window, ceil_mode, auto_pad)
    if count_include_pad and max(window.dilation) > 1 and rounded != window:
        # ONNX's own test counts the part of the last window that hangs over the padding, and ONNX Runtime does not.
        raise Unsupported("dilations, ceil_mode and count_include_pad together, on which implementations disagree")
    counted = tuple(
        min(own, grown) if count_include_pad else (0, 0) for own, grown in zip(window.padding, rounded.padding)
    )
    return pooling.window_means(_CALLER, x, rounded, counted)


def p_norm(x: Array, p: float, axes: tuple[int, ...], *, keepdims: bool) -> Array:
    total = (np.square(x) if p == 2 else np.abs(x) ** p).sum(axes, keepdims=keepdims)
    return np.sqrt(total) if p == 2 else total ** (1 / p)


@operator("LpPool")
def lp_pool(
    x: Array,
    *,
    kernel_shape: Sequence[int],
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    dilations: Ints = None,
    p: float = 2,
    pads: Ints = None,
    strides: Ints = None,
) -> Array:
    window = _rounded(window_over(x, kernel_shape, strides, dilations, pads, auto_pad), ceil_mode, auto_pad)
    window.require_fit(_CALLER, x)
    return narrowed(p_norm(window.over(widened(x)[0]), p, _taps(window), keepdims=False), x.dtype)


@operator("GlobalMaxPool")
def global_max_pool(x: Array) -> Array:
    return x.max(_spatial(x), keepdims=True)


@operator("GlobalAveragePool")
def global_average_pool(x: Array) -> Array:
    return narrowed(widened(x)[0].mean(_spatial(x), keepdims=True), x.dtype)


@operator("GlobalLpPool")
def global_lp_pool(x: Array, *, p: float = 2) -> Array:
    return narrowed(p_norm(widened(x)[0], p, _spatial(x), keepdims=True), x.dtype)


@operator("MaxUnpool", since=9, known=("output_shape",))
def max_unpool(
    x: Array,
    indices: Array,
    output_shape: Ints = None,
    *,
    kernel_shape: Sequence[int],
    pads: Ints = None,
    strides: Ints = None,
) -> Array:
    if output_shape is None:
        window = explicit_window(kernel_shape, strides, None, pads)
        axes = zip(x.shape[2:], window.stride, window.size, window.padding, strict=True)
        output_shape = [*x.shape[:2], *[(length - 1) * step + size - sum(pad) for length, step, size, pad in axes]]
    fs.require(indices >= 0, "MaxUnpool was given the negative index {}.", indices)
    y = np.zeros(math.prod(output_shape), x.dtype)
    y[indices] = x
    return y.reshape(output_shape)

"""Convolutions along any number of axes: plain, quantised, transposed and deformable."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from fusile.importers.onnx.operators.products import centred, requantised
from fusile.importers.onnx.operators.sampling import sampled
from fusile.importers.onnx.operators.sliding import Ints, entries, explicit_window, is_same, shared_out, window_over
from fusile.importers.onnx.registry import operator
from fusile.nn.convolution import biased, contract, contract_transposed
from fusile.nn.errors import bad_value
from fusile.nn.floats import widened
from fusile.nn.module import Array
from fusile.nn.paths import is_float
from fusile.nn.windows import spans


def _require_weight(
    x: Array, w: Array, bias: Array | None, kernel_shape: Ints, group: int, *, is_transposed: bool = False
) -> None:
    if x.ndim != w.ndim or x.ndim < 3:
        cause = "needs as many axes, and at least 3"
    elif group < 1 or w.shape[0] % group or x.shape[1] != (w.shape[0] if is_transposed else w.shape[1] * group):
        cause = f"does not match its channels with group={group}"
    elif kernel_shape and tuple(kernel_shape) != w.shape[2:]:
        cause = f"does not have the kernel_shape {list(kernel_shape)}"
    elif bias is not None and bias.shape != (w.shape[1] * group if is_transposed else w.shape[0],):
        cause = f"does not match the bias of shape {bias.shape}"
    else:
        return
    raise bad_value(f"For an input of shape {x.shape}, the weight of shape {w.shape} {cause}.")


@operator("Conv")
def conv(
    x: Array,
    w: Array,
    bias: Array | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Ints = None,
    group: int = 1,
    kernel_shape: Ints = None,
    pads: Ints = None,
    strides: Ints = None,
) -> Array:
    _require_weight(x, w, bias, kernel_shape, group)
    dtype, window = x.dtype, window_over(x, w.shape[2:], strides, dilations, pads, auto_pad)
    window.require_fit("The convolution", x)
    if is_float(x):
        x, w = widened(x)[0], widened(w)[0]
    y = contract(x, w.reshape(group, w.shape[0] // group, *w.shape[1:]), window)
    return biased(y, bias, x.ndim - 2, dtype)


def _by_channel(values: Array | None, following: int) -> Array:
    return None if values is None else values.reshape(-1, *[1] * following)


@operator("ConvInteger", since=10)
def conv_integer(
    x: Array, w: Array, x_zero_point: Array | None = None, w_zero_point: Array | None = None, **options: Any
) -> Array:
    return conv(centred(x, x_zero_point), centred(w, _by_channel(w_zero_point, w.ndim - 1)), **options)


@operator("QLinearConv", since=10)
def quantised_conv(
    x: Array,
    x_scale: Array,
    x_zero_point: Array,
    w: Array,
    w_scale: Array,
    w_zero_point: Array,
    y_scale: Array,
    y_zero_point: Array,
    bias: Array | None = None,
    **options: Any,
) -> Array:
    sums = conv_integer(x, w, x_zero_point, w_zero_point, bias=bias, **options)
    return requantised(sums, x_scale, _by_channel(w_scale, x.ndim - 2), y_scale, y_zero_point)


@operator("ConvTranspose")
def conv_transpose(
    x: Array,
    w: Array,
    bias: Array | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Ints = None,
    group: int = 1,
    kernel_shape: Ints = None,
    output_padding: Ints = None,
    output_shape: Ints = None,
    pads: Ints = None,
    strides: Ints = None,
) -> Array:
    _require_weight(x, w, bias, kernel_shape, group, is_transposed=True)
    rank, window = x.ndim - 2, explicit_window(w.shape[2:], strides, dilations, None if auto_pad == "VALID" else pads)
    extra = entries("output_padding", output_padding, rank, 0)
    tails = [span + more for span, more in zip(spans(window.size, window.dilation), extra)]
    padding: Sequence[tuple[int, int]] = window.padding
    if output_shape:
        # Some exporters give the batch and the channels too.
        wanted = entries("output_shape", output_shape[-rank:], rank, 1)
        totals = [(n - 1) * step + tail - end for n, step, tail, end in zip(x.shape[2:], window.stride, tails, wanted)]
        padding = [shared_out(total, auto_pad) if total > 0 else (0, total) for total in totals]
    elif is_same(auto_pad):
        padding = [shared_out(max(tail - step, 0), auto_pad) for tail, step in zip(tails, window.stride)]
    window = window._replace(padding=tuple((before, after - more) for (before, after), more in zip(padding, extra)))
    return biased(contract_transposed("The transposed convolution", x, w, group, window), bias, rank, x.dtype)


@operator("DeformConv", since=19)
def deformable_conv(
    x: Array,
    w: Array,
    offset: Array,
    bias: Array | None = None,
    mask: Array | None = None,
    *,
    dilations: Ints = None,
    group: int = 1,
    kernel_shape: Ints = None,
    offset_group: int = 1,
    pads: Ints = None,
    strides: Ints = None,
) -> Array:
    _require_weight(x, w, bias, kernel_shape, group)
    (batch, channels, *spatial), window = x.shape, explicit_window(w.shape[2:], strides, dilations, pads)
    rank, taps, images = len(spatial), math.prod(window.size), batch * offset_group
    reach = spans(window.size, window.dilation)
    shape = [
        (n + sum(pad) - span) // step + 1 for n, pad, span, step in zip(spatial, window.padding, reach, window.stride)
    ]
    if offset.shape != (wanted := (batch, offset_group * taps * rank, *shape)):
        raise bad_value(f"The offsets must have the shape {wanted}, but have {offset.shape}.")

    offset = widened(offset)[0].reshape(images, taps, rank, *shape)
    tap, position = np.indices(window.size).reshape(rank, taps, *[1] * rank), np.indices(shape, sparse=True)
    places = [
        (position[axis] * step + tap[axis] * gap - before).astype(offset.dtype) + offset[:, :, axis]
        for axis, (step, gap, (before, _)) in enumerate(zip(window.stride, window.dilation, window.padding))
    ]
    columns = sampled(widened(x)[0].reshape(images, channels // offset_group, *spatial), places)
    if mask is not None:
        columns = columns * mask.reshape(images, 1, taps, *shape)
    depth = channels // group * taps
    y = widened(w)[0].reshape(group, -1, depth) @ columns.reshape(batch, group, depth, math.prod(shape))
    return biased(y.reshape(batch, w.shape[0], *shape), bias, rank, x.dtype)


@operator("Col2Im", since=18, known=("image_shape", "block_shape"))
def columns_to_image(
    x: Array,
    image_shape: Sequence[int],
    block_shape: Sequence[int],
    *,
    dilations: Ints = None,
    pads: Ints = None,
    strides: Ints = None,
) -> Array:
    window, pixels, taps = (
        explicit_window(block_shape, strides, dilations, pads),
        math.prod(image_shape),
        math.prod(block_shape),
    )
    # What falls on the padding goes to one spare pixel.
    targets = window.over(np.arange(pixels).reshape(image_shape), pixels).reshape(-1, taps).T
    if x.ndim != 3 or x.shape[1] % taps or x.shape[2] != targets.shape[1]:
        raise bad_value(
            f"The input must have the shape (batch, channels * {taps}, {targets.shape[1]}), but has {x.shape}."
        )
    leading = x.shape[0], x.shape[1] // taps
    image = np.zeros((*leading, pixels + 1), x.dtype)
    np.add.at(image, np.s_[:, :, targets], x.reshape(*leading, *targets.shape))  # type: ignore[arg-type]
    return image[..., :pixels].reshape(*leading, *image_shape)

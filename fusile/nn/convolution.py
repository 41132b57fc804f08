"""Convolutions, as pad, window and contract."""

from __future__ import annotations

from typing import Any

import numpy as np

from fusile.nn.checks import whole
from fusile.nn.errors import bad_value
from fusile.nn.floats import widened
from fusile.nn.module import Array
from fusile.nn.spreading import spread, tails
from fusile.nn.windows import Sizes, Window, per_axis, refusal, require_floats, require_spatial, spans


def conv1d(
    x: Array,
    weight: Array,
    bias: Array | None = None,
    stride: Sizes = 1,
    padding: Sizes | str = 0,
    dilation: Sizes = 1,
    groups: int = 1,
) -> Array:
    """`conv2d` along one axis, for x of shape ([batch,] in, length) and weight of shape (out, in / groups, size)."""
    return convolve("conv1d", 1, x, weight, bias, groups, stride, padding, dilation)


def conv2d(
    x: Array,
    weight: Array,
    bias: Array | None = None,
    stride: Sizes = 1,
    padding: Sizes | str = 0,
    dilation: Sizes = 1,
    groups: int = 1,
) -> Array:
    """y[o, p] = bias[o] + sum over c and k of weight[o, c, k] * x[c, p * stride + k * dilation - padding].

    x has the shape ([batch,] in, height, width), and is zero outside it. weight has the shape (out, in / groups,
    *kernel_size), and c runs over the group of o. `padding` may also be "valid" or "same".
    """
    return convolve("conv2d", 2, x, weight, bias, groups, stride, padding, dilation)


def convolve(caller: Any, rank: int, x: Array, weight: Array, bias: Any, groups: int, *options: Any) -> Array:
    groups = whole("groups", groups)
    _require_operands(caller, rank, x, weight, bias, groups, is_transposed=False)
    window = window_for(weight.shape[2:], *options)
    window.require_fit(caller, x)
    kernels = widened(weight)[0].reshape(groups, -1, *weight.shape[1:])
    return biased(contract(widened(x)[0], kernels, window), bias, rank, np.result_type(x, weight))


def contract(x: Array, kernels: Array, window: Window) -> Array:
    """The convolution with kernels of shape (groups, out / groups, in / groups, *size), in the operands' dtype."""
    (groups, outputs, inputs), rank = kernels.shape[:3], len(window.size)
    batch, places, taps = x.shape[: -rank - 1], "HIJKLMN"[:rank], "hijklmn"[:rank]
    windows = window.over(x.reshape(*batch, groups, inputs, *x.shape[-rank:]))
    y = np.einsum(f"...gc{places}{taps},goc{taps}->...go{places}", windows, kernels, optimize=True)
    return y.reshape(*batch, groups * outputs, *y.shape[-rank:])


def window_for(size: tuple[int, ...], stride: Any, padding: Any, dilation: Any) -> Window:
    rank = len(size)
    stride, dilation = per_axis("stride", stride, rank), per_axis("dilation", dilation, rank)
    if not isinstance(padding, str):
        totals = [2 * side for side in per_axis("padding", padding, rank, 0)]
    elif padding == "valid":
        totals = [0] * rank
    elif padding != "same":
        raise bad_value(f'`padding` must be integers, "same" or "valid", but is {padding!r}.')
    elif stride != (1,) * rank:
        raise bad_value(f'`padding="same"` needs a stride of 1, but it is {stride}.', "give the padding as integers.")
    else:
        totals = [span - 1 for span in spans(size, dilation)]
    return Window(size, stride, dilation, tuple((total // 2, total - total // 2) for total in totals))


def _require_operands(
    caller: Any, rank: int, x: Array, weight: Array, bias: Array | None, groups: int, *, is_transposed: bool
) -> None:
    require_spatial(caller, x, rank)
    require_floats(caller, weight)
    if weight.ndim != rank + 2 or weight.size == 0 or weight.shape[0] % groups:
        first, second = ("in", "out") if is_transposed else ("out", "in")
        wanted = f"({first}_channels, {second}_channels / groups, {'size' if rank == 1 else 'height, width'})"
        raise refusal(caller, f"takes a weight of shape {wanted} with groups={groups}, but it has {weight.shape}.")
    channels = weight.shape[0], weight.shape[1] * groups
    inputs, outputs = channels if is_transposed else channels[::-1]
    if x.shape[-rank - 1] != inputs:
        cause = f"takes {inputs} channels on axis {x.ndim - rank - 1}, but its input has the shape {x.shape}."
        raise refusal(caller, cause, "put the channels before the spatial axes." if x.shape[-1] == inputs else None)
    if bias is not None and getattr(bias, "shape", None) != (outputs,):
        raise refusal(caller, f"takes a bias of shape ({outputs},), but was given {getattr(bias, 'shape', bias)}.")


def biased(y: Array, bias: Array | None, rank: int, dtype: Any) -> Array:
    if bias is not None:
        y, dtype = y + bias.reshape(-1, *[1] * rank), np.result_type(dtype, bias)
    return y.astype(dtype, copy=False)


def conv_transpose1d(
    x: Array,
    weight: Array,
    bias: Array | None = None,
    stride: Sizes = 1,
    padding: Sizes = 0,
    output_padding: Sizes = 0,
    groups: int = 1,
    dilation: Sizes = 1,
) -> Array:
    """`conv_transpose2d` along one axis, for x of shape ([batch,] in, length)."""
    return convolve_transposed(
        "conv_transpose1d", 1, x, weight, bias, groups, stride, padding, output_padding, dilation
    )


def conv_transpose2d(
    x: Array,
    weight: Array,
    bias: Array | None = None,
    stride: Sizes = 1,
    padding: Sizes = 0,
    output_padding: Sizes = 0,
    groups: int = 1,
    dilation: Sizes = 1,
) -> Array:
    """The transpose of `conv2d`: x[c, p] * weight[c, o, k] is added to y[o, p * stride + k * dilation - padding].

    x has the shape ([batch,] in, height, width), and weight (in, out / groups, *kernel_size). An axis of size n grows
    to (n - 1) * stride + (kernel_size - 1) * dilation + 1 - 2 * padding + output_padding.
    """
    return convolve_transposed(
        "conv_transpose2d", 2, x, weight, bias, groups, stride, padding, output_padding, dilation
    )


def convolve_transposed(
    caller: Any, rank: int, x: Array, weight: Array, bias: Any, groups: int, *options: Any
) -> Array:
    groups = whole("groups", groups)
    _require_operands(caller, rank, x, weight, bias, groups, is_transposed=True)
    stride, padding, extra, dilation = transposed_options(rank, *options)
    window = Window(
        weight.shape[2:], stride, dilation, tuple((side, side - more) for side, more in zip(padding, extra))
    )
    return biased(contract_transposed(caller, x, weight, groups, window), bias, rank, np.result_type(x, weight))


def contract_transposed(caller: Any, x: Array, weight: Array, groups: int, window: Window) -> Array:
    """The transpose of the convolution over `window`, whose padding is cut off. Padding that is negative adds to it."""
    rank, (x, _), (weight, _) = len(window.size), widened(x), widened(weight)
    window = window._replace(padding=tuple((int(before), int(after)) for before, after in window.padding))
    batch, places, dtype = x.shape[: -rank - 1], x.shape[-rank:], np.result_type(x, weight)
    if any((size - 1) * step + tail <= 0 for size, step, tail in zip(places, window.stride, tails(window))):
        raise refusal(caller, f"has no output for an input of shape {x.shape}.", "use less padding.")
    kernels = weight.astype(dtype, copy=False).reshape(groups, -1, *weight.shape[1:])
    y = spread(x.astype(dtype, copy=False).reshape(*batch or (1,), *kernels.shape[:2], *places), kernels, window)
    return y.reshape(*batch, groups * weight.shape[1], *y.shape[3:])


def transposed_options(rank: int, stride: Any, padding: Any, extra: Any, dilation: Any) -> tuple[tuple[int, ...], ...]:
    stride, dilation = per_axis("stride", stride, rank), per_axis("dilation", dilation, rank)
    padding, extra = per_axis("padding", padding, rank, 0), per_axis("output_padding", extra, rank, 0)
    if any(more >= max(step, gap) for more, step, gap in zip(extra, stride, dilation)):
        raise bad_value(f"`output_padding` must be under the stride {stride} or dilation {dilation}, but is {extra}.")
    return stride, padding, extra, dilation

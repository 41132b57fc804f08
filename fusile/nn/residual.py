"""The blocks of a ResNet."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

import fusile as fs
from fusile.nn.activations import relu
from fusile.nn.checks import layer_error, whole
from fusile.nn.convolution_layers import Conv2d
from fusile.nn.errors import bad_value
from fusile.nn.module import Array, Module
from fusile.nn.normalization import BatchNorm
from fusile.nn.options import function_for
from fusile.nn.sequential import Sequential
from fusile.nn.windows import require_array

_NARROWING = 4
"""How many times fewer channels a bottleneck has inside."""


class ResidualBlock(Module):
    """y = relu(bn2(conv2(relu(bn1(conv1(x))))) + downsample(x)), for x of shape (batch, in_channels, height, width).

    From "Deep Residual Learning for Image Recognition", with the names of torchvision's arrays. Both kernels are 3 × 3,
    and the first has the `stride`. A `bottleneck` has three: 1 × 1 to a quarter of `out_channels`, 3 × 3 with the
    stride, and 1 × 1. `downsample` is a 1 × 1 convolution and a norm, or None where x has the shape of y.
    `norm(channels, dtype=dtype)` makes each norm.
    """

    normalized_by = {"conv1": "bn1", "conv2": "bn2", "conv3": "bn3"}
    conv1: Conv2d
    bn1: Any
    conv2: Conv2d
    bn2: Any
    conv3: Conv2d | None
    bn3: Any
    downsample: Sequential | None
    activation: Callable[..., Any]

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        stride: int = 1,
        *,
        bottleneck: bool = False,
        norm: Callable[..., Any] = BatchNorm,
        activation: Callable[..., Any] = relu,
        dtype: Any = np.float32,
        key: Array,
    ) -> None:
        inputs, outputs = whole("in_channels", in_channels), whole("out_channels", out_channels)
        stride, keys = whole("stride", stride), iter(fs.random.split(key, 4))

        def stage(inputs: int, outputs: int, size: int, stride: int = 1) -> tuple[Conv2d, Any]:
            return normalized_conv(inputs, outputs, size, stride, norm, dtype, next(keys))

        if bottleneck:
            inner, rest = divmod(outputs, _NARROWING)
            if rest:
                raise bad_value(f"`out_channels` of a bottleneck must be a multiple of {_NARROWING}, but is {outputs}.")
            stages: list[Any] = [stage(inputs, inner, 1), stage(inner, inner, 3, stride), stage(inner, outputs, 1)]
        else:
            stages = [stage(inputs, outputs, 3, stride), stage(outputs, outputs, 3), (None, None)]
        (self.conv1, self.bn1), (self.conv2, self.bn2), (self.conv3, self.bn3) = stages
        self.downsample = None if (inputs, stride) == (outputs, 1) else Sequential(stage(inputs, outputs, 1, stride))
        self.activation = function_for("activation", activation)

    def __call__(self, x: Array, key: Array | None = None) -> Array:
        require_images(self, x)
        y = self.bn2(self.conv2(self.activation(self.bn1(self.conv1(x)))))
        if self.conv3 is not None:
            y = self.bn3(self.conv3(self.activation(y)))
        return self.activation(y + (x if self.downsample is None else self.downsample(x)))


def normalized_conv(
    inputs: int, outputs: int, size: int, stride: int, norm: Callable[..., Any], dtype: Any, key: Array
) -> tuple[Conv2d, Any]:
    """A convolution that keeps the size but for its stride, and the norm after it, which has the bias."""
    if not callable(norm) or isinstance(norm, Module):
        cause = f"`norm` must make a layer from a number of channels, but is a {type(norm).__name__}."
        raise bad_value(cause, "pass fs.nn.BatchNorm, or functools.partial(fs.nn.GroupNorm, groups).")
    convolution = Conv2d(inputs, outputs, size, stride, size // 2, bias=False, dtype=dtype, key=key)
    return convolution, norm(outputs, dtype=dtype)


def require_images(layer: Any, x: Array) -> None:
    """A convolution takes one image too, whose rows a norm would then take for channels."""
    require_array(layer, x)
    if x.ndim != 4:
        cause = f"takes the shape (batch, channels, height, width), but its input has the shape {x.shape}."
        raise layer_error(layer, cause, "pass x[None] for one image." if x.ndim == 3 else None)

"""Layers that hold the weights of a convolution."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

import fusile as fs
from fusile.nn.checks import whole
from fusile.nn.convolution import convolve, convolve_transposed, transposed_options, window_for
from fusile.nn.errors import bad_value
from fusile.nn.floats import float_dtype
from fusile.nn.module import Array, Module
from fusile.nn.windows import Sizes, per_axis


def _require_groups(groups: int, **channels: int) -> None:
    for name, count in channels.items():
        if whole(name, count) % groups:
            raise bad_value(f"`{name}` must be a multiple of groups={groups}, but is {count}.")


def _draw(key: Array, shape: tuple[int, ...], outputs: int, bias: bool, dtype: Any) -> tuple[Array, Array | None]:
    """A weight and a bias, uniform within ±1 / sqrt(weight[0].size), as in PyTorch."""
    bound, (first, second) = 1 / math.sqrt(math.prod(shape[1:])), fs.random.split(key)
    dtype = float_dtype(dtype)
    weight = fs.random.uniform(first, shape, dtype, -bound, bound)
    return weight, fs.random.uniform(second, (outputs,), dtype, -bound, bound) if bias else None


class _Conv(Module):
    _rank: ClassVar[int]
    weight: Array
    bias: Array | None
    stride: tuple[int, ...]
    padding: tuple[int, ...] | str
    dilation: tuple[int, ...]
    groups: int

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Sizes,
        stride: Sizes = 1,
        padding: Sizes | str = 0,
        *,
        dilation: Sizes = 1,
        groups: int = 1,
        bias: bool = True,
        dtype: Any = np.float32,
        key: Array,
    ) -> None:
        groups, size = whole("groups", groups), per_axis("kernel_size", kernel_size, self._rank)
        _require_groups(groups, in_channels=in_channels, out_channels=out_channels)
        window = window_for(size, stride, padding, dilation)
        self.weight, self.bias = _draw(key, (out_channels, in_channels // groups, *size), out_channels, bias, dtype)
        self.stride, self.dilation, self.groups = window.stride, window.dilation, groups
        self.padding = padding if isinstance(padding, str) else tuple(before for before, _ in window.padding)

    def __call__(self, x: Array, key: Array | None = None) -> Array:
        options = self.stride, self.padding, self.dilation
        return convolve(self, self._rank, x, self.weight, self.bias, self.groups, *options)


class Conv1d(_Conv):
    """`conv1d` with a weight of shape (out_channels, in_channels / groups, kernel_size), and a bias."""

    _rank = 1
    if TYPE_CHECKING:  # A checker would make one from the annotations.
        __init__ = _Conv.__init__


class Conv2d(_Conv):
    """`conv2d` with a weight of shape (out_channels, in_channels / groups, *kernel_size), and a bias."""

    _rank = 2
    if TYPE_CHECKING:
        __init__ = _Conv.__init__


class _ConvTranspose(Module):
    _rank: ClassVar[int]
    weight: Array
    bias: Array | None
    stride: tuple[int, ...]
    padding: tuple[int, ...]
    output_padding: tuple[int, ...]
    dilation: tuple[int, ...]
    groups: int

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Sizes,
        stride: Sizes = 1,
        padding: Sizes = 0,
        *,
        output_padding: Sizes = 0,
        groups: int = 1,
        bias: bool = True,
        dilation: Sizes = 1,
        dtype: Any = np.float32,
        key: Array,
    ) -> None:
        groups, size = whole("groups", groups), per_axis("kernel_size", kernel_size, self._rank)
        _require_groups(groups, in_channels=in_channels, out_channels=out_channels)
        options = transposed_options(self._rank, stride, padding, output_padding, dilation)
        self.weight, self.bias = _draw(key, (in_channels, out_channels // groups, *size), out_channels, bias, dtype)
        self.stride, self.padding, self.output_padding, self.dilation = options
        self.groups = groups

    def __call__(self, x: Array, key: Array | None = None) -> Array:
        options = self.stride, self.padding, self.output_padding, self.dilation
        return convolve_transposed(self, self._rank, x, self.weight, self.bias, self.groups, *options)


class ConvTranspose1d(_ConvTranspose):
    """`conv_transpose1d` with a weight of shape (in_channels, out_channels / groups, kernel_size), and a bias."""

    _rank = 1
    if TYPE_CHECKING:
        __init__ = _ConvTranspose.__init__


class ConvTranspose2d(_ConvTranspose):
    """`conv_transpose2d` with a weight of shape (in_channels, out_channels / groups, *kernel_size), and a bias."""

    _rank = 2
    if TYPE_CHECKING:
        __init__ = _ConvTranspose.__init__

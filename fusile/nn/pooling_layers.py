"""Pooling as layers, which hold its options."""

from __future__ import annotations

from typing import ClassVar

from fusile.nn.module import Array, Module
from fusile.nn.pooling import avg_pool, global_avg_pool, global_max_pool, max_pool, window_for
from fusile.nn.windows import Sizes


class _MaxPool(Module):
    _rank: ClassVar[int]
    kernel_size: tuple[int, ...]
    stride: tuple[int, ...]
    padding: tuple[int, ...]
    dilation: tuple[int, ...]
    ceil_mode: bool

    def __init__(
        self,
        kernel_size: Sizes,
        stride: Sizes | None = None,
        padding: Sizes = 0,
        *,
        dilation: Sizes = 1,
        ceil_mode: bool = False,
    ) -> None:
        window = window_for(self._rank, kernel_size, stride, padding, dilation, ceil_mode)
        self.kernel_size, self.stride = window.size, window.stride
        self.padding = tuple(before for before, _ in window.padding)
        self.dilation, self.ceil_mode = window.dilation, bool(ceil_mode)

    def __call__(self, x: Array, key: Array | None = None) -> Array:
        window = window_for(self._rank, self.kernel_size, self.stride, self.padding, self.dilation, self.ceil_mode)
        return max_pool(self, x, window)


class MaxPool1d(_MaxPool):
    """`max_pool1d` with these options."""

    _rank = 1


class MaxPool2d(_MaxPool):
    """`max_pool2d` with these options."""

    _rank = 2


class _AvgPool(Module):
    _rank: ClassVar[int]
    kernel_size: tuple[int, ...]
    stride: tuple[int, ...]
    padding: tuple[int, ...]
    ceil_mode: bool
    count_include_pad: bool

    def __init__(
        self,
        kernel_size: Sizes,
        stride: Sizes | None = None,
        padding: Sizes = 0,
        *,
        ceil_mode: bool = False,
        count_include_pad: bool = True,
    ) -> None:
        window = window_for(self._rank, kernel_size, stride, padding, 1, ceil_mode)
        self.kernel_size, self.stride = window.size, window.stride
        self.padding = tuple(before for before, _ in window.padding)
        self.ceil_mode, self.count_include_pad = bool(ceil_mode), bool(count_include_pad)

    def __call__(self, x: Array, key: Array | None = None) -> Array:
        window = window_for(self._rank, self.kernel_size, self.stride, self.padding, 1, self.ceil_mode)
        return avg_pool(self, x, window, self.count_include_pad)


class AvgPool1d(_AvgPool):
    """`avg_pool1d` with these options."""

    _rank = 1


class AvgPool2d(_AvgPool):
    """`avg_pool2d` with these options."""

    _rank = 2


class GlobalMaxPool1d(Module):
    """`global_max_pool1d` as a layer."""

    def __call__(self, x: Array, key: Array | None = None) -> Array:
        return global_max_pool(self, x, 1)


class GlobalMaxPool2d(Module):
    """`global_max_pool2d` as a layer."""

    def __call__(self, x: Array, key: Array | None = None) -> Array:
        return global_max_pool(self, x, 2)


class GlobalAvgPool1d(Module):
    """`global_avg_pool1d` as a layer."""

    def __call__(self, x: Array, key: Array | None = None) -> Array:
        return global_avg_pool(self, x, 1)


class GlobalAvgPool2d(Module):
    """`global_avg_pool2d` as a layer."""

    def __call__(self, x: Array, key: Array | None = None) -> Array:
        return global_avg_pool(self, x, 2)

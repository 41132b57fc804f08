"""The memory under anything that has a `shape`, a `dtype`, and `strides` in bytes."""

from __future__ import annotations

from collections.abc import Iterable
from types import SimpleNamespace
from typing import Any

import numpy as np


def extent(array: Any) -> tuple[int, int]:
    """The bytes that it spans, as offsets from the element at index 0."""
    low, high = 0, array.dtype.itemsize
    for size, stride in zip(array.shape, array.strides):
        if not size:
            return 0, 0
        if stride < 0:
            low += stride * (size - 1)
        else:
            high += stride * (size - 1)
    return low, high


def has_strides(array: Any, strides: tuple[int, ...]) -> bool:
    """Wherever they matter: not on an axis of size 1, nor in an empty array."""
    if array.strides == strides or 0 in array.shape:
        return True
    return all(size == 1 or a == b for size, a, b in zip(array.shape, array.strides, strides))


def is_dense(array: Any) -> bool:
    """Whether each byte of its extent belongs to exactly one element."""
    return _is_packed(array, sorted(zip(map(abs, array.strides), array.shape)))


def is_c_contiguous(array: Any) -> bool:
    return _is_packed(array, zip(array.strides[::-1], array.shape[::-1]))


def _is_packed(array: Any, axes: Iterable[tuple[int, int]]) -> bool:
    expected = array.dtype.itemsize
    for stride, size in axes:
        if size != 1 and stride != expected:
            return 0 in array.shape
        expected *= size
    return True


def empty_like(array: Any) -> np.ndarray:
    """New, aligned memory with the very same strides."""
    low, high = extent(array)
    if low == high:
        return np.empty(array.shape, array.dtype)
    return np.ndarray(array.shape, array.dtype, np.empty(high - low, np.uint8), -low, array.strides)


def at(address: int, like: Any, writeable: bool, owner: object) -> np.ndarray:
    """An array laid out as `like` is, with the element at index 0 at `address`. It keeps `owner` alive."""
    interface = {"shape": like.shape, "strides": like.strides, "typestr": f"|V{like.dtype.itemsize}", "version": 3}
    holder = SimpleNamespace(owner=owner, __array_interface__={**interface, "data": (address, not writeable)})
    return np.asarray(holder).view(like.dtype)

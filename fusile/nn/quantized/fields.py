"""Numbers that are narrower or wider than the bytes that hold them. Everything runs along the last axis."""

from __future__ import annotations

import math

import numpy as np

from fusile.nn.module import Array


def grouped(x: Array, *lengths: int) -> Array:
    """The last axis cut into groups of the shape `lengths`."""
    return x.reshape(*x.shape[:-1], x.shape[-1] // math.prod(lengths), *lengths)


def merged(x: Array, axes: int = 2) -> Array:
    """The last `axes` axes as one."""
    return x.reshape(*x.shape[:-axes], math.prod(x.shape[-axes:]))


def unpack(data: Array, bits: int, run: int) -> Array:
    """Fields of `bits` bits. Each `run` bytes give all their lowest fields, then all the next, and so on."""
    shifts = np.arange(0, 8, bits, dtype=np.uint8)[:, None]
    return merged(grouped(data, 1, run) >> shifts & (1 << bits) - 1, 3)


def pack(fields: Array, bits: int, run: int) -> Array:
    """The inverse of `unpack`. It drops the fields' higher bits."""
    shifts = np.arange(0, 8, bits, dtype=np.uint8)[:, None]
    planes = grouped(fields.astype(np.uint8) & (1 << bits) - 1, 8 // bits, run)
    return merged((planes << shifts).sum(-2, dtype=np.uint8))


def half(data: Array, start: int) -> Array:
    """The float16 at `start`, as a float32 on an axis of length 1."""
    return data[..., start : start + 2].view(np.float16).astype(np.float32)


def half_bytes(x: Array) -> Array:
    """The inverse of `half`."""
    return x.astype(np.float16).view(np.uint8)

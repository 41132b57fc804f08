"""The caches that attention decodes with: arrays of a fixed capacity, which are filled from the start."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

import fusile as fs
from fusile.nn.errors import bad_value
from fusile.nn.floats import float_dtype
from fusile.nn.module import Array, Module
from fusile.nn.options import sizes_of
from fusile.nn.paths import replace


class KVCache(Module):
    """Keys and values of shape (..., kv_heads, capacity, features), whose first `length` positions are filled.

    The shapes never change, and `length` is a run-time value, so one program decodes every token.
    """

    buffers = ("keys", "values", "length")
    keys: Array
    values: Array
    length: Array

    def __init__(self, shape: Sequence[int], dtype: Any = np.float32) -> None:
        if not isinstance(shape, tuple | list) or len(shape) < 3:
            raise bad_value(f"`shape` must be (..., kv_heads, capacity, features), but is {shape}.")
        shape, dtype = sizes_of("shape", shape, 0), float_dtype(dtype)
        self.keys, self.values, self.length = np.zeros(shape, dtype), np.zeros(shape, dtype), np.zeros((), np.int64)

    @property
    def capacity(self) -> int:
        return self.keys.shape[-2]

    def append(self, k: Array, v: Array) -> KVCache:
        """A cache that also holds k and v, of shape (..., kv_heads, T, features). A donated one is updated in place."""
        return _appended(self, keys=k, values=v)


class LatentCache(Module):
    """Each latent and the rotary key after it, of shape (..., latents, capacity, rank + rotary_width).

    As in a `KVCache`, the first `length` positions are filled.
    """

    buffers = ("latents", "length")
    latents: Array
    length: Array

    @property
    def capacity(self) -> int:
        return self.latents.shape[-2]

    def append(self, new: Array) -> LatentCache:
        return _appended(self, latents=new)


def _appended(cache: Any, **parts: Array) -> Any:
    """A copy of `cache` with each part, of shape (..., T, features), after what its array of that name holds."""
    kind, first = type(cache).__name__, next(iter(parts.values()))
    count = first.shape[-2] if first.ndim > 1 else 0
    held = {name: getattr(cache, name).copy() for name in parts}
    for name, old in held.items():
        if parts[name].shape != (*old.shape[:-2], count, old.shape[-1]):
            cause = f"A {kind} of shape {old.shape} cannot take {name} of shape {parts[name].shape}."
            raise bad_value(cause, "make the cache for this layer and this batch size.")
    places, end = cache.length + np.arange(count), cache.length + count
    fs.require(end <= cache.capacity, f"The {kind} has no room for {{}} positions.\nFix: give it more capacity.", end)
    for name, array in held.items():
        array[..., places, :] = parts[name]
    return replace(cache, **held, length=np.asarray(end))

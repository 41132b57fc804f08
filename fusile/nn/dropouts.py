"""Dropout: a multiply by a mask that is drawn from a key. With no key, the identity."""

from __future__ import annotations

import numpy as np

import fusile as fs
from fusile.nn.checks import layer_error, real
from fusile.nn.errors import bad_value
from fusile.nn.floats import as_array, narrowed, widened
from fusile.nn.module import Array, Module


def _masked(x: Array, p: float, key: Array | None, drawn_axes: int | None) -> Array:
    """The first `drawn_axes` get draws of their own, and the others share them."""
    p = real("p", p, 0, 1)
    if key is None or p == 0:
        return x
    x, dtype = widened(x)
    shape = x.shape[:drawn_axes]
    keep = fs.random.bernoulli(key, 1 - p, shape + (1,) * (x.ndim - len(shape)))
    return narrowed(x * np.where(keep, x.dtype.type(1 / (1 - p) if p < 1 else 0), 0), dtype)


def dropout(x: Array, p: float = 0.5, key: Array | None = None) -> Array:
    """Each element is 0 with the probability `p`, and else divided by 1 - p."""
    return _masked(x, p, key, None)


def channel_dropout(x: Array, p: float = 0.5, key: Array | None = None) -> Array:
    """`dropout` of whole channels, for x of shape (batch, channels, ...)."""
    if (x := as_array("x", x)).ndim < 2:
        raise bad_value(f"channel_dropout takes (batch, channels, ...), but its input has the shape {x.shape}.")
    return _masked(x, p, key, 2)


class Dropout(Module):
    """`dropout` as a layer."""

    p: float

    def __init__(self, p: float = 0.5) -> None:
        self.p = real("p", p, 0, 1)

    def __call__(self, x: Array, key: Array | None = None) -> Array:
        return dropout(x, self.p, key)


class ChannelDropout(Module):
    """`channel_dropout` as a layer."""

    p: float

    def __init__(self, p: float = 0.5) -> None:
        self.p = real("p", p, 0, 1)

    def __call__(self, x: Array, key: Array | None = None) -> Array:
        if np.ndim(x) < 2:
            raise layer_error(self, f"takes (batch, channels, ...), but its input has the shape {np.shape(x)}.")
        return channel_dropout(x, self.p, key)

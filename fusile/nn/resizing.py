"""Resizing images and signals by interpolation."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from fusile.nn.checks import whole
from fusile.nn.errors import bad_value
from fusile.nn.floats import widened
from fusile.nn.module import Array, Module
from fusile.nn.options import choice, positive
from fusile.nn.windows import Sizes, refusal, require_array, require_floats

Scales = float | Sequence[float]

_RANKS = {"nearest": (1, 2, 3), "linear": (1,), "bilinear": (2,), "bicubic": (2,)}
"""The numbers of spatial axes that each mode takes."""


def resize(
    x: Array,
    size: Sizes | None = None,
    scale: Scales | None = None,
    mode: str = "nearest",
    align_corners: bool = False,
) -> Array:
    """x, of shape (batch, channels, *spatial), with the spatial `size`, or `scale` times its own, rounded down.

    Output i is read at floor(i / scale) in the mode "nearest", and otherwise at (i + 0.5) / scale - 0.5. With
    `align_corners`, the first and last outputs are read at the first and last inputs.
    """
    return _resize("resize", x, size, scale, mode, align_corners)


class Resize(Module):
    """`resize` with these options."""

    size: Sizes | None
    scale: Scales | None
    mode: str
    align_corners: bool

    def __init__(
        self, size: Sizes | None = None, scale: Scales | None = None, mode: str = "nearest", align_corners: bool = False
    ) -> None:
        _require_options(size, scale, mode, align_corners)
        given, convert = (scale, float) if size is None else (size, int)
        plain: Any = tuple(map(convert, given)) if isinstance(given, tuple | list) else convert(given)  # type: ignore[arg-type]
        self.size, self.scale = (None, plain) if size is None else (plain, None)
        self.mode, self.align_corners = mode, bool(align_corners)

    def __call__(self, x: Array, key: Array | None = None) -> Array:
        return _resize(self, x, self.size, self.scale, self.mode, self.align_corners)


def _require_options(size: Any, scale: Any, mode: str, align_corners: bool) -> None:
    choice("mode", mode, *_RANKS)
    if align_corners and mode == "nearest":
        raise bad_value('`align_corners` has no meaning in the mode "nearest".')
    if (size is None) == (scale is None):
        raise bad_value("Exactly one of `size` and `scale` must be given.")
    name, given = ("scale", scale) if size is None else ("size", size)
    if isinstance(given, tuple | list) and len(given) not in _RANKS[mode]:
        raise bad_value(f'`{name}` must have an entry for each spatial axis of the mode "{mode}", but is {given}.')
    for entry in given if isinstance(given, tuple | list) else [given]:
        (positive if size is None else whole)(name, entry)


def _resize(caller: Any, x: Array, size: Any, scale: Any, mode: str, align_corners: bool) -> Array:
    _require_options(size, scale, mode, align_corners)
    (require_array if mode == "nearest" else require_floats)(caller, x)
    given = scale if size is None else size
    ranks = (len(given),) if isinstance(given, tuple | list) else _RANKS[mode]
    if x.ndim - 2 not in ranks:
        wanted = f"batch, channel and {' or '.join(map(str, ranks))} spatial axes"
        raise refusal(caller, f"takes {wanted}, but its input has the shape {x.shape}.")
    y = x if mode == "nearest" else widened(x)[0]
    for axis, entry in enumerate(given if isinstance(given, tuple | list) else [given] * (x.ndim - 2), 2):
        old = x.shape[axis]
        new = entry if scale is None else old * int(entry) if entry == int(entry) else math.floor(old * float(entry))
        if old == 0 or new == 0:
            raise refusal(caller, f"cannot take axis {axis} of the shape {x.shape} to the size {new}.")
        step = old / new if scale is None else 1 / float(entry)
        if mode == "nearest":
            y = _nearest(y, axis, new, step)
        elif new != old or mode == "bicubic":  # As in PyTorch, even where the scale is a little over 1.
            y = _interpolated(y, axis, new, step, mode == "bicubic", align_corners)
    return y.astype(x.dtype, copy=False)


def _nearest(x: Array, axis: int, size: int, step: float) -> Array:
    if step in (1, 1 / 2, 1 / 4, 1 / 8):
        return np.repeat(x, round(1 / step), axis)
    # PyTorch finds the index in float32, and that rounding decides which input a boundary gets.
    index = (np.arange(size, dtype=np.float32) * step).astype(np.int64)
    return np.take(x, index, axis, mode="clip")


def _interpolated(x: Array, axis: int, size: int, step: float, is_cubic: bool, align_corners: bool) -> Array:
    old, outputs = x.shape[axis], np.arange(size, dtype=x.dtype)
    place = outputs * ((old - 1) / max(size - 1, 1)) if align_corners else (outputs + 0.5) * step - 0.5
    if not is_cubic:
        place = np.maximum(place, 0)
    left = np.floor(place)
    t = (place - left).reshape(size, *[1] * (x.ndim - axis - 1))
    weights = {-1: _far(1 + t), 0: _near(t), 1: _near(1 - t), 2: _far(2 - t)} if is_cubic else {0: 1 - t, 1: t}
    terms = [weight * np.take(x, left.astype(np.int64) + tap, axis, mode="clip") for tap, weight in weights.items()]
    return sum(terms[1:], terms[0])


def _near(distance: Array) -> Array:
    """The cubic convolution kernel with a = -0.75, up to a distance of 1."""
    return (1.25 * distance - 2.25) * distance * distance + 1


def _far(distance: Array) -> Array:
    """The same kernel, from 1 to 2."""
    return -0.75 * (distance - 1) * (distance - 2) * (distance - 2)

"""Choosing the scale, and the offset, of each block of weights along the last axis.

Spanning a block's extremes exactly wastes levels on them. So several spans are tried, each is refined by least squares
for the codes that it gives, and the one with the least squared error wins.
"""

from __future__ import annotations

import numpy as np

from fusile.nn.module import Array

_TRIALS = 9


def ratio(x: Array, y: Array) -> Array:
    """x / y, or 0 where y is."""
    return np.where(y == 0, 0, x / np.where(y == 0, 1, y))


def nearest(x: Array, scale: Array, low: int, high: int) -> Array:
    """The whole numbers from `low` to `high` that, times `scale`, come closest to `x`."""
    return np.clip(np.rint(ratio(x, scale)), low, high)


def as_half(x: Array) -> Array:
    return x.astype(np.float16).astype(np.float32)


def peak(x: Array) -> Array:
    """The element furthest from 0."""
    low, high = x.min(-1, keepdims=True), x.max(-1, keepdims=True)
    return np.where(high > -low, high, low)


def fit_scale(x: Array, levels: int) -> Array:
    """For x ≈ scale * codes, with codes from -levels to levels - 1. The peak gets the side that has one more."""
    top = peak(x)
    unit = ratio(x, top)[..., None, :]
    codes = np.clip(np.rint(unit * -_spans(levels)), -levels, levels - 1)
    cross, squares = (unit * codes).sum(-1), (codes * codes).sum(-1)
    scales = ratio(cross, squares)
    return top * _best(scales, scales * cross)


def fit_scale_and_offset(x: Array, high: int, *, spans_zero: bool = False) -> tuple[Array, Array]:
    """For x ≈ scale * codes + offset, with codes from 0 to `high`. With `spans_zero`, no offset is positive."""
    least = x.min(-1, keepdims=True)
    least = np.minimum(least, 0) if spans_zero else least
    span, count = x.max(-1, keepdims=True) - least, x.shape[-1]
    unit = ratio(x - least, span)[..., None, :]
    codes = np.clip(np.rint((unit - 0.5) * _spans(high) + high / 2), 0, high)
    total, mean = codes.sum(-1), unit.mean(-1)
    cross, squares = (unit * codes).sum(-1) - total * mean, (codes * codes).sum(-1) - total * total / count
    scales = ratio(cross, squares)
    gains = scales * cross
    scale, offset = span * _best(scales, gains), least + span * _best(mean - scales * total / count, gains)
    if not spans_zero:
        return scale, offset
    return np.where(offset > 0, span / high, scale), np.where(offset > 0, least, offset)


def _spans(levels: int) -> Array:
    """How many levels to spread a block over: up to one fewer or one more than there are."""
    return (levels + np.linspace(-1, 1, _TRIALS, dtype=np.float32))[:, None]


def _best(values: Array, gains: Array) -> Array:
    return np.take_along_axis(values, gains.argmax(-1, keepdims=True), -1)

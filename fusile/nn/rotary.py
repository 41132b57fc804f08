"""Rotary position embeddings."""

from __future__ import annotations

from typing import Any

import numpy as np

from fusile.nn.checks import broadcasts_to, real
from fusile.nn.errors import bad_value
from fusile.nn.floats import widened
from fusile.nn.module import Array
from fusile.nn.windows import require_floats


def rotary(x: Array, positions: Any, base: float = 10000, interleaved: bool = False) -> Array:
    """Turn pair i of the features of x, of shape (..., T, D), by the angle position * base ** (-2 * i / D).

    Pair i is the features i and i + D / 2, or 2 * i and 2 * i + 1 if `interleaved`. `positions` is a number, has the
    shape (T,), or has an axis for each of x but the last.
    """
    require_floats("rotary", x)
    if x.ndim == 0 or x.shape[-1] % 2:
        raise bad_value(f"rotary takes an even number of features on the last axis, but x has the shape {x.shape}.")
    positions, half = np.asarray(positions), x.shape[-1] // 2
    # Plain broadcasting would take (batch, T) for (heads, T).
    is_aligned = positions.ndim in (0, 1, x.ndim - 1)
    if not is_aligned or not broadcasts_to(positions.shape, x.shape[:-1]):
        cause = f"rotary cannot match positions of shape {positions.shape} with x of shape {x.shape}."
        raise bad_value(cause, "pass the shape (T,), or (batch, 1, T) for x of shape (batch, heads, T, D).")
    # In float32, the angle at position 1,000,000 would be off by up to 0.03.
    angles = positions[..., None].astype(np.float64) * real("base", base, 1) ** (-np.arange(half) / half)
    wide, dtype = widened(x)
    cos, sin = np.cos(angles).astype(wide.dtype), np.sin(angles).astype(wide.dtype)
    a, b = (wide[..., 0::2], wide[..., 1::2]) if interleaved else (wide[..., :half], wide[..., half:])
    turned = np.stack([a * cos - b * sin, a * sin + b * cos], axis=-1 if interleaved else -2)
    return turned.reshape(x.shape).astype(dtype, copy=False)

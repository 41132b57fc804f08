"""Computing in 16 bits over weights of 32."""

from __future__ import annotations

from typing import Any

import ml_dtypes
import numpy as np

import fusile as fs
from fusile.nn.checks import real, whole
from fusile.nn.errors import bad_value
from fusile.nn.module import Array, Module
from fusile.nn.paths import arrays, is_float, parameters, replace, unfreeze

LEAST_SCALE, GREATEST_SCALE = 2.0**-14, 2.0**126

_HALVES = {"float16": np.dtype(np.float16), "bfloat16": np.dtype(ml_dtypes.bfloat16)}


class LossScale(Module):
    """A factor for the loss that keeps small gradients from rounding to zero in 16 bits.

    It halves when a gradient overflows, and doubles after `interval` steps in a row with no overflow.
    """

    buffers = ("value", "clean_steps")
    value: Array
    clean_steps: Array
    interval: int

    def __init__(self, value: float = 65536.0, *, interval: int = 2000) -> None:
        self.value = np.array(real("value", value, LEAST_SCALE, GREATEST_SCALE), np.float32)
        self.clean_steps = np.array(0, np.int64)
        self.interval = whole("interval", interval)

    def scaled(self, loss: Array) -> Array:
        """The loss to differentiate."""
        return loss * self.value

    def unscaled(self, grads: Any) -> tuple[Any, Array]:
        """The true gradients, in float32 at least, and whether all are finite. If not, skip the update."""
        grads = fs.tree.map(lambda g: g / self.value if is_float(g) else g, grads)
        return grads, all_finite(grads)

    def adjusted(self, is_finite: Array) -> LossScale:
        """The scale for the next step."""
        clean = np.where(is_finite, self.clean_steps + 1, 0)
        grows = clean >= self.interval
        doubled, halved = np.minimum(self.value * 2, GREATEST_SCALE), np.maximum(self.value / 2, LEAST_SCALE)
        value = np.where(is_finite, np.where(grows, doubled, self.value), halved)
        return replace(self, value=value, clean_steps=np.where(grows, 0, clean))


def all_finite(tree: Any) -> Array:
    is_finite: Array = np.True_
    for leaf in fs.tree.leaves(tree):
        is_finite = is_finite & np.all(np.isfinite(leaf))
    return is_finite


def half_dtype(precision: Any) -> np.dtype | None:
    if precision is None:
        return None
    name = np.dtype(precision).name if isinstance(precision, type | np.dtype) else precision
    if not isinstance(name, str) or name not in _HALVES:
        raise bad_value(f"`precision` is {precision!r}.", "pass 'float16', 'bfloat16', or None for the model's own.")
    return _HALVES[name]


def cast(tree: Any, dtype: Any) -> Any:
    return fs.tree.map(lambda leaf: leaf.astype(dtype) if is_float(leaf) else leaf, tree)


def weights_of(model: Any) -> dict[str, Array]:
    """The floats that are not buffers, frozen or not."""
    return parameters(unfreeze(model)) if arrays(model) else {}


def lowered(model: Any, dtype: np.dtype) -> Any:
    return replace(model, cast(weights_of(model), dtype))

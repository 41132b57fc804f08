"""Vectors for times and positions."""

from __future__ import annotations

from typing import Any

import numpy as np

from fusile.nn.activations import silu
from fusile.nn.checks import real, whole
from fusile.nn.floats import widened
from fusile.nn.mlp import MLP
from fusile.nn.module import Array, Module


def sinusoidal_embedding(t: Any, features: int, max_period: float = 10000) -> Array:
    """[cos(t * f), sin(t * f)], for the frequencies f[i] = max_period ** (-i / half) and half = features // 2.

    t has any shape, and the result the shape (..., features), in floats of 32 bits or more. An odd last feature is 0.
    From "Attention Is All You Need", in the order of "Scalable Diffusion Models with Transformers".
    """
    t, half = widened(t, "t")[0], whole("features", features, 2) // 2
    frequencies = real("max_period", max_period, 1) ** (-np.arange(half) / half)
    angles = t[..., None] * frequencies.astype(t.dtype)
    return np.concatenate([np.cos(angles), np.sin(angles), np.zeros((*t.shape, features % 2), t.dtype)], axis=-1)


class TimeEmbedding(Module):
    """y = linear(silu(linear(sinusoidal_embedding(t, features)))), for t of any shape and y of shape (..., width).

    From "Scalable Diffusion Models with Transformers".
    """

    mlp: MLP
    max_period: float

    def __init__(
        self, width: int, features: int = 256, *, max_period: float = 10000, dtype: Any = np.float32, key: Array
    ) -> None:
        self.mlp = MLP([whole("features", features, 2), whole("width", width), width], silu, dtype=dtype, key=key)
        self.max_period = real("max_period", max_period, 1)

    def __call__(self, t: Any, key: Array | None = None) -> Array:
        first = self.mlp.layers[0].weight
        return self.mlp(sinusoidal_embedding(t, first.shape[1], self.max_period).astype(first.dtype))

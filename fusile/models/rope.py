"""Rotary positions, with the scalings that stretch them over a longer context than they were trained on."""

from __future__ import annotations

import math
from typing import Annotated, Literal

import numpy as np

from fusile import nn
from fusile.models.configs import Between, Config, Positive, Size
from fusile.nn.errors import bad_value
from fusile.nn.module import Array

_NEEDED = {
    "linear": ("factor",),
    "llama3": ("factor", "low_freq_factor", "high_freq_factor", "original_max_position_embeddings"),
    "yarn": ("factor", "original_max_position_embeddings"),
}


class RopeConfig(Config):
    """`rope_parameters` in a config. "dynamic" scales only beyond the context, so here it is the same as "default"."""

    _ignored = ("finetuned",)
    _fixed = {"partial_rotary_factor": 1.0}

    rope_type: Literal["default", "linear", "dynamic", "llama3", "yarn"] = "default"
    rope_theta: Annotated[float, Between(1.001, 1e30)] = 10000.0
    factor: Positive | None = None
    original_max_position_embeddings: Size | None = None
    low_freq_factor: Positive | None = None
    high_freq_factor: Positive | None = None
    beta_fast: Positive | None = None
    beta_slow: Positive | None = None
    attention_factor: Positive | None = None
    mscale: float | None = None
    mscale_all_dim: float | None = None
    truncate: bool = True

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in _NEEDED.get(self.rope_type, ()):
            if getattr(self, name) is None:
                raise bad_value(f"Rotary positions of the type {self.rope_type!r} need `{name}`.")
        if self.low_freq_factor and self.high_freq_factor and self.high_freq_factor <= self.low_freq_factor:
            raise bad_value("`high_freq_factor` must be above `low_freq_factor`.")


class Rope(nn.Module):
    """Turns pair i of a head's features by the angle position * frequencies[i], and multiplies it by `scale`.

    Pair i is the features i and i + D / 2.
    """

    frequencies: tuple[float, ...]
    scale: float

    def __init__(self, config: RopeConfig, features: int) -> None:
        plain = config.rope_theta ** (-np.arange(0, features, 2) / features)
        slowed = _share_slowed(config, plain)
        self.frequencies = tuple((plain * (1 - slowed + slowed / (config.factor or 1))).tolist())
        self.scale = _yarn_scale(config) if config.rope_type == "yarn" else 1.0

    def __call__(self, positions: Array, dtype: np.dtype) -> Turn:
        """For positions of shape (batch, T). The angles are float64, since float32 would blur the late ones."""
        angles = positions[:, :, None, None].astype(np.float64) * np.array(self.frequencies)
        cos, sin = ((wave(angles) * self.scale).astype(dtype) for wave in (np.cos, np.sin))
        return Turn(cos, sin)


class Turn(nn.Module):
    """The rotation at some positions, which all layers share. It takes the shape (batch, T, heads, features)."""

    cos: Array
    sin: Array

    def __call__(self, x: Array) -> Array:
        half = x.shape[-1] // 2
        a, b = x[..., :half], x[..., half:]
        pair = [a * self.cos - b * self.sin, a * self.sin + b * self.cos]
        return np.stack(pair, axis=-2).reshape(x.shape)


def _share_slowed(config: RopeConfig, frequencies: np.ndarray) -> np.ndarray | float:
    """From 0 for a pair that keeps its frequency, to 1 for one whose frequency is divided by the whole factor.

    llama3 and YaRN keep the pairs that went round often within the original context, slow those that did not, and
    blend between: llama3 by the number of turns, and YaRN by the pair's index.
    """
    context = config.original_max_position_embeddings or 1
    if config.rope_type == "llama3":
        turns = frequencies * context / math.tau
        return np.interp(turns, [config.low_freq_factor or 0, config.high_freq_factor or 0], [1, 0])
    if config.rope_type == "yarn":
        pairs = len(frequencies)
        first, last = (
            pairs * math.log(context / (math.tau * turns), config.rope_theta)
            for turns in (config.beta_fast or 32, config.beta_slow or 1)
        )
        if config.truncate:
            first, last = math.floor(first), math.ceil(last)
        first, last = max(first, 0), min(last, 2 * pairs - 1)
        return np.clip((np.arange(pairs) - first) / (last - first or 0.001), 0, 1)
    return float(config.rope_type == "linear")


def _yarn_scale(config: RopeConfig) -> float:
    """Sharpens attention, which a longer context would flatten."""
    if config.attention_factor is not None:
        return config.attention_factor
    growth = 0.1 * math.log(max(config.factor or 1, 1))
    if config.mscale and config.mscale_all_dim:
        return (1 + growth * config.mscale) / (1 + growth * config.mscale_all_dim)
    return 1 + growth

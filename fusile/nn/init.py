"""First values for weights. A weight has the shape (outputs, inputs, *kernel), as in PyTorch."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

import fusile as fs
from fusile.nn.checks import real
from fusile.nn.errors import bad_value
from fusile.nn.floats import float_dtype
from fusile.nn.module import Array
from fusile.nn.options import choice, finite, sizes_of

__all__ = [
    "calculate_gain",
    "kaiming_normal",
    "kaiming_uniform",
    "normal",
    "uniform",
    "xavier_normal",
    "xavier_uniform",
]

_LINEAR = "linear conv1d conv2d conv3d conv_transpose1d conv_transpose2d conv_transpose3d sigmoid".split()
_GAINS = {**dict.fromkeys(_LINEAR, 1.0), "tanh": 5 / 3, "relu": math.sqrt(2), "selu": 3 / 4}


def __dir__() -> list[str]:
    return __all__


def uniform(key: Array, shape: Any, a: float = 0.0, b: float = 1.0, *, dtype: Any = np.float32) -> Array:
    """Uniform from `a` up to `b`."""
    return fs.random.uniform(key, shape, float_dtype(dtype), finite("a", a), real("b", b, a))


def normal(key: Array, shape: Any, mean: float = 0.0, std: float = 1.0, *, dtype: Any = np.float32) -> Array:
    """Normal with this mean and standard deviation."""
    draws = fs.random.normal(key, shape, np.promote_types(float_dtype(dtype), np.float32))
    return (draws * real("std", std) + finite("mean", mean)).astype(dtype, copy=False)


def calculate_gain(nonlinearity: str, param: float | None = None) -> float:
    """The factor that makes up for the variance that an activation takes. `param` is the slope of "leaky_relu"."""
    if choice("nonlinearity", nonlinearity, *_GAINS, "leaky_relu") != "leaky_relu":
        return _GAINS[nonlinearity]
    return math.sqrt(2 / (1 + (0.01 if param is None else finite("param", param)) ** 2))


def _fans(shape: Any) -> tuple[int, int]:
    """How many inputs feed an output, and how many outputs an input feeds. An empty weight counts as having one."""
    shape = sizes_of("shape", shape, 0)
    if len(shape) < 2:
        raise bad_value(f"The shape {shape} has no fan in and fan out.", "pass (outputs, inputs, *kernel).")
    kernel = math.prod(shape[2:])
    return max(shape[1] * kernel, 1), max(shape[0] * kernel, 1)


def _xavier_std(shape: Any, gain: float) -> float:
    return real("gain", gain) * math.sqrt(2 / sum(_fans(shape)))


def _kaiming_std(shape: Any, a: float, mode: str, nonlinearity: str) -> float:
    fan_in, fan_out = _fans(shape)
    fan = fan_in if choice("mode", mode, "fan_in", "fan_out") == "fan_in" else fan_out
    return calculate_gain(nonlinearity, finite("a", a)) / math.sqrt(fan)


def xavier_uniform(key: Array, shape: Any, gain: float = 1.0, *, dtype: Any = np.float32) -> Array:
    """Uniform within ±gain * sqrt(6 / (fan_in + fan_out))."""
    bound = math.sqrt(3) * _xavier_std(shape, gain)
    return uniform(key, shape, -bound, bound, dtype=dtype)


def xavier_normal(key: Array, shape: Any, gain: float = 1.0, *, dtype: Any = np.float32) -> Array:
    """Normal with the standard deviation gain * sqrt(2 / (fan_in + fan_out))."""
    return normal(key, shape, std=_xavier_std(shape, gain), dtype=dtype)


def kaiming_uniform(
    key: Array,
    shape: Any,
    a: float = 0.0,
    mode: str = "fan_in",
    nonlinearity: str = "leaky_relu",
    *,
    dtype: Any = np.float32,
) -> Array:
    """Uniform within ±calculate_gain(nonlinearity, a) * sqrt(3 / fan). `mode` is "fan_in" or "fan_out"."""
    bound = math.sqrt(3) * _kaiming_std(shape, a, mode, nonlinearity)
    return uniform(key, shape, -bound, bound, dtype=dtype)


def kaiming_normal(
    key: Array,
    shape: Any,
    a: float = 0.0,
    mode: str = "fan_in",
    nonlinearity: str = "leaky_relu",
    *,
    dtype: Any = np.float32,
) -> Array:
    """Normal with the standard deviation calculate_gain(nonlinearity, a) / sqrt(fan)."""
    return normal(key, shape, std=_kaiming_std(shape, a, mode, nonlinearity), dtype=dtype)

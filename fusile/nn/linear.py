"""Affine layers."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

import fusile as fs
from fusile.nn.checks import require_axis, whole
from fusile.nn.floats import as_array, float_dtype, product
from fusile.nn.module import Array, Module


class Linear(Module):
    """y = x @ weight.T + bias, for x of shape (..., in_features) and weight of shape (out_features, in_features).

    Both start uniform within ±1 / sqrt(in_features).
    """

    weight: Array
    bias: Array | None

    def __init__(
        self, in_features: int, out_features: int, *, bias: bool = True, dtype: Any = np.float32, key: Array
    ) -> None:
        shape = whole("out_features", out_features), whole("in_features", in_features)
        dtype, bound, (first, second) = float_dtype(dtype), 1 / math.sqrt(in_features), fs.random.split(key)
        self.weight = fs.random.uniform(first, shape, dtype, -bound, bound)
        self.bias = fs.random.uniform(second, shape[:1], dtype, -bound, bound) if bias else None

    def __call__(self, x: Array, key: Array | None = None) -> Array:
        require_axis(self, x, -1, self.weight.shape[1], "features")
        y = product(as_array("x", x), self.weight.T)
        return y if self.bias is None else y + self.bias

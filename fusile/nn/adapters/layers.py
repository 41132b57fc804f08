"""The layers that stand in a model which is being adapted. Each keeps the paths of the layer that it holds."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

import fusile as fs
from fusile.nn.calling import call
from fusile.nn.checks import whole
from fusile.nn.convolution_layers import Conv1d, Conv2d, ConvTranspose1d, ConvTranspose2d
from fusile.nn.embedding import Embedding
from fusile.nn.errors import bad_type, bad_value
from fusile.nn.floats import as_array, product
from fusile.nn.graph.dense import Dense, weight_name
from fusile.nn.linear import Linear
from fusile.nn.module import Array, Module
from fusile.nn.options import positive
from fusile.nn.paths import freeze, replace
from fusile.nn.quantized.matrix import QuantizedMatrix

Convolution = Conv1d | Conv2d | ConvTranspose1d | ConvTranspose2d
Adaptable = Linear | Dense | Convolution | Embedding


class LoRA(Module):
    """`base` with weight = W + alpha / rank * lora_B @ lora_A, for its own weight W.

    From "LoRA: Low-Rank Adaptation of Large Language Models". `base` is a `Linear`, an `Embedding`, a convolution or
    a `Dense`. It may be quantised, and is frozen. W counts as a matrix, whose rows are its first axis.

    lora_A has the shape (rank, columns), and starts uniform within ±1 / sqrt(columns). lora_B has the shape
    (rows, rank), and starts at zero. Both have at least 32 bits, since small updates round away in fewer. `alpha` is
    `rank` unless given.
    """

    _inline = "base"
    base: Any
    lora_A: Array
    lora_B: Array
    alpha: float

    def __init__(self, base: Adaptable, rank: int = 8, alpha: float | None = None, *, key: Array) -> None:
        if not is_adaptable(base):
            kinds = "a Linear, an Embedding, a convolution or a sized Dense"
            cause = f"`base` must be {kinds}, but is a {type(base).__name__}."
            raise bad_type(cause, "adapt the layers of a whole model with fs.nn.attach_lora.")
        rank = rank_for(base, rank, "the layer")
        (rows, columns), dtype = matrix_shape(base), np.promote_types(_weight(base).dtype, np.float32)
        self.base = freeze(base)
        self.lora_A = fs.random.uniform(key, (rank, columns), dtype, -1 / math.sqrt(columns), 1 / math.sqrt(columns))
        self.lora_B = np.zeros((rows, rank), dtype)
        self.alpha = float(rank) if alpha is None else positive("alpha", alpha)

    def __call__(self, x: Array, key: Array | None = None) -> Array:
        """Only a convolution's weight is small beside its input. For the others, x passes each factor in turn."""
        base = self.base
        if isinstance(base, Convolution):
            return call(self.merged(), x, key=key).astype(np.result_type(x, base.weight), copy=False)
        if isinstance(base, Embedding):
            return self._added(call(base, x, key=key), replace(base, weight=self.lora_B)(x), self.lora_A)
        if isinstance(base, Dense):
            y = self._added(replace(base, activation=None)(x), product(as_array("x", x), self.lora_B), self.lora_A)
            return y if base.activation is None else call(base.activation, y, key=key)
        return self._added(call(base, x, key=key), product(as_array("x", x), self.lora_A.T), self.lora_B.T)

    def _added(self, y: Array, narrow: Array, factor: Array) -> Array:
        return y + product(narrow * (self.alpha / self.rank), factor).astype(y.dtype, copy=False)

    @property
    def rank(self) -> int:
        return self.lora_A.shape[0]

    def merged(self, dtype: Any = None) -> Any:
        """The base with the update added to its weight, which has `dtype`, or else 32 bits or more."""
        weight = _weight(self.base)
        floats = weight.dequantize() if isinstance(weight, QuantizedMatrix) else weight
        floats = floats + product(self.lora_B * (self.alpha / self.rank), self.lora_A).reshape(floats.shape)
        return replace(self.base, **{weight_name(self.base): floats if dtype is None else floats.astype(dtype)})

    @property
    def weight(self) -> Array:
        """The merged one, in the base's dtype. So a model that reads a layer's weight is adapted too."""
        return _weight(self.merged(_weight(self.base).dtype))

    kernel = weight

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name == "base":
            raise AttributeError(name)
        return getattr(self.base, name)


class Settled(Module):
    """A layer with running statistics, which uses them in a training pass too, and leaves them as they are."""

    _inline = "layer"
    layer: Any

    def __call__(self, *inputs: Any, key: Array | None = None, **options: Any) -> Any:
        return call(self.layer, *inputs, key=key, **options)

    def training_pass(self, *inputs: Any, key: Array | None = None, **options: Any) -> tuple[Any, Settled]:
        return self(*inputs, key=key, **options), self

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name == "layer":
            raise AttributeError(name)
        return getattr(self.layer, name)


def _weight(layer: Any) -> Array:
    return getattr(layer, weight_name(layer))


def is_adaptable(layer: Any) -> bool:
    return isinstance(layer, Adaptable) and _weight(layer) is not None


def matrix_shape(layer: Adaptable) -> tuple[int, int]:
    rows, *rest = _weight(layer).shape
    return rows, math.prod(rest)


def rank_for(layer: Adaptable, rank: Any, name: str) -> int:
    """`rank`, if an update to the layer of that name can have it."""
    if whole("rank", rank) > (most := min(matrix_shape(layer))):
        cause = f"`rank` must be at most {most} for {name}, whose weight is {_weight(layer).shape}, but is {rank}."
        raise bad_value(cause, "lower it, or adapt only wider layers.")
    return int(rank)

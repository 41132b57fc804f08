"""The layers that stand in a model which is being adapted. Each keeps the paths of the layer that it holds."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

import fusile as fs
from fusile.nn.calling import call
from fusile.nn.checks import whole
from fusile.nn.errors import bad_type, bad_value
from fusile.nn.floats import as_array, product
from fusile.nn.linear import Linear
from fusile.nn.module import Array, Module
from fusile.nn.options import positive
from fusile.nn.paths import freeze
from fusile.nn.quantized.matrix import QuantizedMatrix


class LoRA(Module):
    """y = base(x) + alpha / rank * x @ lora_A.T @ lora_B.T, from "LoRA: Low-Rank Adaptation of Large Language Models".

    `base` is a `Linear`, which may be quantised, and is frozen. lora_A has the shape (rank, in_features), and starts
    uniform within ±1 / sqrt(in_features). lora_B has the shape (out_features, rank), and starts at zero. Both have at
    least 32 bits, since small updates round away in fewer. `alpha` is `rank` unless given.
    """

    _inline = "base"
    base: Linear
    lora_A: Array
    lora_B: Array
    alpha: float

    def __init__(self, base: Linear, rank: int = 8, alpha: float | None = None, *, key: Array) -> None:
        if not isinstance(base, Linear):
            cause = f"`base` must be a Linear, but is a {type(base).__name__}."
            raise bad_type(cause, "adapt the layers of a whole model with fs.nn.attach_lora.")
        rank = rank_for(base, rank, "the layer")
        (outputs, inputs), dtype = base.weight.shape, np.promote_types(base.weight.dtype, np.float32)
        self.base = freeze(base)
        self.lora_A = fs.random.uniform(key, (rank, inputs), dtype, -1 / math.sqrt(inputs), 1 / math.sqrt(inputs))
        self.lora_B = np.zeros((outputs, rank), dtype)
        self.alpha = float(rank) if alpha is None else positive("alpha", alpha)

    def __call__(self, x: Array, key: Array | None = None) -> Array:
        y = call(self.base, x, key=key)
        narrow = product(as_array("x", x), self.lora_A.T) * (self.alpha / self.rank)
        return y + product(narrow, self.lora_B.T).astype(y.dtype, copy=False)

    @property
    def rank(self) -> int:
        return self.lora_A.shape[0]

    @property
    def weight(self) -> Array:
        """base.weight + alpha / rank * lora_B @ lora_A. So a model that reads a layer's weight is adapted too."""
        weight = self.base.weight
        floats = weight.dequantize() if isinstance(weight, QuantizedMatrix) else weight
        return floats + product(self.lora_B * (self.alpha / self.rank), self.lora_A)

    @property
    def bias(self) -> Array | None:
        return self.base.bias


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


def rank_for(layer: Linear, rank: Any, name: str) -> int:
    """`rank`, if an update to the layer of that name can have it."""
    outputs, inputs = layer.weight.shape
    if whole("rank", rank) > (most := min(outputs, inputs)):
        cause = f"`rank` must be at most {most} for {name}, with {inputs} inputs and {outputs} outputs, but is {rank}."
        raise bad_value(cause, "lower it, or adapt only wider layers.")
    return int(rank)

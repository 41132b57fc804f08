"""Feed-forward networks, and reshaping what they take and give."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

import fusile as fs
from fusile.nn.activations import relu, silu
from fusile.nn.calling import call
from fusile.nn.checks import layer_error, real, require_axis, whole
from fusile.nn.dropouts import dropout
from fusile.nn.errors import bad_type, bad_value
from fusile.nn.floats import as_array
from fusile.nn.linear import Linear
from fusile.nn.module import Array, Module
from fusile.nn.options import function_for, integer, sizes_of
from fusile.nn.sequential import keys_for


class MLP(Module):
    """Linear layers from (..., sizes[0]) to (..., sizes[-1]), with `activation` and then dropout between each two."""

    layers: tuple[Linear, ...]
    activation: Callable[..., Any]
    final_activation: Callable[..., Any] | None
    dropout: float

    def __init__(
        self,
        sizes: Iterable[int],
        activation: Callable[..., Any] = relu,
        *,
        final_activation: Callable[..., Any] | None = None,
        dropout: float = 0.0,
        bias: bool = True,
        dtype: Any = np.float32,
        key: Array,
    ) -> None:
        fix = "list the widths from input to output, such as [64, 128, 10]."
        if not isinstance(sizes, Iterable):
            raise bad_type(f"`sizes` is {sizes!r}.", fix)
        widths = [whole(f"sizes[{position}]", size) for position, size in enumerate(sizes)]
        if len(widths) < 2:
            raise bad_value(f"`sizes` must have two widths or more, but is {widths}.", fix)
        self.layers = tuple(
            Linear(inputs, outputs, bias=bias, dtype=dtype, key=own)
            for (inputs, outputs), own in zip(itertools.pairwise(widths), fs.random.split(key, len(widths) - 1))
        )
        self.activation = function_for("activation", activation)
        self.final_activation = None if final_activation is None else function_for("final_activation", final_activation)
        self.dropout = real("dropout", dropout, 0, 1)

    def __call__(self, x: Array, key: Array | None = None) -> Array:
        keys = iter(keys_for(key, 2 * len(self.layers) - 1))
        for layer in self.layers[:-1]:
            x = dropout(call(self.activation, layer(x), key=next(keys)), self.dropout, next(keys))
        x = self.layers[-1](x)
        return x if self.final_activation is None else call(self.final_activation, x, key=next(keys))


class SwiGLU(Module):
    """y = down_proj(silu(gate_proj(x)) * up_proj(x)), for x and y of shape (..., features)."""

    gate_proj: Linear
    up_proj: Linear
    down_proj: Linear

    def __init__(
        self, features: int, hidden_features: int, *, bias: bool = False, dtype: Any = np.float32, key: Array
    ) -> None:
        outer, inner = whole("features", features), whole("hidden_features", hidden_features)
        gate, up, down = fs.random.split(key, 3)
        self.gate_proj = Linear(outer, inner, bias=bias, dtype=dtype, key=gate)
        self.up_proj = Linear(outer, inner, bias=bias, dtype=dtype, key=up)
        self.down_proj = Linear(inner, outer, bias=bias, dtype=dtype, key=down)

    def __call__(self, x: Array, key: Array | None = None) -> Array:
        return self.down_proj(silu(self.gate_proj(x)) * self.up_proj(x))


class Flatten(Module):
    """Merges the axes from `start_axis` to `end_axis`, both included. By default that is all but the batch."""

    start_axis: int
    end_axis: int

    def __init__(self, start_axis: int = 1, end_axis: int = -1) -> None:
        self.start_axis, self.end_axis = integer("start_axis", start_axis), integer("end_axis", end_axis)

    def __call__(self, x: Array, key: Array | None = None) -> Array:
        x = as_array("x", x)
        start, end = (axis + x.ndim if axis < 0 else axis for axis in (self.start_axis, self.end_axis))
        if not 0 <= start <= end < x.ndim:
            cause = f"merges the axes from {self.start_axis} to {self.end_axis}, but its input has the shape {x.shape}."
            raise layer_error(self, cause)
        # A size of -1 could not be worked out for an empty batch.
        return x.reshape(*x.shape[:start], math.prod(x.shape[start : end + 1]), *x.shape[end + 1 :])


class Unflatten(Module):
    """Splits `axis` into several of these `sizes`, as between a linear layer and a convolution."""

    axis: int
    sizes: tuple[int, ...]

    def __init__(self, axis: int, sizes: tuple[int, ...]) -> None:
        self.axis, self.sizes = integer("axis", axis), sizes_of("sizes", sizes)

    def __call__(self, x: Array, key: Array | None = None) -> Array:
        require_axis(self, x, self.axis, math.prod(self.sizes), "features")
        axis = self.axis % x.ndim
        return x.reshape(*x.shape[:axis], *self.sizes, *x.shape[axis + 1 :])

"""The formulas of one recurrent step, and its state. The cells and the layers over sequences share them."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import numpy as np

import fusile as fs
from fusile.nn.activations import relu, sigmoid
from fusile.nn.checks import layer_error, whole
from fusile.nn.errors import bad_value
from fusile.nn.floats import as_array, float_dtype, narrowed, widened
from fusile.nn.module import Array, Module
from fusile.nn.options import choice

State = tuple[Array, ...]
"""h, and then whatever else a cell remembers."""


class Weights(NamedTuple):
    """Those of one cell, under PyTorch's names. The gates lie one after another along the first axis."""

    weight_ih: Array
    weight_hh: Array
    bias_ih: Array | None
    bias_hh: Array | None
    weight_hr: Array | None

    @classmethod
    def of(cls, layer: Module, suffix: str = "") -> Weights:
        found = (getattr(layer, name + suffix, None) for name in cls._fields)
        return cls(*(None if x is None else widened(x)[0] for x in found))


def _biased(x: Array, bias: Array | None) -> Array:
    return x if bias is None else x + bias


@dataclass(frozen=True)
class Recurrence:
    """A kind of cell. `project` is the work that needs no state, and so can be done for all steps at once."""

    gates: ClassVar[int]
    parts: ClassVar[tuple[str, ...]] = ("h",)

    def sizes(self, hidden_size: int) -> tuple[int, ...]:
        """Of each part of the state."""
        return (hidden_size,) * len(self.parts)

    def shapes(self, input_size: int, hidden_size: int) -> dict[str, tuple[int, ...]]:
        rows, width = self.gates * hidden_size, self.sizes(hidden_size)[0]
        return {"weight_ih": (rows, input_size), "weight_hh": (rows, width), "bias_ih": (rows,), "bias_hh": (rows,)}

    def draw(self, input_size: int, hidden_size: int, bias: bool, dtype: Any, key: Array) -> dict[str, Array | None]:
        """Every array starts uniform within ±1 / sqrt(hidden_size)."""
        shapes, dtype, bound = self.shapes(input_size, hidden_size), float_dtype(dtype), 1 / math.sqrt(hidden_size)
        return {
            name: fs.random.uniform(own, shape, dtype, -bound, bound) if bias or len(shape) > 1 else None
            for (name, shape), own in zip(shapes.items(), fs.random.split(key, len(shapes)))
        }

    def begin(self, state: State) -> State:
        return state

    def project(self, w: Weights, x: Array) -> Array:
        return _biased(x @ w.weight_ih.T, None if w.bias_ih is None else _biased(w.bias_ih, w.bias_hh))

    def step(self, w: Weights, projected: Array, state: State) -> State:
        raise NotImplementedError


@dataclass(frozen=True)
class Elman(Recurrence):
    gates = 1
    nonlinearity: str

    def __post_init__(self) -> None:
        choice("nonlinearity", self.nonlinearity, "tanh", "relu")

    def step(self, w: Weights, projected: Array, state: State) -> State:
        activation = np.tanh if self.nonlinearity == "tanh" else relu
        return (activation(projected + state[0] @ w.weight_hh.T),)


@dataclass(frozen=True)
class Gated(Recurrence):
    gates = 3

    def project(self, w: Weights, x: Array) -> Array:
        return _biased(x @ w.weight_ih.T, w.bias_ih)

    def step(self, w: Weights, projected: Array, state: State) -> State:
        (h,) = state
        x_r, x_z, x_n = np.split(projected, 3, -1)
        h_r, h_z, h_n = np.split(_biased(h @ w.weight_hh.T, w.bias_hh), 3, -1)
        n = np.tanh(x_n + sigmoid(x_r + h_r) * h_n)
        return (n + sigmoid(x_z + h_z) * (h - n),)


@dataclass(frozen=True)
class Memory(Recurrence):
    gates = 4
    parts = ("h", "c")
    proj_size: int = 0

    def sizes(self, hidden_size: int) -> tuple[int, ...]:
        return self.proj_size or hidden_size, hidden_size

    def shapes(self, input_size: int, hidden_size: int) -> dict[str, tuple[int, ...]]:
        if self.proj_size >= hidden_size:
            raise bad_value(f"`proj_size` must be less than `hidden_size`, {hidden_size}, but is {self.proj_size}.")
        shapes = super().shapes(input_size, hidden_size)
        return shapes | {"weight_hr": (self.proj_size, hidden_size)} if self.proj_size else shapes

    def step(self, w: Weights, projected: Array, state: State) -> State:
        h, c = state
        i, f, g, o = np.split(projected + h @ w.weight_hh.T, 4, -1)
        c = sigmoid(f) * c + sigmoid(i) * np.tanh(g)
        h = sigmoid(o) * np.tanh(c)
        return h if w.weight_hr is None else h @ w.weight_hr.T, c


@dataclass(frozen=True)
class Exponential(Recurrence):
    gates = 4
    parts = ("h", "c", "n", "m")
    heads: int
    forget_gate: str

    def __post_init__(self) -> None:
        whole("heads", self.heads)
        choice("forget_gate", self.forget_gate, "exp", "sigmoid")

    def shapes(self, input_size: int, hidden_size: int) -> dict[str, tuple[int, ...]]:
        if hidden_size % self.heads:
            raise bad_value(f"`heads` must divide `hidden_size`, {hidden_size}, but is {self.heads}.")
        return super().shapes(input_size, hidden_size) | {"weight_hh": (4 * hidden_size, hidden_size // self.heads)}

    def begin(self, state: State) -> State:
        """An empty memory must not set the scale, or a very negative first input gate would leave 0 / 0."""
        h, c, n, m = state
        return h, c, n, np.where(n == 0, -np.inf, m)

    def step(self, w: Weights, projected: Array, state: State) -> State:
        h, c, n, m = state
        i, f, g, o = np.split(projected + self._mixed(h, w.weight_hh), 4, -1)
        kept = m + (f if self.forget_gate == "exp" else -np.logaddexp(0, -f))
        m = np.maximum(i, kept)
        i, f = np.exp(i - m), np.exp(kept - m)
        c, n = f * c + i * np.tanh(g), f * n + i
        return sigmoid(o) * c / n, c, n, m

    def _mixed(self, h: Array, weight: Array) -> Array:
        """Each head's gates see only its own part of h."""
        if self.heads == 1:
            return h @ weight.T
        batch, heads, width = h.shape[:-1], self.heads, weight.shape[1]
        mixed = np.einsum("...hi,ghoi->...gho", h.reshape(*batch, heads, width), weight.reshape(4, heads, width, width))
        return mixed.reshape(*batch, len(weight))


def first_state(layer: Any, given: Any, leading: Sequence[int], dtype: Any) -> State:
    """The parts of the state that a caller gave to `layer`, or zeros. Each has the `leading` axes, and its features."""
    kind: Recurrence = layer.recurrence
    shapes = [(*leading, size) for size in kind.sizes(layer.hidden_size)]
    if given is None:
        return kind.begin(tuple(np.zeros(shape, dtype) for shape in shapes))
    parts = given if isinstance(given, tuple | list) and len(shapes) > 1 else (given,)
    if len(parts) != len(shapes):
        raise layer_error(layer, f"takes its state as a tuple of {len(shapes)} arrays: ({', '.join(kind.parts)}).")
    for name, part, shape in zip(kind.parts, parts, shapes):
        if (found := as_array(name, part).shape) != shape:
            cause = f"takes a state whose {name} has the shape {shape} for this input, but it has the shape {found}."
            raise layer_error(layer, cause)
    return kind.begin(tuple(np.asarray(part).astype(dtype, copy=False) for part in parts))


def last_state(state: Sequence[Array], dtype: Any) -> Any:
    """A state as PyTorch returns it: h alone, or a tuple."""
    parts = tuple(narrowed(part, dtype) for part in state)
    return parts if len(parts) > 1 else parts[0]


def promoted(x: Array, weight: Array) -> tuple[Array, Any]:
    """`x` in the dtype to compute in, and the dtype of the results. Integers take the weight's."""
    x = as_array("x", x)
    if x.dtype.kind in "biu" or x.dtype == weight.dtype:
        return widened(x.astype(weight.dtype, copy=False))
    return widened(x.astype(np.promote_types(widened(x)[0].dtype, widened(weight)[0].dtype), copy=False))

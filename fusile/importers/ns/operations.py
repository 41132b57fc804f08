"""What each layer and function of the language computes, as formulas over `fs.nn`."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

import fusile as fs
from fusile import nn
from fusile.nn.errors import bad_value
from fusile.nn.floats import widened
from fusile.nn.module import Array

EXPERT_SUFFIXES = "_g_w", "_e1_w", "_e2_w"


class Experts(nn.MixtureOfExperts):
    """The language's mixture of experts, over weights that exist already."""

    def __init__(self, gate: Array, up: Array, down: Array, alive: Array) -> None:
        self.gate, self.up, self.down, self.alive = gate, up, down, alive
        self.top_k, self.activation = 1, nn.gelu


class Pass:
    """One run of a method, with an operation for each kind of step. Each takes its operands, and then its constants.

    Inputs and numbers have the dtype `wide`. Weights, and what they multiply, are rounded to `narrow`. Dropout is on
    if there is a `key`.
    """

    def __init__(self, weights: Mapping[str, Array], alive: Array, wide: Any, narrow: Any, key: Array | None) -> None:
        self._weights, self._alive, self._wide, self._narrow, self._key = weights, alive, wide, narrow, key
        self._draws = 0

    def number(self, value: float) -> Array:
        return np.asarray(value, self._wide)

    def weight(self, name: str) -> Array:
        return self._narrowed(self._weights[name])

    def dense(self, x: Array, name: str) -> Array:
        return self.matmul(x, self.weight(f"{name}_w"))

    def layer_norm(self, x: Array) -> Array:
        return nn.layer_norm(x, x.shape[-1])

    def embedding(self, ids: Array, name: str) -> Array:
        table = self._weights[f"{name}_w"]
        fs.require(ids == np.floor(ids), f"`{name}` takes whole numbers as ids, but was given a fraction or a NaN.")
        rows = np.clip(widened(ids)[0], -(2**62), 2**62).astype(np.int64)
        count = table.shape[0]
        fs.require((rows >= 0) & (rows < count), f"`{name}` takes ids from 0 to {count - 1}, but was given {{}}.", rows)
        # Rounding comes last, so that a row's gradients are added in full precision.
        return self._narrowed(np.take(table, rows, 0, mode="clip"))

    def attention(self, x: Array, name: str, heads: int, causal: bool) -> Array:
        split = *x.shape[:-1], heads, x.shape[-1] // heads
        q, k, v = (self.dense(x, f"{name}_{part}").reshape(split).swapaxes(-2, -3) for part in "qkv")
        return self.dense(nn.attention(q, k, v, causal=causal).swapaxes(-2, -3).reshape(x.shape), f"{name}_o")

    def experts(self, x: Array, name: str) -> Array:
        gate, up, down = (self.weight(name + suffix) for suffix in EXPERT_SUFFIXES)
        return Experts(gate, up, down, self._alive)(self._narrowed(x))

    def dropout(self, x: Array, rate: float) -> Array:
        if self._key is None:
            return x
        self._draws += 1
        return nn.dropout(x, rate, fs.random.fold_in(self._key, self._draws - 1))

    def elementwise(self, a: Array, b: Array, ufunc: str) -> Array:
        """Only a scalar broadcasts, whatever a `Dynamic` size turns out to be."""
        if a.ndim and b.ndim and a.shape != b.shape:
            raise bad_value(f"Cannot {ufunc} tensors of the shapes {a.shape} and {b.shape}.")
        return getattr(np, ufunc)(a, b)

    def matmul(self, a: Array, b: Array) -> Array:
        if a.shape[-1] != b.shape[0]:
            raise bad_value(f"Cannot multiply a tensor of the shape {a.shape} by a matrix of the shape {b.shape}.")
        return self._narrowed(a) @ self._narrowed(b)

    def negate(self, x: Array) -> Array:
        return -x

    def activation(self, x: Array, name: str, *settings: float) -> Array:
        return x if name == "identity" else getattr(nn, name)(x, *settings)

    def cross_entropy(self, logits: Array, one_hot: Array) -> Array:
        if logits.shape != one_hot.shape:
            raise bad_value(f"The logits have the shape {logits.shape}, but their labels {one_hot.shape}.")
        return nn.cross_entropy(logits.astype(self._wide, copy=False), one_hot)

    def transpose(self, x: Array) -> Array:
        return x.mT

    def reshape(self, x: Array, *shape: int) -> Array:
        return x.reshape(shape)

    def concat(self, *parts_and_axis: Any) -> Array:
        return np.concatenate(parts_and_axis[:-1], parts_and_axis[-1])

    def slice(self, x: Array, axis: int, start: int, stop: int) -> Array:
        _require_length(x, axis, stop)
        return x[(np.s_[:],) * axis + (np.s_[start:stop],)]

    def index(self, x: Array, axis: int, *indices: int) -> Array:
        _require_length(x, axis, max(indices) + 1)
        return np.take(x, indices, axis)

    def scatter(self, x: Array, update: Array, axis: int, *indices: int) -> Array:
        _require_length(x, axis, max(indices) + 1)
        shape = *x.shape[:axis], len(indices), *x.shape[axis + 1 :]
        if update.ndim and update.shape != shape:
            raise bad_value(f"This scatter takes an update of the shape {shape}, but was given {update.shape}.")
        changed = x.astype(np.result_type(x, update))
        changed[(np.s_[:],) * axis + (list(indices),)] = update
        return changed

    def _narrowed(self, x: Array) -> Array:
        return x.astype(self._narrow, copy=False)


def _require_length(x: Array, axis: int, least: int) -> None:
    if x.shape[axis] < least:
        raise bad_value(f"Axis {axis} must have at least {least} elements, but the tensor has the shape {x.shape}.")

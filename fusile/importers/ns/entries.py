"""A network as plain functions over arrays that the caller owns, for the C interface and the command line."""

from __future__ import annotations

import functools
from collections import OrderedDict
from collections.abc import Sequence
from typing import Any

import numpy as np

import fusile as fs
from fusile.importers.ns.definition import Definition
from fusile.importers.ns.model import Model
from fusile.importers.ns.stepping import in_place, store
from fusile.nn.module import Array

Arrays = Sequence[Array]


class Entries:
    """Each method is traceable, and captures no array. One that changes arrays writes them in place, after all checks.

    `weights` has a float32 array for each of `network.weights`, and `alive` a bool for each expert, or is None with no
    MoE layer. `state` is the optimizer's arrays, which mean nothing to the caller: `reset` gives them their first
    values. The attributes of those names are their `Spec`s, and `specs(name)` has all arguments of a method.
    """

    def __init__(self, definition: Definition, fp16: bool = False) -> None:
        self.definition, self.network, self.fp16 = definition, definition.network, fp16
        mixture = definition.mixture
        self.capacity, self.initial_experts = (mixture.num_experts, mixture.initial_experts) if mixture else (0, 0)
        self.weights = [fs.Spec(shape, "float32") for shape in self.network.weights.values()]
        self.alive = fs.Spec(self.capacity, "bool") if self.capacity else None

    @property
    def state(self) -> list[fs.Spec]:
        return self._state[0]

    @functools.cached_property
    def _state(self) -> tuple[list[fs.Spec], Any]:
        """The leaves and the structure."""
        blanks = [np.broadcast_to(np.float32(0), shape) for shape in self.network.weights.values()]
        blank = self._model(blanks, np.zeros(self.capacity, bool) if self.capacity else None)
        leaves, structure = fs.tree.flatten(blank.initial_state())
        return [fs.Spec(array.shape, array.dtype) for array in leaves], structure

    def inputs(self, method: str) -> list[fs.Spec]:
        """The float32 parameters of "forward" or "train"."""
        return [fs.Spec(shape, "float32") for shape in self.definition.input_sizes(method)]

    def specs(self, name: str) -> tuple[Any, ...]:
        """The arguments with which to compile a method."""
        model, integer = (self.weights, self.alive), fs.Spec((), "int64")
        match name:
            case "infer":
                return *model, *self.inputs("forward")
            case "loss":
                return *model, *self.inputs("train")
            case "train_step":
                return *model, self.state, fs.Spec((), "float32"), *self.inputs("train")
        return *model, *[integer] * {"birth": 2, "merge": 2, "kill": 1}[name]

    def infer(self, weights: Arrays, alive: Array, *inputs: Array) -> Array:
        return self._model(weights, alive)(*inputs).astype(np.float32, copy=False)

    def loss(self, weights: Arrays, alive: Array, *inputs: Array) -> Array:
        """With dropout off."""
        return self._model(weights, alive).loss(*inputs).astype(np.float32, copy=False)

    def train_step(self, weights: Arrays, alive: Array, state: Arrays, lr: Array, *inputs: Array) -> Array:
        """Writes `weights` and `state`, and gives the loss before the update."""
        loss = in_place(self._model(weights, alive), self._state[1].unflatten(state), lr, *inputs)
        return loss.astype(np.float32, copy=False)

    def reset(self, weights: Arrays, alive: Array, state: Arrays) -> None:
        """Writes `state`, and reads nothing."""
        store(state, fs.tree.leaves(self._model(weights, alive).initial_state()))

    def birth(self, weights: Arrays, alive: Array, n: Array, seed: Array) -> Array:
        """Like `merge` and `kill`, it gives the live count, and changes nothing if its arguments are invalid.

        It wakes as many as there is room for, so a host that grows a model until it is full comes to an end.
        """
        n = np.minimum(n, (~alive).sum())
        return _settled(weights, alive, self._model(weights, alive).birth(n, fs.random.key(seed), strict=False))

    def merge(self, weights: Arrays, alive: Array, a: Array, b: Array) -> Array:
        return _settled(weights, alive, self._model(weights, alive).merge(a, b, strict=False))

    def kill(self, weights: Arrays, alive: Array, k: Array) -> Array:
        return _settled(weights, alive, self._model(weights, alive).kill(k, strict=False))

    def _model(self, weights: Arrays, alive: Array) -> Model:
        return Model(self.definition, OrderedDict(zip(self.network.weights, weights)), alive, self.fp16)


def _settled(weights: Arrays, alive: Array, model: Model) -> Array:
    store([*weights, alive], [*model.weights.values(), model.alive])
    return alive.sum()

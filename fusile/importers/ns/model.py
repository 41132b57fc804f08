"""A network as a module."""

from __future__ import annotations

import math
from collections import OrderedDict
from typing import Any, NamedTuple, Self

import numpy as np

import fusile as fs
from fusile import nn
from fusile.importers.ns import checkpoints, stepping
from fusile.importers.ns.definition import Definition
from fusile.importers.ns.operations import EXPERT_SUFFIXES, Experts, Pass
from fusile.importers.ns.optimizer import Optimizer
from fusile.nn.errors import bad_type, bad_value
from fusile.nn.floats import as_array
from fusile.nn.module import Array
from fusile.nn.tensor_files import Location
from fusile.optim.base import State, require_state
from fusile.optim.settings import Schedule, number


class Weight(NamedTuple):
    """Where a weight lies in the flat array. `offset` and `size` count floats."""

    name: str
    shape: tuple[int, ...]
    offset: int
    size: int


class Model(nn.Module):
    """A NeuralScript network. Get one from `load`. The constructor is internal.

    `weights` has the language's names and order, which are also the arrays' paths. `alive` marks the live experts, or
    is None with no MoE layer.
    """

    buffers = ("alive",)
    _inline = "weights"
    _definition: Definition
    weights: OrderedDict[str, Array]
    alive: Array
    fp16: bool

    def __call__(self, *inputs: Any, key: Array | None = None) -> Array:
        """The result of `forward`. With a `key` it is a training pass, in which dropout is on."""
        if self._definition.takes_one_row and len(inputs) == 1 and (rows := as_array("x", inputs[0])).ndim == 2:
            keys = () if key is None else (fs.random.split(key, rows.shape[0]),)
            return fs.vmap(lambda row, own=None: self._run("forward", (row,), own))(rows, *keys)
        return self._run("forward", inputs, key)

    def loss(self, *inputs: Any, key: Array | None = None) -> Array:
        """The result of `train`. Dropout is on only with a `key`."""
        return self._run("train", inputs, key)

    def optimizer(self, lr: Array | Schedule) -> Optimizer:
        """The update of `train_step`, as an optimizer for `fs.nn.fit` or a step of your own."""
        return Optimizer(lr)

    def initial_state(self, key: Array | None = None) -> State:
        """What `train_step` starts from, a pytree of arrays. `key` seeds dropout, by default as it is seeded in C."""
        return {
            "optimizer": Optimizer(0).init(self),
            "key": fs.random.key(0) if key is None else np.array(key),
            # The usual 65536 is beyond float16 at once for one row, and would waste the first steps.
            "loss_scale": nn.LossScale(1024.0) if self.fp16 else None,
        }

    def train_step(self, state: State, *inputs: Any, lr: Any) -> tuple[Self, State, Array]:
        """Forward, backward and one update: the new model, the new state, and the loss before the update.

        It runs the C library's program, which serves all sizes that are `Dynamic`.
        """
        require_state(state, "optimizer", "key", "loss_scale")
        number("lr", lr)
        step = Model._step if fs.runs_inline() else stepping.on_copies
        return step(self, state, np.asarray(lr, np.float32), *self._conformed("train", inputs))

    def _step(self, state: State, lr: Array, *inputs: Array) -> tuple[Any, State, Array]:
        optimizer, moments, scale = Optimizer(lr), state["optimizer"], state["loss_scale"]
        key = fs.random.fold_in(state["key"], moments["step"])

        def objective(trained: dict[str, Array]) -> tuple[Array, Array]:
            loss = nn.replace(self, trained).loss(*inputs, key=key)
            return loss if scale is None else scale.scaled(loss), loss

        grads, loss = fs.grad(objective, has_aux=True)(nn.parameters(self))
        fs.require(np.isfinite(loss), "The loss is not finite.\nFix: look for a NaN in the data, or lower `lr`.")
        # No check that can fail may follow the first update: in place, a step that fails must change nothing.
        if scale is None:
            model, moments = optimizer.update(self, grads, moments)
        else:
            grads, is_finite = scale.unscaled(grads)
            model, moments = fs.cond(is_finite, optimizer.update, _skipped, self, grads, moments)
            scale = scale.adjusted(is_finite)
        return model, {**state, "optimizer": moments, "loss_scale": scale}, loss

    @property
    def name(self) -> str:
        return self._definition.network.name

    @property
    def layout(self) -> list[Weight]:
        """Each weight's place in the flat array, in order."""
        layout, offset = [], 0
        for name, weight in self.weights.items():
            layout.append(Weight(name, weight.shape, offset, math.prod(weight.shape)))
            offset += layout[-1].size
        return layout

    @property
    def weight_count(self) -> int:
        return sum(weight.size for weight in self.layout)

    def flat_weights(self) -> Array:
        """All weights as one new float32 array, as `ns_runtime_init` takes them."""
        return np.concatenate([np.zeros(0, np.float32), *map(np.ravel, self.weights.values())], dtype=np.float32)

    def with_weights(self, flat: Any) -> Self:
        """A copy whose weights are copied from one flat array."""
        if (flat := as_array("flat", flat)).shape != (self.weight_count,):
            raise bad_value(f"{self.name} takes one array of {self.weight_count} weights, not the shape {flat.shape}.")
        parts = {name: flat[offset : offset + size].reshape(shape) for name, shape, offset, size in self.layout}
        return nn.replace(self, {name: np.array(part, np.float32, order="C") for name, part in parts.items()})

    def save_checkpoint(self, path: Location) -> None:
        """Write an NSM1 checkpoint, or NSM2 if there are experts. The file is replaced whole or not at all."""
        checkpoints.write(path, self.flat_weights(), self.alive)

    def load_checkpoint(self, path: Location) -> Self:
        """A copy with the weights and the live experts of an NSM1 or NSM2 checkpoint."""
        flat, alive = checkpoints.read(path, self.weight_count, 0 if self.alive is None else self.alive.size)
        return nn.replace(self.with_weights(flat), alive=alive)

    @property
    def expert_count(self) -> Any:
        """How many experts are alive."""
        return 0 if self.alive is None else int(self.alive.sum())

    def birth(self, n: Any, key: Array, *, strict: bool = True) -> Self:
        """A copy with `n` more live experts. See `fs.nn.MixtureOfExperts`, also for `merge` and `kill`."""
        return self._with_experts(self._experts().birth(n, key, strict=strict))

    def merge(self, a: Any, b: Any, *, strict: bool = True) -> Self:
        """A copy in which the expert `a` is the average of `a` and `b`, and `b` is dead."""
        return self._with_experts(self._experts().merge(a, b, strict=strict))

    def kill(self, k: Any, *, strict: bool = True) -> Self:
        """A copy in which the expert `k` is dead."""
        return self._with_experts(self._experts().kill(k, strict=strict))

    def __repr__(self) -> str:
        weights = ", ".join(f"{name}{list(weight.shape)}" for name, weight in self.weights.items())
        return f"<NeuralScript network {self.name}({weights})>"

    def _expert_names(self) -> list[str]:
        """Of the gate and the two stacks, if there are any."""
        mixture = self._definition.mixture
        return [mixture.name + suffix for suffix in EXPERT_SUFFIXES] if mixture else []

    def _experts(self) -> Experts:
        if self.alive is None:
            raise bad_value(f"{self.name} has no MoE layer, so it has no experts.")
        gate, up, down = (self.weights[name] for name in self._expert_names())
        return Experts(gate, up, down, self.alive)

    def _with_experts(self, layer: Experts) -> Self:
        weights = dict(zip(self._expert_names(), (layer.gate, layer.up, layer.down)))
        return nn.replace(self, weights, alive=layer.alive)

    def _run(self, method: str, inputs: tuple[Any, ...], key: Array | None) -> Array:
        arrays = self._conformed(method, inputs)
        wide, narrow = arrays[0].dtype, np.dtype(np.float16) if self.fp16 else self._dtype(method)
        with np.errstate(all="ignore"):
            result = self._definition(method, Pass(self.weights, self.alive, wide, narrow, key), *arrays)
        return result.astype(wide, order="C")[()]

    def _dtype(self, method: str) -> np.dtype:
        """That of the weights, which `fit` may have narrowed, unless the method declares float64."""
        if any(type_.dtype == "float64" for type_ in self._definition.parameters(method).values()):
            return np.dtype(np.float64)
        return next((weight.dtype for weight in self.weights.values()), np.dtype(np.float32))

    def _conformed(self, method: str, inputs: tuple[Any, ...]) -> list[Array]:
        """As floats of 32 bits or more, which hold an id exactly."""
        parameters, arrays = self._definition.parameters(method), []
        if len(inputs) != len(parameters):
            cause = f"`{method}` takes ({', '.join(parameters)}), but was given {len(inputs)} arguments."
            raise bad_type(cause, "pass an array for each, and anything else by keyword.")
        for (name, type_), given in zip(parameters.items(), inputs):
            x, shape = as_array(name, given), type_.shape
            if x.ndim != len(shape) or any(size is not None and size != own for size, own in zip(shape, x.shape)):
                declared = ", ".join("Dynamic" if size is None else str(size) for size in shape)
                raise bad_value(f"`{name}` is a Tensor[{declared}], but was given an array of the shape {x.shape}.")
            arrays.append(x.astype(np.promote_types(self._dtype(method), np.float32), copy=False))
        return arrays


def _skipped(model: Model, grads: Any, moments: State) -> tuple[Model, State]:
    return model, moments

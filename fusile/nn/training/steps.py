"""The formulas of training and evaluation. Each public function here is compiled whole."""

from __future__ import annotations

import dataclasses
from typing import Any

import numpy as np

import fusile as fs
from fusile.nn.calling import apply
from fusile.nn.module import Array
from fusile.nn.paths import arrays, is_layer, parameters, replace, walk
from fusile.nn.training.objective import Objective
from fusile.nn.training.precision import LossScale, all_finite, cast, lowered, weights_of

Named = dict[str, Array]


@dataclasses.dataclass(frozen=True, eq=False)
class TrainingState:
    """All that a step reads and changes, as a pytree."""

    model: Any
    optimizer_state: Any
    step: Array
    """The number of batches so far, skipped ones too."""
    key: Array
    """It never changes. A step's own key is `fold_in(key, step)`."""
    loss_scale: LossScale | None


@dataclasses.dataclass(frozen=True, eq=False)
class Recipe:
    objective: Objective
    optimizer: Any
    half: np.dtype | None


def statistics_of(model: Any) -> Named:
    """The arrays that a training pass may change: those of layers with a `training_pass` that are not weights."""
    layers = [("", model), *((part.path + ".", part.value) for part in walk(model))]
    inside = tuple(prefix for prefix, layer in layers if is_layer(layer) and hasattr(type(layer), "training_pass"))
    weights = weights_of(model) if inside else {}
    return {path: array for path, array in arrays(model).items() if path.startswith(inside) and path not in weights}


def _numbers(values: list[Array]) -> Array:
    return np.stack([np.asarray(value, np.float64) for value in values])


def gradients(state: TrainingState, recipe: Recipe, x: Any, y: Any, rank: Any = None) -> tuple[Named, Named, Array]:
    """The gradients, the new statistics, and the loss with the metrics."""
    key, half, scale = fs.random.fold_in(state.key, state.step), recipe.half, state.loss_scale
    key = key if rank is None else fs.random.fold_in(key, rank)
    kept = list(statistics_of(state.model))

    def forward(trained: Named) -> tuple[Array, Any]:
        model = replace(state.model, trained)
        if half is None:
            prediction, model = apply(model, x, key=key)
        else:
            prediction, model = apply(lowered(model, half), cast(x, half), key=key)
            prediction = cast(prediction, np.float32)
        loss, after = recipe.objective.loss(prediction, y), arrays(model)
        return loss if scale is None else scale.scaled(loss), (loss, prediction, {path: after[path] for path in kept})

    grads, (loss, prediction, statistics) = fs.grad(forward, has_aux=True)(parameters(state.model))
    if scale is not None:
        grads, _ = scale.unscaled(grads)
    return grads, statistics, _numbers([loss, *recipe.objective.measured(prediction, y)])


def update(
    state: TrainingState, recipe: Recipe, grads: Named, statistics: Named, numbers: Array
) -> tuple[TrainingState, Array, Array]:
    """The next state, `numbers`, and whether the update was made. It is not if the loss or a gradient is not finite."""
    has_loss, scale = np.isfinite(numbers[0]), state.loss_scale
    is_finite = has_loss & all_finite(grads)
    before = arrays(state.model)
    # In the structure of the model, as `fs.grad` gives them, so that an optimizer may map over both.
    every = {path: grads[path] if path in grads else np.zeros_like(array) for path, array in before.items()}
    model, moments = recipe.optimizer.update(state.model, replace(state.model, every), state.optimizer_state)
    after = arrays(model)

    def chosen(old: Array, new: Array, condition: Array = is_finite) -> Array:
        """In the old dtype and layout, so that the next step runs the same program."""
        return np.asarray(np.where(condition, new, old), old.dtype, order="C")

    # No check may come after this point, and no array be stored before it: a step that fails must change nothing.
    changed = {path: after[path] for path in grads} | statistics
    model = replace(state.model, {path: chosen(before[path], new) for path, new in changed.items()})
    moments = fs.tree.map(chosen, state.optimizer_state, moments)
    if scale is not None:
        scale = fs.tree.map(lambda old, new: chosen(old, new, has_loss), scale, scale.adjusted(is_finite))
    count = chosen(state.step, state.step + 1, is_finite if scale is None else has_loss)
    return TrainingState(model, moments, count, state.key, scale), numbers, is_finite


def step(state: TrainingState, recipe: Recipe, x: Any, y: Any) -> tuple[TrainingState, Array, Array]:
    return update(state, recipe, *gradients(state, recipe, x, y))


def output(model: Any, half: np.dtype | None, x: Any) -> Any:
    return model(x) if half is None else cast(lowered(model, half)(cast(x, half)), np.float32)


def measure(model: Any, objective: Objective, half: np.dtype | None, x: Any, y: Any) -> Array:
    prediction = output(model, half, x)
    return _numbers([objective.loss(prediction, y), *objective.measured(prediction, y)])

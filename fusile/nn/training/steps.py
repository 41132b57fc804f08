"""The formulas of training and evaluation. Each public function here is compiled whole."""

from __future__ import annotations

import dataclasses
import inspect
from typing import Any

import numpy as np

import fusile as fs
from fusile.nn.calling import apply
from fusile.nn.module import Array
from fusile.nn.paths import arrays, is_layer, parameters, replace, walk
from fusile.nn.training.descent import optimized
from fusile.nn.training.models import without_dropout
from fusile.nn.training.objective import Objective
from fusile.nn.training.own_loss import own_loss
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


def _metrics(model: Any, objective: Objective, half: np.dtype | None, prediction: Any, x: Any, y: Any) -> list[Array]:
    """A model's own loss shows no prediction, so metrics take a pass of their own."""
    if objective.is_own and objective.metrics:
        if y is not None and "labels" in inspect.signature(model).parameters:
            prediction, y = output(model, half, x, labels=y), x
        else:
            prediction, y = output(model, half, x), x if y is None else y
    return objective.measured(prediction, y)


def gradients(state: TrainingState, recipe: Recipe, x: Any, y: Any, rank: Any = None) -> tuple[Named, Named, Array]:
    """The gradients, the new statistics, and the loss with the metrics."""
    key, half, scale = fs.random.fold_in(state.key, state.step), recipe.half, state.loss_scale
    key = key if rank is None else fs.random.fold_in(key, rank)
    kept = list(statistics_of(state.model))

    def training_pass(model: Any, x: Any) -> tuple[Any, Any]:
        return apply(own_loss(model), x, y, key=key) if recipe.objective.is_own else apply(model, x, key=key)

    def forward(trained: Named) -> tuple[Array, Any]:
        model = replace(state.model, trained)
        if half is None:
            prediction, model = training_pass(model, x)
        else:
            prediction, model = training_pass(lowered(model, half), cast(x, half))
            prediction = cast(prediction, np.float32)
        loss, after = recipe.objective.loss(prediction, y), arrays(model)
        return loss if scale is None else scale.scaled(loss), (loss, prediction, {path: after[path] for path in kept})

    grads, (loss, prediction, statistics) = fs.grad(forward, has_aux=True)(parameters(state.model))
    if scale is not None:
        grads, _ = scale.unscaled(grads)
    return grads, statistics, _numbers([loss, *_metrics(state.model, recipe.objective, half, prediction, x, y)])


def update(
    state: TrainingState, recipe: Recipe, grads: Named, statistics: Named, numbers: Array
) -> tuple[TrainingState, Array, Array]:
    """The next state, `numbers`, and whether the update was made. It is not if the loss or a gradient is not finite."""
    has_loss, scale = np.isfinite(numbers[0]), state.loss_scale
    is_finite = has_loss & all_finite(grads)
    before = arrays(state.model)
    after, moments = optimized(recipe.optimizer, state.model, grads, state.optimizer_state)

    def chosen(old: Array, new: Array, condition: Array = is_finite) -> Array:
        """In the old dtype and layout, so that the next step runs the same program."""
        return np.asarray(np.where(condition, new, old), old.dtype, order="C")

    # No check may come after this point, and no array be stored before it: a step that fails must change nothing.
    changed = after | statistics
    model = replace(state.model, {path: chosen(before[path], new) for path, new in changed.items()})
    moments = fs.tree.map(chosen, state.optimizer_state, moments)
    if scale is not None:
        scale = fs.tree.map(lambda old, new: chosen(old, new, has_loss), scale, scale.adjusted(is_finite))
    count = chosen(state.step, state.step + 1, is_finite if scale is None else has_loss)
    return TrainingState(model, moments, count, state.key, scale), numbers, is_finite


def step(state: TrainingState, recipe: Recipe, x: Any, y: Any) -> tuple[TrainingState, Array, Array]:
    return update(state, recipe, *gradients(state, recipe, x, y))


def output(model: Any, half: np.dtype | None, x: Any, **options: Any) -> Any:
    return model(x, **options) if half is None else cast(lowered(model, half)(cast(x, half), **options), np.float32)


def measure(model: Any, objective: Objective, half: np.dtype | None, x: Any, y: Any, number: Array) -> Array:
    """The loss and the metrics of batch `number`. Its key is the same in every pass, so that passes compare."""
    if objective.is_own:
        key = fs.random.fold_in(fs.random.key(0), number)
        prediction = output(own_loss(without_dropout(model)), half, x, labels=y, key=key)
    else:
        prediction = output(model, half, x)
    return _numbers([objective.loss(prediction, y), *_metrics(model, objective, half, prediction, x, y)])

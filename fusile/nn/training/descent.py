"""One update of a model, for compiled steps that alternate between models or have no data set."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

import fusile as fs
from fusile.nn.module import Array
from fusile.nn.paths import Model, arrays, parameters, replace


def optimized(optimizer: Any, model: Any, grads: dict[str, Array], state: Any) -> tuple[dict[str, Array], Any]:
    """The new value of each array that `grads` names, and the optimizer's new state."""
    # In the structure of the model, as `fs.grad` gives them, so that an optimizer may map over both.
    every = {path: grads[path] if path in grads else np.zeros_like(array) for path, array in arrays(model).items()}
    model, state = optimizer.update(model, replace(model, every), state)
    after = arrays(model)
    return {path: after[path] for path in grads}, state


def descend(
    objective: Callable[[Model], tuple[Array, Any]], model: Model, optimizer: Any, state: Any
) -> tuple[Model, Any, Array, Any]:
    """One step down `objective(model)`, which gives `(loss, aux)`. It returns `(model, state, loss, aux)`.

    `state` starts as `optimizer.init(model)`. Only `parameters(model)` change: an objective that moves running
    statistics with `apply` returns them in `aux`.
    """

    def forward(trained: dict[str, Array]) -> tuple[Array, Any]:
        loss, aux = objective(replace(model, trained))
        return loss, (loss, aux)

    before = parameters(model)
    grads, (loss, aux) = fs.grad(forward, has_aux=True)(before)
    after, moments = optimized(optimizer, model, grads, state)
    return replace(model, fs.tree.map(_like, before, after)), fs.tree.map(_like, state, moments), loss, aux


def _like(old: Any, new: Array) -> Array:
    """In the old dtype and in rows, so that the next step runs the same program."""
    return np.asarray(new, getattr(old, "dtype", None), order="C")

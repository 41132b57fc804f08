"""Limiting the length of a gradient."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import numpy as np

from fusile.nn.module import Array
from fusile.nn.paths import Model, parameters, replace
from fusile.optim import settings
from fusile.optim.base import gradients_for


def _norm(leaves: Iterable[Array]) -> tuple[Array, Array]:
    """Two factors of the norm. Squares of narrower floats always fit in a float64, so only its own are scaled."""
    arrays, scale = [np.asarray(leaf) for leaf in leaves], 1.0
    for x in arrays:
        if x.dtype == np.float64:
            scale = np.maximum(scale, np.minimum(np.max(np.abs(x), initial=0), np.finfo(np.float64).max))
    squares = (np.sum(np.square(x.astype(np.float64) * (1 / scale))) for x in arrays)
    return scale, np.sqrt(sum(squares, np.float64(0)))


def global_norm(tree: Any) -> Array:
    """The 2-norm of all of `fs.nn.parameters(tree)` as one vector, as a float64."""
    scale, norm = _norm(parameters(tree).values())
    return scale * norm


def clip_by_global_norm(grads: Model, max_norm: float) -> Model:
    """`grads` times min(1, max_norm / (global_norm(grads) + 1e-6)). Dtypes, frozen arrays and buffers are kept."""
    settings.number("max_norm", max_norm)
    leaves = {path: np.asarray(leaf) for path, leaf in parameters(grads).items()}
    scale, norm = _norm(leaves.values())
    limit = max_norm / scale
    factor = limit / np.maximum(norm + 1e-6 / scale, limit)
    return replace(grads, {path: np.asarray(g.astype(np.float64) * factor, g.dtype) for path, g in leaves.items()})


class Clipped(settings.Settings):
    """`optimizer`, on gradients that are clipped to a global norm of `max_norm`. The state is that of `optimizer`."""

    optimizer: Any
    max_norm: Array

    def __post_init__(self) -> None:
        settings.optimizer("optimizer", self.optimizer)
        object.__setattr__(self, "max_norm", settings.variable("max_norm", self.max_norm))

    def init(self, model: Any) -> Any:
        return self.optimizer.init(model)

    def update(self, model: Model, grads: Any, state: Any) -> tuple[Model, Any]:
        clipped = clip_by_global_norm(gradients_for(parameters(model), grads), self.max_norm)
        return self.optimizer.update(model, replace(grads, clipped), state)

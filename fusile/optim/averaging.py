"""Averages of a model's parameters over the steps of its training."""

from __future__ import annotations

import dataclasses
from typing import Any

import numpy as np

from fusile.nn.checks import whole
from fusile.nn.errors import bad_value
from fusile.nn.floats import widened
from fusile.nn.module import Array
from fusile.nn.paths import Model, arrays, parameters, replace
from fusile.optim import settings
from fusile.optim.base import State, require_state, wrong_state


class Averaged(settings.Settings):
    """`optimizer`, with an average of the parameters in its state, which `averaged_model` fetches.

    After each step, average += (1 - decay) * (p - average); if `decay` is None, all steps weigh the same. The first
    `start_step` steps are left out, and the average begins as the result of the next.
    """

    optimizer: Any
    decay: float | None = 0.999
    _: dataclasses.KW_ONLY
    start_step: int = 0

    def __post_init__(self) -> None:
        settings.optimizer("optimizer", self.optimizer)
        whole("start_step", self.start_step, 0)
        if self.decay is not None:
            settings.number("decay", self.decay, below=1)

    def init(self, model: Any) -> State:
        average = {path: np.array(widened(p)[0]) for path, p in parameters(model).items()}
        return {"step": np.zeros((), np.int64), "average": average, "inner": self.optimizer.init(model)}

    def update(self, model: Model, grads: Any, state: State) -> tuple[Model, State]:
        require_state(state, "step", "average", "inner")
        model, inner = self.optimizer.update(model, grads, state["inner"])
        earlier, average, leaves = state["step"] - self.start_step, dict(state["average"]), arrays(model)
        if missing := [path for path in parameters(model) if path not in average]:
            raise wrong_state(f"The optimizer's state has no average for `{missing[0]}`.")
        share = 1 / (np.maximum(earlier, 0) + 1) if self.decay is None else np.float64(1 - self.decay)
        for path, old in state["average"].items():
            p = np.asarray(_counterpart(leaves, path, old), old.dtype)
            average[path] = np.where(earlier > 0, old + share.astype(old.dtype) * (p - old), p)
        return model, {"step": np.asarray(state["step"] + 1), "average": average, "inner": inner}


def averaged_model(model: Model, state: State) -> Model:
    """A copy of `model` with the averages from the state of an `Averaged` optimizer. It keeps its own buffers."""
    if not isinstance(state, dict) or "average" not in state:
        raise bad_value("This optimizer's state holds no average.", "train with fs.optim.Averaged(optimizer).")
    leaves, changed = arrays(model), {}
    for path, average in state["average"].items():
        p = _counterpart(leaves, path, average)
        changed[path] = np.array(average, getattr(p, "dtype", np.float64))  # A copy, since the state may be donated.
    return replace(model, changed)


def _counterpart(leaves: dict[str, Array], path: str, average: Array) -> Array:
    if path not in leaves or np.shape(leaves[path]) != average.shape:
        raise wrong_state(f"The optimizer's state has an average of {average.shape} for `{path}`, unlike the model.")
    return leaves[path]

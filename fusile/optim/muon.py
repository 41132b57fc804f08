"""Muon: momentum, made nearly orthogonal."""

from __future__ import annotations

import dataclasses
import math
from typing import Any

import numpy as np

from fusile.nn.checks import whole
from fusile.nn.errors import bad_value
from fusile.nn.module import Array
from fusile.nn.paths import Model, parameters, replace
from fusile.optim import settings
from fusile.optim.base import Optimizer, Slots, State, gradients_for, require_state
from fusile.optim.rules import AdamW

_QUINTIC = 3.4445, -4.7750, 2.0315
"""Steep at 0 rather than convergent: five turns bring most singular values to between 0.7 and 1.2."""


def _orthogonalised(matrix: Array, turns: int, eps: float) -> Array:
    """The Newton-Schulz iteration, which keeps the singular vectors and moves the singular values towards 1."""
    (a, b, c), is_tall = _QUINTIC, matrix.shape[-2] > matrix.shape[-1]
    x = matrix.mT if is_tall else matrix
    norm = np.sqrt(np.sum(np.square(x.astype(np.float64)), (-2, -1), keepdims=x.ndim > 2))
    x = x * (1 / np.maximum(norm, eps)).astype(x.dtype)
    for _ in range(turns):
        gram = x @ x.mT
        x = a * x + (b * gram + c * (gram @ gram)) @ x
    return x.mT if is_tall else x


class Muon(Optimizer):
    """b = momentum * b + (1 - momentum) * g; p -= lr * scale * orthogonalised(momentum * b + (1 - momentum) * g).

    Without `nesterov` it is b that is orthogonalised. A parameter is a matrix of `p.shape[0]` rows, and `scale` is
    sqrt(max(1, rows / columns)), or 0.2 * sqrt(max(rows, columns)) if `adjust_lr_fn` is "match_rms_adamw".
    With `stacked`, a parameter is a stack of matrices along its last two axes instead, such as a mixture's experts.

    This holds for the parameters with two or more axes for which `select(path, array)` is true, by default all.
    The others go to the optimizer `rest`, by default AdamW with the same `lr` and weight decay.
    """

    lr: Array | settings.Schedule = 1e-3
    _: dataclasses.KW_ONLY
    weight_decay: float = 0.1
    momentum: float = 0.95
    nesterov: bool = True
    eps: float = 1e-7
    ns_steps: int = 5
    adjust_lr_fn: str = "original"
    stacked: bool = False
    select: settings.Mask | None = None
    rest: Any = None

    def __post_init__(self) -> None:
        super().__post_init__()
        settings.number("momentum", self.momentum, below=1)
        settings.number("eps", self.eps)
        settings.mask("select", self.select)
        whole("ns_steps", self.ns_steps)
        if self.adjust_lr_fn not in ("original", "match_rms_adamw"):
            raise bad_value(f'`adjust_lr_fn` must be "original" or "match_rms_adamw", but is {self.adjust_lr_fn!r}.')
        if self.rest is not None:
            settings.optimizer("rest", self.rest)

    def slots(self, p: Array) -> Slots:
        return {"momentum_buffer": np.zeros(p.shape, p.dtype)}

    def rule(self, p: Array, g: Array, slots: Slots, lr: Array, step: Array) -> tuple[Array, Slots]:
        *stack, rows, columns = p.shape if self.stacked else (p.shape[0], math.prod(p.shape[1:]))
        b = self.momentum * slots["momentum_buffer"] + (1 - self.momentum) * g
        ahead = self.momentum * b + (1 - self.momentum) * g if self.nesterov else b
        direction = _orthogonalised(ahead.reshape(*stack, rows, columns), self.ns_steps, self.eps).reshape(p.shape)
        if self.adjust_lr_fn == "original":
            scale = math.sqrt(max(1, rows / max(columns, 1)))
        else:
            scale = 0.2 * math.sqrt(max(rows, columns))
        return p - lr * scale * direction, {"momentum_buffer": b}

    def init(self, model: Any) -> State:
        matrices, others = self._split(model)
        return {**super().init(matrices), "rest": self._rest().init(others)}

    def update(self, model: Model, grads: Any, state: State) -> tuple[Model, State]:
        require_state(state, "rest")
        matrices, others = self._split(model)
        given = gradients_for({**matrices, **others}, grads)
        matrices, state = super().update(matrices, given, state)
        others, rest = self._rest().update(others, {path: given[path] for path in others}, state["rest"])
        return replace(model, {**matrices, **others}), {**state, "rest": rest}

    def _split(self, model: Any) -> tuple[dict[str, Array], dict[str, Array]]:
        matrices: dict[str, Array] = {}
        others: dict[str, Array] = {}
        for path, p in parameters(model).items():
            is_chosen = np.ndim(p) >= 2 and (self.select is None or self.select(path, p))
            (matrices if is_chosen else others)[path] = p
        return matrices, others

    def _rest(self) -> Any:
        if self.rest is None:
            return AdamW(self.lr, weight_decay=self.weight_decay, decay_mask=self.decay_mask)
        return self.rest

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
from fusile.optim.base import Operands, Optimizer, Slots, State, gradients_for, require_state
from fusile.optim.rules import AdamW

_QUINTIC = 3.4445, -4.7750, 2.0315
"""Steep at 0 rather than convergent: five turns bring most singular values to between 0.7 and 1.2."""
_MOST_JOINED = 3
"""Turns. Each magnifies the rounding error of x @ x.T twelvefold, so that is then computed anew."""
_SMALL = 1 << 17
"""Elements. The products of a larger matrix keep the threads busy by themselves."""


def _orthogonalised(matrix: Array, turns: int, eps: float) -> Array:
    """The Newton-Schulz iteration, which keeps the singular vectors and moves the singular values towards 1."""
    is_tall = matrix.shape[-2] > matrix.shape[-1]
    x = matrix.mT if is_tall else matrix
    norm = np.sqrt(np.sum(np.square(x.astype(np.float64)), (-2, -1), keepdims=x.ndim > 2))
    x = x * (1 / np.maximum(norm, eps)).astype(x.dtype)
    run = _MOST_JOINED if x.shape[-1] > 2 * x.shape[-2] else 1
    for done in range(0, turns, run):
        x = _factor(x @ x.mT, min(run, turns - done)) @ x
    return x.mT if is_tall else x


def _factor(gram: Array, turns: int) -> Array:
    """What so many turns multiply x by, from x @ x.T alone. For a wide x, these small products are the cheaper ones."""
    a, b, c = _QUINTIC
    first = b * gram + c * (gram @ gram) + a * np.eye(gram.shape[-1], dtype=gram.dtype)
    return first if turns == 1 else _factor(first @ gram @ first, turns - 1) @ first


def _stacks(matrices: dict[str, Array]) -> list[list[str]]:
    """Small matrices of one shape are orthogonalised as a stack, in which each thread has whole ones to itself."""
    stacks: dict[Any, list[str]] = {}
    for path, p in matrices.items():
        is_small = p.ndim == 2 and all(type(size) is int for size in p.shape) and p.size <= _SMALL
        stacks.setdefault((p.shape, p.dtype) if is_small else path, []).append(path)
    return list(stacks.values())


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
        return self._together([(p, g, slots)], lr)[0]

    def rules(self, operands: dict[str, Operands], lr: Array, step: Array) -> dict[str, tuple[Array, Slots]]:
        if type(self).rule is not Muon.rule:  # A subclass's own rule takes one parameter at a time.
            return super().rules(operands, lr, step)
        results: dict[str, tuple[Array, Slots]] = {}
        for paths in _stacks({path: p for path, (p, _, _) in operands.items()}):
            alike = [operands[path] for path in paths]
            results.update(zip(paths, self._together(alike, lr.astype(alike[0][0].dtype))))
        return results

    def _together(self, operands: list[Operands], lr: Array) -> list[tuple[Array, Slots]]:
        shape = operands[0][0].shape
        *stack, rows, columns = shape if self.stacked else (shape[0], math.prod(shape[1:]))
        buffers, matrices = [], []
        for _, g, slots in operands:
            buffers.append(b := self.momentum * slots["momentum_buffer"] + (1 - self.momentum) * g)
            ahead = self.momentum * b + (1 - self.momentum) * g if self.nesterov else b
            matrices.append(ahead.reshape(*stack, rows, columns))
        joined = np.stack(matrices) if len(matrices) > 1 else matrices[0]
        directions = _orthogonalised(joined, self.ns_steps, self.eps).reshape(len(matrices), *shape)
        scale = self._scale(rows, columns)
        return [
            (p - lr * scale * directions[number], {"momentum_buffer": buffers[number]})
            for number, (p, _, _) in enumerate(operands)
        ]

    def _scale(self, rows: int, columns: int) -> Array:
        if self.adjust_lr_fn == "original":
            return math.sqrt(max(1, rows / max(columns, 1)))
        return 0.2 * math.sqrt(max(rows, columns))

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

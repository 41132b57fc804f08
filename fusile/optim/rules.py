"""The optimizers that treat each element on its own. Rules, settings and slots are named as in PyTorch."""

from __future__ import annotations

import dataclasses
from typing import Any

import numpy as np

from fusile.nn.errors import bad_type, bad_value
from fusile.nn.module import Array
from fusile.optim import settings
from fusile.optim.base import Optimizer, Slots


def _zeros(p: Array, **wanted: Any) -> Slots:
    return {name: np.zeros(p.shape, p.dtype) for name, is_wanted in wanted.items() if is_wanted}


def _betas(betas: Any) -> tuple[float, float]:
    if not isinstance(betas, tuple | list) or len(betas) != 2:
        raise bad_type(f"`betas` must be a pair of numbers, but is {betas!r}.")
    for index, beta in enumerate(betas):
        settings.number(f"betas[{index}]", beta, below=1)
    return betas[0], betas[1]


class SGD(Optimizer):
    """b = momentum * b + (1 - dampening) * g, starting from the first g; p -= lr * b.

    With `nesterov`, p -= lr * (g + momentum * b).
    """

    lr: Array | settings.Schedule = 1e-3
    _: dataclasses.KW_ONLY
    momentum: float = 0.0
    dampening: float = 0.0
    nesterov: bool = False

    decouples_decay = False

    def __post_init__(self) -> None:
        super().__post_init__()
        settings.number("momentum", self.momentum)
        settings.number("dampening", self.dampening)
        if self.nesterov and (self.momentum == 0 or self.dampening != 0):
            raise bad_value("`nesterov` needs a `momentum`, and no `dampening`.")

    def slots(self, p: Array) -> Slots:
        return _zeros(p, momentum_buffer=self.momentum != 0)

    def rule(self, p: Array, g: Array, slots: Slots, lr: Array, step: Array) -> tuple[Array, Slots]:
        if not slots:
            return p - lr * g, slots
        damped = g if self.dampening == 0 else np.where(step == 0, g, (1 - self.dampening) * g)
        b = self.momentum * slots["momentum_buffer"] + damped
        return p - lr * (g + self.momentum * b if self.nesterov else b), {"momentum_buffer": b}


class RMSProp(Optimizer):
    """v = alpha * v + (1 - alpha) * g²; b = momentum * b + g / (sqrt(v) + eps); p -= lr * b.

    With `centered`, the square of the like average of g is taken from v under the root.
    """

    lr: Array | settings.Schedule = 1e-2
    _: dataclasses.KW_ONLY
    alpha: float = 0.99
    eps: float = 1e-8
    momentum: float = 0.0
    centered: bool = False

    decouples_decay = False

    def __post_init__(self) -> None:
        super().__post_init__()
        settings.number("alpha", self.alpha, below=1)
        settings.number("eps", self.eps)
        settings.number("momentum", self.momentum)

    def slots(self, p: Array) -> Slots:
        return _zeros(p, square_avg=True, grad_avg=self.centered, momentum_buffer=self.momentum != 0)

    def rule(self, p: Array, g: Array, slots: Slots, lr: Array, step: Array) -> tuple[Array, Slots]:
        v = slots["square_avg"] = self.alpha * slots["square_avg"] + (1 - self.alpha) * g * g
        if self.centered:
            mean = slots["grad_avg"] = self.alpha * slots["grad_avg"] + (1 - self.alpha) * g
            v = np.maximum(v - mean * mean, 0)  # Rounding takes it below zero once the gradient is steady.
        b = g / (np.sqrt(v) + self.eps)
        if self.momentum != 0:
            b = slots["momentum_buffer"] = self.momentum * slots["momentum_buffer"] + b
        return p - lr * b, slots


class Adagrad(Optimizer):
    """s += g²; p -= lr / (1 + step * lr_decay) * g / (sqrt(s) + eps)."""

    lr: Array | settings.Schedule = 1e-2
    _: dataclasses.KW_ONLY
    lr_decay: float = 0.0
    initial_accumulator_value: float = 0.0
    eps: float = 1e-10

    decouples_decay = False

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in ("lr_decay", "initial_accumulator_value", "eps"):
            settings.number(name, getattr(self, name))

    def slots(self, p: Array) -> Slots:
        return {"sum": np.full(p.shape, self.initial_accumulator_value, p.dtype)}

    def rule(self, p: Array, g: Array, slots: Slots, lr: Array, step: Array) -> tuple[Array, Slots]:
        s, size = slots["sum"] + g * g, (lr / (1 + step * self.lr_decay)).astype(p.dtype)
        return p - size * g / (np.sqrt(s) + self.eps), {"sum": s}


class Adam(Optimizer):
    """m = β₁ m + (1 - β₁) g; v = β₂ v + (1 - β₂) g²; p -= lr * m / (1 - β₁ᵗ) / (sqrt(v / (1 - β₂ᵗ)) + eps).

    t counts from 1. With `amsgrad`, the greatest v so far is under the root.
    """

    lr: Array | settings.Schedule = 1e-3
    _: dataclasses.KW_ONLY
    betas: tuple[float, float] = (0.9, 0.999)
    eps: float = 1e-8
    amsgrad: bool = False

    decouples_decay = False

    def __post_init__(self) -> None:
        super().__post_init__()
        object.__setattr__(self, "betas", _betas(self.betas))
        settings.number("eps", self.eps)

    def slots(self, p: Array) -> Slots:
        return _zeros(p, exp_avg=True, exp_avg_sq=True, max_exp_avg_sq=self.amsgrad)

    def rule(self, p: Array, g: Array, slots: Slots, lr: Array, step: Array) -> tuple[Array, Slots]:
        first, second = self.betas
        m = slots["exp_avg"] = first * slots["exp_avg"] + (1 - first) * g
        v = slots["exp_avg_sq"] = second * slots["exp_avg_sq"] + (1 - second) * g * g
        if self.amsgrad:
            v = slots["max_exp_avg_sq"] = np.maximum(slots["max_exp_avg_sq"], v)
        t = step.astype(np.float64) + 1  # In float32, 1 - 0.999**t would lose three of its seven digits.
        size, correction = (lr / (1 - first**t)).astype(p.dtype), (1 / np.sqrt(1 - second**t)).astype(p.dtype)
        return p - size * m / (np.sqrt(v) * correction + self.eps), slots


class AdamW(Adam):
    """Adam, with a weight decay that shrinks the parameter and does not pass through the moments."""

    _: dataclasses.KW_ONLY
    weight_decay: float = 1e-2

    decouples_decay = True


class Lion(Optimizer):
    """p -= lr * sign(β₁ m + (1 - β₁) g); then m = β₂ m + (1 - β₂) g."""

    lr: Array | settings.Schedule = 1e-4
    _: dataclasses.KW_ONLY
    betas: tuple[float, float] = (0.9, 0.99)

    def __post_init__(self) -> None:
        super().__post_init__()
        object.__setattr__(self, "betas", _betas(self.betas))

    def slots(self, p: Array) -> Slots:
        return _zeros(p, exp_avg=True)

    def rule(self, p: Array, g: Array, slots: Slots, lr: Array, step: Array) -> tuple[Array, Slots]:
        (first, second), m = self.betas, slots["exp_avg"]
        return p - lr * np.sign(first * m + (1 - first) * g), {"exp_avg": second * m + (1 - second) * g}

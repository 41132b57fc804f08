"""What a policy's scores stand for."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

import fusile as fs
from fusile.models.agents.agent import of_actions
from fusile.nn.activations import log_softmax
from fusile.nn.errors import bad_value
from fusile.nn.module import Array


class Categorical(NamedTuple):
    """One integer, with the probabilities softmax(logits)."""

    logits: Array

    def best(self) -> Array:
        return np.argmax(self.logits, axis=-1)

    def draw(self, key: Array) -> Array:
        return fs.random.categorical(key, self.logits)

    def log_probability(self, actions: Array) -> Array:
        return of_actions(log_softmax(self.logits), actions)

    def entropy(self) -> Array:
        logs = log_softmax(self.logits)
        # An action that a logit of -inf rules out adds none.
        return -(np.exp(logs) * np.where(logs > -np.inf, logs, 0)).sum(-1)


class Independent(NamedTuple):
    """A vector of integers, each of which is chosen on its own."""

    parts: list[Categorical]

    def best(self) -> Array:
        return np.stack([part.best() for part in self.parts], -1)

    def draw(self, key: Array) -> Array:
        return np.stack([part.draw(own) for part, own in zip(self.parts, fs.random.split(key, len(self.parts)))], -1)

    def log_probability(self, actions: Array) -> Array:
        _require_shape(actions, (*self.parts[0].logits.shape[:-1], len(self.parts)))
        return sum(part.log_probability(actions[..., place]) for place, part in enumerate(self.parts))

    def entropy(self) -> Array:
        return sum(part.entropy() for part in self.parts)


class Gaussian(NamedTuple):
    """A vector of normal numbers, with the deviations exp(log_std)."""

    mean: Array
    log_std: Array

    def best(self) -> Array:
        return self.mean

    def draw(self, key: Array) -> Array:
        return self.mean + np.exp(self.log_std) * fs.random.normal(key, self.mean.shape, self.mean.dtype)

    def log_probability(self, actions: Array) -> Array:
        _require_shape(actions, self.mean.shape)
        z = (actions.astype(self.mean.dtype) - self.mean) * np.exp(-self.log_std)
        return -(z * z / 2 + self.log_std + math.log(2 * math.pi) / 2).sum(-1)

    def entropy(self) -> Array:
        return (self.log_std + math.log(2 * math.pi * math.e) / 2).sum()


def _require_shape(actions: Array, shape: tuple[int, ...]) -> None:
    if actions.shape != shape:
        raise bad_value(f"The policy gives actions of shape {shape}, but learns from {actions.shape}.")

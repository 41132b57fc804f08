"""What all agents share."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, ClassVar, Self

import numpy as np

import fusile as fs
from fusile.models.agents.transitions import Transitions, as_rows
from fusile.nn.checks import real
from fusile.nn.errors import bad_type, bad_value
from fusile.nn.module import Array, Module
from fusile.nn.paths import replace

Rate = float | Callable[[Array], Array]
"""A number from 0 to 1, or a schedule: a function of the number of transitions that the agent has learned from."""


class Agent(Module):
    """A learner as an immutable value. A subclass defines `scores` and `update`, and `explore` to act with a key."""

    looks_ahead: ClassVar[bool] = False
    """Whether `update` needs `next_action`."""

    def scores(self, observations: Array) -> Array:
        """(..., actions): how good each action looks, as a value or a logit."""
        raise _undefined(self, "scores(self, observations)")

    def explore(self, scores: Array, key: Array) -> Array:
        """Actions to learn from. By default, they have the probabilities softmax(scores)."""
        return fs.random.categorical(key, scores)

    def act(self, observations: Array, key: Array | None = None) -> Array:
        """An action for each observation: one that explores with a key, and the best that is known with none."""
        scores = self.scores(observations)
        return np.argmax(scores, axis=-1) if key is None else self.explore(scores, key)

    def update(self, transitions: Transitions, key: Array | None = None) -> Self:
        """The agent after it has learned from these transitions."""
        raise _undefined(self, "update(self, transitions, key=None)")

    def is_due(self, steps: int, episodes: int) -> bool:
        """Whether to update now: since the last time, each environment took `steps` and ended `episodes` or more."""
        return True

    def __call__(self, observations: Array, key: Array | None = None) -> Array:
        return self.act(observations, key)


class Incremental(Agent):
    """An agent that learns from one transition after another, and counts them in `steps`."""

    steps: Array

    def _learned(self, transition: Transitions) -> Self:
        """The agent after one transition, or unchanged if that is not valid."""
        raise NotImplementedError

    def update(self, transitions: Transitions, key: Array | None = None) -> Self:
        """The agent after each of the transitions in turn. They may have any axes, or none."""
        rows = as_rows(transitions)
        if transitions.action.shape != transitions.reward.shape:
            shapes = f"{transitions.action.shape}, but `reward` has {transitions.reward.shape}"
            raise bad_value(f"`action` has the shape {shapes}.", "give one reward for each action.")
        if transitions.reward.ndim == 0:
            return _learn(self, transitions)[0]
        return fs.scan(_learn, self, rows)[0]


def _learn(agent: Any, transition: Transitions) -> tuple[Any, None]:
    return replace(agent._learned(transition), steps=np.asarray(agent.steps + transition.valid)), None


def _undefined(agent: Agent, method: str) -> Exception:
    return bad_type(f"{type(agent).__name__} is not a whole agent.", f"define `{method}`.")


def rate(name: str, value: Rate) -> Rate:
    return value if callable(value) else real(name, value, 0, 1)


def rate_at(value: Rate, steps: Array) -> Array:
    return value(steps) if callable(value) else value


def epsilon_greedy(values: Array, epsilon: Array, key: Array) -> Array:
    """Any index of the last axis with the probability `epsilon`, and else of the greatest value. Ties are drawn."""
    coin, draw = fs.random.split(key)
    explores = fs.random.bernoulli(coin, epsilon, (*values.shape[:-1], 1))
    return fs.random.categorical(draw, np.where(explores | (values == values.max(-1, keepdims=True)), 0, -np.inf))


def checked_indices(what: str, indices: Array, count: int) -> Array:
    """NumPy would take a negative index from the end, and a boolean for a mask."""
    indices = np.asarray(indices)
    if indices.dtype.kind not in "iu":
        raise bad_type(f"Each {what} must be an integer, but they have the dtype {indices.dtype}.")
    message = f"The {what} {{}} is out of range: the agent has {count}, numbered from 0."
    fs.require((indices >= 0) & (indices < count), message, indices)
    return indices


def of_actions(scores: Array, actions: Array) -> Array:
    """scores[..., action], for `scores` of shape (..., actions)."""
    if np.shape(actions) != scores.shape[:-1]:
        raise bad_value(
            f"The actions have the shape {np.shape(actions)}, but there are scores for {scores.shape[:-1]}."
        )
    count = scores.shape[-1]
    # A mask fuses with the network, and so does its gradient, which for a gather would be a scatter.
    return np.where(checked_indices("action", actions, count)[..., None] == np.arange(count), scores, 0).sum(-1)


def added(table: Array, index: Any, change: Array) -> Array:
    """A copy of `table` with `change` added at `index`."""
    table = table.copy()
    table[index] += change
    return table

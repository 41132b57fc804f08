"""What an agent learns from, and the returns that follow from it."""

from __future__ import annotations

import dataclasses
import math
from typing import Any

import numpy as np

import fusile as fs
from fusile.nn.errors import bad_type, bad_value
from fusile.nn.floats import as_array, widened
from fusile.nn.module import Array


@dataclasses.dataclass(frozen=True, eq=False)
class Transitions:
    """Steps of an environment. Each array starts with the axes of `reward`, which for a rollout are (steps, envs).

    `next_observation` is what the action led to, even where an episode ended: never the start of the next episode.
    `terminated` says that nothing follows it, and `truncated` that the episode was only cut short. A step that is not
    `valid`, such as one that a vector environment spends on a reset, teaches nothing. Only SARSA reads `next_action`.
    An observation may be a dict of arrays.
    """

    observation: Array
    action: Array
    reward: Array
    next_observation: Array
    terminated: Array = False
    truncated: Array = False
    valid: Array = True
    next_action: Array | None = None

    def __post_init__(self) -> None:
        axes = np.shape(self.reward)
        for name, value in list(vars(self).items()):
            if name in ("terminated", "truncated", "valid"):
                value = _starting_with((), name, value)
                value = np.full(axes, value, bool) if value.ndim == 0 else value.astype(bool, copy=False)
                if value.shape != axes:
                    raise bad_value(f"`{name}` has the shape {value.shape}, but `reward` has {axes}.")
            elif value is not None or name != "next_action":
                value = _starting_with(axes, name, value)
            object.__setattr__(self, name, value)
        if (after := shapes_of(self.next_observation)) != (before := shapes_of(self.observation)):
            raise bad_value(f"`next_observation` has the shape {after}, but `observation` has {before}.")


def _starting_with(axes: tuple[int, ...], name: str, value: Any) -> Any:
    if isinstance(value, dict) and name.endswith("observation"):
        return {own: _starting_with(axes, name, part) for own, part in value.items()}
    # A loop makes these on every step, so the common case is quick.
    array = value if type(value) is np.ndarray and value.dtype.kind in "biuf" else as_array(name, value)
    if array.shape[: len(axes)] != axes:
        raise bad_value(f"`{name}` has the shape {array.shape}, but `reward` has {axes}.")
    return array


def shapes_of(observations: Any, start: int = 0) -> Any:
    """From the axis `start` on: a shape, or a dict of them."""
    if isinstance(observations, dict):
        return {name: shapes_of(part, start) for name, part in observations.items()}
    return observations.shape[start:]


def as_rows(transitions: Transitions) -> Transitions:
    """The transitions along one axis, in the order of time."""
    if not isinstance(transitions, Transitions):
        raise bad_type(f"`transitions` is a {type(transitions).__name__}.", "pass a fusile.models.Transitions.")
    fs.require(np.isfinite(transitions.reward), "A reward is NaN or infinite.")
    axes = transitions.reward.shape
    return fs.tree.map(lambda x: x.reshape((math.prod(axes), *x.shape[len(axes) :])), transitions)


def bootstrapped(transitions: Transitions, next_values: Array, gamma: float) -> Array:
    """r + gamma V(s'), or r alone where the episode terminated. One that was truncated would have gone on."""
    return transitions.reward.astype(next_values.dtype) + gamma * np.where(transitions.terminated, 0, next_values)


def generalized_advantages(
    transitions: Transitions, values: Array, next_values: Array, *, gamma: float = 0.99, gae_lambda: float = 0.95
) -> Array:
    """A_t = d_t + gamma lambda A_(t+1) within an episode, for d_t = r_t + gamma V(s_(t+1)) - V(s_t).

    From "High-Dimensional Continuous Control Using Generalized Advantage Estimation". `values` and `next_values` are V
    of the observations and of the next ones. They and the result have the rewards' shape, with time first. With a
    `gae_lambda` of 1, A + V is the discounted return.
    """
    axes = transitions.reward.shape
    if not axes:
        raise bad_value("The transitions have no axis of time.", "stack them, so that `reward` is (steps, envs).")
    for name, array in (("values", values), ("next_values", next_values)):
        if np.shape(array) != axes:
            raise bad_value(f"`{name}` has the shape {np.shape(array)}, but the rewards have {axes}.")
    errors = bootstrapped(transitions, widened(next_values)[0], gamma) - values
    decays = np.where(transitions.terminated | transitions.truncated, 0, gamma * gae_lambda).astype(errors.dtype)
    return fs.scan(_step_back, np.zeros(axes[1:], errors.dtype), (errors, decays), reverse=True)[1]


def _step_back(later: Array, step: tuple[Array, Array]) -> tuple[Array, Array]:
    error, decay = step
    advantage = error + decay * later
    return advantage, advantage

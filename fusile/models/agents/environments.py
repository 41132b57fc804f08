"""Gymnasium's single and vector environments as one batch. Only their interface is used, and never the package."""

from __future__ import annotations

from typing import Any

import numpy as np

import fusile as fs
from fusile.models.agents.agent import Agent
from fusile.models.agents.transitions import Transitions
from fusile.nn.errors import bad_type, bad_value
from fusile.nn.module import Array


class Environments:
    """`count` environments that start again when they end. `observations` has a row for each."""

    observations: Array

    def __init__(self, env: Any) -> None:
        if not all(callable(getattr(env, name, None)) for name in ("reset", "step")) or isinstance(env, type):
            raise bad_type(f"`env` is {env!r}.", "pass an environment, such as gymnasium.make('CartPole-v1').")
        self._env, self._is_vector = env, hasattr(env, "num_envs")
        self.count = env.num_envs if self._is_vector else 1
        prefix = "single_" if self._is_vector else ""
        self._actions: Any = getattr(env, f"{prefix}action_space", None)
        self._first_state = _first(getattr(env, f"{prefix}observation_space", None))
        mode = getattr(env, "metadata", {}).get("autoreset_mode", "NextStep")
        self._autoreset = getattr(mode, "value", mode)
        self._resetting = np.zeros(self.count, bool)

    def reset(self, key: Array) -> None:
        self.observations = self._observed(self._env.reset(seed=int(fs.random.bits(key)))[0])
        self._resetting = np.zeros(self.count, bool)

    def require_fit(self, agent: Agent) -> None:
        """An agent with too few actions would never try the others."""
        space = self._actions
        if space is None:
            return
        if not (hasattr(space, "low") or _is_discrete(space)):
            raise bad_type(f"The action space is {space}.", "wrap the environment so that it is Discrete or a Box.")
        with fs.eager():
            scores, actions = agent.scores(self.observations), agent.act(self.observations)
        if hasattr(space, "low") != (actions.dtype.kind == "f"):
            cause = f"The action space is {space}, but this {type(agent).__name__} gives actions of {actions.dtype}."
            raise bad_value(cause, "a Box, and only a Box, takes REINFORCE, A2C or PPO with a `log_std`.")
        needed = (self.count, int(np.prod(space.shape) if hasattr(space, "low") else space.n))
        if scores.shape != needed:
            raise bad_value(
                f"The action space {space} needs scores of shape {needed}, but the agent gives {scores.shape}."
            )

    def step(self, actions: Array) -> Transitions:
        """Transitions of shape (count,). They hold the actions as they were drawn, before any clipping."""
        before, valid, taken = self.observations, ~self._resetting, self._within_space(actions)
        result = self._env.step(taken if self._is_vector else taken[0].item() if taken.ndim == 1 else taken[0])
        if len(result) != 5:
            cause = f"The environment's `step` gave {len(result)} values."
            raise bad_value(cause, "return (observation, reward, terminated, truncated, info), as Gymnasium does.")
        reached, reward, terminated, truncated, info = result
        self.observations = reached = self._observed(reached)
        reward = np.array(reward, np.float64).reshape(self.count)
        terminated, truncated = (np.array(flag, bool).reshape(self.count) for flag in (terminated, truncated))
        ended = terminated | truncated
        if not self._is_vector:
            if ended[0]:
                self.observations = self._observed(self._env.reset()[0])
        elif self._autoreset == "NextStep":
            self._resetting = ended
        elif self._autoreset == "SameStep":
            reached = reached.copy()
            for row in np.flatnonzero(ended):
                reached[row] = np.asarray(info["final_obs"][row]) - self._first_state
        elif ended.any():
            self.observations = self._observed(self._env.reset(options={"reset_mask": ended})[0])
        return Transitions(before, actions, reward, reached, terminated, truncated, valid)

    def _within_space(self, actions: Array) -> Array:
        space = self._actions
        if hasattr(space, "low"):
            return np.clip(actions.reshape(self.count, *space.shape), space.low, space.high).astype(space.dtype)
        return actions + _first(space)

    def _observed(self, observations: Any) -> Array:
        """A copy, since an environment may write its next observation into the same array."""
        is_split = self._is_vector and isinstance(observations, tuple)
        try:
            array = np.stack(observations, axis=1) if is_split else np.array(observations)
        except ValueError:
            array = np.array(None)
        if array.dtype.kind not in "biuf":
            cause = f"An observation is a {type(observations).__name__} that does not make one array of numbers."
            raise bad_type(cause, "wrap the environment in gymnasium.wrappers.FlattenObservation.")
        array = array - self._first_state if self._first_state else array
        return array if self._is_vector else array[None]


def _is_discrete(space: Any) -> bool:
    return hasattr(space, "n") and not getattr(space, "shape", ())


def _first(space: Any) -> int:
    """The number from which a Discrete space counts. Agents count from 0."""
    return int(getattr(space, "start", 0)) if _is_discrete(space) else 0

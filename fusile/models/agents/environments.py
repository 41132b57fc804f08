"""Gymnasium's single and vector environments as one batch. Only their interface is used, and never the package."""

from __future__ import annotations

from typing import Any

import numpy as np

import fusile as fs
from fusile.models.agents.agent import Agent
from fusile.models.agents.spaces import Actions, observed
from fusile.models.agents.transitions import Transitions
from fusile.nn.errors import bad_type, bad_value
from fusile.nn.module import Array


class Environments:
    """`count` environments that start again when they end. `observations` has a row for each."""

    observations: Any

    def __init__(self, env: Any) -> None:
        if not all(callable(getattr(env, name, None)) for name in ("reset", "step")) or isinstance(env, type):
            raise bad_type(f"`env` is {env!r}.", "pass an environment, such as gymnasium.make('CartPole-v1').")
        self._env, self._is_vector = env, hasattr(env, "num_envs")
        self.count = env.num_envs if self._is_vector else 1
        prefix = "single_" if self._is_vector else ""
        actions, self._space = (getattr(env, f"{prefix}{kind}_space", None) for kind in ("action", "observation"))
        self._actions = None if actions is None else Actions(actions)
        mode = getattr(env, "metadata", {}).get("autoreset_mode", "NextStep")
        self._autoreset = getattr(mode, "value", mode)
        self._resetting = np.zeros(self.count, bool)

    def reset(self, key: Array) -> None:
        self.observations = self._observed(self._env.reset(seed=int(fs.random.bits(key)))[0])
        self._resetting = np.zeros(self.count, bool)

    def require_fit(self, agent: Agent) -> None:
        if self._actions is not None:
            with fs.eager():
                scores, actions = agent.scores(self.observations), agent.act(self.observations)
            self._actions.require_fit(agent, scores, actions, self.count)

    def step(self, actions: Array) -> Transitions:
        """Transitions of shape (count,). They hold the actions as they were drawn, before any clipping."""
        before, valid, result = self.observations, ~self._resetting, self._env.step(self._taken(actions))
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
            reached = fs.tree.map(np.copy, reached)
            for row in np.flatnonzero(ended):
                last = observed(self._space, info["final_obs"][row], False)
                for rows, own in zip(fs.tree.leaves(reached), fs.tree.leaves(last)):
                    rows[row] = own[0]
        elif ended.any():
            self.observations = self._observed(self._env.reset(options={"reset_mask": ended})[0])
        return Transitions(before, actions, reward, reached, terminated, truncated, valid)

    def _taken(self, actions: Array) -> Any:
        if self._actions is not None:
            return self._actions.taken(actions, self._is_vector)
        return actions if self._is_vector else actions[0].item() if actions.ndim == 1 else actions[0]

    def _observed(self, observations: Any) -> Any:
        """A copy, since an environment may write its next observation into the same array."""
        return observed(self._space, observations, self._is_vector)

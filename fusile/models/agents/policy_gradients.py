"""Agents that climb the gradient of their policy's return."""

from __future__ import annotations

from typing import Any, Self, Unpack

import numpy as np

import fusile as fs
from fusile.models.agents.actor_critic import Batch, Options, PolicyGradient
from fusile.models.agents.transitions import Transitions
from fusile.nn.checks import layer_error, whole
from fusile.nn.module import Array
from fusile.nn.options import function_for, positive
from fusile.nn.paths import replace


class REINFORCE(PolicyGradient):
    """Climbs mean((G - b(s)) log pi(a | s)) after every `episodes` whole episodes, for their discounted returns G.

    The baseline b is the network `value`, which learns G, or with none the mean G of the last update. It also stands
    for the rest of an episode that was truncated, or that is under way after `rollout` steps. From "Simple Statistical
    Gradient-Following Algorithms for Connectionist Reinforcement Learning". The rest is as for `A2C`.
    """

    buffers = (*PolicyGradient.buffers, "mean_return")
    episodes: int
    mean_return: Array

    def __init__(
        self,
        policy: Any,
        value: Any = None,
        *,
        optimizer: Any = None,
        episodes: int = 1,
        rollout: int = 10_000,
        normalize: bool = False,
        **options: Unpack[Options],
    ) -> None:
        value = None if value is None else function_for("value", value)
        optimizer = fs.optim.Adam(3e-3) if optimizer is None else optimizer
        super().__init__(policy, value, optimizer, rollout, 1.0, normalize, **options)
        self.episodes, self.mean_return = whole("episodes", episodes), np.zeros((), np.float32)

    def _values(self, features: Any) -> Array:
        if self.value is None:
            return np.broadcast_to(self.mean_return, fs.tree.leaves(features)[0].shape[:1])
        return super()._values(features)

    def is_due(self, steps: int, episodes: int) -> bool:
        return steps >= self.rollout or episodes >= self.episodes

    @fs.jit
    def update(self, transitions: Transitions, key: Array | None = None) -> Self:
        """The agent after one step on a rollout of its own, whose rewards are (steps,) or (steps, envs)."""
        batch = self._batch(transitions)
        return replace(self._stepped(batch), mean_return=np.asarray(batch.mean(batch.returns), np.float32))


class A2C(PolicyGradient):
    """Climbs mean(A log pi(a | s) - value_weight (V(s) - G)^2 + entropy_weight H(pi(s))) after each `rollout` steps.

    G is the return to the end of the rollout, and V from there on; A = G - V(s). A `gae_lambda` below 1 gives
    `generalized_advantages`. The synchronous form of "Asynchronous Methods for Deep Reinforcement Learning".

    `policy` gives (batch, actions) logits. With `choices`, such as (3, 2), an action is a vector of integers, and it
    gives the logits of each in turn. With `log_std`, which trains too, it gives the means of a Gaussian over vectors.
    `value` gives (batch, 1) or (batch,). Both read the output of `torso`, if there is one. The other options are
    `gamma` (0.99), `value_weight` (0.5) and `entropy_weight` (0).
    """

    def __init__(
        self,
        policy: Any,
        value: Any,
        *,
        optimizer: Any = None,
        rollout: int = 5,
        gae_lambda: float = 1.0,
        normalize: bool = False,
        **options: Unpack[Options],
    ) -> None:
        optimizer = fs.optim.Clipped(fs.optim.RMSProp(7e-4, eps=1e-5), 0.5) if optimizer is None else optimizer
        super().__init__(policy, function_for("value", value), optimizer, rollout, gae_lambda, normalize, **options)

    @fs.jit
    def update(self, transitions: Transitions, key: Array | None = None) -> Self:
        """The agent after one step on a rollout of its own, whose rewards are (steps,) or (steps, envs)."""
        return self._stepped(self._batch(transitions))


class PPO(PolicyGradient):
    """As `A2C`, but climbs min(p A, clip(p, 1 - clip, 1 + clip) A), for p = pi(a | s) / pi_old(a | s).

    It goes over each rollout `epochs` times, in `minibatches` shuffled parts, within which `normalize` gives the
    advantages the mean 0 and the deviation 1. From "Proximal Policy Optimization Algorithms".
    """

    clip: float
    epochs: int
    minibatches: int

    def __init__(
        self,
        policy: Any,
        value: Any,
        *,
        optimizer: Any = None,
        rollout: int = 512,
        epochs: int = 10,
        minibatches: int = 8,
        clip: float = 0.2,
        gae_lambda: float = 0.95,
        normalize: bool = True,
        **options: Unpack[Options],
    ) -> None:
        optimizer = fs.optim.Clipped(fs.optim.Adam(3e-4, eps=1e-5), 0.5) if optimizer is None else optimizer
        super().__init__(policy, function_for("value", value), optimizer, rollout, gae_lambda, normalize, **options)
        self.clip = positive("clip", clip)
        self.epochs, self.minibatches = whole("epochs", epochs), whole("minibatches", minibatches)

    def _gain(self, log_probability: Array, batch: Batch) -> Array:
        ratio = np.exp(log_probability - batch.log_probability)
        return np.minimum(ratio * batch.advantage, np.clip(ratio, 1 - self.clip, 1 + self.clip) * batch.advantage)

    @fs.jit
    def update(self, transitions: Transitions, key: Array | None = None) -> Self:
        """The agent after all epochs on a rollout of its own, whose rewards are (steps,) or (steps, envs)."""
        if key is None:
            raise layer_error(self, "shuffles its rollouts.", "pass a key to `update`.")
        batch = self._batch(transitions)
        rows = len(batch.valid)
        if rows < self.minibatches:
            cause = f"cannot split {rows} transitions into {self.minibatches} `minibatches`."
            raise layer_error(self, cause, "use fewer, or a longer `rollout`.")
        size = -(-rows // self.minibatches)
        orders = fs.vmap(lambda key: fs.random.permutation(key, rows))(fs.random.split(key, self.epochs))
        # Rows are dealt out in turn, so that where they do not divide, no minibatch is more than one short.
        dealt = np.pad(orders, ((0, 0), (0, size * self.minibatches - rows)), constant_values=-1)
        dealt = dealt.reshape(self.epochs, size, self.minibatches).transpose(0, 2, 1)

        def step(agent: Self, chosen: Array) -> tuple[Self, None]:
            part = fs.tree.map(lambda x: x[chosen], batch)
            return agent._stepped(part._replace(valid=part.valid & (chosen >= 0))), None

        return fs.scan(step, self, dealt.reshape(self.epochs * self.minibatches, size))[0]

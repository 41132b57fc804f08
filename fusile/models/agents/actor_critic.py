"""What the policy-gradient agents share: a policy, a value network, advantages, and a step on their loss."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any, ClassVar, NamedTuple, Self, TypedDict

import numpy as np

import fusile as fs
from fusile.models.agents import networks
from fusile.models.agents.agent import Agent
from fusile.models.agents.distributions import Categorical, Gaussian, Independent
from fusile.models.agents.observations import passed
from fusile.models.agents.transitions import Transitions, as_rows, generalized_advantages
from fusile.models.widths import Side, is_dense, require_width, width
from fusile.nn.checks import layer_error, real, whole
from fusile.nn.errors import bad_value
from fusile.nn.floats import widened
from fusile.nn.module import Array
from fusile.nn.options import function_for, sizes_of
from fusile.nn.paths import replace


class Batch(NamedTuple):
    """Rows of a rollout, with what the agent made of them before its update."""

    observation: Array
    action: Array
    valid: Array
    log_probability: Array
    advantage: Array
    returns: Array

    def mean(self, x: Array, ddof: int = 0) -> Array:
        return np.where(self.valid, x, 0).sum() / np.maximum(self.valid.sum() - ddof, 1).astype(x.dtype)


class Options(TypedDict, total=False):
    """Those that all of these agents take, with the same defaults."""

    gamma: float
    value_weight: float
    entropy_weight: float
    torso: Any
    choices: Sequence[int] | None
    log_std: Any


class PolicyGradient(Agent):
    """Minimises mean(-gain + value_weight (V(s) - G)^2 - entropy_weight H(pi(s))), for advantages A and G = A + V(s).

    The networks and the `Options` are described in `A2C`.
    """

    buffers: ClassVar[tuple[str, ...]] = ("optimizer", "optimizer_state")
    torso: Any
    policy: Any
    value: Any
    choices: tuple[int, ...] | None
    log_std: Array | None
    optimizer: Any
    optimizer_state: Any
    rollout: int
    gamma: float
    gae_lambda: float
    value_weight: float
    entropy_weight: float
    normalize: bool

    def __init__(
        self,
        policy: Any,
        value: Any,
        optimizer: Any,
        rollout: int,
        gae_lambda: float,
        normalize: bool,
        *,
        gamma: float = 0.99,
        value_weight: float = 0.5,
        entropy_weight: float = 0.0,
        torso: Any = None,
        choices: Sequence[int] | None = None,
        log_std: Any = None,
    ) -> None:
        self.torso = None if torso is None else function_for("torso", torso)
        self.policy, self.value = function_for("policy", policy), value
        self.choices = None if choices is None else sizes_of("choices", np.ravel(choices).tolist())
        if self.choices == () or self.choices and log_std is not None:
            raise bad_value("`choices` must list one count or more, and cannot go with a `log_std`.")
        self.log_std = None if log_std is None else np.array(widened(log_std, "log_std")[0], np.float32)
        if self.log_std is not None and self.log_std.ndim != 1:
            raise bad_value(f"`log_std` must have the shape (actions,), but has {self.log_std.shape}.")
        self._require_widths()
        self.optimizer, self.optimizer_state = optimizer, networks.first_state(optimizer, self._networks())
        self.rollout, self.normalize = whole("rollout", rollout), bool(normalize)
        self.gamma, self.gae_lambda = real("gamma", gamma, 0, 1), real("gae_lambda", gae_lambda, 0, 1)
        self.value_weight = real("value_weight", value_weight)
        self.entropy_weight = real("entropy_weight", entropy_weight)

    def _require_widths(self) -> None:
        require_width("To give one number for each row, the agent", "value", self.value, "outputs", 1)
        if self.log_std is not None or self.choices is not None:
            cause, count = self._outputs()
            require_width(f"A {cause}", "policy", self.policy, "outputs", count)
        side: Side = "inputs" if self.torso is None else "outputs"
        name, first = ("policy", self.policy) if self.torso is None else ("torso", self.torso)
        for own, reader in (("policy", self.policy), ("value", self.value)):
            if is_dense(reader, "inputs") == is_dense(first, side):
                features = width(first, side)
                require_width(f"A `{name}` with {features} {side}", own, reader, "inputs", features)

    def _outputs(self) -> tuple[str, int]:
        """The option that sets the number of the policy's outputs, and that number."""
        if self.log_std is not None:
            return f"`log_std` of {len(self.log_std)}", len(self.log_std)
        return f"`choices` of {self.choices}", sum(self.choices or ())

    def _networks(self) -> dict[str, Any]:
        return {"torso": self.torso, "policy": self.policy, "value": self.value, "log_std": self.log_std}

    def _features(self, observations: Array) -> Array:
        return observations if self.torso is None else passed(self.torso, observations)

    def _distribution(self, scores: Array) -> Categorical | Independent | Gaussian:
        if self.log_std is None and self.choices is None:
            return Categorical(scores)
        cause, count = self._outputs()
        if scores.shape[-1:] != (count,):
            raise layer_error(self, f"has a {cause}, but its `policy` gives the shape {scores.shape}.")
        if self.choices is None:
            return Gaussian(scores, self.log_std)
        ends = itertools.accumulate(self.choices)
        return Independent([Categorical(scores[..., end - size : end]) for size, end in zip(self.choices, ends)])

    def _values(self, features: Any) -> Array:
        values, rows = widened(passed(self.value, features))[0], len(fs.tree.leaves(features)[0])
        if values.shape != (rows, 1) and values.shape != (rows,):
            raise layer_error(self, f"needs one number for each of {rows} rows from `value`, but got {values.shape}.")
        return values.reshape(rows)

    def _scores(self, features: Any) -> Array:
        return widened(passed(self.policy, features))[0]

    def scores(self, observations: Array) -> Array:
        return self._scores(self._features(observations))

    def act(self, observations: Array, key: Array | None = None) -> Array:
        policy = self._distribution(self.scores(observations))
        return policy.best() if key is None else policy.draw(key)

    def is_due(self, steps: int, episodes: int) -> bool:
        return steps >= self.rollout

    def _judged(self, observations: Array, actions: Array) -> tuple[Array, Array, Array]:
        """log pi(a | s), the entropy of pi(s), and V(s)."""
        features = self._features(observations)
        policy = self._distribution(self._scores(features))
        return policy.log_probability(actions), policy.entropy(), self._values(features)

    def _batch(self, transitions: Transitions) -> Batch:
        rows = as_rows(transitions)
        log_probability, _, values = self._judged(rows.observation, rows.action)
        later, axes = self._values(self._features(rows.next_observation)), transitions.reward.shape
        advantage = generalized_advantages(
            transitions, values.reshape(axes), later.reshape(axes), gamma=self.gamma, gae_lambda=self.gae_lambda
        ).reshape(values.shape)
        return Batch(rows.observation, rows.action, rows.valid, log_probability, advantage, advantage + values)

    def _gain(self, log_probability: Array, batch: Batch) -> Array:
        return batch.advantage * log_probability

    def _stepped(self, batch: Batch) -> Self:
        if self.normalize:
            centred = batch.advantage - batch.mean(batch.advantage)
            batch = batch._replace(advantage=centred / (np.sqrt(batch.mean(centred**2, ddof=1)) + 1e-8))

        def loss(trained: dict[str, Any]) -> Array:
            log_probability, entropy, values = replace(self, **trained)._judged(batch.observation, batch.action)
            penalty = self.value_weight * (values - batch.returns) ** 2 - self.entropy_weight * entropy
            return batch.mean(penalty - self._gain(log_probability, batch))

        trained, state = networks.improved(loss, self._networks(), self.optimizer, self.optimizer_state)
        return replace(self, **trained, optimizer_state=state)

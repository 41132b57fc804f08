"""Deep Q-learning."""

from __future__ import annotations

from typing import Any, Self

import numpy as np

import fusile as fs
from fusile.models.agents import networks
from fusile.models.agents.agent import Agent, Rate, checked_indices, epsilon_greedy, of_actions, rate, rate_at
from fusile.models.agents.observations import passed
from fusile.models.agents.replay import Replay
from fusile.models.agents.transitions import Transitions, as_rows, bootstrapped, shapes_of
from fusile.models.widths import require_width
from fusile.nn.checks import layer_error, real, whole
from fusile.nn.losses import huber
from fusile.nn.module import Array
from fusile.nn.options import function_for
from fusile.nn.paths import replace
from fusile.nn.training.programs import copied


class DQN(Agent):
    """Minimises huber(Q(s, a), r + gamma max Q'(s', .)) on batches from a replay of the last `capacity` transitions.

    `network` is Q, from (batch, *observation_shape) to (batch, actions). For observations that are dicts, the shape is
    a dict too. `target` is Q', a copy that is renewed every `target_period` transitions. From "Human-level Control
    through Deep Reinforcement Learning". With `double`, Q picks the next action and Q' values it, as in "Deep
    Reinforcement Learning with Double Q-learning".

    An update follows each `rollout` steps. Once there have been `warmup` transitions, it takes a gradient step for
    every `gradient_period` new ones, so the agent learns alike in any number of environments.
    """

    buffers = ("target", "replay", "optimizer", "optimizer_state", "epsilon")
    network: Any
    target: Any
    replay: Replay
    optimizer: Any
    optimizer_state: Any
    gamma: float
    epsilon: Rate
    batch_size: int
    rollout: int
    gradient_period: int
    target_period: int
    warmup: int
    double: bool

    def __init__(
        self,
        network: Any,
        observation_shape: int | tuple[int, ...] | dict[Any, Any],
        *,
        optimizer: Any = None,
        gamma: float = 0.99,
        epsilon: Rate | None = None,
        capacity: int = 100_000,
        batch_size: int = 64,
        rollout: int = 4,
        gradient_period: int = 2,
        target_period: int = 250,
        warmup: int = 1000,
        double: bool = False,
        observation_dtype: Any = np.float32,
    ) -> None:
        self.network, self.target = function_for("network", network), copied(network)
        self.replay = Replay(whole("capacity", capacity), observation_shape, observation_dtype)
        shape = shapes_of(self.replay.columns["observation"], 1)
        if isinstance(shape, tuple) and len(shape) == 1:
            require_width(f"An `observation_shape` of {observation_shape}", "network", network, "inputs", shape[0])
        self.optimizer = fs.optim.Clipped(fs.optim.Adam(1e-3), 10.0) if optimizer is None else optimizer
        self.optimizer_state = networks.first_state(self.optimizer, network)
        self.gamma = real("gamma", gamma, 0, 1)
        self.epsilon = fs.optim.linear_schedule(1.0, 10_000, end=0.05) if epsilon is None else rate("epsilon", epsilon)
        self.batch_size, self.rollout = whole("batch_size", batch_size), whole("rollout", rollout)
        self.gradient_period = whole("gradient_period", gradient_period)
        self.target_period, self.warmup = whole("target_period", target_period), whole("warmup", warmup, 0)
        self.double = bool(double)

    def scores(self, observations: Array) -> Array:
        return passed(self.network, observations)

    def explore(self, scores: Array, key: Array) -> Array:
        return epsilon_greedy(scores, rate_at(self.epsilon, self.replay.count), key)

    def is_due(self, steps: int, episodes: int) -> bool:
        return steps >= self.rollout

    def targets(self, batch: Transitions) -> Array:
        """What Q(s, a) is moved towards, for transitions along one axis."""
        later = passed(self.target, batch.next_observation)
        if self.double:
            return bootstrapped(batch, of_actions(later, self.act(batch.next_observation)), self.gamma)
        return bootstrapped(batch, later.max(-1), self.gamma)

    @fs.jit
    def update(self, transitions: Transitions, key: Array | None = None) -> Self:
        """The agent after it has stored the transitions, which may have any axes, and taken its gradient steps."""
        if key is None:
            raise layer_error(self, "draws its batches at random.", "pass a key to `update`.")
        rows = as_rows(transitions)
        replay = self.replay.added(rows)
        checked_indices("action", rows.action, self.scores(replay.at(slice(1)).observation).shape[-1])

        def step(number: Array, carry: tuple[Any, Any]) -> tuple[Any, Any]:
            network, state = carry
            batch = replay.sample(self.batch_size, fs.random.fold_in(key, number))
            targets = replace(self, network=network).targets(batch)

            def loss(network: Any) -> Array:
                return huber(of_actions(passed(network, batch.observation), batch.action), targets)

            return networks.improved(loss, network, self.optimizer, state)

        owed = replay.count // self.gradient_period - np.maximum(self.replay.count, self.warmup) // self.gradient_period
        network, state = fs.fori_loop(0, owed, step, (self.network, self.optimizer_state))
        is_stale = replay.count // self.target_period > self.replay.count // self.target_period
        target = fs.tree.map(lambda new, old: np.where(is_stale, new, old), network, self.target)
        return replace(self, network=network, target=target, replay=replay, optimizer_state=state)

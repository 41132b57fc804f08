"""Deep Q-learning."""

from __future__ import annotations

from typing import Any, Self

import numpy as np

import fusile as fs
from fusile.models.agents import networks
from fusile.models.agents.agent import Agent, Rate, checked_indices, epsilon_greedy, of_actions, rate, rate_at
from fusile.models.agents.replay import Replay
from fusile.models.agents.transitions import Transitions, as_rows, bootstrapped
from fusile.models.widths import require_width
from fusile.nn.checks import layer_error, real, whole
from fusile.nn.losses import huber
from fusile.nn.module import Array
from fusile.nn.options import sizes_of
from fusile.nn.paths import replace
from fusile.nn.training.programs import copied


class DQN(Agent):
    """Minimises huber(Q(s, a), r + gamma max Q'(s', .)) on batches from a replay of the last `capacity` transitions.

    `network` is Q, from (batch, *observation_shape) to (batch, actions). `target` is Q', a copy that is renewed every
    `target_period` transitions. An update follows each `rollout` steps, and takes `gradient_steps` once there have
    been `warmup` transitions. From "Human-level Control through Deep Reinforcement Learning". With `double`, Q picks
    the next action and Q' values it, as in "Deep Reinforcement Learning with Double Q-learning".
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
    gradient_steps: int
    target_period: int
    warmup: int
    double: bool

    def __init__(
        self,
        network: Any,
        observation_shape: int | tuple[int, ...],
        *,
        optimizer: Any = None,
        gamma: float = 0.99,
        epsilon: Rate | None = None,
        capacity: int = 100_000,
        batch_size: int = 64,
        rollout: int = 4,
        gradient_steps: int = 1,
        target_period: int = 250,
        warmup: int = 1000,
        double: bool = False,
        observation_dtype: Any = np.float32,
    ) -> None:
        self.network = networks.network("network", network)
        self.target = copied(network)
        shape = () if observation_shape == () else sizes_of("observation_shape", observation_shape)
        if len(shape) == 1:
            require_width(f"An `observation_shape` of {observation_shape}", "network", network, "inputs", shape[0])
        self.replay = Replay(whole("capacity", capacity), shape, observation_dtype)
        self.optimizer = fs.optim.Clipped(fs.optim.Adam(1e-3), 10.0) if optimizer is None else optimizer
        self.optimizer_state = networks.first_state(self.optimizer, network)
        self.gamma = real("gamma", gamma, 0, 1)
        self.epsilon = fs.optim.linear_schedule(1.0, 10_000, end=0.05) if epsilon is None else rate("epsilon", epsilon)
        self.batch_size, self.rollout = whole("batch_size", batch_size), whole("rollout", rollout)
        self.gradient_steps = whole("gradient_steps", gradient_steps)
        self.target_period, self.warmup = whole("target_period", target_period), whole("warmup", warmup, 0)
        self.double = bool(double)

    def scores(self, observations: Array) -> Array:
        return self.network(observations)

    def explore(self, scores: Array, key: Array) -> Array:
        return epsilon_greedy(scores, rate_at(self.epsilon, self.replay.count), key)

    def is_due(self, steps: int, episodes: int) -> bool:
        return steps >= self.rollout

    def targets(self, batch: Transitions) -> Array:
        """What Q(s, a) is moved towards, for transitions along one axis."""
        later = self.target(batch.next_observation)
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
        checked_indices("action", rows.action, self.scores(replay.columns["observation"][:1]).shape[-1])

        def step(number: Array, carry: tuple[Any, Any]) -> tuple[Any, Any]:
            network, state = carry
            batch = replay.sample(self.batch_size, fs.random.fold_in(key, number))
            targets = replace(self, network=network).targets(batch)

            def loss(network: Any) -> Array:
                return huber(of_actions(network(batch.observation), batch.action), targets)

            return networks.improved(loss, network, self.optimizer, state)

        steps = np.where(replay.count >= max(self.warmup, 1), self.gradient_steps, 0)
        network, state = fs.fori_loop(0, steps, step, (self.network, self.optimizer_state))
        is_stale = replay.count // self.target_period > self.replay.count // self.target_period
        target = fs.tree.map(lambda new, old: np.where(is_stale, new, old), network, self.target)
        return replace(self, network=network, target=target, replay=replay, optimizer_state=state)

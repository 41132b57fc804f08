"""Temporal-difference control with a table, from Sutton and Barto's "Reinforcement Learning: An Introduction"."""

from __future__ import annotations

from typing import Any, Self

import numpy as np

from fusile.models.agents.agent import Incremental, Rate, added, checked_indices, epsilon_greedy, rate, rate_at
from fusile.models.agents.observations import side_by_side
from fusile.models.agents.transitions import Transitions, bootstrapped, shapes_of
from fusile.nn.checks import layer_error, real, whole
from fusile.nn.module import Array
from fusile.nn.options import finite, sizes_of
from fusile.nn.paths import replace


class Tabular(Incremental):
    """Q(s, a) += step_size (r + gamma V(s') - Q(s, a)), with V(s') = 0 after a termination. It is epsilon-greedy.

    `values` is Q, of shape (states, actions). If `states` is a shape, it is (*states, actions), and an observation has
    an integer for each of those axes, in an array or in the arrays of a dict.
    """

    buffers = ("step_size", "epsilon")
    values: Array
    step_size: Rate
    gamma: float
    epsilon: Rate

    def __init__(
        self,
        states: int | tuple[int, ...],
        actions: int,
        *,
        step_size: Rate = 0.1,
        gamma: float = 0.99,
        epsilon: Rate = 0.1,
        initial: float = 0.0,
    ) -> None:
        self.steps = np.zeros((), np.int64)
        self.values = np.full((*sizes_of("states", states), whole("actions", actions)), finite("initial", initial))
        self.step_size, self.epsilon = rate("step_size", step_size), rate("epsilon", epsilon)
        self.gamma = real("gamma", gamma, 0, 1)

    def _index(self, observations: Array) -> tuple[Any, ...]:
        sizes = self.values.shape[:-1]
        if isinstance(observations, dict):
            observations = side_by_side(observations, len(sizes))
        elif len(sizes) == 1:
            return (checked_indices("state", observations, sizes[0]),)
        observations = np.asarray(observations)
        if observations.shape[-1:] != (len(sizes),):
            raise layer_error(self, f"takes {len(sizes)} integers for a state, but got the shape {observations.shape}.")
        return tuple(checked_indices("state", observations[..., axis], size) for axis, size in enumerate(sizes))

    def scores(self, observations: Array) -> Array:
        return self.values[self._index(observations)]

    def explore(self, scores: Array, key: Array) -> Array:
        return epsilon_greedy(scores, rate_at(self.epsilon, self.steps), key)

    def _next_value(self, q: Array, transition: Transitions) -> Array:
        """V(s'), from the values `q` of the actions in s'."""
        raise NotImplementedError

    def _learned(self, transition: Transitions) -> Self:
        if self.scores(transition.observation).ndim > 1:
            shape = shapes_of(transition.observation)
            raise layer_error(self, f"takes one state for each reward, but an `observation` has the shape {shape}.")
        index = (
            *self._index(transition.observation),
            checked_indices("action", transition.action, self.values.shape[-1]),
        )
        later = self._next_value(self.scores(transition.next_observation), transition)
        error = bootstrapped(transition, later, self.gamma) - self.values[index]
        change = transition.valid * rate_at(self.step_size, self.steps) * error
        return replace(self, values=added(self.values, index, change))


class QLearning(Tabular):
    """Q(s, a) += step_size (r + gamma max Q(s', .) - Q(s, a)): the values of the best policy, however it explores.

    From Watkins and Dayan's "Q-learning". Q is `values`, of shape (states, actions).
    """

    def _next_value(self, q: Array, transition: Transitions) -> Array:
        return q.max()


class SARSA(Tabular):
    """Q(s, a) += step_size (r + gamma Q(s', a') - Q(s, a)), for the action a' that it takes next.

    These are the values of the policy that explores, so it keeps away from where a slip is costly. From Rummery and
    Niranjan's "On-line Q-learning Using Connectionist Systems". Q is `values`, of shape (states, actions).
    """

    looks_ahead = True

    def _next_value(self, q: Array, transition: Transitions) -> Array:
        if transition.next_action is None:
            raise layer_error(
                self, "needs `next_action` in its transitions.", "choose it with `act` before you update."
            )
        return q[checked_indices("action", transition.next_action, len(q))]


class ExpectedSARSA(Tabular):
    """Q(s, a) += step_size (r + gamma E Q(s', a') - Q(s, a)), over the epsilon-greedy choice of a'.

    From "A Theoretical and Empirical Analysis of Expected Sarsa". Q is `values`, of shape (states, actions).
    """

    def _next_value(self, q: Array, transition: Transitions) -> Array:
        epsilon = rate_at(self.epsilon, self.steps)
        return (1 - epsilon) * q.max() + epsilon * q.mean()

"""Agents with no state to observe, which look for the arm that pays most."""

from __future__ import annotations

import math
from typing import Self

import numpy as np

import fusile as fs
from fusile.models.agents.agent import Incremental, Rate, added, checked_indices, epsilon_greedy, rate, rate_at
from fusile.models.agents.transitions import Transitions
from fusile.nn.activations import softmax
from fusile.nn.checks import real, whole
from fusile.nn.module import Array
from fusile.nn.options import finite, positive
from fusile.nn.paths import replace


class Bandit(Incremental):
    """Keeps, in the shape (arms,), how often each arm was pulled in `counts`, and its mean reward in `values`.

    It looks only at how many observations there are, along their first axis, and gives that many arms.
    """

    counts: Array
    values: Array

    def __init__(self, arms: int) -> None:
        self.steps = np.zeros((), np.int64)
        self.counts, self.values = np.zeros(whole("arms", arms), np.int64), np.zeros(arms)

    def _ranking(self) -> Array:
        return self.values

    def scores(self, observations: Array = 0) -> Array:
        first = fs.tree.leaves(observations)[0] if isinstance(observations, dict) else observations
        return np.broadcast_to(self._ranking(), (*np.shape(first)[:1], len(self.counts)))

    def act(self, observations: Array = 0, key: Array | None = None) -> Array:
        return super().act(observations, key)

    def observe(self, arm: Array, reward: Array) -> Self:
        """The bandit after `arm` paid `reward`: `update`, with no observations to give."""
        return self.update(Transitions(arm, arm, reward, arm))

    def _step_size(self, pulls: Array) -> Array:
        return 1 / np.maximum(pulls, 1)

    def _learned(self, transition: Transitions) -> Self:
        arm = checked_indices("arm", transition.action, len(self.counts))
        counts = added(self.counts, arm, transition.valid)
        change = transition.valid * self._step_size(counts[arm]) * (transition.reward - self.values[arm])
        return replace(self, counts=counts, values=added(self.values, arm, change))


class EpsilonGreedy(Bandit):
    """Any arm with the probability `epsilon`, and else the one with the greatest value Q.

    Q += step_size (r - Q), from `initial`. With no `step_size` that is the mean; a fixed one follows arms that drift.
    From Sutton and Barto's "Reinforcement Learning: An Introduction", chapter 2.
    """

    buffers = ("epsilon", "step_size")
    epsilon: Rate
    step_size: Rate | None

    def __init__(self, arms: int, epsilon: Rate = 0.1, *, step_size: Rate | None = None, initial: float = 0.0) -> None:
        super().__init__(arms)
        self.values = self.values + finite("initial", initial)
        self.epsilon = rate("epsilon", epsilon)
        self.step_size = None if step_size is None else rate("step_size", step_size)

    def _step_size(self, pulls: Array) -> Array:
        return super()._step_size(pulls) if self.step_size is None else rate_at(self.step_size, self.steps)

    def explore(self, scores: Array, key: Array) -> Array:
        return epsilon_greedy(scores, rate_at(self.epsilon, self.steps), key)


class UCB1(Bandit):
    """Each arm once, and then the greatest Q + c sqrt(ln t / n), for an arm with n of the t pulls.

    From "Finite-time Analysis of the Multiarmed Bandit Problem", whose c = sqrt(2) is for rewards from 0 to 1.
    """

    c: float

    def __init__(self, arms: int, c: float = math.sqrt(2)) -> None:
        super().__init__(arms)
        self.c = real("c", c)

    def explore(self, scores: Array, key: Array) -> Array:
        bonus = self.c * np.sqrt(np.log(np.maximum(self.steps, 1)) / np.maximum(self.counts, 1))
        return epsilon_greedy(np.where(self.counts == 0, np.inf, scores + bonus), 0.0, key)


class GaussianThompson(Bandit):
    """Draws each arm's mean from its posterior, and pulls the greatest. From "A Tutorial on Thompson Sampling".

    Means have the prior N(prior_mean, prior_std^2), and rewards the deviation `noise` about them. After n pulls that
    paid Q on average, the posterior has the precision p = 1 / prior_std^2 + n / noise^2, and the mean
    (prior_mean / prior_std^2 + n Q / noise^2) / p.
    """

    noise: float
    prior_mean: float
    prior_std: float

    def __init__(self, arms: int, noise: float = 1.0, *, prior_mean: float = 0.0, prior_std: float = 1.0) -> None:
        super().__init__(arms)
        self.noise = positive("noise", noise)
        self.prior_mean, self.prior_std = finite("prior_mean", prior_mean), positive("prior_std", prior_std)

    def _precision(self) -> Array:
        return 1 / self.prior_std**2 + self.counts / self.noise**2

    def _ranking(self) -> Array:
        return (self.prior_mean / self.prior_std**2 + self.counts * self.values / self.noise**2) / self._precision()

    def explore(self, scores: Array, key: Array) -> Array:
        return np.argmax(scores + fs.random.normal(key, scores.shape) / np.sqrt(self._precision()), axis=-1)


class BernoulliThompson(Bandit):
    """Thompson sampling for rewards from 0 to 1: pulls the greatest draw from Beta(1 + wins, 1 + losses).

    A reward r counts as r wins and 1 - r losses. From "An Empirical Evaluation of Thompson Sampling".
    """

    def _ranking(self) -> Array:
        return (1 + self.counts * self.values) / (2 + self.counts)

    def _learned(self, transition: Transitions) -> Self:
        message = "BernoulliThompson takes rewards from 0 to 1.\nFix: scale them, or use GaussianThompson."
        fs.require((transition.reward >= 0) & (transition.reward <= 1), message)
        return super()._learned(transition)

    def explore(self, scores: Array, key: Array) -> Array:
        wins, losses = _gamma(key, np.stack([scores, 1 - scores]) * (2 + self.counts))
        return np.argmax(wins / (wins + losses), axis=-1)


def _gamma(key: Array, alpha: Array) -> Array:
    """Draws from Gamma(alpha), for alpha >= 1, by the method of Marsaglia and Tsang.

    That accepts over 95% of its proposals. So the first of 12 that it accepts serves, with no loop.
    """
    first, second = fs.random.split(key)
    x, u = fs.random.normal(first, (12, *alpha.shape)), fs.random.uniform(second, (12, *alpha.shape))
    d = alpha - 1 / 3
    v = np.maximum(1 + x / np.sqrt(9 * d), 1e-30) ** 3
    is_accepted = np.log1p(-u) < x * x / 2 + d * (1 - v + np.log(v))
    return d * np.take_along_axis(v, np.argmax(is_accepted, axis=0)[None], axis=0)[0]


class GradientBandit(Bandit):
    """Pulls with the probabilities p = softmax(H), and moves the preferences: H += step_size (r - b) (onehot(arm) - p).

    b is the mean of the earlier rewards, or the first one itself, or 0 with no `baseline`. From Sutton and Barto's
    "Reinforcement Learning: An Introduction", chapter 2.
    """

    buffers = ("step_size",)
    preferences: Array
    step_size: Rate
    baseline: bool

    def __init__(self, arms: int, step_size: Rate = 0.1, *, baseline: bool = True) -> None:
        super().__init__(arms)
        self.preferences, self.step_size, self.baseline = np.zeros(arms), rate("step_size", step_size), bool(baseline)

    def _ranking(self) -> Array:
        return self.preferences

    def _learned(self, transition: Transitions) -> Self:
        surprise = transition.reward
        if self.baseline:
            surprise = np.where(self.steps > 0, surprise - self.counts @ self.values / np.maximum(self.steps, 1), 0)
        slope = (np.arange(len(self.counts)) == transition.action) - softmax(self.preferences)
        change = transition.valid * rate_at(self.step_size, self.steps) * surprise * slope
        return replace(super()._learned(transition), preferences=self.preferences + change)

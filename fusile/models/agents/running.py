"""Running an agent in an environment, to train it or to score it."""

from __future__ import annotations

import dataclasses
import functools
import itertools
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

import numpy as np

import fusile as fs
from fusile.models.agents.agent import Agent
from fusile.models.agents.environments import Environments
from fusile.models.agents.transitions import Transitions
from fusile.nn.checks import target_name, whole
from fusile.nn.errors import bad_type
from fusile.nn.module import Array
from fusile.nn.training.programs import copied

Learner = TypeVar("Learner", bound=Agent)


@dataclasses.dataclass
class Episodes:
    """For each episode that has ended: its undiscounted return, its length, and how many steps the run had taken."""

    returns: list[float] = dataclasses.field(default_factory=list)
    lengths: list[int] = dataclasses.field(default_factory=list)
    steps: list[int] = dataclasses.field(default_factory=list)


class _Tally:
    """Counts the steps of a run, and sums those of the episodes under way."""

    def __init__(self, count: int) -> None:
        self.episodes, self.steps = Episodes(), 0
        self._returns, self._lengths = np.zeros(count), np.zeros(count, np.int64)

    def add(self, step: Transitions, ended: Array) -> None:
        self.steps += int(np.count_nonzero(step.valid))
        self._returns += step.reward * step.valid
        self._lengths += step.valid
        for row in np.flatnonzero(ended):
            self.episodes.returns.append(float(self._returns[row]))
            self.episodes.lengths.append(int(self._lengths[row]))
            self.episodes.steps.append(self.steps)
            self._returns[row] = self._lengths[row] = 0


def _act(agent: Agent, observations: Array, key: Array | None, number: int) -> Array:
    return agent.act(observations, None if key is None else fs.random.fold_in(key, number))


def _update(agent: Agent, rollout: Transitions, key: Array, number: int) -> Agent:
    return agent.update(rollout, fs.random.fold_in(key, number))


@functools.lru_cache(maxsize=32)
def _compiled(target: str, is_ragged: bool, *_: Hashable) -> tuple[Callable[..., Any], Callable[..., Any]]:
    dynamic = {"rollout": {0: "steps"}} if is_ragged else None
    return fs.jit(_act, target=target), fs.jit(_update, target=target, donate="agent", dynamic=dynamic)


def _start(agent: Agent, env: Any, key: Array, target: str) -> tuple[Environments, Any, Any]:
    """The environments after a reset, and `_act` and `_update`.

    Those are jitted apart for each size of agent, or the sizes that differ among agents would become symbolic.
    """
    if not isinstance(agent, Agent):
        raise bad_type(
            f"`agent` is a {type(agent).__name__}.", "pass an agent, such as fusile.models.PPO(policy, value)."
        )
    envs = Environments(env)
    envs.reset(key)
    envs.require_fit(agent)
    leaves, structure = fs.tree.flatten((agent, envs.observations))
    is_ragged = agent.is_due(1, 2**62) != agent.is_due(1, 0)  # Episodes decide where its rollouts end.
    return envs, *_compiled(target_name(target), is_ragged, hash(structure), *map(np.shape, leaves))


def _stacked(steps: list[Transitions]) -> Transitions:
    names = [name for name, value in vars(steps[0]).items() if value is not None]
    return Transitions(**{name: _stack([getattr(step, name) for step in steps]) for name in names})


def _stack(values: list[Any]) -> Any:
    return fs.tree.map(lambda *rows: np.array(rows), *values) if isinstance(values[0], dict) else np.array(values)


def train_agent(
    agent: Learner,
    env: Any,
    steps: int,
    *,
    key: Array,
    callback: Callable[[Learner, Episodes], bool | None] | None = None,
    callback_every: int = 1000,
    target: str = "cpu",
) -> tuple[Learner, Episodes]:
    """A copy of `agent` that has learned for `steps` steps in all of `env`, and to the end of the rollout under way.

    `env` is a single or a vector environment with Gymnasium's interface. The key seeds it and the agent.
    `callback(agent, episodes)` follows the first update after every `callback_every` steps, and stops the run by
    returning True. It may keep the agent.
    """
    steps, every = whole("steps", steps, 0), whole("callback_every", callback_every)
    if callback is not None and not callable(callback):
        raise bad_type(f"`callback` is {callback!r}.", "pass a function of the agent and the episodes.")
    seeding, acting, learning = fs.random.split(key, 3)
    envs, act, update = _start(agent, env, seeding, target)
    agent = copied(agent)  # Updates write in place.
    tally, numbers = _Tally(envs.count), itertools.count()
    planned, ended = None, np.zeros(envs.count, bool)
    while tally.steps < steps:
        rollout: list[Transitions] = []
        before, finished = tally.steps, np.zeros(envs.count, np.int64)
        while not rollout or not agent.is_due(len(rollout), int(finished.min())):
            actions = planned
            if planned is None or ended.any():
                actions = act(agent, envs.observations, acting, next(numbers))
                actions = actions if planned is None else np.where(ended, actions, planned)
            step = envs.step(actions)
            ended = step.terminated | step.truncated
            if agent.looks_ahead:
                planned = act(agent, step.next_observation, acting, next(numbers))
                step = dataclasses.replace(step, next_action=planned)
            tally.add(step, ended)
            finished += ended
            rollout.append(step)
        agent = update(agent, _stacked(rollout), learning, next(numbers))
        if callback is not None and tally.steps // every > before // every:
            answer = callback(copied(agent), tally.episodes)
            if isinstance(answer, bool | np.bool_) and answer:
                break
    return agent, tally.episodes


def evaluate_agent(
    agent: Agent, env: Any, episodes: int = 10, *, key: Array, max_steps: int = 10_000, target: str = "cpu"
) -> Array:
    """(episodes,): the undiscounted returns of the agent's best actions. An episode is cut off after `max_steps`."""
    episodes, max_steps = whole("episodes", episodes), whole("max_steps", max_steps)
    envs, act, _ = _start(agent, env, key, target)
    rounds = np.zeros((-(-episodes // envs.count), envs.count))
    # Each environment plays one episode a round. To take the first that end would favour the short ones.
    for number, returns in enumerate(rounds):
        envs.reset(fs.random.fold_in(key, number))
        is_running = np.ones(envs.count, bool)
        for _ in range(max_steps):
            step = envs.step(act(agent, envs.observations, None, 0))
            returns += np.where(is_running, step.reward, 0)
            is_running &= ~(step.terminated | step.truncated)
            if not is_running.any():
                break
    return rounds.reshape(-1)[:episodes]

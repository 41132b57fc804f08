"""A whole PPO update: the advantages, and then every epoch and minibatch, with clipped gradients and Adam."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

GAMMA, LAMBDA, CLIP, ENTROPY, RATE = 0.99, 0.95, 0.2, 0.01, 3e-4


class Sizes(NamedTuple):
    steps: int
    envs: int
    features: int
    width: int
    actions: int
    epochs: int
    minibatches: int

    def widths(self, outputs: int) -> list[int]:
        return [self.features, self.width, self.width, outputs]


def _rollout(sizes: Sizes) -> tuple[np.ndarray, ...]:
    rng, axes = np.random.default_rng(0), (sizes.steps, sizes.envs)
    seen = rng.standard_normal((sizes.steps + 1, sizes.envs, sizes.features), np.float32)
    actions, rewards = rng.integers(sizes.actions, size=axes), rng.random(axes, np.float32)
    return seen[:-1], actions, rewards, seen[1:], rng.random(axes) < 0.02


def with_fusile(sizes: Sizes) -> Callable[[], Any]:
    import fusile as fs
    from fusile import models, nn

    first, second, key = fs.random.split(fs.random.key(0), 3)
    agent = models.PPO(
        nn.MLP(sizes.widths(sizes.actions), nn.tanh, key=first),
        nn.MLP(sizes.widths(1), nn.tanh, key=second),
        optimizer=fs.optim.Clipped(fs.optim.Adam(RATE, eps=1e-5), 0.5),
        epochs=sizes.epochs,
        minibatches=sizes.minibatches,
        clip=CLIP,
        gamma=GAMMA,
        gae_lambda=LAMBDA,
        entropy_weight=ENTROPY,
    )
    rollout, numbers = models.Transitions(*_rollout(sizes)), itertools.count()

    @fs.jit(donate="agent")
    def update(agent: models.PPO, rollout: models.Transitions, number: int) -> models.PPO:
        return agent.update(rollout, fs.random.fold_in(key, number))

    def run() -> None:
        nonlocal agent
        agent = update(agent, rollout, next(numbers))

    return run


def with_torch(sizes: Sizes) -> Callable[[], Any]:
    import torch

    def mlp(outputs: int) -> Any:
        first, second, last = itertools.starmap(torch.nn.Linear, itertools.pairwise(sizes.widths(outputs)))
        return torch.nn.Sequential(first, torch.nn.Tanh(), second, torch.nn.Tanh(), last)

    policy, value = mlp(sizes.actions), mlp(1)
    weights = [*policy.parameters(), *value.parameters()]
    optimizer = torch.optim.Adam(weights, RATE, eps=1e-5, fused=True)
    seen, actions, rewards, reached, terminated = _rollout(sizes)
    x, after, chosen = (torch.from_numpy(array).flatten(0, 1) for array in (seen, reached, actions[..., None]))

    @torch.enable_grad()
    def run() -> None:
        with torch.no_grad():
            old, values = policy(x).log_softmax(1).gather(1, chosen)[:, 0], value(x)[:, 0]
            later = value(after).numpy().reshape(rewards.shape)
        # NumPy is quicker than PyTorch at a loop over small rows.
        sums = rewards + GAMMA * later * ~terminated - values.numpy().reshape(rewards.shape)
        decays = np.float32(GAMMA * LAMBDA) * ~terminated
        for t in reversed(range(sizes.steps - 1)):
            sums[t] += decays[t] * sums[t + 1]
        advantages = torch.from_numpy(sums).flatten()
        returns = advantages + values
        for _ in range(sizes.epochs):
            for rows in torch.randperm(len(x)).chunk(sizes.minibatches):
                batch, a = x[rows], advantages[rows]
                logs, a = policy(batch).log_softmax(1), (a - a.mean()) / (a.std() + 1e-8)
                ratio = (logs.gather(1, chosen[rows])[:, 0] - old[rows]).exp()
                gain = torch.min(ratio * a, ratio.clamp(1 - CLIP, 1 + CLIP) * a).mean()
                error = torch.nn.functional.mse_loss(value(batch)[:, 0], returns[rows])
                optimizer.zero_grad()
                (0.5 * error - gain + ENTROPY * (logs.exp() * logs).sum(1).mean()).backward()
                torch.nn.utils.clip_grad_norm_(weights, 0.5, foreach=True)
                optimizer.step()

    return run


CASES: dict[str, dict[str, Callable[[], Callable[[], Any]]]] = {
    f"ppo_update_{sizes.steps}x{sizes.envs}_width{sizes.width}": {
        "torch": functools.partial(with_torch, sizes),
        "fusile": functools.partial(with_fusile, sizes),
    }
    for sizes in (
        Sizes(steps=128, envs=4, features=4, width=64, actions=2, epochs=4, minibatches=4),
        Sizes(steps=128, envs=16, features=64, width=256, actions=18, epochs=2, minibatches=4),
    )
}

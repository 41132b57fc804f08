"""What the two sides of a GAN minimise."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

import fusile as fs
from fusile import nn
from fusile.nn.module import Array


class Objective(NamedTuple):
    """What each side minimises, for one score."""

    real: Callable[[Array], Array]
    fake: Callable[[Array], Array]
    generator: Callable[[Array], Array]
    critic_steps: int = 1
    """How many the paper takes for each step of the generator."""


_WASSERSTEIN = Objective(np.negative, np.positive, np.negative, critic_steps=5)
OBJECTIVES = {
    "standard": Objective(lambda s: nn.softplus(-s), nn.softplus, lambda s: nn.softplus(-s)),
    "least_squares": Objective(lambda s: (s - 1) ** 2 / 2, lambda s: s**2 / 2, lambda s: (s - 1) ** 2 / 2),
    "wasserstein": _WASSERSTEIN,
    "wgan_gp": _WASSERSTEIN,
    "hinge": Objective(lambda s: nn.relu(1 - s), lambda s: nn.relu(1 + s), np.negative),
}


def slope_error(score: Callable[[Array], Array], x: Array, fake: Array, key: Array) -> Array:
    """The mean of (|∇ score| - 1)², at a random point between each real sample and a generated one."""
    share = fs.random.uniform(key, (x.shape[0], *[1] * (x.ndim - 1)), x.dtype)
    slope = fs.grad(lambda at: score(at).sum())(fake + share * (x - fake))
    norm = np.sqrt(np.sum(slope * slope, axis=tuple(range(1, x.ndim))) + 1e-12)  # A norm has no derivative at 0.
    return np.mean((norm - 1) ** 2)

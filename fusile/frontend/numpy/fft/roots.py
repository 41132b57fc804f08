"""Roots of unity, computed while tracing."""

from __future__ import annotations

import numpy as np
from numpy.typing import ArrayLike


def roots(powers: ArrayLike, n: int) -> np.ndarray:
    """exp(2πi powers / n), for integer powers.

    Whole quarter turns are removed in integers, so the angle that is rounded is at most π/4, and 1, i, -1 and -i are
    exact.
    """
    steps = 4 * (np.asarray(powers, np.int64) % n)
    quarters = (steps + n // 2) // n
    angle = (steps - quarters * n) / n * (np.pi / 2)
    return np.exp(1j * angle) * np.array([1, 1j, -1, -1j, 1])[quarters]

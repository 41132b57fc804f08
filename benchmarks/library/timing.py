"""Finding the library's cases, and setting one up in a contender's process."""

from __future__ import annotations

import importlib
from collections.abc import Callable
from typing import Any

import numpy as np

from benchmarks import worker
from benchmarks.library import FAMILIES

CASES: dict[str, dict[str, Callable[[], Callable[[], Any]]]] = {
    f"library/{name}": builders
    for family in FAMILIES
    for name, builders in importlib.import_module(f"benchmarks.library.{family}").CASES.items()
}
HOSTS = {"torch": "torch", "scipy": "numpy", "numpy": "numpy", "fusile": "fusile"}
"""The contender in whose process each library runs."""
_TOLERANCE = 1e-3
"""Of the largest element."""


def load(name: str, library: str) -> list[np.ndarray]:
    """Make the function that `worker.time_round` times. Returns its first result, if that can be compared."""
    function = CASES[name][library]()
    worker.functions[:], worker.arguments[:] = [function], []
    first = function()
    return [] if first is None else [np.array(first.detach() if hasattr(first, "detach") else first)]


def require_agreement(first: np.ndarray, *others: np.ndarray) -> None:
    for other in others:
        np.testing.assert_allclose(other, first, rtol=0, atol=_TOLERANCE * np.abs(first).max())

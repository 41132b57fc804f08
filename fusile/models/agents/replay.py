"""A memory of the latest transitions."""

from __future__ import annotations

from typing import Any

import numpy as np

import fusile as fs
from fusile.models.agents.transitions import Transitions
from fusile.nn.errors import bad_value
from fusile.nn.module import Array, Module
from fusile.nn.paths import replace


class Replay(Module):
    """A ring of `capacity` transitions, of which `count` were ever added. A spare row takes those not valid."""

    columns: dict[str, Array]
    count: Array

    def __init__(self, capacity: int, shape: tuple[int, ...], dtype: Any) -> None:
        rows = capacity + 1
        self.columns = {
            "observation": np.zeros((rows, *shape), dtype),
            "action": np.zeros(rows, np.int64),
            "reward": np.zeros(rows, np.float32),
            "next_observation": np.zeros((rows, *shape), dtype),
            "terminated": np.zeros(rows, bool),
        }
        self.count = np.zeros((), np.int64)

    @property
    def capacity(self) -> int:
        return len(self.columns["reward"]) - 1

    def added(self, rows: Transitions) -> Replay:
        kept, given = self.columns["observation"], rows.observation
        if given.shape[1:] != kept.shape[1:]:
            raise bad_value(
                f"An observation has the shape {given.shape[1:]}, but `observation_shape` is {kept.shape[1:]}."
            )
        if not np.can_cast(given.dtype, kept.dtype, "same_kind"):
            raise bad_value(f"Observations have the dtype {given.dtype}, but `observation_dtype` is {kept.dtype}.")
        places = np.where(rows.valid, (self.count + np.cumsum(rows.valid) - 1) % self.capacity, self.capacity)
        columns = {name: column.copy() for name, column in self.columns.items()}
        for name, column in columns.items():
            column[places] = getattr(rows, name)
        return replace(self, columns=columns, count=np.asarray(self.count + rows.valid.sum()))

    def sample(self, size: int, key: Array) -> Transitions:
        """Uniform draws, with replacement."""
        places = fs.random.randint(key, (size,), 0, np.minimum(self.count, self.capacity))
        return Transitions(**{name: column[places] for name, column in self.columns.items()})

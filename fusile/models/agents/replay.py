"""A memory of the latest transitions."""

from __future__ import annotations

from typing import Any

import numpy as np

import fusile as fs
from fusile.models.agents.transitions import Transitions, shapes_of
from fusile.nn.errors import bad_type, bad_value
from fusile.nn.module import Array, Module
from fusile.nn.options import sizes_of
from fusile.nn.paths import replace


class Replay(Module):
    """A ring of `capacity` transitions, of which `count` were ever added. A spare row takes those not valid."""

    columns: dict[str, Any]
    count: Array

    def __init__(self, capacity: int, shape: Any, dtype: Any) -> None:
        rows = capacity + 1
        self.columns = {
            "observation": _zeros(rows, shape, dtype),
            "action": np.zeros(rows, np.int64),
            "reward": np.zeros(rows, np.float32),
            "next_observation": _zeros(rows, shape, dtype),
            "terminated": np.zeros(rows, bool),
        }
        self.count = np.zeros((), np.int64)

    @property
    def capacity(self) -> int:
        return len(self.columns["reward"]) - 1

    def added(self, rows: Transitions) -> Replay:
        kept, given = self.columns["observation"], rows.observation
        if (found := shapes_of(given, 1)) != (wanted := shapes_of(kept, 1)):
            raise bad_value(f"An observation has the shape {found}, but `observation_shape` is {wanted}.")
        for old, new in zip(fs.tree.leaves(kept), fs.tree.leaves(given)):
            if not np.can_cast(new.dtype, old.dtype, "same_kind"):
                raise bad_value(f"Observations have the dtype {new.dtype}, but `observation_dtype` is {old.dtype}.")
        places = np.where(rows.valid, (self.count + np.cumsum(rows.valid) - 1) % self.capacity, self.capacity)

        def written(column: Array, new: Array) -> Array:
            column = column.copy()
            column[places] = new
            return column

        columns = fs.tree.map(written, self.columns, {name: getattr(rows, name) for name in self.columns})
        return replace(self, columns=columns, count=np.asarray(self.count + rows.valid.sum()))

    def sample(self, size: int, key: Array) -> Transitions:
        """Uniform draws, with replacement."""
        return self.at(fs.random.randint(key, (size,), 0, np.minimum(self.count, self.capacity)))

    def at(self, places: Any) -> Transitions:
        return Transitions(**fs.tree.map(lambda column: column[places], self.columns))


def _zeros(rows: int, shape: Any, dtype: Any) -> Any:
    """For a dict of shapes, `dtype` is one for all or a dict too."""
    if isinstance(shape, dict):
        dtypes = dtype if isinstance(dtype, dict) else dict.fromkeys(shape, dtype)
        if dtypes.keys() != shape.keys():
            raise bad_value(f"`observation_dtype` names {list(dtypes)}, but `observation_shape` names {list(shape)}.")
        return {name: _zeros(rows, own, dtypes[name]) for name, own in shape.items()}
    try:
        dtype = np.dtype(dtype)
    except (TypeError, ValueError):
        raise bad_type(f"`observation_dtype` is {dtype!r}, which is not a dtype.") from None
    return np.zeros((rows, *sizes_of("observation_shape", shape)), dtype)

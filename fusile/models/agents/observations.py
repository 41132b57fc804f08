"""Observations that are dicts of arrays, for tables and networks that take one vector."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

import fusile as fs
from fusile.models.widths import is_dense, width
from fusile.nn.errors import bad_value
from fusile.nn.module import Array
from fusile.nn.paths import is_float


def side_by_side(observations: dict[Any, Any], size: int) -> Array:
    """(..., size): the numbers of each observation, by the sorted names of its arrays."""
    parts = [np.asarray(part) for part in fs.tree.leaves(observations)]
    for axes in range(min((part.ndim for part in parts), default=-1), -1, -1):
        sizes = [math.prod(part.shape[axes:]) for part in parts]
        if sum(sizes) == size and all(part.shape[:axes] == parts[0].shape[:axes] for part in parts):
            return np.concatenate([part.reshape(*part.shape[:axes], own) for part, own in zip(parts, sizes)], -1)
    shapes = fs.tree.map(np.shape, observations)
    raise bad_value(f"The agent takes {size} numbers for each observation, but they have the shapes {shapes}.")


def passed(network: Any, observations: Any) -> Array:
    """What `network` makes of the observations. One that starts with a `Linear` gets a dict's numbers side by side."""
    if isinstance(observations, dict) and is_dense(network, "inputs"):
        floats = fs.tree.map(lambda x: x if is_float(x) else np.asarray(x, np.float32), observations)
        observations = side_by_side(floats, width(network, "inputs") or 0)
    return network(observations)

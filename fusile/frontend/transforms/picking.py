"""Passing some of a pytree's leaves through a body, while the others stay the Python objects that they are."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from fusile.frontend import pytrees
from fusile.frontend.arrays import Tracer
from fusile.frontend.transforms.bodies import shielded


class Picked:
    def __init__(self, tree: Any, chosen: Sequence[bool] | None = None) -> None:
        """`chosen` has an entry for each leaf. By default the arrays are, so a Python int can still be an axis."""
        found, self._structure = pytrees.flatten(tree)
        self._all = [leaf for _, leaf in found]
        if chosen is None:
            chosen = [type(leaf) is Tracer or isinstance(leaf, np.ndarray) for leaf in self._all]
        self._positions = [position for position, is_chosen in enumerate(chosen) if is_chosen]
        self.leaves = [self._all[position] for position in self._positions]

    def replaced(self, leaves: Sequence[Any]) -> Any:
        """The tree, with these for its chosen leaves. A write to any of its arrays stays in the present body."""
        given = dict(zip(self._positions, leaves, strict=True))
        return self._structure.unflatten(given[n] if n in given else shielded(x) for n, x in enumerate(self._all))

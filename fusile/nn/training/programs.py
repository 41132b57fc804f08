"""The compiled forms of the steps, kept from one run to the next."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable
from typing import Any

import numpy as np

import fusile as fs
from fusile.nn.checks import target_name
from fusile.nn.module import Array

_MOST_FIXED_SHAPES = 4


@functools.lru_cache(maxsize=256)
def _jitted(function: Callable[..., Any], target: str, donate: tuple[str, ...], *_: Hashable) -> Callable[..., Any]:
    return fs.jit(function, target=target, donate=donate)


def _types(leaves: list[Array]) -> Hashable:
    return tuple([(getattr(leaf, "shape", None), getattr(leaf, "dtype", None)) for leaf in leaves])


class Programs:
    """`function`, jitted apart for each kind of model and each of the first few shapes of batch.

    One jitted function would make the sizes that keep changing symbolic. Its speed, and the last bits of its sums,
    would then depend on what else the process had trained.
    """

    def __init__(self, function: Callable[..., Any], target: str, model: Any, donate: tuple[str, ...] = ()) -> None:
        kind = hash(fs.tree.structure(model)), _types(fs.tree.leaves(model))
        self._find = functools.partial(_jitted, function, target_name(target), donate, kind)
        self._fixed: dict[Hashable, Callable[..., Any]] = {}
        self.general = self._find()

    def suiting(self, leaves: list[Array]) -> Callable[..., Any]:
        types = _types(leaves)
        if types not in self._fixed and len(self._fixed) < _MOST_FIXED_SHAPES:
            self._fixed[types] = self._find(types)
        return self._fixed.get(types, self.general)


def copied(tree: Any) -> Any:
    """`tree` with a dense copy on the host of each array."""
    return fs.tree.map(lambda leaf: leaf if isinstance(leaf, int) else np.array(leaf, order="C"), tree)


def vendor_of(target: str) -> str | None:
    """The kind of GPU, or None for a target that runs on the host."""
    vendor = target_name(target).partition(":")[0]
    return vendor if vendor in ("cuda", "rocm") else None


def placed(tree: Any, target: str) -> Any:
    """`tree` where the target's programs take it with no copy."""
    return fs.to_device(tree, vendor) if (vendor := vendor_of(target)) else tree

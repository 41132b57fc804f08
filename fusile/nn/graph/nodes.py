"""What a graph knows of one input, or of one call of a layer."""

from __future__ import annotations

import functools
from typing import Any, NamedTuple


class Node(NamedTuple):
    layer: int | None
    """The position of the layer that it calls, or None for an input."""
    reads: tuple[int, ...]
    is_packed: bool
    """Whether the layer takes what it reads as one tuple."""
    shape: Any
    """A `Shape`, or a list of them where the layer returns several arrays."""


def arguments(read: list[Any], is_packed: bool) -> list[Any]:
    return [tuple(read)] if is_packed else read


def kind_of(layer: Any) -> str:
    """A function's name, or a module's class."""
    if isinstance(layer, functools.partial):
        return kind_of(layer.func)
    return getattr(layer, "__name__", type(layer).__name__).strip("<>")

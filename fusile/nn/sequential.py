"""Layers in a chain."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import fusile as fs
from fusile.nn.calling import call
from fusile.nn.errors import bad_type
from fusile.nn.module import Array, Module


def keys_for(key: Array | None, count: int) -> list[Any]:
    """A key for each of `count` calls in turn, or None for each."""
    return [None] * count if key is None else list(fs.random.split(key, count))


class Sequential(Module):
    """Modules and functions, each applied to the result of the last. A layer's path is its position."""

    _inline = "layers"
    layers: tuple[Callable[..., Any], ...]

    def __init__(self, *layers: Any) -> None:
        self.layers = tuple(layers[0] if len(layers) == 1 and isinstance(layers[0], list | tuple) else layers)
        for position, layer in enumerate(self.layers):
            if not callable(layer) or isinstance(layer, type):
                raise bad_type(f"Layer {position} of a Sequential is {layer!r}.", "pass a module or a function.")

    def __call__(self, x: Any, key: Array | None = None) -> Any:
        for layer, own in zip(self.layers, keys_for(key, len(self.layers))):
            x = call(layer, x, key=own)
        return x

    def __getitem__(self, index: int | slice) -> Any:
        return Sequential(self.layers[index]) if isinstance(index, slice) else self.layers[index]

    def __iter__(self) -> Iterator[Any]:
        return iter(self.layers)

    def __len__(self) -> int:
        return len(self.layers)

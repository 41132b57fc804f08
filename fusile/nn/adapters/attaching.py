"""Putting adapters into a model, and taking them out."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import fusile as fs
from fusile.nn.adapters.layers import Adaptable, LoRA, Settled, is_adaptable, rank_for
from fusile.nn.embedding import Embedding
from fusile.nn.errors import bad_value
from fusile.nn.floats import float_dtype
from fusile.nn.module import Array
from fusile.nn.paths import KEEP, Model, arrays, chosen_paths, freeze, is_layer, joined, map_parts, unfreeze
from fusile.nn.spectral import SpectralNorm

MATRICES = ("lora_A", "lora_B")


def attach_lora(model: Model, *patterns: str, rank: int = 8, alpha: float | None = None, key: Array) -> Model:
    """A copy of `model` in which each linear layer and convolution at or under these paths, or every one, is a `LoRA`.

    An `Embedding`, or a convolution with one filter for each channel, takes one only from a path that matches no other
    kind. The copy gives the outputs that `model` does, and shares its arrays. Only adapters train, and running
    statistics stay as they are. A layer that has an adapter already keeps it, so ranks mix.
    """
    adapted = _outermost(model, (LoRA,))
    layers = free_layers(model) | {path: adapter.base for path, adapter in adapted.items()}
    owners = {joined(path, name): path for path, layer in layers.items() for name in arrays(layer)}
    chosen: set[str] = set()
    for pattern in patterns or ("*",):
        named = chosen_paths(model, (pattern,) if patterns else ())
        matched = {path for name, path in owners.items() if name in named}
        matched = ({path for path in matched if _mixes(layers[path])} or matched) - adapted.keys()
        if not matched:
            place = f" at `{pattern}`" if patterns else ""
            cause = f"The {type(model).__name__} has no layer{place} that can take an adapter."
            fix = "name a Linear, Embedding, convolution or Dense that has no adapter yet, and is in no SpectralNorm."
            raise bad_value(cause, fix)
        chosen |= matched
    paths = [path for path in layers if path in chosen]
    for path in paths:
        rank_for(layers[path], rank, f"the {type(layers[path]).__name__} at `{path}`" if path else "the layer")
    keys = fs.random.split(key, len(paths))
    return with_adapters(model, {path: LoRA(layers[path], rank, alpha, key=own) for path, own in zip(paths, keys)})


def merge_lora(model: Model, *, dtype: Any = None) -> Model:
    """A copy of `model` in which each `LoRA` is its base again, with the update added, and nothing is frozen.

    A weight that had fewer than 32 bits becomes float32, since its own would round much of the update away. With
    `dtype`, the merged weights have that.
    """
    require_adapters(model, "merge")
    wanted = None if dtype is None else float_dtype(dtype)
    return without_adapters(model, lambda adapter: adapter.merged(wanted))


def _mixes(layer: Any) -> bool:
    """Whether its outputs each read several features. The others are seldom tuned, and often too narrow to be."""
    return not isinstance(layer, Embedding) and (getattr(layer, "groups", 1) == 1 or layer.weight.shape[1] > 1)


def free_layers(model: Any) -> dict[str, Adaptable]:
    """The layers that can take an adapter, by path. A `SpectralNorm` replaces the weight of its own on each call."""
    found = _outermost(model, (Adaptable, LoRA, SpectralNorm, Settled))
    return {path: layer for path, layer in found.items() if is_adaptable(layer)}


def require_adapters(model: Any, verb: str) -> dict[str, LoRA]:
    if not (adapters := _outermost(model, (LoRA,))):
        cause = f"The {type(model).__name__} has no adapters to {verb}."
        raise bad_value(cause, "pass the model that fs.nn.attach_lora gave, or a trained copy of it.")
    return adapters


def with_adapters(model: Model, adapters: Mapping[str, LoRA]) -> Model:
    """`model` with `adapters` at their paths, and all else held still."""

    def change(path: str, part: Any) -> Any:
        if isinstance(part, LoRA):
            return unfreeze(part, *MATRICES)
        if isinstance(part, Settled):
            return part
        if path in adapters:
            return adapters[path]
        keeps_statistics = is_layer(part) and hasattr(type(part), "training_pass") and getattr(part, "buffers", False)
        return Settled(part) if keeps_statistics and not _holds_any(path, adapters) else KEEP

    return _mapped(change, freeze(model))


def without_adapters(model: Model, plain: Callable[[LoRA], Adaptable]) -> Model:
    """`model` with `plain(adapter)` in the place of each, and nothing held still."""

    def change(path: str, part: Any) -> Any:
        if isinstance(part, Settled):
            return _mapped(change, part.layer)
        return plain(part) if isinstance(part, LoRA) else KEEP

    return unfreeze(_mapped(change, model))


def _holds_any(path: str, adapters: Mapping[str, LoRA]) -> bool:
    return not path or any(other.startswith(f"{path}.") for other in adapters)


def _mapped(change: Callable[[str, Any], Any], model: Any) -> Any:
    """As `map_parts`, but the model itself may change too."""
    changed = change("", model)
    return map_parts(change, model) if changed is KEEP else changed


def _outermost(model: Any, kinds: tuple[Any, ...]) -> dict[str, Any]:
    """The layers of these kinds that no other of them holds, by path."""
    found: dict[str, Any] = {}

    def note(path: str, part: Any) -> Any:
        return found.setdefault(path, part) if isinstance(part, kinds) else KEEP

    _mapped(note, model)
    return found

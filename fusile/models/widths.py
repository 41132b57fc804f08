"""Checking, when a model is built, that the networks it was given fit its sizes and one another."""

from __future__ import annotations

from typing import Any, Literal

from fusile import nn
from fusile.nn.errors import bad_value

Side = Literal["inputs", "outputs"]


def _layer_at(network: Any, side: Side) -> Any:
    end = 0 if side == "inputs" else -1
    if isinstance(network, nn.LoRA):
        return network.base
    if isinstance(network, nn.TimeEmbedding) and side == "outputs":
        return _layer_at(network.mlp, side)
    if isinstance(network, nn.MLP) and (end == 0 or network.final_activation is None):
        return _layer_at(network.layers[end], side)
    if isinstance(network, nn.Sequential) and len(network):
        return _layer_at(network[end], side)
    return network


def is_dense(network: Any, side: Side) -> bool:
    """Whether `width` counts along the last axis, which is axis 1 only where each sample is a vector."""
    return type(_layer_at(network, side)) is nn.Linear


def width(network: Any, side: Side) -> int | None:
    """The features or channels on that side of a network, if the layer there is one that says."""
    layer = _layer_at(network, side)
    if type(layer) is nn.Linear:
        return int(layer.weight.shape[side == "inputs"])
    if type(layer) in (nn.Conv1d, nn.Conv2d, nn.ConvTranspose1d, nn.ConvTranspose2d):
        whole_side, grouped_side = layer.weight.shape[0], layer.weight.shape[1] * layer.groups
        is_transposed = isinstance(layer, nn.ConvTranspose1d | nn.ConvTranspose2d)
        return int(whole_side if is_transposed == (side == "inputs") else grouped_side)
    return None


def require_width(
    cause: str, name: str, network: Any, side: Side, wanted: int | None, classes: int | None = None
) -> None:
    """The network called `name` must have `wanted` and `classes` more on that side. `cause` says what set `wanted`."""
    if wanted is None or (found := width(network, side)) in (None, total := wanted + (classes or 0)):
        return
    need = f"and {classes} `classes` need" if classes else "needs"
    article = "an" if name[0] in "aeiou" else "a"
    raise bad_value(f"{cause} {need} {article} `{name}` with {total} {side}, but it has {found}.")

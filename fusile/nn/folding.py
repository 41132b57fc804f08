"""Folding each batch norm into the layer before it, for inference."""

from __future__ import annotations

import collections
import itertools
import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from fusile.nn.checks import layer_error
from fusile.nn.convolution_layers import Conv1d, Conv2d, ConvTranspose1d, ConvTranspose2d
from fusile.nn.errors import bad_type, bad_value
from fusile.nn.graph.dense import Dense, weight_name
from fusile.nn.graph.model import Graph
from fusile.nn.linear import Linear
from fusile.nn.module import Array, Module
from fusile.nn.normalization import BatchNorm
from fusile.nn.paths import Model, freeze, is_layer, joined, parameters, replace, walk
from fusile.nn.sequential import Sequential


class FoldedNorm(Module):
    """Keeps a batch norm's place, and so the paths after it. It changes nothing."""

    ndim: int
    """With another number of axes, the norm's axis 1 would not have been the outputs of the layer before."""

    def __call__(self, x: Array, key: Array | None = None) -> Array:
        if x.ndim != self.ndim:
            cause = f"stands for a batch norm of {self.ndim} axes, but its input has the shape {x.shape}."
            raise layer_error(self, cause, "call the model as it was before folding.")
        return x


def fold_batch_norm(model: Model, *pairs: tuple[str, str]) -> Model:
    """A copy of `model` for inference, in which each `BatchNorm` is part of the linear layer or convolution before it.

    For s = norm.weight / sqrt(running_var + eps), each output's weights are multiplied by s, and its bias becomes
    (bias - running_mean) * s + norm.bias. That is done where the norm alone reads the layer's result: in a
    `Sequential`, a `Graph`, or a module whose class says so in `normalized_by`, a dict from the layer's attribute to
    the norm's. Other norms stay.

    With `pairs` of paths, (layer, norm), just those are folded, and one that cannot be is an error.
    """
    parts: dict[str, Any] = {"": model}
    for part in walk(model):
        parts.setdefault(part.path, part.value)  # A wrapper, such as an adapter, may share the path of what it holds.
    for pair in pairs:
        _require_foldable(pair, parts)
    found = ((joined(path, a), joined(path, b)) for path, part in parts.items() for a, b in _neighbours(part))
    changes: dict[str, Any] = {}
    for before, after in pairs or found:
        if _can_fold(parts.get(before), parts.get(after)):
            if before in changes or after in changes:
                raise bad_value(f"`{before}` or `{after}` is in two pairs.", "fold only a norm that has one layer.")
            changes[before] = layer = _folded(parts[before], parts[after])
            changes[after] = FoldedNorm(_weight(layer).ndim)
    return replace(model, changes)


def _is_plain(layer: Any, *kinds: type) -> bool:
    """Whether it is one of these, and no subclass with another formula."""
    return any(isinstance(layer, kind) and type(layer).__call__ is kind.__call__ for kind in kinds)


def _neighbours(holder: Any) -> Iterator[tuple[str, str]]:
    """Paths within `holder` of each two layers, where the second is all that reads the first, and reads no other."""
    if _is_plain(holder, Sequential):
        for first, second in itertools.pairwise(range(len(holder))):
            yield _end(holder, first, -1), _end(holder, second, 0)
    elif _is_plain(holder, Graph):
        nodes = holder._nodes
        calls = collections.Counter(node.layer for node in nodes)
        readers = collections.Counter(itertools.chain(holder._outputs, *(node.reads for node in nodes)))
        for node in nodes:
            if len(node.reads) == 1 and readers[node.reads[0]] == 1:
                source = nodes[node.reads[0]].layer
                if source is not None and calls[source] == calls[node.layer] == 1:
                    yield _end(holder.layers, source, -1), _end(holder.layers, node.layer, 0)
    elif is_layer(holder):
        yield from getattr(type(holder), "normalized_by", {}).items()


def _end(layers: Any, position: int, end: int) -> str:
    """The path of the layer at `position`, or of the first or last one inside it if that is a Sequential."""
    layer = layers[position]
    if _is_plain(layer, Sequential) and len(layer):
        return joined(str(position), _end(layer, end % len(layer), end))
    return str(position)


def _weight(layer: Any) -> Array:
    return getattr(layer, weight_name(layer))


def _by_output(layer: Any) -> Array:
    """The weight in the shape (groups, any, outputs of a group, any)."""
    weight = _weight(layer)
    if isinstance(layer, Dense | ConvTranspose1d | ConvTranspose2d):
        groups = getattr(layer, "groups", 1)
        return weight.reshape(groups, len(weight) // groups, weight.shape[1], -1)
    return weight.reshape(1, 1, len(weight), -1)


def _can_fold(layer: Any, norm: Any) -> bool:
    is_affine = _is_plain(layer, Linear, Conv1d, Conv2d, ConvTranspose1d, ConvTranspose2d)
    if not (is_affine or _is_plain(layer, Dense) and layer.activation is None) or not _is_plain(norm, BatchNorm):
        return False
    return hasattr(_weight(layer), "reshape") and math.prod(_by_output(layer).shape[::2]) == len(norm.running_mean)


def _folded(layer: Any, norm: BatchNorm) -> Any:
    def wide(x: Array | None, default: float = 0) -> Array:
        return default if x is None else x.astype(np.float64)

    name, weight, split = weight_name(layer), _weight(layer), _by_output(layer)
    scale = wide(norm.weight, 1) / np.sqrt(wide(norm.running_var) + norm.eps)
    scaled = (wide(split) * scale.reshape(len(split), 1, -1, 1)).reshape(weight.shape)
    bias = (wide(layer.bias) - wide(norm.running_mean)) * scale + wide(norm.bias)
    folded = replace(layer, **{name: scaled.astype(weight.dtype)}, bias=bias.astype(weight.dtype))
    return folded if name in parameters(layer) else freeze(folded)


def _require_foldable(pair: Any, parts: dict[str, Any]) -> None:
    if not isinstance(pair, tuple | list) or len(pair) != 2 or not all(isinstance(path, str) for path in pair):
        raise bad_type(f"Each of `pairs` must be two paths, but one is {pair!r}.", 'pass ("conv", "norm").')
    for path in pair:
        if path not in parts:
            raise bad_value(f"The model has nothing at `{path}`.", "list the paths with fs.nn.arrays(model).")
    if not _can_fold(*(parts[path] for path in pair)):
        first, second = (f"the {type(parts[path]).__name__} at `{path}`" for path in pair)
        fix = "name a linear layer or a convolution that is not quantised, and then the BatchNorm of its outputs."
        raise bad_value(f"Cannot fold {second} into {first}.", fix)

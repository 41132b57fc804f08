"""Adapter files: safetensors with the adapters' matrices by path, and each adapter's alpha in the metadata."""

from __future__ import annotations

import json
import os
from collections.abc import Mapping
from typing import Any

import numpy as np

import fusile as fs
from fusile.nn.adapters.attaching import MATRICES, free_layers, require_adapters, with_adapters, without_adapters
from fusile.nn.adapters.layers import LoRA, matrix_shape
from fusile.nn.checkpoints import matched
from fusile.nn.errors import bad_type, bad_value
from fusile.nn.options import positive
from fusile.nn.paths import Model, arrays, joined, parameters, replace, unfreeze
from fusile.nn.tensor_files import Location, read, write

_VERSION = 1
_KEY = "fusile.lora"
_SAME_BASE = "pass the model that these adapters were trained on, quantised or not."


def save_lora(model: Any, path: Location) -> None:
    """Write the adapters of `model`, and whatever else of it was unfrozen, such as a new head."""
    if isinstance(model, str | os.PathLike):
        raise bad_type("`save_lora` takes the model first, and then the path.")
    adapters = require_adapters(model, "save")
    matrices = {joined(place, name): getattr(layer, name) for place, layer in adapters.items() for name in MATRICES}
    header = {"version": _VERSION, "alpha": {place: layer.alpha for place, layer in adapters.items()}}
    write(path, parameters(model) | matrices, {_KEY: json.dumps(header)})


def load_lora(model: Model, path: Location) -> Model:
    """A copy of the base `model` with the adapters of a file, in the place of any that it has. They can train on."""
    tensors, metadata = read(path)
    alphas, base = _alphas(metadata, path), without_adapters(model, lambda layer: layer.base)
    layers, adapters = free_layers(base), {}
    for place, alpha in alphas.items():
        if place not in layers:
            raise bad_value(f"{path} has an adapter for `{place}`, where the model has no layer for one.", _SAME_BASE)
        shapes = [np.shape(tensors.get(joined(place, name), ())) for name in MATRICES]
        if any(len(shape) != 2 for shape in shapes):
            raise bad_value(f"{path} is damaged: it lacks a matrix of the adapter for `{place}`.")
        (rank, columns), (rows, _) = shapes
        if (rows, columns) != (found := matrix_shape(layers[place])):
            cause = f"{path} adapts a weight of shape {rows, columns} at `{place}`, but the model's has {found}."
            raise bad_value(cause, _SAME_BASE)
        with fs.eager():  # What is drawn here is replaced, so it is not worth a compile.
            adapters[place] = LoRA(layers[place], rank, alpha, key=fs.random.key(0))

    adapted = with_adapters(base, adapters)
    held = {name: array for name, array in arrays(adapted).items() if name in tensors}
    adapted = replace(adapted, matched(held, tensors, path))
    others = tensors.keys() - parameters(adapted).keys()
    return unfreeze(adapted, *others) if others else adapted


def _alphas(metadata: Mapping[str, str], path: Location) -> dict[str, float]:
    if _KEY not in metadata:
        raise bad_value(f"{path} was not written by fs.nn.save_lora.", "read a whole model's file with fs.nn.load.")
    try:
        header = json.loads(metadata[_KEY])
        if (version := header["version"]) == _VERSION:
            return {place: positive("alpha", alpha) for place, alpha in header["alpha"].items()}
    except (ValueError, TypeError, KeyError, AttributeError):
        raise bad_value(f"{path} is damaged: its list of adapters cannot be read.") from None
    cause = f"{path} has the adapter format version {version}, but this fusile reads only up to {_VERSION}."
    raise bad_value(cause, "upgrade fusile.")

"""Writing a model as a folder that `from_pretrained` and transformers both read."""

from __future__ import annotations

import json
import os
from pathlib import Path
from typing import Any

import numpy as np

import fusile as fs
from fusile import nn
from fusile.models.loading import FAMILIES
from fusile.models.mapping import WHOLE
from fusile.models.sources import read_bytes, source_of
from fusile.models.tokenizer import load_tokenizer
from fusile.models.weights import Weights
from fusile.nn.errors import BadValue, FileError, bad_type, bad_value
from fusile.nn.paths import walk
from fusile.nn.tensor_files import Location, replacing, write

_TEXT_FILES = (
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "generation_config.json",
)
_OTHER_WAY = "write it with fs.nn.save, and read it with fs.nn.load into a model that is built the same way."


def save_pretrained(model: Any, folder: Location, *, tokenizer_from: Location | None = None) -> None:
    """Write config.json and model.safetensors into `folder`, which is made if need be.

    `tokenizer_from` is a folder or a name on the hub, whose tokenizer and settings for generation are copied too.
    Each file is replaced whole or not at all, so `model` may be one that was loaded from that very folder.
    """
    kind, head = _names_of(model)
    if not isinstance(folder, str | os.PathLike):
        raise bad_type(f"The folder must be a string or a Path, but is a {type(folder).__name__}.")
    tensors = _tensors_of(model)
    _require_plain(model, tensors)
    dtype = max(tensors.values(), key=np.size).dtype.name
    options = {"architectures": [head], "model_type": kind, "torch_dtype": dtype, **model.config._to_options()}
    target = Path(folder).expanduser()
    try:
        files = {} if tokenizer_from is None else _text_files(tokenizer_from)
        files["config.json"] = json.dumps(options, indent=2).encode() + b"\n"
        target.mkdir(parents=True, exist_ok=True)
        write(target / WHOLE, tensors, {"format": "pt"})
        for name, data in files.items():
            with replacing(target / name) as temporary:
                temporary.write_bytes(data)
    except fs.Error:
        raise
    except OSError as error:
        raise FileError(f"Cannot save the model in {folder}: {error}.") from None


def _names_of(model: Any) -> tuple[str, str]:
    """Its `model_type`, and its name among the `architectures`."""
    for kind, family in FAMILIES.items():
        for head, build in family.heads.items():
            if type(model) is build and getattr(model.config, "model_type", kind) == kind:
                return kind, head
    cause = f"save_pretrained takes a model of fusile.models and then a folder, but was given a {type(model).__name__}."
    raise bad_type(cause, "for any other module, call fs.nn.save.")


def _tensors_of(model: Any) -> dict[str, np.ndarray]:
    """Its arrays by path. An architecture whose files differ from that has a method `_stored`, which converts them."""
    tensors = {path: np.asarray(array) for path, array in nn.arrays(model).items()}
    for path, part, _ in walk(model):
        if isinstance(part, nn.QuantizedMatrix):
            raise bad_value(f"`{path}` is quantised, which transformers could not read.", _OTHER_WAY)
        if isinstance(part, nn.BatchNorm):  # PyTorch reports a missing counter as an untrained weight.
            tensors[f"{path}.num_batches_tracked"] = np.zeros((), np.int64)
    return model._stored(tensors) if hasattr(model, "_stored") else tensors


def _require_plain(model: Any, tensors: dict[str, np.ndarray]) -> None:
    """Builds the model again as loading would, which copies nothing. What the files would lose then differs."""
    cause = "The model has layers or options that its config does not describe, so it would load as another."
    weights = Weights(tensors, "the model")
    try:
        again = type(model)(model.config, weights)
        weights.finish()
    except BadValue as error:
        raise bad_value(f"{cause} ({str(error).splitlines()[0]})", _OTHER_WAY) from None
    if fs.tree.structure(again) != fs.tree.structure(nn.unfreeze(model)):
        raise bad_value(cause, _OTHER_WAY)


def _text_files(name_or_folder: Location) -> dict[str, bytes]:
    source = source_of(name_or_folder)
    files = {path.name: read_bytes(path) for path in map(source.find, _TEXT_FILES) if path is not None}
    if "tokenizer.json" not in files:
        files["tokenizer.json"] = load_tokenizer(name_or_folder).backend.to_str().encode()
    return files

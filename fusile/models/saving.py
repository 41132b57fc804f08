"""Writing a model as a folder that `from_pretrained` and transformers both read."""

from __future__ import annotations

import json
import os
from pathlib import Path
from typing import Any

import numpy as np

import fusile as fs
from fusile.models.architecture import tensors_for
from fusile.models.gguf.locating import gguf_paths
from fusile.models.language import NoHead
from fusile.models.loading import FAMILIES
from fusile.models.mapping import WHOLE
from fusile.models.sources import read_bytes, source_of
from fusile.models.tokenizer import load_tokenizer
from fusile.nn.errors import FileError, bad_type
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

    `tokenizer_from` names a model, whose tokenizer and settings for generation are copied too.
    Each file is replaced whole or not at all, so `model` may be one that was loaded from that very folder.
    """
    kind, head = _names_of(model)
    if not isinstance(folder, str | os.PathLike):
        raise bad_type(f"The folder must be a string or a Path, but is a {type(folder).__name__}.")
    tensors = tensors_for(model, FAMILIES[kind].heads[head], _OTHER_WAY)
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
                is_bare = isinstance(getattr(model, "lm_head", None), NoHead)
                return kind, head if not is_bare else next(name for name, x in family.heads.items() if x is not build)
    cause = f"save_pretrained takes a model of fusile.models and then a folder, but was given a {type(model).__name__}."
    raise bad_type(cause, "for any other module, call fs.nn.save.")


def _text_files(name_or_folder: Location) -> dict[str, bytes]:
    files = {}
    if gguf_paths(name_or_folder, None, None) is None:
        found = map(source_of(name_or_folder).find, _TEXT_FILES)
        files = {path.name: read_bytes(path) for path in found if path is not None}
    if "tokenizer.json" not in files:
        tokenizer = load_tokenizer(name_or_folder)
        files["tokenizer.json"] = tokenizer.backend.to_str().encode()
        if tokenizer.chat_template is not None:
            files.setdefault("chat_template.jinja", tokenizer.chat_template.encode())
    return files

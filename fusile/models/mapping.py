"""A model's safetensors files, whole or in shards, as read-only views that are read from the disk when used."""

from __future__ import annotations

import math
import mmap
from pathlib import Path

import numpy as np

from fusile.models.sources import Source, read_json
from fusile.nn.errors import bad_value
from fusile.nn.tensor_files import dtype_in, opened

WHOLE, INDEX = "model.safetensors", "model.safetensors.index.json"


def tensors_of(source: Source) -> dict[str, np.ndarray]:
    fix = (
        "fusile reads no pytorch_model.bin, since loading a pickle can run any code. If you trust one, load it with "
        "transformers and call save_pretrained, which writes safetensors. For a GGUF file, pass gguf_file=."
    )
    path = source.require(WHOLE, INDEX, fix=fix)
    return mapped(path) if path.name == WHOLE else _sharded(source, path)


def _sharded(source: Source, index: Path) -> dict[str, np.ndarray]:
    places = read_json(index).get("weight_map")
    if not isinstance(places, dict) or not all(isinstance(shard, str) for shard in places.values()):
        raise bad_value(f"{index} must have a `weight_map` from the names of tensors to the names of files.")
    tensors: dict[str, np.ndarray] = {}
    for shard in sorted(set(places.values())):
        held = mapped(source.require(shard, fix=f"{INDEX} lists that shard, so copy or download it too."))
        for name in held:
            if places.get(name) != shard:
                where = f"puts it in {places[name]}" if name in places else "does not list it"
                raise bad_value(f"{shard} holds `{name}`, but {index} {where}.", "save or download the model again.")
        tensors |= held
    for name, shard in places.items():
        if name not in tensors:
            raise bad_value(f"{index} puts `{name}` in {shard}, which lacks it.", "save or download the model again.")
    return tensors


def mapped(path: Path) -> dict[str, np.ndarray]:
    """The tensors of one file.

    The library only gives copies, so it serves to check the header: that the tensors have the sizes that their shapes
    need, and cover the rest of the file with no gap or overlap. Their order then gives their places.
    """
    tensors = {}
    with opened(path) as (file, _), open(path, "rb") as stream:
        memory = mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ)
        offset = 8 + int.from_bytes(memory[:8], "little")
        for name in file.offset_keys():
            dtype, shape = dtype_in(file, name, path), file.get_slice(name).get_shape()
            try:
                tensors[name] = np.frombuffer(memory, dtype, math.prod(shape), offset).reshape(shape)
            except ValueError as error:
                raise bad_value(f"`{name}` in {path} cannot have the shape {shape}: {error}.") from None
            offset += tensors[name].nbytes
    return tensors

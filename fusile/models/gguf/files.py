"""The tensors and metadata of any GGUF file."""

from __future__ import annotations

import dataclasses
import math
import mmap
import os
import struct
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from fusile.nn.errors import bad_type, bad_value, file_error, optional
from fusile.nn.quantized.blocks import BLOCK_FORMATS
from fusile.nn.quantized.matrix import QuantizedMatrix
from fusile.nn.tensor_files import Location

_START = struct.Struct("<4sI")
_VERSIONS = (2, 3)
_AGAIN = "download or convert it again."


@dataclasses.dataclass(frozen=True, eq=False)
class GGUFTensor:
    """`type` is GGUF's name, such as "F16" or "Q4_K". `shape` counts numbers, in NumPy's order of axes.

    `data` is a read-only view of the file: the numbers of a plain type, or else the bytes of each row's blocks.
    """

    name: str
    type: str
    shape: tuple[int, ...]
    data: np.ndarray = dataclasses.field(repr=False)

    def dequantize(self) -> np.ndarray:
        """The numbers as a new array of float32, or of float64 if float32 would round them."""
        if self.data.dtype != np.uint8:
            return self.data.astype(np.promote_types(self.data.dtype, np.float32))
        if self.type.lower() in BLOCK_FORMATS:
            return as_matrix(self).dequantize().reshape(self.shape)
        gguf = optional("gguf", "Decoding a GGUF tensor", extra="models")
        try:
            return gguf.dequantize(self.data, gguf.GGMLQuantizationType[self.type])
        except NotImplementedError:
            raise bad_value(f"The tensor `{self.name}` has the type {self.type}, which cannot be decoded.") from None


@dataclasses.dataclass(frozen=True, eq=False)
class GGUFFile:
    """A value in `metadata` is a number, a bool, a string, an array of numbers, or a list of strings or lists."""

    path: Path
    metadata: dict[str, Any] = dataclasses.field(repr=False)
    tensors: dict[str, GGUFTensor] = dataclasses.field(repr=False)


def read_gguf(path: Location) -> GGUFFile:
    """Map a GGUF file of any architecture. Only its header is read now."""
    if not isinstance(path, str | os.PathLike):
        raise bad_type(f"The path of a GGUF file must be a string or a Path, but is a {type(path).__name__}.")
    path = Path(path).expanduser()
    optional("gguf", "Reading a GGUF file", extra="models")
    from fusile.models.gguf.parsing import Reader

    try:
        _check_start(path)
        with open(path, "rb") as stream:
            memory = mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ)
    except OSError as error:
        raise file_error(f"read {path}", error) from None
    try:
        metadata, found = Reader(memory, _START.size).read()
    except ValueError as error:
        raise bad_value(f"{path} is truncated or damaged: {error}.", _AGAIN) from None
    return GGUFFile(path, metadata, {x.name: GGUFTensor(x.name, x.type.name, x.shape, data) for x, data in found})


def joined(paths: Sequence[Path]) -> GGUFFile:
    """A model from all its files. If it is split, the first part has the metadata and each has some tensors."""
    parts = [read_gguf(path) for path in paths]
    tensors: dict[str, GGUFTensor] = {}
    for number, part in enumerate(parts):
        place, count = part.metadata.get("split.no", 0), part.metadata.get("split.count", 1)
        if type(place) is not int or type(count) is not int:
            raise bad_value(f"`split.no` and `split.count` in {part.path} must be integers.", _AGAIN)
        if (place, count or 1) != (number, len(parts)):  # A model that was joined again has the count 0.
            cause = f"{part.path} is number {place + 1} of the {count} parts of a split model, but is not named so."
            raise bad_value(
                cause, f"keep the parts in one folder, with names that end as -00001-of-{count:05}.gguf does."
            )
        if repeated := sorted(tensors.keys() & part.tensors.keys()):
            raise bad_value(f"{part.path} holds `{repeated[0]}`, and so does an earlier part.", _AGAIN)
        tensors |= part.tensors
    return dataclasses.replace(parts[0], tensors=tensors)


def as_matrix(tensor: GGUFTensor) -> QuantizedMatrix:
    """The rows of a tensor of blocks, with no copy."""
    if tensor.type.lower() not in BLOCK_FORMATS:
        known = ", ".join(["F32", "F16", "BF16", *BLOCK_FORMATS]).upper()
        cause = f"The tensor `{tensor.name}` has the type {tensor.type}, which fusile cannot multiply by."
        raise bad_value(cause, f'pass dtype="bfloat16" to decode it, or use a file whose types are among {known}.')
    rows = tensor.data.reshape(math.prod(tensor.shape[:-1]), tensor.data.shape[-1])
    return QuantizedMatrix.from_gguf(rows, tensor.type)


def _check_start(path: Path) -> None:
    if path.exists() and not path.is_file():  # Opening a pipe would wait for ever.
        raise OSError("it is not a regular file")
    with open(path, "rb") as stream:
        start = stream.read(_START.size)
    if start.startswith(b"version "):
        raise bad_value(f"{path} is a Git LFS pointer, not the GGUF file itself.", "run `git lfs pull`.")
    if not b"GGUF".startswith(start[:4]):
        raise bad_value(f"{path} is not a GGUF file: it starts with {start[:4]!r}, not the magic b'GGUF'.")
    if len(start) < _START.size:
        raise bad_value(f"{path} is {'truncated' if start else 'empty'}.", _AGAIN)
    if int.from_bytes(start[4:], "big") in _VERSIONS:
        cause = f"{path} is in big-endian byte order, but fusile reads only little-endian."
        raise bad_value(cause, "run `gguf-convert-endian FILE little` on a copy.")
    if (version := _START.unpack(start)[1]) not in _VERSIONS:
        raise bad_value(f"{path} has the GGUF version {version}, but fusile reads only 2 and 3.", _AGAIN)

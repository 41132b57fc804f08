"""The tensors and metadata of any GGUF file."""

from __future__ import annotations

import dataclasses
import math
import os
import struct
from pathlib import Path
from typing import Any

import ml_dtypes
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
        return as_matrix(self).dequantize().reshape(self.shape)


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
        try:
            reader = Reader(path)
        except (ValueError, KeyError) as error:
            cause = error.args[0] if isinstance(error, KeyError) else error
            raise bad_value(f"{path} is truncated or damaged: {cause}.", _AGAIN) from None
    except OSError as error:
        raise file_error(f"read {path}", error) from None
    return GGUFFile(path, reader.metadata(), {tensor.name: _tensor(tensor) for tensor in reader.tensors})


def as_matrix(tensor: GGUFTensor) -> QuantizedMatrix:
    """The rows of a tensor of blocks, with no copy."""
    if tensor.type.lower() not in BLOCK_FORMATS:
        known = ", ".join(["F32", "F16", "BF16", *BLOCK_FORMATS]).upper()
        cause = f"The tensor `{tensor.name}` has the type {tensor.type}, which fusile cannot decode."
        raise bad_value(cause, f"use a file whose types are among {known}.")
    rows = tensor.data.reshape(math.prod(tensor.shape[:-1]), tensor.data.shape[-1])
    return QuantizedMatrix.from_gguf(rows, tensor.type)


def _tensor(found: Any) -> GGUFTensor:
    kind = found.tensor_type.name
    data = found.data.view(ml_dtypes.bfloat16) if kind == "BF16" else found.data
    return GGUFTensor(found.name, kind, tuple(found.shape.tolist()[::-1]), data)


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

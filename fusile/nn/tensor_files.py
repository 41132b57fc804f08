"""Reading and writing safetensors files: with a version, atomically, and with errors that name the cause."""

from __future__ import annotations

import contextlib
import os
import stat
import uuid
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
import safetensors
import safetensors.numpy

from fusile.nn.errors import bad_type, bad_value, file_error

VERSION = 1
VERSION_KEY = "fusile.checkpoint_version"

_STORED_AS = {
    "bool": "BOOL",
    "complex64": "C64",
    np.dtype(ml_dtypes.bfloat16).name: "BF16",
    **{f"float{bits}": f"F{bits}" for bits in (16, 32, 64)},
    **{f"{kind}{bits}": f"{kind[0].upper()}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64)},
}
_READ_AS = {stored: np.dtype(name) for name, stored in _STORED_AS.items()}

Location = str | os.PathLike[str]


def located(path: Any) -> Path:
    if not isinstance(path, str | os.PathLike):
        raise bad_type(f"The path of a checkpoint must be a string or a Path, but is a {type(path).__name__}.")
    return Path(os.path.realpath(os.path.expanduser(path)))


@contextlib.contextmanager
def opened(path: Location) -> Iterator[tuple[Any, dict[str, str]]]:
    try:
        location = located(path)
        require_file(location)
        with open(location, "rb") as stream:
            start = stream.read(16)
        try:
            file = safetensors.safe_open(location, framework="np")
        except safetensors.SafetensorError as error:
            raise bad_value(f"{path} {_diagnosis(start, location.stat().st_size, error)}") from None
    except OSError as error:
        raise file_error(f"read the checkpoint {path}", error) from None
    with file:
        metadata = dict(file.metadata() or {})
        if (version := metadata.pop(VERSION_KEY, str(VERSION))) != str(VERSION):
            cause = f"{path} has the format version {version}, but this fusile reads only up to {VERSION}."
            raise bad_value(cause, "upgrade fusile.")
        yield file, metadata


def require_file(location: Path) -> None:
    if not stat.S_ISREG(mode := location.stat().st_mode):
        raise OSError("it is a folder, not a file" if stat.S_ISDIR(mode) else "it is not a regular file")


def _diagnosis(start: bytes, size: int, error: Exception) -> str:
    if not start:
        return "is empty."
    if start[8:9] == b"{":
        header = int.from_bytes(start[:8], "little")
        reason = str(error).removeprefix("Error while deserializing header: ")
        if 8 + header > size:
            reason = f"it has {size:,} bytes, but claims {header:,} for its header alone"
        elif "not fully covered" in reason:
            reason = f"its tensors do not add up to the {size - 8 - header:,} bytes that follow its header"
        elif "invalid offset" in reason:
            reason += ", which overlaps another or leaves a gap"
        return f"is truncated or damaged ({reason}).\nFix: copy or save it again."
    if start.startswith(b"version https://"):
        return "is a Git LFS pointer, not the file that it stands for.\nFix: run `git lfs pull`."
    if start.startswith((b"PK\x03\x04", b"\x80")):
        return (
            "is not a safetensors file, but a zip archive or a pickle, as np.savez and torch.save write.\n"
            "Fix: load it with the library that wrote it, and save it with safetensors."
        )
    return "is not a safetensors file, or is truncated."


def dtype_in(file: Any, name: str, path: Location) -> np.dtype:
    """The dtype of a tensor in an opened file."""
    if (stored := file.get_slice(name).get_dtype()) not in _READ_AS:
        raise bad_value(f"`{name}` in {path} is {stored}, which fusile cannot read.", "save it as bfloat16.")
    return _READ_AS[stored]


def read(path: Location) -> tuple[dict[str, np.ndarray], dict[str, str]]:
    """The arrays and the metadata of a file. The arrays are writable copies."""
    with opened(path) as (file, metadata):
        for name in file.keys():
            dtype_in(file, name, path)
        return {name: np.require(file.get_tensor(name), requirements=["A", "W"]) for name in file.keys()}, metadata


def write(path: Location, arrays: Mapping[str, Any], metadata: Mapping[str, str]) -> None:
    """Replace a file atomically with one that holds these arrays, the metadata and the format version."""
    if not isinstance(metadata, Mapping) or not all(isinstance(x, str) for pair in metadata.items() for x in pair):
        raise bad_type("`metadata` must map strings to strings.", "convert other values with str or json.dumps.")
    if VERSION_KEY in metadata:
        raise bad_value(f"The metadata key `{VERSION_KEY}` is reserved.")
    tensors = {name: _stored(name, value) for name, value in arrays.items()}
    try:
        with replacing(located(path)) as temporary:
            safetensors.numpy.save_file(tensors, temporary, {**metadata, VERSION_KEY: str(VERSION)})
    except (OSError, safetensors.SafetensorError) as error:
        raise file_error(f"write the checkpoint {path}", error) from None


def _stored(name: str, value: Any) -> np.ndarray:
    array = np.asarray(value, order="C")  # safetensors writes the memory as it lies, whatever the strides.
    if name == "__metadata__":
        raise bad_value("The path `__metadata__` cannot be saved: safetensors keeps its metadata there.", "rename it.")
    if array.dtype.name not in _STORED_AS:
        kind = array.dtype if hasattr(value, "dtype") else type(value).__name__
        raise bad_type(f"`{name}` is of the type {kind}, which a checkpoint cannot hold.")
    return array


@contextlib.contextmanager
def replacing(target: Path) -> Iterator[Path]:
    """A new file beside `target`, which takes its place and its permissions once it is whole on the disk."""
    if not target.parent.is_dir():
        raise FileNotFoundError(f"there is no folder {target.parent}")
    if target.exists():
        require_file(target)
    temporary = target.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        temporary.touch(exist_ok=False)
        mode = stat.S_IMODE((target if target.exists() else temporary).stat().st_mode)
        yield temporary
        with open(temporary, "rb+") as stream:
            os.chmod(temporary, mode)
            os.fsync(stream.fileno())
        os.replace(temporary, target)
    finally:
        temporary.unlink(missing_ok=True)
    with contextlib.suppress(OSError):  # Not every file system can sync a folder.
        folder = os.open(target.parent, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)

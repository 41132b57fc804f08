"""Checkpoints: safetensors files with one tensor for each path of a model."""

from __future__ import annotations

import contextlib
import dataclasses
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

import fusile as fs
from fusile.nn import paths
from fusile.nn.errors import bad_type, bad_value
from fusile.nn.paths import Model, is_float

VERSION = 1
VERSION_KEY = "fusile.checkpoint_version"
TRAINING = "_training."
"""How the names of a trainer's own arrays start."""

_STORED_AS = {
    "bool": "BOOL",
    "complex64": "C64",
    np.dtype(ml_dtypes.bfloat16).name: "BF16",
    **{f"float{bits}": f"F{bits}" for bits in (16, 32, 64)},
    **{f"{kind}{bits}": f"{kind[0].upper()}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64)},
}

Location = str | os.PathLike[str]


class FileError(fs.Error, OSError):
    """A checkpoint cannot be read or written."""


class MissingFile(FileError, FileNotFoundError):
    """A checkpoint, or the folder for one, does not exist."""


@dataclasses.dataclass(frozen=True)
class LoadReport:
    """What `load_partial` did with each path."""

    loaded: tuple[str, ...]
    missing: tuple[str, ...]
    """In the model, but not in the file."""
    unexpected: tuple[str, ...]
    """In the file, but not in the model."""
    mismatched: dict[str, str]
    """In both, with the reason why it does not fit."""

    def __str__(self) -> str:
        return "\n  ".join([f"Loaded {len(self.loaded)} of the model's arrays.", *_faults(self)])


def save(model: Any, path: Location, *, metadata: Mapping[str, str] | None = None) -> None:
    """Write every array of `model`, a module or any pytree. The file is replaced whole or not at all."""
    if isinstance(model, str | os.PathLike):
        raise bad_type("`save` takes the model first, and then the path.")
    arrays = paths.arrays(model)
    for name in arrays:
        if name.startswith(TRAINING):
            raise bad_value(f"The path `{name}` cannot be saved: `fit` keeps its own arrays there.", "rename it.")
    write(path, arrays, {} if metadata is None else metadata)


def load(model: Model, path: Location) -> Model:
    """A copy of `model` with the arrays of a file, which must have the same paths and shapes."""
    return matched(model, read(path)[0], path)


def load_partial(model: Model, path: Location) -> tuple[Model, LoadReport]:
    """A copy of `model` with those arrays of a file that fit, and a report of the others."""
    taken, report = _compared(model, read(path)[0])
    return _filled(model, taken), report


def load_metadata(path: Location) -> dict[str, str]:
    """The metadata of a file, without reading its arrays."""
    with _opened(path) as (_, metadata):
        return metadata


def matched(model: Model, arrays: Mapping[str, np.ndarray], source: Any) -> Model:
    """A copy of `model` with `arrays`, or an error that lists all that do not fit. `source` is where they are from."""
    taken, report = _compared(model, arrays)
    if faults := _faults(report):
        fix = "build the model as it was when saved, or take only what fits with fs.nn.load_partial."
        raise bad_value("\n  ".join([f"{source} does not match the model:", *faults]), fix)
    return _filled(model, taken)


def _faults(report: LoadReport) -> list[str]:
    return [
        *(f"`{path}` is missing from the file" for path in report.missing),
        *(f"`{path}` is not in the model" for path in report.unexpected),
        *(f"`{path}` {reason}" for path, reason in report.mismatched.items()),
    ]


def _compared(model: Any, arrays: Mapping[str, np.ndarray]) -> tuple[dict[str, np.ndarray], LoadReport]:
    wanted, taken, mismatched = paths.arrays(model), {}, {}
    for path, leaf in wanted.items():
        if path in arrays:
            result = _converted(arrays[path], leaf if hasattr(leaf, "dtype") else np.asarray(leaf))
            if isinstance(result, str):
                mismatched[path] = result
            else:
                taken[path] = result
    missing = tuple(path for path in wanted if path not in arrays)
    unexpected = tuple(path for path in arrays if path not in wanted and not path.startswith(TRAINING))
    return taken, LoadReport(tuple(taken), missing, unexpected, mismatched)


def _converted(array: np.ndarray, like: Any) -> np.ndarray | str:
    """`array` in the dtype of `like`, or the reason why it cannot take its place."""
    dtype = np.dtype(like.dtype).newbyteorder("=")
    reason = f"is {array.dtype}{list(array.shape)} in the file, but {dtype}{list(like.shape)} in the model"
    if array.shape != like.shape:
        return reason
    if array.dtype == dtype:
        return array
    if is_float(array) and is_float(like):
        with np.errstate(all="ignore"):
            result = array.astype(dtype)
            fits = np.array_equal(np.isfinite(result), np.isfinite(array))
    elif array.dtype.kind in "iu" and dtype.kind in "iu":
        result = array.astype(dtype)
        fits = np.array_equal(result, array)
    else:
        return reason
    return result if fits else f"{reason}, and has values beyond that range"


def _filled(model: Model, arrays: dict[str, np.ndarray]) -> Model:
    """Each array becomes the kind of value that it replaces, so that no compiled function sees a new signature."""

    def like(old: Any, new: np.ndarray) -> Any:
        if isinstance(old, fs.DeviceArray):
            return fs.to_device(new, old.device.partition(":")[0])
        if isinstance(old, np.generic):
            return new[()]
        return new.item() if isinstance(old, int | float) else new

    before = paths.arrays(model)
    return paths.replace(model, {path: like(before[path], array) for path, array in arrays.items()})


def _location(path: Any) -> Path:
    if not isinstance(path, str | os.PathLike):
        raise bad_type(f"The path of a checkpoint must be a string or a Path, but is a {type(path).__name__}.")
    return Path(os.path.realpath(os.path.expanduser(path)))


def _file_error(action: str, path: Location, error: Exception) -> FileError:
    kind = MissingFile if isinstance(error, FileNotFoundError) else FileError
    return kind(f"Cannot {action} the checkpoint {path}: {getattr(error, 'strerror', None) or error}.")


@contextlib.contextmanager
def _opened(path: Location) -> Iterator[tuple[Any, dict[str, str]]]:
    try:
        location = _location(path)
        _require_file(location)
        with open(location, "rb") as stream:
            start = stream.read(16)
        try:
            file = safetensors.safe_open(location, framework="np")
        except safetensors.SafetensorError as error:
            raise bad_value(f"{path} {_diagnosis(start, error)}") from None
    except OSError as error:
        raise _file_error("read", path, error) from None
    with file:
        metadata = dict(file.metadata() or {})
        if (version := metadata.pop(VERSION_KEY, str(VERSION))) != str(VERSION):
            cause = f"{path} has the format version {version}, but this fusile reads only up to {VERSION}."
            raise bad_value(cause, "upgrade fusile.")
        yield file, metadata


def _require_file(location: Path) -> None:
    if not stat.S_ISREG(mode := location.stat().st_mode):
        raise OSError("it is a folder, not a file" if stat.S_ISDIR(mode) else "it is not a regular file")


def _diagnosis(start: bytes, error: Exception) -> str:
    if not start:
        return "is empty."
    if start[8:9] == b"{":
        return f"is truncated or damaged ({error}).\nFix: copy or save it again."
    if start.startswith((b"PK\x03\x04", b"\x80")):
        return (
            "is not a safetensors file, but a zip archive or a pickle, as np.savez and torch.save write.\n"
            "Fix: load it with the library that wrote it, and save it with safetensors."
        )
    return "is not a safetensors file, or is truncated."


def read(path: Location) -> tuple[dict[str, np.ndarray], dict[str, str]]:
    """The arrays and the metadata of a file. The arrays are writable copies."""
    with _opened(path) as (file, metadata):
        for name in file.keys():
            if (dtype := file.get_slice(name).get_dtype()) not in _STORED_AS.values():
                raise bad_value(f"`{name}` in {path} is {dtype}, which fusile cannot read.", "save it as bfloat16.")
        return {name: np.require(file.get_tensor(name), requirements="AW") for name in file.keys()}, metadata


def write(path: Location, arrays: Mapping[str, Any], metadata: Mapping[str, str]) -> None:
    """Replace a file atomically with one that holds these arrays, the metadata and the format version."""
    if not isinstance(metadata, Mapping) or not all(isinstance(x, str) for pair in metadata.items() for x in pair):
        raise bad_type("`metadata` must map strings to strings.", "convert other values with str or json.dumps.")
    if VERSION_KEY in metadata:
        raise bad_value(f"The metadata key `{VERSION_KEY}` is reserved.")
    tensors = {name: _stored(name, value) for name, value in arrays.items()}
    try:
        with _replacing(_location(path)) as temporary:
            safetensors.numpy.save_file(tensors, temporary, {**metadata, VERSION_KEY: str(VERSION)})
    except (OSError, safetensors.SafetensorError) as error:
        raise _file_error("write", path, error) from None


def _stored(name: str, value: Any) -> np.ndarray:
    array = np.asarray(value, order="C")  # safetensors writes the memory as it lies, whatever the strides.
    if name == "__metadata__":
        raise bad_value("The path `__metadata__` cannot be saved: safetensors keeps its metadata there.", "rename it.")
    if array.dtype.name not in _STORED_AS:
        kind = array.dtype if hasattr(value, "dtype") else type(value).__name__
        raise bad_type(f"`{name}` is of the type {kind}, which a checkpoint cannot hold.")
    return array


@contextlib.contextmanager
def _replacing(target: Path) -> Iterator[Path]:
    """A new file beside `target`, which takes its place and its permissions once it is whole on the disk."""
    if not target.parent.is_dir():
        raise FileNotFoundError(f"there is no folder {target.parent}")
    if target.exists():
        _require_file(target)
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

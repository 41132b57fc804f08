"""Checkpoints: safetensors files with one tensor for each path of a model."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Mapping
from typing import Any

import numpy as np

import fusile as fs
from fusile.nn import paths
from fusile.nn.errors import bad_type, bad_value
from fusile.nn.paths import Model, is_float
from fusile.nn.tensor_files import Location, opened, read, write

TRAINING = "_training."
"""How the names of a trainer's own arrays start."""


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
    with opened(path) as (_, metadata):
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
    known = wanted.keys() | _ignored(model)
    unexpected = tuple(path for path in arrays if path not in known and not path.startswith(TRAINING))
    return taken, LoadReport(tuple(taken), missing, unexpected, mismatched)


def _ignored(model: Any) -> set[str]:
    """The paths of what PyTorch saves for a layer, and ours does without."""
    parts = [("", model), *((part.path, part.value) for part in paths.walk(model))]
    return {paths.joined(path, name) for path, part in parts for name in getattr(type(part), "_ignored_names", ())}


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
            is_scalar = old.ndim == 0 and not old.flags.writeable
            return fs.to_device(new[()] if is_scalar else new, old.device.partition(":")[0])
        if isinstance(old, np.generic):
            return new[()]
        return new.item() if isinstance(old, int | float) else new

    before = paths.arrays(model)
    return paths.replace(model, {path: like(before[path], array) for path, array in arrays.items()})

"""The checkpoint of a run: the model's arrays under their own paths, and all else under `_training.`."""

from __future__ import annotations

import array
import dataclasses
import functools
import json
import os
import types
from collections.abc import Iterable
from typing import Any

import numpy as np

from fusile.nn import checkpoints
from fusile.nn.errors import bad_value
from fusile.nn.module import Array
from fusile.nn.paths import arrays, replace
from fusile.nn.training.history import History
from fusile.nn.training.steps import TrainingState

_VERSION = 1
_PREFIX, _ENTRY = checkpoints.TRAINING, "training"
_STATE, _EPOCHS, _STEP_LOSSES, _SUMS = (_PREFIX + name for name in ("state.", "epochs", "step_losses", "sums"))
_DEEPEST_SETTING = 8

Contents = tuple[dict[str, Array], dict[str, str]]


@dataclasses.dataclass
class Tally:
    """How far an epoch has come."""

    sums: list[float]
    """Of the loss and each metric, over the samples."""
    samples: int = 0
    steps: int = 0


def described(value: Any, path: str = "optimizer") -> dict[str, str]:
    """An optimizer's kind and each of its settings, by path, in words that are the same in every process.

    They are stored, so they come from public names alone: a later release may change any other.
    """
    if isinstance(value, np.generic) or isinstance(value, np.ndarray) and not value.ndim:
        value = value.item()
    if value is None or isinstance(value, bool | str):
        return {path: repr(value)}
    if isinstance(value, int | float):
        return {path: repr(float(value)).removesuffix(".0")}
    parts: dict[Any, Any] = {}
    kind = name if isinstance(name := getattr(value, "__name__", None), str) else type(value).__name__
    if isinstance(value, functools.partial):
        parts = {**dict(enumerate((value.func, *value.args))), **value.keywords}
    elif isinstance(value, types.FunctionType):
        held = {name: cell.cell_contents for name, cell in zip(value.__code__.co_freevars, value.__closure__ or ())}
        parts = {name: item for name, item in held.items() if isinstance(item, int | float)}
    elif isinstance(value, tuple | list | dict):
        kind, parts = f"{len(value)} items", dict(value.items() if isinstance(value, dict) else enumerate(value))
    elif not isinstance(value, type | types.ModuleType):
        fields = [field.name for field in dataclasses.fields(value)] if dataclasses.is_dataclass(value) else []
        names = _public(fields) or _public(getattr(value, "__dict__", ()))
        parts = {name: getattr(value, name, None) for name in names}
    found = {path: kind}
    for name, item in parts.items() if path.count(".") < _DEEPEST_SETTING else ():
        found |= described(item, f"{path}.{name}")
    return found


def _public(names: Iterable[str]) -> list[str]:
    return [name for name in names if not name.startswith("_")]


def _rest(state: TrainingState) -> TrainingState:
    return dataclasses.replace(state, model=None)


def save(path: Any, settings: dict[str, Any], state: TrainingState, history: History, tally: Tally) -> None:
    held = arrays(state.model) | {_STATE + name: value for name, value in arrays(_rest(state)).items()}
    held[_EPOCHS] = np.array(list(history.values()), np.float64)
    held[_STEP_LOSSES], held[_SUMS] = history.step_losses, np.array(tally.sums, np.float64)
    entry = {"version": _VERSION, "settings": settings, "samples": tally.samples, "steps": tally.steps}
    checkpoints.write(path, {name: np.asarray(value) for name, value in held.items()}, {_ENTRY: json.dumps(entry)})


def restored(
    path: Any, contents: Contents, settings: dict[str, Any], like: TrainingState, history: History
) -> tuple[TrainingState, Tally]:
    """The state in a checkpoint, and how far its epoch had come. It fills `history`."""
    (held, metadata), source = contents, os.fspath(path)
    if _ENTRY not in metadata or _EPOCHS not in held:
        fix = "load it with fs.nn.load, and fit the result with another checkpoint path."
        raise bad_value(f"{source} holds a model, but no training run to resume.", fix)
    try:
        entry = json.loads(metadata[_ENTRY])
        if entry["version"] == _VERSION:
            saved, tally = dict(entry["settings"]), Tally(held[_SUMS].tolist(), entry["samples"], entry["steps"])
            step_losses = array.array("d", held[_STEP_LOSSES].tolist())
    except (ValueError, KeyError, TypeError) as error:
        raise bad_value(f"The record of the run in {source} is damaged: {error!r}.") from error
    if entry["version"] != _VERSION:
        cause = f"{source} has version {entry['version']} of the training format, but this fusile reads {_VERSION}."
        raise bad_value(cause, "upgrade fusile.")
    # An optimizer may gain a setting in a later release, which is no reason to refuse its older checkpoints.
    changes = [
        f"\n  {name}: {saved.get(name)} then, {settings.get(name)} now"
        for name in {**saved, **settings}
        if saved.get(name) != settings.get(name) and (name in saved or not name.startswith("optimizer."))
    ]
    if changes:
        fix = "pass the same again, or start a new run from the weights with fs.nn.load."
        raise bad_value(f"{source} is from a run with other settings:{''.join(changes)}", fix)
    model = checkpoints.matched(like.model, {k: v for k, v in held.items() if not k.startswith(_PREFIX)}, source)
    others = {name.removeprefix(_STATE): value for name, value in held.items() if name.startswith(_STATE)}
    state = replace(checkpoints.matched(_rest(like), others, source), model=model)
    history._columns, history._step_losses = dict(zip(history, held[_EPOCHS].tolist())), step_losses
    return state, tally

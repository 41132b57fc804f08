"""The parts of a model by path, such as `blocks.0.weight`, and which of them train."""

from __future__ import annotations

import copy
import dataclasses
import difflib
import fnmatch
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple, TypeVar

import numpy as np

import fusile as fs
from fusile.nn.errors import BadValue, bad_type, bad_value
from fusile.nn.module import Array

Model = TypeVar("Model")

KEEP: Any = "keep"
"""What a change to `map_parts` returns for a part that is to stay, and be looked into."""


class Part(NamedTuple):
    path: str
    value: Any
    """A leaf, or a layer: any dataclass."""
    is_fixed: bool
    """Whether it is frozen, or a buffer."""


def is_layer(value: Any) -> bool:
    return dataclasses.is_dataclass(type(value))


def is_float(value: Any) -> bool:
    if not hasattr(value, "dtype"):
        return isinstance(value, float)
    return value.dtype.kind == "f" or value.dtype.name == "bfloat16"


def joined(*names: str) -> str:
    return ".".join([name for name in names if name])


def _name(step: Any) -> str:
    return step.name if hasattr(step, "name") else str(step.idx if hasattr(step, "idx") else step.key)


def _own_parts(node: Any) -> tuple[list[Part], Any]:
    """The leaves and layers that no other layer in `node` holds, and the structure around them."""
    found, structure = fs.tree.flatten_with_path(node, lambda item: item is not node and is_layer(item))
    inline, buffers, frozen = getattr(type(node), "_inline", None), getattr(type(node), "buffers", ()), _frozen_in(node)
    if not isinstance(buffers, tuple | list):  # A field of that name.
        buffers = ()
    parts = []
    for steps, value in found:
        names = [_name(step) for step in steps]
        path = joined(*names[names[:1] == [inline] :])
        parts.append(Part(path, value, path in frozen or bool(names) and names[0] in buffers))
    return parts, structure


def _frozen_in(layer: Any) -> tuple[str, ...]:
    return getattr(layer, "_frozen", ()) if is_layer(layer) else ()


def walk(tree: Any, prefix: str = "", is_fixed: bool = False) -> Iterator[Part]:
    """Every leaf and layer inside `tree`, each layer before what it holds."""
    for own in _own_parts(tree)[0]:
        part = Part(joined(prefix, own.path), own.value, is_fixed or own.is_fixed)
        yield part
        if is_layer(part.value):
            yield from walk(part.value, part.path, part.is_fixed)


def map_parts(change: Callable[[str, Any], Any], tree: Model, prefix: str = "") -> Model:
    """`tree` with `change(path, value)` in the place of each leaf and layer inside it, unless that gives `KEEP`."""
    parts, structure = _own_parts(tree)
    values = []
    for part in parts:
        path = joined(prefix, part.path)
        value = change(path, part.value)
        if value is KEEP:
            value = map_parts(change, part.value, path) if is_layer(part.value) else part.value
        values.append(value)
    return structure.unflatten(values)


def _leaves(tree: Any) -> dict[str, Part]:
    found: dict[str, Part] = {}
    for part in walk(tree):
        if not is_layer(part.value):
            if part.path in found:
                raise bad_value(f"Two arrays have the path `{part.path}`.", "rename a key that has a dot in it.")
            found[part.path] = part
    return found


def arrays(model: Any) -> dict[str, Array]:
    """Every array of a model, or of any pytree, by its path. These are what a checkpoint holds."""
    return {path: part.value for path, part in _leaves(model).items()}


def parameters(model: Any) -> dict[str, Array]:
    """The arrays that train, by path: those of floats that are neither frozen nor buffers."""
    return {path: part.value for path, part in _leaves(model).items() if not part.is_fixed and is_float(part.value)}


def replace(model: Model, parts: Mapping[str, Any] | None = None, /, **attributes: Any) -> Model:
    """A copy of `model` with new arrays or layers at some paths, or with new attributes. No `__init__` runs.

    A Python number in the place of an array with no axes becomes such an array, so that it stays a leaf.
    """
    if parts:
        pending = dict(parts)
        changed = map_parts(lambda path, old: _like(old, pending.pop(path)) if path in pending else KEEP, model)
        if pending:
            raise _unknown(next(iter(pending)), [part.path for part in walk(model)])
        model = changed
    if attributes:
        if not is_layer(model):
            cause = f"A {type(model).__name__} is not a module or a dataclass, so it has no attributes to replace."
            raise bad_type(cause, "pass a dict of paths: fs.nn.replace(model, {path: value}).")
        model = copy.copy(model)
        for name in list(getattr(model, "__dict__", ())):
            if isinstance(getattr(type(model), name, None), functools.cached_property):  # It would be stale.
                object.__delattr__(model, name)
        for name, value in attributes.items():
            if not hasattr(model, name):
                raise bad_value(f"A {type(model).__name__} has no attribute `{name}`.")
            object.__setattr__(model, name, _like(getattr(model, name), value))
    return model


def _like(old: Any, new: Any) -> Any:
    if hasattr(new, "dtype") or not isinstance(new, int | float) or not hasattr(old, "dtype") or old.shape != ():
        return new
    array = np.asarray(new, old.dtype if is_float(old) else np.result_type(old.dtype, new))
    return array[()] if isinstance(old, np.generic) else array


def _unknown(path: str, known: list[str]) -> BadValue:
    close = difflib.get_close_matches(str(path), known, 1)
    fix = f"did you mean `{close[0]}`?" if close else "list the paths with fs.nn.arrays(model)."
    return bad_value(f"The model has nothing at `{path}`.", fix)


def freeze(model: Model, *patterns: str) -> Model:
    """A copy whose arrays at or under these paths do not train; with no path, none does. `*` matches any text."""
    return _marked(model, patterns, True)


def unfreeze(model: Model, *patterns: str) -> Model:
    """The opposite of `freeze`. Buffers stay as they are."""
    return _marked(model, patterns, False)


def _matches(path: str, pattern: str) -> bool:
    return path == pattern or fnmatch.fnmatchcase(path, pattern) or fnmatch.fnmatchcase(path, f"{pattern}.*")


def chosen_paths(model: Any, patterns: tuple[str, ...]) -> set[str]:
    """The paths of the arrays at or under any of `patterns`, or of all if there is none."""
    paths = list(arrays(model))
    for pattern in patterns:
        if not isinstance(pattern, str):
            raise bad_type(f"A path is a string, but this is a {type(pattern).__name__}.", "pass each on its own.")
        if not any(_matches(path, pattern) for path in paths):
            raise _unknown(pattern, [part.path for part in walk(model)])
    return {path for path in paths if not patterns or any(_matches(path, pattern) for pattern in patterns)}


def _marked(model: Model, patterns: tuple[str, ...], is_frozen: bool) -> Model:
    chosen = chosen_paths(model, patterns)

    def mark(prefix: str, node: Any) -> Any:
        """Each layer lists its own frozen arrays, so they stay frozen when it is put into another model."""
        parts, structure = _own_parts(node)
        own = {part.path for part in parts if not is_layer(part.value) and joined(prefix, part.path) in chosen}
        values = [mark(joined(prefix, path), value) if is_layer(value) else value for path, value, _ in parts]
        node, before = structure.unflatten(values), set(_frozen_in(node))
        after = before | own if is_frozen else before - own
        if after and not (is_layer(node) and hasattr(node, "__dict__")):
            cause = (
                f"`{joined(prefix, min(after))}` is held by a {type(node).__name__}, which cannot mark it as frozen."
            )
            raise bad_type(cause, "put it in a module, or in a dataclass with no slots.")
        if after:
            object.__setattr__(node, "_frozen", tuple(sorted(after)))
        elif before:
            object.__delattr__(node, "_frozen")
        return node

    return mark("", model)

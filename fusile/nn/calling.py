"""Calling a model: with a key if it takes one, and in a training pass."""

from __future__ import annotations

import functools
import inspect
import types
from collections.abc import Callable
from typing import Any

from fusile.nn.errors import bad_value
from fusile.nn.module import Array, Module
from fusile.nn.paths import KEEP, Model, is_layer, map_parts, replace


@functools.lru_cache(maxsize=1024)
def _names_key(function: Any) -> bool:
    try:
        return "key" in inspect.signature(function).parameters
    except (TypeError, ValueError):
        return False


def takes_key(layer: Any) -> bool:
    if isinstance(layer, functools.partial):
        return "key" not in layer.keywords and takes_key(layer.func)
    if isinstance(layer, types.MethodType):
        return takes_key(layer.__func__)
    if isinstance(layer, types.FunctionType):
        return _names_key(layer)
    if not is_layer(layer) and hasattr(layer, "__wrapped__"):
        return takes_key(layer.__wrapped__)
    return callable(layer) and _names_key(type(layer).__call__)


def call(layer: Callable[..., Any], *inputs: Any, key: Array | None = None, **options: Any) -> Any:
    """Call a module or a function, and pass the key on if it has a parameter of that name."""
    if key is not None and takes_key(layer):
        return layer(*inputs, key=key, **options)
    return layer(*inputs, **options)


class _Training(Module):
    """Stands for a layer with statistics during one training pass, and reports what each call makes of them."""

    _inline = "layer"
    layer: Any
    step: Callable[..., Any]

    def __call__(self, *inputs: Any, key: Array | None = None, **options: Any) -> Any:
        return self.step(self, *inputs, key=key, **options)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name == "layer":
            raise AttributeError(name)
        return getattr(self.layer, name)


def _keeps_statistics(value: Any) -> bool:
    return is_layer(value) and hasattr(type(value), "training_pass")


def apply(model: Model, *inputs: Any, key: Array | None = None, **options: Any) -> tuple[Any, Model]:
    """A training pass: the model's output with dropout on, and the model with its new running statistics.

    A layer that keeps statistics has a method `training_pass`, which takes what `__call__` does and returns
    `(output, new layer)`. Here it runs in the place of each call of that layer, however deep in `model`.
    """
    if _keeps_statistics(model):
        return call(model.training_pass, *inputs, key=key, **options)  # type: ignore[attr-defined]
    stand_ins: dict[str, _Training] = {}

    def stand_in(path: str, layer: Any) -> Any:
        if not _keeps_statistics(layer):
            return KEEP

        def step(caller: _Training, *inputs: Any, **options: Any) -> Any:
            if caller is not stand_ins[path]:
                cause = f"The {type(layer).__name__} at `{path}` ran as a copy, so its new statistics would be lost."
                fix = (
                    "give the module that passes it to a loop or a transform a `training_pass`, which calls "
                    "fs.nn.apply inside the body and returns the new layer from there."
                )
                raise bad_value(cause, fix)
            output, updated = call(caller.layer.training_pass, *inputs, **options)
            object.__setattr__(caller, "layer", updated)
            return output

        stand_ins[path] = _Training(layer, step)
        return stand_ins[path]

    training: Any = map_parts(stand_in, model)
    if not stand_ins:
        training = model
    output = call(training, *inputs, key=key, **options)
    return output, replace(model, {path: used.layer for path, used in stand_ins.items()})

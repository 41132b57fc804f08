"""A loaded model, and the programs that serve its calls."""

from __future__ import annotations

import functools
import math
import os
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

import fusile as fs
from fusile.importers.onnx import interpreter, narrow
from fusile.importers.onnx.errors import NeedsValues
from fusile.importers.onnx.files import read_model
from fusile.importers.onnx.graph import Plan, ancestry, outer_sources
from fusile.importers.onnx.interface import Interface, interface_of
from fusile.importers.onnx.known import is_known
from fusile.importers.onnx.planning import plan_of, plan_until
from fusile.importers.onnx.reading import Reader
from fusile.importers.onnx.tensors import frozen

_LARGEST_FIXED = 1024
"""An input with more elements is data, and a program for each of its values would never be used again."""


def load(model: str | os.PathLike[str] | bytes | Any, *, target: str = "cpu") -> Model:
    """Read an ONNX model from a path, its bytes or a `ModelProto`. `target` is as for `fs.jit`."""
    proto, external = read_model(model)
    reader = Reader(external, proto.functions)
    plan, arrays = plan_of(reader.model(proto), reader.arrays, interpreter.evaluate)
    return Model(plan, interface_of(proto.graph, plan, arrays), arrays, target)


class Model:
    """An ONNX model as a function from its inputs, in order or by name, to a list of its outputs.

    A call runs compiled, and inside `fs.jit` or a transform it is traced like any function. Get one from `load`. The
    constructor is internal.
    """

    def __init__(self, plan: Plan, interface: Interface, arrays: dict[str, np.ndarray], target: str) -> None:
        self._plan, self._interface, self._target = plan, interface, target
        self._arrays = {name: frozen(array) for name, array in arrays.items()}
        self._fixed = interface.fixed.intersection(interface.types)
        self._staged: tuple[str, ...] = ()
        self._jitted = functools.lru_cache(maxsize=64)(functools.partial(_jit, plan, interface, self._arrays, target))

    @property
    def input_names(self) -> list[str]:
        """The inputs that a call must give, in order."""
        return list(self._interface.inputs[: self._interface.required])

    @property
    def output_names(self) -> list[str]:
        return [name for name, _ in self._interface.outputs]

    @property
    def weights(self) -> dict[str, np.ndarray]:
        """The float initializers, read-only. A call takes others in their place by name: `model(x, **weights)`."""
        return {name: self._arrays[name] for name in self._interface.weights}

    def __call__(self, /, *inputs: Any, **named: Any) -> list[Any]:
        return list(map(narrow.unwrapped, self._apply(inputs, named)))

    def compile(self, /, *inputs: Any, target: Any = None, **named: Any) -> fs.Program:
        """The program for these inputs, of which any may be a `Spec`. With none, it is for the declared types."""
        if not isinstance(target, str | None):  # It is one of the model's inputs.
            named, target = {**named, "target": target}, None
        if not inputs and not named:
            inputs = tuple(map(self._interface.spec, self.input_names))
        return self._apply(inputs, named, lambda jitted: functools.partial(jitted.compile, target=target))

    def __repr__(self) -> str:
        outputs = ", ".join(f"{name}: {type_}" for name, type_ in self._interface.outputs)
        return f"<ONNX model ({self._interface.described()}) -> ({outputs})>"

    def __reduce__(self) -> tuple[Any, ...]:
        return Model, (self._plan, self._interface, self._arrays, self._target)

    def _apply(self, inputs: tuple[Any, ...], named: dict[str, Any], use: Callable[[Any], Any] | None = None) -> Any:
        """Call a jitted function, or what `use` makes of it. A value that tracing turns out to need becomes static.

        If it follows from small inputs alone, they do. Otherwise a program of its own computes it first.
        """
        if len(inputs) == 1 and isinstance(inputs[0], Mapping):
            named, inputs = {**inputs[0], **named}, ()
        given = self._interface.bind(inputs, named)
        while True:
            fixed, staged = self._fixed, self._staged
            try:
                early: dict[str, Any] = {}
                for name in () if use else staged:
                    value = self._call(len(inputs), given, early, name)
                    if isinstance(value, np.ndarray) and _is_small(value) and is_known(value):
                        early[name] = value
                return self._call(len(inputs), given, early, None, use)
            except NeedsValues as error:
                sources = ancestry(self._plan.dependence, error.names)
                needed = sources.intersection(given)
                hidden = sources.intersection(self._arrays).difference(self._plan.constants, given)
                if not hidden and all(_is_small(given[name]) for name in needed):
                    self._fixed |= needed
                else:
                    self._staged = outer_sources(self._plan, [*staged, *error.names])
                if (fixed, staged) == (self._fixed, self._staged):
                    raise

    def _call(
        self, count: int, given: dict[str, Any], early: dict[str, Any], stage: str | None, use: Any = None
    ) -> Any:
        """`early` has values that earlier stages made. The result is the value named `stage`, or else the outputs."""
        static = frozenset(name for name in self._fixed if name in given and _is_small(given[name])).union(early)
        axes = self._interface.axes(given) + ((),) * len(early)
        names, values = (*given, *early), [*map(narrow.wrapped, given.values()), *early.values()]
        jitted = self._jitted(count, names, axes, static, stage)
        return (use(jitted) if use else jitted)(*values[:count], **dict(zip(names[count:], values[count:])))


def _is_small(value: Any) -> bool:
    if isinstance(value, list):
        return all(map(_is_small, value))
    return value is None or isinstance(value, np.ndarray) and bool(math.prod(value.shape) <= _LARGEST_FIXED)


def _jit(
    plan: Plan,
    interface: Interface,
    arrays: dict[str, np.ndarray],
    target: str,
    count: int,
    names: tuple[str, ...],
    axes: tuple[tuple[tuple[int, str], ...], ...],
    static: frozenset[str],
    stage: str | None,
) -> Any:
    """The model for one spelling of a call, whose first `count` values go by position, as far as any `stage`."""
    plan = plan if stage is None else plan_until(plan, stage)
    arrays = {name: narrow.wrapped(array) for name, array in arrays.items()}
    absent = dict.fromkeys(name for name in interface.inputs[: interface.required] if name not in names)

    def onnx_model(*_inputs: Any, **_named: Any) -> Any:
        given = absent | dict(zip(interface.inputs, _inputs)) | _named
        with np.errstate(all="ignore"):
            values = interpreter.run(plan, arrays, given)
            return interface.results(values) if stage is None else values[0]

    keys = [*range(count), *names[count:]]
    dynamic = {key: dict(own) for key, name, own in zip(keys, names, axes) if name not in static}
    fixed = [key for key, name in zip(keys, names) if name in static]
    return fs.jit(onnx_model, target=target, static=fixed, dynamic=dynamic)

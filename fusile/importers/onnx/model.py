"""A loaded model, and the programs that serve its calls."""

from __future__ import annotations

import functools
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
from fusile.importers.onnx.known import is_small
from fusile.importers.onnx.planning import plan_of, summaries_of
from fusile.importers.onnx.reading import Reader
from fusile.importers.onnx.staging import Handed, Stage, handed_on, plan_of_stage
from fusile.importers.onnx.tensors import frozen


def load(model: str | os.PathLike[str] | bytes | Any, *, target: str = "cpu") -> Model:
    """Read an ONNX model from a path, its bytes or a `ModelProto`. `target` is as for `fs.jit`."""
    proto, external = read_model(model)
    reader = Reader(external, proto.functions)
    plan, arrays = plan_of(reader.model(proto), reader.arrays, interpreter.evaluate)
    return Model(plan, interface_of(proto.graph, plan, arrays), arrays, target)


class Model:
    """An ONNX model as a function from its inputs, in order or by name, to a list of its outputs.

    A call runs compiled, and inside `fs.jit` or a transform it is traced like any function. One that draws random
    numbers also takes `key=`. Get one from `load`. The constructor is internal.
    """

    def __init__(self, plan: Plan, interface: Interface, arrays: dict[str, np.ndarray], target: str) -> None:
        self._plan, self._interface, self._target = plan, interface, target
        self._arrays = {name: frozen(array) for name, array in arrays.items()}
        self._fixed = interface.fixed.intersection(interface.types)
        self._stages: tuple[Stage, ...] = ()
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
        """Call a jitted function, or what `use` makes of it. A value that tracing turns out to need is made known."""
        if len(inputs) == 1 and isinstance(inputs[0], Mapping):
            named, inputs = {**inputs[0], **named}, ()
        given, fixed = self._interface.bind(inputs, named), self._fixed
        while True:
            stages, done = () if use else self._stages, 0
            try:
                handed: dict[Handed, Any] = {}
                for stage in stages:
                    handed |= handed_on(stage, self._call(len(inputs), given, fixed, handed, stage))
                    done += 1
                return self._call(len(inputs), given, fixed, handed, None, use)
            except NeedsValues as error:
                settings, is_summary = self._settings(error.names, given)
                tried = {name for stage in stages[:done] for name in stage}
                needed = tuple(name for name in outer_sources(self._plan, error.names) if name not in tried)
                if needed and not use and (is_summary or settings <= fixed):
                    self._stages = (*stages[:done], needed, *stages[done:])
                elif not settings <= fixed:
                    fixed |= settings
                    # A mask that must be static for one whole program is still data to a plain call, which has stages.
                    if not (is_summary and (use or fs.runs_inline())):
                        self._fixed |= settings
                else:
                    raise

    def _settings(self, names: tuple[str, ...], given: dict[str, Any]) -> tuple[set[str], bool]:
        """The inputs that these values follow from, if those are small and all there is; and whether by a summary."""
        sources = ancestry(self._plan.dependence, names)
        inputs = sources.intersection(given)
        hidden = sources.intersection(self._arrays).difference(self._plan.constants, given)
        are_settings = not hidden and all(is_small(given[name]) for name in inputs)
        return inputs if are_settings else set(), not sources.isdisjoint(summaries_of(self._plan.graph.walk()))

    def _call(
        self,
        count: int,
        given: dict[str, Any],
        fixed: frozenset[str],
        handed: dict[Handed, Any],
        stage: Stage | None,
        use: Any = None,
    ) -> Any:
        """The results of a stage, or else the outputs. The first `count` values go by position."""
        static = frozenset(name for name in fixed if name in given and is_small(given[name]))
        axes = self._interface.axes(given) + tuple(each.axes(handed[each], n) for n, each in enumerate(handed))
        jitted = self._jitted(count, tuple(given), tuple(handed), axes, static, stage)
        names, values = (*given, *(each.keyword for each in handed)), [*map(narrow.wrapped, given.values())]
        values += handed.values()
        return (use(jitted) if use else jitted)(*values[:count], **dict(zip(names[count:], values[count:])))


def _jit(
    plan: Plan,
    interface: Interface,
    arrays: dict[str, np.ndarray],
    target: str,
    count: int,
    names: tuple[str, ...],
    handed: tuple[Handed, ...],
    axes: tuple[tuple[tuple[int, str], ...], ...],
    static: frozenset[str],
    stage: Stage | None,
) -> Any:
    """The model for one spelling of a call, whose first `count` values go by position, as far as any `stage`."""
    plan = plan_of_stage(plan, stage, set(names) - static, handed)
    arrays = {name: narrow.wrapped(array) for name, array in arrays.items()}
    absent = dict.fromkeys(name for name in interface.inputs[: interface.required] if name not in names)

    def onnx_model(*_inputs: Any, **_named: Any) -> Any:
        earlier = {each.name: each.value(_named.pop(each.keyword)) for each in handed}
        key = _named.pop(interface.key, None) if interface.key else None
        given = absent | dict(zip(interface.inputs, _inputs)) | _named | earlier
        with np.errstate(all="ignore"):
            values = interpreter.run(plan, arrays, given, key)
            return interface.results(values) if stage is None else dict(zip(plan.graph.outputs, values))

    keys = [*range(count), *names[count:], *(each.keyword for each in handed)]
    are_static = [name in static for name in names] + [each.is_static for each in handed]
    dynamic = {key: dict(own) for key, own, is_static in zip(keys, axes, are_static) if not is_static}
    return fs.jit(onnx_model, target=target, static=[key for key in keys if key not in dynamic], dynamic=dynamic)

"""Running a graph's nodes in turn, on NumPy's arrays or on traced ones."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

import fusile as fs
from fusile.importers.onnx import narrow, schemas
from fusile.importers.onnx.errors import BadIndex, NeedsValues, Unsupported
from fusile.importers.onnx.files import ExternalData
from fusile.importers.onnx.graph import Definition, Graph, Node, Plan, Stream, ancestry
from fusile.importers.onnx.known import is_known
from fusile.importers.onnx.planning import plan_of
from fusile.importers.onnx.reading import Reader
from fusile.importers.onnx.tensors import code_of, is_compiled
from fusile.nn.errors import BadType, BadValue, bad_type

_FAULTS = (fs.Error, ArithmeticError, AttributeError, LookupError, TypeError, ValueError)
"""What NumPy raises, in one way or another, for inputs that an operator cannot take."""


class Frame:
    """The values that a graph has made so far, and those of the graphs around it."""

    def __init__(
        self, constants: Mapping[str, Any], hidden: Mapping[str, Any], values: dict[str, Any], key: Any = None
    ) -> None:
        self.constants, self.hidden, self.values, self.key = constants, hidden, values, key

    def run(self, graph: Graph) -> list[Any]:
        for node in graph.nodes:
            self.add(node)
        return [self.fetch(name) for name in graph.outputs]

    def add(self, node: Node) -> None:
        for name, value in zip(node.outputs, self.evaluate(node)):
            self.values.setdefault(name, value)  # An earlier stage may have made it known.

    def fetch(self, name: str) -> Any:
        if not name:
            return None
        if name in self.values:
            return self.values[name]
        return _tensor(narrow.wrapped(self.constants[name])) if name in self.constants else self.hidden[name]

    def evaluate(self, node: Node) -> list[Any]:
        try:
            if isinstance(node.meaning, Definition):
                results = _expand(node.meaning, self._inputs(node, {}))
            else:
                attributes = {name: self._attribute(value) for name, value in node.attributes.items()}
                inputs = self._inputs(node, node.meaning.known)
                results = narrow.apply(node.op_type, node.meaning.function, inputs, attributes)
            results = results if isinstance(results, tuple) else (results,)
            if len(results) < len(node.outputs):
                raise Unsupported(f"{len(node.outputs)} outputs")
            return [each if each is None or isinstance(each, list) else _tensor(each) for each in results]
        except _FAULTS as error:
            raise _blamed(error, node) from error

    def _inputs(self, node: Node, known: Mapping[int, str]) -> list[Any]:
        inputs = [
            self._numbers(name, known[position]) if name and position in known else self.fetch(name)
            for position, name in enumerate(node.inputs)
        ]
        for group in node.alike:
            dtypes = {inputs[n].dtype for n in group if isinstance(inputs[n], np.ndarray | np.generic)}
            if len(dtypes) > 1:
                raise TypeError(f"its inputs must have one dtype, but are {' and '.join(sorted(map(str, dtypes)))}")
        return inputs

    def _numbers(self, name: str, role: str) -> Any:
        if name in self.constants and name not in self.values:
            return self.constants[name].tolist()
        value = self.fetch(name)
        if not is_known(value):
            raise NeedsValues(
                f"its input `{role}` depends on the values of arrays, but must be known when the model is compiled.\n"
                "Fix: compute it from shapes, constants and small inputs. Under fs.jit, list such an input in static=.",
                names=[name],
            )
        return value.tolist()

    def _attribute(self, value: Any) -> Any:
        if isinstance(value, Graph):
            return Body(value, self)
        if isinstance(value, Stream):
            return functools.partial(self._key_of, value)
        return np.asarray(value) if isinstance(value, np.ndarray) else value

    def _key_of(self, stream: Stream) -> Any:
        if self.key is None:
            raise bad_type(
                "it draws random numbers, and the call has no key.",
                "pass key=fs.random.key(0), or key_= if the model has an input named key.",
            )
        return fs.random.fold_in(self.key, stream.number)


class Body:
    """A graph that is an attribute, as a function from its inputs to a list of its outputs."""

    def __init__(self, graph: Graph, outer: Frame) -> None:
        self.graph, self._outer = graph, outer

    def __call__(self, *inputs: Any, turn: Any = None) -> list[Any]:
        """A body that runs repeatedly is given the number of its `turn`, so that each draws other numbers."""
        graph, outer = self.graph, self._outer
        if len(inputs) != len(graph.inputs):
            raise ValueError(f"its body has {len(graph.inputs)} inputs, but is given {len(inputs)}")
        key = outer.key if outer.key is None or turn is None else fs.random.fold_in(outer.key, turn)
        return Frame(outer.constants, outer.hidden, outer.values | dict(zip(graph.inputs, inputs)), key).run(graph)


def run(plan: Plan, hidden: Mapping[str, Any], given: dict[str, Any], key: Any = None) -> list[Any]:
    """A graph's outputs. `given` has its inputs, any initializers that are replaced, and what earlier stages made.

    A node that needs values holds up only those that follow from it, so one error names all that a stage could compute.
    """
    frame = Frame(plan.constants, hidden, dict(given), key)
    for node in plan.folded:
        if not frame.values.keys().isdisjoint(filter(None, node.inputs)):
            frame.add(node)
    errors, held_up = list[NeedsValues](), set[str]()
    for node in plan.graph.nodes:
        if held_up and not held_up.isdisjoint(node.reads):
            held_up.update(node.outputs)
            continue
        try:
            frame.add(node)
        except NeedsValues as error:
            errors.append(error)
            held_up.update(node.outputs)
    if errors:
        raise NeedsValues(str(errors[0]), [name for error in errors for name in error.names]) from errors[0].__cause__
    return [frame.fetch(name) for name in plan.graph.outputs]


def evaluate(node: Node, arrays: Mapping[str, np.ndarray]) -> list[Any]:
    return list(map(narrow.unwrapped, Frame(arrays, {}, {}).evaluate(node)))


def _expand(definition: Definition, inputs: Sequence[Any]) -> tuple[Any, ...]:
    """Run the function body of an operator that has no function of ours."""
    ranks = tuple((code_of(x.dtype), (None,) * x.ndim) if _is_tensor(x) else None for x in inputs)
    try:
        plan = _plan_of_body(definition, ranks)
    except Unsupported:  # A few bodies are written for given sizes, which then cannot stay symbolic.
        plan = _plan_of_body(definition, tuple(rank and (rank[0], x.shape) for rank, x in zip(ranks, inputs)))
    try:
        return tuple(run(plan, {}, dict(zip(plan.graph.inputs, inputs))))
    except NeedsValues as error:
        needed = ancestry(plan.dependence, error.names)
        raise NeedsValues(str(error), positions=[n for n, x in enumerate(plan.graph.inputs) if x in needed]) from error


def _tensor(value: Any) -> Any:
    if isinstance(value, narrow.Narrow):
        return narrow.Narrow(np.asarray(value.codes), value.dtype)
    return np.asarray(value)


def _is_tensor(value: Any) -> bool:
    return isinstance(value, np.ndarray | np.generic) and is_compiled(value.dtype)


@functools.lru_cache(maxsize=256)
def _plan_of_body(definition: Definition, types: tuple[Any, ...]) -> Plan:
    import onnx

    call, reader = onnx.NodeProto.FromString(definition.node), Reader(ExternalData(None))
    opsets = dict(definition.opsets)
    function = schemas.body_of(call, opsets[call.domain], types)
    plan, arrays = plan_of(reader.function(function, call, opsets), reader.arrays, evaluate)
    return Plan(plan.graph, arrays, (), plan.dependence)


def _blamed(error: Exception, node: Node) -> fs.Error:
    """The error again, as one of ours that names the node."""
    cause, fix = getattr(error, "cause", str(error)), getattr(error, "fix", None)
    if isinstance(error, Unsupported) and not cause.endswith("."):
        cause = f"{node.op_type} is not supported with {cause}."
    message = f"In {node.label}: {cause}" + (f"\nFix: {fix}" if fix else "")
    if isinstance(error, NeedsValues):
        return NeedsValues(message, [*error.names, *(node.inputs[n] for n in error.positions)])
    kinds = (Unsupported, Unsupported), (IndexError, BadIndex), (TypeError, BadType), (Exception, BadValue)
    return next(ours for theirs, ours in kinds if isinstance(error, theirs))(message)

"""What is settled when a graph is loaded: which nodes matter, what the constant ones give, and what a trace reads."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Set
from dataclasses import replace
from typing import Any

import numpy as np

import fusile as fs
from fusile.importers.onnx.graph import Graph, Node, Plan, ancestry, dependence_of
from fusile.importers.onnx.idioms import restated
from fusile.importers.onnx.narrow import is_narrow
from fusile.importers.onnx.registry import Operator, unregistered
from fusile.importers.onnx.tensors import frozen, is_compiled, is_float

_FEW_INTEGERS = 64
"""So few tend to be axes, sizes or indices."""
_SMALL_BYTES = 1 << 16
_SEARCHED = {"NonZero": 1, "Compress": 2, "Unique": 0}
"""The position of the input whose elements decide the shape that each of these operators makes."""
_COUNTING = "NonZero", "Compress"
_SUMMARIES = "ReduceSum", "ReduceMax", *_COUNTING
"""They make a length of data, such as a mask, whose values change far more often than a setting's."""

_Evaluate = Callable[[Node, dict[str, np.ndarray]], list[Any]]


def plan_of(graph: Graph, initializers: dict[str, np.ndarray], evaluate: _Evaluate) -> tuple[Plan, dict[str, Any]]:
    """The plan, and the arrays of all initializers and folded nodes. `evaluate` gives a node's outputs."""
    arrays, folded = dict(initializers), list[Node]()
    with fs.eager(), np.errstate(all="ignore"):
        graph = _fold(_pruned(_counted(restated(graph)), set()), arrays, folded, evaluate, is_main=True)
    nodes = [*folded, *graph.walk()]
    dependence, read = dependence_of(nodes), {*graph.outputs, *(name for node in nodes for name in node.inputs)}
    read.update(name for node in nodes for body in node.bodies for name in body.outputs)
    arrays = {name: array for name, array in arrays.items() if name in read or name in graph.inputs}
    sources = ancestry(dependence, _known_inputs(nodes)).intersection(arrays)
    needed = settings_of(nodes, dependence) | {name for name in sources if not is_float(arrays[name].dtype)}
    constants = {name: array for name, array in arrays.items() if name in needed or _is_setting(array)}
    return Plan(graph, constants, tuple(folded), dependence), arrays


def plan_between(plan: Plan, given: Set[str], outputs: tuple[str, ...]) -> Plan:
    """The plan that makes these outputs from the inputs and the values `given`."""
    return replace(plan, graph=_pruned(replace(plan.graph, outputs=outputs), set(), given))


def summaries_of(nodes: Iterable[Node]) -> set[str]:
    return {name for node in nodes if node.op_type in _SUMMARIES for name in node.outputs}


def settings_of(nodes: list[Node], dependence: dict[str, tuple[str, ...]]) -> set[str]:
    """What is computed into a shape or an axis, other than through a summary."""
    return ancestry(dependence | dict.fromkeys(summaries_of(nodes), ()), _known_inputs(nodes))


def _counted(graph: Graph) -> Graph:
    """With a node before each that selects by a mask, to count it. The count alone then decides the shape."""
    nodes = []
    for node in graph.nodes:
        if node.op_type in _COUNTING and isinstance(node.meaning, Operator):
            given, count = node.inputs[:-1], tuple(f"{name} (its length)" for name in node.outputs)
            nodes.append(replace(node, meaning=_COUNT, inputs=given[-1:], outputs=count, attributes={}, alike=()))
            node = replace(node, inputs=(*given, *count))
        nodes.append(node.with_bodies(_counted))
    return replace(graph, nodes=tuple(nodes))


def count_set(mask: np.ndarray) -> Any:
    return np.sum(mask != 0, dtype=np.int64)


_COUNT = unregistered(count_set)


def _known_inputs(nodes: Iterable[Node]) -> list[str]:
    """The values that operators take as Python numbers, or search."""
    return [
        name
        for node in nodes
        for position, name in enumerate(node.inputs)
        if isinstance(node.meaning, Operator) and position in (*node.meaning.known, _SEARCHED.get(node.op_type))
    ]


def _is_setting(array: np.ndarray) -> bool:
    """Whether the compiler gains by knowing it, as it does an exponent or an index."""
    if not is_compiled(array.dtype) and not is_narrow(array.dtype):
        return True  # It is refused where a node reads it, by that node's name.
    return array.size == 1 if is_float(array.dtype) else array.size <= _FEW_INTEGERS


def _pruned(graph: Graph, read: set[str], given: Set[str] = frozenset()) -> Graph:
    """Without the nodes that no output needs. It adds the values that the rest read to `read`."""
    read.update(graph.outputs)
    kept = []
    for node in reversed(graph.nodes):
        if any(name and name in read and name not in given for name in node.outputs):
            read.update(node.inputs)
            kept.append(node.with_bodies(_pruned, read))
    return replace(graph, nodes=tuple(reversed(kept)))


def _fold(
    graph: Graph, arrays: dict[str, np.ndarray], folded: list[Node], evaluate: _Evaluate, is_main: bool = False
) -> Graph:
    """Move the nodes whose inputs are all in `arrays` to `folded`, and put their outputs there too."""
    for name in () if is_main else graph.inputs:
        arrays.pop(name, None)  # A body is always given every input, so it has no use for defaults.
    kept = []
    for node in graph.nodes:
        if results := _constant_outputs(node, arrays, evaluate):
            arrays |= {name: frozen(result) for name, result in zip(node.outputs, results) if name}
            folded.append(node)
        else:
            kept.append(node.with_bodies(_fold, arrays, folded, evaluate))
    return replace(graph, nodes=tuple(kept))


def _constant_outputs(node: Node, arrays: dict[str, np.ndarray], evaluate: _Evaluate) -> list[np.ndarray] | None:
    """None if it is left to the program.

    So is a node that makes more bytes than it reads, such as a fill or the decoding of weights. That fuses into what
    reads it, and is cheaper than fetching its result.
    """
    if node.bodies or not all(name in arrays for name in node.inputs if name):
        return None
    try:
        results = evaluate(node, arrays)
    except (fs.Error, MemoryError):
        return None  # It may lie in a branch that never runs. If not, tracing reports it.
    if not all(isinstance(result, np.ndarray) for name, result in zip(node.outputs, results) if name):
        return None
    given = [arrays[name] for name in node.inputs if name]
    made = sum(result.nbytes for name, result in zip(node.outputs, results) if name)
    can_wait = given and all(is_compiled(array.dtype) or is_narrow(array.dtype) for array in given)
    return None if can_wait and made > max(_SMALL_BYTES, sum(array.nbytes for array in given)) else results

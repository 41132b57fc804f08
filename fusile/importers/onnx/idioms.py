"""Runs of nodes that one function computes with less rounding, or in a form that fuses."""

from __future__ import annotations

import inspect
from dataclasses import replace

import numpy as np

from fusile import nn
from fusile.importers.onnx import registry
from fusile.importers.onnx.graph import Graph, Node
from fusile.nn.activations import peak_of
from fusile.nn.module import Array

_LOG_OF_NORMALISER = "Log", "ReduceSum", "Exp", "Sub"
_AXES_ARE_AN_INPUT = 18
_ROWS_ARE_ONE_AXIS = 13


def restated(graph: Graph) -> Graph:
    """Nodes that are left with no reader are for the caller to prune."""
    makers = {name: node for node in graph.nodes for name in node.outputs}
    nodes = (_log_sum_exp(node, makers) or _safe_softmax(node, makers) or node for node in graph.nodes)
    return replace(graph, nodes=tuple(node.with_bodies(restated) for node in nodes))


def _log_sum_exp(log: Node, makers: dict[str, Node]) -> Node | None:
    """log(sum(exp(x - max(x)))), as in a log-softmax that is spelled out. The sum would lose its small terms.

    With no maximum taken off, the nodes may overflow where `ReduceLogSumExp` does not, so they stay as they are.
    """
    run: list[Node] = []
    node: Node | None = log
    for op_type in _LOG_OF_NORMALISER:
        if node is None or not _is_standard(node, op_type):
            return None
        run.append(node)
        node = makers.get(node.inputs[0])
    _, total, exp, shift = run
    peak = makers.get(shift.inputs[1])
    if peak is None or not _is_standard(peak, "ReduceMax") or peak.inputs[0] != shift.inputs[0]:
        return None
    meaning = registry.find("", "ReduceLogSumExp", 1 if "axes" in total.attributes else _AXES_ARE_AN_INPUT)
    assert meaning is not None
    return replace(total, meaning=meaning, inputs=(*exp.inputs, *total.inputs[1:]), outputs=log.outputs)


def _safe_softmax(where: Node, makers: dict[str, Node]) -> Node | None:
    """where(isnan(p), fill, p) for p = softmax(s), which is how PyTorch exports its attention."""
    if not _is_standard(where, "Where"):
        return None
    test, softmax = makers.get(where.inputs[0]), makers.get(where.inputs[2])
    if test is None or softmax is None or not _is_standard(test, "IsNaN") or test.inputs != softmax.outputs:
        return None
    if softmax.meaning is not registry.find("", "Softmax", _ROWS_ARE_ONE_AXIS):
        return None
    return replace(
        softmax,
        meaning=_FILLED_SOFTMAX,
        inputs=(*softmax.inputs, where.inputs[1]),
        outputs=where.outputs,
        alike=((0, 1),),
    )


def filled_softmax(x: Array, fill: Array, *, axis: int = -1) -> Array:
    """A row is NaN throughout unless its maximum is finite. A test of rows needs no weight to be stored."""
    return np.where(np.isfinite(peak_of(x, axis)), nn.softmax(x, axis), fill)


_FILLED_SOFTMAX = registry.Operator("", "Softmax", 0, filled_softmax, inspect.signature(filled_softmax), {})


def _is_standard(node: Node, op_type: str) -> bool:
    return node.op_type == op_type and isinstance(node.meaning, registry.Operator) and not node.meaning.domain

"""Runs of nodes that one operator computes with less rounding."""

from __future__ import annotations

from dataclasses import replace

from fusile.importers.onnx import registry
from fusile.importers.onnx.graph import Graph, Node

_LOG_OF_NORMALISER = "Log", "ReduceSum", "Exp", "Sub"
_AXES_ARE_AN_INPUT = 18


def restated(graph: Graph) -> Graph:
    """Nodes that are left with no reader are for the caller to prune."""
    makers = {name: node for node in graph.nodes for name in node.outputs}
    return replace(graph, nodes=tuple(_log_sum_exp(node, makers) or node for node in graph.nodes))


def _log_sum_exp(log: Node, makers: dict[str, Node]) -> Node | None:
    """log(sum(exp(x - max(x)))), as in a log-softmax that is spelled out. The sum would lose its small terms."""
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


def _is_standard(node: Node, op_type: str) -> bool:
    return node.op_type == op_type and isinstance(node.meaning, registry.Operator) and not node.meaning.domain

"""Runs of nodes that one function computes better: with less rounding, in a form that fuses, or as was meant."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from fusile.importers.onnx import registry
from fusile.importers.onnx.graph import Graph, Node
from fusile.importers.onnx.softmax import softmax
from fusile.nn.activations import peak_of
from fusile.nn.module import Array

_AXES_ARE_AN_INPUT = 18
_ROWS_ARE_ONE_AXIS = 13

_Pattern = str | tuple[Any, ...]
"""An operator with the patterns of its first inputs, or a name for any value, which is the same wherever it stands."""
_Match = dict[str, Any]
"""The node of each operator of a pattern, and the value of each name."""


def restated(graph: Graph) -> Graph:
    """Nodes that are left with no reader are for the caller to prune."""
    makers = {name: node for node in graph.nodes for name in node.outputs}
    return replace(graph, nodes=tuple(_restated(node, makers).with_bodies(restated) for node in graph.nodes))


def _restated(node: Node, makers: dict[str, Node]) -> Node:
    for pattern, rewrite in _IDIOMS.items():
        match: _Match = {}
        if len(node.outputs) == 1 and _fits(pattern, node.outputs[0], makers, match) and (other := rewrite(match)):
            return replace(other, outputs=node.outputs)
    return node


def _fits(pattern: _Pattern, value: str, makers: dict[str, Node], match: _Match) -> bool:
    if isinstance(pattern, str):
        return match.setdefault(pattern, value) == value
    (op_type, *inputs), node = pattern, makers.get(value)
    if node is None or node.op_type != op_type or not isinstance(node.meaning, registry.Operator):
        return False
    is_right = not node.meaning.domain and match.setdefault(op_type, node) is node
    return is_right and all(_fits(inner, name, makers, match) for inner, name in zip(inputs, node.inputs))


def _log_sum_exp(match: _Match) -> Node:
    """The normaliser of a log-softmax that is spelled out. Rounded, its sum would lose the terms far below 1.

    With no maximum taken off, the nodes may overflow where `ReduceLogSumExp` does not, so they stay as they are.
    """
    total = match["ReduceSum"]
    meaning = registry.find("", "ReduceLogSumExp", 1 if "axes" in total.attributes else _AXES_ARE_AN_INPUT)
    return replace(total, meaning=meaning, inputs=(*match["Exp"].inputs, *total.inputs[1:]))


def _safe_softmax(match: _Match) -> Node | None:
    """How PyTorch exports the weights of its attention."""
    if match["Softmax"].meaning is not registry.find("", "Softmax", _ROWS_ARE_ONE_AXIS):
        return None
    return replace(match["Softmax"], meaning=_FILLED_SOFTMAX, inputs=(match["x"], match["fill"]), alike=((0, 1),))


def filled_softmax(x: Array, fill: Array, *, axis: int = -1) -> Array:
    """A row is NaN throughout unless its maximum is finite. A test of rows needs no weight to be stored."""
    return np.where(np.isfinite(peak_of(x, axis)), softmax(x, axis), fill)


def _arctan2(match: _Match) -> Node:
    """How PyTorch's first exporter spells `atan2`, which leaves out that the angle of the origin is 0.

    Models take the phase of silence so. Elsewhere only the noise in a Fourier transform keeps them from 0 / 0.
    """
    where = match["Where"]
    return replace(where, meaning=_ANGLE, inputs=(*where.inputs, match["y"], match["x"]))


def angle(is_left: Array, left: Array, right: Array, y: Array, x: Array) -> Array:
    return np.where(is_left, left, np.where((y == 0) & (x == 0), np.zeros((), right.dtype), right))


_FILLED_SOFTMAX, _ANGLE = registry.unregistered(filled_softmax), registry.unregistered(angle)
_IDIOMS: dict[_Pattern, Callable[[_Match], Node | None]] = {
    ("Log", ("ReduceSum", ("Exp", ("Sub", "x", ("ReduceMax", "x"))))): _log_sum_exp,
    ("Where", ("IsNaN", ("Softmax", "x")), "fill", ("Softmax", "x")): _safe_softmax,
    ("Where", ("Less", "x"), "left", ("Atan", ("Div", "y", "x"))): _arctan2,
}

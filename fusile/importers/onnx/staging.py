"""Running a model as several programs in turn, where a shape follows from the values of arrays.

A stage computes the values that the next needs while it is traced. Integers are handed on as symbolic sizes, so a new
length compiles nothing. The data that later nodes read is handed on too, so it is computed once and agrees with them.
"""

from __future__ import annotations

import collections
from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from fusile.importers.onnx.graph import Plan, ancestry
from fusile.importers.onnx.known import is_known, is_small
from fusile.importers.onnx.planning import plan_between

Stage = tuple[str, ...]
"""The names of the values that it is there to make known."""

_MOST_SIZES = 8
"""More integers than this are no shape."""


class Handed(NamedTuple):
    """A value that an earlier stage has made."""

    name: str
    is_known: bool = False
    sizes: tuple[np.dtype, tuple[int, ...]] | None = None
    """The dtype and the shape of one that goes as Python's integers, which a trace takes as symbols."""

    @property
    def keyword(self) -> str:
        return f"{self.name} (of an earlier stage)"

    @property
    def is_static(self) -> bool:
        return self.is_known and self.sizes is None

    def axes(self, argument: Any, number: int) -> tuple[tuple[int, str], ...]:
        """Its symbols. `number` is its place among the values that are handed on."""
        rank = argument.ndim if isinstance(argument, np.ndarray) else 0
        return tuple((axis, f"staged{number}_axis{axis}") for axis in range(rank))

    def value(self, argument: Any) -> Any:
        return argument if self.sizes is None else np.array(argument, self.sizes[0]).reshape(self.sizes[1])


def plan_of_stage(whole: Plan, stage: Stage | None, data: Collection[str], handed: Collection[Handed]) -> Plan:
    """None is the last stage. Any other also gives what later nodes read of all that follows from the inputs `data`.

    What follows from shapes and constants alone is made again by each stage, so that it stays known.
    """
    earlier = {each.name for each in handed}
    if stage is None:
        return plan_between(whole, earlier, whole.graph.outputs)
    plan, readers = plan_between(whole, earlier, stage), collections.defaultdict[str, tuple[str, ...]](tuple)
    for name in whole.dependence.keys() - {each.name for each in handed if each.is_known}:
        for source in whole.dependence[name]:
            readers[source] += (name,)
    made = {name for node in plan.graph.nodes for name in node.outputs} & ancestry(readers, data) - earlier
    later = plan_between(whole, {*earlier, *made, *stage}, whole.graph.outputs).graph
    read = set(later.outputs).union(*(node.reads for node in later.nodes))
    return replace(plan, graph=replace(plan.graph, outputs=(*stage, *sorted(made.intersection(read) - set(stage)))))


def handed_on(stage: Stage, results: Mapping[str, Any]) -> dict[Handed, Any]:
    """A value that is needed stays data if it is too large, or if the call is itself being traced."""
    handed = {}
    for name, value in results.items():
        if name not in stage or not isinstance(value, np.ndarray) or not is_small(value) or not is_known(value):
            handed[Handed(name)] = value
        elif value.dtype.kind in "iu" and value.size <= _MOST_SIZES:
            handed[Handed(name, True, (value.dtype, value.shape))] = tuple(value.ravel().tolist())
        else:
            handed[Handed(name, True)] = value
    return handed

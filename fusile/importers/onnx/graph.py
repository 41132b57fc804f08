"""A model as the interpreter reads it. Every value has a name of its own, and nothing changes once it is made."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import numpy as np

from fusile.importers.onnx.registry import Operator

_READ_FOR_TYPE = {"CastLike": 1} | dict.fromkeys(
    "Shape Size EyeLike SequenceLength OptionalHasElement RandomNormalLike RandomUniformLike".split(), 0
)
"""The position of the input whose elements each of these operators ignores."""


@dataclass(frozen=True)
class Definition:
    """A node whose meaning is its schema's function body, which may depend on the types of its inputs."""

    node: bytes
    opsets: tuple[tuple[str, int], ...]


@dataclass(frozen=True)
class Stream:
    """The attribute of a node that may draw random numbers. Its number sets them apart from those of other nodes."""

    number: int


@dataclass(frozen=True, eq=False)
class Node:
    op_type: str
    label: str
    """What an error calls it."""
    meaning: Operator | Definition
    inputs: tuple[str, ...]
    """One that is left out is an empty string, and so is such an output."""
    outputs: tuple[str, ...]
    attributes: dict[str, Any]
    alike: tuple[tuple[int, ...], ...]
    """The positions of each group of inputs that must have one dtype."""

    @property
    def bodies(self) -> list[Graph]:
        return [value for value in self.attributes.values() if isinstance(value, Graph)]

    @property
    def reads(self) -> set[str]:
        """Its inputs, and all that its bodies read."""
        inner = (node.reads for body in self.bodies for node in body.nodes)
        return set(self.inputs).union(*inner, *(body.outputs for body in self.bodies)) - {""}

    def with_bodies(self, change: Callable[..., Graph], *others: Any) -> Node:
        changed = {name: change(value, *others) for name, value in self.attributes.items() if isinstance(value, Graph)}
        return replace(self, attributes=self.attributes | changed) if changed else self


@dataclass(frozen=True, eq=False)
class Graph:
    inputs: tuple[str, ...]
    nodes: tuple[Node, ...]
    """In an order in which they can run."""
    outputs: tuple[str, ...]

    def walk(self) -> Iterator[Node]:
        """Its nodes, and those of the bodies in them."""
        for node in self.nodes:
            for body in node.bodies:
                yield from body.walk()
            yield node

    @property
    def draws(self) -> bool:
        return any("key" in node.attributes for node in self.walk())


@dataclass(frozen=True, eq=False)
class Plan:
    """A graph, and what is worked out from it beforehand."""

    _is_immutable_throughout: ClassVar[bool] = True
    """So a trace can read `constants`, which would otherwise be hidden arguments, and guards none of its parts."""

    graph: Graph
    constants: dict[str, np.ndarray]
    """The values that a trace can read. Any other that no node makes is a hidden argument."""
    folded: tuple[Node, ...]
    """The nodes that ran when it was loaded. They run again only if a call replaces an initializer."""
    dependence: dict[str, tuple[str, ...]]


def dependence_of(nodes: Iterable[Node]) -> dict[str, tuple[str, ...]]:
    """For each value, those whose elements it is computed from. A shape is known without them."""
    found: dict[str, tuple[str, ...]] = {}
    for node in nodes:
        read = [name for position, name in enumerate(node.inputs) if position != _READ_FOR_TYPE.get(node.op_type)]
        found |= dict.fromkeys(node.outputs, (*read, *(name for body in node.bodies for name in body.outputs)))
        for body in node.bodies:
            found |= _passed(node, body)
    found.pop("", None)
    return found


def _passed(node: Node, body: Graph) -> dict[str, tuple[str, ...]]:
    """What each input of a body is computed from, in this turn or the one before."""
    given = list(node.inputs[len(node.inputs) - len(body.inputs) :])
    if node.op_type != "Loop":
        return {name: (outer, *body.outputs[n : n + 1]) for n, (name, outer) in enumerate(zip(body.inputs, given))}
    return {name: (outer, last) for name, outer, last in zip(body.inputs[1:], node.inputs[1:], body.outputs)}


def ancestry(dependence: Mapping[str, tuple[str, ...]], names: Iterable[str]) -> set[str]:
    """These values, and all that their elements are computed from."""
    found, waiting = set(), list(names)
    while waiting:
        if (name := waiting.pop()) and name not in found:
            found.add(name)
            waiting += dependence.get(name, ())
    return found


def outer_sources(plan: Plan, names: Iterable[str]) -> tuple[str, ...]:
    """Of what the main graph's nodes make, in order, these values and the nearest that those in bodies follow from."""
    made = dict.fromkeys(name for node in plan.graph.nodes for name in node.outputs)
    found = ancestry({name: read for name, read in plan.dependence.items() if name not in made}, names)
    return tuple(name for name in made if name in found)

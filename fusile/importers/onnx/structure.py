"""How a file's nodes depend on each other, and on its functions."""

from __future__ import annotations

import graphlib
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from fusile.importers.onnx.errors import Unsupported, invalid
from fusile.importers.onnx.schemas import domain_of

_MOST_NODES = 1_000_000
"""Functions that each call the next twice would otherwise take for ever to inline."""
_DEEPEST = 64

_Key = tuple[str, str, str]


def label_of(node: Any) -> str:
    if node.name or not node.output:
        return f"the {node.op_type} node {node.name!r}"
    return f"the {node.op_type} node that makes {node.output[0]!r}"


def callee_of(node: Any) -> _Key:
    return domain_of(node), node.op_type, node.overload


def require_finite(nodes: Iterable[Any], functions: Mapping[_Key, Any]) -> None:
    """Check that inlining the functions that these nodes call will end, and soon."""
    counts: dict[_Key, int] = {}

    def count(nodes: Iterable[Any], callers: tuple[_Key, ...]) -> int:
        total = 0
        for node in nodes:
            if (key := callee_of(node)) in callers:
                raise invalid(f"the function {node.op_type} calls itself")
            if key in functions and key not in counts:
                if len(callers) == _DEEPEST:
                    raise Unsupported(f"The model's functions call each other more than {_DEEPEST} deep.")
                bodies = [inner for body in _bodies(functions[key].attribute_proto) for inner in body.node]
                counts[key] = count([*functions[key].node, *bodies], (*callers, key))
            total += 1 + counts.get(key, 0) + sum(count(body.node, callers) for body in _bodies(node.attribute))
        return total

    if functions and count(nodes, ()) > _MOST_NODES:
        raise Unsupported(f"The model has more than {_MOST_NODES:,} nodes, once its functions are inlined.")


def _bodies(attributes: Iterable[Any]) -> list[Any]:
    return [attribute.g for attribute in attributes if attribute.HasField("g")]


def _reads(node: Any) -> Iterator[str]:
    """The names that a node, or a body in it, takes from around it."""
    yield from filter(None, node.input)
    for body in _bodies(node.attribute):
        own = {each.name for each in (*body.input, *body.initializer)}
        own.update(name for inner in body.node for name in inner.output)
        read = [*(name for inner in body.node for name in _reads(inner)), *(value.name for value in body.output)]
        yield from (name for name in read if name not in own)


def in_order(nodes: list[Any], defined: Mapping[str, str]) -> list[Any]:
    """The format asks for nodes in an order in which they can run, but editing tools do not all keep to that."""
    makers = {name: number for number, node in enumerate(nodes) for name in node.output if name not in defined}
    needs = {number: [makers[name] for name in _reads(node) if name in makers] for number, node in enumerate(nodes)}
    if all(earlier < number for number in needs for earlier in needs[number]):
        return nodes
    try:
        return [nodes[number] for number in graphlib.TopologicalSorter(needs).static_order()]
    except graphlib.CycleError as error:
        raise invalid(f"its nodes form a cycle, through {label_of(nodes[error.args[1][0]])}") from None

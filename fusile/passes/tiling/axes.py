"""Reshapes a kernel's loops to suit its memory: splits the ones that a reshape divides, and joins the contiguous."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping

from fusile.dialects.sizes import (
    Size,
    calls_in,
    coefficient_of,
    evaluate,
    exact_quotient,
    substitute,
    symbol,
    symbols_of,
)
from fusile.passes.tiling.nest import Nest, Node, cone


def tidy_axes(nest: Nest) -> None:
    while _split_one(nest):
        pass
    while _join_one(nest):
        pass
    for node in nest.nodes:
        if node.kind in ("store", "reduce") and not nest.serial:
            node.bound = _memory_order(nest, node)
    nest.find_free_variables()


def fuse_loops(nest: Nest, outer: str, inner: str) -> None:
    """Make two loops one, at the price of a division in each offset that is not contiguous across them."""
    extents = nest.variables.extents
    length, joint = extents[inner], symbol(inner)
    extents[inner] = extents[outer] * length
    _replace(nest, {outer: joint // length, inner: joint % length}, {outer: ()})
    nest.find_free_variables()


def stride(nest: Nest, access: Node, name: str) -> float:
    """The typical distance between the elements that a load or store touches along a loop."""
    slope = coefficient_of(access.expressions[0], name)
    if slope is None or not symbols_of(slope).issubset(nest.variables.hints):
        return float("inf")
    if any(name in operand.free for operand in access.operands if operand.kind == "bind"):
        return float("inf")
    return abs(slope) if isinstance(slope, int) else max(2, abs(evaluate(slope, nest.variables.hints)))


def _expressions(nest: Nest) -> Iterator[Size]:
    return (expression for node in nest.nodes for expression in node.expressions)


def _replace(nest: Nest, values: Mapping[str, Size], loops: Mapping[str, tuple[str, ...]]) -> None:
    for node in nest.nodes:
        node.expressions = tuple(substitute(e, values, nest.variables.extents) for e in node.expressions)
        node.bound = tuple(new for name in node.bound for new in loops.get(name, (name,)))
    nest.serial = tuple(new for name in nest.serial for new in loops.get(name, (name,)))


def _split_one(nest: Nest) -> bool:
    """Where an offset has `i // 4`, loop over `i // 4` and `i % 4` instead."""
    variables = nest.variables
    loops = {name for node in nest.nodes for name in node.bound}.difference(nest.serial)
    calls = {call for expression in _expressions(nest) for call in calls_in(expression)}
    for call in sorted(call for call in calls if call.function == "//" and not symbols_of(call.right) & loops):
        for name in sorted(symbols_of(call.left) & loops):
            slope = coefficient_of(call.left, name)
            length = slope and (exact_quotient(call.right, abs(slope) if isinstance(slope, int) else slope))
            count = length and length != 1 and exact_quotient(variables.extents[name], length)
            if not length or not count or count == 1:
                continue
            outer, inner = variables.fresh(count), variables.fresh(length)
            values = {name: symbol(outer) * length + symbol(inner)}
            if not any(
                inner in symbols_of(c.left) for c in calls_in(substitute(symbol(call), values, variables.extents))
            ):
                _replace(nest, values, {name: (outer, inner)})
                return True
    return False


def _join_one(nest: Nest) -> bool:
    extents = nest.variables.extents
    ragged = [nest.groups.loop] if nest.groups else []
    binders = [node.bound for node in nest.nodes if node.bound]
    names = sorted({name for bound in binders for name in bound}.difference(nest.serial, ragged))
    expressions = set(_expressions(nest))
    for outer, inner in itertools.permutations(names, 2):
        if any((outer in bound) != (inner in bound) for bound in binders):
            continue
        slopes = ((coefficient_of(e, outer), coefficient_of(e, inner)) for e in expressions)
        if all(a is not None and b is not None and a == b * extents[inner] for a, b in slopes):
            extents[inner] = extents[outer] * extents[inner]
            _replace(nest, {outer: 0}, {outer: ()})
            return True
    return False


def _memory_order(nest: Nest, node: Node) -> tuple[str, ...]:
    """A store's loops follow its own strides, and a sum's follow those of its loads."""
    accesses = [node] if node.kind == "store" else [n for n in cone(node.operands) if n.kind == "load"]
    return tuple(sorted(node.bound, key=lambda name: -max((stride(nest, n, name) for n in accesses), default=0)))

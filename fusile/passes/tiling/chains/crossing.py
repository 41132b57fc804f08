"""A chain whose products sum along both axes of its weights, as attention's whole gradient does.

One program then takes every block of rows in turn. The products that sum over the rows cross the loop over keys, so
their sums wait in scratch memory. That saves a second kernel, which would make all the weights again.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Hashable, Mapping
from typing import NamedTuple

from fusile.dialects.reindexing import flatten
from fusile.dialects.sizes import Size, ceil_divide, product, substitute, symbol
from fusile.dialects.types import contiguous_strides
from fusile.passes.tiling.nest import Nest, Node, cone


class Crossing(NamedTuple):
    """The accesses to the scratch memory of one product."""

    length: Size
    clear: Node
    load: Node
    store: Node


def share_weights(nest: Nest) -> None:
    """Let each side's sums run over the other side's loops, so that what both compute is seen to be one value."""
    nest.find_free_variables()
    sides: dict[frozenset[str], list[tuple[Node, Node]]] = {}
    for store in nest.stores:
        for node in cone([store]):
            for weights in node.operands if node.kind == "contract" else ():
                if any(x.kind == "contract" for x in cone([weights])):
                    sides.setdefault(weights.free.difference(node.bound), []).append((store, node))
    if len(sides) != 2 or sum(map(len, sides.values())) != len(nest.stores):
        return
    extents, names = nest.variables.extents, dict[Node, dict[str, str]]()
    for (own, pairs), other in zip(sides.items(), reversed(sides)):
        for store, node in pairs:
            loops, names[store] = [name for name in extents if name in other - own], {}
            for name in node.bound:
                if (like := next((x for x in loops if extents[x] == extents[name]), None)) is None:
                    return
                names[store][name] = loops.pop(loops.index(like))
    made: dict[Hashable, Node] = {}
    nest.stores = [_copy(nest, store, names[store], {}, made) for store in nest.stores]
    nest.nodes = list(made.values())


def sum_in_scratch(
    nest: Nest, node: Node, summed: tuple[str, ...], column: str, lanes: int
) -> tuple[Crossing, list[Node], list[str]]:
    """Give a product a line of sums for each key, in whole vectors.

    Returns too the stores that then finish it, and the new loops that should lie across the vectors.
    """
    variables, number = nest.variables, 1 + max(x.detail for x in nest.nodes if x.kind in ("load", "store"))
    pitch = ceil_divide(variables.extents[column], lanes) * lanes
    shape = (*(variables.extents[name] for name in summed), pitch)
    offset = flatten(tuple(map(symbol, (*summed, column))), contiguous_strides(shape))

    def make(kind: str, *operands: Node, at: Size = offset, bound: tuple[str, ...] = ()) -> Node:
        nest.nodes.append(Node(kind, node.dtype, operands, node.location, (at,), number, bound))
        return nest.nodes[-1]

    everywhere, zero = variables.fresh(product(shape)), Node("constant", node.dtype, (), node.location)
    zero.detail = node.dtype.type(0)
    nest.nodes.append(zero)
    clear = make("store", zero, at=symbol(everywhere), bound=(everywhere,))
    crossing = Crossing(product(shape), clear, make("load"), make("store", node, bound=(*summed, column)))

    # A loop is cut into blocks in one way only, so the last pass has loops of its own.
    names = {name: variables.fresh(variables.extents[name]) for name in (*summed, column)}
    made: dict[Hashable, Node] = {}
    given = {node: _copy(nest, crossing.load, names, {}, made)}
    old = [store for store in nest.stores if node in cone([store])]
    new = [_copy(nest, store, names, given, made) for store in old]
    nest.nodes = [x for x in nest.nodes if x not in old] + list(made.values())
    nest.stores = [store for store in nest.stores if store not in old]
    return crossing, new, [everywhere, names[column]]


def _copy(
    nest: Nest, root: Node, names: Mapping[str, str], given: Mapping[Node, Node], made: dict[Hashable, Node]
) -> Node:
    """The formula of `root` over other loops, and with `given` nodes replaced. Equal nodes in `made` are one."""
    values = {old: symbol(new) for old, new in names.items()}
    needed, copies = {root}, dict(given)
    for node in reversed(nest.nodes):
        if node in needed and node not in given:
            needed.update(node.operands)
    for node in nest.nodes:
        if node in needed and node not in given:
            copy = dataclasses.replace(
                node,
                operands=tuple(copies[operand] for operand in node.operands),
                expressions=tuple(substitute(x, values) for x in node.expressions),
                bound=tuple(names.get(name, name) for name in node.bound),
            )
            detail = copy.detail.tobytes() if copy.kind == "constant" else copy.detail
            key = copy.kind, copy.dtype, copy.operands, copy.expressions, detail, copy.bound
            copies[node] = made.setdefault(key, copy)
    return copies[root]

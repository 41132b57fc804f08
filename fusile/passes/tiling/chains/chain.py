"""Finds the parts of a chain in a kernel's nest, and the role of each loop.

The names are attention's. In the kernel that makes the keys' gradient, the rows are keys and the sum is over queries.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from fusile.dialects.sizes import Size
from fusile.passes.tiling.axes import fuse_loops
from fusile.passes.tiling.chains.crossing import Crossing
from fusile.passes.tiling.chains.masks import find_masks, slopes
from fusile.passes.tiling.nest import SUMS, Nest, Node, cone

WIDEST_HEAD = 512
"""A CPU cuts wider values into columns, and each program makes the scores again."""


class Softmax(NamedTuple):
    """`weight = exp(score - shift)`, where `shift` is the `peak` of the row's scores, or 0 if that is -inf."""

    peak: Node
    shift: Node
    weight: Node


@dataclass
class Chain:
    batch: tuple[str, ...]
    row: str
    """The loop that the scores and the results share, and the values lack."""
    summed: tuple[str, ...]
    """The loops of the outer sums. Only the last is cut into blocks."""
    inner: list[Node]
    """The contractions that make scores: the operand that changes with the row comes first."""
    outer: dict[Node, str]
    """The contractions of weights with values, in that order, each with the loop that only its values have."""
    totals: list[Node]
    """The plain sums over a row."""
    softmax: Softmax | None
    crossed: dict[Node, str]
    """Contractions like the outer ones, that sum over the rows instead."""
    masks: list[Node] = field(default_factory=list)
    """The `inside` nodes, of one guard each, outside which no term counts."""
    crossings: dict[Node, Crossing] = field(default_factory=dict)
    last_stores: list[Node] = field(default_factory=list)
    """Those that wait for the crossed sums."""

    @property
    def swept(self) -> tuple[str, ...]:
        """The loops that the crossed contractions sum over, which one program must run."""
        return next((node.bound for node in self.crossed), ())

    @property
    def key(self) -> str:
        return self.summed[-1]

    @property
    def depths(self) -> list[str]:
        return list(dict.fromkeys(node.bound[0] for node in self.inner))

    @property
    def columns(self) -> list[str]:
        return list(dict.fromkeys(self.outer.values()))

    @property
    def guards(self) -> list[Size]:
        return [mask.expressions[0] for mask in self.masks]

    @property
    def is_sparse(self) -> bool:
        """Whether some mask is known only by its values: an array, or an added number that is large but finite."""

        def is_mask(node: Node) -> bool:
            sources = (x for x in cone([node]) if x.kind in ("load", "index", "inside") and x not in self.masks)
            return not _needs([node], self.inner) and any(x.free & {self.row, self.key} for x in sources)

        steps = (node for node in cone(product.operands[0] for product in self.outer) if _needs([node], self.inner))
        return any(
            is_mask(x) and (node.kind in ("where", "add") or {self.row, self.key} <= x.free)
            for node in steps
            if node.kind in ("where", "add", "subtract")
            for x in node.operands
        )

    @property
    def is_causal(self) -> bool:
        """Whether later rows see later keys."""
        return any(across > 0 > along for across, along in (slopes(x, self.row, self.key) for x in self.guards))


def find_chain(nest: Nest) -> Chain | None:
    """None if the kernel is not a chain after all, as when an axis has one element. Plain loops then run it."""
    if not nest.is_chain:
        return None
    sums = [node for node in nest.nodes if node.kind in SUMS and node.bound]
    inner = [node for node in sums if node.kind == "contract" and not _needs(node.operands, sums)]
    sides: dict[frozenset[str], list[Node]] = {}
    for node in sums:
        if node not in inner:
            sides.setdefault(frozenset(node.bound), []).append(node)
    if len(sides) not in (1, 2) or any(node.dtype.kind != "f" for node in sums):
        return None
    rest, *others = sorted(sides.values(), key=len, reverse=True)
    crossing = others[0] if others else []
    if crossing and any(node.kind != "contract" for node in sums):
        return None
    products = [node for node in rest if node.kind == "contract"]
    peaks = [node for node in rest if node.kind == "reduce" and node.detail == "maximum"]
    totals = [node for node in rest if node.kind == "reduce" and node.detail == "add"]
    softmax = _find_softmax(nest, peaks[0]) if len(peaks) == 1 else None
    if not inner or not products or len(products) + len(totals) + bool(softmax) < len(rest):
        return None

    def trips(name: str) -> int:
        return nest.variables.typical(nest.variables.extents[name])

    summed = tuple(sorted(rest[0].bound, key=trips))
    loops = dict.fromkeys(name for store in nest.stores for name in store.bound)
    for node in products + crossing:
        node.operands = tuple(sorted(node.operands, key=lambda x: not _needs([x], inner)))
    for node in inner:
        node.operands = tuple(sorted(node.operands, key=lambda x: summed[-1] in x.free))
    streamed = [node.operands[1] for node in inner + products]
    if (
        _needs(streamed + [node.operands[1] for node in crossing], sums)
        or any(not node.operands[0].free.isdisjoint(summed) or summed[-1] not in node.free for node in inner)
        or any(_needs([node.operands[0]], totals + products + crossing) for node in rest + crossing)
        or (softmax and not all(_is_linear(node.operands[0], softmax) for node in totals + products))
    ):
        return None

    weighted = frozenset().union(*(node.operands[0].free for node in rest))
    own = {node: [name for name in loops if name in node.operands[1].free - weighted] for node in products + crossing}
    if not all(own.values()):
        return None
    outer, crossed = ({node: own[node][-1] for node in nodes} for nodes in (products, crossing))
    stores = [store for store in nest.stores if not _needs([store], crossing)]
    shared = [name for name in loops if name not in outer.values() and any(name in store.bound for store in stores)]
    if any(set(shared) - set(store.bound) or len(store.bound) > len(shared) + 1 for store in stores):
        return None
    for node, column in crossed.items():
        fits = node.free == {*shared, *summed, column}.difference(node.bound) and set(node.bound).issubset(shared)
        if not fits or node.operands[1].free.intersection(summed) or not _is_narrow(nest.variables.extents[column]):
            return None

    for node in inner:
        while len(node.bound) > 1:
            fuse_loops(nest, *node.bound[-2:])
    scored = frozenset().union(*(node.free for node in inner))
    rows = [name for name in shared if name in scored and not any(name in node.free for node in streamed)]
    rows = [name for name in rows if all(name in node.bound for node in crossed)]
    if crossed and not rows:
        return None
    row = max(rows, key=trips) if rows else nest.variables.fresh(1)
    chain = Chain(tuple(name for name in shared if name != row), row, summed, inner, outer, totals, softmax, crossed)
    hidden = {softmax.peak.operands[0]: -np.inf} if softmax else {node.operands[0]: 0.0 for node in rest + crossing}
    chain.masks = find_masks(nest, row, chain.key, hidden)
    if not crossed:
        _give_rows(nest, chain)
    return chain


def _needs(roots: Iterable[Node], nodes: Iterable[Node]) -> bool:
    return not set(nodes).isdisjoint(cone(roots))


def _is_narrow(extent: Size) -> bool:
    return isinstance(extent, int) and extent <= WIDEST_HEAD


def _uncast(node: Node) -> Node:
    return _uncast(node.operands[0]) if node.kind == "cast" and node.dtype.kind in "fV" else node


def _find_softmax(nest: Nest, peak: Node) -> Softmax | None:
    def is_constant(node: Node, value: float) -> bool:
        return node.kind == "constant" and node.detail == value

    for node in nest.nodes:
        if node.kind != "exp" or node.operands[0].kind != "subtract":
            continue
        score, shift = node.operands[0].operands
        if _uncast(score) is _uncast(peak.operands[0]) and _uncast(shift).kind == "where":
            test, zero, top = _uncast(shift).operands
            if _uncast(top) is peak and is_constant(zero, 0) and test.kind == "equal" and top in test.operands:
                if any(is_constant(operand, -np.inf) for operand in test.operands):
                    return Softmax(peak, shift, node)
    return None


def _is_linear(node: Node, softmax: Softmax) -> bool:
    """Whether a term is proportional to the weight, so that its sum can be rescaled when the peak rises."""
    if node is softmax.weight:
        return True
    varied = [operand for operand in node.operands if _needs([operand], [softmax.peak])]
    if len(varied) != 1 or not _is_linear(varied[0], softmax):
        return False
    if node.kind == "where":
        return any(x.kind == "constant" and x.detail == 0 for x in node.operands[1:])
    return node.kind in ("cast", "multiply") or node.kind == "divide" and varied[0] is node.operands[0]


def _give_rows(nest: Nest, chain: Chain) -> None:
    """A tile has rows even if there is only one query."""
    row = chain.row
    for node in nest.nodes:
        if node in chain.inner or any(row in operand.free for operand in node.operands):
            node.free |= {row}
    for store in nest.stores:
        store.bound += (row,) * (row not in store.bound)

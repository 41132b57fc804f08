"""A layered layout of a directed graph without cycles, whose nodes may have any size and ports along their edges."""

from __future__ import annotations

import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

_GAP, _WIRE_GAP, _ARRIVAL_GAP = 14, 7, 12
_SORTING_ROUNDS, _SETTLING_ROUNDS = 3, 4
_GRAVITY = 0.85
"""Shapes are drawn towards the middle, or long edges would push a long chain of them ever further aside."""
_WIRE_WEIGHT = 3
"""A long edge pulls harder than a node does, which keeps it straight."""


@dataclass(eq=False)
class Shape:
    """`x` is the centre and `y` the top."""

    width: float = 0
    height: float = 0
    x: float = 0
    y: float = 0
    pin: Literal["top", "bottom"] | None = None


class End(NamedTuple):
    shape: Shape
    offset: float = 0
    """From its centre."""

    @property
    def x(self) -> float:
        return self.shape.x + self.offset


Point = tuple[float, float]


@dataclass
class Wire:
    """All the edges from one port, which share a trunk for as long as they can."""

    source: End
    targets: list[End]
    strokes: list[list[Point]] = field(default_factory=list)
    """Each runs down through its points."""


def lay_out(shapes: Sequence[Shape], wires: Sequence[Wire], spacing: float) -> tuple[float, float]:
    """Place `shapes`, in which each comes after its sources, and route `wires`. It returns the width and the height.

    `spacing` is the least distance between layers.
    """
    if not shapes:
        return 0, 0
    ranks = _ranks(shapes, wires)
    layers: list[list[Shape]] = [[] for _ in range(max(ranks.values()) + 1)]
    for shape in shapes:
        layers[ranks[shape]].append(shape)
    links, trunks = [], []
    for wire in wires:
        first, trunk = ranks[wire.source.shape], [wire.source]
        for rank in range(first + 1, max(ranks[target.shape] for target in wire.targets)):
            trunk.append(End(Shape()))
            layers[rank].append(trunk[-1].shape)
            ranks[trunk[-1].shape] = rank
        links += [*itertools.pairwise(trunk), *((trunk[ranks[end.shape] - first - 1], end) for end in wire.targets)]
        trunks.append(trunk)
    _place_across(layers, links)
    _straighten(layers, links, trunks)
    left = min(shape.x - shape.width / 2 for shape in ranks)
    for shape in ranks:
        shape.x -= left
    _spread_arrivals(wires, trunks, ranks)
    bottoms = _place_down(layers, links, ranks, spacing)

    def leaving(end: End) -> Point:
        return end.x, bottoms[ranks[end.shape]]

    for wire, trunk in zip(wires, trunks):
        source = wire.source.shape
        stem = [(wire.source.x, source.y + source.height), leaving(wire.source)]
        stem += [point for end in trunk[1:] for point in ((end.x, end.shape.y), leaving(end))]
        forks = [trunk[ranks[end.shape] - ranks[source] - 1] for end in wire.targets]
        wire.strokes = [stem, *([leaving(fork), (end.x, end.shape.y)] for fork, end in zip(forks, wire.targets))]
    return max(shape.x + shape.width / 2 for shape in ranks), bottoms[-1]


def _ranks(shapes: Sequence[Shape], wires: Sequence[Wire]) -> dict[Shape, int]:
    """Each as high as it can be, except that what only feeds one place sinks to just above it."""
    before, after = defaultdict[Shape, set[Shape]](set), defaultdict[Shape, set[Shape]](set)
    for wire in wires:
        for target in wire.targets:
            before[target.shape].add(wire.source.shape)
            after[wire.source.shape].add(target.shape)
    first = int(any(shape.pin == "top" for shape in shapes))
    ranks, is_loose = dict[Shape, int](), dict[Shape, bool]()
    for shape in shapes:
        ranks[shape] = 0 if shape.pin == "top" else max((ranks[other] + 1 for other in before[shape]), default=first)
        is_loose[shape] = all(is_loose[other] and len(after[other]) == 1 for other in before[shape])
    last = max(rank + (shape.pin != "bottom") for shape, rank in ranks.items())
    for shape in reversed(shapes):
        if shape.pin == "bottom":
            ranks[shape] = last
        elif is_loose[shape] and after[shape] and not shape.pin:
            ranks[shape] = min(ranks[other] for other in after[shape]) - 1
    return ranks


def _place_across(layers: list[list[Shape]], links: Sequence[tuple[End, End]]) -> None:
    """Sweep down and up, moving each shape towards its neighbours. The first sweeps may reorder a layer."""
    above, below = defaultdict[Shape, list[End]](list), defaultdict[Shape, list[End]](list)
    for upper, lower in links:
        above[lower.shape].append(End(upper.shape, upper.offset - lower.offset))
        below[upper.shape].append(End(lower.shape, lower.offset - upper.offset))
    both = {shape: above[shape] + below[shape] for layer in layers for shape in layer}
    for layer in layers:
        _pack(layer, dict.fromkeys(layer, 0.0))
    sweeps = [(layers, above, True), (layers[::-1], below, True)] * _SORTING_ROUNDS
    for order, neighbours, may_sort in sweeps + [(layers, both, False), (layers[::-1], both, False)] * _SETTLING_ROUNDS:
        for layer in order:
            wanted = {
                shape: sum(end.x for end in ends) / len(ends) if (ends := neighbours[shape] or both[shape]) else shape.x
                for shape in layer
            }
            wanted = {shape: x * _GRAVITY if shape.width else x for shape, x in wanted.items()}
            if may_sort:
                layer.sort(key=wanted.__getitem__)
            _pack(layer, wanted)


def _straighten(layers: list[list[Shape]], links: Sequence[tuple[End, End]], trunks: Sequence[list[End]]) -> None:
    """Line up each trunk, and each chain of shapes with one edge between them, for as far as there is room."""
    on_left = {b: a for layer in layers for a, b in itertools.pairwise(layer)}
    on_right = {a: b for b, a in on_left.items()}
    outs, ins = (Counter(link[side].shape for link in links) for side in (0, 1))
    following = {a.shape: (a, b) for a, b in links if outs[a.shape] == ins[b.shape] == 1}
    following |= {a.shape: (a, b) for trunk in trunks for a, b in itertools.pairwise(trunk[1:])}
    followers = {b.shape for _, b in following.values()}
    for head in (shape for shape in following if shape not in followers):
        chain = [End(head)]
        while link := following.get(chain[-1].shape):
            chain.append(End(link[1].shape, chain[-1].offset + link[1].offset - link[0].offset))
        run: list[End] = []
        low, high = -math.inf, math.inf
        for end in chain:
            shape, offset = end
            least = on_left[shape].x + _distance(on_left[shape], shape) + offset if shape in on_left else -math.inf
            most = on_right[shape].x - _distance(shape, on_right[shape]) + offset if shape in on_right else math.inf
            if run and max(low, least) > min(high, most):
                _align(run, low, high)
                run, low, high = [], -math.inf, math.inf
            run.append(end)
            low, high = max(low, least), min(high, most)
        _align(run, low, high)


def _align(run: Sequence[End], low: float, high: float) -> None:
    x = min(max(sum(end.x for end in run) / len(run), low), high)
    for shape, offset in run:
        shape.x = x - offset


def _spread_arrivals(wires: Sequence[Wire], trunks: Sequence[list[End]], ranks: dict[Shape, int]) -> None:
    """Edges that end at one place of a shape get places side by side, in the order in which they come."""
    arrivals = defaultdict[End, list[tuple[float, Wire, int]]](list)
    for wire, trunk in zip(wires, trunks):
        for number, end in enumerate(wire.targets):
            arrivals[end].append((trunk[ranks[end.shape] - ranks[wire.source.shape] - 1].x, wire, number))
    for (shape, offset), edges in arrivals.items():
        gap = min(_ARRIVAL_GAP, 0.8 * shape.width / len(edges))
        for place, (_, wire, number) in enumerate(sorted(edges, key=lambda edge: edge[0])):
            wire.targets[number] = End(shape, offset + gap * (place - (len(edges) - 1) / 2))


def _distance(a: Shape, b: Shape) -> float:
    """The least between the centres of two neighbours."""
    return (a.width + b.width) / 2 + (_GAP if a.width or b.width or a.pin else _WIRE_GAP)


def _pack(layer: Sequence[Shape], wanted: dict[Shape, float]) -> None:
    """The nearest places to those wanted at which nothing overlaps, by pooling adjacent violators."""
    offsets = list(itertools.accumulate(itertools.starmap(_distance, itertools.pairwise(layer)), initial=0))
    pools: list[tuple[float, float, int]] = []
    for shape, offset in zip(layer, offsets):
        weight: float = 1 if shape.width else _WIRE_WEIGHT
        total, count = (wanted[shape] - offset) * weight, 1
        while pools and pools[-1][0] / pools[-1][1] > total / weight:
            earlier = pools.pop()
            total, weight, count = total + earlier[0], weight + earlier[1], count + earlier[2]
        pools.append((total, weight, count))
    starts = (total / weight for total, weight, count in pools for _ in range(count))
    for shape, start, offset in zip(layer, starts, offsets):
        shape.x = start + offset


def _place_down(
    layers: Sequence[Sequence[Shape]], links: Sequence[tuple[End, End]], ranks: dict[Shape, int], spacing: float
) -> list[float]:
    """The bottom of each layer. Edges that go far across get more room to bend in."""
    reaches = [0.0] * len(layers)
    for upper, lower in links:
        reaches[ranks[lower.shape]] = max(reaches[ranks[lower.shape]], abs(upper.x - lower.x))
    bottoms: list[float] = []
    for layer, reach in zip(layers, reaches):
        top = bottoms[-1] + spacing + min(reach / 10, 2 * spacing) if bottoms else 0
        for shape in layer:
            shape.y = top
        bottoms.append(top + max((shape.height for shape in layer), default=0))
    return bottoms

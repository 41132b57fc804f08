"""Finds the windows in a contraction's operand, from its offsets alone."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import NamedTuple

from fusile.dialects.sizes import coefficient_of, exact_quotient
from fusile.passes.tiling.nest import Nest, Node, cone

_FARTHEST = 1024
"""Taps that are farther apart share no element within a tile, which would copy all that lies between them."""


class Slide(NamedTuple):
    """Two loops with which the operand changes only through `runner + ratio*follower`."""

    runner: str
    follower: str
    ratio: int


def find_slides(nest: Nest, operand: Node, rows: Sequence[str], steps: Sequence[str]) -> list[Slide]:
    """Each pairs a loop over the result with one of the sum, whose windows overlap or cross the same padding."""
    nodes = list(cone([operand]))
    if any(node.kind == "bind" for node in nodes):
        return []
    expressions = [expression for node in nodes for expression in node.expressions]
    padded = {name for node in nodes if node.kind == "inside" for name in node.free}
    slopes = {name: [coefficient_of(e, name) for e in expressions] for name in (*rows, *steps)}
    found = []
    for runner, follower in (*itertools.product(rows, steps), *itertools.product(steps, rows)):
        pairs = [(a, b) for a, b in zip(slopes[runner], slopes[follower]) if (a, b) != (0, 0)]
        ratios = {None if a is None or b is None else exact_quotient(b, a) for a, b in pairs}
        if len(ratios) == 1 and isinstance(ratio := ratios.pop(), int) and 0 < abs(ratio) <= _FARTHEST:
            if abs(ratio) < nest.variables.typical(nest.variables.extents[runner]) + (runner in padded):
                found.append(Slide(runner, follower, ratio))
    slides: list[Slide] = []
    for slide in sorted(found, key=lambda slide: abs(slide.ratio)):
        if not any({*slide[:2]} & {*other[:2]} for other in slides):
            slides.append(slide)
    return slides


def encode(slides: Sequence[Slide], loops: Sequence[str]) -> tuple[int, ...]:
    """As the tile dialect has them."""
    return tuple(n for runner, follower, ratio in slides for n in (loops.index(runner), loops.index(follower), ratio))

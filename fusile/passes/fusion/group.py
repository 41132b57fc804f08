"""A kernel in the making, and the ways in which it reads a value."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from mlir import ir

from fusile.dialects.array import SORTS
from fusile.dialects.groups import GROUPED
from fusile.dialects.reading import Op
from fusile.dialects.reindexing import Index
from fusile.dialects.segments import SEGMENTED
from fusile.dialects.sizes import name_of
from fusile.passes.fused import GROUPS
from fusile.passes.indexing import Access, Variables

Loops = tuple[tuple[str, int], ...]
"""Loops from the outermost in, each with its typical number of trips."""

TILES = "<tiles>"
"""The loop around a contraction's operand, which is read once for each tile along the other operand."""

_OWN_KERNEL = {"update_slice": "update", "scatter": "scatter", "cumulate": "cumulate"} | dict.fromkeys(SORTS, "sort")
_OWN_KERNEL |= dict.fromkeys(GROUPED, GROUPS) | dict.fromkeys(SEGMENTED, "scatter")


@dataclass(eq=False)
class Group:
    """It runs where its root stood in the program, and loops over `domain`."""

    position: int
    root: Op
    variables: Variables
    domain: Index
    reason: str
    """Why the root is stored, rather than fused into what reads it."""
    is_special: bool = False
    """Whether the root has a loop structure of its own, which then is the only result."""
    members: list[Op] = field(default_factory=list)
    """In reverse program order."""
    results: dict[ir.Value, Index] = field(default_factory=dict)
    origins: set[ir.Value] = field(default_factory=set)
    reads: dict[ir.Value, list[Access]] = field(default_factory=dict)
    """The stored values that it loads."""
    rows: frozenset[str] | None = None
    """The loop variables of the reductions that are done once a row, rather than once an element."""
    reduces_last_axis: bool | None = None
    """None while it has no reduction."""
    has_contraction: bool = False
    summed: set[str] = field(default_factory=set)
    """The loop variables that its sums run over."""
    weight: int = 0
    """How much code it is."""
    is_update: bool = False
    """Whether a result replaces an argument that it is computed from."""

    @property
    def loops(self) -> Loops:
        return self.loops_over(name for name in map(name_of, self.domain) if name)

    @property
    def anchor(self) -> str:
        if self.is_special:
            return _OWN_KERNEL[self.root.name]
        return "contraction" if self.has_contraction else "map" if self.reduces_last_axis is None else "reduction"

    def loops_over(self, names: Iterable[str]) -> Loops:
        return tuple((name, self.variables.typical(self.variables.extents[name])) for name in names)


class Use(NamedTuple):
    group: Group
    access: Access
    loops: Loops

    @property
    def free(self) -> frozenset[str]:
        return self.group.variables.loops_in(self.access.at)

    @property
    def enclosing(self) -> Loops:
        """The loops that the value cannot be hoisted out of."""
        inside = self.group.variables.enclosing([name for name, _ in self.loops], self.free)
        return tuple(loop for loop in self.loops if loop[0] in inside)

    @property
    def is_prologue(self) -> bool:
        return TILES in names(self.loops)

    @property
    def evaluations(self) -> int:
        return trips(self.enclosing)


def trips(loops: Loops) -> int:
    return math.prod(count for _, count in loops)


def names(loops: Loops) -> frozenset[str]:
    return frozenset(name for name, _ in loops)

"""Puts small maps that do not depend on each other, such as an optimizer's updates of biases, into one launch."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from mlir import ir

from fusile.dialects.reading import Op, Step
from fusile.dialects.reindexing import Index
from fusile.passes.fusion.group import Group, trips
from fusile.passes.fusion.grouping import may_overwrite
from fusile.passes.fusion.policy import MOST_WEIGHT
from fusile.passes.indexing import Variables

_SMALL = 1 << 12
"""Elements that one program gets through in about the time of a launch."""
_MOST_PARTS = 16
"""Each part is a copy of its code, whereas equal bundles are compiled once."""


@dataclass(eq=False)
class Bundle:
    """One kernel, which runs its parts in any order."""

    replaced: Mapping[ir.Value, ir.Value]
    """For a result of the function, the argument whose memory it takes."""
    parts: list[Group] = field(default_factory=list)

    def indices(self) -> list[Index]:
        """Of each result. Those of one shape share their loops."""
        variables = Variables(self.parts[0].variables.hints)
        shapes = [part.root.type.shape for part in self.parts for _ in part.results]
        domains = {shape: variables.domain(shape) for shape in dict.fromkeys(shapes)}
        return [domains[shape] for shape in shapes]

    def may_overwrite(self, value: ir.Value) -> bool:
        readers = [part for part in self.parts if value in part.reads]
        return len(readers) == 1 and value in self._overwritten(readers[0]) and may_overwrite(readers[0], value)

    def must_precede(self, step: Group | Step) -> bool:
        """Whether the step needs a result, or overwrites an input, or is more than a computation."""
        if isinstance(step, Group):
            reads, overwritten = set(step.reads), self._overwritten(step)
        else:
            reads, overwritten = set(step.operands), set()
        if step.is_special if isinstance(step, Group) else not (isinstance(step, Op) and step.name == "reshape"):
            return True
        return any(not reads.isdisjoint(part.results) or not overwritten.isdisjoint(part.reads) for part in self.parts)

    def has_room_for(self, group: Group) -> bool:
        return len(self.parts) < _MOST_PARTS and sum(part.weight for part in (*self.parts, group)) <= MOST_WEIGHT

    def reads_old_value(self, step: Group | Step) -> bool:
        reads = step.reads if isinstance(step, Group) else step.operands
        return any(not self._overwritten(part).isdisjoint(reads) for part in self.parts)

    def _overwritten(self, group: Group) -> set[ir.Value]:
        return {self.replaced[result] for result in group.results if result in self.replaced}


def bundle(steps: Sequence[Group | Step], replaced: Mapping[ir.Value, ir.Value]) -> list[Bundle | Group | Step]:
    """A small map waits for others, for as long as nothing needs it."""
    ordered: list[Bundle | Group | Step] = []
    waiting = Bundle(replaced)

    def launch() -> Bundle:
        ordered.extend([waiting] if len(waiting.parts) > 1 else waiting.parts)
        return Bundle(replaced)

    for step in steps:
        if waiting.must_precede(step):
            waiting = launch()
        if isinstance(step, Group) and _is_small_map(step):
            if not waiting.has_room_for(step) or waiting.reads_old_value(step):
                waiting = launch()
            waiting.parts.append(step)
        else:
            ordered.append(step)
    launch()
    return ordered


def _is_small_map(group: Group) -> bool:
    """It is small whatever the sizes, and has no loops but its own."""
    if group.anchor != "map" or not all(isinstance(size, int) for size in group.root.type.shape):
        return False
    return trips(group.loops) <= _SMALL and set(group.results.values()) == {group.domain}

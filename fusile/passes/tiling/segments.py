"""Writes a fold over segments: each place's loop runs between two edges that it loads, with its total in registers."""

from __future__ import annotations

from fusile.dialects.sizes import symbol
from fusile.passes.tiling.nest import Node
from fusile.passes.tiling.writer import KernelWriter


class SegmentWriter(KernelWriter):
    def _sum(self, first: Node, missing: list[Node]) -> None:
        (row, old, *edges), (name,), op = first.operands, first.bound, self.builder.op
        self._hoist([row], first.bound)
        carried = self._evaluate([old])
        start, stop = (op("scalar", *self._evaluate([edge]), value=symbol(edge.detail)) for edge in edges)
        with self._scope(name), self.builder.loop(start, stop, self._scalar(1), carried) as counter:
            self._range(name, counter)
            (term,) = self._evaluate([row])
            self.builder.location = first.location
            carried[0] = op(first.detail, carried[0], term)
        self._values[first] = carried[0]

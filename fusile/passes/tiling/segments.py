"""Writes kernels over segments: each one's loop runs between two edges that it loads."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import replace

from mlir import ir

from fusile.dialects.sizes import Size, symbol
from fusile.passes.tiling.nest import Node
from fusile.passes.tiling.writer import KernelWriter


class _SegmentWriter(KernelWriter):
    @contextlib.contextmanager
    def _between(self, name: str, edges: Sequence[Node], carried: list[ir.Value]) -> Iterator[None]:
        start, stop = (self.builder.op("scalar", *self._evaluate([edge]), value=symbol(edge.detail)) for edge in edges)
        with self._scope(name), self.builder.loop(start, stop, self._scalar(1), carried) as counter:
            self._range(name, counter)
            yield


class FoldWriter(_SegmentWriter):
    """A segment's total stays in registers."""

    def _sum(self, first: Node, missing: list[Node]) -> None:
        (row, old, *edges), (name,) = first.operands, first.bound
        self._hoist([row], first.bound)
        carried = self._evaluate([old])
        with self._between(name, edges, carried):
            (term,) = self._evaluate([row])
            self.builder.location = first.location
            carried[0] = self.builder.op(first.detail, carried[0], term)
        self._values[first] = carried[0]


class DealWriter(_SegmentWriter):
    """A scatter, in which the edges bound the loop over rows, and are no part of the store."""

    @contextlib.contextmanager
    def _loop(self, name: str, start: Size, span: Size | None, carried: list[ir.Value]) -> Iterator[None]:
        is_of_rows, edges = name == self._nest.serial[0], self._nest.stores[0].operands[1:3]
        with self._between(name, edges, carried) if is_of_rows else super()._loop(name, start, span, carried):
            yield

    def _make(self, node: Node) -> ir.Value:
        if node.kind == "store":
            node = replace(node, operands=(node.operands[0], *node.operands[3:]))
        return super()._make(node)

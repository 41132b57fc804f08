"""Writes a kernel that carries a running total along one loop."""

from __future__ import annotations

from mlir import ir

from fusile.dialects.elementwise import neutral
from fusile.dialects.sizes import symbol
from fusile.passes.tiling.nest import Node
from fusile.passes.tiling.schedule import inner_loops
from fusile.passes.tiling.writer import KernelWriter


class CumulateWriter(KernelWriter):
    def _statements(self) -> None:
        store = self._nest.stores[0]
        write = self._scan if self.axes(self._nest.serial) else self._cumulate
        write(store, self._real(inner_loops(store, self.schedule.grid)))

    def _cumulate(self, store: Node, loops: tuple[str, ...]) -> None:
        node, op = store.operands[0], self.builder.op
        carried = [op("constant", value=node.dtype.type(0), axes=self.axes(node.free))]

        def body() -> None:
            (value,) = self._evaluate(node.operands[:1])
            self.builder.location = node.location
            position = node.expressions[0]
            is_first = op("inside", *self._named(position), guards=(-position,))
            carried[0] = self._values[node] = op("where", is_first, value, op(node.detail, carried[0], value))
            self._evaluate([store])

        self._nested(loops, node.operands, carried, body)

    def _scan(self, store: Node, loops: tuple[str, ...]) -> None:
        """A cumulate by blocks, each of which hands its last lane on to the next."""
        node, op, (name,) = store.operands[0], self.builder.op, self._nest.serial
        combine, nothing = node.detail, neutral(node.detail, node.dtype)

        def scanned() -> ir.Value:
            (value,) = self._evaluate(node.operands[:1])
            self.builder.location = node.location
            if name not in node.operands[0].free:
                value = op(combine, op("constant", value=nothing, axes=self.axes([name])), value)
            return op("scan", value, combine=combine, axis=name)

        if not loops:
            self._values[node] = scanned()
            self._evaluate([store])
            return
        self._hoist(node.operands, loops)
        carried = [op("constant", value=nothing, axes=self.axes(node.free - {name}))]
        step = self.schedule.step(name)
        with self._runs(name, step, carried) as start, self._loop(name, start, step, []):
            total = self._values[node] = op(combine, carried[0], scanned())
            self._evaluate([store])
            beyond = symbol(name) - start - step + 1
            is_last = op("inside", *self._named(beyond), guards=(beyond,))
            last = op("where", is_last, total, op("constant", value=nothing, axes=()))
            carried[0] = op("reduce", last, combine=combine, axis=name)

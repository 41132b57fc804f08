"""One program's tile of a chain: its axes, its scratch memory, and the loops that cover its panels."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace

from mlir import ir

from fusile.backends.cpu import access
from fusile.backends.cpu.blocks import Scope, Span
from fusile.backends.cpu.chains.panels import Axis, Formulas, Panels, Place
from fusile.backends.cpu.emit import Val
from fusile.backends.cpu.indices import evaluate, smaller
from fusile.backends.cpu.loops import Loop, ScratchPlan, sweep
from fusile.dialects.reading import Op, type_of
from fusile.dialects.sizes import Size, coefficient_of
from fusile.dialects.types import DType
from fusile.passes.tiling.chains.schedules import panel_rows

_TRANSPOSED_STEPS = 8
_MOST_UNROLLED = 24
"""Ops that are worth repeating for each step of a transposed block."""


class Tile:
    def __init__(self, body: Sequence[Op | Loop], key: str, scope: Scope, scratch: ScratchPlan) -> None:
        """`key` is the axis that the outer products sum over."""
        self.key, self.emit, self._scope, self._scratch = key, scope.emit, scope, scratch
        self.formulas = Formulas(body)
        dots = [op for op in self.formulas.ops if op.name == "dot"]
        self.axes: dict[str, Axis] = {}
        for op in self.formulas.ops:
            if op.name == "range":
                name, extent = op.attributes["name"], op.attributes["extent"]
                scope.names[op.result] = name
                self.axes[name] = Axis(name, 0, self.size(extent), extent)
        for item in body:
            if isinstance(item, Op) and item.name == "range":
                self._enter(item)
        rows = next(op.attributes for op in self.formulas.ops if op.attributes.get("simd"))
        dtypes = [op.type.dtype for op in dots]
        self.rows = self.axes[rows["name"]]
        self.inner = [op for op in dots if op.attributes["axis"] not in (key, self.rows.name)]
        self.outer = [op for op in dots if op.attributes["axis"] == key]
        self.crossed = [op for op in dots if op.attributes["axis"] == self.rows.name]
        self.block: int = rows["block"]
        self.width = panel_rows(self.emit.target, dtypes, self.block)
        self._lanes = self.emit.target.vector_bytes // max(dtype.itemsize for dtype in dtypes)
        self._is_ragged = rows["extent"] % self.width != 0

    def _enter(self, op: Op) -> None:
        """A range of the grid."""
        name, block, extent = (op.attributes[key] for key in ("name", "block", "extent"))
        start = self.scalar(Place(self._scope), op.operands[0])
        if block == 1:
            self._scope.spans[name] = Span(start)
        elif isinstance(extent, int) and (extent <= block or extent % block == 0):
            self.axes[name] = Axis(name, start, min(extent, block), min(extent, block))
        else:
            left = evaluate(self.emit, extent, self._scope.symbols) - start
            self.axes[name] = Axis(name, start, smaller(left, block), block)

    def size(self, size: Size) -> int | Val:
        return size if isinstance(size, int) else evaluate(self.emit, size, self._scope.symbols)

    def scalar(self, at: Place, value: ir.Value) -> int | Val:
        self.formulas.compute(at, [value])
        return at.scope.values[value]

    def other_axis(self, *values: ir.Value) -> str | None:
        """The axis that they have besides the rows."""
        return next((name for x in values for name, _ in type_of(x).axes if name != self.rows.name), None)

    def memory(self, key: Hashable, length: Size, dtype: DType) -> Val:
        return self._scratch.place(key, length * dtype.itemsize, self._scope)

    def passing(self, key: Hashable, dtype: DType) -> Panels:
        """Memory for one panel over a block of keys."""
        pointer = self.memory(key, self.axes[self.key].most * self.width, dtype)
        return Panels(pointer, dtype, self.width, self.key)

    def lasting(self, key: Hashable, dtype: DType, axis: str | None) -> Panels:
        """Memory for every panel."""
        steps = self.axes[axis].most if axis else 1
        return Panels(self.memory(key, self.block * steps, dtype), dtype, self.width, axis, self.size(steps))

    def each_panel(self, at: Place, visit: Callable[[Place], None]) -> None:
        rows, width = self.rows, self.width

        def panel(first: Val) -> None:
            live = smaller(rows.length - first, width) if self._is_ragged else width
            visit(at.across(rows, first, 0, width, live))

        self.emit.loop(0, rows.length, width, [], panel)

    def each_step(self, at: Place, axis: str | None, ops: Sequence[Op], visit: Callable[[Place], None]) -> None:
        """Cover a panel. Where `ops` touch memory that runs along `axis`, do so in blocks that registers transpose."""
        if axis is None:
            return visit(replace(at, scope=at.scope.child()))
        emit, rows, steps, lanes = self.emit, self.rows, self.axes[axis], self._lanes
        accesses = [op for op in ops if op.name in ("load", "store")]
        is_transposed = any(coefficient_of(op.attributes["offset"], axis) == 1 for op in accesses)

        def cover(at: Place, block: int) -> None:
            ragged = steps.ragged(block)
            sweep(emit, 0, steps.length, block, False, ragged, [], lambda span, _: visit(at.along(steps, span)))

        def whole() -> None:
            block = min(lanes, _TRANSPOSED_STEPS) if is_transposed and len(ops) <= _MOST_UNROLLED else 1
            emit.loop(
                0, self.width, lanes, [], lambda lane: cover(at.across(rows, at.panel, lane, lanes, lanes), block)
            )

        live = at.scope.spans[rows.name].live
        if not accesses:
            cover(at, 1)
        elif isinstance(live, Val):
            emit.branch(live.eq(self.width), whole, lambda: cover(at, 1))
        else:
            whole()

    def fill(self, at: Place, panels: Panels, value: ir.Value) -> None:
        ops = self.formulas.cone([value], at.scope.values.__contains__)
        self.each_step(at, panels.axis, ops, lambda here: panels.store(here, self.formulas.compute(here, [value])[0]))

    def prefetch(self, at: Place, op: Op, step: int | Val) -> None:
        """The line that a load or store touches at one row and step, if its steps are adjacent."""
        buffer, variables = op.operands[0], op.operands[1 if op.name == "load" else 2 :]
        axis, offset = self.other_axis(*variables), op.attributes["offset"]
        if axis and coefficient_of(offset, axis) == 1 and all(x.owner.name != "tile.bind" for x in variables):
            first = at.along(self.axes[axis], Span(step)).scope.position(variables, {}).first(offset)
            access.prefetch(self.emit.address(at.scope.values[buffer], first, type_of(buffer).dtype))

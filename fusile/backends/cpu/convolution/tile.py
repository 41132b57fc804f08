"""What the ways to lower a convolution's tile share: computing an operand into scratch memory, and the epilogue.

Vectors run along the channels, which in memory may be the slowest axis. Both steps then transpose in cache.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

from mlir import ir

from fusile.backends.cpu.access import Access, load_transposed, pick
from fusile.backends.cpu.blocks import Block, Scope, Span
from fusile.backends.cpu.convolution.operands import Operand, prefetch_plane
from fusile.backends.cpu.convolution.sides import Side, Spans, Stretch, steps_along
from fusile.backends.cpu.emit import Val
from fusile.backends.cpu.indices import Lanes, Position, evaluate, larger, smaller
from fusile.backends.cpu.loops import Loop, ScratchPlan, cone, flattened, hoisted
from fusile.dialects.reading import Op
from fusile.dialects.sizes import symbol
from fusile.dialects.types import INT64, DType
from fusile.passes.target import CACHE_LINE

_BAND = 8
"""Columns that are transposed together."""
_NEARLY_CONTIGUOUS = 4


def round_up(size: Any, unit: int) -> Any:
    padded = size + (unit - 1)
    return padded - padded % unit


class Panels(NamedTuple):
    """A matrix in scratch memory, cut into panels of `width` columns that each lie line after line."""

    memory: Val
    dtype: DType
    lines: int
    width: int

    def at(self, line: int | Val, column: int | Val) -> Val:
        emit, within = self.memory.emit, column % self.width
        corner = emit.address(self.memory, (column - within) * self.lines + within, self.dtype)
        return emit.address(corner, line * self.width, self.dtype)


class Tile(ABC):
    def __init__(self, dot: Op, body: Sequence[Op | Loop], scope: Scope, scratch: ScratchPlan) -> None:
        self.dot, self.scope, self.emit, self._scratch = dot, scope, scope.emit, scratch
        (loop,) = (op for op in body if isinstance(op, Loop))
        self._result, self._ops = loop.results[0], list(flattened(body))
        for op in self._ops:
            if op.name == "range":
                scope.names[op.result] = op.attributes["name"]
            elif op.name == "scalar":
                scope.compute(op)
        self.summed = [op for op in flattened([loop]) if op.name == "range"]
        ranges = (op for op in body if isinstance(op, Op) and op.name == "range")
        self.columns, *self.rows = (Stretch.of(op, scope.values[op.operands[0]], scope) for op in ranges)
        self.dtype = dot.type.dtype
        self.lanes = self.emit.target.vector_bytes // self.dtype.itemsize
        self._band = min(self.lanes, _BAND)

    @abstractmethod
    def lower(self) -> None: ...

    def memory(self, name: str, length: int) -> Val:
        return self._scratch.place(name, length * self.dtype.itemsize, self.scope)

    def table(self, name: str, length: int) -> Table:
        return Table(self._scratch.place(name, length * INT64.itemsize, self.scope))

    def panels(self, name: str, lines: int, columns: int, width: int) -> Panels:
        """With room for the blocks that are transposed to run past the last line."""
        lines = round_up(lines, self._band)
        return Panels(self.memory(name, lines * round_up(columns, width)), self.dtype, lines, width)

    def at(self, pointer: Val, offset: int | Val) -> Val:
        return self.emit.address(pointer, offset, self.dtype)

    def vector(self, pointer: Val, offset: int | Val = 0) -> Val:
        return self.emit.load(self.at(pointer, offset), self.dtype, self.lanes)

    def scalar(self, pointer: Val, offset: int | Val = 0) -> Val:
        return self.emit.load(self.at(pointer, offset), self.dtype)

    def cone(self, roots: Sequence[ir.Value]) -> list[Op]:
        """The ops that compute `roots`, short of the sum itself."""
        return cone(self._ops, roots, lambda op: op.name in ("range", "scalar"))

    def operand(self, number: int) -> Operand:
        return Operand(self.dot.operands[number], self.cone([self.dot.operands[number]]), self.scope)

    def each_slab(self, visit: Callable[[Side, Val], None], *starts: Val) -> None:
        """Visit each block of the sum's loops, and say whether it is the first. An empty sum has one block."""
        if len(starts) == len(self.summed):
            k = Side(*(Stretch.of(op, start, self.scope) for op, start in zip(self.summed, starts)))
            return visit(k, sum(starts[1:], starts[0]).eq(0))
        block, extent = (self.summed[len(starts)].attributes[key] for key in ("block", "extent"))
        stop = larger(evaluate(self.emit, extent, self.scope.symbols), 1)
        self.emit.loop(0, stop, block, [], lambda start: self.each_slab(visit, *starts, start))

    def copy(self, number: int, side: Side, memory: Val, read: int | None = None) -> None:
        """Compute an operand into memory that has room for a vector more, each element at its number.

        If more than its elements is `read`, all of that length is filled first, as stale memory may be slow.
        """
        operand = self.operand(number)
        planes = [x.name for x in side.stretches[:-1] if x.most > 1 and operand.is_apart(x)]
        inside = operand.interior(side, [], self.lanes, planes[-1] if planes else None)
        if inside.is_padded or read:
            self.fill(memory, read or side.end, inside.fill)
        start = self.at(memory, inside.first)
        inside.side.each(self.lanes, True, lambda at, _, spans: inside.put(self.at(start, at), spans))

    def pack(self, number: int, lines: Side, columns: Stretch, panels: Panels, has_gaps: bool = False) -> None:
        """Compute an operand into panels. Spare columns and gaps are filled, as stale memory may be slow or NaN."""
        emit, lanes, operand, across = self.emit, self.lanes, self.operand(number), Side(columns)
        # A bias is contiguous along the columns too, but is as cheap to load either way.
        large = [op for op in operand.ops if any(steps_along([op], lines.inner.name))]
        is_turned = lines.is_along(large, _NEARLY_CONTIGUOUS) and not across.is_along(large)
        inside = operand.interior(lines, [columns.name], lanes, columns.name if is_turned else None)
        has_gaps |= inside.is_padded

        in_registers = is_turned and not has_gaps and operand.has_long_runs(inside.side.inner)
        in_registers &= columns.has_lanes and columns.ragged(lanes) is not None

        if not is_turned or in_registers:
            if has_gaps or panels.width > lanes and columns.ragged(panels.width) != 0:
                self.fill(panels.memory, panels.lines * round_up(columns.length, panels.width), inside.fill)
            if in_registers:
                return self._turn_in_registers(operand, inside.side, columns, panels)

            def one_line(line: Val, _: Span, outer: Spans) -> None:
                line += inside.first
                across.each(lanes, True, lambda column, _, inner: inside.put(panels.at(line, column), outer | inner))

            return inside.side.each(1, False, one_line)

        band, pitch = self._band, self.pitch_for(panels.lines)
        turned = self.memory(f"turned{number}", band * pitch)

        def one_band(first: Val) -> None:
            def one_column(within: Val) -> None:
                outer = {columns.name: Span(columns.start + first + within)}
                start = self.at(turned, within * pitch + inside.first)
                inside.side.each(lanes, True, lambda line, _, inner: inside.put(self.at(start, line), outer | inner))

            def turn(line: Val) -> None:
                corner = panels.at(line, first)
                for within, vector in enumerate(self._transposed(self.at(turned, line), pitch, band)):
                    emit.store(self.at(corner, within * panels.width), vector)

            count = smaller(columns.length - first, band)
            emit.branch(first.eq(0) & has_gaps | (count < band), lambda: self.fill(turned, band * pitch, inside.fill))
            emit.loop(0, count, 1, [], one_column)
            emit.loop(0, panels.lines if has_gaps else lines.end, band, [], turn)

        emit.loop(0, round_up(columns.length, panels.width), band, [], one_band)

    def _turn_in_registers(self, operand: Operand, lines: Side, columns: Stretch, panels: Panels) -> None:
        """With no copy first, as the hardware follows a long run in each column."""

        def some_columns(column: Val, _: Span, outer: Spans) -> None:
            def square(line: Val, steps: Span, inner: Spans) -> None:
                block, corner = operand.block(outer | inner), panels.at(line, column)
                for step in range(steps.size):
                    vector = block.at({lines.inner.name: step})
                    self.emit.store(self.at(corner, step * panels.width), pick(vector, range(vector.lanes), self.lanes))

            lines.each(self._band, False, square)

        Side(columns).each(self.lanes, True, some_columns)

    def finish(self, rows: Side, columns: Stretch, sums: Panels) -> None:
        """Take sums through the epilogue, with vectors along whichever side the result is contiguous in."""
        emit, lanes, across = self.emit, self.lanes, Side(columns)
        ops = self.epilogue()
        rows, stores = rows.joined(ops), [op for op in ops if op.name == "store"]
        if across.is_along(stores) or not rows.is_along(stores, _NEARLY_CONTIGUOUS):

            def one_row(row: Val, _: Span, outer: Spans) -> None:
                each = partial(self.finish_piece, self.scope.child(**outer), ops)
                across.each(lanes, True, lambda column, span, inner: each(sums.at(row, column), span, inner))

            return rows.each(1, False, one_row)

        band, pitch = self._band, self.pitch_for(sums.lines)
        turned = self.memory("turned", band * pitch)
        of_columns, of_elements = hoisted(ops, [stretch.name for stretch in self.rows], self._result)

        def one_column(column: Val, _: Span, outer: Spans) -> None:
            def turn(row: Val) -> None:
                for number, vector in enumerate(self._transposed(sums.at(row, column), sums.width, band)):
                    emit.store(self.at(self.at(turned, row), number * pitch), vector)

            emit.branch((column % band).eq(0), lambda: emit.loop(0, rows.end, band, [], turn))
            start, scope = self.at(turned, column % band * pitch), _computed(self.scope, of_columns, outer)

            def along(row: Val, span: Span, inner: Spans) -> None:
                prefetch_plane(self.scope, ops, outer | inner, columns.name)
                self.finish_piece(scope, of_elements, self.at(start, row), span, inner)

            rows.each(lanes, True, along)

        across.each(1, False, one_column)

    def epilogue(self) -> list[Op]:
        stores = [op for op in self._ops if op.name == "store"]
        return self.cone([operand for store in stores for operand in store.operands]) + stores

    def finish_piece(self, outer: Scope, ops: Sequence[Op], sums: Val, span: Span, spans: Spans) -> None:
        outer.values[self._result] = Block((), {(): self.emit.load(sums, self.dtype, span.size)})
        _computed(outer, ops, spans)

    def fill(self, memory: Val, length: int | Val, vector: Val) -> None:
        self.emit.loop(0, length, self.lanes, [], lambda at: self.emit.store(self.at(memory, at), vector))

    def pitch_for(self, length: int) -> int:
        """With room for a vector more, and an odd number of cache lines so that rows do not compete for sets."""
        line = CACHE_LINE // self.dtype.itemsize
        return round_up(length, 2 * line) + line

    def _transposed(self, corner: Val, pitch: int, side: int) -> list[Val]:
        square = Access(corner, self.dtype, symbol("line") * pitch, ())
        return load_transposed(square, Position(self.emit, {}, {"line": 0}, Lanes("line", side, side)), side)


def _computed(outer: Scope, ops: Sequence[Op], spans: Spans) -> Scope:
    scope = outer.child(**spans)
    for op in ops:
        scope.compute(op)
    return scope


class Table(NamedTuple):
    """Offsets in scratch memory."""

    memory: Val

    def get(self, number: int | Val) -> Val:
        emit = self.memory.emit
        return emit.load(emit.address(self.memory, number, INT64), INT64)

    def put(self, number: Val, offset: Val) -> None:
        emit = self.memory.emit
        emit.store(emit.address(self.memory, number, INT64), offset)

    def repeat_last(self, count: int | Val, stop: int | Val) -> None:
        """A register tile that runs past the last row repeats it, and those sums are ignored."""
        self.memory.emit.loop(count, stop, 1, [], lambda number: self.put(number, self.get(count - 1)))

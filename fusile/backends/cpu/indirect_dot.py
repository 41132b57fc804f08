"""Lowers a tile of an implicit matrix product, whose left operand is read where it lies through tables of offsets.

For each slab of the sum the right operand is packed into panels, and register tiles sweep over them. The sums stay in
the second-level cache. Then the epilogue runs over them, transposed if the result is contiguous along the rows.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from mlir import ir

from fusile.backends.cpu.access import Access, load_transposed, pick
from fusile.backends.cpu.blocks import Block, Scope, Span
from fusile.backends.cpu.emit import Val
from fusile.backends.cpu.indices import Lanes, Position, evaluate, larger, smaller
from fusile.backends.cpu.loops import Loop, ScratchPlan, sweep
from fusile.dialects.reading import Op
from fusile.dialects.sizes import Size, coefficient_of, substitute, symbol
from fusile.dialects.types import INT64, DType
from fusile.passes.tiling.cpu_indirect import register_tile

Spans = dict[str, Span]


def has_indirect_dot(body: Sequence[Op | Loop]) -> bool:
    return any(op.name == "indirect_dot" for op in _flattened(body))


def lower_indirect_dot(body: Sequence[Op | Loop], scope: Scope, scratch: ScratchPlan) -> None:
    """`body` starts at the range of the tile's columns."""
    _Tile(body, scope, scratch).lower()


def _flattened(body: Sequence[Op | Loop]) -> Iterator[Op]:
    for op in body:
        yield from _flattened(op.body) if isinstance(op, Loop) else [op]


class _Side:
    """One program's share of the rows, the columns or the steps. They are one loop or two, numbered in C order."""

    def __init__(self, ranges: Sequence[Op], starts: Sequence[int | Val], scope: Scope) -> None:
        self._emit = emit = scope.emit
        self.names: list[str] = [op.attributes["name"] for op in ranges]
        self.most = math.prod(op.attributes["block"] for op in ranges)
        self._starts = [emit.constant(start) if isinstance(start, int) else start for start in starts]
        self._lengths: list[int | Val] = []
        for op, start in zip(ranges, self._starts):
            self._block, self._extent = block, extent = op.attributes["block"], op.attributes["extent"]
            if isinstance(extent, int) and (extent <= block or extent % block == 0):
                self._lengths.append(min(extent, block))
            else:
                self._lengths.append(smaller(evaluate(emit, extent, scope.symbols) - start, block))
        self.length: int | Val = math.prod(self._lengths[1:], start=self._lengths[0])

    def each(self, block: int, is_vector: bool, visit: Callable[[Val, Span, Spans], None]) -> None:
        """Visit pieces of the inner loop, each with the number of its first element."""
        emit, length = self._emit, self._lengths[-1]
        ragged = length % block if isinstance(length, int) else None
        if ragged is None and isinstance(self._extent, int) and self._block % block == 0:
            ragged = self._extent % block

        def along(outer: Val) -> None:
            def piece(span: Span, _: Sequence[Val]) -> None:
                spans = {self.names[0]: Span(self._starts[0] + outer)}
                spans[self.names[-1]] = Span(self._starts[-1] + span.start, span.size, span.live)
                visit(outer * length + span.start, span, spans)

            sweep(emit, 0, length, block, is_vector, ragged, [], piece)

        if len(self.names) == 1:
            return along(emit.constant(0))
        emit.loop(0, self._lengths[0], 1, [], along)


class _Tile:
    def __init__(self, body: Sequence[Op | Loop], scope: Scope, scratch: ScratchPlan) -> None:
        self._scope, self._emit, self._scratch = scope, scope.emit, scratch
        (loop,) = (op for op in body if isinstance(op, Loop))
        self._result, self._ops = loop.results[0], list(_flattened(body))
        for op in self._ops:
            if op.name == "range":
                scope.names[op.result] = op.attributes["name"]
            elif op.name == "scalar":
                scope.compute(op)
        (self._dot,) = (op for op in self._ops if op.name == "indirect_dot")
        (self._load,) = self._cone(self._dot.operands[:1])
        self._summed = [op for op in _flattened([loop]) if op.name == "range"]
        columns, *rows = (op for op in body if isinstance(op, Op) and op.name == "range")
        self._n, self._m = (
            _Side(ops, [scope.values[op.operands[0]] for op in ops], scope) for ops in ([columns], rows)
        )

        target, self._dtype = self._emit.target, self._dot.type.dtype
        self._lanes = target.vector_bytes // self._dtype.itemsize
        self._height, self._vectors = register_tile(target, self._dtype, self._m.most, self._n.most)
        self._width = self._vectors * self._lanes
        self._slab = math.prod(op.attributes["block"] for op in self._summed)
        # Register tiles, and the blocks that are transposed, run past the last row.
        self._tall = _round_up(_round_up(self._m.most, self._height), self._lanes)
        wide = _round_up(self._n.most, self._width)
        self._sums = self._memory("sums", self._tall * wide, self._dtype)
        self._panels = self._memory("panels", self._slab * wide, self._dtype)
        self._rows, self._steps = self._memory("rows", self._tall, INT64), self._memory("steps", self._slab, INT64)

    def lower(self) -> None:
        offset: Size = self._load.attributes["offset"]
        of_row = substitute(offset, {op.attributes["name"]: 0 for op in self._summed})
        self._of_step = offset - of_row
        self._tabulate(self._rows, self._m, of_row)
        emit, last = self._emit, self._m.length - 1
        # Past the last row a strip repeats it, and the epilogue ignores those sums.
        emit.loop(last, self._tall, 1, [], lambda row: self._put(self._rows, row, self._entry(self._rows, last)))
        self._slabs([])
        stores = [op for op in self._ops if op.name == "store"]
        ops = self._cone([operand for store in stores for operand in store.operands]) + stores
        if self._is_along(stores, self._m) and not self._is_along(stores, self._n):
            self._finish_along_rows(ops)
        else:
            self._finish_along_columns(ops)

    def _memory(self, name: str, length: int, dtype: DType) -> Val:
        return self._scratch.place(name, length * dtype.itemsize, self._scope)

    def _at(self, pointer: Val, offset: int | Val) -> Val:
        return self._emit.address(pointer, offset, self._dtype)

    def _in_panels(self, panels: Val, depth: int, line: int | Val, column: int | Val) -> Val:
        """Both the packed operand and the sums lie in panels of `depth` lines, each as wide as a register tile."""
        within = column % self._width
        return self._at(panels, (column - within) * depth + line * self._width + within)

    def _entry(self, table: Val, number: int | Val) -> Val:
        return self._emit.load(self._emit.address(table, number, INT64), INT64)

    def _put(self, table: Val, number: Val, offset: Val) -> None:
        self._emit.store(self._emit.address(table, number, INT64), offset)

    def _tabulate(self, table: Val, side: _Side, offset: Size) -> None:
        def enter(number: Val, _: Span, spans: Spans) -> None:
            scope = self._scope.child(**spans)
            known = [variable for variable in self._load.operands[1:] if scope.names[variable] in scope.spans]
            self._put(table, number, scope.position(known, {}).first(offset))

        side.each(1, False, enter)

    def _cone(self, roots: Sequence[ir.Value]) -> list[Op]:
        """The ops that compute `roots`, short of the sum itself."""
        needed, ops = set(roots), []
        for op in reversed(self._ops):
            if op.result in needed and op.name not in ("range", "scalar"):
                needed.update(op.operands)
                ops.append(op)
        return ops[::-1]

    def _is_along(self, ops: Sequence[Op], side: _Side) -> bool:
        """Whether a load or store is nearly contiguous along a side."""
        offsets = (op.attributes["offset"] for op in ops if op.name in ("load", "store"))
        return any(coefficient_of(offset, side.names[-1]) in (1, -1) for offset in offsets)

    def _slabs(self, starts: list[Val]) -> None:
        emit = self._emit
        if len(starts) == len(self._summed):
            return self._one_slab(_Side(self._summed, starts, self._scope), sum(starts[1:], starts[0]).eq(0))
        block, extent = (self._summed[len(starts)].attributes[key] for key in ("block", "extent"))
        # With no steps at all, one empty slab makes the sums zero.
        stop = larger(evaluate(emit, extent, self._scope.symbols), 1)
        emit.loop(0, stop, block, [], lambda start: self._slabs([*starts, start]))

    def _one_slab(self, k: _Side, is_first: Val) -> None:
        emit = self._emit
        self._tabulate(self._steps, k, self._of_step)
        self._pack(k)

        def strip(row: Val) -> None:
            emit.loop(0, self._n.length, self._width, [], lambda column: self._accumulate(row, column, k, is_first))

        emit.loop(0, self._m.length, self._height, [], strip)

    def _pack(self, k: _Side) -> None:
        emit, n, lanes, right = self._emit, self._n, self._lanes, self._dot.operands[1]
        ops = self._cone([right])

        def pack(step: Val, steps: Span, column: Val, spans: Spans) -> None:
            scope = self._scope.child(**spans)
            for op in ops:
                scope.compute(op)
            corner = self._in_panels(self._panels, self._slab, step, column)
            for number in range(steps.size):
                value = scope.values[right].at({k.names[-1]: number})
                emit.store(self._at(corner, number * self._width), pick(value, range(value.lanes), lanes))

        def by_steps(step: Val, steps: Span, outer: Spans) -> None:
            n.each(lanes, True, lambda column, _, inner: pack(step, steps, column, outer | inner))

        def by_columns(column: Val, _: Span, outer: Spans) -> None:
            block = min(lanes, 8) if self._is_along(ops, k) else 1
            k.each(block, False, lambda step, steps, inner: pack(step, steps, column, outer | inner))

        def clear(column: Val) -> None:
            """Stale memory could be subnormal, which is slow."""
            zero = emit.constant(0, self._dtype, lanes)
            corner = self._in_panels(self._panels, self._slab, 0, column)
            emit.loop(0, k.length, 1, [], lambda step: emit.store(self._at(corner, step * self._width), zero))

        if self._is_along(ops, n):
            k.each(1, False, by_steps)
        else:
            n.each(lanes, True, by_columns)
        if not isinstance(n.length, int) or -n.length % self._width >= lanes:
            emit.loop(_round_up(n.length, lanes), _round_up(n.length, self._width), lanes, [], clear)

    def _accumulate(self, row: Val, column: Val, k: _Side, is_first: Val) -> None:
        """The inner loop: one register tile, over one slab."""
        emit, lanes, dtype = self._emit, self._lanes, self._dtype
        emit.location = self._dot.location
        left = self._scope.values[self._load.operands[0]]
        pointers = [self._at(left, self._entry(self._rows, row + number)) for number in range(self._height)]
        panel = self._at(self._panels, column * self._slab)

        def multiply_add(step: Val, *tile: Val) -> list[Val]:
            offset, line, before = self._entry(self._steps, step), self._at(panel, step * self._width), iter(tile)
            vectors = [emit.load(self._at(line, number * lanes), dtype, lanes) for number in range(self._vectors)]
            after = []
            for pointer in pointers:
                factor = emit.splat(emit.load(self._at(pointer, offset), dtype), lanes)
                after += [emit.fma(factor, vector, next(before)) for vector in vectors]
            return after

        tile = emit.loop(
            0, k.length, 1, [emit.constant(0, dtype, lanes)] * (self._height * self._vectors), multiply_add
        )
        corner = self._at(self._sums, column * self._tall + row * self._width)

        def keep(add: bool) -> None:
            for number, value in enumerate(tile):
                place = self._at(corner, number * lanes)
                emit.store(place, emit.load(place, dtype, lanes) + value if add else value)

        emit.branch(is_first, lambda: keep(add=False), lambda: keep(add=True))

    def _finish(self, ops: list[Op], sums: Val, width: int, spans: Spans) -> None:
        scope = self._scope.child(**spans)
        scope.values[self._result] = Block((), {(): self._emit.load(sums, self._dtype, width)})
        for op in ops:
            scope.compute(op)

    def _finish_along_columns(self, ops: list[Op]) -> None:
        def one_row(row: Val, _: Span, outer: Spans) -> None:
            def piece(column: Val, span: Span, inner: Spans) -> None:
                self._finish(ops, self._in_panels(self._sums, self._tall, row, column), span.size, outer | inner)

            self._n.each(self._lanes, True, piece)

        self._m.each(1, False, one_row)

    def _finish_along_rows(self, ops: list[Op]) -> None:
        """A band of columns at a time is turned on its side, in the first-level cache."""
        emit, lanes, n = self._emit, self._lanes, self._n
        band, pitch = min(lanes, 8), self._tall + lanes
        turned = self._memory("turned", band * pitch, self._dtype)

        def turn(row: Val, first: Val) -> None:
            block = Access(
                self._in_panels(self._sums, self._tall, row, first), self._dtype, symbol("row") * self._width, ()
            )
            at = Position(emit, {}, {"row": 0}, Lanes("row", lanes, lanes))
            for number, vector in enumerate(load_transposed(block, at, band)):
                emit.store(self._at(self._at(turned, row), number * pitch), vector)

        def one_column(column: Val, _: Span, outer: Spans) -> None:
            within = column % band
            emit.branch(within.eq(0), lambda: emit.loop(0, self._m.length, lanes, [], lambda row: turn(row, column)))
            line = self._at(turned, within * pitch)
            self._m.each(
                lanes, True, lambda row, span, inner: self._finish(ops, self._at(line, row), span.size, outer | inner)
            )

        n.each(1, False, one_column)


def _round_up(size: Any, unit: int) -> Any:
    padded = size + (unit - 1)
    return padded - padded % unit

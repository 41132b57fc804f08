"""Lowers a contraction's tile, with its prologues and epilogue.

For each slab of the inner axis, the right operand is computed once into panels that stay in the second-level cache.
Strips of a few rows of the left operand then sweep over the panels with their sums in registers. After the last slab a
strip goes through the epilogue at once, while it is still in the first-level cache.

These blocks are far too large for registers, so their ops are lowered on demand, for one small span at a time.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from mlir import ir

from fusile.backends.cpu.access import pick
from fusile.backends.cpu.blocks import Block, Scope, Span
from fusile.backends.cpu.emit import Val
from fusile.backends.cpu.indices import evaluate, larger, smaller
from fusile.backends.cpu.loops import Loop, ScratchPlan, sweep
from fusile.dialects.reading import Op
from fusile.dialects.sizes import Size, coefficient_of
from fusile.passes.target import CACHE_LINE
from fusile.passes.tiling.cpu_contraction import register_tile

_ROWS_AHEAD = 4
"""How far packing prefetches: its rows are too short and too far apart for the hardware to."""

Row = Callable[[Val, int], Val]
"""From a step along the inner axis and a row of the strip, to the left operand's element."""


def lower_dot(body: Sequence[Op | Loop], scope: Scope, scratch: ScratchPlan) -> None:
    """`body` starts at the range of the tile's first axis."""
    _Tile(body, scope, scratch).lower()


class _Axis:
    """One program's share of an axis."""

    def __init__(self, op: Op | None, start: int | Val, scope: Scope) -> None:
        emit = scope.emit
        self.name: str = op.attributes["name"] if op else ""
        self.block: int = op.attributes["block"] if op else 1
        self.extent: Size = op.attributes["extent"] if op else 1
        self.start = emit.constant(start) if isinstance(start, int) else start
        self.length: int | Val
        if isinstance(self.extent, int) and (self.extent <= self.block or self.extent % self.block == 0):
            self.length = min(self.extent, self.block)
        else:
            self.length = smaller(evaluate(emit, self.extent, scope.symbols) - self.start, self.block)

    def ragged(self, step: int) -> int | None:
        """The length of the last of its pieces of `step`, if there is only one that it can be."""
        if isinstance(self.length, int):
            return self.length % step
        return self.extent % step if isinstance(self.extent, int) and self.block % step == 0 else None

    def at(self, span: Span) -> dict[str, Span]:
        return {self.name: Span(self.start + span.start, span.size, span.live)}


class _Tile:
    def __init__(self, body: Sequence[Op | Loop], scope: Scope, scratch: ScratchPlan) -> None:
        self._scope, self._emit, self._scratch = scope, scope.emit, scratch
        (self._loop,) = (op for op in body if isinstance(op, Loop))
        self._ops = [
            op for item in body for op in (item.body if isinstance(item, Loop) else [item]) if isinstance(op, Op)
        ]
        self._stores = [op for op in self._ops if op.name == "store"]
        ranges = [op for op in self._ops if op.name == "range"]
        for op in self._ops:
            if op.name == "range":
                scope.names[op.result] = op.attributes["name"]
            elif op.name == "scalar":
                scope.compute(op)
        dot = self._loop.dot
        assert dot is not None
        self._dot, self._dtype = dot, dot.type.dtype
        *outer, self._inner_range = ranges
        axes = {bool(op.attributes["simd"]): _Axis(op, scope.values[op.operands[0]], scope) for op in outer}
        self._n, self._m = axes[True], axes.get(False) or _Axis(None, 0, scope)
        self._lanes = self._emit.target.vector_bytes // self._dtype.itemsize
        self._height, self._vectors = register_tile(self._emit.target, self._dtype, self._m.extent, self._n.extent)
        self._width = self._vectors * self._lanes

    def lower(self) -> None:
        emit, m, n = self._emit, self._m, self._n
        slab, extent = (self._inner_range.attributes[key] for key in ("block", "extent"))
        depth = evaluate(emit, extent, self._scope.symbols)
        self._is_one_slab = isinstance(extent, int) and extent <= slab
        self._is_streamed = bool(self._dot.attributes["streams"])
        self._direct = self._plain_load()
        self._band = math.lcm(self._height, self._lanes)
        # Rows of sums that are a power of two apart would compete for the same sets of the cache.
        self._pitch = n.block + self._lanes
        self._sums = self._memory("sums", (self._height if self._is_one_slab else m.block) * self._pitch)
        self._panels = self._memory("panels", 0 if self._is_streamed else slab * n.block)
        self._strip = self._memory("strip", 0 if self._direct else self._band * (slab + 2 * self._lanes))

        def one_slab(start: Val) -> None:
            k = self._k = _Axis(self._inner_range, start, self._scope)
            self._is_first, self._is_last = start.eq(0), start + slab >= depth
            if not self._is_streamed:
                self._pack_panels(k)
            if self._direct:
                emit.loop(0, m.length, self._height, [], lambda row: self._sweep_strip(row, self._direct_rows(row)))
            else:
                self._packed_strips(k)

        # With no steps at all, the sums are zero and the epilogue must still run.
        emit.loop(0, depth if isinstance(extent, int) else larger(depth, 1), slab, [], one_slab)

    def _memory(self, name: str, length: int) -> Val:
        return self._scratch.place(name, length * self._dtype.itemsize, self._scope)

    def _at(self, pointer: Val, offset: int | Val) -> Val:
        return self._emit.address(pointer, offset, self._dtype)

    def _padded(self, value: Val, width: int) -> Val:
        """Whole registers are multiplied, and stale memory in them could be subnormal, which is slow."""
        return pick(value, range(value.lanes), max(width, self._lanes))

    def _cone(self, roots: Sequence[ir.Value]) -> list[Op]:
        """The ops that compute `roots`, short of the dot itself."""
        needed, ops = set(roots), []
        for op in reversed(self._ops):
            if op.result in needed and op.name not in ("range", "scalar", "dot"):
                needed.update(op.operands)
                ops.append(op)
        return ops[::-1]

    def _operand(self, side: int, spans: dict[str, Span]) -> Block:
        scope = self._scope.child(**spans)
        for op in self._cone([self._dot.operands[side]]):
            scope.compute(op)
        self._emit.location = self._dot.location
        return scope.values[self._dot.operands[side]]

    def _prefetch(self, ops: Sequence[Op], spans: dict[str, Span]) -> None:
        scope = self._scope.child(**spans)
        for op in ops:
            if op.name in ("load", "store"):
                scope.prefetch(op)

    def _prefetch_results(self, top: Val, columns: Span) -> None:
        def row(each: Val) -> None:
            self._prefetch(self._stores, self._m.at(Span(top + each)) | self._n.at(columns))

        self._emit.loop(0, self._height, 1, [], row)

    def _runs_along(self, side: int, name: str) -> bool:
        """Whether all that an operand loads is contiguous or constant along an axis."""
        ops = self._cone([self._dot.operands[side]])
        if any(op.name == "bind" and name in dict(op.type.axes) for op in ops):
            return False
        return all(coefficient_of(op.attributes["offset"], name) in (0, 1, -1) for op in ops if op.name == "load")

    def _plain_load(self) -> Op | None:
        """The left operand, if it can be read where it lies."""
        ops = self._cone([self._dot.operands[0]])
        if len(ops) != 1 or ops[0].name != "load" or ops[0].attributes["guards"]:
            return None
        return (
            ops[0] if coefficient_of(ops[0].attributes["offset"], self._inner_range.attributes["name"]) == 1 else None
        )

    def _each(self, axis: _Axis, block: int, is_vector: bool, visit: Callable[[Span], None]) -> None:
        sweep(self._emit, 0, axis.length, block, is_vector, axis.ragged(block), [], lambda span, _: visit(span))

    def _pack_panels(self, k: _Axis) -> None:
        """A panel holds `width` columns for each step of the slab."""
        emit, n, width = self._emit, self._n, self._width

        def pack(steps: Span, columns: Span) -> None:
            block = self._operand(1, k.at(steps) | n.at(columns))
            if steps.size == 1:
                self._prefetch(
                    self._cone([self._dot.operands[1]]), k.at(Span(steps.start + _ROWS_AHEAD)) | n.at(columns)
                )
            column = columns.start % width
            corner = self._at(self._panels, (columns.start - column) * k.block + steps.start * width + column)
            for step in range(steps.size):
                emit.store(self._at(corner, step * width), self._padded(block.at({k.name: step}), columns.size))

        if self._runs_along(1, n.name) or not self._runs_along(1, k.name):
            block = width if self._vectors.bit_count() == 1 and width <= 64 else self._lanes
            emit.loop(0, k.length, 1, [], lambda step: self._each(n, block, True, lambda span: pack(Span(step), span)))
        else:
            rows = min(self._lanes, 16)
            self._each(
                n, self._lanes, True, lambda columns: self._each(k, rows, False, lambda span: pack(span, columns))
            )

    def _clamped_rows(self, row: Val) -> list[Val]:
        """Past the last row a strip repeats it, and the epilogue ignores those sums."""
        rows = [row + number for number in range(self._height)]
        return rows if self._m.ragged(self._height) == 0 else [smaller(row, self._m.length - 1) for row in rows]

    def _direct_rows(self, row: Val) -> Row:
        load, pointers = self._direct, []
        assert load is not None
        for each in self._clamped_rows(row):
            scope = self._scope.child(**self._m.at(Span(each)), **self._k.at(Span(0)))
            offset = scope.position(load.operands[1:], {}).first(load.attributes["offset"])
            pointers.append(self._at(scope.values[load.operands[0]], offset))
        return lambda step, number: self._emit.load(self._at(pointers[number], step), self._dtype)

    def _packed_strips(self, k: _Axis) -> None:
        """Compute the left operand into scratch memory, with vectors along whichever axis it is contiguous in."""
        emit, m, lanes, height = self._emit, self._m, self._lanes, self._height
        if self._runs_along(0, k.name) or not m.name:
            pitch = k.block + lanes

            def strip(row: Val) -> None:
                def pack(each: Val, steps: Span) -> None:
                    value = self._operand(0, m.at(Span(smaller(row + each, m.length - 1))) | k.at(steps)).at({})
                    emit.store(self._at(self._strip, each * pitch + steps.start), self._padded(value, lanes))

                emit.loop(0, height, 1, [], lambda each: self._each(k, lanes, True, lambda steps: pack(each, steps)))
                self._sweep_strip(
                    row, lambda step, n: emit.load(self._at(self._at(self._strip, step), n * pitch), self._dtype)
                )

            emit.loop(0, m.length, height, [], strip)
            return

        def band(top: Val) -> None:
            count = smaller(m.length - top, self._band)

            def pack(step: Val, rows: Span) -> None:
                value = self._operand(0, m.at(Span(top + rows.start, rows.size, rows.live)) | k.at(Span(step))).at({})
                emit.store(self._at(self._strip, step * self._band + rows.start), self._padded(value, lanes))

            def strip(row: Val) -> None:
                corner = self._at(self._strip, row)
                self._sweep_strip(
                    top + row, lambda step, n: emit.load(self._at(self._at(corner, step * self._band), n), self._dtype)
                )

            emit.loop(
                0,
                k.length,
                1,
                [],
                lambda step: sweep(emit, 0, count, lanes, True, None, [], lambda rows, _: pack(step, rows)),
            )
            emit.loop(0, count, height, [], strip)

        emit.loop(0, m.length, self._band, [], band)

    def _sweep_strip(self, row: Val, left: Row) -> None:
        emit, n, width, lanes = self._emit, self._n, self._width, self._lanes
        sums = self._sums if self._is_one_slab else self._at(self._sums, row * self._pitch)
        ragged = n.ragged(width)

        def columns(span: Span) -> None:
            if not self._is_streamed:
                emit.branch(self._is_last, lambda: self._prefetch_results(row, span))
            if isinstance(span.live, int):
                lives = [min(lanes, span.live - start) for start in range(0, span.live, lanes)]
                return self._accumulate(sums, span.start, lives, left)
            assert span.live is not None
            end = span.live + span.start
            emit.loop(
                span.start, end, lanes, [], lambda at: self._accumulate(sums, at, [smaller(end - at, lanes)], left)
            )

        sweep(emit, 0, n.length, width, True, ragged, [], lambda span, _: columns(span))
        if self._is_one_slab:
            self._epilogue(row, sums)
        else:
            emit.branch(self._is_last, lambda: self._epilogue(row, sums))

    def _accumulate(self, sums: Val, column: int | Val, lives: Sequence[int | Val], left: Row) -> None:
        """The inner loop: one register tile, over one slab."""
        emit, k, lanes, dtype = self._emit, self._k, self._lanes, self._dtype
        within = column % self._width
        panel = self._at(self._panels, (column - within) * k.block + within)

        def right(step: Val, number: int) -> Val:
            if not self._is_streamed:
                return emit.load(self._at(self._at(panel, step * self._width), number * lanes), dtype, lanes)
            spans = k.at(Span(step)) | self._n.at(Span(column + number * lanes, lanes, lives[number]))
            if self._height > 2 and emit.target.vector_bytes >= CACHE_LINE:
                self._prefetch(self._cone([self._dot.operands[1]]), spans | k.at(Span(step + k.block)))
            return emit.splat(self._operand(1, spans).at({}), lanes)

        def multiply_add(step: Val, *tile: Val) -> list[Val]:
            vectors, before = [right(step, number) for number in range(len(lives))], iter(tile)
            after = []
            for row in range(self._height):
                factor = emit.splat(left(step, row), lanes)
                after += [emit.fma(factor, vector, next(before)) for vector in vectors]
            return after

        emit.location = self._dot.location
        tile = emit.loop(0, k.length, 1, [emit.constant(0, dtype, lanes)] * (self._height * len(lives)), multiply_add)
        corner = self._at(sums, column)
        places = [
            self._at(corner, row * self._pitch + v * lanes) for row in range(self._height) for v in range(len(lives))
        ]

        def keep(add: bool) -> None:
            for place, value in zip(places, tile):
                emit.store(place, emit.load(place, dtype, lanes) + value if add else value)

        if self._is_one_slab:
            keep(add=False)
        else:
            emit.branch(self._is_first, lambda: keep(add=False), lambda: keep(add=True))

    def _epilogue(self, row: Val, sums: Val) -> None:
        emit, m, n = self._emit, self._m, self._n
        ops = self._cone([operand for store in self._stores for operand in store.operands]) + self._stores
        block = min(self._lanes * (2 if self._vectors % 2 == 0 else 1), 64)

        def finish(each: Val, columns: Span) -> None:
            scope = self._scope.child(**m.at(Span(row + each)), **n.at(columns))
            value = emit.load(self._at(sums, each * self._pitch + columns.start), self._dtype, columns.size)
            scope.values[self._loop.results[0]] = Block((), {(): value})
            for op in ops:
                scope.compute(op)

        count = self._height if m.ragged(self._height) == 0 else smaller(m.length - row, self._height)
        emit.loop(0, count, 1, [], lambda each: self._each(n, block, True, lambda columns: finish(each, columns)))

"""What every way to lower a contraction's tile shares: its axes, its operands, its sums in memory and its epilogue.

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
from fusile.backends.cpu.loops import Loop, ScratchPlan, cone, flattened, hoisted, sweep
from fusile.dialects.reading import Op
from fusile.dialects.sizes import Size, coefficient_of, is_nonnegative
from fusile.dialects.types import BOOL
from fusile.passes.tiling.cpu.contraction import MOST_VECTORS, register_tile

LEFT, RIGHT = 0, 1
_STEPS_AHEAD = 12
"""How far packing prefetches: its rows are too short and too far apart for the hardware to."""
_CHEAP = 8
"""Instructions for an element."""
_LONG = 24
"""Instructions, from which one vector's chain of them is too long for the processor to overlap with the next's."""


class Axis:
    """One program's share of an axis."""

    def __init__(self, op: Op | None, start: int | Val, scope: Scope) -> None:
        emit = self._emit = scope.emit
        self.name: str = op.attributes["name"] if op else ""
        self.block: int = op.attributes["block"] if op else 1
        self.extent: Size = op.attributes["extent"] if op else 1
        self.start = emit.constant(start) if isinstance(start, int) else start
        self.is_whole = is_nonnegative(self.block - self.extent)
        self.most = min(self.extent, self.block) if isinstance(self.extent, int) else self.block
        self.length: int | Val = self.most
        if not (isinstance(self.extent, int) and (self.is_whole or self.extent % self.block == 0)):
            self.length = smaller(evaluate(emit, self.extent, scope.symbols) - self.start, self.block)

    def ragged(self, step: int) -> int | None:
        """The length of the last of its pieces of `step`, if there is only one that it can be."""
        if isinstance(self.length, int):
            return self.length % step
        return self.extent % step if isinstance(self.extent, int) and self.block % step == 0 else None

    def at(self, span: Span) -> dict[str, Span]:
        return {self.name: Span(self.start + span.start, span.size, span.live)}

    def each(self, block: int, is_vector: bool, visit: Callable[[Span], None]) -> None:
        sweep(self._emit, 0, self.length, block, is_vector, self.ragged(block), [], lambda span, _: visit(span))

    def clamped(self, first: Val, count: int) -> list[Val]:
        """A piece's positions. Past the end it repeats the last, and the epilogue ignores those sums."""
        places = [first + number for number in range(count)]
        return places if self.ragged(count) == 0 else [smaller(place, self.length - 1) for place in places]


class Tile:
    """Rows run along `m`, columns along `n`, and the sum along `k`, of which one slab is at hand."""

    def __init__(self, body: Sequence[Op | Loop], scope: Scope, scratch: ScratchPlan) -> None:
        self.scope, self.emit, self._scratch = scope, scope.emit, scratch
        (self._loop,) = (op for op in body if isinstance(op, Loop))
        self._ops = list(flattened(body))
        for op in self._ops:
            if op.name == "range":
                scope.names[op.result] = op.attributes["name"]
            elif op.name == "scalar":
                scope.compute(op)
        dot = self._loop.dot
        assert dot is not None
        self.dot, self.dtype = dot, dot.type.dtype
        self._prologues = [self._cone([operand]) for operand in dot.operands[:2]]
        stores = [op for op in self._ops if op.name == "store"]
        self._epilogue = self._cone([operand for store in stores for operand in store.operands]) + stores

        *outer, self._inner_range = (op for op in self._ops if op.name == "range")
        axes = {bool(op.attributes["simd"]): Axis(op, scope.values[op.operands[0]], scope) for op in outer}
        self.n, self.m = axes[True], axes.get(False) or Axis(None, 0, scope)
        self._of_rows, self._of_elements = hoisted(self._epilogue, [self.n.name], self._loop.results[0])
        self.k = Axis(self._inner_range, 0, scope)
        self.rows = self.m.most if self.m.is_whole and dot.attributes["streams"] else self.m.extent
        """What the register tile is chosen for. Panels have the width that the schedule chose for the extent."""
        self.lanes = self.emit.target.vector_bytes // self.dtype.itemsize
        self.height, self.vectors = register_tile(self.emit.target, self.dtype, self.rows, self.n.extent)
        self.is_first = self.is_last = self.emit.constant(True, BOOL)
        # Rows of sums that are a power of two apart would compete for the same sets of the cache.
        self.pitch = self.n.block + max(self.lanes, MOST_VECTORS)

    def each_slab(self, visit: Callable[[], None]) -> None:
        """With no steps at all there is still one, since the sums are zero and the epilogue must run."""
        emit, whole = self.emit, self.k
        depth = evaluate(emit, whole.extent, self.scope.symbols)

        def slab(start: Val) -> None:
            self.k = Axis(self._inner_range, start, self.scope)
            if not whole.is_whole:
                self.is_first, self.is_last = start.eq(0), start + whole.block >= depth
            visit()

        emit.loop(0, depth if isinstance(whole.extent, int) else larger(depth, 1), whole.block, [], slab)

    def memory(self, name: str, length: int) -> Val:
        return self._scratch.place((name, length), length * self.dtype.itemsize, self.scope)

    def at(self, pointer: Val, *offsets: int | Val) -> Val:
        for offset in offsets:
            pointer = self.emit.address(pointer, offset, self.dtype)
        return pointer

    def padded(self, value: Val, width: int) -> Val:
        """Whole registers are multiplied, and stale memory in them could be subnormal, which is slow."""
        return pick(value, range(value.lanes), max(width, self.lanes))

    def operand(self, side: int, spans: dict[str, Span]) -> Block:
        scope = self.scope.child(**spans)
        for op in self._prologues[side]:
            scope.compute(op)
        self.emit.location = self.dot.location
        return scope.values[self.dot.operands[side]]

    def prologue(self, side: int) -> list[Op]:
        return self._prologues[side]

    def loads(self, side: int) -> list[Op]:
        return [op for op in self._prologues[side] if op.name == "load"]

    def runs_along(self, side: int, axis: Axis) -> bool:
        """Whether all that an operand loads is contiguous or constant along an axis."""
        if any(op.name == "bind" and axis.name in dict(op.type.axes) for op in self._prologues[side]):
            return False
        return all(_slope(op, axis) in (0, 1, -1) for op in self.loads(side))

    def plain_step(self, side: int) -> Size | None:
        """If an operand is an array as it lies, the distance from one step of the sum to the next."""
        ops = self._prologues[side]
        is_plain = len(ops) == 1 and ops[0].name == "load" and not ops[0].attributes["guards"]
        return _slope(ops[0], self.k) if is_plain else None

    def is_cheap(self, side: int | None = None) -> bool:
        """Whether an operand's code, or else the epilogue's, is short enough to repeat."""
        ops = self._epilogue if side is None else self._prologues[side]
        for op in ops:
            if op.name in ("load", "store"):
                slopes = _slope(op, self.n), _slope(op, self.k)
                if op.attributes["guards"] or None in slopes or side is None and slopes[0] not in (0, 1):
                    return False
        return sum(op.definition.cost for op in ops) <= _CHEAP

    def prefetch(self, side: int, spans: dict[str, Span]) -> None:
        self._prefetch([op for op in self.loads(side) if _slope(op, self.k) != 0], spans)

    def prefetch_ahead(self, side: int, step: Val, spans: dict[str, Span]) -> None:
        self.prefetch(side, spans | self.k.at(Span(step + _STEPS_AHEAD)))

    def prefetch_epilogue(self, top: Val, columns: Span) -> None:
        """Fetch what it will load and store for one register tile."""
        m, n = self.m, self.n
        ops = [op for op in self._epilogue if op.name in ("load", "store") and _slope(op, m) != 0]
        self.emit.loop(0, self.height, 1, [], lambda row: self._prefetch(ops, m.at(Span(top + row)) | n.at(columns)))

    def keep(self, places: Sequence[Val], values: Sequence[Val]) -> None:
        """Add a slab's sums to those of the slabs before it."""
        emit = self.emit

        def store(add: bool) -> None:
            for place, value in zip(places, values):
                emit.store(place, emit.load(place, self.dtype, value.lanes) + value if add else value)

        emit.branch(self.is_first, lambda: store(add=False), lambda: store(add=True))

    def finish(self, top: int | Val, count: int | Val, sums: Val) -> None:
        """Take rows of finished sums through the epilogue."""
        emit, n = self.emit, self.n
        is_long = sum(op.definition.cost for op in self._of_elements) >= _LONG
        widest = math.gcd(n.block // self.lanes, 4)  # It leaves no masked piece, but at the end of the axis.
        block = min(self.lanes * (widest if is_long else 2 if self.vectors % 2 == 0 else 1), 64)

        def one_row(row: Val) -> None:
            scope = self.row_scope(top + row)

            def piece(columns: Span) -> None:
                value = emit.load(self.at(sums, row * self.pitch + columns.start), self.dtype, columns.size)
                self.finish_vector(scope, columns, value)

            n.each(block, True, piece)

        emit.loop(0, count, 1, [], one_row)

    def row_scope(self, row: Val) -> Scope:
        """It holds what the epilogue computes once for a row, such as a batch norm's scale."""
        scope = self.scope.child(**self.m.at(Span(row)))
        for op in self._of_rows:
            scope.compute(op)
        return scope

    def finish_vector(self, row: Scope, columns: Span, sums: Val) -> None:
        scope = row.child(**self.n.at(columns))
        scope.values[self._loop.results[0]] = Block((), {(): sums})
        for op in self._of_elements:
            scope.compute(op)

    def _prefetch(self, ops: Sequence[Op], spans: dict[str, Span]) -> None:
        scope = self.scope.child(**spans)
        for op in ops:
            scope.prefetch(op)

    def _cone(self, roots: Sequence[ir.Value]) -> list[Op]:
        """The ops that compute `roots`, short of the dot itself."""
        return cone(self._ops, roots, lambda op: op.name in ("range", "scalar", "dot"))


def _slope(access: Op, axis: Axis) -> Size | None:
    return coefficient_of(access.attributes["offset"], axis.name)

"""Lowers a chain with too few rows to fill a vector, such as attention for one new token.

Memory is the limit, so keys and values stream through registers once, in the order that they lie in, with their
prologues. A row's scores lie across the lanes. The rows take each block of keys in turn, while it is in cache.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from mlir import ir

from fusile.backends.cpu import elementwise
from fusile.backends.cpu.access import pick
from fusile.backends.cpu.blocks import Block, Scope, Span
from fusile.backends.cpu.chains.panels import Axis, Formulas
from fusile.backends.cpu.emit import Val
from fusile.backends.cpu.indices import Lanes, Position, evaluate, smaller
from fusile.backends.cpu.loops import Loop, ScratchPlan, sweep
from fusile.dialects.elementwise import identity
from fusile.dialects.reading import Op, type_of
from fusile.dialects.sizes import ceil_divide, coefficient_of
from fusile.dialects.types import DType
from fusile.passes.target import CACHE_LINE
from fusile.passes.tiling.schedule import power_of_two

Spans = Mapping[str, Span]
"""Each starts from the corner of the tile."""

_TALLEST = 4
"""Rows of a register tile."""
_SUMS = 8
"""So many keep the multipliers busy."""


def lower_thin_chain(body: Sequence[Op | Loop], key: str, scope: Scope, scratch: ScratchPlan) -> None:
    """`body` starts at the kernel's first range. It has one loop, over `key`."""
    _ThinChain(body, key, scope, scratch).lower()


class _Line(NamedTuple):
    """A value in scratch memory, where each row of it runs along `axis`, if it has one."""

    pointer: Val
    dtype: DType
    row: str
    axis: str | None
    pitch: int

    def load(self, spans: Spans) -> Val:
        return self.pointer.emit.load(self._address(spans), self.dtype, spans[self.axis].size if self.axis else 1)

    def store(self, spans: Spans, value: Val) -> None:
        lanes = spans[self.axis].size if self.axis else 1
        self.pointer.emit.store(self._address(spans), pick(value, range(value.lanes), lanes))

    def _address(self, spans: Spans) -> Val:
        start = self.pointer.emit.address(self.pointer, spans[self.row].start * self.pitch, self.dtype)
        return self.pointer.emit.address(start, spans[self.axis].start, self.dtype) if self.axis else start


class _ThinChain:
    def __init__(self, body: Sequence[Op | Loop], key: str, scope: Scope, scratch: ScratchPlan) -> None:
        self._key, self._scope, self._emit, self._scratch = key, scope, scope.emit, scratch
        self._formulas, self._axes = Formulas(body), dict[str, Axis]()
        (self._loop,) = (op for op in body if isinstance(op, Loop))
        dots = [op for op in self._formulas.ops if op.name == "dot"]
        self._inner = [op for op in dots if op.attributes["axis"] != key]
        self._outer = [op for op in dots if op.attributes["axis"] == key]
        (self._row,) = _axes_of(self._outer[0].operands[0]) - {key}
        self._lanes = self._emit.target.vector_bytes // max(op.type.dtype.itemsize for op in dots)
        self._lines: dict[ir.Value, _Line] = {}
        for op in self._formulas.ops:
            if op.name == "range":
                scope.names[op.result] = op.attributes["name"]
                if op.attributes["name"] == key:
                    self._axes[key] = Axis(key, 0, 0, op.attributes["block"])
                else:
                    self._enter(op)
        rows = self._axes[self._row]
        count = rows.length if isinstance(rows.length, int) else rows.most
        assert isinstance(count, int)
        self._height = min(power_of_two(count), _TALLEST, self._lanes)
        kept = [*(dot.operands[0] for dot in dots), *(dot.result for dot in self._inner), *self._loop.arguments]
        self._memory = {value: self._line(value) for value in kept}

    def _enter(self, op: Op) -> None:
        name, block, extent = (op.attributes[key] for key in ("name", "block", "extent"))
        (start,) = self._compute(self._scope, op.operands)
        if block == 1:
            self._scope.spans[name] = Span(start)
        elif isinstance(extent, int) and (extent <= block or extent % block == 0):
            self._axes[name] = Axis(name, start, min(extent, block), block)
        else:
            rest = evaluate(self._emit, extent, self._scope.symbols) - start
            self._axes[name] = Axis(name, start, smaller(rest, block), block)

    def lower(self) -> None:
        emit, loop = self._emit, self._loop
        given = [(dot.operands[0], dot.operands[0]) for dot in self._inner] + list(zip(loop.arguments, loop.initial))
        lasting = {value: self._memory[value] for value, _ in given}
        for value, source in given:
            self._each_row(1, functools.partial(self._fill, lasting[value], source, None))
        start, stop, step = self._compute(self._scope, loop.bounds)
        self._lines = dict(lasting)

        def turn(first: Val) -> None:
            self._axes[self._key] = Axis(self._key, first, smaller(stop - first, step), step)
            for dot in self._inner:
                self._lines[dot.result] = self._memory[dot.result]
                self._each_row(self._height, functools.partial(self._multiply, dot, self._lines[dot.result]))
            self._each_row(1, self._weigh)
            for dot in self._outer:
                totals = lasting[loop.arguments[loop.yields.index(dot.result)]]
                self._each_row(self._height, functools.partial(self._multiply, dot, totals))

        emit.loop(start, stop, step, [], turn)
        self._lines = {result: lasting[argument] for result, argument in zip(loop.results, loop.arguments)}
        self._each_row(1, self._store)

    def _weigh(self, row: Spans) -> None:
        """Make a row's weights from its scores, and bring its sums to where the outer products only add to them."""
        loop, here = self._loop, self._at(self._scope, row)
        # A row's numbers are read once, before any is replaced.
        self._compute(here, [x for x in loop.arguments if self._lines[x].axis is None], row)
        reduces = [op for op in loop.body if isinstance(op, Op) and op.name == "reduce"]
        weights = list(dict.fromkeys(dot.operands[0] for dot in self._outer))
        while reduces or weights:
            waiting = {op.result for op in reduces}
            roots = [op.operands[0] for op in reduces] + weights
            ready = {x for x in roots if waiting.isdisjoint(op.result for op in self._cone(here, [x]))}
            now, made = [op for op in reduces if op.operands[0] in ready], [x for x in weights if x in ready]
            self._across_keys(here, row, now, made)
            reduces, weights = [op for op in reduces if op not in now], [x for x in weights if x not in made]
        before = {dot.result: dot.operands[2] for dot in self._outer}
        for argument, value in zip(loop.arguments, loop.yields):
            self._fill(self._lines[argument], before.get(value, value), here, row)

    def _across_keys(self, here: Scope, row: Spans, reduces: list[Op], made: list[ir.Value]) -> None:
        """One pass over a row's scores, which does `reduces` and keeps what is `made`."""
        emit, places = self._emit, {value: self._memory[value] for value in made}
        roots, combines = [op.operands[0] for op in reduces] + made, [op.attributes["combine"] for op in reduces]
        nothing = [emit.constant(identity(name, op.type.dtype), op.type.dtype) for name, op in zip(combines, reduces)]
        self._hoist(here, row, roots)

        def visit(span: Span, totals: Sequence[Val]) -> list[Val]:
            spans = {**row, self._key: span}
            values = [block.at({}) for block in self._compute(self._at(here, spans), roots, spans)]
            for place, value in zip(places.values(), values[len(reduces) :]):
                place.store(spans, value)
            terms = (self._live(span, value, fill) for value, fill in zip(values, nothing))
            return [elementwise.apply(*operands) for operands in zip(combines, totals, terms)]

        totals = self._vectors(self._key, [emit.splat(x, self._lanes) for x in nothing], visit)
        for op, name, total in zip(reduces, combines, totals):
            here.values[op.result] = Block((), {(): _fold(name, [total])})
        self._lines |= places

    def _multiply(self, dot: Op, to: _Line, group: Spans) -> None:
        """Some rows in scratch memory times a matrix that streams, in register tiles."""
        emit, scope, lanes, (left, right) = self._emit, self._scope, self._lanes, dot.operands[:2]
        kept, summed, height = to.axis or "", dot.attributes["axis"], self._height
        length, zero = self._axes[kept].length, emit.constant(0, dot.type.dtype, lanes)
        # Past the last row, a tile repeats it, and nothing reads those sums.
        count, first = self._axes[self._row].length, group[self._row].start
        rows = [first + n for n in range(height)]
        sources = rows if isinstance(count, int) and count % height == 0 else [_least(n, count - 1) for n in rows]

        def multiply_add(step: Span, parts: list[Span], sums: Sequence[Val]) -> list[Val]:
            def vector(value: ir.Value, spans: Spans) -> Val:
                return self._live(step, self._value(scope, value, {summed: step, **spans}), 0)

            factors = [vector(left, {self._row: Span(row)}) for row in sources]
            columns = [vector(right, {kept: part}) for part in parts]
            return [emit.fma(*pair, total) for pair, total in zip(itertools.product(factors, columns), sums)]

        def finish(row: int | Val, part: Span, sums: Val) -> None:
            spans = {self._row: Span(row), kept: part}
            to.store(spans, to.load(spans) + sums if dot in self._outer else sums)

        def along_kept(parts: list[Span]) -> None:
            def step(at: Val, *sums: Val) -> list[Val]:
                if summed == self._key:
                    self._prefetch(self._inner, at + self._pitch(summed), parts[0].start, len(parts) * lanes)
                return multiply_add(Span(at), parts, sums)

            sums = emit.loop(0, self._axes[summed].length, 1, [zero] * (height * len(parts)), step)
            for (row, part), total in zip(itertools.product(rows, parts), sums):
                finish(row, part, total)

        def along_summed(lines: Span, _: object) -> None:
            parts = [Span(lines.start + n) for n in range(lines.size)]
            for part in parts if kept == self._key else ():
                self._prefetch(self._outer, part.start)
            sums = self._vectors(summed, [zero] * (height * len(parts)), lambda at, sums: multiply_add(at, parts, sums))
            totals = _fold("add", sums)
            for n, row in enumerate(rows):
                finish(row, lines, pick(totals, range(n * lines.size, (n + 1) * lines.size), lines.size))

        width = max(_SUMS // height, 1) * lanes
        if any(coefficient_of(op.attributes["offset"], kept) not in (0, 1) for op in self._loads(dot)):
            block = max(min(lanes, _SUMS) // height, 1)
            sweep(emit, 0, length, block, False, length % block if isinstance(length, int) else None, [], along_summed)
            return
        edge = length - length % width
        emit.loop(
            0, edge, width, [], lambda at: along_kept([Span(at + n, lanes, lanes) for n in range(0, width, lanes)])
        )
        if isinstance(length, Val):
            emit.loop(edge, length, lanes, [], lambda at: along_kept([Span(at, lanes, smaller(length - at, lanes))]))
        elif edge < length:
            along_kept([Span(at, lanes, min(length - at, lanes)) for at in range(edge, length, lanes)])

    def _loads(self, dot: Op) -> list[Op]:
        return [op for op in self._cone(self._scope, dot.operands[1:2]) if op.name == "load"]

    def _prefetch(self, dots: list[Op], key: int | Val, first: int | Val = 0, count: int | None = None) -> None:
        """Part or all of what `dots` read for a key. Each product fetches for the other, so that both streams flow."""
        for dot in dots:
            (axis,) = _axes_of(dot.operands[1]) - {self._key}
            for op in self._loads(dot):
                for ahead in range(0, count or self._pitch(axis), CACHE_LINE // op.type.dtype.itemsize):
                    self._at(self._scope, {self._key: Span(key), axis: Span(first + ahead, 2, 2)}).prefetch(op)

    def _store(self, row: Spans) -> None:
        stores = [op for op in self._formulas.ops if op.name == "store"]
        here = self._at(self._scope, row)
        for op in stores:
            (axis,) = _axes_of(*op.operands[2:]) - {self._row} or {None}
            operands = [x for x in op.operands[1:] if x.owner.name not in ("tile.range", "tile.program_id")]
            self._hoist(here, row, operands)

            def visit(spans: Spans, op: Op = op, operands: list[ir.Value] = operands) -> None:
                self._compute(scope := self._at(here, spans), operands, spans)
                scope.compute(op)

            self._each_part(row, axis, visit)

    def _each_row(self, step: int, visit: Callable[[Spans], object]) -> None:
        def one(row: int | Val) -> None:
            visit({self._row: Span(row)})

        rows = self._axes[self._row].length
        one(0) if isinstance(rows, int) and rows <= step else self._emit.loop(0, rows, step, [], one)

    def _each_part(self, row: Spans, axis: str | None, visit: Callable[[Spans], None]) -> None:
        visit(row) if axis is None else self._vectors(axis, [], lambda span, _: visit({**row, axis: span}))

    def _vectors(self, axis: str, carried: list[Val], visit: Callable[[Span, Sequence[Val]], Any]) -> list[Val]:
        length = self._axes[axis].length
        ragged = length % self._lanes if isinstance(length, int) else None
        return sweep(self._emit, 0, length, self._lanes, True, ragged, carried, visit)

    def _at(self, scope: Scope, spans: Spans) -> Scope:
        return scope.child(**{n: Span(self._axes[n].start + x.start, x.size, x.live) for n, x in spans.items()})

    def _cone(self, scope: Scope, roots: Sequence[ir.Value]) -> list[Op]:
        return self._formulas.cone(roots, lambda value: value in scope.values or value in self._lines)

    def _compute(self, scope: Scope, roots: Sequence[ir.Value], spans: Spans | None = None) -> list[Any]:
        ops = self._cone(scope, roots)
        for value in dict.fromkeys([*(x for op in ops for x in op.operands), *roots]):
            if value in self._lines and value not in scope.values:
                assert spans is not None
                scope.values[value] = Block((), {(): self._lines[value].load(spans)})
        for op in ops:
            scope.compute(op)
        return [scope.values[root] for root in roots]

    def _value(self, scope: Scope, value: ir.Value, spans: Spans) -> Val:
        return self._compute(self._at(scope, spans), [value], spans)[0].at({})

    def _hoist(self, here: Scope, row: Spans, roots: Sequence[ir.Value]) -> None:
        """Compute what `roots` need that is one number for the row."""
        self._compute(here, [op.result for op in self._cone(here, roots) if _axes_of(op.result) <= {self._row}], row)

    def _line(self, value: ir.Value) -> _Line:
        (axis,), dtype = _axes_of(value) - {self._row} or {None}, type_of(value).dtype
        pitch, rows = self._pitch(axis), self._axes[self._row].most
        size = ceil_divide(rows, self._height) * self._height * pitch * dtype.itemsize
        return _Line(self._scratch.place(value, size, self._scope), dtype, self._row, axis, pitch)

    def _pitch(self, axis: str | None) -> int:
        length = self._axes[axis].most if axis else 1
        assert isinstance(length, int)
        return -(-length // self._lanes) * self._lanes

    def _fill(self, line: _Line, value: ir.Value, here: Scope | None, row: Spans) -> None:
        scope = here or self._at(self._scope, row)
        self._hoist(scope, row, [value])
        self._each_part(row, line.axis, lambda spans: line.store(spans, self._value(scope, value, spans)))

    def _live(self, span: Span, value: Val, fill: Val | int) -> Val:
        """A whole vector, whose lanes past the end hold `fill`."""
        value = pick(value, range(value.lanes), self._lanes)
        if span.live is None:
            return value
        return self._emit.select(
            Position(self._emit, {}, {}, Lanes("", self._lanes, span.live)).live_mask(), value, fill
        )


def _axes_of(*values: ir.Value) -> set[Any]:
    return {name for value in values for name, _ in getattr(type_of(value), "axes", ())}


def _least(x: int | Val, y: int | Val) -> int | Val:
    return smaller(x, y) if isinstance(x, Val) else smaller(y, x) if isinstance(y, Val) else min(x, y)


def _fold(combine: str, vectors: Sequence[Val]) -> Val:
    """Lane n of the result combines all the lanes of vector n. Their number is a power of two."""
    emit, lanes, count = vectors[0].emit, vectors[0].lanes, len(vectors)
    # Each round interleaves pairs of vectors, and combines lanes that are twice as far apart as in the last.
    for step in (1 << n for n in range(count.bit_length() - 1)):
        kept = [n + lanes * bool(n & step) for n in range(lanes)]
        moved = [(n ^ step) + lanes * bool(n & step) for n in range(lanes)]
        pairs = zip(vectors[::2], vectors[1::2])
        vectors = [elementwise.apply(combine, emit.shuffle(x, y, kept), emit.shuffle(x, y, moved)) for x, y in pairs]
    (value,) = vectors
    while (half := value.lanes // 2) >= count:
        value = elementwise.apply(combine, *(pick(value, range(at, at + half), half) for at in (0, half)))
    return value

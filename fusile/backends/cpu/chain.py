"""Lowers a chain of contractions, such as attention.

A tile's rows lie across the vector lanes, so a row's maximum and sum are elementwise, with no shuffles. What belongs to
the rows (queries and running sums) is transposed into panels once for each program. What streams past them (keys and
values) is read an element at a time and broadcast, where it lies. Each panel goes through a block of keys from end to
end, so its scores never leave the first-level cache.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from typing import NamedTuple

from mlir import ir

from fusile.backends.cpu import elementwise
from fusile.backends.cpu.access import pick
from fusile.backends.cpu.blocks import Block, Scope, Span
from fusile.backends.cpu.emit import Val
from fusile.backends.cpu.indices import conjunction, evaluate, smaller
from fusile.backends.cpu.loops import Loop, ScratchPlan, sweep
from fusile.backends.cpu.panels import Axis, Formulas, Panels, Place
from fusile.dialects.elementwise import identity
from fusile.dialects.reading import Op, type_of
from fusile.dialects.sizes import Size, coefficient_of, symbols_of
from fusile.dialects.types import FLOAT32, DType
from fusile.passes.tiling.chains.schedules import panel_rows, register_rows


_UNROLL = 1
_TRANSPOSED_STEPS = 8
_MOST_UNROLLED = 16
"""Ops that are worth repeating for each step of a transposed block."""


def lower_chain(body: Sequence[Op | Loop], key: str, scope: Scope, scratch: ScratchPlan) -> None:
    """`body` starts at the kernel's first range, and `key` is the axis that its outer sums run over."""
    _Chain(body, key, scope, scratch).lower()


class _Matrix(NamedTuple):
    """An operand that streams: its first element in the tile, and its stride along each axis."""

    pointer: Val
    strides: dict[str, int | Val]


class _Chain:
    def __init__(self, body: Sequence[Op | Loop], key: str, scope: Scope, scratch: ScratchPlan) -> None:
        self._body, self._key, self._scope, self._emit, self._scratch = body, key, scope, scope.emit, scratch
        self._formulas = formulas = Formulas(body)
        dots = [op for op in formulas.ops if op.name == "dot"]
        self._inner = [op for op in dots if op.attributes["axis"] != key]
        self._outer = [op for op in dots if op.attributes["axis"] == key]
        self._axes: dict[str, Axis] = {}
        for op in formulas.ops:
            if op.name == "range":
                name, extent = op.attributes["name"], op.attributes["extent"]
                scope.names[op.result] = name
                self._axes[name] = Axis(name, 0, self._size(extent), extent)
        for op in body:
            if isinstance(op, Op) and op.name == "range":
                self._enter(op)
        rows = next(op.attributes for op in formulas.ops if op.attributes.get("simd"))
        self._rows, dtypes = self._axes[rows["name"]], [op.type.dtype for op in dots]
        self._width = panel_rows(self._emit.target, dtypes, rows["block"] & -rows["block"])
        self._lanes = self._emit.target.vector_bytes // max(dtype.itemsize for dtype in dtypes)
        self._panels = rows["block"] // self._width
        self._is_ragged = rows["extent"] % self._width != 0

    def lower(self) -> None:
        formulas, top = self._formulas, Place(self._scope)
        (loop,) = (op for op in self._body if isinstance(op, Loop))
        self._queries = [self._kept(dot, dot.type.dtype, dot.attributes["axis"]) for dot in self._inner]
        self._sums = [self._kept(value, type_of(value).dtype, self._other_axis(value)) for value in loop.results]

        def start(at: Place) -> None:
            for dot, panels in zip(self._inner, self._queries):
                self._fill(at, panels, dot.operands[0])
            for initial, panels in zip(loop.initial, self._sums):
                self._fill(at, panels, initial)

        def finish(at: Place) -> None:
            stores = [op for op in formulas.ops if op.name == "store"]
            axes = {store: self._other_axis(*store.operands[2:]) for store in stores}
            for axis in sorted(set(axes.values()), key=lambda axis: (axis is None, axis)):
                self._store(at, axis, [store for store in stores if axes[store] == axis])

        self._each_panel(top, start)
        self._loop(top, loop)
        formulas.held = dict(zip(loop.results, self._sums))
        self._each_panel(top, finish)

    def _size(self, size: Size) -> int | Val:
        return size if isinstance(size, int) else evaluate(self._emit, size, self._scope.symbols)

    def _enter(self, op: Op) -> None:
        """A range of the grid."""
        name, block, extent = (op.attributes[key] for key in ("name", "block", "extent"))
        start = self._scalar(Place(self._scope), op.operands[0])
        if block == 1:
            self._scope.spans[name] = Span(start)
        elif isinstance(extent, int) and (extent <= block or extent % block == 0):
            self._axes[name] = Axis(name, start, min(extent, block), min(extent, block))
        else:
            self._axes[name] = Axis(name, start, smaller(self._value(self._size(extent) - start), block), block)

    def _scalar(self, at: Place, value: ir.Value) -> int | Val:
        self._formulas.compute(at, [value])
        return at.scope.values[value]

    def _value(self, number: int | Val) -> Val:
        return self._emit.constant(number) if isinstance(number, int) else number

    def _other_axis(self, *values: ir.Value) -> str | None:
        return next((name for x in values for name, _ in type_of(x).axes if name != self._rows.name), None)

    def _memory(self, key: Hashable, size: Size) -> Val:
        return self._scratch.place(key, size, self._scope)

    def _kept(self, key: Hashable, dtype: DType, axis: str | None) -> Panels:
        """Memory that lasts as long as the program. A register tile may reach past the last step."""
        steps = self._axes[axis].most + self._height(dtype, None) if axis else 1
        pointer = self._memory(key, self._panels * steps * self._width * dtype.itemsize)
        return Panels(pointer, dtype, self._width, axis, self._size(steps))

    def _height(self, dtype: DType, count: int | Val | None) -> int:
        return register_rows(self._emit.target, self._width * dtype.itemsize, count if isinstance(count, int) else None)

    def _each_panel(self, at: Place, visit: Callable[[Place], None]) -> None:
        rows, width = self._rows, self._width

        def panel(first: Val) -> None:
            live = smaller(rows.length - first, width) if self._is_ragged else width
            visit(at.across(rows, first, 0, width, live))

        self._emit.loop(0, rows.length, width, [], panel)

    def _each_step(self, at: Place, axis: str | None, ops: Sequence[Op], visit: Callable[[Place], None]) -> None:
        """Cover a panel. Where `ops` touch memory that runs along `axis`, do so in blocks that registers transpose."""
        if axis is None:
            return visit(replace(at, scope=at.scope.child()))
        emit, rows, steps = self._emit, self._rows, self._axes[axis]

        def cover(at: Place, block: int) -> None:
            ragged = steps.length % block if isinstance(steps.length, int) else 0 if block == 1 else None
            sweep(emit, 0, steps.length, block, False, ragged, [], lambda span, _: visit(at.along(steps, span)))

        def whole() -> None:
            lanes, block = self._lanes, min(self._lanes, _TRANSPOSED_STEPS) if len(ops) <= _MOST_UNROLLED else 1
            panel = self._value(at.panel)
            emit.loop(0, self._width, lanes, [], lambda lane: cover(at.across(rows, panel, lane, lanes, lanes), block))

        live = at.scope.spans[rows.name].live
        if not any(op.name in ("load", "store") for op in ops):
            cover(at, 1)
        elif isinstance(live, Val):
            emit.branch(live.eq(self._width), whole, lambda: cover(at, 1))
        else:
            whole()

    def _fill(self, at: Place, panels: Panels, value: ir.Value) -> None:
        formulas = self._formulas
        ops = formulas.cone([value], at.scope.values.__contains__)
        self._each_step(at, panels.axis, ops, lambda here: panels.store(here, formulas.compute(here, [value])[0]))

    def _store(self, at: Place, axis: str | None, stores: list[Op]) -> None:
        operands = [x for op in stores for x in op.operands[1:] if x.owner.name != "tile.range"]
        operands = [x for x in operands if x.owner.name != "tile.program_id"]

        def visit(here: Place) -> None:
            self._formulas.compute(here, operands)
            for op in stores:
                here.scope.compute(op)

        self._each_step(at, axis, self._formulas.cone(operands) + stores, visit)

    def _loop(self, at: Place, loop: Loop) -> None:
        head = loop.body[0]
        assert isinstance(head, Op)
        name, block = head.attributes["name"], head.attributes["block"]
        start, stop = (self._scalar(at, bound) for bound in loop.bounds[:2])

        def turn(first: Val) -> None:
            if name != self._key:
                (inner,) = (op for op in loop.body if isinstance(op, Loop))
                return self._loop(Place(at.scope.child(**{name: Span(first)})), inner)
            # The keys past the loop's end are hidden.
            self._axes[name] = Axis(name, first, smaller(stop - first, block), block)
            here = Place(at.scope.child())
            streams = {dot: self._stream(here, dot) for dot in self._inner + self._outer}
            self._each_panel(here, lambda panel: self._turn(panel, loop, streams))

        self._emit.loop(start, stop, block, [], turn)

    def _stream(self, at: Place, dot: Op) -> _Matrix:
        """The right operand where it lies, if it is a plain load. Any other is computed into scratch memory."""
        emit, value, keys = self._emit, dot.operands[1], self._axes[self._key]
        other = self._axes[self._other_axis(dot.result) or "" if dot in self._outer else dot.attributes["axis"]]
        ops, dtype = self._formulas.cone([value]), dot.type.dtype
        if len(ops) == 1 and ops[0].name == "load" and not ops[0].attributes["guards"]:
            (buffer, *variables), offset = ops[0].operands, ops[0].attributes["offset"]
            slopes = {axis.name: coefficient_of(offset, axis.name) for axis in (keys, other)}
            if all(slope is not None and symbols_of(slope) <= set(at.scope.symbols) for slope in slopes.values()):
                corner = at.along(keys, Span(0)).along(other, Span(0)).scope.position(variables, {}).first(offset)
                strides = {name: self._size(slope or 0) for name, slope in slopes.items()}
                return _Matrix(emit.address(at.scope.values[buffer], corner, dtype), strides)

        offsets = [op.attributes["offset"] for op in ops if op.name == "load"]
        is_transposed = offsets and all(coefficient_of(offset, keys.name) in (0, 1) for offset in offsets)
        slow, fast = (other, keys) if is_transposed else (keys, other)
        lanes = emit.target.vector_bytes // dtype.itemsize
        pitch = (fast.most + lanes - 1) // lanes * lanes
        pointer = self._memory((dot, "stream"), slow.most * pitch * dtype.itemsize)

        def line(step: Val) -> None:
            def vector(span: Span, _: object) -> None:
                (block,) = self._formulas.compute(at.along(slow, Span(step)).along(fast, span), [value])
                part = block.at({})
                address = emit.address(pointer, step * self._size(pitch) + span.start, dtype)
                emit.store(address, pick(part, range(part.lanes), span.size))

            ragged = fast.length % lanes if isinstance(fast.length, int) else None
            sweep(emit, 0, fast.length, lanes, True, ragged, [], vector)

        emit.loop(0, slow.length, 1, [], line)
        return _Matrix(pointer, {slow.name: self._size(pitch), fast.name: 1})

    def _turn(self, at: Place, loop: Loop, streams: dict[Op, _Matrix]) -> None:
        """One panel's way through one block of keys."""
        formulas, keys = self._formulas, self._axes[self._key]
        held = formulas.held = dict(zip(loop.arguments, self._sums))
        slots: dict[tuple[int, int], ir.Value] = {}

        def hold(value: ir.Value) -> Panels:
            dtype = type_of(value).dtype
            slot = next((n, dtype.itemsize) for n in range(len(slots) + 1) if (n, dtype.itemsize) not in slots)
            slots[slot] = value
            size = (keys.most + self._height(FLOAT32, None)) * self._width * dtype.itemsize
            return Panels(self._memory(slot, size), dtype, self._width, self._key)

        # A loop over an inner product's own axis is all one register tile.
        sums = {y: x for op in loop.body if isinstance(op, Loop) for x, y in zip(op.results, op.yields)}
        for dot, queries in zip(self._inner, self._queries):
            scores = held[sums.get(dot.result, dot.result)] = hold(sums.get(dot.result, dot.result))
            self._multiply(at, dot, streams[dot], keys, queries, lambda here, x, to=scores: to.store(here, _one(x)))

        reduces = [op for op in loop.body if isinstance(op, Op) and op.name == "reduce"]
        weights = list(dict.fromkeys(dot.operands[0] for dot in self._outer))
        for op in formulas.cone([op.operands[0] for op in reduces] + weights):
            if op.name == "load" and {self._key, self._rows.name} <= dict(op.type.axes).keys():
                self._fill(at, panels := hold(op.result), op.result)
                held[op.result] = panels

        # Each pass over the scores makes all that waits for no other reduction.
        def is_ready(value: ir.Value) -> bool:
            return all(op.name != "reduce" for op in formulas.cone([value], at.scope.values.__contains__))

        while reduces or not set(weights) <= held.keys():
            now = [op for op in reduces if is_ready(op.operands[0])]
            reduces = [op for op in reduces if op not in now]
            made = [value for value in weights if value not in held and is_ready(value)]
            ops = formulas.cone([op.operands[0] for op in now] + made, at.scope.values.__contains__)
            here = {op.result for op in ops if self._key in dict(op.type.axes)}
            later = [op.operands[0] for op in reduces] + [value for value in weights if value not in made]
            rest = formulas.cone(later, lambda value, here=here: value in here or value in at.scope.values)
            needed = dict.fromkeys([*later, *(x for op in rest for x in op.operands)])
            made += [x for x in needed if x in here and x not in made and formulas.producers[x].name != "live"]
            for slot in [slot for slot, value in slots.items() if value not in needed]:
                del slots[slot]
            results = {value: hold(value) for value in made}
            self._pass(at, now, results)
            held.update(results)

        updated = dict(zip(loop.yields, self._sums))
        rows = [value for value, panels in updated.items() if panels.axis is None]
        blocks = formulas.compute(at, rows)
        for dot in self._outer:
            totals, initial = updated[dot.result], dot.operands[2]
            columns = self._axes[totals.axis or ""]
            formulas.hoist(at, [initial], columns.name)

            def add(here: Place, run: Val, totals: Panels = totals, initial: ir.Value = initial) -> None:
                totals.store(here, _one(formulas.compute(here, [initial])[0].at({}) + run))

            self._multiply(at, dot, streams[dot], columns, held[dot.operands[0]], add)
        for value, block in zip(rows, blocks):
            updated[value].store(at, block)

    def _pass(self, at: Place, reduces: list[Op], results: dict[ir.Value, Panels]) -> None:
        emit, formulas, keys = self._emit, self._formulas, self._axes[self._key]
        roots = [op.operands[0] for op in reduces] + list(results)
        formulas.hoist(at, roots, keys.name)
        initial = [
            emit.constant(identity(op.attributes["combine"], op.type.dtype), op.type.dtype, self._width)
            for op in reduces
        ]

        def run(at: Place) -> list[Val]:
            def step(key: Val, *totals: Val) -> list[Val]:
                here = at.along(keys, Span(key))
                blocks = formulas.compute(here, roots)
                for panels, block in zip(results.values(), blocks[len(reduces) :]):
                    panels.store(here, block)
                combines = (op.attributes["combine"] for op in reduces)
                return [elementwise.apply(name, x, y.at({})) for name, x, y in zip(combines, totals, blocks)]

            return emit.loop(0, keys.length, 1, initial, step)

        guards, hold = self._interior(at, formulas.cone(roots, at.scope.values.__contains__))
        inside = replace(at, scope=replace(at.scope.child(), assumed=guards))
        totals = emit.branch(hold, lambda: run(inside), lambda: run(at), initial)
        at.scope.values.update((op.result, _one(total)) for op, total in zip(reduces, totals))

    def _interior(self, at: Place, ops: Sequence[Op]) -> tuple[frozenset[Size], Val]:
        """The guards that are linear over the panel's scores, and whether each holds at its weakest corner."""
        keys, tests = self._axes[self._key], {}
        for op in ops:
            for guard in op.attributes["guards"] if op.name == "inside" else ():
                along, across = (coefficient_of(guard, name) for name in (keys.name, self._rows.name))
                is_scalar = all(not type_of(x).axes for x in op.operands if x.owner.name == "tile.bind")
                if isinstance(along, int) and isinstance(across, int) and is_scalar:
                    scope = at.along(keys, Span(keys.length - 1 if along < 0 else 0)).scope
                    first = scope.position(op.operands, {}).first(guard)
                    tests[guard] = first >= max(-across, 0) * (self._width - 1)
        return frozenset(tests), conjunction(self._emit, tests.values())

    def _multiply(
        self, at: Place, dot: Op, matrix: _Matrix, kept: Axis, panels: Panels, finish: Callable[[Place, Val], None]
    ) -> None:
        """Sum `matrix[kept, step] * panels[step]` in register tiles, and hand each panel of sums to `finish`."""
        emit, dtype, width, summed = self._emit, dot.type.dtype, self._width, self._axes[dot.attributes["axis"]]
        pitch, stride, corner = matrix.strides[kept.name], matrix.strides[summed.name], panels.address(at)
        height = self._height(dtype, kept.length)

        def tile(first: int | Val, count: int) -> None:
            emit.location = dot.location
            if isinstance(kept.length, int):
                start = emit.address(matrix.pointer, first * pitch, dtype)
                pointers = [emit.address(start, number * pitch, dtype) for number in range(count)]
            else:  # Past its end the tile repeats the last line, and nothing reads those sums.
                lines = [smaller(self._value(first + number), kept.length - 1) for number in range(count)]
                pointers = [emit.address(matrix.pointer, line * pitch, dtype) for line in lines]

            def multiply_add(span: Span, sums: Sequence[Val]) -> Sequence[Val]:
                for step in (span.start + ahead for ahead in range(span.size)):
                    vector = emit.load(emit.address(corner, step * width, dtype), dtype, width)
                    factors = (emit.load(emit.address(pointer, step * stride, dtype), dtype) for pointer in pointers)
                    sums = [emit.fma(factor, vector, total) for factor, total in zip(factors, sums)]
                return sums

            zeros = [emit.constant(0, dtype, width)] * count
            ragged = summed.length % _UNROLL if isinstance(summed.length, int) else None if _UNROLL > 1 else 0
            for number, total in enumerate(sweep(emit, 0, summed.length, _UNROLL, False, ragged, zeros, multiply_add)):
                finish(at.along(kept, Span(first + number)), total)

        rest = kept.length % height if isinstance(kept.length, int) else 0
        emit.loop(0, kept.length - rest, height, [], lambda first: tile(first, height))
        if rest:
            tile(kept.length - rest, rest)


def _one(value: Val) -> Block:
    return Block((), {(): value})

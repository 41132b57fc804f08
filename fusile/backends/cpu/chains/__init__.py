"""Lowers a chain of contractions, such as attention.

A tile's rows lie across the vector lanes, so a row's maximum and sum are elementwise, with no shuffles. What belongs to
the rows (queries and running sums) is transposed into panels once for each program. What streams past them (keys and
values) is read an element at a time and broadcast. Each panel goes through a block of keys from end to end, so its
scores never leave the first-level cache.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence

from mlir import ir

from fusile.backends.cpu.blocks import Scope, Span
from fusile.backends.cpu.chains.crossed import Crossed
from fusile.backends.cpu.chains.panels import Axis, Panels, Place
from fusile.backends.cpu.chains.products import Matrix, multiply, stream
from fusile.backends.cpu.chains.thin import lower_thin_chain
from fusile.backends.cpu.chains.tile import Tile
from fusile.backends.cpu.chains.weights import Weights
from fusile.backends.cpu.emit import Val
from fusile.backends.cpu.indices import smaller
from fusile.backends.cpu.loops import Loop, ScratchPlan
from fusile.dialects import reading
from fusile.dialects.opdef import Kind
from fusile.dialects.reading import Function, Op, type_of
from fusile.dialects.tile import CHAINED, SPARSE


def lower_chain(kernel: Function, body: Sequence[Op | Loop], scope: Scope, scratch: ScratchPlan) -> None:
    """`body` starts at the first range that is cut into blocks."""
    key = reading.attribute(kernel.operation, CHAINED, Kind.TEXT)
    if key in scope.vector_axes:
        return lower_thin_chain(body, key, scope, scratch)
    tile = Tile(body, key, scope, scratch)
    (loop,) = (op for op in body if isinstance(op, Loop))
    _Program(tile, loop, SPARSE in kernel.operation.attributes).lower(Place(scope))


class _Program:
    def __init__(self, tile: Tile, loop: Loop, is_sparse: bool) -> None:
        self._tile, self._outermost, self._is_sparse = tile, loop, is_sparse
        self._queries = {dot: tile.lasting(dot, dot.type.dtype, dot.attributes["axis"]) for dot in tile.inner}
        self._sums = [tile.lasting(x, type_of(x).dtype, tile.other_axis(x)) for x in loop.results]
        self._stores: dict[str | None, list[Op]] = {}
        self._crossed = {dot: Crossed(tile, dot) for dot in tile.crossed}
        for op in tile.formulas.ops:
            if op.name == "store" and all(op.operands[1] != dot.result for dot in tile.crossed):
                self._stores.setdefault(tile.other_axis(*op.operands[2:]), []).append(op)

    def lower(self, top: Place) -> None:
        tile, loop = self._tile, self._outermost

        def start(at: Place) -> None:
            for dot, panels in self._queries.items():
                tile.fill(at, panels, dot.operands[0])
            for initial, panels in zip(loop.initial, self._sums):
                tile.fill(at, panels, initial)

        def finish(at: Place) -> None:
            for axis, stores in self._stores.items():
                self._store(at, axis, stores)

        tile.each_panel(top, start)
        for crossed in self._crossed.values():
            crossed.pack(top)
        self._loop(top, loop)
        tile.formulas.held = dict(zip(loop.results, self._sums))
        tile.each_panel(top, finish)

    def _store(self, at: Place, axis: str | None, stores: list[Op]) -> None:
        formulas, values = self._tile.formulas, [op.operands[1] for op in stores]

        def visit(here: Place) -> None:
            formulas.compute(here, values)
            for op in stores:
                here.scope.compute(op)

        self._tile.each_step(at, axis, formulas.cone(values) + stores, visit)

    def _loop(self, at: Place, loop: Loop) -> None:
        tile, head = self._tile, loop.body[0]
        assert isinstance(head, Op)
        name, block = head.attributes["name"], head.attributes["block"]
        start, stop = (tile.scalar(at, bound) for bound in loop.bounds[:2])

        def turn(first: Val) -> None:
            if name != tile.key:
                (inner,) = (op for op in loop.body if isinstance(op, Loop))
                return self._loop(Place(at.scope.child(**{name: Span(first)})), inner)
            tile.axes[name] = Axis(name, first, smaller(stop - first, block), block)
            here, is_last = Place(at.scope.child()), first + block >= stop
            streams = {dot: stream(tile, here, dot) for dot in tile.inner + tile.outer}
            tile.each_panel(here, lambda panel: self._turn(panel, loop, streams, is_last))

        tile.emit.loop(start, stop, block, [], turn)

    def _turn(self, at: Place, loop: Loop, streams: dict[Op, Matrix], is_last: Val) -> None:
        """One panel's way through one block of keys."""
        tile, formulas, keys = self._tile, self._tile.formulas, self._tile.axes[self._tile.key]
        formulas.held = dict(zip(loop.arguments, self._sums))
        weights = Weights(tile, at, self._is_sparse)
        # A loop over an inner product's own axis is taken in one go.
        results = {y: x for op in loop.body if isinstance(op, Loop) for x, y in zip(op.results, op.yields)}
        for dot, queries in self._queries.items():
            scores = formulas.held[results.get(dot.result, dot.result)] = weights.hold(
                results.get(dot.result, dot.result)
            )
            multiply(tile, at, streams[dot], queries, keys, tile.axes[dot.attributes["axis"]], scores.store)
        weights.make([op for op in loop.body if isinstance(op, Op) and op.name == "reduce"])

        def add(totals: Panels, before: ir.Value, here: Place, run: Val) -> None:
            totals.store(here, formulas.compute(here, [before])[0].at({}) + run)

        updated = dict(zip(loop.yields, self._sums))
        rows = [value for value, panels in updated.items() if panels.axis is None]
        blocks = formulas.compute(at, rows)
        for dot in tile.outer:
            totals, (left, _, before) = updated[dot.result], dot.operands
            columns = tile.axes[totals.axis or ""]
            formulas.hoist(at, [before], columns.name)
            finish = functools.partial(add, totals, before)
            ahead = functools.partial(self._prefetch, at, dot, is_last)
            multiply(tile, at, streams[dot], formulas.held[left], columns, weights.keys(left), finish, ahead)
        for dot, crossed in self._crossed.items():
            crossed.add(at, weights.keys(dot.operands[0]))
        for value, block in zip(rows, blocks):
            updated[value].store(at, block)

    def _prefetch(self, at: Place, dot: Op, is_last: Val, column: int | Val) -> None:
        """Under the last block's products, fetch this column of the panel's results and of the next program's rows.

        With few keys, a program would otherwise spend much of its time waiting at both ends.
        """
        tile = self._tile
        accesses = [(op, 0) for op in self._stores.get(tile.other_axis(dot.result), ())]
        for inner in tile.inner[tile.outer.index(dot) :: len(tile.outer)]:
            accesses += [(op, tile.block) for op in tile.formulas.cone(inner.operands[:1]) if op.name == "load"]

        def row(each: Val) -> None:
            for op, ahead in accesses:
                tile.prefetch(at.along(tile.rows, Span(at.panel + each + ahead)), op, column)

        tile.emit.branch(is_last, lambda: tile.emit.loop(0, tile.width, 1, [], row))

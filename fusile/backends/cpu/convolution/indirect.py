"""The direct method, as an implicit matrix product whose left operand is read where it lies, through tables of offsets.

For each slab of the sum the right operand is packed, and register tiles sweep over it. The sums stay in cache.
"""

from __future__ import annotations

import math
from functools import partial

from fusile.backends.cpu.blocks import Span
from fusile.backends.cpu.convolution.sides import Side, Spans, Stretch
from fusile.backends.cpu.convolution.tile import Table, Tile, multiply_add, round_up
from fusile.backends.cpu.emit import Val
from fusile.backends.cpu.indices import evaluate, larger
from fusile.dialects.sizes import Size, substitute
from fusile.passes.tiling.cpu_indirect import register_tile


class IndirectTile(Tile):
    def lower(self) -> None:
        (self._load,) = self.cone(self.dot.operands[:1])
        self._m = m = Side(*self.rows)
        self._height, self._vectors = register_tile(self.emit.target, self.dtype, m.most, self.columns.most)
        slab, tall = math.prod(op.attributes["block"] for op in self.summed), round_up(m.most, self._height)
        self._sums, self._packed = (
            self.panels(name, lines, self.columns.most, self._vectors * self.lanes)
            for name, lines in (("sums", tall), ("packed", slab))
        )
        self._of_rows, self._of_steps = self.table("rows", tall), self.table("steps", slab)

        offset: Size = self._load.attributes["offset"]
        of_row = substitute(offset, {op.attributes["name"]: 0 for op in self.summed})
        self._tabulate(self._of_rows, m, of_row)
        self._of_rows.repeat_last(m.end, tall)
        self._slabs([], offset - of_row)
        self.finish(m, self._sums)

    def _tabulate(self, table: Table, side: Side, offset: Size) -> None:
        def enter(number: Val, _: Span, spans: Spans) -> None:
            scope = self.scope.child(**spans)
            known = [variable for variable in self._load.operands[1:] if scope.names[variable] in scope.spans]
            table.put(number, scope.position(known, {}).first(offset))

        side.each(1, False, enter)

    def _slabs(self, starts: list[Val], of_step: Size) -> None:
        emit = self.emit
        if len(starts) < len(self.summed):
            block, extent = (self.summed[len(starts)].attributes[key] for key in ("block", "extent"))
            # With no steps at all, one empty slab makes the sums zero.
            stop = larger(evaluate(emit, extent, self.scope.symbols), 1)
            emit.loop(0, stop, block, [], lambda start: self._slabs([*starts, start], of_step))
            return
        k = Side(*(Stretch.of(op, start, self.scope) for op, start in zip(self.summed, starts)))
        self._tabulate(self._of_steps, k, of_step)
        self.pack(1, k, self.columns, self._packed)
        accumulate = partial(self._accumulate, k.end, sum(starts[1:], starts[0]).eq(0))

        def strip(row: Val) -> None:
            emit.loop(0, self.columns.length, self._packed.width, [], partial(accumulate, row))

        emit.loop(0, self._m.end, self._height, [], strip)

    def _accumulate(self, steps: int | Val, is_first: Val, row: Val, column: Val) -> None:
        """The inner loop: one register tile, over one slab."""
        emit, lanes = self.emit, self.lanes
        emit.location = self.dot.location
        left, panel = self.scope.values[self._load.operands[0]], self._packed.at(0, column)
        pointers = [self.at(left, self._of_rows.get(row + number)) for number in range(self._height)]

        def step(number: Val, *sums: Val) -> list[Val]:
            offset, line = self._of_steps.get(number), self.at(panel, number * self._packed.width)
            vectors = [self.vector(line, each * lanes) for each in range(self._vectors)]
            return multiply_add(sums, [partial(self.scalar, pointer, offset) for pointer in pointers], vectors)

        sums, corner = (
            emit.loop(0, steps, 1, self.zeros(self._height * self._vectors), step),
            self._sums.at(row, column),
        )

        def keep(add: bool) -> None:
            for number, value in enumerate(sums):
                place = self.at(corner, number * lanes)
                emit.store(place, self.vector(place) + value if add else value)

        emit.branch(is_first, lambda: keep(add=False), lambda: keep(add=True))

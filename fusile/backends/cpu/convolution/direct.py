"""The direct method with vectors along the channels: an implicit matrix product, with a packed right operand."""

from __future__ import annotations

from functools import cache, partial

from fusile.backends.cpu import registers
from fusile.backends.cpu.convolution.operands import Footprint
from fusile.backends.cpu.convolution.sides import Side
from fusile.backends.cpu.convolution.slabs import SlabTile
from fusile.backends.cpu.convolution.tile import Panels, Table, round_up
from fusile.backends.cpu.emit import Val
from fusile.dialects.reading import type_of
from fusile.passes.tiling.cpu.direct import register_tile


class DirectTile(SlabTile):
    """If the windows change with the columns too, as a depthwise convolution's do, their elements are vectors."""

    def lower(self) -> None:
        self._m = m = Side(*self.rows)
        self._is_depthwise = self.columns.name in dict(type_of(self.dot.operands[0]).axes)
        columns = self.lanes if self._is_depthwise else self.columns.most
        self._height, self._vectors = register_tile(self.emit.target, self.dtype, m.most, columns)
        self._tall = round_up(m.most, self._height)
        self._sums, self._packed = (
            self.panels(name, lines, self.columns.most, self._vectors * self.lanes)
            for name, lines in (("sums", self._tall), ("packed", self.slab))
        )
        self.each_slab(self.add_slab)
        self.finish(m, self.columns, self._sums)

    def prepare(self, k: Side) -> None:
        self.pack(1, k, self.columns, self._packed)
        footprint = Footprint.of([*self.rows, *k.stretches], self.dot.attributes["slides"])
        footprint = footprint._replace(stretches=self.operand(0).in_memory_order(footprint.stretches))
        side, self._size, steps = self.lay_out(footprint)
        if self._is_depthwise:
            self.pack(0, side, self.columns, self._data())
        else:
            self.copy(0, side, self._data().memory)

        steps = {name: step * self._data().width for name, step in steps.items()}
        of_rows, of_steps = self._tables()
        self.tabulate(of_rows, self.rows, steps)
        of_rows.repeat_last(self._m.end, round_up(self._m.end, self._height))
        self.tabulate(of_steps, k.stretches, steps)

    def multiply(self, steps: int | Val, is_first: Val) -> None:
        accumulate = partial(self._accumulate, steps, is_first)
        rows = partial(self.emit.loop, 0, self._m.end, self._height, ())
        columns = partial(self.emit.loop, 0, self.columns.length, self._packed.width, ())
        if self._is_depthwise:
            columns(lambda column: rows(lambda row: accumulate(row, column)))
        else:
            rows(lambda row: columns(partial(accumulate, row)))

    def _data(self) -> Panels:
        if self._is_depthwise:
            return self.panels("data", self._size, self.columns.most, self.lanes)
        return self.panels("data", self._size + self.lanes, 1, 1)

    def _tables(self) -> tuple[Table, Table]:
        return self.table("rows", self._tall), self.table("steps", self.slab)

    def _accumulate(self, steps: int | Val, is_first: Val, row: Val, column: Val) -> None:
        """The inner loop: one register tile, over one slab."""
        emit, lanes, (of_rows, of_steps) = self.emit, self.lanes, self._tables()
        emit.location = self.dot.location
        left, read = (
            (self._data().at(0, column), self.vector) if self._is_depthwise else (self._data().memory, self.scalar)
        )
        pointers, panel = [self.at(left, of_rows.get(row + n)) for n in range(self._height)], self._packed.at(0, column)

        offset = cache(of_steps.get)
        sums = registers.accumulate(
            registers.zeros(emit, self.dtype, self._height * self._vectors),
            self._vectors,
            steps,
            lambda step, number: read(pointers[number], offset(step)),
            lambda step, number: self.vector(self.at(panel, step * self._packed.width), number * lanes),
        )
        corner = self._sums.at(row, column)
        registers.keep([self.at(corner, number * lanes) for number in range(len(sums))], sums, is_first)

"""The direct method, as an implicit matrix product.

For each slab of the sum, the array under the windows is computed into cache, once for each element. A window's element
lies at an offset for its row plus one for its step, and tables hold both, so any stride and dilation costs the same.
Register tiles then sweep over it and the packed right operand.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import cache, partial

from fusile.backends.cpu import registers
from fusile.backends.cpu.convolution.operands import Footprint
from fusile.backends.cpu.convolution.sides import Side, Stretch
from fusile.backends.cpu.convolution.tile import Panels, Table, Tile, round_up
from fusile.backends.cpu.emit import Val
from fusile.backends.cpu.indices import evaluate, larger
from fusile.dialects.reading import type_of
from fusile.passes.target import CACHE_LINE
from fusile.passes.tiling.cpu.direct import register_tile

_CROWDED = 8 * CACHE_LINE
"""Elements that are a multiple of this many bytes apart compete for a few sets of the cache."""


class DirectTile(Tile):
    """If the windows change with the columns too, as a depthwise convolution's do, their elements are vectors."""

    def lower(self) -> None:
        self._m = m = Side(*self.rows)
        self._is_depthwise = self.columns.name in dict(type_of(self.dot.operands[0]).axes)
        columns = self.lanes if self._is_depthwise else self.columns.most
        self._height, self._vectors = register_tile(self.emit.target, self.dtype, m.most, columns)
        self._slab, self._tall = math.prod(op.attributes["block"] for op in self.summed), round_up(m.most, self._height)
        self._sums, self._packed = (
            self.panels(name, lines, self.columns.most, self._vectors * self.lanes)
            for name, lines in (("sums", self._tall), ("packed", self._slab))
        )
        self._slabs([])
        self.finish(m, self.columns, self._sums)

    def _slabs(self, starts: list[Val]) -> None:
        emit = self.emit
        if len(starts) < len(self.summed):
            block, extent = (self.summed[len(starts)].attributes[key] for key in ("block", "extent"))
            # With no steps at all, one empty slab makes the sums zero.
            stop = larger(evaluate(emit, extent, self.scope.symbols), 1)
            emit.loop(0, stop, block, [], lambda start: self._slabs([*starts, start]))
            return
        k = Side(*(Stretch.of(op, start, self.scope) for op, start in zip(self.summed, starts)))
        emit.branch(emit.constant(0) < k.end, lambda: self._prepare(k))
        accumulate = partial(self._accumulate, k.end, sum(starts[1:], starts[0]).eq(0))
        rows = partial(emit.loop, 0, self._m.end, self._height, ())
        columns = partial(emit.loop, 0, self.columns.length, self._packed.width, ())
        if self._is_depthwise:
            columns(lambda column: rows(lambda row: accumulate(row, column)))
        else:
            rows(lambda row: columns(partial(accumulate, row)))

    def _prepare(self, k: Side) -> None:
        self.pack(1, k, self.columns, self._packed)
        stretches, fixed, follows = Footprint.of([*self.rows, *k.stretches], self.dot.attributes["slides"])
        stretches = self.operand(0).in_memory_order(stretches)
        pitches = [1]
        for stretch in reversed(stretches):
            pitch = stretch.most * pitches[0]
            pitches.insert(0, self.pitch_for(pitch) if pitch * self.dtype.itemsize % _CROWDED == 0 else pitch)
        self._size, side = pitches[0], Side(*stretches, pitches=pitches[1:], fixed=fixed)
        if self._is_depthwise:
            self.pack(0, side, self.columns, self._data())
        else:
            self.copy(0, side, self._data().memory)

        steps = {stretch.name: pitch * self._data().width for stretch, pitch in zip(stretches, pitches[1:])}
        steps |= {name: steps[runner] * ratio for name, (runner, ratio) in follows.items()}
        of_rows, of_steps = self._tables()
        self._tabulate(of_rows, self.rows, steps)
        of_rows.repeat_last(self._m.end, round_up(self._m.end, self._height))
        self._tabulate(of_steps, k.stretches, steps)

    def _data(self) -> Panels:
        if self._is_depthwise:
            return self.panels("data", self._size, self.columns.most, self.lanes)
        return self.panels("data", self._size + self.lanes, 1, 1)

    def _tables(self) -> tuple[Table, Table]:
        return self.table("rows", self._tall), self.table("steps", self._slab)

    def _tabulate(self, table: Table, loops: Sequence[Stretch], steps: dict[str, int]) -> None:
        emit = self.emit

        def nested(depth: int, offset: Val, number: Val) -> list[Val]:
            if depth == len(loops):
                table.put(number, offset)
                return [number + 1]
            length, step = loops[depth].length, steps[loops[depth].name]
            first = offset if step > 0 else offset - (length - 1) * step
            return emit.loop(0, length, 1, [number], lambda at, number: nested(depth + 1, first + at * step, number))

        nested(0, emit.constant(0), emit.constant(0))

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

        def keep(add: bool) -> None:
            for number, value in enumerate(sums):
                place = self.at(corner, number * lanes)
                emit.store(place, self.vector(place) + value if add else value)

        emit.branch(is_first, lambda: keep(add=False), lambda: keep(add=True))

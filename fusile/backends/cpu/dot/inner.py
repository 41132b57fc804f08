"""Lowers a tile of a few rows whose right operand is contiguous along the inner axis, as in `x @ w.T`.

Transposing it into panels would cost as much as multiplying it. So vectors run along the inner axis, each sum has a
register to itself, and its lanes are added at the end. The right operand is read once, where it lies.
"""

from __future__ import annotations

import functools
import math
import operator

from fusile.backends.cpu import registers
from fusile.backends.cpu.blocks import Span
from fusile.backends.cpu.dot.decoded import Decoder, decoder_for
from fusile.backends.cpu.dot.tile import LEFT, RIGHT, Tile
from fusile.backends.cpu.emit import Val
from fusile.backends.cpu.indices import Lanes, Position, smaller
from fusile.passes.tiling.cpu.contraction import inner_product_tile, most_decoded_rows

_SUMS_IN_FLIGHT = 4
_AHEAD = 4096
"""Elements of a decoded operand by which prefetches lead, rounded up to whole columns."""


class InnerProducts:
    def __init__(self, tile: Tile) -> None:
        self._tile, self._emit = tile, tile.emit
        self._decoder = decoder_for(tile)
        self._height, self._width = inner_product_tile(tile.emit.target, tile.dtype, tile.rows)
        if self._decoder:
            # One column is one stream through memory, which the hardware follows better than two that are adjacent.
            self._height, self._width = min(tile.m.most, most_decoded_rows(tile.emit.target)), 1
        self._strips = -(-tile.m.most // self._height)
        self._pitch = (-(-tile.k.block // tile.lanes) | 1) * tile.lanes
        self._rows = tile.memory("rows", self._strips * self._height * self._pitch)
        self._sums = tile.memory("sums", self._strips * self._height * tile.pitch)

    def lower(self) -> None:
        tile, emit = self._tile, self._emit

        def columns(column: Val) -> None:
            emit.loop(0, tile.m.length, self._height, [], lambda row: self._accumulate(row, column))

        def slab() -> None:
            emit.loop(0, self._strips * self._height, 1, [], self._pack_row)
            emit.loop(0, tile.n.length, self._width, [], columns)

        tile.each_slab(slab)
        tile.finish(0, tile.m.length, self._sums)

    def _steps(self, side: int, spans: dict[str, Span], steps: Span) -> Val:
        """A whole register. Its lanes past the end are zero, whatever the prologue would make of them."""
        tile, emit = self._tile, self._emit
        assert steps.live is not None
        value = emit.splat(tile.operand(side, spans | tile.k.at(steps)).at({}), steps.size)
        live = Position(emit, {}, {}, Lanes(tile.k.name, steps.size, steps.live)).live_mask()
        return tile.padded(emit.select(live, value, 0), tile.lanes)

    def _pack_row(self, row: Val) -> None:
        tile = self._tile
        source, place = tile.m.at(Span(smaller(row, tile.m.length - 1))), tile.at(self._rows, row * self._pitch)
        tile.k.each(
            tile.lanes,
            True,
            lambda steps: self._emit.store(tile.at(place, steps.start), self._steps(LEFT, source, steps)),
        )

    def _accumulate(self, row: Val, column: Val) -> None:
        tile, width, lanes = self._tile, self._width, self._tile.lanes
        rows, columns = tile.at(self._rows, row * self._pitch), tile.n.clamped(column, width)

        def left(step: Val, number: int) -> Val:
            return self._emit.load(tile.at(rows, step * lanes, number * self._pitch), tile.dtype, lanes)

        sums = self._decoded_sums(self._decoder, left, column) if self._decoder else self._plain_sums(left, columns)
        corner = tile.at(self._sums, row * tile.pitch + column)
        totals = [registers.totals(sums[start : start + width]) for start in range(0, len(sums), width)]
        tile.keep([tile.at(corner, number * tile.pitch) for number in range(self._height)], totals)

    def _plain_sums(self, left: registers.Factor, columns: list[Val]) -> list[Val]:
        tile, emit, k, lanes = self._tile, self._emit, self._tile.k, self._tile.lanes

        def right(live: int | Val) -> registers.Factor:
            return lambda step, n: self._steps(RIGHT, tile.n.at(Span(columns[n])), Span(step * lanes, lanes, live))

        width, ragged = self._width, k.ragged(lanes)
        whole = k.length // lanes if isinstance(k.length, int) else k.length / lanes
        zeros = registers.zeros(emit, tile.dtype, self._height * width)
        sums = registers.accumulate(zeros, width, whole, left, right(lanes), 2 if tile.is_cheap(RIGHT) else 1)
        if ragged == 0:
            return sums
        last, rest, _ = emit.unify(whole, k.length - whole * lanes, columns[0])
        return emit.branch(
            rest > 0, lambda: registers.multiply_add(sums, width, last, left, right(ragged or rest)), lambda: sums, sums
        )

    def _decoded_sums(self, decoder: Decoder, left: registers.Factor, column: Val) -> list[Val]:
        """A few rows have several sets of sums, which take the vectors in turn, so that none waits for its last."""
        tile, emit, count = self._tile, self._emit, self._height
        vectors, ahead = decoder.turn // tile.lanes, -(-_AHEAD // tile.k.most)

        def turn(step: Val, *sums: Val) -> list[Val]:
            decoder.prefetch(column + ahead, step * tile.lanes)
            now = list(sums)
            for number, vector in decoder.vectors(column, step * tile.lanes):
                now = now[count:] + [emit.fma(left(step + number, row), vector, now[row]) for row in range(count)]
            return now

        steps = tile.k.length // tile.lanes if isinstance(tile.k.length, int) else tile.k.length / tile.lanes
        sets = math.gcd(-(-_SUMS_IN_FLIGHT // count), vectors)
        sums = emit.loop(0, steps, vectors, registers.zeros(emit, tile.dtype, sets * count), turn)
        return [functools.reduce(operator.add, sums[number::count]) for number in range(count)]

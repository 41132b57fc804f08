"""Winograd's method for windows that slide along two axes, a part of the tile at a time so that it stays in cache.

The images are cut into patches that overlap. Transformed, they are multiplied by the transformed kernel in one matrix
product for each point. A patch whose results are not all finite is done again by the direct method, so infinities and
NaNs reach only the results whose windows have them.

A tile of several parts transforms its kernel once, beforehand. A tile of one part reads each transformed factor only
once, so it makes them as it goes, a piece that fits in cache at a time.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from functools import partial

from fusile.backends.cpu import registers
from fusile.backends.cpu.convolution import transforms
from fusile.backends.cpu.convolution.patches import Grid, PatchTile
from fusile.backends.cpu.convolution.sides import Side, Stretch
from fusile.backends.cpu.convolution.tile import round_up
from fusile.backends.cpu.emit import Val
from fusile.passes.tiling.cpu.direct import even_blocks, register_tile


class WinogradTile(PatchTile):
    """Its rows are the images and places. Its steps are channels, then taps."""

    def lower(self) -> None:
        channels, *taps = (Stretch.of(op, 0, self.scope) for op in self.summed)
        self._measure(channels, taps, self.dot.attributes["parts"])
        self._is_one_part = all(part >= whole.most for part, whole in zip(self._parts, self.rows))
        self._allot()
        if not self._is_one_part:
            self._pack_kernel(self.columns)
            self._transform_kernel(self._channels, self.columns)
        self._each_part([])

    def _allot(self) -> None:
        lanes, channels, columns = self.lanes, self._channels.most, self.columns.most
        self._height, self._vectors = register_tile(self.emit.target, self.dtype, self._count, columns)
        patches, width = round_up(self._count, self._height), self._vectors * lanes
        self._slab = channels
        if self._is_one_part:
            room = self.emit.target.l2_bytes // 4 // (self._points * self._phases * width * self.dtype.itemsize)
            columns, self._slab = width, min(channels, even_blocks(channels, lanes, max(room, lanes), 1)[0])
        self._kernel = self.panels("kernel", channels * math.prod(self._sizes), columns, width)
        self._sums = self.panels("sums", math.prod(self._parts), columns, lanes)
        self._allot_tables(patches)
        columns = round_up(columns, width)
        self._factors = self._planes("factors", self._phases * self._slab, columns, width)
        if self._is_one_part:
            self._products = self._planes("products", patches, columns, lanes)
            self._patches = self._planes("patches", patches, self._depth, lanes)
            return
        # The products of one point replace the patches of the point before it.
        self._products = self._planes("products", patches, max(self._depth, columns), lanes, spare=1)
        self._patches = self._products._replace(first=self._products.of(1))

    def _each_part(self, rows: list[Stretch]) -> None:
        if len(rows) < len(self.rows):
            whole, part = self.rows[len(rows)], self._parts[len(rows)]
            self.emit.loop(0, whole.length, part, [], lambda first: self._each_part([*rows, whole.part(first, part)]))
            return
        self._pack_data(rows, [*rows, self._channels, *self._taps])
        count = self._tabulate(rows)
        whole_strips = round_up(count, self._height)
        self._corners.repeat_last(count, whole_strips)
        self._transform_data(whole_strips, self._patches)

        def some_columns(columns: Stretch) -> None:
            if self._is_one_part:
                self._multiply_in_slabs(count, columns)
            else:
                self.emit.loop(0, self._points, 1, [], partial(self._multiply, count, self._channels, columns))
            self._transform_products(count, columns)
            self.finish(Side.spaced(*rows), columns, self._sums)

        if not self._is_one_part:
            return some_columns(self.columns)
        width = self._factors.first.width
        self.emit.loop(0, self.columns.length, width, [], lambda first: some_columns(self.columns.part(first, width)))

    def _multiply_in_slabs(self, count: Val, columns: Stretch) -> None:
        emit = self.emit
        self._pack_kernel(columns)
        if self._slab < self._channels.most:
            self.fill(
                self._products.first.memory,
                self._points * self._products.apart,
                registers.zeros(emit, self.dtype, 1)[0],
            )

        def slab(first: Val) -> None:
            channels = self._channels.part(first, self._slab)
            self._transform_kernel(channels, columns)
            emit.loop(0, self._points, 1, [], partial(self._multiply, count, channels, columns))

        emit.loop(0, self._channels.length, self._slab, [], slab)

    def _pack_kernel(self, columns: Stretch) -> None:
        self.pack(1, Side(self._channels, *self._taps), columns, self._kernel)
        self.emit.location = self.dot.location

    def _taps_at(self, channel: Val, column: Val) -> Grid:
        """In the order in which they meet the data."""
        (high, wide), width = self._sizes, self._kernel.width
        is_upended, is_mirrored = (int(ratio < 0) for ratio in self.dot.attributes["slides"][2::3])
        first = channel * (high * wide) + (is_upended * (high - 1) * wide + is_mirrored * (wide - 1))
        return self._kernel.at(first, column), (-1) ** is_upended * wide * width, (-1) ** is_mirrored * width

    def _transform_kernel(self, channels: Stretch, columns: Stretch) -> None:
        emit, width, (tall, wide) = self.emit, self._factors.first.width, self._strides
        ways = [partial(transforms.of_taps, points=side) for side in self._sides]

        def one(channel: Val, column: Val) -> None:
            first, down, across = self._taps_at(channels.start + channel, column)
            for phase, (y, x) in enumerate(itertools.product(range(tall), range(wide))):
                source = self.at(first, y * down + x * across), tall * down, wide * across
                shape = len(range(y, self._sizes[0], tall)), len(range(x, self._sizes[1], wide))
                target = self._grid(self._factors, channel + phase * self._slab, column)
                self._both_ways(source, shape, ways[0], ways[1], target)

        def panel(first: Val) -> None:
            def line(channel: Val) -> None:
                emit.loop(first, first + width, self.lanes, [], partial(one, channel))

            emit.loop(0, channels.length, 1, [], line)

        emit.loop(0, columns.length, width, [], panel)

    def _multiply(self, count: Val, channels: Stretch, columns: Stretch, point: Val) -> None:
        emit, lanes, depth, width = self.emit, self.lanes, channels.length, self._factors.first.width
        patches, factors, products = (planes.of(point) for planes in (self._patches, self._factors, self._products))
        # A phase that is a tap short has no factor at the last point of that axis.
        axes = zip((point / self._sides[1], point % self._sides[1]), self._sides, self._sizes, self._strides)
        counts = [emit.select(at.eq(side - 1), emit.constant(n % s), s) if n % s else s for at, side, n, s in axes]

        def register_tile(column: Val, patch: Val) -> None:
            panel, strip = factors.at(0, column), patches.at(patch, channels.start)
            corner, tile = products.at(patch, column), itertools.product(range(self._height), range(self._vectors))
            places = [self.at(corner, (vector * products.lines + row) * lanes) for row, vector in tile]

            def phase(y: int | Val, x: int | Val, *sums: Val) -> Sequence[Val]:
                lefts = self.at(strip, self._first_channel(y, x) * patches.lines)
                rights = self.at(panel, (y * self._strides[1] + x) * (self._slab * width))

                def steps(count: int | Val, unroll: int, first: int | Val, *sums: Val) -> Sequence[Val]:
                    left, right = self.at(lefts, first * patches.lines), self.at(rights, first * width)
                    return registers.accumulate(
                        sums,
                        self._vectors,
                        count,
                        lambda step, row: self.scalar(self.at(left, step), row * lanes),
                        lambda step, number: self.vector(self.at(right, step * width), number * lanes),
                        unroll,
                    )

                whole = emit.loop(0, depth - depth % lanes, lanes, sums, partial(steps, lanes, 2))
                return steps(depth % lanes, 1, depth - depth % lanes, *whole) if self._channels.most % lanes else whole

            sums: Sequence[Val] = registers.zeros(emit, self.dtype, self._height * self._vectors)
            if self._slab < self._channels.most:
                sums = list(map(self.vector, places))
            for place, value in zip(places, self._each_phase(counts, phase, *sums)):
                emit.store(place, value)

        def one_panel(column: Val) -> None:
            emit.loop(0, count, self._height, [], partial(register_tile, column))

        emit.loop(0, columns.length, width, [], one_panel)

    def _transform_products(self, count: Val, columns: Stretch) -> None:
        emit, lanes = self.emit, self.lanes
        down, across = (partial(transforms.to_results, count=made) for made in self._made)

        def one(column: Val, patch: Val) -> None:
            source = self._grid(self._products, patch, column)
            target = self._sums.at(self._places.get(patch), column), self._parts[-1] * lanes, lanes
            total = self._both_ways(source, self._sides, down, across, target)
            emit.branch(
                emit.any((total - total).ne(0)), lambda: self._directly(self._corners.get(patch), column, target)
            )

        emit.loop(0, columns.length, lanes, [], lambda at: emit.loop(0, count, 1, [], partial(one, at)))

    def _directly(self, corner: Val, column: Val, target: Grid) -> None:
        emit, apart, (high, wide) = self.emit, self._strides[1] * self.lanes, self._sizes

        def row(y: Val) -> None:
            def channel(number: Val, *sums: Val) -> list[Val]:
                taps, down, across = self._taps_at(number, column)

                def tap(at: Val, *sums: Val) -> list[Val]:
                    i, j = at / wide, at % wide
                    data = self._data.at(corner + (y * self._strides[0] + i) * self._pitch + j, number)
                    factor = self.vector(taps, i * down + j * across)
                    return [emit.fma(self.scalar(data, x * apart), factor, total) for x, total in enumerate(sums)]

                return emit.loop(0, high * wide, 1, sums, tap)

            for x, value in enumerate(
                emit.loop(0, self._channels.length, 1, registers.zeros(emit, self.dtype, self._made[1]), channel)
            ):
                emit.store(self.at(target[0], y * target[1] + x * target[2]), value)

        emit.loop(0, self._made[0], 1, [], row)

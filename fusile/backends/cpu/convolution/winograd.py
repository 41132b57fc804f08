"""Winograd's method for windows that slide along two axes, a part of the tile at a time so that it stays in cache.

The images are cut into patches of 6 by 6 that overlap. Transformed, they are multiplied by the transformed kernel in 36
matrix products, one for each point. A patch whose results are not all finite is done again by the direct method, so
infinities and NaNs reach only the results whose windows have them.

A tile of several parts transforms its kernel once, beforehand. A tile of one part reads each transformed factor only
once, so it makes them as it goes, a piece that fits in cache at a time.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from functools import partial

from fusile.backends.cpu import registers
from fusile.backends.cpu.convolution import transforms
from fusile.backends.cpu.convolution.operands import Footprint
from fusile.backends.cpu.convolution.sides import Side, Stretch
from fusile.backends.cpu.convolution.tile import Panels, Tile, round_up
from fusile.backends.cpu.emit import Val
from fusile.passes.tiling.cpu.direct import even_blocks, register_tile
from fusile.passes.tiling.cpu.winograd import POINTS

Transform = Callable[[Sequence[Val]], list[Val]]
Grid = tuple[Val, int, int]
"""Vectors in memory: the first, and how many elements apart they are down and across."""


class WinogradTile(Tile):
    """Its rows are images (if there are several), then places down and across. Its steps are channels, then taps."""

    def lower(self) -> None:
        self._channels, *self._taps = (Stretch.of(op, 0, self.scope) for op in self.summed)
        self._parts: tuple[int, ...] = self.dot.attributes["parts"]
        self._flips = [int(ratio < 0) for ratio in self.dot.attributes["slides"][2::3]]
        self._sizes = [taps.most for taps in self._taps]
        self._made = [POINTS + 1 - size for size in self._sizes]
        self._is_one_part = all(part >= whole.most for part, whole in zip(self._parts, self.rows))
        self._allot()
        if not self._is_one_part:
            self._pack_kernel(self.columns)
            self._transform_kernel(self._channels, self.columns)
        self._each_part([])

    def _allot(self) -> None:
        lanes, channels, columns = self.lanes, self._channels.most, self.columns.most
        *images, down, across = self._parts
        patches = math.prod(self._parts) // math.prod(self._made)
        self._height, self._vectors = register_tile(self.emit.target, self.dtype, patches, columns)
        patches, width = round_up(patches, self._height), self._vectors * lanes
        self._slab = channels
        if self._is_one_part:
            room = self.emit.target.l2_bytes // 4 // (POINTS**2 * width * self.dtype.itemsize)
            columns, self._slab = width, min(channels, even_blocks(channels, lanes, max(room, lanes), 1)[0])
        self._pitch = across + self._sizes[1] - 1
        self._kernel = self.panels("kernel", channels * math.prod(self._sizes), columns, width)
        self._data = self.panels("data", math.prod(images) * (down + self._sizes[0] - 1) * self._pitch, channels, lanes)
        self._sums = self.panels("sums", math.prod(self._parts), columns, lanes)
        self._corners, self._places = self.table("corners", patches), self.table("places", patches)
        self._halfway = self.memory("halfway", POINTS**2 * lanes)

        def planes(name: str, count: int, lines: int, columns: int, width: int) -> tuple[Panels, int]:
            """A matrix for each point, and how far apart they are."""
            apart = self.pitch_for(lines * columns)
            return Panels(self.memory(name, count * apart), self.dtype, lines, width), apart

        columns = round_up(columns, width)
        self._factors, self._factors_apart = planes("factors", POINTS**2, self._slab, columns, width)
        if self._is_one_part:
            self._products, self._products_apart = planes("products", POINTS**2, patches, columns, lanes)
            self._patches, self._patches_apart = planes("patches", POINTS**2, patches, round_up(channels, lanes), lanes)
            return
        # The products of one point replace the patches of the point before it.
        widest = max(round_up(channels, lanes), columns)
        self._products, self._products_apart = planes("products", POINTS**2 + 1, patches, widest, lanes)
        self._patches_apart = self._products_apart
        self._patches = self._products._replace(memory=self.at(self._products.memory, self._patches_apart))

    def _each_part(self, rows: list[Stretch]) -> None:
        if len(rows) < len(self.rows):
            whole, part = self.rows[len(rows)], self._parts[len(rows)]
            self.emit.loop(0, whole.length, part, [], lambda first: self._each_part([*rows, whole.part(first, part)]))
            return
        (*data, _), fixed, _ = Footprint.of([*rows, self._channels, *self._taps], self.dot.attributes["slides"])
        self.pack(0, Side.spaced(*data, fixed=fixed), self._channels, self._data, has_gaps=True)
        self.emit.location = self.dot.location
        count = self._tabulate(rows)
        whole_strips = round_up(count, self._height)
        self._corners.repeat_last(count, whole_strips)
        self._transform_data(whole_strips)

        def some_columns(columns: Stretch) -> None:
            if self._is_one_part:
                self._multiply_in_slabs(count, columns)
            else:
                self.emit.loop(0, POINTS**2, 1, [], partial(self._multiply, count, self._channels, columns))
            self._transform_products(count, columns)
            self.finish(Side.spaced(*rows), columns, self._sums)

        if not self._is_one_part:
            return some_columns(self.columns)
        width = self._factors.width
        self.emit.loop(0, self.columns.length, width, [], lambda first: some_columns(self.columns.part(first, width)))

    def _multiply_in_slabs(self, count: Val, columns: Stretch) -> None:
        emit = self.emit
        self._pack_kernel(columns)
        if self._slab < self._channels.most:
            self.fill(self._products.memory, POINTS**2 * self._products_apart, registers.zeros(emit, self.dtype, 1)[0])

        def slab(first: Val) -> None:
            channels = self._channels.part(first, self._slab)
            self._transform_kernel(channels, columns)
            emit.loop(0, POINTS**2, 1, [], partial(self._multiply, count, channels, columns))

        emit.loop(0, self._channels.length, self._slab, [], slab)

    def _pack_kernel(self, columns: Stretch) -> None:
        self.pack(1, Side(self._channels, *self._taps), columns, self._kernel)
        self.emit.location = self.dot.location

    def _tabulate(self, rows: list[Stretch]) -> Val:
        """Note where each patch lies in the data and in the sums, and count them."""
        emit, (*images, down, across) = self.emit, rows

        def image(number: Val, count: Val) -> list[Val]:
            def patch(y: Val, x: Val, count: Val) -> list[Val]:
                self._corners.put(count, (number * (down.most + self._sizes[0] - 1) + y) * self._pitch + x)
                self._places.put(count, (number * down.most + y) * across.most + x)
                return [count + 1]

            def row(y: Val, count: Val) -> list[Val]:
                return emit.loop(0, across.length, self._made[1], [count], partial(patch, y))

            return emit.loop(0, down.length, self._made[0], [count], row)

        return emit.loop(0, images[0].length if images else 1, 1, [emit.constant(0)], image)[0]

    def _both_ways(self, source: Grid, shape: Sequence[int], down: Transform, across: Transform, target: Grid) -> Val:
        """Transform the columns of a grid of vectors and then its rows. Returns the sum of the outcome."""
        emit, lanes = self.emit, self.lanes
        made: list[Val] = []

        def column(x: Val) -> None:
            first, halfway = self.at(source[0], x * source[2]), self.at(self._halfway, x * lanes)
            made[:] = down([self.vector(first, y * source[1]) for y in range(shape[0])])
            for y, value in enumerate(made):
                emit.store(self.at(halfway, y * POINTS * lanes), value)

        def row(y: Val, total: Val) -> list[Val]:
            first, halfway = self.at(target[0], y * target[1]), self.at(self._halfway, y * (POINTS * lanes))
            values = across([self.vector(halfway, x * lanes) for x in range(shape[1])])
            for x, value in enumerate(values):
                emit.store(self.at(first, x * target[2]), value)
            return [total + sum(values[1:], values[0])]

        emit.loop(0, shape[1], 1, [], column)
        return emit.loop(0, len(made), 1, registers.zeros(emit, self.dtype, 1), row)[0]

    def _taps_at(self, channel: Val, column: Val) -> Grid:
        """In the order in which they meet the data."""
        (high, wide), (is_upended, is_mirrored), width = self._sizes, self._flips, self._kernel.width
        first = channel * (high * wide) + (is_upended * (high - 1) * wide + is_mirrored * (wide - 1))
        return self._kernel.at(first, column), (-1) ** is_upended * wide * width, (-1) ** is_mirrored * width

    def _transform_kernel(self, channels: Stretch, columns: Stretch) -> None:
        emit, apart, width = self.emit, self._factors_apart, self._factors.width

        def one(channel: Val, column: Val) -> None:
            source = self._taps_at(channels.start + channel, column)
            target = self._factors.at(channel, column), POINTS * apart, apart
            self._both_ways(source, self._sizes, transforms.of_taps, transforms.of_taps, target)

        def panel(first: Val) -> None:
            def line(channel: Val) -> None:
                emit.loop(first, first + width, self.lanes, [], partial(one, channel))

            emit.loop(0, channels.length, 1, [], line)

        emit.loop(0, columns.length, width, [], panel)

    def _transform_data(self, count: Val) -> None:
        emit, lanes = self.emit, self.lanes

        def one(channel: Val, patch: Val) -> None:
            source = self._data.at(self._corners.get(patch), channel), self._pitch * lanes, lanes
            target = self._patches.at(patch, channel), POINTS * self._patches_apart, self._patches_apart
            self._both_ways(source, (POINTS, POINTS), transforms.of_data, transforms.of_data, target)

        emit.loop(0, self._channels.length, lanes, [], lambda at: emit.loop(0, count, 1, [], partial(one, at)))

    def _multiply(self, count: Val, channels: Stretch, columns: Stretch, point: Val) -> None:
        emit, lanes, depth, width = self.emit, self.lanes, channels.length, self._factors.width
        patches, products = (
            planes._replace(memory=self.at(planes.memory, point * apart))
            for planes, apart in ((self._patches, self._patches_apart), (self._products, self._products_apart))
        )

        def register_tile(column: Val, patch: Val) -> None:
            panel, strip = self._factors.at(0, column, point * self._factors_apart), patches.at(patch, channels.start)
            corner, tile = products.at(patch, column), itertools.product(range(self._height), range(self._vectors))
            places = [self.at(corner, (vector * products.lines + row) * lanes) for row, vector in tile]

            def steps(count: int | Val, unroll: int, first: int | Val, *sums: Val) -> Sequence[Val]:
                left, right = self.at(strip, first * patches.lines), self.at(panel, first * width)
                return registers.accumulate(
                    sums,
                    self._vectors,
                    count,
                    lambda step, row: self.scalar(self.at(left, step), row * lanes),
                    lambda step, number: self.vector(self.at(right, step * width), number * lanes),
                    unroll,
                )

            sums: Sequence[Val] = registers.zeros(emit, self.dtype, self._height * self._vectors)
            if self._slab < self._channels.most:
                sums = list(map(self.vector, places))
            sums = emit.loop(0, depth - depth % lanes, lanes, sums, partial(steps, lanes, 2))
            if self._channels.most % lanes:
                sums = steps(depth % lanes, 1, depth - depth % lanes, *sums)
            for place, value in zip(places, sums):
                emit.store(place, value)

        def one_panel(column: Val) -> None:
            emit.loop(0, count, self._height, [], partial(register_tile, column))

        emit.loop(0, columns.length, width, [], one_panel)

    def _transform_products(self, count: Val, columns: Stretch) -> None:
        emit, lanes = self.emit, self.lanes
        down, across = (partial(transforms.to_results, count=made) for made in self._made)

        def one(column: Val, patch: Val) -> None:
            source = self._products.at(patch, column), POINTS * self._products_apart, self._products_apart
            target = self._sums.at(self._places.get(patch), column), self._parts[-1] * lanes, lanes
            total = self._both_ways(source, (POINTS, POINTS), down, across, target)
            emit.branch(
                emit.any((total - total).ne(0)), lambda: self._directly(self._corners.get(patch), column, target)
            )

        emit.loop(0, columns.length, lanes, [], lambda at: emit.loop(0, count, 1, [], partial(one, at)))

    def _directly(self, corner: Val, column: Val, target: Grid) -> None:
        emit, lanes, (high, wide) = self.emit, self.lanes, self._sizes

        def row(y: Val) -> None:
            def channel(number: Val, *sums: Val) -> list[Val]:
                taps, down, across = self._taps_at(number, column)

                def tap(at: Val, *sums: Val) -> list[Val]:
                    i, j = at / wide, at % wide
                    data = self._data.at(corner + (y + i) * self._pitch + j, number)
                    factor = self.vector(taps, i * down + j * across)
                    return [emit.fma(self.scalar(data, x * lanes), factor, total) for x, total in enumerate(sums)]

                return emit.loop(0, high * wide, 1, sums, tap)

            for x, value in enumerate(
                emit.loop(0, self._channels.length, 1, registers.zeros(emit, self.dtype, self._made[1]), channel)
            ):
                emit.store(self.at(target[0], y * target[1] + x * target[2]), value)

        emit.loop(0, self._made[0], 1, [], row)

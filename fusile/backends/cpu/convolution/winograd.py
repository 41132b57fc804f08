"""Winograd's method for windows that slide along two axes, a part of the tile at a time so that it stays in cache.

The images are cut into patches that overlap. Transformed, they are multiplied by the transformed kernel in one matrix
product for each point. Under a stride, each phase of the patch and of the kernel counts as further channels. A patch
whose results are not all finite is done again by the direct method, so infinities and NaNs stay in their windows.

A tile of several parts transforms its kernel once, beforehand. A tile of one part reads each transformed factor only
once, so it makes them as it goes, a piece that fits in cache at a time.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from fusile.backends.cpu import registers
from fusile.backends.cpu.convolution import transforms
from fusile.backends.cpu.convolution.operands import Footprint
from fusile.backends.cpu.convolution.sides import Side, Stretch
from fusile.backends.cpu.convolution.tile import Panels, Tile, round_up
from fusile.backends.cpu.emit import Val
from fusile.passes.tiling.cpu.direct import even_blocks, register_tile

Transform = Callable[[Sequence[Val]], list[Val]]
Grid = tuple[Val, int, int]
"""Vectors in memory: the first, and how many elements apart they are down and across."""


class WinogradTile(Tile):
    """Its rows are images (if there are several), then places down and across. Its steps are channels, then taps."""

    def lower(self) -> None:
        self._channels, *self._taps = (Stretch.of(op, 0, self.scope) for op in self.summed)
        self._parts: tuple[int, ...] = self.dot.attributes["parts"]
        self._sides: tuple[int, ...] = self.dot.attributes["points"]
        ratios = self.dot.attributes["slides"][2::3]
        self._flips, self._strides = [int(ratio < 0) for ratio in ratios], [abs(ratio) for ratio in ratios]
        self._sizes = [taps.most for taps in self._taps]
        self._made = [side + 1 - math.ceil(n / s) for side, n, s in zip(self._sides, self._sizes, self._strides)]
        self._points, self._phases = math.prod(self._sides), math.prod(self._strides)
        self._is_one_part = all(part >= whole.most for part, whole in zip(self._parts, self.rows))
        self._allot()
        if not self._is_one_part:
            self._pack_kernel(self.columns)
            self._transform_kernel(self._channels, self.columns)
        self._each_part([])

    def _allot(self) -> None:
        lanes, channels, columns = self.lanes, self._channels.most, self.columns.most
        points, phases, images = self._points, self._phases, math.prod(self._parts[:-2])
        patches = math.prod(self._parts) // math.prod(self._made)
        self._height, self._vectors = register_tile(self.emit.target, self.dtype, patches, columns)
        patches, width = round_up(patches, self._height), self._vectors * lanes
        self._slab = channels
        if self._is_one_part:
            room = self.emit.target.l2_bytes // 4 // (points * phases * width * self.dtype.itemsize)
            columns, self._slab = width, min(channels, even_blocks(channels, lanes, max(room, lanes), 1)[0])
        axes = zip(self._parts[-2:], self._sides, self._made, self._strides)
        self._high, self._pitch = ((part + side - made) * stride for part, side, made, stride in axes)
        self._kernel = self.panels("kernel", channels * math.prod(self._sizes), columns, width)
        self._data = self.panels("data", images * self._high * self._pitch, channels, lanes)
        self._sums = self.panels("sums", math.prod(self._parts), columns, lanes)
        self._corners, self._places = self.table("corners", patches), self.table("places", patches)
        self._halfway = self.memory("halfway", points * lanes)

        def planes(name: str, count: int, lines: int, columns: int, width: int) -> tuple[Panels, int]:
            """A matrix for each point, and how far apart they are."""
            apart = self.pitch_for(lines * columns)
            return Panels(self.memory(name, count * apart), self.dtype, lines, width), apart

        columns, depth = round_up(columns, width), phases * round_up(channels, lanes)
        self._factors, self._factors_apart = planes("factors", points, phases * self._slab, columns, width)
        if self._is_one_part:
            self._products, self._products_apart = planes("products", points, patches, columns, lanes)
            self._patches, self._patches_apart = planes("patches", points, patches, depth, lanes)
            return
        # The products of one point replace the patches of the point before it.
        self._products, self._products_apart = planes("products", points + 1, patches, max(depth, columns), lanes)
        self._patches_apart = self._products_apart
        self._patches = self._products._replace(memory=self.at(self._products.memory, self._patches_apart))

    def _each_part(self, rows: list[Stretch]) -> None:
        if len(rows) < len(self.rows):
            whole, part = self.rows[len(rows)], self._parts[len(rows)]
            self.emit.loop(0, whole.length, part, [], lambda first: self._each_part([*rows, whole.part(first, part)]))
            return
        stretches, fixed, follows = Footprint.of([*rows, self._channels, *self._taps], self.dot.attributes["slides"])
        named = {stretch.name: stretch for stretch in stretches}
        data = [named[follows[row.name][0] if row.name in follows else row.name] for row in rows]
        lines = Side(*data, pitches=[self._high * self._pitch, self._pitch, 1][-len(rows) :], fixed=fixed)
        self.pack(0, lines, self._channels, self._data, has_gaps=True)
        self.emit.location = self.dot.location
        count = self._tabulate(rows)
        whole_strips = round_up(count, self._height)
        self._corners.repeat_last(count, whole_strips)
        self._transform_data(whole_strips)

        def some_columns(columns: Stretch) -> None:
            if self._is_one_part:
                self._multiply_in_slabs(count, columns)
            else:
                self.emit.loop(0, self._points, 1, [], partial(self._multiply, count, self._channels, columns))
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
            self.fill(
                self._products.memory, self._points * self._products_apart, registers.zeros(emit, self.dtype, 1)[0]
            )

        def slab(first: Val) -> None:
            channels = self._channels.part(first, self._slab)
            self._transform_kernel(channels, columns)
            emit.loop(0, self._points, 1, [], partial(self._multiply, count, channels, columns))

        emit.loop(0, self._channels.length, self._slab, [], slab)

    def _pack_kernel(self, columns: Stretch) -> None:
        self.pack(1, Side(self._channels, *self._taps), columns, self._kernel)
        self.emit.location = self.dot.location

    def _tabulate(self, rows: list[Stretch]) -> Val:
        """Note where each patch lies in the data and in the sums, and count them."""
        emit, (*images, down, across) = self.emit, rows

        def image(number: Val, count: Val) -> list[Val]:
            def patch(y: Val, x: Val, count: Val) -> list[Val]:
                self._corners.put(
                    count, (number * self._high + y * self._strides[0]) * self._pitch + x * self._strides[1]
                )
                self._places.put(count, (number * down.most + y) * across.most + x)
                return [count + 1]

            def row(y: Val, count: Val) -> list[Val]:
                return emit.loop(0, across.length, self._made[1], [count], partial(patch, y))

            return emit.loop(0, down.length, self._made[0], [count], row)

        return emit.loop(0, images[0].length if images else 1, 1, [emit.constant(0)], image)[0]

    def _both_ways(self, source: Grid, shape: Sequence[int], down: Transform, across: Transform, target: Grid) -> Val:
        """Transform the columns of a grid of vectors and then its rows. Returns the sum of the outcome."""
        emit, lanes, line = self.emit, self.lanes, self._sides[1] * self.lanes
        made: list[Val] = []

        def column(x: Val) -> None:
            first, halfway = self.at(source[0], x * source[2]), self.at(self._halfway, x * lanes)
            made[:] = down([self.vector(first, y * source[1]) for y in range(shape[0])])
            for y, value in enumerate(made):
                emit.store(self.at(halfway, y * line), value)

        def row(y: Val, total: Val) -> list[Val]:
            first, halfway = self.at(target[0], y * target[1]), self.at(self._halfway, y * line)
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
        emit, apart, width, (tall, wide) = self.emit, self._factors_apart, self._factors.width, self._strides
        ways = [partial(transforms.of_taps, points=side) for side in self._sides]

        def one(channel: Val, column: Val) -> None:
            first, down, across = self._taps_at(channels.start + channel, column)
            for phase, (y, x) in enumerate(itertools.product(range(tall), range(wide))):
                source = self.at(first, y * down + x * across), tall * down, wide * across
                shape = len(range(y, self._sizes[0], tall)), len(range(x, self._sizes[1], wide))
                target = self._factors.at(channel + phase * self._slab, column), self._sides[1] * apart, apart
                self._both_ways(source, shape, ways[0], ways[1], target)

        def panel(first: Val) -> None:
            def line(channel: Val) -> None:
                emit.loop(first, first + width, self.lanes, [], partial(one, channel))

            emit.loop(0, channels.length, 1, [], line)

        emit.loop(0, columns.length, width, [], panel)

    def _transform_data(self, count: Val) -> None:
        emit, lanes, apart, (tall, wide) = self.emit, self.lanes, self._patches_apart, self._strides

        def some_channels(channel: Val, y: int | Val, x: int | Val) -> None:
            def one(patch: Val) -> None:
                corner = self._data.at(self._corners.get(patch) + (y * self._pitch + x), channel)
                source = corner, tall * self._pitch * lanes, wide * lanes
                target = self._patches.at(patch, channel + self._first_channel(y, x)), self._sides[1] * apart, apart
                self._both_ways(source, self._sides, transforms.of_data, transforms.of_data, target)

            emit.loop(0, count, 1, [], one)

        emit.loop(
            0, self._channels.length, lanes, [], lambda at: self._each_phase(self._strides, partial(some_channels, at))
        )

    def _first_channel(self, y: int | Val, x: int | Val) -> int | Val:
        """Of a phase, among the columns of the patches."""
        return (y * self._strides[1] + x) * round_up(self._channels.most, self.lanes)

    def _each_phase(self, counts: Sequence[int | Val], body: Callable[..., Any], *sums: Val) -> Sequence[Val]:
        if self._phases == 1:
            return body(0, 0, *sums) or ()
        loop = self.emit.loop
        return loop(0, counts[0], 1, sums, lambda y, *sums: loop(0, counts[1], 1, sums, partial(body, y)))

    def _multiply(self, count: Val, channels: Stretch, columns: Stretch, point: Val) -> None:
        emit, lanes, depth, width = self.emit, self.lanes, channels.length, self._factors.width
        patches, products = (
            planes._replace(memory=self.at(planes.memory, point * apart))
            for planes, apart in ((self._patches, self._patches_apart), (self._products, self._products_apart))
        )
        # A phase that is a tap short has no factor at the last point of that axis.
        axes = zip((point / self._sides[1], point % self._sides[1]), self._sides, self._sizes, self._strides)
        counts = [emit.select(at.eq(side - 1), emit.constant(n % s), s) if n % s else s for at, side, n, s in axes]

        def register_tile(column: Val, patch: Val) -> None:
            panel, strip = self._factors.at(0, column, point * self._factors_apart), patches.at(patch, channels.start)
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
            source = self._products.at(patch, column), self._sides[1] * self._products_apart, self._products_apart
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

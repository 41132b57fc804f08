"""What the tiles of Winograd's method share: images that are cut into patches, which overlap, and their transforms.

Under a stride, each phase of a patch counts as further channels.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

from fusile.backends.cpu import registers
from fusile.backends.cpu.convolution import transforms
from fusile.backends.cpu.convolution.operands import Footprint
from fusile.backends.cpu.convolution.sides import Side, Stretch
from fusile.backends.cpu.convolution.tile import Panels, Tile, round_up
from fusile.backends.cpu.emit import Val

Transform = Callable[[Sequence[Val]], list[Val]]
Grid = tuple[Val, int, int]
"""Vectors in memory: the first, and how many elements apart they are down and across."""


class Planes(NamedTuple):
    """A matrix for each point."""

    first: Panels
    apart: int

    def of(self, point: int | Val) -> Panels:
        memory = self.first.memory
        return self.first._replace(memory=memory.emit.address(memory, point * self.apart, self.first.dtype))


class PatchTile(Tile):
    """It takes a part at a time: some images, if there are several, and some of their places down and across."""

    def _measure(self, channels: Stretch, taps: Sequence[Stretch], parts: Sequence[int]) -> None:
        self._channels, self._taps, self._parts = channels, taps, parts
        self._sides: tuple[int, ...] = self.dot.attributes["points"]
        self._strides = [abs(ratio) for ratio in self.dot.attributes["slides"][2::3]]
        self._sizes = [stretch.most for stretch in taps]
        self._made = [side + 1 - math.ceil(n / s) for side, n, s in zip(self._sides, self._sizes, self._strides)]
        self._points, self._phases = math.prod(self._sides), math.prod(self._strides)
        self._count, self._depth = (
            math.prod(parts) // math.prod(self._made),
            self._phases * round_up(channels.most, self.lanes),
        )
        axes = zip(parts[-2:], self._sides, self._made, self._strides)
        self._high, self._pitch = ((part + side - made) * stride for part, side, made, stride in axes)
        self._data = self.panels("data", math.prod(parts[:-2]) * self._high * self._pitch, channels.most, self.lanes)
        self._halfway = self.memory("halfway", self._points * self.lanes)

    def _allot_tables(self, patches: int) -> None:
        self._corners, self._places = self.table("corners", patches), self.table("places", patches)

    def _planes(self, name: str, lines: int, columns: int, width: int, spare: int = 0) -> Planes:
        apart = self.pitch_for(lines * columns)
        return Planes(Panels(self.memory(name, (self._points + spare) * apart), self.dtype, lines, width), apart)

    def _grid(self, planes: Planes, line: int | Val, column: int | Val) -> Grid:
        """One vector at every point."""
        return planes.first.at(line, column), self._sides[1] * planes.apart, planes.apart

    def _pack_data(self, part: Sequence[Stretch], loops: Sequence[Stretch]) -> None:
        """`loops` are those that the op's slides count."""
        stretches, fixed, follows = Footprint.of(loops, self.dot.attributes["slides"])
        named = {stretch.name: stretch for stretch in stretches}
        data = [named[follows[x.name][0] if x.name in follows else x.name] for x in part]
        lines = Side(*data, pitches=[self._high * self._pitch, self._pitch, 1][-len(part) :], fixed=fixed)
        self.pack(0, lines, self._channels, self._data, has_gaps=True)
        self.emit.location = self.dot.location

    def _tabulate(self, rows: Sequence[Stretch]) -> Val:
        """Note where each patch lies in the data and among the places, and count them."""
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

    def _transform_data(self, count: Val, patches: Planes) -> None:
        emit, lanes, (tall, wide) = self.emit, self.lanes, self._strides

        def some_channels(channel: Val, y: int | Val, x: int | Val) -> None:
            def one(patch: Val) -> None:
                corner = self._data.at(self._corners.get(patch) + (y * self._pitch + x), channel)
                source = corner, tall * self._pitch * lanes, wide * lanes
                target = self._grid(patches, patch, channel + self._first_channel(y, x))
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

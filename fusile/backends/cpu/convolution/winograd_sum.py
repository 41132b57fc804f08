"""Winograd's method for the gradient of a kernel, whose results are the taps and whose sum runs over the places.

The cotangent is cut into squares, each of which is the kernel of one patch of the data. The transform of the results is
linear, so the products of all patches are added up first, in one matrix product for each point. If a result is not
finite, the tile is done again by the direct method.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial

from fusile.backends.cpu import registers
from fusile.backends.cpu.convolution import transforms
from fusile.backends.cpu.convolution.patches import PatchTile
from fusile.backends.cpu.convolution.sides import Side, Stretch
from fusile.backends.cpu.convolution.tile import Panels, round_up
from fusile.backends.cpu.emit import Emitter, Val
from fusile.backends.cpu.indices import smaller
from fusile.dialects.types import BOOL
from fusile.passes.tiling.cpu.direct import register_tile


class WinogradSumTile(PatchTile):
    """Its rows are channels, then taps. Its steps are the images and places, and a slab of those is a part."""

    def lower(self) -> None:
        emit, (channels, *taps) = self.emit, self.rows
        self._measure(channels, taps, [op.attributes["block"] for op in self.summed])
        self._allot()
        zero = registers.zeros(emit, self.dtype, 1)[0]

        def attempt(is_direct: Val, _: Val) -> list[Val]:
            self.each_slab(partial(self._add, is_direct))
            is_spoilt = emit.branch(is_direct, lambda: [no], lambda: [self._transform_products()], [no])[0]
            emit.branch(is_spoilt, lambda: self.fill(self._sums.memory, self._sums_size, zero))
            return [is_spoilt, is_spoilt]

        # As a loop, so that the code that computes the operands is there once.
        no = emit.constant(False, BOOL)
        emit.repeat([no, emit.constant(True, BOOL)], lambda _, is_due: is_due, attempt)
        self.finish(Side(*self.rows, pitches=self._pitches), self.columns, self._sums)

    def _allot(self) -> None:
        lanes, columns = self.lanes, self.columns.most
        self._height, self._vectors = register_tile(self.emit.target, self.dtype, self._depth, columns)
        width = self._vectors * lanes
        # Every phase makes as many results as the longest.
        self._results = [side + 1 - made for side, made in zip(self._sides, self._made)]
        high, wide = (count * stride for count, stride in zip(self._results, self._strides))
        self._pitches = high * wide, wide, 1
        self._sums = self.panels("sums", self._channels.most * high * wide, columns, lanes)
        self._sums_size = self._sums.lines * round_up(columns, lanes)
        self._squares = self.panels("squares", math.prod(self._parts), columns, width)
        self._allot_tables(self._count)
        self._patches = self._planes("patches", self._count, self._depth, lanes)
        self._factors = self._planes("factors", self._count, round_up(columns, width), width)
        self._products = self._planes("products", round_up(self._depth, self._height), round_up(columns, width), width)

    def _add(self, is_direct: Val, k: Side, is_first: Val) -> None:
        emit, part = self.emit, k.stretches

        def pack() -> None:
            self.pack(1, Side.spaced(*part), self.columns, self._squares, has_gaps=True)
            self._pack_data(part, [*self.rows, *part])

        def by_points() -> None:
            count = self._tabulate(part)
            self._transform_data(count, self._patches)
            self._transform_squares(count)
            emit.loop(0, self._points, 1, [], partial(self._multiply, count, is_first))

        emit.branch(emit.constant(0) < k.end, pack)
        emit.branch(is_direct, lambda: self._add_directly(part), by_points)

    def _transform_squares(self, count: Val) -> None:
        emit, width = self.emit, self._squares.width
        down, across = (partial(transforms.of_taps, points=side) for side in self._sides)

        def one(column: Val, patch: Val) -> None:
            source = self._squares.at(self._places.get(patch), column), self._parts[-1] * width, width
            self._both_ways(source, self._made, down, across, self._grid(self._factors, patch, column))

        stop = round_up(self.columns.length, width)
        emit.loop(0, stop, self.lanes, [], lambda at: emit.loop(0, count, 1, [], partial(one, at)))

    def _multiply(self, count: Val, is_first: Val, point: Val) -> None:
        """In a function of its own, or LLVM spills sums to keep the transforms' constants in registers."""
        matrices = [planes.of(point) for planes in (self._patches, self._factors, self._products)]
        shape = self._depth, self._height, self._vectors, *(matrix.lines for matrix in matrices)
        name, columns = "fusile.add_products." + "x".join(map(str, shape)), self.emit.constant(0) + self.columns.length
        arguments = [count, columns, is_first, *(matrix.memory for matrix in matrices)]
        if not self.emit.defines(name):
            inner = Emitter(self.emit.module, self.emit.target, name, [(x.dtype, 1) for x in arguments], private=True)
            left, right, sums = (matrix._replace(memory=at) for matrix, at in zip(matrices, inner.parameters[3:]))
            _add_products(left, right, sums, self._depth, self._height, *inner.parameters[:3])
            inner.finish()
        self.emit.call(name, arguments)

    def _transform_products(self) -> Val:
        """Returns whether any result is not finite."""
        emit, lanes, (tall, wide) = self.emit, self.lanes, self._strides
        down, across = (partial(transforms.to_results, count=count) for count in self._results)

        def phase(column: Val, y: int | Val, x: int | Val, total: Val) -> list[Val]:
            def one(channel: Val, total: Val) -> list[Val]:
                source = self._grid(self._products, channel + self._first_channel(y, x), column)
                first = self._sums.at(channel * self._pitches[0] + (y * self._pitches[1] + x), column)
                target = first, tall * self._pitches[1] * lanes, wide * lanes
                made = self._both_ways(source, self._sides, down, across, target)
                return [total + (made - made)]

            return emit.loop(0, self._channels.length, 1, [total], one)

        def some_columns(column: Val, total: Val) -> Sequence[Val]:
            return self._each_phase(self._strides, partial(phase, column), total)

        (total,) = emit.loop(0, self.columns.length, lanes, registers.zeros(emit, self.dtype, 1), some_columns)
        return emit.any(total.ne(0))

    def _add_directly(self, part: Sequence[Stretch]) -> None:
        emit, lanes, (*images, down, across) = self.emit, self.lanes, part

        def taps_across(column: Val, channel: Val, tap: Val) -> None:
            def line(number: Val, *sums: Val) -> list[Val]:
                image, y = number / down.length, number % down.length
                data = self._data.at((image * self._high + y * self._strides[0] + tap) * self._pitch, channel)
                squares = self._squares.at((image * down.most + y) * across.most, column)
                return registers.accumulate(
                    sums,
                    1,
                    across.length,
                    lambda x, at: self.scalar(data, (x * self._strides[1] + at) * lanes),
                    lambda x, _: self.vector(squares, x * self._squares.width),
                )

            first = self._sums.at(channel * self._pitches[0] + tap * self._pitches[1], column)
            places = [self.at(first, at * lanes) for at in range(self._sizes[1])]
            lines = down.length * (images[0].length if images else 1)
            for place, value in zip(places, emit.loop(0, lines, 1, list(map(self.vector, places)), line)):
                emit.store(place, value)

        def some_columns(column: Val) -> None:
            taps = partial(emit.loop, 0, self._sizes[0], 1, ())
            emit.loop(0, self._channels.length, 1, [], lambda channel: taps(partial(taps_across, column, channel)))

        emit.loop(0, self.columns.length, lanes, [], some_columns)


def _add_products(
    left: Panels, right: Panels, sums: Panels, rows: int, height: int, steps: Val, columns: Val, is_first: Val
) -> None:
    """sums += left.T @ right, by register tiles of `height` rows. One that runs past the last row repeats it."""
    emit, dtype, lanes, width = steps.emit, sums.dtype, left.width, right.width

    def load(pointer: Val, offset: Val, count: int) -> Val:
        return emit.load(emit.address(pointer, offset, dtype), dtype, count)

    def some_rows(row: Val) -> None:
        pointers = [left.at(0, smaller(row + number, rows - 1)) for number in range(height)]

        def some_columns(column: Val) -> None:
            panel, corner = right.at(0, column), sums.at(row, column)
            places = [emit.address(corner, at, dtype) for at in range(0, height * width, lanes)]
            tile = registers.accumulate(
                registers.zeros(emit, dtype, len(places)),
                width // lanes,
                steps,
                lambda step, number: load(pointers[number], step * lanes, 1),
                lambda step, number: load(panel, step * width + number * lanes, lanes),
            )
            registers.keep(places, tile, is_first)

        emit.loop(0, columns, width, [], some_columns)

    emit.loop(0, rows, height, [], some_rows)

"""The direct method with vectors along the places, for a convolution with few channels on either side.

No lane waits for a channel, and the sums lie as the result does, so nothing is transposed.
"""

from __future__ import annotations

import itertools
import math
from functools import cache, partial

from fusile.backends.cpu import registers
from fusile.backends.cpu.access import pick
from fusile.backends.cpu.convolution.operands import Footprint
from fusile.backends.cpu.convolution.sides import Side, c_order
from fusile.backends.cpu.convolution.slabs import SlabTile
from fusile.backends.cpu.convolution.tile import round_up
from fusile.backends.cpu.emit import Val
from fusile.passes.tiling.cpu.direct import register_tile


class PlaceTile(SlabTile):
    """Its `columns` are the places. A row of a register tile is one vector of those, and a column is one output."""

    def lower(self) -> None:
        lanes, count = self.lanes, len(self.rows) - self.dot.attributes["outputs"]
        self._lines, self._outputs = self.rows[:count], self.rows[count:]
        places, outputs = self.columns, math.prod(stretch.most for stretch in self._outputs)
        whole = round_up(places.length, lanes)
        pieces = whole // lanes if isinstance(whole, int) else whole / lanes
        self._vectors = Side(*self._lines, places._replace(length=pieces, most=math.ceil(places.most / lanes)))
        self._height, self._width = register_tile(self.emit.target, self.dtype, self._vectors.most, outputs * lanes)
        tall, self._wide = round_up(self._vectors.most, self._height), round_up(outputs, self._width)
        self._apart = self.pitch_for(tall * lanes)
        self._sums = self.memory("sums", self._wide * self._apart)
        self._weights = self.memory("weights", self._wide * self.slab + lanes)
        self._of_vectors, self._of_steps = self.table("vectors", tall), self.table("steps", self.slab)
        self.each_slab(self.add_slab)

        ops, within = self.epilogue(), [pitch * lanes for pitch in self._vectors.pitches[:-1]]
        sums = Side(*self._outputs, *self._lines, places, pitches=[*self._by_output(self._apart), *within, 1])
        finish = partial(self.finish_piece, self.scope.child(), ops)
        sums.joined(ops).each(lanes, True, lambda at, span, spans: finish(self.at(self._sums, at), span, spans))

    def _by_output(self, pitch: int) -> list[int | Val]:
        return [step * pitch for step in c_order([stretch.length for stretch in self._outputs])]

    def prepare(self, k: Side) -> None:
        lanes, name = self.lanes, self.columns.name
        weights = Side(*self._outputs, *k.stretches, pitches=[*self._by_output(self.slab), *k.pitches])
        self.copy(1, weights, self._weights, self._wide * self.slab)

        footprint = Footprint.of([self.columns, *self._lines, *k.stretches], self.dot.attributes["slides"])
        runner, stride = footprint.follows.get(name, (name, 1))
        stretches = sorted(self.operand(0).in_memory_order(footprint.stretches), key=lambda x: x.name == runner)
        side, size, steps = self.lay_out(footprint._replace(stretches=stretches), stride)
        plane = round_up(size // stride, lanes) + lanes
        self._size, data = stride * plane, self.memory("copied" if stride > 1 else "data", stride * plane + lanes)
        self.copy(0, side, data, self._size)
        if stride > 1:
            self._deal(data, stride, plane)

        def entry(offset: Val) -> Val:
            return offset % stride * plane + offset / stride if stride > 1 else offset

        self.tabulate(self._of_vectors, self._vectors.stretches, steps | {name: stride * lanes}, entry)
        self._of_vectors.repeat_last(self._vectors.end, round_up(self._vectors.end, self._height))
        self.tabulate(self._of_steps, k.stretches, steps, entry)

    def _deal(self, data: Val, count: int, plane: int) -> None:
        """Deals the elements in turn to `count` planes, so that places under that stride are side by side."""
        emit, lanes, planes = self.emit, self.lanes, self.memory("data", self._size)

        def deal(at: Val) -> None:
            run = emit.load(self.at(data, at * count), self.dtype, count * lanes)
            for first in range(count):
                emit.store(self.at(planes, at + first * plane), pick(run, range(first, run.lanes, count), lanes))

        emit.loop(0, plane, lanes, [], deal)

    def multiply(self, steps: int | Val, is_first: Val) -> None:
        emit, height, width = self.emit, self._height, self._width
        emit.location, outputs = self.dot.location, math.prod(stretch.length for stretch in self._outputs)
        data = self.memory("data", self._size)

        def some_vectors(row: Val) -> None:
            pointers = [self.at(data, self._of_vectors.get(row + number)) for number in range(height)]

            def some_outputs(column: Val) -> None:
                weights, offset = self.at(self._weights, column * self.slab), cache(self._of_steps.get)
                sums = registers.accumulate(
                    registers.zeros(emit, self.dtype, height * width),
                    width,
                    steps,
                    lambda step, number: self.vector(pointers[number], offset(step)),
                    lambda step, number: self.scalar(self.at(weights, step), number * self.slab),
                )
                corner = self.at(self._sums, column * self._apart + row * self.lanes)
                tile = itertools.product(range(height), range(width))
                registers.keep([self.at(corner, a * self.lanes + b * self._apart) for a, b in tile], sums, is_first)

            emit.loop(0, outputs, width, [], some_outputs)

        emit.loop(0, self._vectors.end, height, [], some_vectors)

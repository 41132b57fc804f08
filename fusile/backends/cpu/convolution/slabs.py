"""What the tiles of the direct method share.

For each slab of the sum, the array under the windows is computed into cache, once for each element. A window's element
lies at an offset for its row plus one for its step, and tables hold both, so any stride and dilation costs the same.
"""

from __future__ import annotations

import math
from abc import abstractmethod
from collections.abc import Callable, Sequence

from fusile.backends.cpu.convolution.operands import Footprint
from fusile.backends.cpu.convolution.sides import Side, Stretch
from fusile.backends.cpu.convolution.tile import Table, Tile, round_up
from fusile.backends.cpu.emit import Val
from fusile.passes.target import CACHE_LINE

_CROWDED = 8 * CACHE_LINE
"""Elements that are a multiple of this many bytes apart compete for a few sets of the cache."""


class SlabTile(Tile):
    @abstractmethod
    def prepare(self, k: Side) -> None:
        """Compute both operands of a slab into cache, and fill the tables."""

    @abstractmethod
    def multiply(self, steps: int | Val, is_first: Val) -> None:
        """Add a slab's products to the sums."""

    @property
    def slab(self) -> int:
        return math.prod(op.attributes["block"] for op in self.summed)

    def add_slab(self, k: Side, is_first: Val) -> None:
        self.emit.branch(self.emit.constant(0) < k.end, lambda: self.prepare(k))
        self.multiply(k.end, is_first)

    def lay_out(self, footprint: Footprint, unit: int = 1) -> tuple[Side, int, dict[str, int]]:
        """Its numbering, with lines a multiple of `unit` apart; its size; and how far a step of each loop goes."""
        pitches = [1]
        for stretch in reversed(footprint.stretches):
            pitch = stretch.most * pitches[0]
            pitch = self.pitch_for(pitch) if pitch * self.dtype.itemsize % _CROWDED == 0 else pitch
            pitches.insert(0, round_up(pitch, unit))
        steps = {stretch.name: pitch for stretch, pitch in zip(footprint.stretches, pitches[1:])}
        steps |= {name: steps[runner] * ratio for name, (runner, ratio) in footprint.follows.items()}
        return Side(*footprint.stretches, pitches=pitches[1:], fixed=footprint.fixed), pitches[0], steps

    def tabulate(
        self, table: Table, loops: Sequence[Stretch], steps: dict[str, int], entry: Callable[[Val], Val] = lambda at: at
    ) -> None:
        emit = self.emit

        def nested(depth: int, offset: Val, number: Val) -> list[Val]:
            if depth == len(loops):
                table.put(number, entry(offset))
                return [number + 1]
            length, step = loops[depth].length, steps[loops[depth].name]
            first = offset if step > 0 else offset - (length - 1) * step
            return emit.loop(0, length, 1, [number], lambda at, number: nested(depth + 1, first + at * step, number))

        nested(0, emit.constant(0), emit.constant(0))

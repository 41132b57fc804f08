"""Bitonic networks over a few vectors. The counts of vectors and of lanes are powers of two, from 2 up."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from fusile.backends.cpu.emit import Val
from fusile.backends.cpu.math.floats import at_least, at_most


def sort_vectors(vectors: Sequence[Val]) -> list[Val]:
    network = _Network(vectors)
    # Any element may start on any wire, so the bits that are compared most go where that needs no shuffle.
    network.bits = network.bits[-network.lane_bits :] + network.bits[: -network.lane_bits]
    for top in range(len(network.bits)):
        network.compare(top, mirrored=True)
        for bit in reversed(range(top)):
            network.compare(bit)
    return network.in_order()


def merge_vectors(first: Sequence[Val], second: Sequence[Val]) -> list[Val]:
    """Two sorted runs of one length, as one."""
    network = _Network([*first, *second])
    top = len(network.bits) - 1
    network.compare(top, mirrored=True)
    for bit in reversed(range(top)):
        network.compare(bit, spare=top - 1)
    return network.in_order()


class _Network:
    """Each bit of a wire's number is a bit of its lane or of its vector. Only across vectors can wires be compared."""

    def __init__(self, vectors: Sequence[Val]) -> None:
        self._vectors, self._emit, self._lanes = list(vectors), vectors[0].emit, vectors[0].lanes
        self.lane_bits = self._lanes.bit_length() - 1
        self.bits = list(range((self._lanes * len(vectors)).bit_length() - 1))
        """The wire's bit at each place: those of the lane, and then those of the vector."""

    def compare(self, bit: int, mirrored: bool = False, spare: int | None = None) -> None:
        """Order each pair of wires that differ in `bit`, and if `mirrored` in all lower bits too.

        If `bit` is a lane's, it first trades with the place `spare`. A mirrored half stays so, as it is still bitonic.
        """
        if (place := self.bits.index(bit)) < self.lane_bits:
            spare = spare or self.bits.index(max(self.bits[self.lane_bits :]))
            self._trade(place, spare)
            place = spare
        flips = sum(1 << at for at, other in enumerate(self.bits) if mirrored and other < bit)
        before = list(self._vectors)
        for i, j in self._pairs(place):
            x, y = before[i], before[j ^ flips // self._lanes]
            if flips % self._lanes:
                y = self._emit.shuffle(y, y, [lane ^ flips % self._lanes for lane in range(self._lanes)])
            self._vectors[i], self._vectors[j] = at_most(x, y), at_least(y, x)

    def in_order(self) -> list[Val]:
        while wrong := [at for at in range(self.lane_bits) if self.bits[at] != at]:
            bit = min(self.bits[self.lane_bits :])
            self._trade(bit if bit < self.lane_bits else wrong[0], self.bits.index(bit))
        high = self.bits[self.lane_bits :]

        def first_wire(number: int) -> int:
            return sum(1 << bit for at, bit in enumerate(high) if number >> at & 1)

        return [self._vectors[number] for number in sorted(range(len(self._vectors)), key=first_wire)]

    def _trade(self, lane_place: int, place: int) -> None:
        step, lanes = 1 << lane_place, self._lanes
        low = [lanes + lane - step if lane & step else lane for lane in range(lanes)]
        for i, j in self._pairs(place):
            x, y = self._vectors[i], self._vectors[j]
            self._vectors[i] = self._emit.shuffle(x, y, low)
            self._vectors[j] = self._emit.shuffle(x, y, [pick + step for pick in low])
        self.bits[lane_place], self.bits[place] = self.bits[place], self.bits[lane_place]

    def _pairs(self, place: int) -> Iterator[tuple[int, int]]:
        step = 1 << (place - self.lane_bits)
        return ((i, i + step) for i in range(len(self._vectors)) if not i & step)

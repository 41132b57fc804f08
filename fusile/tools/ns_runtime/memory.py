"""Where each array lies in the one block of memory that is a model."""

from __future__ import annotations

import math

import numpy as np

import fusile as fs
from fusile.importers.ns.entries import Entries
from fusile.passes.target import CACHE_LINE

_HEADER_BYTES = 128
"""The size of `%Model`."""


class Memory:
    """A place is a distance in bytes from the start of the block. Each array starts a cache line."""

    def __init__(self, entries: Entries) -> None:
        self.bytes = _HEADER_BYTES
        self.weights = [self._place(spec) for spec in entries.weights]
        self.alive = self._place(entries.alive) if entries.alive else self.bytes
        self.state = [self._place(spec) for spec in entries.state]

        alive = np.arange(entries.capacity) < entries.initial_experts
        state = [np.zeros(_shape(spec), spec.dtype) for spec in entries.state]
        blanks = [np.broadcast_to(np.float32(0), _shape(spec)) for spec in entries.weights]
        entries.reset(blanks, alive if entries.alive else None, state)
        arrays = zip([self.alive, *self.state], [alive, *state])
        self.initial = {place: array.tobytes() for place, array in arrays if array.any()}
        """By place, what a new model holds besides its weights and zeros."""

    def _place(self, spec: fs.Spec) -> int:
        place, length = self.bytes, math.prod(_shape(spec)) * spec.dtype.itemsize
        self.bytes += -(-length // CACHE_LINE) * CACHE_LINE
        return place


def _shape(spec: fs.Spec) -> tuple[int, ...]:
    """No array that a model keeps has a symbolic size."""
    return tuple(map(int, spec.shape))

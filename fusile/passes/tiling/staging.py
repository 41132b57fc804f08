"""Writes a kernel whose programs first transpose their share of some inputs into scratch memory."""

from __future__ import annotations

import contextlib
from dataclasses import replace

from fusile.dialects.sizes import ceil_divide, substitute, symbol
from fusile.passes.target import CACHE_LINE
from fusile.passes.tiling.schedule import Staging
from fusile.passes.tiling.writer import KernelWriter

_LINE = CACHE_LINE // 4
"""Elements that fill at least a cache line."""


class StagingWriter(KernelWriter):
    def _program(self) -> None:
        staging = self.schedule.staging
        assert staging is not None
        self._nested(self.schedule.grid[: staging.depth], self._nest.stores, [], lambda: self._stage(staging))

    def _stage(self, staging: Staging) -> None:
        schedule, op, (row, column) = self.schedule, self.builder.op, (staging.row, staging.column)
        height, width = (schedule.chunks.get(name, self._extents[name]) for name in (row, column))
        # A line more than the tile is wide, so that its rows fall in different sets of the cache.
        pitch = (ceil_divide(width, _LINE) + 1) * _LINE
        offset = (symbol(row) - self._starts.get(row, 0)) * pitch + symbol(column) - self._starts.get(column, 0)
        tiles = {load: op("scratch", dtype=load.dtype, length=height * pitch) for load in staging.loads}
        self.schedule = replace(schedule, blocks={row: staging.side, column: staging.side})
        with contextlib.ExitStack() as stack:
            for name in (column, row):
                stack.enter_context(self._loop(name, self._starts.get(name, 0), schedule.chunks.get(name), []))
            for load, tile in tiles.items():
                op("store", tile, self._make(load), *self._named(offset), offset=offset, guards=())
                later = substitute(load.expressions[0], {column: symbol(column) + staging.side})
                op("prefetch", self._buffers[load.detail], *self._named(later), offset=later)
        self.schedule = schedule
        self._kept |= {load: (tile, offset) for load, tile in tiles.items()}
        self._nested(schedule.grid[staging.depth :], self._nest.stores, [], self._statements)

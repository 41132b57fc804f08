"""The schedules that autotuning tries beside a CPU's default: other tiles for a product, other blocks for a loop."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace

from fusile.passes.target import CpuTarget
from fusile.passes.tiling.cpu.loops import MOST_LANES
from fusile.passes.tiling.nest import Nest
from fusile.passes.tiling.schedule import Schedule


@dataclass(frozen=True)
class Variation:
    """Factors. Tiles follow from the description of the machine, so another description gives other tiles."""

    caches: float = 1
    cores: float = 1
    vectors: float = 1
    """For the block that lies across the vector lanes."""
    chunk: float = 1
    """For how much of the outermost shared loop a program covers."""

    def apply(self, choose: Callable[[Nest, CpuTarget], Schedule], nest: Nest, target: CpuTarget) -> Schedule:
        l1_bytes, l2_bytes = int(target.l1_bytes * self.caches), int(target.l2_bytes * self.caches)
        cores = max(int(target.cores * self.cores), 1)
        schedule = choose(nest, replace(target, l1_bytes=l1_bytes, l2_bytes=l2_bytes, cores=cores))
        if not schedule.staging and not schedule.is_dot:
            self._resize(schedule)
        return schedule

    def _resize(self, schedule: Schedule) -> None:
        blocks, chunks = schedule.blocks, schedule.chunks
        # Any other block is the side of a transposition in registers, which must match the vectors.
        if blocks.keys() <= schedule.simd:
            for name in schedule.simd - schedule.flat:
                blocks[name] = max(2, min(int(blocks[name] * self.vectors), MOST_LANES))
        for name in schedule.grid:
            if isinstance(chunk := chunks[name], int):
                block, wanted = blocks.get(name, 1), chunk * (self.chunk if name == schedule.grid[0] else 1)
                chunks[name] = max(-(-int(wanted) // block), 1) * block


VARIATIONS = {
    "smaller tiles": Variation(caches=0.5, vectors=0.5),
    "larger tiles": Variation(caches=2, vectors=2),
    "much larger tiles": Variation(caches=4, vectors=2, chunk=8),
    "more programs": Variation(cores=4, chunk=0.25),
    "fewer programs": Variation(caches=1.5, cores=0.5, chunk=8),
}

"""A GPU's schedules: the grid, the blocks and the vector lanes of each kind of kernel."""

from __future__ import annotations

from fusile.passes.target import GpuTarget
from fusile.passes.tiling.gpu.contraction import schedule_contraction
from fusile.passes.tiling.gpu.loops import schedule_loops
from fusile.passes.tiling.nest import Nest
from fusile.passes.tiling.schedule import Schedule


def schedule_kernel(nest: Nest, target: GpuTarget) -> Schedule:
    return schedule_contraction(nest, target) or schedule_loops(nest, target)

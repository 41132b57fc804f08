"""A CPU's schedules: the grid, the blocks and the vector lanes of each kind of kernel."""

from __future__ import annotations

from fusile.passes.target import CpuTarget
from fusile.passes.tiling.cpu.contraction import schedule_contraction
from fusile.passes.tiling.cpu.direct import schedule_direct
from fusile.passes.tiling.cpu.loops import schedule_loops
from fusile.passes.tiling.cpu.winograd import schedule_winograd
from fusile.passes.tiling.nest import Nest
from fusile.passes.tiling.schedule import Schedule


def schedule_kernel(nest: Nest, target: CpuTarget) -> Schedule:
    convolution = schedule_winograd(nest, target) or schedule_direct(nest, target)
    return convolution or schedule_contraction(nest, target) or schedule_loops(nest, target)

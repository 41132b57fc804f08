"""A CPU's schedules: the grid, the blocks and the vector lanes of each kind of kernel."""

from __future__ import annotations

from fusile.passes.target import CpuTarget
from fusile.passes.tiling.cpu.contraction import schedule_contraction
from fusile.passes.tiling.cpu.direct import schedule_direct, sides_of
from fusile.passes.tiling.cpu.loops import schedule_loops
from fusile.passes.tiling.cpu.places import schedule_places
from fusile.passes.tiling.cpu.winograd import schedule_winograd
from fusile.passes.tiling.cpu.winograd_sum import schedule_winograd_sum
from fusile.passes.tiling.nest import Nest
from fusile.passes.tiling.schedule import Schedule


def schedule_kernel(nest: Nest, target: CpuTarget) -> Schedule:
    convolution = schedule_winograd(nest, target)
    if convolution is None and (sides := sides_of(nest)):
        methods = schedule_winograd_sum, schedule_places, schedule_direct
        convolution = next(filter(None, (method(nest, sides, target) for method in methods)), None)
    return convolution or schedule_contraction(nest, target) or schedule_loops(nest, target)

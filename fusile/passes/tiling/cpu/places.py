"""A CPU's schedule of a convolution with vectors along its places, where there are few channels on either side."""

from __future__ import annotations

import math

from fusile.passes.target import CpuTarget
from fusile.passes.tiling.axes import stride
from fusile.passes.tiling.cpu.direct import (
    COPYING,
    FEWEST_CHANNELS,
    PACKING,
    Sides,
    cut_slab,
    even_blocks,
    even_parts,
    favours_groups,
    footprint,
    register_tile,
    step_cycles,
    tiled,
)
from fusile.passes.tiling.cpu.loops import PROGRAM_CYCLES
from fusile.passes.tiling.nest import Nest, cone
from fusile.passes.tiling.schedule import Schedule
from fusile.passes.tiling.slides import encode

WIDEST_STRIDE = 4
"""Shuffles take the places under it apart."""
_MOST_VECTORS, _MOST_OUTPUTS = 256, 64
_TURNING = 0.5
"""Cycles that transposing a result takes, with vectors along the channels."""
_MISALIGNED = 1.1
"""How much slower a step is, since some of its vectors cross a line of the cache."""


def schedule_places(nest: Nest, sides: Sides, target: CpuTarget) -> Schedule | None:
    """None if vectors along the channels are faster."""
    place = _fastest_place(nest, sides)
    if place is None or not _pays(nest, sides, place, target):
        return None
    node, trips, outputs, size = sides.node, sides.trips, sides.outputs, sides.node.dtype.itemsize
    lines, lanes = [name for name in sides.rows if name != place], target.vector_bytes // size
    slab, tries = cut_slab(nest, sides, target), 4 * target.cores
    fixed = dict(zip(outputs, even_parts([trips[name] for name in outputs], _MOST_OUTPUTS)))
    steps, wide = math.prod(slab.values()), math.prod(fixed.values())

    def time(tile: dict[str, int]) -> float:
        programs = math.prod(math.ceil(trips[name] / (tile | fixed).get(name, 1)) for name in nest.stores[0].bound)
        results, data = math.prod(tile.values()), footprint(tile | slab, sides.slides)
        work = (results + PACKING) * wide * steps + COPYING * data + PROGRAM_CYCLES * lanes
        crowding = max((data + results * wide) * size / target.l2_bytes, 0.25)
        # A thread that is held up delays the kernel by part of a program.
        return (math.ceil(programs / target.cores) + 0.125) * work * (1 + crowding / 2)

    count = math.prod(trips[name] for name in lines)
    rooms = [_MOST_VECTORS >> shift for shift in range(5)]
    tiles = (
        dict(zip(lines, even_parts([trips[name] for name in lines], most))) | {place: length}
        for room in rooms
        for length in even_blocks(trips[place], lanes, room * lanes, 1 if count >= tries else tries)
        for most in even_blocks(count, 1, room * lanes // length, tries)
    )
    batch = [name for name in nest.stores[0].bound if name not in (*sides.rows, *outputs)]
    dot = "place_dot", {"slides": encode(sides.slides, [place, *lines, *node.bound]), "outputs": len(outputs)}
    cycles = (math.prod(trips[name] for name in slab) + PACKING) / lanes
    return tiled((*batch, place, *lines, *outputs), min(tiles, key=time) | fixed | slab, place, cycles, dot)


def _fastest_place(nest: Nest, sides: Sides) -> str | None:
    """The loop over the result along which both it and the windows are contiguous, or nearly."""
    large = [nest.stores[0], *(x for x in cone([sides.lhs]) if x.kind == "load" and x.free.issuperset(sides.rows))]
    strides = {follower: ratio for _, follower, ratio in sides.slides}
    for name in reversed(sides.rows) if sides.slides else ():
        if 0 < strides.get(name, 1) <= WIDEST_STRIDE and all(stride(nest, x, name) <= WIDEST_STRIDE for x in large):
            return name
    return None


def _pays(nest: Nest, sides: Sides, place: str, target: CpuTarget) -> bool:
    dtype, trips = sides.node.dtype, sides.trips
    outputs, channels = (max((trips[name] for name in names), default=1) for names in (sides.outputs, sides.shared))
    if outputs == 1:
        return channels < FEWEST_CHANNELS
    lanes, depth = target.vector_bytes // dtype.itemsize, math.prod(trips[name] for name in sides.node.bound)
    if favours_groups(outputs, channels, lanes):
        return False

    def cycles(rows: int, vectors: int) -> float:
        return depth * step_cycles(register_tile(target, dtype, rows, vectors * lanes), rows, vectors)

    lines = math.prod(trips[name] for name in sides.rows if name != place)
    all_outputs = math.prod(trips[name] for name in sides.outputs)
    by_places = _MISALIGNED * cycles(lines * math.ceil(trips[place] / lanes), all_outputs)
    by_channels = cycles(lines * trips[place], math.ceil(outputs / lanes)) * all_outputs / outputs
    return by_places < by_channels + _TURNING * lines * trips[place] * all_outputs

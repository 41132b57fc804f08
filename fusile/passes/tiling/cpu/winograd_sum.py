"""A CPU's schedule of a kernel's gradient by Winograd's method: the results are a few taps, and the sum is long."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence

from fusile.dialects.types import FLOAT32, DType
from fusile.passes.target import CpuTarget
from fusile.passes.tiling.cpu.direct import Sides, even_blocks, even_parts, tiled
from fusile.passes.tiling.cpu.winograd import WORTH_COMPILING, Axis, count_phases, suit
from fusile.passes.tiling.nest import Nest, cone
from fusile.passes.tiling.schedule import Schedule
from fusile.passes.tiling.slides import encode

_TRANSFORM = 18
"""In multiply-adds at each point: packing and transforming one channel of either operand, or one result."""
_TYPICAL_SIDE = 64
"""The channels on each side of a tile, and the patches of a sum that threads share."""
_FEWEST_CHANNELS = 8
_PATCHES = 32
"""In a slab. The sums at every point are loaded and stored once for each."""


def sum_pays(dtype: DType, groups: int, images: int, axes: Sequence[Axis], channels: int, outputs: int) -> bool:
    """Whether it is clearly faster than the direct method. Chunks of the images may count as groups."""
    if dtype != FLOAT32 or not suit(axes) or min(channels, outputs) < _FEWEST_CHANNELS:
        return False
    direct = images * math.prod(axis.places * axis.taps for axis in axes)
    if groups * direct * channels * outputs < WORTH_COMPILING:
        return False
    patches, phases = images * math.prod(axis.patches for axis in axes), count_phases(axes)
    overhead = sum(_TRANSFORM / min(side, _TYPICAL_SIDE) for side in (phases * channels, outputs, patches))
    return (1 + overhead) * patches * phases * math.prod(axis.points for axis in axes) < direct


def schedule_winograd_sum(nest: Nest, sides: Sides, target: CpuTarget) -> Schedule | None:
    node, trips, extents = sides.node, sides.trips, nest.variables.extents
    slides = sorted((x for x in sides.slides if x.follower in node.bound), key=lambda x: sides.rows.index(x.runner))
    if len(slides) != 2 or len(sides.rows) != 3 or len(node.bound) > 3 or not sides.outputs:
        return None
    taps, places, strides = zip(*slides)
    # What lies beyond the right operand must be zeros, and would be whatever it is padded with.
    if any(x.kind == "inside" for x in cone([sides.rhs])) or not all(isinstance(extents[tap], int) for tap in taps):
        return None
    (c,), n = (name for name in sides.rows if name not in taps), max(sides.outputs, key=trips.__getitem__)
    images = [name for name in node.bound if name not in places]
    batch = [name for name in nest.stores[0].bound if name not in (n, *sides.rows)]
    groups, count = (math.prod(trips[name] for name in names) for names in (batch, images))
    axes = [Axis(trips[place], trips[tap], stride) for place, tap, stride in zip(places, taps, strides)]
    if not sum_pays(node.dtype, groups, count, axes, trips[c], trips[n]):
        return None
    node.operands, node.bound = (sides.lhs, sides.rhs), (*images, *places)
    *whole, down, across = even_parts([*map(trips.__getitem__, images), *(axis.patches for axis in axes)], _PATCHES)
    slab = dict(zip(node.bound, (*whole, down * axes[0].made, across * axes[1].made)))

    points, phases, lanes = tuple(axis.points for axis in axes), count_phases(axes), target.vector_bytes // 4

    def time(tile: tuple[int, int]) -> float:
        programs = groups * math.ceil(trips[c] / tile[0]) * math.ceil(trips[n] / tile[1])
        depth, wide = phases * tile[0], tile[1]
        crowding = max(4 * math.prod(points) * (depth * wide + _PATCHES * (depth + wide)) / target.l2_bytes, 1)
        work = (depth * wide + _TRANSFORM * (depth + wide)) * (1 + crowding / 16)
        # A thread that is held up delays the kernel by part of a program.
        return (math.ceil(programs / target.cores) + 0.125) * work

    tries, most = 4 * target.cores, 2 * _TYPICAL_SIDE
    tiles = itertools.product(even_blocks(trips[c], lanes, most, tries), even_blocks(trips[n], 2 * lanes, most, tries))
    blocks = dict(zip((c, n), min(tiles, key=time))) | {tap: trips[tap] for tap in taps}
    dot = "winograd_sum", {"points": points, "slides": encode(slides, [c, *taps, *node.bound])}
    cycles = math.prod(trips[name] for name in node.bound) / lanes / 2
    return tiled((*batch, n, c, *taps), blocks | slab, n, cycles, dot)

"""A CPU's schedule of a convolution by Winograd's method, for small windows that slide along two axes."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

from fusile.dialects.sizes import Size
from fusile.dialects.types import FLOAT32, DType
from fusile.passes.target import CpuTarget
from fusile.passes.tiling.axes import fuse_loops
from fusile.passes.tiling.cpu.direct import PACKING, even_blocks, even_parts, register_tile, tiled
from fusile.passes.tiling.nest import SUMS, Nest
from fusile.passes.tiling.schedule import Schedule, own_loops
from fusile.passes.tiling.slides import encode, find_slides

_POINTS, _MOST_MADE = (6, 5), 4
"""The sides that a patch may have, and its results along one. More would save more work, and round too much."""
_WIDEST_STRIDE = 3

# In multiply-adds at each point: transforming a patch's channel, its result, and a pair of the kernel's channels.
_DATA, _RESULT, _KERNEL = 16, 10, 8
_DIRECT_RESULT = 100
"""What the direct method spends on a result besides its terms, in multiply-adds."""
WORTH_COMPILING = 1 << 24
_CHANNELS, _STRIDED_CHANNELS = range(2, 2049), range(32, 513)
"""Over all phases. A stride saves too little to pay for the narrow tiles of more, which each transform the data."""
_FEWEST_PATCHES = 30
"""In a part, for the transformed kernel is read once for each."""
_FACTOR_CACHES = 8
"""How many times the second-level cache a program's transformed kernel may be."""


class Axis(NamedTuple):
    """Under a stride, the taps of each phase, `tap % stride`, slide by one over that phase of the input."""

    places: int
    taps: int
    stride: int

    @property
    def size(self) -> int:
        """The most taps in a phase."""
        return math.ceil(self.taps / self.stride)

    @property
    def points(self) -> int:
        """The side of the patches that cover it with least work."""
        sides = (side for side in _POINTS if 1 < side + 1 - self.size <= _MOST_MADE)
        return min(sides, key=lambda side: side * math.ceil(self.places / (side + 1 - self.size)))

    @property
    def made(self) -> int:
        """The results of a patch."""
        return self.points + 1 - self.size

    @property
    def patches(self) -> int:
        return math.ceil(self.places / self.made)


def suit(axes: Sequence[Axis]) -> bool:
    return len(axes) == 2 and all(0 < x.stride <= _WIDEST_STRIDE and 1 < x.size < max(_POINTS) for x in axes)


def pays(dtype: DType, images: int, axes: Sequence[Axis], channels: Size, outputs: int) -> bool:
    """Whether it is clearly faster than the direct method. Only the shape decides, so all machines choose alike."""
    if dtype != FLOAT32 or not isinstance(channels, int) or not suit(axes):
        return False
    phases, depth = count_phases(axes), channels * math.prod(axis.taps for axis in axes)
    if phases * channels not in (_CHANNELS if phases == 1 else _STRIDED_CHANNELS):
        return False
    direct = images * math.prod(axis.places for axis in axes) * outputs * (depth + _DIRECT_RESULT)
    if direct < WORTH_COMPILING or outputs < 8:
        return False
    work = _work(axes, images * math.prod(axis.patches for axis in axes), channels, outputs)
    return 1.25 * work < direct + PACKING * depth * outputs  # Packing is most of the work where there are few pixels.


def count_phases(axes: Sequence[Axis]) -> int:
    return math.prod(axis.stride for axis in axes)


def _work(axes: Sequence[Axis], patches: int, channels: int, outputs: int) -> int:
    """In multiply-adds. A phase that is a tap short has no product at the last point."""
    products = math.prod((axis.made - 1) * axis.stride + axis.taps for axis in axes)
    transforms = count_phases(axes) * channels * (_DATA * patches + _KERNEL * outputs) + _RESULT * patches * outputs
    return products * patches * channels * outputs + math.prod(axis.points for axis in axes) * transforms


def schedule_winograd(nest: Nest, target: CpuTarget) -> Schedule | None:
    node = nest.contraction
    if node is None or len(node.bound) != 3 or any(x.kind in SUMS and x.bound for x in nest.nodes if x is not node):
        return None
    extents, store = nest.variables.extents, nest.stores[0]
    trips = {name: nest.variables.typical(extents[name]) for name in (*store.bound, *node.bound)}
    own = own_loops(node, store)
    lhs, rhs = sorted(node.operands, key=lambda x: -len(own[x]))
    found = {}
    for slide in find_slides(nest, lhs, own[lhs], node.bound):
        is_strided = slide.runner in node.bound
        if is_strided or abs(slide.ratio) == 1:
            place, tap = slide[1::-1] if is_strided else slide[:2]
            found[place] = tap, slide.ratio if is_strided else 1, slide
    places, images = ([name for name in own[lhs] if (name in found) == slides] for slides in (True, False))
    if len(places) != 2 or not own[rhs]:
        return None
    taps, strides, slides = zip(*map(found.__getitem__, places))
    (summed,), n = (name for name in node.bound if name not in taps), max(own[rhs], key=trips.__getitem__)
    axes = [Axis(trips[place], trips[tap], stride) for place, tap, stride in zip(places, taps, strides)]
    if not all(isinstance(extents[tap], int) for tap in taps):
        return None
    if not pays(node.dtype, math.prod(trips[name] for name in images), axes, extents[summed], trips[n]):
        return None
    batch = [name for name in store.bound if name != n and name not in own[lhs]]
    while len(images) > 1:
        fuse_loops(nest, images.pop(-2), images[-1])
    node.operands, node.bound, channels = (lhs, rhs), (summed, *taps), trips[summed]

    # All that follows counts patches, and an image is a loop whose patches are one long.
    rows, made = [*images, *places], [*[1] * len(images), *(axis.made for axis in axes)]
    lengths = [math.ceil(nest.variables.typical(extents[name]) / size) for name, size in zip(rows, made)]
    width = register_tile(target, node.dtype, _FEWEST_PATCHES, extents[n])[1] * target.vector_bytes // 4
    points, depth = tuple(axis.points for axis in axes), count_phases(axes) * channels
    fitting = target.l2_bytes // (4 * math.prod(points))
    room = max(fitting // max(depth, min(trips[n], 128)), _FEWEST_PATCHES)
    # Programs share out whole lines of patches, and whole images where a part has several.
    units = [1, *even_parts(lengths, room)[1:]]
    widest = max(_FACTOR_CACHES * fitting // depth, width)
    tries = 4 * target.cores

    def time(tile: tuple[int, ...]) -> float:
        programs = math.prod(math.ceil(whole / size) for whole, size in zip([trips[n], *lengths], tile))
        rounds = math.ceil(programs * math.prod(trips[name] for name in batch) / target.cores)
        # A thread that is held up delays the kernel by part of a program.
        return (rounds + 0.25) * _work(axes, math.prod(map(min, tile[1:], lengths)), channels, tile[0])

    tiles = itertools.product(
        even_blocks(trips[n], width, widest, tries),
        *(even_blocks(length, unit, length, tries) for length, unit in zip(lengths, units)),
    )
    columns, *tile = min(tiles, key=time)
    blocks = {n: columns} | {name: size * each for name, size, each in zip(rows, tile, made)}
    parts = tuple(size * each for size, each in zip(even_parts(tile, room), made))
    dot = "winograd_dot", {"parts": parts, "points": points, "slides": encode(slides, [*rows, *node.bound])}
    cycles = math.prod(points) / math.prod(made) * depth * 4 / target.vector_bytes
    return tiled((*batch, n, *rows), blocks | {name: trips[name] for name in node.bound}, n, cycles, dot)

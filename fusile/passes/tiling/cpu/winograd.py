"""A CPU's schedule of a convolution by Winograd's method, for small windows that slide by one along two axes."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence

from fusile.dialects.sizes import Size
from fusile.dialects.types import FLOAT32, DType
from fusile.passes.target import CpuTarget
from fusile.passes.tiling.axes import fuse_loops
from fusile.passes.tiling.cpu.direct import PACKING, even_blocks, even_parts, register_tile
from fusile.passes.tiling.nest import SUMS, Nest
from fusile.passes.tiling.schedule import Schedule, own_loops
from fusile.passes.tiling.slides import encode, find_slides

POINTS = 6
"""A patch's side. More would save more work, and round too much."""

# In multiply-adds at each point: transforming a patch's channel, its result, and a pair of the kernel's channels.
_DATA, _RESULT, _KERNEL = 16, 10, 8
_DIRECT_RESULT = 100
"""What the direct method spends on a result besides its terms, in multiply-adds."""
_WORTH_COMPILING = 1 << 24
_MOST_CHANNELS = 2048
_FEWEST_PATCHES = 30
"""In a part, for the transformed kernel is read once for each."""
_FACTOR_CACHES = 8
"""How many times the second-level cache a program's transformed kernel may be."""


def pays(dtype: DType, images: int, places: Sequence[int], taps: Sequence[Size], channels: Size, outputs: int) -> bool:
    """Whether it is clearly faster than the direct method. Only the shape decides, so all machines choose alike."""
    if dtype != FLOAT32 or not isinstance(channels, int) or not 1 < channels <= _MOST_CHANNELS:
        return False
    sizes = [size for size in taps if isinstance(size, int) and 1 < size < POINTS]
    if len(sizes) != 2:
        return False
    patches = images * math.prod(math.ceil(length / (POINTS + 1 - size)) for length, size in zip(places, sizes))
    direct = images * math.prod(places) * outputs * (channels * math.prod(sizes) + _DIRECT_RESULT)
    if direct < _WORTH_COMPILING or outputs < 8:
        return False
    packing = PACKING * channels * outputs * math.prod(sizes)  # It is most of the work where there are few pixels.
    return 1.25 * POINTS**2 * _work(patches, channels, outputs) < direct + packing


def _work(patches: int, channels: int, outputs: int) -> int:
    return patches * (channels * outputs + _DATA * channels + _RESULT * outputs) + _KERNEL * channels * outputs


def schedule_winograd(nest: Nest, target: CpuTarget) -> Schedule | None:
    node = nest.contraction
    if node is None or len(node.bound) != 3 or any(x.kind in SUMS and x.bound for x in nest.nodes if x is not node):
        return None
    extents, store = nest.variables.extents, nest.stores[0]
    trips = {name: nest.variables.typical(extents[name]) for name in (*store.bound, *node.bound)}
    own = own_loops(node, store)
    lhs, rhs = sorted(node.operands, key=lambda x: -len(own[x]))
    slides = sorted(
        find_slides(nest, lhs, own[lhs], node.bound), key=lambda slide: [*own[lhs], slide[0]].index(slide[0])
    )
    if len(slides) != 2 or not own[rhs] or any(abs(ratio) != 1 or runner in node.bound for runner, _, ratio in slides):
        return None
    places, taps, _ = zip(*slides)
    rest = [name for name in node.bound if name not in taps]
    n, images = max(own[rhs], key=trips.__getitem__), [name for name in own[lhs] if name not in places]
    count, sizes = math.prod(trips[name] for name in images), [extents[name] for name in taps]
    if len(rest) != 1 or not pays(node.dtype, count, [trips[p] for p in places], sizes, extents[rest[0]], trips[n]):
        return None
    batch = [name for name in store.bound if name != n and name not in own[lhs]]
    while len(images) > 1:
        fuse_loops(nest, images.pop(-2), images[-1])
    node.operands, node.bound, channels = (lhs, rhs), (*rest, *taps), trips[rest[0]]

    # All that follows counts patches, and an image is a loop whose patches are one long.
    rows, made = [*images, *places], [*[1] * len(images), *(POINTS + 1 - trips[name] for name in taps)]
    lengths = [math.ceil(nest.variables.typical(extents[name]) / size) for name, size in zip(rows, made)]
    width = register_tile(target, node.dtype, _FEWEST_PATCHES, extents[n])[1] * target.vector_bytes // 4
    room = max(target.l2_bytes // (POINTS**2 * 4 * max(channels, min(trips[n], 128))), _FEWEST_PATCHES)
    parts = even_parts(lengths, room)
    widest = max(_FACTOR_CACHES * target.l2_bytes // (POINTS**2 * 4 * channels), width)
    tries = 4 * target.cores

    def time(tile: tuple[int, ...]) -> float:
        programs = math.prod(math.ceil(whole / size) for whole, size in zip([trips[n], *lengths], tile))
        rounds = math.ceil(programs * math.prod(trips[name] for name in batch) / target.cores)
        # A thread that is held up delays the kernel by part of a program.
        return (rounds + 0.25) * _work(math.prod(map(min, tile[1:], lengths)), channels, tile[0])

    tiles = itertools.product(
        even_blocks(trips[n], width, widest, tries),
        *(even_blocks(length, part, length, tries) for length, part in zip(lengths, parts)),
    )
    columns, *tile = min(tiles, key=time)
    blocks = {n: columns} | {name: size * each for name, size, each in zip(rows, tile, made)}
    grid = (*batch, n, *rows)
    schedule = Schedule(grid, {name: trips[name] for name in node.bound}, frozenset([n]), is_dot=True)
    schedule.blocks |= {name: block for name, block in blocks.items() if block > 1}
    schedule.chunks = {name: blocks.get(name, 1) for name in grid}
    schedule.cycles = POINTS**2 / math.prod(made) * channels * 4 / target.vector_bytes
    schedule.dot = (
        "winograd_dot",
        {"parts": tuple(a * b for a, b in zip(parts, made)), "slides": encode(slides, [*rows, *node.bound])},
    )
    return schedule

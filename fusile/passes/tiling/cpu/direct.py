"""A CPU's schedule of a contraction whose left operand has several loops on a side, as a convolution's windows do.

Vectors run along the output channels, or for a depthwise convolution along the channels that both operands have.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from fusile.dialects.sizes import Size
from fusile.dialects.types import DType
from fusile.passes.target import CACHE_LINE, CpuTarget
from fusile.passes.tiling.axes import stride
from fusile.passes.tiling.cpu.loops import PROGRAM_CYCLES
from fusile.passes.tiling.nest import SUMS, Nest, Node, cone
from fusile.passes.tiling.schedule import Schedule, own_loops
from fusile.passes.tiling.slides import Slide, encode, find_slides

_MOST_POINTERS = 8
"""Each row of a register tile keeps its address in a general register."""
_SLAB_COLUMNS = 192
"""A slab is as long as lets the second-level cache hold this many columns of it."""
PACKING, COPYING = 12, 6
"""Multiply-adds that take as long as packing an element of the right operand, and as copying one of the left."""
_MOST_ROWS = 1024
_TYPICAL_COLUMNS = 960
FEWEST_CHANNELS = 4
"""For vectors to run along them, where no two results share a window."""


def register_tile(target: CpuTarget, dtype: DType, rows: int, columns: Size) -> tuple[int, int]:
    """How many rows, and how many vectors of columns, to accumulate in registers. Both are padded to whole tiles."""
    spare = 1 if target.has_fma and dtype.kind == "f" else 2
    vectors = math.ceil(
        (columns if isinstance(columns, int) else _TYPICAL_COLUMNS) * dtype.itemsize / target.vector_bytes
    )
    shapes = [(h, w) for h in range(1, _MOST_POINTERS + 1) for w in range(1, 5)]
    return min(
        ((h, w) for h, w in shapes if h * w + w + spare <= target.registers),
        key=lambda shape: step_cycles(shape, rows, vectors),
    )


def step_cycles(shape: tuple[int, int], rows: int, vectors: int) -> float:
    """For one step of the sum, by register tiles of `shape`."""
    height, width = shape
    each = max(height * width / 2, (height + width + 1) * 0.55, 4) + 0.1 * (height + 2 * width)
    return math.ceil(rows / height) * math.ceil(vectors / width) * each


def even_parts(lengths: Sequence[int], room: int) -> list[int]:
    """Blocks of nested loops with no more than `room` points. The inner loops come first, as they are contiguous."""
    parts: list[int] = []
    for length in reversed(lengths):
        parts.insert(0, math.ceil(length / math.ceil(length / room)))
        room = max(room // parts[0], 1)
    return parts


def even_blocks(length: int, unit: int, most: int, tries: int) -> list[int]:
    """The largest multiples of `unit` that cut `length` evenly."""
    fewest = math.ceil(length / most)
    return sorted({math.ceil(length / count / unit) * unit for count in range(fewest, fewest + tries)}, reverse=True)


class Sides(NamedTuple):
    """A contraction, with the operand that has the windows on the left."""

    node: Node
    lhs: Node
    rhs: Node
    rows: list[str]
    outputs: list[str]
    """The loops over the result that only the left operand has, and only the right."""
    shared: list[str]
    slides: list[Slide]
    trips: dict[str, int]


def sides_of(nest: Nest) -> Sides | None:
    """None if the operands are no more than matrices."""
    node = nest.contraction
    if node is None or any(other.kind in SUMS and other.bound for other in nest.nodes if other is not node):
        return None
    store, own = nest.stores[0], own_loops(node, nest.stores[0])
    if len(node.bound) == 1 and len(store.bound) <= 2:
        return None
    trips = {name: nest.variables.typical(nest.variables.extents[name]) for name in (*store.bound, *node.bound)}
    found = {x: find_slides(nest, x, own[x], node.bound) for x in node.operands}
    lhs, rhs = sorted(node.operands, key=lambda x: (-len(found[x]), -len(own[x]), -math.prod(trips[n] for n in own[x])))
    shared = [name for name in store.bound if name in lhs.free & rhs.free]
    return Sides(node, lhs, rhs, own[lhs], own[rhs], shared, found[lhs], trips)


def cut_slab(nest: Nest, sides: Sides, target: CpuTarget) -> dict[str, int]:
    """Puts the operands and the loops of the sum in order, and gives the blocks of those."""
    node, loads = sides.node, [x for x in cone([sides.rhs]) if x.kind == "load"]
    node.operands = sides.lhs, sides.rhs
    node.bound = tuple(sorted(node.bound, key=lambda name: -max((stride(nest, x, name) for x in loads), default=0)))
    depths = [sides.trips[name] for name in node.bound]
    return dict(zip(node.bound, even_parts(depths, target.l2_bytes // _SLAB_COLUMNS // node.dtype.itemsize)))


def tiled(
    grid: tuple[str, ...], blocks: dict[str, int], along: str, cycles: float, dot: tuple[str, dict[str, Any]]
) -> Schedule:
    """In which each program is one tile, with vectors `along` a loop."""
    schedule = Schedule(grid, {name: block for name, block in blocks.items() if block > 1}, frozenset([along]))
    schedule.chunks = {name: blocks.get(name, 1) for name in grid}
    schedule.cycles, schedule.is_dot, schedule.dot = cycles, True, dot
    return schedule


def favours_groups(outputs: int, groups: int, lanes: int) -> bool:
    """Whether vectors are better along the groups than along the outputs of each."""
    return groups >= FEWEST_CHANNELS and (outputs == 1 or 4 * outputs <= min(groups, lanes))


def schedule_direct(nest: Nest, sides: Sides, target: CpuTarget) -> Schedule | None:
    """None if it has no channels for vectors to run along."""
    node, lhs, _, rows, own, shared, slides, trips = sides
    store, size = nest.stores[0], node.dtype.itemsize
    lanes = target.vector_bytes // size
    outputs, channels = (max((trips[name] for name in names), default=1) for names in (own, shared))
    is_depthwise = favours_groups(outputs, channels, lanes)
    fills_lanes = outputs > 1 and 2 * outputs >= lanes
    if slides and (is_depthwise or outputs > 1):
        n = max(shared if is_depthwise else own, key=trips.__getitem__)
    elif any(x.kind == "load" and x.dtype.kind in "iu" and x.dtype.itemsize < size for x in cone(node.operands)):
        return None  # A matrix of packed numbers has several loops for one of its axes.
    elif (len(node.bound) > 1 or len(rows) > 2) and fills_lanes and math.prod(trips[x] for x in rows) > lanes:
        n, is_depthwise = max(own, key=trips.__getitem__), False
    else:
        return None
    batch, slab = [name for name in store.bound if name not in (n, *rows)], cut_slab(nest, sides, target)
    steps, all_rows = math.prod(slab.values()), math.prod(trips[name] for name in rows)
    height, vectors = register_tile(target, node.dtype, min(all_rows, _MOST_ROWS), lanes if is_depthwise else trips[n])
    width, room, tries = vectors * lanes, target.l2_bytes // size, 4 * target.cores

    def time(tile: dict[str, int]) -> float:
        programs = math.prod(math.ceil(trips[name] / tile.get(name, 1)) for name in store.bound)
        tall, wide = math.prod(tile[name] for name in rows), tile[n]
        data = footprint({name: tile[name] for name in rows} | slab, slides) * (wide if is_depthwise else 1)
        work = (math.ceil(tall / height) * height + PACKING) * wide * steps + COPYING * data + PROGRAM_CYCLES * lanes
        crowding = max(data + (tall + steps) * wide, room * (0.25 if is_depthwise else 0.8)) / room
        # A thread that is held up delays the kernel by part of a program.
        return (math.ceil(programs / target.cores) + 0.125) * work * (1 + crowding / (2 if is_depthwise else 8))

    rooms = even_blocks(all_rows, 1, _MOST_ROWS, tries) + [_MOST_ROWS >> shift for shift in range(1, 5)]
    widths = even_blocks(trips[n], width, max(room // 2 // max(steps, 256), width), tries)
    if is_depthwise:
        # Where channels are adjacent in memory, a program reads long runs of them.
        is_adjacent = any(stride(nest, x, n) == 1 for x in cone([lhs]) if x.kind == "load")
        widths = even_blocks(trips[n], width, 4 * CACHE_LINE // size if is_adjacent else width, 1)
    tiles = (
        dict(zip(rows, even_parts([trips[name] for name in rows], most))) | {n: columns}
        for most, columns in itertools.product(rooms, widths)
    )
    cycles = (math.prod(trips[name] for name in slab) + PACKING) / lanes
    dot = "direct_dot", {"slides": encode(slides, [*rows, *node.bound])}
    return tiled((*batch, n, *rows), min(tiles, key=time) | slab, n, cycles, dot)


def footprint(blocks: Mapping[str, int], slides: Sequence[Slide]) -> int:
    lengths = dict(blocks)
    for runner, follower, ratio in slides:
        lengths[runner] += abs(ratio) * (lengths.pop(follower) - 1)
    return math.prod(lengths.values())

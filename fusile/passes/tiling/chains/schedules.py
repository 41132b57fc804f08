"""A chain's tiles: each program takes a block of rows through the keys, a block of keys at a time."""

from __future__ import annotations

import math

from fusile.dialects.sizes import Size, coefficient_of
from fusile.dialects.tile import WIDER_SUMS
from fusile.dialects.types import BFLOAT16, FLOAT32, HALVES, DType
from fusile.passes.target import ENOUGH_ROWS, CpuTarget, GpuTarget
from fusile.passes.tiling.chains.chain import WIDEST_HEAD, Chain
from fusile.passes.tiling.chains.crossing import sum_in_scratch
from fusile.passes.tiling.nest import Nest, Node, cone
from fusile.passes.tiling.schedule import Candidate, Schedule, crowds_cache, power_of_two, schedule_candidates

_TALLEST = 8
"""Rows of a register tile. Each has a pointer of its own."""
_MOST_ROWS = 128
_LEAST_SIDE = 16
"""Of any block that Triton multiplies."""


def panel_rows(target: CpuTarget, dtypes: list[DType], block: int) -> int:
    """How many of a block's rows lie across the vectors of one register tile: a power of two that divides them."""
    lanes = target.vector_bytes // max(dtype.itemsize for dtype in dtypes)
    return min(lanes * target.registers // 8, block & -block)


def register_rows(target: CpuTarget, panel_bytes: int, count: int | None) -> int:
    """How many of `count` panels of sums to hold in registers."""
    vectors = max(panel_bytes // target.vector_bytes, 1)
    most = min((target.registers - vectors - (1 if target.has_fma else 2)) // vectors, _TALLEST)

    def cycles(height: int) -> float:
        """Eight sums would keep the multipliers busy only if no load were ever late."""
        whole, rest = divmod(count or 840, height)
        return sum(max(each * vectors, 10) + 1 for each in [height] * whole + [rest] * (rest > 0))

    return min(range(most, 0, -1), key=cycles)


def schedule_for_cpu(chain: Chain, nest: Nest, target: CpuTarget) -> Schedule:
    extents, products = nest.variables.extents, [*chain.inner, *chain.outer]
    trips = {name: nest.variables.typical(extent) for name, extent in extents.items()}
    dtypes = [node.dtype for node in products]
    size = max(dtype.itemsize for dtype in dtypes)
    rows, keys = trips[chain.row], trips[chain.key]
    if 2 * rows * size <= target.vector_bytes and (thin := _thin_schedule(chain, nest, target, size)):
        return thin
    batches = math.prod(trips[name] for name in chain.batch)
    widths = [trips[node.bound[0]] for node in chain.inner] + [trips[name] for name in chain.outer.values()]

    def is_copied(node: Node) -> bool:
        right, summed = node.operands[1], chain.key if node in chain.outer else node.bound[0]
        return right.kind != "load" or crowds_cache(coefficient_of(right.expressions[0], summed) or 0, node.dtype)

    # What it costs a program to fetch a key, in units of one row's work on that key.
    fetching = 0.25 if keys * sum(widths) * size <= target.l2_bytes else 0.5 if keys < 4096 else 2
    fetching += 3 * sum(map(is_copied, products)) / len(products)
    is_slanted = any(coefficient_of(guard, chain.row) for guard in chain.guards)

    lanes = target.vector_bytes // size

    def time(block: int) -> float:
        panel, programs = panel_rows(target, dtypes, block), batches * math.ceil(rows / block)
        padded = math.ceil(rows / panel) * panel if isinstance(extents[chain.row], int) else rows + panel / 2
        seen = keys + block if is_slanted else keys
        # With one vector, each multiply-add waits for a broadcast.
        pace = 1.5 if panel == lanes else 1 + lanes / panel / 8
        idle = 1 + ENOUGH_ROWS / 4 / programs  # Not by the cores: where a block starts decides the order of its sums.
        return padded * seen * pace * (1 + fetching / min(block, rows)) * idle

    block = min(range(lanes, _MOST_ROWS + 1, lanes), key=time)
    # A block of values stays in the first-level cache while it is read by columns.
    height = register_rows(target, panel_rows(target, dtypes, block) * size, None)
    widest = max(min(trips[name], WIDEST_HEAD) for name in chain.columns)
    step = min(max(target.l1_bytes * 3 // 4 // (widest * size) // height, 6), 16) * height
    if isinstance(extents[chain.key], int) and keys <= 1.5 * step:
        step = keys
    blocks = {chain.row: block, chain.key: step}
    blocks |= {name: _whole(extents[name], WIDEST_HEAD) for name in chain.depths + chain.columns}
    flat = frozenset(name for name in chain.depths + chain.columns if blocks[name] == extents[name])
    grid = (*chain.batch, *(name for name in chain.columns if name not in flat), chain.row)
    cycles = math.prod(trips[name] for name in chain.summed) * (sum(widths) + 16) * size / target.vector_bytes / 2
    cycles /= math.prod(trips[name] for name in chain.columns if name not in flat)
    chunks: dict[str, Size] = {name: blocks.get(name, 1) for name in grid}
    schedule = Schedule(grid, blocks, frozenset([chain.row]), flat, chunks, cycles, is_dot=True)
    if chain.crossed:
        _cross(chain, nest, schedule, 2 * lanes)
    return schedule


def _cross(chain: Chain, nest: Nest, schedule: Schedule, lanes: int) -> None:
    """Take the rows out of the grid, and add passes that clear and finish the crossed sums."""
    extents = nest.variables.extents
    schedule.grid = tuple(name for name in schedule.grid if name not in chain.swept)
    schedule.cycles *= math.prod(nest.variables.typical(extents[name]) for name in chain.swept)
    for node, column in chain.crossed.items():
        chain.crossings[node], stores, vectors = sum_in_scratch(nest, node, chain.summed, column, lanes)
        chain.last_stores += stores
        schedule.blocks |= {column: _whole(extents[column], WIDEST_HEAD), **dict.fromkeys(vectors, lanes)}
        schedule.flat |= {column}
        schedule.simd |= set(vectors)
    nest.find_free_variables()


def _thin_schedule(chain: Chain, nest: Nest, target: CpuTarget, size: int) -> Schedule | None:
    """The keys lie across the vectors, and one program takes all rows through them."""
    extents, lanes = nest.variables.extents, target.vector_bytes // size
    blocks = {name: _whole(extents[name], WIDEST_HEAD) for name in chain.depths + chain.columns}
    if (
        chain.crossed
        or len(chain.summed) > 1
        or any(block != extents[name] or block == 1 for name, block in blocks.items())
    ):
        return None
    width = sum(blocks[node.bound[0]] for node in chain.inner) + sum(blocks[name] for name in chain.outer.values())
    flat, rows = frozenset(blocks), max(nest.variables.typical(extents[chain.row]), 2)
    blocks |= {chain.row: rows, chain.key: max(2 * target.l1_bytes // (max(width, 128) * size * lanes), 2) * lanes}
    grid = (*chain.batch, chain.row)
    cycles = nest.variables.typical(extents[chain.key]) * (width + 16) / lanes
    chunks: dict[str, Size] = {name: blocks.get(name, 1) for name in grid}
    return Schedule(grid, blocks, frozenset([chain.key]), flat, chunks, cycles, is_dot=True)


def _whole(extent: Size, most: int) -> int:
    return min(extent, most) if isinstance(extent, int) else most


def schedule_for_gpu(chain: Chain, nest: Nest, target: GpuTarget) -> Schedule:
    _narrow_operands(chain, nest)
    extents, products = nest.variables.extents, [*chain.inner, *chain.outer]
    trips = {name: nest.variables.typical(extent) for name, extent in extents.items()}
    size = max(node.operands[1].dtype.itemsize for node in products)
    is_fast = _on_tensor_cores(chain, target)

    def side(name: str, most: int) -> int:
        return max(_LEAST_SIDE, min(power_of_two(trips[name]), most))

    fixed = {name: side(name, 512 // size if is_fast else _LEAST_SIDE) for name in chain.depths}
    fixed |= {name: side(name, 512 // size) for name in chain.columns}
    # Weights that are multiplied in pieces need a second set of sums.
    sums = sum(
        fixed[x] * node.dtype.itemsize // 4 * len({y.dtype for y in node.operands}) for node, x in chain.outer.items()
    )
    held = size * sum(fixed[node.bound[0]] for node in chain.inner)
    streamed = held + size * sum(fixed[name] for name in chain.outer.values())

    def candidate(rows: int, keys: int, warps: int) -> Candidate:
        rows, keys = max(side(chain.row, rows), target.matrix_rows if is_fast else 0), side(chain.key, keys)
        stages = min(3 if target.vendor == "cuda" else 2, (target.shared_bytes - rows * held) // (keys * streamed))
        return Candidate({chain.row: rows, chain.key: keys} | fixed, warps, max(stages, 1) if is_fast else 1)

    # A config that spills is passed over, so each list ends with one that needs few registers.
    if is_fast:
        keys = 64 if size == 2 and sums + 64 * len(chain.inner) <= 192 else 32
        tiles = [(128, keys, 256 // target.lanes), (64, keys, 4), (64, keys // 2, 4), (16, 16, 8)]
        batches = math.prod(trips[name] for name in chain.batch)
        if sums > 128 or batches * trips[chain.row] < 256 * target.processors:
            tiles = tiles[1:]
    else:
        tiles = [(32 if sums <= 128 else 16, 32, 4), (16, 16, 4), (16, 16, 8)]
    grid = (*chain.batch, *chain.columns, chain.row)
    schedule = schedule_candidates(nest, grid, [candidate(*tile) for tile in tiles], set(chain.columns))
    schedule.flat -= {chain.key}
    schedule.is_dot = True
    return schedule


def _on_tensor_cores(chain: Chain, target: GpuTarget) -> bool:
    dtypes = {node.operands[1].dtype for node in (*chain.inner, *chain.outer)}
    return all(dtype in WIDER_SUMS or dtype == FLOAT32 and target.tf32 for dtype in dtypes)


def _narrow_operands(chain: Chain, nest: Nest) -> None:
    """Tensor cores widen their operands themselves.

    Weights are rounded to the values' dtype only if the results are too, and are otherwise multiplied in pieces.
    float16 has the range for a softmax's weights alone.
    """

    def narrow(node: Node) -> Node:
        return node.operands[0] if node.kind == "cast" and node.operands[0].dtype in HALVES else node

    for node in (*chain.inner, *chain.outer):
        left, right = map(narrow, node.operands)
        if node.dtype != FLOAT32 or right.dtype not in HALVES:
            continue
        if left.dtype == right.dtype:
            node.operands = left, right
        elif node in chain.outer and (chain.softmax or right.dtype == BFLOAT16):
            left = node.operands[0]
            if all(store.dtype == right.dtype for store in nest.stores if node in cone([store])):
                left = Node("cast", right.dtype, (left,), node.location, free=left.free)
                nest.nodes.insert(nest.nodes.index(node), left)
            node.operands = left, right
    nest.prune()

"""A GPU's schedule of a contraction: each program makes one tile of the result, a slab of the inner axis at a time."""

from __future__ import annotations

import math
from typing import NamedTuple

from fusile.dialects.tile import WIDER_SUMS
from fusile.dialects.types import FLOAT32, DType, kind_of
from fusile.passes.target import GpuTarget
from fusile.passes.tiling.axes import fuse_loops
from fusile.passes.tiling.gpu_loops import power_of_two
from fusile.passes.tiling.nest import Nest, Node
from fusile.passes.tiling.schedule import Candidate, Schedule, own_loops, schedule_candidates

_LEAST_SIDE = 16
"""Of any block that Triton multiplies."""
_MOST_PADDING = 16
"""How many times the work a tile's unused lanes may make of it."""
_GROUP = 8
_CANDIDATES = 4
_WORTH_TUNING = 1 << 24
"""Multiply-adds, below which any config takes about as long as a launch."""


class _Unit(NamedTuple):
    """What multiplies."""

    rows: int
    """The fewest in a tile."""
    slab: int
    sums: int
    """The most running sums that a thread should hold."""
    reuse: int
    """Multiply-adds in the time that one element takes to load."""


def schedule_contraction(nest: Nest, target: GpuTarget) -> Schedule | None:
    """None if the kernel is better off as a plain sum of products."""
    node = nest.contraction
    if node is None:
        return None
    variables, store, operands = nest.variables, nest.stores[0], _narrowest_operands(node)
    trips = {name: variables.typical(variables.extents[name]) for name in (*store.bound, *node.bound)}
    own = own_loops(node, store).values()
    dtype = operands[0].dtype
    if len(own) < 2 or not all(own) or kind_of(dtype) != "f" and dtype == node.dtype:
        return None
    m, n = (max(loops, key=trips.__getitem__) for loops in own)
    depth = math.prod(trips[name] for name in node.bound)
    if math.prod(max(1, _LEAST_SIDE / size) for size in (trips[m], trips[n], depth)) > _MOST_PADDING:
        return None

    # Columns run along the result's fastest axis, unless only the other way round fills the instruction's rows.
    unit = _unit(dtype, target)
    is_short = min(trips[m], trips[n]) < unit.rows > _LEAST_SIDE
    if trips[m] < trips[n] if is_short else store.bound.index(m) > store.bound.index(n):
        m, n, operands = n, m, operands[::-1]
    node.operands = operands
    nest.prune()
    while len(node.bound) > 1:
        fuse_loops(nest, *node.bound[-2:])
    (k,) = node.bound

    batch = [name for name in store.bound if name not in (m, n)]
    batches = math.prod(trips[name] for name in batch)
    slab = max(_LEAST_SIDE, 32 // dtype.itemsize, min(unit.slab, power_of_two(depth)))
    candidates = []
    for rows, columns in _tiles(trips[m], trips[n], batches, unit, target):
        threads = max(4 * target.lanes, rows * columns // unit.sums)
        stages = min(_most_stages(target), target.shared_bytes // ((rows + columns) * slab * dtype.itemsize))
        warps = (
            min(threads // target.lanes, max(1, rows * columns // 256))
            if unit.rows == _LEAST_SIDE
            else threads // target.lanes
        )
        candidates.append(Candidate({m: rows, k: slab, n: columns}, warps, max(1, min(stages, -(-depth // slab)))))
    is_large = batches * trips[m] * trips[n] * depth >= _WORTH_TUNING
    # The smallest tile comes last, for a device or an epilogue that leaves no room for the others.
    smallest = min(candidates, key=lambda candidate: math.prod(candidate.blocks.values()))
    kept = [*candidates[: _CANDIDATES if is_large else 1], smallest]
    schedule = schedule_candidates(nest, (*batch, m, n), kept, {n})
    schedule.is_dot = True
    if all(name in schedule.grid and trips[name] > 2 * schedule.blocks[name] for name in (m, n)):
        schedule.group = _GROUP
    return schedule


def _narrowest_operands(node: Node) -> tuple[Node, ...]:
    """Tensor cores widen their operands themselves."""
    if all(operand.kind == "cast" for operand in node.operands):
        lhs, rhs = (operand.operands[0] for operand in node.operands)
        if lhs.dtype == rhs.dtype and lhs.dtype in WIDER_SUMS and WIDER_SUMS[lhs.dtype] == node.dtype:
            return lhs, rhs
    return node.operands


def _unit(dtype: DType, target: GpuTarget) -> _Unit:
    if dtype in WIDER_SUMS or dtype == FLOAT32 and target.tf32:
        return _Unit(target.matrix_rows, 128 // dtype.itemsize, 128 * 32 // target.lanes, 96)
    return _Unit(_LEAST_SIDE, 16, 256 // dtype.itemsize // 2, 16)


def _most_stages(target: GpuTarget) -> int:
    """AMD's loads in flight wait in registers, and not in shared memory."""
    return 3 if target.vendor == "cuda" else 2


def _tiles(rows: int, columns: int, batches: int, unit: _Unit, target: GpuTarget) -> list[tuple[int, int]]:
    """The tiles worth trying, those that should finish soonest first."""

    def sides(extent: int, least: int) -> list[int]:
        return [side for side in (16, 32, 64, 128, 256) if least <= side <= max(least, power_of_two(extent))]

    def time(tile: tuple[int, int]) -> tuple[float, int]:
        height, width = tile
        rounds = math.ceil(batches * math.ceil(rows / height) * math.ceil(columns / width) / target.processors)
        return rounds * (height * width + unit.reuse * (height + width)), height

    tiles = [(height, width) for height in sides(rows, unit.rows) for width in sides(columns, _LEAST_SIDE)]
    return sorted((tile for tile in tiles if math.prod(tile) <= 8 * target.lanes * unit.sums), key=time)

"""A GPU's schedule of a contraction: each program makes one tile of the result, a slab of the inner axis at a time."""

from __future__ import annotations

import math
from typing import NamedTuple

from fusile.dialects.tile import WIDER_SUMS
from fusile.dialects.types import FLOAT32, DType, kind_of
from fusile.passes.target import WIDEST_LOAD, GpuTarget
from fusile.passes.tiling.axes import fuse_loops
from fusile.passes.tiling.nest import Nest, Node
from fusile.passes.tiling.schedule import Candidate, Schedule, own_loops, power_of_two, schedule_candidates
from fusile.passes.tiling.slides import find_slides

_LEAST_SIDE = 16
"""Of any block that Triton multiplies."""
_MOST_PADDING = 16
"""How many times the work a tile's unused lanes may make of it."""
_IN_FLIGHT = 16 << 10
"""Bytes that a processor should ask for at once."""
_WARPS = 4
_GROUP = 8
_LONG_SIDE = 512
_RIVALS = 2
_SMALL_TILE = 64 * 64
_WORTH_TUNING = 1 << 24
"""Multiply-adds, below which any config takes about as long as a launch."""


class _Unit(NamedTuple):
    """What multiplies."""

    rows: int
    """The fewest in a tile."""
    least_slab: int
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
    _fuse_places(nest, node)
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

    def candidate(rows: int, columns: int, warps: int = 0) -> Candidate:
        warps = warps or (_WARPS if 2 * rows * columns <= _WARPS * target.lanes * unit.sums else 2 * _WARPS)
        # Each thread should load its widest from both operands.
        slab = warps * target.lanes * WIDEST_LOAD // (min(rows, columns) * dtype.itemsize)
        step_bytes = (rows + columns) * dtype.itemsize
        if batches * -(-trips[m] // rows) * -(-trips[n] // columns) <= 2 * target.processors:
            slab = max(slab, _IN_FLIGHT // power_of_two(step_bytes))  # No other program will hide the wait.
        slab = max(unit.least_slab, min(max(slab, unit.slab), 4 * unit.slab, power_of_two(depth)))
        # AMD's loads wait in registers, and NVIDIA's in shared memory.
        stages = min(4 if target.vendor == "cuda" else 2, target.shared_bytes // (step_bytes * slab), -(-depth // slab))
        return Candidate({m: rows, k: slab, n: columns}, warps, max(stages, 1))

    best, *others = _tiles(trips[m], trips[n], batches, unit, target)
    candidates = [candidate(*best)]
    if batches * trips[m] * trips[n] * depth >= _WORTH_TUNING:
        if math.prod(best) <= _WARPS * target.lanes * unit.sums:
            candidates.append(candidate(*best, _WARPS))
        candidates += [candidate(*tile) for tile in others[:_RIVALS]]
    # A small tile comes last, for an epilogue that leaves the others no room.
    candidates += [candidate(*tile) for tile in others if _SMALL_TILE <= 4 * math.prod(tile) <= math.prod(best)][:1]
    schedule = schedule_candidates(nest, (*batch, m, n), candidates, {n})
    schedule.is_dot = True
    if all(name in schedule.grid and trips[name] > 2 * schedule.blocks[name] for name in (m, n)):
        schedule.group = _GROUP
    return schedule


def _fuse_places(nest: Nest, node: Node) -> None:
    """A convolution's rows of pixels, or of taps, are too short for a tile. Several make one side."""
    variables = nest.variables
    own = own_loops(node, nest.stores[0])
    for operand, loops in own.items():
        if all(own.values()) and len(loops) > 1 and find_slides(nest, operand, loops, node.bound):
            while len(loops) > 1 and variables.typical(variables.extents[loops[-1]]) < _LONG_SIDE:
                fuse_loops(nest, loops.pop(-2), loops[-1])


def _narrowest_operands(node: Node) -> tuple[Node, ...]:
    """Tensor cores widen their operands themselves."""
    if all(operand.kind == "cast" for operand in node.operands):
        lhs, rhs = (operand.operands[0] for operand in node.operands)
        if lhs.dtype == rhs.dtype and lhs.dtype in WIDER_SUMS and WIDER_SUMS[lhs.dtype] == node.dtype:
            return lhs, rhs
    return node.operands


def _unit(dtype: DType, target: GpuTarget) -> _Unit:
    if dtype in WIDER_SUMS or dtype == FLOAT32 and target.tf32:
        return _Unit(
            target.matrix_rows, 32 if dtype.itemsize == 1 else 16, 128 // dtype.itemsize, 4096 // target.lanes, 96
        )
    return _Unit(_LEAST_SIDE, _LEAST_SIDE, _LEAST_SIDE, 256 // dtype.itemsize, 16)


def _tiles(rows: int, columns: int, batches: int, unit: _Unit, target: GpuTarget) -> list[tuple[int, int]]:
    """The tiles worth trying, those that should finish soonest first."""

    def sides(extent: int, least: int) -> list[int]:
        return [side for side in (16, 32, 64, 128, 256) if least <= side <= max(least, power_of_two(extent))]

    def time(tile: tuple[int, int]) -> tuple[float, int]:
        height, width = tile
        rounds = math.ceil(batches * math.ceil(rows / height) * math.ceil(columns / width) / target.processors)
        return rounds * (height * width + unit.reuse * (height + width)), height

    tiles = [(height, width) for height in sides(rows, unit.rows) for width in sides(columns, _LEAST_SIDE)]
    return sorted((tile for tile in tiles if math.prod(tile) <= 2 * _WARPS * target.lanes * unit.sums), key=time)

"""The two kinds of CPU loop that are cut in both directions: large transpositions, and sums over all pairs of rows."""

from __future__ import annotations

import math

from fusile.passes.target import WORTH_SHARING, CpuTarget
from fusile.passes.tiling.axes import stride
from fusile.passes.tiling.cpu.memory import footprint
from fusile.passes.tiling.nest import SUMS, Nest, cone
from fusile.passes.tiling.schedule import Schedule, Staging, cost_of

_RUN = 256
"""Bytes that a transposition reads from each row of its source."""
_SHORTEST_SUM = 8
_LONGEST_TERM = 12
_FEWEST_ROWS = 16


def stage_transposed(nest: Nest, grid: tuple[str, ...], target: CpuTarget) -> Schedule | None:
    """Each program turns a tile of the transposed inputs into scratch memory, and then works through it by rows.

    Every array is then read or written in long runs, a few at a time, and no pitch makes them evict each other.
    """
    if len(grid) < 2 or nest.serial or nest.whole or any(store.bound != grid for store in nest.stores):
        return None
    if any(node.kind in (*SUMS, "bind") for node in nest.nodes):
        return None
    *others, column = grid
    loads = [node for node in nest.nodes if node.kind == "load" and stride(nest, node, column) > 1]
    row = next((name for name in others if all(stride(nest, load, name) == 1 for load in loads)), None)
    if not loads or row is None or any(stride(nest, store, column) != 1 for store in nest.stores):
        return None
    size = max(load.dtype.itemsize for load in loads)
    rows, columns = (nest.variables.typical(nest.variables.extents[name]) for name in (row, column))
    if len(loads) > 4 or any(len(load.expressions) > 1 or load.dtype.itemsize < 4 for load in loads):
        return None
    if min(rows, columns) * size < _RUN or footprint(nest, loads[0]) < target.l2_bytes:
        return None
    lanes = target.vector_bytes // size
    others.remove(row)
    schedule = Schedule((*others, row, column), {column: min(4 * lanes, 64)}, frozenset([column]))
    width = max(target.l2_bytes // 4 // len(loads) // _RUN // 64, 1) * 64
    schedule.chunks.update(dict.fromkeys(others, 1) | {row: _RUN // size, column: width})
    schedule.staging = Staging(loads, row, column, min(lanes, 16), len(others))
    schedule.cycles = 1 + sum(map(cost_of, nest.nodes)) / (2 * lanes)
    return schedule


def tile_pairs(nest: Nest, grid: tuple[str, ...], target: CpuTarget) -> Schedule | None:
    """For a sum whose terms come from one row of each of two arrays, as a distance's do: a tile of sums in registers.

    Each load then serves several sums, as in a matrix product.
    """
    sums = [node for node in nest.nodes if node.kind in SUMS]
    if not sums or sums[0].kind != "reduce" or len(sums[0].bound) != 1 or nest.serial or not grid:
        return None
    total, (step,) = sums[0], sums[0].bound
    trips = {name: nest.variables.typical(nest.variables.extents[name]) for name in (*total.free, step)}
    terms = [node for node in cone(total.operands) if step in node.free]
    if trips[step] < _SHORTEST_SUM or sum(map(cost_of, terms)) > _LONGEST_TERM or total.dtype.itemsize < 4:
        return None
    if any(node.kind == "bind" or len(node.expressions) > 1 for node in terms):
        return None
    if math.prod(trips.values()) < WORTH_SHARING:
        return None
    lanes = target.vector_bytes // total.dtype.itemsize
    accesses = [node for node in nest.nodes if node.kind in ("load", "store")]
    for column in sorted(name for name in total.free if trips[name] >= lanes):
        vectors = [load for load in terms if load.kind == "load" and column in load.free]
        rows = [name for name in grid if name in total.free and all(name not in load.free for load in vectors)]
        # Vectors run across the rows of one array, so that no sum has to be taken across their lanes.
        turned = [node for node in accesses if stride(nest, node, column) > 1]
        if not vectors or not rows or trips[rows[-1]] < _FEWEST_ROWS:
            continue
        if not all(x in vectors and x.free == {column, step} and stride(nest, x, step) == 1 for x in turned):
            continue
        if column not in grid and sum(footprint(nest, load) for load in turned) > target.l2_bytes:
            continue
        # Each sum has a term in flight beside it.
        blocks = {rows[-1]: min((target.registers - 4) // 4, 4), column: lanes * min(trips[column] // lanes, 2)}
        schedule = Schedule(grid, blocks, frozenset([column]), sums_pairs=True)
        schedule.staging = Staging(turned, step, column, min(lanes, 16), 0) if turned else None
        schedule.chunks = {rows[-1]: _FEWEST_ROWS * blocks[rows[-1]]} if turned else {}
        return schedule
    return None

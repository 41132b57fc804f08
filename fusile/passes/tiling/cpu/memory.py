"""How a CPU's loops treat arrays that outgrow its caches: what they prefetch, and which stores pass the caches by."""

from __future__ import annotations

import math
from dataclasses import replace

from fusile.dialects.sizes import Size, exact_quotient, minimum, substitute, symbol
from fusile.passes.target import CACHE_LINE, CpuTarget
from fusile.passes.tiling.axes import stride
from fusile.passes.tiling.nest import SUMS, Nest, Node, cone
from fusile.passes.tiling.schedule import Schedule

_AHEAD = 4096
"""Bytes of gathered rows that are asked for before they are needed."""
_LONG_RUN = 2048
"""Bytes, from which a run is worth starting with a short block, so that the rest are whole lines."""


def footprint(nest: Nest, access: Node) -> int:
    """The bytes that a load or store typically touches."""
    variables = nest.variables
    moving = (variables.extents[name] for name in access.free if stride(nest, access, name))
    return math.prod(map(variables.typical, moving)) * access.dtype.itemsize


def plan_traffic(nest: Nest, schedule: Schedule, around: dict[Node, tuple[str, ...]], target: CpuTarget) -> None:
    """`around` has the loops that each node is computed in, outermost first."""
    # Of the accesses to one buffer, such as a stencil's, the last is the one that runs ahead.
    last = {node.detail: node for node in nest.nodes if node.kind in ("load", "store")}
    sizes = {node: footprint(nest, node) for node in last.values()}
    touched = sum(sizes.values())
    if touched <= 2 * target.l2_bytes or nest.serial or nest.scratch or nest.is_scatter or schedule.sums_pairs:
        return
    staged = schedule.staging.loads if schedule.staging else []
    bypasses = touched >= target.l3_bytes and target.triple.startswith("x86_64")
    for access, size in sizes.items():
        loops = [name for name in around[access] if name not in schedule.flat]
        along = next((name for name in loops if name in access.free and stride(nest, access, name) == 1), None)
        if along not in schedule.blocks or not access.free.issuperset(loops) or access in staged:
            continue
        if along and 8 * size >= min(touched, 8 * target.l2_bytes):
            is_soon_read = access.detail in nest.temporaries and 2 * size < target.l3_bytes
            if not (bypasses and not is_soon_read and along == loops[-1] and _bypass(nest, schedule, access, along)):
                _plan_prefetch(nest, schedule, access, loops, along, target)


def _bypass(nest: Nest, schedule: Schedule, access: Node, along: str) -> bool:
    """A line that is written whole need not be read from memory first, which saves a third of a copy's traffic."""
    line = CACHE_LINE // access.dtype.itemsize
    if access.kind != "store" or access.detail in nest.in_place or schedule.is_tiled or along not in schedule.simd:
        return False
    is_aligned = exact_quotient(substitute(access.expressions[0], {along: 0}), line) is not None
    run = nest.variables.typical(schedule.chunks.get(along) or nest.variables.extents[along])
    if schedule.blocks[along] < line or not is_aligned and run * access.dtype.itemsize < _LONG_RUN:
        return False
    schedule.uncached[access.detail] = is_aligned
    return True


def _plan_prefetch(
    nest: Nest, schedule: Schedule, access: Node, loops: list[str], along: str, target: CpuTarget
) -> None:
    """The hardware foresees one long run, and nothing else."""
    variables, rows = nest.variables, [name for name in loops if name != along]
    run, is_inner = variables.typical(variables.extents[along]) * access.dtype.itemsize, along == loops[-1]
    sums = [node for node in nest.nodes if node.kind in SUMS]
    later: dict[str, Size] = {}
    if binds := [operand for operand in access.operands if operand.kind == "bind"]:
        row = next((name for name in reversed(rows) if any(name in bind.free for bind in binds)), None)
        if row and row not in schedule.blocks and not any(node.kind in SUMS for node in cone(binds)):
            later[row] = minimum(symbol(row) + -(-_AHEAD // run), variables.extents[row] - 1)
    elif not rows:
        return
    elif is_inner and (schedule.is_tiled or schedule.staging):
        row = schedule.grid[-2]
        later[row] = symbol(row) + max(schedule.blocks.get(row, 1), 2)
    elif is_inner and along in schedule.simd and along not in schedule.grid and rows[-1] in schedule.grid:
        # The first pass over a row would only wait for memory, and the others only compute.
        if any(along in node.bound for node in sums):
            offset = substitute(access.expressions[0], {rows[-1]: symbol(rows[-1]) + (access.kind == "load")})
            schedule.second_pass.append((access.detail, offset))
    elif not is_inner and schedule.is_tiled:
        later[along] = symbol(along) + 2 * CACHE_LINE // access.dtype.itemsize
    elif (
        not is_inner and loops[0] != along and run <= _LONG_RUN and 4 * stride(nest, access, loops[0]) < target.l2_bytes
    ):
        # It walks down the columns of a band, whose rows are too short to be taken for runs.
        later[loops[0]] = symbol(loops[0]) + 1
        if any(other in sums for node in sums for other in cone(node.operands)):
            return schedule.second_pass.append((access.detail, substitute(access.expressions[0], later)))
    if later:
        schedule.prefetches[access] = _prefetch(nest, access, later)


def _prefetch(nest: Nest, access: Node, later: dict[str, Size]) -> Node:
    """Of what `access` will touch at a later point of the loops. An index that comes from data is loaded for it."""
    variables, values = nest.variables, dict(later)
    binds = [operand for operand in access.operands if operand.kind == "bind"]
    needed = {node for node in cone(binds) if not node.free.isdisjoint(later)}
    copies: dict[Node, Node] = {}

    def moved(node: Node) -> Node:
        expressions = tuple(substitute(expression, values) for expression in node.expressions)
        return replace(node, operands=tuple(copies.get(x, x) for x in node.operands), expressions=expressions)

    for node in filter(needed.__contains__, nest.nodes):
        copies[node] = moved(node)
        if node.kind == "bind":
            copies[node].detail = variables.fresh(variables.extents[node.detail], "g")
            values[node.detail] = symbol(copies[node].detail)
    prefetch = moved(replace(access, kind="prefetch", operands=tuple(binds), bound=()))
    nest.nodes += [*copies.values(), prefetch]
    return prefetch

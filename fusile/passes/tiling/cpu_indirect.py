"""A CPU's schedule of a contraction whose left operand has several loops on a side, as the windows of a convolution do.

That operand is never copied. Its offset is one for the row plus one for the step of the sum, and tables hold both, so
any layout, stride and dilation costs the same. Vectors run along a loop that only the right operand has.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence

from fusile.dialects.sizes import Size, coefficient_of, symbols_of
from fusile.dialects.types import DType
from fusile.passes.target import CpuTarget
from fusile.passes.tiling.axes import fuse_loops, stride
from fusile.passes.tiling.nest import SUMS, Nest, Node, cone
from fusile.passes.tiling.schedule import Schedule, own_loops

_MOST_POINTERS = 8
"""Each row of a register tile keeps its address in a general register."""
_STEP_BYTES = 192
"""For each step of a slab, the second-level cache should hold this many bytes of each element's column."""
_PACKING, _ROW_SETUP = 10, 6
"""Packing a column costs as much as this many rows do, and reading a row as much as this many columns."""
_MOST_ROWS = 1024
_TYPICAL_COLUMNS = 960


def fills_vectors(target: CpuTarget, dtype: DType, columns: int) -> bool:
    return 8 * columns * dtype.itemsize > 3 * target.vector_bytes


def register_tile(target: CpuTarget, dtype: DType, rows: int, columns: Size) -> tuple[int, int]:
    """How many rows, and how many vectors of columns, to accumulate in registers. Both are padded to whole tiles."""
    spare = 1 if target.has_fma and dtype.kind == "f" else 2
    vectors = math.ceil(
        (columns if isinstance(columns, int) else _TYPICAL_COLUMNS) * dtype.itemsize / target.vector_bytes
    )

    def cycles(shape: tuple[int, int]) -> float:
        height, width = shape
        step = max(height * width / 2, (height + width + 1) * 0.55, 4) + 0.1 * (height + 2 * width)
        return math.ceil(rows / height) * math.ceil(vectors / width) * step

    shapes = [(h, w) for h in range(1, _MOST_POINTERS + 1) for w in range(1, 5)]
    return min(((h, w) for h, w in shapes if h * w + w + spare <= target.registers), key=cycles)


def schedule_indirect(nest: Nest, target: CpuTarget) -> Schedule | None:
    """None unless an operand is a plain load with more loops than a matrix, and the other can fill vectors."""
    node = nest.contraction
    if node is None or any(other.kind in SUMS and other.bound for other in nest.nodes if other is not node):
        return None
    extents, store = nest.variables.extents, nest.stores[0]
    trips = {name: nest.variables.typical(extents[name]) for name in (*store.bound, *node.bound)}
    own = own_loops(node, store)
    lhs, rhs = sorted(
        node.operands, key=lambda x: (not _is_affine(x), -len(own[x]), -math.prod(map(trips.get, own[x])))
    )
    if not (own[lhs] and own[rhs] and _is_affine(lhs)) or len(node.bound) == 1 and len(own[lhs]) <= 2:
        return None
    n = max(own[rhs], key=trips.__getitem__)
    if not fills_vectors(target, node.dtype, trips[n]):
        return None
    node.operands = lhs, rhs
    batch = [name for name in store.bound if name != n and name not in own[lhs]]
    packed = _accesses(cone([rhs]))
    finishing = _accesses(nest.nodes) - packed - {lhs}
    node.bound = tuple(sorted(node.bound, key=lambda name: -max((stride(nest, x, name) for x in packed), default=0)))
    steps, rows = _at_most_two(nest, node.bound, packed), _at_most_two(nest, own[lhs], finishing)

    size = node.dtype.itemsize
    blocks = min(_cuts(nest, steps, target.l2_bytes // _STEP_BYTES // size, 1, 1), key=lambda cut: _count(nest, cut))
    slab = math.prod(blocks.values())
    all_rows, batches = (math.prod(_trips(nest, name) for name in names) for names in (rows, batch))
    height, vectors = register_tile(target, node.dtype, min(all_rows, _MOST_ROWS), extents[n])
    width = vectors * target.vector_bytes // size
    most_columns = max(target.l2_bytes // 2 // (max(slab, 256) * size), width)

    def time(tile: tuple[dict[str, int], dict[str, int]]) -> float:
        rounds = math.ceil(batches * _count(nest, tile[0]) * _count(nest, tile[1]) / target.cores)
        tall, wide = (math.prod(min(block, _trips(nest, name)) for name, block in cut.items()) for cut in tile)
        return rounds * (math.ceil(tall / height) * height + _PACKING) * (math.ceil(wide / width) * width + _ROW_SETUP)

    tries = 4 * target.cores
    cuts = _cuts(nest, rows, _MOST_ROWS, height, tries), _cuts(nest, [n], most_columns, width, tries)
    for cut in min(((down, across) for down in cuts[0] for across in cuts[1]), key=time):
        blocks |= cut
    batch += [name for name in rows if blocks[name] == 1]
    grid = (*batch, n, *(name for name in rows if name not in batch))
    schedule = Schedule(grid, {name: block for name, block in blocks.items() if block > 1}, frozenset([n]))
    schedule.chunks = {name: blocks.get(name, 1) for name in grid}
    schedule.cycles = math.prod(_trips(nest, name) for name in steps) * size / target.vector_bytes
    schedule.is_dot, schedule.dot = True, ("indirect_dot", {})
    return schedule


def _trips(nest: Nest, name: str) -> int:
    return nest.variables.typical(nest.variables.extents[name])


def _accesses(nodes: Iterable[Node]) -> set[Node]:
    return {node for node in nodes if node.kind in ("load", "store")}


def _is_affine(node: Node) -> bool:
    if node.kind != "load" or node.operands or len(node.expressions) > 1:
        return False
    slopes = [coefficient_of(node.expressions[0], name) for name in node.free]
    return all(slope is not None and node.free.isdisjoint(symbols_of(slope)) for slope in slopes)


def _at_most_two(nest: Nest, loops: Sequence[str], accesses: set[Node]) -> list[str]:
    """Fuse `loops` into the longest inner one along which `accesses` stay linear, and an outer one for the rest."""
    *outer, inner = loops

    def continues(name: str) -> bool:
        slopes = [(coefficient_of(x.expressions[0], name), coefficient_of(x.expressions[0], inner)) for x in accesses]
        return all(b is None or a == b * nest.variables.extents[inner] for a, b in slopes)

    while outer and continues(outer[-1]):
        fuse_loops(nest, outer.pop(), inner)
    while len(outer) > 1:
        fuse_loops(nest, outer.pop(-2), outer[-1])
    return [*outer, inner]


def _cuts(nest: Nest, loops: Sequence[str], most: int, unit: int, tries: int) -> list[dict[str, int]]:
    """Blocks of one or two loops, of up to about `most` steps. The outer is blocked only over a whole inner."""

    def blocks(name: str, limit: int, unit: int, least: int) -> list[int]:
        length = _trips(nest, name)
        if not isinstance(nest.variables.extents[name], int):
            least = max(least, limit // 4)
        fewest = math.ceil(length / max(limit // unit * unit, 1))
        sizes = (max(math.ceil(length / parts), least) for parts in range(fewest, fewest + tries))
        return sorted({math.ceil(size / unit) * unit for size in sizes}, reverse=True)

    *outer, inner = loops
    cuts = [dict.fromkeys(outer, 1) | {inner: block} for block in blocks(inner, most, unit, 2)]
    if outer and isinstance(length := nest.variables.extents[inner], int) and 2 * length <= most:
        return [{outer[0]: block, inner: length} for block in blocks(outer[0], most // length, 1, 1)] + cuts
    return cuts


def _count(nest: Nest, blocks: dict[str, int]) -> int:
    return math.prod(math.ceil(_trips(nest, name) / block) for name, block in blocks.items())

"""A CPU's schedule of a contraction: each program makes one tile of the result, a slab of the inner axis at a time."""

from __future__ import annotations

import heapq
import math
from dataclasses import replace
from typing import NamedTuple

from fusile.dialects.sizes import Size
from fusile.dialects.types import DType
from fusile.passes.target import CACHE_LINE, CpuTarget
from fusile.passes.tiling.axes import fuse_loops, stride
from fusile.passes.tiling.cpu.loops import PROGRAM_CYCLES
from fusile.passes.tiling.nest import Nest, Node, cone
from fusile.passes.tiling.periods import decoding_turn
from fusile.passes.tiling.schedule import Schedule, crowds_cache, own_loops

MOST_VECTORS = 8
"""In a row of a register tile."""
FEW_ROWS = 64
"""Up to so many, reading the right operand from memory takes about as long as multiplying by it."""
_BRIEF_ROWS = 16
"""Of a group that streams its matrix."""
_TOO_SMALL = 512
"""Multiply-adds in one product, below which packing costs more than it saves."""
_WIDEST = 8192
"""Bytes in one row of a tile, unless its rows are streamed."""
_PAGE = 4096
_BYTES_PER_CYCLE = 16
_DEEPEST = 1024
"""Steps in a slab. More would save little, and the rounding error of a sum grows with them."""
_DEEPEST_STREAM = 256
"""Rows that are short are adjacent in memory, and so may be read many at a time."""
_STREAMED_ROWS = 16
"""Rows of the right operand that are read side by side when it is not packed."""
_TYPICAL = 960
"""Stands for a size that is large or unknown. Most tiles divide it."""
_MOST_STREAMS = 6
"""Columns of a tile of inner products. Each needs a register for its address, and perhaps one for its scale."""
_DECODING_REGISTERS = 6
_MOST_STREAMED = 16
"""Rows of the left operand."""
_IN_PLACE, _PACKED = 3, 16
"""Reading a row or column of an operand takes as long as multiplying it by so many of the other's."""
_ENOUGH_SUMS = 12
"""With fewer in registers, a load that is late leaves the multipliers idle."""
_TILE_CYCLES = 200
"""To start one."""
_STREAM_COST = 256
"""Elements that could be read while the hardware notices that a row has begun."""
_MOST_DEALT = 32
"""So few tiles are dealt to the cores one by one, since the narrow ones at the edges then matter."""
_STEPS_PER_ROW = 16
"""A sum so long, for each row, repays adding up the lanes of each result, or storing it with a stride."""


class _Product(NamedTuple):
    """Its loops are the rows, if it has any, the columns and the steps of the sum."""

    left: Node
    right: Node
    m: str | None
    n: str
    k: str


class _Limits(NamedTuple):
    slab: int
    columns: int
    """The most that a tile may have."""
    streams: bool
    row_cost: float
    column_cost: float
    """What a tile spends to read each of its rows or columns, as the columns or rows that take as long to multiply."""


def inner_product_tile(target: CpuTarget, dtype: DType, rows: Size) -> tuple[int, int]:
    """How many rows and columns to accumulate, with a register for each sum."""
    height, width = register_tile(target, dtype, rows, _TYPICAL * target.vector_bytes)
    return height, min(width, _MOST_STREAMS)


def most_decoded_rows(target: CpuTarget) -> int:
    """How many sums fit beside the registers that decoding takes. For more rows, a matrix is decoded into panels."""
    return target.registers - _DECODING_REGISTERS


def register_tile(target: CpuTarget, dtype: DType, rows: Size, columns: Size) -> tuple[int, int]:
    """How many rows, and how many vectors of columns, to accumulate in registers."""
    lanes = target.vector_bytes // dtype.itemsize
    spare = 1 if target.has_fma and dtype.kind == "f" else 2
    vectors = -(-(columns if isinstance(columns, int) else _TYPICAL) // lanes)
    shapes = [(h, w) for h in range(1, 13) for w in range(1, MOST_VECTORS + 1)]
    # A step holds its columns in registers, unless only one row uses them.
    shapes = [(h, w) for h, w in shapes if h * w + (w if h > 1 else 1) + spare <= target.registers]
    return min(shapes, key=lambda shape: (_cycles(shape, rows, vectors), math.prod(shape)))


def panel_width(target: CpuTarget, dtype: DType, rows: Size, columns: int) -> int:
    """The best width for panels that are each one register tile wide, with the last one padded."""
    lanes = target.vector_bytes // dtype.itemsize
    tiles = {count: register_tile(target, dtype, rows, count * lanes) for count in range(1, 7)}
    whole = [count for count, tile in tiles.items() if tile[1] == count]
    return lanes * min(whole, key=lambda count: _cycles(tiles[count], rows, count) * -(-columns // (count * lanes)))


def _cycles(shape: tuple[int, int], rows: Size, vectors: int) -> float:
    """For one step of the sum: two multiply-adds or two loads a cycle, and four cycles before a sum can be added to."""
    height, width = shape
    full, rest = divmod(vectors, width)

    def step(n: int) -> float:
        sums = height * n
        return max(sums / (1.9 if sums < _ENOUGH_SUMS else 2), (height + n) * 0.55, 4) + 0.1 * (height + 2 * n)

    return -(-(rows if isinstance(rows, int) else _TYPICAL) // height) * (full * step(width) + (rest and step(rest)))


def schedule_contraction(nest: Nest, target: CpuTarget) -> Schedule | None:
    """None if the kernel is better off as a plain sum of products."""
    node = nest.contraction
    if node is None or (product := _orient(nest, node, target)) is None:
        return None
    _, _, m, n, k = product
    extents, size, store = nest.variables.extents, node.dtype.itemsize, nest.stores[0]
    lanes = target.vector_bytes // size
    height, width = register_tile(target, node.dtype, extents[m] if m else 1, extents[n])
    width *= lanes
    rows, columns, depth = (_trips(nest, name) for name in (m, n, k))
    batch = [name for name in store.bound if name not in (m, n)]
    batches = math.prod(_trips(nest, name) for name in batch)

    limits = _streamed(nest, product, (height, width), target) or _packed(nest, product, width, target)
    most_columns = max(width, limits.columns // width * width)
    most_rows = max(1, target.l2_bytes * 2 // (most_columns * size) // height) * height
    # A few rows stay together, since each tile would stream all of its columns again.
    unit = -(-rows // height) * height if limits.streams and rows <= FEW_ROWS else height
    most = max(most_rows, unit), most_columns
    # A group may have few rows to sum over. Its time then goes to storing, which is fastest in long runs.
    row_cost = 4 * _PACKED if nest.groups and nest.groups.loop == k else limits.row_cost
    costs = row_cost, limits.column_cost, _TILE_CYCLES * 2 * lanes / depth
    tile_rows, tile_columns = _share(rows, columns, batches, (unit, width), most, costs, target.cores)
    if m and not isinstance(extents[m], int):
        tile_rows = max(tile_rows, 16 * height)
    if not isinstance(extents[n], int):
        tile_columns = max(tile_columns, 2 * width)

    blocks = {n: tile_columns, k: max(limits.slab, 2)} | ({m: tile_rows} if m else {})
    cycles = depth / lanes + depth * size / _BYTES_PER_CYCLE / rows
    chunks: dict[str, Size] = {name: blocks.get(name, 1) for name in store.bound}
    if batch:
        chunks[batch[-1]] = math.ceil(PROGRAM_CYCLES / (cycles * rows * columns))
    # One tile after another then has the same rows, which the last-level cache keeps.
    grid = (*batch, *([m] if m else []), n)
    return Schedule(grid, blocks, frozenset([n]), chunks=chunks, cycles=cycles, streams=limits.streams, is_dot=True)


def schedule_brief(nest: Nest, usual: Schedule, rows: str, target: CpuTarget) -> Schedule | None:
    """For when the loop `rows` turns out to be no longer than its block there.

    A few rows stream the right operand instead of packing it. A few steps of a sum need no sums in memory.
    """
    node, extents = nest.contraction, nest.variables.extents
    if node is None or not usual.is_dot or usual.streams or rows in usual.simd or rows not in usual.blocks:
        return None
    (n,), (k,), (left, right), extent = usual.simd, node.bound, node.operands, extents[rows]
    if rows == k:
        return replace(usual, blocks=usual.blocks | {k: FEW_ROWS})
    height, vectors = register_tile(target, node.dtype, _BRIEF_ROWS, extents[n])
    tile = height, vectors * target.vector_bytes // node.dtype.itemsize
    extents[rows] = _BRIEF_ROWS
    limits = _streamed(nest, _Product(left, right, rows, n, k), tile, target)
    extents[rows] = extent
    if limits is None:
        return None
    sides = {rows: _BRIEF_ROWS, n: usual.blocks[n]}
    # Memory is read fastest in long runs, and with many rows there are enough such groups to share among the cores.
    if isinstance(extents[n], int) and _trips(nest, rows) > _BRIEF_ROWS:
        widest = _even_part(extents[n], max(limits.columns, _PAGE // node.dtype.itemsize))
        sides[n] = max(sides[n], -(-widest // tile[1]) * tile[1])
    blocks = usual.blocks | sides | {k: max(limits.slab, 2)}
    return replace(usual, blocks=blocks, chunks=usual.chunks | sides, streams=True)


def _trips(nest: Nest, name: str | None) -> int:
    return nest.variables.typical(nest.variables.extents[name]) if name else 1


def _runs_along(nest: Nest, operand: Node, name: str) -> bool:
    return all(stride(nest, load, name) <= 1 for load in cone([operand]) if load.kind == "load" and name in load.free)


def _decoding_turn(nest: Nest, product: _Product, target: CpuTarget) -> int | None:
    """If the right operand is decoded along the inner axis, the steps of which a slab must be a multiple."""
    right, k, nodes = product.right, product.k, list(cone([product.right]))
    loads = [(x.expressions[0], x.dtype) for x in nodes if x.kind == "load"]
    sizes, lanes = (size for x in nodes for size in x.expressions), target.vector_bytes // right.dtype.itemsize
    return decoding_turn(loads, sizes, k, nest.variables.extents[k], right.dtype, lanes)


def _orient(nest: Nest, node: Node, target: CpuTarget) -> _Product | None:
    """Choose the right operand, along whose columns vectors run, and leave the sum one loop."""
    store, lanes = nest.stores[0], target.vector_bytes // node.dtype.itemsize
    left, right = node.operands
    own = own_loops(node, store)
    if not own[left] and not own[right]:
        return None
    # That is along the result's fastest axis, unless it is much shorter than a vector.
    n = max(own[left] + own[right], key=lambda name: (min(4 * _trips(nest, name), lanes), store.bound.index(name)))
    if n in own[left]:
        left, right = right, left
    m = max(own[left], key=lambda name: _trips(nest, name), default=None)
    if math.prod(_trips(nest, name) for name in (*node.bound, m, n)) < _TOO_SMALL:
        return None
    while len(node.bound) > 1:
        fuse_loops(nest, *node.bound[-2:])
    (k,) = node.bound

    # A few columns that would leave many lanes idle become the rows, and the large operand is streamed.
    columns = nest.variables.extents[n]
    if m and isinstance(columns, int) and 5 * (-columns % lanes) >= columns:
        is_long = min(_trips(nest, k), 2 * _trips(nest, m)) >= _STEPS_PER_ROW * max(columns, lanes)
        if is_long and columns < 2 * lanes and (_runs_along(nest, left, k) or _runs_along(nest, left, m)):
            left, right, m, n = right, left, n, m
    node.operands = left, right
    return _Product(left, right, m, n, k)


def _streamed(nest: Nest, product: _Product, tile: tuple[int, int], target: CpuTarget) -> _Limits | None:
    """If the right operand is used too few times to be worth packing, or is a panel already."""
    _, right, m, n, k = product
    extents, size = nest.variables.extents, right.dtype.itemsize
    rows, columns, depth = (_trips(nest, name) for name in (m, n, k))
    if right.kind == "load" and stride(nest, right, n) == 1 and stride(nest, right, k) == extents[n] == tile[1]:
        return _packed(nest, product, tile[1], target)._replace(streams=True, column_cost=_IN_PLACE)
    if m and not isinstance(extents[m], int):
        return None
    if not _runs_along(nest, right, n):
        turn = _decoding_turn(nest, product, target)
        most = min(most_decoded_rows(target) if turn else FEW_ROWS // 2, depth // _STEPS_PER_ROW)
        if rows > most or not (turn or _runs_along(nest, right, k)):
            return None
        slab = min(target.l2_bytes // 2 // rows, 4 * _PAGE) // size
        return _Limits(_even_part(extents[k], slab, turn or CACHE_LINE), _WIDEST // size, True, _PACKED, 0)
    if rows > (_MOST_STREAMED if columns * depth * size > target.l1_bytes else 2 * tile[0]):
        return None
    loads = [x for x in cone([right]) if x.kind == "load" and {n, k} <= x.free]
    is_crowded = any(crowds_cache(stride(nest, x, k), x.dtype) for x in loads)
    uses = rows * max((size // x.dtype.itemsize for x in loads), default=1)
    slab = min((6 if is_crowded else 8) * uses, _STREAMED_ROWS)
    # A line that takes several loads must stay in cache between them, and few rows gain little from a deep slab.
    if target.vector_bytes < CACHE_LINE and (is_crowded or rows <= tile[0]):
        slab = min(slab, _STREAMED_ROWS // 2)
    if isinstance(extents[n], int):
        slab = max(slab, min(target.l1_bytes // 4 // (columns * size), _DEEPEST_STREAM))
    return _Limits(_even_part(extents[k], slab), target.l1_bytes // (rows * size), True, _STREAM_COST / rows, 0)


def _packed(nest: Nest, product: _Product, width: int, target: CpuTarget) -> _Limits:
    """The panels get less than half of the second-level cache, since pages fall unevenly on its sets.

    Deep slabs load and store the sums least often. Wide ones compute or fetch the left operand least often, and
    read the right in longer runs.
    """
    left, right, m, n, k = product
    size, rows, depth = left.dtype.itemsize, _trips(nest, m), _trips(nest, k)
    room = target.l2_bytes * 3 // 8 // size
    is_plain = left.kind == "load" and stride(nest, left, k) == 1
    if rows <= FEW_ROWS and _runs_along(nest, right, n) and _trips(nest, n) * depth > room:
        # The next slab is prefetched beside the panels.
        slab, room = max(2 * rows, room // 2 // _trips(nest, n)), room * 2 // 3
    elif is_plain and rows * depth * size <= 16 * target.l2_bytes:
        slab = room // (2 * width)
    else:
        slab = room // (min(8 if is_plain else 12, math.ceil(_trips(nest, n) / width) + 1) * width)
    extent = nest.variables.extents[k]
    slab = min(slab, _DEEPEST, _DEEPEST if isinstance(extent, int) else max(depth, 256))
    slab = _even_part(extent, slab, _decoding_turn(nest, product, target) or 4)
    columns = min(room // min(slab, max(depth, 64)), _WIDEST // size)
    return _Limits(slab, columns, False, _IN_PLACE if is_plain else _PACKED, _PACKED)


def _even_part(extent: Size, most: int, step: int = 1) -> int:
    """The size of the fewest equal parts that are no larger than `most`, as a multiple of `step` if several."""
    most = max(most // step, 1) * step
    if not isinstance(extent, int):
        return most
    return min(extent, math.ceil(extent / math.ceil(extent / most) / step) * step)


def _share(
    rows: int,
    columns: int,
    batches: int,
    unit: tuple[int, int],
    most: tuple[int, int],
    costs: tuple[float, float, float],
    cores: int,
) -> tuple[int, int]:
    """The tile that finishes soonest, counting its packing, and the cores that a last round leaves idle.

    `costs` are for each row, each column and each tile, in results that take as long.
    """
    per_row, per_column, per_tile = costs

    def sizes(extent: int, step: int, limit: int) -> set[int]:
        fewest = math.ceil(extent / limit)
        counts = {*range(fewest, fewest + 8), *(n << shift for n in (2, 3) for shift in range(cores.bit_length() + 1))}
        return {math.ceil(extent / count / step) * step for count in counts if count >= fewest}

    def parts(extent: int, size: int) -> list[int]:
        return [size] * (extent // size) + [extent % size] * bool(extent % size)

    def cost(height: int, width: int) -> float:
        return -(-height // unit[0]) * unit[0] * (width + per_row) + per_column * width + per_tile

    def time(tile: tuple[int, int]) -> float:
        down, across = math.ceil(rows / tile[0]), math.ceil(columns / tile[1])
        if (count := batches * down * across) > _MOST_DEALT:
            end = math.ceil(count / cores) * cost(math.ceil(rows / down), math.ceil(columns / across))
        else:
            ends = [0.0] * cores
            for each in [cost(h, w) for h in parts(rows, tile[0]) for w in parts(columns, tile[1])] * batches:
                heapq.heapreplace(ends, ends[0] + each)
            end = max(ends)
        # Cores seldom run at one speed, and the slowest holds up the others for part of a tile.
        return end + cost(min(tile[0], rows), min(tile[1], columns)) / 8

    tiles = [(h, w) for h in sizes(rows, unit[0], most[0]) for w in sizes(columns, unit[1], most[1])]
    return min(sorted(tiles), key=time)

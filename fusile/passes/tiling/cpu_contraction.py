"""A CPU's schedule of a contraction: each program makes one tile of the result, a slab of the inner axis at a time."""

from __future__ import annotations

import math

from fusile.dialects.sizes import Size
from fusile.dialects.types import DType
from fusile.passes.target import CACHE_LINE, CpuTarget
from fusile.passes.tiling.axes import fuse_loops, stride
from fusile.passes.tiling.cpu_loops import PROGRAM_CYCLES
from fusile.passes.tiling.nest import Nest, cone
from fusile.passes.tiling.schedule import Schedule, own_loops

_TOO_SMALL = 512
"""Multiply-adds in one product, below which packing costs more than it saves."""
_WIDEST = 8192
"""Bytes in one row of a tile."""
_BYTES_PER_CYCLE = 16
_DEEPEST_STREAM = 256
"""Rows that are short are adjacent in memory, and so may be read many at a time."""
_STREAMED_ROWS = 16
"""Rows of the right operand that are read side by side when it is not packed."""


def register_tile(target: CpuTarget, dtype: DType, rows: Size, columns: Size) -> tuple[int, int]:
    """How many rows, and how many vectors of columns, to accumulate in registers."""
    lanes = target.vector_bytes // dtype.itemsize
    spare = 1 if target.has_fma and dtype.kind == "f" else 2
    vectors = -(-(columns if isinstance(columns, int) else 960) // lanes)
    shapes = [(h, w) for h in range(1, 13) for w in range(1, 9) if h * w + w + spare <= target.registers]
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
    steps = [max(height * n / 2, (height + n) * 0.55, 4) + 0.1 * (height + 2 * n) if n else 0 for n in (width, rest)]
    return -(-(rows if isinstance(rows, int) else 960) // height) * (full * steps[0] + steps[1])


def schedule_contraction(nest: Nest, target: CpuTarget) -> Schedule | None:
    """None if the kernel is better off as a plain sum of products."""
    node = nest.contraction
    if node is None:
        return None
    variables, store = nest.variables, nest.stores[0]
    trips = {name: variables.typical(variables.extents[name]) for name in (*store.bound, *node.bound)}
    lhs, rhs = node.operands
    own = own_loops(node, store)
    if not own[lhs] and not own[rhs]:
        return None

    # Vectors run along the result's fastest axis, unless that is much shorter than one.
    lanes = target.vector_bytes // node.dtype.itemsize
    n = max(own[lhs] + own[rhs], key=lambda name: (min(4 * trips[name], lanes), store.bound.index(name)))
    if n in own[lhs]:
        lhs, rhs = rhs, lhs
    m = max(own[lhs], key=trips.__getitem__, default=None)
    if math.prod(trips[name] for name in (*node.bound, n)) * (trips[m] if m else 1) < _TOO_SMALL:
        return None
    node.operands = lhs, rhs
    while len(node.bound) > 1:
        fuse_loops(nest, *node.bound[-2:])
    (k,) = node.bound

    extents, size = variables.extents, node.dtype.itemsize
    height, width = register_tile(target, node.dtype, extents[m] if m else 1, extents[n])
    width *= lanes
    rows, columns, depth = trips[m] if m else 1, trips[n], variables.typical(extents[k])
    batch = [name for name in store.bound if name not in (m, n)]
    batches = math.prod(trips[name] for name in batch)
    loads = [load for load in cone([rhs]) if load.kind == "load" and n in load.free]
    runs_along = all(stride(nest, load, n) <= 1 for load in loads)
    # It is used too few times to be worth packing, or it is a panel already.
    is_short = not m or isinstance(extents[m], int) and rows <= 2 * height
    is_panel = rhs.kind == "load" and stride(nest, rhs, k) == extents[n] == width
    streams = runs_along and (is_short or is_panel)
    if streams and not is_panel:
        # A line that takes several loads must stay in cache between them, and a power-of-two pitch allows few.
        slab = min(6 * rows, _STREAMED_ROWS if target.vector_bytes >= CACHE_LINE else _STREAMED_ROWS // 2)
        if isinstance(extents[n], int):
            slab = max(slab, min(target.l1_bytes // 4 // (columns * size), _DEEPEST_STREAM))
        slab = _even_part(extents[k], slab)
        most_columns = target.l1_bytes // 2 // (rows * size)
    else:
        # Half of the second-level cache holds the panels, which are then at least two cache lines wide.
        slab = _even_part(extents[k], target.l2_bytes // 256 // size)
        most_columns = target.l2_bytes // 2 // (min(slab, max(depth, 64)) * size)
    most_columns = max(width, min(most_columns, _WIDEST // size) // width * width)
    most_rows = max(height, target.l2_bytes * 2 // (most_columns * size) // height * height)
    tile_rows, tile_columns = _share(rows, columns, batches, (height, width), (most_rows, most_columns), target.cores)
    if m and not isinstance(extents[m], int):
        tile_rows = max(tile_rows, 16 * height)
    if not isinstance(extents[n], int):
        tile_columns = max(tile_columns, 2 * width)

    blocks = {n: tile_columns, k: max(slab, 2)} | ({m: tile_rows} if m else {})
    cycles = depth / lanes + depth * size / _BYTES_PER_CYCLE / rows
    chunks: dict[str, Size] = {name: blocks.get(name, 1) for name in store.bound}
    if batch:
        chunks[batch[-1]] = math.ceil(PROGRAM_CYCLES / (cycles * rows * columns))
    grid = (*batch, n, *([m] if m else []))
    return Schedule(grid, blocks, frozenset([n]), chunks=chunks, cycles=cycles, streams=streams, is_dot=True)


def _even_part(extent: Size, most: int) -> int:
    """The size of the fewest equal parts that are no larger than `most`."""
    if not isinstance(extent, int):
        return most
    return math.ceil(extent / math.ceil(extent / most))


def _share(
    rows: int, columns: int, batches: int, unit: tuple[int, int], most: tuple[int, int], cores: int
) -> tuple[int, int]:
    """The tile that finishes soonest, counting its packing, and the cores that a last round leaves idle."""

    def sizes(extent: int, step: int, limit: int) -> set[int]:
        fewest = math.ceil(extent / limit)
        return {math.ceil(extent / parts / step) * step for parts in range(fewest, fewest + 4 * cores)}

    def time(tile: tuple[int, int]) -> float:
        height, width = tile
        rounds = math.ceil(batches * math.ceil(rows / height) * math.ceil(columns / width) / cores)
        height, width = min(height, rows), min(width, columns)
        return rounds * (height * width + 12 * width + 6 * height)

    tiles = [(h, w) for h in sizes(rows, unit[0], most[0]) for w in sizes(columns, unit[1], most[1])]
    return min(sorted(tiles), key=time)

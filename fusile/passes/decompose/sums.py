"""Rules for reductions and running sums."""

from __future__ import annotations

from mlir import ir

from fusile.dialects.elementwise import neutral
from fusile.dialects.reading import Op
from fusile.dialects.sizes import Size, ceil_divide, division_depth, is_nonnegative, product
from fusile.dialects.tile import can_scan
from fusile.dialects.types import FLOAT32, FLOAT64, HALVES, Shape, TensorType
from fusile.passes.decompose.chunks import even_chunk, padded, remainder, replaced, span, whole_chunks
from fusile.passes.rewrite import Rewriter
from fusile.passes.target import ENOUGH_ROWS, LONG_PROGRAM, WORTH_SHARING, CpuTarget, GpuTarget, Target

_CHUNK = 1 << 14
_FEWEST_CHUNK_ROWS = 16
_CACHE_WAY = 4096
_GPU_CHUNK = LONG_PROGRAM // 4
_BAND = 32
"""Adjacent columns that one GPU program takes, so that it reads whole lines of memory."""


def accumulate_in_float32(r: Rewriter, op: Op) -> ir.Value | None:
    if op.type.dtype not in HALVES:
        return None
    wide = r.op(op.name, *(r.op("cast", operand, dtype=FLOAT32) for operand in op.operands), **op.attributes)
    return r.op("cast", wide, dtype=op.type.dtype)


def split_reduction(r: Rewriter, op: Op, target: Target) -> ir.Value | None:
    """Reduce chunks of the outermost reduced axis, and then their results.

    That gives threads something to share when few results come from many elements. It also lets a reduction down the
    columns of a large array read a band of rows at a time.
    """
    (x,), axes, combine = op.operands, op.attributes["axes"], op.attributes["combine"]
    shape = r.type_of(x).shape
    reduced = [axis for axis, size in enumerate(shape) if size != 1 and axis in axes]
    if not reduced:
        return None
    axis = next((axis for axis in reduced if r.typical(shape[axis]) >= ENOUGH_ROWS), reduced[0])
    if isinstance(target, CpuTarget):
        rows = _rows_for_threads(r, r.type_of(x), axes, axis, target)
    else:
        rows = _rows_for_programs(r, shape, axes, axis, target)
    others = tuple(a + (a > axis) for a in axes if a != axis)
    if rows is None or rows == 1 and not others or is_nonnegative(rows - shape[axis]):
        return None

    within = tuple(sorted((axis + 1, *others)))
    is_deep = rows * r.typical(product(shape[a] for a in axes if a != axis)) >= 2 * _FEWEST_CHUNK_ROWS
    if combine == "add" and is_deep and (deviation := _deviation(r, x, axes)):
        partials = _squares_about_own_means(r, *deviation, axis, rows, within)
    else:
        partials = r.op("reduce", whole_chunks(r, x, axis, rows), combine=combine, axes=within)
    result = r.op("reduce", partials, combine=combine, axes=(axis - sum(a < axis for a in axes),))
    if shape[axis] % rows == 0:
        return result
    return r.op(combine, result, r.op("reduce", remainder(r, x, axis, rows), combine=combine, axes=axes))


def _deviation(r: Rewriter, square: ir.Value, axes: tuple[int, ...]) -> tuple[ir.Value, ir.Value] | None:
    """The array and its mean along `axes`, if `square` is that of their difference."""
    product = r.producer(square, "multiply")
    if product is None or len(set(product.operands)) > 1 or product.type.dtype not in (FLOAT32, FLOAT64):
        return None
    difference = r.producer(product.operands[0], "subtract")
    centre = difference and r.producer(difference.operands[1], "broadcast")
    if not difference or not centre:
        return None
    x, sizes = difference.operands[0], dict(zip(centre.attributes["axes"], r.type_of(centre.operands[0]).shape))
    is_fixed = all(sizes.get(axis, 1) == 1 for axis in axes)
    return (x, centre.result) if is_fixed and _is_mean_of(r, centre.operands[0], x, axes) else None


def _is_mean_of(r: Rewriter, centre: ir.Value, x: ir.Value, axes: tuple[int, ...]) -> bool:
    """An infinity in `x` gives NaN about its chunk's mean, as about the whole's. About other centres it does not."""
    steps = [centre]
    while (op := r.producers.get(steps[-1])) is not None and op.name in ("reshape", "cast", "multiply", "divide"):
        steps.append(op.operands[0])
    # Equal ops are merged, so asking for the sum again finds it, however it was split.
    return op is not None and op.name in ("reduce", "add") and r.op("reduce", x, combine="add", axes=axes) in steps


def _squares_about_own_means(
    r: Rewriter, x: ir.Value, centre: ir.Value, axis: int, rows: int, within: tuple[int, ...]
) -> ir.Value:
    """Each chunk's sum of (x - centre)**2, from sums that do not wait for the centre, so that x is read only once.

    With `p` the chunk's mean as rounded, and `d = p - centre`, that is `sum((x - p)**2) + d*(2*sum(x - p) + count*d)`.
    Nothing in it cancels.
    """
    chunks = whole_chunks(r, x, axis, rows)
    shape, dtype = r.type_of(chunks)
    kept = tuple(a for a in range(len(shape)) if a not in within)
    sums = r.op("reduce", chunks, combine="add", axes=within)
    like = r.type_of(sums)
    count = r.op("cast", r.op("size", value=product(shape[a] for a in within)), dtype=dtype)
    count = r.op("broadcast", count, shape=like.shape, axes=())
    means = r.op("divide", sums, count)
    rest = r.op("subtract", chunks, r.op("broadcast", means, shape=shape, axes=kept))
    first, second = (r.op("reduce", y, combine="add", axes=within) for y in (rest, r.op("multiply", rest, rest)))
    centres = whole_chunks(r, centre, axis, rows)
    for a in within:
        centres = span(r, centres, a, 0, 1)
    centres = r.op("reshape", centres, shape=like.shape)
    d = r.op("subtract", means, centres)
    slope = r.op("add", r.op("add", first, first), r.op("multiply", count, d))
    # Underflow must not take the total below zero, nor overflow make it NaN.
    moved = r.op("maximum", r.op("multiply", d, slope), r.op("negative", second))
    overflows = r.op("equal", second, r.op("constant", value=dtype.type("inf"), shape=like.shape))
    return r.op("add", second, r.op("where", overflows, r.op("absolute", centres), moved))


def _rows_for_threads(r: Rewriter, x: TensorType, axes: tuple[int, ...], axis: int, target: CpuTarget) -> int | None:
    """How much of `axis` a chunk should have, if it is to be split."""
    length, inner = r.typical(x.shape[axis]), r.typical(product(x.shape[axis + 1 :]))
    few_results = r.typical(product(size for a, size in enumerate(x.shape) if a not in axes)) < ENOUGH_ROWS
    if r.typical(x.size) < WORTH_SHARING:
        return None
    if _fastest(x.shape) in axes:
        rows = max(1, _CHUNK // inner) if few_results else length
    elif few_results or length * inner * x.dtype.itemsize > target.l2_bytes // 2:
        rows = max(_FEWEST_CHUNK_ROWS, _CHUNK // inner)
        if inner * x.dtype.itemsize % _CACHE_WAY == 0:
            rows = _FEWEST_CHUNK_ROWS // 2  # They all fall in one set of the first-level cache, which holds no more.
    else:
        return None
    rows = even_chunk(x.shape[axis], rows)
    return rows if length >= 2 * rows else None


def _rows_for_programs(r: Rewriter, shape: Shape, axes: tuple[int, ...], axis: int, target: GpuTarget) -> int | None:
    if shape[axis] == 1:
        return None
    results = r.typical(product(size for a, size in enumerate(shape) if a not in axes))
    band = 1 if _fastest(shape) in axes else min(_BAND, r.typical(shape[_fastest(shape)]))
    programs, across = -(-results // band), band * r.typical(product(shape[a] for a in axes if a != axis))
    length = longest_likely(r, shape[axis]) if programs < ENOUGH_ROWS else r.typical(shape[axis])
    if not target.starves(programs, programs * across * length):
        return None
    # Chunks that are a whole number of loads start on the boundary of one.
    rows = even_chunk(shape[axis], 1 << max(_GPU_CHUNK // across, 1).bit_length() - 1, 16 if band == 1 else 1)
    return rows if length >= 2 * rows else None


def longest_likely(r: Rewriter, length: Size) -> int:
    """A size that the caller chooses may be huge, which costs one program dearly. A count of chunks is not."""
    is_free = not isinstance(length, int) and not division_depth(length)
    return max(r.typical(length), 4 * LONG_PROGRAM if is_free else 0)


def _fastest(shape: Shape) -> int:
    return max(axis for axis, size in enumerate(shape) if size != 1)


def split_cumulate(r: Rewriter, op: Op, target: GpuTarget) -> ir.Value | None:
    """Run along each chunk, then along the chunks' totals, and combine each chunk with all that came before it."""
    (x,), axis, combine, shape = op.operands, op.attributes["axis"], op.attributes["combine"], op.type.shape
    rows = _rows_for_programs(r, shape, (axis,), axis, target) if can_scan(combine, op.type.dtype) else None
    if rows is None:
        return None
    count, nothing = ceil_divide(shape[axis], rows), neutral(combine, op.type.dtype)
    chunks = r.op(
        "cumulate",
        whole_chunks(r, padded(r, x, axis, count * rows, nothing), axis, rows),
        **op.attributes | {"axis": axis + 1},
    )
    totals = r.op("reshape", span(r, chunks, axis + 1, rows - 1, 1), shape=replaced(shape, axis, count))
    first = r.op("constant", value=nothing, shape=replaced(shape, axis, 1))
    before = r.op("cumulate", span(r, r.op("concatenate", first, totals, axis=axis), axis, 0, count), **op.attributes)
    kept = tuple(a + (a > axis) for a in range(len(shape)))
    whole = r.op(combine, r.op("broadcast", before, shape=r.type_of(chunks).shape, axes=kept), chunks)
    return span(r, r.op("reshape", whole, shape=replaced(shape, axis, count * rows)), axis, 0, shape[axis])


def split_argreduce(r: Rewriter, op: Op, target: GpuTarget) -> ir.Value | None:
    """Find each chunk's extremum and its position, and then take the position from the first chunk that is best."""
    (x,), axis, combine = op.operands, op.attributes["axis"], op.attributes["combine"]
    shape, dtype = r.type_of(x)
    rows = _rows_for_programs(r, shape, (axis,), axis, target)
    if rows is None:
        return None
    count = ceil_divide(shape[axis], rows)
    chunks = whole_chunks(r, padded(r, x, axis, count * rows, neutral(combine, dtype)), axis, rows)
    within = r.op("argreduce", chunks, combine=combine, axis=axis + 1)
    winner = r.op("argreduce", r.op("reduce", chunks, combine=combine, axes=(axis + 1,)), **op.attributes)
    like = r.type_of(within)
    numbers = r.op("broadcast", r.op("iota", shape=(count,)), shape=like.shape, axes=(axis,))
    others = tuple(a for a in range(len(shape)) if a != axis)
    wins = r.op("equal", numbers, r.op("broadcast", winner, shape=like.shape, axes=others))
    positions = r.op("add", r.op("multiply", numbers, r.splat(rows, like)), within)
    return r.op("reduce", r.op("where", wins, positions, r.splat(0, like)), combine="add", axes=(axis,))


def search_best_chunk(r: Rewriter, op: Op) -> ir.Value | None:
    """For one long row, find each chunk's extremum, which threads can share, and then search only the best chunk."""
    (x,), combine = op.operands, op.attributes["combine"]
    length = r.type_of(x).size
    if op.type.size != 1 or not isinstance(length, int) or length < 4 * _CHUNK:
        return None
    row, size = r.op("reshape", x, shape=(length,)), (_CHUNK,)
    chunks = whole_chunks(r, row, 0, _CHUNK)
    best = r.op("reduce", chunks, combine=combine, axes=(1,))
    rest = r.op("reduce", remainder(r, row, 0, _CHUNK), combine=combine, axes=(0,))
    best = r.op("concatenate", best, r.op("reshape", rest, shape=(1,)), axis=0)
    chunk = r.op("argreduce", best, combine=combine, axis=0)
    # The gather clamps what runs past the end, and a repeat of the last element never comes first.
    start = r.op("multiply", chunk, r.splat(_CHUNK, r.type_of(chunk)))
    positions = r.op("add", r.op("broadcast", start, shape=size, axes=()), r.op("iota", shape=size))
    within = r.op("argreduce", r.op("gather", row, positions, axes=(0,)), combine=combine, axis=0)
    return r.op("reshape", r.op("add", start, within), shape=op.type.shape)

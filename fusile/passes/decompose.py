"""Restates the ops that would make poor kernels as they stand, in terms of others."""

from __future__ import annotations

import functools

from mlir import ir

from fusile.dialects.array import OPS, split_subscripts
from fusile.dialects.opdef import Role
from fusile.dialects.reading import Op
from fusile.dialects.sizes import Size, product
from fusile.dialects.types import FLOAT32, Shape, kind_of
from fusile.passes import simplify
from fusile.passes.layout import follow_memory_order, memory_order, transpose_before_broadcast
from fusile.passes.rewrite import Rewriter, Rule, rewrite
from fusile.passes.target import Target

ENOUGH_ROWS = 8
"""Fewer independent rows than this do not keep threads busy. It is fixed, so that no sum's order depends on them."""
WORTH_SHARING = 1 << 16
"""Elements, above which a kernel should run on several threads."""

_CHUNK = 1 << 14
_FEWEST_CHUNK_ROWS = 16
_SHORT_CONTRACTION = 4
_FEW_PARTS = 4
_SMALL_CONCATENATION = 4096


def decompose(module: ir.Module, target: Target) -> ir.Module:
    """Follow memory order, split long reductions, make thin contractions sums, and write wide joins in pieces."""
    rules: dict[str, list[Rule]] = {name: list(rules) for name, rules in simplify.RULES.items()}
    for name, definition in OPS.items():
        if definition.role is Role.MAP or name == "reduce":
            rules[name].append(follow_memory_order)
    rules["transpose"].append(transpose_before_broadcast)
    rules["reduce"] += [accumulate_in_float32, functools.partial(split_reduction, cache_bytes=target.l2_bytes)]
    rules["argreduce"].append(search_best_chunk)
    rules["contract"] += [accumulate_in_float32, sum_products]
    return rewrite(module, rules, merge=True, at_roots={"concatenate": write_parts})


def accumulate_in_float32(r: Rewriter, op: Op) -> ir.Value | None:
    dtype = op.type.dtype
    if kind_of(dtype) != "f" or dtype.itemsize > 2:
        return None
    wide = r.op(op.name, *(r.op("cast", operand, dtype=FLOAT32) for operand in op.operands), **op.attributes)
    return r.op("cast", wide, dtype=dtype)


def split_reduction(r: Rewriter, op: Op, cache_bytes: int) -> ir.Value | None:
    """Reduce chunks of the outermost reduced axis, and then their results.

    That gives threads something to share when few results come from many elements. It also lets a reduction down the
    columns of a large array read a band of rows at a time.
    """
    (x,), axes, combine = op.operands, op.attributes["axes"], op.attributes["combine"]
    shape = r.type_of(x).shape
    lengths = [r.typical(size) for size in shape]
    size, order = r.typical(product(shape)), [axis for axis, length in enumerate(shape) if length != 1]
    reduced = [axis for axis in order if axis in axes]
    if size < WORTH_SHARING or not reduced:
        return None
    axis = next((axis for axis in reduced if lengths[axis] >= ENOUGH_ROWS), reduced[0])
    inner = r.typical(product(shape[a] for a in order[order.index(axis) + 1 :]))
    few_results = r.typical(op.type.size) < ENOUGH_ROWS
    if order[-1] in axes:
        rows = max(1, _CHUNK // inner) if few_results else lengths[axis]
    elif few_results or lengths[axis] * inner * op.type.dtype.itemsize > cache_bytes // 2:
        rows = max(_FEWEST_CHUNK_ROWS, _CHUNK // inner)
    else:
        return None
    if isinstance(shape[axis], int):
        rows = next((n for n in range(rows, 2 * rows) if lengths[axis] % n == 0), rows)
    others = tuple(a + (a > axis) for a in axes if a != axis)
    if lengths[axis] < 2 * rows or rows == 1 and not others:
        return None

    count = shape[axis] // rows
    chunks = r.op("reshape", _span(r, x, axis, 0, count * rows), shape=(*shape[:axis], count, rows, *shape[axis + 1 :]))
    partials = r.op("reduce", chunks, combine=combine, axes=tuple(sorted((axis + 1, *others))))
    result = r.op("reduce", partials, combine=combine, axes=(axis - sum(a < axis for a in axes),))
    if count * rows == shape[axis]:
        return result
    rest = _span(r, x, axis, count * rows, shape[axis] - count * rows)
    return r.op(combine, result, r.op("reduce", rest, combine=combine, axes=axes))


def search_best_chunk(r: Rewriter, op: Op) -> ir.Value | None:
    """For one long row, find each chunk's extremum, which threads can share, and then search only the best chunk."""
    (x,), combine = op.operands, op.attributes["combine"]
    length = r.type_of(x).size
    if op.type.size != 1 or not isinstance(length, int) or length < 4 * _CHUNK:
        return None
    row, count, size = r.op("reshape", x, shape=(length,)), length // _CHUNK, (_CHUNK,)
    chunks = r.op("reshape", _span(r, row, 0, 0, count * _CHUNK), shape=(count, _CHUNK))
    best = r.op("reduce", chunks, combine=combine, axes=(1,))
    rest = r.op("reduce", _span(r, row, 0, count * _CHUNK, length % _CHUNK), combine=combine, axes=(0,))
    best = r.op("concatenate", best, r.op("reshape", rest, shape=(1,)), axis=0)
    chunk = r.op("argreduce", best, combine=combine, axis=0)
    # The gather clamps what runs past the end, and a repeat of the last element never comes first.
    start = r.op("multiply", chunk, r.splat(_CHUNK, r.type_of(chunk)))
    positions = r.op("add", r.op("broadcast", start, shape=size, axes=()), r.op("iota", shape=size))
    within = r.op("argreduce", r.op("gather", row, positions, axes=(0,)), combine=combine, axis=0)
    return r.op("reshape", r.op("add", start, within), shape=op.type.shape)


def sum_products(r: Rewriter, op: Op) -> ir.Value | None:
    """A contraction that uses each element of its large operand once gains nothing from register tiles."""
    left, right, result = split_subscripts(op.attributes["subscripts"])
    sizes = {
        label: size for x, part in zip(op.operands, (left, right)) for label, size in zip(part, r.type_of(x).shape)
    }
    summed = [label for label in left if label not in result]
    depth = product(sizes[label] for label in summed)
    matrices = [
        (x, part)
        for x, part, other in zip(op.operands, (left, right), (right, left))
        if any(label not in other and sizes[label] != 1 for label in part)
    ]
    if len(matrices) == 1:
        x, part = matrices[0]
        fastest = next(part[axis] for axis in reversed(memory_order(r, x)) if sizes[part[axis]] != 1)
        thin = fastest in left and fastest in right
    else:
        thin = not matrices
    if not thin and not (isinstance(depth, int) and depth <= _SHORT_CONTRACTION):
        return None

    labels = [*result, *summed]
    shape = tuple(sizes[label] for label in labels)
    factors = []
    for x, part in zip(op.operands, (left, right)):
        ordered = sorted(part, key=labels.index)
        x = r.op("transpose", x, permutation=tuple(map(part.index, ordered)))
        factors.append(r.op("broadcast", x, shape=shape, axes=tuple(map(labels.index, ordered))))
    products = r.op("multiply", *factors)
    return r.op("reduce", products, combine="add", axes=tuple(range(len(result), len(labels)))) if summed else products


def write_parts(r: Rewriter, op: Op) -> ir.Value | None:
    """A fused concatenation reads every part for every element, so many large parts are written one by one."""
    axis = op.attributes["axis"]
    parts = [part for operand in op.operands for part in _parts(r, operand, axis)]
    reads = sum(_reads(r, part) for part in parts)
    if reads <= _FEW_PARTS or reads * r.typical(op.type.size) <= _SMALL_CONCATENATION:
        return None
    result = r.op("empty", shape=op.type.shape, dtype=op.type.dtype)
    rank = len(op.type.shape)
    start: Size = 0
    for part in parts:
        result = r.op("update_slice", result, part, starts=_replace((0,) * rank, axis, start), steps=(1,) * rank)
        start += r.type_of(part).shape[axis]
    return result


def _parts(r: Rewriter, value: ir.Value, axis: int) -> list[ir.Value]:
    """A concatenation that occurs again is one part, or doubling an array would double the parts each time."""
    parts, pending, opened = [], [value], set()
    while pending:
        value = pending.pop()
        inner = r.producer(value, "concatenate")
        if inner is not None and inner.attributes["axis"] == axis and value not in opened:
            opened.add(value)
            pending += reversed(inner.operands)
        else:
            parts.append(value)
    return parts


def _reads(r: Rewriter, value: ir.Value, depth: int = 6) -> int:
    """How many arrays one element is selected from, through concatenations along any axis."""
    op = r.producers.get(value)
    if op is None or not depth or op.name != "concatenate" and op.definition.role is not Role.REINDEX:
        return 1
    return sum(_reads(r, operand, depth - 1) for operand in op.operands)


def _replace(shape: Shape, axis: int, size: Size) -> Shape:
    return (*shape[:axis], size, *shape[axis + 1 :])


def _span(r: Rewriter, x: ir.Value, axis: int, start: Size, length: Size) -> ir.Value:
    shape = r.type_of(x).shape
    starts = _replace((0,) * len(shape), axis, start)
    return r.op("slice", x, starts=starts, steps=(1,) * len(shape), shape=_replace(shape, axis, length))

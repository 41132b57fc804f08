"""Rules for contractions whose shape does not suit tiles of the result."""

from __future__ import annotations

from mlir import ir

from fusile.dialects.array import split_subscripts
from fusile.dialects.reading import Op
from fusile.dialects.sizes import product
from fusile.dialects.types import HALVES
from fusile.passes.decoding import decoding_of
from fusile.passes.decompose.chunks import even_chunk, label_sizes, remainder, unused_label, whole_chunks
from fusile.passes.decompose.sums import accumulate_in_float32, longest_likely
from fusile.passes.layout import memory_order
from fusile.passes.rewrite import Rewriter
from fusile.passes.target import ENOUGH_ROWS, GpuTarget, Target
from fusile.passes.tiling.cpu.contraction import FEW_ROWS

_SHORT = 4
_GPU_SIDE, _CPU_SIDE = 64, 128
"""About how long a side of a tile must be."""
_CPU_PROGRAMS = 64
"""It is fixed, so that no sum's order depends on the number of threads."""
_WIDE, _WORTH_A_KERNEL = 256, 1 << 27
"""Columns, and multiply-adds."""
_LONG_ROW, _LARGE_MATRIX = 256, 1 << 17
"""Elements."""
_LEAST_SLAB = 1024


def sum_products(r: Rewriter, op: Op, target: Target) -> ir.Value | None:
    """A contraction that uses each element of its large operand once gains nothing from tiles."""
    left, right, result = split_subscripts(op.attributes["subscripts"])
    sizes = label_sizes(r, op)
    summed = [label for label in left if label not in result]
    depth = product(sizes[label] for label in summed)
    matrices = [
        (x, part)
        for x, part, other in zip(op.operands, (left, right), (right, left))
        if any(label not in other and sizes[label] != 1 for label in part)
    ]
    if len(matrices) == 1 and not isinstance(target, GpuTarget):
        # A CPU streams a matrix through registers. Where the sum runs along its rows, a plain sum fuses more freely,
        # and is as fast unless the matrix is large and only read.
        x, part = matrices[0]
        fastest = _fastest(r, x, part)
        is_large = r.typical(depth) >= _LONG_ROW and r.typical(r.type_of(x).size) >= _LARGE_MATRIX
        thin = fastest in left and fastest in right and not (is_large and _is_only_read(r, x))
        thin = thin and not decoding_of(x, r.producers.get, r.symbols)
        # Rows that leave lanes idle stream badly, whereas a plain sum can have its vectors along any axis.
        thin |= r.typical(sizes[fastest]) * op.type.dtype.itemsize < target.vector_bytes
    else:
        thin = len(matrices) < 2
    if not thin and not (isinstance(depth, int) and depth <= _SHORT):
        return None
    if op.type.dtype in HALVES:
        return accumulate_in_float32(r, op)

    labels = [*result, *summed]
    shape = tuple(sizes[label] for label in labels)
    factors = []
    for x, part in zip(op.operands, (left, right)):
        ordered = sorted(part, key=labels.index)
        x = r.op("transpose", x, permutation=tuple(map(part.index, ordered)))
        factors.append(r.op("broadcast", x, shape=shape, axes=tuple(map(labels.index, ordered))))
    products = r.op("multiply", *factors)
    return r.op("reduce", products, combine="add", axes=tuple(range(len(result), len(labels)))) if summed else products


def transpose_once(r: Rewriter, op: Op) -> ir.Value | None:
    """A CPU broadcasts the left operand along its rows. If they lie across memory, every tile would transpose them."""
    *parts, result = split_subscripts(op.attributes["subscripts"])
    sizes, side = label_sizes(r, op), int(result[-1:] in parts[0])
    part, x = parts[side], op.operands[side]
    summed, own = [label for label in part if label not in result], [n for n in part if n not in parts[1 - side]]
    if len(own) != 1 or not result or result[-1] in part or _fastest(r, x, part) not in own:
        return None
    rows, depth, columns = (r.typical(product(map(sizes.__getitem__, axes))) for axes in (own, summed, result[-1]))
    if rows <= FEW_ROWS or columns < _WIDE or rows * depth * columns < _WORTH_A_KERNEL:
        return None
    if decoding_of(x, r.producers.get, r.symbols):
        return None
    order = [label for label in part if label not in summed] + summed
    operands = list(op.operands)
    operands[side] = r.op("stored", r.op("transpose", x, permutation=tuple(map(part.index, order))))
    parts[side] = "".join(order)
    return r.op("contract", *operands, subscripts=f"{','.join(parts)}->{result}")


def split_contraction(r: Rewriter, op: Op, target: Target) -> ir.Value | None:
    """Where a few tiles each have a long sum, multiply slabs of the inner axis side by side, and add the products."""
    left, right, result = split_subscripts(op.attributes["subscripts"])
    sizes = label_sizes(r, op)
    label = max((label for label in left if label not in result), key=lambda n: r.typical(sizes[n]), default=None)
    slab_label = unused_label(sizes)
    if label is None or slab_label is None:
        return None
    tiles = r.typical(product(sizes[n] for n in result if n in left and n in right))
    for other in (left, right):
        side = r.typical(product(sizes[n] for n in result if n not in other))
        tiles *= -(-side // (_GPU_SIDE if isinstance(target, GpuTarget) else _CPU_SIDE))
    if isinstance(target, GpuTarget):
        length = longest_likely(r, sizes[label]) if tiles < ENOUGH_ROWS else r.typical(sizes[label])
        programs, pays = 2 * target.processors, 4 * tiles <= target.processors and length >= 4 * _LEAST_SLAB
    else:
        length = r.typical(sizes[label])
        programs, pays = _CPU_PROGRAMS, tiles < ENOUGH_ROWS and length >= ENOUGH_ROWS * _LEAST_SLAB
    if not pays:
        return None
    if op.type.dtype in HALVES:
        return accumulate_in_float32(r, op)

    slab = even_chunk(sizes[label], 1 << max(length * tiles // programs, _LEAST_SLAB).bit_length() - 1, 64)
    axes = left.index(label), right.index(label)
    subscripts = f"{left},{right}".replace(label, slab_label + label) + f"->{slab_label}{result}"
    products = r.op(
        "contract", *(whole_chunks(r, x, a, slab) for x, a in zip(op.operands, axes)), subscripts=subscripts
    )
    total = r.op("reduce", products, combine="add", axes=(0,))
    if sizes[label] % slab == 0:
        return total
    rest = r.op("contract", *(remainder(r, x, a, slab) for x, a in zip(op.operands, axes)), **op.attributes)
    return r.op("add", total, rest)


def _fastest(r: Rewriter, x: ir.Value, labels: str) -> str:
    shape = r.type_of(x).shape
    return next((labels[axis] for axis in reversed(memory_order(r, x)) if shape[axis] != 1), "")


def _is_only_read(r: Rewriter, x: ir.Value) -> bool:
    """Whether an array is an argument, at most converted and scaled, as weights are."""
    while (op := r.producers.get(x)) is not None:
        whole = [operand for operand in op.operands if not r.producer(operand, "broadcast")]
        if op.name not in ("cast", "transpose", "reshape", "slice", "multiply") or len(whole) != 1:
            return False
        (x,) = whole
    return True

"""Rules for contractions whose shape does not suit tiles of the result."""

from __future__ import annotations

import string

from mlir import ir

from fusile.dialects.array import split_subscripts
from fusile.dialects.reading import Op
from fusile.dialects.sizes import Size, product
from fusile.dialects.types import HALVES
from fusile.passes.decompose.chunks import even_chunk, padded, remainder, span, whole_chunks
from fusile.passes.decompose.sums import accumulate_in_float32, longest_likely
from fusile.passes.layout import memory_order
from fusile.passes.rewrite import Rewriter
from fusile.passes.target import ENOUGH_ROWS, CpuTarget, GpuTarget, Target
from fusile.passes.tiling.cpu_contraction import panel_width

_SHORT = 4
_MANY_ROWS = 256
"""So many share the cost of packing that a fused epilogue is worth more."""
_SMALL_MATRIX = 1 << 13
_SIDE = 64
"""About how long a side of a GPU's tile is."""
_LEAST_SLAB = 1024


def sum_products(r: Rewriter, op: Op, target: Target) -> ir.Value | None:
    """A contraction that uses each element of its large operand once gains nothing from tiles."""
    left, right, result = split_subscripts(op.attributes["subscripts"])
    sizes = _sizes(r, op)
    summed = [label for label in left if label not in result]
    depth = product(sizes[label] for label in summed)
    matrices = [
        (x, part)
        for x, part, other in zip(op.operands, (left, right), (right, left))
        if any(label not in other and sizes[label] != 1 for label in part)
    ]
    if len(matrices) == 1 and not isinstance(target, GpuTarget):
        # A CPU streams the rows of a matrix through registers, unless the sum runs along them.
        x, part = matrices[0]
        fastest = next(part[axis] for axis in reversed(memory_order(r, x)) if sizes[part[axis]] != 1)
        thin = fastest in left and fastest in right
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


def pack_before_loop(r: Rewriter, op: Op, target: CpuTarget) -> ir.Value | None:
    """Cut a matrix that a loop only reads into panels once, and not again on each turn."""
    *parts, result = split_subscripts(op.attributes["subscripts"])
    sizes, label = _sizes(r, op), result[-1:]
    side = int(label in parts[1])
    matrix, panel = op.operands[side], _unused_label(sizes)
    if not label or not panel or label in parts[1 - side] or not isinstance(columns := sizes[label], int):
        return None
    if len(parts[side]) != 2 or parts[side].replace(label, "") in result or r.producer(matrix, "stored"):
        return None
    if r.frame_for("contract", [matrix]) is r.frame_for("contract", op.operands):
        return None
    rows = product(sizes[other] for other in result[:-1])
    if not 1 < r.typical(rows) <= _MANY_ROWS or r.typical(r.type_of(matrix).size) < _SMALL_MATRIX:
        return None

    inner, width = parts[side].replace(label, ""), panel_width(target, op.type.dtype, rows, columns)
    count = -(-columns // width)
    upright = r.op("transpose", matrix, permutation=(parts[side].index(inner), parts[side].index(label)))
    panels = whole_chunks(r, padded(r, upright, 1, count * width, op.type.dtype.type(0)), 1, width)
    panels = r.op("stored", r.op("transpose", panels, permutation=(1, 0, 2)))
    subscripts = f"{parts[1 - side]},{panel}{inner}{label}->{result[:-1]}{panel}{label}"
    products = r.op("contract", op.operands[1 - side], panels, subscripts=subscripts)
    return span(r, r.op("reshape", products, shape=(*op.type.shape[:-1], count * width)), len(result) - 1, 0, columns)


def split_contraction(r: Rewriter, op: Op, target: GpuTarget) -> ir.Value | None:
    """Where a few tiles each have a long sum, multiply slabs of the inner axis side by side, and add the products."""
    left, right, result = split_subscripts(op.attributes["subscripts"])
    sizes = _sizes(r, op)
    label = max((label for label in left if label not in result), key=lambda n: r.typical(sizes[n]), default=None)
    slab_label = _unused_label(sizes)
    if label is None or slab_label is None:
        return None
    tiles = r.typical(product(sizes[n] for n in result if n in left and n in right))
    for other in (left, right):
        tiles *= -(-r.typical(product(sizes[n] for n in result if n not in other)) // _SIDE)
    length = longest_likely(r, sizes[label]) if tiles < ENOUGH_ROWS else r.typical(sizes[label])
    if 4 * tiles > target.processors or length < 4 * _LEAST_SLAB:
        return None
    if op.type.dtype in HALVES:
        return accumulate_in_float32(r, op)

    slab = even_chunk(
        sizes[label], 1 << max(length * tiles // (2 * target.processors), _LEAST_SLAB).bit_length() - 1, 64
    )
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


def _unused_label(sizes: dict[str, Size]) -> str | None:
    return next((letter for letter in string.ascii_letters if letter not in sizes), None)


def _sizes(r: Rewriter, op: Op) -> dict[str, Size]:
    parts = split_subscripts(op.attributes["subscripts"])
    return {label: size for x, part in zip(op.operands, parts) for label, size in zip(part, r.type_of(x).shape)}

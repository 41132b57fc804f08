"""Multiplying by a matrix that was cut into panels beforehand, each as wide as a CPU's register tile.

A product with few rows spends much of its time in cutting them. That need be done only once for a matrix that a loop
only reads, or that nothing can ever write.
"""

from __future__ import annotations

from collections.abc import Collection
from typing import NamedTuple

from mlir import ir

from fusile.dialects.array import split_subscripts
from fusile.dialects.reading import Op
from fusile.dialects.sizes import product
from fusile.dialects.types import HALVES, TensorType
from fusile.passes import simplify
from fusile.passes.decoding import decoding_of
from fusile.passes.decompose.chunks import label_sizes, padded, span, unused_label, whole_chunks
from fusile.passes.rewrite import Rewriter, rewrite
from fusile.passes.target import CpuTarget
from fusile.passes.tiling.cpu.contraction import panel_width

SMALL_MATRIX = 1 << 13
"""Elements."""
_MANY_ROWS = 256
"""So many share the cost of packing that a fused epilogue is worth more."""


class Cut(NamedTuple):
    """How to make an argument of shape `[panels, depth, width]` from another, with zeros after its last column."""

    position: int
    is_transposed: bool
    width: int


class _Product(NamedTuple):
    op: Op
    side: int
    """Of the matrix among the operands."""
    is_transposed: bool
    columns: int
    width: int

    @property
    def matrix(self) -> ir.Value:
        return self.op.operands[self.side]

    @property
    def panels(self) -> int:
        return -(-self.columns // self.width)


def pack_before_loop(r: Rewriter, op: Op, target: CpuTarget) -> ir.Value | None:
    """Cut a matrix that a loop only reads into panels once, and not again on each turn."""
    if not (found := _by_matrix(r, op, target)) or r.producer(found.matrix, "stored"):
        return None
    if decoding_of(found.matrix, r.producers.get, r.symbols):
        return None
    if r.frame_for("contract", [found.matrix]) is r.frame_for("contract", op.operands):
        return None
    upright = r.op("transpose", found.matrix, permutation=(1, 0)) if found.is_transposed else found.matrix
    whole = padded(r, upright, 1, found.panels * found.width, op.type.dtype.type(0))
    panels = r.op("transpose", whole_chunks(r, whole, 1, found.width), permutation=(1, 0, 2))
    return _multiply(r, found, r.op("stored", panels))


def pack_before_call(module: ir.Module, frozen: Collection[int], target: CpuTarget) -> tuple[ir.Module, list[Cut]]:
    """Have `main` take panels of the matrices at the `frozen` positions, as further arguments, where that pays."""
    cuts: dict[Cut, ir.Value] = {}

    def rule(r: Rewriter, op: Op) -> ir.Value | None:
        if op.type.dtype in HALVES or not (found := _by_matrix(r, op, target)):
            return None
        matrix, is_transposed = found.matrix, found.is_transposed
        if transpose := r.producer(matrix, "transpose"):
            matrix, is_transposed = transpose.operands[0], not is_transposed
        leading = zip(range(max(frozen, default=-1) + 1), r.values.values())  # The arguments come first.
        if (position := next((n for n, x in leading if x == matrix), -1)) not in frozen:
            return None
        if (cut := Cut(position, is_transposed, found.width)) not in cuts:
            depth = r.type_of(matrix).shape[is_transposed]
            cuts[cut] = r.argument(TensorType((found.panels, depth, found.width), op.type.dtype))
        return _multiply(r, found, cuts[cut])

    packed = rewrite(module, {"transpose": simplify.RULES["transpose"], "contract": [rule]})
    return packed if cuts else module, list(cuts)


def _by_matrix(r: Rewriter, op: Op, target: CpuTarget) -> _Product | None:
    """If this multiplies a few rows by a large matrix."""
    *parts, result = split_subscripts(op.attributes["subscripts"])
    sizes, label = label_sizes(r, op), result[-1:]
    side = int(label in parts[1])
    if not label or not unused_label(sizes) or label in parts[1 - side] or not isinstance(columns := sizes[label], int):
        return None
    if len(parts[side]) != 2 or parts[side].replace(label, "") in result:
        return None
    rows = product(sizes[other] for other in result[:-1])
    if not 1 < r.typical(rows) <= _MANY_ROWS or r.typical(r.type_of(op.operands[side]).size) < SMALL_MATRIX:
        return None
    return _Product(op, side, parts[side][0] == label, columns, panel_width(target, op.type.dtype, rows, columns))


def _multiply(r: Rewriter, found: _Product, panels: ir.Value) -> ir.Value:
    op, side = found.op, found.side
    *parts, result = split_subscripts(op.attributes["subscripts"])
    label, panel = result[-1], unused_label(label_sizes(r, op))
    subscripts = f"{parts[1 - side]},{panel}{parts[side].replace(label, '')}{label}->{result[:-1]}{panel}{label}"
    products = r.op("contract", op.operands[1 - side], panels, subscripts=subscripts)
    products = r.op("reshape", products, shape=(*op.type.shape[:-1], found.panels * found.width))
    return span(r, products, len(result) - 1, 0, found.columns)

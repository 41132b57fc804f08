"""The rule for a matrix times its own transpose."""

from __future__ import annotations

from mlir import ir

from fusile.dialects.array import split_subscripts
from fusile.dialects.reading import Op
from fusile.passes.decompose.chunks import label_sizes, span
from fusile.passes.rewrite import Rewriter

_STRIP, _MOST_STRIPS = 192, 6
_TILES = 48
"""Strips are multiples of this, so that tiles of registers divide them."""
_LEAST_DEPTH = 256
"""A shorter sum costs less than fetching its mirror image does."""


def mirror_product(r: Rewriter, op: Op) -> ir.Value | None:
    """Multiply strips of rows only from the diagonal on, and read the other triangle from its mirror image."""
    *parts, result = split_subscripts(op.attributes["subscripts"])
    (x, left), (y, right) = (_untransposed(r, *pair) for pair in zip(op.operands, parts))
    if x != y or len(left) != 2 or len(result) != 2 or set(left) == set(right):
        return None
    if left.translate(str.maketrans(result, result[::-1])) != right:
        return None
    (size, _), depth = op.type.shape, next(n for label, n in label_sizes(r, op).items() if label not in result)
    if not isinstance(size, int) or size < 2 * _STRIP or r.typical(depth) < _LEAST_DEPTH:
        return None
    height = -(-size // min(size // _STRIP, _MOST_STRIPS) // _TILES) * _TILES
    whole = r.op("empty", shape=op.type.shape, dtype=op.type.dtype)
    for start in range(0, size, height):
        lengths = dict(zip(result, (min(height, size - start), size - start)))
        operands = [
            span(r, operand, part.index(label), start, lengths[label])
            for operand, part in zip(op.operands, parts)
            for label in set(part).intersection(result)
        ]
        strip = r.op("contract", *operands, **op.attributes)
        whole = r.op("update_slice", whole, strip, starts=(start, start), steps=(1, 1))
        if (done := start + height) < size:
            mirrored = r.op("transpose", span(r, strip, 1, height, size - done), permutation=(1, 0))
            whole = r.op("update_slice", whole, mirrored, starts=(done, start), steps=(1, 1))
    return whole


def _untransposed(r: Rewriter, x: ir.Value, labels: str) -> tuple[ir.Value, str]:
    if (turn := r.producer(x, "transpose")) is None:
        return x, labels
    return turn.operands[0], "".join(labels[turn.attributes["permutation"].index(axis)] for axis in range(len(labels)))

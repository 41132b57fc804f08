"""The rules for `segment_of`. A scatter by it, or of what it gathers, needs only the edges. Others get a count."""

from __future__ import annotations

import functools
import math

from mlir import ir

from fusile.dialects.array import OVERWRITING
from fusile.dialects.reading import Op
from fusile.dialects.segments import DEAL, FOLD, count_edges
from fusile.dialects.sizes import Size, ceil_divide, maximum, minimum
from fusile.dialects.types import HALVES, INT64, TensorType
from fusile.passes.decompose.chunks import span
from fusile.passes.rewrite import Rewriter
from fusile.passes.target import ENOUGH_ROWS, WORTH_SHARING

_MOST_COMPARED = 4
"""Comparing each position with so few edges costs less than a running count, which is serial."""
_MOST_IDLE = 2
"""Both rules visit every place of the base, so that may have at most so many for each segment or row."""
_PLACE_COST = 2
"""Rows that take as long as clearing a place and adding it up. n tables take rows / n + n * places * this."""


class Segments:
    """Remembers the edges behind each count. One that only scatters read is then dead."""

    def __init__(self) -> None:
        self._edges: dict[ir.Value, ir.Value] = {}

    def count(self, r: Rewriter, op: Op) -> ir.Value:
        (edges,) = op.operands
        count, length = r.type_of(edges).size, op.type.size
        if isinstance(count, int) and count <= _MOST_COMPARED:
            pair = edges, r.op("iota", shape=(length,))
            grids = (r.op("broadcast", x, shape=(count, length), axes=(axis,)) for axis, x in enumerate(pair))
            owners = r.op("reduce", r.op("cast", r.op("less_equal", *grids), dtype=INT64), combine="add", axes=(0,))
        else:
            owners = count_edges(r.op, edges, count, length)
        self._edges[owners] = edges
        return owners

    def fold(self, r: Rewriter, op: Op) -> ir.Value | None:
        """Each place takes its own rows in their order, so threads share the places and no bit changes."""
        base, rows, *indices = op.operands
        edges, combine = self._edges.get(indices[0]), op.attributes["combine"]
        if edges is None or len(indices) > 1 or combine in OVERWRITING:
            return None
        (axis,), count, length = op.attributes["axes"], r.type_of(edges).size, r.type_of(indices[0]).size
        places = op.type.shape[axis]
        if 1 in (length, places) or r.typical(places) > _MOST_IDLE * (r.typical(count) + 1):
            return None
        # As a scatter clamps its indices, the last place takes all the rows that are left.
        inner = span(r, edges, 0, 0, maximum(minimum(count, places - 1), 0))
        return r.op(FOLD, base, rows, _closed(r, inner, places, length), axis=axis, combine=combine)

    def deal(self, r: Rewriter, op: Op) -> ir.Value | None:
        """Each row is multiplied by its segment's factor and added anywhere, as by a sparse matrix's transpose.

        Many rows go to several tables, which threads share. Only the sizes decide how many, and so the order of a sum.
        """
        base, terms, places = op.operands[:3]
        product, index = r.producers.get(terms), r.type_of(places)
        is_plain = op.attributes == {"axes": (0,), "combine": "add"} and len(index.shape) == 1 and index.size != 1
        if not is_plain or op.type.dtype in HALVES or product is None or product.name not in ("multiply", "scale"):
            return None
        rows, other = sorted(product.operands, key=lambda x: self._gather_by_segment(r, x) is not None)
        if (gather := self._gather_by_segment(r, other)) is None:
            return None
        edges = self._edges[gather.operands[1]]
        segments, length, room = r.type_of(edges).size + 1, r.typical(index.size), max(r.typical(op.type.shape[0]), 1)
        if r.typical(segments) < 2 * ENOUGH_ROWS or room > _MOST_IDLE * length:
            return None
        most = min(math.isqrt(length // (_PLACE_COST * room)), ENOUGH_ROWS)
        count = 1 << max(min(most, r.typical(product.type.size) * 2 // WORTH_SHARING), 1).bit_length() - 1
        share = ceil_divide(segments, count)
        numbers = r.op("reshape", r.op("iota", shape=(count * share,)), shape=(count, share))
        factors = r.op("cast", r.op("gather", gather.operands[0], numbers, axes=(0,)), dtype=op.type.dtype)
        # The first table starts from the base, and the others from -0, which changes no sum.
        spare = r.splat(-0.0, TensorType((count - 1, *op.type.shape), op.type.dtype))
        tables = r.op("concatenate", r.op("reshape", base, shape=(1, *op.type.shape)), spare, axis=0)
        edges = _closed(r, edges, count * share, index.size)
        tables = r.op(DEAL, tables, rows, places, factors, edges, product=product.name)
        parts = (span(r, tables, 0, number, 1) for number in range(count))
        return r.op("reshape", functools.reduce(functools.partial(r.op, "add"), parts), shape=op.type.shape)

    def _gather_by_segment(self, r: Rewriter, value: ir.Value) -> Op | None:
        cast = r.producer(value, "cast")
        gather = r.producer(cast.operands[0] if cast else value, "gather")
        is_found = gather is not None and gather.attributes["axes"] == (0,) and gather.operands[1] in self._edges
        return gather if is_found else None


def _closed(r: Rewriter, inner: ir.Value, segments: Size, length: Size) -> ir.Value:
    """All the edges of so many segments, from those between the first few. The rest are empty."""
    first = r.op("constant", value=INT64.type(0), shape=(1,))
    last = r.op("broadcast", r.op("size", value=length), shape=(segments - r.type_of(inner).size,), axes=())
    return r.op("concatenate", r.op("concatenate", first, inner, axis=0), last, axis=0)

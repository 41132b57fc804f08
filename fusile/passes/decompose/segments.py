"""The rules for `segment_of`. A scatter by it needs only the edges, and any other reader gets a count."""

from __future__ import annotations

from mlir import ir

from fusile.dialects.array import OVERWRITING
from fusile.dialects.reading import Op
from fusile.dialects.segments import FOLD, count_edges
from fusile.dialects.sizes import maximum, minimum
from fusile.dialects.types import INT64
from fusile.passes.rewrite import Rewriter

_MOST_COMPARED = 4
"""Comparing each position with so few edges costs less than a running count, which is serial."""
_MOST_IDLE = 2
"""A fold visits every place of its base, so that may have at most so many for each segment."""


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
        kept = maximum(minimum(count, places - 1), 0)
        first = r.op("constant", value=INT64.type(0), shape=(1,))
        inner = r.op("slice", edges, starts=(0,), steps=(1,), shape=(kept,))
        last = r.op("broadcast", r.op("size", value=length), shape=(places - kept,), axes=())
        edges = r.op("concatenate", r.op("concatenate", first, inner, axis=0), last, axis=0)
        return r.op(FOLD, base, rows, edges, axis=axis, combine=combine)

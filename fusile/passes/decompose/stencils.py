"""The rule for a loop that replaces most of an array by a function of each element's neighbours."""

from __future__ import annotations

from typing import Any

from mlir import ir

from fusile.dialects.opdef import Role
from fusile.dialects.reading import Op
from fusile.passes.decompose.chunks import replaced
from fusile.passes.rewrite import Rewriter

_SMALL = 4096
"""Elements, below which one copy costs less than the launches for the margins."""


def update_out_of_place(r: Rewriter, op: Op) -> ir.Value | None:
    """In place, the update would be stored and then copied. Here only the margins are, and two arrays take turns."""
    (base, update), shape = op.operands, op.type.shape
    inner: Any = r.type_of(update).shape
    starts, steps = op.attributes["starts"], op.attributes["steps"]
    if not r.home_of(base).repeats or not all(isinstance(size, int) for size in (*shape, *inner, *starts)):
        return None
    size, producer = r.typical(op.type.size), r.producers.get(base)
    if size < _SMALL or 4 * r.typical(r.type_of(update).size) < 3 * size or set(steps) != {1}:
        return None
    if producer and producer.definition.role is not Role.OTHER or not _reads_neighbours(r, op):
        return None
    result = r.op("update_slice", r.op("empty", shape=shape, dtype=op.type.dtype), update, **op.attributes)
    for axis, (start, length) in enumerate(zip(starts, inner)):
        corner, lengths = (*starts[:axis], *[0] * len(shape[axis:])), (*inner[:axis], *shape[axis:])
        for first, count in ((0, start), (start + length, shape[axis] - start - length)):
            at = {"starts": replaced(corner, axis, first), "steps": steps}
            result = r.op("update_slice", result, r.op("slice", base, **at, shape=replaced(lengths, axis, count)), **at)
    return result


def _reads_neighbours(r: Rewriter, op: Op) -> bool:
    base, update = op.operands
    pending, seen = [update], {update}
    while pending:
        if (step := r.producers.get(pending.pop())) is None:
            continue
        if step.name == "slice" and step.operands[0] == base and step.attributes["starts"] != op.attributes["starts"]:
            return True
        if step.definition.role is Role.MAP:
            pending += set(step.operands) - seen
            seen.update(step.operands)
    return False

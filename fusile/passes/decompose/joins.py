"""The rule for wide concatenations."""

from __future__ import annotations

from mlir import ir

from fusile.dialects.opdef import Role
from fusile.dialects.reading import Op
from fusile.dialects.sizes import Size
from fusile.passes.decompose.chunks import replaced
from fusile.passes.rewrite import Rewriter

_FEW_PARTS = 4
_SMALL_CONCATENATION = 4096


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
        result = r.op("update_slice", result, part, starts=replaced((0,) * rank, axis, start), steps=(1,) * rank)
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

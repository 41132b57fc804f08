"""Rules that let a CPU do more with what it has loaded."""

from __future__ import annotations

from mlir import ir

from fusile.dialects.opdef import Role
from fusile.dialects.reading import Op
from fusile.dialects.types import FLOAT32, FLOAT64
from fusile.passes.layout import memory_order
from fusile.passes.rewrite import Rewriter
from fusile.passes.target import WORTH_SHARING, CpuTarget

_MOST_OPS = 8
_LEAST_REUSE = 16


def turn_paired_rows(r: Rewriter, op: Op, target: CpuTarget) -> ir.Value | None:
    """Where each row of one array meets each row of another, as in a table of distances, transpose the second.

    Vectors then run across its rows, and no sum has to be taken across the lanes of one.
    """
    (x,), shape = op.operands, r.type_of(op.operands[0]).shape
    last = len(shape) - 1
    if last < 2 or op.attributes["axes"] != (last,) or op.type.dtype not in (FLOAT32, FLOAT64):
        return None
    rows, length = map(r.typical, shape[-2:])
    size = r.typical(r.type_of(x).size)
    if rows < target.vector_bytes // op.type.dtype.itemsize or length < 8 or size < WORTH_SHARING:
        return None
    formula: list[Op] = []
    if not _collect(r, x, formula):
        return None
    sources = {step: step.operands[0] for step in formula if step.name == "broadcast"}
    turned = [
        step
        for step, source in sources.items()
        if step.attributes["axes"][-2:] == (last - 1, last) and r.type_of(source).shape[-2:] == shape[-2:]
    ]
    for source in map(sources.__getitem__, turned):
        like = r.type_of(source)
        if memory_order(r, source)[-1] != len(like.shape) - 1 or _LEAST_REUSE * r.typical(like.size) > size:
            return None
    if not turned or rows * length * op.type.dtype.itemsize > target.l2_bytes:
        return None

    values = {operand: operand for step in formula for operand in step.operands}
    for step in formula:
        operands = [values[operand] for operand in step.operands]
        if step in turned:
            rank = len(r.type_of(operands[0]).shape)
            swap = (*range(rank - 2), rank - 1, rank - 2)
            stored = r.op("stored", r.op("transpose", operands[0], permutation=swap))
            operands = [r.op("transpose", stored, permutation=swap)]
        values[step.result] = r.op(step.name, *operands, **step.attributes)
    return r.op("reduce", values[x], **op.attributes)


def _collect(r: Rewriter, value: ir.Value, formula: list[Op], depth: int = _MOST_OPS) -> bool:
    """Whether `value` is a short elementwise formula of broadcast arrays, whose ops are then listed in order."""
    op = r.producers.get(value)
    if op is None or not depth or len(formula) > _MOST_OPS:
        return False
    if op.name not in ("broadcast", "constant"):
        if op.definition.role is not Role.MAP or not all(_collect(r, x, formula, depth - 1) for x in op.operands):
            return False
    formula += [op] * (op not in formula)
    return True

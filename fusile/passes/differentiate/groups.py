"""The derivatives of products over groups of rows, which are linear in each of their two factors."""

from __future__ import annotations

from mlir import ir

from fusile.dialects.groups import MATMUL, OUTER
from fusile.passes.differentiate.writer import Values, Writer


def grouped_product(w: Writer, name: str, operands: Values) -> ir.Value:
    """As in any contraction, a row that a `where` left out does not spoil a sum over rows with its NaNs."""
    x, y, ends = operands
    if name == OUTER:
        x, y = w.harmless(x, "nk", y, "nm"), w.harmless(y, "nm", x, "nk")
    return w.op(name, x, y, ends)


def pull_grouped(w: Writer, name: str, position: int, g: ir.Value, operands: Values) -> ir.Value:
    """The cotangent of the factor at `position`."""
    x, y, ends = operands
    if position == 1:
        return grouped_product(w, OUTER if name == MATMUL else MATMUL, [x, g, ends])
    rows, matrices = (g, y) if name == MATMUL else (y, g)
    return w.op(MATMUL, rows, w.transpose(matrices, (0, 2, 1)), ends)

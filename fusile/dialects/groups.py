"""Products over groups of rows whose sizes are known only when the program runs.

Group g has the rows from `ends[g - 1]`, or 0, up to `ends[g]`. Ends that decrease or pass the last row give a kernel's
result no meaning, but leave memory safe: it is `check` that reports them. The two ops are each other's derivatives.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from fusile.dialects.opdef import OpDef, require
from fusile.dialects.types import BOOL, FLOAT32, HALVES, INT64, TensorType

GROUPED = MATMUL, OUTER = "grouped_matmul", "grouped_outer"


def _check_operands(lhs: TensorType, rhs: TensorType, ends: TensorType, rank: int) -> None:
    require(lhs.dtype == rhs.dtype != BOOL, f"operands must have one numeric dtype, not {lhs.dtype} and {rhs.dtype}")
    require(lhs.dtype.kind != "c", f"it is not defined for {lhs.dtype}")
    require((len(lhs.shape), len(rhs.shape)) == (2, rank), f"operands must have 2 and {rank} axes, not {lhs} and {rhs}")
    require(len(ends.shape) == 1 and ends.dtype == INT64, f"the ends must be a vector of int64, not {ends}")


def _matmul_type(rows: TensorType, matrices: TensorType, ends: TensorType) -> TensorType:
    _check_operands(rows, matrices, ends, 3)
    require(matrices.shape[:2] == (*ends.shape, rows.shape[1]), f"{matrices} does not fit {rows} and {ends}")
    return TensorType((rows.shape[0], matrices.shape[2]), rows.dtype)


def _outer_type(lhs: TensorType, rhs: TensorType, ends: TensorType) -> TensorType:
    _check_operands(lhs, rhs, ends, 2)
    require(lhs.shape[0] == rhs.shape[0], f"{lhs} and {rhs} must have the same rows")
    return TensorType((*ends.shape, lhs.shape[1], rhs.shape[1]), lhs.dtype)


def _groups(ends: Any) -> list[tuple[int, slice]]:
    """Those that may have rows."""
    edges = [0, *np.sort(ends).clip(0).tolist()]
    return [(group, slice(*edges[group : group + 2])) for group in np.flatnonzero(np.diff(edges)).tolist()]


def _product(lhs: Any, rhs: Any) -> Any:
    dtype = FLOAT32 if lhs.dtype in HALVES else lhs.dtype
    return np.matmul(lhs.astype(dtype, copy=False), rhs.astype(dtype, copy=False))


def _matmul(rows: Any, matrices: Any, ends: Any) -> Any:
    result = np.zeros((len(rows), matrices.shape[2]), rows.dtype)
    for group, own in _groups(ends):
        result[own] = _product(rows[own], matrices[group])
    return result


def _outer(lhs: Any, rhs: Any, ends: Any) -> Any:
    result = np.zeros((len(ends), lhs.shape[1], rhs.shape[1]), lhs.dtype)
    for group, own in _groups(ends):
        result[group] = _product(lhs[own].T, rhs[own])
    return result


OPS = [
    # Each group's rows times its matrix, and zeros for the rows after the last. An empty group's matrix is not read.
    OpDef(MATMUL, ("rows", "matrices", "ends"), _matmul_type, evaluate=_matmul),
    # For each group, the sum of the outer products of its rows in the two operands.
    OpDef(OUTER, ("lhs", "rhs", "ends"), _outer_type, evaluate=_outer),
]

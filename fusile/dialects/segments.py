"""Rows that lie in consecutive segments, whose edges are data."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from typing import Any

import numpy as np

from fusile.dialects.elementwise import check_combine
from fusile.dialects.opdef import Kind, OpDef, require
from fusile.dialects.reindexing import check_axes
from fusile.dialects.sizes import Size
from fusile.dialects.types import INT64, TensorType

OWNERS, FOLD, DEAL = "segment_of", "fold_segments", "deal_segments"
SEGMENTED = FOLD, DEAL
"""Their kernels have a loop for each segment."""


def _owners_type(edges: TensorType, length: Size) -> TensorType:
    require(len(edges.shape) == 1 and edges.dtype == INT64, f"edges must be int64 along one axis, not {edges}")
    return TensorType((length,), INT64)


def _owners(edges: Any, length: int) -> Any:
    return np.searchsorted(np.sort(edges), np.arange(length), "right").astype(INT64)


def count_edges(op: Callable[..., Any], edges: Any, count: Size, length: Size) -> Any:
    """`segment_of` in other ops, which `op` makes. A spare last place takes the edges that are past the end."""
    zeros, ones = (op("constant", value=INT64.type(n), shape=(size,)) for n, size in enumerate((length + 1, count)))
    marks = op("scatter", zeros, ones, edges, axes=(0,), combine="add")
    return op("cumulate", op("slice", marks, starts=(0,), steps=(1,), shape=(length,)), combine="add", axis=0)


def _fold_type(base: TensorType, rows: TensorType, edges: TensorType, axis: int, combine: str) -> TensorType:
    check_axes((axis,), len(base.shape))
    check_combine(combine, base.dtype)
    others = (*base.shape[:axis], *base.shape[axis + 1 :])
    require(rows.shape and (rows.shape[1:], rows.dtype) == (others, base.dtype), f"cannot fold {rows} into {base}")
    require(edges == ((base.shape[axis] + 1,), INT64), f"{edges} are not the edges of {base.shape[axis]} segments")
    return base


def _fold(base: Any, rows: Any, edges: Any, axis: int, combine: str) -> Any:
    result = base.copy()
    for place, (start, stop) in enumerate(itertools.pairwise(np.maximum(edges, 0))):
        segment = rows[start:stop]
        getattr(np, combine).at(np.moveaxis(result, axis, 0), np.full(len(segment), place), segment)
    return result


def _deal_type(
    tables: TensorType, rows: TensorType, places: TensorType, factors: TensorType, edges: TensorType, product: str
) -> TensorType:
    require(product in ("multiply", "scale"), f"{product} is not a product")
    others = tables.shape[2:], tables.dtype
    fits = len(tables.shape) > 1 and rows.shape and (rows.shape[1:], rows.dtype) == others
    require(fits, f"cannot add {rows} to {tables}")
    require(places == (rows.shape[:1], INT64), f"{places} are not a place for each of {rows}")
    fits = len(factors.shape) > 1 and factors.shape[0] == tables.shape[0]
    require(fits and (factors.shape[2:], factors.dtype) == others, f"{factors} are not factors for {tables}")
    count = factors.shape[0] * factors.shape[1]
    require(edges == ((count + 1,), INT64), f"{edges} are not the edges of {count} segments")
    return tables


def _deal(tables: Any, rows: Any, places: Any, factors: Any, edges: Any, product: str) -> Any:
    result, places = tables.copy(), np.clip(places, 0, tables.shape[1] - 1)
    for at, (start, stop) in zip(np.ndindex(factors.shape[:2]), itertools.pairwise(np.maximum(edges, 0))):
        terms = rows[start:stop] * factors[at]
        if product == "scale":
            terms[(rows[start:stop] == 0) | (factors[at] == 0)] = 0
        np.add.at(result[at[0]], places[start:stop], terms)
    return result


OPS = [
    # For each of `length` positions, how many of the edges are at it or before it. The edges should not decrease.
    OpDef(OWNERS, ("edges",), _owners_type, {"length": Kind.SIZE}, _owners),
    # A scatter by that: place i along `axis` takes rows[edges[i] : edges[i + 1]] in order, with the edges clamped.
    # Only `decompose` makes it, for a CPU.
    OpDef(FOLD, ("base", "rows", "edges"), _fold_type, {"axis": Kind.INT, "combine": Kind.TEXT}, _fold),
    # Its transpose: each row, times its segment's factor, is added at the row's own place. Each table has a run of
    # segments to itself, so threads share the tables. Only `decompose` makes it, for a CPU.
    OpDef(DEAL, ("tables", "rows", "places", "factors", "edges"), _deal_type, {"product": Kind.TEXT}, _deal),
]

"""Vector and matrix norms."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from fusile.dialects.types import FLOAT64, part_dtype
from fusile.frontend.arrays import Tracer
from fusile.frontend.arrays.convert import as_tracer
from fusile.frontend.arrays.dispatch import implements
from fusile.frontend.numpy.common import axis_tuple, converted, np_, squared_size, working
from fusile.frontend.scalars import concrete


@implements(np.linalg.norm)
def norm(x: Any, ord: Any = None, axis: Any = None, keepdims: bool = False) -> Tracer:
    x = as_tracer(x)
    axes = axis_tuple(axis, x.ndim)
    if len(axes) not in (1, 2) and (axis is not None or ord is not None):
        raise ValueError("Improper number of dimensions to norm.")
    return _norm(_of_matrices if len(axes) == 2 and ord is not None else _of_vectors, x, ord, axes, keepdims)


@implements(np.linalg.vector_norm)
def vector_norm(x: Any, /, *, axis: Any = None, keepdims: bool = False, ord: Any = 2) -> Tracer:
    x = as_tracer(x)
    return _norm(_of_vectors, x, ord, axis_tuple(axis, x.ndim), keepdims)


@implements(np.linalg.matrix_norm)
def matrix_norm(x: Any, /, *, keepdims: bool = False, ord: Any = "fro") -> Tracer:
    return norm(x, ord, (-2, -1), keepdims)


def _norm(measure: Any, x: Tracer, order: Any, axes: tuple[int, ...], keepdims: bool) -> Tracer:
    dtype = x.dtype if x.dtype.kind in "fc" else FLOAT64
    order = order.contents("A norm's order").item() if isinstance(order, Tracer) else concrete(order)
    result = measure(converted(x, working(dtype)), order, axes)
    return converted(result if keepdims else result.squeeze(axes)[()], part_dtype(dtype))


def _of_vectors(x: Tracer, order: Any, axes: tuple[int, ...]) -> Tracer:
    if isinstance(order, str):
        raise ValueError(f"Invalid norm order '{order}' for vectors")
    if order is None or order == 2:
        return np_.sqrt(squared_size(x).sum(axes, keepdims=True))
    if order == math.inf:
        return abs(x).max(axes, keepdims=True, initial=0)
    if order == -math.inf:
        return abs(x).min(axes, keepdims=True)
    if order == 0:
        return (x != 0).sum(axes, part_dtype(x.dtype), keepdims=True)
    return (abs(x) ** float(order)).sum(axes, keepdims=True) ** (1 / float(order))


def _of_matrices(x: Tracer, order: Any, axes: tuple[int, ...]) -> Tracer:
    if order in ("fro", "f"):
        return _of_vectors(x, 2, axes)
    if order in (2, -2, "nuc"):
        s = np_.linalg.svdvals(np_.moveaxis(x, axes, (-2, -1)))
        return np_.expand_dims(s.sum(-1) if order == "nuc" else s.max(-1, initial=0) if order > 0 else s.min(-1), axes)
    if order not in (1, -1, math.inf, -math.inf):
        raise ValueError("Invalid norm order for matrices.")
    summed, compared = axes if abs(order) == 1 else axes[::-1]
    sums = abs(x).sum(summed, keepdims=True)
    return sums.max(compared, keepdims=True, initial=0) if order > 0 else sums.min(compared, keepdims=True)

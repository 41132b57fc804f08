"""Finite differences."""

from __future__ import annotations

from typing import Any

import numpy as np

from fusile.dialects.types import BFLOAT16, FLOAT64
from fusile.frontend.arrays import Tracer, values
from fusile.frontend.arrays.convert import as_tracer, is_sequence
from fusile.frontend.numpy.common import axis_tuple, converted, cut, np_, operand
from fusile.frontend.numpy.constants import implements_or_folds
from fusile.frontend.trace import current


@implements_or_folds(np.ediff1d)
def ediff1d(ary: Any, to_end: Any = None, to_begin: Any = None) -> Tracer:
    x = as_tracer(ary).ravel()

    def end(name: str, item: Any) -> list[Tracer]:
        if item is None:
            return []
        if not np.can_cast(as_tracer(item).dtype, x.dtype, "same_kind"):
            raise TypeError(f"dtype of `{name}` must be compatible with input `ary` under the `same_kind` rule.")
        return [converted(as_tracer(item), x.dtype).ravel()]

    return np_.concatenate([*end("to_begin", to_begin), x[1:] - x[:-1], *end("to_end", to_end)])


@implements_or_folds(np.gradient)
def gradient(f: Any, *varargs: Any, axis: Any = None, edge_order: Any = 1) -> Tracer | tuple[Tracer, ...]:
    f = as_tracer(f)
    f, axes = converted(f, FLOAT64) if f.kind in "iu" else f, axis_tuple(axis, f.ndim)
    spacings = varargs or (1.0,)
    if len(spacings) == 1 and not is_sequence(spacings[0]):
        spacings *= len(axes)
    if len(spacings) != len(axes):
        raise TypeError("invalid number of arguments")
    if edge_order > 2:
        raise ValueError("'edge_order' greater than 2 not supported")
    slopes = tuple(_along(f, *pair, edge_order) for pair in zip(axes, spacings))
    if f.dtype == BFLOAT16:  # NumPy does not know it for a float.
        slopes = tuple(slope.astype(FLOAT64) for slope in slopes)
    return slopes[0] if len(slopes) == 1 else slopes


def _along(f: Tracer, axis: int, spacing: Any, order: Any) -> Tracer:
    size = f.sizes[axis]
    if not current().holds(size - (2 if order == 1 else 3)):
        raise ValueError("Shape of array too small to calculate a numerical gradient")
    steps = _steps(spacing, f, axis) if is_sequence(spacing) else operand(spacing)

    def points(start: Any, length: Any) -> list[Any]:
        """Three neighbouring values, and the two steps between them."""
        found = [cut(f, axis, start + k, length) for k in range(3)]
        return found + [cut(steps, axis, start + k, length) if is_sequence(steps) else steps for k in range(2)]

    def chord(start: Any) -> Tracer:
        return np_.diff(cut(f, axis, start, 2), axis=axis) / (
            cut(steps, axis, start, 1) if is_sequence(steps) else steps
        )

    a, b, c, h, k = points(0, size - 2) if size != 2 else (cut(f, axis, 0, 0),) * 3 + (1.0, 1.0)
    inner = (c - a) / (2.0 * h)
    if is_sequence(h):
        # Even steps must not read the middle value, which may be NaN.
        uneven = -k / (h * (h + k)) * a + (k - h) / (h * k) * b + h / (k * (h + k)) * c
        inner = np_.where((steps == cut(steps, axis, 0, 1)).all(), inner, uneven)
    if order == 1:
        first, last = chord(0), chord(size - 2)
    else:
        a, b, c, h, k = points(size - 3, 1)
        first, last = _one_sided(*points(0, 1)), -_one_sided(c, b, a, k, h)
    parts = [converted(part, f.dtype) for part in (first, inner, last)]
    return Tracer.new(np_.concatenate(parts, axis).load(), f.order)


def _one_sided(a: Tracer, b: Tracer, c: Tracer, h: Any, k: Any) -> Tracer:
    """The slope at `a` of the parabola through three values, which are `h` and `k` apart."""
    if h is k:
        return -1.5 / h * a + 2.0 / h * b - 0.5 / h * c
    return -(2.0 * h + k) / (h * (h + k)) * a + (h + k) / (h * k) * b - h / (k * (h + k)) * c


def _steps(coordinates: Any, f: Tracer, axis: int) -> Tracer:
    """The differences of the coordinates, along `axis` of an array that broadcasts against `f`."""
    x = as_tracer(coordinates)
    if x.ndim != 1:
        raise ValueError("distances must be either scalars or 1d")
    if not values.same_shape(x.sizes, (f.sizes[axis],)):
        raise ValueError("when 1d, distances must match the length of the corresponding dimension")
    steps = np_.diff(converted(x, FLOAT64) if x.kind in "iu" else x)
    return np_.expand_dims(steps, tuple(k for k in range(f.ndim) if k != axis))

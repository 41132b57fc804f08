"""Cross products."""

from __future__ import annotations

from typing import Any

import numpy as np

from fusile.frontend.arrays import Tracer
from fusile.frontend.arrays.convert import as_tracer
from fusile.frontend.numpy.common import converted, np_, promoted
from fusile.frontend.numpy.constants import implements_or_folds


@implements_or_folds(np.cross)
def cross(a: Any, b: Any, axisa: Any = -1, axisb: Any = -1, axisc: Any = -1, axis: Any = None) -> Tracer:
    if axis is not None:
        axisa = axisb = axisc = axis
    a, b = as_tracer(a), as_tracer(b)
    if not (a.ndim and b.ndim):
        raise ValueError("At least one array has zero dimension")
    u, v = (np_.moveaxis(converted(x, promoted(a, b)), own, 0) for x, own in ((a, axisa), (b, axisb)))
    if len(u) not in (2, 3) or len(v) not in (2, 3):
        raise ValueError("incompatible dimensions for cross product (dimension must be 2 or 3)")
    if len(u) == 2 or len(v) == 2:
        np.cross([0, 0], [0, 0])  # NumPy warns of these, and its later versions refuse them.

    def minor(i: int, j: int) -> Tracer:
        """A vector of two has no third component, which is not the same as a zero beside an infinity."""
        if i >= len(u) or j >= len(v):
            return -(u[j] * v[i])
        return u[i] * v[j] - u[j] * v[i] if j < len(u) and i < len(v) else u[i] * v[j]

    if len(u) == len(v) == 2:
        return Tracer.new(minor(0, 1).load())
    return np_.moveaxis(Tracer.new(np_.stack([minor(1, 2), minor(2, 0), minor(0, 1)], -1).load()), -1, axisc)


@implements_or_folds(np.linalg.cross)
def cross_in_space(x1: Any, x2: Any, /, *, axis: Any = -1) -> Tracer:
    a, b = as_tracer(x1), as_tracer(x2)
    if a.shape[axis] != 3 or b.shape[axis] != 3:
        raise ValueError("Both input arrays must be (arrays of) 3-dimensional vectors")
    return cross(a, b, axis=axis)

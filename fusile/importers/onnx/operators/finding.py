"""Operators whose outputs have shapes that depend on values. Those values must be known while tracing."""

from __future__ import annotations

import numpy as np

from fusile.importers.onnx.errors import NeedsValues
from fusile.importers.onnx.known import is_known
from fusile.importers.onnx.registry import operator
from fusile.nn.module import Array


def _known(x: Array, position: int) -> Array:
    if x.size == 0:
        return np.zeros(x.shape, x.dtype)
    if not is_known(x):
        raise NeedsValues(
            "the shape of its output depends on the values of arrays, but must be known when the model is compiled.\n"
            "Fix: export a model that keeps every element, and masks them with Where.",
            positions=[position],
        )
    return x


@operator("NonZero")
def nonzero(x: Array) -> Array:
    return np.argwhere(_known(x, 0) != 0).T


@operator("Compress")
def compress(x: Array, condition: Array, *, axis: int | None = None) -> Array:
    return np.take(x, np.flatnonzero(_known(condition, 1)), axis)


@operator("Unique")
def unique(x: Array, *, axis: int | None = None, sorted: int = 1) -> tuple[Array, Array, Array, Array]:
    """The distinct slices, the first place of each, the number of each slice of `x` among them, and their counts."""
    _, firsts, inverse, counts = np.unique(_known(x, 0), True, True, True, axis)
    order = np.arange(len(firsts)) if sorted else np.argsort(firsts)
    return np.take(x, firsts[order], axis), firsts[order], np.argsort(order)[inverse.ravel()], counts[order]

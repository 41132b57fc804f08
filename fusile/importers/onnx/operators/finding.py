"""Operators whose outputs have shapes that depend on values. A count, or those values, must be known while tracing."""

from __future__ import annotations

import math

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
            "Fix: call the model outside fs.jit, or export one that keeps every element and masks them with Where.",
            positions=[position],
        )
    return x


def _places(mask: Array, count: Array, position: int) -> Array:
    """`np.flatnonzero`, given the number of its results. Planning adds that as the node's input at `position`."""
    if is_known(mask):
        return np.flatnonzero(_known(mask, 0))
    length, is_set = _known(count, position).item(), mask.ravel() != 0
    places = np.zeros(length + 1, np.int64)  # The last takes all that are not set.
    places[np.where(is_set, np.cumsum(is_set) - 1, length)] = np.arange(mask.size)
    return places[:length]


@operator("NonZero")
def nonzero(x: Array, count: Array) -> Array:
    places = _places(x, count, 1)
    indices = [places // math.prod(x.shape[axis + 1 :]) % x.shape[axis] for axis in range(x.ndim)]
    return np.stack(indices) if indices else np.zeros((0, places.size), np.int64)


@operator("Compress")
def compress(x: Array, condition: Array, count: Array, *, axis: int | None = None) -> Array:
    return np.take(x, _places(condition, count, 2), axis)


@operator("Unique")
def unique(x: Array, *, axis: int | None = None, sorted: int = 1) -> tuple[Array, Array, Array, Array]:
    """The distinct slices, the first place of each, the number of each slice of `x` among them, and their counts."""
    _, firsts, inverse, counts = np.unique(_known(x, 0), True, True, True, axis)
    order = np.arange(len(firsts)) if sorted else np.argsort(firsts)
    return np.take(x, firsts[order], axis), firsts[order], np.argsort(order)[inverse.ravel()], counts[order]

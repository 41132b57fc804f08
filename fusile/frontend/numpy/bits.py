"""Packing bits into bytes, and unpacking them."""

from __future__ import annotations

from typing import Any

import numpy as np

from fusile.dialects.sizes import Size, ceil_divide, minimum
from fusile.frontend.arrays import Tracer, values
from fusile.frontend.arrays.convert import as_tracer, to_size
from fusile.frontend.numpy.algorithms import filled
from fusile.frontend.numpy.common import along, cut, np_, positions, resized
from fusile.frontend.numpy.constants import implements_or_folds
from fusile.frontend.trace import current


@implements_or_folds(np.packbits)
def packbits(a: Any, /, axis: Any = None, bitorder: str = "big") -> Tracer:
    x, axis = along(a, axis)
    if x.kind not in "biu":
        raise TypeError("Expected an input array of integer or boolean data type")
    count = ceil_divide(x.sizes[axis], 8)
    bits = _fitted((x != 0).astype(np.uint8), axis, 8 * count)
    bits = Tracer.new(values.reshape(bits.load(), (*x.sizes[:axis], count, 8, *x.sizes[axis + 1 :])))
    return (bits << _shifts(bitorder, x.ndim - 1 - axis)).sum(axis + 1, np.uint8)


@implements_or_folds(np.unpackbits)
def unpackbits(a: Any, /, axis: Any = None, count: Any = None, bitorder: str = "big") -> Tracer:
    x, axis = along(as_tracer(a), axis)
    if x.dtype != np.uint8:
        raise TypeError("Expected an input array of unsigned byte data type")
    bits, total = (np_.expand_dims(x, axis + 1) >> _shifts(bitorder, x.ndim - 1 - axis)) & 1, 8 * x.sizes[axis]
    length = total if count is None else to_size(count)
    length = length if current().holds(length) else total + length
    if not current().holds(length):
        raise ValueError("-count larger than number of elements")
    return _fitted(Tracer.new(values.reshape(bits.load(), resized(x.sizes, axis, total))), axis, length)


def _shifts(order: str, later_axes: int) -> Tracer:
    np.packbits([0], bitorder=order)  # type: ignore[call-overload]
    place = positions((8, *[1] * later_axes), 0).astype(np.uint8)
    return 7 - place if order.startswith("b") else place


def _fitted(x: Tracer, axis: int, length: Size) -> Tracer:
    """Cut short, or padded with zeros."""
    kept, zeros = cut(x, axis, 0, minimum(length, x.sizes[axis])), filled(0, x, resized(x.sizes, axis, length))
    return Tracer.new(values.op("update_slice", zeros.load(), kept.load(), starts=(0,) * x.ndim, steps=(1,) * x.ndim))

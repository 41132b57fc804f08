"""`power`, which is a few multiplications or a square root for the usual constant exponents."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from mlir import ir

from fusile.dialects.types import INT64
from fusile.frontend.arrays import Tracer, values
from fusile.frontend.arrays.convert import weak_type
from fusile.frontend.arrays.dispatch import implements
from fusile.frontend.arrays.values import op
from fusile.frontend.numpy import bounds
from fusile.frontend.numpy.common import converted, np_, working
from fusile.frontend.scalars import concrete

_LARGEST_PRODUCT = 4
"""Up to this exponent, repeated multiplication of floats stays within three roundings."""


def settled(base: Any, exponent: Any) -> Any:
    """A run-time Python exponent of an array, as a constant if it is among the few that have a cheaper form."""
    if weak_type(exponent) and not isinstance(exponent, Tracer) and isinstance(base, Tracer) and not base.is_scalar:
        if weak_type(exponent) is not complex and abs(exponent) <= _LARGEST_PRODUCT and exponent * 2 % 1 == 0:
            return concrete(exponent)
    return exponent


@implements(method="__pow__")
def _operator(x: Tracer, exponent: Any) -> Any:
    """The operator differs from the ufunc: it squares bools into int8, and has its own idea of a square root."""
    if getattr(exponent, "__array_ufunc__", True) is None:
        return NotImplemented
    exponent = settled(x, exponent)
    if type(exponent) is int and exponent == 2 and not x.is_scalar:
        return np_.square(x)
    if x.kind == "c" and not x.is_scalar and (type(exponent), exponent) in ((int, -1), (float, 0.5)):
        return np_.reciprocal(x) if exponent == -1 else np_.sqrt(x)
    if type(exponent) is float and exponent == 0.5 and x.dtype.kind == "f":
        return np_.sqrt(_unsigned_limits(x)[()] if x.is_scalar else x)
    return x.__array_ufunc__(np.power, "__call__", x, exponent)


def power(x: ir.Value, y: ir.Value) -> ir.Value:
    dtype, exponent = values.dtype_of(x), values.splat_of(y)
    base = Tracer.new(x)
    if base.kind in "iu":
        if exponent is not None and exponent >= 0:
            return _by_squaring(base, int(exponent)).load()
        if base.kind == "i":
            require_natural(values.cast(y, INT64))
    elif exponent is not None and base.kind == "f":
        shortcut = _float_power(converted(base, working(dtype)), float(exponent), dtype.itemsize > 2)
        if shortcut is not None:
            return values.cast(shortcut.load(), dtype)
    return op("power", x, y)


def require_natural(exponent: ir.Value) -> None:
    bounds.require_within(
        exponent, 0, None, ValueError, lambda _: "Integers to negative integer powers are not allowed."
    )


def _by_squaring(x: Tracer, exponent: int) -> Tracer:
    if exponent < 2:
        return x if exponent else np_.ones_like(x)
    half = _by_squaring(x, exponent // 2)
    return half * half * x if exponent % 2 else half * half


def _float_power(x: Tracer, exponent: float, half_is_sqrt: bool) -> Tracer | None:
    """A negative exponent divides first, so that no intermediate overflows where the result does not."""
    if exponent in range(-2, _LARGEST_PRODUCT + 1):
        return _by_squaring(x if exponent >= 0 else 1 / x, abs(int(exponent)))
    if abs(exponent) not in (0.5, 1.5):
        return None
    x = x if exponent == 0.5 and half_is_sqrt else _unsigned_limits(x)
    root = np_.sqrt(x) if exponent > 0 else 1 / np_.sqrt(x)
    return root if abs(exponent) == 0.5 else root * x if exponent > 0 else root / x


def _unsigned_limits(x: Tracer) -> Tracer:
    """Unlike `sqrt`, a fractional power ignores the sign of a zero or an infinity."""
    return np_.where(x == -math.inf, math.inf, x + 0.0)

"""The parts of complex numbers, and the ufuncs of them that are no primitive."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from fusile.dialects.types import part_dtype
from fusile.frontend.arrays import Tracer, values, views, weak
from fusile.frontend.arrays.convert import as_tracer, weak_type
from fusile.frontend.arrays.dispatch import implements
from fusile.frontend.numpy.common import conjugated, converted, from_parts, np_, order_for, promoted, stand_in
from fusile.frontend.numpy.indexing import assignable


def _part(name: str, val: Any) -> Any:
    if weak_type(val) and not isinstance(val, Tracer):
        return getattr(val, name)
    if weak_type(val):
        return weak.weakened(_part(name, as_tracer(val)), weak.is_strict(val))
    x = as_tracer(val)
    if x.kind == "c":
        dtype = part_dtype(x.dtype)
        part = x.reinterpreted(views.Part(name), dtype, x.sizes, x.strides_in_bytes, dtype.itemsize * (name == "imag"))
        return part[()] if x.is_scalar else part
    if name == "real":
        return x
    zeros = Tracer.new(values.constant(0, x.dtype, x.sizes), order_for("A", x.ndim, [x]), scalar=x.is_scalar)
    zeros.writeable = False
    return zeros


def _set_part(name: str, x: Tracer, item: Any) -> None:
    if x.is_scalar:
        raise AttributeError(f"attribute '{name}' of 'numpy.generic' objects is not writable")
    if name == "imag" and x.kind != "c":
        raise TypeError("array does not have imaginary part to set")
    part = _part(name, x)
    part.store(assignable(item, part.dtype, part.sizes))


implements(np.real, attribute="real")(lambda val: _part("real", val))
implements(np.imag, attribute="imag")(lambda val: _part("imag", val))
implements(method="__set_real__")(lambda x, item: _set_part("real", x, item))
implements(method="__set_imag__")(lambda x, item: _set_part("imag", x, item))


@implements(method="conj")
@implements(method="conjugate")
def _conjugate_method(x: Tracer) -> Tracer:
    if x.kind != "c":
        return x
    return weak.weakened(np_.conjugate(x), x.is_strict) if x.is_weak else np_.conjugate(x)


@implements(np.angle)
def angle(z: Any, deg: bool = False) -> Tracer:
    x = as_tracer(z)
    result = np_.arctan2(x.imag, x.real) if x.kind == "c" else np_.arctan2(0, x)
    return result * (180 / math.pi) if deg else result


@implements(np.unwrap)
def unwrap(p: Any, discont: Any = None, axis: Any = -1, *, period: Any = 2 * math.pi) -> Tracer:
    """Each step is brought within half a period, unless it is shorter than `discont`."""
    x = as_tracer(p)
    steps = np_.diff(x, axis=axis)
    dtype = promoted(steps, period)
    half = period // 2 if dtype.kind in "iu" else period / 2
    shortest = (steps + half) % period - half
    # A step of just half a period keeps its direction.
    shortest = np_.where((shortest == -half) & (steps > 0) & (2 * half == period), half, shortest)
    corrections = np_.where(abs(steps) < (period / 2 if discont is None else discont), 0, shortest - steps)
    result = x.astype(dtype)
    np_.moveaxis(result, axis, 0)[1:] += np_.moveaxis(corrections.cumsum(axis), axis, 0)
    return result


@implements(np.iscomplexobj)
def iscomplexobj(x: Any) -> bool:
    if type(x) in (list, tuple):
        return any(map(iscomplexobj, x))
    return np.iscomplexobj(stand_in(x))


implements(np.isrealobj)(lambda x: not iscomplexobj(x))


@implements(np.iscomplex)
def iscomplex(x: Any) -> Tracer:
    x = as_tracer(x)
    return x.imag != 0 if x.kind == "c" else np_.zeros_like(x, bool, "C")[()]


@implements(np.isreal)
def isreal(x: Any) -> Any:
    return _part("imag", x) == 0


@implements(np.sort_complex)
def sort_complex(a: Any) -> Tracer:
    x = np_.sort(as_tracer(a))
    return converted(x, np.sort_complex(np.empty(0, x.dtype)).dtype)


def _reciprocal(z: Tracer) -> Tracer:
    is_wide = abs(z.imag) <= abs(z.real)
    large, small = np_.where(is_wide, z.real, z.imag), np_.where(is_wide, z.imag, z.real)
    ratio = small / large
    divisor = large + small * ratio
    return from_parts(np_.where(is_wide, 1, ratio) / divisor, -np_.where(is_wide, ratio, 1) / divisor)


def _sign(z: Tracer) -> Tracer:
    """z/|z|. An infinite part alone gives the direction, and two give none."""
    length = abs(z)
    real_is_infinite, imag_is_infinite = np_.isinf(z.real), np_.isinf(z.imag)

    def direction(part: Tracer, is_infinite: Tracer, other_is_infinite: Tracer) -> Tracer:
        at_infinity = np_.where(is_infinite, np_.where(other_is_infinite, math.nan, np_.sign(part)), 0)
        finite = np_.where(length == 0, 0, part / length)
        return np_.where(length == math.inf, at_infinity, finite)

    # Where the length overflows, NumPy takes the imaginary part for the infinite one.
    imag_leads = imag_is_infinite | ~real_is_infinite
    return from_parts(
        direction(z.real, real_is_infinite, imag_is_infinite), direction(z.imag, imag_leads, real_is_infinite)
    )


def _exact_log1p(z: Tracer) -> Tracer:
    """NumPy's rounds 1 + z first, and so loses the digits of a small z."""
    rounded, excess = np_.log1p(z), z.real * (2 + z.real) + z.imag * z.imag
    return from_parts(np_.where(abs(excess) < 0.75, 0.5 * np_.log1p(excess), rounded.real), rounded.imag)


SCIPYS_LOG1P = "scipy.special.log1p"

FORMULAS: dict[str, Callable[..., Any]] = {
    "absolute": lambda z: np_.hypot(z.real, z.imag),
    "conjugate": conjugated,
    "rint": lambda z: from_parts(np_.rint(z.real), np_.rint(z.imag)),
    "isinf": lambda z: np_.isinf(z.real) | np_.isinf(z.imag),
    "isfinite": lambda z: np_.isfinite(z.real) & np_.isfinite(z.imag),
    "reciprocal": _reciprocal,
    "sign": _sign,
    SCIPYS_LOG1P: _exact_log1p,
}
"""They take the place of the formulas for real numbers."""

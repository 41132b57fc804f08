"""arcsin, arccos, arctan and arctan2."""

from __future__ import annotations

from fusile.backends.cpu.emit import Val
from fusile.backends.cpu.math import coefficients
from fusile.backends.cpu.math.floats import (
    PI,
    absolute,
    at_most,
    constant_pair,
    fitted,
    flip_sign,
    fma,
    like,
    odd_series,
    select,
    sqrt,
    to_bits,
)


def arcsin(x: Val) -> Val:
    outer, angle = _folded_arcsin(absolute(x))
    high, low = constant_pair(PI / 2, x.dtype)
    return flip_sign(select(outer, fma(angle, -2, high) + low, angle), x)


def arccos(x: Val) -> Val:
    outer, angle = _folded_arcsin(absolute(x))
    high, low = constant_pair(PI / 2, x.dtype)
    half = select(x < 0, high - (angle - low), angle)
    return select(outer, half + half, high - (flip_sign(angle, x) - low))


def _folded_arcsin(a: Val) -> tuple[Val, Val]:
    """Where `a` is over 1/2; and there `arccos(a) / 2`, which is `arcsin(sqrt((1 - a) / 2))`, elsewhere `arcsin(a)`."""
    outer = a > 0.5
    z = at_most(fma(a, -0.5, 0.5), a * a)
    s = select(outer, sqrt(z), a)
    return outer, fma(s * z, fitted(z, coefficients.ARCSIN), s)


def arctan(x: Val) -> Val:
    a = absolute(x)
    steep = a > 1
    angle = odd_series(select(steep, 1 / a, a), coefficients.ARCTAN)
    high, low = constant_pair(PI / 2, x.dtype)
    return flip_sign(select(steep, high - (angle - low), angle), x)


def arctan2(y: Val, x: Val) -> Val:
    rise, run = absolute(y), absolute(x)
    steep, backward = rise > run, to_bits(x) < 0
    ratio = select(steep, run, rise) / select(steep, rise, run)
    # Two zeros lie on the axis, and two infinities on the diagonal.
    angle = odd_series(select(rise.eq(run), select(run.eq(0), like(x, 0), 1), ratio), coefficients.ARCTAN)
    right_angles = select(steep, 1, select(backward, like(x, 2), 0))
    high, low = constant_pair(PI / 2, x.dtype)
    return flip_sign(fma(right_angles, high, fma(right_angles, low, select(steep ^ backward, -angle, angle))), y)

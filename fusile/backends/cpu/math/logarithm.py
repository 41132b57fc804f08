"""Logarithms, and the functions that are a logarithm of something simple."""

from __future__ import annotations

import math
from fractions import Fraction

from fusile.backends.cpu.emit import Val
from fusile.backends.cpu.math import coefficients
from fusile.backends.cpu.math.exponential import exp_of_pair
from fusile.backends.cpu.math.floats import (
    FORMATS,
    LN2,
    LN10,
    absolute,
    at_least,
    at_most,
    constant_pair,
    decompose,
    exact_product,
    exact_sum,
    fitted,
    flip_sign,
    fma,
    for_exponents,
    like,
    scale,
    select,
    sqrt,
)
from fusile.dialects.types import FLOAT32

_LN2 = float(LN2)
_LARGE = 2.0**28
"""From here on, `sqrt(x**2 ± 1)` is `x`."""


def log(x: Val) -> Val:
    m, e = decompose(x)
    f = m - 1
    return fma(e, _LN2, fma(*_beyond_linear(f), f))


def log2(x: Val) -> Val:
    m, e = decompose(x)
    product, tail = _scaled_log(m, 1 / LN2)
    return e + (product + tail)


def log10(x: Val) -> Val:
    m, e = decompose(x)
    product, tail = _scaled_log(m, 1 / LN10)
    high, low = for_exponents(LN2 / LN10, x.dtype)
    return fma(e, high, product + fma(e, low, tail))


def log1p(x: Val) -> Val:
    return select(x.eq(0), x, _log1p(x))


def arcsinh(x: Val) -> Val:
    a = absolute(x)
    bounded = at_most(a, _LARGE)
    square = bounded * bounded
    return flip_sign(_log1p_or_log_of_double(a + square / (1 + sqrt(1 + square)), a), x)


def arccosh(x: Val) -> Val:
    t = at_most(x, _LARGE) - 1
    return select(x < 1, math.nan, _log1p_or_log_of_double(t + sqrt(fma(t, t, t + t)), x))


def arctanh(x: Val) -> Val:
    a = absolute(x)
    double = a + a
    # The ratio is 2a / (1 - a). For a small `a`, this form keeps the rounding of the division out of the leading term.
    ratio = fma(double, a / (1 - a), double)
    return flip_sign(select(a > 1, math.nan, 0.5 * _log1p(ratio)), x)


def logaddexp(x: Val, y: Val) -> Val:
    larger = at_least(x, y)
    excess = _log1p_of_exp(*exact_sum(at_most(y, x), -larger))
    # Two equal infinities have no difference.
    return larger + select(x.eq(y), _LN2, excess)


def logaddexp2(x: Val, y: Val) -> Val:
    larger = at_least(x, y)
    gap, gap_low = exact_sum(at_most(y, x), -larger)
    high, low = constant_pair(LN2, x.dtype)
    natural, error = exact_product(gap, high)
    excess = _log1p_of_exp(natural, fma(gap_low, high, fma(gap, low, error)))
    return select(x.eq(y), x + 1, fma(excess, float(1 / LN2), larger))


def _log1p_of_exp(gap: Val, tail: Val) -> Val:
    """For a negative `gap`, whose rounding error `tail` the exponential would otherwise magnify."""
    lowest = -2 * FORMATS[gap.dtype].bias * _LN2
    return _log1p(scale(*exp_of_pair(at_least(gap, lowest), select(gap > lowest, tail, 0))))


def _beyond_linear(f: Val) -> tuple[Val, Val]:
    """Two factors of `log(1 + f) - f`."""
    if f.dtype == FLOAT32:
        return f * f, fitted(f, coefficients.LOG1P)
    return _beyond_linear_by_ratio(f)  # A division costs less than the many terms that float64 would need.


def _beyond_linear_by_ratio(f: Val) -> tuple[Val, Val]:
    """The same, a little more accurately, from the series in `s = f / (f + 2)`. Note that `2s = f - s f`."""
    s = f / (f + 2)
    z = s * s
    return s, fma(z, fitted(z, coefficients.LOG_RATIO), -f)


def _scaled_log(m: Val, factor: Fraction) -> tuple[Val, Val]:
    """`log(m) * factor`, as a leading term and a smaller one."""
    f = m - 1
    left, right = _beyond_linear_by_ratio(f)
    high, low = constant_pair(factor, m.dtype)
    product, error = exact_product(f, high)
    return product, fma(left * right, high, fma(f, low, error))


def _log1p(x: Val, doublings: Val | None = None) -> Val:
    """`log((1 + x) * 2**doublings)`."""
    u = x + 1
    m, e = decompose(u)
    f = m - 1
    # What rounding took from `u`, times the slope of the logarithm. It is NaN only where `e` decides the result.
    lost = (x - (u - 1)) / u
    tail = fma(*_beyond_linear(f), select(lost.eq(lost), lost, 0))
    return fma(e if doublings is None else e + doublings, _LN2, f + tail)


def _log1p_or_log_of_double(t: Val, x: Val) -> Val:
    """`log1p(t)`, or `log(2x)` where `x` is too large for `t` to have been computed."""
    large = x > _LARGE
    return _log1p(select(large, x - 1, t), select(large, like(x, 1), 0))

"""Exponentials and the hyperbolic functions."""

from __future__ import annotations

from fusile.backends.cpu.emit import Val
from fusile.backends.cpu.math import coefficients
from fusile.backends.cpu.math.floats import (
    FORMATS,
    LN2,
    absolute,
    at_least,
    at_most,
    clamp,
    fitted,
    flip_sign,
    fma,
    for_exponents,
    nearest,
    ordered_sum,
    polynomial,
    power_of_two,
    scale,
    select,
)

_LN2, _LOG2_E = float(LN2), float(1 / LN2)
_NEGLIGIBLE = 2.0**-60
"""Below this, a function whose series starts `x + c*x**2` is `x`."""


def exp(x: Val) -> Val:
    """`exp(r) * s * s` with `s = 2**n`: one factor alone could not reach both the subnormals and infinity."""
    form = FORMATS[x.dtype]
    # At the lower limit `s` is exactly zero, so a very negative `x` never makes a slow subnormal.
    x = clamp(x, -2 * form.bias * _LN2, (form.bias + 2) * _LN2)
    high, low = for_exponents(LN2, x.dtype)
    if not x.emit.target.has_fma:
        # Rounded twice at each step, the polynomial needs a shorter range to stay within 2 ULP.
        n, _ = nearest(x, _LOG2_E)
        return scale(polynomial(fma(n, -low, fma(n, -high, x)), [1, 1, *coefficients.EXPM1[form.bits]]), n)
    n, biased = nearest(x, _LOG2_E / 2, form.bias)
    r = fma(n, -2 * low, fma(n, -2 * high, x))
    s = power_of_two(biased)
    return polynomial(r, [1, 1, *coefficients.EXP[form.bits]]) * s * s


def decay(x: Val) -> Val:
    """`exp` for x <= 0, with fewer steps. It falls from the least normal numbers straight to zero."""
    form = FORMATS[x.dtype]
    r, biased = _reduce_roughly(at_least(x, -form.bias * _LN2), form.bias)
    return polynomial(r, [1, 1, *coefficients.EXPM1[form.bits]]) * power_of_two(biased)


def exp2(x: Val) -> Val:
    form = FORMATS[x.dtype]
    x = clamp(x, -2 * form.bias, form.bias + 2)
    n, _ = nearest(x, 1)
    return scale(polynomial(x - n, [1, *coefficients.EXP2[form.bits]]), n)


def exp_of_pair(x: Val, tail: Val) -> tuple[Val, Val]:
    """`m` and `n` with `exp(x + tail) = m * 2**n`, where `m` is little worse than correctly rounded."""
    n, _ = nearest(x, _LOG2_E)
    high, low = for_exponents(LN2, x.dtype)
    r, r_tail = ordered_sum(fma(n, -high, x), fma(n, -low, tail))
    linear, error = ordered_sum(1, r)
    return linear + fma(r * r, fitted(r, coefficients.EXPM1), fma(r_tail, linear, error)), n


def expm1(x: Val) -> Val:
    form = FORMATS[x.dtype]
    # Half the result is computed, since 2**n overflows a little before the result does.
    r, biased = _reduce(clamp(x, -50, (form.bias + 1.25) * _LN2), form.bias - 1)
    s = power_of_two(biased)
    half = fma(s, _small_expm1(r), s - 0.5)
    return select(absolute(x) < _NEGLIGIBLE, x, half + half)


def moderate_expm1(x: Val) -> Val:
    """`expm1` for |x| up to 50, with fewer steps."""
    r, biased = _reduce_roughly(x, FORMATS[x.dtype].bias)
    s = power_of_two(biased)
    return fma(s, _small_expm1(r), s - 1)


def tanh(x: Val) -> Val:
    a = at_most(absolute(x), 20)
    e = moderate_expm1(a + a)
    return flip_sign(e / (e + 2), x)


def sinh(x: Val) -> Val:
    a = absolute(x)
    total, difference, r, odd, even = _hyperbolic_terms(a)
    half = fma(total, r, difference) + fma(total, odd, difference * even)
    return select(a < _NEGLIGIBLE, x, flip_sign(half + half, x))


def cosh(x: Val) -> Val:
    total, difference, r, odd, even = _hyperbolic_terms(absolute(x))
    half = total + fma(difference, r + odd, total * even)
    return at_least(half + half, 1)


def _hyperbolic_terms(a: Val) -> tuple[Val, Val, Val, Val, Val]:
    """With `a = b + r` and `b = n ln 2`: `cosh(b) / 2`, `sinh(b) / 2`, `r`, `sinh(r) - r` and `cosh(r) - 1`."""
    form = FORMATS[a.dtype]
    r, biased = _reduce(at_most(a, (form.bias + 2.25) * _LN2), form.bias - 2)
    rising = power_of_two(biased)
    # Once the falling term is too small to matter it stops falling, short of the subnormals.
    falling = power_of_two(2 * (form.bias - 2) - nearest(at_most(a, 40), _LOG2_E, form.bias - 2)[1])
    z, series = r * r, coefficients.EXPM1[form.bits]
    return rising + falling, rising - falling, r, r * z * polynomial(z, series[1::2]), z * polynomial(z, series[::2])


def _reduce(x: Val, offset: int) -> tuple[Val, Val]:
    """`r` and the bits of `n + offset`, with `x = n ln 2 + r`."""
    n, bits = nearest(x, _LOG2_E, offset)
    high, low = for_exponents(LN2, x.dtype)
    return fma(n, -low, fma(n, -high, x)), bits


def _reduce_roughly(x: Val, offset: int) -> tuple[Val, Val]:
    """ln 2 as one float is off by a part of x, which a function that flattens out does not notice."""
    if not x.emit.target.has_fma:
        return _reduce(x, offset)
    n, bits = nearest(x, _LOG2_E, offset)
    return fma(n, -_LN2, x), bits


def _small_expm1(r: Val) -> Val:
    return fma(r * r, fitted(r, coefficients.EXPM1), r)

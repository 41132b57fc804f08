"""Powers and roots."""

from __future__ import annotations

import math
from fractions import Fraction

from fusile.backends.cpu.emit import Val
from fusile.backends.cpu.math import coefficients
from fusile.backends.cpu.math.exponential import exp_of_pair
from fusile.backends.cpu.math.floats import (
    FORMATS,
    LN2,
    absolute,
    at_least,
    clamp,
    constant_pair,
    convert,
    copysign,
    decompose,
    exact_product,
    fitted,
    flip_sign,
    fma,
    for_exponents,
    like,
    nearest,
    ordered_sum,
    polynomial,
    power_of_two,
    rarely,
    residual,
    rint,
    scale,
    select,
    sqrt,
)
from fusile.dialects.types import FLOAT32, FLOAT64


def power(x: Val, y: Val) -> Val:
    # LLVM folds the logarithm of a constant base.
    a = absolute(x) if x.known is None else like(x, abs(x.known))
    magnitude = (_power_32 if x.dtype == FLOAT32 else _power_64)(*decompose(a), y)

    def repair() -> list[Val]:
        endless = absolute(y).eq(math.inf)
        extreme = a.eq(0) | a.eq(math.inf) | endless
        direction = (a - 1) * y
        limit = select(direction > 0, math.inf, select(direction < 0, 0, direction))
        result = select(a.eq(1) | y.eq(0), 1, select(extreme, limit, magnitude))
        whole, half = rint(y).eq(y), y * 0.5
        result = select(whole & rint(half).ne(half), flip_sign(result, x), result)
        return [select((x < 0) & ~whole & ~extreme, math.nan, result)]

    ordinary = (x > 0) & (x + absolute(y) < math.inf)
    return rarely(~ordinary, [magnitude], repair)[0]


def _power_32(m: Val, e: Val, y: Val) -> Val:
    """`(m * 2**e) ** y`. float64 has the extra digits that the logarithm needs, and short polynomials are enough."""
    f = convert(m - 1, FLOAT64)
    s = f / (f + 2)
    series = [term / float(LN2) for term in (2, *coefficients.LOG_RATIO[32])]
    t = clamp(fma(s, polynomial(s * s, series), convert(e, FLOAT64)) * convert(y, FLOAT64), -200, 200)
    n, biased = nearest(t, 1, FORMATS[FLOAT64].bias)
    return convert(polynomial(t - n, [1, *coefficients.EXP2[32]]) * power_of_two(biased), FLOAT32)


def _power_64(m: Val, e: Val, y: Val) -> Val:
    high, low = _log_as_pair(m, e)
    t, error = exact_product(y, high)
    tail = select(absolute(t) < 800, fma(y, low, error), 0)
    return scale(*exp_of_pair(clamp(t, -800, 800), tail))


def _log_as_pair(m: Val, e: Val) -> tuple[Val, Val]:
    """`log(m * 2**e)` to about 64 bits, as `e ln 2 + 2s + 2/3 s**3 + ...` with `s = (m - 1) / (m + 1)`."""
    f = m - 1
    divisor, divisor_low = ordered_sum(2, f)
    reciprocal = 1 / divisor
    s = f * reciprocal
    s_low = fma(-s, divisor_low, residual(f, s, divisor)) * reciprocal

    z, z_low = exact_product(s, s)
    cube, cube_low = exact_product(z, s)
    two_thirds, two_thirds_low = constant_pair(Fraction(2, 3), m.dtype)
    factor, factor_low = ordered_sum(two_thirds, z * fitted(z, coefficients.LOG_RATIO_TAIL))
    term, low = exact_product(cube, factor)
    low = fma(cube, factor_low + two_thirds_low, fma(fma(z_low, s, cube_low), factor, low))
    low = fma(s_low + s_low, fma(z, z, z) + 1, low)  # The slope of the series is 2 / (1 - s**2).

    ln2_high, ln2_low = for_exponents(LN2, m.dtype)
    total, first_error = ordered_sum(e * ln2_high, s + s)
    total, second_error = ordered_sum(total, term)
    return total, fma(e, ln2_low, low + first_error + second_error)


def cbrt(x: Val) -> Val:
    a = absolute(x)
    m, e = decompose(a)
    bias = FORMATS[x.dtype].bias
    third, biased = nearest(e, 1 / 3, bias)
    w = m * power_of_two(nearest(fma(third, -3, e), 1, bias)[1])
    y = fitted(w, coefficients.CBRT)
    for _ in range(1 if x.dtype == FLOAT32 else 2):
        y = fma(w / (y * y) - y, 1 / 3, y)
    # The last of Newton's steps has an exact residual, so that whole cubes give whole roots.
    square, square_low = exact_product(y, y)
    y = y + fma(-y, square_low, residual(w, y, square)) / (3 * square)
    return select(absolute(e) < math.inf, copysign(y * power_of_two(biased), x), x)


def hypot(x: Val, y: Val) -> Val:
    a, b = absolute(x), absolute(y)
    larger, bias = at_least(a, b), FORMATS[x.dtype].bias
    limit, step = 2.0 ** (bias // 3), 2.0 ** (3 * bias // 4)
    huge, tiny = larger > limit, larger < 1 / limit
    down = select(huge, 1 / step, select(tiny, like(x, step), 1))
    up = select(huge, step, select(tiny, like(x, 1 / step), 1))
    p, q = a * down, b * down
    return select(a.eq(math.inf) | b.eq(math.inf), math.inf, sqrt(fma(p, p, q * q)) * up)

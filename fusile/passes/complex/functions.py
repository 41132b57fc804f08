"""The complex math functions, with C99's special values and branch cuts, which are NumPy's.

On a cut, the sign of a zero says which side is meant. No intermediate overflows where the result does not.
"""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np

from fusile.passes.complex.arithmetic import Pair, divide, filled, is_nan, is_zero, multiply, where
from fusile.passes.terms import Term, f

_LN2 = math.log(2)
SMALL_EXPONENT = 100
"""NumPy reaches a whole power below this by multiplying."""


def _is_infinite(x: Term) -> Term:
    return f.equal(abs(x), math.inf)


def _is_finite(x: Term) -> Term:
    return abs(x) < math.inf


def _longer(z: Pair) -> Term:
    return f.fmax(abs(z.real), abs(z.imag))


def _swapped(z: Pair) -> Pair:
    """i times its conjugate, which turns an odd function into its hyperbolic twin."""
    return Pair(z.imag, z.real)


def _saturation(x: Term) -> float:
    """From here on exp(-x) is far below the last digit of exp(x)."""
    return 40 if x.dtype.itemsize == 8 else 20


def _lowered(x: Term, size: Term) -> tuple[Term, Term]:
    """`x`, brought nearer to 0 if its `size` would overflow an exponential, and the factor that makes up for that."""
    shift = 660 if x.dtype.itemsize == 8 else 64
    is_large = size > shift + _saturation(x)
    return f.where(is_large, x - f.copysign(shift, x), x), f.where(is_large, x.full(math.exp(shift)), 1)


def _exp(z: Pair) -> Pair:
    x, y = z
    lowered, factor = _lowered(x, x)
    length = f.exp(lowered)
    result = Pair(length * f.cos(y) * factor, f.where(f.equal(y, 0), y, length * f.sin(y) * factor))
    at_limit = Pair(length, f.where(x < 0, f.copysign(0, y), math.nan))
    return where(_is_infinite(x) & ~_is_finite(y), at_limit, result)


def _expm1(z: Pair) -> Pair:
    x, y = z
    half = f.sin(y / 2)
    return Pair(f.expm1(x) * f.cos(y) - 2 * half * half, f.exp(x) * f.sin(y))


def _hyperbolic(z: Pair, is_odd: bool) -> Pair:
    """sinh, or else cosh."""
    x, y = z
    lowered, factor = _lowered(x, abs(x))
    first, second = (f.cosh(lowered), f.sinh(lowered))[:: -1 if is_odd else 1]
    real, imag = first * f.cos(y) * factor, second * f.sin(y) * factor
    has_no_angle = ~_is_finite(y)
    real = f.where(_is_infinite(x) & has_no_angle, math.inf, real)
    imag = f.where(f.equal(y, 0), y * f.copysign(1, second), imag)
    is_lost = f.equal(x, 0) & has_no_angle
    return Pair(f.where(is_lost, x, real), imag) if is_odd else Pair(real, f.where(is_lost, 0, imag))


def _tanh(z: Pair) -> Pair:
    x, y = z
    sin, cos, sinh = f.sin(y), f.cos(y), f.sinh(x)
    divisor = sinh * sinh + cos * cos
    near = Pair(sinh * f.sqrt(1 + sinh * sinh) / divisor, sin * cos / divisor)
    far = Pair(f.copysign(1, x), sin * cos / sinh / sinh)
    real, imag = where((abs(x) > _saturation(x) / 2) & (_is_finite(y) | _is_infinite(x)), far, near)
    is_real = f.equal(y, 0) | _is_infinite(x) & ~_is_finite(y)
    return Pair(f.where(f.equal(x, 0), x, real), f.where(is_real, f.copysign(0, y), imag))


def _rescaled(z: Pair, undo: Callable[[float], float]) -> tuple[Pair, Term]:
    """`z` times a power of 4 that keeps its length finite and normal, and `undo` of that factor."""
    limits, longer = np.finfo(z.real.dtype), _longer(z)
    is_huge, is_tiny = longer > float(limits.max) / 4, longer < float(limits.tiny) * 4

    def choose(function: Callable[[float], float]) -> Term:
        return f.where(is_huge, function(0.25), f.where(is_tiny, longer.full(function(4.0**28)), function(1)))

    factor = choose(float)
    return z.map(lambda part: part * factor), choose(undo)


def _sqrt(z: Pair) -> Pair:
    x, y = z
    scaled, factor = _rescaled(z, lambda factor: factor**-0.5)
    large = f.sqrt((abs(scaled.real) + f.hypot(*scaled)) * 0.5) * factor
    small = f.where(f.equal(large, 0), 0, abs(y) / (2 * large))
    real, imag = where(x < 0, Pair(small, large), Pair(large, small))
    return where(_is_infinite(y), Pair(abs(y), y), Pair(real, f.copysign(imag, y)))


def _log_length(z: Pair) -> Term:
    scaled, offset = _rescaled(z, math.log)
    return f.log(f.hypot(*scaled)) - offset


def _log(z: Pair) -> Pair:
    """Near the unit circle, the length would round away the digits that its logarithm keeps."""
    x, y = z.map(abs)
    longer, shorter = f.maximum(x, y), f.minimum(x, y)
    excess = (longer - 1) * (longer + 1) + shorter * shorter
    return Pair(f.where(abs(excess) < 0.75, 0.5 * f.log1p(excess), _log_length(z)), f.arctan2(z.imag, z.real))


def _log1p(z: Pair) -> Pair:
    x, y = z.real + 1, z.imag
    return Pair(f.log(f.hypot(x, y)), f.arctan2(y, x))


def _is_far(z: Pair) -> Term:
    """Whether 1 is negligible beside it."""
    return _longer(z) > 1 / float(np.finfo(z.real.dtype).eps)


def _inverse_sine(z: Pair, is_cosine: bool) -> Pair:
    """Kahan's formulas, from the roots of 1 - z and 1 + z, in which no sum cancels."""
    (x, y), is_far = z, _is_far(z)
    below, above = _sqrt(Pair(1 - x, -y)), _sqrt(Pair(1 + x, y))
    near = f.arcsinh(below.real * above.imag - below.imag * above.real)
    imag = f.where(is_far, f.copysign(_log_length(z) + _LN2, y), near)
    if is_cosine:
        angle = f.arctan2(*where(is_far, Pair(abs(y), x), Pair(below.real, above.real)))
        return Pair(f.where(f.equal(x, 0), math.pi / 2, f.where(is_far, angle, 2 * angle)), -imag)
    angle = f.arctan2(x, f.where(is_far, abs(y), below.real * above.real - below.imag * above.imag))
    return Pair(f.where(f.equal(x, 0), x, angle), imag)


def _arccosh(z: Pair) -> Pair:
    real, imag = _inverse_sine(z, is_cosine=True)
    return Pair(abs(imag), f.copysign(real, z.imag))


def _arctanh(z: Pair) -> Pair:
    x, y = abs(z.real), z.imag
    gap = 1 - x
    real = 0.25 * f.log1p(4 * x / (gap * gap + y * y))
    # Beside the pole, the square of y underflows.
    real = f.where(f.equal(gap, 0) & (abs(y) < float(np.finfo(y.dtype).eps)), 0.5 * (_LN2 - f.log(abs(y))), real)
    near = Pair(f.where(f.equal(x, 0), 0, real), 0.5 * f.arctan2(2 * y, gap * (1 + x) - y * y))
    half = f.hypot(x / 2, y / 2)
    far = Pair(
        f.where(_is_infinite(half), 0, x / half / half / 4),
        f.where(is_nan(y) | is_nan(x) & _is_finite(y), math.nan, f.copysign(math.pi / 2, y)),
    )
    real, imag = where(_is_far(z), far, near)
    return Pair(f.copysign(real, z.real), imag)


def _product_of_infinities(z: Pair, w: Pair) -> Pair:
    """C's product, in which an infinite factor is still infinite where both parts would be NaN."""

    def is_infinite(each: Pair) -> Term:
        return _is_infinite(each.real) | _is_infinite(each.imag)

    def direction(each: Pair) -> Pair:
        boxed = each.map(lambda part: f.copysign(f.where(_is_infinite(part), part.full(1), 0), part))
        return where(is_infinite(each), boxed, each.map(lambda part: f.where(is_nan(part), 0, part)))

    plain = multiply(z, w)
    is_lost = is_nan(plain.real) & is_nan(plain.imag) & (is_infinite(z) | is_infinite(w))
    return where(is_lost, multiply(direction(z), direction(w)).map(lambda part: part * math.inf), plain)


def whole_power(z: Pair, n: int) -> Pair:
    if n == 0:
        return filled(z, 1)
    if 1 <= n <= 3:
        result = z
        for _ in range(n - 1):
            result = multiply(z, result)
    else:
        result, square = filled(z, 1), z
        for bit in range(abs(n).bit_length()):
            square = multiply(square, square) if bit else square
            result = multiply(result, square) if abs(n) >> bit & 1 else result
        result = result if n > 0 else divide(filled(z, 1), result)
    return where(is_zero(z), filled(z, 0 if n > 0 else complex(math.nan, math.nan)), result)


def general_power(z: Pair, w: Pair) -> Pair:
    """For an exponent that is not a small whole number."""
    return _unless_zero(z, w, _exp(_product_of_infinities(w, _log(z))))


def _unless_zero(z: Pair, w: Pair, result: Pair) -> Pair:
    at_zero = f.where(w.real > 0, w.real.full(0), math.nan)
    return where(is_zero(z), Pair(at_zero, at_zero), result)


def _power(z: Pair, w: Pair) -> Pair:
    n, one = w.real, filled(z, 1)
    result, square, remaining = one, z, abs(n)
    for bit in range(SMALL_EXPONENT.bit_length()):
        square, half = multiply(square, square) if bit else square, f.floor(remaining / 2)
        result, remaining = where(2 * half < remaining, multiply(result, square), result), half
    result = where(n < 0, divide(one, result), result)
    for small in (1, 2, 3):
        result = where(f.equal(n, small), whole_power(z, small), result)
    is_whole = f.equal(w.imag, 0) & f.equal(n, f.floor(n)) & (abs(n) < SMALL_EXPONENT)
    return where(is_zero(w), one, where(is_whole, _unless_zero(z, w, result), general_power(z, w)))


FUNCTIONS: dict[str, Callable[..., Pair]] = {
    "sqrt": _sqrt,
    "power": _power,
    "exp": _exp,
    "exp2": lambda z: _exp(z.map(lambda part: part * _LN2)),
    "expm1": _expm1,
    "log": _log,
    "log2": lambda z: _log(z).map(lambda part: part * math.log2(math.e)),
    "log10": lambda z: _log(z).map(lambda part: part * math.log10(math.e)),
    "log1p": _log1p,
    "sinh": lambda z: _hyperbolic(z, is_odd=True),
    "cosh": lambda z: _hyperbolic(z, is_odd=False),
    "tanh": _tanh,
    "sin": lambda z: _swapped(_hyperbolic(_swapped(z), is_odd=True)),
    "cos": lambda z: _hyperbolic(Pair(-z.imag, z.real), is_odd=False),
    "tan": lambda z: _swapped(_tanh(_swapped(z))),
    "arcsin": lambda z: _inverse_sine(z, is_cosine=False),
    "arccos": lambda z: _inverse_sine(z, is_cosine=True),
    "arctan": lambda z: _swapped(_arctanh(_swapped(z))),
    "arcsinh": lambda z: _swapped(_inverse_sine(_swapped(z), is_cosine=False)),
    "arccosh": _arccosh,
    "arctanh": _arctanh,
}

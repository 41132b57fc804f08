"""What the math functions are made of: the bits of a float, polynomials, and sums and products with their errors."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from fractions import Fraction
from typing import NamedTuple

import numpy as np

from fusile.backends.cpu.emit import Operand, Val
from fusile.dialects.types import FLOAT32, FLOAT64, INT32, INT64, DType

PI = Fraction("3.14159265358979323846264338327950288419716939937510582097494459")
LN2 = Fraction("0.69314718055994530941723212145817656807550013436026")
LN10 = Fraction("2.30258509299404568401799145468436420760110148862877")


class Format(NamedTuple):
    bits: int
    fraction_bits: int
    bias: int
    integer: DType
    """The signed integer of the same width."""

    @property
    def smallest_normal(self) -> float:
        return 2.0 ** (1 - self.bias)

    @property
    def rounder(self) -> float:
        """Adding this rounds a small float to an integer, and leaves that integer in the low bits of the sum."""
        return 1.5 * 2.0**self.fraction_bits


FORMATS = {FLOAT32: Format(32, 23, 127, INT32), FLOAT64: Format(64, 52, 1023, INT64)}


def unsigned(x: Val) -> Val:
    return x.emit.bitcast(x, np.dtype(f"u{x.dtype.itemsize}"))


def to_bits(x: Val) -> Val:
    return x.emit.bitcast(x, FORMATS[x.dtype].integer)


def from_bits(bits: Val) -> Val:
    return bits.emit.bitcast(bits, np.dtype(f"f{bits.dtype.itemsize}"))


def like(x: Val, value: float) -> Val:
    return x.emit.constant(value, x.dtype, x.lanes)


def select(condition: Val, chosen: Operand, otherwise: Operand) -> Val:
    return condition.emit.select(condition, chosen, otherwise)


def fma(x: Val, y: Operand, z: Operand) -> Val:
    return x.emit.fma(x, y, z)


def instruction(name: str) -> Callable[[Val], Val]:
    return lambda x: x.emit.op(name, x.dtype, x.lanes, x)


absolute, sqrt = instruction("math.absf"), instruction("math.sqrt")
floor, ceil, trunc, rint = (instruction(f"math.{name}") for name in ("floor", "ceil", "trunc", "roundeven"))


def convert(x: Val, dtype: DType) -> Val:
    """To another width of float."""
    if x.dtype == dtype:
        return x
    return x.emit.op("arith.extf" if dtype.itemsize > x.dtype.itemsize else "arith.truncf", dtype, x.lanes, x)


def copysign(magnitude: Operand, sign: Val) -> Val:
    return sign.emit.op("math.copysign", sign.dtype, sign.lanes, *sign.emit.unify(magnitude, sign))


def flip_sign(x: Val, sign: Val) -> Val:
    """`x`, negated where `sign`, a float or an integer, has its top bit set."""
    return from_bits(unsigned(x) ^ (unsigned(sign) & (1 << (FORMATS[x.dtype].bits - 1))))


def at_most(x: Val, limit: Operand) -> Val:
    """Written so that it is one x86 instruction. A NaN in `x` stays, and one in `limit` is ignored."""
    return select(x > limit, limit, x)


def at_least(x: Val, limit: Operand) -> Val:
    return select(x < limit, limit, x)


def clamp(x: Val, low: float, high: float) -> Val:
    return at_most(at_least(x, low), high)


def is_nan(x: Val) -> Val:
    return x.ne(x)


def rarely(mask: Val, usual: Sequence[Val], repair: Callable[[], Sequence[Val]]) -> list[Val]:
    """`repair()` if any lane of `mask` is set, else `usual`. In the other lanes the two must agree."""
    return mask.emit.branch(mask.emit.any(mask), repair, lambda: usual, usual)


def polynomial(x: Val, coefficients: Sequence[float]) -> Val:
    """From the lowest power up. A long one takes its terms in independent groups of four, to cut the latency."""
    terms = [like(x, coefficient) for coefficient in coefficients]
    if len(terms) > 9:
        # The first terms stay in order, because their rounding is most of the error.
        groups = [_horner(x, terms[start : start + 4]) for start in range(2, len(terms), 4)]
        square = x * x
        terms = [*terms[:2], _horner(square * square, groups)]
    return _horner(x, terms)


def fitted(x: Val, table: dict[int, list[float]]) -> Val:
    """The polynomial that `table` has for the width of `x`."""
    return polynomial(x, table[FORMATS[x.dtype].bits])


def odd_series(x: Val, table: dict[int, list[float]]) -> Val:
    """`x + x**3 P(x**2)`."""
    z = x * x
    return fma(x * z, fitted(z, table), x)


def _horner(x: Val, terms: Sequence[Val]) -> Val:
    total = terms[-1]
    for term in reversed(terms[:-1]):
        total = fma(total, x, term)
    return total


def pieces(number: Fraction, *widths: int) -> list[float]:
    """A positive constant as a sum of positive floats: one of each of `widths` significant bits, then the rest."""
    result = []
    for width in widths:
        unit = Fraction(2) ** (math.frexp(number)[1] - width)
        result.append(float(number // unit * unit))
        number %= unit
    return [*result, float(number)]


def for_exponents(number: Fraction, dtype: DType) -> list[float]:
    """A constant in two pieces, the first of which any exponent multiplies without rounding."""
    form = FORMATS[dtype]
    return pieces(number, form.fraction_bits - form.bias.bit_length())


def constant_pair(number: Fraction, dtype: DType) -> tuple[float, float]:
    """The nearest float, and what it leaves over."""
    high = float(dtype.type(float(number)))
    return high, float(number - Fraction(high))


def ordered_sum(large: Operand, small: Val) -> tuple[Val, Val]:
    """The sum and its exact rounding error, if `large` is zero or has no lower an exponent than `small`."""
    total = large + small
    return total, (large - total) + small


def exact_sum(x: Val, y: Operand) -> tuple[Val, Val]:
    total = x + y
    from_y = total - x
    return total, (x - (total - from_y)) + (y - from_y)


def halves(x: Val) -> tuple[Val, Val]:
    """The leading half of the digits of `x`, and the rest. Masking, unlike Veltkamp's product, cannot overflow."""
    high = from_bits(to_bits(x) & -(1 << (FORMATS[x.dtype].fraction_bits // 2 + 1)))
    return high, x - high


def exact_product(x: Val, y: Operand) -> tuple[Val, Val]:
    """The product and its rounding error."""
    x, y = x.emit.unify(x, y)
    product = x * y
    if x.emit.target.has_fma:
        return product, fma(x, y, -product)
    (x_high, x_low), (y_high, y_low) = halves(x), halves(y)
    return product, x_high * y_high - product + x_high * y_low + x_low * y_high + x_low * y_low


def residual(z: Val, x: Val, y: Val) -> Val:
    """`z - x*y` without rounding the product, which is close to `z`."""
    if x.emit.target.has_fma:
        return fma(-x, y, z)
    product, error = exact_product(x, y)
    return z - product - error


def nearest(x: Val, factor: float, offset: int = 0) -> tuple[Val, Val]:
    """The integer `n` nearest to `x*factor`: as a float, and as bits whose low end holds `n + offset`."""
    rounder = FORMATS[x.dtype].rounder + offset
    shifted = x + rounder if factor == 1 else fma(x, factor, rounder)
    return shifted - rounder, to_bits(shifted)


def power_of_two(biased: Val) -> Val:
    """The float whose exponent field is the low bits of `biased`."""
    return from_bits(biased << FORMATS[np.dtype(f"f{biased.dtype.itemsize}")].fraction_bits)


def scale(x: Val, n: Val) -> Val:
    """`x * 2**n`, rounded once, for `x` near 1 and a whole float `n` of up to twice the range of exponents."""
    form = FORMATS[x.dtype]
    half, biased = nearest(n, 0.5, form.bias)
    return x * power_of_two(biased) * power_of_two(nearest(n - half, 1, form.bias)[1])


def decompose(x: Val) -> tuple[Val, Val]:
    """`m` in [sqrt(1/2), sqrt(2)) and a whole float `e`, with `x = m * 2**e`.

    `e` is -inf for zero, inf for inf, and NaN for a NaN or a negative number, as a logarithm is. `m` is always finite.
    """
    form = FORMATS[x.dtype]
    unit = 1 << form.fraction_bits
    offset = float(unit + form.bias)

    def repair() -> list[Val]:
        tiny = x < form.smallest_normal
        finite = select(tiny, like(x, offset + form.fraction_bits), offset)
        positive = select(x.eq(math.inf), -math.inf, finite)
        others = select(x.eq(0), like(x, math.inf), math.nan)
        return [x * select(tiny, like(x, unit), 1), select(x > 0, positive, others)]

    normal, offsets = x, like(x, offset)
    if x.known is None or not form.smallest_normal <= x.known < math.inf:
        # Adding `unit` takes the positive normal numbers, and nothing else, to 2*unit and above.
        normal, offsets = rarely(to_bits(x) + unit < 2 * unit, [normal, offsets], repair)
    root = int(x.dtype.type(math.sqrt(0.5)).view(form.integer))
    bits = unsigned(normal) + (form.bias * unit - root)
    exponent = from_bits((bits >> form.fraction_bits) | ((form.bias + form.fraction_bits) * unit))
    return from_bits((bits & (unit - 1)) + root), exponent - offsets

"""The remainders and the floored quotient of floats, to the last bit as NumPy has them."""

from __future__ import annotations

import math

from fusile.backends.cpu.emit import Val
from fusile.backends.cpu.math.floats import (
    FORMATS,
    absolute,
    at_least,
    copysign,
    floor,
    fma,
    from_bits,
    halves,
    like,
    select,
    to_bits,
    trunc,
)


def fmod(x: Val, y: Val) -> Val:
    """Long division, as many bits at a time as keep each step exact. One step is the rule, and 90 are enough."""
    emit, form = x.emit, FORMATS[x.dtype]
    unit = 1 << form.fraction_bits
    step = form.fraction_bits - 1 if emit.target.has_fma else form.fraction_bits // 2 - 1
    a, b = absolute(x), absolute(y)
    normal = b * select(b < form.smallest_normal, like(b, unit), 1)
    digits = from_bits((to_bits(normal) & (unit - 1)) | ((form.bias - step) * unit))

    def subtract(r: Val) -> list[Val]:
        leading = from_bits(to_bits(r) & -unit)
        divisor = at_least(b, digits * leading)
        quotient = trunc(r / divisor)
        rest = r
        for part in [divisor] if emit.target.has_fma else halves(divisor):
            rest = fma(-quotient, part, rest)
        # The division may have rounded up to the next whole number.
        return [select(r >= b, select(rest < 0, rest + divisor, rest), r)]

    start = select((a < math.inf) & (b > 0), a, math.nan)
    return copysign(emit.repeat([start], lambda r: emit.any(r >= b), subtract)[0], x)


def remainder(x: Val, y: Val) -> Val:
    r = fmod(x, y)
    return copysign(select(_overshoots(r, y), r + y, r), y)


def floor_divide(x: Val, y: Val) -> Val:
    r, ratio = fmod(x, y), x / y
    quotient = (x - r) / y
    quotient = select(_overshoots(r, y), quotient - 1, quotient)
    whole = floor(quotient)
    whole = select(quotient - whole > 0.5, whole + 1, whole)
    return select(y.eq(0), ratio, select(quotient.eq(0), copysign(0, ratio), whole))


def _overshoots(r: Val, y: Val) -> Val:
    """Whether the quotient that left `r` was rounded up, to be nearer zero."""
    return r.ne(0) & ((r < 0) ^ (y < 0))

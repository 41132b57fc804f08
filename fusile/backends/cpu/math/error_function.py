"""erf and erfc."""

from __future__ import annotations

from fusile.backends.cpu.emit import Val
from fusile.backends.cpu.math import coefficients
from fusile.backends.cpu.math.exponential import exp_of_pair, moderate_expm1
from fusile.backends.cpu.math.floats import (
    absolute,
    at_most,
    copysign,
    exact_product,
    exact_sum,
    fitted,
    fma,
    scale,
    select,
)
from fusile.dialects.types import FLOAT32


def erf(x: Val) -> Val:
    """`1 - exp(-t)` for a fitted `t(|x|)`. Through `expm1`, this one formula is accurate from 0 to where erf is 1."""
    a = at_most(absolute(x), 4 if x.dtype == FLOAT32 else 6)
    return copysign(moderate_expm1(fma(-a, fitted(a, coefficients.ERF), -a)), x)


def erfc(x: Val) -> Val:
    a = at_most(absolute(x), 10.25 if x.dtype == FLOAT32 else 27.4)
    m, n = exp_of_pair(*exact_product(a, -a))
    t = a / (a + 3)
    excess = t * fitted(t - 0.5, coefficients.ERFC)
    divisor, lost = exact_sum(a + a, 1)
    excess = excess - fma(excess, lost, lost) / divisor
    positive = scale(fma(m, excess, m) / divisor, n)
    return select(x < 0, 2 - positive, positive)

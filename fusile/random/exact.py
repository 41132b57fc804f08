"""Math functions that give the same bits everywhere, as they use only operations that IEEE 754 rounds exactly.

Bits choose only a power of two, and the rest is arithmetic, so derivatives come out right.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from fusile.frontend.transforms.control import stop_gradient
from fusile.random import coefficients


def polynomial(x: Any, terms: tuple[float, ...]) -> Any:
    """From the lowest power up. The first term comes last, so that the rounding of the others matters less."""
    return terms[0] + x * _in_chains(x, terms[1:])


def _in_chains(x: Any, terms: tuple[float, ...]) -> Any:
    """Even and odd powers are summed apart, since one long chain of operations would leave a CPU waiting."""
    if len(terms) > 6:
        square = x * x
        return _in_chains(square, terms[::2]) + x * _in_chains(square, terms[1::2])
    total = terms[-1]
    for term in terms[-2::-1]:
        total = total * x + term
    return total


def log(x: Any) -> Any:
    """For positive, normal `x`, not near overflow."""
    width = 8 * x.itemsize
    digits, bias, root_half = (23, 127, 0x3F3504F3) if width == 32 else (52, 1023, 0x3FE6A09E667F3BCD)
    exponent = stop_gradient(x).view(f"int{width}") - root_half >> digits
    f = x * (bias - exponent << digits).view(x.dtype) - 1
    s = f / (2 + f)
    # 2 s is f - s f, of which the greater part has no rounding error.
    near = f - s * (f - s * s * polynomial(s * s, coefficients.log_ratio(width)))
    return near + exponent.astype(np.int32).astype(x.dtype) * 0.6931471805599453


def exp(x: Any) -> Any:
    """For float64 `x` up to 0. It goes no lower than exp(-700)."""
    x = np.where(x < -700, -700, x)
    k = np.rint(stop_gradient(x) * 1.4426950408889634)
    r = x - k * 0.693359375 + k * 0.00021219444005469057
    power = (k.astype(np.int32).astype(np.int64) + 1023 << 52).view(np.float64)
    return (1 + r * polynomial(r, coefficients.exp())) * power


def magnitude(x: Any) -> Any:
    """|x|, with a slope of 1 at 0."""
    return np.where(x < 0, -x, x)


def before(x: Any) -> Any:
    """The greatest float below `x`. For finite `x` its slope is 1."""
    fixed, zero = stop_gradient(x), x.dtype.type(0)
    ordinal = np.where(fixed > zero, fixed, -np.abs(fixed)).view(f"int{8 * x.itemsize}")
    below = np.where(fixed > zero, ordinal - 1, ordinal + 1)
    return np.where(np.isfinite(x), x - fixed, zero) + below.view(x.dtype)


def quantile(y: Any, w: Any) -> Any:
    """The x for which erf(x / sqrt(2)) = y, given also w = -log(1 - y**2), which keeps the tails' precision.

    `w` is at most 44 in float64, and 21 in float32.
    """
    width, is_near = 8 * y.itemsize, w < 5
    root = np.sqrt(np.where(is_near, 5, w))
    outer = root * polynomial(1 / root - 0.3125, coefficients.outer_quantile(width))
    return y * np.where(is_near, polynomial(w - 2.5, coefficients.near_quantile(width)), outer)


def truncated_quantile(u: Any, lower: Any, upper: Any) -> Any:
    """The point that has the share `u` of the normal distribution between two bounds below it. All are float64."""
    lower, upper = (np.where(z < -1e100, -1e100, np.where(z > 1e100, 1e100, z)) for z in (lower, upper))
    # Tails are scaled by exp(gap**2 / 2), so that the nearer bound's never underflows.
    gap = np.where(lower > 0, lower, np.where(upper < 0, -upper, 0))
    (mass_a, above_a, below_a), (mass_b, above_b, below_b) = _masses(lower, gap), _masses(upper, gap)
    y = (1 - u) * mass_a + u * mass_b
    tail = np.where(y < 0, (1 - u) * below_a + u * below_b, (1 - u) * above_a + u * above_b)
    w = gap * gap * 0.5 - log(tail * (1 + magnitude(y)))
    is_far = w > 44
    wide = np.where(is_far, w, 44)
    far = np.sqrt(2 * wide - log(wide) + polynomial(1 / np.sqrt(np.sqrt(wide)) - 0.25, coefficients.far_quantile()))
    return np.where(is_far, np.where(y < 0, -far, far), quantile(y, np.where(is_far, 44, w)))


def _masses(z: Any, gap: Any) -> tuple[Any, Any, Any]:
    """erf(z / sqrt(2)), and twice the mass above and below `z`, scaled. A mass over 1/2 is right only for no gap."""
    size = magnitude(z)
    beyond = polynomial(size / (size + 5) - 0.5, coefficients.tail_mass()) / (1 + size)
    beyond = beyond * exp((gap - size) * (gap + size) * 0.5)
    within = 1 - beyond * exp(gap * gap * -0.5)
    small = np.where(size < 1, z, 0)
    mass = np.where(
        size < 1, small * polynomial(small * small, coefficients.central_mass()), np.where(z < 0, -within, within)
    )
    return mass, np.where(z < 0, 2 - beyond, beyond), np.where(z < 0, beyond, 2 - beyond)

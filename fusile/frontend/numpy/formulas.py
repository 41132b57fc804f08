"""The ufuncs that are no primitive. A formula's operands already have the loop's dtypes and one shape."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from fusile.dialects.elementwise import ELEMENTWISE
from fusile.dialects.types import BFLOAT16, BOOL, FLOAT64, INT64, DType, kind_of
from fusile.frontend.arrays import Tracer, values
from fusile.frontend.numpy.common import np_, without_derivative

_ON_BOOL = {
    **dict.fromkeys(("add", "maximum", "fmax", "logical_or"), "bitwise_or"),
    **dict.fromkeys(("multiply", "minimum", "fmin", "logical_and"), "bitwise_and"),
    "logical_xor": "bitwise_xor",
    "logical_not": "invert",
}
_SYNONYMS = {"fabs": "absolute", "float_power": "power"}


def primitive(name: str, dtype: DType) -> str | None:
    """The elementwise op that is the ufunc `name` on `dtype`, if there is one."""
    name = (_ON_BOOL if dtype == BOOL else _SYNONYMS).get(name, name)
    return name if name in ELEMENTWISE and kind_of(dtype) in ELEMENTWISE[name].kinds else None


def _filled(x: Tracer, number: Any, dtype: DType) -> Tracer:
    return Tracer.new(values.constant(number, dtype, x.sizes))


def _bits(x: Tracer) -> Tracer:
    return x.view(f"i{x.dtype.itemsize}")


def _sign(x: Tracer) -> Tracer:
    signs = (x > 0).astype(x.dtype) - (x < 0).astype(x.dtype)
    if x.dtype == BFLOAT16:
        # ml_dtypes keeps the sign of a zero, which NumPy drops.
        return np_.where(signs == 0, x, signs)
    return np_.where(x != x, x, signs) if x.kind == "f" else signs


def _reciprocal(x: Tracer) -> Tracer:
    return 1 / x if x.kind == "f" else np_.where(abs(x) == 1, x, 0)


def _lcm(x: Tracer, y: Tracer) -> Tracer:
    unsigned = f"u{x.dtype.itemsize}"
    x, y = abs(x).astype(unsigned), abs(y).astype(unsigned)
    return x // np_.gcd(x, y) * y


def _heaviside(x: Tracer, at_zero: Tracer) -> Tracer:
    return np_.where(x == 0, at_zero, np_.where(x != x, x, x > 0))


def _modf(x: Tracer) -> tuple[Tracer, Tracer]:
    whole = np_.trunc(x)
    return np_.copysign(np_.where(np_.isinf(x), 0, x - whole), x), whole


def _frexp(x: Tracer) -> tuple[Tracer, Tracer]:
    """Every narrower float is a float64, so that one layout of bits serves all."""
    x = x.astype(FLOAT64)
    subnormal = abs(x) < 2.0**-1022
    bits = _bits(without_derivative(np_.where(subnormal, x * 2.0**64, x)))
    exponent = ((bits >> 52) & 0x7FF) - np_.where(subnormal, 1022 + 64, 1022)
    exponent = np_.where(np_.isfinite(x) & (x != 0), exponent, 0)
    return _times_power_of_two(x, -exponent), exponent


def _ldexp(x: Tracer, n: Tracer) -> Tracer:
    """Once `x` is moved toward 1, every product but the last is exact, so the result rounds once."""
    shift = np_.clip(_frexp(x)[1], -1000, 1000)
    rest = np_.clip(shift + np_.clip(n.astype(INT64), -4000, 4000), -1200, 1200)
    return _times_power_of_two(_times_power_of_two(x.astype(FLOAT64), -shift), rest)


def _times_power_of_two(x: Tracer, exponent: Tracer) -> Tracer:
    """Two factors reach every exponent."""
    first = exponent >> 1
    return x * ((first + 1023) << 52).view(FLOAT64) * ((exponent - first + 1023) << 52).view(FLOAT64)


def _nextafter(x: Tracer, toward: Tracer) -> Tracer:
    bits = _bits(x)
    moved = np_.where((x < toward) == (x > 0), bits + 1, bits - 1).view(x.dtype)
    smallest = np_.copysign(_filled(x, 1, bits.dtype).view(x.dtype), toward)
    # Which of two equal zeros is returned depends on the dtype and on the version of NumPy.
    keeps_first = np.signbit(np.nextafter(x.dtype.type(-0.0), x.dtype.type(0)))
    result = np_.where(x == toward, x if keeps_first else toward, np_.where(x == 0, smallest, moved))
    return np_.where((x != x) | (toward != toward), math.nan, result)


def _spacing(x: Tracer) -> Tracer:
    """NumPy steps away from zero, but upwards in float16."""
    limit = _filled(x, math.inf, x.dtype)
    if x.dtype != np.float16:
        limit = np_.copysign(limit, x) if x.dtype.itemsize == 2 else np_.where(x < 0, -limit, limit)
    return np_.where(np_.isinf(x), math.nan, _nextafter(x, limit) - x)


def _bitwise_count(x: Tracer) -> Tracer:
    """Sum neighbouring fields of 1, 2 and 4 bits, then let a multiplication sum the bytes."""
    width = x.dtype.itemsize
    count = abs(x).astype(f"u{width}")
    every_byte = int.from_bytes(b"\1" * width)
    for shift, pattern in ((1, 0x55), (2, 0x33), (4, 0x0F)):
        count = (count & pattern * every_byte) + ((count >> shift) & pattern * every_byte)
    return (count * every_byte) >> (8 * width - 8)


def _logit(x: Tracer) -> Tracer:
    """Near one half the quotient is close to 1, where `log` would cancel."""
    return np_.where(abs(x - 0.5) < 0.2, 2 * np_.arctanh(2 * x - 1), np_.log(x / (1 - x)))


def _xlogy(x: Tracer, y: Tracer) -> Tracer:
    """`scale` gives the 0, so that its slope along x is still log(y)."""
    log = np_.log(y)
    return np_.where((x == 0) & (y == y), Tracer.new(values.op("scale", x.load(), log.load())), x * log)


def _same(x: Tracer) -> Tracer:
    return x


FORMULAS: dict[str, Callable[..., Any]] = {
    # All but the first two are primitives for the dtypes that they change.
    **dict.fromkeys(("positive", "conjugate", "absolute", "floor", "ceil", "trunc"), _same),
    **dict.fromkeys(("deg2rad", "radians"), lambda x: x * (x.dtype.type(math.pi) / 180)),
    **dict.fromkeys(("rad2deg", "degrees"), lambda x: x * (180 / x.dtype.type(math.pi))),
    "logical_and": lambda x, y: x.astype(BOOL) & y.astype(BOOL),
    "logical_or": lambda x, y: x.astype(BOOL) | y.astype(BOOL),
    "logical_xor": lambda x, y: x.astype(BOOL) ^ y.astype(BOOL),
    "logical_not": lambda x: x == 0,
    "isnan": lambda x: x != x,
    "isinf": lambda x: abs(x) == math.inf if x.kind == "f" else _filled(x, False, BOOL),
    "isfinite": lambda x: abs(x) < math.inf if x.kind == "f" else _filled(x, True, BOOL),
    "signbit": lambda x: _bits(x) < 0,
    "square": lambda x: x * x,
    "divmod": lambda x, y: (x // y, x % y),
    "sign": _sign,
    "reciprocal": _reciprocal,
    "lcm": _lcm,
    "heaviside": _heaviside,
    "modf": _modf,
    "frexp": _frexp,
    "ldexp": _ldexp,
    "nextafter": _nextafter,
    "spacing": _spacing,
    "bitwise_count": _bitwise_count,
    "expit": lambda x: 1 / (1 + np_.exp(-x)),
    "log_expit": lambda x: -np_.logaddexp(0, -x),
    "logit": _logit,
    "ndtr": lambda x: Tracer.new(values.op("erfc", (x * -math.sqrt(0.5)).load())) / 2,
    "xlogy": _xlogy,
}

UNWIDENED = ("nextafter", "spacing", "sign", "signbit", "positive", "conjugate")
"""The formulas that take float16 and bfloat16 as they are. The others get float32, and their results are rounded."""

"""Arguments to try the math functions on, their values in higher precision, and the errors that they are held to."""

import itertools
import math
from fractions import Fraction

import ml_dtypes
import mpmath
import numpy as np
import scipy.special

from fusile.dialects.elementwise import ELEMENTWISE
from fusile.dialects.types import kind_of

_WITHIN = {
    1.0: "cbrt power",
    1.5: "arccos exp2 hypot log10 log2",
    2.0: "arctan arctan2 cos exp log log1p sin",
    2.5: "arccosh arcsin arcsinh arctanh cosh expm1 logaddexp sinh",
    3.0: "erf logaddexp2 tan tanh",
    3.5: "erfc",
}
BOUNDS = {name: bound for bound, names in _WITHIN.items() for name in names.split()}
"""The most ULP by which each function may be off, in float32 and float64, on any target."""


FORMULA_BOUNDS = {
    "deg2rad": 1.5,
    "rad2deg": 1.5,
    "expit": 3.5,
    "log_expit": 2.5,
    "logit": 2.5,
    "sinc": 2.5,
    "xlogy": 3.5,
}
"""Likewise for the functions that the frontend builds from those."""

COMPLEX_FUNCTIONS = (
    "absolute arccos arccosh arcsin arcsinh arctan arctanh cos cosh exp log log10 log2 sin sinh sqrt tan tanh".split()
)
COMPLEX_BOUND = 6.0
"""In ULP of the larger part."""

_PI = np.arccos(np.longdouble(-1))
_FORMULAS = {
    "deg2rad": lambda x: x * (x.dtype.type(_PI) / 180),
    "rad2deg": lambda x: x * (180 / x.dtype.type(_PI)),
    "expit": lambda x: 1 / (1 + np.exp(-x)),
    "log_expit": lambda x: -np.logaddexp(0, -x),
    "logit": lambda x: np.where(abs(x - 0.5) < 0.25, np.log1p((2 * x - 1) / (1 - x)), np.log(x / (1 - x))),
    "sinc": lambda x: np.where(x == 0, 1, np.sin(x.dtype.type(_PI) * x) / (x.dtype.type(_PI) * x)),
    "xlogy": lambda x, y: np.where((x == 0) & (y == y), 0, x * np.log(y)),
}


def arity_of(name):
    return _FORMULAS[name].__code__.co_argcount if name in _FORMULAS else ELEMENTWISE[name].arity


def special_floats(dtype):
    info = ml_dtypes.finfo(dtype)
    values = [
        0,
        1,
        2,
        3,
        0.5,
        1.5,
        2.5,
        0.1,
        10,
        1e-3,
        1e4,
        np.inf,
        np.nan,
        info.max,
        info.tiny,
        info.smallest_subnormal,
    ]
    values += [1 + info.eps, 1 - info.epsneg, 1 / info.eps + 1, 2 / info.eps - 1, 2 / info.eps, np.pi / 2, np.pi]
    return np.concatenate([np.array(values, dtype), -np.array(values, dtype)])


def random_floats(dtype, count, rng):
    """Equal shares of every bit pattern, of small and moderate ranges, and of the neighbourhoods of 1 and of zero."""
    dtype, share = np.dtype(dtype), count // 8
    overflow = np.log(float(ml_dtypes.finfo(dtype).max))
    signs = rng.choice([-1, 1], share)
    parts = [
        np.frombuffer(rng.bytes(share * dtype.itemsize), dtype),
        *(rng.uniform(-limit, limit, share) for limit in (1, 2.5, 7, 30, 1.55 * overflow)),
        signs * 2 ** rng.uniform(-30, 40, share),
        signs + rng.choice([-1, 1], share) * 2 ** rng.uniform(-ml_dtypes.finfo(dtype).nmant, 0, share),
    ]
    return np.concatenate([part.astype(dtype) for part in parts])


def samples(dtype, count, rng):
    """Special values and random ones, of any dtype."""
    if kind_of(dtype) == "f":
        return special_floats(dtype), random_floats(dtype, count, rng)
    if dtype.kind == "b":
        return np.array([False, True]), rng.random(count) < 0.5
    info = np.iinfo(dtype)
    small = np.array([0, 1, 2, 3, 7, 10, info.bits - 1, info.bits, info.bits + 1], dtype)
    limits = np.array([info.min, info.min + 1, info.max - 1, info.max, info.max // 2 + 1], dtype)
    randoms = np.frombuffer(rng.bytes(count * dtype.itemsize), dtype)
    shifts = np.maximum(rng.integers(-info.bits // 2, info.bits, count), 0).astype(dtype)
    return np.concatenate([small, -small[1:], limits]), randoms >> shifts


@np.errstate(all="ignore")
def assert_same(actual, expected, what, operands):
    """Equal bit for bit, except that one NaN is as good as another."""
    assert actual.dtype == expected.dtype, what
    bits = f"u{actual.itemsize}"
    wrong = np.flatnonzero((actual.view(bits) != expected.view(bits)) & ((actual == actual) | (expected == expected)))[
        :4
    ]
    assert not len(wrong), f"{what} of {[x[wrong] for x in operands]} gave {actual[wrong]}, not {expected[wrong]}"


@np.errstate(all="ignore")
def arguments(name, dtype, count, rng):
    """One array for each operand, with every combination of special values at the end."""
    arity = arity_of(name)
    arrays = [random_floats(dtype, count, rng) for _ in range(arity)]
    if name in ("sin", "cos", "tan"):  # Next to a multiple of pi/2, the reduction cancels almost everything.
        multiples = np.rint(2 ** rng.uniform(0, 40, count // 8)).astype(np.longdouble)
        arrays = [np.concatenate([arrays[0], (multiples * np.arccos(np.longdouble(0))).astype(dtype)])]
    if arity == 2:
        x, y = arrays
        other = rng.permutation(y)
        if name == "power":  # Exponents that spread the results over all floats, and whole ones.
            spread = (rng.uniform(-1.06, 1.02, len(x)) * np.log(np.finfo(dtype).max) / np.log(abs(x))).astype(dtype)
            arrays = [np.concatenate([abs(x), abs(x), x]), np.concatenate([spread, other, np.rint(other)])]
        else:
            arrays = [np.concatenate([x, x]), np.concatenate([y, other])]
    specials = np.array(list(itertools.product(special_floats(dtype), repeat=arity))).T
    return [np.concatenate(pair) for pair in zip(arrays, specials)]


def _with_neighbours(x, reach):
    """Each float, and `reach` on either side of it, with both signs."""
    bits = abs(x).view(f"i{x.itemsize}")[:, None] + np.arange(-reach, reach + 1, dtype=f"i{x.itemsize}")
    near = bits[bits >= 0].view(x.dtype)
    return np.concatenate([near, -near])


@np.errstate(all="ignore")
def every_binade(dtype, count, rng):
    """For each power of two, subnormal ones too, its neighbours and `count` floats up to the next."""
    info = np.finfo(dtype)
    starts = np.ldexp(1.0, np.arange(info.minexp - info.nmant, info.maxexp))
    inside = (starts[:, None] * rng.uniform(1, 2, (len(starts), count))).astype(dtype).ravel()
    return np.concatenate([_with_neighbours(starts.astype(dtype), 2), inside, -inside])


def _nearest_right_angles(dtype):
    """In each binade, the floats nearest to a multiple of pi/2, from the continued fraction of ulp / (pi/2)."""
    info, angles, scale = np.finfo(dtype), [], 2**1400
    with mpmath.workprec(1500):
        turns = int(2 * scale / mpmath.pi)
    for exponent in range(-info.nmant, info.maxexp - info.nmant):
        numerator, denominator = scale, int(turns * Fraction(2) ** exponent) % scale
        previous, current = 0, 1
        while (following := numerator // denominator * current + previous) < 2 ** (info.nmant + 1):
            numerator, denominator, previous, current = denominator, numerator % denominator, current, following
        angles += [math.ldexp(current, exponent), math.ldexp(previous, exponent)]
    return np.array(angles, dtype)


@np.errstate(all="ignore")
def hard_cases(name, dtype):
    """Around where results overflow, underflow or saturate, where a reduction changes step, and the closest angles."""
    info, log = np.finfo(dtype), np.log(2)
    powers = np.arange(1, 2 * (info.nmant - info.minexp) + 8) / 2
    limits = [*powers, *powers * log, *np.sqrt(powers * log), *np.sqrt(2.0 ** np.arange(-3, 4)), np.sqrt(info.max)]
    cases = [np.array(limits, dtype), *([_nearest_right_angles(dtype)] if name in ("sin", "cos", "tan") else [])]
    return _with_neighbours(np.concatenate(cases), 3)


def whole_range(name, dtype, count, rng):
    """Every float16 or bfloat16, or else every binade and the hard cases. Each meets `count` second operands."""
    if dtype.itemsize == 2:
        x = np.arange(2**16, dtype=np.uint16).view(dtype)
    else:
        x = np.concatenate([every_binade(dtype, count, rng), hard_cases(name, dtype)])
    if arity_of(name) == 1:
        return [x]
    return [np.tile(x, count), np.concatenate([rng.permutation(x) for _ in range(count)])]


@np.errstate(all="ignore")
def reference(name, *arrays):
    """The function in long double for float64 arguments, and in float64 for narrower ones."""
    wide = [array.astype(np.longdouble if array.dtype == np.float64 else np.float64) for array in arrays]
    wide = [array * 1 for array in wide]  # This makes each NaN a quiet one.
    if name in _FORMULAS:
        return _FORMULAS[name](*wide)
    if name not in ("erf", "erfc"):
        return getattr(np, name)(*wide)
    result = getattr(scipy.special, name)(arrays[0].astype(np.float64)).astype(wide[0].dtype)
    if arrays[0].dtype == np.float64:
        with mpmath.workprec(80):
            for index in np.flatnonzero((abs(arrays[0]) < 28) & (arrays[0] != 0)):
                value = getattr(mpmath, name)(arrays[0][index])
                result[index] = np.longdouble(mpmath.nstr(value, 24))
    return result


@np.errstate(all="ignore")
def ulp_errors(name, arrays, actual, exact):
    """In units of the last place of the exact value. A wrong NaN or sign is an infinite error."""
    info = ml_dtypes.finfo(actual.dtype)
    rounded = exact.astype(actual.dtype)
    size = abs(exact)
    if name.startswith("logaddexp"):  # It is the larger argument plus a logarithm, and the two terms may cancel.
        larger = np.maximum(*arrays)
        size = np.fmax(size, np.fmax(abs(larger), abs(exact - larger)))
    if name == "sinc":  # Rounding pi x moves the zeros, as it does in NumPy.
        size = np.fmax(size, 0.5)
    exponent = np.frexp(np.clip(size, float(info.tiny), float(info.max)))[1]
    beyond = np.ldexp(exact.dtype.type(1), info.maxexp)  # Where infinity would be if it were the next float.
    distance = abs(np.clip(actual.astype(exact.dtype), -beyond, beyond) - np.clip(exact, -beyond, beyond))
    errors = np.ldexp(distance, info.nmant + 1 - exponent).astype(np.float64)
    errors[np.isnan(errors) | (np.isinf(exact) & (actual != rounded))] = np.inf
    if name == "expit":  # Like SciPy's, it gives 0 once exp(-x) overflows.
        errors[exact < float(info.tiny)] = 0
    if name == "sinc":  # And NaN once pi x does.
        errors[abs(arrays[0].astype(exact.dtype)) > float(info.max) / 4] = 0
    elif not name.startswith("logaddexp"):
        errors[np.signbit(actual) != np.signbit(exact)] = np.inf
    errors[np.isnan(actual) & np.isnan(exact)] = 0
    return errors


@np.errstate(all="ignore")
def complex_arguments(dtype, count, rng):
    """Parts from every binade and from moderate ranges, in any pairing, and points beside the unit circle."""
    part = np.finfo(dtype).dtype
    x, moderate = every_binade(part, 2, rng), random_floats(part, count, rng)
    radius, angle = 1 + rng.normal(size=count) * 2 ** rng.uniform(-50, 0, count), rng.uniform(-4, 4, count)
    pairs = [(x, x), (x, rng.permutation(x)), (x, rng.choice(moderate, len(x))), (moderate, rng.permutation(moderate))]
    pairs += [(radius * np.cos(angle), radius * np.sin(angle)), (radius, rng.choice(x, count))]
    points = np.concatenate([np.stack(pair, -1) for pair in pairs]).astype(part)
    points = points[np.isfinite(points).all(-1)]
    return np.concatenate([points, points[:, ::-1]]).view(dtype).ravel()


@np.errstate(all="ignore")
def complex_ulp_errors(name, z, actual):
    """In units of the last place of the larger part. A part that overflows must be the right infinity."""
    info, exact = np.finfo(z.dtype), getattr(np, name)(z.astype(np.promote_types(z.dtype, np.clongdouble)))
    ours, theirs = (np.stack([x.real, x.imag]).astype(np.longdouble) for x in (actual, exact))
    beyond = np.ldexp(np.longdouble(1), info.maxexp)
    distance = np.where(ours == theirs, 0, abs(np.clip(ours, -beyond, beyond) - np.clip(theirs, -beyond, beyond)))
    exponent = np.frexp(np.clip(abs(theirs).max(0), info.tiny, info.max))[1]
    return np.nan_to_num(np.ldexp(distance.max(0), info.nmant + 1 - exponent).astype(np.float64), nan=np.inf)

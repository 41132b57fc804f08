"""Arguments to try the math functions on, their values in higher precision, and the errors that they are held to."""

import itertools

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
    arity = ELEMENTWISE[name].arity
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


@np.errstate(all="ignore")
def reference(name, *arrays):
    """The function in float64 for float32 arguments, and in long double for float64 ones."""
    wide = [array.astype(np.float64 if array.dtype == np.float32 else np.longdouble) for array in arrays]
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
    info = np.finfo(actual.dtype)
    rounded = exact.astype(actual.dtype)
    size = abs(exact)
    if name.startswith("logaddexp"):  # It is the larger argument plus a logarithm, and the two terms may cancel.
        larger = np.maximum(*arrays)
        size = np.fmax(size, np.fmax(abs(larger), abs(exact - larger)))
    exponent = np.frexp(np.clip(size, info.tiny, info.max))[1]
    beyond = np.ldexp(exact.dtype.type(1), info.maxexp)  # Where infinity would be if it were the next float.
    distance = abs(np.clip(actual.astype(exact.dtype), -beyond, beyond) - np.clip(exact, -beyond, beyond))
    errors = np.ldexp(distance, info.nmant + 1 - exponent).astype(np.float64)
    errors[np.isnan(errors) | (np.isinf(exact) & (actual != rounded))] = np.inf
    if not name.startswith("logaddexp"):
        errors[np.signbit(actual) != np.signbit(exact)] = np.inf
    errors[np.isnan(actual) & np.isnan(exact)] = 0
    return errors

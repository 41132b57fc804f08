"""How far the result of one statement may be from NumPy's, given the very same operands.

A statement names its rules in a comment, and one with none must agree to the bit. A rule returns None if it must do so
on these operands too. Otherwise it returns the slack of each element: 0 frees only the sign of a zero, and infinity
frees all. It raises `Unfit` where NumPy's answer is no standard. Each stands for a difference in docs/numpy.md.
"""

import dataclasses
import functools
from collections.abc import Callable

import ml_dtypes
import numpy as np

from tests.oracle import bfloat16

RULES = {}
PRECONDITIONS = ("occupied", "ordered", "regular", "finite")
"""These ask only about the operands, so they hold for a statement that raises too."""
_MATH_ULPS = 8
"""Ours are within 3.5 of the true value, and NumPy's vector loops within 4."""


class Unfit(Exception):
    """The program has no one right answer."""


def is_inexact(x):
    dtype = np.asarray(x).dtype
    return dtype.kind in "fc" or dtype == bfloat16


def widened(x):
    x = np.asarray(x)
    return x.astype(np.complex128 if x.dtype.kind == "c" else np.float64)


def _limits(x):
    return ml_dtypes.finfo(np.asarray(x).dtype.newbyteorder("=") if np.asarray(x).dtype != bfloat16 else bfloat16)


def _is_half(x):
    return isinstance(x, np.ndarray | np.generic) and is_inexact(x) and x.dtype.itemsize == 2


def _parts(x):
    x = widened(x).ravel()
    return x.view(np.float64)


def _finite_size(x):
    return np.nan_to_num(abs(widened(x)), nan=0, posinf=0)


@dataclasses.dataclass
class Step:
    """A statement as NumPy ran it. For a write, `result` is the array that is written."""

    function: Callable | None
    operands: tuple
    result: object

    @property
    def floats(self):
        return [x for x in self.operands if is_inexact(x)]

    @property
    def is_complex(self):
        return any(map(np.iscomplexobj, (*self.operands, self.result)))

    def on(self, change):
        """The result for other operands. Masks and Python's integers, which may be axes, stay as they are."""
        return self.function(
            *(x if type(x) is int or np.asarray(x).dtype == bool else change(x) for x in self.operands)
        )

    def round_once(self):
        """We compute on float16 and bfloat16 in float32. Returns the working precision."""
        if any(map(_is_half, self.operands)):
            wide = self.on(lambda x: x.astype(np.float32) if _is_half(x) else x)
            self.result = wide.astype(self.result.dtype)
        return _limits(np.float32(0) if _is_half(self.result) else self.result)

    def last_place(self):
        limits = _limits(self.result)
        return _finite_size(self.result) * float(limits.eps) + float(limits.smallest_subnormal)


def rule(function):
    RULES[function.__name__] = function
    return function


def rounding_rule(function):
    """One that has nothing to say about integers."""
    return rule(functools.wraps(function)(lambda step: function(step) if is_inexact(step.result) else None))


def _require(condition):
    if not condition:
        raise Unfit


def _is_coarse(step):
    return all(np.all(np.nan_to_num(_parts(x), nan=0, posinf=0, neginf=0) * 16 % 1 == 0) for x in step.floats)


@rounding_rule
def ties(step):
    """Either zero may win an extremum, and any of several complex NaNs."""
    _require(not step.is_complex or sum(np.isnan(x).sum() for x in step.floats) < 2)
    return 0.0 if any(np.any(np.signbit(_parts(x)) & (_parts(x) == 0)) for x in step.floats) else None


@rule
def ordered(step):
    """ml_dtypes leaves a NaN wherever its comparisons happen to put it."""
    _require(not any(np.asarray(x).dtype == bfloat16 and np.isnan(x).any() for x in step.floats))


@rule
def bits(step):
    """The sign and payload of a NaN are open, and so is the byte order of a copy."""
    _require(not any(np.isnan(x).any() for x in step.floats))
    _require(all(np.asarray(x).dtype.isnative for x in step.operands))


@rule
def real(step):
    _require(not step.is_complex)


@rule
def finite(step):
    _require(all(np.isfinite(x).all() for x in step.floats))


@rule
def summable(step):
    """Integers that are added as floats, whose sum would else depend on its order."""
    _require(is_inexact(step.operands[0]) or _finite_size(step.operands[0]).max(initial=0) < 2**36)


@rule
def occupied(step):
    """NumPy skips some checks of indices for an empty array."""
    _require(np.size(step.operands[0]))


@rule
def casts(step):
    """A float that does not fit an integer."""
    if np.asarray(step.result).dtype.kind in "iu":
        limits = np.iinfo(step.result.dtype)
        for x in step.floats:
            x = np.trunc(widened(x).real)
            _require(np.all((x >= limits.min) & (x < float(limits.max) + 1)))


@rule
def apart(step):
    """NumPy may write before it has read all of an operand that overlaps the target."""
    _require(isinstance(step.result, np.ndarray) and step.result.flags.writeable)
    _require(not any(np.may_share_memory(step.result, x) for x in step.operands[1:]))


@rule
def scatters(step):
    """`ufunc.at` casts first, adds in any order on a GPU, and refuses a read-only array."""
    target = step.result
    _require(isinstance(target, np.ndarray) and target.flags.writeable and not _is_half(target))
    _require(_is_coarse(step) and ties(step) is None and all(_finite_size(x).max(initial=0) < 99 for x in step.floats))


@rule
def invertible(step):
    """The reciprocal of the integer 0."""
    _require(is_inexact(step.result) or np.all(step.operands[0]))


@rounding_rule
def ulps(step):
    """A math function. A zero that comes from a zero or an infinity keeps its sign."""
    if step.is_complex:
        return _complex_function(step)
    slack = step.last_place() * (1 if _is_half(step.result) else _MATH_ULPS)
    is_limit = functools.reduce(np.logical_or, [(x == 0) | np.isinf(x) for x in step.floats], False)
    return np.where((step.result == 0) & is_limit, np.nan, slack) if np.shape(is_limit) == slack.shape else slack


@rounding_rule
def flushes(step):
    """SciPy gives zero for some results that are subnormal."""
    return np.where(abs(step.result) < 4 * _limits(step.result).tiny, 4.0 * float(_limits(step.result).tiny), np.nan)


@rounding_rule
def tails(step):
    """SciPy's `erfc` takes the exponential of a rounded square. Ours is held to its bound against mpmath."""
    return step.last_place() * np.minimum(_finite_size(step.operands[0]), 30) ** 2


@rounding_rule
def cancels(step):
    """A math function that ends with a sum of terms as large as 1 or as its operands."""
    if step.is_complex:
        return _complex_function(step)
    size = functools.reduce(np.maximum, map(_finite_size, step.operands), 1)
    return _MATH_ULPS * (step.last_place() + float(_limits(step.result).eps) * np.minimum(size, 2))


@rule
def arithmetic(step):
    """Exact for real numbers. NumPy fuses the multiply-adds of complex ones, on some machines."""
    if step.is_complex:
        _require(step.function)
        return _complex_function(step)


def _complex_function(step):
    """The error is relative to the modulus, and grows with the operands' as a power's does."""
    _require(all(np.isfinite(x).all() and _is_moderate(x) for x in step.operands))
    slack = _MATH_ULPS * (step.last_place() + float(_limits(step.result).eps) * _sensitivity(step, 1))
    return np.where(np.isfinite(step.result), slack, np.inf)


def _is_moderate(x):
    """Whether a product of four such numbers is a normal float32, or a square is a float16."""
    size, limit = _finite_size(x), 128 if _is_half(x) else 1e9
    return bool(np.all((size == 0) | ((size > 1e-9) & (size < limit))))


def _sum_bound(step, may_be_exact):
    """In any order, n terms add up to within n half-epsilons of the sum of their sizes. NumPy's sum errs as much."""
    working = step.round_once()
    size = _finite_size(
        step.on(lambda x: x if not is_inexact(x) and np.all(x >= 0) and x.itemsize > 4 else _finite_size(x))
    )
    if step.is_complex:
        finite(step)
    if may_be_exact and _is_coarse(step) and np.all(size * 256 * float(working.eps) < 1) and ties(step) is None:
        return None if np.all(_parts(step.result) != 0) else 0.0
    largest = max(map(np.size, step.operands))
    count = _finite_size(step.on(lambda x: np.ones(np.shape(x)) if is_inexact(x) else x)).max(initial=0)
    terms = 4 + min(largest, max(count, largest / max(1, np.size(step.result))))
    slack = terms * (size * float(working.eps) + float(working.smallest_subnormal)) + step.last_place()
    may_overflow = (size * terms > float(working.max)) | any(
        _finite_size(x).max(initial=0) > 1e150 for x in step.floats
    )
    return np.where(may_overflow, np.inf, slack)


@rounding_rule
def sums(step):
    """Of the operands, or of products of two. Small multiples of 1/16 add exactly in any order."""
    return _sum_bound(step, may_be_exact=True)


@rounding_rule
def means(step):
    return _sum_bound(step, may_be_exact=False)


@rounding_rule
def products(step):
    """Each factor costs a rounding, and in another order a part of the product may overflow."""
    working = step.round_once()
    if step.is_complex:
        finite(step)
    reach = abs(step.on(lambda x: np.exp(abs(np.log(np.where(_finite_size(x) > 0, _finite_size(x), 1))))))
    factors = np.log(abs(widened(step.on(lambda x: np.full(np.shape(x), 1.001))))) / np.log(1.001)
    slack = 4 * (factors + 1) * float(working.eps) * _finite_size(step.result) + step.last_place()
    return np.where(reach * float(working.tiny) < 1, slack, np.inf)


def _sensitivity(step, trials):
    """How much each element moves, for each relative change of the operands: the numerator of a condition number."""
    rng, nudge = np.random.default_rng(0), 2.0**-30

    def nudged(x, size):
        return widened(x) * (1 + size * rng.choice([-1, -0.7, 0.6, 1], np.shape(x))) if is_inexact(x) else x

    centre = step.on(functools.partial(nudged, size=0))
    moves = [_finite_size(step.on(functools.partial(nudged, size=nudge)) - centre) for _ in range(trials + 1)]
    return np.max(moves, axis=0) / nudge


@rounding_rule
def stable(step):
    """A backward-stable method gives the exact answer for operands that are off by a few roundings for each term."""
    return _stable_bound(step, max(max(np.shape(x), default=1) for x in step.operands))


@rounding_rule
def spectral(step):
    """A fast transform rounds once in each of its passes, and spreads a NaN or an infinity in its own way."""
    finite(step)
    return _stable_bound(step, 2 * np.size(step.operands[0]).bit_length())


def _stable_bound(step, terms):
    _require(all(map(_is_moderate, step.operands)))
    if step.is_complex:
        finite(step)
    working = step.round_once()
    narrowest = max(float(_limits(x).eps) for x in (step.result, *step.floats))
    scale = max(_sensitivity(step, 2).max(initial=0), _finite_size(step.result).max(initial=0))
    integers = max((_finite_size(x).max(initial=0) for x in step.operands if not is_inexact(x)), default=0)
    return (4 * narrowest + (16 + terms) * float(working.eps)) * max(scale, integers) + step.last_place()


@rule
def regular(step):
    """Whether a nearly singular matrix is found singular depends on rounding."""
    matrices = widened(step.operands[0])
    _require(np.isfinite(matrices).all() and (not matrices.size or np.linalg.cond(matrices).max() < 1000))


def within(actual, expected, slack):
    """Which elements agree. A NaN is as good as any other, and a slack of NaN asks for the same bits."""
    if not is_inexact(expected):
        return np.asarray(actual == expected)
    if np.iscomplexobj(expected):
        return within(actual.real, expected.real, slack) & within(actual.imag, expected.imag, slack)
    largest, actual, expected = float(_limits(expected).max), widened(actual), widened(expected)
    same = ((actual == expected) & (np.signbit(actual) == np.signbit(expected))) | (
        np.isnan(actual) & np.isnan(expected)
    )
    if slack is None:
        return same
    # Next to the largest float, one of the two may have rounded to infinity.
    distance = abs(np.clip(actual, -largest, largest) - np.clip(expected, -largest, largest))
    return same | (distance <= slack) | (slack == np.inf)

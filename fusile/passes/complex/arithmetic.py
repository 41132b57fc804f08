"""Complex arithmetic and comparison on pairs of real values, with the steps, and so the special values, of NumPy's."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple

from fusile.passes.terms import Term, f


class Pair(NamedTuple):
    real: Term
    imag: Term

    def map(self, function: Callable[[Term], Term]) -> Pair:
        return Pair(function(self.real), function(self.imag))


def is_nan(x: Term) -> Term:
    return f.not_equal(x, x)


def has_nan(z: Pair) -> Term:
    return is_nan(z.real) | is_nan(z.imag)


def is_zero(z: Pair) -> Term:
    return f.equal(z.real, 0) & f.equal(z.imag, 0)


def filled(like: Pair, number: complex) -> Pair:
    return Pair(like.real.full(number.real), like.real.full(number.imag))


def where(condition: Term, z: Pair, w: Pair) -> Pair:
    return Pair(f.where(condition, z.real, w.real), f.where(condition, z.imag, w.imag))


def multiply(z: Pair, w: Pair, times: Callable[[Term, Term], Term] = f.multiply) -> Pair:
    (a, b), (c, d) = z, w
    return Pair(times(a, c) - times(b, d), times(a, d) + times(b, c))


def _fused_multiply(z: Pair, w: Pair) -> Pair:
    """It rounds just as NumPy's ufunc does, which shows in an iteration that is chaotic, such as Mandelbrot's."""
    (a, b), (c, d) = z, w
    return Pair(f.multiply_add(a, c, -(b * d)), f.multiply_add(a, d, b * c))


def divide(z: Pair, w: Pair) -> Pair:
    """Smith's method: dividing through by the divisor's larger part leaves no square to overflow."""
    is_wide = abs(w.real) >= abs(w.imag)
    (p, q), (large, small) = (where(is_wide, each, Pair(each.imag, each.real)) for each in (z, w))
    ratio = small / large
    factor, turned = 1 / (large + small * ratio), p * ratio
    quotient = Pair((p + q * ratio) * factor, f.where(is_wide, q - turned, turned - q) * factor)
    return where(is_zero(w), z.map(lambda part: part * math.inf), quotient)


def _precedes(z: Pair, w: Pair, breaks_tie: Callable[[Term, Term], Term]) -> Term:
    are_ordered = f.equal(z.imag, z.imag) & f.equal(w.imag, w.imag)
    return (z.real < w.real) & are_ordered | f.equal(z.real, w.real) & breaks_tie(z.imag, w.imag)


def _at_most(z: Pair, w: Pair) -> Term:
    return _precedes(z, w, f.less_equal)


ARITHMETIC: dict[str, Callable[..., Any]] = {
    "complex": Pair,
    "real": lambda z: z.real,
    "imag": lambda z: z.imag,
    "where": where,
    "add": lambda z, w: Pair(z.real + w.real, z.imag + w.imag),
    "subtract": lambda z, w: Pair(z.real - w.real, z.imag - w.imag),
    "negative": lambda z: z.map(f.negative),
    "multiply": _fused_multiply,
    "scale": lambda z, w: multiply(z, w, f.scale),
    "divide": divide,
    "equal": lambda z, w: f.equal(z.real, w.real) & f.equal(z.imag, w.imag),
    "not_equal": lambda z, w: f.not_equal(z.real, w.real) | f.not_equal(z.imag, w.imag),
    "less": lambda z, w: _precedes(z, w, f.less),
    "less_equal": _at_most,
    "maximum": lambda z, w: where(has_nan(z) | _at_most(w, z), z, w),
    "minimum": lambda z, w: where(has_nan(z) | _at_most(z, w), z, w),
    "fmax": lambda z, w: where(has_nan(w) | _at_most(w, z), z, w),
    "fmin": lambda z, w: where(has_nan(w) | _at_most(z, w), z, w),
}

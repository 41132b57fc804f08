"""Polynomials. Evaluation is unrolled over the coefficients, so it fuses, and their number is specialised."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy import polynomial

from fusile.dialects.sizes import maximum
from fusile.dialects.types import FLOAT64, INT64
from fusile.frontend.arrays import Tracer
from fusile.frontend.arrays.convert import as_tracer, is_sequence, to_shape
from fusile.frontend.arrays.dispatch import FUNCTIONS
from fusile.frontend.numpy.algorithms import filled
from fusile.frontend.numpy.common import converted, np_, operand, positions, promoted, size_scalar
from fusile.frontend.numpy.constants import implements_or_folds
from fusile.frontend.trace import current, fail

POLYNOMIALS = (
    *(np.poly1d, polynomial.Polynomial, polynomial.Chebyshev, polynomial.Legendre),
    *(polynomial.Laguerre, polynomial.Hermite, polynomial.HermiteE),
)


def evaluate_polynomial(p: Any, x: Tracer) -> Tracer:
    """Call an object of one of those classes, whose coefficients are constants."""
    if isinstance(p, np.poly1d):
        return polyval(p.coeffs, x)
    offset, scale = p.mapparms()
    return FUNCTIONS[p._val](offset + scale * x, p.coef)


@implements_or_folds(np.polyval)
def polyval(p: Any, x: Any) -> Tracer:
    x = as_tracer(x)
    return functools.reduce(lambda y, coefficient: y * x + coefficient, as_tracer(p), np_.zeros_like(x))


@implements_or_folds(np.polyder)
def polyder(p: Any, m: Any = 1) -> Tracer:
    p = as_tracer(p)
    if int(m) < 0:
        raise ValueError("Order of derivative must be positive (see polyint)")
    for _ in range(int(m)):
        p = p[:-1] * _powers(p[:-1])
    return p


@implements_or_folds(np.polyint)
def polyint(p: Any, m: Any = 1, k: Any = None) -> Tracer:
    p, times = as_tracer(p), int(m)
    if times < 0:
        raise ValueError("Order of integral must be positive (see polyder)")
    constants = np_.atleast_1d(as_tracer(0.0 if k is None else k))
    if len(constants) == 1 < times:
        constants = constants * np.ones(times)
    if len(constants) < times:
        raise ValueError("k must be a scalar or a rank-1 array of length 1 or >m.")
    for turn in range(times):
        p = np_.concatenate([p / _powers(p), constants[turn : turn + 1]])
    return p


def _powers(p: Tracer) -> Tracer:
    """n, n - 1, ..., 1 for n coefficients."""
    return size_scalar(p.sizes[0]) - positions(p.sizes[:1], 0)


def _termwise(combine: Callable[[Tracer, Tracer], Tracer], a1: Any, a2: Any) -> Tracer:
    a, b = (np_.atleast_1d(as_tracer(p)) for p in (a1, a2))
    length = maximum(a.sizes[0], b.sizes[0])
    return combine(*(np_.concatenate([filled(0, p, (length - p.sizes[0], *p.sizes[1:])), p]) for p in (a, b)))


implements_or_folds(np.polyadd)(functools.partial(_termwise, operator.add))
implements_or_folds(np.polysub)(functools.partial(_termwise, operator.sub))


@implements_or_folds(np.polymul)
def polymul(a1: Any, a2: Any) -> Tracer:
    a, b = (np_.atleast_1d(as_tracer(p)) for p in (a1, a2))
    cause = "A leading coefficient is zero, so `np.polymul` would give a shorter result than was compiled."
    for p in (a, b):
        is_short = (p[:-1][:1] == 0).any().load()
        current().check(is_short, size_scalar(0).load(), lambda _: fail(cause, "use np.convolve, which keeps it."))
    return np_.convolve(a, b)


@implements_or_folds(np.vander)
def vander(x: Any, N: Any = None, increasing: bool = False) -> Tracer:
    x = as_tracer(x)
    if x.ndim != 1:
        raise ValueError("x must be a one-dimensional array or sequence.")
    (count,) = x.sizes if N is None else to_shape((N,))
    x = converted(x, np.promote_types(x.dtype, INT64))
    powers = np_.where(positions((count,), 0) == 0, 1, x[:, None]).cumprod(1)
    return powers if increasing else powers[:, ::-1].copy()


def _series(x: Any, c: Any, tensor: bool) -> tuple[Any, list[Tracer]]:
    """The points, and the coefficients from degree 0 up, each ready to broadcast against them."""
    x, c = operand(x), np_.atleast_1d(as_tracer(c))
    c = converted(c, FLOAT64) if c.kind in "biu" else c
    return x, list(c[(..., *[None] * x.ndim)] if tensor and is_sequence(x) else c)


@implements_or_folds(polynomial.polynomial.polyval)
def power_series(x: Any, c: Any, tensor: bool = True) -> Tracer:
    x, c = _series(x, c, tensor)
    return functools.reduce(lambda y, coefficient: coefficient + y * x, reversed(c[:-1]), c[-1] + x * 0)


def _clenshaw(recurrence: Callable[[int, Any], tuple[Any, float]], x: Any, c: Any, tensor: bool = True) -> Tracer:
    """`recurrence(n, x)` gives the `a` and `b` for which P[n + 1] = a * P[n] - b * P[n - 1], from P[0] = 1."""
    x, c = _series(x, c, tensor)
    x = converted(x, promoted(x, c[0]))
    low, high = (c[-2], c[-1]) if len(c) > 1 else (c[0], 0)
    for n in range(len(c) - 2, 0, -1):
        a, b = recurrence(n, x)
        low, high = c[n - 1] - high * b, low + high * a
    return low + high * recurrence(0, x)[0]


_RECURRENCES: dict[Any, Callable[[int, Any], tuple[Any, float]]] = {
    polynomial.chebyshev.chebval: lambda n, x: (2 * x if n else x, 1),
    polynomial.legendre.legval: lambda n, x: (x * ((2 * n + 1) / (n + 1)), n / (n + 1)),
    polynomial.hermite.hermval: lambda n, x: (2 * x, 2 * n),
    polynomial.hermite_e.hermeval: lambda n, x: (x, n),
    polynomial.laguerre.lagval: lambda n, x: ((2 * n + 1 - x) / (n + 1), n / (n + 1)),
}
for _function, _recurrence in _RECURRENCES.items():
    implements_or_folds(_function)(functools.partial(_clenshaw, _recurrence))

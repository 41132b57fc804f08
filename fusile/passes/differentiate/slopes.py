"""The slopes of the elementwise ops. One table serves both modes, since a diagonal matrix is its own transpose."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

from mlir import ir

from fusile.dialects.types import FLOAT32, HALVES
from fusile.passes.differentiate.writer import Writer
from fusile.passes.terms import Term, f

_LN2, _LN10, _ERF = math.log(2), math.log(10), 2 / math.sqrt(math.pi)


def _square(x: Term) -> Term:
    return x * x


def _sign(x: Term) -> Term:
    return f.where(f.equal(x, 0), 0, f.copysign(1, x))


def _nonzero(x: Term) -> Term:
    return f.where(f.equal(x, 0), 1, x)


def _is_infinite(x: Term) -> Term:
    return f.equal(f.absolute(x), math.inf)


def _direction(x: Term, y: Term, length: Term) -> Term:
    """x / hypot(x, y). Two infinities count as equally long."""
    at_infinity = f.where(_is_infinite(y), f.copysign(math.sqrt(0.5), x), f.copysign(1, x))
    return f.where(_is_infinite(x), at_infinity, x / _nonzero(length))


def _over_squares(x: Term, y: Term) -> Term:
    """x / (x*x + y*y), with no square to overflow."""
    length = f.hypot(x, y)
    return _direction(x, y, length) / _nonzero(length)


def _share(x: Term, y: Term, exp: Callable[[Term], Term]) -> Term:
    """exp(x) / (exp(x) + exp(y)). Equal infinities share equally."""
    return 1 / (1 + exp(f.where(f.equal(x, y) & _is_infinite(x), 0, y - x)))


def _either(takes_first: Callable[[Term, Term], Term]) -> tuple[Callable[..., Term], ...]:
    return (lambda x, y, out: takes_first(x, y)), (lambda x, y, out: f.invert(takes_first(x, y)))


SLOPES: dict[str, Sequence[Any]] = {
    # For each operand: 1, -1, or a formula of the operands and the result, which may give two factors.
    "add": (1, 1),
    "subtract": (1, -1),
    "negative": (-1,),
    "multiply": (lambda x, y, out: y, lambda x, y, out: x),
    "multiply_add": (lambda x, y, z, out: y, lambda x, y, z, out: x, 1),
    "scale": (lambda x, y, out: y, lambda x, y, out: x),
    # Both start with the same product, and a row's divisor has one reciprocal.
    "divide": (lambda x, y, out: 1 / y, lambda x, y, out: (1 / y, -out)),
    "remainder": (1, lambda x, y, out: -f.floor_divide(x, y)),
    "fmod": (1, lambda x, y, out: f.rint((out - x) / y)),
    "power": (
        lambda x, y, out: f.scale(y, f.power(x, y - 1)),
        lambda x, y, out: f.scale(out, f.log(_nonzero(x))),
    ),
    "absolute": (lambda x, out: _sign(x),),
    "copysign": (lambda x, y, out: _sign(x) * f.copysign(1, y),),
    "maximum": _either(lambda x, y: (y <= x) | f.not_equal(x, x)),
    "minimum": _either(lambda x, y: (x <= y) | f.not_equal(x, x)),
    "fmax": _either(lambda x, y: (y <= x) | f.not_equal(y, y)),
    "fmin": _either(lambda x, y: (x <= y) | f.not_equal(y, y)),
    "sqrt": (lambda x, out: 0.5 / out,),
    "cbrt": (lambda x, out: 1 / (3 * out * out),),
    "hypot": (_direction, lambda x, y, out: _direction(y, x, out)),
    "exp": (lambda x, out: out,),
    "exp2": (lambda x, out: out * _LN2,),
    "expm1": (lambda x, out: f.exp(x),),
    "log": (lambda x, out: 1 / x,),
    "log2": (lambda x, out: (1 / _LN2) / x,),
    "log10": (lambda x, out: (1 / _LN10) / x,),
    "log1p": (lambda x, out: 1 / (1 + x),),
    "logaddexp": (lambda x, y, out: _share(x, y, f.exp), lambda x, y, out: _share(y, x, f.exp)),
    "logaddexp2": (lambda x, y, out: _share(x, y, f.exp2), lambda x, y, out: _share(y, x, f.exp2)),
    "sin": (lambda x, out: f.cos(x),),
    "cos": (lambda x, out: -f.sin(x),),
    "tan": (lambda x, out: 1 + out * out,),
    "arcsin": (lambda x, out: 1 / f.sqrt((1 - x) * (1 + x)),),
    "arccos": (lambda x, out: -1 / f.sqrt((1 - x) * (1 + x)),),
    "arctan": (lambda x, out: 1 / (1 + x * x),),
    "arctan2": (lambda x, y, out: _over_squares(y, x), lambda x, y, out: -_over_squares(x, y)),
    "sinh": (lambda x, out: f.cosh(x),),
    "cosh": (lambda x, out: f.sinh(x),),
    # 1 - out*out would cancel: in float32 it has no digit left at x = 9.
    "tanh": (lambda x, out: _square(1 / f.cosh(x)),),
    "arcsinh": (lambda x, out: 1 / (f.sqrt(1 + x * x) if x.dtype.kind == "c" else f.hypot(x, 1)),),
    "arccosh": (lambda x, out: 1 / f.sqrt(x - 1) / f.sqrt(x + 1),),
    "arctanh": (lambda x, out: 1 / ((1 - x) * (1 + x)),),
    "erf": (lambda x, out: _ERF * f.exp(-x * x),),
    "erfc": (lambda x, out: -_ERF * f.exp(-x * x),),
}


def times_slope(
    w: Writer, derivative: ir.Value, name: str, position: int, operands: Sequence[ir.Value], result: ir.Value
) -> ir.Value:
    slope = SLOPES[name][position]
    if isinstance(slope, int):
        return derivative if slope == 1 else w.op("negative", derivative)
    if name in ("maximum", "minimum") and _is_constant(w, operands[0]):
        # The result tells as well which was taken, so a ReLU keeps one array for its derivative and not two.
        operands = operands[0], result
    if w.type_of(result).dtype in HALVES:
        operands = [w.cast(x, FLOAT32) for x in operands]
        result = w.op(name, *operands)
    found = slope(*(Term(w, x) for x in (*operands, result)))
    factors = [factor.value for factor in (found if isinstance(found, tuple) else [found])]
    wide = derivative if len(factors) == 1 else w.cast(derivative, w.type_of(factors[0]).dtype)
    return w.cast(functools.reduce(w.scaled, factors, wide), w.type_of(derivative).dtype)


def _is_constant(w: Writer, x: ir.Value) -> bool:
    while (op := w.b.producers.get(x)) is not None and op.name == "broadcast":
        (x,) = op.operands
    return op is not None and op.name == "constant"

"""The lowering of each elementwise op to vector code."""

from __future__ import annotations

import operator
from collections.abc import Callable

from fusile.backends.cpu.casts import cast
from fusile.backends.cpu.emit import Val
from fusile.backends.cpu.math import (
    error_function,
    exponential,
    floats,
    integers,
    inverse_trigonometric,
    logarithm,
    modulo,
    power,
    trigonometric,
)
from fusile.backends.cpu.math.floats import at_least, at_most, is_nan, select, unsigned
from fusile.dialects.types import BOOL, FLOAT32, HALVES

Lowerings = dict[str, Callable[..., Val]]


def _named(*functions: Callable[..., Val]) -> Lowerings:
    return {function.__name__: function for function in functions}


_OPERATORS: Lowerings = {
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "multiply_add": floats.fma,
    "negative": operator.neg,
    "equal": Val.eq,
    "not_equal": Val.ne,
    "less": operator.lt,
    "less_equal": operator.le,
}

_FOR_INTEGERS: Lowerings = {
    **_OPERATORS,
    "bitwise_and": operator.and_,
    "bitwise_or": operator.or_,
    "bitwise_xor": operator.xor,
    "invert": operator.invert,
    "maximum": at_least,
    "minimum": at_most,
    "fmax": at_least,
    "fmin": at_most,
    **_named(integers.absolute, integers.left_shift, integers.right_shift, integers.power),
    **_named(integers.floor_divide, integers.remainder, integers.fmod, integers.gcd),
}


def _extremum(bound: Callable[[Val, Val], Val], spreads_nan: bool) -> Callable[[Val, Val], Val]:
    """`bound` keeps a NaN in its first operand and ignores one in its second. Of two zeros, the result is `x`."""

    def lower(x: Val, y: Val) -> Val:
        tested = y if spreads_nan else x
        if tested.known is not None and tested.known == tested.known:
            return bound(x, y)
        return select(is_nan(tested), y, bound(x, y))

    return lower


_FOR_FLOATS: Lowerings = {
    **_OPERATORS,
    "divide": operator.truediv,
    "maximum": _extremum(at_least, spreads_nan=True),
    "minimum": _extremum(at_most, spreads_nan=True),
    "fmax": _extremum(at_least, spreads_nan=False),
    "fmin": _extremum(at_most, spreads_nan=False),
    "absolute": floats.absolute,
    "copysign": floats.copysign,
    "sqrt": floats.sqrt,
    "floor": floats.floor,
    "ceil": floats.ceil,
    "trunc": floats.trunc,
    "rint": floats.rint,
    **_named(modulo.floor_divide, modulo.remainder, modulo.fmod),
    **_named(exponential.exp, exponential.exp2, exponential.expm1, exponential.decay),
    **_named(exponential.sinh, exponential.cosh, exponential.tanh),
    **_named(logarithm.log, logarithm.log2, logarithm.log10, logarithm.log1p),
    **_named(logarithm.logaddexp, logarithm.logaddexp2, logarithm.arcsinh, logarithm.arccosh, logarithm.arctanh),
    **_named(trigonometric.sin, trigonometric.cos, trigonometric.tan),
    **_named(inverse_trigonometric.arcsin, inverse_trigonometric.arccos),
    **_named(inverse_trigonometric.arctan, inverse_trigonometric.arctan2),
    **_named(power.power, power.cbrt, power.hypot, error_function.erf, error_function.erfc),
}


def apply(name: str, *operands: Val) -> Val:
    """The op `name` of `ELEMENTWISE`. Scalar operands stand for every lane of the vector ones."""
    emit, dtype = operands[0].emit, operands[-1].dtype
    if name == "where":
        condition, x, y = operands
        if dtype in HALVES:  # As integers, which LLVM never widens to float32 and back.
            return emit.bitcast(select(condition, unsigned(x), unsigned(y)), dtype)
        return select(condition, x, y)
    if dtype in HALVES:
        result = apply(name, *(cast(operand, FLOAT32) for operand in operands))
        return result if result.dtype == BOOL else cast(result, dtype)
    return (_FOR_FLOATS if dtype.kind == "f" else _FOR_INTEGERS)[name](*emit.unify(*operands))

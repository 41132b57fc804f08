"""Arithmetic, math functions, comparisons, logic and bits."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import ml_dtypes
import numpy as np

import fusile as fs
from fusile.importers.onnx.narrow import decoded
from fusile.importers.onnx.operators.options import chosen
from fusile.importers.onnx.registry import operator
from fusile.nn.floats import narrowed, widened
from fusile.nn.module import Array
from fusile.nn.paths import is_float


def divide(a: Array, b: Array) -> Array:
    """A quotient of integers is rounded toward zero."""
    return a / b if is_float(a) else (a - np.fmod(a, b)) // b


def power(base: Array, exponent: Array) -> Array:
    """The result has the base's dtype, whatever the exponent's."""
    if is_float(base) or is_float(exponent):
        return narrowed(np.power(widened(base)[0], widened(exponent)[0]), base.dtype)
    # A negative power is a fraction, and so 0, except that of 1 or -1, which depends only on the parity.
    natural = np.where(exponent < 0, exponent & 1, exponent).astype(np.uint64)
    whole = np.power(base.astype(np.uint64), natural).astype(base.dtype)
    return np.where((exponent < 0) & (np.abs(base) != 1), 0, whole)


UNARY: dict[str, Callable[[Array], Array]] = {
    "Abs": np.abs,
    "Acos": np.arccos,
    "Acosh": np.arccosh,
    "Asin": np.arcsin,
    "Asinh": np.arcsinh,
    "Atan": np.arctan,
    "Atanh": np.arctanh,
    "BitwiseNot": np.invert,
    "Ceil": np.ceil,
    "Cos": np.cos,
    "Cosh": np.cosh,
    "Erf": lambda x: narrowed(fs.erf(x), x.dtype),
    "Exp": np.exp,
    "Expm1": np.expm1,
    "Floor": np.floor,
    "Log": np.log,
    "Log1p": np.log1p,
    "Neg": np.negative,
    "Not": np.logical_not,
    "Reciprocal": np.reciprocal,
    "Round": np.rint,
    "Sign": np.sign,
    "Sin": np.sin,
    "Sinh": np.sinh,
    "Sqrt": np.sqrt,
    "Tan": np.tan,
    "Tanh": np.tanh,
}

BINARY: dict[str, Callable[[Array, Array], Array]] = {
    "Add": np.add,
    "And": np.logical_and,
    "BitwiseAnd": np.bitwise_and,
    "BitwiseOr": np.bitwise_or,
    "BitwiseXor": np.bitwise_xor,
    "Div": divide,
    "Equal": np.equal,
    "Greater": np.greater,
    "GreaterOrEqual": np.greater_equal,
    "Less": np.less,
    "LessOrEqual": np.less_equal,
    "Mul": np.multiply,
    "Or": np.logical_or,
    "Pow": power,
    "Sub": np.subtract,
    "Xor": np.logical_xor,
}

VARIADIC = {"Max": np.maximum, "Min": np.minimum, "Sum": np.add}


def unary(function: Callable[[Array], Array]) -> Callable[..., Array]:
    def apply(x: Array) -> Array:
        return function(x)

    return apply


def binary(function: Callable[[Array, Array], Array]) -> Callable[..., Array]:
    def apply(a: Array, b: Array, *, broadcast: int = 0, axis: int | None = None) -> Array:
        """Before opset 7, `axis` is the axis of `a` at which those of `b` begin."""
        if broadcast and axis is not None:
            b = b[(..., *[None] * (a.ndim - axis % max(a.ndim, 1) - b.ndim))]
        return function(a, b)

    return apply


def variadic(function: Callable[[Array, Array], Array]) -> Callable[..., Array]:
    def apply(*terms: Array) -> Array:
        return functools.reduce(function, terms)

    return apply


for name in UNARY:
    operator(name)(unary(UNARY[name]))
for name in BINARY:
    operator(name)(binary(BINARY[name]))
for name in VARIADIC:
    operator(name)(variadic(VARIADIC[name]))


@operator("Mean")
def mean(*terms: Array) -> Array:
    return narrowed(functools.reduce(np.add, [widened(term)[0] for term in terms]) / len(terms), terms[0].dtype)


@operator("Mod")
def modulo(a: Array, b: Array, *, fmod: int = 0) -> Array:
    return np.fmod(a, b) if fmod else np.mod(a, b)


@operator("BitShift")
def shift(x: Array, count: Array, *, direction: str) -> Array:
    return chosen("direction", direction, {"LEFT": np.left_shift, "RIGHT": np.right_shift})(x, count)


@operator("IsNaN")
def is_nan(x: Any) -> Array:
    return np.isnan(decoded(x))


@operator("IsInf")
def is_infinite(x: Any, *, detect_negative: int = 1, detect_positive: int = 1) -> Array:
    x = decoded(x)
    return np.isinf(x) & np.where(x < 0, bool(detect_negative), bool(detect_positive))


@operator("Where")
def where(condition: Array, x: Array, y: Array) -> Array:
    return np.where(condition, x, y)


@operator("Clip", since=11)
def clip(x: Array, low: Array = None, high: Array = None) -> Array:
    """A bound that is left out is the dtype's furthest finite number. Where the bounds cross, the upper one wins."""
    limits = ml_dtypes.finfo(x.dtype) if is_float(x) else np.iinfo(x.dtype)
    low = np.asarray(limits.min if low is None else low, x.dtype).reshape(())
    high = np.asarray(limits.max if high is None else high, x.dtype).reshape(())
    return np.minimum(np.maximum(x, low), high)


@operator("Clip")
def clip_by_attributes(x: Array, *, min: float | None = None, max: float | None = None) -> Array:
    return clip(x, min, max)

"""The elementwise ops, which both dialects share. They have NumPy's names and NumPy's meaning, and never promote."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import ml_dtypes
import numpy as np

from fusile.dialects.opdef import require
from fusile.dialects.types import BOOL, FLOAT32, DType, is_inexact, kind_of


@dataclass(frozen=True)
class Elementwise:
    name: str
    arity: int
    kinds: str
    """The kinds of dtype that it takes: b(ool), i(nt), u(nsigned), f(loat), c(omplex)."""
    cost: int
    function: Callable[..., Any]
    is_predicate: bool = False

    def result_dtype(self, *dtypes: DType) -> DType:
        if self.name == "where":
            require(dtypes[0] == BOOL, f"the condition must be bool, not {dtypes[0]}")
            dtypes = dtypes[1:]
        if dtypes[0] != dtypes[-1]:
            require(False, f"operands must have one dtype, not {dtypes[0]} and {dtypes[-1]}")
        if kind_of(dtypes[0]) not in self.kinds:
            require(False, f"it is not defined for {dtypes[0]}")
        return BOOL if self.is_predicate else dtypes[0]

    def evaluate(self, *arrays: Any) -> Any:
        """float16 and bfloat16 compute in float32 and round once."""
        dtype = arrays[-1].dtype
        if kind_of(dtype) != "f" or dtype.itemsize > 2 or self.name == "where":
            return self.function(*arrays)
        result = self.function(*(array.astype(FLOAT32) for array in arrays))
        return result if self.is_predicate else result.astype(dtype)


def _rows(names: str, kinds: str, cost: int, is_predicate: bool = False) -> list[Elementwise]:
    ufuncs = [getattr(np, name) for name in names.split()]
    return [Elementwise(ufunc.__name__, ufunc.nin, kinds, cost, ufunc, is_predicate) for ufunc in ufuncs]


def _from_math(function: Callable[[float], float]) -> Callable[[Any], Any]:
    return lambda x: np.vectorize(function, otypes=[np.float64])(x).astype(x.dtype)


def _power(x: Any, y: Any) -> Any:
    """A negative integer exponent counts as 0. The frontend raises NumPy's error before the result is used."""
    return np.power(x, np.maximum(y, y.dtype.type(0)) if y.dtype.kind == "i" else y)


ELEMENTWISE = {
    row.name: row
    for row in [
        *_rows("add subtract multiply negative", "iufc", 1),
        *_rows("absolute", "iuf", 1),
        *_rows("maximum minimum fmax fmin", "iufc", 2),
        *_rows("equal not_equal less less_equal", "biufc", 1, is_predicate=True),
        *_rows("bitwise_and bitwise_or bitwise_xor invert", "biu", 1),
        *_rows("left_shift right_shift", "iu", 2),
        *_rows("floor_divide remainder fmod", "iuf", 40),
        *_rows("gcd", "iu", 200),
        *_rows("floor ceil trunc rint copysign", "f", 1),
        *_rows("divide sqrt", "fc", 8),
        *_rows("exp exp2 expm1 log log2 log10 log1p tanh", "fc", 20),
        *_rows("hypot", "f", 20),
        *_rows("sin cos tan arcsin arccos arctan sinh cosh", "fc", 30),
        *_rows("cbrt", "f", 30),
        *_rows("arcsinh arccosh arctanh", "fc", 45),
        *_rows("arctan2 logaddexp logaddexp2", "f", 45),
        Elementwise("power", 2, "iufc", 80, _power),
        Elementwise("erf", 1, "f", 30, _from_math(math.erf)),
        Elementwise("erfc", 1, "f", 45, _from_math(math.erfc)),
        Elementwise("where", 3, "biufc", 1, np.where),
    ]
}

REDUCIBLE = ("add", "multiply", "maximum", "minimum", "fmax", "fmin", "bitwise_and", "bitwise_or", "bitwise_xor")
"""The ops that a reduction may regroup. Any other folds from the left, as the last element of a `cumulate`."""


def check_combine(combine: str, dtype: DType) -> None:
    """`combine` must name an op that takes two values of `dtype` to a third."""
    row = ELEMENTWISE.get(combine)
    require(row is not None and row.arity == 2, f"combine must name a binary elementwise op, not {combine!r}")
    require(ELEMENTWISE[combine].result_dtype(dtype, dtype) == dtype, f"{combine} does not return {dtype}")


def identity(combine: str, dtype: DType) -> Any:
    """The value that a reduction starts from, and gives for no elements."""
    if combine in ("maximum", "minimum", "fmax", "fmin"):
        rising = combine in ("maximum", "fmax")
        if is_inexact(dtype):
            limit = np.nan if combine in ("fmax", "fmin") else -np.inf if rising else np.inf
            return dtype.type(complex(limit, limit) if dtype.kind == "c" else limit)
        limits = ml_dtypes.iinfo(dtype)
        return dtype.type(limits.min if rising else limits.max)
    if combine == "bitwise_and":
        return ~dtype.type(0)
    return dtype.type(combine == "multiply")


def neutral(combine: str, dtype: DType) -> Any:
    """The value that changes no other. Adding the identity would turn -0.0 into 0.0."""
    if combine != "add":
        return identity(combine, dtype)
    return dtype.type(complex(-0.0, -0.0) if dtype.kind == "c" else -0.0)

"""Operators among weak tracers: Python numbers that only the program knows, such as a loop's index.

They compute in 64 bits, and what they give is weak again. Any other use goes through `weak_type`.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from fusile.dialects.types import BOOL, FLOAT64, INT64
from fusile.errors import make_error
from fusile.frontend.arrays import values
from fusile.frontend.arrays.convert import as_tracer, weak_type
from fusile.frontend.arrays.tracer import Tracer
from fusile.frontend.trace import current, fail

_ARITHMETIC = "add sub mul truediv floordiv mod pow lshift rshift".split()
_OF_COMPLEX = ("add", "sub", "mul", "truediv", "pow")
_DIVISIONS = ("truediv", "floordiv", "mod", "divmod")
_GROWING = {name: getattr(operator, name) for name in ("add", "sub", "mul", "pow")} | {"lshift": lambda x, y: x * 2**y}
_LARGEST_INT = 2.0**63 * (1 - 2.0**-44)
"""It leaves room for the roundings of an estimate in floats."""


def weakened(result: Any, strict: bool = False) -> Any:
    """A scalar that has just been made, or a tuple of them, as Python numbers."""
    for item in result if type(result) is tuple else (result,):
        item.is_weak, item.is_strict = True, strict
    return result


def is_strict(*items: Any) -> bool:
    """Whether a Python number that is made from these comes from an array, and not only from a loop's own numbers."""
    return any(item.is_strict or not item.is_weak for item in items if type(item) is Tracer)


def raise_if(failed: Tracer, kind: type[Exception], cause: str) -> None:
    """Raise what Python would, when the program runs."""
    fix = "compute with NumPy's scalars and functions, which give an infinity or a NaN instead."
    current().check(failed.load(), values.constant(0, INT64), lambda _: make_error(cause, fix, kind))


def _require_range(stem: str, result: Tracer, left: Any, right: Any) -> None:
    """Python's integers never wrap, and its `**` raises or turns complex where NumPy's gives no finite number."""
    x, y = (as_tracer(item, FLOAT64) for item in (left, right))
    if result.kind == "i":
        is_huge = abs(_GROWING[stem](x, y)) > _LARGEST_INT
        raise_if(is_huge, OverflowError, "This Python integer comes from an array, and does not fit in 64 bits.")
    elif stem == "pow":
        given = (abs(x) < math.inf) & (abs(y) < math.inf)
        raise_if(given & (x == 0) & (y < 0), ZeroDivisionError, "zero to a negative power")
        raise_if(given & (abs(result) == math.inf), OverflowError, "Numerical result out of range")
        raise_if(given & (result != result), ValueError, "This power of a negative Python float would be complex.")


def _is_double(item: Any) -> bool:
    return type(item) is np.float64 or type(item) is Tracer and item.is_scalar and item.dtype == FLOAT64


def _weakly(name: str, counts: bool) -> Callable[..., Any]:
    """`counts` says that the operator takes a bool for an int."""
    method, stem = getattr(Tracer, name), name.strip("_").lstrip("ri")
    divides, is_reflected, is_complex = stem in _DIVISIONS, name.startswith("__r"), stem in _OF_COMPLEX

    def apply(self: Tracer, *others: Any) -> Any:
        if is_complex and self.is_scalar:
            # `np.float64` is a float, so Python's complex number on its left takes it, and gives one of Python's.
            left, right = (others[0], self) if is_reflected else (self, others[0])
            if weak_type(left) is complex and _is_double(right):
                right = weakened(Tracer.new(as_tracer(right).load(), scalar=True), strict=True)
                self, others = (right, (left,)) if is_reflected else (left, (right,))
        if not self.is_weak or not all(map(weak_type, others)):
            return method(self, *others)
        if name == "__invert__" and self.dtype == BOOL:
            cause = "This applies `~` to a Python bool, which gives -1 or -2, and so is always true."
            raise fail(cause, "use np.logical_not, or turn the comparison around.")
        dtype = INT64 if counts and self.dtype == BOOL else self.dtype
        if name in ("__pow__", "__ipow__") and type(others[0]) is int and others[0] < 0 and self.kind != "c":
            dtype = FLOAT64
        strict = is_strict(self, *others)
        if strict and divides and (is_zero := (self if is_reflected else others[0]) == 0) is not False:
            raise_if(as_tracer(is_zero), ZeroDivisionError, "division by zero")
        result = method(as_tracer(self, dtype), *others)
        if strict and stem in _GROWING and result.kind in "if":
            _require_range(stem, result, *((others[0], self) if is_reflected else (self, others[0])))
        return weakened(result, strict)

    return apply


def define_operators() -> None:
    counting = [side + name for name in _ARITHMETIC for side in ("", "r", "i")]
    counting += "divmod rdivmod neg pos abs invert".split()
    others = [side + name for name in ("and", "or", "xor") for side in ("", "r", "i")] + "lt le gt ge eq ne".split()
    for name in counting + others:
        setattr(Tracer, f"__{name}__", _weakly(f"__{name}__", name in counting))

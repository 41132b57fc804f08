"""Operators among weak tracers: Python numbers that only the program knows, such as a loop's index.

They compute in 64 bits, and what they give is weak again. Any other use goes through `weak_type`.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from fusile.dialects.types import BOOL, COMPLEX128, FLOAT64, INT64
from fusile.frontend.arrays import values
from fusile.frontend.arrays.convert import as_tracer, as_value, weak_type
from fusile.frontend.arrays.dispatch import misuse
from fusile.frontend.arrays.tracer import Tracer
from fusile.frontend.trace import fail

_ARITHMETIC = "add sub mul truediv floordiv mod pow lshift rshift".split()
_MATH = {getattr(math, name) for name in "sqrt exp expm1 log log2 log10 log1p sin cos tan tanh fabs".split()}
_CMATH = "sqrt exp log log10 sin cos tan sinh cosh tanh".split()


def weakened(result: Any) -> Any:
    """A scalar that has just been made, or a tuple of them, as Python numbers."""
    for item in result if type(result) is tuple else (result,):
        item.is_weak = True
    return result


def builtin(function: Any, arguments: tuple[Any, ...]) -> Tracer | None:
    """What `float`, `int`, `min`, `max` or a function of `math` gives for Python numbers, some of them weak tracers."""
    if Tracer not in map(type, arguments) or not all(map(weak_type, arguments)):
        return None
    if (function is float or function is int) and len(arguments) == 1:
        return weakened(as_tracer(arguments[0], np.dtype(function)))
    if function is complex and len(arguments) == 1:
        return weakened(as_tracer(arguments[0], COMPLEX128))
    if function is complex and len(arguments) == 2 and complex not in map(weak_type, arguments):
        return weakened(Tracer.new(values.op("complex", *(as_value(x, FLOAT64) for x in arguments)), scalar=True))
    if complex in map(weak_type, arguments) and (function in (float, int, min, max) or _module_of(function) == "math"):
        raise misuse(TypeError, f"{function.__name__}() takes real numbers, not complex")
    if _module_of(function) == "cmath" and function.__name__ in _CMATH and len(arguments) == 1:
        return weakened(getattr(np, function.__name__)(as_tracer(arguments[0], COMPLEX128)))
    if (function is min or function is max) and len(arguments) > 1:
        extreme: Any = np.minimum if function is min else np.maximum
        return weakened(functools.reduce(extreme, map(as_tracer, arguments)))
    if type(function) is type(math.sin) and function in _MATH and len(arguments) == 1:
        return weakened(getattr(np, function.__name__)(as_tracer(arguments[0], FLOAT64)))
    return None


def _module_of(function: Any) -> str | None:
    return function.__module__ if type(function) is type(math.sin) else None


def _weakly(name: str, counts: bool) -> Callable[..., Any]:
    """`counts` says that the operator takes a bool for an int."""
    method = getattr(Tracer, name)

    def apply(self: Tracer, *others: Any) -> Any:
        if not self.is_weak or not all(map(weak_type, others)):
            return method(self, *others)
        if name == "__invert__" and self.dtype == BOOL:
            cause = "This applies `~` to a Python bool, which gives -1 or -2, and so is always true."
            raise fail(cause, "use np.logical_not, or turn the comparison around.")
        dtype = INT64 if counts and self.dtype == BOOL else self.dtype
        if name in ("__pow__", "__ipow__") and type(others[0]) is int and others[0] < 0 and self.kind != "c":
            dtype = FLOAT64
        return weakened(method(as_tracer(self, dtype), *others))

    return apply


def define_operators() -> None:
    counting = [side + name for name in _ARITHMETIC for side in ("", "r", "i")]
    counting += "divmod rdivmod neg pos abs invert".split()
    others = [side + name for name in ("and", "or", "xor") for side in ("", "r", "i")] + "lt le gt ge eq ne".split()
    for name in counting + others:
        setattr(Tracer, f"__{name}__", _weakly(f"__{name}__", name in counting))

"""Tracing through libraries that are written against the Array API.

The namespace of a traced array is NumPy, and most libraries are rewritten as any user's code is. SciPy is not, since
its functions should run as they are on constants. One is entered only when it is given values that are unknown.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from dataclasses import dataclass
from types import FunctionType, MethodType
from typing import Any

import numpy as np

from fusile.dialects.types import INT64
from fusile.errors import Error, TraceError, make_error
from fusile.frontend.arrays import values
from fusile.frontend.arrays.dispatch import FUNCTIONS
from fusile.frontend.numpy.protocols import are_known, arrays_in
from fusile.frontend.trace import current, fail

_FIX = "write it with the functions in docs/functions.md, or call it outside the compiled function."


@dataclass
class Visit:
    """A call from the user's code into SciPy's."""

    is_lazy: bool = False
    """Whether SciPy has been told that it cannot read an array."""


def is_lazy(function: Any, args: tuple[Any, ...]) -> bool:
    """Whether a library asks if an array's values are out of reach, and they are. Many have a copy of that function."""
    asks = type(function) is FunctionType and function.__name__ == "is_lazy_array"
    if not (asks and "array_api_compat" in function.__module__) or are_known(args):
        return False
    if visit := current().library:
        visit.is_lazy = True
    return True


def enter(function: Any, name: str, rewritten: Callable[[Any], Any], /, *args: Any, **kwargs: Any) -> Any:
    """Call a rewritten copy of one of SciPy's functions or methods. What stops it is reported under its `name`."""
    trace = current()
    if type(function) is MethodType:
        copy: Any = functools.partial(rewritten(function.__func__), function.__self__)
    else:
        copy = rewritten(function)
    if trace.library:
        return copy(*args, **kwargs)
    visit = trace.library = Visit()
    try:
        result = copy(*args, **kwargs)
    except Error as error:
        if type(error) is not TraceError:
            raise
        cause = f"`{name}` is not supported in a compiled function. Inside it: {error.cause}"
        module, _, own = name.rpartition(".")
        in_numpy = module == "scipy.linalg" and getattr(np.linalg, own, None) in FUNCTIONS
        raise make_error(cause, f"use np.linalg.{own}." if in_numpy else _FIX, place=error.place) from error
    except NotImplementedError as error:
        raise fail(f"`{name}` is not supported in a compiled function: {error}", _FIX) from error
    except (ArithmeticError, LookupError, TypeError, ValueError) as error:
        raise fail(str(error), f"check the arguments of `{name}`.", type(error)) from error
    finally:
        trace.library = None
    if visit.is_lazy:
        _require_nan_kept(name, (args, kwargs), result)
    return result


def _require_nan_kept(name: str, arguments: Any, result: Any) -> None:
    """SciPy looks for NaN before it computes, unless the array is lazy. So a NaN that vanishes gives a wrong answer."""
    given, made = ([(x != x).any() for x in arrays_in([group]) if x.kind in "fc"] for group in (arguments, result))
    if given:
        failed = functools.reduce(operator.and_, map(operator.invert, made), functools.reduce(operator.or_, given))
        cause = f"`{name}` was given a NaN, for which SciPy has a rule that it does not apply to traced arrays."
        fix = "remove the NaN first, or call it outside the compiled function."
        current().check(failed.load(), values.constant(0, INT64), lambda _: make_error(cause, fix))

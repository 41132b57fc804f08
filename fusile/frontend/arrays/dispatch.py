"""The registry of what we implement, which `fusile.frontend.numpy` fills and a traced array calls into."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np

from fusile.errors import Error
from fusile.frontend.trace import fail

Implementation = Callable[..., Any]
F = TypeVar("F", bound=Implementation)

FUNCTIONS: dict[Any, Implementation] = {}
"""By NumPy's function."""
METHODS: dict[str, Implementation] = {}
"""By the name of the array's method."""
ATTRIBUTES: dict[str, Implementation] = {}
"""By the name of the array's attribute."""

_MISUSES = (np.exceptions.AxisError, IndexError, OverflowError, ZeroDivisionError, ValueError, TypeError)


def reporting(implementation: Implementation) -> Implementation:
    """Give the user's line to the built-in exceptions with which an implementation, or NumPy, rejects arguments."""

    @functools.wraps(implementation)
    def call(*arguments: Any, **keywords: Any) -> Any:
        try:
            return implementation(*arguments, **keywords)
        except Error:
            raise
        except _MISUSES as error:
            raise fail(str(error), kind=next(kind for kind in _MISUSES if isinstance(error, kind))) from error

    return call


def implements(*functions: Any, method: str | None = None, attribute: str | None = None) -> Callable[[F], F]:
    """Register an implementation of NumPy's `functions`, and of an array's `method` or `attribute`.

    A function that not every NumPy 2 has is given by its name.
    """
    functions = tuple(getattr(np, item, None) if isinstance(item, str) else item for item in functions)

    def register(implementation: F) -> F:
        checked = reporting(implementation)
        FUNCTIONS.update(dict.fromkeys(filter(None, functions), checked))
        if method:
            METHODS[method] = checked
        if attribute:
            ATTRIBUTES[attribute] = checked
        return implementation

    return register


def unsupported(what: str, fix: str | None = None) -> Error:
    fix = fix or "Write it with the functions listed in docs/numpy.md, or do it outside the compiled function."
    return fail(f"{what} is not supported in a compiled function.", fix)


def value_dependent(what: str) -> Error:
    return fail(
        f"The shape of {what} depends on array values, which are unknown until the compiled function runs.",
        "Keep the full shape: select with np.where(mask, x, 0), or reduce with `where=mask`.",
    )

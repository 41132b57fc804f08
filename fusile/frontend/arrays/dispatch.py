"""The registry of what we implement, which `fusile.frontend.numpy` fills and a traced array calls into."""

from __future__ import annotations

import re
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

_BAD_SIGNATURE = re.compile(r"\S+\(\) (?:takes .* given|((?:got|missing \d+ required) .*))")
"""Python's complaint about a call, which names our function where the user called NumPy's."""

_FIXES: dict[type[Exception], str] = {
    np.exceptions.AxisError: "give an axis from -ndim to ndim - 1.",
    IndexError: "check the index against the array's shape.",
    OverflowError: "convert the array to a wider dtype first, with astype.",
    ZeroDivisionError: "check the values of the operands.",
    AttributeError: "check the name, and the type of the object.",
    ValueError: "check the shapes and values of the operands.",
    TypeError: "check the types and dtypes of the operands.",
}


def misuse(kind: type[Exception], cause: str) -> Error:
    """The error for something that NumPy rejects too, with an exception of that `kind`."""
    kind = next(general for general in _FIXES if issubclass(kind, general))
    return fail(cause, _FIXES[kind], kind)


def reporting(implementation: Implementation, name: str) -> Implementation:
    """Give the user's line to the built-in exceptions with which an implementation, or NumPy, rejects arguments."""

    def call(*arguments: Any, **keywords: Any) -> Any:
        try:
            return implementation(*arguments, **keywords)
        except Error:
            raise
        except (IndexError, OverflowError, ZeroDivisionError, ValueError, TypeError) as error:
            if type(error) is TypeError and (complaint := _BAD_SIGNATURE.match(str(error))):
                fix = "check the call's arguments. docs/numpy.md names the few keywords that are not supported."
                raise fail(f"{name}() {complaint[1] or 'got the wrong number of arguments'}", fix, TypeError) from None
            raise misuse(type(error), str(error)) from error

    return call


def implements(*functions: Any, method: str | None = None, attribute: str | None = None) -> Callable[[F], F]:
    """Register an implementation of NumPy's `functions`, and of an array's `method` or `attribute`.

    A function that not every NumPy 2 has is given by its name.
    """
    functions = tuple(getattr(np, item, None) if isinstance(item, str) else item for item in functions)

    def register(implementation: F) -> F:
        for function in filter(None, functions):
            FUNCTIONS[function] = reporting(implementation, function.__name__)
        if method:
            METHODS[method] = reporting(implementation, method)
        if attribute:
            ATTRIBUTES[attribute] = reporting(implementation, attribute)
        return implementation

    return register


def unsupported(what: str, fix: str | None = None) -> Error:
    fix = fix or "write it with the functions listed in docs/functions.md, or do it outside the compiled function."
    return fail(f"{what} is not supported in a compiled function.", fix)


def value_dependent(what: str) -> Error:
    return fail(
        f"The shape of {what} depends on array values, which are unknown until the compiled function runs.",
        "reduce it, or assign it into an array of fixed shape. Or keep the full shape, with np.where(mask, x, 0). "
        "docs/numpy.md lists the functions that take such a selection.",
    )

"""Checking arguments that name an axis, a shape, a function or one of a few choices."""

from __future__ import annotations

import math
import numbers
from collections.abc import Callable
from typing import Any

from fusile.nn.checks import real, whole
from fusile.nn.errors import bad_type, bad_value


def choice(name: str, value: Any, *allowed: str) -> str:
    if not isinstance(value, str) or value not in allowed:
        raise bad_value(f"`{name}` must be one of {', '.join(map(repr, allowed))}, but is {value!r}.")
    return value


def function_for(name: str, value: Any) -> Callable[..., Any]:
    if not callable(value) or isinstance(value, type):
        raise bad_type(f"`{name}` is {value!r}.", "pass a function or a module, such as fs.nn.relu or an fs.nn.MLP.")
    return value


def finite(name: str, value: Any) -> float:
    return real(name, value, -math.inf)


def positive(name: str, value: Any) -> float:
    if (number := finite(name, value)) <= 0:
        raise bad_value(f"`{name}` must be above 0, but is {value}.")
    return number


def integer(name: str, value: Any) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise bad_type(f"`{name}` must be an integer, but is {value!r}.")
    return int(value)


def sizes_of(name: str, value: Any, least: int = 1) -> tuple[int, ...]:
    """A shape, which may be given as one integer."""
    return tuple(whole(name, size, least) for size in (value if isinstance(value, tuple | list) else [value]))


def axis_of(shape: tuple[int, ...], axis: Any) -> int:
    """`axis`, counted from 0."""
    if not -len(shape) <= integer("axis", axis) < len(shape):
        raise bad_value(f"An array of the shape {shape} has no axis {axis}.")
    return int(axis) % len(shape)

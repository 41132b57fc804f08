"""The numbers that configure an optimizer, checked in ways that do not make a trace depend on their values."""

from __future__ import annotations

import math
import numbers
from collections.abc import Callable
from typing import Any

import numpy as np

import fusile as fs
from fusile.nn.errors import bad_type, bad_value
from fusile.nn.module import Array, Module

Schedule = Callable[[Array], Array]
Mask = Callable[[str, Array], bool]


def number(name: str, value: Any, below: float = math.inf) -> None:
    """`value` must be a scalar, at least 0 and less than `below`."""
    bounds = f"at least 0 and less than {below}" if below < math.inf else "finite and at least 0"
    if hasattr(value, "dtype") and value.shape == () and value.dtype.kind in "fiu":
        fs.require((value >= 0) & (value < below), f"`{name}` must be {bounds}.")
    elif isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise bad_type(f"`{name}` must be a number, but is {value!r}.")
    elif not 0 <= value < below:  # type: ignore[operator]
        raise bad_value(f"`{name}` must be {bounds}, but is {value}.")


def variable(name: str, value: Any) -> Array:
    """`value` as an array. A number in a dataclass argument starts as a constant, so a new one would compile."""
    number(name, value)
    return np.array(value, np.float64)


def rate(name: str, value: Any) -> Array | Schedule:
    return value if callable(value) else variable(name, value)


def rate_at(value: Array | Schedule, step: Array) -> Array:
    result = value(step) if callable(value) else value
    if result is None or np.shape(result) != np.shape(step) and np.shape(result) != ():
        raise bad_value(f"A schedule must give one number for a step, but gave {result!r}.")
    return np.asarray(result, np.float64)


def mask(name: str, value: Any) -> None:
    if value is not None and not callable(value):
        raise bad_type(f"`{name}` must be a function, but is {value!r}.", "pass one like `lambda path, w: w.ndim > 1`.")


def optimizer(name: str, value: Any) -> None:
    if isinstance(value, type) or not all(callable(getattr(value, method, None)) for method in ("init", "update")):
        cause = f"`{name}` must be an object with the methods `init` and `update`, but is {value!r}."
        raise bad_type(cause, "pass one like fs.optim.AdamW(1e-3).")


def shown(value: Any) -> str:
    return str(value) if isinstance(value, np.ndarray | Module) else getattr(value, "__name__", None) or repr(value)


class Settings(Module):
    """An immutable pytree that prints its numbers."""

    def __repr__(self) -> str:
        return f"{type(self).__name__}({', '.join(f'{name}={shown(value)}' for name, value in vars(self).items())})"

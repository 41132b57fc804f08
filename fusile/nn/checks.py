"""Checking what a layer is built from and called on."""

from __future__ import annotations

import inspect
import math
import numbers
import operator
from collections.abc import Sequence
from typing import Any

import fusile as fs
from fusile.nn.errors import BadValue, bad_type, bad_value
from fusile.nn.module import Array
from fusile.nn.paths import is_layer, walk


def target_name(target: Any) -> str:
    """`target` as a key to cache programs by. What is no string is refused at once, as `fs.jit` refuses it."""
    if not isinstance(target, str):
        fs.jit(target_name, target=target)
    return target


def whole(name: str, value: Any, least: int = 1) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise bad_type(f"`{name}` must be an integer, but is {value!r}.")
    if value < least:
        raise bad_value(f"`{name}` must be at least {least}, but is {value}.")
    return operator.index(value)


def real(name: str, value: Any, least: float = 0, most: float = math.inf) -> float:
    """A finite number between the bounds, which are allowed."""
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise bad_type(f"`{name}` must be a number, but is {value!r}.")
    try:
        number = float(value)
        is_within = bool(least <= number <= most and math.isfinite(number))
    except fs.Error as error:
        cause = f"`{name}` must be a Python number, but is an array whose value is unknown while tracing."
        raise bad_type(cause, "pass a float, or write the formula out if this is to be learned.") from error
    if not is_within:
        bounds = f"from {least} to {most}" if most < math.inf else f"finite and at least {least}"
        raise bad_value(f"`{name}` must be {bounds if least > -math.inf else 'finite'}, but is {value}.")
    return number


def broadcasts_to(shape: Sequence[int], target: Sequence[int]) -> bool:
    # With `|` a symbolic size meets one condition. With `or`, a program would hold only for the branch that was taken.
    return len(shape) <= len(target) and all((a == b) | (a == 1) for a, b in zip(shape[::-1], target[::-1]))


def broadcast_together(first: Sequence[int], second: Sequence[int]) -> bool:
    return all((a == b) | (a == 1) | (b == 1) for a, b in zip(first[::-1], second[::-1]))


def layer_error(layer: Any, cause: str, fix: str | None = None) -> BadValue:
    """An error that names `layer` by its path. `cause` goes on from the name: "takes 4 features, but ..."."""
    return bad_value(f"{_named(layer)} {cause}", fix)


def _named(layer: Any) -> str:
    """A layer does not know where it is held. So look for it in the outermost model that a caller was given.

    A copy that was made during the call is in none of them, and goes by the nearest caller that is.
    """
    kind, holders = type(layer).__name__, _holders()
    paths = {id(part.value): part.path for holder in holders for part in reversed(list(walk(holder))) if part.path}
    if id(layer) in paths:
        return f"The {kind} at `{paths[id(layer)]}`"
    for holder in holders:
        if id(holder) in paths:
            return f"The {kind} in the {type(holder).__name__} at `{paths[id(holder)]}`"
    return kind


def _holders() -> list[Any]:
    """The layers among the arguments of all calls under way, from the innermost."""
    found, frame = [], inspect.currentframe()
    while frame is not None:
        variables = frame.f_locals
        for name in frame.f_code.co_varnames[: frame.f_code.co_argcount]:
            if is_layer(holder := variables.get(name)) and callable(holder):
                found.append(holder)
        frame = frame.f_back
    return found


def require_axis(layer: Any, x: Array, axis: int, size: int, what: str) -> None:
    """`x` must have `size` of `what` along `axis`."""
    if not hasattr(x, "shape"):
        has_arrays = isinstance(x, dict | tuple) and any(hasattr(part, "shape") for part in fs.tree.leaves(x))
        fix = "pick one of its arrays, as lambda parts: parts[0] does." if has_arrays else "convert it with np.asarray."
        raise layer_error(layer, f"takes an array, but was given a {type(x).__name__}.", fix)
    if not -x.ndim <= axis < x.ndim or x.shape[axis] != size:
        where = "the last axis" if axis == -1 else f"axis {axis}"
        raise layer_error(layer, f"takes {size} {what} on {where}, but its input has the shape {x.shape}.")

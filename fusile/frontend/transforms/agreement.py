"""What control flow asks of its values' types. Traced loops and eager ones make the same checks."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any

import numpy as np

from fusile.dialects.sizes import Size
from fusile.dialects.types import DType, TensorType
from fusile.frontend import attributes, pytrees, trees
from fusile.frontend.arrays import values
from fusile.frontend.trace import active, fail
from fusile.frontend.transforms.bodies import Split

_CARRY_FIX = "give the first carry the shape and dtype that the body returns, or convert with astype in the body."
_BRANCH_FIX = "return the same shapes and dtypes from both, with np.broadcast_to or astype if need be."


def _equal(a: Size, b: Size) -> bool:
    trace = active()
    return trace.equal(a, b) if trace else a == b


def _common_dtype(a: DType, a_is_weak: bool, b: DType, b_is_weak: bool) -> DType | None:
    """A Python number takes the other's dtype, if NumPy's promotion would give it that."""
    if a == b or not (a_is_weak or b_is_weak):
        return a if a == b else None
    common = np.result_type(
        *(dtype.type(0).item() if weak else dtype for dtype, weak in ((a, a_is_weak), (b, b_is_weak)))
    )
    if a_is_weak and b_is_weak:
        return common
    strong, weak = (b, a) if a_is_weak else (a, b)
    return strong if common == strong or strong.kind == "V" and weak.kind == "f" else None


def joined(a: Split, b: Split, fix: str) -> Split:
    """`a`, with the types that can hold the leaves of `b` too."""
    pytrees.require_same(a.structure, b.structure, a.name, b.name, TypeError)
    types = []
    for n, (first, second) in enumerate(zip(a.types, b.types)):
        dtype = _common_dtype(first.dtype, a.weak[n], second.dtype, b.weak[n])
        if dtype is None or len(first.shape) != len(second.shape) or not all(map(_equal, first.shape, second.shape)):
            cause = f"The types differ: `{a.paths[n]}` is {_shown(a, n)}, but `{b.paths[n]}` is {_shown(b, n)}."
            raise fail(cause, fix, TypeError)
        types.append(TensorType(first.shape, dtype))
    return dataclasses.replace(a, types=types, weak=[x and y for x, y in zip(a.weak, b.weak)])


def carried(carry: Split, following: Split) -> Split:
    return joined(carry, following, _CARRY_FIX)


def merged(first: Split, second: Split) -> Split:
    return joined(first, second, _BRANCH_FIX)


def _shown(tree: Split, n: int) -> str:
    return f"a Python {type(tree.types[n].dtype.type(0).item()).__name__}" if tree.weak[n] else str(tree.types[n])


def require_functions(**functions: Callable[..., Any]) -> None:
    for name, function in functions.items():
        if not callable(function):
            cause = f"`{name}` is a {attributes.type_of(function).__name__}, not a function."
            raise fail(cause, "check the order of the arguments, and pass the function without calling it.", TypeError)


def require_scalar(tree: Split, kinds: str = "biuf", what: str = "a scalar") -> None:
    if tree.paths != [tree.name]:
        raise fail(f"`{tree.name}` must be {what}, not {tree.structure}.", "give one value.", TypeError)
    if tree.types[0].shape:
        fix = "reduce it with .any() or .all(), or select element by element with np.where."
        cause = f"`{tree.name}` must be {what}, not {tree.types[0]}."
        raise fail(cause, fix if "b" in kinds else "give one integer.", TypeError)
    if tree.types[0].dtype.kind.replace("V", "f") not in kinds:
        raise fail(f"`{tree.name}` must be {what}, not {_shown(tree, 0)}.", "convert it to one.", TypeError)


def require_pair(result: Any) -> tuple[Any, Any]:
    if not isinstance(result, tuple | list) or len(result) != 2:
        cause = f"The function given to fs.scan must return a pair, not {trees.abridged(result)}."
        raise fail(cause, "return (carry, y), with None for y if there is nothing to collect.", TypeError)
    return result[0], result[1]


def scan_length(xs: Split, length: Size | None) -> Size:
    first = None if length is None else f"length={length}"
    for path, (shape, _) in zip(xs.paths, xs.types):
        if not shape:
            cause = f"`{path}` has no axis to scan along."
            raise fail(cause, "use it from the function's closure, and leave it out of xs.", ValueError)
        if length is None:
            length, first = shape[0], f"`{path}` has the shape {values.show(shape)}"
        elif not _equal(length, shape[0]):
            cause = f"The lengths of a scan differ: {first}, but `{path}` has the shape {values.show(shape)}."
            raise fail(cause, "give every array in xs the same size along its first axis.", ValueError)
    if length is None:
        raise fail("fs.scan has no array to scan along, and no length.", "pass xs or length.", ValueError)
    trace = active()
    if not (trace.holds(length) if trace else length >= 0):  # type: ignore[operator]
        raise fail("The length of a scan cannot be negative.", "pass a length of 0 or more.", ValueError)
    return length

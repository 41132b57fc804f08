"""Tracing a user's function into a body, with pytrees going in and coming out."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from mlir import ir

from fusile.dialects.control import Body
from fusile.dialects.types import TensorType
from fusile.errors import Error
from fusile.frontend import attributes, calls, pytrees
from fusile.frontend.arrays import Tracer
from fusile.frontend.arrays.convert import as_tracer, weak_type
from fusile.frontend.jit import Jitted
from fusile.frontend.pytrees import Structure
from fusile.frontend.trace import current, fail


def invoke(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Call a user's callable from our code, inside the trace."""
    return invoke_for(current().transform, function, *args, **kwargs)


def invoke_for(transform: str, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """The same, inside a trace or outside one, for the transform or loop of this name."""
    try:
        return calls.call(function, *args, **kwargs)
    except TypeError as error:
        if isinstance(error, Error) or not (fault := _misfit(function, args, kwargs)):
            raise
        count = len(args) + len(kwargs)
        cause = f"fs.{transform} calls its function with {count} argument{'s' * (count != 1)}, but {fault}."
        raise fail(cause, "give it one parameter for each argument. A tuple is one argument.", TypeError) from None


def _misfit(function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> str | None:
    while isinstance(function, Jitted):
        function = function._function
    try:
        signature = inspect.signature(function, follow_wrapped=False)
    except (TypeError, ValueError):
        return None
    try:
        signature.bind(*args, **kwargs)
    except TypeError as error:
        return f"that takes ({', '.join(signature.parameters)}): {error}"
    return None


@dataclass(frozen=True, eq=False)
class Split:
    """A pytree, as the values of its leaves and all else that there is to it."""

    values: list[ir.Value]
    paths: list[str]
    structure: Structure
    types: list[TensorType]
    scalars: list[bool]
    """Which leaves are scalars, and not arrays."""
    weak: list[bool]
    """Which leaves are Python's numbers."""
    name: str = "tree"

    def rebuild(self, values: Sequence[ir.Value], keep_weak: bool = False) -> Any:
        """The same tree, of new arrays with these contents. A Python number becomes a NumPy scalar, unless kept."""
        tracers = [Tracer.new(value, scalar=is_scalar) for value, is_scalar in zip(values, self.scalars, strict=True)]
        for tracer, weak, type_ in zip(tracers, self.weak, self.types):
            tracer.is_weak = keep_weak and weak and (tracer.sizes, tracer.dtype) == type_
        return self.structure.unflatten(tracers)


def split(tree: Any, path: str) -> Split:
    found, structure = pytrees.flatten(tree)
    paths = [pytrees.spell(path, keys) for keys, _ in found]
    for name, (_, leaf) in zip(paths, found):
        require_array(leaf, name)
    tracers = [as_tracer(calls.adopt(leaf)) for _, leaf in found]
    return Split(
        [tracer.load() for tracer in tracers],
        paths,
        structure,
        [TensorType(tracer.sizes, tracer.dtype) for tracer in tracers],
        [tracer.is_scalar for tracer in tracers],
        [is_weak(leaf) for _, leaf in found],
        path,
    )


def is_weak(leaf: Any) -> bool:
    """A bool becomes NumPy's, which promotes alike, and for which `~done` means `not done`."""
    return weak_type(leaf) in (int, float, complex)


def require_array(leaf: Any, path: str) -> None:
    if not weak_type(leaf) and not isinstance(leaf, Tracer | np.ndarray | np.generic):
        cause = f"`{path}` is a {attributes.type_of(leaf).__name__}, which is not an array, a number or a pytree."
        raise fail(cause, "hold arrays in tuples, lists, dicts, named tuples or dataclasses.", TypeError)


def trace_body(
    function: Callable[..., Any],
    arguments: Sequence[Split],
    types: Sequence[TensorType] | None = None,
    stem: str = "body",
    *,
    repeats: bool = False,
    result: str = "result",
) -> tuple[Body, Split]:
    """Call `function(*trees)` in a new body, whose parameters are the trees' leaves, of `types` if those are given.

    The split describes the result, by the name `result`. Its values belong to the finished body. `repeats` marks the
    body of a loop.
    """
    trace = current()
    made: list[Split] = []

    def fill(*parameters: ir.Value) -> list[ir.Value]:
        if trace.examples and types is None and not repeats:
            passed = zip(parameters, (value for argument in arguments for value in argument.values))
            trace.examples.passed.update(pair for pair in passed if trace.is_live(pair[1]))
        remaining = iter(parameters)
        with trace.entered():
            given = [part.rebuild([next(remaining) for _ in part.types], keep_weak=True) for part in arguments]
            made.append(split(invoke(function, *given), result))
        return made[0].values

    own = [type_ for argument in arguments for type_ in argument.types]
    taped = trace.builder.taped(fill, is_transformed=not repeats and stem != "branch")
    body = trace.builder.body(own if types is None else types, taped, stem, repeats)
    trace.locate()
    return body, made[0]


def shielded(tree: Any) -> Any:
    """The same tree, with arrays that the present body can write to with no effect outside."""
    found, structure = pytrees.flatten(tree)
    leaves = (calls.adopt(leaf) for _, leaf in found)
    return structure.unflatten(
        Tracer.new(leaf.load(), leaf.order) if type(leaf) is Tracer and not leaf.is_scalar else leaf for leaf in leaves
    )

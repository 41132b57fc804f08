"""The operators that are built, by name and version."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, TypeVar

_Function = TypeVar("_Function", bound=Callable[..., Any])

Key = Callable[[], Any]
"""Gives a node's own random key, or raises if the call has none."""


@dataclass(frozen=True, eq=False)
class Operator:
    domain: str
    name: str
    since: int
    function: Callable[..., Any]
    signature: inspect.Signature
    known: dict[int, str]
    """By position, the names of the inputs that arrive as Python values."""

    def __reduce__(self) -> tuple[Any, ...]:
        """One that is registered goes by name, as its function may be a closure."""
        key = self.domain, self.name, self.since
        return (find, key) if find(*key) is self else (Operator, (*key, self.function, self.signature, self.known))


OPERATORS: dict[tuple[str, str], dict[int, Operator]] = {}
"""By domain and name, and then by the first opset that each function serves."""


def operator(
    name: str, *, since: int = 1, known: Iterable[str] = (), domain: str = ""
) -> Callable[[_Function], _Function]:
    """Register a NumPy function as an operator, from the opset `since` until another function takes over.

    Its positional parameters are the node's inputs, which are None where they are left out. Its keyword-only
    parameters are the attributes, but for `outputs`, which is the node's number of outputs, and `key`, which is a
    `Key`. It returns one output or a tuple of them. A sequence is a list, and an empty optional is None.

    `known` names the inputs that must be known while tracing. They arrive as nested lists of Python numbers, in which
    an int may be a symbolic size.
    """

    def register(function: _Function) -> _Function:
        signature, versions = inspect.signature(function), OPERATORS.setdefault((domain, name), {})
        assert since not in versions, f"{name} has two functions for opset {since}"
        positions = {list(signature.parameters).index(parameter): parameter for parameter in known}
        versions[since] = Operator(domain, name, since, function, signature, positions)
        return function

    return register


def unregistered(function: Callable[..., Any]) -> Operator:
    """The meaning of a node that planning makes, and that no file can name."""
    return Operator("", function.__name__, 0, function, inspect.signature(function), {})


def find(domain: str, name: str, opset: int) -> Operator | None:
    from fusile.importers.onnx import operators  # noqa: F401  # They register themselves.

    versions = OPERATORS.get((domain, name), {})
    return versions.get(max((since for since in versions if since <= opset), default=0))

"""The pytrees of a call, in a manifest's JSON and back. Nothing is imported or unpickled to rebuild one."""

from __future__ import annotations

import ast
import contextlib
import enum
import hashlib
import sys
from collections import OrderedDict
from collections.abc import Callable, Mapping
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from fusile.frontend import trees
from fusile.frontend.outline import Fixed, Found, Node, Number, Part, View
from fusile.tools.exporting.interface import NUMBER_DTYPES


class Called(NamedTuple):
    """What a result is built from."""

    buffers: list[Any]
    passed: Mapping[str, Any]
    """The parts of the arguments, by path."""


def fingerprint(value: Any) -> str:
    """Text that is equal, in any process, for constants that the program cannot tell apart."""
    if isinstance(value, np.ndarray):
        return (
            f"{value.dtype.name}{list(value.shape)} with the digest {hashlib.sha256(value.tobytes()).hexdigest()[:16]}"
        )
    if isinstance(value, list | tuple | Mapping):
        return f"[{', '.join(map(fingerprint, value.values() if isinstance(value, Mapping) else value))}]"
    if isinstance(value, frozenset):
        return f"{{{', '.join(sorted(map(fingerprint, value)))}}}"
    if isinstance(value, np.generic):
        return f"{value.dtype.name}({value})"
    if trees.is_plain(value) or type(value).__repr__ is not object.__repr__ and not callable(value):
        return repr(value)
    # A script is a module of another name when it is imported.
    return _name_of(value).partition(":")[2] or f"a {type(value).__name__}"


def encode(part: Part, path: str, results: Mapping[str, int]) -> dict[str, Any]:
    """`results` has the parameter that holds the leaf at each path."""
    match part:
        case Found():
            return {"argument": part.path}
        case Node():
            items = [[_constant(key), encode(item, path + part.step(key), results)] for key, item in part.items.items()]
            base = next((kind.__name__ for kind in (tuple, list, dict) if issubclass(part.kind, kind)), "object")
            return {"container": base, "class": _name_of(part.kind), "items": items}
        case Fixed() if path not in results:
            return _constant(part.value)
        case Fixed():
            kind: type | None = type(part.value)
        case Number():
            kind = part.python_type
        case View():
            kind = part.scalar_type
    return {
        "parameter": results[path],
        "as": "array" if kind is None else "number" if kind in NUMBER_DTYPES else "scalar",
    }


def decode(entry: dict[str, Any]) -> Callable[[Called], Any]:
    """A function that builds it."""
    match entry:
        case {"parameter": position, "as": "array"}:
            return lambda called: called.buffers[position]
        case {"parameter": position, "as": "scalar"}:
            return lambda called: called.buffers[position][()]
        case {"parameter": position}:
            return lambda called: called.buffers[position].item()
        case {"argument": path}:
            return lambda called: called.passed[path]
        case {"container": base, "class": name, "items": items}:
            keys, parts = [_value(key) for key, _ in items], [decode(item) for _, item in items]
            return lambda called: _container(base, _class(name, called), keys, [part(called) for part in parts])
    return lambda called: _value(entry)


def _container(base: str, kind: Any, keys: list[Any], items: list[Any]) -> Any:
    """If its class is not at hand, a plainer one stands in."""
    if base == "tuple":
        return tuple.__new__(kind if kind and issubclass(kind, tuple) else tuple, items)
    if base == "list":
        return items
    if base == "dict":
        return (OrderedDict if kind is OrderedDict else dict)(zip(keys, items))
    return trees.rebuild(
        kind if kind and trees.native_base(kind) is object else SimpleNamespace, dict(zip(keys, items))
    )


def _class(name: str, called: Called) -> type | None:
    """One that is defined in a function, or in a script that now has another name, may be among the arguments'."""
    if isinstance(found := _named(name), type):
        return found
    kinds = dict.fromkeys(map(type, called.passed.values()))
    return next((kind for kind in kinds if kind.__qualname__ == name.partition(":")[2]), None)


def _constant(value: Any) -> dict[str, Any]:
    if isinstance(value, np.dtype):
        return {"dtype": value.name}
    if type(value) is float:
        return {"float": repr(value)}
    with contextlib.suppress(ValueError, SyntaxError):
        if trees.is_plain(value) and trees.same(ast.literal_eval(repr(value)), value):
            return {"literal": repr(value)}
    return {"named": _name_of(value)}


def _value(entry: dict[str, Any]) -> Any:
    ((kind, text),) = entry.items()
    readers: dict[str, Any] = {"dtype": np.dtype, "float": float, "literal": ast.literal_eval, "named": _named}
    return readers[kind](text)


def _name_of(value: Any) -> str:
    """Where it is defined, as `module:name`. Empty if it does not say."""
    if isinstance(value, enum.Enum):
        return f"{_name_of(type(value))}.{value.name}"
    name = getattr(value, "__qualname__", None) or getattr(value, "__name__", None)
    return f"{getattr(value, '__module__', 'numpy')}:{name}" if isinstance(name, str) else ""


def _named(name: str) -> Any:
    """None unless its module has been imported."""
    module, _, rest = name.partition(":")
    found: Any = sys.modules.get(module)
    for step in rest.split("."):
        found = getattr(found, step, None) if found is not None else None
    return found

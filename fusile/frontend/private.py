"""Private copies of the user's functions: rewritten code, over stand-ins for their globals, cells and defaults."""

from __future__ import annotations

import builtins
from types import FunctionType, ModuleType
from typing import Any

from fusile.frontend import trees
from fusile.frontend.outside import Outside, Role, Source
from fusile.frontend.places import is_library_file
from fusile.frontend.rewriting import rewrite
from fusile.frontend.trace import active

_GLUE: dict[str | None, tuple[str, ...]] = {
    "contextlib": ("",),
    "collections": ("UserDict.", "UserList.", "ChainMap."),
    "collections.abc": ("Mapping", "MutableMapping.", "KeysView.", "ItemsView.", "ValuesView.", "Sequence."),
}
"""By module and start of name, the library code that only runs the user's own, or reads the user's containers."""


class Namespace(dict[str, Any]):
    """A module's globals as the trace sees them. It holds what the trace has stored, and fetches the rest."""

    def __init__(self, outside: Outside, original: dict[str, Any]) -> None:
        super().__init__({name: original.get(name) for name in ("__name__", "__package__", "__spec__")})
        # Class bodies and imports look in a plain dict for globals, but honour `__missing__` among the built-ins.
        self["__builtins__"], self["__import__"] = self, builtins.__import__
        self.outside, self.original = outside, original

    def __missing__(self, name: str) -> Any:
        if active() is not self.outside.trace:
            return self.original[name] if name in self.original else vars(builtins)[name]
        script = self.outside.script
        if name in self.original:
            return self.outside.capture(self.original[name], Source(self.place(name), name))
        script.require(f"{str(name)!r} not in {script.constant(self.original)}", f"there is no global `{name}`")
        return vars(builtins)[name]

    def place(self, name: str) -> str:
        """The script's expression for a global."""
        return f"{self.outside.script.constant(self.original)}[{str(name)!r}]"

    def stores(self) -> dict[str, Any]:
        return {name: value for name, value in self.items() if not name.startswith("__")}


def namespace(outside: Outside, original: dict[str, Any]) -> Namespace:
    if id(original) not in outside.namespaces:
        outside.namespaces[id(original)] = Namespace(outside, original)
    return outside.namespaces[id(original)]


def is_users(function: object) -> bool:
    """Whether it is a Python function to rewrite."""
    if type(function) is not FunctionType:
        return False
    if not is_library_file(function.__code__.co_filename) or type(function.__globals__) is Namespace:
        return True
    module = function.__globals__.get("__name__")
    return module in _GLUE and function.__qualname__.startswith(_GLUE[module])


def private_copy(outside: Outside, function: FunctionType, hooks: ModuleType) -> FunctionType:
    if type(function.__globals__) is Namespace:
        return function
    if function not in outside.functions:
        script, code = outside.script, function.__code__
        name, assumption = script.constant(function), f"`{function.__name__}` has the same code and defaults"
        script.require(f"{name}.__code__ is {script.constant(code)}", assumption)
        cells = tuple(outside.cell(*each, code) for each in zip(function.__closure__ or (), code.co_freevars))
        copy = FunctionType(rewrite(code, hooks), namespace(outside, function.__globals__), None, None, cells)
        if function.__defaults__:
            script.require(f"{name}.__defaults__ is {script.constant(function.__defaults__)}", assumption)
            parameters = code.co_varnames[: code.co_argcount][-len(function.__defaults__) :]
            copy.__defaults__ = tuple(
                value if trees.is_plain(value) else outside.root(value, parameter, Role.SETTING)
                for parameter, value in zip(parameters, function.__defaults__)
            )
        copy.__kwdefaults__ = {
            key: outside.capture(value, Source(f"{name}.__kwdefaults__[{script.constant(key)}]", key, Role.SETTING))
            for key, value in (function.__kwdefaults__ or {}).items()
        }
        outside.functions[function] = copy
    return outside.functions[function]

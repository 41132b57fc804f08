"""Finding what a call can change, and putting it back.

Tools call a function several times, and each call must start from the caller's data and leave it as it was. Restoring
in place, unlike copying, keeps every layout and every alias, and covers arrays that the function captures.
"""

from __future__ import annotations

import contextlib
import functools
import operator
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from types import CellType, CodeType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np

from fusile.frontend import trees
from fusile.frontend.jit import Jitted
from fusile.frontend.places import is_library_module
from fusile.frontend.program import Program

_UNBOUND = object()


class Saved:
    """An array, a container or an instance, with what it holds now."""

    def __init__(self, path: str, holder: Any) -> None:
        self.path, self.holder = path, holder
        self._contents: Any = holder.copy() if isinstance(holder, np.ndarray) else _contents(holder)

    def has_changed(self) -> bool:
        if isinstance(self.holder, np.ndarray):
            return not trees.same(self.holder, self._contents)
        now, before = _contents(self.holder), self._contents
        return list(now) != list(before) or not all(map(operator.is_, now.values(), before.values()))

    def restore(self) -> None:
        holder, contents = self.holder, self._contents
        if isinstance(holder, np.ndarray):
            holder[...] = contents
        elif isinstance(holder, list | deque):
            holder.clear()
            holder.extend(contents.values())
        elif isinstance(holder, dict):
            holder.clear()
            holder.update(contents)
        else:
            native: Any = trees.native_base(type(holder))
            for name in _contents(holder).keys() - contents.keys():
                native.__delattr__(holder, name)
            for name, value in contents.items():
                native.__setattr__(holder, name, value)


class State:
    """All that can be reached from some values and changed. Leaving a `with` block restores it."""

    def __init__(self, roots: Mapping[str, Any]) -> None:
        found = {id(value): (path, value) for path, value in reversed(list(walk(roots, through_code=True)))}
        self.saved = [Saved(path, value) for path, value in reversed(found.values()) if _is_mutable(value)]

    def changed(self) -> list[Saved]:
        return [saved for saved in self.saved if saved.has_changed()]

    def __enter__(self) -> State:
        return self

    def __exit__(self, *exception: object) -> None:
        for saved in self.changed():
            saved.restore()


def walk(roots: Mapping[str, Any], through_code: bool = False) -> Iterator[tuple[str, Any]]:
    """Each value and all that it holds, depth first, with the expression that leads to it.

    `through_code` adds what functions capture: their globals, closures and defaults.
    """
    pending, entered = list(reversed(list(roots.items()))), {}
    while pending:
        path, value = pending.pop()
        yield path, value
        if id(value) not in entered:
            entered[id(value)] = value
            form = "{}[{!r}]" if isinstance(value, tuple | list | deque | dict) else "{}.{}"
            parts = [(form.format(path, key), part) for key, part in _contents(value).items()]
            pending += reversed([*parts, *(_captured(path, value) if through_code else ())])


def is_container(value: Any) -> bool:
    return isinstance(value, tuple | list | deque | dict) or _is_instance(value)


def _is_instance(value: Any) -> bool:
    kind = type(value)
    is_users = trees.native_base(kind) is object and not is_library_module(kind.__module__)
    return is_users or kind in (SimpleNamespace, _Variable)


def _is_mutable(value: Any) -> bool:
    return (
        value.flags.writeable if isinstance(value, np.ndarray) else is_container(value) and not isinstance(value, tuple)
    )


def _contents(value: Any) -> dict[Any, Any]:
    if isinstance(value, tuple | list | deque):
        return dict(enumerate(value))
    if isinstance(value, dict):
        return dict(value)
    if type(value) is _Variable:
        return {"value": value.value}
    return trees.attributes_of(value) if _is_instance(value) else {}


class _Variable:
    """A global or a closure's cell, as an object with the one attribute `value`."""

    def __init__(self, home: dict[str, Any] | CellType, name: str) -> None:
        self._home, self._name = home, name

    @property
    def value(self) -> Any:
        if isinstance(self._home, dict):
            return self._home.get(self._name, _UNBOUND)
        with contextlib.suppress(ValueError):
            return self._home.cell_contents
        return _UNBOUND

    @value.setter
    def value(self, value: Any) -> None:
        if isinstance(self._home, dict):
            self._home[self._name] = value
        else:
            self._home.cell_contents = value


def _captured(path: str, value: Any) -> Iterable[tuple[str, Any]]:
    if isinstance(value, Jitted | Program):
        return [(path, value._function)]
    if isinstance(value, MethodType):
        return [("self", value.__self__), (path, value.__func__)]
    if isinstance(value, functools.partial):
        return [(path, value.func), (f"{path}.args", value.args), *value.keywords.items()]
    if isinstance(value, FunctionType) and not is_library_module(value.__module__):
        return _variables(value)
    if _is_instance(value):
        members = (member for owner in type(value).__mro__ for member in vars(owner).items())
        return [(name, member) for name, member in members if isinstance(member, FunctionType | Jitted)]
    return ()


def _variables(function: FunctionType) -> Iterator[tuple[str, Any]]:
    names = sorted(_names(function.__code__))
    used = map(function.__globals__.get, names)
    modules = [vars(module) for module in used if type(module) is ModuleType and not is_library_module(module.__name__)]
    variables: list[tuple[Any, str]] = [
        (home, name) for home in (function.__globals__, *modules) for name in names if name in home
    ]
    for home, name in [*variables, *zip(function.__closure__ or (), function.__code__.co_freevars)]:
        variable = _Variable(home, name)
        if variable.value is not _UNBOUND:
            yield from [(name, variable.value), (name, variable)]
    yield f"{function.__name__}.__defaults__", function.__defaults__
    yield from (function.__kwdefaults__ or {}).items()


def _names(code: CodeType) -> set[str]:
    return set(code.co_names).union(*(_names(inner) for inner in code.co_consts if isinstance(inner, CodeType)))

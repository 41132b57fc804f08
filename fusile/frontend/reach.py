"""All that can be reached from some values: through containers, instances, and what functions capture."""

from __future__ import annotations

import contextlib
import copy
import functools
import operator
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from enum import Enum
from types import CodeType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

from fusile.frontend import trees
from fusile.frontend.calls import Inlined
from fusile.frontend.places import is_library_class, is_library_module

_UNBOUND = object()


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
            parts = [(form.format(path, key), part) for key, part in contents(value).items()]
            pending += reversed([*parts, *(_captured(path, value) if through_code else ())])


def is_container(value: Any) -> bool:
    return isinstance(value, tuple | list | deque | dict) or _is_instance(value)


def contents(value: Any) -> dict[Any, Any]:
    if isinstance(value, tuple | list | deque):
        return dict(enumerate(value))
    if isinstance(value, dict):
        return dict(value)
    if type(value) is _Variable:
        return {"value": value.value}
    return trees.attributes_of(value) if _is_instance(value) else {}


def put(container: Any, key: Any, value: Any) -> None:
    """Set one of its `contents`, even if it is frozen."""
    if isinstance(container, list | deque | dict):
        container[key] = value
    else:
        native: Any = trees.native_base(type(container))
        native.__setattr__(container, key, value)


def retupled(original: tuple[Any, ...], convert: Callable[[Any], Any]) -> tuple[Any, ...]:
    """With each item converted. It is the same tuple if that changes none."""
    items = list(map(convert, original))
    if all(map(operator.is_, items, original)):
        return original
    native: Any = trees.native_base(type(original))
    return native.__new__(type(original), items)


def mapped(
    tree: Any, is_leaf: Callable[[Any], bool], convert: Callable[[Any], Any], done: dict[int, Any] | None = None
) -> Any:
    """A copy with each leaf converted. What appears twice is converted once, and an instance with no leaf is kept."""
    done = {} if done is None else done
    if id(tree) not in done:
        visit = functools.partial(mapped, is_leaf=is_leaf, convert=convert, done=done)
        if is_leaf(tree):
            done[id(tree)] = convert(tree)
        elif isinstance(tree, tuple):
            done[id(tree)] = retupled(tree, visit)
        elif _is_instance(tree) and not any(is_leaf(part) for _, part in walk({"": tree})):
            return tree
        elif is_container(tree):
            twin = done[id(tree)] = trees.rebuild(type(tree), {}) if _is_instance(tree) else copy.copy(tree)
            for key, part in contents(tree).items():
                put(twin, key, visit(part))
    return done.get(id(tree), tree)


def _is_instance(value: Any) -> bool:
    kind = type(value)
    is_users = trees.native_base(kind) is object and not is_library_class(kind)
    return is_users and not isinstance(value, Enum) or kind in (SimpleNamespace, _Variable)


class _Variable:
    """An item of a namespace, or an attribute of anything else, as an object with the one attribute `value`."""

    def __init__(self, home: Any, name: str) -> None:
        self._home, self._name = home, name

    @property
    def value(self) -> Any:
        if isinstance(self._home, dict):
            return self._home.get(self._name, _UNBOUND)
        with contextlib.suppress(ValueError):  # An empty cell.
            return getattr(self._home, self._name)
        return _UNBOUND

    @value.setter
    def value(self, value: Any) -> None:
        home = self._home
        if isinstance(home, dict):
            home[self._name] = value
        elif isinstance(home, functools.partial):
            home.__setstate__((home.func, value, home.keywords, vars(home)))  # type: ignore[attr-defined]
        else:
            setattr(home, self._name, value)


def _captured(path: str, value: Any) -> Iterable[tuple[str, Any]]:
    if isinstance(value, Inlined):
        return [(path, function) for function in (value._function, *getattr(value, "_rules", ()))]
    if isinstance(value, MethodType):
        return [("self", value.__self__), (path, value.__func__)]
    if isinstance(value, functools.partial):
        bound = [*_named(f"{path}.args", _Variable(value, "args")), *value.keywords.items()]
        return [(path, value.func), *bound, (f"{path}.keywords", value.keywords)]
    if isinstance(value, FunctionType) and not is_library_module(value.__module__):
        return _variables(value)
    return _members(type(value)) if _is_instance(value) else ()


def _named(path: str, variable: _Variable) -> list[tuple[str, Any]]:
    return [] if variable.value is _UNBOUND else [(path, variable.value), (path, variable)]


def _members(kind: type) -> Iterator[tuple[str, Any]]:
    for owner in kind.__mro__:
        for name, member in vars(owner).items():
            if isinstance(member, FunctionType | Inlined):
                yield name, member
            elif isinstance(member, property):
                yield name, member.fget
            elif not (name.startswith("__") or hasattr(member, "__get__") or is_library_class(owner)):
                yield from _named(f"{owner.__name__}.{name}", _Variable(owner, name))


def _variables(function: FunctionType) -> Iterator[tuple[str, Any]]:
    names = sorted(_names(function.__code__))
    used = map(function.__globals__.get, names)
    modules = [vars(module) for module in used if type(module) is ModuleType and not is_library_module(module.__name__)]
    for home in (function.__globals__, *modules):
        for name in names:
            yield from _named(name, _Variable(home, name))
    for cell, name in zip(function.__closure__ or (), function.__code__.co_freevars):
        yield from _named(name, _Variable(cell, "cell_contents"))
    yield from _named(f"{function.__name__}.__defaults__", _Variable(function, "__defaults__"))
    yield from (function.__kwdefaults__ or {}).items()
    yield f"{function.__name__}.__kwdefaults__", function.__kwdefaults__


def _names(code: CodeType) -> set[str]:
    return set(code.co_names).union(*(_names(inner) for inner in code.co_consts if isinstance(inner, CodeType)))

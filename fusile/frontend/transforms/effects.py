"""Refusing what the body of a loop, or a branch, does to Python's own state.

Such a function is traced once, so the change would be made once, where Python makes it on each turn or not at all. What
only counts traces, as `print` does, is allowed.
"""

from __future__ import annotations

import contextlib
import functools
import operator
from collections import deque
from collections.abc import Callable, Hashable, Iterator
from types import BuiltinMethodType, CellType, FunctionType, MethodType
from typing import Any, NamedTuple

from fusile.errors import Error, Place, make_error
from fusile.frontend import containers, reach, trees
from fusile.frontend.calls import Inlined
from fusile.frontend.outside import Outside
from fusile.frontend.places import user_place
from fusile.frontend.private import Namespace
from fusile.frontend.scalars import in_example, only_counts
from fusile.frontend.trace import current


class _Store(NamedTuple):
    """What the trace has put in a captured place."""

    path: str
    contents: list[Any]
    is_replayed: Callable[[], bool]
    """Whether each call makes it again. That is known once the whole function has returned."""


@contextlib.contextmanager
def refused(*functions: Any) -> Iterator[None]:
    """Refuse the changes that this block, which traces `functions`, makes to anything that was there before it."""
    trace = current()
    outside, refusal = trace.outside, functools.partial(_refusal, trace.transform, user_place())
    before, closed = _stores(outside), {id(proxy) for proxy in outside.containers if proxy.copied is None}
    count = len(outside.containers)
    roots = [(store.path, item) for store in before.values() for item in store.contents]
    roots += [(proxy.source.path, proxy.copied) for proxy in outside.containers]
    held = list(_reached(outside, [*roots, *(("self", function) for function in functions)]))
    watched = [(path, value, _contents(value)) for path, value in held]
    iterators = {id(value): path for path, value in held if isinstance(value, Iterator)}
    outer = trace.iterators
    trace.iterators = outer | {key: functools.partial(refusal, f"`{path}`") for key, path in iterators.items()}
    try:
        yield
    finally:
        trace.iterators = outer
    for number, proxy in enumerate(outside.containers):
        if proxy.copied is not None and (number >= count or id(proxy) in closed):
            watched.append((proxy.source.path, proxy.copied, proxy.opened))
    for path, value, contents in watched:
        if _differ(contents, _contents(value)):
            raise refusal(f"`{path}`")

    def settle(place: Hashable, path: str) -> None:
        if (last := _stores(outside).get(place)) is None or last.is_replayed():
            raise refusal(f"`{path}`")

    for place, store in _stores(outside).items():
        if _differ(before[place].contents if place in before else [], store.contents):
            trace.last_checks.insert(0, functools.partial(settle, place, store.path))


def _refusal(name: str, place: Place | None, what: str) -> Error:
    cause = (
        f"The function given to fs.{name} changes {what}, which is outside it. It is traced once, so that would happen "
        "once however often it runs, and a traced value that it stores there has escaped."
    )
    return make_error(cause, "keep what changes in the carry or the result, and store it afterwards.", place=place)


def _differ(a: list[Any], b: list[Any]) -> bool:
    return len(a) != len(b) or not all(map(operator.is_, a, b))


def _stores(outside: Outside) -> dict[Hashable, _Store]:
    script, found = outside.script, dict[Hashable, _Store]()

    def note(place: str, path: str, value: Any, is_passed: bool = False) -> None:
        found[place] = _Store(path, [value], lambda: is_passed or not only_counts(value, outside.read_at(place)))

    for captured in outside.objects.values():
        for name, value in captured.stores.items():
            source = captured.source
            note(script.attribute(source.expression, name), f"{source.path}.{name}", value, source.is_passed)
    for namespace in outside.namespaces.values():
        for name, value in namespace.stores().items():
            note(namespace.place(name), name, value)
    for cell, copy, first in outside.cells.values():
        for value in _contents(copy):
            if value is not first:
                note(f"{script.constant(cell)}.cell_contents", outside.cell_names[id(cell)], value)
    for proxy in outside.containers:
        source, is_copied = proxy.source, proxy.copied is not None
        for key, value in proxy.stored.items():
            place = f"{source.expression}[{script.constant(key)}]"
            note(place, f"{source.path}[{key!r}]", value, source.is_passed or is_copied)
        found[id(proxy)] = _Store(source.path, list(proxy.appended), functools.partial(_replays_appends, proxy))
    return found


def _replays_appends(proxy: containers.Proxy) -> bool:
    are_plain = all(trees.is_plain(in_example(item, sizes_only=True)) for item in proxy.appended)
    return proxy.copied is not None or proxy.is_read or proxy.source.eager or not are_plain


def _reached(outside: Outside, roots: list[tuple[str, Any]]) -> Iterator[tuple[str, Any]]:
    """What the trace itself has made, and can be reached from `roots`."""
    copies, seen = {id(copy) for _, copy, _ in outside.cells.values()}, set()
    while roots:
        path, value = roots.pop()
        known = outside.find(value)
        if id(value) in seen or trees.is_plain(value) or known and type(value) not in containers.COPYABLE:
            continue
        seen.add(id(value))
        if id(value) not in copies:
            yield path, value
        if type(value) is FunctionType:
            if type(value.__globals__) is Namespace:
                roots += zip(value.__code__.co_freevars, value.__closure__ or ())
                roots += [(path, value.__defaults__), (path, value.__kwdefaults__)]
        elif type(value) is MethodType:
            roots += [("self", value.__self__), (path, value.__func__)]
        elif type(value) is BuiltinMethodType:
            roots.append((path, value.__self__))
        elif isinstance(value, functools.partial):
            roots += [(path, part) for part in (value.func, value.args, value.keywords)]
        elif isinstance(value, Inlined):
            roots.append((path, value._function))
        else:
            roots += [(path, part) for part in _contents(value)]


def _contents(value: Any) -> list[Any]:
    if type(value) is CellType:
        with contextlib.suppress(ValueError):  # The variable is not bound.
            return [value.cell_contents]
    if isinstance(value, list | tuple | deque | set):
        return list(value)
    held = reach.contents(value)
    return [*held, *held.values()]

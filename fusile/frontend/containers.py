"""Stand-ins for the caller's lists, dicts, sets and deques."""

from __future__ import annotations

import operator
import os
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable
from types import MappingProxyType
from typing import TYPE_CHECKING, Any

from fusile.frontend import trees
from fusile.frontend.scalars import concrete

if TYPE_CHECKING:
    from fusile.frontend.outside import Outside, Source

COPYABLE = (list, OrderedDict, defaultdict, dict, deque, set)


def base_of(value: Any) -> type | None:
    """The built-in container whose behaviour `value` has, if any."""
    if type(value) is MappingProxyType or value is os.environ:
        return dict
    return next((base for base in COPYABLE if issubclass(type(value), base)), None)


class Proxy:
    """Guards only the items that are read, and notes the items that are stored and appended.

    Anything else needs `contents`: a real container of stand-ins, guarded in full, which is used from then on. So a
    list that the function only appends to, or a large dict that it looks up once, can change without a new trace.
    """

    __slots__ = ("appended", "base", "copied", "first", "is_read", "opened", "original", "outside", "source", "stored")
    __hash__: Any = None

    def __init__(self, outside: Outside, original: Any, source: Source) -> None:
        self.outside, self.original, self.source = outside, original, source
        self.base: Any = base_of(original)
        self.stored: dict[Any, Any] = {}
        self.appended: list[Any] = []
        self.is_read = False
        self.copied: Any = None
        self.first: list[Any] = []
        """What `copied` held before the function changed it."""
        self.opened: list[Any] = []
        """What it held when the function first saw it, with the stores that were made until then."""

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self.original)

    def _is_mapping(self) -> bool:
        return issubclass(self.base, dict)

    def _existing_key(self, key: Any) -> Any:
        """`key` in a guarded and canonical form if it finds an item of the original, and otherwise None."""
        if self.copied is not None or self.appended:
            return None
        if self._is_mapping():
            return key if key is not None and trees.is_plain(key) and key in self else None
        if self.base is not list or type(key) is not int:
            return None
        key += len(self) if key < 0 else 0
        return key if 0 <= key < len(self.original) else None

    def __getitem__(self, key: Any) -> Any:
        found = self._existing_key(concrete(key))
        if found is None:
            if self.base is dict and hasattr(self.original, "__missing__") and key not in self:
                return _missing(self, key)
            return contents(self)[key]
        if found in self.stored:
            return self.stored[found]
        self.is_read = True
        expression = f"{self.source.expression}[{self.outside.script.constant(found)}]"
        return self.outside.capture(self.original[found], self.source.part(expression, f"[{found!r}]"))

    def __setitem__(self, key: Any, value: Any) -> None:
        key = concrete(key)
        if self.copied is None and self._is_mapping() and trees.is_plain(key):
            self.stored[key] = value
        elif (found := self._existing_key(key)) is not None and found < len(self):
            self.stored[found] = value
        else:
            contents(self)[key] = value

    def __contains__(self, key: Any) -> bool:
        key = concrete(key)
        if self.copied is not None or self.base in (list, deque) or not trees.is_plain(key):
            return key in contents(self)
        if key in self.stored:
            return True
        relation, script = "in" if key in self.original else "not in", self.outside.script
        condition = f"{script.constant(key)} {relation} {self.source.expression}"
        script.require(condition, f"{key!r} is {relation} `{self.source.path}`")
        return relation == "in"

    def __bool__(self) -> bool:
        if self.copied is not None:
            return bool(self.copied)
        if self.stored or self.appended:
            return self.base is not deque or self.original.maxlen != 0
        self.is_read, truth = True, bool(self.original)
        condition = self.source.expression if truth else f"not {self.source.expression}"
        self.outside.script.require(condition, f"`{self.source.path}` is {'not ' * truth}empty")
        return truth

    def __len__(self) -> int:
        if self.copied is not None or self._is_mapping() and self.stored or self.base is deque and self.appended:
            return len(contents(self))
        self.is_read, count = True, len(self.original)
        assumption = f"`{self.source.path}` has {count} items"
        self.outside.script.require(f"len({self.source.expression}) == {count}", assumption, self.source.path)
        return count + len(self.appended)


def _missing(proxy: Proxy, key: Any) -> Any:
    from fusile.frontend import calls  # It is built on this module.

    return calls.call(type(proxy.original).__missing__, proxy, key)


def member(proxy: Proxy, name: str) -> Any:
    """An attribute that the built-in container defines."""
    if proxy.copied is None and name == "get" and proxy._is_mapping():
        return lambda key, default=None: proxy[key] if key in proxy else default
    if proxy.copied is None and proxy.base in (list, deque) and name in ("append", "extend"):
        return lambda item: getattr(proxy.appended if proxy.copied is None else proxy.copied, name)(item)
    return getattr(contents(proxy), name)


def contents(proxy: Proxy) -> Any:
    if proxy.copied is not None:
        return proxy.copied
    outside, original, source, base = proxy.outside, proxy.original, proxy.source, proxy.base
    arguments = {deque: lambda: ((), original.maxlen), defaultdict: lambda: (original.default_factory,)}
    copied = proxy.copied = base(*arguments.get(base, tuple)())
    outside.objects[id(copied)] = outside.objects[id(proxy)]
    if proxy._is_mapping() or base is set:
        keys = list(original)
        kept = outside.script.constant(keys)
        listed = f"list({source.expression})"
        are_text = all(type(key) is str for key in keys)
        condition = f"{listed} == {kept}" if are_text else outside.script.call(trees.same, listed, kept)
        outside.script.require(
            condition, f"`{source.path}` has the keys {trees.abridged(keys)}, in that order", source.path
        )
        for key in keys:
            if not isinstance(key, tuple) and not trees.is_plain(key):
                outside.root(key, f"a key of {source.path}")
        if base is set:
            copied.update(keys)
        else:
            suffixes = [f"[{key!r}]" for key in keys]
            values = outside.items(list(original.values()), f"{source.expression}.values()", suffixes, source)
            copied.update(zip(keys, values))
    else:
        suffixes = [f"[{n}]" for n in range(len(original))]
        copied.extend(outside.items(list(original), source.expression, suffixes, source))
    proxy.first = _flat(copied)
    for key, value in proxy.stored.items():
        copied[key] = value
    if proxy.appended:
        copied.extend(proxy.appended)
    proxy.opened = _flat(copied)
    return copied


def _flat(container: Any) -> list[Any]:
    return [*container, *container.values()] if isinstance(container, dict) else list(container)


def is_changed(proxy: Proxy) -> bool:
    """Whether the function has changed `proxy.copied`."""
    now = _flat(proxy.copied)
    return len(now) != len(proxy.first) or not all(map(operator.is_, now, proxy.first))


def refill(container: Any, items: list[Any]) -> None:
    """Replace a container's items. Those of a mapping are pairs."""
    container.clear()
    if isinstance(container, list | deque):
        container.extend(items)
    else:
        container.update(items if isinstance(container, set) else dict(items))


def opened(value: Any) -> Any:
    return contents(value) if type(value) is Proxy else value


def _forward(function: Callable[..., Any], reflected: bool = False) -> Callable[..., Any]:
    return lambda *operands: function(*map(opened, operands[::-1] if reflected else operands))


def _define_special_methods() -> None:
    for name in "add sub mul or and xor".split():
        function = getattr(operator, f"__{name}__")
        setattr(Proxy, f"__{name}__", _forward(function))
        setattr(Proxy, f"__r{name}__", _forward(function, reflected=True))
    for name in "eq ne lt le gt ge delitem".split():
        setattr(Proxy, f"__{name}__", _forward(getattr(operator, name)))
    for function in (iter, reversed, repr):
        setattr(Proxy, f"__{function.__name__}__", _forward(function))
    Proxy.__getattr__ = member  # type: ignore[attr-defined]


_define_special_methods()

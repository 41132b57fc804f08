"""Pytrees: leaves nested in tuples, lists, dicts, named tuples and dataclasses, inside a trace or outside one."""

from __future__ import annotations

import dataclasses
import enum
import functools
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from fusile.errors import Error
from fusile.frontend import attributes, containers, trees
from fusile.frontend.calls import call
from fusile.frontend.scalars import NUMBERS, Scalar
from fusile.frontend.trace import active, fail

IsLeaf = Callable[[Any], bool] | None

_MAPPINGS = (dict, OrderedDict, defaultdict)


@dataclass(frozen=True)
class SequenceKey:
    idx: int

    def __str__(self) -> str:
        return f"[{self.idx}]"


@dataclass(frozen=True)
class DictKey:
    key: Any

    def __str__(self) -> str:
        return f"[{self.key!r}]"


@dataclass(frozen=True)
class GetAttrKey:
    name: str

    def __str__(self) -> str:
        return f".{self.name}"


Path = tuple[Any, ...]


def spell(name: str, path: Path) -> str:
    return name + "".join(map(str, path))


class _Kind(enum.Enum):
    LEAF = enum.auto()
    STATIC = enum.auto()


class Structure:
    """A tree without its leaves. Two are equal whatever the order of a plain dict's keys."""

    __slots__ = ("_children", "_detail", "_keys", "_kind", "num_leaves")

    def __init__(self, kind: Any, keys: Path = (), children: tuple[Structure, ...] = (), detail: Any = None) -> None:
        self._kind, self._keys, self._children = kind, keys, children
        self._detail = detail
        """A static value; or a dict's own order of keys, and its default factory."""
        self.num_leaves: int = 1 if kind is _Kind.LEAF else sum(child.num_leaves for child in children)

    def unflatten(self, leaves: Iterable[Any]) -> Any:
        leaves = list(leaves)
        if len(leaves) != self.num_leaves:
            cause = f"The structure {self._spelled()} has {self.num_leaves} leaves, but {len(leaves)} are given."
            raise fail(cause, "give one value for each leaf.", ValueError)
        return self._build(iter(leaves))

    def flatten_up_to(self, tree: Any) -> list[Any]:
        """What `tree` has in the place of each leaf, which may be a whole subtree."""
        return list(matched(self, tree, "structure", "tree"))

    def __eq__(self, other: object) -> bool:
        return type(other) is Structure and difference(self, other) is None

    def __hash__(self) -> int:
        return hash((self._kind, self._keys, self._children))

    def __repr__(self) -> str:
        return f"Structure({self._spelled()})"

    def __reduce__(self) -> tuple[Any, ...]:
        return Structure, (self._kind, self._keys, self._children, self._detail)

    def _build(self, leaves: Iterator[Any]) -> Any:
        kind = self._kind
        if type(kind) is _Kind:
            return next(leaves) if kind is _Kind.LEAF else self._detail
        items = [child._build(leaves) for child in self._children]
        if kind is list:
            return items
        if issubclass(kind, tuple):
            return tuple.__new__(kind, items)
        if kind in _MAPPINGS:
            (order, *factory), found = self._detail, {key.key: item for key, item in zip(self._keys, items)}
            return kind(*factory, [(key, found[key]) for key in order])
        return trees.rebuild(kind, {key.name: item for key, item in zip(self._keys, items)})

    def _spelled(self) -> str:
        kind, parts = self._kind, [child._spelled() for child in self._children]
        if type(kind) is _Kind:
            return "*" if kind is _Kind.LEAF else trees.abridged(self._detail)
        if kind is list or kind is tuple:
            return f"[{', '.join(parts)}]" if kind is list else f"({', '.join(parts)}{',' * (len(parts) == 1)})"
        if kind in _MAPPINGS:
            return "{" + ", ".join(f"{key.key!r}: {part}" for key, part in zip(self._keys, parts)) + "}"
        return f"{kind.__name__}({', '.join(f'{key.name}={part}' for key, part in zip(self._keys, parts))})"

    def _described(self) -> str:
        """Its top level alone."""
        kind = self._kind
        if type(kind) is _Kind:
            return "a leaf" if kind is _Kind.LEAF else f"the constant {trees.abridged(self._detail)}"
        if kind is list or kind is tuple:
            return f"a {kind.__name__} of {len(self._keys)}"
        names = [key.key if kind in _MAPPINGS else key.name for key in self._keys]
        return f"a {kind.__name__} with the {'keys' if kind in _MAPPINGS else 'fields'} {names}"

    def _is_like(self, other: Structure) -> bool:
        """Whether the top levels agree."""
        if self._kind is not other._kind or self._keys != other._keys:
            return False
        a, b = self._detail, other._detail
        if self._kind is not _Kind.STATIC or a is b:
            return True
        return bool(a == b) if Scalar in (type(a), type(b)) else trees.same(a, b)


_LEAF = Structure(_Kind.LEAF)


def _node(value: Any) -> tuple[type, dict[Any, Any], Any] | None:
    """A container's type, its items by key in the order of the leaves, and the detail that rebuilds it."""
    kind = attributes.type_of(value) if type(value) is containers.Proxy else type(value)
    if kind is list or kind is tuple:
        return kind, {SequenceKey(n): item for n, item in enumerate(containers.opened(value))}, None
    if kind in _MAPPINGS:
        value = containers.opened(value)
        detail = (tuple(value), value.default_factory) if kind is defaultdict else (tuple(value),)
        return kind, {DictKey(key): value[key] for key in (value if kind is OrderedDict else _sorted(value))}, detail
    if issubclass(kind, tuple) and hasattr(kind, "_fields"):
        return kind, dict(zip(map(GetAttrKey, kind._fields), tuple.__iter__(value))), None
    if not hasattr(kind, "__dataclass_fields__"):
        return None
    trace = active()
    held = trace.outside.attributes(value) if trace and trace.outside.find(value) else trees.attributes_of(value)
    fields = [field.name for field in dataclasses.fields(kind) if field.name in held]
    # A cached property would go stale in a copy that has other leaves.
    others = [n for n in held.keys() - fields if not isinstance(getattr(kind, n, None), functools.cached_property)]
    return kind, {GetAttrKey(name): held[name] for name in fields + sorted(others)}, None


def _sorted(keys: Iterable[Any]) -> list[Any]:
    try:
        return sorted(keys)
    except TypeError:
        return sorted(keys, key=lambda key: (type(key).__name__, repr(key)))


def _is_static(value: Any, in_dataclass: bool) -> bool:
    if type(value) in NUMBERS or type(value) is Scalar:
        return in_dataclass
    return value is None or issubclass(type(value), str | bytes | np.dtype | enum.Enum) or callable(value)


def flatten(tree: Any, is_leaf: IsLeaf = None) -> tuple[list[tuple[Path, Any]], Structure]:
    """Each leaf with its path, and the structure."""
    leaves: list[tuple[Path, Any]] = []
    entered: set[int] = set()

    def visit(value: Any, path: Path, in_dataclass: bool) -> Structure:
        if not (is_leaf is not None and call(is_leaf, value)):
            if node := _node(value):
                if id(value) in entered:
                    raise fail(f"`{spell('tree', path)}` contains itself.", "break the cycle.", ValueError)
                kind, items, detail = node
                in_dataclass = in_dataclass or hasattr(kind, "__dataclass_fields__")
                entered.add(id(value))
                children = tuple([visit(item, (*path, key), in_dataclass) for key, item in items.items()])
                entered.remove(id(value))
                return Structure(kind, tuple(items), children, detail)
            if _is_static(value, in_dataclass):
                return Structure(_Kind.STATIC, detail=value)
        leaves.append((path, value))
        return _LEAF

    try:
        return leaves, visit(tree, (), False)
    except RecursionError:
        if active():
            raise  # The trace may only have left it too little of the stack.
        cause = f"The containers of a tree nest {len(entered)} deep or more, which is more than Python's stack holds."
        raise fail(cause, "flatten them, or raise the limit with sys.setrecursionlimit.", RecursionError) from None


def matched(structure: Structure, tree: Any, first: str, second: str, path: Path = ()) -> Iterator[Any]:
    """What `tree` has in the place of each leaf of `structure`. An error calls them `first` and `second`."""
    if structure._kind is _Kind.LEAF:
        yield tree
        return
    node = _node(tree)
    top = Structure(node[0], tuple(node[1])) if node else flatten(tree)[1]
    if structure._kind is _Kind.STATIC and not node and _is_static(tree, in_dataclass=True):
        top = Structure(_Kind.STATIC, detail=tree)
    if not structure._is_like(top):
        raise _mismatch(path, structure, top, first, second)
    for key, child in zip(structure._keys, structure._children):
        assert node is not None
        yield from matched(child, node[1][key], first, second, (*path, key))


def difference(a: Structure, b: Structure) -> tuple[Path, Structure, Structure] | None:
    """The first place where two structures differ, and what each has there."""
    if not a._is_like(b):
        return (), a, b
    for key, *children in zip(a._keys, a._children, b._children):
        if found := difference(*children):
            return (key, *found[0]), found[1], found[2]
    return None


def require_same(a: Structure, b: Structure, first: str, second: str, kind: type[Exception] = ValueError) -> None:
    """Raise an error that names the place where they differ, if they do. It calls them `first` and `second`."""
    if found := difference(a, b):
        raise _mismatch(*found, first, second, kind)


def _mismatch(
    path: Path, a: Structure, b: Structure, first: str, second: str, kind: type[Exception] = ValueError
) -> Error:
    fix = "give both the same containers, keys and constants."
    if any(side._kind is _Kind.STATIC and attributes.type_of(side._detail) in NUMBERS for side in (a, b)):
        fix = "a Python number in a dataclass is a constant. Make it a NumPy scalar if it is to change."
    cause = f"`{spell(first, path)}` is {a._described()}, but `{spell(second, path)}` is {b._described()}."
    return fail(f"The structures differ: {cause}", fix, kind)

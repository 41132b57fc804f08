"""What a call takes and gives, as data. A script says the same in Python, which an export cannot run."""

from __future__ import annotations

import operator
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any, NamedTuple

from fusile.dialects.sizes import Size
from fusile.dialects.types import DType, Shape, contiguous_strides
from fusile.frontend import calls, containers, trees
from fusile.frontend.arrays import Export
from fusile.frontend.arrays.convert import weak_type
from fusile.frontend.inputs import Input
from fusile.frontend.outside import Outside
from fusile.frontend.scalars import Scalar, in_example


class Memory(NamedTuple):
    """An array of the launch: its argument or its new result of this number."""

    is_argument: bool
    number: int


@dataclass(frozen=True)
class View:
    """An array. Its offset and strides are in bytes."""

    memory: Memory
    dtype: DType
    shape: Shape
    strides: Shape
    offset: Size = 0
    scalar_type: type | None = None
    """The class of NumPy's or Python's that Python gets it as, if it is a scalar."""


@dataclass(frozen=True)
class Number:
    """A Python number that the script computes."""

    variable: str
    python_type: type


@dataclass(frozen=True)
class Fixed:
    """The same object on every call."""

    value: Any


@dataclass(frozen=True)
class Found:
    """An object from outside the function, which the user calls `path`."""

    path: str


@dataclass(frozen=True)
class Foreign:
    """An object that has no other description."""

    kind: type


@dataclass(frozen=True)
class Node:
    """A container that the function has made. A record's keys are the names of its attributes."""

    kind: type
    items: Mapping[Any, Part]
    is_record: bool

    def step(self, key: Any) -> str:
        return f".{key}" if self.is_record else f"[{key!r}]"


Part = View | Number | Fixed | Found | Foreign | Node


@dataclass(frozen=True)
class Outline:
    result: Part
    stores: Mapping[str, Part]
    """What the call leaves at each path outside the function."""
    positional: list[str]
    keywords: list[str]
    constants: Mapping[str, Any]
    """By path, the parts of the arguments that the trace is good for alone."""
    lengths: Mapping[str, int]
    """By path, the number of items in each of their containers."""
    donated: frozenset[int]
    """Positions among the launch's arguments."""
    written: frozenset[int]
    """The positions of those that the function itself writes."""


def byte_strides(shape: Shape, dtype: DType) -> Shape:
    """Those of C order."""
    return tuple(stride * dtype.itemsize for stride in contiguous_strides(shape))


class Outliner:
    """Describes values that the script has rendered. It adds nothing to the trace."""

    def __init__(self, outside: Outside, arrays: Mapping[int, tuple[Export, Memory | None]]) -> None:
        self._outside, self._arrays = outside, arrays
        self._inputs = {id(array.tracer): array for array in outside.inputs.arrays}
        self._parts: dict[int, Part] = {}

    def outline(
        self, result: Any, stores: Mapping[str, Any], refills: Iterable[containers.Proxy], written: Iterable[Input]
    ) -> Outline:
        """`refills` are the containers whose items have changed."""
        outside = self._outside
        stored = {path: self._part(value) for path, value in stores.items()}
        for proxy in refills:
            stored |= self._changes(proxy)
        positions = (frozenset(array.position for array in arrays) for arrays in (outside.inputs.donated, written))
        return Outline(self._part(result), stored, *outside.call, outside.constants, outside.lengths, *positions)

    def _changes(self, proxy: containers.Proxy) -> dict[str, Part]:
        """The items that have been replaced, or else the whole container, if it has changed in any other way."""
        path, now, first = proxy.source.path, proxy.copied, proxy.first
        keys = list(now) if isinstance(now, dict) else []
        has_same_places = len(first) == len(keys) + len(now) and all(map(operator.is_, keys, first))
        if not isinstance(now, dict | list) or not has_same_places:
            return {path: Foreign(type(now))}
        items = zip(now.items() if isinstance(now, dict) else enumerate(now), first[len(keys) :])
        return {f"{path}[{key!r}]": self._part(item) for (key, item), old in items if item is not old}

    def _part(self, value: Any) -> Part:
        if type(value) is Scalar:
            return Number(value._variable or "", value.python_type)
        if type(value) is not tuple and trees.is_plain(value):
            return Fixed(value)
        if id(value) not in self._parts:
            self._parts[id(value)] = self._object(value)
        return self._parts[id(value)]

    def _object(self, value: Any) -> Part:
        known = self._outside.find(value)
        if known and id(value) not in self._arrays:
            if source := self._inputs.get(id(value)):
                strides = byte_strides(value.sizes, value.dtype) if source.staged else value.strides_in_bytes
                return View(Memory(True, source.position), value.dtype, value.sizes, strides)
            is_fixed = known.stand_in is known.original and not known.is_record
            path = known.source.path
            return Fixed(value) if is_fixed and path not in self._outside.constants else Found(path)
        if not known and not isinstance(value, tuple):
            value = calls.adopt(value)
        if id(value) not in self._arrays:
            return self._node(value)
        array, memory = self._arrays[id(value)]
        if memory is None:
            return Foreign(type(value))
        scalar_type = (value.is_strict and weak_type(value)) or (array.dtype.type if array.is_scalar else None)
        return View(memory, array.dtype, array.shape, array.strides, array.offset, scalar_type)

    def _node(self, value: Any) -> Part:
        kind = type(value)
        native = trees.native_base(kind)
        if native is tuple or kind is list:
            keys = getattr(kind, "_fields", None) or range(len(value))
            return Node(kind, dict(zip(keys, map(self._part, value))), hasattr(kind, "_fields"))
        if issubclass(native, dict):
            items = {in_example(key): item for key, item in dict.items(value)}
            if all(map(trees.is_plain, items)):
                return Node(kind, {key: self._part(item) for key, item in items.items()}, False)
        elif hasattr(kind, "__members__") or native is not object and callable(value):
            return Fixed(value)
        elif native is object or kind is SimpleNamespace:
            return Node(kind, {name: self._part(item) for name, item in trees.attributes_of(value).items()}, True)
        return Foreign(kind)

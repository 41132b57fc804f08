"""What a trace reads from outside the function, and stores there: arguments, globals, closures and their parts.

The user's code never touches such state while it is traced. It gets stand-ins: a tracer for an array, a `Scalar` for a
number, a copy or a proxy for a container. Each read leaves a guard in the script, and each store is held back, to be
replayed after every call.
"""

from __future__ import annotations

import argparse
import array
import contextlib
import dataclasses
import enum
import functools
import re
from collections import ChainMap, Counter, UserDict, UserList
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field
from decimal import Decimal
from fractions import Fraction
from pathlib import PurePath
from types import BuiltinMethodType, CellType, CodeType, MethodType, MethodWrapperType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np

from fusile.backends.triton import dlpack
from fusile.backends.triton.arrays import DeviceArray
from fusile.frontend import containers, trees
from fusile.frontend.arrays import Tracer, wrap_known
from fusile.frontend.history import History
from fusile.frontend.inputs import Inputs
from fusile.frontend.numpy import lookup
from fusile.frontend.places import is_library_class
from fusile.frontend.recompiles import Reads
from fusile.frontend.scalars import NUMBERS, Scalar, same_number
from fusile.frontend.spec import Spec
from fusile.frontend.trace import Trace, escaped, fail
from fusile.passes.target import Target

DELETED = object()
"""Stands in a store for `del`."""

_VALUES = (int, float, complex, str, bytes, frozenset, Fraction, Decimal, PurePath)
"""Immutable, and not known by their attributes alone. One of these, or of a subclass, is compared by value."""

_LIBRARY_RECORDS = (SimpleNamespace, argparse.Namespace, UserDict, UserList, ChainMap)
_DICT_VIEWS: Any = type({}.keys()), type({}.values()), type({}.items())

_MANY_CONSTANTS = 32
"""A container of more plain values than this is data. It is guarded as a whole, and its numbers are constants."""


class Role(enum.Enum):
    """How a value reached the function, which decides whether a number in it is a constant."""

    ARGUMENT = enum.auto()
    """Numbers are run-time values."""
    CAPTURED = enum.auto()
    """Floats are run-time values. Integers tend to be sizes and axes, so are constants until they change."""
    SETTING = enum.auto()
    """A default, or a field of a dataclass argument: any number is a constant until it is seen to change."""
    STATIC = enum.auto()
    """Numbers and arrays are constants."""


@dataclass(frozen=True)
class Source:
    """Where a value is found on each call."""

    expression: str
    path: str
    """What the user calls it."""
    role: Role = Role.CAPTURED
    axes: Mapping[int, str] = field(default_factory=dict)
    eager: bool = False
    """Whether it is part of an argument's pytree, all of whose leaves are inputs, used or not."""
    is_passed: bool = False
    """Whether it is reached through an argument or through `self`."""

    def part(self, expression: str, suffix: str) -> Source:
        return Source(expression, self.path + suffix, self.role, self.axes, self.eager, self.is_passed)


@dataclass(eq=False)
class Captured:
    """An object with an identity, and what the user's code sees in its place."""

    original: Any
    source: Source
    stand_in: Any
    is_record: bool = False
    """Whether it is an instance that is known by its type and attributes, so that another can take its place."""
    stores: dict[str, Any] = field(default_factory=dict)
    """The attributes that the trace has assigned."""


class Outside:
    def __init__(self, trace: Trace, history: History, target: Target, accepts_specs: bool) -> None:
        self.trace, self.script, self.history = trace, trace.script, history
        self.inputs, self.reads = Inputs(trace, history, target), Reads(trace.script)
        self.objects: dict[int, Captured] = {}
        """By the id of the original, and of the stand-in."""
        self.composites: dict[int, Source] = {}
        """Where each partial or bound method came from, by its stand-in, which `_values` keeps alive."""
        self.containers: list[containers.Proxy] = []
        self.cells: dict[int, tuple[CellType, CellType, Any]] = {}
        """By the id of a closure's cell: that cell, its private copy, and what the copy held at first."""
        self.cell_names: dict[int, str] = {}
        self.namespaces: dict[int, Any] = {}
        """By the id of a module's globals: their private counterpart."""
        self.functions: dict[Any, Any] = {}
        """The private copy of each function."""
        self.local_classes: set[type] = set()
        self.adopted: dict[int, tuple[np.ndarray, Tracer]] = {}
        """By id, the arrays that NumPy itself has made during the trace."""
        self.seeded: dict[int, tuple[object, object]] = {}
        """By id, the random generators that the trace has made from seeds, each with the body that made it."""
        self.duplicated: set[int] = set()
        """The ids of what was reached twice and got two stand-ins, so that the program also fits two objects."""
        self.call: tuple[list[str], list[str]] = [], []
        """The names of the arguments that are passed by position, and by keyword."""
        self.constants: dict[str, Any] = {}
        """By path, the parts of arguments that are guarded to stay as they are."""
        self.lengths: dict[str, int] = {}
        """By path, the number of items in each container of the arguments."""
        self.has_varying_numbers = self.has_numpy_scalars = False
        self.has_open_count = False
        """Whether a `fori_loop` has become a while loop, which a NumPy scalar read as a number might avoid."""
        self._accepts_specs = accepts_specs
        self._values: dict[str, Any] = {}
        self._numbers: dict[str, Hashable] = {}
        """By variable, the history's subject for each number that is a constant until it changes."""
        self._paths: Counter[str] = Counter()

    def release(self) -> None:
        """Let go of the caller's objects now. A finished trace is a cycle, which waits for the garbage collector."""
        held: Any
        for held in (self.objects, self.containers, self.cells, self.namespaces, self.functions, self._values):
            held.clear()
        self.inputs.arrays.clear()
        self.inputs.captured.clear()

    def find(self, value: object) -> Captured | None:
        return self.objects.get(id(value))

    def root(self, value: Any, path: str, role: Role = Role.CAPTURED) -> Any:
        """Capture an object that needs no guard to be found again."""
        return self.capture(value, Source(self.script.constant(value), path, role))

    def callee(self, function: Any, name: str) -> Any:
        """Capture the jitted function. What is bound to it, as `self` is, counts as passed."""
        return self.capture(function, Source(self.script.constant(function), name, is_passed=True))

    def read_at(self, expression: str) -> Any:
        """The stand-in that the trace has read from `expression`, if it has."""
        return self._values.get(self.script.variable_of(expression) or "")

    def starts_to_vary(self, expression: str, value: Any) -> bool:
        """Note that `value` is stored at `expression`. True if a new trace would take the constant there to vary."""
        subject = self._numbers.get(self.script.variable_of(expression) or "")
        if subject is None or type(value) is not type(self.read_at(expression)):
            return False
        return self.history.varies(subject, repr(value), 2)

    def capture(self, value: Any, source: Source, reader: CodeType | None = None) -> Any:
        """The stand-in for `value`, guarded so that on a later call `source` holds something that it fits as well."""
        variable = self.script.let(source.expression)
        if variable not in self._values:
            self.reads.note(variable, source.path, value, source.role is Role.STATIC, reader)
            self._values[variable] = self._stand_in(value, source.part(variable, ""))
        return self._values[variable]

    def _stand_in(self, value: Any, source: Source) -> Any:
        kind = type(value)
        if kind is Tracer or kind is Scalar or kind is containers.Proxy:
            raise escaped()
        if kind in NUMBERS or isinstance(value, np.number | np.bool_) or trees.is_bfloat16(value):
            return self._number(value, source)
        if trees.is_plain(value) and not isinstance(value, tuple):
            return self.constant(value, source)
        if isinstance(value, tuple):
            return self._tuple(value, source)
        if kind is MethodType or kind is slice or isinstance(value, functools.partial) or _is_method_of_data(value):
            stand_in = self._composite(value, source)
            self.composites[id(stand_in)] = source
            return stand_in
        if issubclass(kind, _DICT_VIEWS):
            self.require_type(value, source)
            mapping = self.capture(value.mapping, source.part(f"{source.expression}.mapping", ""))
            return getattr(mapping, kind.__name__.rpartition("_")[2])()
        if kind is Spec and source.eager:
            if not self._accepts_specs:
                raise fail("A Spec has no values to compute with.", "pass it to .compile() instead.", TypeError)
            return self.inputs.add(value, source.expression, self._unique(source.path), source.axes)
        if known := self.find(value):
            if self.history.merges or known.stand_in is value:
                assumption = f"`{source.path}` is `{known.source.path}`"
                if source.expression != known.source.expression:
                    self.script.require(f"{source.expression} is {known.source.expression}", assumption)
                    # An object's own method leads back to it, but gives the caller no other way to reach it.
                    # A jitted method is a partial, which holds the object as its first argument.
                    steps = source.path.rsplit(".", 2)[::2]
                    if steps not in ([known.source.path, "__self__"], [known.source.path, "args[0]"]):
                        self.inputs.kept.add(known.source.path)
                return known.stand_in
            self.duplicated.add(id(value))
        if isinstance(value, np.ndarray | DeviceArray):
            return self._array(value, source)
        if containers.base_of(value):
            return self._container(value, source)
        return self._object(value, source)

    def register(self, original: Any, source: Source, stand_in: Any) -> Any:
        captured = self.objects[id(stand_in)] = Captured(original, source, stand_in)
        self.objects.setdefault(id(original), captured)
        return stand_in

    def require_type(self, value: Any, source: Source) -> None:
        condition = f"type({source.expression}) is {self.script.constant(type(value))}"
        self.script.require(condition, f"`{source.path}` is of type {type(value).__name__}", kind=TypeError)

    def require_identity(self, value: Any, source: Source) -> None:
        constant = self.script.constant(value)
        if source.expression != constant:
            relation = "==" if type(value) in (BuiltinMethodType, MethodWrapperType) else "is"
            self._require_value(f"{source.expression} {relation} {constant}", "the same object", source)
            if source.eager:
                self.constants[source.path] = value

    def require_unchanged(self, value: Any) -> None:
        """Guard the numbers and arrays of a captured library object, such as a `Polynomial`, whose method has run."""
        if (known := self.find(value)) and not known.is_record and not isinstance(value, type | ModuleType):
            for name, item in trees.attributes_of(value).items():
                if trees.is_plain(item) or type(item) is np.ndarray and not item.dtype.hasobject:
                    variable = self.script.let(self.script.attribute(known.source.expression, name))
                    self.constant(item, known.source.part(variable, f".{name}"))

    def constant(self, value: Any, source: Source) -> Any:
        """Guard that `source` holds an equal value of the same type."""
        variable, kept = source.expression, self.script.constant(frozen := trees.frozen(value))
        if source.is_passed:
            self.constants[source.path] = frozen
        if type(value) is float:
            condition = f"{variable} is {kept} or type({variable}) is float and {same_number(variable, value)}"
        elif type(value) in (int, str):
            condition = f"type({variable}) is {type(value).__name__} and {variable} == {kept}"
        elif value is None or type(value) is bool:
            condition = f"{variable} is {kept}"
        else:
            condition = f"{variable} is {kept} or {self.script.call(trees.same, variable, kept)}"
        self._require_value(condition, trees.abridged(value), source)
        return value

    def _require_value(self, condition: str, description: str, source: Source) -> None:
        subject = None if source.role is Role.STATIC else source.path
        self.script.require(condition, f"`{source.path}` is {description}", subject)

    def _unique(self, path: str) -> str:
        """Two helpers may each have a global of one name, and their histories must not mix."""
        self._paths[path] += 1
        return path if self._paths[path] == 1 else f"{path} ({self._paths[path]})"

    def _number(self, value: Any, source: Source) -> Any:
        is_integral = isinstance(value, int | np.integer | np.bool_)
        path = self._unique(source.path)
        if source.role is Role.STATIC:
            return self.constant(value, source)
        if source.role is Role.SETTING or source.role is Role.CAPTURED and is_integral:
            if not self.history.varies(subject := (path, type(value).__name__), repr(value), 2):
                self._numbers[source.expression] = subject
                return self.constant(value, source)
            self.has_varying_numbers = True
        self.script.leaves[source.expression] = type(value)
        if type(value) in NUMBERS:
            self.require_type(value, source)
            return Scalar(value, source.expression)
        if (is_integral or source.role is not Role.ARGUMENT) and (convert := lookup(type(value))):
            if self.history.reads_numpy_scalars:
                self.require_type(value, source)
                return convert(Scalar(value.item(), self.script.let(f"{source.expression}.item()")))
            self.has_numpy_scalars = True
        return self.inputs.add(value, source.expression, path, {})

    def _array(self, value: np.ndarray | DeviceArray, source: Source) -> Tracer:
        if source.role is Role.STATIC:
            if isinstance(value, DeviceArray):
                cause = f"`{source.path}` is static, so each call compares its values, but they are on a GPU."
                raise fail(cause, "pass a NumPy array for it, or take it out of static=.", TypeError)
            tracer = wrap_known(self.constant(value, source))
            tracer.writeable = False
            return tracer
        tracer = self.inputs.add(value, source.expression, self._unique(source.path), source.axes)
        if not source.eager:
            self.inputs.captured.append(self.inputs.arrays[-1])
        return self.register(value, source, tracer)

    def items(self, values: list[Any], expression: str, suffixes: list[str], source: Source) -> list[Any]:
        """Stand-ins for all the items of a container, which `expression` iterates over."""
        if len(values) > _MANY_CONSTANTS and all(map(trees.is_plain, values)):
            return self.constant(values, source.part(self.script.let(f"list({expression})"), ""))
        self.script.require(f"len({source.expression}) == {len(values)}", f"`{source.path}` has {len(values)} items")
        if source.is_passed:
            self.lengths[source.path] = len(values)
        parts = map(source.part, self.script.unpack(expression, len(values)), suffixes)
        return [self.capture(value, part) for value, part in zip(values, parts)]

    def _tuple(self, value: tuple[Any, ...], source: Source) -> Any:
        if type(value) is not tuple and not hasattr(value, "_fields") and is_library_class(type(value)):
            return self.constant(value, source)
        self.require_type(value, source)
        suffixes = [f".{name}" for name in getattr(value, "_fields", ())] or [f"[{n}]" for n in range(len(value))]
        return tuple.__new__(type(value), self.items(list(value), source.expression, suffixes, source))

    def _composite(self, value: Any, source: Source) -> Any:
        """An object that is made anew each time, such as a bound method, and so has no identity to guard."""
        self.require_type(value, source)

        def part(name: str) -> Any:
            return self.capture(getattr(value, name), source.part(f"{source.expression}.{name}", f".{name}"))

        if type(value) is slice:
            return slice(part("start"), part("stop"), part("step"))
        if type(value) is MethodType:
            return MethodType(part("__func__"), part("__self__"))
        if _is_method_of_data(value):
            return getattr(part("__self__"), part("__name__"))
        return type(value)(part("func"), *part("args"), **part("keywords"))

    def _container(self, value: Any, source: Source) -> Any:
        self.require_type(value, source)
        proxy = self.register(value, source, containers.Proxy(self, value, source))
        self.containers.append(proxy)
        if source.eager and type(value) in containers.COPYABLE:
            self.objects[id(proxy)].stand_in = containers.contents(proxy)
        return self.objects[id(proxy)].stand_in

    def _object(self, value: Any, source: Source) -> Any:
        kind = type(value)
        if getattr(kind, "_is_immutable_throughout", False):
            # An imported graph has thousands of parts, and one guard serves for all. Its arrays are constants.
            self.require_identity(value, source)
            return value
        exports_memory = any(hasattr(kind, name) for name in ("__array__", "__array_interface__", "__dlpack__"))
        if exports_memory or kind in (bytearray, memoryview, array.array):
            cause = f"`{source.path}` is a {kind.__name__}, whose contents a compiled function cannot follow."
            converter = "fs.to_device, which shares its memory," if dlpack.gpu_of(value) else "np.asarray"
            raise fail(cause, f"convert it with {converter} outside the function.", TypeError)
        is_record = issubclass(kind, _LIBRARY_RECORDS) or not is_library_class(kind)
        is_value = isinstance(value, _VALUES) and not isinstance(value, enum.Enum)
        if is_value:
            self.constant(value, source)
        if not is_record or isinstance(value, type | ModuleType | enum.Enum):
            if not is_value:
                self.require_identity(value, source)
            return self.register(value, Source(self.script.constant(value), source.path), value)
        self.require_type(value, source)
        whole = Source(source.expression, source.path, is_passed=source.is_passed)
        self.objects[id(value)] = Captured(value, whole, value, is_record=True)
        if source.eager and dataclasses.is_dataclass(value):
            fields = dataclasses.replace(source, role=Role.STATIC if source.role is Role.STATIC else Role.SETTING)
            for name in trees.attributes_of(value):
                self.attribute(value, name, fields)
        return value

    def attribute(self, owner: Any, name: str, source: Source | None = None) -> Any:
        """Read an attribute of a captured object."""
        captured = self.objects[id(owner)]
        original, source = captured.original, source or captured.source
        if holder := self._holder(captured, name):
            if holder.stores[name] is DELETED:
                raise AttributeError(f"{type(original).__name__!r} object has no attribute {name!r}")
            return holder.stores[name]
        try:
            value = getattr(original, name)
        except AttributeError:
            condition = f"not hasattr({source.expression}, {self.script.constant(name)})"
            self.script.require(condition, f"`{source.path}` has no attribute {name}")
            raise
        return self.capture(value, source.part(self.script.attribute(source.expression, name), f".{name}"))

    def _holder(self, captured: Captured, name: str) -> Captured | None:
        """The object itself, or the class that it inherits `name` from, if the trace has assigned `name` there."""
        original = captured.original
        for owner in (original, *(original if isinstance(original, type) else type(original)).__mro__):
            if (known := self.find(owner)) and name in known.stores:
                return known
            if name in getattr(owner, "__dict__", ()):
                break
        return None

    def attributes(self, owner: Any) -> dict[str, Any]:
        """All the attributes of a captured instance, as the trace has left them."""
        captured = self.objects[id(owner)]
        names = list(trees.attributes_of(captured.original))
        expression = captured.source.expression
        has_slots = trees.slots_of(type(captured.original))
        is_plain = not has_slots and type(getattr(captured.original, "__dict__", None)) is dict
        listed = f"[*{expression}.__dict__]" if is_plain else f"[*{self.script.call(trees.attributes_of, expression)}]"
        assumption = f"`{captured.source.path}` has the same attributes"
        self.script.require(f"{listed} == {self.script.names(names)}", assumption)
        present = {**dict.fromkeys(names), **captured.stores}
        return {name: self.attribute(owner, name) for name, stored in present.items() if stored is not DELETED}

    def cell(self, cell: CellType, name: str, reader: CodeType) -> CellType:
        """The private copy of a closure's cell, which all the functions that share the cell share."""
        if id(cell) not in self.cells:
            copy, first = CellType(), DELETED
            with contextlib.suppress(ValueError):  # The variable is not bound yet.
                first = cell.cell_contents
            if first is not DELETED:
                first = self.capture(first, Source(f"{self.script.constant(cell)}.cell_contents", name), reader)
                copy.cell_contents = first
            self.cells[id(cell)], self.cell_names[id(cell)] = (cell, copy, first), name
        return self.cells[id(cell)][1]

    def identical(self, a: Captured, b: Captured) -> bool:
        answer = a.original is b.original
        # The type of each is guarded already, except that one kind of array may stand for another.
        kinds = type(a.original), type(b.original)
        if a is not b and (kinds[0] is kinds[1] or type(a.stand_in) is type(b.stand_in) is Tracer):
            relation = "is" if answer else "is not"
            condition = f"{a.source.expression} {relation} {b.source.expression}"
            self.script.require(condition, f"`{a.source.path}` {relation} `{b.source.path}`")
        return answer


def _is_method_of_data(value: Any) -> bool:
    """Whether it is a method such as `weights.dot` or `settings.get`, which must work on its owner's stand-in."""
    if not issubclass(type(value), BuiltinMethodType | MethodWrapperType):
        return False
    return isinstance(value.__self__, np.ndarray | re.Pattern) or type(value.__self__) in containers.COPYABLE

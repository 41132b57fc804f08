"""Making Python's operators run the user's special methods rewritten.

The interpreter calls `__add__`, `__iter__` and their kin by itself, out of the hooks' sight. So an object that has such
methods is handed to the instruction inside a forwarder, whose methods of the same names call through the hooks.
"""

from __future__ import annotations

import io
import weakref
from collections.abc import Callable, Collection, Hashable, Iterator
from types import FunctionType
from typing import Any

from fusile.frontend import attributes, calls, containers
from fusile.frontend.arrays import Tracer
from fusile.frontend.places import is_library_module
from fusile.frontend.private import is_users
from fusile.frontend.scalars import Scalar
from fusile.frontend.trace import active, fail

_BINARY = "add sub mul matmul truediv floordiv mod divmod pow lshift rshift and or xor".split()
_OTHERS = """eq ne lt le gt ge hash neg pos abs invert bool int float index round len iter next reversed contains
    getitem setitem delitem enter exit repr str format""".split()
_SPECIAL = [f"__{name}__" for name in [*_OTHERS, *(side + name for name in _BINARY for side in ("", "r", "i"))]]
_SPECIAL.append("keys")  # `dict(x)` and `**x` call it.

_PLAIN = frozenset({Tracer, Scalar, bool, int, float, str, tuple, list, dict, range, type(None)})
_HOLD_ARRAYS = ("scipy.", "numpy.polynomial.")
"""The operators of their objects, such as a sparse matrix, compute at once from arrays that may be edited later."""


class Forwarder:
    def __init__(self, target: Any) -> None:
        self.target = target


_FORWARDERS: weakref.WeakKeyDictionary[type, type[Forwarder] | None] = weakref.WeakKeyDictionary()


def container(value: Any) -> Any:
    """What to index, or to test for truth or membership, in place of `value`."""
    trace = active()
    if type(value) in _PLAIN or trace is None:
        return value
    if type(value) is containers.Proxy and is_library_module(value.__class__.__module__):
        return value
    if refusal := trace.iterators.get(id(value)):
        raise refusal()
    kind = value.__class__ if type(value) is containers.Proxy else type(value)
    if (known := trace.outside.find(value)) and isinstance(value, Iterator) and not isinstance(value, io.IOBase):
        cause = f"`{known.source.path}` is an iterator, and would be advanced only once, when the function is traced."
        raise fail(cause, "take its items outside the function, and pass them in.")
    is_opaque = known and known.stand_in is known.original and not known.is_record
    if known and is_opaque and isinstance(value, Collection) and not isinstance(value, Hashable):
        cause = f"`{known.source.path}` is a {kind.__name__}, whose items a compiled function cannot follow."
        raise fail(cause, "convert it with dict() or list() outside the function.")
    if is_opaque and kind.__module__.startswith(_HOLD_ARRAYS):
        trace.outside.require_unchanged(value)
    if kind not in _FORWARDERS:
        _FORWARDERS[kind] = _forwarder_class(kind)
    forwarder = _FORWARDERS[kind]
    return forwarder(value) if forwarder else value


def operand(value: Any) -> Any:
    """What to give any other operator in place of `value`."""
    return value if type(value) in _PLAIN else containers.opened(container(value))


def listed(value: Any) -> Any:
    """What to give NumPy in place of `value`, which may be a sequence whose items the user's methods fetch."""
    kind = type(value)
    if kind not in _PLAIN and is_users(attributes.find_member(kind.__mro__, "__getitem__")):
        if hasattr(kind, "__len__") and not hasattr(kind, "keys") and not issubclass(kind, tuple | str):
            return list(operand(value))
    return containers.opened(value)


def unwrapped(value: Any) -> Any:
    return value.target if issubclass(type(value), Forwarder) else value


def _forwarder_class(kind: type) -> type[Forwarder] | None:
    members = {name: attributes.find_member(kind.__mro__, name) for name in _SPECIAL}
    # `np.r_`, `np.mgrid` and their kin make arrays when they are indexed.
    makes_arrays = kind.__module__.startswith("numpy") and type(members["__getitem__"]) is FunctionType
    if not makes_arrays and not any(map(is_users, members.values())):
        return None
    methods: dict[str, Any] = {name: _forward(name) for name, member in members.items() if callable(member)}
    if hasattr(kind, "__array_ufunc__"):
        methods["__array_ufunc__"] = None  # An array on the left must leave the operation to this object.
    return type(kind.__name__, (Forwarder,), methods)


def _forward(name: str) -> Callable[..., Any]:
    def method(self: Forwarder, *arguments: Any) -> Any:
        target, kind = self.target, attributes.type_of(self.target)
        if type(attributes.find_member(kind.__mro__, name)) is FunctionType:
            result = calls.call(attributes.load_attribute(kind, name), target, *map(unwrapped, arguments))
        elif type(target) is containers.Proxy:
            result = containers.member(target, name)(*map(unwrapped, arguments))
        else:
            result = getattr(target, name)(*map(unwrapped, arguments))
        if name in ("__iter__", "__reversed__", "keys"):
            return container(result)
        return bool(result) if name == "__bool__" and type(result) is Scalar else result

    return method

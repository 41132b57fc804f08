"""Attribute access in rewritten code. It follows Python's rules, but runs the user's descriptors rewritten too."""

from __future__ import annotations

import functools
from collections.abc import Iterable
from types import FunctionType, MappingProxyType, ModuleType
from typing import Any

import numpy as np

from fusile.frontend import calls, containers, trees
from fusile.frontend.arrays import Tracer
from fusile.frontend.arrays.convert import weak_type
from fusile.frontend.numpy.masks.selection import Selection
from fusile.frontend.outside import DELETED, Outside
from fusile.frontend.places import is_library_class, is_library_module
from fusile.frontend.private import is_users, namespace
from fusile.frontend.scalars import Scalar
from fusile.frontend.trace import active, fail

_STATELESS = frozenset({Tracer, Selection, list, dict, tuple, str, int, float, slice, np.ufunc})
_ABSENT = object()


def find_member(classes: Iterable[type], name: str) -> Any:
    return next((vars(owner)[name] for owner in classes if name in vars(owner)), _ABSENT)


def type_of(value: Any) -> type:
    """`type(value)`, as it is when the function is not traced."""
    if number := weak_type(value):
        return value.inspected_type() if type(value) is Scalar and active() else number
    if issubclass(type(value), Tracer) or type(value) is containers.Proxy:
        return value.__class__
    known = (trace := active()) and trace.outside.find(value)
    return type(known.original if known else value)


def load_attribute(owner: Any, name: str) -> Any:
    trace = active()
    if trace is None or type(owner) in _STATELESS:
        return getattr(owner, name)
    outside = trace.outside
    if name == "__class__":
        return type_of(owner)
    if isinstance(owner, ModuleType):
        return _load_from_module(outside, owner, name)
    if isinstance(owner, type):
        return _load_from_class(outside, owner, name)
    if type(owner) is super:
        return _load_inherited(outside, owner, name)
    kind = type_of(owner)
    if is_users(custom := find_member(kind.__mro__, "__getattribute__")):
        return calls.call(custom, owner, name)
    try:
        return load_plainly(owner, name)
    except AttributeError:
        if not is_users(fallback := find_member(kind.__mro__, "__getattr__")):
            raise
    return calls.call(fallback, owner, name)


def load_plainly(owner: Any, name: str) -> Any:
    """`object.__getattribute__`."""
    outside, kind = calls.outside(), type_of(owner)
    member = find_member(kind.__mro__, name)
    if isinstance(member, property) and is_users(member.fget):
        _load_from_class(outside, kind, name)
        return calls.call(member.fget, owner)
    if is_users(getter := find_member(type(member).__mro__, "__get__")):
        if hasattr(member, "__set__") or name not in getattr(owner, "__dict__", ()):
            return calls.call(getter, _descriptor(outside, member, name), owner, kind)
    if type(owner) is containers.Proxy and member is not _ABSENT and member is find_member(owner.base.__mro__, name):
        return containers.member(owner, name)
    if outside.find(owner) and type(owner) not in containers.COPYABLE:
        return MappingProxyType(outside.attributes(owner)) if name == "__dict__" else outside.attribute(owner, name)
    if is_library_class(kind):
        return calls.adopt(getattr(owner, name))
    if member is not _ABSENT and name not in getattr(owner, "__dict__", ()):
        if isinstance(member, functools.cached_property):
            return vars(owner).setdefault(name, calls.call(member.func, owner))
        if not hasattr(type(member), "__get__"):
            return _load_from_class(outside, kind, name)
        if type(member) is FunctionType:
            _load_from_class(outside, kind, name)
    has_fallback = is_users(find_member(kind.__mro__, "__getattr__"))
    return calls.adopt(object.__getattribute__(owner, name) if has_fallback else getattr(owner, name))


def _descriptor(outside: Outside, member: Any, name: str) -> Any:
    return member if type(member) in outside.local_classes else outside.root(member, name)


def _load_from_module(outside: Outside, module: ModuleType, name: str) -> Any:
    if is_library_module(module.__name__):
        value = getattr(module, name)
        if callable(value) or isinstance(value, ModuleType) or trees.is_plain(value):
            return value
    private = namespace(outside, vars(module))
    if name in vars(module) or name in private.stores():
        return private[name]
    return outside.attribute(outside.root(module, module.__name__), name)


def _load_from_class(outside: Outside, kind: type, name: str) -> Any:
    if kind in outside.local_classes:
        owner = next((owner for owner in kind.__mro__ if name in vars(owner)), kind)
        inherits_data = owner not in outside.local_classes and not hasattr(vars(owner)[name], "__get__")
        return _load_from_class(outside, owner, name) if inherits_data else getattr(kind, name)
    if is_library_class(kind):
        return getattr(kind, name)
    return outside.attribute(outside.root(kind, kind.__name__), name)


def _load_inherited(outside: Outside, parent: Any, name: str) -> Any:
    order = parent.__self_class__.__mro__
    owner = next((kind for kind in order[order.index(parent.__thisclass__) + 1 :] if name in vars(kind)), None)
    if owner is None:
        return getattr(parent, name)
    member = vars(owner)[name]
    if type(parent.__self__) is containers.Proxy and owner in parent.__self__.base.__mro__:
        return containers.member(parent.__self__, name)
    if not hasattr(type(member), "__get__"):
        return _load_from_class(outside, owner, name)
    if isinstance(member, property | FunctionType):
        _load_from_class(outside, owner, name)
    return calls.call(member.fget, parent.__self__) if isinstance(member, property) else getattr(parent, name)


def assign_attribute(value: Any, owner: Any, name: str) -> None:
    """`owner.name = value`, or `del owner.name` if the value is `DELETED`."""
    special, values = ("__delattr__", ()) if value is DELETED else ("__setattr__", (value,))
    if active() is None or type(owner) in _STATELESS:
        (delattr if value is DELETED else setattr)(owner, name, *values)
    elif is_users(custom := find_member(type_of(owner).__mro__, special)):
        calls.call(custom, owner, name, *values)
    elif type(owner) is containers.Proxy and custom is dict.__setitem__:
        owner[name] = value
    else:
        assign_plainly(owner, name, value)


def delete_attribute(owner: Any, name: str) -> None:
    assign_attribute(DELETED, owner, name)


def assign_plainly(owner: Any, name: str, value: Any = DELETED) -> None:
    """`object.__setattr__`, or `object.__delattr__`."""
    outside, kind = calls.outside(), type_of(owner)
    member, values = find_member(kind.__mro__, name), () if value is DELETED else (value,)
    if isinstance(member, property):
        accessor = member.fset if values else member.fdel
    else:
        accessor = find_member(type(member).__mro__, "__set__" if values else "__delete__")
        accessor = functools.partial(accessor, _descriptor(outside, member, name)) if is_users(accessor) else None
    if isinstance(owner, type) and owner not in outside.local_classes:
        outside.root(owner, owner.__name__)
    if accessor:
        calls.call(accessor, owner, *values)
    elif isinstance(owner, ModuleType):
        if not values:
            raise fail("A compiled function cannot delete a module's attribute.", "assign None to it instead.")
        namespace(outside, vars(owner))[name] = value
    elif (known := outside.find(owner)) and not isinstance(member, property):
        if not hasattr(known.original, "__dict__") and member is _ABSENT:
            raise fail(f"{kind.__name__!r} object has no attribute {name!r}", "add it to __slots__.", AttributeError)
        known.stores[name] = value
    else:
        native: Any = trees.native_base(type(owner))
        (native.__setattr__ if values else native.__delattr__)(owner, name, *values)

"""Plain values, and the objects that hold others."""

from __future__ import annotations

import operator
import reprlib
import weakref
from decimal import Decimal
from types import MemberDescriptorType
from typing import Any

import ml_dtypes
import numpy as np

_ATOMS = frozenset({type(None), bool, int, float, complex, str, bytes, range, type(...), type(NotImplemented)})

_SLOTS: dict[int, tuple[str, ...]] = {}
"""By the id of a class, so that it can be freed, and its metaclass is never asked for a hash."""

abridged = reprlib.repr


def is_bfloat16(value: object) -> bool:
    return type(value) is ml_dtypes.bfloat16


def is_plain(value: Any) -> bool:
    """Whether `value` is immutable throughout, and has no identity that matters."""
    kind = type(value)
    if kind is tuple or kind is frozenset:
        return all(map(is_plain, value))
    return kind in _ATOMS or issubclass(kind, np.dtype | np.generic) and kind is not np.void


def frozen(value: Any) -> Any:
    """`value`, safe from later edits, to compare with by `same`."""
    return value.copy() if type(value) is list or isinstance(value, np.ndarray) else value


def same(a: Any, b: Any) -> bool:
    """Equality that tells apart 1, 1.0 and True, and the two zeros, and holds between NaNs."""
    if type(a) is not type(b):
        return False
    if isinstance(a, list | tuple):
        return len(a) == len(b) and (all(map(operator.is_, a, b)) or all(map(same, a, b)))
    if isinstance(a, np.ndarray | np.generic):
        return (a.dtype, a.shape, a.tobytes()) == (b.dtype, b.shape, b.tobytes())
    if isinstance(a, float | complex | Decimal):
        spell = native_base(type(a)).__repr__  # A subclass may print fewer digits.
        return spell(a) == spell(b)  # type: ignore[call-arg]
    return bool(a == b)


def attributes_of(instance: Any) -> dict[str, Any]:
    """What an instance holds, in its `__dict__` and its slots."""
    found = dict(getattr(instance, "__dict__", ()))
    for name in slots_of(type(instance)):
        if hasattr(instance, name):
            found[name] = getattr(instance, name)
    return found


def slots_of(kind: type) -> tuple[str, ...]:
    if (slots := _SLOTS.get(id(kind))) is not None:
        return slots
    members = (member for owner in kind.__mro__ if "__slots__" in vars(owner) for member in vars(owner).items())
    slots = _SLOTS[id(kind)] = tuple(name for name, member in members if type(member) is MemberDescriptorType)
    weakref.finalize(kind, _SLOTS.pop, id(kind), None)
    return slots


def rebuild(kind: type, attributes: dict[str, Any]) -> Any:
    """An instance with these attributes. Its `__init__` does not run."""
    native: Any = native_base(kind)
    instance = native.__new__(kind)
    for name, value in attributes.items():
        native.__setattr__(instance, name, value)
    return instance


def native_base(kind: type) -> type:
    """The nearest class that is not written in Python, which is what decides how instances hold their state."""
    immutable_type_flag = 1 << 8
    return next(owner for owner in kind.__mro__ if owner.__flags__ & immutable_type_flag)

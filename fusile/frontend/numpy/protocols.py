"""How a call reaches our implementation: by NumPy's dispatch protocols, or by `lookup` before NumPy sees it."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Iterator
from types import BuiltinMethodType
from typing import Any

import numpy as np

from fusile.dialects.types import DTYPES
from fusile.frontend.arrays import Tracer, known, wrap_known
from fusile.frontend.arrays.dispatch import (
    FUNCTIONS,
    Implementation,
    implements,
    reporting,
    unsupported,
    value_dependent,
)
from fusile.frontend.numpy import creation, segments, special, ufunc_methods, ufuncs
from fusile.frontend.scalars import Scalar, concrete
from fusile.frontend.trace import fail

UFUNC_METHODS: dict[str, Implementation] = {
    "__call__": ufuncs.call,
    "reduce": ufunc_methods.reduce,
    "accumulate": ufunc_methods.accumulate,
    "reduceat": segments.reduceat,
    "outer": ufunc_methods.outer,
    "at": ufunc_methods.at,
}
_VALUE_DEPENDENT = (np.trim_zeros, np.union1d, np.intersect1d, np.setdiff1d, np.setxor1d)
FINDERS: list[Callable[[Any], Implementation | None]] = [special.function_for]
"""For the functions of modules that we never import, and so cannot register."""
_SCALAR_TYPES = {dtype.type for dtype in DTYPES} | {np.longlong, np.ulonglong}


def lookup(function: Any) -> Callable[..., Any] | None:
    """Our version of a NumPy or SciPy function, a ufunc, a ufunc's bound method or a scalar type, if we have one."""
    if type(function) is np.ufunc:
        return _ufunc_method(function, "__call__")
    if type(function) is BuiltinMethodType and type(function.__self__) is np.ufunc:
        return _ufunc_method(function.__self__, function.__name__)
    if type(function) is type and function in _SCALAR_TYPES:
        return reporting(functools.partial(creation.scalar, function), function.__name__)
    try:
        return FUNCTIONS.get(function) or next(filter(None, (find(function) for find in FINDERS)), None)
    except TypeError:
        # An object that cannot be hashed is none of NumPy's functions.
        return None


def _ufunc_method(ufunc: np.ufunc, method: str) -> Implementation | None:
    if ufunc.signature:
        return FUNCTIONS.get(ufunc) if method == "__call__" else None
    if method in UFUNC_METHODS and ufuncs.is_supported(ufunc):
        name = ufunc.__name__ if method == "__call__" else f"{ufunc.__name__}.{method}"
        return reporting(functools.partial(UFUNC_METHODS[method], ufunc), name)
    return None


@implements(method="__array_ufunc__")
def _array_ufunc(_: Tracer, ufunc: np.ufunc, method: str, *inputs: Any, **keywords: Any) -> Any:
    if implementation := _ufunc_method(ufunc, method):
        return implementation(*inputs, **keywords)
    name = f"The ufunc `{ufunc.__name__}{'' if method == '__call__' else '.' + method}`"
    if method == "at":
        raise unsupported(name)
    return on_known_values(name, getattr(ufunc, method), inputs, keywords)


@implements(method="__array_function__")
def _array_function(_: Tracer, function: Any, types: Any, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
    if implementation := FUNCTIONS.get(function):
        return implementation(*arguments, **keywords)
    return on_known_values(f"`{function.__module__}.{function.__name__}`", function, arguments, keywords)


def on_known_values(name: str, function: Any, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
    """NumPy itself can run any function of arrays that were made inside the traced one. The result is a constant."""
    if "out" in keywords or not are_known(arguments, keywords):
        if function is np.real_if_close or getattr(function, "__module__", None) == "numpy.lib.scimath":
            cause = f"Whether {name} gives real or complex numbers depends on values that only the program knows."
            raise fail(cause, "take `z.real`, or make the operand complex, as in np.sqrt(x + 0j).")
        raise value_dependent(f"the result of {name}") if function in _VALUE_DEPENDENT else unsupported(name)
    return _wrapped(function(*_unwrapped(arguments), **{key: _unwrapped(item) for key, item in keywords.items()}))


def arrays_in(items: Iterable[Any]) -> Iterator[Tracer]:
    """The traced arrays among `items`, and in its lists, tuples and dicts."""
    for item in items:
        if issubclass(kind := type(item), Tracer):
            yield item
        elif kind is dict or issubclass(kind, list | tuple):
            yield from arrays_in(item.values() if kind is dict else item)


def are_known(*items: Any) -> bool:
    """Whether they hold no array whose values only the program has."""
    return all(type(x) is Tracer and known.is_known(x.load()) for x in arrays_in(items))


def _unwrapped(item: Any) -> Any:
    if isinstance(item, Tracer):
        return item.contents()
    if type(item) is Scalar:
        return concrete(item)
    return type(item)(map(_unwrapped, item)) if type(item) in (list, tuple) else item


def _wrapped(item: Any) -> Any:
    if isinstance(item, np.ndarray) and item.dtype in DTYPES:
        tracer = wrap_known(item)
        # A view of an operand is read-only, since a write to it could not reach the operand.
        tracer.writeable = item.flags.writeable
        return tracer
    if isinstance(item, list | tuple):
        return getattr(item, "_make", type(item))(map(_wrapped, item))
    return item

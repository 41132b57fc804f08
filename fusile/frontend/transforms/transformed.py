"""Calling a transform. Inside a trace it joins in, outside one it jits itself, and in eager mode it is interpreted."""

from __future__ import annotations

import functools
import weakref
from collections import OrderedDict
from collections.abc import Callable, Hashable
from types import FunctionType, MethodType
from typing import Any

from fusile.backends.triton.arrays import DeviceArray
from fusile.frontend import calls, devices, reach, trees
from fusile.frontend.jit import Jitted, is_eager, reduced
from fusile.frontend.places import is_library_class, is_library_file
from fusile.frontend.trace import current, fail, thread_state

_MOST_KEPT = 64
"""Each holds the user's function, and so all that it captures."""

_Arguments = tuple[Any, ...]
_Apply = Callable[[Any, _Arguments, dict[str, Any]], Any]


class Transformed(calls.Inlined):
    """What `grad(f)` and its kin return. Inside a trace, a call runs `apply(function, args, kwargs)`.

    It pickles by name, or else if `function` and `apply` do.
    """

    def __init__(self, name: str, function: Callable[..., Any], apply: _Apply) -> None:
        if not callable(function):
            cause = f"{name} takes a function, not a {function.__class__.__name__}."
            raise fail(cause, f"call it as {name}(f)(*arguments).", TypeError)
        functools.update_wrapper(self, function, updated=())
        self._name, self._function, self._apply = name, function, apply
        self._made_in = weakref.ref(thread_state.trace) if thread_state.trace else None
        self._jitted: Jitted | None = None

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if thread_state.trace:
            return self._inline(args, kwargs)
        if self._jitted is None:
            self._jitted = _kept((self,), lambda: _Implicit(self, *target_options([self])))[0]
        return self._jitted(*args, **kwargs)

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else MethodType(self, instance)

    def __reduce__(self) -> str | tuple[Any, ...]:
        return reduced(self, Transformed, self._name, self._function, self._apply)

    def __repr__(self) -> str:
        return f"<{self._name} of {self._function!r}>"

    def _inline(self, args: _Arguments, kwargs: dict[str, Any]) -> Any:
        trace, function = current(), self._function
        if self._made_in is None or self._made_in() is not trace:
            function = trace.outside.root(function, getattr(function, "__name__", "function"))
        with trace.applying(self._name):
            return self._apply(function, args, kwargs)


def run(name: str, apply: Callable[..., Any], *args: Any) -> Any:
    """`apply(*args)` inside a trace. Whatever may change from call to call belongs in `args`."""
    if trace := thread_state.trace:
        with trace.applying(name):
            return apply(*args)

    def make() -> _Implicit:
        function = Transformed(name, apply, lambda function, args, _: function(*args))
        function.__name__ = name  # type: ignore[attr-defined]
        return _Implicit(function, *target_options(functions))

    functions = [_unbound(argument) for argument in args if callable(argument)]
    jitted, (_, _, *first) = _kept((name, apply, *functions), make)
    # A transform that is made anew for each call gives way to its equal, which the programs know.
    same = dict(zip(map(id, functions), first))
    return jitted(*[same.get(id(argument), argument) for argument in args])


class _Implicit(Jitted):
    """The jit that a transform gives itself."""

    def __init__(self, function: Transformed, target: str | None, tf32: bool) -> None:
        super().__init__(function, target or "cpu", (), None, (), tf32)
        self._on_device: dict[str, Jitted] | None = None if target else {}
        """By vendor, if no target is set."""

    def _call_slowly(self, args: _Arguments, kwargs: dict[str, Any]) -> Any:
        if is_eager():
            thread_state.eager_transforms += 1
            return devices.call_on_host(functools.partial(_interpret, self), args, kwargs)
        if self._on_device is not None:
            for _, value in reach.walk({"": (args, kwargs, self._function)}, through_code=True):
                if isinstance(value, DeviceArray):
                    vendor = value.device.partition(":")[0]
                    if vendor not in self._on_device:
                        self._on_device[vendor] = Jitted(self._function, vendor, (), None, (), False)
                    return self._on_device[vendor](*args, **kwargs)
        return super()._call_slowly(args, kwargs)


def _interpret(jitted: Jitted, /, *args: Any, **kwargs: Any) -> Any:
    return jitted._interpret(args, kwargs)


def _unbound(function: Any) -> Any:
    """What a callable runs, without the data that is bound to it. That is an argument like any other."""
    while isinstance(function, MethodType | functools.partial):
        function = function.__func__ if isinstance(function, MethodType) else function.func
    is_instance = not isinstance(function, type | calls.Inlined) and not is_library_class(type(function))
    return type(function) if is_instance else function


def target_options(functions: list[Any]) -> tuple[str | None, bool]:
    """The target and `tf32` of the first jitted function under these that is not for the CPU."""
    for function in functions:
        while isinstance(function := _unbound(function), Transformed):
            function = function._function
        if isinstance(function, Jitted) and function._target_name != "cpu":
            return function._target_name, function._tf32
    return None, False


_KEPT: OrderedDict[Hashable, tuple[_Implicit, _Arguments]] = OrderedDict()


def _kept(parts: _Arguments, make: Callable[[], _Implicit]) -> tuple[_Implicit, _Arguments]:
    """The jitted function for `parts`, and the equal parts that it was made for.

    Its guards see to all that the user's functions read. No lock is held, so two threads may each make one.
    """
    key = _key(parts)
    entry = _KEPT.pop(key, None)
    if entry is None or _key(entry[1]) != key:  # A list among the options may have been changed since.
        entry = make(), parts
    _KEPT[key] = entry
    for oldest in list(_KEPT)[:-_MOST_KEPT] if len(_KEPT) > _MOST_KEPT else ():
        _KEPT.pop(oldest, None)
    return entry


def _key(value: Any, is_option: bool = False) -> Any:
    """Equal for transforms that do the same. What is not known by value is known by identity, while it is kept.

    A list or a dict is known by value only among a transform's options, since the user's function may store into one.
    """
    kind = type(value)
    if kind is FunctionType:
        if "<locals>" not in value.__code__.co_qualname or not is_library_file(value.__code__.co_filename):
            return value
        cells = tuple(cell.cell_contents for cell in value.__closure__ or ())
        return value.__code__, _key((cells, value.__defaults__), is_option)
    if issubclass(kind, Transformed):
        return kind, value._name, _key(value._function), _key(value._apply, is_option=True)
    if isinstance(value, tuple) or is_option and kind in (list, dict):
        return kind, *[_key(item, is_option) for item in (value.items() if kind is dict else value)]
    if kind is MethodType:
        return kind, _key(value.__func__), id(value.__self__)
    if isinstance(value, functools.partial):
        return kind, _key((value.func, value.args, *value.keywords.items()), is_option)
    return (kind, repr(value)) if trees.is_plain(value) else id(value)

"""Calls in rewritten code. What happens depends on whose function it is.

- The user's runs as a private, rewritten copy.
- NumPy's runs as our implementation. SciPy's is rewritten too, if its arguments are unknown.
- One of Python's own that only moves objects about runs as it is, on stand-ins.
- Any other runs once, now, on the real values. That needs them to be known, and the function to be repeatable.
"""

from __future__ import annotations

import contextlib
import functools
import operator
import sys
import threading
import weakref
from collections.abc import Callable
from types import FunctionType, MethodType, MethodWrapperType, ModuleType
from typing import Any

import numpy as np

from fusile.dialects.types import DTYPES
from fusile.errors import Error, TraceError, make_error
from fusile.frontend import (
    attributes,
    containers,
    libraries,
    limits,
    operands,
    python_numbers,
    repeatable,
    replacements,
    trees,
)
from fusile.frontend.arrays import Tracer, known_value, wrap_known
from fusile.frontend.numpy import lookup
from fusile.frontend.numpy.polynomials import POLYNOMIALS, evaluate_polynomial
from fusile.frontend.numpy.protocols import are_known
from fusile.frontend.outside import Captured, Outside, Source
from fusile.frontend.places import is_library_class, user_place
from fusile.frontend.private import is_users, private_copy
from fusile.frontend.scalars import NUMBERS, Scalar, concrete, replay
from fusile.frontend.trace import active, current, fail, mode

_TRANSPARENT = frozenset(
    "abc bisect builtins collections copy dataclasses functools heapq inspect itertools logging operator pprint types "
    "typing warnings weakref".split()
)
_TAKE_FUNCTION_FIRST = frozenset("map filter reduce starmap takewhile dropwhile filterfalse".split())
_TAKE_KEY = frozenset("sorted sort min max groupby nlargest nsmallest".split())
_USE_SPECIAL_METHODS = frozenset(
    "abs all any bool divmod enumerate filter float format int iter len list map max min next pow reduce repr reversed "
    "round set sorted str sum tuple zip dict OrderedDict deque frozenset extend update join".split()
)
_BUILT_IN_VALUES = frozenset({list, dict, set, str, tuple})
_DISPATCHERS = (np.ufunc, type(np.concatenate))


class Inlined:
    """A compiled function. Within a trace it stands for the Python that it was made from."""

    _function: Callable[..., Any]

    def _inline(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        raise NotImplementedError


def outside() -> Outside:
    return current().outside


def call(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    kind = type(function)
    if function is super and not args:
        return replacements.implicit_super(sys._getframe(1))
    if kind is type(len) and function in replacements.READING_FRAME:
        return replacements.READING_FRAME[function](sys._getframe(1), *args, **kwargs)
    trace = active()
    if trace is None:
        return function(*args, **kwargs)
    if kind is type(len) and type(function.__self__) in _BUILT_IN_VALUES and not kwargs:
        prepare = operands.operand if function.__name__ in _USE_SPECIAL_METHODS else containers.opened
        return function(*map(prepare, args))
    if libraries.is_lazy(function, args):
        return True
    if is_users(function):
        return _private(function)(*args, **kwargs)
    if implementation := lookup(function):
        return implementation(*map(_for_numpy, args), **{key: _for_numpy(value) for key, value in kwargs.items()})
    if issubclass(kind, functools.partial):
        return call(function.func, *function.args, *args, **{**function.keywords, **kwargs})
    if kind is MethodType and is_users(function.__func__):
        return call(function.__func__, function.__self__, *args, **kwargs)
    if issubclass(kind, Inlined):
        return function._inline(args, kwargs)
    if is_users(attributes.find_member(kind.__mro__, "__call__")):
        return call(attributes.load_attribute(kind, "__call__"), function, *args, **kwargs)
    if isinstance(function, type) and not is_library_class(function) or _is_contextlib_class(function):
        return (instantiate if kind.__call__ is type.__call__ else _call_now)(function, args, kwargs)
    if kind is MethodWrapperType and hasattr(function.__objclass__, function.__name__):
        return call(getattr(function.__objclass__, function.__name__), function.__self__, *args, **kwargs)
    if kind is FunctionType and is_users(getattr(function, "__wrapped__", None)):
        if hasattr(function, "dispatch") and args:
            return call(function.dispatch(attributes.type_of(args[0])), *args, **kwargs)
        if _package_of(function) == "numpy":  # Decorated with np.errstate.
            return call(function.__wrapped__, *args, **kwargs)
    if (special := replacements.BY_ID.get(id(function))) and (result := special(*args, **kwargs)) is not NotImplemented:
        return result
    return _call_library(function, args, kwargs)


def _call_library(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if getattr(function, "__objclass__", None) is np.ndarray and args and issubclass(type(args[0]), Tracer):
        return getattr(args[0], function.__name__)(*args[1:], **kwargs)
    package = _package_of(function)
    repeatable.require(outside(), function, args, kwargs)
    if (owner := _reader_of(function)) and not kwargs and trees.is_plain(args):
        script, path = outside().script, f"{owner.source.path}.{getattr(function, '__name__', '__call__')}()"
        return outside().capture(function(*args), Source(script.call(function, *map(script.constant, args)), path))
    if type(function) is operator.attrgetter and len(args) == 1:
        paths: Any = function.__reduce__()[1]
        found = tuple(functools.reduce(attributes.load_attribute, path.split("."), args[0]) for path in paths)
        return found if len(found) > 1 else found[0]
    if type(function) is operator.methodcaller and len(args) == 1:
        reduced: Any = function.__reduce__()
        recipe = functools.partial(reduced[0], *reduced[1])
        return call(attributes.load_attribute(args[0], recipe.args[0]), *recipe.args[1:], **recipe.keywords)
    if isinstance(function, POLYNOMIALS) and len(args) == 1 and type(args[0]) is Tracer:
        outside().require_unchanged(function)
        return evaluate_polynomial(function, args[0])
    if function is np.vectorize or type(function) is np.vectorize:
        return _call_vectorize(function, args, kwargs)
    if package == "fusile":
        return function(*map(containers.opened, args), **kwargs)
    if not kwargs and (number := python_numbers.apply(function, args)) is not NotImplemented:
        return number
    if _is_arithmetic(function, package) and not kwargs and Scalar in map(type, args):
        if all(type(argument) in (Scalar, *NUMBERS) for argument in args):
            return replay(function, *args)
    if package == "scipy" and type(getattr(function, "__func__", function)) is FunctionType:
        if not are_known(args, kwargs):
            return libraries.enter(function, repeatable.name_of(function), _private, *args, **kwargs)
    if package in _TRANSPARENT:
        return _call_transparent(function, package, args, kwargs)
    if isinstance(function, _DISPATCHERS) and any(issubclass(type(argument), Tracer) for argument in args):
        return function(*map(containers.opened, args), **kwargs)
    return _call_now(function, args, kwargs)


def _call_vectorize(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """The function that it wraps is traced, so that a change to what that reads is seen."""
    from fusile.frontend.transforms.vectorized import vectorized  # It is built on this module.

    if function is np.vectorize or not callable(function.pyfunc):
        return function(*args, **kwargs)
    inner = outside().root(function.pyfunc, "pyfunc") if outside().find(function) else function.pyfunc
    if are_known(args, kwargs):
        options = {name: getattr(function, name) for name in ("otypes", "excluded", "cache", "signature")}
        with contextlib.suppress(TraceError):  # Its results may yet depend on an array that it captures.
            return _call_now(_call_now(np.vectorize, (inner,), options), args, kwargs)
    return vectorized(function, functools.partial(call, inner), args, kwargs)


def _reader_of(function: Any) -> Captured | None:
    """The captured library object whose state `function` fetches, if it is such a getter. Each call runs it again."""
    if type(function) is weakref.ref:
        return outside().find(function)
    owner = getattr(function, "__self__", None)
    if isinstance(owner, ModuleType | type) or not str(getattr(function, "__name__", "")).startswith("get"):
        return None
    known = outside().find(owner)
    return known if known and known.original is owner and not known.is_record else None


def _private(function: Any) -> Any:
    from fusile.frontend import hooks  # It is built on this module.

    limits.require_stack()
    return private_copy(outside(), function, hooks)


def _package_of(function: Any) -> str:
    """The top-level package that implements a callable."""
    function = getattr(function, "__func__", function)
    if type(function) is FunctionType:
        module = function.__globals__.get("__name__")
    elif isinstance(function, type):
        module = function.__module__
    elif hasattr(function, "__objclass__"):
        module = function.__objclass__.__module__
    elif type(function).__name__ in ("builtin_function_or_method", "builtin_method"):
        owner = function.__self__
        owner = trees.native_base(owner if isinstance(owner, type) else type(owner))
        module = function.__module__ or owner.__module__
    else:
        # A cache must see real values, and keep real results.
        module = "" if hasattr(function, "cache_info") else type(function).__module__
    return (module or "").partition(".")[0].lstrip("_")


def _is_contextlib_class(function: Any) -> bool:
    return isinstance(function, type) and function.__module__ == "contextlib"


def _is_arithmetic(function: Any, package: str) -> bool:
    owner = getattr(function, "__objclass__", function)
    return package in ("math", "cmath") or any(owner is other for other in (*NUMBERS, min, max, pow))


def _for_numpy(value: Any) -> Any:
    if is_users(value) or repeatable.is_draw(value):
        return functools.partial(call, value)
    value = operands.listed(value)
    if type(value) in (list, tuple) and any(map(_is_function, value)):  # The pieces of `np.piecewise`.
        return [functools.partial(call, item) if _is_function(item) else item for item in value]
    return value


def _is_function(value: Any) -> bool:
    return callable(value) and not isinstance(value, type)


def instantiate(kind: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """`type.__call__`."""
    if kind.__new__ is not object.__new__:
        instance = call(kind.__new__, kind, *args, **kwargs)
    else:
        instance = kind(*args, **kwargs) if kind.__init__ is object.__init__ else object.__new__(kind)
    if isinstance(instance, kind) and kind.__init__ is not object.__init__:
        call(attributes.load_attribute(type(instance), "__init__"), instance, *args, **kwargs)
    return instance


def _call_transparent(function: Any, package: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    name = getattr(function, "__name__", "")
    uses_special_methods = name in _USE_SPECIAL_METHODS or package in ("operator", "itertools")
    reads_attributes = package in ("copy", "dataclasses")

    def prepare(value: Any) -> Any:
        if reads_attributes:
            return _snapshot(value)
        return operands.operand(value) if uses_special_methods else containers.opened(value)

    takes_function = name in _TAKE_FUNCTION_FIRST or function is iter and len(args) == 2
    hooked = int(takes_function and bool(args) and callable(args[0]))
    if name in _TAKE_KEY and kwargs.get("key") is not None:
        kwargs["key"] = functools.partial(call, kwargs["key"])
    prepared = [*(functools.partial(call, first) for first in args[:hooked]), *map(prepare, args[hooked:])]
    if name == "accumulate":
        prepared[1:] = [functools.partial(call, combine) if combine else None for combine in args[1:]]
    return operands.unwrapped(function(*prepared, **kwargs))


def _snapshot(value: Any) -> Any:
    """A captured object as a new one that holds stand-ins throughout, for code that reads it unseen."""
    value = containers.opened(value)
    if type(value) in (list, tuple):
        return type(value)(map(_snapshot, value))
    if type(value) is dict:
        return {key: _snapshot(item) for key, item in value.items()}
    known = outside().find(value)
    if known is None or not known.is_record:
        return value
    return trees.rebuild(type(value), {name: _snapshot(item) for name, item in outside().attributes(value).items()})


def _call_now(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    trace, name = current(), repeatable.name_of(function, args)
    thread, place = threading.current_thread(), user_place()
    lent: list[tuple[Tracer, np.ndarray, np.ndarray]] = []

    def reveal(value: Any) -> Any:
        value = containers.opened(value)
        if issubclass(type(value), Tracer):
            contents = known_value(value)
            if contents is None:
                fix = "write it with the functions in docs/functions.md, or call it outside the compiled function."
                if name.startswith("math.") and hasattr(np, function.__name__):
                    fix = f"use np.{function.__name__}."
                raise fail(
                    f"`{name}` is not supported in a compiled function: it needs the values of a {value!r}.", fix
                )
            if value.is_scalar:
                return contents[()]
            lent.append((value, contents, contents.copy()))
            return lent[-1][2]
        if type(value) in (list, tuple):
            return type(value)(map(reveal, value))
        if type(value) is dict:
            return {key: reveal(item) for key, item in value.items()}
        if type(value) is slice:
            return slice(*reveal((value.start, value.stop, value.step)))
        if (is_users(value) or repeatable.is_draw(value)) and not hasattr(function, "cache_info"):
            return functools.partial(call_back, value)
        if (known := trace.outside.find(value)) and known.is_record:
            trace.outside.require_identity(value, known.source)
            for item in trace.outside.attributes(value).values():
                concrete(item)
        return concrete(value)

    def call_back(callback: Any, /, *args: Any, **kwargs: Any) -> Any:
        if threading.current_thread() is not thread:
            cause = f"`{name}` runs part of a compiled function in another thread, where it cannot be traced."
            raise make_error(cause, "call it directly, as compiled code already uses every core.", place=place)
        with mode(trace):
            return reveal(call(callback, *map(adopt, args), **kwargs))

    args, kwargs = reveal(args), reveal(kwargs)
    try:
        with mode(None):
            result = function(*args, **kwargs)
    except (ArithmeticError, LookupError, TypeError, ValueError) as error:
        if isinstance(error, Error) or hasattr(function, "cache_info"):
            raise
        raise fail(str(error), f"check the arguments of `{name}`.", type(error)) from error
    repeatable.note_result(trace.outside, result)
    if _package_of(function) in ("numpy", "scipy"):
        trace.outside.require_unchanged(getattr(function, "__self__", function))
    if hasattr(function, "cache_info") and not isinstance(result, np.ndarray | tuple) and not trees.is_plain(result):
        return trace.outside.root(result, f"{name}()")  # The cache hands the same object to other code.
    for tracer, before, after in lent:
        if not trees.same(before, after):
            tracer[...] = after
    if isinstance(result, np.ndarray) and any(np.may_share_memory(result, copy) for *_, copy in lent):
        result = result.view()
        result.flags.writeable = False  # A write to it would not reach the array that it is a view of.
    is_new = not hasattr(function, "cache_info")
    if type(result) is list or isinstance(result, tuple) and any(isinstance(item, np.ndarray) for item in result):
        return getattr(result, "_make", type(result))(adopt(item, is_new) for item in result)
    return adopt(result, is_new)


def adopt(value: Any, is_new: bool = False) -> Any:
    """The stand-in for an object that code other than the user's has produced.

    An array that is not new may be reached from any scope, so it belongs to the outermost.
    """
    state = outside()
    if known := state.find(value):
        return known.stand_in if value is known.original else value
    if type(value) is np.ndarray and value.dtype in DTYPES:
        if id(value) not in state.adopted:
            tracer = wrap_known(value)
            tracer.writeable = value.flags.writeable
            tracer.buffer.scope = state.trace.scope if is_new else state.trace.main
            state.adopted[id(value)] = value, tracer
        return state.adopted[id(value)][1]
    return value

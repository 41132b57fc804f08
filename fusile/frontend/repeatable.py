"""Refusing the library calls whose result differs each time. A trace would freeze the first one."""

from __future__ import annotations

import datetime
import functools
import random
import sys
from types import BuiltinMethodType, MethodType
from typing import Any

import numpy as np

from fusile.frontend.outside import Outside
from fusile.frontend.trace import fail

_NUMPY_GENERATORS = ("Generator", "RandomState", "BitGenerator", "SeedSequence")

_USE_KEYS = (
    "pass in a key from fs.random.key(seed) and draw with fs.random, as in fs.random.normal(key, shape), "
    "or draw the numbers outside the function and pass them in."
)

_CLOCKS = "time monotonic perf_counter process_time thread_time clock_gettime".split()
_VARYING = {
    "time": {*_CLOCKS, *(f"{name}_ns" for name in _CLOCKS), "localtime", "gmtime", "ctime", "asctime", "strftime"},
    "datetime": {"now", "utcnow", "today"},
    "posix": {"urandom", "getrandom", "getpid", "times", "stat", "listdir"},
    "uuid": {"uuid1", "uuid4"},
    "secrets": {"choice", "randbelow", "token_bytes", "token_hex", "token_urlsafe"},
    "builtins": {"input"},
    "io": {"read", "readline", "readlines"},
    "pathlib": {"read_text", "read_bytes"},
    "queue": {"get", "get_nowait"},
    "numpy": {"load", "loadtxt", "genfromtxt", "fromfile", "memmap"},
    "scipy": {"rvs"},
}


def _module_of(function: Any) -> str:
    owner = getattr(function, "__self__", None)
    if isinstance(owner, type) and issubclass(owner, datetime.date):
        return "datetime"
    return str(getattr(function, "__module__", None) or type(function if owner is None else owner).__module__)


def name_of(function: Any, args: tuple[Any, ...] = ()) -> str:
    """What the user calls a library's function, or the object of NumPy's that is indexed."""
    module, name = _module_of(function), getattr(function, "__name__", "<>")
    if name == "__getitem__" and args:
        return next((f"numpy.{key}" for key, value in vars(np).items() if value is args[0]), name)
    name = name if name.isidentifier() else type(function).__name__
    public = ".".join(part for part in module.split(".") if not part.startswith("_") and part != "mtrand")
    return f"{public}.{name}" if public and public != "builtins" else name


def require(outside: Outside, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    if type(function) is np.vectorize and is_draw(function.pyfunc):
        function = getattr(function.pyfunc, "func", function.pyfunc)
    module, arguments = _module_of(function), [*args, *kwargs.values()]
    if _draws_unseeded(outside, function, module, arguments):
        raise fail(
            f"`{name_of(function)}` gives new numbers on each call, but would run only when tracing.",
            _USE_KEYS,
        )
    if any(_is_from_another_body(outside, value) for value in (getattr(function, "__self__", None), *arguments)):
        raise fail(
            f"`{name_of(function)}` draws in a loop's body, a branch or a transformed function, from a generator that "
            "was made outside it. That code is traced once, so one draw would serve every time that it runs.",
            _USE_KEYS,
        )
    if getattr(function, "__name__", None) in _VARYING.get(module.partition(".")[0].lstrip("_"), ()):
        raise fail(
            f"`{name_of(function)}` can give a new result on each call, but would run only when tracing.",
            "call it outside the function, and pass the result in.",
        )


def is_draw(value: Any) -> bool:
    """Whether it draws random numbers. A library that is handed such a callback must call it in the trace's sight."""
    if type(value) is functools.partial:
        return is_draw(value.func)
    return type(value) in (MethodType, BuiltinMethodType) and _is_generator(value.__self__)


def _draws_unseeded(outside: Outside, function: Any, module: str, arguments: list[Any]) -> bool:
    owner = getattr(function, "__self__", None)
    if _is_generator(owner):
        return id(owner) not in outside.seeded
    if module != "random" and not module.startswith("numpy.random"):
        return False
    makes_generator = function is np.random.default_rng or isinstance(function, type)
    if not makes_generator or not arguments or function is random.SystemRandom:
        return True
    return arguments[0] is None or _is_generator(arguments[0]) and id(arguments[0]) not in outside.seeded


def _is_from_another_body(outside: Outside, value: object) -> bool:
    return id(value) in outside.seeded and outside.seeded[id(value)][1] is not outside.trace.builder.frames[-1]


def _is_generator(value: object) -> bool:
    """NumPy imports its generators on first use, and until then there are none."""
    names = getattr(sys.modules.get("numpy.random"), "__dict__", {})
    return isinstance(value, (*random.Random.__bases__, *(names[name] for name in _NUMPY_GENERATORS if name in names)))


def note_result(outside: Outside, result: Any) -> None:
    """Remember the generators that the trace has made from seeds. Their draws are the same on every call."""
    for item in filter(_is_generator, result if type(result) is list else [result]):
        outside.seeded.setdefault(id(item), (item, outside.trace.builder.frames[-1]))

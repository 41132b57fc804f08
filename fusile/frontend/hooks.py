"""Everything that rewritten code calls. With no trace active, each hook does what the instruction would have done."""

from __future__ import annotations

import functools
import re
import sys
from types import ModuleType
from typing import Any

from fusile.errors import TraceError
from fusile.frontend.arrays import Tracer
from fusile.frontend.attributes import assign_attribute, delete_attribute, load_attribute, type_of
from fusile.frontend.calls import call
from fusile.frontend.numpy.protocols import are_known
from fusile.frontend.operands import container, operand
from fusile.frontend.private import is_users
from fusile.frontend.replacements import is_instance
from fusile.frontend.rolling.finding import Site
from fusile.frontend.scalars import Scalar, concrete, in_example
from fusile.frontend.trace import active

__all__ = [
    "assign_attribute",
    "call",
    "call_unpacking",
    "caught",
    "container",
    "decorator",
    "delete_attribute",
    "end_turn",
    "identical",
    "imported",
    "load_attribute",
    "load_from_super",
    "match_class",
    "operand",
    "printed",
    "printed_remainder",
    "start_loop",
]

_FIELD = re.compile(r"%[-+ #.\d]*[a-zA-Z%]")


def call_unpacking(caller: Any, function: Any, arguments: Any, keywords: Any = None) -> Any:
    return caller(function, *operand(arguments), **operand(keywords) if keywords is not None else {})


def decorator(function: Any) -> Any:
    return functools.partial(call, function) if is_users(function) else function


def load_from_super(function: Any, kind: type, instance: Any, name: str) -> Any:
    return load_attribute(function(kind, instance), name)


def imported(value: Any, module: Any, name: str) -> Any:
    return load_attribute(module, name) if isinstance(module, ModuleType) and name in vars(module) else value


def identical(a: Any, b: Any) -> bool:
    if a is b:
        return True
    if Scalar in (type(a), type(b)):
        return type_of(a) is type_of(b) and concrete(a) is concrete(b)
    trace = active()
    if trace and (first := trace.outside.find(a)) and (second := trace.outside.find(b)):
        return trace.outside.identical(first, second)
    return False


def match_class(subject: Any, kind: type, keywords: tuple[str, ...], positional: int) -> tuple[Any, ...] | None:
    if not is_instance(subject, kind):
        return None
    names = getattr(kind, "__match_args__", None)
    matches_itself = names is None and issubclass(
        kind, int | float | str | bytes | tuple | list | dict | set | frozenset
    )
    if positional > (1 if matches_itself else len(names or ())):
        raise TypeError(f"{kind.__name__}() does not accept {positional} positional sub-patterns")
    try:
        found = (
            [subject] * positional
            if matches_itself
            else [load_attribute(subject, n) for n in (names or ())[:positional]]
        )
        return (*found, *(load_attribute(subject, name) for name in keywords))
    except AttributeError:
        return None


def printed(value: Any) -> Any:
    """What to format in place of `value`, for a string that only `print` sees. That is no reason to specialise."""
    return operand(in_example(value) if sys._getframe(1).f_globals["print"] is print else value)


def printed_remainder(left: Any, right: Any) -> Any:
    """`left % right`, which only `print` sees. A traced value is shown as it is in an f-string."""
    if type(left) is not str or not active() or sys._getframe(1).f_globals["print"] is not print:
        return operand(left) % operand(right)
    right = operand(in_example(right))
    items = right if type(right) is tuple else (right,)
    fields = [field for field in _FIELD.finditer(left) if field[0] != "%%"]
    if len(fields) == len(items):
        for field, item in reversed(list(zip(fields, items))):
            if not are_known(item) and (type(item) is not Tracer or item._example() is None):
                left = f"{left[: field.start()]}%s{left[field.end() :]}"
    return left % right


def caught(error: BaseException) -> BaseException:
    """Note an error that only tracing raises, since a handler for it would take a path that NumPy does not."""
    if type(error) is TraceError and (trace := active()):
        trace.swallowed = trace.swallowed or error
    return error


def start_loop(site: Site, _: None) -> None:
    if trace := active():
        trace.builder.start_loop(site)


def end_turn(site: Site, items: Any) -> None:
    if trace := active():
        trace.builder.end_turn(site, items)

"""Our versions of the few Python functions that would see through a stand-in, or would look at a hook's frame."""

from __future__ import annotations

import builtins
import dataclasses
import functools
import importlib
import itertools
import math
import operator
import os
import sys
import warnings
from collections.abc import Callable
from types import FrameType, GeneratorType, MappingProxyType
from typing import Any

from fusile.frontend import attributes, calls, operands
from fusile.frontend.arrays import Tracer
from fusile.frontend.arrays.convert import weak_type
from fusile.frontend.numpy.common import promoted
from fusile.frontend.numpy.masks.selection import Selection
from fusile.frontend.scalars import NUMBERS, Scalar, in_example, replay
from fusile.frontend.trace import active, current, fail, turns


def is_instance(value: Any, classes: Any) -> bool:
    return isinstance(attributes.type_of(value)() if weak_type(value) else value, classes)


def _getattr(owner: Any, name: str, *default: Any) -> Any:
    try:
        return attributes.load_attribute(owner, name)
    except AttributeError:
        if not default:
            raise
        return default[0]


def _hasattr(owner: Any, name: str) -> bool:
    if issubclass(type(owner), Tracer):
        # Even a weak one has a `dtype`, by which code can tell that it cannot be branched on.
        return hasattr(owner.__class__, name)
    if type(owner) is Scalar:
        return hasattr(owner.inspected_type(), name)
    return _getattr(owner, name, _hasattr) is not _hasattr


def _len(value: Any) -> Any:
    return value.shape[0] if issubclass(type(value), Tracer) and value.ndim else len(operands.container(value))


def _print(*values: Any, **keywords: Any) -> None:
    """Shows a run-time number's value in this trace, without specialising on it."""
    if not current().is_silent:
        print(*in_example(values), **keywords)


def _warn(message: Any, category: Any = None, stacklevel: int = 1, **keywords: Any) -> None:
    """Each call in rewritten code has a hook's frame above it."""
    warnings.warn(message, category, 2 * max(stacklevel, 1) + 1, **keywords)


def _replace(instance: Any, /, **changes: Any) -> Any:
    if not dataclasses.is_dataclass(instance) or isinstance(instance, type):
        return NotImplemented
    kept = [field.name for field in dataclasses.fields(instance) if field.init and field.name not in changes]
    return calls.call(type(instance), **{name: attributes.load_attribute(instance, name) for name in kept}, **changes)


def _fold(combine: Callable[[Any, Any], Any], items: Any, start: Any) -> Any:
    for item in turns(list(operands.operand(items))):
        start = combine(operands.operand(start), operands.operand(item))
    return start


def _sum(items: Any, /, start: Any = 0) -> Any:
    if type(items) is Selection:
        return start + items.sum(0, promoted(start, items.full))
    rest = iter(operands.operand(items))
    items = list(itertools.islice(rest, 1))
    if isinstance(rest, GeneratorType) and items and issubclass(type(items[0]), Tracer):
        # Each term is added within the generator's own turn, so a loop that is rolled need not keep them all.
        for item in itertools.chain(items, rest):
            start = operands.operand(start) + operands.operand(item)
        return start
    items += rest
    kinds = set(map(attributes.type_of, (start, *items)))
    if float not in kinds or not kinds.issubset(NUMBERS):
        return _fold(operator.add, items, start)
    # Python's own sum of floats is more exact than adding them in turn.
    total = functools.partial(replay, sum_of) if Scalar in map(type, (start, *items)) else sum_of
    return total(start, *items)


def sum_of(start: Any, *numbers: Any) -> Any:
    return sum(numbers, start)


def _build_class(*args: Any, **kwargs: Any) -> type:
    kind = builtins.__build_class__(*args, **kwargs)
    calls.outside().local_classes.add(kind)
    return kind


def implicit_super(frame: FrameType) -> Any:
    variables = frame.f_locals
    if "__class__" not in variables or not frame.f_code.co_argcount:
        raise RuntimeError("super(): no arguments")
    return super(variables["__class__"], variables[frame.f_code.co_varnames[0]])


def _vars(frame: FrameType, *owner: Any) -> Any:
    if not owner:
        return dict(frame.f_locals)
    return attributes.load_attribute(owner[0], "__dict__")


def _globals(frame: FrameType) -> Any:
    original = frame.f_globals.original  # type: ignore[attr-defined]
    return MappingProxyType(calls.outside().root(original, "globals()")) if active() else original


def _evaluate(frame: FrameType, *args: Any, **kwargs: Any) -> Any:
    raise fail("`eval` and `exec` are not supported in a compiled function.", "call them outside it.")


def _breakpoint(frame: FrameType) -> None:
    if active() and not current().examples:
        raise fail("A compiled function has no values to inspect.", "call it under `with fs.eager():`.")
    if sys.breakpointhook is sys.__breakpointhook__ and not os.environ.get("PYTHONBREAKPOINT"):
        importlib.import_module("pdb").Pdb().set_trace(frame)  # The default hook would stop in this frame.
    else:
        sys.breakpointhook()


READING_FRAME: dict[Any, Callable[..., Any]] = {
    locals: _vars,
    vars: _vars,
    globals: _globals,
    eval: _evaluate,
    exec: _evaluate,
    breakpoint: _breakpoint,
}

BY_ID: dict[int, Any] = {
    id(function): replacement
    for function, replacement in [
        (isinstance, is_instance),
        (type, lambda *args, **kwargs: attributes.type_of(*args) if len(args) == 1 else NotImplemented),
        (getattr, _getattr),
        (hasattr, _hasattr),
        (setattr, lambda owner, name, value: attributes.assign_attribute(value, owner, name)),
        (delattr, lambda owner, name: attributes.delete_attribute(owner, name)),
        (object.__getattribute__, lambda owner, name: attributes.load_plainly(owner, name)),
        (object.__setattr__, lambda owner, name, value: attributes.assign_plainly(owner, name, value)),
        (object.__delattr__, lambda owner, name: attributes.assign_plainly(owner, name)),
        (len, _len),
        (print, _print),
        (warnings.warn, _warn),
        (type.__call__, lambda kind, *args, **kwargs: calls.instantiate(kind, args, kwargs)),
        (builtins.__build_class__, _build_class),
        (math.prod, lambda items, start=1: _fold(operator.mul, items, start)),
        (sum, _sum),
        (dataclasses.replace, _replace),
        (os.getenv, lambda key, default=None: calls.outside().root(os.environ, "os.environ").get(key, default)),
    ]
}
"""By id, since a callable need not be hashable. Each may decline with NotImplemented."""

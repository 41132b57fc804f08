"""Functions that derivatives treat specially: `custom_jvp`, `custom_vjp` and `checkpoint`."""

from __future__ import annotations

import functools
import inspect
import operator
import weakref
from collections.abc import Callable, Sequence
from types import MethodType
from typing import Any, ClassVar, Self, TypeVar

from fusile.frontend import attributes, calls, hooks
from fusile.frontend.jit import reduced
from fusile.frontend.private import is_users, private_copy
from fusile.frontend.trace import current, fail, thread_state
from fusile.frontend.transforms.bodies import invoke, split, trace_body
from fusile.frontend.transforms.picking import Picked
from fusile.frontend.transforms.rules import JvpCall, RuledCall, VjpCall
from fusile.frontend.transforms.transformed import Transformed

_Function = Callable[..., Any]
_F = TypeVar("_F", bound=_Function)


def checkpoint(fun: _Function, *, prevent_cse: bool = True, static_argnums: int | Sequence[int] = ()) -> Transformed:
    """`fun`, which a reverse derivative computes again from its arguments, and keeps nothing from inside of.

    The options are JAX's, and have no effect: an argument that is not an array stays what it is anyway.
    """
    return _Checkpointed(fun)


class _Checkpointed(Transformed):
    def __init__(self, function: _Function) -> None:
        super().__init__("checkpoint", function, _call_marked)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._inline(args, kwargs) if thread_state.trace else self._function(*args, **kwargs)

    def __reduce__(self) -> str | tuple[Any, ...]:
        return reduced(self, checkpoint, self._function)


def _call_marked(function: _Function, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    arguments, results = Picked((args, kwargs)), []

    def call(arrays: list[Any]) -> list[Any]:
        args, kwargs = arguments.replaced(arrays)
        results.append(Picked(invoke(function, *args, **kwargs)))
        return results[0].leaves

    given = split(arguments.leaves, "arguments")
    body, made = trace_body(call, [given], stem="checkpoint")
    outputs = current().builder.apply(given.values, body, is_checkpoint=True)
    return results[0].replaced(made.rebuild(outputs, keep_weak=True))


class _Custom(calls.Inlined):
    _call: ClassVar[type[RuledCall]]
    _reverse_only = False

    def __new__(cls, fun: _Function | None = None, nondiff_argnums: Sequence[int] = (), **options: Any) -> Self:
        """With options alone, it is a decorator."""
        if fun is None:
            return functools.partial(cls, nondiff_argnums=nondiff_argnums, **options)  # type: ignore[return-value]
        return super().__new__(cls)

    def __init__(self, fun: _Function | None = None, nondiff_argnums: Sequence[int] = ()) -> None:
        self._function = self._callable(fun, type(self).__name__)
        functools.update_wrapper(self, self._function, updated=())
        try:
            self._fixed = tuple(sorted(set(map(operator.index, nondiff_argnums))))
        except TypeError:
            cause = f"nondiff_argnums={nondiff_argnums!r} is not a tuple of positions."
            raise fail(cause, "write it as nondiff_argnums=(0,).", TypeError) from None
        self._rules: tuple[_Function, ...] = ()
        self._made_in = weakref.ref(thread_state.trace) if thread_state.trace else None

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._inline(args, kwargs) if thread_state.trace else self._function(*args, **kwargs)

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else MethodType(self, instance)

    def __reduce__(self) -> str | tuple[Any, ...]:
        recipe = reduced(self, type(self), self._function, self._fixed)
        state = {"_rules": self._rules, "_reverse_only": self._reverse_only}
        return recipe if isinstance(recipe, str) else (*recipe, state)

    def __repr__(self) -> str:
        return f"<{type(self).__name__} of {self._function!r}>"

    @staticmethod
    def _callable(function: Any, taker: str) -> _Function:
        if not callable(function):
            cause = f"{taker} takes a function, not a {attributes.type_of(function).__name__}."
            raise fail(cause, "pass the function itself, and any option by keyword.", TypeError)
        return function

    def _define(self, taker: str, *rules: _Function) -> None:
        attributes.assign_attribute(tuple(self._callable(rule, taker) for rule in rules), self, "_rules")

    def _inline(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        trace, name = current(), getattr(self, "__name__", "function")
        function, rules = self._function, self._rules
        # One that the trace has made itself holds stand-ins already.
        is_local = self._made_in is not None and self._made_in() is trace
        if not is_local:
            function = trace.outside.root(function, name)
            rules = trace.outside.attribute(trace.outside.root(self, name), "_rules")
        args = _positional(function, name, args, kwargs)
        for position in self._fixed:
            if not 0 <= position < len(args):
                cause = f"nondiff_argnums names position {position}, but `{name}` has {len(args)} arguments."
                raise fail(cause, "count positions from 0.", ValueError)
        with trace.applying(type(self).__name__):
            call = self._call(name, function, rules, args, self._fixed, [self] if is_local else [])
            return call.make(self._reverse_only)


def _positional(function: _Function, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, ...]:
    """A rule gets every argument by position, however the function was called."""
    inner = inspect.unwrap(function)
    has_defaults = is_users(inner) and inner.__defaults__
    if not kwargs and not has_defaults:
        return args
    try:
        # The private copy's defaults are stand-ins.
        signature = inspect.signature(private_copy(calls.outside(), inner, hooks) if has_defaults else function)
        bound = signature.bind(*args, **kwargs)
    except (TypeError, ValueError) as error:
        raise fail(f"{name}(): {error}", "pass an argument for each of its parameters.", TypeError) from None
    if has_defaults:
        bound.apply_defaults()
    for key in sorted(bound.kwargs.keys() & kwargs.keys()):
        cause = f"`{name}` has a custom derivative, whose rule cannot be given the keyword argument `{key}`."
        raise fail(cause, "make it a positional parameter, and list it in nondiff_argnums if need be.", TypeError)
    return bound.args


class custom_jvp(_Custom):
    """`fun`, with the forward derivative that `defjvp` gives it. Its reverse derivative follows from that.

    The arguments at the positions `nondiff_argnums` have no derivative, and may be anything.
    """

    _call = JvpCall

    def defjvp(self, jvp: _F) -> _F:
        """`jvp(*nondiff_arguments, primals, tangents)` returns the result, and a tangent that is linear in theirs."""
        self._define("defjvp", jvp)
        return jvp


class custom_vjp(_Custom):
    """`fun`, with the reverse derivative that `defvjp` gives it. Its forward derivative follows from that.

    The arguments at the positions `nondiff_argnums` have no derivative, and may be anything.
    With `reverse_only`, forward mode differentiates `fun` itself, which suits a rule that is only there to be faster.
    """

    _call = VjpCall

    def __init__(
        self, fun: _Function | None = None, nondiff_argnums: Sequence[int] = (), *, reverse_only: bool = False
    ) -> None:
        super().__init__(fun, nondiff_argnums)
        self._reverse_only = bool(reverse_only)

    def defvjp(self, fwd: _Function, bwd: _Function) -> None:
        """`fwd(*arguments)` returns the result and a pytree of residuals.

        `bwd(*nondiff_arguments, residuals, cotangent)` returns a tuple, with a cotangent for each other argument. None
        is a cotangent of zeros.
        """
        self._define("defvjp", fwd, bwd)

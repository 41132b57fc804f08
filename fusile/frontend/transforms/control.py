"""Loops and branches that are compiled as such, and `stop_gradient`."""

from __future__ import annotations

import copy
import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from mlir import ir

from fusile.backends.triton.arrays import DeviceArray
from fusile.dialects import sizes
from fusile.dialects.control import Body
from fusile.dialects.reading import type_of
from fusile.dialects.sizes import Size
from fusile.dialects.types import BOOL, INT64, TensorType
from fusile.frontend import devices, pytrees
from fusile.frontend.arrays import Tracer, known, values
from fusile.frontend.arrays.convert import as_tracer, as_value, to_size
from fusile.frontend.arrays.weak import weakened
from fusile.frontend.jit import is_eager
from fusile.frontend.numpy.common import without_derivative
from fusile.frontend.scalars import NUMBERS, Scalar
from fusile.frontend.trace import active, current, thread_state
from fusile.frontend.transforms import agreement, effects, stepping
from fusile.frontend.transforms.bodies import Split, invoke, shielded, split, trace_body
from fusile.frontend.transforms.transformed import run

_Function = Callable[..., Any]


def cond(pred: Any, true_fun: _Function, false_fun: _Function, *operands: Any) -> Any:
    """`true_fun(*operands) if pred else false_fun(*operands)`. Only one runs, but both must give the same types."""
    agreement.require_functions(true_fun=true_fun, false_fun=false_fun)
    return _dispatch("cond", _cond, stepping.cond, pred, true_fun, false_fun, *operands)


def while_loop(cond_fun: _Function, body_fun: _Function, init_val: Any) -> Any:
    """`val = body_fun(val)` for as long as `cond_fun(val)`, from `init_val`. It returns the last `val`."""
    agreement.require_functions(cond_fun=cond_fun, body_fun=body_fun)
    return _dispatch("while_loop", _while_loop, stepping.while_loop, cond_fun, body_fun, init_val)


def fori_loop(lower: Any, upper: Any, body_fun: _Function, init_val: Any, *, unroll: int | None = None) -> Any:
    """`val = body_fun(i, val)` for each `i` in `range(lower, upper)`, from `init_val`. It returns the last `val`.

    It has reverse derivatives unless a bound depends on an array's value or on an outer loop's index. `unroll` is
    JAX's hint, and has no effect.
    """
    agreement.require_functions(body_fun=body_fun)
    return _dispatch("fori_loop", _fori_loop, stepping.fori_loop, lower, upper, body_fun, init_val)


def scan(
    f: _Function, init: Any, xs: Any = None, length: Any = None, reverse: bool = False, unroll: int = 1
) -> tuple[Any, Any]:
    """`carry, y = f(carry, x)` for each row `x` of `xs`, from `init`. It returns the last carry, and the `y` stacked.

    `length` counts the turns if there is no `xs`. With `reverse`, the rows are taken, and filled, from the last.
    `unroll` is JAX's hint, and has no effect.
    """
    agreement.require_functions(f=f)
    return _dispatch("scan", _scan, functools.partial(stepping.scan, _scan), f, init, xs, length, reverse)


def stop_gradient(x: Any) -> Any:
    """A copy of the pytree, which derivatives take for a constant."""
    found, structure = pytrees.flatten(x)
    return structure.unflatten(_stopped(leaf) for _, leaf in found)


def _stopped(x: Any) -> Any:
    if isinstance(x, Tracer):
        return weakened(without_derivative(x), x.is_strict) if x.is_weak else without_derivative(x)
    return copy.copy(x) if isinstance(x, np.ndarray | DeviceArray) else x


def _dispatch(name: str, traced: _Function, plain: _Function, *args: Any) -> Any:
    if not active() and is_eager():
        thread_state.eager_transforms += 1
        return devices.call_on_host(plain, args, {})
    return run(name, traced, *args)


def _cond(pred: Any, true_fun: _Function, false_fun: _Function, *operands: Any) -> Any:
    def branch(function: _Function, name: str, when: bool) -> tuple[Body, Split] | None:
        """None if it fails on this call's numbers, and Python can tell that it does not run."""
        with effects.refused(function):
            try:
                return trace_body(lambda: invoke(function, *shielded(operands)), [], stem="branch", result=f"{name}()")
            except (ArithmeticError, LookupError, ValueError):
                if type(pred) not in (Scalar, *NUMBERS) or bool(pred) == when:
                    raise
        return None

    truth = _truth(pred, "pred").load()
    traced = list(filter(None, [branch(true_fun, "true_fun", True), branch(false_fun, "false_fun", False)]))
    if len(traced) == 1:
        ((taken, result),) = traced
        return result.rebuild(current().builder.inline(taken, []), keep_weak=True)
    (then, first), (otherwise, second) = traced
    result = agreement.merged(first, second)
    made = current().builder.if_(truth, _giving(then, result.types), _giving(otherwise, result.types))
    return result.rebuild(made, keep_weak=True)


def _while_loop(cond_fun: _Function, body_fun: _Function, init_val: Any) -> Any:
    return _repeat(lambda val: invoke(cond_fun, val), lambda val: invoke(body_fun, val), init_val, [cond_fun, body_fun])


def _fori_loop(lower: Any, upper: Any, body_fun: _Function, init_val: Any) -> Any:
    start, stop = _bound(lower, "lower"), _bound(upper, "upper")
    if start is None or stop is None:
        current().outside.has_open_count = True
        first, end = (weakened(Tracer.new(as_value(bound, INT64), scalar=True)) for bound in (lower, upper))
        return _repeat(
            lambda val, i: i < end, lambda val, i: (invoke(body_fun, i, val), i + 1), init_val, [body_fun], first
        )
    count = sizes.maximum(0, stop - start)

    def step(val: Any, turn: Tracer) -> tuple[Any, None]:
        index = turn.load() if start == 0 else values.op("add", turn.load(), values.filled(start))
        current().intervals[turn.load()] = 0, stop - start - 1
        return invoke(body_fun, weakened(Tracer.new(index, scalar=True)), val), None

    turns = split(Tracer.new(values.op("iota", shape=(count,))), "turns")
    return _scanned(step, split(init_val, "init_val"), turns, count, False, body_fun, "body_fun()")[0]


def _bound(bound: Any, name: str) -> Size | None:
    """It is None if it depends on an array's value."""
    agreement.require_scalar(split(bound, name), "iu", "an integer")
    return None if isinstance(bound, Tracer) and not known.is_known(bound.load()) else to_size(bound)


def _scan(f: _Function, init: Any, xs: Any, length: Any, reverse: Any) -> tuple[Any, Any]:
    def step(carry: Any, x: Any) -> tuple[Any, Any]:
        return agreement.require_pair(invoke(f, carry, x))

    rows = split(xs, "xs")
    count = agreement.scan_length(rows, None if length is None else to_size(length))
    return _scanned(step, split(init, "init"), rows, count, bool(reverse), f, "f()[0]")


def _scanned(
    step: _Function, carry: Split, rows: Split, count: Size, reverse: bool, user: _Function, name: str
) -> tuple[Any, Any]:
    types = [TensorType(shape[1:], dtype) for shape, dtype in rows.types]
    row = dataclasses.replace(rows, types=types, scalars=[True] * len(types))
    body, carry, ys = _settled(step, carry, row, [user], name)
    stacks = [values.restate(value, (count, *type_.shape)) for value, type_ in zip(rows.values, types)]
    made = current().builder.scan(count, carry.values, stacks, body, reverse)
    return carry.rebuild(made[: len(carry.types)], keep_weak=True), ys.rebuild(made[len(carry.types) :])


def _repeat(holds: _Function, step: _Function, init_val: Any, users: list[_Function], *counter: Tracer) -> Any:
    """A while loop. With a counter, both functions take it after the carry, and `step` returns it after the carry."""

    def turn(val: Any, counted: tuple[Any, ...]) -> tuple[Any, Any]:
        result = step(val, *counted)
        return (result[0], result[1:]) if counted else (result, ())

    counted = split(counter, "counter")
    body, carry, _ = _settled(turn, split(init_val, "init_val"), counted, users, "body_fun()")
    with effects.refused(*users):
        test, _ = trace_body(
            lambda val, rest: _truth(holds(val, *rest), "cond_fun()"), [carry, counted], stem="test", repeats=True
        )
    made = current().builder.while_([*carry.values, *counted.values], test, body)
    return carry.rebuild(made[: len(carry.types)], keep_weak=True)


def _settled(step: _Function, carry: Split, row: Split, users: list[_Function], name: str) -> tuple[Body, Split, Split]:
    """The body of `carry, y = step(carry, row)`, the first carry in the types that the body keeps, and `y`.

    A Python number in the carry takes the dtype that the body gives it, and then the body is traced again.
    """
    parts: list[Split] = []

    def turn(*given: Any) -> tuple[Any, Any]:
        following, y = step(*given)
        parts[:] = split(following, name), split(y, "f()[1]")
        return following, y

    while True:
        with effects.refused(*users):
            body, _ = trace_body(turn, [carry, row], repeats=True)
        kept = agreement.carried(carry, parts[0])
        if (kept.types, kept.weak) == (carry.types, carry.weak):
            return _giving(body, carry.types + parts[1].types, repeats=True), carry, parts[1]
        first = [_converted(value, type_) for value, type_ in zip(carry.values, kept.types)]
        carry = dataclasses.replace(kept, values=first)


def _truth(pred: Any, name: str) -> Tracer:
    agreement.require_scalar(split(pred, name))
    return Tracer.new(values.cast(as_tracer(pred).load(), BOOL), scalar=True)


def _converted(value: ir.Value, type_: TensorType) -> ir.Value:
    """It is a Python number if its dtype differs."""
    if values.dtype_of(value) == type_.dtype:
        return values.restate(value, type_.shape)
    return as_value(weakened(Tracer.new(value, scalar=True)), type_.dtype)


def _giving(body: Body, types: Sequence[TensorType], repeats: bool = False) -> Body:
    """`body`, with its results in the types that were agreed."""
    if list(map(type_of, body.results)) == list(types):
        return body
    trace = current()

    def fill(*parameters: ir.Value) -> list[ir.Value]:
        return list(map(_converted, trace.builder.inline(body, parameters), types))

    return trace.builder.body(list(map(type_of, body.parameters)), fill, body.stem, repeats)

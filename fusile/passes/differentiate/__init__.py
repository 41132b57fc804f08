"""Derivatives of a body, written into the function that a builder has open.

Both modes write only ops of the array dialect, so they apply to their own output, to any order. A tangent or a
cotangent of None is a zero.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

from mlir import ir

from fusile.dialects import reading
from fusile.dialects.builder import new_module
from fusile.dialects.control import Body
from fusile.dialects.flow import FlowBuilder
from fusile.dialects.reading import Op, type_of
from fusile.passes.differentiate.attention import checkpoint_attention
from fusile.passes.differentiate.cotangents import Tape
from fusile.passes.differentiate.dependence import is_float
from fusile.passes.differentiate.tangents import push
from fusile.passes.differentiate.writer import Derivatives, Values, Writer
from fusile.passes.rewrite import main_of
from fusile.passes.target import Target


def forward(
    b: FlowBuilder,
    body: Body,
    primals: Sequence[ir.Value],
    tangents: Sequence[ir.Value | None],
    count: int | None = None,
) -> tuple[Values, Derivatives]:
    """The body's results, and their tangents, or those of the first `count`."""
    given = [tangent if is_float(x) else None for x, tangent in zip(primals, tangents, strict=True)]
    given += [None] * len(body.captures)
    location, wanted = b.location, [is_float(x) and (count is None or n < count) for n, x in enumerate(body.results)]
    results, found = push(Writer(b), body.function, [*primals, *body.captures], given, wanted)
    b.location = location
    return results, found[:count]


def reverse(
    b: FlowBuilder, body: Body, primals: Sequence[ir.Value], wanted: Sequence[bool]
) -> tuple[Values, Callable[[Sequence[ir.Value | None]], Derivatives]]:
    """The body's results, and a pullback from their cotangents to those of the `wanted` primals.

    The pullback may be called any number of times, in this frame or in one inside it.
    """
    location, flags = b.location, [flag and is_float(x) for x, flag in zip(primals, wanted, strict=True)]
    w = Writer(b)
    tape = Tape.of(w, checkpoint_attention(w, body), primals, flags)
    b.location = location

    def pullback(cotangents: Sequence[ir.Value | None]) -> Derivatives:
        w.coverage.whole.update(g for g in cotangents if g is not None and w.constant_of(g))
        location, found = b.location, tape.w.narrowed(tape.pull(cotangents), primals)
        b.location = location
        return found

    return tape.results, pullback


def jvp(module: ir.Module, target: Target) -> ir.Module:
    """Give `main` a tangent for each float argument, and have it return one for each float result too."""
    b, body, primals = _restarted(module)
    results, tangents = forward(b, body, primals, _arguments_for(b, primals))
    return _finished(b, results, results, tangents)


def vjp(module: ir.Module, target: Target) -> ir.Module:
    """Give `main` a cotangent for each float result, and have it return one for each float argument too."""
    b, body, primals = _restarted(module)
    results, pullback = reverse(b, body, primals, [True] * len(primals))
    return _finished(b, results, primals, pullback(_arguments_for(b, results)))


def _restarted(module: ir.Module) -> tuple[FlowBuilder, Body, Values]:
    """A new module's builder, `main` as a body of it, and its arguments."""
    b, main = FlowBuilder(new_module(reading.symbols(module))), main_of(module)

    def adopt(body: Body) -> Body:
        def fill(*parameters: ir.Value) -> Values:
            values = body.bind(parameters, lambda value: value)
            for step in body.function.steps:
                if isinstance(step, Op):
                    b.repeat_step(step, values)
                else:
                    bodies = [adopt(inner.moved(values.__getitem__)) for inner in step.bodies]
                    values.update(zip(step.results, b.control_like(step, values, bodies)))
            return [values[result] for result in body.results]

        return b.body(list(map(type_of, body.parameters)), fill, body.stem)

    primals = list(b.arguments_like(main).values())
    return b, adopt(Body(main, [])), primals


def _arguments_for(b: FlowBuilder, values: Values) -> Derivatives:
    return [b.argument(type_of(x)) if is_float(x) else None for x in values]


def _finished(b: FlowBuilder, results: Values, values: Values, derivatives: Derivatives) -> ir.Module:
    b.finish(results + [Writer(b).dense(found, x) for x, found in zip(values, derivatives) if is_float(x)])
    return b.module

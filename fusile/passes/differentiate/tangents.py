"""Forward mode: each step is followed by the steps that give its tangents."""

from __future__ import annotations

import functools
from collections.abc import Sequence

from mlir import ir

from fusile.dialects.control import Body, Call, If, Scan, While
from fusile.dialects.groups import GROUPED
from fusile.dialects.reading import Function, Op
from fusile.passes.differentiate import folds
from fusile.passes.differentiate.cotangents import Tape
from fusile.passes.differentiate.dependence import is_float, sources
from fusile.passes.differentiate.groups import grouped_product
from fusile.passes.differentiate.slopes import SLOPES, times_slope
from fusile.passes.differentiate.transposes import is_linear
from fusile.passes.differentiate.writer import Derivatives, Values, Writer, chooses, require_derivative


def push(
    w: Writer, function: Function, primals: Values, tangents: Derivatives, wanted: Sequence[bool]
) -> tuple[Values, Derivatives]:
    """The results, and the tangents of those that are wanted. Captures count as arguments."""
    varied = w.dependence.between(function, [tangent is not None for tangent in tangents], wanted)
    sweep = _Sweep(w, dict(zip(function.arguments, primals)), varied)
    sweep.tangents.update((x, tangent) for x, tangent in zip(function.arguments, tangents) if x in varied)
    for step in function.steps:
        w.b.location = step.location
        if varied.isdisjoint(step.results):
            w.repeat(step, sweep.values)
        elif isinstance(step, Op):
            w.repeat(step, sweep.values)
            sweep.tangents[step.result] = sweep.of_op(step)
        elif isinstance(step, If):
            sweep.branch(step)
        elif isinstance(step, Call):
            sweep.call(step)
        else:
            sweep.loop(step)
    return sweep.primals_of(function.results), sweep.tangents_of(function.results)


class _Sweep:
    def __init__(self, w: Writer, values: dict[ir.Value, ir.Value], varied: set[ir.Value]) -> None:
        self.w, self.values, self.varied = w, values, varied
        self.tangents: dict[ir.Value, ir.Value | None] = {}

    def primals_of(self, values: Values) -> Values:
        return [self.values[x] for x in values]

    def tangents_of(self, values: Values) -> Derivatives:
        return [self.tangents.get(x) for x in values]

    def dense(self, values: Values) -> Values:
        return [self.w.dense(self.tangents.get(x), x) for x in values]

    def of_op(self, op: Op) -> ir.Value | None:
        w, operands, tangents = self.w, self.primals_of(op.operands), self.tangents_of(op.operands)
        given = {n: tangent for n in sources(op) if (tangent := tangents[n]) is not None}
        require_derivative(op)
        if not given:
            return None
        if is_linear(op):
            mixed = [w.dense(tangents[n], x) if n in sources(op) else x for n, x in enumerate(operands)]
            tangent = w.op(op.name, *mixed, **op.attributes)
            if op.name == "where":
                w.masked.add(tangent)
            return tangent
        if op.name in SLOPES:
            terms = [times_slope(w, t, op.name, n, operands, self.values[op.result]) for n, t in given.items()]
        elif op.name in GROUPED:
            terms = [grouped_product(w, op.name, [*operands[:n], t, *operands[n + 1 :]]) for n, t in given.items()]
        elif op.name == "contract":
            pairs = [(t, operands[1]) if n == 0 else (operands[0], t) for n, t in given.items()]
            terms = [w.contract(*pair, **op.attributes) for pair in pairs]
        elif op.name == "cumulate":
            return folds.push_cumulate(w, op, operands[0], self.values[op.result], given[0])
        elif op.name == "reduce":
            weighted = w.scaled(given[0], folds.weights(w, op, operands[0]))
            return w.op("reduce", weighted, combine="add", axes=op.attributes["axes"])
        else:
            body = folds.as_scan(w, op)
            tangents += [None] * len(body.captures)
            _, (found,) = push(w, body.function, operands + body.captures, tangents, [True])
            return found
        return functools.reduce(w.add, terms)

    def through(self, body: Body, given: list[int], made: list[int], *parameters: ir.Value) -> Values:
        """Write a body. The tangents of the parameters at `given` follow them, as do those of the results at `made`."""
        count = len(body.parameters)
        known = dict(zip(given, parameters[count:]))
        primals = [*parameters[:count], *self.primals_of(body.captures)]
        tangents = [*map(known.get, range(count)), *self.tangents_of(body.captures)]
        results, found = push(self.w, body.function, primals, tangents, [n in made for n in range(len(body.results))])
        return results + [self.w.dense(found[n], results[n]) for n in made]

    def among(self, values: Values) -> list[int]:
        return [n for n, x in enumerate(values) if x in self.varied]

    def note(self, results: Values, made: list[int], found: Values) -> None:
        self.values.update(zip(results, found))
        self.tangents.update(zip([results[n] for n in made], found[len(results) :]))

    def branch(self, step: If) -> None:
        made = self.among(step.results)
        arms = (functools.partial(self.through, body, [], made) for body in step.bodies)
        self.note(step.results, made, self.w.branch(self.values[step.predicate], *arms))

    def loop(self, step: Scan | While) -> None:
        """A loop has its carries before its rows, so the tangents of the carries move up to join them."""
        w, count, rows = self.w, len(step.carries), step.rows if isinstance(step, Scan) else []
        carried, _ = w.dependence.in_loop(step, self.varied, [x in self.varied for x in step.results])
        given, made = (
            carried + [n for n in self.among(values) if n >= count] for values in (step.carries + rows, step.results)
        )
        width = count + len(carried)

        def moved_up(values: Values, primals: int) -> Values:
            end = primals + len(carried)
            return [*values[:count], *values[primals:end], *values[count:primals], *values[end:]]

        def moved_down(values: Sequence[ir.Value], primals: int) -> Values:
            end = primals + len(carried)
            return [*values[:count], *values[width:end], *values[count:width], *values[end:]]

        def turn(*parameters: ir.Value) -> Values:
            results = self.through(step.body, given, made, *moved_down(parameters, count + len(rows)))
            return moved_up(results, len(step.results))

        inputs = step.carries + rows
        operands = moved_up(self.primals_of(inputs) + self.dense([inputs[n] for n in given]), len(inputs))
        body = w.body(operands, turn, "loop", len(operands) - width, chooses(step))
        if isinstance(step, Scan):
            results = w.b.scan(step.length, operands[:width], operands[width:], body, step.reverse)
        else:
            test = step.test.moved(self.values.__getitem__)
            results = w.b.while_(operands, w.body(operands, lambda *now: w.inline(test, now[:count]), "test"), body)
        self.note(step.results, made, moved_down(w.inherit(results, body.results), len(step.results)))

    def call(self, step: Call) -> None:
        w, primals, count = self.w, self.primals_of(step.arguments), len(step.results)
        given, made, rule = self.among(step.arguments), self.among(step.results), w.rule_of(step, self.varied)
        if rule is None or rule.reverse_only:
            operands = primals + self.dense([step.arguments[n] for n in given])
            body = w.body(operands, functools.partial(self.through, step.body, given, made), step.body.stem)
            self.note(step.results, made, w.inherit(w.b.apply(operands, body, step.is_checkpoint), body.results))
            return
        first, *rest = rule.write()
        tangents: Derivatives
        if rule.kind == "jvp":
            results = w.inline(first, primals + self.dense(step.arguments))
            tangents = list(results[count:])
        elif rule.is_linear:
            results, pairs = w.inline(first, primals), zip(step.arguments, primals, self.dense(step.arguments))
            tangents = list(w.inline(first, [tangent if is_float(x) else primal for x, primal, tangent in pairs]))
        else:
            # The backward function is linear in the cotangents, and its transpose is the derivative.
            results = w.inline(first, primals)
            residuals, flags = results[count:], [n in made and is_float(x) for n, x in enumerate(step.results)]
            probes = list(map(w.probe, step.results, flags))
            tape = Tape.of(w.transposing(), rest[0], residuals + probes, [False] * len(residuals) + flags)
            tangents = w.narrowed(tape.pull(self.tangents_of(step.arguments))[len(residuals) :], step.results)
        self.values.update(zip(step.results, results))
        self.tangents.update((step.results[n], tangents[n]) for n in made)

"""Reverse mode: the steps are made in order, and then their transposes from the last to the first."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import TypeAlias

from mlir import ir

from fusile.dialects.array import split_subscripts
from fusile.dialects.control import Body, Call, If, Rule, Scan, While
from fusile.dialects.groups import GROUPED
from fusile.dialects.opdef import Role
from fusile.dialects.reading import Function, Op, Step
from fusile.passes.differentiate import folds
from fusile.passes.differentiate.attention import pull_product
from fusile.passes.differentiate.branches import Key, known_in
from fusile.passes.differentiate.convolutions import pull_convolution
from fusile.passes.differentiate.dependence import is_float, sources
from fusile.passes.differentiate.groups import pull_grouped
from fusile.passes.differentiate.pooling import pull_pooling
from fusile.passes.differentiate.scans import ReversedScan
from fusile.passes.differentiate.slopes import SLOPES, times_slope
from fusile.passes.differentiate.transposes import TRANSPOSES, Use, is_linear
from fusile.passes.differentiate.writer import Derivatives, Sums, Values, Writer, refusal, require_derivative

Known: TypeAlias = Mapping[Key, ir.Value]
Pullback: TypeAlias = Callable[[Derivatives, Sums], None]
"""Given the cotangents of a step's results, adds to those of its operands."""
Postpone: TypeAlias = Callable[[ir.Value, ir.Value, ir.Value, str], bool]
"""Offered a value, and a contraction to add to its cotangent, as operands and subscripts. True if it takes it."""


class Tape:
    """The steps of a function that have been made, and the counterpart of each of their values."""

    def __init__(self, w: Writer, function: Function, values: dict[ir.Value, ir.Value], varied: set[ir.Value]) -> None:
        self.w, self.function, self.values, self.varied = w, function, values, varied
        self._steps: list[tuple[Step, Pullback | None]] = []

    @classmethod
    def of(
        cls,
        w: Writer,
        body: Body,
        primals: Sequence[ir.Value],
        varied: Sequence[bool],
        wanted: Sequence[bool] = (),
        known: Known | None = None,
    ) -> Tape:
        """Make all of a body. `varied` may go on to its captures. Unless `wanted` says, any float has a cotangent."""
        function = body.function
        flags = [*varied, *[False] * (len(function.arguments) - len(varied))]
        between = w.dependence.between(function, flags, wanted or list(map(is_float, function.results)))
        tape = cls(w, function, body.bind(primals, lambda value: value), between)
        tape.record(function.steps, known)
        return tape

    @property
    def results(self) -> Values:
        return [self.values[x] for x in self.function.results]

    def record(self, steps: Sequence[Step], known: Known | None = None) -> None:
        """Make `steps`. The `known` results are not computed again."""
        known = known or {}
        for step in steps:
            is_varied, self.w.b.location = not self.varied.isdisjoint(step.results), step.location
            if is_varied and not isinstance(step, Op):
                self._steps.append((step, self._record_control(step, known)))
            elif not step.results or not all(x in known for x in step.results):
                self.w.repeat(step, self.values)
            if is_varied and isinstance(step, Op):
                self._steps.append((step, None))
            self.values.update((x, known[x]) for x in step.results if x in known)

    def pull(self, cotangents: Sequence[ir.Value | None], totals: Sequence[ir.Value | None] = ()) -> Derivatives:
        """The cotangents of the arguments, captures included, added to their `totals` so far."""
        sums = Sums(self.w, self.varied)
        sums.seed(self.function.arguments, totals)
        sums.add(self.function.results, cotangents)
        self.unwind(sums)
        return list(map(sums.get, self.function.arguments))

    def unwind(self, sums: Sums, postpone: Postpone | None = None) -> None:
        for step, pullback in reversed(self._steps):
            cotangents, self.w.b.location = sums.take(step.results), step.location
            if all(g is None for g in cotangents):
                continue
            if isinstance(step, Op):
                self._pull_op(step, cotangents[0], sums, postpone)
            elif pullback is not None:
                pullback(cotangents, sums)

    def _pull_op(self, op: Op, g: ir.Value, sums: Sums, postpone: Postpone | None) -> None:
        require_derivative(op)
        w, operands = self.w, [self.values[x] for x in op.operands]
        if op.name == "scatter" and not is_linear(op):
            tape = Tape.of(w.recomputing(), folds.as_scan(w, op), operands, self._flags(op.operands))
            sums.add(op.operands, tape.pull([g]))
            return
        if op.name == "slice" and (pulled := pull_pooling(w, op, g)):
            sums.add(pulled[:1], pulled[1:])
            return
        # An update is read from `g` before its place in `g` is cleared.
        for position in reversed(sources(op)):
            if (x := op.operands[position]) not in self.varied:
                continue
            use = Use(op, operands, position, w.type_of(operands[position]))
            if is_linear(op):
                sums[x] = TRANSPOSES[op.name](w, use, g, sums.get(x))
            elif op.name in SLOPES:
                sums.add([x], [times_slope(w, g, op.name, position, operands, self.values[op.result])])
            elif op.name == "cumulate":
                sums.add([x], [folds.pull_cumulate(w, op, operands[0], self.values[op.result], g)])
            elif op.name == "reduce":
                sums.add([x], [w.scaled(TRANSPOSES["reduce"](w, use, g, None), folds.weights(w, op, operands[0]))])
            elif op.name in GROUPED:
                sums.add([x], [pull_grouped(w, op.name, position, w.dense(g, op.result), operands)])
            else:
                left, right, result = split_subscripts(op.attributes["subscripts"])
                g = w.dense(g, op.result)
                if pulled := pull_convolution(w, op, position, g, self.values):
                    sums.add(pulled[:1], pulled[1:])
                    continue
                factors = [(g, operands[1], f"{result},{right}->{left}"), (operands[0], g, f"{left},{result}->{right}")]
                if self.function in w.attentions:
                    sums.add([x], [pull_product(w, op.result in self.function.results, position, *factors[position])])
                elif not (postpone and postpone(x, *factors[position])):
                    sums.add([x], [w.contract(*factors[position])])

    def _flags(self, values: Values) -> list[bool]:
        return [x in self.varied for x in values]

    def _record_control(self, step: Scan | While | If | Call, known: Known) -> Pullback:
        if isinstance(step, Scan):
            return ReversedScan(self, step).pull
        if isinstance(step, Call) and (rule := self.w.rule_of(step, self.varied)):
            return self._record_custom(step, rule)
        if isinstance(step, Call) and not step.is_checkpoint:
            given = [self.values[x] for x in step.operands]
            tape = Tape.of(self.w, Body(step.body.function, []), given, self._flags(step.operands))
            self.values.update(zip(step.results, tape.results))
            return lambda cotangents, sums: sums.add(step.operands, tape.pull(cotangents, sums.take(step.operands)))
        self.w.repeat(step, self.values)
        if isinstance(step, While):
            return functools.partial(_refuse_while, step)
        if isinstance(step, If):
            return functools.partial(self._pull_branch, step, known)
        return functools.partial(self._pull_checkpoint, step)

    def _recompute(
        self,
        body: Body,
        operands: Values,
        given: Values,
        cotangents: Derivatives,
        sums: Sums,
        known: Known | None = None,
    ) -> None:
        """Make `body` again on `given`, the counterparts of `operands`, and add to their cotangents."""
        wanted = [g is not None for g in cotangents]
        tape = Tape.of(self.w.recomputing(), Body(body.function, []), given, self._flags(operands), wanted, known)
        sums.add(operands, tape.pull(cotangents, sums.take(operands)))

    def _pull_checkpoint(self, step: Call, cotangents: Derivatives, sums: Sums) -> None:
        given = [_again(self.w, self.values[x]) for x in step.operands]
        self._recompute(step.body, step.operands, given, cotangents, sums)

    def _pull_branch(self, step: If, known: Known, cotangents: Derivatives, sums: Sums) -> None:
        varied = [x for x in dict.fromkeys(step.operands) if x in self.varied]
        totals = sums.take(varied)

        def arm(number: int) -> Values:
            body, own = step.bodies[number], Sums(self.w, self.varied)
            own.add(varied, totals)
            self._recompute(
                body,
                body.captures,
                [self.values[x] for x in body.captures],
                cotangents,
                own,
                known_in(step, number, known),
            )
            return [self.w.total(own.get(x), x) for x in varied]

        arms = (functools.partial(arm, number) for number in range(2))
        sums.add(varied, self.w.branch(self.values[step.predicate], *arms))

    def _record_custom(self, step: Call, rule: Rule) -> Pullback:
        w, primals, count = self.w, [self.values[x] for x in step.arguments], len(step.results)
        first, *rest = rule.write()
        if rule.kind == "vjp":
            made = w.inline(first, primals)
            self.values.update(zip(step.results, made))
            return lambda cotangents, sums: sums.add(
                step.arguments, w.inline(rest[0], [*made[count:], *map(w.dense, cotangents, step.results)])
            )
        # The rule is linear in the tangents, so its transpose is its own reverse derivative along them.
        varied = self._flags(step.arguments)
        operands, flags = [*primals, *map(w.probe, primals, varied)], [False] * len(primals) + varied
        tape = Tape.of(w.transposing(), first, operands, flags, [False] * count + self._flags(step.results))
        self.values.update(zip(step.results, tape.results))
        return lambda cotangents, sums: sums.add(step.arguments, tape.pull([None] * count + cotangents)[len(primals) :])


def _again(w: Writer, x: ir.Value) -> ir.Value:
    made = w.b.producers.get(x)
    return x if made and made.definition.role is Role.SOURCE else w.op("again", x, number=len(w.b.producers))


def _refuse_while(step: While, cotangents: Derivatives, sums: Sums) -> None:
    raise refusal(
        step,
        "A reverse derivative passes through this loop, whose number of turns is not known before it runs.",
        "use fs.scan, or fs.fori_loop with bounds that are Python integers or sizes; or use fs.jvp or fs.jacfwd. "
        "If a bound depends on an outer loop's index, loop to the full bound and mask the extra turns with fs.cond.",
    )

"""Makes a function again, with something else in the place of each match."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TypeAlias

from mlir import ir

from fusile.dialects.control import Body, Call, If
from fusile.dialects.flow import FlowBuilder
from fusile.dialects.reading import Function, Op, Step, type_of
from fusile.dialects.sizes import Size
from fusile.passes.idioms.attention.search import Match, Search
from fusile.passes.idioms.attention.terms import Label, arranged, flat, reshaped

Values: TypeAlias = dict[ir.Value, ir.Value]
Write: TypeAlias = Callable[[Match, Values, list[list[Label]]], Sequence[ir.Value]]
"""Writes a match's results, given the counterparts of what it loads, and the axes that each result is to have."""


class Survey:
    """The attention in a function, and in the bodies under it."""

    def __init__(
        self,
        function: Function,
        typical: Callable[[Size], int],
        wants: Callable[[Match], bool] = lambda match: True,
        outer: Mapping[ir.Value, Op] | None = None,
        may_cross: bool = False,
    ) -> None:
        """Given `outer`, a body sees how its captures are made, so that a mask is known even if it is made outside."""
        self._function, self._steps = function, _live(function)
        self.search = Search(self._steps, function.results, typical, outer, may_cross)
        self.matches = list(filter(wants, self.search.matches))
        self._bodies = {
            body.function: Survey(
                body.function, typical, wants, None if outer is None else self._around(body), may_cross
            )
            for step in self._steps
            if not isinstance(step, Op) and not (isinstance(step, Call) and step.rule is not None)
            for body in step.bodies
        }

    def __bool__(self) -> bool:
        return any(survey.matches for survey in self)

    def __iter__(self) -> Iterator[Survey]:
        yield self
        for survey in self._bodies.values():
            yield from survey

    def _around(self, body: Body) -> dict[ir.Value, Op]:
        producers, inner = self.search.producers, body.function.arguments[len(body.parameters) :]
        replaced = {x for match in self.matches for x in match.replaced}
        visible = {x: op for x, op in producers.items() if x not in replaced}
        pairs = zip(inner, body.captures)
        return visible | {x: dataclasses.replace(visible[y], result=x) for x, y in pairs if y in visible}

    def rebuild(self, b: FlowBuilder, values: Values, write: Write) -> list[ir.Value]:
        """`values` has the counterpart of each argument."""
        places = {match.last: match for match in self.matches}
        replaced = {x for match in self.matches for x in match.replaced}
        waiting: list[Step | Match] = []
        for step in self._steps:
            if step in places:
                waiting = self._make(b, [places[step], *waiting], values, write)
            elif replaced.isdisjoint(step.results):
                waiting += self._make(b, [step], values, write)
        return [values[result] for result in self._function.results]

    def _make(self, b: FlowBuilder, steps: list[Step | Match], values: Values, write: Write) -> list[Step | Match]:
        """Returns those that must wait for the results of a match."""
        waiting = []
        for step in steps:
            if not all(x in values for x in (step.loaded if isinstance(step, Match) else step.operands)):
                waiting.append(step)
            elif isinstance(step, Match):
                b.location = step.last.location
                orders = [[x for x in flat(axes) if x in term.labels] for term, axes in step.results.values()]
                for (x, (_, axes)), made, order in zip(step.results.items(), write(step, values, orders), orders):
                    values[x] = reshaped(b, arranged(b, made, order, flat(axes)), type_of(x).shape)
            elif isinstance(step, Op):
                b.repeat_step(step, values)
            else:
                bodies = [self._body(b, body, values, write, not isinstance(step, (If, Call))) for body in step.bodies]
                values.update(zip(step.results, b.control_like(step, values, bodies)))
        return waiting if len(waiting) in (0, len(steps)) else self._make(b, waiting, values, write)

    def _body(self, b: FlowBuilder, body: Body, values: Values, write: Write, repeats: bool) -> Body:
        survey = self._bodies.get(body.function)
        if survey is None:
            return body.moved(values.__getitem__)

        def fill(*parameters: ir.Value) -> list[ir.Value]:
            return survey.rebuild(b, values | body.bind(parameters, values.__getitem__), write)

        return b.body(list(map(type_of, body.parameters)), fill, body.stem, repeats, body.function.counter)


def _live(function: Function) -> list[Step]:
    """Control flow is made again whole, so all of its operands count."""
    needed, steps = set(function.results), []
    for step in reversed(function.steps):
        if not isinstance(step, Op) or step.result is None or step.result in needed:
            needed.update(step.operands)
            steps.append(step)
    return steps[::-1]

"""Which values differ between the members of a batch. A loop's types depend on it, so it is worked out first."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from mlir import ir

from fusile.dialects.control import Body, Call, If, Scan, While
from fusile.dialects.reading import Function, Op, Step


class Varying:
    def __init__(self) -> None:
        self._known: dict[tuple[Function, tuple[bool, ...]], list[bool]] = {}

    def of_body(self, body: Body, parameters: Sequence[bool], varies: Callable[[ir.Value], bool]) -> list[bool]:
        """For each result. `varies` answers for what it captures."""
        values = body.bind(parameters, varies)
        key = body.function, tuple(values.values())
        if key not in self._known:
            for step in body.function.steps:
                values.update(zip(step.results, self.of_step(step, values.__getitem__)))
            self._known[key] = [values[result] for result in body.results]
        return self._known[key]

    def of_step(self, step: Step, varies: Callable[[ir.Value], bool]) -> list[bool]:
        """For each result. That of a loop's carry holds for the carry in every turn too."""
        match step:
            case Call(rule=None):
                return self.of_body(step.body, list(map(varies, step.arguments)), varies)
            case Op() | Call():
                # A custom rule is not written yet, and may make any result's tangent from any argument.
                return [any(map(varies, step.operands))] * len(step.results)
            case If():
                arms = [self.of_body(body, [], varies) for body in step.bodies]
                return [varies(step.predicate) or any(pair) for pair in zip(*arms)]
        carries = list(map(varies, step.carries))
        while True:
            made = self._turn(step, carries, varies)
            widened = [before or after for before, after in zip(carries, made)]
            if widened == carries:
                return carries + made[len(carries) :]
            carries = widened

    def _turn(self, step: Scan | While, carries: list[bool], varies: Callable[[ir.Value], bool]) -> list[bool]:
        if isinstance(step, Scan):
            return self.of_body(step.body, [*carries, *map(varies, step.rows)], varies)
        if self.of_body(step.test, carries, varies)[0]:
            # Members stop at different turns, so whatever a turn changes varies.
            return [after != before for before, after in zip(step.body.parameters, step.body.results)]
        return self.of_body(step.body, carries, varies)

"""Which steps of a function, and which carries and results of its control flow, anything depends on."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

from mlir import ir

from fusile.dialects.control import Body, Call, Control, If, Scan
from fusile.dialects.reading import Function, Op, Step


class Live(NamedTuple):
    steps: list[Step]
    values: set[ir.Value]
    kept: dict[Control, list[int]]
    """The positions of the results that each control op must compute, if only for its own next turn."""


class Liveness:
    def __init__(self) -> None:
        self._known: dict[tuple[Function, frozenset[int]], Live] = {}

    def of(self, function: Function, wanted: Iterable[int] | None = None) -> Live:
        """What the checks, and the results at the `wanted` positions, depend on."""
        key = function, frozenset(range(len(function.results)) if wanted is None else wanted)
        if key not in self._known:
            live = self._known[key] = Live([], {function.results[number] for number in key[1]}, {})
            for step in reversed(function.steps):
                if isinstance(step, Op):
                    if step.result is None or step.result in live.values:
                        live.values.update(step.operands)
                        live.steps.append(step)
                    continue
                kept = {number for number, result in enumerate(step.results) if result in live.values}
                if kept or any(self.of(body.function, ()).steps for body in step.bodies):
                    live.values.update(self._operands(step, kept))
                    live.steps.append(step)
                    live.kept[step] = sorted(kept)
            live.steps.reverse()
        return self._known[key]

    def _operands(self, step: Control, kept: set[int]) -> list[ir.Value]:
        """Those that are needed. `kept` gains the carries that a loop needs."""
        if isinstance(step, If):
            return [step.predicate, *(x for body in step.bodies for x in self._used(body, [], kept).values())]
        if isinstance(step, Call):
            return list(self._used(step.body, step.arguments, kept).values())
        given = [*step.carries, *step.rows] if isinstance(step, Scan) else step.carries
        tested = {} if isinstance(step, Scan) else self._used(step.test, given, {0})
        while True:
            used = self._used(step.body, given, kept)
            carried = {number for number in (*used, *tested) if number < len(step.carries)}
            if carried <= kept:
                return [*used.values(), *tested.values(), *(x for n, x in enumerate(step.carries) if n in kept)]
            kept |= carried

    def _used(self, body: Body, given: list[ir.Value], wanted: set[int]) -> dict[int, ir.Value]:
        """By position, what is passed for each argument that the function needs."""
        needed = self.of(body.function, wanted).values
        pairs = enumerate(zip(body.function.arguments, [*given, *body.captures]))
        return {number: value for number, (argument, value) in pairs if argument in needed}

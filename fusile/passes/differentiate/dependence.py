"""Which values a derivative passes through. A set of a function's arguments is a mask, with one bit for each."""

from __future__ import annotations

import functools
import operator
from collections.abc import Collection, Iterable, Sequence

from mlir import ir

from fusile.dialects.control import Call, Control, If, Scan, While
from fusile.dialects.groups import GROUPED
from fusile.dialects.reading import Function, Op, Step, type_of
from fusile.dialects.types import BOOL, is_inexact

FLAT = ("floor", "ceil", "trunc", "rint", "floor_divide", "stop_gradient", "argreduce", "argsort", "argselect")
"""The ops whose slope is 0 wherever they have one."""

_DATA = {"where": slice(1, 3), "gather": slice(1), "scatter": slice(2), "copysign": slice(1)}
_DATA |= dict.fromkeys(GROUPED, slice(2))


def is_float(value: ir.Value) -> bool:
    """Real or complex."""
    return is_inexact(type_of(value).dtype)


def sources(op: Op) -> range:
    """The positions of the operands that a derivative comes from.

    Integers count, though only a bitcast leads to or from them, so that a float rebuilt from its bits is noticed.
    """
    if op.result is None or op.name in FLAT or op.type.dtype == BOOL:
        return range(0)
    if op.name == "cast" and is_float(op.operands[0]) != is_float(op.result):
        return range(0)
    return range(len(op.operands))[_DATA.get(op.name, slice(None))]


def _union(masks: Iterable[int]) -> int:
    return functools.reduce(operator.or_, masks, 0)


def _members(mask: int) -> list[int]:
    return [number for number in range(mask.bit_length()) if mask >> number & 1]


class Dependence:
    def __init__(self) -> None:
        self._of_functions: dict[Function, list[int]] = {}
        self._of_steps: dict[Step, list[list[ir.Value]]] = {}

    def between(self, function: Function, varied: Sequence[bool], wanted: Sequence[bool]) -> set[ir.Value]:
        """The values on a path from a varied argument to a wanted result."""
        masks = self._spread(function, map(int, varied))
        found = {x for x, is_wanted in zip(function.results, wanted, strict=True) if is_wanted and masks[x]}
        for step in reversed(function.steps):
            for result, operands in zip(step.results, self._of_step(step)):
                if result in found:
                    found.update(x for x in operands if masks[x])
        return found

    def in_loop(
        self, step: Scan | While, varied: Collection[ir.Value], wanted: Sequence[bool]
    ) -> tuple[list[int], set[ir.Value]]:
        """The positions of the carries that hold a derivative on some turn, and the body's values that do."""
        masks, count = self._over_turns(step), len(step.carries)
        given = [x in varied for x in _given_to_body(step)]
        reached = _union(mask for mask, is_wanted in zip(masks, wanted) if is_wanted)
        carried = [n for n in _members(reached) if n < count and any(given[k] for k in _members(masks[n]))]
        flags = [n in carried for n in range(count)]
        return carried, self.between(step.body.function, flags + given[count:], flags + list(wanted[count:]))

    def _spread(self, function: Function, seeds: Iterable[int]) -> dict[ir.Value, int]:
        masks = dict(zip(function.arguments, seeds, strict=True))
        for step in function.steps:
            for result, operands in zip(step.results, self._of_step(step)):
                masks[result] = _union(masks[x] for x in operands)
        return masks

    def _of_function(self, function: Function) -> list[int]:
        if function not in self._of_functions:
            masks = self._spread(function, (1 << n for n in range(len(function.arguments))))
            self._of_functions[function] = [masks[result] for result in function.results]
        return self._of_functions[function]

    def _of_step(self, step: Step) -> list[list[ir.Value]]:
        """For each result, the operands that it depends on."""
        if step not in self._of_steps:
            is_op = isinstance(step, Op)
            self._of_steps[step] = [[step.operands[n] for n in sources(step)]] if is_op else self._of_control(step)  # type: ignore[arg-type]
        return self._of_steps[step]

    def _of_control(self, step: Control) -> list[list[ir.Value]]:
        if isinstance(step, If):
            arms = [
                [[body.captures[n] for n in _members(mask)] for mask in self._of_function(body.function)]
                for body in step.bodies
            ]
            return [first + second for first, second in zip(*arms)]
        masks = self._of_function(step.body.function) if isinstance(step, Call) else self._over_turns(step)
        if isinstance(step, Call) and step.rule is not None:
            # A rule may give a slope where the function has none, as a straight-through estimator does.
            floats = _union(1 << n for n, x in enumerate(step.arguments) if is_float(x))
            masks = [mask | floats if is_float(result) else 0 for mask, result in zip(masks, step.results)]
        given = _given_to_body(step)
        return [[given[n] for n in _members(mask)] for mask in masks]

    def _over_turns(self, step: Scan | While) -> list[int]:
        """What each result depends on after any number of turns, none included."""
        count = len(step.carries)
        masks = [mask | (n < count) << n for n, mask in enumerate(self._of_function(step.body.function))]
        for via in range(count):
            masks = [mask | masks[via] if mask >> via & 1 else mask for mask in masks]
        return masks


def _given_to_body(step: Scan | While | Call) -> list[ir.Value]:
    return [*step.carries, *step.body.captures] if isinstance(step, While) else step.operands

"""A NumPy interpreter of the array dialect: the reference for what each op and each pass must compute."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from mlir import ir

from fusile.dialects import reading, sizes
from fusile.dialects.control import Body, Call, If, Scan, While
from fusile.dialects.opdef import Kind, OpDef
from fusile.dialects.reading import Function, Op, Step
from fusile.errors import CheckFailed


def evaluate(
    definition: OpDef, operands: Sequence[Any], attributes: Mapping[str, Any], symbols: Mapping[str, int]
) -> Any:
    """One op on NumPy arrays. The result may be a read-only view of an operand."""
    concrete = dict(attributes)
    for key, kind in definition.attributes.items():
        if kind is Kind.SIZE:
            concrete[key] = sizes.evaluate(attributes[key], symbols)
        elif kind in (Kind.SIZES, Kind.SHAPE):
            concrete[key] = tuple(sizes.evaluate(size, symbols) for size in attributes[key])
    if definition.evaluate is None:
        if operands[0]:
            raise CheckFailed(attributes["number"], int(operands[1]))
        return None
    with np.errstate(all="ignore"):
        return np.asarray(definition.evaluate(*operands, **concrete))


def interpret(
    module: ir.Module,
    arguments: Sequence[Any],
    symbols: Mapping[str, int] | None = None,
    observe: Callable[[Op, Any], None] | None = None,
) -> list[Any]:
    """Every result of `main`, those marked as written to an argument too. The arguments stay as they are."""
    run = Interpreter(symbols or {}, observe).run
    return [result.copy() for result in run(reading.functions(module)["main"], list(map(np.asarray, arguments)))]


class Interpreter:
    def __init__(self, symbols: Mapping[str, int], observe: Callable[[Op, Any], None] | None = None) -> None:
        self._symbols, self._observe = dict(symbols), observe

    def run(self, function: Function, arguments: Sequence[Any]) -> list[Any]:
        values = dict(zip(function.arguments, arguments))
        for step in function.steps:
            values.update(zip(step.results, self.step(step, values.__getitem__)))
        return [values[result] for result in function.results]

    def step(self, step: Step, value: Callable[[ir.Value], Any]) -> list[Any]:
        """Its results, given the array that each operand stands for."""

        def call(body: Body, arguments: Sequence[Any] = ()) -> list[Any]:
            return self.run(body.function, [*arguments, *map(value, body.captures)])

        match step:
            case Op():
                result = evaluate(step.definition, list(map(value, step.operands)), step.attributes, self._symbols)
                if self._observe and step.result is not None:
                    self._observe(step, result)
                return [result]
            case Call():
                return call(step.body, list(map(value, step.arguments)))
            case If():
                return call(step.then if value(step.predicate) else step.otherwise)
            case While():
                carries = list(map(value, step.carries))
                while call(step.test, carries)[0]:
                    carries = call(step.body, carries)
                return carries
            case Scan():
                carries, count = list(map(value, step.carries)), len(step.carries)
                stacks = [
                    np.empty([sizes.evaluate(size, self._symbols) for size in shape], dtype)
                    for shape, dtype in map(reading.type_of, step.results[count:])
                ]
                for turn in range(sizes.evaluate(step.length, self._symbols))[:: -1 if step.reverse else 1]:
                    if counter := step.body.function.counter:
                        self._symbols[counter] = turn
                    made = call(step.body, [*carries, *(value(rows)[turn, ...] for rows in step.rows)])
                    carries = made[:count]
                    for stack, row in zip(stacks, made[count:]):
                        stack[turn] = row
                return carries + stacks

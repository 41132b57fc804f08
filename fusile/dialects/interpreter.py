"""A NumPy interpreter of the array dialect: the reference for what each op and each pass must compute."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from mlir import ir

from fusile.dialects import reading, sizes
from fusile.dialects.opdef import Kind, OpDef
from fusile.dialects.reading import Function, Op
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
    functions = reading.functions(module)

    def run(function: Function, inputs: Sequence[Any]) -> list[Any]:
        values = dict(zip(function.arguments, inputs))
        for operation in function.body:
            operands = [values[operand] for operand in operation.operands]
            if callee := reading.callee(operation):
                values.update(zip(operation.results, run(functions[callee], operands)))
                continue
            op = reading.read(operation)
            values[op.result] = evaluate(op.definition, operands, op.attributes, symbols or {})
            if observe and op.result is not None:
                observe(op, values[op.result])
        return [values[result] for result in function.results]

    return [result.copy() for result in run(functions["main"], [np.asarray(argument) for argument in arguments])]

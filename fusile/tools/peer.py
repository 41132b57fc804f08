"""The array dialect printed as PyTorch code, so that a bundle can time the same formula there.

The code must not handicap PyTorch. So constants are literals, or tensors that are made once; indices are not checked;
and a product of widened float16 or bfloat16 arrays is taken in the narrow type, where the tensor cores are.
"""

from __future__ import annotations

import itertools
import re
import textwrap
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from mlir import ir

from fusile.backends.triton.runtime.example import Answer
from fusile.dialects import reading, sizes
from fusile.dialects.array import split_subscripts
from fusile.dialects.context import workspace
from fusile.dialects.control import Body, Control, If, Scan, While
from fusile.dialects.elementwise import ELEMENTWISE
from fusile.dialects.opdef import Kind, Role
from fusile.dialects.reading import Op
from fusile.dialects.types import FLOAT32, contiguous_strides, kind_of
from fusile.dialects.verify import parse

_OPERATORS = {
    **{"add": "+", "subtract": "-", "multiply": "*", "divide": "/", "power": "**"},
    **{"equal": "==", "not_equal": "!=", "less": "<", "less_equal": "<="},
}
_RENAMED = {
    "invert": "bitwise_not",
    "left_shift": "bitwise_left_shift",
    "right_shift": "bitwise_right_shift",
    "rint": "round",
}
_REDUCTIONS = {"add": "sum", "maximum": "amax", "minimum": "amin"}
_SCANS = {"add": "cumsum", "multiply": "cumprod", "maximum": "cummax", "minimum": "cummin"}

_MODULE = '''\
"""The same formula in PyTorch. You may add functions: each takes the inputs, and returns a tensor for each answer."""

from math import inf, nan

import torch
{helpers}

def functions(device):
{body}
    return [formula]
'''
_HELPERS = {
    "scan": """

def scan(body, carries, rows, turns):
    made = {}
    for turn in turns:
        results = body(*carries, *(row[turn] for row in rows))
        carries, made[turn] = results[: len(carries)], results[len(carries) :]
    return [*carries, *map(torch.stack, zip(*map(made.get, sorted(made))))]
""",
    "while_loop": """

def while_loop(test, body, carries):
    while test(*carries)[0]:
        carries = body(*carries)
    return carries
""",
}


class NoEquivalent(Exception):
    """PyTorch has nothing for an op."""


def to_torch(text: str, symbols: Mapping[str, int], answers: Sequence[Answer], paired: Sequence[int] = ()) -> str:
    """The text of `peer.py`, from that of a module in the array dialect. The `paired` arguments come as complex."""
    with workspace():
        module = parse(text)
        return _Printer(reading.functions(module)["main"], symbols).module(answers, paired)


class _Printer:
    def __init__(self, main: reading.Function, symbols: Mapping[str, int]) -> None:
        self._main, self._symbols = main, symbols
        self._names = {argument: f"x{number}" for number, argument in enumerate(main.arguments)}
        self._constants: dict[str, str] = {}
        self._statements: dict[str, str] = {}
        """What defines each name, in the function that is being printed."""
        self._numbers = itertools.count()
        self._ops: dict[ir.Value, Op] = {}
        self._narrow: dict[ir.Value, tuple[str, np.dtype]] = {}
        """For a float32 value, a variable that holds it in a narrower type."""

    def module(self, answers: Sequence[Answer], paired: Sequence[int]) -> str:
        main, writes = self._main, self._main.writes()
        for number in paired:
            self._names[main.arguments[number]] = self._define(f"torch.view_as_real(x{number})")
        targets = [self._names[argument] for argument in main.arguments]
        self._print(main)
        for value in main.results:
            source = value
            while source in self._ops and self._ops[source].definition.role is Role.REINDEX:
                source = self._ops[source].operands[0]
            is_handed_on = writes and source not in self._ops and source not in main.arguments  # By a loop or a branch.
            if is_handed_on or source in [main.arguments[position] for position in writes.values()]:
                self._names[value] = self._define(f"{self._names[value]}.clone()")  # It may be about to be overwritten.
        results = [value for number, value in enumerate(main.results) if number not in writes]
        updates = {position: self._names[main.results[number]] for number, position in writes.items()}
        returned = [
            self._view(results[number], answer) if space == "result" else f"{targets[number]}.copy_({updates[number]})"
            for answer in answers
            for space, number, _ in [answer.place]
        ]
        formula = _function("formula", [f"x{n}" for n in range(len(main.arguments))], self._statements, returned)
        return _MODULE.format(
            helpers="".join(text for name, text in _HELPERS.items() if f" {name}(" in formula),
            body=textwrap.indent(_needed(self._constants, formula), "    "),
        )

    def _print(self, function: reading.Function) -> None:
        for step in function.steps:
            if not isinstance(step, Op):
                results = self._define(self._control(step))
                self._names.update((value, f"{results}[{number}]") for number, value in enumerate(step.results))
            elif step.result is not None:
                self._ops[step.result] = step
                self._names[step.result] = self._define(self._expression(step), is_constant=not step.operands)

    def _control(self, step: Control) -> str:
        def listed(values: Sequence[ir.Value]) -> str:
            return f"[{', '.join(self._names[value] for value in values)}]"

        if isinstance(step, Scan) and step.body.function.counter:
            raise NoEquivalent("a loop whose slices change length")
        bodies = list(map(self._body, step.bodies))
        if isinstance(step, If):
            return f"{bodies[0]}() if {self._names[step.predicate]} else {bodies[1]}()"
        if isinstance(step, While):
            return f"while_loop({bodies[0]}, {bodies[1]}, {listed(step.carries)})"
        if not isinstance(step, Scan):
            return f"{bodies[0]}(*{listed(step.arguments)})"
        length = sizes.evaluate(step.length, self._symbols)
        if not length:
            raise NoEquivalent("a scan of no turns")
        turns = f"range({length}){'[::-1]' * step.reverse}"
        return f"scan({bodies[0]}, {listed(step.carries)}, {listed(step.rows)}, {turns})"

    def _body(self, body: Body) -> str:
        name, parameters = f"f{next(self._numbers)}", [f"p{next(self._numbers)}" for _ in body.parameters]
        self._names |= body.bind(parameters, self._names.__getitem__)
        self._narrow |= {x: y for x, y in body.bind([None] * len(parameters), self._narrow.get).items() if y}
        outer, self._statements = self._statements, {}
        self._print(body.function)
        outer[name] = _function(name, parameters, self._statements, [self._names[value] for value in body.results])
        self._statements = outer
        return name

    def _define(self, expression: str, is_constant: bool = False) -> str:
        if expression.isidentifier():
            return expression
        name = f"{'c' if is_constant else 'v'}{next(self._numbers)}"
        (self._constants if is_constant else self._statements)[name] = f"{name} = {expression}\n"
        return name

    def _shape(self, value: ir.Value) -> list[int]:
        return [sizes.evaluate(size, self._symbols) for size in reading.type_of(value).shape]

    def _view(self, result: ir.Value, answer: Answer) -> str:
        name, dtype, shape = self._names[result], reading.type_of(result).dtype, tuple(self._shape(result))
        if answer.dtype != dtype.name:
            raise NoEquivalent("a view of a result as another dtype")
        strides = [stride // dtype.itemsize for stride in answer.strides]
        whole = zip(shape, strides, contiguous_strides(shape))
        if answer.shape == shape and all(length < 2 or stride == dense for length, stride, dense in whole):
            return f"{name}.contiguous()"
        flipped = [axis for axis, stride in enumerate(strides) if stride < 0]
        start = sizes.evaluate(answer.place.offset, self._symbols) // dtype.itemsize
        start += sum(strides[axis] * (answer.shape[axis] - 1) for axis in flipped)
        view = f"{name}.contiguous().view(-1)[{start}:].as_strided({list(answer.shape)}, {list(map(abs, strides))})"
        return f"{view}.flip({flipped})" if flipped else view

    def _expression(self, op: Op) -> str:
        attributes = dict(op.attributes)
        for key, kind in op.definition.attributes.items():
            if kind is Kind.SIZES:
                attributes[key] = [sizes.evaluate(size, self._symbols) for size in attributes[key]]
            elif kind is Kind.SIZE:
                attributes[key] = sizes.evaluate(attributes[key], self._symbols)
        names, dtype = [self._names[operand] for operand in op.operands], op.type.dtype
        if op.definition.role is Role.REINDEX:
            if narrow := self._narrow.get(op.operands[0]):
                self._narrow[op.result] = self._define(self._reindexed(op, narrow[0], attributes)), narrow[1]
            return self._reindexed(op, names[0], attributes)
        if op.name == "cast":
            source = reading.type_of(op.operands[0]).dtype
            if dtype == FLOAT32 and kind_of(source) == "f" and source.itemsize == 2:
                self._narrow[op.result] = names[0], source
            narrow = self._narrow.get(op.operands[0])
            return narrow[0] if narrow and narrow[1] == dtype else f"{names[0]}.to(torch.{dtype.name})"
        if op.name == "contract":
            subscripts = "{},{}->{}".format(*split_subscripts(attributes["subscripts"]))
            left, right = map(self._narrow.get, op.operands)
            if left and right and left[1] == right[1]:
                product = self._define(f"torch.einsum({subscripts!r}, {left[0]}, {right[0]})")
                self._narrow[op.result] = product, left[1]
                return f"{product}.float()"
            return f"torch.einsum({subscripts!r}, {', '.join(names)})"
        return self._elementwise(op, names) if op.name in ELEMENTWISE else self._other(op, names, attributes)

    def _elementwise(self, op: Op, names: list[str]) -> str:
        if op.name in _OPERATORS:
            for side in (1, 0):
                if (source := self._ops.get(op.operands[side])) and source.name == "constant":
                    literal = _literal(source.attributes["value"])
                    names[side] = f"({literal})" if literal.startswith("-") else literal
                    break
            return f"{names[0]} {_OPERATORS[op.name]} {names[1]}"
        if op.name == "cbrt":
            return f"torch.copysign({names[0]}.abs() ** (1 / 3), {names[0]})"
        return f"torch.{_RENAMED.get(op.name, op.name)}({', '.join(names)})"

    def _reindexed(self, op: Op, x: str, attributes: Mapping[str, Any]) -> str:
        shape = self._shape(op.result)
        match op.name:
            case "again" | "stop_gradient":
                return x
            case "broadcast":
                index = [":" if axis in attributes["axes"] else "None" for axis in range(len(shape))]
                return f"{x}{_subscript(index) * ('None' in index)}.expand({shape})"
            case "transpose":
                return f"{x}.permute({list(attributes['permutation'])})"
            case "reshape":
                return f"{x}.reshape({shape})"
            case "window":
                return f"{x}.unfold({attributes['axis']}, {attributes['length']}, 1)"
            case "slice":
                return x + "".join(_region(attributes["starts"], attributes["steps"], shape))
        raise NoEquivalent(op.name)

    def _other(self, op: Op, names: list[str], attributes: Mapping[str, Any]) -> str:
        shape, dtype = self._shape(op.result), f"torch.{op.type.dtype.name}"
        combine, axis, axes = attributes.get("combine"), attributes.get("axis"), list(attributes.get("axes", ()))
        front = list(range(len(axes)))
        moved = f".movedim({axes}, {front})" * (axes != front)
        match op.name, names:
            case "constant" | "size" | "empty", _:
                value = _literal(np.asarray(attributes.get("value", 0))[()])
                return f"torch.tensor({value}, dtype={dtype}, device=device).expand({shape})"
            case "scale", [x, y]:
                return f"torch.where(({x} == 0) | ({y} == 0), 0, {x} * {y})"
            case "multiply_add", [x, y, z]:
                return f"torch.addcmul({z}, {x}, {y})"
            case "iota", _:
                return f"torch.arange({shape[0]}, device=device)"
            case "bitcast", [x]:
                return f"{x}.view({dtype})"
            case "concatenate", [x, y]:
                return f"torch.cat([{x}, {y}], {axis})"
            case "update_slice", [base, update]:
                index, flip = _region(attributes["starts"], attributes["steps"], self._shape(op.operands[1]))
                copy = self._define(f"{base}.clone(memory_format=torch.contiguous_format)")
                return f"({copy}{index}.copy_({update}{flip}), {copy})[1]"
            case "reduce", [x] if not axes:
                return x
            case "reduce", [x] if combine in _REDUCTIONS:
                return f"{x}.{_REDUCTIONS[combine]}({axes}{f', dtype={dtype}' * (combine == 'add')})"
            case "reduce", [x] if combine == "multiply":
                return x + "".join(f".prod({axis}, dtype={dtype})" for axis in sorted(axes, reverse=True))
            case "reduce", [x] if dtype == "torch.bool" and combine in ("bitwise_and", "bitwise_or"):
                return f"{x}.{'all' if combine == 'bitwise_and' else 'any'}({axes})"
            case "argreduce", [x]:
                return f"{x}.{'argmax' if combine == 'maximum' else 'argmin'}({axis})"
            case "cumulate", [x] if combine in _SCANS:
                rest = f", dtype={dtype})" if combine in ("add", "multiply") else ").values"
                return f"{x}.{_SCANS[combine]}({axis}{rest}"
            case "argsort", [x]:
                return f"{x}.argsort(dim={axis}, stable=True)"
            case "segment_of", [edges]:
                return f"torch.searchsorted({edges}.contiguous(), torch.arange({shape[0]}, device=device), right=True)"
            case "gather", [table, *indices]:
                return f"{table}{moved}{_subscript(indices)}"
            case "scatter", [base, updates, *indices] if combine in ("replace", "add"):
                back = f".movedim({front}, {axes})" * (axes != front)
                return f"{base}{moved}.index_put([{', '.join(indices)}], {updates}, {combine == 'add'}){back}"
        raise NoEquivalent(f"{op.name} with {combine}" if combine else op.name)


def _function(name: str, parameters: Sequence[str], statements: dict[str, str], results: Sequence[str]) -> str:
    body = _needed(statements, f"return [{', '.join(results)}]\n")
    return f"def {name}({', '.join(parameters)}):\n{textwrap.indent(body, '    ')}"


def _needed(statements: dict[str, str], last: str) -> str:
    """`last`, after those of the statements that it depends on."""
    needed, lines = set(re.findall(r"\w+", last)), [last]
    for name, statement in reversed(statements.items()):
        if name in needed:
            needed.update(re.findall(r"\w+", statement))
            lines.append(statement)
    return "".join(reversed(lines))


def _literal(value: Any) -> str:
    return repr(float(value) if kind_of(value.dtype) == "f" else value.item())


def _subscript(index: Sequence[str]) -> str:
    return f"[{', '.join(index)}]" if index else ""


def _region(starts: Sequence[int], steps: Sequence[int], lengths: Sequence[int]) -> tuple[str, str]:
    """A subscript with positive steps, and the flip that makes up for that."""
    index = []
    for start, step, length in zip(starts, steps, lengths):
        low, high = sorted((start, start + step * (length - 1))) if length else (0, -1)
        index.append(f"{low}:{high + 1}" + f":{abs(step)}" * (abs(step) > 1))
    flipped = [axis for axis, step in enumerate(steps) if step < 0]
    return _subscript(index), f".flip({flipped})" if flipped else ""

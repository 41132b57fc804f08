"""The kernel, and its line, at which the generated code leaves the `fused` stage.

Each kernel is compiled alone, and runs beside the interpreter on what the compiled kernels before it gave. In the one
that is to blame, the values that pass from line to line are then compiled alone in their turn.
"""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from mlir import ir

from fusile.backends.compile import Compiled, launch_of_fused
from fusile.backends.operands import Launch
from fusile.dialects import counters, reading
from fusile.dialects.builder import Builder, new_module
from fusile.dialects.control import Call
from fusile.dialects.interpreter import Interpreter, evaluate
from fusile.dialects.opdef import Role
from fusile.dialects.reading import Function, Op, Step, type_of
from fusile.dialects.types import Shape
from fusile.dialects.verify import parse, to_text
from fusile.errors import CheckFailed
from fusile.passes import report
from fusile.tools.diagnosis.case import Case, Finding, line_of, main_of, most_like, on_turn
from fusile.tools.diagnosis.tracking import Tracked, Tracker

Differs: TypeAlias = Callable[[np.ndarray, np.ndarray], np.ndarray]
"""From the interpreter's array and the compiled code's, to where they differ."""


@dataclass(eq=False)
class _Pair(Tracked):
    compiled: Any = None
    strides: Shape | None = None
    """Those of an argument of `main`. Any other value is in C order."""


class _Fault(NamedTuple):
    call: Call
    result: int
    runs: int
    inputs: list[_Pair]
    symbols: dict[str, int]


def first_wrong_kernel(case: Case, differs: Differs, wanted: Any, opening: str) -> Finding | None:
    """None if the kernels give the right answer when each runs alone."""
    with case.stage("fused") as module:
        main, tracker = main_of(module), _SideBySide(case, reading.symbols(module), differs)
        arguments = [_Pair(x.array, None, x.array, strides) for x, strides in zip(case.arguments(main), main.strides())]
        try:
            faults = tracker.causes_of(most_like(tracker.run(main, arguments), wanted))
        except CheckFailed:
            faults = tracker.causes
        if not faults:
            return None
        calls = [call.results for call, _ in report.launches(main)]
        kernel = case.program.kernels[calls.index(faults[0].call.results)]
        op = tracker.first_wrong_op(faults[0])
        lines = f" ({report.short_lines(kernel.lines)})" * bool(kernel.lines)
        text = f"{opening} in {kernel.name}{lines}{on_turn(faults[0].runs)}" + ", at this line" * bool(op)
        return Finding(line_of(op.location) if op else None, text, kernel.name)


def last_kernel(case: Case, wanted: Any) -> Finding:
    """For a fault that no kernel has alone: the line that makes the array `wanted`."""
    with case.stage("fused") as module:
        main = main_of(module)
        results = [value for value in main.results if isinstance(value, ir.OpResult)]
        alike = [value for value in results if type_of(value).shape == getattr(wanted, "shape", None)]
        lines = [line_of(value.owner.location) for value in alike or results]
    text = (
        "Each kernel is right when it is compiled alone, so suspect their memory or launches. The result is made here"
    )
    return Finding(next(iter(lines), None), text)


class _SideBySide(Tracker[_Fault]):
    def __init__(self, case: Case, typical: Mapping[str, int], differs: Differs) -> None:
        super().__init__(case.symbols)
        self._target, self._typical, self._differs = case.program._compiled.target, typical, differs
        self._launches: dict[tuple[Function, tuple[Shape | None, ...]], Launch] = {}
        self._calls: dict[Call, int] = {}

    def step(self, step: Step, value: Callable[[ir.Value], Any]) -> list[Any]:
        if not isinstance(step, Op | Call):
            return super().step(step, value)
        inputs = list(map(value, step.operands))
        if isinstance(step, Op):
            compiled = evaluate(step.definition, [x.compiled for x in inputs], step.attributes, self.symbols)
            return [_Pair(x.array, x.marks, compiled) for x in super().step(step, value)]
        key = kernel, strides = step.body.function, tuple(x.strides for x in inputs)
        if key not in self._launches:
            self._launches[key] = launch_of_fused(self._alone(kernel, strides), self._target)
        runs = self._calls[step] = self._calls.get(step, 0) + 1
        interpreted = Tracker[None](self.symbols).run(kernel, inputs)
        pairs = [_Pair(x.array, x.marks, got) for x, got in zip(interpreted, self._run(self._launches[key], inputs))]
        for number, pair in enumerate(pairs):
            cause = functools.partial(lambda fault, _: fault, _Fault(step, number, runs, inputs, dict(self.symbols)))
            self.blame(pair, self._differs(pair.array, pair.compiled), cause)
        return pairs

    def first_wrong_op(self, fault: _Fault) -> Op | None:
        """The last op of the first line whose value is wrong, on the way to the kernel's wrong result."""
        kernel, expected = fault.call.body.function, {}
        self.symbols.update(fault.symbols)
        interpreter = Interpreter(self.symbols, lambda op, array: expected.update({op.result: array}))
        interpreter.run(kernel, [x.array for x in fault.inputs])
        producers = {op.result: op for op in kernel.ops()}

        @functools.cache
        def is_wrong(op: Op) -> bool:
            launch = Compiled(self._up_to(op, kernel, fault.inputs), self._target).launch
            return bool(self._differs(expected[op.result], self._run(launch, fault.inputs)[0]).any())

        op = producers.get(kernel.results[fault.result])
        while op and (earlier := next(filter(is_wrong, _from_other_lines(op, producers)), None)):
            op = earlier
        return op

    def _run(self, launch: Launch, inputs: Sequence[_Pair]) -> list[np.ndarray]:
        arrays = [x.compiled if x.strides else np.array(x.compiled, order="C") for x in inputs]
        results = launch(*arrays, *(self.symbols.get(name, 0) for name in sorted(self._typical, key=_as_given)))
        assert results is not None
        return list(map(np.asarray, results))

    def _alone(self, kernel: Function, strides: Sequence[Shape | None]) -> ir.Module:
        module = new_module(self._typical)
        kernel.operation.clone(ip=ir.InsertionPoint(module.body)).attributes["sym_name"] = ir.StringAttr.get("kernel0")
        main = Builder(module)
        arguments = [main.argument(type_of(argument), own) for argument, own in zip(kernel.arguments, strides)]
        main.finish(main.call("kernel0", arguments, list(map(type_of, kernel.results))))
        return _with_counters_given(module)

    def _up_to(self, last: Op, kernel: Function, inputs: Sequence[_Pair]) -> ir.Module:
        module = new_module(self._typical)
        main = Builder(module)
        values = {old: main.argument(type_of(old), x.strides) for old, x in zip(kernel.arguments, inputs)}
        for op in kernel.ops():
            values[op.result] = main.copy(op, values)
        main.finish([values[last.result]])
        return _with_counters_given(module)


def _with_counters_given(module: ir.Module) -> ir.Module:
    """Outside its loop, a kernel must take the loop's counter from the caller, as it does any other symbol."""
    if not any(map(counters.is_counter, reading.symbols(module))):
        return module
    return parse(_as_given(to_text(module)))


def _as_given(text: str) -> str:
    return re.sub(rf"\b(?={counters.PREFIX})", "given", text)


def _from_other_lines(op: Op, producers: Mapping[ir.Value, Op]) -> Iterator[Op]:
    """The ops of other lines whose values the line of `op` takes, on the way to it."""
    pending, seen = [op], {op}
    while pending:
        for earlier in map(producers.get, pending.pop().operands):
            if earlier and earlier not in seen and earlier.definition.role is not Role.SOURCE:
                seen.add(earlier)
                if earlier.location == op.location:
                    pending.append(earlier)
                else:
                    yield earlier

"""The values that a trace in eager mode has in its one call. Each is computed when Python first asks to see it."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from mlir import ir

from fusile.dialects.control import Body, Call, Control, If, Scan, While
from fusile.dialects.interpreter import Interpreter
from fusile.dialects.sizes import Size
from fusile.frontend.rolling.budget import Budget
from fusile.frontend.rolling.tape import TapeBuilder
from fusile.frontend.script import Script


class ExampleBuilder(TapeBuilder):
    """It remembers the control flow that made a value, as any builder does the op."""

    def __init__(self, module: ir.Module, script: Script, budget: Budget) -> None:
        super().__init__(module, script, budget)
        self.passed: dict[ir.Value, ir.Value] = {}
        """For a parameter of a body that runs once, its argument."""
        self._controls: dict[ir.Value, Control] = {}
        self._examples: dict[ir.Value, Any] = {}

    def scan(
        self, length: Size, carries: Sequence[ir.Value], rows: Sequence[ir.Value], body: Body, reverse: bool = False
    ) -> list[ir.Value]:
        made = super().scan(length, carries, rows, body, reverse)
        return self._noted(Scan(made, self.location, length, list(carries), list(rows), body, reverse))

    def while_(self, carries: Sequence[ir.Value], test: Body, body: Body) -> list[ir.Value]:
        return self._noted(While(super().while_(carries, test, body), self.location, list(carries), test, body))

    def if_(self, predicate: ir.Value, then: Body, otherwise: Body) -> list[ir.Value]:
        return self._noted(If(super().if_(predicate, then, otherwise), self.location, predicate, then, otherwise))

    def apply(
        self, arguments: Sequence[ir.Value], body: Body, is_checkpoint: bool = False, rule: int | None = None
    ) -> list[ir.Value]:
        made = super().apply(arguments, body, is_checkpoint, rule)
        return self._noted(Call(made, self.location, list(arguments), body, is_checkpoint, rule))

    def _noted(self, step: Control) -> list[ir.Value]:
        self._controls.update(dict.fromkeys(step.results, step))
        return list(step.results)

    def example(self, value: ir.Value, given: Callable[[ir.Value], Any], symbols: Mapping[str, int]) -> Any:
        """Its array, or None if it has many, as in a loop or a batch. `given` has those of the arguments of `main`."""
        examples, stack = self._examples, [value]
        while stack:
            top = stack[-1]
            step = self.producers.get(top) or self._controls.get(top)
            needed = step.operands if step else [self.passed[top]] if top in self.passed else []
            if top in examples:
                stack.pop()
            elif waiting := [operand for operand in needed if operand not in examples]:
                stack += waiting
            elif step is None:
                examples[top] = examples[needed[0]] if needed else given(top)
            elif any(examples[operand] is None for operand in needed):
                examples[top] = None
            else:
                examples.update(zip(step.results, Interpreter(symbols).step(step, examples.__getitem__)))
        return examples[value]

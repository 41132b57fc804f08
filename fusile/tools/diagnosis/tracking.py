"""An interpreter that follows blame from element to element.

Each value has marks: for each element, the number of the earliest cause that it depends on. A subclass says which
elements are bad. One that is bad and unmarked starts a cause, and one that is good loses its mark. So the marks that
reach a result name the start of an unbroken chain, and what `where` or a slice has discarded is never blamed.
"""

from __future__ import annotations

import functools
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import numpy as np
from mlir import ir

from fusile.dialects import sizes
from fusile.dialects.array import OVERWRITING, split_subscripts
from fusile.dialects.control import Scan
from fusile.dialects.interpreter import Interpreter, evaluate
from fusile.dialects.opdef import Role
from fusile.dialects.reading import Function, Op, Step, type_of

_CLEAN = np.int32(np.iinfo(np.int32).max)
_Cause = TypeVar("_Cause")


@dataclass(eq=False)
class Tracked:
    array: np.ndarray
    marks: np.ndarray | None = None
    """None if no element has any."""

    def __bool__(self) -> bool:
        return bool(self.array)

    def __getitem__(self, index: Any) -> Tracked:
        return Tracked(self.array[index], None if self.marks is None else self.marks[index])

    def all_marks(self) -> np.ndarray:
        return np.broadcast_to(_CLEAN, self.array.shape) if self.marks is None else self.marks

    def prefer(self, other: Tracked) -> None:
        """Take the marks of another value of its shape, wherever that has one."""
        if other.marks is not None:
            self.marks = np.where(other.marks == _CLEAN, self.all_marks(), other.marks)


class Tracker(Interpreter, Generic[_Cause]):
    def __init__(self, symbols: Mapping[str, int]) -> None:
        super().__init__(symbols)
        self.symbols = self._symbols
        """With the counter of each loop that is running."""
        self.causes: list[_Cause] = []
        """In the order in which they arose."""
        self.runs: Counter[Op] = Counter()
        """How often each op has run."""
        self._endings: dict[Function, dict[Step, list[ir.Value]]] = {}

    def examine(self, op: Op, operands: Sequence[Tracked], result: Tracked) -> None:
        """Called after each op that has a result."""

    def blame(self, value: Tracked, bad: Any, cause: Callable[[tuple[int, ...]], _Cause]) -> None:
        """Say which elements are bad. If nothing explains one, `cause` is called with its index."""
        if not np.any(bad):
            value.marks = None
            return
        marks = value.all_marks()
        unexplained = bad & (marks == _CLEAN)
        value.marks = np.where(bad, np.minimum(marks, len(self.causes)), _CLEAN)
        if unexplained.any():
            self.causes.append(cause(tuple(map(int, np.unravel_index(np.argmax(unexplained), marks.shape)))))

    def causes_of(self, values: Sequence[Tracked]) -> list[_Cause]:
        numbers = {int(number) for value in values if value.marks is not None for number in np.unique(value.marks)}
        return [self.causes[number] for number in sorted(numbers - {int(_CLEAN)})]

    def run(self, function: Function, arguments: Sequence[Any]) -> list[Any]:
        """A value is dropped after its last use, since the marks add to the memory that a long function needs."""
        if function not in self._endings:
            self._endings[function] = _endings(function)
        values, endings = dict(zip(function.arguments, arguments)), self._endings[function]
        for step in function.steps:
            values.update(zip(step.results, self.step(step, values.__getitem__)))
            for ended in endings[step]:
                del values[ended]
        return [values[result] for result in function.results]

    def step(self, step: Step, value: Callable[[ir.Value], Any]) -> list[Any]:
        if isinstance(step, Scan) and len(step.results) > len(step.carries):
            return self._stacking_scan(step, value)
        if not isinstance(step, Op):
            return super().step(step, value)
        operands = list(map(value, step.operands))
        array = evaluate(step.definition, [operand.array for operand in operands], step.attributes, self.symbols)
        if array is None:
            return []
        result = Tracked(array)
        if array.size and any(operand.marks is not None for operand in operands):
            result.marks = np.broadcast_to(self._spread(step, operands), array.shape)
        self.runs[step] += 1
        self.examine(step, operands, result)
        return [result]

    def _stacking_scan(self, scan: Scan, value: Callable[[ir.Value], Tracked]) -> list[Tracked]:
        carries, count = list(map(value, scan.carries)), len(scan.carries)
        stacks = [
            Tracked(np.empty([sizes.evaluate(size, self.symbols) for size in shape], dtype))
            for shape, dtype in map(type_of, scan.results[count:])
        ]
        for turn in range(sizes.evaluate(scan.length, self.symbols))[:: -1 if scan.reverse else 1]:
            if counter := scan.body.function.counter:
                self.symbols[counter] = turn
            rows = [value(rows)[turn, ...] for rows in scan.rows]
            made = self.run(scan.body.function, [*carries, *rows, *map(value, scan.body.captures)])
            carries = made[:count]
            for stack, row in zip(stacks, made[count:]):
                stack.array[turn] = row.array
                if row.marks is not None:
                    stack.marks = stack.all_marks().copy() if stack.marks is None else stack.marks
                    stack.marks[turn] = row.marks
        return carries + stacks

    def _spread(self, op: Op, operands: Sequence[Tracked]) -> Any:
        """The marks of an op's result, in a shape that broadcasts to it."""
        marks, attributes = [operand.all_marks() for operand in operands], op.attributes
        indices = [operand.array for operand in operands]

        def moved(*arrays: np.ndarray, **changes: str) -> Any:
            return evaluate(op.definition, arrays, attributes | changes, self.symbols)

        def least(array: np.ndarray, axes: Any = None, keepdims: bool = False) -> Any:
            return np.min(array, axes, initial=_CLEAN, keepdims=keepdims)

        match op.name:
            case "where":
                return np.minimum(marks[0], np.where(operands[0].array, marks[1], marks[2]))
            case _ if op.definition.role is Role.MAP:
                return functools.reduce(np.minimum, marks)
            case _ if op.definition.role is Role.REINDEX or op.name in ("concatenate", "update_slice"):
                return moved(*marks)
            case "reduce" | "argreduce":
                return least(marks[0], attributes.get("axes", attributes.get("axis")))
            case "cumulate":
                return np.minimum.accumulate(marks[0], attributes["axis"])
            case "argsort" | "sort" | "argselect":
                return least(marks[0], attributes["axis"], keepdims=True)
            case "gather":
                return np.minimum(moved(marks[0], *indices[1:]), min(map(least, marks[1:])))
            case "scatter":
                combine = "replace" if attributes["combine"] in OVERWRITING else "minimum"
                return np.minimum(moved(*marks[:2], *indices[2:], combine=combine), min(map(least, marks[2:])))
            case "contract":
                *sides, result = split_subscripts(attributes["subscripts"])
                return np.minimum(*(_along(part, labels, result) for part, labels in zip(marks, sides)))
        return min(map(least, marks))


def _along(marks: np.ndarray, labels: str, result: str) -> np.ndarray:
    """The least marks of a contraction's operand over the axes that are summed, lined up with the result's."""
    kept = [label for label in labels if label in result]
    least = np.min(marks, tuple(axis for axis, label in enumerate(labels) if label not in result), initial=_CLEAN)
    ordered = np.transpose(least, [kept.index(label) for label in result if label in kept])
    return np.expand_dims(ordered, [axis for axis, label in enumerate(result) if label not in kept])


def _endings(function: Function) -> dict[Step, list[ir.Value]]:
    """For each step, the values that nothing uses after it."""
    last = {value: step for step in function.steps for value in (*step.operands, *step.results)}
    kept, endings = set(function.results), defaultdict(list)
    for value, step in last.items():
        if value not in kept:
            endings[step].append(value)
    return endings

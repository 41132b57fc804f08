"""Telling cancellation from a fault."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping, Sequence

from fusile.dialects.reading import Op
from fusile.errors import CheckFailed
from fusile.tools.diagnosis.case import Case, Line, line_of, main_of
from fusile.tools.diagnosis.closeness import largest_in
from fusile.tools.diagnosis.tracking import Tracked, Tracker


def largest_operand(case: Case, line: Line) -> float:
    """The greatest magnitude that a line computes with. Its rounding errors are in proportion to that."""
    with case.stage("traced") as module, contextlib.suppress(CheckFailed):
        main, tracker = main_of(module), _Magnitudes(case.symbols, line)
        tracker.run(main, case.arguments(main))
    return tracker.largest


class _Magnitudes(Tracker[None]):
    def __init__(self, symbols: Mapping[str, int], line: Line) -> None:
        super().__init__(symbols)
        self._line, self.largest = line, 0.0

    def examine(self, op: Op, operands: Sequence[Tracked], result: Tracked) -> None:
        if op.name in ("add", "subtract", "reduce", "cumulate") and line_of(op.location) == self._line:
            self.largest = max(self.largest, *(largest_in(operand.array) for operand in operands))
        elif op.name == "contract" and line_of(op.location) == self._line:
            self.largest = max(self.largest, largest_in(operands[0].array) * largest_in(operands[1].array))

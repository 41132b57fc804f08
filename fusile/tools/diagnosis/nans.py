"""Where the NaNs in a call's results come from."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

from fusile.dialects.opdef import Role
from fusile.dialects.reading import Op
from fusile.dialects.types import kind_of
from fusile.tools.diagnosis.case import Case, Finding, Line, line_of, main_of, most_like, on_turn
from fusile.tools.diagnosis.closeness import nans_in
from fusile.tools.diagnosis.tracking import Tracked, Tracker

_MOST_ORIGINS = 3
_SUMS = ("reduce", "cumulate", "contract", "scatter")


class _Origin(NamedTuple):
    subject: Line | str | None
    """The line at which it was born, or the name of the input that had it."""
    detail: str


def origins_of_nans(case: Case, stage: str, wanted: Any) -> list[Finding]:
    """The first few lines and inputs from which a NaN reaches a result, in the order in which that happens."""
    with case.stage(stage) as module:
        main, tracker = main_of(module), _NanTracker(case.symbols)
        arguments = case.arguments(main)
        for position, argument in enumerate(arguments):
            tracker.blame(argument, nans_in(argument.array), functools.partial(_input, case, position))
        origins = tracker.causes_of(most_like(tracker.run(main, arguments), wanted))
    firsts: dict[Line | str | None, Finding] = {}
    for subject, detail in origins:
        if isinstance(subject, str):
            finding = Finding(None, f"A NaN comes in with {subject}{detail}")
        else:
            order = "Another NaN appears" if firsts else "A NaN first appears"
            finding = Finding(subject, f"{order} in the `{stage}` stage, from {detail}")
        firsts.setdefault(subject, finding)
    return list(firsts.values())[:_MOST_ORIGINS]


def _input(case: Case, position: int, index: tuple[int, ...]) -> _Origin:
    if name := case.name_of(position):
        return _Origin(f"the argument or captured value {name}", f", at {list(index)}" * bool(index))
    return _Origin("a table of constants that the function makes", "")


class _NanTracker(Tracker[_Origin]):
    def examine(self, op: Op, operands: Sequence[Tracked], result: Tracked) -> None:
        # A formula may take a float apart as an integer, and put it together again.
        holds_bits = kind_of(result.array.dtype) in "iu" and op.name not in ("cast", "argreduce", "argsort")
        if not holds_bits:
            self.blame(result, nans_in(result.array), functools.partial(self._birth, op, operands))

    def _birth(self, op: Op, operands: Sequence[Tracked], index: tuple[int, ...]) -> _Origin:
        if op.definition.role is Role.MAP:
            what = f"{op.name}({', '.join(str(operand.array[index]) for operand in operands)})"
        else:
            what = f"infinities in a {op.name}" if op.name in _SUMS else f"a {op.name}"
        element = f" at {list(index)}" * (bool(index) and op.name != "constant")
        return _Origin(line_of(op.location), what + element + on_turn(self.runs[op]))

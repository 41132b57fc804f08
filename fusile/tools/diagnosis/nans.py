"""Where the NaNs in a call's results come from."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from fusile.dialects.groups import GROUPED
from fusile.dialects.opdef import Role
from fusile.dialects.reading import Op
from fusile.dialects.types import is_inexact
from fusile.tools.diagnosis.case import Case, Finding, Line, line_of, main_of, most_like, on_turn
from fusile.tools.diagnosis.closeness import nans_in
from fusile.tools.diagnosis.tracking import Tracked, Tracker

_MOST_ORIGINS = 3
_SUMS = ("reduce", "cumulate", "contract", "scatter", *GROUPED)
_FORGETFUL = ("cast", "argreduce", "argsort", "argselect", "less", "less_equal")
"""The ops whose integers or booleans say nothing of a NaN."""

_Test = Callable[[np.ndarray], np.ndarray]


class _Origin(NamedTuple):
    subject: Line | str | None
    """The line at which it was born, or the name of the input that had it."""
    detail: str
    is_of_infinities: bool = False

    def worded(self, comes: str, appears: str) -> Finding:
        if isinstance(self.subject, str):
            return Finding(None, f"{comes} with {self.subject}{self.detail}")
        return Finding(self.subject, f"{appears} from {self.detail}")


def origins_of_nans(case: Case, stage: str, wanted: Any) -> list[Finding]:
    """The first few lines and inputs from which a NaN reaches a result, in the order in which that happens."""
    firsts: dict[Line | str | None, _Origin] = {}
    for origin in _origins(case, stage, wanted, nans_in):
        firsts.setdefault(origin.subject, origin)
    origins = list(firsts.values())[:_MOST_ORIGINS]
    findings = [
        origin.worded("A NaN comes in", f"{'Another NaN' if number else 'A NaN first'} appears in the `{stage}` stage,")
        for number, origin in enumerate(origins)
    ]
    if origins and origins[0].is_of_infinities:
        # The line to repair is often that of an overflow, some way before.
        for origin in _origins(case, stage, wanted, lambda array: ~np.isfinite(array))[:1]:
            if origin.subject != origins[0].subject:
                findings.insert(1, origin.worded("The infinity comes in", "The infinity comes"))
    return findings


def _origins(case: Case, stage: str, wanted: Any, is_bad: _Test) -> list[_Origin]:
    """Of the bad values that lead to a NaN in a result."""
    with case.stage(stage) as module:
        main, tracker = main_of(module), _Births(case.symbols, is_bad)
        arguments = case.arguments(main)
        for position, argument in enumerate(arguments):
            tracker.blame(argument, is_bad(argument.array), functools.partial(_input, case, position))
        results = tracker.run(main, arguments)
        for result in results:
            tracker.blame(result, nans_in(result.array), lambda _: _Origin(None, "no op"))
        return tracker.causes_of(most_like(results, wanted))


def _input(case: Case, position: int, index: tuple[int, ...]) -> _Origin:
    if name := case.name_of(position):
        return _Origin(f"the argument or captured value {name}", f", at {list(index)}" * bool(index))
    return _Origin("a table of constants that the function makes", "")


class _Births(Tracker[_Origin]):
    """Formulas take a float apart as an integer, or ask whether it is a NaN and then give one, so those keep marks."""

    def __init__(self, symbols: Mapping[str, int], is_bad: _Test) -> None:
        super().__init__(symbols)
        self._is_bad = is_bad

    def examine(self, op: Op, operands: Sequence[Tracked], result: Tracked) -> None:
        if is_inexact(result.array.dtype):
            if op.name == "where":
                result.prefer(operands[0])
            self.blame(result, self._is_bad(result.array), functools.partial(self._birth, op, operands))
        elif op.name in _FORGETFUL or op.name in ("equal", "not_equal") and op.operands[0] != op.operands[1]:
            result.marks = None

    def _birth(self, op: Op, operands: Sequence[Tracked], index: tuple[int, ...]) -> _Origin:
        if op.definition.role is Role.MAP:
            elements = [operand.array[index] for operand in operands]
            what, is_of_infinities = f"{op.name}({', '.join(map(str, elements))})", any(map(np.isinf, elements))
        else:
            what, is_of_infinities = f"a {op.name}", op.name in _SUMS
        element = f" at {list(index)}" * (bool(index) and op.name != "constant")
        return _Origin(line_of(op.location), what + element + on_turn(self.runs[op]), is_of_infinities)

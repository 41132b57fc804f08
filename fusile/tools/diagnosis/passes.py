"""The line at which a pass leaves the trace.

A pass keeps no record of which op became which. So a value of the trace counts as kept if the later stage computes one
like it, and as lost if it does not, though it has others of that size and dtype at that line.
"""

from __future__ import annotations

import contextlib
from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import numpy as np

from fusile.dialects.opdef import Role
from fusile.dialects.reading import Op
from fusile.errors import CheckFailed
from fusile.tools.diagnosis.case import Case, Finding, Line, line_of, main_of, most_like, on_turn
from fusile.tools.diagnosis.closeness import own_tolerance, wrong_elements
from fusile.tools.diagnosis.tracking import Tracked, Tracker

_MOST_BYTES = 1 << 30
_NEARBY = 48
"""How far from the last match to look for the next. Both stages go through a loop in the same order."""
_SAMPLES, _LENIENCE = 16, 10
_ADJACENT = 6
"""How far to look for a value that comes of a lost one, and so is most likely lost too."""


def first_lost_value(case: Case, stage: str, tolerance: float, wanted: Any) -> Finding | None:
    with case.stage(stage) as module, contextlib.suppress(CheckFailed):
        main, later = main_of(module), _Values(case.symbols, tolerance)
        later.run(main, case.arguments(main))
    # Passes may lay a value out differently, so its order counts only if that is all that differs.
    for is_order_free in (True, False):
        with case.stage("traced") as module:
            main, tracker = main_of(module), _Matching(case.symbols, later, stage, is_order_free)
            if causes := tracker.causes_of(most_like(tracker.run(main, case.arguments(main)), wanted)):
                return causes[0]
    return None


class _Values(Tracker[None]):
    """All that a stage computes, by size and dtype, and by those and the line."""

    def __init__(self, symbols: Mapping[str, int], tolerance: float) -> None:
        super().__init__(symbols)
        self._tolerance, self._spent, self._has_lines = tolerance, 0, False
        self._arrays: defaultdict[Hashable, list[np.ndarray]] = defaultdict(list)
        self._cursors: defaultdict[Hashable, int] = defaultdict(int)

    def examine(self, op: Op, operands: Sequence[Tracked], result: Tracked) -> None:
        array, line = result.array, line_of(op.location)
        kind = array.size, array.dtype
        if self._spent < _MOST_BYTES or (kind, line) not in self._arrays:
            self._spent += array.nbytes * (op.definition.role not in (Role.SOURCE, Role.REINDEX))
            self._has_lines |= line is not None
            self._arrays[kind].append(array)
            self._arrays[kind, line].append(array)

    def rewind(self) -> None:
        self._cursors.clear()

    def has_kind(self, array: np.ndarray, line: Line | None) -> bool:
        return ((array.size, array.dtype), line if self._has_lines else None) in self._arrays

    def has(
        self, array: np.ndarray, line: Line | None, arrange: Callable[[np.ndarray], np.ndarray], reach: int = _NEARBY
    ) -> bool:
        """Whether some value is close to `array`, once `arrange` has put the elements of both in a row."""
        kind, want = (array.size, array.dtype), arrange(array)
        for key in ((kind, line), kind):
            arrays, cursor = self._arrays.get(key, []), self._cursors[key]
            nearby = [*range(cursor, len(arrays))[:reach], *range(cursor)[::-1][:reach]]
            for at in nearby:
                got = arrange(arrays[at])
                if self._is_promising(want, got) and not wrong_elements(want, got, self._tolerance).any():
                    self._cursors[key] = at
                    return True
        return False

    def _is_promising(self, want: np.ndarray, got: np.ndarray) -> bool:
        """A few elements turn most candidates down, at a small part of the cost of comparing all."""
        step = want.size // _SAMPLES + 1
        ours, theirs = want[::step].tolist(), got[::step].tolist()
        slack = _LENIENCE * max(self._tolerance, own_tolerance(want.dtype) or 0) * max(map(abs, ours))
        return not slack or not any(abs(a - b) > slack for a, b in zip(ours, theirs))


class _Matching(Tracker[Finding]):
    def __init__(self, symbols: Mapping[str, int], later: _Values, stage: str, is_order_free: bool) -> None:
        super().__init__(symbols)
        self._later, self._stage, self._is_order_free = later, stage, is_order_free
        later.rewind()

    def examine(self, op: Op, operands: Sequence[Tracked], result: Tracked) -> None:
        later, line, array = self._later, line_of(op.location), result.array
        # Passes fold many of these away.
        is_minor = op.definition.role in (Role.SOURCE, Role.REINDEX)
        if not array.size or is_minor and self._is_order_free:
            return
        parts = [array.real, array.imag] if array.dtype.kind == "c" else [array]
        if all(later.has(part, line, np.ravel, _NEARBY if result.marks is None else _ADJACENT) for part in parts):
            result.marks = None
        elif result.marks is None and later.has_kind(parts[0], line):
            if not (self._is_order_free and all(later.has(part, line, _in_order) for part in parts)):
                text = f"It starts at the {op.name} of this line{on_turn(self.runs[op])}"
                self.blame(result, True, lambda _: Finding(line, f"{text}, whose value `{self._stage}` does not have"))


def _in_order(array: np.ndarray) -> np.ndarray:
    return np.sort(array, axis=None)

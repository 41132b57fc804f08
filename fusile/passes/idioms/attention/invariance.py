"""Whether a formula is the same whatever is subtracted from a row in place of its maximum, as a softmax is."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import NamedTuple

from fusile.passes.idioms.attention.terms import Term

_NEGLIGIBLE = 1e-6
"""Beside a sum that is at least 1."""
_HUGE = 1e4
"""A maximum that is compared with a number as large is tested for an empty row."""


class _Change(NamedTuple):
    """If t is added to `source`, a value gains `shift * t`, or is multiplied by `exp(power * t)`."""

    shift: int = 0
    power: int = 0
    source: Term | None = None
    """A maximum, or a choice between one and something else. What is made of two sources is taken to change."""


_NONE = _Change()


def ignores_peak(results: Sequence[Term], exactly: bool = False) -> bool:
    """Unless `exactly`, it is asked of the derivative, and a tiny number that guards a division does not count."""

    def is_guard(term: Term) -> bool:
        return term.name == "constant" and abs(float(term.value)) <= (0 if exactly else _NEGLIGIBLE)

    def tests_emptiness(condition: Term) -> bool:
        """Whether it picks out the rows that have no finite maximum to change."""
        name, operands = condition.name, condition.operands
        if name in ("invert", "bitwise_and", "bitwise_or"):
            return all(map(tests_emptiness, operands))
        if name not in ("equal", "not_equal", "less", "less_equal"):
            return name in ("isfinite", "isinf", "isnan")
        row, limit = sorted(operands, key=lambda x: not x.is_scored)
        if limit.name != "constant" or (found := change(row)) is None:
            return False
        return abs(float(limit.value)) >= _HUGE if found.shift else bool(found.power) and is_guard(limit)

    @functools.cache
    def change(term: Term) -> _Change | None:
        name, operands = term.name, term.operands
        if not term.is_scored or name == "stop_gradient" and not exactly:
            return _NONE
        if name == "reduce" and term.detail == "maximum":
            return _NONE if operands[0].name == "stop_gradient" and not exactly else _Change(1, 0, term)
        if name == "where":
            condition, operands = operands[0], operands[1:]
            if condition.is_scored and tests_emptiness(condition):
                operands = tuple(x for x in operands if x.name != "constant")
            elif exactly and change(condition) != _NONE:
                return None
        changes = [found for x in operands if (found := change(x)) is not None]
        if len(changes) < len(operands):
            return None
        if all(x == _NONE for x in changes):
            return _NONE
        source, *others = {x.source for x in changes if x.source is not None}
        shifts, powers = any(x.shift for x in changes), any(x.power for x in changes)
        if others or shifts and powers:
            return None
        if powers and name in ("add", "maximum", "where"):
            changes = [found for x, found in zip(operands, changes) if not is_guard(x)]
        first, last, sign = changes[0], changes[-1], -1 if name in ("subtract", "divide") else 1
        if shifts and name in ("where", "maximum", "minimum"):
            return first if first == last else _Change(1, 0, term)
        if name in ("cast", "stop_gradient") or powers and name in ("where", "add", "maximum", "reduce"):
            return first if first == last else None
        if name in ("add", "subtract") and shifts:
            return _Change(shift, 0, source) if (shift := first.shift + sign * last.shift) else _NONE
        if name in ("multiply", "divide", "contract") and powers:
            return _Change(0, power, source) if (power := first.power + sign * last.power) else _NONE
        if name == "exp" and shifts or name == "log" and powers:
            return _Change(first.power, first.shift, source)
        return None

    return all(change(result) == _NONE for result in results)

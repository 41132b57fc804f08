"""Whether a formula is the same whatever is subtracted from a row in place of its maximum, as a softmax is."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import NamedTuple

from fusile.passes.idioms.attention.terms import Term

_NEGLIGIBLE = 1e-6
"""Beside a sum that is at least 1."""


class _Change(NamedTuple):
    """If t is added to the maximum, a value gains `shift * t`, or is multiplied by `exp(power * t)`."""

    shift: int = 0
    power: int = 0


_NONE = _Change()


def ignores_peak(results: Sequence[Term], exactly: bool = False) -> bool:
    """Unless `exactly`, it is asked of the derivative, and a tiny number that guards a division does not count."""

    def is_guard(term: Term) -> bool:
        return term.name == "constant" and abs(float(term.value)) <= (0 if exactly else _NEGLIGIBLE)

    @functools.cache
    def change(term: Term) -> _Change | None:
        name, operands = term.name, term.operands
        if not term.is_scored or name == "stop_gradient" and not exactly:
            return _NONE
        if name == "reduce" and term.detail == "maximum":
            return _NONE if operands[0].name == "stop_gradient" and not exactly else _Change(shift=1)
        if name == "where":
            # A test of the row itself picks out an empty one, which has no finite maximum to change.
            condition, *arms = operands
            operands = tuple(x for x in arms if x.name != "constant" or not (condition.is_scored or is_guard(x)))
        elif name in ("add", "maximum"):
            operands = tuple(x for x in operands if not is_guard(x))
        changes = [found for x in operands if (found := change(x)) is not None]
        if len(changes) < len(operands):
            return None
        if all(x == _NONE for x in changes):
            return _NONE
        first, last, sign = changes[0], changes[-1], -1 if name in ("subtract", "divide") else 1
        shifts, powers = any(x.shift for x in changes), any(x.power for x in changes)
        if name in ("cast", "stop_gradient", "where") or not shifts and name in ("add", "maximum", "reduce"):
            return first if first == last else None
        if shifts and powers:
            return None
        if name in ("add", "subtract") and shifts:
            return _Change(shift=first.shift + sign * last.shift if len(changes) > 1 else first.shift)
        if name == "maximum":
            return max(changes)  # Where another value is greater, the row's maximum is not used at all.
        if name in ("multiply", "divide", "contract") and powers:
            return _Change(power=first.power + sign * last.power)
        if name == "exp" and shifts or name == "log" and powers:
            return _Change(first.power, first.shift)
        return None

    return all(change(result) == _NONE for result in results)

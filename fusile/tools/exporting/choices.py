"""`min` and `max` of an `int` and a `float`, as in `rate * min(1, step / warmup)`.

The result's type depends on the call, and a trace is good for one type. The JIT then traces again, which an export
cannot. So the result is carried as a float, and its type is required only by a use that could tell the difference.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from fusile.errors import Place
from fusile.tools.exporting.arithmetic import Arithmetic
from fusile.tools.exporting.code import TYPES, kind_of


@dataclass(frozen=True)
class Choice:
    real: Any
    tag: Any
    """The number of its type in this call."""
    kind: type
    """Its type in the trace."""
    place: Place | None

    def settled(self, code: Arithmetic) -> Any:
        """The number, with the trace's type."""
        place, code.place = code.place, self.place
        code.require_kind(code.compare("eq", self.tag, _tag(self.kind)), self.kind)
        code.place = place
        return {bool: code.truth, int: code.integer, float: code.real}[self.kind](self.real)


def extreme(code: Arithmetic, relation: str, items: list[Any], kind: type) -> Any:
    """A later item wins only if it compares as beyond the best so far. The trace's result has the type `kind`."""
    is_mixed = any(kind_of(item) is not kind for item in items)
    best, *others = [_tagged(code, item) if is_mixed else [item] for item in items]
    for other in others:
        wins = code.compare(relation, other[0], best[0])
        best = [code.select(wins, *pair) for pair in zip(other, best)]
    return Choice(best[0], best[1], kind, code.place) if is_mixed else best[0]


def _tagged(code: Arithmetic, item: Any) -> list[Any]:
    return [item.real, item.tag] if type(item) is Choice else [code.exactly_real(item), _tag(kind_of(item))]


def _tag(kind: type) -> int:
    return list(TYPES).index(kind)

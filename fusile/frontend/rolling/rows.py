"""Values that a rolled loop gave on each turn, as for a list. They are now the rows of a stack.

A later step that uses one reads it just beforehand, so a later loop over the list is rolled too. Joining neighbouring
rows reads them all at once, so `np.stack(history)` is the stack itself.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from fusile.dialects.types import Shape, TensorType
from fusile.frontend.rolling.steps import Node, Step, Value

_LONGEST_PERIOD = 256


class _Span(NamedTuple):
    """Rows of a stack, each reshaped to `shape`."""

    stack: Node
    start: int
    stop: int
    shape: Shape


class _Cell(NamedTuple):
    """A span within one row of a stack: all of it, or the `inner` rows of it that an inner loop gave."""

    stack: Node
    row: int
    inner: tuple[int, int] | None
    shape: Shape


class _Joined(NamedTuple):
    parts: tuple[_Span | Value, ...]
    axis: int = 0


class Rows:
    def __init__(self, make: Callable[..., Node], type_of: Callable[[Value], TensorType]) -> None:
        """`make` gives an op that is on no tape."""
        self._make, self._type_of = make, type_of
        self._known: dict[Value, _Joined] = {}
        self._gone: set[Value] = set()
        """Those of the known values that no step gives."""

    def add(self, stack: Node, rows: Sequence[Node], still_given: Sequence[Node]) -> None:
        for number, row in enumerate(rows):
            self._note(row, _Joined((_Span(stack, number, number + 1, row.form.type.shape),)))
        self._gone.update(set(rows).difference(still_given))

    def resolved(self, steps: list[Step]) -> list[Step]:
        """The same steps, using no value that is gone."""
        if not self._known:
            return steps
        done: list[Step] = []
        for step in steps:
            self._add(step, done)
        return done

    def _add(self, step: Step, done: list[Step], may_merge: bool = True) -> None:
        if not self._known.keys().isdisjoint(step.operands):
            if may_merge and isinstance(step, Node) and (joined := self._as_rows(step)):
                self._note(step, joined)
                if not self._gone.isdisjoint(step.operands):
                    self._gone.add(step)
                    return
            read = {x: self._read(x, step.position, done) for x in dict.fromkeys(step.operands) if x in self._gone}
            step.operands = tuple(read.get(x, x) for x in step.operands)
        done.append(step)

    def _note(self, node: Node, joined: _Joined) -> None:
        """Its parts now have to last as long as it does."""
        self._known[node] = joined
        for part in joined.parts:
            if isinstance(used := part.stack if type(part) is _Span else part, Node) and used.last < node.last:
                used.last = node.last
                if used in self._known:
                    self._note(used, self._known[used])

    def _as_rows(self, op: Node) -> _Joined | None:
        form = op.form
        if form.name == "concatenate":
            left, right = (self._along(x, form.attributes["axis"]) for x in op.operands)
            a, b = left[-1], right[0]
            if type(a) is type(b) is _Span and (a.stack, a.stop, a.shape) == (b.stack, b.start, b.shape):
                left, right = left[:-1], (b._replace(start=a.start), *right[1:])
            return _Joined((*left, *right), form.attributes["axis"])
        if form.name in ("reshape", "broadcast") and form.type.size == form.operands[0].size:
            parts = self._known[op.operands[0]].parts
            return _Joined((parts[0]._replace(shape=form.type.shape),)) if _is_one_row(parts) else None
        return None

    def _along(self, value: Value, axis: int) -> tuple[_Span | Value, ...]:
        joined = self._known.get(value)
        return joined.parts if joined and (joined.axis == axis or _is_one_row(joined.parts)) else (value,)

    def _read(self, value: Node, position: int, done: list[Step]) -> Value:
        def op(name: str, *operands: Value, **attributes: Any) -> Value:
            if name == "reshape" and self._type_of(operands[0]).shape == attributes["shape"]:
                return operands[0]
            made = self._make(name, *operands, **attributes)
            made.location, made.position, made.last = value.location, position, position
            self._add(made, done, may_merge=False)
            return made

        parts, axis = self._known[value]
        reader, cells, read, at = _Reader(op, axis), list(map(self._cell, parts)), [], 0
        while at < len(parts):
            period, count = _repeats(cells, at)
            if count > 1:
                read.append(reader.interleaved(cells[at : at + period], count))
            else:
                read.append(reader.span(parts[at]) if type(parts[at]) is _Span else parts[at])
            at += period * count
        return reader.joined(read, axis)

    def _cell(self, part: _Span | Value) -> _Cell | None:
        if type(part) is not _Span:
            return None
        if (outer := self._known.get(part.stack)) is not None:
            return _Cell(outer.parts[0].stack, outer.parts[0].start, (part.start, part.stop), part.shape)
        return _Cell(part.stack, part.start, None, part.shape) if part.stop == part.start + 1 else None


def _repeats(cells: Sequence[_Cell | None], at: int) -> tuple[int, int]:
    """The period and the count with which the cells from `at` on come again, each time a row further on."""

    def follows(earlier: int, later: int) -> bool:
        return (cell := cells[earlier]) is not None and cells[later] == cell._replace(row=cell.row + 1)

    ahead = range(at + 1, min(len(cells), at + _LONGEST_PERIOD + 1) if cells[at] else 0)
    if (stop := next((later for later in ahead if follows(at, later)), None)) is None:
        return 1, 1
    period = stop - at
    while stop < len(cells) and follows(stop - period, stop):
        stop += 1
    return (period, (stop - at) // period) if stop - at >= 2 * period else (1, 1)


class _Reader:
    """Makes the ops that join rows along `axis`."""

    def __init__(self, op: Callable[..., Value], axis: int) -> None:
        self._op, self._axis = op, axis

    def joined(self, parts: Sequence[Value], axis: int) -> Value:
        if (half := len(parts) // 2) == 0:
            return parts[0]
        return self._op("concatenate", self.joined(parts[:half], axis), self.joined(parts[half:], axis), axis=axis)

    def span(self, span: _Span) -> Value:
        return self._merged(self._rows(span.stack, (span.start, span.stop)), (), span.stop - span.start, span.shape)

    def interleaved(self, cells: Sequence[Any], count: int) -> Value:
        """What a loop has kept in several places on each of `count` turns, in the order that it was kept."""
        columns = []
        for stack, row, inner, shape in cells:
            rows = self._rows(stack, (row, row + count), *filter(None, [inner]))
            columns.append(self._merged(rows, (count,), inner[1] - inner[0] if inner else 1, shape))
        turns = self.joined(columns, self._axis + 1)
        return self._merged(turns, (), count, turns.form.type.shape[1:])

    def _rows(self, stack: Node, *ranges: tuple[int, int]) -> Value:
        rest = stack.form.type.shape[len(ranges) :]
        starts, lengths = zip(*((start, stop - start) for start, stop in ranges), *((0, size) for size in rest))
        return self._op("slice", stack, starts=starts, steps=(1,) * len(starts), shape=lengths)

    def _merged(self, rows: Value, batch: Shape, count: int, shape: Shape) -> Value:
        """For each index of `batch`, `count` arrays of `shape` end to end."""
        axis, first = self._axis, len(batch)
        if count == 1:
            return self._op("reshape", rows, shape=(*batch, *shape))
        if axis:
            order = [*range(first), *range(first + 1, first + 1 + len(shape))]
            order.insert(first + axis, first)
            rows = self._op("reshape", rows, shape=(*batch, count, *shape))
            rows = self._op("transpose", rows, permutation=tuple(order))
        return self._op("reshape", rows, shape=(*batch, *shape[:axis], count * shape[axis], *shape[axis + 1 :]))


def _is_one_row(parts: Sequence[_Span | Value]) -> bool:
    return len(parts) == 1 and type(parts[0]) is _Span and parts[0].stop == parts[0].start + 1

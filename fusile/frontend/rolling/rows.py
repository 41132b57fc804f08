"""Values that a rolled loop gave on each turn, as for a list. They are now the rows of a stack.

A later step that uses one reads it just beforehand, so a later loop over the list is rolled too. Joining neighbouring
rows reads them all at once, so `np.stack(history)` is the stack itself.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from fusile.dialects.types import Shape, TensorType
from fusile.frontend.rolling.steps import Node, Step, Value


class _Span(NamedTuple):
    """Rows of a stack, each reshaped to `shape`."""

    stack: Node
    start: int
    stop: int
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

        def joined(parts: Sequence[_Span | Value]) -> Value:
            if len(parts) > 1:
                return op("concatenate", joined(parts[: len(parts) // 2]), joined(parts[len(parts) // 2 :]), axis=axis)
            if type(parts[0]) is not _Span:
                return parts[0]
            stack, start, stop, shape = parts[0]
            count, row = stop - start, stack.form.type.shape[1:]
            rows = op("slice", stack, starts=(start, *[0] * len(row)), steps=(1,) * (len(row) + 1), shape=(count, *row))
            if count == 1:
                return op("reshape", rows, shape=shape)
            if axis:
                order = (*range(1, axis + 1), 0, *range(axis + 1, len(shape) + 1))
                rows = op("transpose", op("reshape", rows, shape=(count, *shape)), permutation=order)
            return op("reshape", rows, shape=(*shape[:axis], count * shape[axis], *shape[axis + 1 :]))

        parts, axis = self._known[value]
        return joined(parts)


def _is_one_row(parts: Sequence[_Span | Value]) -> bool:
    return len(parts) == 1 and type(parts[0]) is _Span and parts[0].stop == parts[0].start + 1

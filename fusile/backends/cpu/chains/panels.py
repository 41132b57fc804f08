"""A chain's blocks, in scratch memory or computed on demand. A panel is the rows that lie across one register tile."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace

from mlir import ir

from fusile.backends.cpu.access import BYTE, pick
from fusile.backends.cpu.blocks import Block, Scope, Span
from fusile.backends.cpu.emit import Val
from fusile.backends.cpu.loops import Loop, cone, flattened
from fusile.dialects.reading import Op
from fusile.dialects.sizes import Size
from fusile.dialects.types import BOOL, DType


@dataclass(frozen=True)
class Axis:
    """The part of a loop that one tile covers."""

    name: str
    start: int | Val
    length: int | Val
    most: Size
    """A bound on `length`."""

    def ragged(self, block: int) -> int | None:
        """The length of the last of its blocks, where that is known and the block is not whole."""
        return self.length % block if isinstance(self.length, int) else 0 if block == 1 else None


@dataclass(frozen=True)
class Panels:
    """A block in scratch memory: for each step along `axis`, if it has one, the `width` rows of a panel."""

    pointer: Val
    dtype: DType
    width: int
    axis: str | None = None
    steps: int | Val = 0
    """How many steps a panel has, or 0 if all panels use the same memory in turn."""

    def address(self, at: Place, step: int | Val = 0) -> Val:
        emit, pointer = self.pointer.emit, self.pointer
        for offset in (at.panel * self.steps, at.lane, step * self.width):
            pointer = emit.address(pointer, offset, self.dtype)
        return pointer

    def load(self, at: Place) -> Block:
        def one(ahead: int) -> Val:
            address = self.address(at, at.steps.get(self.axis or "", 0))
            address = address.emit.address(address, ahead * self.width, self.dtype)
            value = address.emit.load(address, BYTE if self.dtype == BOOL else self.dtype, at.lanes)
            return value.ne(0) if self.dtype == BOOL else value

        if self.axis is None or (count := at.scope.spans[self.axis].size) == 1:
            return Block((), {(): one(0)})
        return Block((self.axis,), {(ahead,): one(ahead) for ahead in range(count)})

    def store(self, at: Place, block: Block | Val) -> None:
        emit, corner = self.pointer.emit, self.address(at, at.steps.get(self.axis or "", 0))
        for ahead in range(at.scope.spans[self.axis].size if self.axis else 1):
            value = block if isinstance(block, Val) else block.at({self.axis or "": ahead})
            value = pick(emit.resize(value, BYTE) if self.dtype == BOOL else value, range(value.lanes), at.lanes)
            emit.store(emit.address(corner, ahead * self.width, self.dtype), value)


@dataclass(frozen=True)
class Place:
    """A scope, and where in the tile it stands."""

    scope: Scope
    panel: int | Val = 0
    """Its first row."""
    lane: int | Val = 0
    lanes: int = 1
    steps: dict[str, int | Val] = field(default_factory=dict)

    def along(self, axis: Axis, span: Span) -> Place:
        scope = self.scope.child(**{axis.name: replace(span, start=axis.start + span.start)})
        return replace(self, scope=scope, steps=self.steps | {axis.name: span.start})

    def across(self, rows: Axis, panel: int | Val, lane: int | Val, lanes: int, live: int | Val) -> Place:
        scope = self.scope.child(**{rows.name: Span(rows.start + panel + lane, lanes, live)})
        return replace(self, scope=scope, panel=panel, lane=lane, lanes=lanes)


class Formulas:
    """The ops of a kernel, and which of their values are in scratch memory."""

    def __init__(self, body: Sequence[Op | Loop]) -> None:
        self.ops = list(flattened(body))
        self.held: dict[ir.Value, Panels] = {}

    def cone(self, roots: Iterable[ir.Value], is_known: Callable[[ir.Value], bool] = lambda _: False) -> list[Op]:
        """The ops that compute `roots` from what is held or known, operands first."""
        return cone(self.ops, roots, lambda op: op.name == "range" or op.result in self.held or is_known(op.result))

    def compute(self, at: Place, roots: Sequence[ir.Value]) -> list[Block]:
        values = at.scope.values

        def fetch(operands: Sequence[ir.Value]) -> None:
            values.update((x, self.held[x].load(at)) for x in operands if x in self.held and x not in values)

        for op in self.cone(roots, values.__contains__):
            fetch(op.operands)
            at.scope.compute(op)
        fetch(roots)
        return [values[root] for root in roots]

    def hoist(self, at: Place, roots: Sequence[ir.Value], axis: str) -> None:
        """Compute what `roots` need that does not change along an axis."""
        ops = self.cone(roots, at.scope.values.__contains__)
        fixed = [op.result for op in ops if axis not in dict(op.type.axes)]
        held = [x for op in ops for x in op.operands if x in self.held and self.held[x].axis is None]
        self.compute(at, fixed + held)

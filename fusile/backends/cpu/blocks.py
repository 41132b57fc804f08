"""Lowers the tile ops that compute blocks. A block becomes one vector for each position along its unrolled axes."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

from mlir import ir

from fusile.backends.cpu import access, casts, elementwise, lookups
from fusile.backends.cpu.access import Access
from fusile.backends.cpu.emit import Emitter, Val
from fusile.backends.cpu.indices import Lanes, Position
from fusile.dialects.opdef import Role
from fusile.dialects.reading import Op, type_of
from fusile.dialects.sizes import Size, coefficient_of, symbol
from fusile.dialects.tile import joint_axes
from fusile.passes.target import CACHE_LINE

Spot = dict[str, int]
"""A position along each unrolled axis."""


@dataclass(frozen=True)
class Span:
    """The part of an axis that is being computed."""

    start: int | Val
    size: int = 1
    live: int | Val | None = None
    """For the axis that lies across a vector, how many lanes are on. Any other axis is unrolled."""


@dataclass
class Block:
    axes: tuple[str, ...]
    parts: dict[tuple[int, ...], Val]

    def at(self, spot: Spot) -> Val:
        return self.parts[tuple(spot[axis] for axis in self.axes)]


@dataclass
class Scope:
    """What is known at one point of a kernel. A loop body works on a copy."""

    emit: Emitter
    symbols: dict[str, Val]
    spans: dict[str, Span] = field(default_factory=dict)
    values: dict[ir.Value, Any] = field(default_factory=dict)
    """A `Block`, a pointer, or an index as an int or a scalar."""
    names: dict[ir.Value, str] = field(default_factory=dict)
    extents: dict[ir.Value, Size] = field(default_factory=dict)
    """Of each variable that is bound to computed indices."""
    vector_axes: set[str] = field(default_factory=set)
    assumed: frozenset[Size] = frozenset()
    """The guards that are known to hold."""

    def child(self, /, **spans: Span) -> Scope:
        return replace(self, spans=self.spans | spans, values=dict(self.values))

    def unrolled(self, axes: tuple[tuple[str, int], ...]) -> tuple[str, ...]:
        spans = [(name, self.spans[name]) for name, _ in axes if name in self.spans]
        return tuple(name for name, span in spans if span.live is None and span.size > 1)

    def lanes(self, axes: tuple[tuple[str, int], ...]) -> Lanes | None:
        for name, _ in axes:
            if (live := self.spans[name].live) is not None:
                return Lanes(name, self.spans[name].size, live)
        return None

    def spots(self, names: tuple[str, ...]) -> Iterator[Spot]:
        return (dict(zip(names, at)) for at in itertools.product(*(range(self.spans[name].size) for name in names)))

    def position(self, variables: list[ir.Value], spot: Spot, lanes: Lanes | None = None) -> Position:
        values: dict[str, Val] = dict(self.symbols)
        shifts: dict[str, Size] = {}
        bound = {self.names[v]: self.values[v].at(spot) for v in variables if v in self.values}
        for name in [*(self.names[variable] for variable in variables), *([lanes.name] if lanes else [])]:
            if name in bound:
                values[name] = bound[name]
            elif isinstance(start := self.spans[name].start, int):
                shifts[name] = start + spot.get(name, 0)
            else:
                values[name] = start
                if spot.get(name):
                    shifts[name] = symbol(name) + spot[name]
        return Position(self.emit, values, shifts, lanes)

    def compute(self, op: Op) -> None:
        """Any op without a region or an effect on the loops."""
        self.emit.location = op.location
        if op.name == "bind":
            self.names[op.result], self.values[op.result] = op.attributes["name"], self.values[op.operands[0]]
            self.extents[op.result] = op.attributes["extent"]
        elif op.name == "scalar":
            at = self.position(op.operands, {})
            value = at.fold(op.attributes["value"])
            self.values[op.result] = value if isinstance(value, int) else at.first(op.attributes["value"])
        elif op.name == "constant":
            self.values[op.result] = Block((), {(): self.emit.constant(op.attributes["value"], op.type.dtype)})
        elif op.name in ("load", "store"):
            self._access(op)
        else:
            axes = self.unrolled(op.type.axes)
            parts = {tuple(spot.values()): self._part(op, spot) for spot in self.spots(axes)}
            self.values[op.result] = Block(axes, parts)

    def look_up(self, op: Op, memory: Access, at: Position) -> Val | None:
        """The load `op`, if it is a gather from a table that fits in registers."""
        extents = {self.names[v]: self.extents[v] for v in op.operands[1:] if v in self.extents}
        return lookups.look_up(memory, at, extents) if extents else None

    def prefetch(self, op: Op) -> None:
        """Fetch the lines that a prefetch, load or store names, for whole vectors or the rows of a transposition."""
        buffer, variables = op.operands[0], op.operands[2 if op.name == "store" else 1 :]
        all_axes = joint_axes(*map(type_of, variables))
        memory = Access(self.values[buffer], type_of(buffer).dtype, op.attributes["offset"], ())
        binds = [variable for variable in variables if variable.owner.name == "tile.bind"]
        lanes, axes = self.lanes(all_axes), self.unrolled(all_axes)
        if not lanes or not lanes.is_full or any(v not in self.values or type_of(v).axes for v in binds):
            return
        row = self._row_axis(memory, variables, axes, lanes) if op.name == "prefetch" else None
        if not row and coefficient_of(memory.offset, lanes.name) != 1:
            return
        for spot in self.spots(tuple(axis for axis in axes if axis != row)):
            at = self.position(variables, spot, lanes)
            length = self.spans[row].size if row else lanes.width
            for start in map(at.at_lane, range(lanes.width)) if row else [at]:
                for ahead in range(0, length, CACHE_LINE // memory.dtype.itemsize):
                    access.prefetch(memory.address(start, ahead))

    def _part(self, op: Op, spot: Spot) -> Val:
        if op.definition.role is Role.MAP:
            operands = [self.values[operand].at(spot) for operand in op.operands]
            if op.name == "cast":
                return casts.cast(operands[0], op.type.dtype)
            if op.name == "bitcast":
                return self.emit.bitcast(operands[0], op.type.dtype)
            if op.name == "where" and operands[0].known is not None:
                return operands[1 if operands[0].known else 2]
            return elementwise.apply(op.name, *operands)
        if op.name == "reduce":
            return self._reduce(op, spot)
        at = self.position(op.operands, spot, self.lanes(op.type.axes))
        if op.name == "index":
            return at.each(op.attributes["value"])
        if op.name == "inside":
            return at.holds(self._guards(op))
        assert op.name == "live", op.name
        return at.live_mask()

    def _guards(self, op: Op) -> tuple[Size, ...]:
        return tuple(guard for guard in op.attributes["guards"] if guard not in self.assumed)

    def _reduce(self, op: Op, spot: Spot) -> Val:
        """As a tree, which is both the fastest and the most accurate way."""
        block, axis, combine = self.values[op.operands[0]], op.attributes["axis"], op.attributes["combine"]
        size = dict(type_of(op.operands[0]).axes)[axis]
        if axis not in self.vector_axes:
            parts = [block.at(spot | {axis: step}) for step in range(size)]
            while len(parts) > 1:
                pairs = [elementwise.apply(combine, a, b) for a, b in zip(parts[::2], parts[1::2])]
                parts = pairs + parts[2 * len(pairs) :]
            return parts[0]
        value = self.emit.splat(block.at(spot), size)
        while (half := value.lanes // 2) > 0:
            halves = (access.pick(value, range(start, start + half), half) for start in (0, half))
            value = elementwise.apply(combine, *halves)
        return value

    def _access(self, op: Op) -> None:
        is_load = op.name == "load"
        variables = op.operands[1 if is_load else 2 :]
        all_axes = op.type.axes if is_load else joint_axes(*map(type_of, variables))
        axes, lanes = self.unrolled(all_axes), self.lanes(all_axes)
        buffer = op.operands[0]
        memory = Access(
            self.values[buffer], type_of(buffer).dtype, op.attributes["offset"], self._guards(op), is_uncached(buffer)
        )
        stored = None if is_load else self.values[op.operands[1]]
        row = self._row_axis(memory, variables, axes, lanes)
        parts: dict[tuple[int, ...], Val] = {}
        for spot in self.spots(tuple(axis for axis in axes if axis != row)):
            at = self.position(variables, spot, lanes)
            spots = [spot | {row: step} for step in range(self.spans[row].size)] if row else [spot]
            if stored is None and (found := self.look_up(op, memory, at)) is not None:
                parts[tuple(spot[axis] for axis in axes)] = found
            elif stored is None:
                loaded = access.load_transposed(memory, at, len(spots)) if row else [access.load(memory, at)]
                parts.update((tuple(spot[axis] for axis in axes), value) for spot, value in zip(spots, loaded))
            elif row:
                access.store_transposed(memory, at, [stored.at(spot) for spot in spots])
            else:
                access.store(memory, at, stored.at(spot))
        if is_load:
            self.values[op.result] = Block(axes, parts)

    def _row_axis(
        self, memory: Access, variables: list[ir.Value], axes: tuple[str, ...], lanes: Lanes | None
    ) -> str | None:
        """The unrolled axis along which memory is contiguous, when it is not along the lanes."""
        if (
            lanes is None
            or not isinstance(lanes.live, int)
            or memory.guards
            or any(v in self.values for v in variables)
        ):
            return None
        if coefficient_of(memory.offset, lanes.name) in (None, 0, 1, -1):
            return None
        return next((axis for axis in axes if coefficient_of(memory.offset, axis) == 1), None)


def is_uncached(buffer: ir.Value) -> bool:
    return getattr(buffer.owner, "name", None) == "tile.uncached"

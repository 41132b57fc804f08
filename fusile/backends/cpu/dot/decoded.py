"""A right operand that is decoded from narrow numbers, which lie along the inner axis.

That axis is unrolled over a turn of whole periods (`tiling/periods.py`). Each offset is then a constant away from the
turn's, so a vector of codes is one load, a shift count is a constant, and a block's scale is computed once.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from mlir import ir

from fusile.backends.cpu import access
from fusile.backends.cpu.access import Access, pick
from fusile.backends.cpu.blocks import Block, Scope, Span
from fusile.backends.cpu.dot import widening
from fusile.backends.cpu.dot.tile import RIGHT, Tile
from fusile.backends.cpu.emit import Val
from fusile.backends.cpu.indices import Lanes, Position, smaller
from fusile.backends.cpu.loops import cone
from fusile.dialects.opdef import Role
from fusile.dialects.reading import Op, type_of
from fusile.dialects.sizes import Size, is_nonnegative, symbol
from fusile.dialects.types import FLOAT16, INT64
from fusile.passes.target import CACHE_LINE
from fusile.passes.tiling.periods import advance, decoding_turn

_FEWEST_SCALES = 4
"""In a turn, for them to be computed as a vector."""
_LANE = "_lane"

Steps = tuple[int, ...]
"""For each lane, its step within the turn."""


class _Scale(NamedTuple):
    steps: list[int]
    """One for each value that it has in a turn."""
    places: list[int]
    """For each vector, which of those is its own."""


def decoder_for(tile: Tile) -> Decoder | None:
    """None unless the right operand is such a one."""
    k, sizes = tile.k, [size for op in tile.prologue(RIGHT) for size in _sizes(op)]
    loads = [(op.attributes["offset"], op.type.dtype) for op in tile.loads(RIGHT)]
    turn = (
        None
        if tile.runs_along(RIGHT, tile.n)
        else decoding_turn(loads, sizes, k.name, k.extent, tile.dtype, tile.lanes)
    )
    return Decoder(tile, turn) if turn and k.block % turn == 0 else None


class Decoder:
    def __init__(self, tile: Tile, turn: int) -> None:
        self._tile, self._emit, self.turn = tile, tile.emit, turn
        self._ops, self._result = tile.prologue(RIGHT), tile.dot.operands[RIGHT]
        self._producers = {op.result: op for op in self._ops}
        self._extents = {tile.n.name: tile.n.extent, tile.k.name: tile.k.extent // turn, _LANE: tile.lanes}
        self._steps = [tuple(range(first, first + tile.lanes)) for first in range(0, turn, tile.lanes)]
        self._steps.sort(key=self._earliest_with_same_load())
        self._scales = dict(self._find_scales())

    def vectors(self, column: Val, step: Val) -> Iterator[tuple[int, Val]]:
        """The registers of one column, over the turn that starts at `step` of the slab, each with its number.

        Those that unpack the same bytes come together, so that the bytes do not hold a register for long.
        """
        tile, emit, scope = self._tile, self._emit, self._scope(column, step)
        made, tables = dict[Hashable, Val](), dict[ir.Value, Val]()
        for scale, (distinct, _) in self._scales.items():
            tables[scale] = emit.stack((len(distinct) + tile.lanes) * tile.dtype.itemsize)
            for start in range(0, len(distinct), tile.lanes):
                steps = (*distinct[start:], *distinct[-1:] * tile.lanes)[: tile.lanes]
                emit.store(tile.at(tables[scale], start), self._compute(scale, (), scope, steps, made))
        for number, steps in enumerate(self._steps):
            for scale, (_, places) in self._scales.items():
                if (key := (scale, places[number])) not in made:
                    made[key] = emit.load(tile.at(tables[scale], places[number]), tile.dtype)
                scope.values[scale] = Block((), {(): made[key]})
            yield steps[0] // tile.lanes, self._compute(self._result, tables, scope, steps, made)

    def prefetch(self, column: Val, step: Val) -> None:
        """A turn's share of each array that changes along the inner axis."""
        scope = self._scope(column, step)
        for op in {op.operands[0]: op for op in self._tile.loads(RIGHT) if not self._is_gathered(op)}.values():
            memory = _memory(op, scope)
            length = advance(memory.offset, self._tile.k.name, self.turn)
            for start in range(0, length, CACHE_LINE // memory.dtype.itemsize):
                access.prefetch(memory.address(self._position(op, scope, 0), start))

    def _earliest_with_same_load(self) -> Callable[[Steps], int]:
        offsets = [op.attributes["offset"] for op in self._tile.loads(RIGHT)]
        places = {steps: {(at, self._offsets(at, steps)) for at in offsets} for steps in self._steps}
        vectors = {steps: {place for place in own if len(set(place[1])) > 1} for steps, own in places.items()}
        return lambda steps: min((other[0] for other in vectors if vectors[other] & vectors[steps]), default=steps[0])

    def _find_scales(self) -> Iterator[tuple[ir.Value, _Scale]]:
        """The computed floats that are one number for each vector, and whose sources for a turn lie together.

        A vector of them is made at once, and each is broadcast from memory.
        """
        pending, seen = [self._result], set()
        while pending:
            op = self._producers.get(pending.pop())
            if (
                op is None
                or op.result in seen
                or op.definition.role is not Role.MAP
                or op.type.dtype != self._tile.dtype
            ):
                continue
            seen.add(op.result)
            ops = self._cone(op.result)
            patterns = [tuple(self._offsets(size, steps) for x in ops for size in _sizes(x)) for steps in self._steps]
            if any(len(set(offsets)) > 1 for pattern in patterns for offsets in pattern):
                pending += op.operands
                continue
            firsts = [min(at[0] for at, other in zip(self._steps, patterns) if other == own) for own in patterns]
            distinct, loads = sorted(set(firsts)), [x for x in ops if x.name == "load"]
            spans = (np.ptp(self._offsets(x.attributes["offset"], tuple(distinct))) for x in loads)
            is_plain = not any(x.attributes["guards"] or self._is_gathered(x) for x in loads)
            if is_plain and len(distinct) >= _FEWEST_SCALES and all(span < 2 * len(distinct) for span in spans):
                yield op.result, _Scale(distinct, list(map(distinct.index, firsts)))

    def _cone(self, value: ir.Value) -> list[Op]:
        return cone(self._ops, [value], lambda op: False)

    def _is_gathered(self, load: Op) -> bool:
        return any(x in self._producers for x in load.operands[1:])

    def _compute(
        self, result: ir.Value, given: Iterable[ir.Value], scope: Scope, steps: Steps, made: dict[Hashable, Val]
    ) -> Val:
        """One register of `result`. `made` has what earlier ones computed, much of which it shares."""
        pending, missing = [result], self._producers.keys() - given
        while pending:
            if pending[-1] not in missing:
                pending.pop()
                continue
            op = self._producers[pending[-1]]
            needed = op.operands
            if op.name == "where" and needed[0] not in missing:
                # As between the parts of a concatenation. The other part's loads could not be removed later.
                known = scope.values[needed[0]].at({}).known
                needed = needed if known is None else [needed[0], *[needed[1 if known else 2]] * 2]
            if waiting := [x for x in needed if x in missing]:
                pending.append(waiting[0])
                continue
            missing.remove(op.result)
            if op.name == "bind":
                scope.compute(op)
                continue
            operands = [value.at({}) for x in needed if isinstance(value := scope.values.get(x), Block)]
            key = op.result, *operands, *(self._offsets(size, steps) for size in _sizes(op))
            if key not in made:
                self._emit.location, is_map = op.location, op.definition.role is Role.MAP
                made[key] = self._map(op, operands, scope) if is_map else self._source(op, scope, steps)
            scope.values[op.result] = Block((), {(): made[key]})
        self._emit.location = self._tile.dot.location
        return self._emit.splat(scope.values[result].at({}), len(steps))

    def _map(self, op: Op, operands: list[Val], scope: Scope) -> Val:
        if op.name == "cast" and operands[0].dtype == FLOAT16 and operands[0].lanes == 1:
            operands = [widening.spread_half(operands[0], self._tile.lanes)]
        if op.name in ("add", "subtract") and op.type.dtype == self._tile.dtype:
            first = self._producers.get(op.operands[0])
            if first is not None and first.name == "multiply" and first.result not in self._scales:
                x, y = (scope.values[factor].at({}) for factor in first.operands)
                return self._emit.fma(x, y, operands[1] if op.name == "add" else -operands[1])
        return widening.apply(op, operands)

    def _scope(self, column: Val, step: Val) -> Scope:
        """In it, the inner axis counts turns."""
        tile = self._tile
        return tile.scope.child(**tile.n.at(Span(column)), **{tile.k.name: Span((tile.k.start + step) / self.turn)})

    def _offsets(self, size: Size, steps: Steps) -> tuple[int, ...]:
        """What the inner axis adds to `size` in each lane."""
        return tuple(advance(size, self._tile.k.name, step) for step in steps)

    def _position(self, op: Op, scope: Scope, step: int) -> Position:
        name, at = self._tile.k.name, scope.position(op.operands[op.name == "load" :], {})
        return Position(self._emit, at.values, at.shifts | {name: symbol(name) * self.turn + step})

    def _source(self, op: Op, scope: Scope, steps: Steps) -> Val:
        """A constant, a load, an index or a guard. It is a scalar if all lanes agree."""
        emit, lanes = self._emit, len(steps)
        if op.name == "constant":
            return emit.constant(op.attributes["value"], op.type.dtype)

        def scalar(lane: int) -> Val:
            at = self._position(op, scope, steps[lane])
            at = Position(emit, {name: emit.extract(value, lane) for name, value in at.values.items()}, at.shifts)
            if op.name == "load":
                return access.load(_memory(op, scope), at)
            return at.first(op.attributes["value"]) if op.name == "index" else at.holds(op.attributes["guards"])

        at = self._position(op, scope, steps[0])
        patterns = [self._offsets(size, steps) for size in _sizes(op)]
        is_uniform = all(len(set(pattern)) == 1 for pattern in patterns)
        if op.name == "load" and is_uniform and (found := scope.look_up(op, _memory(op, scope), at)) is not None:
            return found
        if all(value.lanes == 1 for value in at.values.values()):
            if is_uniform:
                return scalar(0)
            offsets = np.subtract(patterns[0], patterns[0][0])
            if op.name == "index":
                return scalar(0) + emit.constant(offsets, INT64, lanes)
            slopes = [{b - a for a, b in itertools.pairwise(pattern)} for pattern in patterns]
            if op.name == "load" and all(len(own) == 1 for own in slopes):
                offset, *guards = (at.fold(x) + symbol(_LANE) * own.pop() for x, own in zip(_sizes(op), slopes))
                unproved = tuple(guard for guard in guards if not is_nonnegative(guard, self._extents))
                memory = replace(_memory(op, scope), offset=offset, guards=unproved)
                return access.load(memory, Position(emit, at.values, {_LANE: 0}, Lanes(_LANE, lanes, lanes)))
            low, span = int(offsets.min()), int(np.ptp(offsets)) + 1
            if op.name == "load" and not op.attributes["guards"] and span <= 4 * lanes:
                memory = _memory(op, scope)
                whole = emit.load(memory.address(at, low), memory.stored, span)
                return memory.decode(pick(whole, (offsets - low).tolist(), lanes))
        result = emit.constant(0, op.type.dtype, lanes)
        for lane in range(lanes):
            result = emit.insert(result, scalar(lane), lane)
        return result


def pack_decoded(tile: Tile, decoder: Decoder, panels: Val, width: int) -> None:
    """Fill panels of `width` columns. A vector's worth of columns waits in the first-level cache to be transposed."""
    emit, n, k, lanes = tile.emit, tile.n, tile.k, tile.lanes
    pitch = (k.block // lanes | 1) * lanes
    scratch = tile.memory("decoded", lanes * pitch)

    def decode(column: Val, place: Val, step: Val) -> None:
        decoder.prefetch(column + lanes, step)
        for number, vector in decoder.vectors(column, step):
            emit.store(tile.at(place, step, number * lanes), vector)

    def band(first: Val) -> None:
        def column(number: Val) -> None:
            # Past the end it repeats the last, and the epilogue ignores those sums.
            source, place = smaller(first + number, n.length - 1), tile.at(scratch, number * pitch)
            emit.loop(0, k.length, decoder.turn, [], lambda step: decode(source, place, step))

        def transpose(step: Val) -> None:
            square = Access(tile.at(scratch, step), tile.dtype, symbol(_LANE) * pitch, ())
            at = Position(emit, {}, {_LANE: 0}, Lanes(_LANE, lanes, lanes))
            within = first % width
            corner = tile.at(panels, (first - within) * k.block + within, step * width)
            for number, vector in enumerate(access.load_transposed(square, at, lanes)):
                emit.store(tile.at(corner, number * width), vector)

        emit.loop(0, lanes, 1, [], column)
        emit.loop(0, k.length, lanes, [], transpose)

    emit.loop(0, n.length, lanes, [], band)


def _sizes(op: Op) -> tuple[Size, ...]:
    attributes = op.attributes
    if op.name == "index":
        return (attributes["value"],)
    return (attributes["offset"], *attributes["guards"]) if op.name == "load" else attributes.get("guards", ())


def _memory(load: Op, scope: Scope) -> Access:
    buffer = load.operands[0]
    return Access(scope.values[buffer], type_of(buffer).dtype, load.attributes["offset"], load.attributes["guards"])

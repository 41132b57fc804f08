"""From a panel's scores to its weights, in as few passes over a block of keys as the reductions between them allow."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import replace

from mlir import ir

from fusile.backends.cpu import elementwise
from fusile.backends.cpu.blocks import Block, Span
from fusile.backends.cpu.chains.panels import Axis, Panels, Place
from fusile.backends.cpu.chains.tile import Tile
from fusile.backends.cpu.emit import Val
from fusile.backends.cpu.indices import conjunction
from fusile.backends.cpu.math.floats import unsigned
from fusile.dialects.elementwise import identity
from fusile.dialects.reading import Op, type_of
from fusile.dialects.sizes import Size, coefficient_of


class Weights:
    def __init__(self, tile: Tile, at: Place, is_sparse: bool) -> None:
        self._tile, self._formulas, self._at, self._keys = tile, tile.formulas, at, tile.axes[tile.key]
        self._wanted = list(dict.fromkeys(dot.operands[0] for dot in tile.outer + tile.crossed))
        self._watched = self._wanted if is_sparse else []
        self._bits: dict[ir.Value, Val] = {}
        """All that are set in any of a value's elements."""
        self._slots: dict[tuple[int, int], ir.Value] = {}

    def hold(self, value: ir.Value) -> Panels:
        """Memory that no value which is still needed has."""
        dtype = type_of(value).dtype
        slot = next(slot for number in itertools.count() if (slot := (number, dtype.itemsize)) not in self._slots)
        self._slots[slot] = value
        return self._tile.passing(slot, dtype)

    def keys(self, weights: ir.Value) -> Axis:
        """Those to sum over: none, if the weights are all zero."""
        if weights not in self._bits:
            return self._keys
        emit = self._tile.emit
        is_needed = emit.any((self._bits[weights] << 1).ne(0))
        assert isinstance(self._keys.length, Val)
        return replace(self._keys, length=emit.select(is_needed, self._keys.length, 0))

    def make(self, reduces: list[Op]) -> None:
        """Compute the reductions, and hold the left operand of each outer product."""
        tile, formulas, known = self._tile, self._formulas, self._at.scope.values

        def is_ready(value: ir.Value) -> bool:
            return all(op.name != "reduce" for op in formulas.cone([value], known.__contains__))

        for op in formulas.cone([op.operands[0] for op in reduces] + self._wanted):
            if op.name == "load" and {tile.key, tile.rows.name}.issubset(dict(op.type.axes)):
                tile.fill(self._at, panels := self.hold(op.result), op.result)
                formulas.held[op.result] = panels

        while reduces or any(value not in formulas.held for value in self._wanted):
            now = [op for op in reduces if is_ready(op.operands[0])]
            reduces = [op for op in reduces if op not in now]
            made = [value for value in self._wanted if value not in formulas.held and is_ready(value)]
            ops = formulas.cone([op.operands[0] for op in now] + made, known.__contains__)
            here = {op.result for op in ops if tile.key in dict(op.type.axes) and op.name != "live"}
            later = [op.operands[0] for op in reduces] + [value for value in self._wanted if value not in made]
            rest = formulas.cone(later, {*here, *known, *(op.result for op in now)}.__contains__)
            needed = dict.fromkeys([*later, *(x for op in rest for x in op.operands)])
            self._slots = {slot: value for slot, value in self._slots.items() if value in needed}
            results = {x: self.hold(x) for x in made + [x for x in needed if x in here and x not in made]}
            self._pass(now, results)
            formulas.held.update(results)

    def _pass(self, reduces: list[Op], results: dict[ir.Value, Panels]) -> None:
        at, emit, formulas, keys, width = self._at, self._tile.emit, self._formulas, self._keys, self._tile.width
        roots = [op.operands[0] for op in reduces] + list(results)
        watched = [value for value in self._watched if value in results]
        formulas.hoist(at, roots, keys.name)
        combines = [op.attributes["combine"] for op in reduces] + ["bitwise_or"] * len(watched)
        initial = [
            emit.constant(identity(name, op.type.dtype), op.type.dtype, width) for name, op in zip(combines, reduces)
        ]
        initial += [unsigned(emit.constant(0, type_of(value).dtype, width)) for value in watched]

        def run(at: Place) -> list[Val]:
            def step(key: Val, *totals: Val) -> list[Val]:
                here = at.along(keys, Span(key))
                values = dict(zip(roots, (block.at({}) for block in formulas.compute(here, roots))))
                for value, panels in results.items():
                    panels.store(here, values[value])
                terms = [values[op.operands[0]] for op in reduces] + [unsigned(values[value]) for value in watched]
                return list(map(elementwise.apply, combines, totals, terms))

            return emit.loop(0, keys.length, 1, initial, step)

        guards, all_hold = self._interior(formulas.cone(roots, at.scope.values.__contains__))
        inside = replace(at, scope=replace(at.scope.child(), assumed=guards))
        totals = emit.branch(all_hold, lambda: run(inside), lambda: run(at), initial)
        at.scope.values.update((op.result, Block((), {(): total})) for op, total in zip(reduces, totals))
        self._bits.update(zip(watched, totals[len(reduces) :]))

    def _interior(self, ops: Sequence[Op]) -> tuple[frozenset[Size], Val]:
        """The guards that are linear over the panel's scores, and whether each holds at its weakest corner."""
        tile, keys, tests = self._tile, self._keys, {}
        for op in ops:
            for guard in op.attributes["guards"] if op.name == "inside" else ():
                along, across = (coefficient_of(guard, name) for name in (keys.name, tile.rows.name))
                is_direct = all(not type_of(x).axes for x in op.operands if x.owner.name == "tile.bind")
                if isinstance(along, int) and isinstance(across, int) and is_direct:
                    scope = self._at.along(keys, Span(keys.length - 1 if along < 0 else 0)).scope
                    tests[guard] = scope.position(op.operands, {}).first(guard) >= max(-across, 0) * (tile.width - 1)
        return frozenset(tests), conjunction(tile.emit, tests.values())

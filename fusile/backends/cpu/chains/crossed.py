"""A chain's product that sums over the rows. Here the weights are broadcast, and the columns lie across the lanes."""

from __future__ import annotations

from dataclasses import replace

from fusile.backends.cpu.access import pick
from fusile.backends.cpu.blocks import Block, Span
from fusile.backends.cpu.chains.panels import Axis, Panels, Place
from fusile.backends.cpu.chains.products import Matrix, multiply
from fusile.backends.cpu.chains.tile import Tile
from fusile.backends.cpu.emit import Val
from fusile.backends.cpu.loops import sweep
from fusile.dialects.reading import Op
from fusile.dialects.sizes import coefficient_of


class Crossed:
    """The dot adds to lines of scratch memory, which are padded to whole vectors."""

    def __init__(self, tile: Tile, dot: Op) -> None:
        self._tile, self._dot = tile, dot
        (self._store,) = (op for op in tile.formulas.ops if op.name == "store" and op.operands[1] == dot.result)
        (self._columns,) = (tile.axes[name] for name, _ in dot.type.axes if name != tile.key)
        pitch = coefficient_of(self._store.attributes["offset"], tile.key)
        assert isinstance(pitch, int)
        self._pitch, self._width = pitch, min(tile.width, pitch & -pitch)
        self._memory = tile.memory(dot, tile.block * pitch, dot.type.dtype)

    def _band(self, row: int | Val, column: int | Val) -> Val:
        """The right operand is packed in bands of columns, each one register tile wide."""
        return self._tile.emit.address(
            self._memory, column * self._tile.block + row * self._width, self._dot.type.dtype
        )

    def pack(self, top: Place) -> None:
        tile, emit, columns, width = self._tile, self._tile.emit, self._columns, self._width

        def line(row: Val) -> None:
            def vector(span: Span, _: object) -> None:
                at = top.along(tile.rows, Span(row)).along(columns, span)
                part = tile.formulas.compute(at, [self._dot.operands[1]])[0].at({})
                emit.store(self._band(row, span.start), pick(part, range(part.lanes), width))

            sweep(emit, 0, columns.length, width, True, columns.ragged(width), [], vector)

        emit.loop(0, tile.rows.length, 1, [], line)

    def add(self, at: Place, keys: Axis) -> None:
        """One panel's share."""
        tile, dot, width = self._tile, self._dot, self._width
        weights = Matrix(
            tile.formulas.held[dot.operands[0]].address(at), {keys.name: tile.width, tile.rows.name: 1}, dot.location
        )
        live = at.scope.spans[tile.rows.name].live
        assert live is not None
        rows = replace(tile.rows, length=live)

        def finish(here: Place, run: Val) -> None:
            (before,) = tile.formulas.compute(here, [dot.operands[2]])
            here.scope.values[dot.result] = Block((), {(): before.at({}) + run})
            here.scope.compute(self._store)

        def band(column: Val) -> None:
            here = at.along(self._columns, Span(column, width, width))
            multiply(
                tile, here, weights, Panels(self._band(at.panel, column), dot.type.dtype, width), keys, rows, finish
            )

        tile.emit.loop(0, self._columns.length, width, [], band)

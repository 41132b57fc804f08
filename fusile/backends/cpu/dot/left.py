"""The left operand of a tile, whose elements are broadcast one by one: from where they lie, or from scratch memory."""

from __future__ import annotations

import math
from collections.abc import Callable

from fusile.backends.cpu.access import pick
from fusile.backends.cpu.blocks import Span
from fusile.backends.cpu.dot.tile import LEFT, Tile
from fusile.backends.cpu.emit import Val
from fusile.backends.cpu.indices import smaller
from fusile.backends.cpu.loops import sweep
from fusile.backends.cpu.registers import Factor
from fusile.passes.target import CACHE_LINE
from fusile.passes.tiling.schedule import crowds_cache

_PAGE = 4096
Strips = Callable[[Val], Factor]
"""From the first row of a strip, to its elements."""
Visit = Callable[[int | Val, int | Val, Strips], None]
"""Takes the first row of a band, the row after its last, and its strips."""


def each_band(tile: Tile, at_once: bool, visit: Visit) -> None:
    """Go through the rows of a slab in bands of whole strips, each ready to be read. `at_once` asks for one band."""
    emit, m, height = tile.emit, tile.m, tile.height
    distance = tile.plain_step(LEFT)
    is_one_panel = tile.n.most <= tile.vectors * tile.lanes
    if isinstance(distance, int) and (is_one_panel or not _crowds(tile, distance)):
        return visit(0, m.length, _in_place(tile, distance))
    is_across = bool(m.name) and not tile.runs_along(LEFT, tile.k)
    # Rows that share lines of memory are read together.
    wanted = m.most if at_once else min(m.most, 2 * CACHE_LINE // tile.dtype.itemsize) if is_across else 1
    band, pitch = -(-wanted // height) * height, tile.k.block + tile.lanes
    scratch = tile.memory("strips", band * pitch)

    def one(top: Val) -> None:
        end = smaller(top + band, m.length)
        (_pack_by_steps if is_across else _pack_by_rows)(tile, scratch, pitch, top, end, band)
        along, down = (height, 1) if is_across else (1, pitch)

        def strip(row: Val) -> Factor:
            corner = tile.at(scratch, (row - top) * pitch)
            return lambda step, number: emit.load(tile.at(corner, step * along, number * down), tile.dtype)

        visit(top, top + height if band == height else end, strip)

    emit.loop(0, m.length, band, [], one)


def _crowds(tile: Tile, distance: int) -> bool:
    """Whether a slab's steps fall in so few sets of the first-level cache that each panel would fetch them again."""
    alignment = math.gcd(distance * tile.dtype.itemsize, _PAGE)
    is_spread = alignment <= 4 * CACHE_LINE or alignment * tile.k.most <= 2 * tile.emit.target.l1_bytes
    return crowds_cache(distance, tile.dtype) or distance != 0 and not is_spread


def _in_place(tile: Tile, distance: int) -> Strips:
    (load,) = tile.loads(LEFT)

    def start_of(row: Val) -> Val:
        scope = tile.scope.child(**tile.m.at(Span(row)), **tile.k.at(Span(0)))
        offset = scope.position(load.operands[1:], {}).first(load.attributes["offset"])
        return tile.at(scope.values[load.operands[0]], offset)

    def strip(row: Val) -> Factor:
        rows = [start_of(each) for each in tile.m.clamped(row, tile.height)]
        if tile.m.ragged(tile.height) != 0:
            # Otherwise LLVM works out each clamped address again, in a register of its own, for every unrolled step.
            rows = [tile.emit.op("llvm.freeze", start.dtype, 1, start) for start in rows]
        return lambda step, number: tile.emit.load(tile.at(rows[number], step * distance), tile.dtype)

    return strip


def _pack_by_rows(tile: Tile, scratch: Val, pitch: int, top: Val, end: Val, band: int) -> None:
    """With vectors along the inner axis."""

    def row(number: Val) -> None:
        source, place = tile.m.at(Span(smaller(top + number, end - 1))), tile.at(scratch, number * pitch)

        def pack(steps: Span) -> None:
            value = tile.operand(LEFT, source | tile.k.at(steps)).at({})
            tile.emit.store(tile.at(place, steps.start), tile.padded(value, tile.lanes))

        tile.k.each(tile.lanes, True, pack)

    tile.emit.loop(0, band, 1, [], row)


def _pack_by_steps(tile: Tile, scratch: Val, pitch: int, top: Val, end: Val, band: int) -> None:
    """With a vector for each step of each strip."""
    emit, m, k, height = tile.emit, tile.m, tile.k, tile.height

    def step(at: Val) -> None:
        def pack(rows: Span) -> None:
            value = tile.operand(LEFT, m.at(rows) | k.at(Span(at))).at({})
            place = tile.at(scratch, (rows.start - top) * pitch, at * height)
            emit.store(place, pick(value, range(value.lanes), height))

        tile.prefetch_ahead(LEFT, at, m.at(Span(top, band, band)))
        sweep(emit, top, end, height, height > 1, m.ragged(height), [], lambda rows, _: pack(rows))

    emit.loop(0, k.length, 1, [], step)

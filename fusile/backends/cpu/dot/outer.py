"""Lowers a tile as outer products: a column of the left operand by a row of the right, for each step of the sum.

For each slab of the inner axis, the right operand is computed once into panels that stay in the second-level cache.
Strips of a few rows of the left operand then sweep over the panels with their sums in registers. After the last slab a
strip goes through the epilogue at once, while it is still in the first-level cache.

With few rows the panels would not repay their cost, and the right operand is streamed from where it lies.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial

from fusile.backends.cpu import registers
from fusile.backends.cpu.blocks import Span
from fusile.backends.cpu.dot.decoded import decoder_for, pack_decoded
from fusile.backends.cpu.dot.left import Strips, each_band
from fusile.backends.cpu.dot.tile import LEFT, RIGHT, Axis, Tile
from fusile.backends.cpu.emit import Val
from fusile.backends.cpu.indices import smaller
from fusile.backends.cpu.loops import sweep
from fusile.backends.cpu.registers import Factor
from fusile.passes.target import CACHE_LINE

_SHALLOW = 128
"""Steps, up to which passing the sums through memory on their way to the epilogue is a cost that shows."""
_LAG = 128
"""Elements by which the prefetch of a streamed operand trails its loads."""
_FAR = 5
"""Elements of an operand for each byte of the second-level cache, above which it may come from memory."""
_BRIEF = 256
"""Rows, up to which waiting for the right operand to come from memory is a cost that shows."""
_FRACTION = 16
"""Bits of a fixed-point number."""
_PAGE = 4096
_BURST = 256
"""Bytes of each row to prefetch at once."""


class OuterProducts:
    def __init__(self, tile: Tile, unroll: int) -> None:
        self._tile, self._emit = tile, tile.emit
        m, n, k = tile.m, tile.n, tile.k
        self._width, self._strips = tile.vectors * tile.lanes, -(-m.most // tile.height)
        self._is_streamed = bool(tile.dot.attributes["streams"])
        self._unroll = unroll if tile.is_cheap(RIGHT) or not self._is_streamed else 1
        self._is_by_columns = self._is_streamed and n.most > self._width and self._strips > 1
        # The hardware keeps up with a loop that does little but load, and with one that reads from a cache.
        is_busy = m.most > 2 or self._is_far(n) and tile.plain_step(RIGHT) is None
        self._prefetches_stream = is_busy and n.most > self._width and not k.is_whole
        is_brief = not isinstance(m.extent, int) or m.extent <= _BRIEF
        self._prefetches_panels = is_brief and not self._is_streamed and not (k.is_whole and n.is_whole)
        self._prefetches_rows = not self._is_streamed and self._has_short_rows()
        self._is_shallow = k.is_whole and k.most <= _SHALLOW and isinstance(n.extent, int) and tile.is_cheap()
        self._reuses_sums = k.is_whole and not self._is_by_columns
        self._sums = tile.memory("sums", (1 if self._reuses_sums else self._strips) * tile.height * tile.pitch)
        self._panels = tile.memory("panels", 0 if self._is_streamed else k.block * n.block)

    def lower(self) -> None:
        def slab() -> None:
            if not self._is_streamed:
                self._pack_panels()
            each_band(self._tile, self._is_by_columns, self._by_columns if self._is_by_columns else self._by_strips)

        self._tile.each_slab(slab)

    def _pack_panels(self) -> None:
        """A panel holds `width` columns for each step of the slab."""
        tile, emit, width = self._tile, self._emit, self._width
        n, k, lanes = tile.n, tile.k, tile.lanes

        def pack(panel: int | Val, steps: Span, columns: Span) -> None:
            block = tile.operand(RIGHT, k.at(steps) | n.at(columns))
            corner = tile.at(self._panels, panel * k.block + steps.start * width + columns.start - panel)
            for step in range(steps.size):
                emit.store(tile.at(corner, step * width), tile.padded(block.at({k.name: step}), columns.size))

        def along(step: Val, panel: Span) -> None:
            tile.prefetch_ahead(RIGHT, step, n.at(Span(panel.start, width, width)))
            if panel.live == width and tile.is_cheap(RIGHT):
                return pack(panel.start, Span(step), panel)
            assert panel.live is not None
            ragged, end = panel.live % lanes if isinstance(panel.live, int) else None, panel.start + panel.live
            sweep(emit, panel.start, end, lanes, True, ragged, [], lambda at, _: pack(panel.start, Span(step), at))

        def across(columns: Span) -> None:
            panel = columns.start - columns.start % width
            k.each(min(lanes, 16), False, lambda steps: pack(panel, steps, columns))

        if decoder := decoder_for(tile):
            pack_decoded(tile, decoder, self._panels, width)
        elif tile.runs_along(RIGHT, n) or not tile.runs_along(RIGHT, k):
            emit.loop(0, k.length, 1, [], lambda step: n.each(width, True, lambda panel: along(step, panel)))
        else:
            n.each(lanes, True, across)

    def _by_strips(self, top: int | Val, end: int | Val, strips: Strips) -> None:
        tile, emit, m = self._tile, self._emit, self._tile.m

        def strip(row: Val) -> None:
            left = strips(row)
            tile.n.each(self._width, True, lambda panel: self._multiply(row, panel, left))
            count = tile.height if m.ragged(tile.height) == 0 else smaller(m.length - row, tile.height)
            if not self._is_shallow:
                emit.branch(tile.is_last, lambda: tile.finish(row, count, self._sums_of(row)))

        emit.loop(top, end, tile.height, [], strip)

    def _by_columns(self, top: int | Val, end: int | Val, strips: Strips) -> None:
        """Every strip uses a piece of the right operand while it is in the first-level cache."""
        tile, emit = self._tile, self._emit

        def columns(panel: Span) -> None:
            emit.loop(top, end, tile.height, [], lambda row: self._multiply(row, panel, strips(row)))

        tile.n.each(self._width, True, columns)
        if not self._is_shallow:
            emit.branch(tile.is_last, lambda: tile.finish(0, tile.m.length, self._sums))

    def _sums_of(self, row: Val) -> Val:
        return self._sums if self._reuses_sums else self._tile.at(self._sums, row * self._tile.pitch)

    def _multiply(self, row: Val, panel: Span, left: Factor) -> None:
        """A strip by a panel. A last panel of unknown width goes a vector at a time."""
        tile, lanes, live = self._tile, self._tile.lanes, panel.live
        assert live is not None
        if not self._is_streamed:
            self._emit.branch(tile.is_last, lambda: tile.prefetch_epilogue(row, panel))
            if tile.plain_step(LEFT) == 1 and self._is_far(tile.m):
                self._prefetch_next_strip(row, panel)
        if isinstance(live, int):
            return self._accumulate(row, panel.start, 0, [min(lanes, live - at) for at in range(0, live, lanes)], left)
        self._emit.loop(
            0, live, lanes, [], lambda at: self._accumulate(row, panel.start, at, [smaller(live - at, lanes)], left)
        )

    def _is_far(self, axis: Axis) -> bool:
        """Whether the operand with this axis may be too large for the caches."""
        size = axis.extent * self._tile.k.extent
        return not isinstance(size, int) or size >= _FAR * self._emit.target.l2_bytes

    def _has_short_rows(self) -> bool:
        """Whether the left operand's are done with before the hardware follows them, as a 1x1 convolution's are."""
        tile = self._tile
        columns, depth, size = tile.n.extent, tile.k.extent, tile.m.extent * tile.k.extent * tile.dtype.itemsize
        if not (isinstance(columns, int) and isinstance(depth, int) and isinstance(size, int)):
            return False
        is_brief = columns <= _BRIEF and depth * tile.dtype.itemsize < _PAGE
        return (
            is_brief and tile.plain_step(LEFT) == 1 and size >= self._emit.target.l2_bytes and not self._is_far(tile.m)
        )

    def _prefetch_short_rows(self, row: Val, column: int | Val) -> Callable[[Val], None]:
        """Each panel fetches some rows of the next strip, in step with its own."""
        tile, line = self._tile, CACHE_LINE // self._tile.dtype.itemsize
        share = -(-tile.height // max(tile.n.most // self._width, 1))
        top = row + tile.height + self._emit.unify(column, row)[0] / self._width * share

        def fetch(step: Val) -> None:
            for number in range(share):
                tile.prefetch(LEFT, tile.k.at(Span(step, line, line)) | tile.m.at(Span(top + number)))

        return fetch

    def _prefetch_next_strip(self, row: Val, panel: Span) -> None:
        """Each panel fetches a share of every row. Rows that are longer than a burst allows, the hardware follows."""
        tile, emit = self._tile, self._emit
        share = min(-(-tile.k.most * self._width // max(tile.n.most, self._width)), _BURST // tile.dtype.itemsize)
        first, top = emit.unify(panel.start, row)[0] / self._width * share, row + tile.height
        steps = tile.k.at(Span(first, share, share))
        emit.loop(0, tile.height, 1, [], lambda number: tile.prefetch(LEFT, steps | tile.m.at(Span(top + number))))

    def _prefetch_next_panel(self, row: Val, column: int | Val) -> Callable[[Val], None]:
        """Each strip fetches a share, so that memory works behind the arithmetic and packing does not wait for it.

        The share is spread over the strip's steps, since a burst would stall them. After the last slab comes
        the first of the next tile, which the same thread is likely to take.
        """
        tile, emit, n, k = self._tile, self._emit, self._tile.n, self._tile.k
        strips = emit.unify(tile.m.length + tile.height - 1, row)[0] / tile.height
        rate, line = emit.constant(1 << _FRACTION) / strips, CACHE_LINE // tile.dtype.itemsize
        slab = emit.select(tile.is_last, 0 - k.start, emit.constant(k.block))
        top = slab + (row / tile.height * k.most * rate >> _FRACTION)
        left = emit.select(tile.is_last, emit.constant(n.block), 0) + column

        def fetch(step: Val) -> None:
            at = top + (step * rate >> _FRACTION)
            if tile.runs_along(RIGHT, n):
                width = self._width + line  # It may start anywhere in a line.
                return tile.prefetch(RIGHT, k.at(Span(at)) | n.at(Span(left, width, width)))
            for first in range(0, self._width, line):
                tile.prefetch(RIGHT, k.at(Span(at, line, line)) | n.at(Span(left + first + (at & line - 1))))

        return fetch

    def _prefetch_stream(self, row: Val, column: int | Val, step: Val) -> None:
        """A strip's share of one step of the next slab. It lags a little, so as to fall in other sets of the cache."""
        tile = self._tile
        # With a number of rows that is not known, the first strip may be the only one.
        share = -(-self._width // self._strips) if isinstance(tile.m.extent, int) else self._width
        skipped = row / tile.height * share if isinstance(tile.m.extent, int) else 0
        first = column + skipped - min(_LAG, tile.n.most // 8)
        tile.prefetch(RIGHT, tile.k.at(Span(step + tile.k.block)) | tile.n.at(Span(first, share, share)))

    def _accumulate(
        self, row: Val, first: int | Val, within: int | Val, lives: Sequence[int | Val], left: Factor
    ) -> None:
        """One register tile, over one slab. Its columns start `within` the panel whose first is `first`."""
        tile, emit = self._tile, self._emit
        n, k, lanes, column = tile.n, tile.k, tile.lanes, first + within
        panel = tile.at(self._panels, first * k.block + within)

        def packed(step: Val, number: int) -> Val:
            return emit.load(tile.at(panel, step * self._width, number * lanes), tile.dtype, lanes)

        def streamed(step: Val, number: int) -> Val:
            if number == 0 and self._prefetches_stream:
                self._prefetch_stream(row, column, step)
            columns = Span(column + number * lanes, lanes, lives[number])
            return tile.operand(RIGHT, k.at(Span(step)) | n.at(columns)).at({})

        emit.location, count = tile.dot.location, len(lives)
        zeros = registers.zeros(emit, tile.dtype, tile.height * count)
        unroll = self._unroll if count == tile.vectors else 1
        fetches = [self._prefetch_next_panel(row, column)] if self._prefetches_panels and unroll > 1 else []
        fetches += [self._prefetch_short_rows(row, column)] if self._prefetches_rows and unroll > 1 else []
        right = streamed if self._is_streamed else packed
        sums = registers.accumulate(zeros, count, k.length, left, right, unroll, fetches)
        if self._is_shallow:
            return self._finish(row, [Span(column + n * lanes, lanes, live) for n, live in enumerate(lives)], sums)
        corner = tile.at(self._sums_of(row), column)
        tile.keep([tile.at(corner, r * tile.pitch + v * lanes) for r in range(tile.height) for v in range(count)], sums)

    def _finish(self, top: Val, columns: Sequence[Span], sums: Sequence[Val]) -> None:
        """Take a register tile straight through the epilogue."""
        tile = self._tile
        ragged = tile.m.ragged(tile.height)

        def row(number: int) -> None:
            scope = tile.row_scope(top + number)
            for span, value in zip(columns, sums[number * len(columns) :]):
                tile.finish_vector(scope, span, value)

        for number in range(tile.height):
            if ragged == 0 or number < (ragged or 1):
                row(number)
            else:
                self._emit.branch(top + number < tile.m.length, partial(row, number))

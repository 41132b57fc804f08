"""Writes a kernel over groups of rows: how a program finds its rows, and what it then does with them."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from dataclasses import replace

from mlir import ir

from fusile.dialects.builder import Builder
from fusile.dialects.sizes import Size, ceil_divide, maximum, minimum, substitute, symbol
from fusile.dialects.types import INT64
from fusile.passes.target import CpuTarget, Target
from fusile.passes.tiling.cpu.contraction import schedule_brief
from fusile.passes.tiling.nest import Nest, Node
from fusile.passes.tiling.schedule import Schedule
from fusile.passes.tiling.writer import KernelWriter

_BITS = 63
"""Of a size, and so the most steps that a bisection takes."""
_HANDS = 4


class GroupWriter(KernelWriter):
    """Where the grid cuts the rows, it does so in pieces that start afresh with each group.

    Group g gets the pieces from `start // piece + g` on, which are enough for it, and at most one more. So the grid has
    `rows // piece + groups + 1` of them whatever the sizes are, and a piece finds its group by bisection. The rows
    after the last group count as one more, which is filled with zeros.
    """

    def __init__(self, builder: Builder, nest: Nest, schedule: Schedule, buffers: list[ir.Value], target: Target):
        assert nest.groups is not None
        self._groups, self._target, (store,) = nest.groups, target, nest.stores
        zero = Node("constant", store.dtype, (), store.location, detail=store.dtype.type(0))
        self._clear = replace(store, operands=(zero,))
        nest.nodes += [zero, self._clear]
        self._keeps_rows = self._groups.loop in store.bound
        self._piece: Size | None = None
        if self._groups.loop in schedule.grid:
            whole = {self._groups.length: maximum(self._groups.rows, 1)}
            self._piece = schedule.chunks[self._groups.loop] = substitute(schedule.chunks[self._groups.loop], whole)
        self._place: Size = 0
        """This program's group, or else its piece's number times the size of a piece. It is below `_reach`."""
        self._reach = self._groups.count + 1
        schedule.uncached.clear()
        super().__init__(builder, nest, schedule, buffers)

    def _divide_grid(self, backward: str | None = None) -> None:
        """A CPU's threads take runs of programs, and any run may be all empty pieces.

        So there the groups come last, and neighbouring pieces are dealt out to different cores.
        """
        groups, target, piece = self._groups, self._target, self._piece
        if isinstance(target, CpuTarget):
            super()._divide_grid()
        if piece is None:
            self._place = self._grid_axis(groups.count + self._keeps_rows)
        else:
            hand, hands = self._hand(target) if isinstance(target, CpuTarget) else (0, 1)
            turns = ceil_divide(groups.rows // piece + groups.count + 1, hands)
            self._place = (self._grid_axis(turns) * hands + hand) * piece
            largest = self.schedule.largest_block(groups.loop) if groups.loop in self.schedule.tuned else piece
            self._reach = groups.rows + (groups.count + 1 + hands) * largest
        if not isinstance(target, CpuTarget):
            super()._divide_grid()

    def _hand(self, target: CpuTarget) -> tuple[Size, int]:
        """This program's, and how many there are. A core has several, so that others can take some off it."""
        core = self._grid_axis(target.cores)
        return core + target.cores * self._grid_axis(_HANDS), target.cores * _HANDS

    def _programs_along(self, name: str) -> Size:
        return 1 if name == self._groups.loop else super()._programs_along(name)

    def _program(self) -> None:
        groups, target, size = self._groups, self._target, self._find_rows()
        rows, beyond = symbol(groups.length), symbol(groups.group) - groups.count
        is_zero, has_work = (
            (minimum(rows, beyond + 1), minimum(rows, -beyond)) if self._keeps_rows else (1 - rows, rows)
        )
        self._case(is_zero, self._plain_schedule(), [self._clear])
        if isinstance(target, CpuTarget) and (brief := schedule_brief(self._nest, self.schedule, groups.loop, target)):
            # The size of the group decides, and not that of the piece, which depends on the number of cores.
            most = brief.blocks[groups.loop]
            self._brief_case(minimum(has_work, most + 1 - size), brief)
            has_work = minimum(has_work, size - most)
        self._case(has_work, self.schedule, self._nest.stores)

    def _brief_case(self, condition: Size, brief: Schedule) -> None:
        """Its tiles may be wider, and so fewer than the programs. Which of those get one changes with the group."""
        groups, extents, starts, (column,) = self._groups, self._extents, self._starts, brief.simd
        if column in starts and (width := brief.chunks[column]) != self.schedule.chunks[column]:
            number = starts[column] // self.schedule.chunks[column] + symbol(groups.group)
            self._starts = starts | {column: number % self._programs_along(column) * width}
            condition = minimum(condition, extents[column] - self._starts[column])
        extents[groups.loop] = minimum(symbol(groups.length), brief.blocks[groups.loop])
        self._case(condition, brief, self._nest.stores)
        extents[groups.loop], self._starts = symbol(groups.length), starts

    def _find_rows(self) -> Size:
        """Define the nest's group, first row and length. Returns the size of the whole group."""
        groups, piece, rows = self._groups, self._piece, self._groups.rows
        place = self._let(self._index(self._place), self._reach)
        found = self._index(place) if piece is None else self._bisect(place, piece)
        group = self._let(found, groups.count + 1, groups.group)
        first = start = self._edge(group)
        length = size = self._let(self._index(maximum(self._edge(group + 1) - start, 0)), rows + 1)
        if piece is not None:
            skipped = self._let(self._index(minimum(place - (start // piece + group) * piece, size)), rows + 1)
            first, length = start + skipped, minimum(size - skipped, piece)
        self._let(self._index(first), rows + 1, groups.first)
        self._let(self._index(length), rows + 1, groups.length)
        return size

    def _bisect(self, target: Size, piece: Size) -> ir.Value:
        """The last group whose first piece is not after the one that starts at `target`."""
        count = self._groups.count
        carried = [self._index(0), self._index(count + 1)]
        with self._repeat(count.bit_length() if isinstance(count, int) else minimum(count, _BITS), carried):
            low, left = (self._let(value, count + 2) for value in carried)
            middle = low + left // 2
            guard = target - (self._edge(middle) // piece + middle) * piece
            carried[:] = self._choose(guard, self._index(middle), self._index(low)), self._index(left - left // 2)
        return carried[0]

    def _edge(self, group: Size) -> Size:
        """The row at which a group starts. Clamping it keeps memory safe, whatever the ends are."""
        groups, op = self._groups, self.builder.op
        at, rows = self._let(self._index(group), groups.count + 2), self._index(groups.rows)
        expressions = tuple(substitute(size, {groups.edge: at}) for size in groups.end.expressions)
        end, zero = self._make(replace(groups.end, expressions=expressions)), self._index(0)
        end = self._choose(groups.count - at, op("maximum", op("minimum", end, rows), zero), rows)
        return self._let(self._choose(at - 1, end, zero), groups.rows + 1)

    def _case(self, condition: Size, schedule: Schedule, stores: list[Node]) -> None:
        """Run `stores` under a schedule of their own, if `condition` is positive."""
        usual = self.schedule, self._nest.stores
        self.schedule, self._nest.stores = schedule, stores
        with self._repeat(minimum(condition, 1), []):
            super()._program()
        self.schedule, self._nest.stores = usual

    def _plain_schedule(self) -> Schedule:
        """For the same share of the result. A CPU's tiles are too large for anything but a product."""
        schedule, target, node = self.schedule, self._target, self._nest.contraction
        if not (schedule.is_dot and node and isinstance(target, CpuTarget)):
            return schedule
        return replace(schedule, blocks=dict.fromkeys(schedule.simd, target.vector_bytes // node.dtype.itemsize))

    @contextlib.contextmanager
    def _repeat(self, times: Size, carried: list[ir.Value]) -> Iterator[None]:
        name = self._nest.variables.fresh(_BITS, ["turn"])
        bounds = [self._scalar(bound) for bound in (0, times, 1)]
        with self._scope(name), self.builder.loop(bounds[0], bounds[1], bounds[2], carried) as counter:
            self._range(name, counter)
            yield

    def _let(self, value: ir.Value, extent: Size, name: str | None = None) -> Size:
        name = name or self._nest.variables.fresh(extent, ["s"])
        self.builder.op("let", value, name=name, extent=extent)
        return symbol(name)

    def _index(self, value: Size) -> ir.Value:
        if isinstance(value, int):
            return self.builder.op("constant", value=INT64.type(value), axes=())
        return self.builder.op("index", *self._named(value), value=value)

    def _choose(self, guard: Size, chosen: ir.Value, otherwise: ir.Value) -> ir.Value:
        return self.builder.op("where", self.builder.op("inside", guards=(guard,)), chosen, otherwise)

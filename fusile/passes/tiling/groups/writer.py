"""Writes a kernel over groups of rows: how a program finds its rows, and what it then does with them."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from dataclasses import replace

from mlir import ir

from fusile.dialects.builder import Builder
from fusile.dialects.sizes import Size, maximum, minimum, substitute, symbol
from fusile.dialects.types import INT64
from fusile.passes.target import CpuTarget, Target
from fusile.passes.tiling.cpu.contraction import schedule_brief
from fusile.passes.tiling.nest import Nest, Node
from fusile.passes.tiling.schedule import Schedule
from fusile.passes.tiling.writer import KernelWriter

_BITS = 63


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
        schedule.uncached.clear()
        super().__init__(builder, nest, schedule, buffers)

    def _divide_grid(self, backward: str | None = None) -> None:
        if self._piece is None:
            self._own_group = self._grid_axis(self._groups.count + self._keeps_rows)
        super()._divide_grid(backward)

    def _programs_along(self, name: str) -> Size:
        if name != self._groups.loop or self._piece is None:
            return super()._programs_along(name)
        return self._groups.rows // self._piece + self._groups.count + 1

    def _program(self) -> None:
        groups = self._groups
        size = self._find_rows()
        if not self._keeps_rows:
            return super()._program()
        rows, beyond = symbol(groups.length), symbol(groups.group) - groups.count
        has_work = minimum(rows, -beyond)
        brief = schedule_brief(self._nest, self.schedule, groups.loop, self._target)
        if brief:
            # The size of the group decides, and not that of the piece, which depends on the number of cores.
            most = brief.blocks[groups.loop]
            self._case(minimum(has_work, most + 1 - size), brief, self._nest.stores)
            has_work = minimum(has_work, size - most)
        self._case(has_work, self.schedule, self._nest.stores)
        self._case(minimum(rows, beyond + 1), self._plain_schedule(), [self._clear])

    def _find_rows(self) -> Size:
        """Define the nest's group, first row and length. Returns the size of the whole group."""
        groups, piece, rows = self._groups, self._piece, self._groups.rows
        reach = rows + 1 + (groups.count + 1) * self._largest_piece()
        if piece is None:
            group = self._let(self._index(self._own_group), groups.count + 1, groups.group)
        else:
            target = self._let(self._index(self._starts.pop(groups.loop)), reach)
            group = self._let(self._bisect(target, piece), groups.count + 1, groups.group)
        first = start = self._edge(group)
        size = self._let(self._index(maximum(self._edge(group + 1) - start, 0)), rows + 1)
        length = size
        if piece is not None:
            skipped = self._let(self._index(minimum(target - (start // piece + group) * piece, size)), rows + 1)
            first, length = start + skipped, minimum(size - skipped, piece)
        self._let(self._index(first), rows + 1, groups.first)
        self._let(self._index(length), rows + 1, groups.length)
        return size

    def _largest_piece(self) -> Size:
        loop = self._groups.loop
        return self.schedule.largest_block(loop) if loop in self.schedule.tuned else self._piece or 0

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

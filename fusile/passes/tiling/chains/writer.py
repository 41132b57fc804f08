"""Writes a chain in the tile dialect: a loop over blocks of keys, with a softmax's sums rescaled as its peak rises."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Sequence

import numpy as np
from mlir import ir

from fusile.dialects import sizes
from fusile.dialects.builder import Builder
from fusile.dialects.sizes import Size, ceil_divide, symbol, symbols_of
from fusile.dialects.tile import STAGES
from fusile.dialects.types import BFLOAT16, FLOAT16, FLOAT32, HALVES, DType
from fusile.passes.tiling.chains.chain import Chain
from fusile.passes.tiling.chains.masks import key_bounds
from fusile.passes.tiling.nest import Nest, Node, cone
from fusile.passes.tiling.schedule import Schedule
from fusile.passes.tiling.writer import KernelWriter

_PIECES = {FLOAT16: 2, BFLOAT16: 3}
"""How many it takes to hold a float32's digits, or all but the last two."""


class ChainWriter(KernelWriter):
    def __init__(self, builder: Builder, nest: Nest, schedule: Schedule, buffers: list[ir.Value], chain: Chain) -> None:
        super().__init__(builder, nest, schedule, buffers)
        self._chain = chain
        self._sums = [*([chain.softmax.peak] if chain.softmax else []), *chain.totals, *chain.outer]
        self._holding: Sequence[Node] = ()
        """The masks that hide nothing in the loop that is being written."""

    def write(self) -> None:
        chain, schedule = self._chain, self.schedule
        # Under a causal mask the last rows take longest, so a GPU starts them first. Threads steal them.
        self._divide_grid(backward=chain.row if chain.is_causal and schedule.configs else None)
        if chain.masks and chain.row in self._starts:
            self._starts[chain.row] = self._name("first", self._starts[chain.row], self._extents[chain.row])
        for name in schedule.grid:
            if name in chain.batch:
                self._range(name, self._scalar(self._starts.get(name, 0)))
        for node, crossing in chain.crossings.items():
            self._buffers.append(self.builder.op("scratch", dtype=node.dtype, length=crossing.length))
            self._stores(crossing.clear.bound, [crossing.clear])
        with contextlib.ExitStack() as loops:
            for name in sorted(chain.swept, key=lambda name: name == chain.row):
                if name == chain.row:
                    self._starts[name] = loops.enter_context(self._runs(name, schedule.step(name), []))
                else:
                    loops.enter_context(self._loop(name, 0, None, []))
            self._rows()
        for store in chain.last_stores:
            self._stores(tuple(name for name in store.bound if name not in chain.batch), [store])

    def _rows(self) -> None:
        """One block of them, through all keys."""
        chain, schedule = self._chain, self.schedule
        columns = [name for name in schedule.grid if name in chain.columns]
        for name in (*columns, *[chain.row] * (chain.row not in schedule.flat), *sorted(schedule.flat)):
            self._range(name, self._scalar(self._starts.get(name, 0)))
        needed = set(cone(operand for node in (*self._sums, *chain.crossed) for operand in node.operands))
        varying = set(self._sums)
        for node in self._nest.nodes:
            if not varying.isdisjoint(node.operands) or not node.free.issubset(self._variables):
                varying.add(node)
        self._evaluate([node for node in self._nest.nodes if node in needed and node not in varying])

        carried = [self._filled(node, -np.inf if node.detail == "maximum" else 0) for node in self._sums]
        self._over(chain.summed[:-1], carried)
        for node, value in zip(self._sums, carried):
            self._values[node] = self._cast(value, node.dtype)
        # Every load comes before any store, so that a result may overwrite an input.
        self._evaluate([operand for store in self._nest.stores for operand in store.operands])
        self._evaluate(self._nest.stores)

    def _name(self, stem: str, value: Size, extent: Size) -> Size:
        """A variable for a value that is not negative, and is below `extent`."""
        if isinstance(value, int):
            return value
        name = self._nest.variables.fresh(extent, [stem])
        self._range(name, self._scalar(value))
        return symbol(name)

    def _scalar(self, value: Size) -> ir.Value:
        binds = dict.fromkeys(x for mask in self._chain.masks for x in mask.operands if x.detail in symbols_of(value))
        return self.builder.op("scalar", *self._named(value), *self._evaluate(list(binds)), value=value)

    def _over(self, groups: Sequence[str], carried: list[ir.Value]) -> None:
        if groups:
            with self._loop(groups[0], 0, None, carried):
                return self._over(groups[1:], carried)
        key = self._chain.key
        for start, stop, holding in self._stretches():
            self._holding, bounds = holding, [self._scalar(x) for x in (start, stop, self.schedule.step(key))]
            with self._scope(key), self.builder.loop(bounds[0], bounds[1], bounds[2], carried) as counter:
                self._range(key, counter)
                carried[:] = self._turn(carried)
        self._holding = ()

    def _stretches(self) -> list[tuple[Size, Size, Sequence[Node]]]:
        """The keys that the masks leave to this program's rows.

        On a GPU the blocks are aligned, and those that are wholly inside the masks have a loop of their own. A CPU's
        lowering tests for that itself, which saves it a second copy of the products.
        """
        chain, step = self._chain, self.schedule.step(self._chain.key)
        first, rows, keys = self._starts.get(chain.row, 0), self._extents[chain.row], self._extents[chain.key]
        end = first + self.schedule.step(chain.row)
        last = (sizes.minimum(end, rows) if rows % self.schedule.largest_block(chain.row) else end) - 1

        def bounds(for_all: bool) -> tuple[Size, Size]:
            starts, stops = key_bounds(chain.guards, chain.row, chain.key, (first, last), for_all)
            start, stop = functools.reduce(sizes.maximum, [0, *starts]), functools.reduce(sizes.minimum, [keys, *stops])
            return sizes.minimum(start, keys), sizes.maximum(stop, 0)

        def edge(stem: str, value: Size) -> Size:
            return self._name(stem, value, keys + self.schedule.largest_block(chain.key))

        start, stop = bounds(for_all=False)
        if not self.schedule.configs or not chain.masks:
            return [(start, stop, ())]
        start, stop = edge("start", start // step * step), edge("stop", stop)
        if self.schedule.configs[0][STAGES] == 1:
            return [(start, stop, ())]
        low, high = bounds(for_all=True)
        low = low and edge("low", ceil_divide(low, step) * step)
        high = edge("high", sizes.maximum(low, high // step * step))
        leading = [(start, sizes.minimum(low, stop), ())] if low != 0 else []
        return [*leading, (low, high, chain.masks), (high, stop, ())]

    def _turn(self, carried: list[ir.Value]) -> list[ir.Value]:
        chain, op = self._chain, self.builder.op
        before, after = dict(zip(self._sums, carried)), {}
        self._evaluate(chain.inner)
        if chain.softmax:
            peak, shift, weight = chain.softmax
            after[peak] = op("maximum", before[peak], self._across_keys(peak, -np.inf))
            self._values[peak] = self._cast(after[peak], peak.dtype)
            (exponent,) = self._evaluate(weight.operands)
            self.builder.location = weight.location
            self._values[weight] = op("decay", exponent)
            wide = _wide(weight.dtype)
            factor = op("decay", op("subtract", self._cast(before[peak], wide), self._cast(self._values[shift], wide)))
            for node in self._sums[1:]:
                before[node] = op("multiply", before[node], self._cast(factor, _wide(node.dtype)))
        for node in chain.totals:
            after[node] = op("add", before[node], self._across_keys(node, 0))
        for node in chain.outer:
            after[node] = self._add_products(node, before[node])
        for node, crossing in chain.crossings.items():
            operands = self._evaluate([*node.operands, crossing.load])
            self.builder.location = node.location
            self._values[node] = op("dot", *operands, axis=chain.row, streams=0)
            self._evaluate([crossing.store])
        return [after[node] for node in self._sums]

    def _add_products(self, node: Node, total: ir.Value) -> ir.Value:
        """float32 weights meet narrower values as a sum of narrow pieces, which tensor cores multiply exactly."""
        (rest, values), op, narrow = self._evaluate(node.operands), self.builder.op, node.operands[1].dtype
        self.builder.location = node.location

        def dot(weights: ir.Value, total: ir.Value) -> ir.Value:
            return op("dot", weights, values, total, axis=self._chain.key, streams=0)

        if node.operands[0].dtype == narrow:
            return dot(rest, total)
        pieces, small = [self._cast(rest, narrow)], self._filled(node, 0)
        for _ in range(_PIECES[narrow] - 1):
            rest = op("subtract", rest, self._cast(pieces[-1], node.dtype))
            pieces.append(self._cast(rest, narrow))
            small = dot(pieces[-1], small)
        # The first piece alone says what an infinity makes of the sum.
        is_finite = op("less", op("absolute", small), self._number(np.inf, node.dtype))
        return dot(pieces[0], op("add", total, op("where", is_finite, small, self._number(0, node.dtype))))

    def _across_keys(self, node: Node, nothing: float) -> ir.Value:
        (term,) = self._evaluate(node.operands)
        self.builder.location, op, wide = node.location, self.builder.op, _wide(node.dtype)
        term = self._cast(term, wide)
        if not self._holding and (live := self.live([self._chain.key])) is not None:
            term = op("where", live, term, self._number(nothing, wide))
        return op("reduce", term, combine=node.detail, axis=self._chain.key)

    def _make(self, node: Node) -> ir.Value:
        if node in self._holding:
            return self.builder.op("constant", value=np.True_, axes=())
        if node.kind == "where" and self._always(node.operands[0]) is not None:
            chosen = self._values[node.operands[1 if self._always(node.operands[0]) else 2]]
            if self.builder.type_of(chosen).axes == self.axes(node.free):
                return chosen
        return super()._make(node)

    def _always(self, test: Node) -> bool | None:
        """The value of a condition that the masks which hold decide."""
        if test in self._holding or test.kind not in ("invert", "bitwise_and"):
            return test in self._holding or None
        known = [self._always(operand) for operand in test.operands]
        return None if None in known else not known[0] if test.kind == "invert" else all(known)

    def _number(self, value: float, dtype: DType) -> ir.Value:
        return self.builder.op("constant", value=dtype.type(value), axes=())

    def _filled(self, node: Node, value: float) -> ir.Value:
        return self.builder.op("constant", value=_wide(node.dtype).type(value), axes=self.axes(node.free))

    def _cast(self, value: ir.Value, dtype: DType) -> ir.Value:
        return value if self.builder.type_of(value).dtype == dtype else self.builder.op("cast", value, dtype=dtype)


def _wide(dtype: DType) -> DType:
    return FLOAT32 if dtype in HALVES else dtype

"""Writes a scheduled kernel in the tile dialect. Each value goes in the outermost loop that it can."""

from __future__ import annotations

import contextlib
import functools
import itertools
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from typing import Any

from mlir import ir

from fusile.dialects.builder import Builder
from fusile.dialects.reindexing import flatten
from fusile.dialects.sizes import Size, ceil_divide, minimum, product, symbol, symbols_of
from fusile.dialects.types import contiguous_strides
from fusile.passes.tiling.accumulators import Accumulator, accumulator_for
from fusile.passes.tiling.nest import SUMS, Nest, Node, cone
from fusile.passes.tiling.schedule import Schedule, cost_of, inner_loops

_WORTH_KEEPING = 10
"""A value that two passes over a row both need is kept in scratch memory if it costs more than this."""


class KernelWriter:
    def __init__(self, builder: Builder, nest: Nest, schedule: Schedule, buffers: list[ir.Value]) -> None:
        self.builder, self._nest, self.schedule, self._buffers = builder, nest, schedule, buffers
        self._extents = nest.variables.extents
        self._order = {node: number for number, node in enumerate(nest.nodes)}
        self._variables: dict[str, ir.Value] = {}
        self._values: dict[Node, ir.Value] = {}
        self._kept: dict[Node, tuple[ir.Value, Size]] = {}
        self._waiting = {node for node in nest.nodes if node.kind in (*SUMS, "store")}
        self._left: list[Node] = []
        """The stores that no sum's pass has made."""
        self._starts: dict[str, Size] = {}
        self._passes = 0
        self.grid: list[Size] = []

    def write(self) -> None:
        schedule = self.schedule
        self._buffers += [self.builder.op("scratch", dtype=dtype, length=n) for dtype, n in self._nest.scratch]
        for number, is_aligned in schedule.uncached.items():
            self._buffers[number] = self.builder.op("uncached", self._buffers[number], aligned=int(is_aligned))
        self._divide_grid()
        for name in sorted(schedule.flat):
            self._range(name, self._scalar(0))
        self._program()

    def _divide_grid(self, backward: str | None = None) -> None:
        """Find where this program's share of each loop starts. The first programs take the end of loop `backward`."""
        for name in self.schedule.grid:
            chunk = self.schedule.chunks[name]
            if (count := self._programs_along(name)) != 1:
                program = self._grid_axis(count)
                self._starts[name] = (count - 1 - program if name == backward else program) * chunk

    def _programs_along(self, name: str) -> Size:
        return ceil_divide(self._extents[name], self.schedule.chunks[name])

    def _grid_axis(self, count: Size) -> Size:
        """Adds one, and gives this program's position along it."""
        program = self._nest.variables.fresh(count, "p")
        self._variables[program] = self.builder.op("program_id", name=program, axis=len(self.grid))
        self.grid.append(count)
        return symbol(program)

    def _program(self) -> None:
        self._nested(self.schedule.grid, self._nest.stores, [], self._statements)

    def axes(self, names: Iterable[str]) -> tuple[tuple[str, int], ...]:
        return tuple((name, self.schedule.blocks[name]) for name in sorted(names) if name in self.schedule.blocks)

    def live(self, names: Sequence[str]) -> ir.Value | None:
        """Which lanes of these loops are on, unless all always are."""
        ragged = [name for name in names if self._extents[name] % self.schedule.largest_block(name) != 0]
        return self.builder.op("live", *(self._variables[name] for name in ragged)) if ragged else None

    def _statements(self) -> None:
        stores, nest = self._nest.stores, self._nest
        loops = {store: self._real(inner_loops(store, self.schedule.grid)) for store in stores}
        if nest.sort:
            self._stores(loops[stores[0]], stores[:1])
            self.builder.op(nest.sort[0], *self._buffers[-2:], **dict(nest.sort[1]))
            self._stores(loops[stores[1]], stores[1:])
        else:
            self._left = list(stores)
            for shared in dict.fromkeys(sorted(loops.values(), key=len)):
                if together := [store for store in self._left if loops[store] == shared]:
                    self._stores(shared, together)

    def _stores(self, loops: tuple[str, ...], stores: list[Node]) -> None:
        def body() -> None:
            if loops:
                self._prefetch_in_pass(loops, self._passes + 1)
            # Every load comes before any store, so that a result may overwrite an input.
            self._evaluate([operand for store in stores for operand in store.operands])
            self._evaluate(stores)

        self._nested(loops, stores, [], body)

    def _real(self, loops: Iterable[str]) -> tuple[str, ...]:
        return tuple(name for name in loops if name not in self.schedule.flat)

    def _nested(
        self, loops: Sequence[str], roots: Sequence[Node], carried: list[ir.Value], body: Callable[[], None]
    ) -> None:
        """Run `body` inside `loops`, having computed outside each loop what `roots` need and it does not change."""
        if not loops:
            return body()
        name, is_grid = loops[0], roots is self._nest.stores
        self._hoist(roots, loops)
        start = self._starts.get(name, 0) if is_grid else 0
        span = self.schedule.chunks[name] if is_grid else None
        with self._loop(name, start, span, carried):
            self._nested(loops[1:], roots, carried, body)

    @contextlib.contextmanager
    def _loop(self, name: str, start: Size, span: Size | None, carried: list[ir.Value]) -> Iterator[None]:
        block, extent = self.schedule.step(name), self._extents[name]
        with self._scope(name):
            if span == block:
                self._range(name, self._scalar(start))
                yield
                return
            stop = extent
            if span is not None:
                stop = start + span if extent % span == 0 else minimum(start + span, extent)
            with self.builder.loop(self._scalar(start), self._scalar(stop), self._scalar(block), carried) as counter:
                self._range(name, counter)
                yield

    @contextlib.contextmanager
    def _runs(self, name: str, span: Size, carried: list[ir.Value]) -> Iterator[Size]:
        """A loop over the starts of stretches of another."""
        extent = self._extents[name]
        run = self._nest.variables.fresh(extent, "r")
        with (
            self._scope(run),
            self.builder.loop(self._scalar(0), self._scalar(extent), self._scalar(span), carried) as at,
        ):
            self._range(run, at)
            yield symbol(run)

    @contextlib.contextmanager
    def _scope(self, name: str) -> Iterator[None]:
        outer = self._variables, self._values, self._kept
        rebinds = name in self._variables
        self._variables, self._kept = dict(self._variables), {} if rebinds else dict(self._kept)
        self._values = {node: value for node, value in self._values.items() if name not in node.free}
        yield
        self._variables, self._values, self._kept = outer

    def _range(self, name: str, start: ir.Value) -> None:
        block, simd = self.schedule.blocks.get(name, 1), int(name in self.schedule.simd)
        self._variables[name] = self.builder.op(
            "range", start, name=name, block=block, extent=self._extents[name], simd=simd
        )

    def _scalar(self, value: Size) -> ir.Value:
        return self.builder.op("scalar", *self._named(value), value=value)

    def _named(self, *expressions: Size, also: Iterable[str] = ()) -> list[ir.Value]:
        names = symbols_of(*expressions).union(also)
        return [value for name, value in self._variables.items() if name in names]

    def _hoist(self, roots: Iterable[Node], loops: Iterable[str]) -> None:
        """Compute what `roots` need that does not change with `loops`, nor with a loop inside them."""
        found: list[Node] = []
        pending = [(root, frozenset(self._variables).difference(loops)) for root in roots]
        seen = set()
        while pending:
            node, known = item = pending.pop()
            if item in seen:
                continue
            seen.add(item)
            if node.free <= known and node.kind != "store" and not node.is_volatile:
                found.append(node)
            elif node not in self._kept:
                inner = known.difference(self._real(node.bound)) if node.kind in SUMS else known
                pending += [(operand, inner) for operand in node.operands]
        self._evaluate(found)

    def _missing(self, roots: Iterable[Node]) -> list[Node]:
        """What is not yet computed in this scope. The insides of a sum with a loop are that loop's business."""
        pending, found = list(roots), set()
        while pending:
            node = pending.pop()
            if node not in found and node not in self._values:
                found.add(node)
                if node not in self._kept and not self.has_loop(node):
                    pending += node.operands
        return sorted(found, key=self._order.__getitem__)

    def computed(self, nodes: Iterable[Node]) -> list[ir.Value]:
        """Those that this scope has."""
        return [self._values[node] for node in nodes if node in self._values]

    def has_loop(self, node: Node) -> bool:
        return node.kind in SUMS and bool(self._real(node.bound))

    def _evaluate(self, roots: Sequence[Node]) -> list[ir.Value]:
        missing = self._missing(roots)
        for node in missing:
            if node in self._values:
                continue
            if node.kind in SUMS and node not in self._kept:
                self._sum(node, missing)
            else:
                self._values[node] = self._make(node)
                if node in self.schedule.prefetches:
                    self._evaluate([self.schedule.prefetches[node]])
            self._waiting.discard(node)
        return [self._values[root] for root in roots]

    def _make(self, node: Node) -> ir.Value:
        self.builder.location, op = node.location, self.builder.op
        if node in self._kept:
            buffer, offset = self._kept[node]
            return op("load", buffer, *self._named(offset), offset=offset, guards=())
        operands = [self._values[operand] for operand in node.operands if operand.kind != "bind"]
        binds = [self._values[operand] for operand in node.operands if operand.kind == "bind"]
        variables = self._named(*node.expressions, also=node.bound) + binds
        attributes: dict[str, Any] = {}
        match node.kind:
            case "constant":
                attributes = {"value": node.detail, "axes": ()}
            case "index":
                attributes = {"value": node.expressions[0]}
            case "inside":
                attributes = {"guards": node.expressions}
            case "load" | "store":
                operands.insert(0, self._buffers[node.detail])
                attributes = {"offset": node.expressions[0], "guards": node.expressions[1:]}
                if node.kind == "store" and self._nest.atomic:
                    return op("atomic", *operands, *variables, combine=self._nest.atomic, **attributes)
            case "prefetch":
                operands, attributes = [self._buffers[node.detail]], {"offset": node.expressions[0]}
            case "bind":
                attributes = {"name": node.detail, "extent": self._extents[node.detail]}
            case "cast" | "bitcast":
                attributes = {"dtype": node.dtype}
        return op(node.kind, *operands, *variables, **attributes)

    def _sum(self, first: Node, missing: list[Node]) -> None:
        """One pass computes `first` and each sibling that runs over the same loops and waits for no other sum."""
        loops = self._real(first.bound)
        self._hoist(first.operands, loops)
        sums = [first]
        if loops:
            undone = {node for node in missing if node.kind in SUMS and node not in self._values}
            ready = (
                n for n in undone if n is not first and n.bound == first.bound and undone.isdisjoint(cone(n.operands))
            )
            sums += sorted(ready, key=self._order.__getitem__)
        inputs = [operand for node in sums for operand in node.operands]
        self._hoist(inputs, loops)
        self._waiting.difference_update(sums)
        kept = self._worth_keeping(inputs, first.bound)
        stores = self._worth_storing(first, inputs, kept)
        self._left = [store for store in self._left if store not in stores]

        steps = product(ceil_divide(self._extents[name], self.schedule.blocks.get(name, 1)) for name in loops)
        self.builder.location = first.location
        accumulators = [accumulator_for(self, node, steps, self.schedule.is_dot) for node in sums]

        self._passes += bool(loops)
        number = self._passes

        def body() -> None:
            self._prefetch_in_pass(loops, number)
            self._evaluate(inputs + stores)
            for node, (buffer, offset) in kept.items():
                self.builder.op("store", buffer, self._values[node], *self._named(offset), offset=offset, guards=())
            for accumulator in accumulators:
                self.builder.location = accumulator.node.location
                accumulator.add([self._values[operand] for operand in accumulator.node.operands])

        self._sweep(loops, inputs, accumulators, body)
        self._kept |= kept
        for accumulator in accumulators:
            self.builder.location = accumulator.node.location
            self._values[accumulator.node] = accumulator.result()

    def _prefetch_in_pass(self, loops: Sequence[str], number: int) -> None:
        for buffer, offset in self.schedule.second_pass if loops and number == 2 else ():
            names = symbols_of(offset).intersection(self._extents)
            if loops[-1] in names and names.issubset(self._variables):
                self.builder.op("prefetch", self._buffers[buffer], *self._named(offset), offset=offset)

    def _sweep(
        self, loops: Sequence[str], inputs: list[Node], accumulators: list[Accumulator], body: Callable[[], None]
    ) -> None:
        if not loops:
            return body()
        name = loops[0]
        self._hoist(inputs, loops)
        if len(loops) > 1 or not any(accumulator.has_runs for accumulator in accumulators):
            with _carrying(accumulators, lambda carried: self._loop(name, 0, None, carried)):
                self._sweep(loops[1:], inputs, accumulators, body)
            return

        span = self.schedule.run * self.schedule.step(name)
        with _carrying(accumulators, lambda carried: self._runs(name, span, carried)) as start:
            for accumulator in accumulators:
                accumulator.start_run()
            with _carrying(accumulators, lambda carried: self._loop(name, start, span, carried)):
                body()
            for accumulator in accumulators:
                accumulator.end_run()

    def _worth_keeping(self, inputs: list[Node], bound: tuple[str, ...]) -> dict[Node, tuple[ir.Value, Size]]:
        """The costly values of this pass over a row that a later pass will need, with a place for each.

        A GPU keeps none: it computes a value again sooner than it stores and loads one.
        """
        if not self._real(bound) or self.schedule.is_dot or self.schedule.configs:
            return {}
        here = {node for node in self._missing(inputs) if node not in self._kept and node.kind != "bind"}
        pending, seen, shared = [x for node in self._waiting - set(cone(inputs)) for x in node.operands], set(), []
        while pending:
            node = pending.pop()
            if node not in seen and not node.free.isdisjoint(bound):
                seen.add(node)
                if node in here:
                    shared.append(node)
                else:
                    pending += node.operands
        shape = tuple(self._extents[name] for name in bound)
        offset = flatten(tuple(map(symbol, bound)), contiguous_strides(shape))
        return {
            node: (self.builder.op("scratch", dtype=node.dtype, length=product(shape)), offset)
            for node in sorted(shared, key=self._order.__getitem__)
            if not self.axes(node.free.difference(bound)) and node.free.issuperset(bound)
            if self._is_costly(node, here)
        }

    def _worth_storing(self, total: Node, inputs: list[Node], kept: Container[Node]) -> list[Node]:
        """The costly results that a sum's pass computes on its way, and that would else need a pass of their own."""
        schedule, loops = self.schedule, total.free.union(total.bound)
        is_outermost = total.free <= schedule.flat.union(schedule.grid)
        if not self.has_loop(total) or not is_outermost or schedule.is_dot or schedule.configs:
            return []
        here = set(self._missing(inputs))
        return [
            store
            for store in self._left
            if store in self._waiting and store.free == loops and here.issuperset(store.operands)
            if store.detail not in self._nest.in_place and store.detail not in schedule.uncached
            if store.operands[0] not in kept and self._is_costly(store.operands[0], here)
        ]

    def _is_costly(self, node: Node, here: set[Node]) -> bool:
        parts = (part for part in self._missing([node]) if part in here)
        return sum(_WORTH_KEEPING if part.kind in SUMS else cost_of(part) for part in parts) >= _WORTH_KEEPING


class StageWriter(KernelWriter):
    """No stage overwrites what it reads, so each value is stored as soon as it is made, which frees its register."""

    def _statements(self) -> None:
        for _, run in itertools.groupby(self._nest.stores, lambda store: store.detail):
            stores = list(run)
            loops = self._real(inner_loops(stores[0], self.schedule.grid))
            self._nested(loops, stores, [], functools.partial(self._store_in_turn, stores))

    def _store_in_turn(self, stores: list[Node]) -> None:
        for store in stores:
            self._evaluate([store])


@contextlib.contextmanager
def _carrying(accumulators: list[Accumulator], loop: Callable[[list[ir.Value]], Any]) -> Iterator[Any]:
    """Thread the accumulators' state through a loop."""

    def take(carried: list[ir.Value]) -> None:
        values = iter(carried)
        for accumulator in accumulators:
            accumulator.state = [next(values) for _ in accumulator.state]

    carried = [value for accumulator in accumulators for value in accumulator.state]
    with loop(carried) as start:
        take(carried)
        yield start
        carried[:] = [value for accumulator in accumulators for value in accumulator.state]
    take(carried)

"""Lowers one kernel of the tile dialect: its grid, loops and scratch memory.

The result is `void kernel(ptr arguments, i64 begin, i64 end, ptr scratch)`, which runs programs `begin` to `end`.
`arguments` holds a word for each buffer, and then one for each symbolic size that the kernel uses.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from mlir import ir

from fusile.backends.cpu.access import Access, fence
from fusile.backends.cpu.blocks import Block, Scope, Span, is_uncached
from fusile.backends.cpu.chains import lower_chain
from fusile.backends.cpu.convolution import find_convolution, lower_convolution
from fusile.backends.cpu.dot import lower_dot
from fusile.backends.cpu.emit import POINTER, Emitter, Val
from fusile.backends.cpu.indices import evaluate, larger, smaller
from fusile.backends.cpu.interior import find_interior
from fusile.backends.cpu.loops import Loop, ScratchPlan, flattened, read_body, sweep
from fusile.backends.cpu.records import find_records
from fusile.backends.cpu.sorting import lower_sort
from fusile.dialects import reading
from fusile.dialects.array import SORTS
from fusile.dialects.opdef import Kind
from fusile.dialects.reading import Function, Op, type_of
from fusile.dialects.sizes import Size, product, symbols_of
from fusile.dialects.tile import CHAINED, CYCLES, GRID
from fusile.dialects.types import INT64
from fusile.passes.target import CACHE_LINE, CpuTarget


@dataclass(frozen=True)
class Needs:
    """What a launch must know about a kernel."""

    entry: str
    """The name of its function."""
    symbols: list[str]
    programs: Size
    cycles: Size
    scratch: Size


def lower_kernel(module: ir.Module, kernel: Function, declared: set[str], target: CpuTarget, entry: str) -> Needs:
    grid, body = reading.attribute(kernel.operation, GRID, Kind.SIZES), read_body(kernel.block)
    symbols = sorted(symbols_of(*grid).union(*(op.symbols for op in flattened(body))) & declared)
    emit = Emitter(module, target, entry, [(POINTER, 1), (INT64, 1), (INT64, 1), (POINTER, 1)])
    arguments, begin, end, scratch = emit.parameters
    count = len(kernel.arguments)
    scope = Scope(
        emit, {name: emit.load(emit.address(arguments, n, INT64), INT64) for n, name in enumerate(symbols, count)}
    )
    for number, argument in enumerate(kernel.arguments):
        scope.values[argument] = emit.load(emit.address(arguments, number, INT64), POINTER)
    plan = ScratchPlan(scratch)
    scope.vector_axes.update(op.attributes["name"] for op in flattened(body) if op.attributes.get("simd"))
    extents = {op.attributes["name"]: op.attributes["extent"] for op in flattened(body) if op.name == "range"}

    def program(number: Val) -> None:
        ids = []
        for size in reversed(grid[1:]):
            divisor = larger(evaluate(emit, size, scope.symbols), 1) if not isinstance(size, int) else size
            ids.append(number % divisor)
            number = number / divisor
        _Lowering(kernel, [number, *reversed(ids)], plan, extents).run(body, scope.child())

    emit.loop(begin, end, 1, [], program)
    if any(isinstance(op, Op) and op.name == "uncached" for op in body):
        fence(emit)
    emit.finish()
    return Needs(entry, symbols, product(grid), reading.attribute(kernel.operation, CYCLES, Kind.SIZE), plan.size)


class _Lowering:
    def __init__(
        self, kernel: Function, program_ids: list[Val], scratch: ScratchPlan, extents: dict[str, Size]
    ) -> None:
        self._kernel, self._ids, self._scratch, self._extents = kernel, program_ids, scratch, extents

    def run(self, body: Sequence[Op | Loop], scope: Scope) -> None:
        records = find_records(body, scope)
        for number, op in enumerate(body):
            if isinstance(op, Loop):
                self._loop(op, scope)
            elif op in records:
                records[op].lower(op, scope)
            elif op.name == "range" and op.attributes["block"] > 1 and self._is_chain(body[number:]):
                return lower_chain(self._kernel, body[number:], scope, self._scratch)
            elif op.name == "range" and op.attributes["block"] > 1 and _has_dot(body[number:]):
                return lower_dot(body[number:], scope, self._scratch, product(self._extents.values()))
            elif op.name == "range" and op.attributes["block"] > 1 and (dot := find_convolution(body[number:])):
                return lower_convolution(dot, body[number:], scope, self._scratch)
            elif op.name == "range":
                return self._range(op, body[number + 1 :], scope)
            elif op.name == "program_id":
                scope.names[op.result] = op.attributes["name"]
                scope.spans[op.attributes["name"]] = Span(self._ids[op.attributes["axis"]])
            elif op.name == "let":
                scope.symbols = scope.symbols | {op.attributes["name"]: scope.values[op.operands[0]].at({})}
            elif op.name == "scratch":
                size = op.attributes["length"] * op.type.dtype.itemsize
                scope.values[op.result] = self._scratch.place(op.result, size, scope)
            elif op.name == "uncached":
                scope.values[op.result] = scope.values[op.operands[0]]
            elif op.name == "prefetch":
                scope.prefetch(op)
            elif op.name in SORTS:
                lower_sort(op, scope)
            else:
                scope.compute(op)

    def _is_chain(self, body: Sequence[Op | Loop]) -> bool:
        return CHAINED in self._kernel.operation.attributes and any(op.name == "dot" for op in flattened(body))

    def _range(self, op: Op, rest: Sequence[Op | Loop], scope: Scope) -> None:
        """A range with no loop of its own: one block, which may be the ragged last."""
        name, block, extent = (op.attributes[key] for key in ("name", "block", "extent"))
        scope.names[op.result], start = name, scope.values[op.operands[0]]
        if block == 1:
            return self.run(rest, scope.child(**{name: Span(start)}))
        if isinstance(start, int) and isinstance(extent, int) and (op.attributes["simd"] or extent - start == block):
            live = min(block, extent - start) if op.attributes["simd"] else None
            return self.run(rest, scope.child(**{name: Span(start, block, live)}))
        start = scope.emit.constant(start) if isinstance(start, int) else start
        stop = smaller(start + block, evaluate(scope.emit, extent, scope.symbols))
        self._sweep(op, start, stop, scope, [], lambda inner, _: self.run(rest, inner))

    def _loop(self, loop: Loop, scope: Scope) -> None:
        head = loop.body[0]
        assert isinstance(head, Op) and head.name == "range"
        scope.names[head.result] = head.attributes["name"]
        layouts = [self._layout(type_of(value).axes, scope) for value in loop.initial]

        def flatten(inner: Scope, values: list[ir.Value]) -> list[Val]:
            return [
                scope.emit.splat(inner.values[value].at(spot), width)
                for value, (axes, width) in zip(values, layouts)
                for spot in scope.spots(axes)
            ]

        def unflatten(inner: Scope, values: list[ir.Value], parts: Sequence[Val]) -> None:
            rest = iter(parts)
            for value, (axes, _) in zip(values, layouts):
                inner.values[value] = Block(axes, {tuple(spot.values()): next(rest) for spot in scope.spots(axes)})

        def turn(inner: Scope, parts: Sequence[Val]) -> list[Val]:
            unflatten(inner, loop.arguments, parts)
            self.run(loop.body[1:], inner)
            return flatten(inner, loop.yields)

        interior = find_interior(loop.body, scope, self._extents) if head.attributes["simd"] else None

        def body(inner: Scope, parts: Sequence[Val]) -> list[Val]:
            span = inner.spans[head.attributes["name"]]
            if interior is None or span.live != head.attributes["block"]:
                return turn(inner, parts)
            is_inside = (interior.start <= span.start) & (interior.stop >= span.start + span.size)
            fast = replace(inner.child(), assumed=interior.guards)
            return scope.emit.branch(is_inside, lambda: turn(fast, parts), lambda: turn(inner, parts), parts)

        start, stop = (scope.values[bound] for bound in loop.bounds[:2])
        if (edge := self._line_start(loop, start, stop, scope)) is not None:
            # One copy of the code runs up to the start of a line, and then from there.
            def stretch(number: Val) -> None:
                low, high = (scope.emit.select(number.eq(0), *pair) for pair in ((start, edge), (edge, stop)))
                name, block = head.attributes["name"], head.attributes["block"]
                sweep(scope.emit, low, high, block, True, None, [], lambda at, _: body(scope.child(**{name: at}), []))

            scope.emit.loop(0, 2, 1, [], stretch)
            return
        initial = flatten(scope, loop.initial)
        unflatten(
            scope, loop.results, self._sweep(head, start, stop, scope, initial, body, scope.values[loop.bounds[2]])
        )

    def _line_start(self, loop: Loop, start: int | Val, stop: int | Val, scope: Scope) -> Val | None:
        """For a loop with uncached stores that may begin in the middle of a cache line, where the next line does."""
        head, *ops = loop.body
        stores = (op for op in ops if isinstance(op, Op) and op.name == "store" and is_uncached(op.operands[0]))
        store = next((op for op in stores if not reading.read(op.operands[0].owner).attributes["aligned"]), None)
        if store is None or loop.initial or not isinstance(head, Op) or not head.attributes["simd"]:
            return None
        emit, (buffer, _, *variables) = scope.emit, store.operands
        if any(scope.names.get(x) not in (*scope.spans, head.attributes["name"]) for x in variables):
            return None
        at = scope.child(**{head.attributes["name"]: Span(start)}).position(variables, {})
        address = Access(scope.values[buffer], type_of(buffer).dtype, store.attributes["offset"], ()).address(at)
        short = -emit.op("llvm.ptrtoint", INT64, 1, address) & (CACHE_LINE - 1)
        return smaller(short / type_of(buffer).dtype.itemsize + start, stop)

    def _layout(self, axes: tuple[tuple[str, int], ...], scope: Scope) -> tuple[tuple[str, ...], int]:
        """The unrolled axes and the vector width of a carried block, which may span a loop that is still to come."""
        widths = (
            scope.spans[name].size if name in scope.spans else size for name, size in axes if name in scope.vector_axes
        )
        return scope.unrolled(axes), next(widths, 1)

    def _sweep(
        self,
        head: Op,
        start: int | Val,
        stop: int | Val,
        scope: Scope,
        carried: list[Val],
        body: Callable[[Scope, Sequence[Val]], list[Val] | None],
        step: int | None = None,
    ) -> list[Val]:
        name, block, extent = (head.attributes[key] for key in ("name", "block", "extent"))
        ragged = extent % block if isinstance(extent, int) else None

        def visit(span: Span, parts: Sequence[Val]) -> list[Val] | None:
            return body(scope.child(**{name: span}), parts)

        if block == 1:
            return scope.emit.loop(start, stop, step or 1, carried, lambda at, *parts: visit(Span(at), parts))
        return sweep(scope.emit, start, stop, block, bool(head.attributes["simd"]), ragged, carried, visit)


def _has_dot(body: Sequence[Op | Loop]) -> bool:
    return any(isinstance(op, Loop) and op.dot is not None for op in body)

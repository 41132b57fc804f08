"""Lowers a module of the tile dialect to `scf`, `vector` and `arith`: each kernel, and the plan that launches them.

The plan is `i64 main(ptr call, ptr buffers, ptr symbols)`. It returns 0, or 1 + the number of the check that failed, or
the runtime's negative status. It takes all its memory before the first launch, so a call that runs out writes nothing.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable

from mlir import ir

from fusile.backends.cpu.access import BYTE
from fusile.backends.cpu.emit import POINTER, Emitter, Val
from fusile.backends.cpu.indices import evaluate, larger
from fusile.backends.cpu.kernel import Needs, lower_kernel
from fusile.dialects import reading
from fusile.dialects.builder import new_module
from fusile.dialects.codec import parse_type
from fusile.dialects.context import DEFINITIONS
from fusile.dialects.counters import COUNTER, given, is_counter, largest
from fusile.dialects.opdef import Kind, require
from fusile.dialects.reading import Function, Op
from fusile.dialects.sizes import Size, minimum, symbol, symbols_of
from fusile.dialects.tile import ARENA
from fusile.dialects.types import INT64, MOST_BYTES, DType
from fusile.passes.target import CpuTarget

_OUT_OF_MEMORY = -1
_CYCLES_FIELD, _TURN_CYCLES, _POLL_CYCLES = 2, 16, 1 << 20
"""Where the runtime's `%Call` counts cycles, what a turn adds besides its launches, and when to look for Ctrl-C."""
_SCRATCH_FIELD = 5
"""Where `%Call` has the end of the calling thread's scratch memory."""
_STEPS_PER_FUNCTION = 64
"""LLVM's time on one function grows faster than its length, so a long plan is split."""


def lower(module: ir.Module, target: CpuTarget) -> ir.Module:
    """Lower the tile dialect to vector code for a CPU."""
    (plan, kernels), symbols = plan_and_kernels(module), list(reading.symbols(module))
    result = new_module()
    needs = {name: lower_kernel(result, kernel, set(symbols), target, name) for name, kernel in kernels.items()}
    lower_plan(result, plan, needs, symbols, target)
    return result


def plan_and_kernels(module: ir.Module) -> tuple[Function, dict[str, Function]]:
    kernels = reading.functions(module)
    require(
        "main" in kernels and ARENA in kernels["main"].operation.attributes, "the module is not tiled: run tile first"
    )
    return kernels.pop("main"), kernels


def lower_plan(
    module: ir.Module, plan: Function, needs: dict[str, Needs], symbols: list[str], target: CpuTarget
) -> None:
    """Append `main`. The kernels may be in other modules."""
    _Plan(module, plan, needs, symbols, target).lower()


class _Plan:
    def __init__(
        self, module: ir.Module, plan: Function, needs: dict[str, Needs], symbols: list[str], target: CpuTarget
    ) -> None:
        self._module, self._plan, self._needs, self._target = module, plan, needs, target
        self._symbols = {name: number for number, name in enumerate(sorted(symbols, key=is_counter))}
        # Each buffer is an argument of main (or the arena, None) and a distance from it in bytes.
        self._places: dict[ir.Value, tuple[int | None, Size]] = {x: (n, 0) for n, x in enumerate(plan.arguments)}
        self._launches, self._functions = itertools.count(), itertools.count()
        self._turns: dict[str, Size] = {}
        self._scratch: dict[Size, None] = {}
        """The most bytes that a thread takes in each kernel, over all turns of the loops around it."""

    def lower(self) -> None:
        parts = self._parts(self._plan.block)
        emit = self._begin("main", 3)
        call, buffers = emit.parameters[:2]
        status, blocks = emit.constant(0), []

        def acquire(count: Val) -> Val:
            nonlocal status
            blocks.extend(emit.call("fusile_acquire", [count], [(POINTER, 1)]))
            is_null = emit.op("llvm.ptrtoint", INT64, 1, blocks[-1]).eq(0)
            status = emit.select(is_null, emit.constant(_OUT_OF_MEMORY), status)
            return blocks[-1]

        size = reading.attribute(self._plan.operation, ARENA, Kind.SIZE)
        arena = acquire(self._bytes(size)) if size != 0 else call
        if self._scratch:
            fixed = max([0, *(size for size in self._scratch if isinstance(size, int))])
            sizes: list[Size] = [fixed, *(size for size in self._scratch if not isinstance(size, int))]
            most = functools.reduce(larger, map(self._bytes, sizes))
            emit.store(emit.address(call, _SCRATCH_FIELD, INT64), emit.address(acquire(most), most, BYTE))
        status = self._run(parts, [call, buffers, self._symbol_table(), arena], status)
        for block in blocks:
            emit.call("fusile_release", [block])
        emit.finish(status)

    def _symbol_table(self) -> Val:
        """Loops write their counters after the caller's symbols, so then each call needs a table of its own."""
        emit, count = self._emit, len(given(self._symbols))
        if count == len(self._symbols):
            return emit.parameters[2]
        table = emit.stack(8 * len(self._symbols))
        for number in range(count):
            emit.store(emit.address(table, number, INT64), self._word(emit.parameters[2], number, INT64))
        return table

    def _begin(self, name: str, pointers: int) -> Emitter:
        self._emit = Emitter(self._module, self._target, name, [(POINTER, 1)] * pointers, private=name != "main")
        return self._emit

    def _parts(self, block: ir.Block) -> list[str]:
        """Write a block's steps as functions, and name them in order."""
        steps: list[Callable[[], Val]] = []
        words = 0
        for operation in list(block.operations)[:-1]:
            op = reading.read(operation) if operation.operation.name in DEFINITIONS else None
            if reading.callee(operation):
                steps.append(functools.partial(self._launch, operation, next(self._launches)))
                words = max(words, len(operation.operands) + len(self._symbols))
            elif op is None:
                if operation.operation.name == "scf.for" and (counter := _counter_of(operation)):
                    self._turns[counter] = reading.read(operation.operands[1].owner).attributes["value"]
                regions = [self._parts(region.blocks[0]) if region.blocks else [] for region in operation.regions]
                steps.append(functools.partial(self._control, operation, regions))
            elif op.name == "check":
                steps.append(functools.partial(self._check, op))
            elif op.name == "temporary":
                self._places[op.result] = None, op.attributes["offset"]
            elif op.name == "advance":
                base, offset = self._places[op.operands[0]]
                self._places[op.result] = base, offset + op.attributes["offset"] * op.type.dtype.itemsize
        names = []
        for start in range(0, len(steps), _STEPS_PER_FUNCTION):
            names.append(f"plan{next(self._functions)}")
            emit = self._begin(names[-1], 4)
            self._frame, status = emit.stack(8 * words), emit.constant(0)
            for step in steps[start : start + _STEPS_PER_FUNCTION]:
                status = self._unless_failed(status, step)
            emit.finish(status)
        return names

    def _run(self, parts: list[str], arguments: list[Val], status: Val) -> Val:
        def call(name: str) -> Val:
            return self._emit.call(name, arguments, [(INT64, 1)])[0]

        for name in parts:
            status = self._unless_failed(status, functools.partial(call, name))
        return status

    def _control(self, operation: ir.OpView, regions: list[list[str]]) -> Val:
        emit, name = self._emit, operation.operation.name
        emit.location, zero = operation.location, emit.constant(0)

        def run(region: int) -> Val:
            return self._run(regions[region], emit.parameters, zero)

        def turn(region: int) -> Val:
            return self._run(regions[region], emit.parameters, self._poll())

        def holds(truth: ir.Value) -> Val:
            return emit.load(self._pointer(truth.owner.operands[0]), BYTE).ne(0)

        if name == "scf.if":
            return emit.branch(holds(operation.operands[0]), lambda: [run(0)], lambda: [run(1)], [zero])[0]
        if name == "scf.for":
            start, stop, step = (reading.read(bound.owner).attributes["value"] for bound in operation.operands)
            require((start, step) == (0, 1), "a loop in a tiled main counts from 0 by 1")
            length, counter = self._size(stop), _counter_of(operation)

            def counted(_: Val, done: Val) -> list[Val]:
                if counter:
                    emit.store(emit.address(emit.parameters[2], self._symbols[counter], INT64), done)
                return [turn(0), done + 1]

            return emit.repeat([zero, zero], lambda status, done: status.eq(0) & (done < length), counted)[0]
        truth = list(operation.regions[0].blocks[0].operations)[-1].operands[0]
        return emit.repeat(
            [run(0)],
            lambda status: status.eq(0) & holds(truth),
            lambda _: [self._run(regions[0], emit.parameters, turn(1))],
        )[0]

    def _poll(self) -> Val:
        """The status after one more turn of a loop, which a signal's handler may end."""
        emit, zero = self._emit, self._emit.constant(0)
        call = emit.parameters[0]
        cycles = self._word(call, _CYCLES_FIELD, INT64) + _TURN_CYCLES
        emit.store(emit.address(call, _CYCLES_FIELD, INT64), cycles)
        return emit.branch(
            cycles < _POLL_CYCLES, lambda: [zero], lambda: emit.call("fusile_poll", [call], [(INT64, 1)]), [zero]
        )[0]

    def _unless_failed(self, status: Val, step: Callable[[], Val]) -> Val:
        if status.known is not None:
            return step()
        return self._emit.branch(status.eq(0), lambda: [step()], lambda: [status], [status])[0]

    def _launch(self, call: ir.OpView, position: int) -> Val:
        emit, name = self._emit, str(reading.callee(call))
        emit.location, needs = call.location, self._needs[name]
        words = [*map(self._pointer, call.operands), *(self._size(symbol(each)) for each in needs.symbols)]
        for number, word in enumerate(words):
            emit.store(emit.address(self._frame, number, INT64), word)
        if needs.scratch != 0:
            self._scratch[largest(needs.scratch, self._turns) * minimum(largest(needs.programs, self._turns), 1)] = None
        scratch = self._bytes(needs.scratch)
        sizes = [self._size(needs.programs), self._size(needs.cycles), scratch, emit.constant(position)]
        return emit.call(
            "fusile_launch", [emit.parameters[0], self._address_of(needs.entry), self._frame, *sizes], [(INT64, 1)]
        )[0]

    def _check(self, op: Op) -> Val:
        emit = self._emit
        emit.location = op.location
        failed, detail = map(self._pointer, op.operands)
        emit.store(emit.parameters[0], emit.load(detail, INT64))
        return emit.select(emit.load(failed, BYTE).ne(0), emit.constant(1 + op.attributes["number"]), 0)

    def _address_of(self, kernel: str) -> Val:
        """The cast goes away once the function is an `llvm.func`, whose address is a pointer."""
        emit, signature = self._emit, parse_type("(!llvm.ptr, i64, i64, !llvm.ptr) -> ()")
        if not emit.defines(kernel):
            emit.declare(kernel, signature)
        function = emit.create("func.constant", [signature], [], value=ir.FlatSymbolRefAttr.get(kernel)).result
        return emit.op("builtin.unrealized_conversion_cast", POINTER, 1, Val(emit, function, POINTER, 1))

    def _pointer(self, buffer: ir.Value) -> Val:
        base, offset = self._places[buffer]
        pointer = self._emit.parameters[3] if base is None else self._word(self._emit.parameters[1], base, POINTER)
        return self._emit.address(pointer, offset if isinstance(offset, int) else self._size(offset), BYTE)

    def _word(self, table: Val, number: int, dtype: DType) -> Val:
        return self._emit.load(self._emit.address(table, number, INT64), dtype)

    def _size(self, size: Size) -> Val:
        return evaluate(self._emit, size, self._values(size))

    def _bytes(self, size: Size) -> Val:
        """A call whose sizes would not fit in 64 bits is refused before it starts."""
        return self._size(min(size, MOST_BYTES) if isinstance(size, int) else size)

    def _values(self, size: Size) -> dict[str, Val]:
        return {
            name: self._word(self._emit.parameters[2], self._symbols[name], INT64) for name in sorted(symbols_of(size))
        }


def _counter_of(loop: ir.OpView) -> str | None:
    return reading.attribute(loop, COUNTER, Kind.TEXT)

"""Lowers a module of the tile dialect to `scf`, `vector` and `arith`: each kernel, and the plan that launches them.

The plan is `i64 main(ptr call, ptr buffers, ptr symbols)`. It returns 0, or 1 + the number of the check that failed, or
the runtime's negative status.
"""

from __future__ import annotations

import functools
from collections.abc import Callable

from mlir import ir

from fusile.backends.cpu.access import BYTE
from fusile.backends.cpu.emit import POINTER, Emitter, Val
from fusile.backends.cpu.indices import evaluate, evaluate_bytes
from fusile.backends.cpu.kernel import Needs, lower_kernel
from fusile.dialects import reading
from fusile.dialects.builder import new_module
from fusile.dialects.codec import parse_type
from fusile.dialects.opdef import Kind, require
from fusile.dialects.reading import Function
from fusile.dialects.sizes import Size, symbol, symbols_of
from fusile.dialects.tile import ARENA
from fusile.dialects.types import INT64, DType
from fusile.passes.target import CpuTarget

_OUT_OF_MEMORY = -1
_STEPS_PER_FUNCTION = 64
"""LLVM's time on one function grows faster than its length, so a long plan is split."""


def lower(module: ir.Module, target: CpuTarget) -> ir.Module:
    """Lower the tile dialect to vector code for a CPU."""
    kernels, symbols = reading.functions(module), list(reading.symbols(module))
    require(
        "main" in kernels and ARENA in kernels["main"].operation.attributes, "the module is not tiled: run tile first"
    )
    plan, result = kernels.pop("main"), new_module()
    needs = {name: lower_kernel(result, kernel, set(symbols), target) for name, kernel in kernels.items()}
    _Plan(result, plan, needs, symbols, target).lower()
    return result


class _Plan:
    def __init__(
        self, module: ir.Module, plan: Function, needs: dict[str, Needs], symbols: list[str], target: CpuTarget
    ) -> None:
        self._module, self._plan, self._needs, self._target = module, plan, needs, target
        self._symbols = {name: number for number, name in enumerate(symbols)}
        # Each buffer is an argument of main (or the arena, None) and a distance from it in bytes.
        self._places: dict[ir.Value, tuple[int | None, Size]] = {x: (n, 0) for n, x in enumerate(plan.arguments)}

    def lower(self) -> None:
        steps = []
        for operation in self._plan.body:
            op = None if reading.callee(operation) else reading.read(operation)
            if op is None or op.name == "check":
                steps.append(operation)
            elif op.name == "temporary":
                self._places[op.result] = None, op.attributes["offset"]
            else:
                base, offset = self._places[op.operands[0]]
                self._places[op.result] = base, offset + op.attributes["offset"] * op.type.dtype.itemsize
        parts = [steps[start : start + _STEPS_PER_FUNCTION] for start in range(0, len(steps), _STEPS_PER_FUNCTION)]
        for number, part in enumerate(parts):
            self._part(f"plan{number}", part)

        emit = self._begin("main", 3)
        size = reading.attribute(self._plan.operation, ARENA, Kind.SIZE)
        status, arena = emit.constant(0), emit.parameters[0]
        if size != 0:
            (arena,) = emit.call("fusile_acquire", [evaluate_bytes(emit, size, self._values(size))], [(POINTER, 1)])
            status = emit.select(emit.op("llvm.ptrtoint", INT64, 1, arena).eq(0), emit.constant(_OUT_OF_MEMORY), 0)
        acquired = status

        def run_part(number: int) -> Val:
            return emit.call(f"plan{number}", [*emit.parameters, arena], [(INT64, 1)])[0]

        for number in range(len(parts)):
            status = self._unless_failed(status, functools.partial(run_part, number))
        if size != 0:
            emit.branch(acquired.eq(0), lambda: emit.call("fusile_release", [arena]))
        emit.finish(status)

    def _begin(self, name: str, pointers: int) -> Emitter:
        self._emit = Emitter(self._module, self._target, name, [(POINTER, 1)] * pointers, private=name != "main")
        return self._emit

    def _part(self, name: str, steps: list[ir.OpView]) -> None:
        emit = self._begin(name, 4)
        self._frame = emit.stack(8 * (max(len(step.operands) for step in steps) + len(self._symbols)))
        status = emit.constant(0)
        for step in steps:
            emit.location = step.location
            status = self._unless_failed(
                status, functools.partial(self._launch if reading.callee(step) else self._check, step)
            )
        emit.finish(status)

    def _unless_failed(self, status: Val, step: Callable[[], Val]) -> Val:
        if status.known is not None:
            return step()
        return self._emit.branch(status.eq(0), lambda: [step()], lambda: [status], [status])[0]

    def _launch(self, call: ir.OpView) -> Val:
        emit, name = self._emit, str(reading.callee(call))
        needs = self._needs[name]
        words = [*map(self._pointer, call.operands), *(self._size(symbol(each)) for each in needs.symbols)]
        for number, word in enumerate(words):
            emit.store(emit.address(self._frame, number, INT64), word)
        scratch = evaluate_bytes(emit, needs.scratch, self._values(needs.scratch))
        sizes = [self._size(needs.programs), self._size(needs.cycles), scratch]
        return emit.call(
            "fusile_launch", [emit.parameters[0], self._address_of(name), self._frame, *sizes], [(INT64, 1)]
        )[0]

    def _check(self, operation: ir.OpView) -> Val:
        emit, op = self._emit, reading.read(operation)
        failed, detail = map(self._pointer, op.operands)
        emit.store(emit.parameters[0], emit.load(detail, INT64))
        return emit.select(emit.load(failed, BYTE).ne(0), emit.constant(1 + op.attributes["number"]), 0)

    def _address_of(self, kernel: str) -> Val:
        """The cast goes away once the function is an `llvm.func`, whose address is a pointer."""
        emit, signature = self._emit, parse_type("(!llvm.ptr, i64, i64, !llvm.ptr) -> ()")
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

    def _values(self, size: Size) -> dict[str, Val]:
        return {
            name: self._word(self._emit.parameters[2], self._symbols[name], INT64) for name in sorted(symbols_of(size))
        }

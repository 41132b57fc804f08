"""Memory planning: gives each value of a fused `main` a place, and copies only where a value would else be lost."""

from __future__ import annotations

import heapq
from dataclasses import dataclass, field

from mlir import ir

from fusile.dialects import codec, reading
from fusile.dialects.builder import Builder, new_module
from fusile.dialects.opdef import Kind, require
from fusile.dialects.reading import Function, type_of
from fusile.dialects.sizes import Size, is_nonnegative, maximum
from fusile.dialects.types import contiguous_strides
from fusile.passes import fused
from fusile.passes.indexing import Variables
from fusile.passes.target import Target

_SLOTS_TRIED = 32


@dataclass(eq=False)
class _Storage:
    """Memory that holds a value, its reshapes, and whatever is then made from it in place."""

    size: Size
    born: int
    dies: float = -1
    """The last step that needs it."""
    place: str | None = None
    is_writable: bool = True
    is_contiguous: bool = True
    is_reshaped: bool = False
    may_replace: list[_Storage] = field(default_factory=list)
    """The inputs that the kernel which makes it can overwrite."""


def plan_memory(module: ir.Module, target: Target) -> ir.Module:
    """Update in place where the old value is dead, store results where they belong, and reuse temporaries."""
    return _Planner(module).module


class _Planner:
    def __init__(self, source: ir.Module) -> None:
        self._kernels = reading.functions(source)
        require("main" in self._kernels, "the module needs a function called main")
        main, self._symbols = self._kernels.pop("main"), reading.symbols(source)
        self.module = new_module(self._symbols)
        self._main = Builder(self.module)
        for kernel in self._kernels.values():
            kernel.operation.clone(ip=ir.InsertionPoint(self.module.body))
        self._values = self._main.arguments_like(main)
        self._storage: dict[ir.Value, _Storage] = {}
        self._made: list[tuple[ir.Operation, list[_Storage]]] = []
        self._copies = 0
        self._last_use: dict[ir.Value, float] = {x: step for step, op in enumerate(main.body) for x in op.operands}
        self._last_use |= dict.fromkeys(main.results, len(main.body))

        writes = main.writes()
        for number, (argument, strides) in enumerate(zip(main.arguments, main.strides())):
            contiguous = strides == contiguous_strides(type_of(argument).shape)
            storage = _Storage(0, -1, -1, f"argument{number}", number in writes.values(), contiguous)
            self._define(argument, self._values[argument], storage)
        for self._step, operation in enumerate(main.body):
            self._main.location = operation.location
            self._call(operation) if reading.callee(operation) else self._other(operation)
        self._step = len(main.body)
        results = self._deliver(main, writes)
        sizes = self._share_temporaries()
        for operation, storages in self._made:
            operation.attributes[fused.BUFFERS] = codec.encode(Kind.TEXT, " ".join(str(s.place) for s in storages))
        self._main.finish(results, writes, {fused.TEMPORARIES: codec.encode(Kind.SIZES, tuple(sizes))})

    def _define(self, old: ir.Value, new: ir.Value, storage: _Storage) -> None:
        self._values[old], self._storage[new] = new, storage
        storage.dies = max(storage.dies, self._last_use.get(old, storage.born))

    def _allocate(self, value: ir.Value) -> _Storage:
        type_ = type_of(value)
        return _Storage(type_.size * type_.dtype.itemsize, self._step, self._step)

    def _call(self, operation: ir.OpView) -> None:
        kernel = self._kernels[str(reading.callee(operation))]
        operands = [self._values[operand] for operand in operation.operands]
        safe = kernel.argument_attributes(fused.OVERWRITABLE, Kind.INT)
        if fused.anchor_of(kernel) in fused.IN_PLACE_ANCHORS:
            base = self._storage[operands[0]]
            reads = [(number, x) for number, x in enumerate(operands) if number and self._storage[x] is base]
            clashes = any(number not in safe or x != operands[0] for number, x in reads)
            if clashes or not base.is_writable or base.dies > self._step:
                operands[0] = self._copy(
                    operands[0], "an update would otherwise overwrite a value that is still needed"
                )
            storages = [self._storage[operands[0]]]
        else:
            storages = [self._allocate(result) for result in operation.results]
            unsafe = {self._storage[x] for number, x in enumerate(operands) if number not in safe}
            inputs = {self._storage[x] for x in operands} - unsafe
            for storage in storages:
                storage.may_replace = [candidate for candidate in inputs if not candidate.is_reshaped]
        results = self._main.call(kernel.name, operands, [type_of(result) for result in operation.results])
        self._made.append((results[0].owner, storages))
        for old, new, storage in zip(operation.results, results, storages):
            self._define(old, new, storage)

    def _other(self, operation: ir.OpView) -> None:
        op = reading.read(operation)
        require(op.name in ("reshape", "empty", "check"), f"{op.name} is outside any kernel: run fuse first")
        operands = [self._values[operand] for operand in op.operands]
        if op.name == "reshape" and not self._storage[operands[0]].is_contiguous:
            operands = [self._copy(operands[0], "an array that is not in C order is reshaped")]
        result = self._main.op(op.name, *operands, **op.attributes)
        if result is not None:
            storage = self._storage[operands[0]] if operands else self._allocate(result)
            storage.is_reshaped |= op.name == "reshape"
            self._made.append((result.owner, [storage]))
            self._define(op.result, result, storage)

    def _copy(self, value: ir.Value, reason: str) -> ir.Value:
        type_, name = type_of(value), f"copy{self._copies}"
        if 0 in type_.shape:
            result = self._main.op("empty", shape=type_.shape, dtype=type_.dtype)
        else:
            self._copies += 1
            kernel = Builder(self.module, name)
            index = Variables(self._symbols).domain(type_.shape)
            kernel.finish([kernel.argument(type_)], attributes=fused.kernel_attributes("map", [index], reason))
            (result,) = self._main.call(name, [value], [type_])
        self._storage[result] = self._allocate(result)
        self._made.append((result.owner, [self._storage[result]]))
        return result

    def _deliver(self, main: Function, writes: dict[int, int]) -> list[ir.Value]:
        results = [self._values[result] for result in main.results]
        homes = {number: self._storage[self._values[main.arguments[to]]] for number, to in writes.items()}
        for count, number in enumerate(number for number in range(len(results)) if number not in writes):
            if self._storage[results[number]].place:
                results[number] = self._copy(results[number], "a result needs memory of its own")
            self._storage[results[number]].place = f"result{count}"

        # No argument is overwritten until every value that lives in one has been moved out.
        pending = []
        for number, home in homes.items():
            storage = self._storage[results[number]]
            is_free = home.dies < storage.born or home.dies == storage.born and home in storage.may_replace
            if not storage.place and is_free and (home.is_contiguous or not storage.is_reshaped):
                storage.place = home.place
            elif storage is not home:
                if storage.born < 0 and storage.is_writable:
                    results[number] = self._copy(results[number], "two arguments exchange values")
                pending.append((number, home))
        for number, home in pending:
            results[number] = self._copy(results[number], "an argument is read until its new value is complete")
            self._storage[results[number]].place = home.place
        return results

    def _share_temporaries(self) -> list[Size]:
        sizes: list[Size] = []
        busy: list[tuple[float, int]] = []
        free: list[int] = []
        for storage in (storage for _, storages in self._made for storage in storages):
            if storage.place:
                continue
            while busy and busy[0][0] < storage.born:
                free.append(heapq.heappop(busy)[1])
            slot = _best_fit(free, sizes, storage.size)
            if slot is None:
                slot = len(sizes)
                sizes.append(0)
            sizes[slot] = maximum(sizes[slot], storage.size)
            storage.place = f"temporary{slot}"
            heapq.heappush(busy, (storage.dies, slot))
        return sizes


def _best_fit(free: list[int], sizes: list[Size], size: Size) -> int | None:
    """Take a slot of equal size, or a larger, or one to enlarge. Those freed last are likeliest to be in cache."""
    recent = range(len(free) - 1, max(len(free) - _SLOTS_TRIED, 0) - 1, -1)
    for fits in (lambda spare: spare == 0, is_nonnegative, lambda spare: is_nonnegative(-spare)):
        for position in recent:
            if fits(sizes[free[position]] - size):
                return free.pop(position)
    return None

"""Memory planning: gives each value of a fused program a place, and copies only where a value would else be lost."""

from __future__ import annotations

import heapq
import math
from collections import Counter
from dataclasses import dataclass, field

from mlir import ir

from fusile.dialects import codec, reading
from fusile.dialects.builder import Builder, new_module
from fusile.dialects.control import Body, Call, If, Scan, While
from fusile.dialects.counters import largest
from fusile.dialects.flow import FlowBuilder
from fusile.dialects.opdef import Kind, require
from fusile.dialects.reading import Function, Op, Step, type_of
from fusile.dialects.sizes import Size, is_nonnegative, maximum, product, typical
from fusile.dialects.types import contiguous_strides
from fusile.passes import fused
from fusile.passes.indexing import Variables
from fusile.passes.target import Target
from fusile.passes.unrolling import Unrolled

_SLOTS_TRIED = 32
_WORTH_UNROLLING = 2048
"""Bytes that are copied on each turn."""
_FEW_TURNS = 4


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
    home: _Storage | None = None
    """The storage, outside a body, whose place it takes."""

    @property
    def is_placed(self) -> bool:
        return bool(self.place or self.home)

    @property
    def address(self) -> str:
        return self.home.address if self.home else str(self.place)


def plan_memory(module: ir.Module, target: Target) -> ir.Module:
    """Update in place where the old value is dead, store results where they belong, and reuse temporaries."""
    planner = _Planner(module)
    least, factors = dict(planner.copied), dict[str, int]()
    # Two or three arrays may take turns as a loop's carries. So many turns together leave each where it began.
    for factor in (2, 3):
        if wasteful := [name for name, copied in least.items() if copied >= _WORTH_UNROLLING]:
            trial = Unrolled(module, dict.fromkeys(wasteful, factor))
            copied = _Planner(trial.module).copied
            for name in wasteful:
                if (each := copied.get(trial.names[name], math.inf) / factor) < least[name]:
                    least[name], factors[name] = each, factor
    return _Planner(Unrolled(module, factors).module).module if factors else planner.module


class _Planner:
    """Steps are numbered through the whole program, so a body's temporaries share memory with all the rest."""

    def __init__(self, source: ir.Module) -> None:
        functions = reading.functions(source)
        require("main" in functions, "the module needs a function called main")
        main, self._symbols = functions["main"], reading.symbols(source)
        self.module = new_module(self._symbols)
        self._main = FlowBuilder(self.module)
        for kernel in filter(fused.is_kernel, functions.values()):
            kernel.operation.clone(ip=ir.InsertionPoint(self.module.body))
        self._values = self._main.arguments_like(main)
        self._storage: dict[ir.Value, _Storage] = {}
        self._made: list[tuple[ir.Operation, list[_Storage]]] = []
        self._copies = self._bytes_copied = 0
        self.copied: dict[str, float] = {}
        """By the name of its body, the bytes that each innermost scan copies on a turn."""
        self._turns: dict[str, Size] = {}
        """Of each counter."""
        self._last_use: dict[ir.Value, float] = {}
        self._spans: dict[Step | Function, tuple[int, int]] = {}
        self._number(main, 0)

        writes = main.writes()
        for number, (argument, strides) in enumerate(zip(main.arguments, main.strides())):
            contiguous = strides == contiguous_strides(type_of(argument).shape)
            storage = _Storage(0, -1, -1, f"argument{number}", number in writes.values(), contiguous)
            self._define(argument, self._values[argument], storage)
        results = self._run(main)
        for count, number in enumerate(number for number in range(len(results)) if number not in writes):
            if self._storage[results[number]].is_placed:
                results[number] = self._copy(results[number], "a result needs memory of its own")
            self._storage[results[number]].place = f"result{count}"
        self._deliver(main, results, {n: self._storage[self._values[main.arguments[to]]] for n, to in writes.items()})
        sizes = self._share_temporaries()
        for operation, storages in self._made:
            operation.attributes[fused.BUFFERS] = codec.encode(Kind.TEXT, " ".join(s.address for s in storages))
        self._main.finish(results, writes, {fused.TEMPORARIES: codec.encode(Kind.SIZES, tuple(sizes))})

    def _number(self, function: Function, first: int) -> int:
        """Note where each step starts and ends, and where each value is last used. Returns where the function ends."""
        position = first
        for step in function.steps:
            start = position
            bodies = step.bodies if isinstance(step, Scan | While | If) else []
            for body in bodies:
                position = self._number(body.function, position + 1)
            self._spans[step] = start, position
            self._last_use |= dict.fromkeys(step.operands, start)
            for body in bodies:
                self._last_use |= dict.fromkeys(body.captures, position + 0.5)
            position += 1
        self._last_use |= dict.fromkeys(function.results, position)
        self._spans[function] = first, position
        return position

    def _run(self, function: Function) -> list[ir.Value]:
        for step in function.steps:
            self._step, self._main.location = self._spans[step][0], step.location
            if isinstance(step, Op):
                self._other(step)
            elif isinstance(step, Call):
                self._call(step)
            else:
                self._control(step)
        self._step = self._spans[function][1]
        return [self._values[result] for result in function.results]

    def _control(self, step: Scan | While | If) -> None:
        """Each result has one storage from the start: a loop's carry lives there, and either branch delivers there."""
        values = {operand: self._values[operand] for operand in step.operands}
        carries = []
        if isinstance(step, If):
            homes = self._branch_homes(step)
        else:
            users = Counter(self._storage[values[operand]] for operand in step.operands)
            for carry in map(values.__getitem__, step.carries):
                storage = self._storage[carry]
                is_free = storage.is_writable and storage.dies <= self._step and users[storage] == 1
                carries.append(carry if is_free else self._copy(carry, "a loop's first carry is still needed"))
            homes = [self._storage[carry] for carry in carries]
        for home in homes:
            home.dies = self._spans[step][1]
        if isinstance(step, Scan) and (counter := step.body.function.counter):
            self._turns[counter] = step.length
        before = self._bytes_copied
        bodies = [self._body(body, homes, isinstance(step, While) and body is step.test) for body in step.bodies]
        if isinstance(step, Scan) and isinstance(step.length, int) and step.length >= _FEW_TURNS:
            if not _has_loops(step.body.function):
                self.copied[step.body.function.name] = self._bytes_copied - before
        self._main.location = step.location
        if isinstance(step, If):
            results = self._main.if_(values[step.predicate], *bodies)
        elif isinstance(step, While):
            results = self._main.while_(carries, *bodies)
        else:
            results = self._main.scan(step.length, carries, [], bodies[0])
        if results:
            self._made.append((results[0].owner, homes))
        for old, new, home in zip(step.results, results, homes):
            self._define(old, new, home)

    def _branch_homes(self, step: If) -> list[_Storage]:
        """A result that a branch hands on, or updates in place, stays where it is if the old value is then dead."""
        users = Counter(self._storage[value] for value in {self._values[operand] for operand in step.operands})
        homes, origins = [], _origins(step)
        for result in step.results:
            old = self._storage[self._values[origins[result]]] if result in origins else None
            is_free = old and old.is_writable and old.dies < self._spans[step][1] + 1 and users.pop(old, 0) == 1
            homes.append(old if old and is_free else self._allocate(result))
        return homes

    def _body(self, body: Body, homes: list[_Storage], is_test: bool) -> Body:
        function = body.function
        captured = {old: self._values[x] for old, x in zip(function.arguments[len(body.parameters) :], body.captures)}

        def fill(*parameters: ir.Value) -> list[ir.Value]:
            self._values |= captured
            inside = [_Storage(0, -1, -1, None, not is_test, home.is_contiguous, home=home) for home in homes]
            for old, new, storage in zip(body.parameters, parameters, inside):
                self._define(old, new, storage)
            # A branch owns the captures whose places its results take.
            owned, outside = dict(zip(homes, inside)), {new: self._storage[new] for new in captured.values()}
            for old, new in captured.items():
                if outside[new] in owned:
                    self._define(old, new, owned[outside[new]])
            results = self._run(function)
            if not is_test:
                self._deliver(function, results, dict(enumerate(inside)))
            self._storage |= outside
            for home, storage in zip(homes, inside):
                home.is_reshaped |= storage.is_reshaped
            return results

        return self._main.body(list(map(type_of, body.parameters)), fill, body.stem, counter=function.counter)

    def _define(self, old: ir.Value, new: ir.Value, storage: _Storage) -> None:
        self._values[old], self._storage[new] = new, storage
        storage.dies = max(storage.dies, self._last_use.get(old, storage.born))

    def _allocate(self, value: ir.Value) -> _Storage:
        type_ = type_of(value)
        size = product(largest(size, self._turns) for size in type_.shape)
        return _Storage(size * type_.dtype.itemsize, self._step, self._step)

    def _call(self, operation: Call) -> None:
        kernel = operation.body.function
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

    def _other(self, op: Op) -> None:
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
            self._bytes_copied += typical(type_.size, self._symbols) * type_.dtype.itemsize
            kernel = Builder(self.module, name)
            index = Variables(self._symbols).domain(type_.shape)
            kernel.finish([kernel.argument(type_)], attributes=fused.kernel_attributes("map", [index], reason))
            (result,) = self._main.call(name, [value], [type_])
        self._storage[result] = self._allocate(result)
        self._made.append((result.owner, [self._storage[result]]))
        return result

    def _deliver(self, function: Function, results: list[ir.Value], homes: dict[int, _Storage]) -> None:
        """Put results in their homes. None is overwritten until every value that lives in one has been moved out."""
        pending = []
        for number, home in homes.items():
            storage = self._storage[results[number]]
            is_own = not storage.is_placed and storage.born >= self._spans[function][0]
            is_free = home.dies < storage.born or home.dies == storage.born and home in storage.may_replace
            if is_own and is_free and (home.is_contiguous or not storage.is_reshaped):
                storage.home = home
                home.is_reshaped |= storage.is_reshaped
            elif storage is not home:
                if storage in homes.values():
                    results[number] = self._copy(results[number], "two arrays exchange values")
                pending.append((number, home))
        for number, home in pending:
            results[number] = self._copy(results[number], "an array is read until its new value is complete")
            self._storage[results[number]].home = home

    def _share_temporaries(self) -> list[Size]:
        sizes: list[Size] = []
        busy: list[tuple[float, int]] = []
        free: list[int] = []
        for storage in sorted((storage for _, made in self._made for storage in made), key=lambda each: each.born):
            if storage.is_placed:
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


def _has_loops(function: Function) -> bool:
    branches = (body.function for step in function.steps if isinstance(step, If) for body in step.bodies)
    return any(isinstance(step, Scan | While) for step in function.steps) or any(map(_has_loops, branches))


def _origins(step: Step) -> dict[ir.Value, ir.Value]:
    """For each result that is an operand, as it was or updated in place, that operand."""
    if isinstance(step, Scan | While):
        return dict(zip(step.results, step.carries))
    if isinstance(step, Call) and fused.anchor_of(step.body.function) in fused.IN_PLACE_ANCHORS:
        return {step.results[0]: step.operands[0]}
    found: dict[ir.Value, ir.Value] = {}
    for body in step.bodies if isinstance(step, If) else []:
        outer = body.bind([], lambda value: value)
        for inner in body.function.steps:
            outer |= {new: outer[old] for new, old in _origins(inner).items() if old in outer}
        found |= {result: outer[made] for result, made in zip(step.results, body.results) if made in outer}
    return found


def _best_fit(free: list[int], sizes: list[Size], size: Size) -> int | None:
    """Take a slot of equal size, or a larger, or one to enlarge. Those freed last are likeliest to be in cache."""
    recent = range(len(free) - 1, max(len(free) - _SLOTS_TRIED, 0) - 1, -1)
    for fits in (lambda spare: spare == 0, is_nonnegative, lambda spare: is_nonnegative(-spare)):
        for position in recent:
            if fits(sizes[free[position]] - size):
                return free.pop(position)
    return None

"""Tiling: turns each fused kernel into a grid of programs over blocks, and `main` into a launch plan."""

from __future__ import annotations

import functools
import math
from collections.abc import Hashable, Sequence

from mlir import ir

from fusile.dialects import codec, reading
from fusile.dialects.builder import Builder, new_module
from fusile.dialects.control import Body, Call, If, Scan, While
from fusile.dialects.opdef import Kind, require
from fusile.dialects.reading import Function, Op, type_of
from fusile.dialects.sizes import Size, ceil_divide, constant_term, is_nonnegative, name_of, product, substitute
from fusile.dialects.tile import ARENA, CHAINED, CONFIGS, CYCLES, GRID, GROUP, SPARSE
from fusile.dialects.types import MOST_BYTES, BufferType, DType, Shape, contiguous_strides
from fusile.passes import fused
from fusile.passes.target import CACHE_LINE, WIDEST_LOAD, CpuTarget, Target
from fusile.passes.tiling import chains, cpu, gpu
from fusile.passes.tiling.axes import tidy_axes
from fusile.passes.tiling.cumulating import CumulateWriter
from fusile.passes.tiling.groups import GroupedNestBuilder, GroupWriter
from fusile.passes.tiling.limit import require_few_kernels
from fusile.passes.tiling.nest import Nest, NestBuilder, Node
from fusile.passes.tiling.schedule import Schedule
from fusile.passes.tiling.segments import DealWriter, FoldWriter
from fusile.passes.tiling.staging import StagingWriter
from fusile.passes.tiling.variations import VARIATIONS
from fusile.passes.tiling.writer import KernelWriter, StageWriter


def tile(module: ir.Module, target: Target) -> ir.Module:
    """Lower a fused module, whose memory is planned, to the tile dialect."""
    return _Tiler(module, target).module


class _Tiler:
    def __init__(self, source: ir.Module, target: Target) -> None:
        functions, self._symbols, self._target = reading.functions(source), reading.symbols(source), target
        require("main" in functions, "the module needs a function called main")
        main = functions["main"]
        require_few_kernels(functions.values())
        sizes = reading.attribute(main.operation, fused.TEMPORARIES, Kind.SIZES)
        require(sizes is not None, "memory is not planned: run fuse and plan-memory first")
        self.module = new_module(self._symbols)
        self._main = Builder(self.module, dialect="tile")
        self._written: dict[Hashable, str] = {}
        self._tiled: dict[Hashable, tuple[str, dict[int, Size]]] = {}
        """By a kernel's text and strides, so that a layer that repeats is tiled once."""

        writes = main.writes()
        fresh = [result for number, result in enumerate(main.results) if number not in writes]
        self._buffers: dict[tuple[str, DType], ir.Value] = {}
        for stem, values in (("argument", main.arguments), ("result", fresh)):
            for number, dtype in enumerate(type_of(value).dtype for value in values):
                self._buffers[f"{stem}{number}", dtype] = self._main.argument(BufferType(dtype))
        self._strided = {f"argument{n}": s for n, s in main.argument_attributes(reading.STRIDES, Kind.SIZES).items()}
        self._places = {argument: f"argument{number}" for number, argument in enumerate(main.arguments)}
        self._temporaries: dict[str, dict[str, Size]] = {}
        arena: Size = 0
        for number, size in enumerate(sizes):
            self._temporaries[f"temporary{number}"] = {"offset": arena, "bytes": size}
            arena += ceil_divide(size, CACHE_LINE) * CACHE_LINE

        self._run(main)
        self._main.finish(attributes={ARENA: codec.encode(Kind.SIZE, arena)})

    def _run(self, function: Function) -> None:
        for step in function.steps:
            self._main.location = step.location
            if step.results:
                self._places.update(zip(step.results, fused.buffers_of(step.results[0].owner)))
            if isinstance(step, Call):
                self._launch(step.body.function, [*step.operands, *step.results])
            elif not isinstance(step, Op):
                self._control(step)
            elif step.name == "check":
                self._main.op("check", *map(self._buffer, step.operands), **step.attributes)

    def _control(self, step: Scan | While | If) -> None:
        main = self._main

        def inline(body: Body) -> list[ir.Value]:
            carries = [self._places[result] for result in step.results[: len(body.parameters)]]
            self._places |= body.bind(carries, self._places.__getitem__)
            outer = dict(self._buffers)
            self._run(body.function)
            is_test = isinstance(step, While) and body is step.test
            truth = [main.op("truth", self._buffer(body.results[0]))] if is_test else []
            self._buffers = outer
            return truth

        if isinstance(step, If):
            truth = main.op("truth", self._buffer(step.predicate))
            main.branch(truth, [], lambda: inline(step.then), lambda: inline(step.otherwise))
        elif isinstance(step, While):
            main.repeat([], lambda: inline(step.test)[0], lambda: inline(step.body))
        else:
            start, stop, one = (main.op("scalar", value=value) for value in (0, step.length, 1))
            with main.loop(start, stop, one, [], step.body.function.counter):
                inline(step.body)

    def _buffer(self, value: ir.Value) -> ir.Value:
        key = place, dtype = self._places[value], type_of(value).dtype
        if key not in self._buffers:
            self._buffers[key] = self._main.op("temporary", dtype=dtype, **self._temporaries[place])
        return self._buffers[key]

    def _strides(self, value: ir.Value) -> Shape:
        return self._strided.get(self._places[value]) or contiguous_strides(type_of(value).shape)

    def _launch(self, kernel: Function, values: list[ir.Value]) -> None:
        key = kernel.text(), tuple(map(self._strides, values))
        if key not in self._tiled:
            self._tiled[key] = self._tile(kernel, values)
        name, starts = self._tiled[key]
        buffers = [self._buffer(values[number]) for number in starts]
        buffers = [self._main.op("advance", b, offset=at) if at else b for b, at in zip(buffers, starts.values())]
        self._main.call(name, buffers)

    def _tile(self, kernel: Function, values: list[ir.Value]) -> tuple[str, dict[int, Size]]:
        """The function that runs a kernel, and how far into each of the values that it uses its buffer starts."""
        nest = build_nest(kernel, [self._strides(value) for value in values], self._symbols, self._target)
        require(0 not in nest.variables.extents.values(), f"{kernel.name} has an empty axis: run simplify first")
        if nest.is_chain and isinstance(self._target, CpuTarget):
            chains.share_weights(nest)
        tidy_axes(nest)
        nest.whole = _pairs_in_place(kernel, nest)
        starts = _rebase(nest, len(values), self._target)
        places = [self._places[values[number]] for number in starts]
        nest.in_place = frozenset(number for number, place in enumerate(places) if places.count(place) > 1)
        nest.temporaries = frozenset(number for number, place in enumerate(places) if place in self._temporaries)
        key = _signature(nest)
        if key not in self._written:
            self._written[key] = kernel.name
            self._write(kernel.name, nest, [type_of(values[number]).dtype for number in starts])
        return self._written[key], starts

    def _write(self, name: str, nest: Nest, dtypes: list[DType]) -> None:
        target, chain = self._target, chains.find_chain(nest)
        if isinstance(target, CpuTarget):
            varied = dict(target.variations).get(name)
            choose = functools.partial(chains.schedule_for_cpu, chain) if chain else cpu.schedule_kernel
            schedule = VARIATIONS[varied].apply(choose, nest, target) if varied else choose(nest, target)
        elif chain:
            schedule = chains.schedule_for_gpu(chain, nest, target)
        else:
            schedule = gpu.schedule_kernel(nest, target)
        builder = Builder(self.module, name, "tile")
        builder.location = nest.stores[0].location
        parts = builder, nest, schedule, [builder.argument(BufferType(dtype)) for dtype in dtypes]
        writer: KernelWriter
        if nest.groups:
            writer = GroupWriter(*parts, target)
        else:
            writer = chains.ChainWriter(*parts, chain) if chain else _writer_for(nest, schedule)(*parts)
        writer.write()
        attributes = {GRID: codec.encode(Kind.SIZES, tuple(writer.grid))}
        if schedule.configs:
            attributes[CONFIGS] = ir.ArrayAttr.get(list(map(codec.encode_hints, schedule.configs)))
        else:
            points = product(nest.variables.extents[name] for name in schedule.grid)
            cycles = points * math.ceil(16 * schedule.cycles * (8 if nest.scratch and not nest.has_stages else 1)) // 16
            if groups := nest.groups:
                cycles = substitute(cycles, {groups.length: groups.rows}) + groups.count * groups.matrix // 8
            attributes[CYCLES] = codec.encode(Kind.SIZE, min(cycles, MOST_BYTES) if isinstance(cycles, int) else cycles)
        if chain:
            attributes[CHAINED] = codec.encode(Kind.TEXT, chain.key)
        if chain and chain.is_sparse:
            attributes[SPARSE] = ir.UnitAttr.get()
        if schedule.group > 1:
            attributes[GROUP] = codec.encode(Kind.INT, schedule.group)
        builder.finish(attributes=attributes)


def build_nest(kernel: Function, strides: Sequence[Shape], hints: dict[str, int], target: Target) -> Nest:
    builder = GroupedNestBuilder if fused.anchor_of(kernel) == fused.GROUPS else NestBuilder
    return builder(kernel, strides, hints, target).nest


def _writer_for(nest: Nest, schedule: Schedule) -> type[KernelWriter]:
    if nest.segments:
        return DealWriter if nest.is_scatter else FoldWriter
    if not nest.scratch and nest.stores[0].operands[0].kind == "cumulate":
        return CumulateWriter
    return StagingWriter if schedule.staging else StageWriter if nest.has_stages else KernelWriter


def _pairs_in_place(kernel: Function, nest: Nest) -> frozenset[str]:
    last = {name_of(index[-1]) for index in fused.indices_of(kernel) if index}
    pairs = {
        name for store in nest.stores for name in store.bound if name in last and nest.variables.extents[name] == 2
    }
    overwritable = kernel.argument_attributes(fused.OVERWRITABLE, Kind.INT) if pairs else {}
    loads = [node for node in nest.nodes if node.kind == "load" and node.detail in overwritable]
    return frozenset(name for name in pairs if any(name not in load.free for load in loads))


def _rebase(nest: Nest, count: int, target: Target) -> dict[int, Size]:
    """Renumber the buffers in use, and move each to its first access. Returns how far each old number moved."""
    accesses = [node for node in nest.nodes if node.kind in ("load", "store")]
    accesses += [nest.groups.end] if nest.groups else []
    origin = dict.fromkeys(nest.variables.extents, 0)
    starts: dict[int, Size] = {}
    for node in sorted(accesses, key=lambda node: node.detail):
        if node.detail < count and node.detail not in starts:
            start = substitute(node.expressions[0], origin)
            starts[node.detail] = start if isinstance(target, CpuTarget) else _keeping_alignment(start, node)
    numbers = {old: new for new, old in enumerate(starts)}
    for node in accesses:
        node.expressions = (node.expressions[0] - starts.get(node.detail, 0), *node.expressions[1:])
        node.detail = numbers.get(node.detail, node.detail - count + len(starts))
    return starts


def _keeping_alignment(start: Size, access: Node) -> Size:
    """A GPU's loads are wide only if the pointer is aligned, and a pointer should stay inside its buffer."""
    if len(access.expressions) > 1:
        return 0
    unit = WIDEST_LOAD // access.dtype.itemsize
    return start - constant_term(start) % unit if is_nonnegative(start) else start


def _signature(nest: Nest) -> Hashable:
    """Equal for kernels that would compile to the same code."""
    numbers = {node: number for number, node in enumerate(nest.nodes)}
    nodes = tuple(
        (
            node.kind,
            node.dtype,
            tuple(numbers[operand] for operand in node.operands),
            node.expressions,
            node.detail.tobytes() if node.kind == "constant" else node.detail,
            tuple((name, nest.variables.extents[name]) for name in node.bound),
        )
        for node in nest.nodes
    )
    groups = nest.groups and (nest.groups.count, nest.groups.rows, nest.groups.end.expressions, nest.groups.end.detail)
    return nodes, nest.serial, tuple(nest.scratch), nest.sort, nest.atomic, nest.whole, groups

"""From a module of the tile dialect to Triton source and the plan that launches it."""

from __future__ import annotations

from mlir import ir

from fusile.backends.triton.kernel import KernelPrinter
from fusile.backends.triton.library import preamble
from fusile.backends.triton.runtime.plan import Array, Check, Config, For, If, Kernel, Launch, Place, Plan, Step, While
from fusile.backends.triton.survey import Survey
from fusile.dialects import reading
from fusile.dialects.counters import COUNTER, is_counter, largest
from fusile.dialects.opdef import Kind, require
from fusile.dialects.reading import Function, type_of
from fusile.dialects.sizes import Size, maximum, product
from fusile.dialects.tile import ARENA, STAGES, WARPS
from fusile.dialects.types import contiguous_strides
from fusile.passes.target import GpuTarget


def print_source(tiled: ir.Module, target: GpuTarget) -> str:
    return _Emitter(tiled, target, 0).source


def source_locations(tiled: ir.Module, target: GpuTarget) -> dict[str, list[ir.Location]]:
    """For each kernel, the location of each row of its body."""
    return {name: printer.locations for name, printer in _Emitter(tiled, target, 0).printers.items()}


def make_plan(traced: ir.Module, tiled: ir.Module, target: GpuTarget) -> Plan:
    """The shapes of the arguments and results are known only to `traced`."""
    main = reading.functions(traced)["main"]
    writes, emitter = main.writes(), _Emitter(tiled, target, len(main.arguments))
    arguments = [
        Array(type_.dtype.name, type_.shape, strides, number in writes.values())
        for number, (type_, strides) in enumerate(zip(map(type_of, main.arguments), main.strides()))
    ]
    fresh = [type_of(result) for number, result in enumerate(main.results) if number not in writes]
    return Plan(
        emitter.source,
        tuple(item for item in reading.symbols(tiled).items() if not is_counter(item[0])),
        tuple(arguments),
        tuple(Array(dtype.name, shape, contiguous_strides(shape)) for shape, dtype in fresh),
        tuple(emitter.temporaries),
        emitter.kernels,
        emitter.steps,
    )


class _Emitter:
    def __init__(self, module: ir.Module, target: GpuTarget, arguments: int) -> None:
        functions, symbols = reading.functions(module), reading.symbols(module)
        is_tiled = "main" in functions and ARENA in functions["main"].operation.attributes
        require(is_tiled, "the module is not tiled: run tile first")
        main = functions.pop("main")
        self._surveys = {name: Survey(function, symbols) for name, function in functions.items()}
        self.kernels = {name: _describe(function, self._surveys[name]) for name, function in functions.items()}
        self.temporaries: list[Size] = []
        self._numbers: dict[object, int] = {}
        self._in_place: set[str] = set()
        self._places = {
            buffer: Place("argument", number) if number < arguments else Place("result", number - arguments)
            for number, buffer in enumerate(main.arguments)
        }
        self._sizes: dict[ir.Value, Size] = {}
        self._turns: dict[str, Size] = {}
        self.steps = self._steps(main.block)
        self.printers = {
            name: KernelPrinter(function, self._surveys[name], name in self._in_place, target.tf32)
            for name, function in functions.items()
        }
        body = "\n\n".join(printer.text() for printer in self.printers.values())
        self.source = preamble(body) + body

    def _steps(self, block: ir.Block) -> tuple[Step, ...]:
        steps = [self._control(each) if each.regions else self._step(each) for each in list(block.operations)[:-1]]
        return tuple(filter(None, steps))

    def _control(self, operation: ir.OpView) -> Step:
        name, blocks = operation.operation.name, [block for region in operation.regions for block in region.blocks]
        require(not operation.results, "control flow in a tiled main carries no values")
        if counter := reading.attribute(operation, COUNTER, Kind.TEXT):
            self._turns[counter] = self._sizes[operation.operands[1]]
        parts = list(map(self._steps, blocks))
        if name == "scf.for":
            start, stop, step = (self._sizes[operand] for operand in operation.operands)
            require((start, step) == (0, 1), "a loop in a tiled main counts from 0 by 1")
            return For(stop, parts[0], counter)
        if name == "scf.if":
            return If(self._places[operation.operands[0]], parts[0], parts[1] if parts[1:] else ())
        return While(parts[0], self._places[list(blocks[0].operations)[-1].operands[0]], parts[1])

    def _step(self, operation: ir.OpView) -> Step | None:
        places = [self._places[operand] for operand in operation.operands]
        if name := reading.callee(operation):
            memory = [place[:2] for place in places]
            if any(memory.count(memory[number]) > 1 for number in self.kernels[name].written if number < len(places)):
                self._in_place.add(name)
            # No two kernels run at once, so all share their scratch memory.
            for number, op in enumerate(self._surveys[name].scratch):
                size = self.kernels[name].programs * op.attributes["length"] * op.type.dtype.itemsize
                places.append(self._temporary(("scratch", number), largest(size, self._turns)))
            return Launch(name, tuple(places))
        op = reading.read(operation)
        if op.name == "check":
            return Check(places[0], places[1], op.attributes["number"])
        if op.name == "scalar":
            self._sizes[op.result] = op.attributes["value"]
        elif op.name == "truth":
            self._places[op.result] = places[0]
        elif op.name == "temporary":
            self._places[op.result] = self._temporary(op.attributes["offset"], op.attributes["bytes"])
        else:
            distance = op.attributes["offset"] * op.type.dtype.itemsize
            self._places[op.result] = places[0]._replace(offset=places[0].offset + distance)
        return None

    def _temporary(self, key: object, size: Size) -> Place:
        number = self._numbers.setdefault(key, len(self.temporaries))
        if number == len(self.temporaries):
            self.temporaries.append(size)
        self.temporaries[number] = maximum(self.temporaries[number], size)
        return Place("temporary", number)


def _describe(function: Function, survey: Survey) -> Kernel:
    buffers = [*function.arguments, *(op.result for op in survey.scratch)]
    return Kernel(
        function.name,
        tuple(type_of(buffer).dtype.name for buffer in buffers),
        tuple(n for n, buffer in enumerate(buffers) if buffer in survey.stored or n >= len(function.arguments)),
        tuple(survey.symbols),
        product(survey.grid),
        None if isinstance(survey.reach, int) else survey.reach,
        tuple(
            Config(tuple((name, config[name]) for name in survey.tuned), config[WARPS], config[STAGES])
            for config in survey.configs
        ),
    )

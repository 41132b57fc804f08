"""What the compiler made of a function, for people to read."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from mlir import ir

from fusile.dialects import reading, sizes
from fusile.dialects.array import split_subscripts
from fusile.dialects.control import Call, Control, Scan, While
from fusile.dialects.counters import is_counter
from fusile.dialects.groups import GROUPED
from fusile.dialects.opdef import Kind, Role
from fusile.dialects.reading import Function, Op, type_of
from fusile.dialects.sizes import Size
from fusile.dialects.tile import GRID
from fusile.dialects.types import FLOAT64
from fusile.passes import fused
from fusile.passes.idioms import findings
from fusile.passes.indexing import REDUCTIONS
from fusile.passes.target import Target


@dataclass(frozen=True)
class Kernel:
    """One launch of a program."""

    name: str
    """Launches of equal kernels share a name, and one copy of the code."""
    kind: str
    """map, reduction, contraction, chain, fft, update, scatter, cumulate or sort."""
    ops: tuple[str, ...]
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    lines: tuple[str, ...]
    """The source lines that it covers, as `file:line`."""
    _reason: str = field(repr=False)
    _schedule: str = field(repr=False)
    _bytes: Size = field(repr=False)
    _operations: Size = field(repr=False)
    _within: str = field(default="", repr=False)
    _resources: str = field(default="", repr=False)
    _footprint: Size = field(default=0, repr=False)
    """The bytes of one turn."""
    _is_float64: bool = field(default=False, repr=False)


def traffic(kernel: Kernel, symbols: Mapping[str, int]) -> tuple[int, int]:
    """The least number of bytes that the kernel must move, and its arithmetic ops. A math function counts as one.

    They cover every turn of its loops, and are 0 if only the data says how often it runs.
    """
    return sizes.evaluate(kernel._bytes, symbols), sizes.evaluate(kernel._operations, symbols)


def describe(fused_module: ir.Module, tiled_module: ir.Module) -> list[Kernel]:
    before, after = reading.functions(fused_module), reading.functions(tiled_module)
    schedules = {name: _schedule(function) for name, function in after.items() if name != "main"}
    counters = {name: hint for name, hint in reading.symbols(fused_module).items() if is_counter(name)}
    kernels = []
    for (call, within), name in zip(launches(before["main"]), _callees(after["main"].block), strict=True):
        kernel = call.body.function
        turns = sizes.product(step.length if isinstance(step, Scan) else 0 for step in within)
        ops = kernel.ops()
        lines = sorted({line for op in ops if (line := reading.source_line(op.location))})
        places = fused.buffers_of(call.results[0].owner)
        kernels.append(
            Kernel(
                name,
                "fft" if (anchor := fused.anchor_of(kernel)) == fused.WHOLE else anchor,
                tuple(_label(op) for op in ops if op.definition.role is not Role.SOURCE) or ("copy",),
                tuple(str(type_of(argument)) for argument in kernel.arguments),
                tuple(f"{type_of(result)} in {place}" for result, place in zip(kernel.results, places)),
                tuple(f"{file}:{line}" for file, line in lines),
                reading.attribute(kernel.operation, fused.REASON, Kind.TEXT, ""),
                schedules[name],
                sizes.substitute(turns * (footprint := _bytes(kernel, ops)), counters),
                sizes.substitute(turns * sizes.total(map(_operations, ops)), counters),
                ", in ".join(map(_describe_control, reversed(within))),
                _footprint=sizes.substitute(footprint, counters),
                _is_float64=any(op.type.dtype == FLOAT64 and _operations(op) != 0 for op in ops),
            )
        )
    return kernels


def launches(function: Function, within: tuple[Control, ...] = ()) -> Iterator[tuple[Call, tuple[Control, ...]]]:
    """Each call of a kernel in a fused function, with the loops and branches that it is in, the outermost first."""
    for step in function.steps:
        if isinstance(step, Call):
            yield step, within
        elif not isinstance(step, Op):
            for body in step.bodies:
                yield from launches(body.function, (*within, step))


def _callees(block: ir.Block) -> Iterator[str]:
    for operation in block.operations:
        if name := reading.callee(operation):
            yield name
        for region in operation.regions:
            yield from _callees(region.blocks[0])


def _describe_control(step: Control) -> str:
    if isinstance(step, Scan):
        counter = step.body.function.counter
        return f"a loop of {step.length} turns" + (f", counted by {counter}" if counter else "")
    return "a while loop" if isinstance(step, While) else "a branch"


def describe_idioms(optimized: ir.Module, target: Target) -> list[str]:
    """A line for each idiom and near miss. A formula that is traced many times has one."""
    lines = []
    for idiom, location, is_match, detail in findings(optimized, target):
        place = f" at {short_lines(['{}:{}'.format(*line)])}" if (line := reading.source_line(location)) else ""
        lines.append(f"{'found' if is_match else 'not matched as'} {idiom}{place}: {detail}")
    return [line + f" (x{count})" * (count > 1) for line, count in Counter(lines).items()]


def explain(kernels: Sequence[Kernel], idioms: Sequence[str]) -> str:
    distinct = len({kernel.name for kernel in kernels})
    heading = f"{len(kernels)} kernel{'s' * (len(kernels) != 1)}" + f", {distinct} distinct" * (distinct < len(kernels))
    paragraphs = ["\n".join([heading, *idioms])]
    for kernel in kernels:
        ops = ", ".join(name + f" x{count}" * (count > 1) for name, count in Counter(kernel.ops).items())
        rows = {
            "source": short_lines(kernel.lines),
            "fuses": ops,
            "reads": ", ".join(kernel.inputs),
            "writes": ", ".join(kernel.outputs),
            "inside": kernel._within,
            "runs as": kernel._schedule,
            "needs": kernel._resources,
            "stored": f"because {kernel._reason}",
        }
        body = [f"  {label:<8}{text}" for label, text in rows.items() if text]
        paragraphs.append("\n".join([f"{kernel.name}: {kernel.kind}", *body]))
    return "\n\n".join(paragraphs)


def short_lines(lines: Sequence[str]) -> str:
    by_file: dict[str, list[str]] = {}
    for file, _, number in (line.rpartition(":") for line in lines):
        by_file.setdefault(os.path.basename(file), []).append(number)
    return "; ".join(f"{file}:{', '.join(numbers)}" for file, numbers in by_file.items())


def _label(op: Op) -> str:
    return f"{op.name}({op.attributes['combine']})" if "combine" in op.attributes else op.name


def _bytes(kernel: Function, ops: list[Op]) -> Size:
    """An array that is only sliced, gathered from or updated counts for the part that is touched, through views too."""
    parts: dict[ir.Value, list[Size]] = {result: [type_of(result).size] for result in kernel.results}

    def read(value: ir.Value) -> Size:
        whole = type_of(value).size
        return sizes.minimum(whole, sizes.total(parts.get(value, [whole])))

    for op in reversed(ops):
        is_view = op.name in ("slice", "gather") or op.definition.role is Role.REINDEX
        for number, operand in enumerate(op.operands):
            parts.setdefault(operand, []).append(read(op.result) if is_view and not number else type_of(operand).size)
    touched = {value: read(value) for value in (*kernel.arguments, *kernel.results)}
    if fused.anchor_of(kernel) in fused.IN_PLACE_ANCHORS:
        touched |= {kernel.arguments[0]: 0, kernel.results[0]: type_of(ops[-1].operands[1]).size}
    return sizes.total(touched[value] * type_of(value).dtype.itemsize for value in (*kernel.arguments, *kernel.results))


def _operations(op: Op) -> Size:
    if op.name == "contract":
        left, _, result = split_subscripts(op.attributes["subscripts"])
        shape = type_of(op.operands[0]).shape
        return 2 * op.type.size * sizes.product(size for label, size in zip(left, shape) if label not in result)
    if op.name in GROUPED:
        return 2 * type_of(op.operands[0]).size * op.type.shape[-1]
    if op.name in (*REDUCTIONS, "cumulate"):
        return type_of(op.operands[0]).size
    return op.type.size if op.definition.role is Role.MAP and op.name not in ("cast", "bitcast") else 0


def _schedule(kernel: Function) -> str:
    programs = sizes.product(reading.attribute(kernel.operation, GRID, Kind.SIZES))
    loops = {op.attributes["name"]: op.attributes for op in reading.walk(kernel.block) if op.name == "range"}
    blocks = [
        f"{loop['block']} of {loop['extent']}" + " (vectors)" * loop["simd"]
        for loop in loops.values()
        if loop["block"] > 1
    ]
    return f"{programs} program{'s' * (programs != 1)}, " + (
        "in blocks of " + " by ".join(blocks) if blocks else "scalar"
    )

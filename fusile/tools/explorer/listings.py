"""Every stage's text, with the user's line of each row.

The program is compiled once more for this, with debug locations that no other compile carries. From `tiled` on, each
op's location is a mark in the place of a line number.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator

from mlir import ir
from mlir.passmanager import PassManager

from fusile.backends import cache
from fusile.backends.compile import Compiled
from fusile.backends.cpu import llvm, lower
from fusile.backends.stages import run_passes
from fusile.backends.triton import emit, report
from fusile.backends.triton.runtime import compiler, loading, toolchain
from fusile.backends.triton.runtime.architectures import Architecture, architecture_named
from fusile.backends.triton.runtime.plan import Plan, Variant
from fusile.dialects import reading
from fusile.dialects.reading import source_line
from fusile.dialects.verify import to_text
from fusile.passes.report import launches
from fusile.passes.target import CpuTarget
from fusile.tools.explorer import debug_info
from fusile.tools.explorer.debug_info import Listing
from fusile.tools.explorer.marks import Line, Marks

_MARK_FILE = "<mark>"
_ADD_DEBUG_INFO = "builtin.module(ensure-debug-info-scope-on-llvm-func)"


def listings(compiled: Compiled, marks: Marks) -> dict[str, Listing]:
    target, names, found = compiled.target, [kernel.name for kernel in compiled.kernels], {}

    def read(module: ir.Module) -> Listing:
        return debug_info.read_mlir(to_text(module, locations=True), functools.partial(_mark_at, marks))

    with compiled.stages._reopened() as traced:
        found["traced"] = read(traced)
        for name, module in run_passes(traced, target):
            found[name] = read(module)
            if name == "fused":
                _mark_kernels(module, names, marks)
        if isinstance(target, CpuTarget):
            return found | dict(_cpu_stages(lower.lower(module, target), target, read))
        rows = {
            kernel: [_mark_of(marks, location) for location in locations]
            for kernel, locations in emit.source_locations(module, target).items()
        }
    return found | _triton_stages(compiled.plan, rows, architecture_named(target.name))


def _mark_at(marks: Marks, position: str) -> int:
    return _mark_of(marks, ir.Location.from_attr(ir.Attribute.parse(f"loc({position})")))


def _mark_of(marks: Marks, location: ir.Location) -> int:
    line = source_line(location)
    return line[1] if line and line[0] == _MARK_FILE else marks.of(line)


def _mark_kernels(fused: ir.Module, names: list[str], marks: Marks) -> None:
    """Put marks in the place of all locations. `names` has the kernel whose code each launch runs."""
    functions = reading.functions(fused)

    def lines(kernel: str) -> list[Line | None]:
        return [source_line(operation.location) for operation in functions[kernel].body]

    for (call, _), name in zip(launches(functions["main"]), names, strict=True):
        own, served = lines(name), lines(call.body.function.name)
        pairs = zip(own, served) if len(own) == len(served) else ((a, b) for a in set(own) for b in set(served))
        for line, other in pairs:
            marks.share(marks.of(line, name), other)
    for name, function in functions.items():
        _relocate(function.operation, lambda location: marks.of(source_line(location), name))  # noqa: B023


def _relocate(root: ir.OpView, mark_of: Callable[[ir.Location], int]) -> None:
    def relocate(operation: ir.Operation) -> ir.WalkResult:
        operation.location = ir.Location.file(_MARK_FILE, mark_of(operation.location), 0)
        return ir.WalkResult.ADVANCE

    root.operation.walk(relocate)


def _cpu_stages(
    module: ir.Module, target: CpuTarget, read: Callable[[ir.Module], Listing]
) -> Iterator[tuple[str, Listing]]:
    # LLVM refuses a call with no location, in a function that has some.
    _relocate(module.operation, lambda location: (source_line(location) or ("", 0))[1])
    for function in module.body.operations:  # Or a kernel's epilogue would belong to its last op.
        for block in function.regions[0].blocks if function.regions else ():
            _relocate(list(block.operations)[-1], lambda _: 0)
    yield "vector", read(module)
    llvm.to_llvm_dialect(module)
    yield "llvm-dialect", read(module)
    PassManager.parse(_ADD_DEBUG_INFO).run(module.operation)
    text = llvm.to_llvm_ir(module)
    yield "llvm-ir", debug_info.read_llvm(text)
    yield "asm", debug_info.read_assembly(llvm.to_assembly(text, target))


def _triton_stages(plan: Plan, marks: dict[str, list[int]], architecture: Architecture) -> dict[str, Listing]:
    """`marks` has those of the rows of each kernel's body."""
    parts: dict[str, list[Listing]] = {"triton": [_python(plan.source, marks)]}
    for variant in dict(report.chosen(plan, architecture, cache.store)):
        source = toolchain.excerpt(plan.source, variant.kernel.name)
        with loading.lock("triton"):
            stages = _Located(source, variant, architecture).listings(_python(source, marks).marks)
        for name, listing in stages.items():
            heading = f"{report.COMMENTS[name]} {variant.kernel.name}: {variant.config}"
            parts.setdefault(name, []).append(Listing([heading, *listing.rows, ""], [0, *listing.marks, 0]))
    names = ["triton", "ttir", "ttgir", "llvm-ir", _assembly_of(architecture)]
    return {name: Listing.joined(parts.get(name, [])) for name in names}


def _python(source: str, marks: dict[str, list[int]]) -> Listing:
    rows = source.rstrip("\n").split("\n")
    listing = Listing(rows, [0] * len(rows))
    for number, row in enumerate(rows, start=1):
        if row.startswith("def ") and (body := marks.get(row[4:].partition("(")[0])):
            listing.marks[number : number + len(body)] = body
    return listing


def _assembly_of(architecture: Architecture) -> str:
    return "ptx" if architecture.vendor == "cuda" else "amdgcn"


class _Located(compiler.Compilation):
    has_lines = True

    def __init__(self, source: str, variant: Variant, architecture: Architecture) -> None:
        super().__init__(source, variant, architecture)
        self._assembly = _assembly_of(architecture)

    def listings(self, marks: list[int]) -> dict[str, Listing]:
        """Triton's stages, given the mark of each row of the source."""

        def mark_of(line: int) -> int:
            return marks[line - 1] if 0 < line <= len(marks) else 0

        self.parse()
        found = {}
        for stage in ("ttir", "ttgir"):
            self.lower(stage)
            found[stage] = debug_info.read_mlir(self._module.str(), lambda at: mark_of(int(at.rsplit(":", 2)[1])))
        # The assembly would name only the innermost of the functions that were inlined.
        self._module = debug_info.with_marks_as_lines(self.lower("llir"), mark_of)
        found["llvm-ir"] = debug_info.read_llvm(self._module)
        return found | {self._assembly: debug_info.read_assembly(self.lower(self._assembly))}

"""Gathers programs, the runtime and a caller's own LLVM IR into one object file."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from pathlib import Path

from fusile.backends.compile import Compiled
from fusile.backends.cpu import llvm, runtime
from fusile.backends.cpu.standalone import elf, entries, processors
from fusile.errors import make_error
from fusile.passes.target import CpuTarget


def build_object(
    programs: Mapping[str, Compiled],
    target: CpuTarget,
    sources: Iterable[str],
    exports: Iterable[str],
    data: Mapping[str, bytes] | None = None,
) -> bytes:
    """One relocatable ELF file, in which only the `exports` are global.

    Each of the `sources` is a module of LLVM IR, compiled so that any CPU of the architecture can run it. It may
    declare and use what another defines, the C library, and these:

    - `i64 @NAME(ptr %buffers, ptr %symbols, ptr %detail)`, for each program, as `entries` describes it
    - `i64 @fusile_start()`, which gives 0 or `UNSUPPORTED_CPU`
    - `ptr @fusile_acquire(i64 %bytes)` and `void @fusile_release(ptr)`, the memory pool
    - `@NAME = external constant i8`, for each of `data`, aligned to a cache line

    A program that was compiled for another target is compiled again.
    """
    target = processors.checkable(target)
    baseline = processors.baseline(target)
    ours = [elf.read(runtime.compiled(_runtime_source(target), baseline, 2))]
    kernels: dict[frozenset[str], elf.Object] = {}
    calls = {}
    for name, program in programs.items():
        code, footprint, signature = program.object_code(target)
        plan, *others = map(elf.read, code)
        ours.append(plan.renamed({"main": entries.plan_name(name)}))
        kernels |= {kernel.defined: kernel for kernel in others}  # A kernel's name is a digest of it.
        calls[name] = signature, footprint
    ours += [*kernels.values(), elf.read(llvm.to_object(entries.source(calls), baseline))]
    needed = {name for part in ours for name in part.undefined}
    ours += [elf.read(runtime.sort_object(name, target)) for name in runtime.SORTS if name in needed]
    theirs = [elf.read(llvm.to_object(source, baseline)) for source in sources]
    theirs += [elf.of_data(name, content, ours[0].machine) for name, content in (data or {}).items()]
    _refuse_clashes(ours, theirs)
    return elf.write(elf.merge([*ours, *theirs], frozenset(exports)))


def _runtime_source(target: CpuTarget) -> str:
    names = runtime.machine_of(target), "limits", "process"
    own = "".join(Path(__file__).with_name(f"{name}.ll").read_text("ascii") for name in names)
    source = runtime.pools_source(target) + own + processors.requirements_source(target)
    return source.replace(" nounwind", " nounwind uwtable")  # For a debugger or a profiler to find the caller.


def _refuse_clashes(ours: list[elf.Object], theirs: list[elf.Object]) -> None:
    """A function named `free` would be called in the place of the C library's."""
    taken = {name for part in ours for name in part.defined | part.undefined}
    if clashes := sorted(taken & {name for part in theirs for name in part.defined}):
        raise make_error(
            f"The name {clashes[0]!r} belongs to the C library or to fusile's runtime.", "use another.", ValueError
        )

"""From the `vector` stage to machine code, and from machine code to an address in this process."""

from __future__ import annotations

import contextlib
import functools
import itertools
import os
from collections.abc import Iterable, Iterator, Mapping

import llvmlite.binding as binding
from llvmlite.binding import ffi
from mlir import ir

# `mlir.dialects.llvm` has the same function, but importing its op classes takes longer than compiling a kernel.
from mlir._mlir_libs._mlirDialectsLLVM import translate_module_to_llvmir
from mlir.passmanager import PassManager

from fusile.errors import IRError
from fusile.passes.target import CpuTarget

_LOWERING = """builtin.module(cse, convert-scf-to-cf, convert-vector-to-llvm, convert-math-to-llvm,
    convert-arith-to-llvm, convert-cf-to-llvm, convert-func-to-llvm, convert-ub-to-llvm, reconcile-unrealized-casts)"""

# llvmlite takes this lock around each call into LLVM. Holding it over a fork keeps the child from inheriting it taken.
lock = ffi.lib._lock
os.register_at_fork(before=lock.__enter__, after_in_parent=lock.__exit__, after_in_child=lock.__exit__)

_library_numbers = itertools.count()


def to_llvm_dialect(module: ir.Module) -> None:
    """Lower a module of the `vector` stage, in place. No handle to one of its ops may be used afterwards."""
    leftovers = set()

    def note(operation: ir.Operation) -> ir.WalkResult:
        if not operation.name.startswith("llvm."):
            leftovers.add(operation.name)
        return ir.WalkResult.ADVANCE

    try:
        module.operation.verify()
        manager = PassManager.parse(_LOWERING)
        manager.enable_verifier(False)
        manager.run(module.operation)
    except ir.MLIRError as error:
        raise IRError(f"the vector stage cannot be lowered: {error}") from None
    module.operation.walk(note)
    leftovers.discard("builtin.module")
    if leftovers:  # The translation would crash the process on these.
        raise IRError(f"the vector stage has ops with no lowering to LLVM: {', '.join(sorted(leftovers))}")


def to_llvm_ir(module: ir.Module) -> str:
    """The text of a module that `to_llvm_dialect` has lowered."""
    return translate_module_to_llvmir(module.operation)


def to_object(llvm_ir: str, target: CpuTarget, level: int = 2) -> bytes:
    """Generate code, at an optimisation `level` from 0 to 3. No pass rewrites the IR first."""
    with _prepared(llvm_ir, target, level) as (machine, module):
        return machine.emit_object(module)


def to_assembly(llvm_ir: str, target: CpuTarget) -> str:
    with _prepared(llvm_ir, target, 2) as (machine, module):
        return machine.emit_assembly(module)


class Library:
    """Object code, linked into this process for as long as this object lives.

    It may call what is in `imports` and the C library. `library[name]` is the address of one of the `exports`.
    """

    def __init__(self, code: bytes, exports: Iterable[str], imports: Mapping[str, int] | None = None) -> None:
        builder = binding.JITLibraryBuilder().add_object_img(code).add_current_process()
        for name in exports:
            builder.export_symbol(name)
        for name, address in (imports or {}).items():
            builder.import_symbol(name, address)
        with lock:
            self._tracker = builder.link(_linker(), f"fusile{next(_library_numbers)}")

    def __getitem__(self, name: str) -> int:
        return self._tracker[name]


@contextlib.contextmanager
def _prepared(llvm_ir: str, target: CpuTarget, level: int) -> Iterator[tuple[binding.TargetMachine, binding.ModuleRef]]:
    # A context never frees its types and constants, so each compile has its own.
    with lock, binding.create_context() as context, binding.parse_assembly(llvm_ir, context) as module:
        machine = _machine(target.triple, target.cpu, target.features, level)
        module.triple, module.data_layout = target.triple, str(machine.target_data)
        module.verify()
        yield machine, module


@functools.cache
def _machine(triple: str, cpu: str, features: str, level: int) -> binding.TargetMachine:
    _initialize()
    return binding.Target.from_triple(triple).create_target_machine(cpu, features, level, "pic", "small")


@functools.cache
def _linker() -> binding.LLJIT:
    _initialize()
    # JITLink keeps an object's sections together, which the small code model needs.
    linker = binding.create_lljit_compiler(use_jit_link=True, suppress_errors=True)
    linker._owned = True  # Never disposed of: worker threads and arrays use its code until the process ends.
    return linker


@functools.cache
def _initialize() -> None:
    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()

"""From the `vector` stage to machine code, and from machine code to an address in this process."""

from __future__ import annotations

import ctypes
import functools
import itertools
import os
import threading
import weakref
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import TypeAlias

import llvmlite.binding as binding
from llvmlite.binding import ffi
from mlir import ir

# `mlir.dialects.llvm` has the same function, but importing its op classes takes longer than compiling a kernel.
from mlir._mlir_libs._mlirDialectsLLVM import translate_module_to_llvmir
from mlir.passmanager import PassManager

from fusile.dialects.context import per_context
from fusile.errors import IRError
from fusile.passes.target import CpuTarget

Code: TypeAlias = bytes | Sequence[bytes]
"""An object file, or several that refer to each other."""

# One conversion that never undoes a step takes a third of the time of a pass for each dialect.
_LOWERING = """builtin.module(cse, convert-scf-to-cf{allow-pattern-rollback=0},
    convert-to-llvm{allow-pattern-rollback=0 filter-dialects=arith,cf,func,math,ub,vector},
    reconcile-unrealized-casts)"""

# llvmlite takes this lock around each call into LLVM. Code generation needs none, given a context and a machine of its
# own, so it calls the bare function, and holds a lock in `_generating` instead.
lock = ffi.lib._lock
_emit = ffi.lib.LLVMPY_TargetMachineEmitToMemory._cfn
_generating: set[threading.Lock] = set()

_idle_machines: defaultdict[tuple[str, str, str, int], list[binding.TargetMachine]] = defaultdict(list)
_library_numbers = itertools.count()


def _before_fork() -> None:
    """Wait until no thread is inside LLVM, so that the child inherits none of its locks taken."""
    lock.__enter__()
    for busy in list(_generating):
        with busy:
            pass


os.register_at_fork(before=_before_fork, after_in_parent=lock.__exit__, after_in_child=lock.__exit__)


def to_llvm_dialect(module: ir.Module) -> None:
    """Lower a module of the `vector` stage, in place. No handle to one of its ops may be used afterwards."""
    leftovers = set()

    def note(operation: ir.Operation) -> ir.WalkResult:
        if not operation.name.startswith("llvm."):
            leftovers.add(operation.name)
        return ir.WalkResult.ADVANCE

    try:
        module.operation.verify()
        _lowering().run(module.operation)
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
    return Job(llvm_ir, target, level).run()


def to_assembly(llvm_ir: str, target: CpuTarget) -> str:
    return Job(llvm_ir, target, 2).run(as_text=True).decode()


class Job:
    """A parsed module. Any thread may `run` it, once. That is one long call, which holds neither the GIL nor `lock`."""

    def __init__(self, llvm_ir: str, target: CpuTarget, level: int = 2) -> None:
        self._kind = target.triple, target.cpu, target.features, level
        with lock:
            idle = _idle_machines[self._kind]
            self._machine = idle.pop() if idle else _new_machine(*self._kind)
            # A context never frees its types and constants, so each module has its own.
            context = binding.create_context()
            module = self._module = binding.parse_assembly(llvm_ir, context)
            # If it never runs, the garbage collector might free the context before the module, which would crash.
            self._close = weakref.finalize(self, lambda: (module.close(), context.close()))
            self._close.atexit = False
            module.triple, module.data_layout = target.triple, str(self._machine.target_data)
            module.verify()

    def run(self, as_text: bool = False) -> bytes:
        with ffi.OutputString() as error:
            with (busy := threading.Lock()):
                try:
                    with lock:
                        _generating.add(busy)
                    buffer = _emit(self._machine, self._module, int(not as_text), error)
                finally:
                    _generating.discard(busy)
            if not buffer:
                raise RuntimeError(str(error))
            code = ctypes.string_at(ffi.lib.LLVMPY_GetBufferStart(buffer), ffi.lib.LLVMPY_GetBufferSize(buffer))
            ffi.lib.LLVMPY_DisposeMemoryBuffer(buffer)
        self._close()
        _idle_machines[self._kind].append(self._machine)
        return code


class Library:
    """Object code, linked into this process for as long as this object lives.

    It may call what is in `imports` and the C library. `library[name]` is the address of one of the `exports`.
    """

    def __init__(self, code: Code, exports: Iterable[str], imports: Mapping[str, int] | None = None) -> None:
        builder = binding.JITLibraryBuilder().add_current_process()
        for part in objects_of(code):
            builder.add_object_img(part)
        for name in exports:
            builder.export_symbol(name)
        for name, address in (imports or {}).items():
            builder.import_symbol(name, address)
        with lock:
            self._tracker = builder.link(_linker(), f"fusile{next(_library_numbers)}")

    def __getitem__(self, name: str) -> int:
        return self._tracker[name]


def objects_of(code: Code) -> Sequence[bytes]:
    return [code] if isinstance(code, bytes) else code


@per_context
def _lowering() -> PassManager:
    manager = PassManager.parse(_LOWERING)
    manager.enable_verifier(False)
    return manager


def _new_machine(triple: str, cpu: str, features: str, level: int) -> binding.TargetMachine:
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

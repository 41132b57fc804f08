"""From the `vector` stage to machine code, and from machine code to an address in this process."""

from __future__ import annotations

import ctypes
import functools
import itertools
import os
import re
import threading
import weakref
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeAlias, TypeVar, cast

import llvmlite.binding as binding
from llvmlite.binding import ffi
from mlir import ir
from mlir._mlir_libs import _mlirDialectsLLVM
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

# The bindings' `translate_module_to_llvmir` never frees the text, so this calls the function of MLIR's C API under it.
_c_api = ctypes.PyDLL(_mlirDialectsLLVM.__file__)
_translate = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.c_void_p)(("mlirTranslateModuleToLLVMIRToString", _c_api))
_free_text = ctypes.PYFUNCTYPE(None, ctypes.c_void_p)(("LLVMDisposeMessage", _c_api))
_pointer_in = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)

# llvmlite takes this lock around each call into LLVM. Code generation needs none, given a context and a machine of its
# own, so it calls the bare function, and holds a lock in `_generating` instead.
_lock = ffi.lib._lock._lock
_emit = ffi.lib.LLVMPY_TargetMachineEmitToMemory._cfn
_generating: set[threading.Lock] = set()
_unfreed: deque[tuple[ffi.ObjectRef, object]] = deque()

_idle_machines: defaultdict[tuple[str, str, str, int], list[binding.TargetMachine]] = defaultdict(list)
_library_numbers = itertools.count()
_LIBRARIES_PER_LINKER = 64
"""A linker keeps 9 KiB for each library that it has unloaded, so it is replaced, and dies with its last library."""

_SHORT_MOVQ = re.compile(rb"\xc5\x79\xd6[\xc0-\xff]")
"""A form of `vmovq` between registers that saves a byte, and that valgrind 3.19 takes for an illegal instruction."""

_Function = TypeVar("_Function", bound=Callable[..., Any])


def exclusive(function: _Function) -> _Function:
    """Run `function` under llvmlite's lock. Whatever calls llvmlite needs this.

    llvmlite takes and releases the lock in Python, where Ctrl-C can leave it taken, and other threads waiting for ever.
    """

    @functools.wraps(function)
    def locked(*arguments: Any, **keywords: Any) -> Any:
        if _lock._is_owned():
            return function(*arguments, **keywords)
        try:
            with _lock:
                return function(*arguments, **keywords)
        finally:
            while _lock._is_owned():
                _lock.release()

    return cast(_Function, locked)


def _before_fork() -> None:
    """Wait until no thread is inside LLVM, so that the child inherits none of its locks taken."""
    _lock.acquire()
    for busy in list(_generating):
        with busy:
            pass


os.register_at_fork(before=_before_fork, after_in_parent=_lock.release, after_in_child=_lock.release)


def to_llvm_dialect(module: ir.Module) -> None:
    """Lower a module of the `vector` stage, in place. No handle to one of its ops may be used afterwards."""
    try:
        module.operation.verify()
        _lowering().run(module.operation)
    except ir.MLIRError as error:
        raise IRError(f"the vector stage cannot be lowered: {error}") from None
    # The walk turns an exception in its callback into a RuntimeError, so this one runs no Python for Ctrl-C to stop.
    visited: dict[ir.Operation, ir.WalkResult] = defaultdict(itertools.repeat(ir.WalkResult.ADVANCE).__next__)
    module.operation.walk(visited.__getitem__)
    leftovers = {name for name in {op.name for op in visited} - {"builtin.module"} if not name.startswith("llvm.")}
    if leftovers:  # The translation would crash the process on these.
        raise IRError(f"the vector stage has ops with no lowering to LLVM: {', '.join(sorted(leftovers))}")


def to_llvm_ir(module: ir.Module) -> str:
    """The text of a module that `to_llvm_dialect` has lowered."""
    text = _translate(_pointer_in(module.operation._CAPIPtr, b"mlir.ir.Operation._CAPIPtr"))
    try:
        return ctypes.string_at(text).decode()
    finally:
        _free_text(text)


def to_object(llvm_ir: str, target: CpuTarget, level: int = 2) -> bytes:
    """Generate code, at an optimisation `level` from 0 to 3. No pass rewrites the IR first."""
    return Job(llvm_ir, target, level).run()


def to_assembly(llvm_ir: str, target: CpuTarget) -> str:
    return Job(llvm_ir, target, 2).emit(as_text=True).decode()


class Job:
    """A parsed module. Any thread may `run` or `emit` it, once. That is a long call, with no lock held, nor the GIL."""

    @exclusive
    def __init__(self, llvm_ir: str, target: CpuTarget, level: int = 2) -> None:
        self._source = llvm_ir, target, level
        self._kind = target.triple, target.cpu, target.features, level
        idle = _idle_machines[self._kind]
        self._machine = idle.pop() if idle else _new_machine(*self._kind)
        # A context never frees its types and constants, so each module has its own, which frees the module too.
        context = binding.create_context()
        self._close = _free_with(self, context)
        module = self._module = binding.parse_assembly(llvm_ir, context)
        module._owned = True
        module.triple, module.data_layout = target.triple, str(self._machine.target_data)
        module.verify()

    def run(self) -> bytes:
        """An object file."""
        code = self.emit()
        return _for_valgrind(code, *self._source) if _SHORT_MOVQ.search(code) else code

    def emit(self, as_text: bool = False) -> bytes:
        error = ctypes.c_char_p()
        with (busy := threading.Lock()):
            try:
                with _lock:
                    _generating.add(busy)
                buffer = _emit(self._machine, self._module, int(not as_text), ctypes.byref(error))
            finally:
                _generating.discard(busy)
        if not buffer:
            raise RuntimeError((error.value or b"").decode())
        return self._finish(buffer)

    @exclusive
    def _finish(self, buffer: Any) -> bytes:
        code = ctypes.string_at(ffi.lib.LLVMPY_GetBufferStart(buffer), ffi.lib.LLVMPY_GetBufferSize(buffer))
        ffi.lib.LLVMPY_DisposeMemoryBuffer(buffer)
        self._close()
        _idle_machines[self._kind].append(self._machine)
        return code


def _for_valgrind(code: bytes, llvm_ir: str, target: CpuTarget, level: int) -> bytes:
    """The same code with no `_SHORT_MOVQ`. Only LLVM's assembler lets us choose an encoding.

    One kernel in 300 needs it. valgrind runs no AVX-512 at all, and the bytes that were found may be data.
    """
    if not (target.triple.startswith("x86_64") and target.vector_bytes <= 32 and assembles_x86()):
        return code
    text = Job(llvm_ir, target, level).emit(as_text=True).decode()
    text, count = re.subn(r"\tvmovq\t(?=%xmm([89]|1[0-5]), %xmm[0-7]\b)", r"\t{vex3} vmovq\t", text)
    escaped = text.replace("\\", "\\5C").replace('"', "\\22")
    return Job(f'module asm "{escaped}"', target, level).emit() if count else code


class Library:
    """Object code, linked into this process for as long as this object lives.

    It may call what is in `imports` and the C library. `library[name]` is the address of one of the `exports`.
    """

    @exclusive
    def __init__(self, code: Code, exports: Iterable[str], imports: Mapping[str, int] | None = None) -> None:
        builder = binding.JITLibraryBuilder().add_current_process()
        for part in objects_of(code):
            builder.add_object_img(part)
        for name in exports:
            builder.export_symbol(name)
        for name, address in (imports or {}).items():
            builder.import_symbol(name, address)
        number = next(_library_numbers)
        linker = _linker(number // _LIBRARIES_PER_LINKER)
        self._tracker = builder.link(linker.jit, f"fusile{number}")
        _free_with(self, self._tracker, linker)

    def __getitem__(self, name: str) -> int:
        return self._tracker[name]


def objects_of(code: Code) -> Sequence[bytes]:
    return [code] if isinstance(code, bytes) else code


@exclusive
def drop_idle_machines() -> None:
    """Each holds a megabyte or so of tables, which the next compile makes again."""
    _idle_machines.clear()


@per_context
def _lowering() -> PassManager:
    manager = PassManager.parse(_LOWERING)
    manager.enable_verifier(False)
    return manager


@exclusive
def assembles_x86() -> bool:
    """llvmlite has an assembler only for the architecture that it runs on."""
    return binding.get_process_triple().startswith("x86_64")


def _new_machine(triple: str, cpu: str, features: str, level: int) -> binding.TargetMachine:
    _initialize()
    return binding.Target.from_triple(triple).create_target_machine(cpu, features, level, "pic", "small")


class _Linker:
    def __init__(self) -> None:
        _initialize()
        # JITLink keeps an object's sections together, which the small code model needs.
        self.jit = binding.create_lljit_compiler(use_jit_link=True, suppress_errors=True)
        _free_with(self, self.jit)


@functools.lru_cache(maxsize=1)
def _linker(generation: int) -> _Linker:
    return _Linker()


def _free_with(owner: object, handle: ffi.ObjectRef, parent: object = None) -> Callable[[], object]:
    """Free `handle` once, before `parent`: when `owner` dies, or when the result is called.

    Left to llvmlite, the garbage collector would choose the order. Nothing is freed at exit, when worker threads and
    arrays may still use the code.
    """
    handle._owned = True
    free = weakref.finalize(owner, _free, handle, parent)
    free.atexit = False
    return free


def _free(handle: ffi.ObjectRef, parent: object) -> None:
    """The collector may call this in a thread that a fork waits for, with the lock. A job's own end then frees it."""
    _unfreed.append((handle, parent))
    if not _generating:
        _free_all()


@exclusive
def _free_all() -> None:
    while _unfreed:
        handle, parent = _unfreed.popleft()
        handle._dispose()


@functools.cache
def _initialize() -> None:
    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
    binding.initialize_native_asmparser()

"""Loading the native runtime, whose source is the LLVM IR in this folder. Each part loads once, and stays."""

from __future__ import annotations

import ctypes
import functools
import os
import threading
from collections.abc import Iterable
from pathlib import Path

import numpy as np
from numpy._core import _multiarray_umath  # type: ignore[attr-defined]

from fusile.backends import cache
from fusile.backends.cpu import host, llvm
from fusile.errors import Error
from fusile.passes.target import CpuTarget

_CALLED_BY_PROGRAMS = ("fusile_launch", "fusile_acquire", "fusile_release", "fusile_poll")
_USED_FROM_PYTHON = (
    "fusile_reset_threads",
    "fusile_evict",
    "fusile_retain_limit",
    "fusile_retained",
    "fusile_main_thread",
    "fusile_method",
    "fusile_numpy_allocator",
    "fusile_capsule_name",
)
SORTS = {"fusile_argsort32": 32, "fusile_argsort64": 64}
_NUMPY_API = {"PyArray_NewFromDescr": 94, "PyArray_EquivTypes": 182, "PyDataMem_SetHandler": 304}
"""Places in NumPy's table of C functions, which are part of its ABI."""


def link(code: llvm.Code, exports: Iterable[str]) -> llvm.Library:
    """Load generated code, and the parts of the runtime that it calls."""
    whole = b"".join(llvm.objects_of(code))
    imports = {name: address(name) for name in (*_CALLED_BY_PROGRAMS, *SORTS) if name.encode() in whole}
    return llvm.Library(code, exports, imports)


@llvm.exclusive
def start() -> None:
    """Load the part that every program needs."""
    _core()


@llvm.exclusive
def address(name: str) -> int:
    """Where a function or a global of the runtime is."""
    return (_sort(name) if name in SORTS else _core())[name]


@functools.cache
def thread_count() -> int:
    """The size of the thread pool, which is fixed once it is asked for."""
    return host.thread_count()


def empty_pool() -> None:
    """Give the free blocks that the memory pool keeps back to the system."""
    if _core.cache_info().currsize:
        ctypes.CFUNCTYPE(None, ctypes.c_int64)(address("fusile_evict"))(0)


def core_source(target: CpuTarget) -> str:
    """The pools, with Python's signal handling."""
    return pools_source(target) + _read("signals")


def pools_source(target: CpuTarget) -> str:
    """The thread pool and the memory pool. What embeds them defines `may_poll`, `fusile_poll` and `create_thread`."""
    return _read("libc", machine_of(target), "memory", "threads", "pieces")


def machine_of(target: CpuTarget) -> str:
    machine = target.triple.partition("-")[0].replace("arm64", "aarch64")
    if machine not in ("x86_64", "aarch64"):
        raise Error(f"fusile runs on x86-64 and 64-bit Arm processors, and this one is {machine}.")
    return machine


def compiled(source: str, target: CpuTarget, level: int) -> bytes:
    """An object file, by way of the disk cache."""
    return cache.fetch(cache.key_of(f"{level} {source}", target), lambda: llvm.to_object(source, target, level))


def sort_object(name: str, target: CpuTarget) -> bytes:
    return compiled(sort_source(SORTS[name]), target, 1)


def sort_source(bits: int) -> str:
    return _read("libc", "sort").replace("BITS", str(bits)).replace("WIDEN", "bitcast" if bits == 64 else "zext")


@functools.cache
def _core() -> llvm.Library:
    if object.__basicsize__ != 16:
        raise Error("fusile does not run on free-threaded or debugging builds of Python.\nFix: use a standard build.")
    threads, target = thread_count(), host.host_target()
    source = core_source(target) + _read("numpy_allocator", "python")
    # Optimising would add 50 ms to the first call, and save a call about 10 ns an operand.
    library = llvm.Library(compiled(source, target, 0), (*_CALLED_BY_PROGRAMS, *_USED_FROM_PYTHON), _numpy_symbols())
    ctypes.c_int64.from_address(library["fusile_retain_limit"]).value = min(1 << 30, host.total_memory() // 8)
    reset_threads = ctypes.PYFUNCTYPE(None, ctypes.c_int64)(library["fusile_reset_threads"])

    def reset() -> None:
        reset_threads(threads)
        ctypes.c_uint64.from_address(library["fusile_main_thread"]).value = threading.main_thread().ident or 0

    reset()
    os.register_at_fork(after_in_child=reset)
    return library


@functools.cache
def _sort(name: str) -> llvm.Library:
    return llvm.Library(sort_object(name, host.host_target()), [name])


def _read(*names: str) -> str:
    return "".join(Path(__file__).with_name(f"{name}.ll").read_text("ascii") for name in names)


def _numpy_symbols() -> dict[str, int]:
    signature = ctypes.PYFUNCTYPE(ctypes.POINTER(ctypes.c_void_p), ctypes.py_object, ctypes.c_char_p)
    table = signature(("PyCapsule_GetPointer", ctypes.pythonapi))(_multiarray_umath._ARRAY_API, None)
    functions = {name: table[place] for name, place in _NUMPY_API.items()}
    return {"numpy_ndarray": id(np.ndarray), "numpy_memmap": id(np.memmap), **functions}

"""Giving back the memory that compiling brought into the process.

Most of it is the code and the symbol tables of MLIR and LLVM. Those pages are their files' own, so they can be unmapped
with no loss: the system maps one again, usually from its cache, when it is next touched.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
import mmap
import os
import re
import struct
import weakref
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

import numpy as np

from fusile.backends.cpu import llvm, runtime

_LARGE_BYTES = 128 << 20
"""About what trimming gives back. Reading so much of a file takes as long as trimming does."""

_PRIVATE_FILE = re.compile(rb"^(\w+)-(\w+) r..p (\w+) \S+ \d+ +(/.*\.so\b.*)\n((?:[A-Z].*\n)+)", re.MULTILINE)
_UNTOUCHED = re.compile(rb"^Anonymous: +0 kB$.*^Swap: +0 kB$", re.MULTILINE | re.DOTALL)
_ELF_HEADER = struct.Struct("<6s34xQ12xH")  # The kind of file, and the place and the number of its sections.
_SECTION = struct.Struct("<4xIQ8xQQ24x")  # Its type, flags, place and size.
_LITTLE_ELF64, _SHT_NOBITS, _SHF_WRITE = b"\x7fELF\x02\x01", 8, 1

_seen_files: weakref.WeakSet[mmap.mmap] = weakref.WeakSet()


class _Mapping(NamedTuple):
    address: int
    offset: int
    size: int


def trim_memory() -> None:
    """Give back to the system the memory that compiling took, and the free blocks of the pool and of `malloc`.

    Call it when everything is compiled, and before the work that needs the memory. Nothing is lost, but the next
    compile takes a little longer, as it maps the compiler's code again.
    """
    runtime.empty_pool()
    llvm.drop_idle_machines()
    if malloc_trim := getattr(_libc(), "malloc_trim", None):  # Only glibc has it.
        malloc_trim(0)
    for library, mappings in _unchanged_mappings().items():
        with contextlib.suppress(OSError, struct.error):
            _unmap_constants(library, mappings)


def trim_before_reading(operands: Iterable[object]) -> None:
    """Trim if a new program is the first to read large mapped files, so that they and the compiler do not add up."""
    unseen = [
        (file, operand.nbytes)
        for operand in operands
        if isinstance(operand, np.ndarray) and (file := _file_of(operand)) is not None and file not in _seen_files
    ]
    if sum(size for _, size in unseen) >= _LARGE_BYTES:
        _seen_files.update(file for file, _ in unseen)
        trim_memory()


def _file_of(owner: object) -> mmap.mmap | None:
    while isinstance(owner, np.ndarray | memoryview):
        owner = owner.base if isinstance(owner, np.ndarray) else owner.obj
    return owner if isinstance(owner, mmap.mmap) else None


def _unchanged_mappings() -> dict[bytes, list[_Mapping]]:
    """By shared library, the mappings in which no page was written, as by a relocation or a debugger."""
    found = defaultdict(list)
    with contextlib.suppress(OSError):  # Only Linux tells.
        for *numbers, path, counts in _PRIVATE_FILE.findall(Path("/proc/self/smaps").read_bytes()):
            if _UNTOUCHED.search(counts):
                start, end, offset = (int(number, 16) for number in numbers)
                found[path].append(_Mapping(start, offset, end - start))
    return found


def _unmap_constants(library: bytes, mappings: list[_Mapping]) -> None:
    libc = _libc()
    # While we hold a handle, no other thread can unload the library and put something else at its addresses.
    if not (handle := libc.dlopen(library, os.RTLD_LAZY | os.RTLD_NOLOAD)):
        return
    try:
        for low, high in _constant_ranges(library):
            for address, offset, size in mappings:
                if (start := max(low, offset)) < (end := min(high, offset + size)):
                    libc.madvise(address + start - offset, end - start, mmap.MADV_DONTNEED)
    finally:
        libc.dlclose(handle)


def _constant_ranges(library: bytes) -> list[tuple[int, int]]:
    """The pages of the file before and after its variables, which another thread could write at any moment.

    A mapping's permissions would not do, since the tool that repairs wheels moves symbol tables to a writable one.
    """
    with open(library, "rb", buffering=0) as file:
        kind, place, count = _ELF_HEADER.unpack(file.read(_ELF_HEADER.size))
        if kind != _LITTLE_ELF64:
            return []
        sections = _SECTION.iter_unpack(os.pread(file.fileno(), count * _SECTION.size, place))
        length = file.seek(0, os.SEEK_END)
    variables = [(at, at + size * (type_ != _SHT_NOBITS)) for type_, flags, at, size in sections if flags & _SHF_WRITE]
    if not variables:  # The table was stripped, so nothing is known.
        return []
    first, last = min(variables)[0] // mmap.PAGESIZE, max(end for _, end in variables) // mmap.PAGESIZE
    return [(0, first * mmap.PAGESIZE), ((last + 1) * mmap.PAGESIZE, length)]


@functools.cache
def _libc() -> ctypes.CDLL:
    libc = ctypes.CDLL(None)
    libc.dlopen.restype, libc.dlclose.argtypes = ctypes.c_void_p, [ctypes.c_void_p]
    libc.madvise.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int
    return libc

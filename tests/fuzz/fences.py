"""Guard pages, so that generated code which strays from a buffer stops the process."""

import ctypes
import mmap
import re
from pathlib import Path

import numpy as np

from fusile.backends.cpu import runtime

_libc = ctypes.CDLL(None)


def fenced(count, dtype, at_end):
    """An array that ends, or starts, at a page that cannot be touched."""
    size = -(-count * dtype.itemsize // mmap.PAGESIZE) * mmap.PAGESIZE
    pages = mmap.mmap(-1, size + 2 * mmap.PAGESIZE, mmap.MAP_PRIVATE)
    address = np.frombuffer(pages, np.uint8).ctypes.data
    for offset in (0, mmap.PAGESIZE + size):
        assert _libc.mprotect(ctypes.c_void_p(address + offset), mmap.PAGESIZE, 0) == 0
    start = mmap.PAGESIZE + (size - count * dtype.itemsize if at_end else 0)
    return np.frombuffer(pages, dtype, count, start)


def fence_the_pool():
    """Take results, temporaries and scratch space from `fences.ll`. Call it before the first program loads."""
    assert not runtime._core.cache_info().currsize, "the runtime has loaded already"
    load = runtime.compiled

    def load_with_fences(source, *rest):
        return load(_with_fences(source) if "define ptr @fusile_acquire" in source else source, *rest)

    runtime.compiled = load_with_fences


def _with_fences(source):
    source, renamed = re.subn(r"(define \w+ @)fusile_(acquire|release)\(", r"\1unused_\2(", source)
    source, lowered = re.subn(r"(%large = icmp sge i64 %bytes,) 32768", r"\1 0", source)  # Small results too.
    assert (renamed, lowered) == (2, 1), "the runtime's allocation has changed"
    lines = Path(__file__).with_suffix(".ll").read_text().splitlines()
    declared = set(re.findall(r"^declare .*?(@\w+)\(", source, re.MULTILINE))
    ours = "\n".join(
        line for line in lines if not (line.startswith("declare") and re.search(r"@\w+", line)[0] in declared)
    )
    return source + ours.replace("PAGE", str(mmap.PAGESIZE)).replace("FLAGS", str(mmap.MAP_PRIVATE | mmap.MAP_ANON))

"""Keeping the first check that fails on the device, so that the host need not wait for each."""

from __future__ import annotations

import struct

from fusile.backends.triton.runtime.plan import Config, Kernel

RECORD = struct.Struct("qq?15x")
"""The detail of the first check that failed, 1 + its number or else 0, and room for a branch's bool."""
TRUTH_OFFSET = 16

SOURCE = """\
import triton
import triton.language as tl


@triton.jit
def note_failure(failed, detail, record, mark):
    is_first = (tl.load(failed) != 0) & (tl.load(record + 1) == 0)
    value = tl.load(detail)
    tl.debug_barrier()
    tl.store(record, value, is_first)
    tl.store(record + 1, mark, is_first)
"""
KERNEL = Kernel("note_failure", ("bool", "int64", "int64"), (2,), ("mark",), 1, None, (Config((), 1, 1),))

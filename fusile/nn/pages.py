"""The pages of weights that are mapped from a file."""

from __future__ import annotations

import mmap
from typing import Any

import numpy as np


def release_pages(array: np.ndarray) -> None:
    """If `array` is mapped read-only from a file, give its pages back. They are read again if it is ever used."""
    source: Any = array
    while isinstance(source, np.ndarray | memoryview):
        source = source.base if isinstance(source, np.ndarray) else source.obj
    if (
        not array.size
        or not isinstance(source, mmap.mmap)
        or (whole := np.frombuffer(source, np.uint8)).flags.writeable
    ):
        return
    start, stop = (bound - whole.ctypes.data for bound in np.lib.array_utils.byte_bounds(array))
    start -= start % mmap.PAGESIZE
    source.madvise(mmap.MADV_DONTNEED, start, stop - start)

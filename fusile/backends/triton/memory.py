"""The memory under device arrays, and keeping our work on it in order with that of other libraries."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Iterator

from fusile.backends.triton.dlpack import Loan
from fusile.backends.triton.runtime.device import Allocation, Device

_DEFAULT_STREAM = 0
_NOTHING = contextlib.nullcontext()


class Memory:
    """What keeps an array's bytes, and those of its views, on a device."""

    __slots__ = ("__weakref__", "device", "is_shared", "owner")

    def __init__(self, device: Device, owner: Allocation | Loan) -> None:
        self.device, self.owner = device, owner
        self.is_shared = type(owner) is Loan
        """Whether another library can reach them."""
        if self.is_shared:
            # The lender would reuse them before our kernels have run. In a cycle, a `__del__` here would be too late.
            weakref.finalize(self, device.hold, owner).atexit = False

    def lend(self) -> None:
        self.is_shared = True
        if isinstance(self.owner, Allocation):
            self.owner.lend()


def in_order(device: Device, is_shared: bool) -> contextlib.AbstractContextManager[None]:
    """Around work on shared memory: it follows what other libraries have queued, and precedes what they will queue.

    That holds for the default stream, which PyTorch and CuPy use unless they are told otherwise.
    """
    return _within_default_stream(device) if is_shared else _NOTHING


@contextlib.contextmanager
def _within_default_stream(device: Device) -> Iterator[None]:
    device.follow(_DEFAULT_STREAM)
    try:
        yield
    finally:
        device.make_wait(_DEFAULT_STREAM)

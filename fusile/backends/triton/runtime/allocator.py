"""A cache of device memory. All our work is on one stream, so a block can be reused as soon as it is dropped."""

from __future__ import annotations

import functools
from ctypes import c_size_t, c_void_p
from heapq import heappop, heappush
from typing import TYPE_CHECKING

from fusile.errors import make_error

if TYPE_CHECKING:
    from fusile.backends.triton.runtime.device import Device

BLOCK_ALIGNMENT = 256
"""Both vendors align what they allocate to this."""
_LENT_BLOCKS = 8
"""How many lent blocks of one size come back before it pays to wait for the whole device."""


def size_class(nbytes: int) -> int:
    """There are four to each power of two, so under a fifth of a large block is wasted."""
    step = max(BLOCK_ALIGNMENT, 1 << nbytes.bit_length() >> 3)
    return max(1, -(-nbytes // step)) * step


class _Bin:
    """The idle blocks of one size.

    The garbage collector may return one anywhere, so that is a single atomic push: no lock, and no call to the driver.
    They are heaps so that a loop gets the same addresses, and so the same graphs, in whatever order it drops them.
    """

    def __init__(self, size: int) -> None:
        self.size = size
        self.ready: list[int] = []
        self.lent: list[int] = []
        self.put_ready, self.put_lent = (functools.partial(heappush, heap) for heap in (self.ready, self.lent))


class Allocation:
    """Device memory, which goes back to the cache when this is collected. Even an empty one has an address."""

    __slots__ = ("__weakref__", "_bin", "_is_lent", "address", "nbytes")

    def __init__(self, home: _Bin, address: int, nbytes: int) -> None:
        self._bin, self._is_lent, self.address, self.nbytes = home, False, address, nbytes

    def lend(self) -> None:
        """Note that another library has it, whose streams may still be using it when it is dropped."""
        self._is_lent = True

    def __del__(self) -> None:
        (self._bin.put_lent if self._is_lent else self._bin.put_ready)(self.address)

    def __reduce__(self) -> str:
        raise TypeError("device memory has one owner, so an Allocation cannot be copied or pickled")


class Allocator:
    def __init__(self, device: Device) -> None:
        self._device, self._driver = device, device.driver
        self._bins: dict[int, _Bin] = {}
        self.reserved_bytes = 0
        """All that the driver has given us, in use or idle."""
        self.epoch = 0
        """Within one, an address always means the same memory."""

    def allocate(self, nbytes: int) -> Allocation:
        size = size_class(nbytes)
        try:
            home = self._bins[size]
            return Allocation(home, heappop(home.ready), nbytes)
        except LookupError:
            pass
        return self._device.exclusively(self._grow, size, nbytes)

    @property
    def idle_bytes(self) -> int:
        return sum(home.size * (len(home.ready) + len(home.lent)) for home in list(self._bins.values()))

    def empty(self) -> None:
        """Give every idle block back to the driver."""
        self._device.exclusively(self._empty)

    def _empty(self) -> None:
        self._device.synchronize()  # What was held for queued work may be the last owner of a block.
        idle = [
            (home, address) for home in list(self._bins.values()) for address in _take(home.ready) + _take(home.lent)
        ]
        self._driver.wait_for_device()
        self.epoch += 1
        for home, address in idle:
            self._driver.free(address)
            self.reserved_bytes -= home.size

    def _grow(self, size: int, nbytes: int) -> Allocation:
        home = self._bin(size)
        if len(home.lent) >= _LENT_BLOCKS:
            address, *others = _take(home.lent)
            self._driver.wait_for_device()
            for other in others:
                home.put_ready(other)
            return Allocation(home, address, nbytes)
        # Other libraries cannot ask us for memory, so the cache does not grow past what it leaves them.
        if (idle := self.idle_bytes) and idle > self._memory()[0]:
            self._empty()
        if found := self._reserve(size, nbytes):
            return found
        self._empty()
        if found := self._reserve(size, nbytes) or self._reserve(max(nbytes, 1), nbytes):
            return found
        free, total = self._memory()
        raise make_error(
            f"The GPU ({self._device.name}) has no room for {in_units(nbytes)}. Of its {in_units(total)}, "
            f"{in_units(free)} are free and fusile's arrays take {in_units(self.reserved_bytes)}.",
            "use smaller arrays, delete those that you no longer need, or empty another library's cache.",
            MemoryError,
        )

    def _reserve(self, size: int, nbytes: int) -> Allocation | None:
        if size >= 2**63:  # ctypes would wrap it.
            return None
        try:
            address = self._driver.get(self._driver.allocate, c_void_p, size)
        except MemoryError:
            return None
        self.reserved_bytes += size
        return Allocation(self._bin(size), address, nbytes)

    def _bin(self, size: int) -> _Bin:
        return self._bins.setdefault(size, _Bin(size))

    def _memory(self) -> tuple[int, int]:
        free, total = c_size_t(), c_size_t()
        self._driver.memory_left(free, total)
        return free.value, total.value


def _take(heap: list[int]) -> list[int]:
    """Empty it, though other threads may push and pop meanwhile."""
    taken = []
    try:
        while True:
            taken.append(heappop(heap))
    except IndexError:
        return taken


def in_units(nbytes: int) -> str:
    power = min((max(nbytes, 1).bit_length() - 1) // 10, 4)
    return f"{nbytes / 1024**power:.1f} {'KMGT'[power - 1]}iB" if power else f"{nbytes} bytes"

"""The state of a simulated GPU. Nothing that is queued runs until something waits for it."""

import bisect
import contextlib
import ctypes
import itertools
from collections import deque
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from fusile.backends.triton.runtime import interpreter
from fusile.backends.triton.runtime.plan import Variant

JUNK = 0xA5
_FIRST_ADDRESS = 0x0100_0000_0000_0100
"""No host has memory here. Like every allocation, it is a multiple of 256 and of nothing larger."""


class Fault(AssertionError):
    """A mistake that a real driver might not report."""


class Status(Exception):
    """A failure that a real driver reports, by its number."""


def require(condition, message):
    if not condition:
        raise Fault(message)


class Launched(NamedTuple):
    variant: Variant
    programs: int
    addresses: tuple
    sizes: tuple


@dataclass(eq=False)
class Block:
    address: int
    data: np.ndarray
    ordinal: int
    is_foreign: bool
    is_live: bool = True


@dataclass(eq=False)
class Stream:
    ordinal: int
    queue: deque = field(default_factory=deque)
    done: int = 0
    captured: list | None = None

    @property
    def end(self):
        return self.done + len(self.queue)

    def push(self, work):
        (self.queue if self.captured is None else self.captured).append(work)

    def run(self, end=None):
        while self.done < (self.end if end is None else end):
            work = self.queue.popleft()
            self.done += 1
            work()


class Machine:
    def __init__(self, architecture, memory, devices, name):
        self.vendor, _, self.architecture = architecture.partition(":")
        self.memory, self.devices, self.name = memory, devices, name
        self.calls = []
        """The symbol of each call so far."""
        self.launches = []
        """Each kernel that has run, as a `Launched`."""
        self.faults = []
        self.failures = {}
        """A status that the next call of each symbol returns, in place of doing anything."""
        self.cost = lambda launched: 1e-3
        """The seconds that a launch takes."""
        self.clock = 0.0
        self.keeps_up = False
        """Whether asking about an event finds that it has happened, as on a device that is faster than its host."""
        self.recycles = False
        """Whether a freed address is given out again. If not, a stale one is always caught."""
        self.objects = {}
        """By handle, the live streams, events, modules, functions and graphs."""
        self._blocks, self._handles = [], itertools.count(0x7000_0000_0000, 16)
        self._default_streams = {}

    # What tests do in the place of another library.

    def foreign_allocation(self, contents, ordinal=0):
        """The address of device memory that has these bytes, or this many bytes of junk."""
        address = self.allocate(contents if isinstance(contents, int) else len(contents), ordinal, True)
        if not isinstance(contents, int):
            self.write(address, contents)
        return address

    def foreign_free(self, address):
        self.free(address, True)

    def foreign_stream(self, ordinal=0):
        return self.add(Stream(ordinal))

    def enqueue(self, stream, work):
        """Call `work` when the stream gets to it."""
        self.stream(stream).push(work)

    def make_wait(self, stream, other):
        """Make `stream` wait for the work that is queued on `other`."""
        other = self.stream(other)
        self.enqueue(stream, lambda end=other.end: other.run(end))

    def finish(self, stream=None):
        """Run what is queued on one stream, or on all."""
        for each in self.streams() if stream is None else [self.stream(stream)]:
            each.run()

    def read(self, address, nbytes):
        """The bytes that are there now, whatever is queued."""
        return self.view(address, nbytes).tobytes()

    def write(self, address, contents):
        self.view(address, len(contents))[:] = np.frombuffer(contents, np.uint8)

    def live(self, kind):
        """How many objects of a class, such as "Module", have not been destroyed."""
        return sum(type(each).__name__ == kind for each in self.objects.values())

    @property
    def used(self):
        return sum(block.data.size for block in self._blocks if block.is_live)

    @contextlib.contextmanager
    def faulting(self, words):
        """Expect a fault whose message has these words."""
        with contextlib.suppress(Exception):
            yield
        found, self.faults[:] = [str(fault) for fault in self.faults], []
        assert any(words in fault for fault in found), f"expected a fault with {words!r}, and found {found}"

    # What the library builds on.

    def add(self, thing):
        handle = next(self._handles)
        self.objects[handle] = thing
        return handle

    def streams(self):
        return [each for each in (*self.objects.values(), *self._default_streams.values()) if isinstance(each, Stream)]

    def stream(self, handle, ordinal=0):
        """Null is the default stream, as is 1 in CUDA, where 2 is a thread's own."""
        if not handle or handle < 3 and self.vendor == "cuda":
            return self._default_streams.setdefault((ordinal, handle == 2), Stream(ordinal))
        require(isinstance(self.objects.get(handle), Stream), f"{handle:#x} is not a live Stream")
        return self.objects[handle]

    def allocate(self, nbytes, ordinal, is_foreign=False):
        if nbytes > self.memory - self.used:
            raise Status(2)
        address = _FIRST_ADDRESS
        if self._blocks:
            address = self._blocks[-1].address + (self._blocks[-1].data.size // 512 + 2) * 512
        for old in self._blocks if self.recycles else ():
            if not old.is_live and old.data.size == nbytes:
                address = old.address
                self._blocks.remove(old)
                break
        padded = np.full(nbytes + 256, JUNK, np.uint8)
        block = Block(address, padded[-padded.ctypes.data % 256 :][:nbytes], ordinal, is_foreign)
        bisect.insort(self._blocks, block, key=lambda block: block.address)
        return address

    def free(self, address, is_foreign=False):
        block = self.block(address, 0)
        require(block.address == address, f"{address:#x} is not the start of an allocation")
        require(block.is_foreign == is_foreign, f"{address:#x} belongs to another library")
        block.is_live, block.data = False, np.broadcast_to(np.uint8(JUNK), block.data.size)

    def block(self, address, nbytes):
        position = bisect.bisect(self._blocks, address or 0, key=lambda block: block.address) - 1
        require(position >= 0, f"{address or 0:#x} is not device memory")
        block = self._blocks[position]
        require(block.is_live, f"{address:#x} is used after it was freed")
        inside = address + nbytes <= block.address + block.data.size
        require(inside, f"{nbytes} bytes at {address:#x} go past the end of their allocation")
        return block

    def view(self, address, nbytes):
        block = self.block(address, nbytes)
        return block.data[address - block.address :][:nbytes]

    def host_view(self, address, nbytes):
        require(0 < (address or 0) < _FIRST_ADDRESS, f"{address or 0:#x} is not host memory")
        return np.frombuffer((ctypes.c_uint8 * nbytes).from_address(address), np.uint8)

    def run(self, source, launched, ordinal):
        buffers = []
        for address in launched.addresses:
            if not address:  # Other libraries' empty arrays are null.
                buffers.append(interpreter.Memory(0, 0, 0))
                continue
            block = self.block(address, 0)
            require(block.ordinal == ordinal, f"{address:#x} is on another device")
            low = block.data.ctypes.data
            buffers.append(interpreter.Memory(low + address - block.address, low, low + block.data.size))
        interpreter.run_kernel(source, launched.variant, launched.programs, buffers, launched.sizes)
        self.launches.append(launched)
        self.clock += self.cost(launched)

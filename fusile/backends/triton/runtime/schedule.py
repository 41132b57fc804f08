"""A plan at one set of sizes: where its buffers lie, and the parameter blocks of its launches."""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

from fusile.backends.triton.runtime.allocator import BLOCK_ALIGNMENT
from fusile.backends.triton.runtime.device import Device, Handle
from fusile.backends.triton.runtime.plan import ALIGNMENT, Array, Check, Launch, Place, Plan, storage_dtype
from fusile.backends.triton.runtime.toolchain import Binary
from fusile.dialects.sizes import evaluate

Command: TypeAlias = Callable[[int], object]
"""Queues some work on the stream that it is given. It is called inside `Device.exclusively`."""
Step: TypeAlias = tuple[Launch | Check, Command | None]
"""A launch with an empty grid has no command."""

RECORD_BYTES = 16
"""A check's detail, then its flag."""


class Function(NamedTuple):
    """A binary that is loaded on a device."""

    binary: Binary
    handle: Handle


def timed(device: Device, command: Command) -> tuple[Handle, Handle]:
    """Queue it between two marks."""
    start = device.mark()
    command(device.stream)
    return start, device.mark()


class Parameters:
    """Integers in 64-bit slots, which the driver reads at each launch. An int32 is the low half, and comes first."""

    def __init__(self, count: int) -> None:
        self.slots = (ctypes.c_uint64 * (count + 1))()
        """The last stays null."""

    def command(self, device: Device, function: Function, programs: int, slots: Sequence[int]) -> Command:
        binary, launch, start = function.binary, device.driver.launch, ctypes.addressof(self.slots)
        slots = [*slots, *[len(self.slots) - 1] * binary.hidden_pointers]
        pointers = (ctypes.c_void_p * len(slots))(*(start + 8 * slot for slot in slots))
        shape = [ctypes.c_uint(n) for n in (programs, 1, 1, binary.threads, 1, 1, binary.shared_bytes)]
        fixed = ctypes.c_void_p(function.handle.value), *shape

        def command(stream: int, keep: object = (self.slots, function)) -> None:
            launch(*fixed, stream, pointers, None)

        return command


class Buffer(NamedTuple):
    """Its element 0 is `origin` bytes from one of a call's bases, and its bytes are [low, high) from there."""

    base: int
    origin: int
    low: int
    high: int


class Schedule:
    """A call's bases are the addresses of its arguments, its results, and a workspace.

    The workspace has the scalars that came from the host, a record for each check, and the temporaries.
    """

    def __init__(self, plan: Plan, symbols: Mapping[str, int], arguments: Sequence[int | bytes]) -> None:
        self.symbols = {name: symbols[name] for name, _ in plan.symbols}
        self.result_bytes = [evaluate(result.bytes, symbols) for result in plan.results]
        self.checks = [step for step in plan.steps if isinstance(step, Check)]
        self.on_host = [number for number, argument in enumerate(arguments) if isinstance(argument, bytes)]
        self.buffers: dict[tuple[str, int], Buffer] = {}
        for number, array in enumerate(plan.arguments):
            self.buffers["argument", number] = Buffer(number, 0, *_span(array, symbols))
        for number, nbytes in enumerate(self.result_bytes):
            self.buffers["result", number] = Buffer(len(arguments) + number, 0, 0, nbytes)

        workspace = len(arguments) + len(plan.results)
        for position, number in enumerate(self.on_host):
            self.buffers["argument", number] = Buffer(workspace, position * ALIGNMENT, 0, ALIGNMENT)
        self.records = len(self.on_host) * ALIGNMENT
        self.workspace_bytes = self.records + len(self.checks) * RECORD_BYTES
        for number, size in enumerate(plan.temporaries):
            start, nbytes = -(-self.workspace_bytes // BLOCK_ALIGNMENT) * BLOCK_ALIGNMENT, evaluate(size, symbols)
            self.buffers["temporary", number] = Buffer(workspace, start, 0, nbytes)
            self.workspace_bytes = start + nbytes
        self.has_workspace = bool(self.workspace_bytes or plan.temporaries)

        places = dict.fromkeys(
            place for step in plan.steps for place in (step.buffers if isinstance(step, Launch) else step[:2])
        )
        self._offsets = []
        for space, number, offset in places:
            buffer = self.buffers[space, number]
            self._offsets.append((buffer.base, buffer.origin + evaluate(offset, symbols)))
        self._offsets.append((workspace, self.records))
        keys: list[Place | str | None] = [*places, None, *self.symbols]
        self.slot = {key: slot for slot, key in enumerate(keys)}
        """Of each place's address, of the address of the records (None), and of each symbol."""
        self.parameters = Parameters(len(keys))
        self.parameters.slots[len(self._offsets) : len(keys)] = list(self.symbols.values())
        self.commands: list[Step] | None = None
        """Set once the plan has run at these sizes."""
        self.count = 0
        """How many of them queue anything."""

    def upload(self, device: Device, arguments: Sequence[Any], bases: Sequence[int]) -> None:
        """Queue one copy of all the scalars from the host."""
        if self.on_host:
            scalars = b"".join([arguments[number].ljust(ALIGNMENT, b"\0") for number in self.on_host])
            device.upload(bases[-1], scalars, len(scalars))

    def bind(self, bases: Sequence[int]) -> None:
        """Make the commands use these addresses."""
        self.parameters.slots[: len(self._offsets)] = [bases[base] + offset for base, offset in self._offsets]

    def record(self, device: Device, check: Check, position: int) -> Command:
        """Copies a check's flag and detail aside, since later steps may reuse their places."""
        slots, copy = self.parameters.slots, device.driver.copy
        failed, detail, records = self.slot[check.failed], self.slot[check.detail], self.slot[None]

        def command(stream: int) -> None:
            record = slots[records] + position * RECORD_BYTES
            copy(record, slots[detail], 8, stream)
            copy(record + 8, slots[failed], 1, stream)

        return command


def _span(array: Array, symbols: Mapping[str, int]) -> tuple[int, int]:
    shape, width = [evaluate(size, symbols) for size in array.shape], storage_dtype(array.dtype).itemsize
    if 0 in shape:
        return 0, 0
    ends = [(size - 1) * evaluate(stride, symbols) * width for size, stride in zip(shape, array.strides)]
    return sum(end for end in ends if end < 0), sum(end for end in ends if end > 0) + width

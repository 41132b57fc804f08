"""A plan at one set of sizes: where its buffers lie, and the parameter blocks of its launches."""

from __future__ import annotations

import ctypes
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from fusile.backends.triton.runtime.allocator import BLOCK_ALIGNMENT
from fusile.backends.triton.runtime.checks import RECORD
from fusile.backends.triton.runtime.device import Device, Handle
from fusile.backends.triton.runtime.plan import ALIGNMENT, Array, Check, Place, Plan, places_of, storage_dtype, walk
from fusile.backends.triton.runtime.stretches import Command, Task, leaves_of, parts_of
from fusile.backends.triton.runtime.toolchain import Binary
from fusile.dialects.sizes import evaluate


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

    The workspace has the scalars that came from the host, the record of the checks, and the temporaries.
    """

    def __init__(self, plan: Plan, symbols: Mapping[str, int], arguments: Sequence[int | bytes]) -> None:
        symbols = {name: symbols[name] for name, _ in plan.symbols}
        self.result_bytes = [evaluate(result.bytes, symbols) for result in plan.results]
        self.parts, steps = parts_of(plan, symbols), list(walk(plan.steps))
        marks = sorted({1 + step.number for step in steps if isinstance(step, Check)})
        self.has_checks = bool(marks)
        self.on_host = [number for number, argument in enumerate(arguments) if isinstance(argument, bytes)]
        self.buffers: dict[tuple[str, int], Buffer] = {}
        for number, array in enumerate(plan.arguments):
            self.buffers["argument", number] = Buffer(number, 0, *_span(array, symbols))
        for number, nbytes in enumerate(self.result_bytes):
            self.buffers["result", number] = Buffer(len(arguments) + number, 0, 0, nbytes)

        workspace = len(arguments) + len(plan.results)
        for position, number in enumerate(self.on_host):
            self.buffers["argument", number] = Buffer(workspace, position * ALIGNMENT, 0, ALIGNMENT)
        self.record = len(self.on_host) * ALIGNMENT
        self._blank = bytes(RECORD.size * self.has_checks)
        self.workspace_bytes = self.record + len(self._blank)
        for number, size in enumerate(plan.temporaries):
            start, nbytes = -(-self.workspace_bytes // BLOCK_ALIGNMENT) * BLOCK_ALIGNMENT, evaluate(size, symbols)
            self.buffers["temporary", number] = Buffer(workspace, start, 0, nbytes)
            self.workspace_bytes = start + nbytes
        self.has_workspace = bool(self.workspace_bytes or plan.temporaries)

        leaves = dict.fromkeys(leaves_of(self.parts))
        tasks = [leaf for leaf in leaves if isinstance(leaf, Task)]
        places = dict.fromkeys(place for x in leaves for place in (places_of(x.step) if isinstance(x, Task) else [x]))
        numbers = list(dict.fromkeys([*marks, *(size for task in tasks for size in task.symbols.values())]))
        self._offsets = []
        for space, number, offset in places:
            buffer = self.buffers[space, number]
            self._offsets.append((buffer.base, buffer.origin + evaluate(offset, symbols)))
        self._offsets.append((workspace, self.record))
        keys: list[Place | int | None] = [*places, None, *numbers]
        self.slot = {key: slot for slot, key in enumerate(keys)}
        """Of each place's address, of the record's (None), of each symbol's value, and of 1 + each check's number."""
        self.parameters = Parameters(len(keys))
        self.parameters.slots[len(self._offsets) : len(keys)] = [*numbers]
        self._bound: Sequence[int] | None = None

    def upload(self, device: Device, arguments: Sequence[Any], bases: Sequence[int]) -> None:
        """Queue one copy of all the scalars from the host, and of a blank record."""
        if self.on_host or self.has_checks:
            start = b"".join([arguments[number].ljust(ALIGNMENT, b"\0") for number in self.on_host]) + self._blank
            device.upload(bases[-1], start, len(start))

    def bind(self, bases: Sequence[int]) -> None:
        """Make the commands use these addresses."""
        if bases is not self._bound:
            self._bound = None  # In case of Ctrl-C.
            self.parameters.slots[: len(self._offsets)] = [bases[base] + offset for base, offset in self._offsets]
            self._bound = bases

    def address(self, place: Place, bases: Sequence[int]) -> int:
        base, offset = self._offsets[self.slot[place]]
        return bases[base] + offset


def _span(array: Array, symbols: Mapping[str, int]) -> tuple[int, int]:
    shape, width = [evaluate(size, symbols) for size in array.shape], storage_dtype(array.dtype).itemsize
    if 0 in shape:
        return 0, 0
    ends = [(size - 1) * evaluate(stride, symbols) * width for size, stride in zip(shape, array.strides)]
    return sum(end for end in ends if end < 0), sum(end for end in ends if end > 0) + width

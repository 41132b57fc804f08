"""A GPU: its memory, and the one stream that all our work on it is ordered on."""

from __future__ import annotations

import ctypes
import functools
import os
import threading
from collections import deque
from collections.abc import Callable
from ctypes import c_float, c_int, c_size_t, c_void_p
from typing import Any, NamedTuple

from fusile.backends.triton.runtime import driver as api
from fusile.backends.triton.runtime.allocator import Allocation, Allocator
from fusile.backends.triton.runtime.architectures import ARCHITECTURES, Architecture
from fusile.backends.triton.runtime.driver import Driver
from fusile.errors import Error, make_error

__all__ = ["Allocation", "Attributes", "Device", "Handle", "list_devices", "open_device"]

_STAGING_BYTES = 1 << 20
_LARGEST_STAGED = _STAGING_BYTES // 16
_SHARED_WITHOUT_ASKING = 48 << 10

_drivers: dict[str, Driver] = {}
_devices: dict[tuple[str, int], Device] = {}
_locks: dict[int, threading.RLock] = {}


class Attributes(NamedTuple):
    name: str
    architecture: str
    """The vendor's name for it, such as `sm_90`, whether or not fusile knows it."""
    memory: int
    """In bytes."""
    processors: int


def list_devices(vendor: str) -> list[Attributes]:
    """The device that each ordinal names. Unlike opening them, this takes none of their memory."""
    driver = _driver(vendor)
    return [_attributes(driver, ordinal) for ordinal in range(driver.get(driver.device_count, c_int))]


def open_device(vendor: str, ordinal: int = 0) -> Device:
    driver = _driver(vendor)
    if (vendor, ordinal) not in _devices:
        with _lock():
            if (vendor, ordinal) not in _devices:
                _devices[vendor, ordinal] = Device(driver, ordinal)
    return _devices[vendor, ordinal]


def _lock() -> threading.RLock:
    """A forked child gets its own, since a thread that it lacks may hold the parent's."""
    return _locks.setdefault(os.getpid(), threading.RLock())


def _driver(vendor: str) -> Driver:
    if vendor not in _drivers:
        with _lock():
            if vendor not in _drivers:
                _drivers[vendor] = Driver(vendor)
    if _drivers[vendor].process != os.getpid():
        raise _forked()
    return _drivers[vendor]


def _forked() -> Error:
    return make_error("A forked process cannot use the GPU once its parent has.", api.SPAWN)


def _attributes(driver: Driver, ordinal: int) -> Attributes:
    handle, name = driver.get(driver.device_at, c_int, ordinal), ctypes.create_string_buffer(256)
    driver.device_name(name, len(name), handle)

    def attribute(number: int) -> int:
        return driver.get(driver.device_attribute, c_int, number, handle)

    if driver.vendor == "cuda":
        architecture = f"sm_{attribute(api.CUDA_MAJOR)}{attribute(api.CUDA_MINOR)}"
    else:
        properties = ctypes.create_string_buffer(api.HIP_PROPERTIES_BYTES)
        driver.device_properties(properties, ordinal)
        # As in gfx942:sramecc+:xnack-. Triton's binaries run with either setting of each feature.
        architecture = properties.raw[api.HIP_ARCHITECTURE_OFFSET :].split(b"\0")[0].decode().split(":")[0]
    memory = driver.get(driver.device_memory, c_size_t, handle)
    return Attributes(
        name.value.decode(errors="replace"), architecture, memory, attribute(api.PROCESSORS[driver.vendor])
    )


def _architecture(vendor: str, attributes: Attributes) -> Architecture:
    """What to compile for. A binary for one sm_8x runs on the later ones, but from sm_90 on Triton's do not."""
    name = f"{vendor}:{attributes.architecture}"
    if name.startswith("cuda:sm_8"):
        name = max(known for known in ARCHITECTURES if known.startswith("cuda:sm_8") and known <= name)
    if name not in ARCHITECTURES:
        known = ", ".join(each.name for each in ARCHITECTURES.values() if each.vendor == vendor)
        cause = f"fusile does not know the architecture of this GPU ({attributes.name}), {attributes.architecture}."
        raise make_error(cause, f"use a GPU that is one of {known}, or target='cpu'.", ValueError)
    return ARCHITECTURES[name]


class Handle:
    """Something of the driver's. Once this is collected, it is destroyed after the work queued by then."""

    def __init__(self, device: Device, value: int, destroy: Callable[[], object]) -> None:
        self.value, self._destroy, self._retire = value, destroy, device._retired.append

    def __del__(self) -> None:
        self._retire(self._destroy)


class Device:
    """Inside `with device:` a thread has it to itself, and may call `driver`. Each method does that for itself."""

    def __init__(self, driver: Driver, ordinal: int) -> None:
        count = driver.get(driver.device_count, c_int)
        if not 0 <= ordinal < count:
            raise driver.no_device(f"There is no {driver.vendor} device {ordinal}: the driver finds {count}.")
        self.driver, self.vendor, self.ordinal = driver, driver.vendor, ordinal
        self.attributes = _attributes(driver, ordinal)
        self.name, self.architecture = self.attributes.name, _architecture(self.vendor, self.attributes)
        self._found: c_void_p | c_int
        if self.vendor == "cuda":
            # Other libraries use the primary context too, so our addresses and streams mean the same to them.
            self._ours = driver.get(driver.primary_context, c_void_p, driver.get(driver.device_at, c_int, ordinal))
            self._get_current, self._set_current, self._found = driver.get_context, driver.set_context, c_void_p()
        else:
            self._ours = ordinal
            self._get_current, self._set_current, self._found = driver.get_device, driver.set_device, c_int()
        self._lock = threading.RLock()
        self._depth = 0
        self._retired: deque[Callable[[], object]] = deque()
        self._fences: deque[tuple[int, list[Callable[[], object]]]] = deque()
        self._spare_events: list[int] = []
        self.allocator = Allocator(self)
        with self:
            self.stream: int = driver.get(driver.create_stream, c_void_p, api.NON_BLOCKING)
            # Other libraries make `stream` wait for theirs, from any thread, which would spoil a capture on it.
            self._capturing: int = driver.get(driver.create_stream, c_void_p, api.NON_BLOCKING)
            self._staging: int = driver.get(driver.allocate_pinned, c_void_p, _STAGING_BYTES, 0)
        self._staged = 0

    def __repr__(self) -> str:
        return f"<{self.vendor} device {self.ordinal}: {self.name}>"

    def __enter__(self) -> Device:
        if self.driver.process != os.getpid():
            raise _forked()
        self._lock.acquire()
        self._depth += 1
        if self._depth == 1:
            try:
                self._found.value = self._ours
                self._get_current(self._found)
                if self._found.value != self._ours:
                    self._set_current(self._ours)
                if self._retired or self._fences:
                    self._collect()
            except BaseException:
                self.__exit__()
                raise
        return self

    def __exit__(self, *error: object) -> None:
        try:
            # The thread's current device is also every other library's.
            if self._depth == 1 and self._found.value != self._ours:
                self._set_current(self._found.value)
        finally:
            self._depth -= 1
            self._lock.release()

    def allocate(self, nbytes: int) -> Allocation:
        return self.allocator.allocate(nbytes)

    def upload(self, address: int, host_address: int | bytes, nbytes: int) -> None:
        """Done with the host memory when it returns. A small one is staged, so as not to wait for the stream."""
        with self:
            if nbytes > _LARGEST_STAGED:
                self.driver.upload(address, host_address, nbytes, self.stream)
                self.synchronize()
            elif nbytes:
                staged = self._stage(nbytes)
                ctypes.memmove(staged, host_address, nbytes)
                self.driver.upload(address, staged, nbytes, self.stream)

    def download(self, host_address: int, address: int, nbytes: int) -> None:
        with self:
            if nbytes:
                self.driver.download(host_address, address, nbytes, self.stream)
                self.synchronize()

    def copy(self, to: int, source: int, nbytes: int) -> None:
        with self:
            if nbytes:
                self.driver.copy(to, source, nbytes, self.stream)

    def synchronize(self) -> None:
        with self:
            self._fence()
            self.driver.wait_for_stream(self.stream)
            self._staged = 0
            self._collect()

    def make_wait(self, foreign_stream: int) -> None:
        """Make another library's stream wait for our work so far."""
        with self:
            event = self._record()
            self.driver.make_stream_wait(foreign_stream, event, 0)
            self._spare_events.append(event)  # A wait is for what the event held when it was queued.

    def hold(self, owner: object) -> None:
        """Keep `owner` alive until the work queued so far has finished. It is safe to call from `__del__`."""
        self._retired.append(lambda: owner)

    def mark(self) -> Handle:
        """An event that notes the time when the stream gets here."""
        with self:
            event = self._own(self.driver.destroy_event, self.driver.get(self.driver.create_event, c_void_p, 0))
            self.driver.record_event(event.value, self.stream)
        return event

    def seconds(self, start: Handle, end: Handle) -> float:
        """Between two marks. It waits for the second."""
        with self:
            self.driver.wait_for_event(end.value)
            return self.driver.get(self.driver.milliseconds, c_float, start.value, end.value) / 1e3

    def time(self, work: Callable[[], object]) -> float:
        """The seconds that the stream takes over what `work` queues."""
        start = self.mark()
        work()
        return self.seconds(start, self.mark())

    def load(self, image: bytes, name: str, shared_bytes: int) -> Handle:
        """The function of that name in a binary."""
        driver = self.driver
        with self:
            # HIP may read the image for as long as the module lives.
            module = self._own(driver.unload_module, driver.get(driver.load_module, c_void_p, image), image)
            function = driver.get(driver.get_function, c_void_p, module.value, name.encode())
            if self.vendor == "cuda" and shared_bytes > _SHARED_WITHOUT_ASKING:
                driver.set_function_attribute(function, api.CUDA_DYNAMIC_SHARED_BYTES, shared_bytes)
        module.value = function
        return module

    def longest_grid(self, threads: int) -> int:
        """HIP counts a grid's threads in 32 bits."""
        return 2**31 - 1 if self.vendor == "cuda" else min(2**31 - 1, (2**32 - 1) // threads)

    def capture(self, work: Callable[[int], object]) -> Handle:
        """A graph of what `work` queues on the stream that it is given. Nothing runs."""
        driver, graph = self.driver, c_void_p()
        with self:
            try:
                # Any stricter mode would forbid what other libraries do meanwhile, such as freeing memory.
                driver.begin_capture(self._capturing, api.RELAXED_CAPTURE)
                try:
                    work(self._capturing)
                finally:
                    driver.end_capture(self._capturing, graph)
                return self._own(driver.destroy_instance, driver.get(driver.instantiate, c_void_p, graph, 0), work)
            finally:
                if graph:
                    driver.destroy_graph(graph)

    def _own(self, destroy: Callable[[int], object], value: int, needs: Any = None) -> Handle:
        return Handle(self, value, functools.partial(_destroy, destroy, value, needs))

    def _stage(self, nbytes: int) -> int:
        """Pinned memory that no queued copy reads."""
        if self._staged + nbytes > _STAGING_BYTES:
            self.synchronize()
        start, self._staged = self._staged, self._staged + -(-nbytes // 64) * 64
        return self._staging + start

    def _record(self) -> int:
        driver, spare = self.driver, self._spare_events
        event = spare.pop() if spare else driver.get(driver.create_event, c_void_p, api.UNTIMED)
        driver.record_event(event, self.stream)
        return event

    def _fence(self) -> None:
        """Note how far the stream must get before what has been retired can go."""
        if count := len(self._retired):
            self._fences.append((self._record(), [self._retired.popleft() for _ in range(count)]))

    def _collect(self) -> None:
        self._fence()
        while self._fences and self.driver.query_event(self._fences[0][0]) != api.NOT_READY:
            event, retired = self._fences.popleft()
            self._spare_events.append(event)
            for release in retired:
                release()


def _destroy(destroy: Callable[[int], object], value: int, needs: object) -> None:
    """`needs` is only here to outlive `value`."""
    destroy(value)

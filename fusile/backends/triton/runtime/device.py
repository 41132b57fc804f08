"""A GPU: its memory, and the one stream that all our work on it is ordered on."""

from __future__ import annotations

import ctypes
import functools
import os
import threading
import weakref
from collections import deque
from collections.abc import Callable
from ctypes import c_float, c_int, c_void_p
from typing import Any, Concatenate, ParamSpec, TypeVar

from fusile.backends.triton.runtime import driver as api
from fusile.backends.triton.runtime.allocator import Allocation, Allocator
from fusile.backends.triton.runtime.attributes import Attributes, architecture_of, attributes_of
from fusile.backends.triton.runtime.driver import Driver
from fusile.backends.triton.runtime.loading import lock
from fusile.errors import Error, make_error

__all__ = ["Allocation", "Attributes", "Device", "Handle", "list_devices", "open_device"]

_STAGING_BYTES = 1 << 20
_LARGEST_STAGED = _STAGING_BYTES // 16

_P = ParamSpec("_P")
_T = TypeVar("_T")

_drivers: dict[str, Driver] = {}
_devices: dict[tuple[str, int], Device] = {}


def list_devices(vendor: str) -> list[Attributes]:
    """The device that each ordinal names. Unlike opening them, this takes none of their memory."""
    driver = _driver(vendor)
    return [attributes_of(driver, ordinal) for ordinal in range(driver.get(driver.device_count, c_int))]


def open_device(vendor: str, ordinal: int = 0) -> Device:
    driver = _driver(vendor)
    if (vendor, ordinal) not in _devices:
        with lock("devices"):
            if (vendor, ordinal) not in _devices:
                _devices[vendor, ordinal] = Device(driver, ordinal)
    return _devices[vendor, ordinal]


def _driver(vendor: str) -> Driver:
    if vendor not in _drivers:
        with lock("devices"):
            if vendor not in _drivers:
                _drivers[vendor] = Driver(vendor)
    if _drivers[vendor].process != os.getpid():
        raise _forked()
    return _drivers[vendor]


def _forked() -> Error:
    return make_error("A forked process cannot use the GPU once its parent has.", api.SPAWN)


def _exclusive(method: Callable[Concatenate[Device, _P], _T]) -> Callable[Concatenate[Device, _P], _T]:
    """The method has the device to itself, as this thread's current one.

    This is no context manager, since Ctrl-C can strike before a Python `__exit__` has done anything.
    """

    @functools.wraps(method)
    def exclusive(device: Device, /, *arguments: _P.args, **options: _P.kwargs) -> _T:
        if device.driver.process != os.getpid():
            raise _forked()
        with device._lock:
            if device._is_entered:
                return method(device, *arguments, **options)
            device._get_current(device._found)
            theirs, ours = device._found.value, device._ours
            try:
                device._is_entered = True
                if theirs != ours:
                    device._set_current(ours)
                if device._retired or device._fences:
                    device._collect()
                return method(device, *arguments, **options)
            finally:
                device._is_entered = False
                if theirs != ours:  # A thread's current device is also every other library's.
                    device._set_current(theirs)

    return exclusive


class Handle:
    """Something of the driver's. Once this is collected, it is destroyed after the work queued by then."""

    def __init__(self, device: Device, value: int, destroy: Callable[[], object]) -> None:
        self.value = value
        weakref.finalize(self, device._retired.append, destroy)


class Device:
    """Any thread may use it. `driver` may be called only inside `exclusively`."""

    def __init__(self, driver: Driver, ordinal: int) -> None:
        count = driver.get(driver.device_count, c_int)
        if not 0 <= ordinal < count:
            raise driver.no_device(f"There is no {driver.vendor} device {ordinal}: the driver finds {count}.")
        self.driver, self.vendor, self.ordinal = driver, driver.vendor, ordinal
        self.attributes = attributes_of(driver, ordinal)
        self.name, self.architecture = self.attributes.name, architecture_of(self.vendor, self.attributes)
        self._found: c_void_p | c_int
        if self.vendor == "cuda":
            # Other libraries use the primary context too, so our addresses and streams mean the same to them.
            self._ours = driver.get(driver.primary_context, c_void_p, driver.get(driver.device_at, c_int, ordinal))
            self._get_current, self._set_current, self._found = driver.get_context, driver.set_context, c_void_p()
        else:
            self._ours = ordinal
            self._get_current, self._set_current, self._found = driver.get_device, driver.set_device, c_int()
        self._lock, self._is_entered = threading.RLock(), False
        self._retired: deque[Callable[[], object]] = deque()
        self._fences: deque[tuple[int, list[Callable[[], object]]]] = deque()
        self._spare_events: list[int] = []
        self.allocator = Allocator(self)
        self.stream = self._create(driver.create_stream, api.NON_BLOCKING)
        # Other libraries make `stream` wait for theirs, from any thread, which would spoil a capture on it.
        self._capturing = self._create(driver.create_stream, api.NON_BLOCKING)
        self._staging, self._staged = self._create(driver.allocate_pinned, _STAGING_BYTES, 0), 0

    def __repr__(self) -> str:
        return f"<{self.vendor} device {self.ordinal}: {self.name}>"

    @_exclusive
    def exclusively(self, work: Callable[..., _T], *arguments: object) -> _T:
        return work(*arguments)

    def allocate(self, nbytes: int) -> Allocation:
        return self.allocator.allocate(nbytes)

    @_exclusive
    def upload(self, address: int, host_address: int | bytes, nbytes: int) -> None:
        """Done with the host memory when it returns. A small one is staged, so as not to wait for the stream."""
        if nbytes > _LARGEST_STAGED:
            self._transfer(self.driver.upload, address, host_address, nbytes)
        elif nbytes:
            staged = self._stage(nbytes)
            ctypes.memmove(staged, host_address, nbytes)
            self.driver.upload(address, staged, nbytes, self.stream)

    @_exclusive
    def download(self, host_address: int, address: int, nbytes: int) -> None:
        if nbytes:
            self._transfer(self.driver.download, host_address, address, nbytes)

    @_exclusive
    def copy(self, to: int, source: int, nbytes: int) -> None:
        if nbytes:
            self.driver.copy(to, source, nbytes, self.stream)

    @_exclusive
    def synchronize(self) -> None:
        self._fence()
        self.driver.wait_for_stream(self.stream)
        self._staged = 0
        self._collect()

    def make_wait(self, foreign_stream: int) -> None:
        """Make another library's stream wait for our work so far."""
        self._order(self.stream, foreign_stream)

    def follow(self, foreign_stream: int) -> None:
        """Make our later work wait for what another library has queued on its stream so far."""
        self._order(foreign_stream, self.stream)

    def hold(self, owner: object) -> None:
        """Keep `owner` alive until the work queued so far has finished. It is safe to call from `__del__`."""
        self._retired.append(lambda: owner)

    @_exclusive
    def mark(self) -> Handle:
        """An event that notes the time when the stream gets here."""
        event = self._own(self.driver.destroy_event, self._create(self.driver.create_event, 0))
        self.driver.record_event(event.value, self.stream)
        return event

    @_exclusive
    def seconds(self, start: Handle, end: Handle) -> float:
        """Between two marks. It waits for the second."""
        self.driver.wait_for_event(end.value)
        return self.driver.get(self.driver.milliseconds, c_float, start.value, end.value) / 1e3

    def time(self, work: Callable[[], object]) -> float:
        """The seconds that the stream takes over what `work` queues."""
        start = self.mark()
        work()
        return self.seconds(start, self.mark())

    @_exclusive
    def load(self, image: bytes, name: str, shared_bytes: int) -> Handle:
        """The function of that name in a binary. Its module is unloaded with it."""
        driver = self.driver
        # HIP may read the image for as long as the module lives.
        handle = self._own(driver.unload_module, self._create(driver.load_module, image), image)
        handle.value = self._create(driver.get_function, handle.value, name.encode())
        if self.vendor == "cuda" and shared_bytes:
            # Asking is needed past 48 KiB, which counts static shared memory too.
            driver.set_function_attribute(handle.value, api.CUDA_DYNAMIC_SHARED_BYTES, shared_bytes)
        return handle

    def longest_grid(self, threads: int) -> int:
        """HIP counts a grid's threads in 32 bits."""
        return 2**31 - 1 if self.vendor == "cuda" else min(2**31 - 1, (2**32 - 1) // threads)

    @_exclusive
    def capture(self, work: Callable[[int], object]) -> Handle:
        """A graph of what `work` queues on the stream that it is given. Nothing runs."""
        driver, graph = self.driver, c_void_p()
        try:
            try:
                # Any stricter mode would forbid what other libraries do meanwhile, such as freeing memory.
                driver.begin_capture(self._capturing, api.RELAXED_CAPTURE)
                work(self._capturing)
            finally:
                driver.end_capture(self._capturing, graph)
            return self._own(driver.destroy_instance, self._create(driver.instantiate, graph, 0), work)
        finally:
            if graph:
                driver.destroy_graph(graph)

    @_exclusive
    def _create(self, call: Callable[..., int], *arguments: object) -> int:
        return self.driver.get(call, c_void_p, *arguments)

    def _own(self, destroy: Callable[[int], object], value: int, needs: Any = None) -> Handle:
        return Handle(self, value, functools.partial(_destroy, destroy, value, needs))

    def _transfer(self, call: Callable[..., int], *arguments: object) -> None:
        try:
            call(*arguments, self.stream)
        finally:  # Even after Ctrl-C, the caller may free the host memory.
            self.synchronize()

    def _stage(self, nbytes: int) -> int:
        """Pinned memory that no queued copy reads."""
        if self._staged + nbytes > _STAGING_BYTES:
            self.synchronize()
        start, self._staged = self._staged, self._staged + -(-nbytes // 64) * 64
        return self._staging + start

    def _record(self, stream: int) -> int:
        event = self._spare_events.pop() if self._spare_events else self._create(self.driver.create_event, api.UNTIMED)
        self.driver.record_event(event, stream)
        return event

    @_exclusive
    def _order(self, first: int, then: int) -> None:
        event = self._record(first)
        self.driver.make_stream_wait(then, event, 0)
        self._spare_events.append(event)  # A wait is for what the event held when the wait was queued.

    def _fence(self) -> None:
        """Note how far the stream must get before what has been retired can go."""
        if count := len(self._retired):
            self._fences.append((self._record(self.stream), [self._retired.popleft() for _ in range(count)]))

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

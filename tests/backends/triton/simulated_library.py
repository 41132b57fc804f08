"""libcuda and libamdhip64 over a `Machine`, as C function pointers. The prototypes follow the vendors' headers."""

import ctypes
import threading
from dataclasses import dataclass

from tests.backends.triton.simulated_machine import Fault, Status, Stream, require

_TYPES = {"p": ctypes.c_void_p, "i": ctypes.c_int, "u": ctypes.c_uint, "z": ctypes.c_size_t, "s": ctypes.c_char_p}
_STATUSES = {
    1: ("INVALID_VALUE", "InvalidValue", "invalid argument"),
    2: ("OUT_OF_MEMORY", "OutOfMemory", "out of memory"),
    3: ("NOT_INITIALIZED", "NotInitialized", "initialization error"),
    100: ("NO_DEVICE", "NoDevice", "no device is detected"),
    101: ("INVALID_DEVICE", "InvalidDevice", "invalid device ordinal"),
    200: ("INVALID_IMAGE", "InvalidImage", "device kernel image is invalid"),
    209: ("NO_BINARY_FOR_GPU", "NoBinaryForGpu", "no kernel image is available for execution on the device"),
    401: ("ILLEGAL_STATE", "IllegalState", "the operation cannot be performed in the present state"),
    500: ("NOT_FOUND", "NotFound", "named symbol not found"),
    600: ("NOT_READY", "NotReady", "device not ready"),
    700: ("ILLEGAL_ADDRESS", "IllegalAddress", "an illegal memory access was encountered"),
    901: ("STREAM_CAPTURE_INVALIDATED", "StreamCaptureInvalidated", "an earlier error spoiled the capture"),
    999: ("UNKNOWN", "Unknown", "unknown error"),
}
_FIRST_CONTEXT = 0x6000_0000_0000

EXPORTS = {}
"""By symbol: a letter for each parameter's type, the method, and whether it needs a context."""


def exports(symbols, parameters="", context=True):
    def register(method):
        EXPORTS.update(dict.fromkeys(symbols.split(), (parameters, method, context)))
        return method

    return register


def put(address, kind, value):
    _TYPES.get(kind, kind).from_address(address).value = value


@dataclass(eq=False)
class Event:
    ordinal: int
    is_timed: bool
    stream: Stream | None = None
    end: int = 0
    times: list | None = None


class Library:
    def __init__(self, machine):
        self.machine, self.is_cuda = machine, machine.vendor == "cuda"
        self.version = 12_080 if self.is_cuda else 60_443_482
        self.lacks = set()
        self.thread = threading.local()
        self._lock, self._functions, self._kept = threading.RLock(), {}, []
        self._is_initialized, self._detail = False, ""

    def __getitem__(self, symbol):
        if symbol not in EXPORTS or symbol in self.lacks or symbol.startswith("cu") != self.is_cuda:
            raise AttributeError(f"undefined symbol: {symbol}")
        if symbol not in self._functions:
            result = ctypes.c_void_p if symbol.startswith("hipGetError") else ctypes.c_int
            prototype = ctypes.CFUNCTYPE(result, *(_TYPES[letter] for letter in EXPORTS[symbol][0]))
            self._functions[symbol] = prototype(lambda *arguments: self._call(symbol, arguments))
        return self._functions[symbol]

    @property
    def current(self):
        """The ordinal that this thread has selected. A new thread has none in CUDA, and 0 in HIP."""
        return getattr(self.thread, "ordinal", None if self.is_cuda else 0)

    def _call(self, symbol, arguments):
        _, method, needs_context = EXPORTS[symbol]
        with self._lock:
            self.machine.calls.append(symbol)
            try:
                if symbol in self.machine.failures:
                    raise Status(self.machine.failures.pop(symbol))
                require(self._is_initialized or "Init" in symbol or "Error" in symbol, "it comes before initialization")
                require(self.current is not None or not needs_context, "there is no current context")
                return method(self, *arguments) or 0
            except Status as status:
                self.thread.last_error = status.args[0]
            except BaseException as error:  # No exception can cross a C function.
                self.machine.faults.append(Fault(f"{symbol}: {error}"))
                self.machine.faults[-1].__cause__ = error
                self.thread.last_error, self._detail = 999, f" ({error})"
            return self.thread.last_error

    def _find(self, kind, handle):
        found = self.machine.stream(handle, self.current) if kind is Stream else self.machine.objects.get(handle)
        require(type(found) is kind, f"{handle or 0:#x} is not a live {kind.__name__}")
        require(found.ordinal == self.current, f"the {kind.__name__} is of another device than the current one")
        return found

    def _idle(self, handle):
        stream = self._find(Stream, handle)
        require(stream.captured is None, "the stream is capturing")
        return stream

    def _outside_capture(self):
        require(all(stream.captured is None for stream in self.machine.streams()), "a stream is capturing")

    def _destroy(self, kind, handle):
        self._find(kind, handle).is_live = False
        del self.machine.objects[handle]

    def _ordinal(self, ordinal):
        if not 0 <= ordinal < self.machine.devices:
            raise Status(101)
        return ordinal

    def _text(self, text):
        self._kept.append(ctypes.create_string_buffer(text.encode()))
        return ctypes.addressof(self._kept[-1])

    # Errors, devices and contexts.

    @exports("hipGetErrorName", "i", False)
    def error_name(self, status):
        cuda, hip, _ = _STATUSES.get(status, _STATUSES[999])
        return self._text(f"CUDA_ERROR_{cuda}" if self.is_cuda else f"hipError{hip}")

    @exports("hipGetErrorString", "i", False)
    def error_string(self, status):
        return self._text(_STATUSES.get(status, _STATUSES[999])[2] + (self._detail if status == 999 else ""))

    @exports("cuGetErrorName", "ip", False)
    def put_error_name(self, status, out):
        put(out, "p", self.error_name(status) if status in _STATUSES else None)
        return int(status not in _STATUSES)

    @exports("cuGetErrorString", "ip", False)
    def put_error_string(self, status, out):
        put(out, "p", self.error_string(status) if status in _STATUSES else None)
        return int(status not in _STATUSES)

    @exports("hipGetLastError", "", False)
    def last_error(self):
        return vars(self.thread).pop("last_error", 0)

    @exports("cuInit hipInit", "u", False)
    def init(self, flags):
        require(flags == 0, "the flags must be 0")
        if not self.machine.devices:
            raise Status(100)
        self._is_initialized = True

    @exports("cuDriverGetVersion hipRuntimeGetVersion", "p", False)
    def get_version(self, out):
        put(out, "i", self.version)

    @exports("cuDeviceGetCount hipGetDeviceCount", "p", False)
    def device_count(self, out):
        put(out, "i", self.machine.devices)

    @exports("cuDeviceGet hipDeviceGet", "pi", False)
    def device_get(self, out, ordinal):
        put(out, "i", self._ordinal(ordinal))

    @exports("cuDeviceGetName hipDeviceGetName", "pii", False)
    def device_name(self, out, length, device):
        name = f"{self.machine.name} {self._ordinal(device)}".encode()[: length - 1] + b"\0"
        ctypes.memmove(out, name, len(name))

    @exports("cuDeviceTotalMem_v2 hipDeviceTotalMem", "pi", False)
    def total_memory(self, out, device):
        put(out, "z", self.machine.memory)

    @exports("cuDeviceGetAttribute hipDeviceGetAttribute", "pii", False)
    def attribute(self, out, attribute, device):
        digits = self.machine.architecture.removeprefix("sm_")
        put(out, "i", ({16: 12, 75: int(digits[:-1]), 76: int(digits[-1])} if self.is_cuda else {63: 12})[attribute])

    @exports("hipGetDevicePropertiesR0600", "pi", False)
    def properties(self, out, ordinal):
        name = f"{self.machine.architecture}:sramecc+:xnack-\0".encode()
        ctypes.memmove(out, (b"\1" * 1160 + name).ljust(1472, b"\1"), 1472)

    @exports("cuDevicePrimaryCtxRetain", "pi", False)
    def retain(self, out, device):
        put(out, "p", _FIRST_CONTEXT + self._ordinal(device))

    @exports("cuCtxGetCurrent", "p", False)
    def get_context(self, out):
        put(out, "p", None if self.current is None else _FIRST_CONTEXT + self.current)

    @exports("cuCtxSetCurrent", "p", False)
    def set_context(self, context):
        self.thread.ordinal = context and self._ordinal(context - _FIRST_CONTEXT)

    @exports("hipGetDevice", "p")
    def get_device(self, out):
        put(out, "i", self.current)

    @exports("hipSetDevice", "i")
    def set_device(self, ordinal):
        self.thread.ordinal = self._ordinal(ordinal)

    @exports("cuCtxSynchronize hipDeviceSynchronize")
    def device_synchronize(self):
        self._outside_capture()
        for stream in self.machine.streams():
            if stream.ordinal == self.current:
                stream.run()

    # Memory. Freeing does not wait for the device, and copies do not take pageable memory early: neither is promised.

    @exports("cuMemAlloc_v2 hipMalloc", "pz")
    def allocate(self, out, nbytes):
        self._outside_capture()
        require(nbytes, "it asks for no bytes")
        put(out, "p", self.machine.allocate(nbytes, self.current))

    @exports("cuMemFree_v2 hipFree", "p")
    def free(self, address):
        self._outside_capture()
        self.machine.free(address)

    @exports("cuMemGetInfo_v2 hipMemGetInfo", "pp")
    def memory_info(self, free, total):
        put(free, "z", self.machine.memory - self.machine.used)
        put(total, "z", self.machine.memory)

    @exports("cuMemHostAlloc hipHostMalloc", "pzu")
    def allocate_host(self, out, nbytes, flags):
        self._kept.append(ctypes.create_string_buffer(nbytes))
        put(out, "p", ctypes.addressof(self._kept[-1]))

    def _copy(self, view_to, to, view_from, source, nbytes, stream):
        def work():
            require(all(block.is_live for block in blocks), "a copy runs after its memory was freed")
            into[:] = out_of

        into, out_of = view_to(to, nbytes), view_from(source, nbytes)
        ends = [(view_to, to), (view_from, source)]
        blocks = [self.machine.block(address, nbytes) for view, address in ends if view == self.machine.view]
        require(abs(to - source) >= nbytes, "the two ranges overlap")
        self._find(Stream, stream).push(work)

    @exports("cuMemcpyHtoDAsync_v2 hipMemcpyHtoDAsync", "ppzp")
    def upload(self, to, source, nbytes, stream):
        self._idle(stream)
        self._copy(self.machine.view, to, self.machine.host_view, source, nbytes, stream)

    @exports("cuMemcpyDtoHAsync_v2 hipMemcpyDtoHAsync", "ppzp")
    def download(self, to, source, nbytes, stream):
        self._idle(stream)
        self._copy(self.machine.host_view, to, self.machine.view, source, nbytes, stream)

    @exports("cuMemcpyDtoDAsync_v2 hipMemcpyDtoDAsync", "ppzp")
    def copy(self, to, source, nbytes, stream):
        self._copy(self.machine.view, to, self.machine.view, source, nbytes, stream)

    # Streams and events.

    @exports("cuStreamCreate hipStreamCreateWithFlags", "pu")
    def create_stream(self, out, flags):
        require(flags == 1, "only non-blocking streams are simulated")
        put(out, "p", self.machine.add(Stream(self.current)))

    @exports("cuStreamSynchronize hipStreamSynchronize", "p")
    def stream_synchronize(self, stream):
        self._idle(stream).run()

    @exports("cuStreamWaitEvent hipStreamWaitEvent", "ppu")
    def stream_wait(self, stream, event, flags):
        require(flags == 0, "the flags must be 0")
        event = self._recorded(event)
        self._idle(stream).push(lambda other=event.stream, end=event.end: other.run(end))

    @exports("cuEventCreate hipEventCreateWithFlags", "pu")
    def create_event(self, out, flags):
        require(flags in (0, 2), "the flags are not simulated")
        put(out, "p", self.machine.add(Event(self.current, is_timed=flags == 0)))

    @exports("cuEventRecord hipEventRecord", "pp")
    def record(self, event, stream):
        event, stream, times = self._find(Event, event), self._idle(stream), []
        stream.push(lambda: times.append(self.machine.clock))
        event.stream, event.end, event.times = stream, stream.end, times

    def _recorded(self, handle):
        event = self._find(Event, handle)
        require(event.stream, "the event was never recorded")
        return event

    @exports("cuEventQuery hipEventQuery", "p")
    def query(self, event):
        if self.machine.keeps_up:
            self.event_synchronize(event)
        if not self._recorded(event).times:
            raise Status(600)

    @exports("cuEventSynchronize hipEventSynchronize", "p")
    def event_synchronize(self, event):
        event = self._recorded(event)
        event.stream.run(event.end)

    @exports("cuEventElapsedTime hipEventElapsedTime", "ppp")
    def elapsed(self, out, start, end):
        start, end = self._recorded(start), self._recorded(end)
        require(start.is_timed and end.is_timed, "an event was made without timing")
        require(start.times and end.times, "an event has not happened yet")
        put(out, ctypes.c_float, (end.times[0] - start.times[0]) * 1e3)

    @exports("cuEventDestroy_v2 hipEventDestroy", "p")
    def destroy_event(self, event):
        self._destroy(Event, event)

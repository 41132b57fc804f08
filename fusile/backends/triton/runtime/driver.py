"""The CUDA driver and the HIP runtime as one set of calls, which raise when they fail."""

from __future__ import annotations

import ctypes
import os
import signal
import subprocess
import sys
from collections.abc import Callable, Iterator
from ctypes import POINTER, c_char_p, c_float, c_int, c_size_t, c_uint, c_ulonglong, c_void_p
from typing import TYPE_CHECKING, Any, NamedTuple

from fusile.errors import Error, make_error


class Call(NamedTuple):
    """The symbol in each vendor's library, if it has one. Each returns a status."""

    cuda: str | None
    rocm: str | None
    parameters: tuple[Any, ...]


# CUDA's device addresses are 64-bit integers and HIP's are pointers, which are passed alike.
_P, _OUT, _INT, _SIZE = c_void_p, POINTER(c_void_p), POINTER(c_int), POINTER(c_size_t)

CALLS = {
    "init": Call("cuInit", "hipInit", (c_uint,)),
    "version": Call("cuDriverGetVersion", "hipRuntimeGetVersion", (_INT,)),
    "device_count": Call("cuDeviceGetCount", "hipGetDeviceCount", (_INT,)),
    "device_at": Call("cuDeviceGet", "hipDeviceGet", (_INT, c_int)),
    "device_name": Call("cuDeviceGetName", "hipDeviceGetName", (c_char_p, c_int, c_int)),
    "device_memory": Call("cuDeviceTotalMem_v2", "hipDeviceTotalMem", (_SIZE, c_int)),
    "device_attribute": Call("cuDeviceGetAttribute", "hipDeviceGetAttribute", (_INT, c_int, c_int)),
    "device_properties": Call(None, "hipGetDevicePropertiesR0600", (_P, c_int)),
    "primary_context": Call("cuDevicePrimaryCtxRetain", None, (_OUT, c_int)),
    "get_context": Call("cuCtxGetCurrent", None, (_OUT,)),
    "set_context": Call("cuCtxSetCurrent", None, (_P,)),
    "get_device": Call(None, "hipGetDevice", (_INT,)),
    "set_device": Call(None, "hipSetDevice", (c_int,)),
    "wait_for_device": Call("cuCtxSynchronize", "hipDeviceSynchronize", ()),
    "allocate": Call("cuMemAlloc_v2", "hipMalloc", (_OUT, c_size_t)),
    "free": Call("cuMemFree_v2", "hipFree", (_P,)),
    "memory_left": Call("cuMemGetInfo_v2", "hipMemGetInfo", (_SIZE, _SIZE)),
    "allocate_pinned": Call("cuMemHostAlloc", "hipHostMalloc", (_OUT, c_size_t, c_uint)),
    "upload": Call("cuMemcpyHtoDAsync_v2", "hipMemcpyHtoDAsync", (_P, _P, c_size_t, _P)),
    "download": Call("cuMemcpyDtoHAsync_v2", "hipMemcpyDtoHAsync", (_P, _P, c_size_t, _P)),
    "copy": Call("cuMemcpyDtoDAsync_v2", "hipMemcpyDtoDAsync", (_P, _P, c_size_t, _P)),
    "create_stream": Call("cuStreamCreate", "hipStreamCreateWithFlags", (_OUT, c_uint)),
    "wait_for_stream": Call("cuStreamSynchronize", "hipStreamSynchronize", (_P,)),
    "make_stream_wait": Call("cuStreamWaitEvent", "hipStreamWaitEvent", (_P, _P, c_uint)),
    "create_event": Call("cuEventCreate", "hipEventCreateWithFlags", (_OUT, c_uint)),
    "record_event": Call("cuEventRecord", "hipEventRecord", (_P, _P)),
    "query_event": Call("cuEventQuery", "hipEventQuery", (_P,)),
    "wait_for_event": Call("cuEventSynchronize", "hipEventSynchronize", (_P,)),
    # Drivers before CUDA 12.8 lack the _v2 of this one, and later ones keep the first.
    "milliseconds": Call("cuEventElapsedTime", "hipEventElapsedTime", (POINTER(c_float), _P, _P)),
    "destroy_event": Call("cuEventDestroy_v2", "hipEventDestroy", (_P,)),
    "load_module": Call("cuModuleLoadData", "hipModuleLoadData", (_OUT, _P)),
    "unload_module": Call("cuModuleUnload", "hipModuleUnload", (_P,)),
    "get_function": Call("cuModuleGetFunction", "hipModuleGetFunction", (_OUT, _P, c_char_p)),
    "set_function_attribute": Call("cuFuncSetAttribute", None, (_P, c_int, c_int)),
    "launch": Call("cuLaunchKernel", "hipModuleLaunchKernel", (_P, *[c_uint] * 7, _P, _P, _P)),
    "begin_capture": Call("cuStreamBeginCapture_v2", "hipStreamBeginCapture", (_P, c_int)),
    "end_capture": Call("cuStreamEndCapture", "hipStreamEndCapture", (_P, _OUT)),
    "instantiate": Call("cuGraphInstantiateWithFlags", "hipGraphInstantiateWithFlags", (_OUT, _P, c_ulonglong)),
    "launch_graph": Call("cuGraphLaunch", "hipGraphLaunch", (_P, _P)),
    "destroy_graph": Call("cuGraphDestroy", "hipGraphDestroy", (_P,)),
    "destroy_instance": Call("cuGraphExecDestroy", "hipGraphExecDestroy", (_P,)),
}

# Both vendors give these the same values.
NON_BLOCKING = 1
UNTIMED = 2
RELAXED_CAPTURE = 2
OUT_OF_MEMORY, NOT_INITIALIZED, NO_DEVICE, INVALID_IMAGE, NO_BINARY, NOT_READY = 2, 3, 100, 200, 209, 600
ILLEGAL_ADDRESS = 700

PROCESSORS = {"cuda": 16, "rocm": 63}
CUDA_MAJOR, CUDA_MINOR = 75, 76
CUDA_DYNAMIC_SHARED_BYTES = 8
HIP_PROPERTIES_BYTES, HIP_ARCHITECTURE_OFFSET = 1472, 1160
"""The size of `hipDeviceProp_tR0600`, and where its `gcnArchName` is. No attribute gives that name."""

SPAWN = "start worker processes with multiprocessing's 'spawn' or 'forkserver' method."


class _Vendor(NamedTuple):
    maker: str
    library: str
    oldest: int
    """The version that Triton's binaries need, as the library counts."""
    software: str
    visible: str


_VENDORS = {
    "cuda": _Vendor(
        "NVIDIA",
        "libcuda.so",
        12_000,
        "NVIDIA's driver, 525 or later (580 for sm_90 and later)",
        "CUDA_VISIBLE_DEVICES",
    ),
    "rocm": _Vendor("AMD", "libamdhip64.so", 60_000_000, "ROCm 6 or later", "HIP_VISIBLE_DEVICES"),
}
_WITHOUT = "With no GPU, use target='cpu' or 'triton-interpreter'."

_REHEARSAL = """
import contextlib, ctypes, os, resource, sys
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
split = sys.argv.index("--")
for path in sys.argv[1:split]:
    with contextlib.suppress(OSError):
        ctypes.CDLL(path).hipInit(0)
        for llvm in sys.argv[split + 1 :]:
            ctypes.CDLL(llvm)
        break
os._exit(0)
"""


def find_library(vendor: str) -> ctypes.CDLL:
    """Never loaded globally, since HIP brings an LLVM of its own."""
    known, reasons = _VENDORS[vendor], []
    paths = list(_library_paths(vendor))
    if vendor == "rocm" and not _loaded("libamdhip64") and (llvms := _loaded("libLLVM")):
        _rehearse(paths, llvms)
    for path in paths:
        try:
            return ctypes.CDLL(path, os.RTLD_LOCAL)
        except OSError as error:
            reasons.append(str(error))
    # A library that is there, but lacks one of its own, says more than those that are not.
    reason = min(reasons, key=lambda reason: known.library in reason and "No such file" in reason)
    where = ", and set ROCM_PATH if it is not in /opt/rocm" if vendor == "rocm" else ""
    cause = f"The {vendor!r} target needs {known.maker}'s GPU driver, which cannot be loaded: {reason}."
    raise make_error(cause, f"install {known.software}{where}. {_WITHOUT}")


def _library_paths(vendor: str) -> Iterator[str]:
    name = _VENDORS[vendor].library
    if vendor == "cuda":
        yield f"{name}.1"
        return
    # PyTorch ships its own HIP runtime, and two runtimes know nothing of each other's memory and streams.
    yield from _loaded(name.removesuffix(".so"))
    names = [f"{name}.7", f"{name}.6", name]
    for folder in filter(None, [os.environ.get("ROCM_PATH")]):
        yield from (os.path.join(folder, "lib", name) for name in names)
    yield from names
    yield from (f"/opt/rocm/lib/{name}" for name in names)


def _rehearse(paths: list[str], llvms: list[str]) -> None:
    """Two shared LLVMs that GCC built share some variables, however they are loaded, and abort the process.

    MLIR has one, and so do some builds of ROCm. A child process finds out whether they clash.
    """
    try:
        command = [sys.executable, "-I", "-S", "-c", _REHEARSAL, *paths, "--", *llvms]
        child = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, timeout=60)
    except (OSError, subprocess.TimeoutExpired):
        return
    if child.returncode in (-signal.SIGABRT, -signal.SIGSEGV):
        said = child.stderr.decode(errors="replace").strip().rpartition("\n")[2] or "a crash"
        raise make_error(
            f"This build of ROCm cannot be loaded beside the LLVM that fusile uses ({said}).",
            "set ROCM_PATH to a ROCm whose libamd_comgr links LLVM statically, as AMD's own packages in /opt/rocm do. "
            "A bundle from `fusile export` runs with this one.",
        )


def _loaded(stem: str) -> list[str]:
    """A wheel may have put a hash after the stem."""
    try:
        with open("/proc/self/maps", "rb") as maps:
            paths = [os.fsdecode(line.rstrip(b"\n").split(maxsplit=5)[-1]) for line in maps]
    except OSError:
        return []
    return [path for path in dict.fromkeys(paths) if os.path.basename(path).startswith(stem)]


class Driver:
    """Has each of `CALLS` as a method. `query_event` returns 0 or `NOT_READY`."""

    def __init__(self, vendor: str) -> None:
        if vendor not in _VENDORS:
            raise make_error(f"fusile has no driver for {vendor!r}.", "use 'cuda' or 'rocm'.", ValueError)
        self.vendor, self._known, self._library = vendor, _VENDORS[vendor], find_library(vendor)
        self.process = os.getpid()
        for name, call in CALLS.items():
            if symbol := getattr(call, vendor):
                function = self._bind(symbol, c_int, *call.parameters)
                function.errcheck = self._checker(symbol)
                setattr(self, name, function)
        self.init(0)
        if (version := self.get(self.version, c_int)) < self._known.oldest:
            raise self._too_old(f"its version is {version}")

    if TYPE_CHECKING:

        def __getattr__(self, name: str) -> Callable[..., int]: ...

    @staticmethod
    def get(call: Callable[..., int], kind: Any, *arguments: object) -> Any:
        """What a call stores through its first parameter."""
        result = kind()
        call(result, *arguments)
        return result.value

    def no_device(self, cause: str) -> Error:
        fix = f"check that the GPU is installed, and that {self._known.visible} does not hide it. {_WITHOUT}"
        return make_error(cause, fix)

    def _bind(self, symbol: str, result: Any, *parameters: Any) -> Any:
        try:
            function = self._library[symbol]
        except AttributeError:
            raise self._too_old(f"it lacks {symbol}") from None
        return ctypes.cast(function, ctypes.CFUNCTYPE(result, *parameters))

    def _too_old(self, reason: str) -> Error:
        return make_error(f"{self._known.maker}'s GPU driver is too old: {reason}.", f"install {self._known.software}.")

    def _checker(self, symbol: str) -> Callable[..., int]:
        # HIP keeps a thread's last failure, and PyTorch would take ours for its own.
        forget = self._bind("hipGetLastError", c_int) if self.vendor == "rocm" else int

        def check(status: int, function: object, arguments: object) -> int:
            if status:
                forget()
                if status != NOT_READY or function is not self.query_event:
                    raise self._failure(symbol, status)
            return status

        return check

    def _failure(self, symbol: str, status: int) -> Error:
        name, text = self._describe("Name", status), self._describe("String", status)
        cause = f"{symbol} failed with {name or f'error {status}'}" + (f": {text}." if text and text != name else ".")
        if status == OUT_OF_MEMORY:
            return make_error(cause, "use smaller arrays, or free some of the GPU's memory.", MemoryError)
        if status == NO_DEVICE:
            return self.no_device(f"There is no {self._known.maker} GPU: {cause}")
        if status == NOT_INITIALIZED:
            return make_error(cause, f"if this process was forked from one that used the GPU, {SPAWN}")
        if symbol == getattr(CALLS["init"], self.vendor):
            return make_error(cause, f"install {self._known.software}, or reboot if it was just updated. {_WITHOUT}")
        if status in (INVALID_IMAGE, NO_BINARY):
            fix = f"update {self._known.maker}'s driver, or install an older Triton."
            return make_error(f"The GPU driver is too old for the code that Triton makes: {cause}", fix)
        if status == ILLEGAL_ADDRESS:
            return make_error(cause, "restart the process, which has lost the GPU. Any earlier kernel may be at fault.")
        return make_error(cause)

    def _describe(self, part: str, status: int) -> str:
        if self.vendor == "rocm":
            text = self._bind(f"hipGetError{part}", c_char_p, c_int)(status)
        else:
            found = c_char_p()
            self._bind(f"cuGetError{part}", c_int, c_int, POINTER(c_char_p))(status, found)
            text = found.value
        return (text or b"").decode(errors="replace")

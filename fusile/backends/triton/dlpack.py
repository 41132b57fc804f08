"""DLPack: lending memory to another library, and borrowing its memory. The structures are those of `dlpack.h`."""

from __future__ import annotations

import ctypes
import sys
from ctypes import POINTER, c_char_p, c_int, c_int32, c_int64, c_uint8, c_uint16, c_uint32, c_uint64, c_void_p
from typing import Any

import numpy as np

from fusile.backends.triton.runtime.plan import storage_dtype
from fusile.dialects.types import BFLOAT16, DTYPES, DType, contiguous_strides
from fusile.errors import make_error

HOST = 1
DEVICE_TYPES = {"cuda": 2, "rocm": 10}

_VENDORS = {**{number: vendor for vendor, number in DEVICE_TYPES.items()}, 13: "cuda"}
"""By device type. The last is CUDA's managed memory."""
_HOST_TYPES = (HOST, 3, 11)
"""The others are each vendor's pinned memory."""
_VERSION = 1, 0
_NUMPY_HAS_VERSIONS = np.lib.NumpyVersion(np.__version__) >= "2.1.0"
_READ_ONLY, _IS_COPIED = 1, 2
_CODES = {dtype: 4 if dtype == BFLOAT16 else {"i": 0, "u": 1, "f": 2, "c": 5, "b": 6}[dtype.kind] for dtype in DTYPES}
_DTYPES = {(code, dtype.itemsize * 8, 1): dtype for dtype, code in _CODES.items()}


class _Tensor(ctypes.Structure):
    _fields_ = [
        ("data", c_void_p),
        ("device_type", c_int32),
        ("device_id", c_int32),
        ("ndim", c_int32),
        ("code", c_uint8),
        ("bits", c_uint8),
        ("lanes", c_uint16),
        ("shape", POINTER(c_int64)),
        ("strides", POINTER(c_int64)),
        ("byte_offset", c_uint64),
    ]


_Deleter = ctypes.PYFUNCTYPE(None, c_void_p)


class _Legacy(ctypes.Structure):
    _fields_ = [("tensor", _Tensor), ("context", c_void_p), ("deleter", _Deleter)]


class _Versioned(ctypes.Structure):
    _fields_ = [
        ("major", c_uint32),
        ("minor", c_uint32),
        ("context", c_void_p),
        ("deleter", _Deleter),
        ("flags", c_uint64),
        ("tensor", _Tensor),
    ]


def _python(name: str, result: Any, *parameters: Any) -> Any:
    """A function of Python's C API. Setting the types on `ctypes.pythonapi`'s own would change it for everyone."""
    return ctypes.PYFUNCTYPE(result, *parameters)((name, ctypes.pythonapi))


_is_capsule = _python("PyCapsule_IsValid", c_int, ctypes.py_object, c_char_p)
_pointer = _python("PyCapsule_GetPointer", c_void_p, ctypes.py_object, c_char_p)
_rename = _python("PyCapsule_SetName", c_int, ctypes.py_object, c_char_p)

_NAMES: dict[Any, bytes] = {_Versioned: b"dltensor_versioned", _Legacy: b"dltensor"}
_USED_NAMES = {kind: b"used_" + name for kind, name in _NAMES.items()}
# A capsule points at its name, and may outlive this module.
_python("Py_IncRef", None, ctypes.py_object)(tuple(_USED_NAMES.values()))


def _opened(capsule: object) -> Any:
    for kind, name in _NAMES.items():
        if _is_capsule(capsule, name):
            return kind.from_address(_pointer(capsule, name))
    raise make_error(f"`__dlpack__` returned {capsule!r}, and not an unused DLPack capsule.", kind=BufferError)


def lend(array: np.ndarray, device: tuple[int, int], max_version: tuple[int, int] | None, is_copy: bool) -> object:
    """A capsule that keeps `array` alive, and says that its addresses are `device`'s. They are never read here.

    It is NumPy's capsule, relabelled. A deleter may be called from any thread, with an exception pending or after
    Python has ended, which NumPy's native one survives and no ctypes callback could.
    """
    is_versioned = _NUMPY_HAS_VERSIONS and max_version is not None and max_version[0] >= _VERSION[0]
    if not is_versioned and not array.flags.writeable:
        cause = "This array is read-only, which DLPack before 1.0, as used here, cannot say."
        raise make_error(cause, "pass copy=True, or return a copy of it from the jitted function.", BufferError)
    plain = array.view(storage_dtype(array.dtype.name))
    capsule = plain.__dlpack__(max_version=_VERSION) if is_versioned else plain.__dlpack__()
    managed = _opened(capsule)
    managed.tensor.device_type, managed.tensor.device_id = device
    managed.tensor.code = _CODES[array.dtype]
    if is_versioned and is_copy:
        managed.flags |= _IS_COPIED
    return capsule


def gpu_of(producer: Any) -> tuple[str, int] | None:
    """The vendor and the ordinal of the GPU that holds another library's array, if one does."""
    device_type, ordinal = _device_of(producer)
    return (_VENDORS[device_type], ordinal) if device_type in _VENDORS else None


def is_on_host(producer: Any) -> bool:
    return _device_of(producer)[0] in _HOST_TYPES


def _device_of(producer: Any) -> tuple[int, int]:
    try:
        device_type, ordinal = producer.__dlpack_device__()
    except (AttributeError, BufferError, RuntimeError, TypeError, ValueError):
        return 0, 0
    return int(device_type), int(ordinal or 0)


def consumer_stream(vendor: str, stream: object) -> int | None:
    """The handle that `__dlpack__(stream=)` means, or None if the consumer wants no waiting.

    In CUDA, 1 and 2 are the handles of the legacy and the per-thread default stream, and 0 is ambiguous. In HIP the
    default stream is 0, and the other two mean nothing.
    """
    default, undefined = (1, (0,)) if vendor == "cuda" else (0, (1, 2))
    if stream is None:
        return default
    if type(stream) is not int or not -1 <= stream < 2**64 or stream in undefined:
        fix = f"pass a stream's handle, None or {default} for the default stream, or -1 for no waiting."
        kind = ValueError if type(stream) is int else TypeError
        raise make_error(f"In DLPack, {stream!r} is not a {vendor} stream.", fix, kind)
    return None if stream == -1 else stream


class Loan:
    """Another library's tensor, which it gets back when this is collected. `stream` waits until it is ready."""

    _managed: Any = None

    def __init__(self, producer: Any, stream: int | None) -> None:
        capsule = _ask(producer, stream)
        managed = _opened(capsule)
        if type(managed) is _Versioned and managed.major != _VERSION[0]:
            cause = f"This tensor comes in DLPack {managed.major}.{managed.minor}, and fusile reads version 1."
            raise make_error(cause, "copy it through NumPy.", BufferError)
        _rename(capsule, _USED_NAMES[type(managed)])
        self._managed, tensor = managed, managed.tensor
        if (tensor.code, tensor.bits, tensor.lanes) not in _DTYPES:
            cause = f"The dtype of this {type(producer).__name__}, {getattr(producer, 'dtype', '?')}, is not supported."
            raise make_error(cause, f"use one of {', '.join(dtype.name for dtype in DTYPES)}.", TypeError)
        self.dtype: DType = _DTYPES[tensor.code, tensor.bits, tensor.lanes]
        self.shape: tuple[int, ...] = tuple(tensor.shape[axis] for axis in range(tensor.ndim))
        steps = tensor.strides[: tensor.ndim] if tensor.strides else contiguous_strides(self.shape)
        self.strides: tuple[Any, ...] = tuple(step * self.dtype.itemsize for step in steps)
        self.address: int = (tensor.data or 0) + tensor.byte_offset
        self.writeable = not managed.flags & _READ_ONLY if type(managed) is _Versioned else _says_writeable(producer)

    def __del__(self, is_ending: Any = sys.is_finalizing, address_of: Any = ctypes.addressof) -> None:
        # At exit the producer, or the driver that it would call, may be gone.
        if self._managed is not None and self._managed.deleter and not is_ending():
            self._managed.deleter(address_of(self._managed))


def _ask(producer: Any, stream: int | None) -> object:
    try:
        try:
            return producer.__dlpack__(stream=stream, max_version=_VERSION)
        except TypeError:
            return producer.__dlpack__(stream=stream)
    except (BufferError, RuntimeError, TypeError, ValueError) as error:
        cause = f"This {type(producer).__name__} cannot be shared by DLPack: {error}"
        raise make_error(cause, "pass one that its library can export, such as a plain copy.", BufferError) from error


def _says_writeable(producer: Any) -> bool:
    """A legacy capsule has no flags, and JAX, whose arrays must never change, gives one. So it takes another sign."""
    try:
        return not producer.__cuda_array_interface__["data"][1]
    except Exception:
        return False

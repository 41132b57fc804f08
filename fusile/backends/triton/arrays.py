"""Arrays in a GPU's memory, and moving them there and back."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, NoReturn

import numpy as np

from fusile.backends import strided
from fusile.backends.triton import dlpack
from fusile.backends.triton.memory import Memory, in_order
from fusile.backends.triton.runtime.device import Device, open_device
from fusile.dialects.types import DType, TensorType
from fusile.errors import Error, make_error

_OPERATORS = "add sub mul matmul truediv floordiv mod divmod pow lshift rshift and or xor".split()
_OTHER_OPERATIONS = "eq ne lt le gt ge neg pos abs invert round getitem setitem iter contains".split()


class Flags(NamedTuple):
    writeable: bool
    c_contiguous: bool


class DeviceArray:
    """An array on a GPU, for jitted functions to take and return. `np.asarray` copies it to the host.

    Get one from `to_device`. The constructor is internal.
    """

    __slots__ = ("__weakref__", "_address", "_dtype", "_memory", "_shape", "_strides", "_writeable")
    __hash__: Any = None

    def __init__(
        self,
        memory: Memory,
        address: int,
        shape: tuple[int, ...],
        dtype: DType,
        strides: tuple[int, ...],
        writeable: bool = True,
    ) -> None:
        self._memory, self._address, self._writeable = memory, address, writeable
        self._shape, self._dtype, self._strides = shape, dtype, strides

    @property
    def shape(self) -> tuple[int, ...]:
        return self._shape

    @property
    def dtype(self) -> DType:
        return self._dtype

    @property
    def strides(self) -> tuple[int, ...]:
        """In bytes."""
        return self._strides

    @property
    def ndim(self) -> int:
        return len(self._shape)

    @property
    def size(self) -> int:
        return math.prod(self._shape)

    @property
    def itemsize(self) -> int:
        return self._dtype.itemsize

    @property
    def nbytes(self) -> int:
        return self.size * self.itemsize

    @property
    def flags(self) -> Flags:
        return Flags(self._writeable, strided.is_c_contiguous(self))

    @property
    def device(self) -> str:
        """As in `cuda:0`."""
        return f"{self._memory.device.vendor}:{self._memory.device.ordinal}"

    def item(self) -> Any:
        """Its one element, as a Python number."""
        if self.size != 1:
            cause = f"An array of {self.size:,} elements cannot be read as one number."
            raise make_error(cause, "reduce it in a jitted function, or copy it with np.asarray.", ValueError)
        return download(self).item()

    def __bool__(self) -> bool:
        return bool(self.item())

    def __float__(self) -> float:
        return float(self.item())

    def __int__(self) -> int:
        return int(self.item())

    def __index__(self) -> int:
        if self._shape or self._dtype.kind not in "iu":
            raise make_error(f"A {self!r} is not an integer.", "copy it with np.asarray first.", TypeError)
        return operator.index(self.item())

    def __format__(self, specification: str) -> str:
        return format(self.item(), specification) if specification else str(self)

    def __len__(self) -> int:
        if not self._shape:
            raise make_error("len() of unsized object", kind=TypeError)
        return self._shape[0]

    def __repr__(self) -> str:
        """It shows no values, since that would wait for the device."""
        return f"DeviceArray({TensorType(self._shape, self._dtype)} on {self.device})"

    def __str__(self) -> str:
        return repr(self) if self._shape else str(download(self))

    def __reduce__(self) -> tuple[Any, ...]:
        return _restore, (to_host(self), self._memory.device.vendor, self._memory.device.ordinal)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        if copy is False:
            raise make_error("An array on a GPU cannot reach the host without a copy.", "drop copy=False.", ValueError)
        return np.asarray(download(self), dtype)

    def __array_ufunc__(self, ufunc: np.ufunc, *operands: Any, **options: Any) -> NoReturn:
        raise _not_on_host(f"np.{ufunc.__name__}")

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        if function not in (np.shape, np.ndim, np.size):
            raise _not_on_host(f"np.{function.__name__}")
        return function(np.broadcast_to(0, self._shape), *args[1:], **kwargs)

    def __getattr__(self, name: str) -> NoReturn:
        if not name.startswith("_") and hasattr(np.ndarray, name):
            raise _not_on_host(f"`.{name}`", AttributeError)
        raise AttributeError(f"'DeviceArray' object has no attribute {name!r}")

    def __dlpack_device__(self) -> tuple[int, int]:
        return dlpack.DEVICE_TYPES[self._memory.device.vendor], self._memory.device.ordinal

    def __dlpack__(
        self,
        *,
        stream: int | None = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> object:
        here, host = self.__dlpack_device__(), (dlpack.HOST, 0)
        there = here if dl_device is None else tuple(dl_device)
        if there == host and copy is not False:
            return dlpack.lend(download(self), host, max_version, is_copy=True)
        if there != here:
            cause = f"An array on {self.device} cannot be shared with the DLPack device {there}."
            raise make_error(cause, "import it on its own device, and move it with the other library.", BufferError)
        device = self._memory.device
        waiting = dlpack.consumer_stream(device.vendor, stream)
        array = _copy(self) if copy or copy is None and type(self) is DeviceScalar else self
        capsule = dlpack.lend(outline(array), here, max_version, is_copy=array is not self)
        array._memory.lend()
        if waiting is not None:
            device.make_wait(waiting)
        return capsule


class DeviceScalar(DeviceArray):
    """Stands for a NumPy scalar. Unlike an array of rank 0 it never changes: `total += x` makes a new one."""

    __slots__ = ()


DEVICE_ARRAYS = (DeviceArray, DeviceScalar)


def _not_on_host(operation: str, kind: type[Exception] = TypeError) -> Error:
    cause = f"{operation} does not work on a DeviceArray, except in a function that is jitted for its GPU."
    return make_error(cause, 'use it under fs.jit(target="cuda") or "rocm", or copy the array with np.asarray.', kind)


def _refuse(name: str) -> Callable[..., NoReturn]:
    def method(*operands: Any) -> NoReturn:
        raise _not_on_host(f"The operation `{name}`")

    return method


for _name in (*_OPERATORS, *(f"r{name}" for name in _OPERATORS), *_OTHER_OPERATIONS):
    setattr(DeviceArray, f"__{_name}__", _refuse(f"__{_name}__"))


def _empty_like(like: Any, device: Device) -> DeviceArray:
    """With the very same strides."""
    low, high = strided.extent(like)
    allocation = device.allocate(high - low)
    return DeviceArray(Memory(device, allocation), allocation.address - low, like.shape, like.dtype, like.strides)


def view(
    base: DeviceArray, shape: tuple[int, ...], dtype: DType, offset: int, strides: tuple[int, ...], writeable: bool
) -> DeviceArray:
    """It starts `offset` bytes from the first element of `base`."""
    return DeviceArray(base._memory, base._address + offset, shape, dtype, strides, writeable and base._writeable)


def scalar(array: Any) -> Any:
    """`array[()]`, for one of rank 0 that nothing else will use, on the host or not."""
    if type(array) is not DeviceArray:
        return array[()]
    return DeviceScalar(array._memory, array._address, (), array.dtype, (), writeable=False)


def outline(array: Any) -> Any:
    """A NumPy array at the same addresses, to ask NumPy about layout. Reading a device's would crash the process."""
    if not isinstance(array, DeviceArray):
        return array
    return strided.at(array._address, array, array._writeable, owner=array).view(_Outline)


def are_apart(arrays: Sequence[Any]) -> bool:
    """A quick proof, for the usual case, that no two share memory: each is in its own allocation of ours."""
    owners = {array._memory.owner for array in arrays if type(array) is DeviceArray}
    return len(owners) == len(arrays) and dlpack.Loan not in map(type, owners)


class _Outline(np.ndarray):
    def __repr__(self) -> str:
        """Debuggers print the variables of a frame."""
        return f"<outline of {TensorType(self.shape, self.dtype)}>"

    __str__ = __repr__


def send(host: np.ndarray, device: Device) -> DeviceArray:
    """A copy with the same strides, so any gaps between the elements go along."""
    low, high = strided.extent(host)
    array = _empty_like(host, device)
    device.upload(array._address + low, host.ctypes.data + low, high - low)
    return array


def upload(host: np.ndarray | np.generic, device: Device) -> DeviceArray:
    """A dense copy in native byte order, with its axes in the same order in memory."""
    array = np.asarray(host)
    if not array.dtype.isnative or not strided.is_dense(array) or min(array.strides, default=0) < 0:
        array = array.astype(array.dtype.newbyteorder("="))
    return scalar(send(array, device)) if isinstance(host, np.generic) else send(array, device)


def receive(host: np.ndarray, array: DeviceArray) -> None:
    """`host[...] = array`. Only the elements of `host` are written, and no gap between them."""
    direct = host if strided.has_strides(host, array.strides) and strided.is_dense(host) else strided.empty_like(array)
    low, high = strided.extent(array)
    with in_order(array._memory.device, array._memory.is_shared):
        array._memory.device.download(direct.ctypes.data + low, array._address + low, high - low)
    if direct is not host:
        host[...] = direct


def download(array: DeviceArray) -> np.ndarray:
    host = np.empty_like(outline(array), subok=False)
    receive(host, array)
    return host


def to_host(value: Any) -> Any:
    """The NumPy array or scalar that a device array stands for. Anything else is returned as it is."""
    if not isinstance(value, DeviceArray):
        return value
    return download(value)[()] if type(value) is DeviceScalar else download(value)


def assign(array: Any, values: np.ndarray) -> None:
    """`array[...] = values`, on the host or not."""
    if not isinstance(array, DeviceArray):
        array[...] = values
        return
    staged, (low, high), device = strided.empty_like(array), strided.extent(array), array._memory.device
    with in_order(device, array._memory.is_shared):
        if not strided.is_dense(array):
            device.download(staged.ctypes.data + low, array._address + low, high - low)
        staged[...] = values
        device.upload(array._address + low, staged.ctypes.data + low, high - low)


def borrow(producer: Any, device: Device) -> DeviceArray:
    """Another library's array on `device`, with no copy."""
    loan = dlpack.Loan(producer, device.stream)
    if 0 in loan.shape:
        return upload(np.empty(loan.shape, loan.dtype), device)  # It may have no address.
    if loan.address % loan.dtype.itemsize:
        cause = f"The elements of this {type(producer).__name__} are not aligned, so a GPU cannot load them."
        raise make_error(cause, "pass a copy of it.", ValueError)
    return DeviceArray(Memory(device, loan), loan.address, loan.shape, loan.dtype, loan.strides, loan.writeable)


def _copy(array: DeviceArray) -> DeviceArray:
    device = array._memory.device
    if not strided.is_dense(array):
        return upload(download(array), device)
    low, copy = strided.extent(array)[0], _empty_like(array, device)
    with in_order(device, array._memory.is_shared):
        device.copy(copy._address + low, array._address + low, array.nbytes)
    return copy


def _restore(host: np.ndarray | np.generic, vendor: str, ordinal: int) -> DeviceArray:
    return upload(host, open_device(vendor, ordinal))

"""Moving a program's data to a GPU, and lending it back to plain Python for the length of a call."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from fusile.backends import strided
from fusile.backends.operands import PLAIN_ARRAYS
from fusile.backends.triton import arrays, dlpack
from fusile.backends.triton.arrays import DeviceArray, DeviceScalar
from fusile.backends.triton.runtime.device import Device, open_device
from fusile.dialects.types import DTYPES
from fusile.errors import TraceError
from fusile.frontend import reach
from fusile.frontend.spec import SUPPORTED_DTYPES
from fusile.frontend.trace import active, fail

VENDORS = tuple(dlpack.DEVICE_TYPES)

_BYTE = np.dtype(np.uint8)


def vendor_of(target: str) -> str | None:
    """Of a target that runs on a GPU."""
    vendor = target.partition(":")[0]
    return vendor if vendor in VENDORS else None


def to_device(x: Any, target: str | None = None) -> Any:
    """`x` on a GPU: a `DeviceArray` for an array, or a copy of a pytree with one in place of each array.

    `target` is "cuda" or "rocm", and by default whichever has a device. An array on the host is copied. One that
    PyTorch, CuPy or JAX has on a GPU is shared, by DLPack. Python's numbers, and anything else, are kept as they are.
    """
    if active():
        raise fail("A jitted function cannot call to_device.", "call it outside, and pass the result in.")
    if target is not None and target not in VENDORS:
        raise fail(f"to_device cannot move arrays to {target!r}.", 'use the target "cuda" or "rocm".', ValueError)
    default = functools.cache(lambda: open_device(target) if target else _any_device())

    def move(array: Any) -> DeviceArray:
        if gpu := dlpack.gpu_of(array):
            if target not in (None, gpu[0]):
                cause = f"This {type(array).__name__} is on a {gpu[0]} GPU, and not on a {target} one."
                raise fail(cause, "copy it to the host first.", ValueError)
            return array if isinstance(array, DeviceArray) else arrays.borrow(array, open_device(*gpu))
        return arrays.upload(_on_host(array), default())

    return reach.mapped(x, _is_array, move)


def _any_device() -> Device:
    reasons = []
    for vendor in VENDORS:
        try:
            return open_device(vendor)
        except TraceError as error:
            reasons.append(f"\n{vendor}: {error.cause}" + f" To use it, {error.fix}" * bool(error.fix))
    raise fail(f"There is no GPU to move arrays to.{''.join(reasons)}", 'keep NumPy arrays, and the target "cpu".')


def _is_array(value: Any) -> bool:
    if isinstance(value, np.generic):
        return value.dtype in DTYPES
    return hasattr(type(value), "__dlpack__") or hasattr(type(value), "__array__")


def _on_host(array: Any) -> np.ndarray | np.generic:
    if type(array) in PLAIN_ARRAYS or isinstance(array, np.generic):
        if not _is_supported(array):
            raise fail(f"The dtype {array.dtype} is not supported.", f"use one of {SUPPORTED_DTYPES}.", TypeError)
        return array
    if isinstance(array, np.ndarray) or not dlpack.is_on_host(array):
        cause = f"A {type(array).__name__} is not a plain array, on the host or on a CUDA or ROCm GPU."
        raise fail(cause, "convert it with np.asarray, or with .filled() if it is masked.", TypeError)
    loan = dlpack.Loan(array, stream=None)
    return np.empty(loan.shape, loan.dtype) if 0 in loan.shape else strided.at(loan.address, loan, False, loan)


def _is_supported(array: np.ndarray | np.generic) -> bool:
    return (array.dtype if array.dtype.isnative else array.dtype.newbyteorder("=")) in DTYPES


def call_on_host(function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Call plain Python, with the effects that the compiled function has on device arrays, and its kind of results."""
    call = {"function": function, "args": args, "kwargs": dict(kwargs)}
    with on_host(call):
        call["result"] = function(*call["args"], **call["kwargs"])  # type: ignore[misc,arg-type]
    return call["result"]


@contextlib.contextmanager
def on_host(roots: dict[str, Any]) -> Iterator[None]:
    """In this block, a NumPy array takes the place of each device array that `roots` can reach.

    Afterwards, what was written to those is on the device, and so is each new array that `roots` can then reach.
    """
    found = _reachable(roots)
    remote = [value for value in found if isinstance(value, DeviceArray)]
    if not remote:
        yield
        return
    mirrors = _mirrors([array for array in remote if array.size])
    mirror_of = {id(array): mirror for mirror in mirrors for array in mirror.arrays}
    old = {id(_root(value)) for value in found}

    def there(value: Any) -> Any:
        if not isinstance(value, DeviceArray):
            return value
        return mirror_of[id(value)].twin(value) if value.size else arrays.download(value)

    def back(value: Any) -> Any:
        if type(value) in PLAIN_ARRAYS:
            for mirror in mirrors:
                if (view := mirror.original(value)) is not None:
                    return view
        elif not isinstance(value, np.generic):
            return value
        is_new = id(_root(value)) not in old and _is_supported(value)
        return arrays.upload(value, remote[0]._memory.device) if is_new else value

    try:
        with _replaced(roots, there, back):
            yield
    finally:
        for mirror in mirrors:
            mirror.write_back()


def on_device(roots: dict[str, Any], device: Device) -> contextlib.AbstractContextManager[None]:
    """In this block, a copy on `device` takes the place of each NumPy array that `roots` can reach."""

    def there(value: Any) -> Any:
        if type(value) not in PLAIN_ARRAYS or not _is_supported(value):
            return value
        is_direct = value.dtype.isnative and not any(stride % value.itemsize for stride in value.strides)
        sent = arrays.send(value, device) if is_direct else arrays.upload(value, device)
        return arrays.view(sent, sent.shape, sent.dtype, 0, sent.strides, value.flags.writeable)

    return _replaced(roots, there, lambda value: value)


def _reachable(roots: dict[str, Any]) -> list[Any]:
    return list({id(value): value for _, value in reach.walk({"": roots}, through_code=True)}.values())


def _root(value: Any) -> Any:
    while isinstance(value, np.ndarray) and value.base is not None:
        value = value.base
    return value


@contextlib.contextmanager
def _replaced(roots: dict[str, Any], there: Callable[[Any], Any], back: Callable[[Any], Any]) -> Iterator[None]:
    """Convert in place all that `roots` can reach. Afterwards undo that, and convert what is new by `back`."""
    made: dict[int, tuple[Any, Any]] = {}
    holders = _reachable(roots)
    try:
        _convert(holders, there, made)
        yield
    finally:
        # What the block has unlinked may still be the caller's.
        holders += _reachable(roots)
        _convert(holders, back, {id(new): (new, old) for old, new in made.values() if new is not old})


def _convert(holders: list[Any], convert: Callable[[Any], Any], made: dict[int, tuple[Any, Any]]) -> None:
    """`made` has, by id, each value that has been met and what it became."""
    visit = functools.partial(_converted, convert, made)
    changes = [
        (holder, key, visit(part))
        for holder in holders
        if not isinstance(holder, tuple)
        for key, part in reach.contents(holder).items()
        if visit(part) is not part
    ]
    for change in changes:
        reach.put(*change)


def _converted(convert: Callable[[Any], Any], made: dict[int, tuple[Any, Any]], value: Any) -> Any:
    if id(value) not in made:
        visit = functools.partial(_converted, convert, made)
        made[id(value)] = value, reach.retupled(value, visit) if isinstance(value, tuple) else convert(value)
    return made[id(value)][1]


class _Mirror:
    """A host copy of the bytes under some device arrays. Arrays that overlap there do so here."""

    def __init__(self, members: list[DeviceArray], start: int, end: int) -> None:
        self.arrays, self._start = members, start
        self._bytes = arrays.view(members[0], (end - start,), _BYTE, start - members[0]._address, (1,), True)
        self._before = arrays.download(self._bytes)
        self._host = self._before.copy()

    def twin(self, array: DeviceArray) -> Any:
        twin = np.ndarray(array.shape, array.dtype, self._host, array._address - self._start, array.strides)
        twin.flags.writeable = array.flags.writeable
        return twin[()] if type(array) is DeviceScalar else twin

    def original(self, view: np.ndarray) -> DeviceArray | None:
        """The device array that a view of this copy stands for. None if it is no such view."""
        address = view.ctypes.data - self._host.ctypes.data + self._start
        for array in self.arrays:
            start, end = _span(array)
            if start <= address < end:
                layout = view.shape, view.dtype, view.strides
                return DeviceArray(array._memory, address, *layout, view.flags.writeable)
        return None

    def write_back(self) -> None:
        if not np.array_equal(self._host, self._before):
            arrays.assign(self._bytes, self._host)


def _span(array: DeviceArray) -> tuple[int, int]:
    low, high = strided.extent(array)
    return array._address + low, array._address + high


def _mirrors(remote: list[DeviceArray]) -> list[_Mirror]:
    groups: list[tuple[list[DeviceArray], int, int]] = []
    for array in sorted(remote, key=_span):
        start, end = _span(array)
        if groups and start < groups[-1][2]:
            members, start, furthest = groups.pop()
            groups.append(([*members, array], start, max(end, furthest)))
        else:
            groups.append(([array], start, end))
    return [_Mirror(*group) for group in groups]

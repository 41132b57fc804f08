"""Calling an export from Python. Nothing is traced or compiled."""

from __future__ import annotations

import builtins
import contextlib
import ctypes
import math
import os
import platform
import struct
import tempfile
import threading
import weakref
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from fusile.backends.cpu import llvm
from fusile.backends.operands import out_of_memory
from fusile.dialects import sizes
from fusile.dialects.types import MOST_BYTES
from fusile.errors import Error, Place, make_error
from fusile.frontend.inputs import overlapping_pair
from fusile.frontend.trace import active
from fusile.tools.exporting import manifest, structure
from fusile.tools.exporting.binding import Binder, Input
from fusile.tools.exporting.interface import Role, Symbols

_POOLED_BYTES = 1 << 15
_word_at, _DATA_FIELD = ctypes.c_size_t.from_address, object.__basicsize__
"""NumPy's ABI has an array's address as its first field. Reading that takes a tenth of the time of `array.ctypes`."""
_UNREAD = np.empty(0)

_loaded: dict[str, Callable[[str], int]] = {}
"""By its digest, the symbols of each file of code. It stays loaded, as its threads may be at work."""
_lock = threading.Lock()


def load_export(folder: str | os.PathLike[str]) -> Exported:
    """The function that `Program.export` or `fusile export` wrote to `folder`. It is code: load only what you trust."""
    if not isinstance(folder, str | os.PathLike):
        raise make_error(f"A {type(folder).__name__} is not a path.", "pass the folder of an export.", TypeError)
    function, files = manifest.read(Path(folder).expanduser())
    if function["machine"] != platform.machine():
        cause = f"{folder} was exported for {function['machine']}, and this machine is {platform.machine()}."
        raise make_error(cause, "export it for this machine.")
    return Exported(function, _load(function["name"], files))


class _Block:
    """The owner of an array's memory."""

    __array_interface__: dict[str, Any]


class Exported:
    """An exported function. Get one from `load_export`. The constructor is internal."""

    def __init__(self, function: dict[str, Any], address: Callable[[str], int]) -> None:
        self.__name__: str = function["name"]
        self._parameters = [manifest.decode_parameter(entry) for entry in function["parameters"]]
        self._inputs = [p for p in self._parameters if p.role not in (Role.OUTPUT, Role.SIZE)]
        outputs = [p.type for p in self._parameters if p.role is Role.OUTPUT]
        self._outputs = [([(size, sizes.name_of(size)) for size in shape], dtype) for shape, dtype in outputs]
        self._sizes = [p.path for p in self._parameters if p.role is Role.SIZE]
        self._takers = list(map(Input, self._inputs))
        self._donated = [n for n, p in enumerate(self._inputs) if p.is_written and p.is_donated]
        self._updated = [n for n, p in enumerate(self._inputs) if p.is_written and not p.is_donated]
        self._symbols, self._failures = function["symbols"], function["failures"]
        lengths = [size for shape, _ in outputs for size in shape if not isinstance(size, int)]
        self._computes_shapes = any(sizes.name_of(size) not in self._sizes for size in lengths)
        self._pack = struct.Struct(f"{len(self._parameters)}P").pack
        self._binder, self._build = Binder(function), structure.decode(function["result"])
        names, pointer, status = Symbols(self.__name__), ctypes.c_void_p, ctypes.c_int
        self._call = ctypes.CFUNCTYPE(status, pointer)(address(names.packed))
        self._find_symbols = ctypes.CFUNCTYPE(status, pointer, pointer)(address(names.sizes))
        self._message = ctypes.CFUNCTYPE(ctypes.c_char_p, status)(address(names.message))
        self._failure = ctypes.CFUNCTYPE(status)(address(names.failure))
        self._acquire = ctypes.CFUNCTYPE(pointer, ctypes.c_int64)(address(names.acquire))
        self._release = ctypes.CFUNCTYPE(None, pointer)(address(names.release))

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if active():
            raise make_error("An export cannot be traced.", "call it outside jitted functions.", TypeError)
        passed = self._binder.parts(args, kwargs)
        known: dict[str, int] = {}
        buffers = [taker.as_buffer(passed[taker.path], known) for taker in self._takers]
        if self._donated:
            self._spare_shared(buffers)
        values = [np.array(known[name], np.int64) for name in self._sizes]
        if self._computes_shapes:
            symbols = (ctypes.c_int64 * len(self._symbols))()
            self._check(self._find_symbols(self._table(buffers + [_UNREAD] * len(self._outputs) + values), symbols))
            known = dict(zip(self._symbols, symbols))
        for shape, dtype in self._outputs:
            lengths = [known[name] if name else sizes.evaluate(size, known) for size, name in shape]
            buffers.append(self._new_array(lengths, dtype))
        self._check(self._call(self._table(buffers + values)))
        for number in self._updated:
            if buffers[number] is not (array := passed[self._inputs[number].path]):
                array[...] = buffers[number]
                buffers[number] = array
        return self._build(structure.Called(buffers, passed))

    def __repr__(self) -> str:
        return f"<exported {self.__name__}({', '.join(f'{p.path}: {p.type}' for p in self._inputs)})>"

    def _table(self, arrays: list[np.ndarray]) -> bytes:
        return self._pack(*[_word_at(id(array) + _DATA_FIELD).value for array in arrays])

    def _new_array(self, shape: list[int], dtype: np.dtype) -> np.ndarray:
        """A large one comes from the export's pool, as the JIT's would, since fresh pages cost a fault each."""
        count = math.prod(shape) * dtype.itemsize
        if count < _POOLED_BYTES:
            return np.empty(shape, dtype)
        if count > MOST_BYTES or not (start := self._acquire(count)):
            raise out_of_memory()
        block = _Block()
        weakref.finalize(block, self._release, start).atexit = False
        block.__array_interface__ = {"version": 3, "data": (start, False), "shape": (count,), "typestr": "|u1"}
        return np.asarray(block).view(dtype).reshape(shape)

    def _spare_shared(self, buffers: list[np.ndarray]) -> None:
        """As under the JIT, a donated array that shares memory with another is copied, and not refused."""
        donated = self._donated
        others = [buffer for buffer, p in zip(buffers, self._inputs) if not (p.is_written and p.is_donated)]
        if overlapping_pair([*(buffers[number] for number in donated), *others], len(donated)):
            for number in donated:
                buffers[number] = buffers[number].copy()

    def _check(self, status: int) -> None:
        if not status:
            return
        message = self._message(status).decode(errors="replace")
        if (number := self._failure()) < 0:  # There was no memory even for its record.
            raise Error(message)
        failure = self._failures[number]
        kind = getattr(builtins, failure["kind"] or "", None) or getattr(np.linalg, failure["kind"] or "", None)
        place = Place(*failure["place"]) if failure["place"] else None
        raise make_error(message.removeprefix(failure["prefix"]), failure["fix"], kind, place)


def _load(name: str, files: Mapping[str, bytes]) -> Callable[[str], int]:
    key = manifest.digest(next(iter(files.values())))
    with _lock:
        if key not in _loaded:
            _loaded[key] = _linked(name, files, key)
        return _loaded[key]


def _linked(name: str, files: Mapping[str, bytes], key: str) -> Callable[[str], int]:
    """The system's loader knows a library by its path, and maps the file. A copy is safe from a later export."""
    cause = "it has no shared library"
    if (code := files.get(manifest.library_file(name))) is not None:
        try:
            with tempfile.NamedTemporaryFile(prefix=f"fusile-{key}-", suffix=".so") as copy:
                copy.write(code)
                copy.flush()
                library = ctypes.CDLL(copy.name)
            return lambda symbol: ctypes.cast(library[symbol], ctypes.c_void_p).value or 0
        except OSError as error:  # The folder for temporary files may forbid code.
            cause = str(error)
    if (code := files.get(manifest.object_file(name))) is not None:
        with contextlib.suppress(RuntimeError):
            return llvm.Library(code, vars(Symbols(name)).values()).__getitem__
    raise make_error(f"The export {name} cannot be loaded: {cause}.", "export it again on this machine.")

"""Making a program callable from Python: the tables that drive `runtime/python.ll`."""

from __future__ import annotations

import ctypes
import functools
import math
import struct
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

import numpy as np
from mlir import ir

from fusile.backends.cpu import llvm, runtime
from fusile.backends.cpu.footprint import Footprint, require_room
from fusile.backends.operands import INT64_MAX, Launch, convert, out_of_memory, symbol_values, wrong_operands
from fusile.dialects import counters, reading, sizes
from fusile.dialects.context import DEFINITIONS
from fusile.dialects.sizes import Size
from fusile.dialects.types import BOOL, FLOAT32, FLOAT64, DType, Shape, TensorType, is_inexact
from fusile.errors import CheckFailed

_WRITEABLE = 0x400  # NumPy's flag.
_TINY_OPS, _TINY_ELEMENTS = 64, 16384
_MOST_LAUNCHES = 1 << 20


@dataclass(frozen=True)
class Signature:
    """What a call of a program looks like from outside."""

    arguments: Sequence[TensorType]
    strides: Sequence[Shape]
    written: frozenset[int]
    """The positions of the arguments that receive a result."""
    results: Sequence[TensorType]
    """Those that are new arrays."""
    symbols: Sequence[str]
    is_tiny: bool
    """Whether it surely ends too soon for another thread to gain from the GIL."""

    @classmethod
    def of(cls, module: ir.Module) -> Signature:
        """Read it from a module in the array dialect."""
        main, symbols = reading.functions(module)["main"], counters.given(reading.symbols(module))
        writes = main.writes()
        return cls(
            [reading.type_of(argument) for argument in main.arguments],
            main.strides(),
            frozenset(writes.values()),
            [reading.type_of(result) for number, result in enumerate(main.results) if number not in writes],
            symbols,
            not symbols and _is_tiny(main),
        )


class Launcher:
    """A program's object code, loaded. It stays loaded for as long as this object or its `launch` lives."""

    def __init__(self, code: llvm.Code, signature: Signature, footprint: Footprint | None = None) -> None:
        self._library = runtime.link(code, ["main"])
        self._signature = signature
        self._rows, layout = _describe_operands(signature)
        self._footprint_place = len(layout)
        evaluate = _size_evaluator(signature, layout, footprint or Footprint())
        self._sizes = evaluate if signature.symbols else evaluate()
        self.launch = self._builtin(log=0)

    def profile(self, *operands: Any) -> list[float]:
        """Run once, and return the seconds that each launch of a kernel took, in order, up to the last that ran.

        One in a loop has the sum of its turns.
        """
        log = np.zeros(2 + _MOST_LAUNCHES, np.int64)
        log[:2] = _MOST_LAUNCHES, 0
        if self._builtin(log.ctypes.data)(*operands) is None:
            raise wrong_operands(self._signature.arguments, self._signature.symbols)
        return (log[2 : 2 + log[1]] / 1e9).tolist()

    def _builtin(self, log: int) -> Launch:
        signature = self._signature
        counts = len(signature.arguments), len(signature.results), len(signature.symbols)
        helpers = _raise, _convert, _allocator(), require_room
        header = self._library["main"], *counts, id(self._sizes), signature.is_tiny, log, *map(id, helpers)
        # The table refers to the rest by address, so the function has to own them.
        owned = _pack([*header, self._footprint_place, *self._rows]), self._library, self._sizes, signature, helpers
        new = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.py_object, ctypes.c_void_p)
        return new(("PyCFunction_NewEx", ctypes.pythonapi))(runtime.address("fusile_method"), owned, None)


def _is_tiny(main: reading.Function) -> bool:
    if len(main.body) > _TINY_OPS or any(operation.operation.name not in DEFINITIONS for operation in main.body):
        return False
    elements = sum(reading.type_of(result).size for result in main.results)
    for operation in main.body:
        combine = math.prod if operation.operation.name == "fusile.contract" else sum
        elements += combine(reading.type_of(operand).size for operand in operation.operands)
    return elements <= _TINY_ELEMENTS


def _describe_operands(signature: Signature) -> tuple[list[int], list[Size]]:
    """Each operand's `%Operand`, end to end, and the list of sizes that those point into."""
    rows: list[int] = []
    layout: list[Size] = [sizes.symbol(name) for name in signature.symbols]
    for number, ((shape, dtype), strides) in enumerate(zip(signature.arguments, signature.strides)):
        written = number in signature.written
        scalar_type = 0 if shape or written else id(dtype.type)
        rows += id(dtype), len(shape), len(layout), _WRITEABLE * written, scalar_type, *_conversion(dtype)
        layout += *shape, *(stride * dtype.itemsize for stride in strides)
    for result in signature.results:
        rows += id(result.dtype), len(result.shape), len(layout), 0, 0, 0, 0, 0
        layout += *result.shape, result.size * result.dtype.itemsize
    return rows, layout


@functools.cache
def _conversion(dtype: DType) -> tuple[int, int, int]:
    """The last three fields of an `%Operand`."""
    if is_inexact(dtype):
        return dtype.itemsize if dtype in (FLOAT32, FLOAT64) else 0, 0, 0
    return (1, 0, 1) if dtype == BOOL else (1, np.iinfo(dtype).min, min(np.iinfo(dtype).max, INT64_MAX))


def _size_evaluator(signature: Signature, layout: Sequence[Size], footprint: Footprint) -> Callable[..., bytes | None]:
    """A function from the symbols' values to machine words, or to None if those are not sizes.

    The words are `layout`, and then the bytes that the call takes.
    """
    results = sizes.total(result.size * result.dtype.itemsize for result in signature.results)
    distinct = {size: place for place, size in enumerate(dict.fromkeys(layout))}
    places = [*(distinct[size] for size in layout), -1]

    @functools.lru_cache(maxsize=256, typed=True)
    def evaluate(*given: Any) -> bytes | None:
        if (values := symbol_values(signature.symbols, given)) is None:
            return None
        numbers = [sizes.evaluate(size, values) for size in distinct]
        numbers.append(sizes.evaluate(results, values) + footprint.evaluate(values))
        # A size that overflows stays too large to match an argument, or to be allocated.
        numbers = [max(-INT64_MAX, min(number, INT64_MAX)) for number in numbers]
        return _pack([numbers[place] for place in places])

    return evaluate


def _pack(words: Sequence[int]) -> bytes:
    return struct.pack(f"{len(words)}q", *words)


def _convert(number: object, dtype: DType) -> bytes | None:
    """`number` as `dtype`, in the rare cases that native code leaves to NumPy. None if it does not fit."""
    converted = convert(number, dtype)
    return None if converted is None else converted.tobytes().ljust(8, b"\0")


def _raise(status: int, detail: int) -> NoReturn:
    if status > 0:
        raise CheckFailed(status - 1, detail)
    raise out_of_memory()


@functools.cache
def _allocator() -> object:
    new = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_void_p)
    handler, name = runtime.address("fusile_numpy_allocator"), runtime.address("fusile_capsule_name")
    return new(("PyCapsule_New", ctypes.pythonapi))(handler, name, None)

"""Making a plan callable from Python, as `cpu/launcher.py` does object code."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from fusile.backends import strided
from fusile.backends.operands import (
    PLAIN_ARRAYS,
    Constant,
    Layout,
    convert,
    out_of_memory,
    symbol_values,
    wrong_operands,
)
from fusile.backends.triton.arrays import DEVICE_ARRAYS, DeviceArray, download, receive, send
from fusile.backends.triton.memory import Memory, in_order
from fusile.backends.triton.runtime.device import Device, open_device
from fusile.backends.triton.runtime.plan import Array, Plan
from fusile.dialects.types import MOST_BYTES, TensorType
from fusile.errors import make_error
from fusile.passes.target import GpuTarget

if TYPE_CHECKING:
    from fusile.backends.triton.runtime.executor import Executor


class _Sizes(NamedTuple):
    """What the values of the symbols decide."""

    symbols: dict[str, int]
    arguments: list[Layout]
    results: list[Layout]
    is_too_large: bool


class Launcher:
    """It opens no device until the first launch. Results are on the device if any operand is."""

    def __init__(self, plan: Plan, target: GpuTarget, store: Callable[..., bytes] | None = None) -> None:
        self._plan, self._target, self._store = plan, target, store
        self._kinds = PLAIN_ARRAYS if target.is_interpreted else (*PLAIN_ARRAYS, *DEVICE_ARRAYS)
        self._sizes = functools.lru_cache(maxsize=256, typed=True)(functools.partial(_evaluate, plan))
        self._executors: dict[Device, Executor] = {}
        self._constants: dict[tuple[Device, int], tuple[np.ndarray, DeviceArray]] = {}
        """By position, an operand that can never change, and its copy on a device."""

    def launch(self, *operands: Any) -> tuple[Any, ...] | None:
        if (accepted := self._accept(operands)) is None:
            return None
        arrays, sizes = accepted
        if self._target.is_interpreted:
            return self._interpret(arrays, sizes)
        device, allocations, stays = self._run("run", arrays, sizes)
        results = tuple(
            [
                DeviceArray(Memory(device, allocation), allocation.address, layout.shape, layout.dtype, layout.strides)
                for allocation, layout in zip(allocations, sizes.results)
            ]
        )
        if stays:
            return results
        try:
            return tuple(map(download, results))
        except MemoryError:
            raise out_of_memory() from None

    def profile(self, *operands: Any) -> list[float]:
        """Run once, and return the seconds that each launch of a kernel took, in order."""
        if (accepted := self._accept(operands)) is None:
            raise wrong_operands(map(_type_of, self._plan.arguments), dict(self._plan.symbols))
        if self._target.is_interpreted:
            cause = "The interpreter's times would say nothing of a GPU's."
            raise make_error(cause, 'time it on the target "cuda" or "rocm".', ValueError)
        return self._run("profile", *accepted)[1]

    def _accept(self, operands: Sequence[Any]) -> tuple[list[Any], _Sizes] | None:
        """An array for each argument, with the sizes. None if the operands do not fit."""
        count = len(self._plan.arguments)
        if len(operands) != count + len(self._plan.symbols) or (sizes := self._sizes(*operands[count:])) is None:
            return None
        arrays = []
        for operand, layout in zip(operands, sizes.arguments):
            if type(operand) in self._kinds:
                if layout.fault(operand):
                    return None
                arrays.append(operand)
            elif layout.shape or layout.is_written or (number := convert(operand, layout.dtype)) is None:
                return None
            else:
                arrays.append(np.asarray(number))
        if sizes.is_too_large:
            raise out_of_memory()
        return arrays, sizes

    def _interpret(self, arrays: Sequence[np.ndarray], sizes: _Sizes) -> tuple[np.ndarray, ...]:
        try:
            aligned = list(map(_aligned, arrays))
            results = run_plan(self._plan, aligned, sizes.symbols)
        except MemoryError:
            raise out_of_memory() from None
        for array, copy, layout in zip(arrays, aligned, sizes.arguments):
            if layout.is_written and copy is not array:
                array[...] = copy
        return tuple(result.view(layout.dtype).copy() for result, layout in zip(results, sizes.results))

    def _executor(self, device: Device) -> Executor:
        if device not in self._executors:
            from fusile.backends.triton.runtime.executor import Executor

            if str(device.architecture) != self._target.name:
                raise make_error(
                    f"This program was compiled for {self._target.name}, but the GPU ({device.name}) is "
                    f"{device.architecture}.",
                    f'compile it for the target "{device.architecture}". Its stages can be read either way.',
                    ValueError,
                )
            self._executors.setdefault(device, Executor(self._plan, device, self._store))
        return self._executors[device]

    def _run(self, method: str, arrays: Sequence[Any], sizes: _Sizes) -> tuple[Device, Any, bool]:
        """Call a method of the executor, with what is on the host copied to the device, and back if it is written.

        It returns the device, what the method returned, and whether any operand was there already.
        """
        holder, is_shared = None, False
        for array in arrays:
            if type(array) in DEVICE_ARRAYS:
                if holder is not None and array._memory.device is not holder._memory.device:
                    cause = f"One call has arrays on {holder.device} and on {array.device}."
                    raise make_error(cause, "keep them on one GPU, or copy one with np.asarray.", ValueError)
                holder, is_shared = array, is_shared or array._memory.is_shared
        device = open_device(self._target.name.partition(":")[0]) if holder is None else holder._memory.device
        run = getattr(self._executor(device), method)
        arguments: list[int | bytes] = []
        sent: dict[int, DeviceArray] = {}
        for position, array in enumerate(arrays):
            if type(array) in DEVICE_ARRAYS:
                arguments.append(array._address)
            elif not array.shape and not sizes.arguments[position].is_written:
                arguments.append(array.tobytes())
            else:
                sent[position] = self._send(array, device, position)
                arguments.append(sent[position]._address)
        with in_order(device, is_shared):
            outcome = run(arguments, sizes.symbols)
        for position, copy in sent.items():
            if sizes.arguments[position].is_written:
                receive(arrays[position], copy)
        return device, outcome, holder is not None

    def _send(self, array: np.ndarray, device: Device, position: int) -> DeviceArray:
        if type(array.base) is not Constant:
            return send(array, device)
        kept = self._constants.get((device, position))
        if kept is None or kept[0] is not array:
            kept = self._constants[device, position] = array, send(array, device)
        return kept[1]


def run_plan(*arguments: Any, **options: Any) -> list[np.ndarray]:
    """The interpreter's, which is loaded on first use."""
    from fusile.backends.triton.runtime import interpreter

    return interpreter.run_plan(*arguments, **options)


def _type_of(array: Array) -> TensorType:
    return TensorType(array.shape, np.dtype(array.dtype))


def _evaluate(plan: Plan, *given: Any) -> _Sizes | None:
    symbols = symbol_values([name for name, _ in plan.symbols], given)
    if symbols is None:
        return None
    arguments, results = (
        [Layout.of(_type_of(array), array.strides, array.is_written, symbols) for array in arrays]
        for arrays in (plan.arguments, plan.results)
    )
    largest = max((math.prod(filter(None, result.shape)) * result.dtype.itemsize for result in results), default=0)
    return _Sizes(symbols, arguments, results, largest > MOST_BYTES)


def _aligned(array: np.ndarray) -> np.ndarray:
    if array.flags.aligned:
        return array
    copy = strided.empty_like(array)
    copy[...] = array
    return copy

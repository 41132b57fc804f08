"""Making a plan callable from Python, as `cpu/launcher.py` does object code."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from fusile.backends.operands import PLAIN_ARRAYS, Layout, convert, out_of_memory, symbol_values, wrong_operands
from fusile.backends.triton.runtime.plan import Array, Plan
from fusile.dialects.types import MOST_BYTES, TensorType
from fusile.errors import make_error
from fusile.passes.target import GpuTarget


class _Sizes(NamedTuple):
    symbols: dict[str, int]
    arguments: list[Layout]
    results: list[Layout]


class Launcher:
    def __init__(self, plan: Plan, target: GpuTarget, store: Callable[..., bytes] | None = None) -> None:
        self._plan, self._target, self._store = plan, target, store
        self._sizes = functools.lru_cache(maxsize=256, typed=True)(functools.partial(_evaluate, plan))

    def launch(self, *operands: Any) -> tuple[Any, ...] | None:
        if (accepted := self._accept(operands)) is None:
            return None
        arrays, sizes = accepted
        if any(math.prod(filter(None, result.shape)) * result.dtype.itemsize > MOST_BYTES for result in sizes.results):
            raise out_of_memory()
        if not self._target.is_interpreted:
            raise make_error(f"This program was compiled for {self._target.name}, which this machine cannot run.")
        return self._interpret(arrays, sizes)

    def profile(self, *operands: Any) -> list[float]:
        """Run once, and return the seconds that each launch of a kernel took, in order."""
        if self._accept(operands) is None:
            raise wrong_operands(map(_type_of, self._plan.arguments), dict(self._plan.symbols))
        raise make_error("The interpreter's times say nothing of a GPU's.", 'use the target "cuda" or "rocm".')

    def _accept(self, operands: Sequence[Any]) -> tuple[list[Any], _Sizes] | None:
        """An array for each argument, and what the symbols decide. None if the operands do not fit."""
        count = len(self._plan.arguments)
        if len(operands) != count + len(self._plan.symbols) or (sizes := self._sizes(*operands[count:])) is None:
            return None
        arrays = []
        for operand, layout in zip(operands, sizes.arguments):
            if type(operand) in PLAIN_ARRAYS:
                if layout.fault(operand):
                    return None
            elif layout.shape or layout.is_written or (operand := convert(operand, layout.dtype)) is None:
                return None
            arrays.append(np.asarray(operand))
        return arrays, sizes

    def _interpret(self, arrays: Sequence[np.ndarray], sizes: _Sizes) -> tuple[np.ndarray, ...]:
        aligned = [array if array.flags.aligned else _aligned_copy(array) for array in arrays]
        try:
            results = run_plan(self._plan, aligned, sizes.symbols)
        except MemoryError:
            raise out_of_memory() from None
        for array, copy, layout in zip(arrays, aligned, sizes.arguments):
            if layout.is_written and copy is not array:
                array[...] = copy
        return tuple(
            result if result.dtype == layout.dtype else result.view(layout.dtype).copy()
            for result, layout in zip(results, sizes.results)
        )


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
    return _Sizes(symbols, arguments, results)


def _aligned_copy(array: np.ndarray) -> np.ndarray:
    """With the same strides, which the kernels are written for."""
    low, high = np.lib.array_utils.byte_bounds(array)
    memory = np.empty(high - low, np.uint8)
    copy = np.ndarray(array.shape, array.dtype, memory, array.ctypes.data - low, array.strides)
    copy[...] = array
    return copy

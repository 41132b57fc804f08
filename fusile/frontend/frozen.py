"""Captured matrices that nothing can write, which are packed once for the products that read them."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any

import numpy as np
from mlir import ir

from fusile.frontend.trace import Trace
from fusile.passes.decompose.panels import SMALL_MATRIX, Cut, pack_before_call
from fusile.passes.target import CACHE_LINE, CpuTarget, Target


def is_frozen(array: Any) -> bool:
    """Whether its memory is a `bytes` object's.

    Being read-only is not enough: that flag can be set again, another view may have it, and a mapped file can change.
    NumPy's unpickling makes the one kind of array over `bytes` that is writeable.
    """
    while type(array) is np.ndarray and not array.flags.writeable:
        array = array.base
    return isinstance(array, bytes)


def pack_frozen(trace: Trace, target: Target) -> ir.Module:
    """The finished trace's module, with further operands for any panels."""
    inputs, script = trace.outside.inputs, trace.script
    matrices = {
        array.position: array
        for array in inputs.captured
        if is_frozen(array.example) and array.example.ndim == 2 and array.example.size >= SMALL_MATRIX
        if not array.staged and array.example.dtype.kind != "c"
    }
    if not matrices or not isinstance(target, CpuTarget):
        return trace.module
    module, cuts = pack_before_call(trace.module, matrices, target)
    for cut in cuts:
        matrix = matrices[cut.position]
        panels = script.let(script.call(_Panels(cut), matrix.variable))
        script.require(f"{panels} is not None", f"nothing can write `{matrix.path}`")
        trace.operands.append(panels)
    return module


class _Panels:
    """Gives those of a frozen matrix, and remembers the last."""

    def __init__(self, cut: Cut) -> None:
        self._cut = cut
        self._last: tuple[Callable[[], Any], np.ndarray] | None = None

    def __call__(self, matrix: Any) -> np.ndarray | None:
        if (last := self._last) and last[0]() is matrix is not None:
            return last[1]
        if not is_frozen(matrix):
            return None
        panels = _cut_into_panels(matrix.T if self._cut.is_transposed else matrix, self._cut.width)
        self._last = weakref.ref(matrix), panels
        return panels


def _cut_into_panels(matrix: np.ndarray, width: int) -> np.ndarray:
    depth, columns = matrix.shape
    starts = range(0, columns, width)
    memory = np.zeros(len(starts) * depth * width * matrix.itemsize + CACHE_LINE, np.uint8)
    panels = np.ndarray((len(starts), depth, width), matrix.dtype, memory, -memory.ctypes.data % CACHE_LINE)
    for panel, start in zip(panels, starts):
        panel[:, : columns - start] = matrix[:, start : start + width]
    return panels

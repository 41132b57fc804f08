"""Captured matrices that nothing can write, which are packed once for the products that read them."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Hashable
from typing import Any

import numpy as np
from mlir import ir

from fusile.frontend.trace import Trace
from fusile.passes.decompose.panels import SMALL_MATRIX, Cut, pack_before_call
from fusile.passes.target import CACHE_LINE, CpuTarget, Target

_packed: dict[Hashable, np.ndarray] = {}
"""All programs share a matrix's panels, which last as long as it does."""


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
        panels = script.let(script.call(functools.partial(_panels_of, cut), matrix.variable))
        script.require(f"{panels} is not None", f"nothing can write `{matrix.path}`")
        trace.operands.append(panels)
    return module


def _panels_of(cut: Cut, matrix: Any) -> np.ndarray | None:
    """None if the matrix is not frozen."""
    if type(matrix) is not np.ndarray:
        return None
    # Even a frozen array's layout can be assigned to.
    key = id(matrix), matrix.shape, matrix.strides, matrix.dtype, cut.is_transposed, cut.width
    if (panels := _packed.get(key)) is None and is_frozen(matrix):
        weakref.finalize(matrix, _packed.pop, key, None)
        panels = _packed[key] = _cut_into_panels(matrix.T if cut.is_transposed else matrix, cut.width)
    return panels


def _cut_into_panels(matrix: np.ndarray, width: int) -> np.ndarray:
    depth, columns = matrix.shape
    starts = range(0, columns, width)
    memory = np.zeros(len(starts) * depth * width * matrix.itemsize + CACHE_LINE, np.uint8)
    panels = np.ndarray((len(starts), depth, width), matrix.dtype, memory, -memory.ctypes.data % CACHE_LINE)
    for panel, start in zip(panels, starts):
        panel[:, : columns - start] = matrix[:, start : start + width]
    return panels

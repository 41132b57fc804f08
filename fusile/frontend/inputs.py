"""Arrays that the caller owns: their types, layouts and symbolic sizes, and the guards on them.

The native launch checks each operand's dtype, shape and strides, so most arrays cost the script nothing.
"""

from __future__ import annotations

import itertools
import mmap
import operator
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from types import NoneType
from typing import Any

import numpy as np
from mlir import ir
from numpy.lib.array_utils import byte_bounds

from fusile.backends import strided
from fusile.backends.operands import PLAIN_ARRAYS
from fusile.backends.triton.arrays import DeviceArray, DeviceScalar, are_apart, outline
from fusile.dialects import sizes
from fusile.dialects.sizes import Size
from fusile.dialects.types import DTYPES, Shape, TensorType, contiguous_strides
from fusile.frontend.arrays import Tracer, wrap_input
from fusile.frontend.history import History
from fusile.frontend.script import tuple_expression
from fusile.frontend.spec import SUPPORTED_DTYPES, Spec
from fusile.frontend.trace import Trace, fail
from fusile.passes.target import GpuTarget, Target

SIZES_BEFORE_SYMBOLIC = 3
"""Code for a fixed size is faster, so an axis becomes symbolic only at its third size."""

_base_of = operator.attrgetter("base")

_HOLDERS = (np.ndarray, mmap.mmap, bytes)
"""What has memory of its own, if it has no base. Any other object may lend out an array's."""
_FEW_ARRAYS = 5
_OVERLAP_EFFORT = 100_000
_GAP_BYTES = 1 << 16
"""So few that they reach a device about as soon as none would."""


@dataclass(frozen=True, eq=False)
class Input:
    path: str
    """What the user calls it."""
    example: Any
    variable: str
    staged: str | None
    """The variable of its copy, if kernels cannot address the array itself."""
    position: int
    value: ir.Value
    tracer: Tracer


class Inputs:
    def __init__(self, trace: Trace, history: History, target: Target) -> None:
        self.trace, self.history = trace, history
        self.on_device = isinstance(target, GpuTarget) and not target.is_interpreted
        """Whether the program runs on a GPU. Then the script must let a device array stand for any NumPy array."""
        self.arrays: list[Input] = []
        self.generalized: dict[Hashable, Size] = {}
        """The symbols that were made because their subjects keep changing."""
        self.operand_strides: dict[int, Shape] = {}
        """By position, for operands that are not in C order."""
        self.captured: list[Input] = []
        """Those that are no part of an argument."""
        self.donated: list[Input] = []
        self.static_arrays: list[str] = []
        """The variables of the arguments that are arrays, but constants of the program."""
        self.kept: set[str] = set()
        """The paths of what the caller can still reach after the call. No array under one is overwritten."""
        self._shared: dict[int, Size] = {}

    def add(self, example: Any, variable: str, path: str, axes: Mapping[int, str]) -> Tracer:
        """Make an array, a scalar or a Spec an argument of the program. `axes` names its symbolic axes."""
        trace, script = self.trace, self.trace.script
        is_spec, is_scalar = type(example) is Spec, isinstance(example, np.generic | DeviceScalar)
        if isinstance(example, DeviceArray) and not self.on_device:
            cause = f"`{path}` is on the GPU {example.device}, but the function is compiled to run on the host."
            fix = f'jit it with target="{example.device.partition(":")[0]}", or copy the array with np.asarray.'
            raise fail(cause, fix, TypeError)
        dtype = _supported_dtype(example, path)
        script.leaves[variable] = type(example)
        shape = self._shape(example, variable, path, axes)
        unit, strides, staged = dtype.itemsize, contiguous_strides(shape), None
        if not is_spec:
            unit = unit if all(step % unit == 0 or n <= 1 for n, step in zip(example.shape, example.strides)) else 1
            strides = self._strides(example, shape, unit, variable, path)
            if example.dtype != dtype or unit != dtype.itemsize or self.on_device and _is_sparse(example):
                staged = self._stage(example, variable, path, strides, unit)
            if self.on_device and not staged and not shape:
                kinds = (dtype.type, DeviceScalar) if is_scalar else (*PLAIN_ARRAYS, DeviceArray)
                assumption = f"`{path}` is {f'a {dtype} scalar' if is_scalar else 'an array'}"
                script.require(f"type({variable}) in {script.constant(kinds)}", assumption)
            elif staged or not shape:
                name = type(example).__name__
                script.require(f"type({variable}) is {script.constant(type(example))}", f"`{path}` is a NumPy {name}")
        position = len(trace.operands)
        value = trace.argument(TensorType(shape, dtype), staged or variable, None if staged else strides)
        if not staged and strides != contiguous_strides(shape):
            self.operand_strides[position] = strides
        tracer = wrap_input(value, strides, unit, writeable=is_spec or example.flags.writeable, is_scalar=is_scalar)
        self.arrays.append(Input(path, example, variable, staged, position, value, tracer))
        return tracer

    def _shape(self, example: Any, variable: str, path: str, axes: Mapping[int, str]) -> Shape:
        rank = len(example.shape)
        for axis in axes:
            if not -rank <= axis < rank:
                raise fail(
                    f"dynamic= names axis {axis} of `{path}`, which has {rank}.",
                    "name an axis that it has.",
                    ValueError,
                )
        shape: list[Size] = []
        for axis, size in enumerate(example.shape):
            expression, subject = f"{variable}.shape[{axis}]", (path, rank, "size", axis)
            if name := size if isinstance(size, str) else axes.get(axis, axes.get(axis - rank)):
                shape.append(self._named(name, size, expression, path))
            elif type(example) is not Spec and self.history.varies(subject, size, SIZES_BEFORE_SYMBOLIC) and size > 1:
                # Axes that vary and are equal now are taken to be one size. If they part, the launch notices.
                if size not in self._shared:
                    self._shared[size] = self.trace.symbol(expression, size)
                    # Sizes 0 and 1 change what NumPy takes for contiguous, and so whether it makes a view or a copy.
                    self.trace.holds(self._shared[size] - 2)
                shape.append(self.generalized.setdefault(subject, self._shared[size]))
            else:
                shape.append(size)
        return tuple(shape)

    def _named(self, name: str, size: int | str, expression: str, path: str) -> Size:
        trace = self.trace
        if name not in trace.hints:
            if isinstance(size, str):
                trace.invented.add(name)
            return trace.symbol(expression, trace.spec_hint if isinstance(size, str) else size, name)
        if isinstance(size, int) and name not in trace.invented and trace.hints[name] != size:
            cause = f"The size {name} is {size} in `{path}`, but {trace.hints[name]} in an axis before it."
            raise fail(cause, "give different names to axes that can differ.", ValueError)
        return sizes.symbol(name)

    def _strides(self, example: Any, shape: Shape, unit: int, variable: str, path: str) -> Shape:
        """Each stride as a multiple of the one inside it where it is one, so that it follows a symbolic size."""
        strides = list(contiguous_strides(shape))
        if example.flags.c_contiguous:
            return tuple(strides)
        dense: Size = 1
        previous: Size = 0
        for axis in sorted(reversed(range(len(shape))), key=lambda axis: abs(example.strides[axis])):
            step, subject = example.strides[axis] // unit, (path, len(shape), "stride", axis)
            sign, inner = -1 if step < 0 else 1, self.trace.hint(dense)
            if example.shape[axis] == 1:
                strides[axis] = dense
            elif abs(step) == inner or step == 0:
                strides[axis] = dense * sign if step else 0
            elif self.history.varies(subject, step, SIZES_BEFORE_SYMBOLIC) or not isinstance(dense, int):
                magnitude = f"abs({variable}.strides[{axis}]) // {unit}"
                symbol = self.generalized[subject] = self.trace.symbol(magnitude, abs(step))
                self.trace.equal(symbol, dense)  # Guards against a stride that closes the gap: that is another layout.
                strides[axis] = symbol * sign
            else:
                strides[axis] = step
            if step and example.shape[axis] > 1 and abs(step) != inner:
                # The order of the strides is the order of the axes in memory, which NumPy's results follow.
                gap = strides[axis] * sign - previous
                if not self.trace.holds(gap - 1):
                    self.trace.equal(gap, 0)
            if step and example.shape[axis] > 1:
                previous = strides[axis] * sign
                dense = previous * shape[axis]
            elif step:
                dense = dense * shape[axis]
        return tuple(strides)

    def _stage(self, example: Any, variable: str, path: str, strides: Shape, unit: int) -> str:
        """Copy in an array that is byte-swapped, has strides that are not whole elements, or is mostly gaps."""
        trace, script = self.trace, self.trace.script
        conditions = [f"{variable}.dtype == {script.constant(example.dtype)}"]
        conditions += [f"{variable}.flags.writeable"] * example.flags.writeable
        if example.flags.c_contiguous:
            conditions.append(f"{variable}.flags.c_contiguous")
        else:
            steps = [(axis, stride) for axis, stride in enumerate(strides) if example.shape[axis] > 1]
            conditions += [f"{variable}.strides[{axis}] == {trace.expression(step * unit)}" for axis, step in steps]
        script.require(" and ".join(conditions), f"`{path}` has the dtype {example.dtype} and the same layout")
        return script.let(f"{variable}.astype({script.constant(example.dtype.newbyteorder('='))}, 'C')")

    def donors(self) -> list[Input]:
        """The donated arrays that nothing keeps."""
        kept = tuple(path + step for path in self.kept for step in ".[")
        return [array for array in self.donated if array.path not in self.kept and not array.path.startswith(kept)]

    def require_separate(self, written: Sequence[Input]) -> None:
        """Kernels take it that an array which they write shares no memory with itself or another."""
        others = [array for array in self.arrays if array not in written and not array.tracer.is_scalar]
        ordered = [*written, *others]
        given = [array for array in ordered if type(array.example) is not Spec]
        for array in written:
            if array in given and _overlaps_itself(array.example):
                cause = f"The function writes to `{array.path}`, whose elements share memory with each other."
                raise fail(cause, "pass a copy of it.")
        find = overlapping_pair_anywhere if self.on_device else overlapping_pair
        pair = find([array.example for array in given], sum(array in given for array in written))
        if pair:
            a, b = (given[number].path for number in pair)
            fix = "pass a copy of one of them, or pass their common base and slice it inside the function."
            raise fail(f"The function writes to `{a}`, which shares memory with `{b}`.", fix)
        script = self.trace.script
        for array in written:
            if array.staged or array.position in self.operand_strides:
                condition = f"not {script.call(_overlaps_itself, array.variable)}"
                script.require(condition, f"`{array.path}`, which is written, does not overlap itself")
        if written and len(ordered) > 1:
            arrays = tuple_expression(array.variable for array in ordered)
            condition = f"not {script.call(find, arrays, str(len(written)))}"
            if len(ordered) <= _FEW_ARRAYS and not self.on_device:
                # Distinct arrays that own their memory are by far the usual case, and need no call.
                owners = [f"{array.variable}.base is None" for array in ordered]
                distinct = [f"{a.variable} is not {b.variable}" for a, b in itertools.combinations(ordered, 2)]
                condition = f"{' and '.join(owners + distinct)} or {condition}"
            script.require(condition, "an array that is written shares no memory with another")


def _supported_dtype(example: Any, path: str) -> np.dtype:
    if isinstance(example, np.ndarray) and type(example) not in PLAIN_ARRAYS:
        cause = f"`{path}` is a {type(example).__name__}, whose operations are not those of a plain array."
        raise fail(cause, "convert it with np.asarray, or with .filled() if it is masked.", TypeError)
    dtype = example.dtype if example.dtype.isnative else example.dtype.newbyteorder("=")
    for supported in DTYPES:
        if dtype == supported:
            return supported
    raise fail(f"`{path}` has the dtype {dtype}, which is not supported.", f"use one of {SUPPORTED_DTYPES}.", TypeError)


def _is_sparse(example: Any) -> bool:
    """Whether packing it on the host beats sending its gaps to a device."""
    low, high = strided.extent(example)
    return isinstance(example, np.ndarray) and high - low > 4 * example.nbytes + _GAP_BYTES


def _overlaps_itself(array: np.ndarray) -> bool:
    """False if each axis steps over all that the axes inside it span, as in any slice of a plain array."""
    span = array.itemsize
    for step, size in sorted((abs(step), size) for step, size in zip(array.strides, array.shape) if size > 1):
        if step < span:
            return array.size > 0
        span += step * (size - 1)
    return False


def own_their_memory(arrays: Sequence[np.ndarray]) -> bool:
    """Whether they are distinct, and none is a view. That is the usual case, so no Python runs for each."""
    return len(set(map(id, arrays))) == len(arrays) and {*map(type, map(_base_of, arrays))} <= {NoneType}


def _are_elsewhere(arrays: Sequence[np.ndarray], count: int) -> bool:
    """Whether the memory of the rest is known not to be that of the first `count`, which own theirs.

    It spares a call the search for bounds, which takes microseconds for each of a model's mapped weights.
    """
    owners = set(map(id, arrays[:count]))
    for holder in arrays[count:]:
        while isinstance(holder, np.ndarray) and (base := holder.base) is not None:
            holder = base.obj if type(base) is memoryview else base
        if id(holder) in owners or not isinstance(holder, _HOLDERS):
            return False
    return True


def overlapping_pair(arrays: Sequence[np.ndarray], written: int) -> tuple[int, int] | None:
    """The positions of two arrays that share memory, of which the first is among the first `written`."""
    if own_their_memory(arrays) or own_their_memory(arrays[:written]) and _are_elsewhere(arrays, written):
        return None
    owners = {id(array if (base := array.base) is None else base): base for array in arrays}
    if len(owners) == len(arrays) and all(
        base is None or type(base) is np.ndarray and base.base is None for base in owners.values()
    ):
        return None
    if len(arrays) <= _FEW_ARRAYS:
        candidates: Any = itertools.combinations(range(len(arrays)), 2)
    else:
        candidates = _intersecting([byte_bounds(np.asarray(array)) for array in arrays])
    for a, b in candidates:
        try:
            if a < written and np.shares_memory(arrays[a], arrays[b], _OVERLAP_EFFORT):  # type: ignore[arg-type]
                return a, b
        except np.exceptions.TooHardError:
            return a, b
    return None


def overlapping_pair_anywhere(arrays: Sequence[Any], written: int) -> tuple[int, int] | None:
    """The host and its devices have one space of addresses, so NumPy can tell for device arrays too."""
    return None if are_apart(arrays) else overlapping_pair(list(map(outline, arrays)), written)


def _intersecting(bounds: list[tuple[int, int]]) -> list[tuple[int, int]]:
    pairs: list[tuple[int, int]] = []
    reaching: list[int] = []
    for number in sorted(range(len(bounds)), key=bounds.__getitem__):
        reaching = [other for other in reaching if bounds[other][1] > bounds[number][0]]
        pairs += [(min(other, number), max(other, number)) for other in reaching]
        reaching.append(number)
    return pairs

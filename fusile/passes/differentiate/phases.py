"""How each place of an array collects from the windows that cover it.

Under a stride, the places of one phase, `place % stride`, share their taps.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable
from typing import NamedTuple

from mlir import ir

from fusile.dialects import reading
from fusile.dialects.context import DEFINITIONS
from fusile.dialects.reading import Op
from fusile.dialects.sizes import Size, ceil_divide, maximum, product
from fusile.dialects.types import TensorType
from fusile.passes.differentiate.writer import Writer, replaced
from fusile.passes.idioms.convolution.windows import Factor

MOST_PHASES = 16
"""Each is a kernel."""


class Phase(NamedTuple):
    """Input place `first + stride*q` takes tap `taps[t]` from result `q + shifts[t]`."""

    first: int
    length: Size
    taps: range
    shifts: range


class Slide(NamedTuple):
    """An axis of the input along which windows slide."""

    axis: int
    place: Factor
    tap: Factor
    stride: int
    phases: list[Phase]


def producer(value: ir.Value) -> Op | None:
    is_ours = isinstance(value, ir.OpResult) and value.owner.name in DEFINITIONS
    return reading.read(value.owner) if is_ours else None


def extents(factors: list[Factor]) -> tuple[Size, ...]:
    return tuple(factor.extent for factor in factors)


def tiling_of(factors: list[Factor], size: Size) -> list[Factor] | None:
    """The factors from the slowest to the fastest, if they visit each place of an axis once."""
    ordered: list[Factor] = []
    covered: Size = 1
    while factor := next((f for f in factors if f.step == covered and f not in ordered), None):
        ordered.insert(0, factor)
        covered *= factor.extent
    return ordered if covered == size and len(ordered) == len(factors) else None


def slide_of(place: Factor, tap: Factor, size: Size, start: Size) -> Slide | None:
    stride, length, gap = place.step, tap.extent, tap.step
    if not (isinstance(stride, int) and isinstance(length, int) and isinstance(gap, int) and isinstance(start, int)):
        return None
    if stride < 0:
        return None
    apart, phases = stride // math.gcd(stride, gap), []
    for first in range(min(length, apart)):
        shift, phase = divmod(start + first * gap, stride)
        met, drop = range(first, length, apart), gap * apart // stride
        if (count := ceil_divide(size - phase, stride)) != 0:
            phases.append(Phase(phase, count, met, range(-shift, -shift - drop * len(met), -drop)))
    return Slide(place.axis, place, tap, stride, phases) if phases else None


def count_phases(slides: list[Slide]) -> int:
    return math.prod(len(slide.phases) for slide in slides)


def padded(w: Writer, g: ir.Value, phases: dict[int, list[Phase]]) -> tuple[ir.Value, tuple[int, ...]]:
    """With the zeros that every phase needs around it, and how many come first along each axis."""
    shape = w.type_of(g).shape
    margins = (0,) * len(shape)
    for axis, along in phases.items():
        before, end = max(0, -min(min(phase.shifts) for phase in along)), shape[axis]
        for phase in along:
            end = maximum(end, maximum(phase.length, 1) + max(phase.shifts))
        shape, margins = replaced(shape, axis, before + end), replaced(margins, axis, before)
    if shape != w.type_of(g).shape:
        g = w.op("update_slice", w.zeros(shape, g), g, starts=margins, steps=(1,) * len(shape))
    return g, margins


def by_phases(
    w: Writer, like: TensorType, slides: list[Slide], make: Callable[[tuple[Phase, ...]], ir.Value]
) -> ir.Value:
    """An array whose places of each phase `make` gives. Those that no tap falls on are zero."""
    is_covered = all(len(slide.phases) == slide.stride for slide in slides)
    total = w.op("empty", shape=like.shape, dtype=like.dtype) if is_covered else w.full(0, like)
    for phases in itertools.product(*(slide.phases for slide in slides)):
        shape, starts, steps = like.shape, (0,) * len(like.shape), (1,) * len(like.shape)
        for slide, phase in zip(slides, phases):
            shape, starts = replaced(shape, slide.axis, phase.length), replaced(starts, slide.axis, phase.first)
            steps = replaced(steps, slide.axis, slide.stride)
        part = w.reshape(make(phases), shape)
        if product(steps) == 1:
            return part
        total = w.op("update_slice", total, part, starts=starts, steps=steps)
    return total

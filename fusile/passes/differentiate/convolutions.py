"""The cotangent of a convolution's input, as a convolution of the result's cotangent.

Transposing op by op would store the cotangent of every window, and then add those up. Instead each input place
collects from the results that read it. Under a stride, the places of one phase, `place % stride`, share their taps.
"""

from __future__ import annotations

import itertools
import math
import string
from collections.abc import Mapping
from typing import NamedTuple

from mlir import ir

from fusile.dialects import reading
from fusile.dialects.context import DEFINITIONS
from fusile.dialects.reading import Op, type_of
from fusile.dialects.sizes import Size, ceil_divide, maximum, product
from fusile.dialects.types import HALVES
from fusile.passes.differentiate.writer import Writer, replaced
from fusile.passes.idioms.convolution.windows import Convolution, Factor, convolution_of

_MOST_PHASES = 16
"""Each is a kernel."""
_MOST_WASTE = 4
"""How many times the work it may be, for places near an edge also visit the taps that miss them."""


class _Phase(NamedTuple):
    """Input place `first + stride*q` takes tap `taps[t]` from result `q + shifts[t]`."""

    first: int
    count: Size
    taps: range
    shifts: range


class _Slide(NamedTuple):
    """An axis of the input along which windows slide."""

    axis: int
    place: Factor
    tap: Factor
    stride: int
    phases: list[_Phase]


def pull_through_windows(
    w: Writer, op: Op, side: int, g: ir.Value, values: Mapping[ir.Value, ir.Value]
) -> tuple[ir.Value, ir.Value] | None:
    """If that operand of the contraction is windows, the array under them and its padding, with its cotangent."""
    found = convolution_of(op, _producer, side)
    if not isinstance(found, Convolution) or 0 in found.sizes.values():
        return None
    if op.type.dtype in HALVES or any(view.name == "cast" for view in found.windows.ops):
        return None
    x, starts = _unpadded(found.windows.source, found.windows.starts)
    shape, factors = type_of(x).shape, [factor for axis in found.windows.axes for factor in axis]
    slides, loops = [], []
    for axis, (size, start) in enumerate(zip(shape, starts)):
        along = [factor for factor in factors if factor.axis == axis]
        if start == 0 and (tiling := _tiling(along, size)) is not None:
            loops += tiling
        elif slide := _slide(found, along, axis, size, start):
            slides.append(slide)
            loops.append(slide.place)
        else:
            return None
    if math.prod(len(slide.phases) for slide in slides) > _MOST_PHASES or math.prod(map(_waste, slides)) > _MOST_WASTE:
        return None
    return x, _convolve(w, found, slides, loops, x, g, values[op.operands[1 - side]])


def _producer(value: ir.Value) -> Op | None:
    is_ours = isinstance(value, ir.OpResult) and value.owner.name in DEFINITIONS
    return reading.read(value.owner) if is_ours else None


def _unpadded(source: ir.Value, starts: list[Size]) -> tuple[ir.Value, list[Size]]:
    """The padding's own cotangent is never wanted."""
    op = _producer(source)
    if op is None or op.name != "update_slice" or set(op.attributes["steps"]) != {1}:
        return source, starts
    fill = _producer(op.operands[0])
    while fill is not None and fill.name in ("broadcast", "cast"):
        fill = _producer(fill.operands[0])
    if fill is None or fill.name != "constant":
        return source, starts
    return op.operands[1], [start - before for start, before in zip(starts, op.attributes["starts"])]


def _tiling(factors: list[Factor], size: Size) -> list[Factor] | None:
    """The factors from the slowest to the fastest, if they visit each place of an axis once."""
    ordered: list[Factor] = []
    covered: Size = 1
    while factor := next((f for f in factors if f.step == covered and f not in ordered), None):
        ordered.insert(0, factor)
        covered *= factor.extent
    return ordered if covered == size and len(ordered) == len(factors) else None


def _slide(found: Convolution, factors: list[Factor], axis: int, size: Size, start: Size) -> _Slide | None:
    places, taps = ([factor for factor in factors if factor in kind] for kind in (found.places, found.taps))
    if len(places) > 1 or len(taps) > 1 or len(places) + len(taps) < len(factors):
        return None
    place, tap = (kind[0] if kind else Factor(axis, 1, 1) for kind in (places, taps))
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
            phases.append(_Phase(phase, count, met, range(-shift, -shift - drop * len(met), -drop)))
    return _Slide(axis, place, tap, stride, phases) if phases else None


def _waste(slide: _Slide) -> float:
    work, least = sum(phase.count * len(phase.taps) for phase in slide.phases), slide.place.extent * slide.tap.extent
    return work / least if isinstance(work, int) and isinstance(least, int) else 1


def _convolve(
    w: Writer, found: Convolution, slides: list[_Slide], loops: list[Factor], x: ir.Value, g: ir.Value, kernel: ir.Value
) -> ir.Value:
    """`loops` are the axes of the result, before those that tile an axis of `x` are merged."""
    groups = dict(zip(found.labels[0], found.windows.axes))
    groups |= {label: [Factor(-1, size, 1)] for label, size in found.sizes.items() if label not in groups}
    of_kernel, of_g = ([factor for label in labels for factor in groups[label]] for labels in found.labels[1:])
    of_kernel += [slide.tap for slide in slides if slide.tap not in of_kernel]
    of_g += [slide.place for slide in slides if slide.place not in of_g]
    kernel, g = (w.reshape(v, tuple(f.extent for f in own)) for v, own in ((kernel, of_kernel), (g, of_g)))
    letters = dict(zip(dict.fromkeys([*of_g, *of_kernel]), string.ascii_letters))
    parts = [*of_g, *(slide.tap for slide in slides)], of_kernel, loops
    subscripts = "{},{}->{}".format(*("".join(letters[factor] for factor in part) for part in parts))

    g, margins = _padded(w, g, {of_g.index(slide.place): slide.phases for slide in slides})
    like, axes = type_of(x), [slide.axis for slide in slides]
    is_covered = all(len(slide.phases) == slide.stride for slide in slides)
    total = w.op("empty", shape=like.shape, dtype=like.dtype) if is_covered else w.full(0, like)
    for phases in itertools.product(*(slide.phases for slide in slides)):
        windows, taps = g, kernel
        shape, starts, steps = like.shape, (0,) * len(like.shape), (1,) * len(like.shape)
        for axis, slide, phase in zip(axes, slides, phases):
            at, low = of_g.index(slide.place), min(phase.shifts)
            windows = w.op("window", windows, axis=at, length=max(phase.shifts) - low + 1)
            windows = w.along(windows, at, margins[at] + low, phase.count)
            last = len(w.type_of(windows).shape) - 1
            windows = w.along(windows, last, phase.shifts.start - low, len(phase.taps), phase.shifts.step)
            taps = w.along(taps, of_kernel.index(slide.tap), phase.taps.start, len(phase.taps), phase.taps.step)
            shape, starts = replaced(shape, axis, phase.count), replaced(starts, axis, phase.first)
            steps = replaced(steps, axis, slide.stride)
        part = w.reshape(w.contract(windows, taps, subscripts), shape)
        if product(steps) == 1:
            return part
        total = w.op("update_slice", total, part, starts=starts, steps=steps)
    return total


def _padded(w: Writer, g: ir.Value, phases: dict[int, list[_Phase]]) -> tuple[ir.Value, tuple[int, ...]]:
    """With the zeros that every phase needs around it, and how many come first along each axis."""
    shape = w.type_of(g).shape
    margins = (0,) * len(shape)
    for axis, along in phases.items():
        before, end = max(0, -min(min(phase.shifts) for phase in along)), shape[axis]
        for phase in along:
            end = maximum(end, maximum(phase.count, 1) + max(phase.shifts))
        shape, margins = replaced(shape, axis, before + end), replaced(margins, axis, before)
    if shape != w.type_of(g).shape:
        g = w.op("update_slice", w.zeros(shape, g), g, starts=margins, steps=(1,) * len(shape))
    return g, margins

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
from fusile.passes.idioms.convolution.windows import Convolution, Factor, Windows, convolution_of, windows_of

_MOST_PHASES = 16
"""Each is a kernel."""
_MOST_WASTE = 4
"""How many times the work it may be, for places near an edge also visit the taps that miss them."""


class _Phase(NamedTuple):
    """Input place `first + stride*q` takes tap `taps[t]` from result `q + shifts[t]`."""

    first: int
    length: Size
    taps: range
    shifts: range


class _Slide(NamedTuple):
    """An axis of the input along which windows slide."""

    axis: int
    place: Factor
    tap: Factor
    stride: int
    phases: list[_Phase]


class _Input(NamedTuple):
    """The array under a convolution's windows and their padding."""

    found: Convolution
    value: ir.Value
    slides: list[_Slide]
    loops: list[Factor]
    """Its axes, before those that tile one axis are merged."""


def pull_convolution(
    w: Writer, op: Op, position: int, g: ir.Value, values: Mapping[ir.Value, ir.Value]
) -> tuple[ir.Value, ir.Value] | None:
    """For an operand of a convolution: the kernel or the array under the windows, with a term of its cotangent."""
    x = _input_of(op)
    if x is None:
        return None
    mine, theirs, result = x.found.labels
    windows, kernel = op.operands[x.found.side], op.operands[1 - x.found.side]
    if position == x.found.side:
        return x.value, _convolve(w, x, g, w.harmless(values[kernel], theirs, g, result))
    if g not in w.masked or not {x.value, windows} <= values.keys():
        return None
    # The same views of a cleaner array are still windows, which cleaner windows would not be.
    clean = {x.value: _harmless(w, x, values[x.value], g)}
    if (source := x.found.windows.source) != x.value:
        pad = reading.read(source.owner)
        clean[source] = w.op("update_slice", values[pad.operands[0]], clean[x.value], **pad.attributes)
    for view in x.found.windows.ops:
        clean[view.result] = w.op(view.name, clean[view.operands[0]], **view.attributes)
    g = w.harmless(g, result, values[windows], mine) if values[windows] in w.masked else g
    return kernel, w.op("contract", clean[windows], g, subscripts=f"{mine},{result}->{theirs}")


def pull_pooling(w: Writer, op: Op, g: ir.Value) -> tuple[ir.Value, ir.Value] | None:
    """For a slice that leaves windows which abut: the array under them, and `g` laid out as that is."""
    windows = windows_of(op.result, _producer) if any(step > 1 for step in op.attributes["steps"]) else None
    if not isinstance(windows, Windows) or any(windows.starts) or any(view.name == "cast" for view in windows.ops):
        return None
    shape, factors = type_of(windows.source).shape, [factor for axis in windows.axes for factor in axis]
    along = [[factor for factor in factors if factor.axis == axis] for axis in range(len(shape))]
    covered, loops = tuple(product(_extents(own)) for own in along), []
    for own, size in zip(along, covered):
        if (tiling := _tiling(own, size)) is None:
            return None
        loops += tiling
    g = w.reshape(w.transpose(w.reshape(g, _extents(factors)), map(factors.index, loops)), covered)
    if covered != shape:
        g = w.op("update_slice", w.zeros(shape, g), g, starts=(0,) * len(shape), steps=(1,) * len(shape))
    return windows.source, g


def _input_of(op: Op) -> _Input | None:
    found = convolution_of(op, _producer)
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
    return _Input(found, x, slides, loops)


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
    work, least = sum(phase.length * len(phase.taps) for phase in slide.phases), slide.place.extent * slide.tap.extent
    return work / least if isinstance(work, int) and isinstance(least, int) else 1


def _spelt_out(x: _Input) -> tuple[list[Factor], list[Factor]]:
    """The axes of the kernel and of the result, with none merged, and with those of size 1 that slide."""
    found = x.found
    groups = dict(zip(found.labels[0], found.windows.axes))
    groups |= {label: [Factor(-1, size, 1)] for label, size in found.sizes.items() if label not in groups}
    of_kernel, of_g = ([factor for label in labels for factor in groups[label]] for labels in found.labels[1:])
    of_kernel += [slide.tap for slide in x.slides if slide.tap not in of_kernel]
    return of_kernel, of_g + [slide.place for slide in x.slides if slide.place not in of_g]


def _harmless(w: Writer, x: _Input, value: ir.Value, g: ir.Value) -> ir.Value:
    """`value`, less the infinities and NaNs that only windows with a cotangent of zero have."""
    _, of_g = _spelt_out(x)
    g, like = w.reshape(g, _extents(of_g)), w.type_of(value)
    is_met, kept = w.op("not_equal", g, w.full(0, w.type_of(g))), [factor for factor in x.loops if factor in of_g]
    if outputs := tuple(axis for axis, factor in enumerate(of_g) if factor not in kept):
        is_met = w.op("reduce", is_met, combine="bitwise_or", axes=outputs)
    is_met = w.transpose(is_met, map([factor for factor in of_g if factor in kept].index, kept))
    lengths = list(_extents(x.loops))
    for slide in x.slides:
        axis = kept.index(slide.place)
        lengths[x.loops.index(slide.place)] = like.shape[slide.axis]
        is_met = _covered(w, is_met, axis, slide, like.shape[slide.axis])
    is_met = w.reshape(w.spread(is_met, tuple(lengths), map(x.loops.index, kept)), like.shape)
    return w.op("where", w.op("bitwise_or", is_met, w.is_finite(value)), value, w.full(0, like))


def _covered(w: Writer, flags: ir.Value, axis: int, slide: _Slide, length: Size) -> ir.Value:
    """Along one axis, from a flag for each window to whether any that has a place is flagged."""
    shape, rank = w.type_of(flags).shape, len(w.type_of(flags).shape)
    total, (flags, margins) = w.zeros(replaced(shape, axis, length), flags), _padded(w, flags, {axis: slide.phases})
    for phase in slide.phases:
        part = w.op("reduce", _windows(w, flags, axis, margins[axis], phase), combine="bitwise_or", axes=(rank,))
        starts, steps = replaced((0,) * rank, axis, phase.first), replaced((1,) * rank, axis, slide.stride)
        total = w.op("update_slice", total, part, starts=starts, steps=steps)
    return total


def _extents(factors: list[Factor]) -> tuple[Size, ...]:
    return tuple(factor.extent for factor in factors)


def _windows(w: Writer, g: ir.Value, axis: int, margin: int, phase: _Phase) -> ir.Value:
    """For each place of a phase, the results that read it, along a new last axis."""
    low, last = min(phase.shifts), len(w.type_of(g).shape)
    windows = w.along(
        w.op("window", g, axis=axis, length=max(phase.shifts) - low + 1), axis, margin + low, phase.length
    )
    return w.along(windows, last, phase.shifts.start - low, len(phase.taps), phase.shifts.step)


def _convolve(w: Writer, x: _Input, g: ir.Value, kernel: ir.Value) -> ir.Value:
    (of_kernel, of_g), slides, loops = _spelt_out(x), x.slides, x.loops
    kernel, g = w.reshape(kernel, _extents(of_kernel)), w.reshape(g, _extents(of_g))
    letters = dict(zip(dict.fromkeys([*of_g, *of_kernel]), string.ascii_letters))
    parts = [*of_g, *(slide.tap for slide in slides)], of_kernel, loops
    subscripts = "{},{}->{}".format(*("".join(letters[factor] for factor in part) for part in parts))

    g, margins = _padded(w, g, {of_g.index(slide.place): slide.phases for slide in slides})
    like, axes = type_of(x.value), [slide.axis for slide in slides]
    is_covered = all(len(slide.phases) == slide.stride for slide in slides)
    total = w.op("empty", shape=like.shape, dtype=like.dtype) if is_covered else w.full(0, like)
    for phases in itertools.product(*(slide.phases for slide in slides)):
        windows, taps = g, kernel
        shape, starts, steps = like.shape, (0,) * len(like.shape), (1,) * len(like.shape)
        for axis, slide, phase in zip(axes, slides, phases):
            at = of_g.index(slide.place)
            windows = _windows(w, windows, at, margins[at], phase)
            taps = w.along(taps, of_kernel.index(slide.tap), phase.taps.start, len(phase.taps), phase.taps.step)
            shape, starts = replaced(shape, axis, phase.length), replaced(starts, axis, phase.first)
            steps = replaced(steps, axis, slide.stride)
        part = w.reshape(w.op("contract", windows, taps, subscripts=subscripts), shape)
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
            end = maximum(end, maximum(phase.length, 1) + max(phase.shifts))
        shape, margins = replaced(shape, axis, before + end), replaced(margins, axis, before)
    if shape != w.type_of(g).shape:
        g = w.op("update_slice", w.zeros(shape, g), g, starts=margins, steps=(1,) * len(shape))
    return g, margins

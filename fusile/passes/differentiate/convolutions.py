"""The cotangent of a convolution's input, as a convolution of the result's cotangent for each phase.

Transposing op by op would store the cotangent of every window, and then add those up.
"""

from __future__ import annotations

import math
import string
from collections.abc import Mapping
from typing import NamedTuple

from mlir import ir

from fusile.dialects import reading
from fusile.dialects.reading import Op, type_of
from fusile.dialects.sizes import Size
from fusile.dialects.types import HALVES
from fusile.passes.differentiate.phases import (
    MOST_PHASES,
    Phase,
    Slide,
    by_phases,
    count_phases,
    extents,
    padded,
    producer,
    slide_of,
    tiling_of,
)
from fusile.passes.differentiate.writer import Writer, replaced
from fusile.passes.idioms.convolution.windows import Convolution, Factor, convolution_of

_MOST_WASTE = 4
"""How many times the work it may be, for places near an edge also visit the taps that miss them."""


class _Input(NamedTuple):
    """The array under a convolution's windows and their padding."""

    found: Convolution
    value: ir.Value
    slides: list[Slide]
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


def _input_of(op: Op) -> _Input | None:
    found = convolution_of(op, producer)
    if not isinstance(found, Convolution) or 0 in found.sizes.values():
        return None
    if op.type.dtype in HALVES or any(view.name == "cast" for view in found.windows.ops):
        return None
    x, starts = _unpadded(found.windows.source, found.windows.starts)
    shape, factors = type_of(x).shape, [factor for axis in found.windows.axes for factor in axis]
    slides, loops = [], []
    for axis, (size, start) in enumerate(zip(shape, starts)):
        along = [factor for factor in factors if factor.axis == axis]
        if start == 0 and (tiling := tiling_of(along, size)) is not None:
            loops += tiling
        elif (roles := _place_and_tap(found, along, axis)) and (slide := slide_of(*roles, size, start)):
            slides.append(slide)
            loops.append(slide.place)
        else:
            return None
    if count_phases(slides) > MOST_PHASES or math.prod(map(_waste, slides)) > _MOST_WASTE:
        return None
    return _Input(found, x, slides, loops)


def _unpadded(source: ir.Value, starts: list[Size]) -> tuple[ir.Value, list[Size]]:
    """The padding's own cotangent is never wanted."""
    op = producer(source)
    if op is None or op.name != "update_slice" or set(op.attributes["steps"]) != {1}:
        return source, starts
    fill = producer(op.operands[0])
    while fill is not None and fill.name in ("broadcast", "cast"):
        fill = producer(fill.operands[0])
    if fill is None or fill.name != "constant":
        return source, starts
    return op.operands[1], [start - before for start, before in zip(starts, op.attributes["starts"])]


def _place_and_tap(found: Convolution, factors: list[Factor], axis: int) -> tuple[Factor, Factor] | None:
    places, taps = ([factor for factor in factors if factor in kind] for kind in (found.places, found.taps))
    if len(places) > 1 or len(taps) > 1 or len(places) + len(taps) < len(factors):
        return None
    place, tap = (kind[0] if kind else Factor(axis, 1, 1) for kind in (places, taps))
    return place, tap


def _waste(slide: Slide) -> float:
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
    g, like = w.reshape(g, extents(of_g)), w.type_of(value)
    is_met, kept = w.op("not_equal", g, w.full(0, w.type_of(g))), [factor for factor in x.loops if factor in of_g]
    if outputs := tuple(axis for axis, factor in enumerate(of_g) if factor not in kept):
        is_met = w.op("reduce", is_met, combine="bitwise_or", axes=outputs)
    is_met = w.transpose(is_met, map([factor for factor in of_g if factor in kept].index, kept))
    lengths = list(extents(x.loops))
    for slide in x.slides:
        axis = kept.index(slide.place)
        lengths[x.loops.index(slide.place)] = like.shape[slide.axis]
        is_met = _covered(w, is_met, axis, slide, like.shape[slide.axis])
    is_met = w.reshape(w.spread(is_met, tuple(lengths), map(x.loops.index, kept)), like.shape)
    return w.op("where", w.op("bitwise_or", is_met, w.is_finite(value)), value, w.full(0, like))


def _covered(w: Writer, flags: ir.Value, axis: int, slide: Slide, length: Size) -> ir.Value:
    """Along one axis, from a flag for each window to whether any that has a place is flagged."""
    shape, rank = w.type_of(flags).shape, len(w.type_of(flags).shape)
    total, (flags, margins) = w.zeros(replaced(shape, axis, length), flags), padded(w, flags, {axis: slide.phases})
    for phase in slide.phases:
        part = w.op("reduce", _windows(w, flags, axis, margins[axis], phase), combine="bitwise_or", axes=(rank,))
        starts, steps = replaced((0,) * rank, axis, phase.first), replaced((1,) * rank, axis, slide.stride)
        total = w.op("update_slice", total, part, starts=starts, steps=steps)
    return total


def _windows(w: Writer, g: ir.Value, axis: int, margin: int, phase: Phase) -> ir.Value:
    """For each place of a phase, the results that read it, along a new last axis."""
    low, last = min(phase.shifts), len(w.type_of(g).shape)
    windows = w.along(
        w.op("window", g, axis=axis, length=max(phase.shifts) - low + 1), axis, margin + low, phase.length
    )
    return w.along(windows, last, phase.shifts.start - low, len(phase.taps), phase.shifts.step)


def _convolve(w: Writer, x: _Input, g: ir.Value, kernel: ir.Value) -> ir.Value:
    (of_kernel, of_g), slides, loops = _spelt_out(x), x.slides, x.loops
    kernel, g = w.reshape(kernel, extents(of_kernel)), w.reshape(g, extents(of_g))
    letters = dict(zip(dict.fromkeys([*of_g, *of_kernel]), string.ascii_letters))
    parts = [*of_g, *(slide.tap for slide in slides)], of_kernel, loops
    subscripts = "{},{}->{}".format(*("".join(letters[factor] for factor in part) for part in parts))

    g, margins = padded(w, g, {of_g.index(slide.place): slide.phases for slide in slides})

    def convolve(phases: tuple[Phase, ...]) -> ir.Value:
        windows, taps = g, kernel
        for slide, phase in zip(slides, phases):
            at = of_g.index(slide.place)
            windows = _windows(w, windows, at, margins[at], phase)
            taps = w.along(taps, of_kernel.index(slide.tap), phase.taps.start, len(phase.taps), phase.taps.step)
        return w.op("contract", windows, taps, subscripts=subscripts)

    return by_phases(w, type_of(x.value), slides, convolve)

"""The cotangent of an array under windows that lie a stride apart, as a pooling's or a spectrogram's do.

Transposing op by op would store zeros for all the windows in between.
"""

from __future__ import annotations

import functools
import itertools
import math

from mlir import ir

from fusile.dialects.reading import Op, type_of
from fusile.dialects.sizes import Size, product
from fusile.dialects.types import TensorType
from fusile.passes.differentiate.phases import (
    MOST_PHASES,
    Phase,
    by_phases,
    count_phases,
    extents,
    padded,
    producer,
    slide_of,
    tiling_of,
)
from fusile.passes.differentiate.transposes import is_short_window
from fusile.passes.differentiate.writer import Writer, replaced
from fusile.passes.idioms.convolution.windows import Factor, Windows, windows_of

_MOST_TAPS = 32
"""Each is written out."""


def pull_pooling(w: Writer, op: Op, g: ir.Value) -> tuple[ir.Value, ir.Value] | None:
    """For a slice that leaves such windows: the array under them, and a term of its cotangent."""
    windows = windows_of(op.result, producer) if any(step > 1 for step in op.attributes["steps"]) else None
    if not isinstance(windows, Windows) or any(view.name == "cast" for view in windows.ops) or 0 in op.type.shape:
        return None
    factors = [factor for axis in windows.axes for factor in axis]
    if (term := _collect(w, windows, factors, g)) is not None:
        return windows.source, term
    if all(is_short_window(view) for view in windows.ops if view.name == "window"):
        return None  # A scatter is slower than adding a few shifted arrays.
    return windows.source, _scatter(w, windows, factors, g)


def _collect(w: Writer, windows: Windows, factors: list[Factor], g: ir.Value) -> ir.Value | None:
    """Along an axis where windows abut this is a reshape, and along any other a sum of taps for each phase."""
    shape = type_of(windows.source).shape
    slides, loops, covered = [], [], shape
    for axis, start in enumerate(windows.starts):
        own = [factor for factor in factors if factor.axis == axis]
        if start == 0 and (tiling := tiling_of(own, size := product(extents(own)))) is not None:
            loops += tiling
            covered = replaced(covered, axis, size)
            continue
        # Places and taps play the same part here, so the shorter loop is the one to write out.
        own.sort(key=lambda factor: factor.extent if isinstance(factor.extent, int) else math.inf)
        if len(own) != 2 or not (slide := slide_of(own[1], own[0], shape[axis], start)):
            return None
        slides.append(slide)
        loops.append(slide.place)
    taps = math.prod(sum(len(phase.taps) for phase in slide.phases) for slide in slides)
    if count_phases(slides) > MOST_PHASES or taps > _MOST_TAPS:
        return None
    g = _arranged(w, w.widened(g) if slides else g, factors, loops + [slide.tap for slide in slides])
    add_taps = functools.partial(_add_taps, w, g, [loops.index(slide.place) for slide in slides])
    g = by_phases(w, TensorType(covered, w.type_of(g).dtype), slides, add_taps)
    if covered == shape:
        return g
    return w.op("update_slice", w.zeros(shape, g), g, starts=(0,) * len(shape), steps=(1,) * len(shape))


def _add_taps(w: Writer, g: ir.Value, places: list[int], phases: tuple[Phase, ...]) -> ir.Value:
    """The sum of the taps that fall on one phase. They are the last axes of `g`, in the order of their `places`."""
    rank, terms = len(w.type_of(g).shape) - len(places), []
    for taps in itertools.product(*(zip(phase.taps, phase.shifts) for phase in phases)):
        term = g
        for axis, (tap, _) in enumerate(taps, rank):
            term = w.along(term, axis, tap, 1)
        reach = {
            axis: [phase._replace(shifts=range(shift, shift + 1))]
            for axis, phase, (_, shift) in zip(places, phases, taps)
        }
        term, margins = padded(w, w.reshape(term, w.type_of(g).shape[:rank]), reach)
        for axis, (phase,) in reach.items():
            term = w.along(term, axis, margins[axis] + phase.shifts.start, phase.length)
        terms.append(term)
    return functools.reduce(w.add, terms)


def _scatter(w: Writer, windows: Windows, factors: list[Factor], g: ir.Value) -> ir.Value:
    """Add each element at its place, by an index for each axis that the windows do not take whole."""
    shape, g = type_of(windows.source).shape, w.widened(g)
    whole = {
        axis: tiling
        for axis, (size, start) in enumerate(zip(shape, windows.starts))
        if start == 0 and (tiling := tiling_of([x for x in factors if x.axis == axis], size)) is not None
    }
    loops = [factor for factor in factors if factor.axis not in whole]
    grid = extents(loops)

    def everywhere(size: Size) -> ir.Value:
        return w.spread(w.op("size", value=size), grid, ())

    indices = {axis: everywhere(start) for axis, start in enumerate(windows.starts) if axis not in whole}
    for number, loop in enumerate(loops):
        offset = w.op("multiply", w.positions(grid, number), everywhere(loop.step))
        indices[loop.axis] = w.op("add", indices[loop.axis], offset)
    g = _arranged(w, g, factors, [*loops, *itertools.chain(*whole.values())])
    g = w.reshape(g, (*grid, *(shape[axis] for axis in whole)))
    return w.op("scatter", w.zeros(shape, g), g, *indices.values(), axes=tuple(indices), combine="add")


def _arranged(w: Writer, g: ir.Value, factors: list[Factor], order: list[Factor]) -> ir.Value:
    return w.transpose(w.reshape(g, extents(factors)), map(factors.index, order))

"""How a convolution is restated for a CPU before fusion."""

from __future__ import annotations

from collections.abc import Mapping

from mlir import ir

from fusile.dialects.reading import Op
from fusile.dialects.sizes import product, typical
from fusile.passes.decompose.chunks import even_chunk, remainder, whole_chunks
from fusile.passes.idioms.convolution.windows import Convolution, Producer, convolution_of
from fusile.passes.rewrite import Rewriter, Rule
from fusile.passes.target import ENOUGH_ROWS, CpuTarget, Target
from fusile.passes.tiling.cpu.direct import FEWEST_CHANNELS
from fusile.passes.tiling.cpu.places import WIDEST_STRIDE

_FEW_RESULTS, _FEW_OUTPUTS = 1 << 15, 128
"""Fewer make too few tiles to share among threads."""
_CHUNK = "Z"
"""The label of the chunks, which also says that a sum is split already."""
_LEAST_CHUNK = 1024
"""Terms, which outweigh storing a partial sum and adding it later."""
_FEWEST_PLACES = 6
_WORTH_A_COPY = 64
"""Results that read each element."""


def has_channels(found: Convolution, hints: Mapping[str, int]) -> bool:
    """Whether a CPU's tiles suit it. With one channel in all, plain loops do as well."""
    if not found.slides or typical(found.outputs, hints) > 1 or typical(found.groups, hints) >= FEWEST_CHANNELS:
        return bool(found.slides)
    # Vectors then run along the places, which must be contiguous, or nearly, and enough.
    place, tap = max(found.slides, key=lambda slide: slide[0].axis)
    if place.axis != len(found.windows.starts) - 1 or 1 not in (place.step, tap.step):
        return False
    inputs = typical(product(tap.extent for tap in found.summed_channels), hints)
    is_near = place.step in range(1, WIDEST_STRIDE + 1)
    return is_near and inputs >= FEWEST_CHANNELS and typical(place.extent, hints) >= _FEWEST_PLACES


def staged_array(op: Op, producer: Producer, hints: Mapping[str, int], target: Target) -> ir.Value | None:
    """The array under a contraction's windows, if its kernel computes that into cache."""
    found = convolution_of(op, producer) if isinstance(target, CpuTarget) else None
    return found.windows.source if isinstance(found, Convolution) and has_channels(found, hints) else None


def unless_convolution(rule: Rule) -> Rule:
    """For a CPU's rules that take a contraction to be a product of matrices."""

    def guarded(r: Rewriter, op: Op) -> ir.Value | None:
        found = convolution_of(op, r.producers.get)
        return None if isinstance(found, Convolution) and has_channels(found, r.symbols) else rule(r, op)

    return guarded


def gather_places(r: Rewriter, op: Op) -> ir.Value | None:
    """Windows of one element under a stride are copied side by side, which leaves a plain product of matrices."""
    found = convolution_of(op, r.producers.get)
    if not isinstance(found, Convolution) or found.slides or r.typical(found.outputs) < _WORTH_A_COPY:
        return None
    if all(place.step == 1 for place in found.places) or any(tap.step != 1 for tap in found.taps):
        return None
    operands = list(op.operands)
    operands[found.side] = r.op("stored", operands[found.side])
    return r.op("contract", *operands, **op.attributes)


def split_long_sum(r: Rewriter, op: Op) -> ir.Value | None:
    """A weight gradient has few results and many terms. Threads take chunks of those, which the shape alone fixes."""
    found = convolution_of(op, r.producers.get)
    if not isinstance(found, Convolution) or not has_channels(found, r.symbols):
        return None
    (mine, theirs, result), sizes = found.labels, found.sizes
    results, depth = r.typical(op.type.size), r.typical(product(tap.extent for tap in found.taps))
    summed = [(label, axis) for label, axis in zip(mine, found.windows.axes) if label not in result and axis]
    if results >= _FEW_RESULTS or depth < 2 * _LEAST_CHUNK or r.typical(found.outputs * found.groups) > _FEW_OUTPUTS:
        return None
    if _CHUNK in sizes:
        return None
    label, (slowest, *faster) = summed[0]
    count, unit = r.typical(slowest.extent), product(factor.extent for factor in faster)
    least = max(count // (2 * ENOUGH_ROWS), -(-_LEAST_CHUNK * count // depth))
    size = even_chunk(slowest.extent, least)
    if 2 * size > count:
        return None
    windows, kernel = op.operands[found.side], op.operands[1 - found.side]
    pairs = (windows, mine.index(label)), (kernel, theirs.index(label))
    subscripts = f"{mine},{theirs}".replace(label, _CHUNK + label) + f"->{_CHUNK}{result}"
    partials = r.op("contract", *(whole_chunks(r, x, axis, size * unit) for x, axis in pairs), subscripts=subscripts)
    total = r.op("reduce", partials, combine="add", axes=(0,))
    if slowest.extent % size == 0:
        return total
    rest = (remainder(r, x, axis, size * unit) for x, axis in pairs)
    return r.op("add", total, r.op("contract", *rest, subscripts=f"{mine},{theirs}->{result}"))

"""How a convolution is restated before fusion, and which array must then be in memory for it."""

from __future__ import annotations

import string
from collections.abc import Mapping

from mlir import ir

from fusile.dialects.opdef import Role
from fusile.dialects.reading import Op
from fusile.dialects.sizes import product, typical
from fusile.dialects.types import FLOAT32, HALVES, DType
from fusile.passes.decompose.chunks import even_chunk, remainder, whole_chunks
from fusile.passes.idioms.convolution.windows import Convolution, Producer, convolution_of
from fusile.passes.rewrite import Rewriter
from fusile.passes.target import ENOUGH_ROWS, CpuTarget, Target
from fusile.passes.tiling.cpu_indirect import fills_vectors
from fusile.passes.tiling.cpu_winograd import pays

_FEW_RESULTS, _FEW_OUTPUTS = 1 << 15, 128
"""Fewer make too few tiles to share among threads."""
_LEAST_CHUNK = 1024
"""Terms, which outweigh storing a partial sum and adding it later."""


def is_implicit_product(found: Convolution, dtype: DType, hints: Mapping[str, int], target: Target) -> bool:
    """Whether enough results share each window to fill a tile."""
    outputs = typical(found.outputs, hints)
    if not isinstance(target, CpuTarget):
        return outputs > 1 and bool(found.places)
    has_loops = len(found.taps) > 1 or len(found.places) > 2
    return has_loops and bool(found.places) and fills_vectors(target, FLOAT32 if dtype in HALVES else dtype, outputs)


def suits_winograd(found: Convolution, dtype: DType, hints: Mapping[str, int]) -> bool:
    slides = [(place, tap) for place, tap in found.slides if tap.step in (place.step, -place.step)]
    places, taps = [place for place, _ in slides], [tap for _, tap in slides]
    channels = [tap.extent for tap in found.taps if tap not in taps]
    images = product(place.extent for place in found.places if place not in places)
    return len(channels) == 1 and pays(
        FLOAT32 if dtype in HALVES else dtype,
        typical(images, hints),
        [typical(place.extent, hints) for place in places],
        [tap.extent for tap in taps],
        channels[0],
        typical(found.outputs, hints),
    )


def read_in_place(op: Op, producer: Producer, hints: Mapping[str, int], target: Target) -> ir.Value | None:
    """The array under a contraction's windows, if a CPU reads it where it lies. It is then stored, padding and all."""
    found = convolution_of(op, producer)
    if not isinstance(target, CpuTarget) or not isinstance(found, Convolution):
        return None
    if not is_implicit_product(found, op.type.dtype, hints, target):
        return None
    value = found.windows.source
    while (view := producer(value)) is not None and view.definition.role is Role.REINDEX:
        (value,) = view.operands
    is_padding = view is not None and view.name == "update_slice"
    return None if is_padding and suits_winograd(found, op.type.dtype, hints) else value


def convert_before_windows(r: Rewriter, op: Op) -> ir.Value | None:
    """Each element is then converted once, and not once for each window that has it."""
    found = convolution_of(op, r.producers.get)
    if not isinstance(found, Convolution) or all(view.name != "cast" for view in found.windows.ops):
        return None
    x, views = found.windows.source, found.windows.ops
    for view in sorted(views, key=lambda view: view.name != "cast"):
        x = r.op(view.name, x, **view.attributes)
    operands = list(op.operands)
    operands[found.side] = x
    return r.op("contract", *operands, **op.attributes)


def split_long_sum(r: Rewriter, op: Op, target: CpuTarget) -> ir.Value | None:
    """A weight gradient has few results and many terms. Threads take chunks of those, which the shape alone fixes."""
    found = convolution_of(op, r.producers.get)
    if not isinstance(found, Convolution) or not is_implicit_product(found, op.type.dtype, r.symbols, target):
        return None
    (mine, theirs, result), sizes = found.labels, found.sizes
    results, depth = r.typical(op.type.size), r.typical(product(tap.extent for tap in found.taps))
    summed = [(label, axis) for label, axis in zip(mine, found.windows.axes) if label not in result and axis]
    is_shared = r.typical(product(sizes[label] for label in result if label in mine and label in theirs)) > 1
    if results >= _FEW_RESULTS or depth < 2 * _LEAST_CHUNK or is_shared or r.typical(found.outputs) > _FEW_OUTPUTS:
        return None
    label, (slowest, *faster) = summed[0]
    count, unit = r.typical(slowest.extent), product(factor.extent for factor in faster)
    least = max(count // (2 * ENOUGH_ROWS), -(-_LEAST_CHUNK * count // depth))
    size = even_chunk(slowest.extent, least)
    chunk = next((letter for letter in string.ascii_letters if letter not in sizes), None)
    if 2 * size > count or chunk is None:
        return None
    windows, kernel = op.operands[found.side], op.operands[1 - found.side]
    pairs = (windows, mine.index(label)), (kernel, theirs.index(label))
    subscripts = f"{mine},{theirs}".replace(label, chunk + label) + f"->{chunk}{result}"
    partials = r.op("contract", *(whole_chunks(r, x, axis, size * unit) for x, axis in pairs), subscripts=subscripts)
    total = r.op("reduce", partials, combine="add", axes=(0,))
    if slowest.extent % size == 0:
        return total
    rest = (remainder(r, x, axis, size * unit) for x, axis in pairs)
    return r.op("add", total, r.op("contract", *rest, subscripts=f"{mine},{theirs}->{result}"))

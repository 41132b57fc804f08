"""Convolution, written as pad, window and contract."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence

from mlir import ir

from fusile.dialects import reading
from fusile.dialects.opdef import Role
from fusile.dialects.reading import Op
from fusile.dialects.sizes import exact_quotient, product, typical
from fusile.dialects.types import FLOAT32, HALVES, DType
from fusile.passes.idioms.convolution.rules import has_channels
from fusile.passes.idioms.convolution.windows import Convolution, Factor, Producer, convolution_of
from fusile.passes.idioms.finding import Finding
from fusile.passes.target import CpuTarget, Target
from fusile.passes.tiling.cpu.winograd import Axis, count_phases, pays
from fusile.passes.tiling.cpu.winograd_sum import sum_pays

_DEEPEST = 6


def find_convolutions(module: ir.Module, target: Target) -> Iterator[Finding]:
    hints = reading.symbols(module)
    for function in reading.functions(module).values():
        ops = {op.result: op for op in function.steps if isinstance(op, Op)}
        for op in ops.values():
            found = convolution_of(op, ops.get) if op.name == "contract" else None
            if isinstance(found, Convolution):
                yield Finding("convolution", op.location, True, _describe(found, op.type.dtype, hints, target))
            elif reason := found or _near_miss(op, ops.get):
                yield Finding("convolution", op.location, False, reason)


def _describe(found: Convolution, dtype: DType, hints: Mapping[str, int], target: Target) -> str:
    shape = "x".join(str(tap.extent) for _, tap in found.slides) or "1"
    if not isinstance(target, CpuTarget):
        method = "an implicit matrix product" if found.outputs != 1 else "a direct sum over each window"
    elif not found.slides:
        method = "a matrix product"
    elif not has_channels(found, hints):
        method = "a direct sum over each window, as it has too few channels for tiles"
    elif form := _winograd_form(found, FLOAT32 if dtype in HALVES else dtype, hints):
        method = f"Winograd's {form}, and the direct method where a result is not finite"
    elif found.outputs == 1:
        method = "the direct method"
    else:
        method = "an implicit matrix product"
    return f"windows of {shape}, by {method}"


def _winograd_form(found: Convolution, dtype: DType, hints: Mapping[str, int]) -> str | None:
    """How many results a patch makes from how many taps, if that method pays."""
    sliding, summed = [place for place, _ in found.slides], [tap.extent for tap in found.summed_channels]
    fixed = typical(product(place.extent for place in found.places if place not in sliding), hints)
    groups, outputs = typical(found.groups, hints), typical(found.outputs, hints)
    axes = _axes(found.slides, hints)
    if len(summed) == 1 and pays(dtype, fixed, axes, summed[0], outputs):
        sides = [(axis.made, axis.size) for axis in axes]
    else:
        axes = _axes([(tap, place) for place, tap in found.slides if tap.step != -place.step], hints)
        if not sum_pays(dtype, groups, typical(product(summed), hints), axes, fixed, outputs):
            return None
        sides = [(axis.size, axis.made) for axis in axes]
    results, taps = ("x".join(map(str, side)) for side in zip(*sides))
    return f"F({results}, {taps})" + " for each phase of the stride" * (count_phases(axes) > 1)


def _axes(slides: Sequence[tuple[Factor, Factor]], hints: Mapping[str, int]) -> list[Axis]:
    """From pairs of a long loop and a short one. There are none if any pair does not fit."""
    axes = []
    for long, short in slides:
        stride = 1 if short.step == -long.step else exact_quotient(long.step, short.step)
        if not isinstance(stride, int) or not isinstance(short.extent, int):
            return []
        axes.append(Axis(typical(long.extent, hints), short.extent, stride))
    return axes


def _near_miss(op: Op, producer: Producer) -> str | None:
    if op.name == "contract" and any(_has_windows(x, producer, _DEEPEST) for x in op.operands):
        return "the windows are computed on before they are contracted: do that to the array before it is windowed"
    if op.name == "reduce" and op.attributes["combine"] == "add" and (terms := producer(op.operands[0])):
        if terms.name == "multiply" and any(_has_windows(x, producer, _DEEPEST) for x in terms.operands):
            return "the windows are multiplied and then summed: np.einsum or np.tensordot gets a convolution's tiles"
    return None


def _has_windows(value: ir.Value, producer: Producer, depth: int) -> bool:
    op = producer(value)
    if op is None or not depth or op.definition.role not in (Role.MAP, Role.REINDEX):
        return False
    return op.name == "window" or any(_has_windows(x, producer, depth - 1) for x in op.operands)

"""Convolution, written as pad, window and contract."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

from mlir import ir

from fusile.dialects import reading
from fusile.dialects.opdef import Role
from fusile.dialects.reading import Op
from fusile.dialects.sizes import product, typical
from fusile.dialects.types import FLOAT32, HALVES, DType
from fusile.passes.idioms.convolution.rules import has_channels
from fusile.passes.idioms.convolution.windows import Convolution, Producer, convolution_of
from fusile.passes.idioms.finding import Finding
from fusile.passes.target import CpuTarget, Target
from fusile.passes.tiling.cpu.winograd import POINTS, pays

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
    elif _suits_winograd(found, dtype, hints):
        made = "x".join(str(POINTS + 1 - tap.extent) for _, tap in found.slides)
        method = f"Winograd's F({made}, {shape}), and the direct method where a result is not finite"
    elif found.outputs == 1:
        method = "the direct method, with vectors along the groups"
    else:
        method = "an implicit matrix product, with vectors along the output channels"
    return f"windows of {shape}, by {method}"


def _suits_winograd(found: Convolution, dtype: DType, hints: Mapping[str, int]) -> bool:
    places, taps = zip(*found.slides)
    channels = [tap.extent for tap in found.taps if tap not in taps]
    if len(channels) != 1 or any(tap.step not in (place.step, -place.step) for place, tap in found.slides):
        return False
    return pays(
        FLOAT32 if dtype in HALVES else dtype,
        typical(product(place.extent for place in found.places if place not in places), hints),
        [typical(place.extent, hints) for place in places],
        [tap.extent for tap in taps],
        channels[0],
        typical(found.outputs, hints),
    )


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

"""The attributes in which the `fused` stage records its decisions."""

from __future__ import annotations

from collections.abc import Sequence

from mlir import ir

from fusile.dialects import codec
from fusile.dialects.control import Call
from fusile.dialects.opdef import Kind, require
from fusile.dialects.reading import Function, Step, attribute, type_of
from fusile.dialects.reindexing import Index

ANCHOR = "fusile.anchor"
"""On a kernel: what gives it its loops."""
INDICES = "fusile.indices"
"""On a kernel: the loop variables of each result. Results share a loop where they share a name."""
REASON = "fusile.reason"
"""On a kernel: why its first result is stored."""
OVERWRITABLE = "fusile.overwritable"
"""On a kernel's argument: a result may be stored in this argument's memory."""
BUFFERS = "fusile.buffers"
"""On an op outside the kernels: the memory of each result, as `argument0`, `result0` or `temporary0`."""
TEMPORARIES = "fusile.temporaries"
"""On `main`: the size of each temporary, in bytes."""

CHAIN = "chain"
"""The anchor of a kernel whose contractions feed one another."""
WHOLE = "whole"
"""The stem of a function that is fused as it stands, as an FFT is, and the anchor of its kernels.

Transforms keep a function's stem, and later passes handle it once however many calls it has. It has one result, and
only maps and reindexings, which `stored` cuts into stages. Each stage is a stack that is reshaped into rows, along the
last axis, and reads only the same row of the stage before.
"""
GROUPS = "grouped product"
"""The anchor of a kernel whose root is a product over groups of rows."""
IN_PLACE_ANCHORS = ("update", "scatter")
SPECIAL_ANCHORS = (*IN_PLACE_ANCHORS, "cumulate", "sort")


def kernel_attributes(anchor: str, indices: Sequence[Index], reason: str) -> dict[str, ir.Attribute]:
    return {
        ANCHOR: codec.encode(Kind.TEXT, anchor),
        INDICES: _encoded(indices),
        REASON: codec.encode(Kind.TEXT, reason),
    }


def _encoded(indices: Sequence[Index]) -> ir.Attribute:
    return ir.ArrayAttr.get([codec.encode(Kind.SIZES, index) for index in indices])


def mark_chain(function: Function, indices: Sequence[Index]) -> None:
    """Before fusion: the function is to be one kernel, just as it stands."""
    function.operation.attributes[INDICES] = _encoded(indices)


def is_chain(function: Function) -> bool:
    return INDICES in function.operation.attributes and not is_kernel(function)


def calls_whole(step: Step) -> bool:
    """An empty one is inlined, and then folds away."""
    return isinstance(step, Call) and step.body.stem == WHOLE and type_of(step.results[0]).size != 0


def is_kernel(function: Function) -> bool:
    return ANCHOR in function.operation.attributes


def anchor_of(kernel: Function) -> str:
    anchor = attribute(kernel.operation, ANCHOR, Kind.TEXT)
    require(anchor and INDICES in kernel.operation.attributes, f"{kernel.name} is not a kernel: run fuse first")
    return anchor


def indices_of(kernel: Function) -> list[Index]:
    return [codec.decode(Kind.SIZES, index) for index in kernel.operation.attributes[INDICES]]


def buffers_of(operation: ir.Operation) -> list[str]:
    require(BUFFERS in operation.attributes, f"{operation.name} has no buffers: run plan-memory first")
    return attribute(operation, BUFFERS, Kind.TEXT).split()

"""Algebraic simplification. No rule changes a result's bits: `x + 0` stays, because it turns -0.0 into 0.0."""

from __future__ import annotations

import math

import numpy as np
from mlir import ir

from fusile.dialects.array import OPS
from fusile.dialects.elementwise import identity, neutral
from fusile.dialects.interpreter import evaluate
from fusile.dialects.opdef import OpDef, Role
from fusile.dialects.reading import Op
from fusile.dialects.reindexing import slice_source
from fusile.dialects.segments import SEGMENTED
from fusile.dialects.sizes import Size, is_nonnegative
from fusile.dialects.types import BOOL, FLOAT32, FLOAT64, kind_of
from fusile.passes.rewrite import Rewriter, Rule, rewrite
from fusile.passes.target import Target

# NumPy computes these exactly as kernels do. A math function may differ in its last bit, and a value must not depend on
# whether it was folded.
_EXACT = (
    "add subtract multiply divide sqrt negative absolute equal not_equal less less_equal floor ceil trunc rint "
    "bitwise_and bitwise_or bitwise_xor invert left_shift right_shift floor_divide remainder cast bitcast"
).split()


def simplify(module: ir.Module, target: Target) -> ir.Module:
    """Fold constants, drop ops that do nothing, and merge chains of reindexing."""
    return rewrite(module, RULES, merge=True)


def fold_empty(r: Rewriter, op: Op) -> ir.Value | None:
    """No later pass has to think about an axis that is known to be empty."""
    if 0 in op.type.shape:
        return r.op("empty", shape=op.type.shape, dtype=op.type.dtype)
    empty = [0 in r.type_of(operand).shape for operand in op.operands]
    if not any(empty):
        return None
    if op.name in ("update_slice", "scatter", *SEGMENTED, "concatenate"):
        return op.operands[empty.index(False)]
    return r.splat(identity(op.attributes["combine"], op.type.dtype) if op.name == "reduce" else 0, op.type)


def fold_constants(r: Rewriter, op: Op) -> ir.Value | None:
    constants = [r.constant_of(operand) for operand in op.operands]
    if any(constant is None for constant in constants):
        return None
    if op.definition.role is Role.REINDEX:
        return r.splat(constants[0], op.type)
    if op.name == "cast" and kind_of(constants[0].dtype) == "f" and kind_of(op.type.dtype) in "iu":
        return None  # Out of range, NumPy's answer depends on the machine.
    return r.splat(evaluate(op.definition, list(map(np.asarray, constants)), op.attributes, {})[()], op.type)


def drop_identity(r: Rewriter, op: Op) -> ir.Value | None:
    """A cast to the same dtype, or a reindexing that moves nothing."""
    moves = any(op.attributes.get("starts", ())) or any(step != 1 for step in op.attributes.get("steps", ()))
    permutation = list(op.attributes.get("permutation", ()))
    same = r.type_of(op.operands[-1]) == op.type and not moves and permutation == sorted(permutation)
    return op.operands[-1] if same else None


def drop_neutral_operand(r: Rewriter, op: Op) -> ir.Value | None:
    """x*1, x/1, x - 0.0, x + -0.0, and their kin."""
    dtype = op.type.dtype
    on_the_right = {"subtract": 0, "divide": 1}.get(op.name)
    bits = (neutral(op.name, dtype) if on_the_right is None else dtype.type(on_the_right)).tobytes()
    for side in (1,) if op.name in ("subtract", "divide") else (1, 0):
        constant = r.constant_of(op.operands[side])
        if constant is not None and constant.tobytes() == bits:
            return op.operands[1 - side]
    return None


def multiply_by_exact_reciprocal(r: Rewriter, op: Op) -> ir.Value | None:
    divisor = r.constant_of(op.operands[1])
    if divisor is None or divisor.dtype not in (FLOAT32, FLOAT64):
        return None
    mantissa, exponent = math.frexp(divisor)
    if abs(mantissa) != 0.5 or abs(exponent) > 100:
        return None
    return r.op("multiply", op.operands[0], r.splat(1 / divisor, op.type))


def cancel_involution(r: Rewriter, op: Op) -> ir.Value | None:
    inner = r.producer(op.operands[0], op.name)
    return None if inner is None else inner.operands[0]


def choose_known_branch(r: Rewriter, op: Op) -> ir.Value | None:
    condition, chosen, otherwise = op.operands
    known = True if chosen == otherwise else r.constant_of(condition)
    return None if known is None else chosen if known else otherwise


def skip_widening(r: Rewriter, op: Op) -> ir.Value | None:
    """A cast that lost nothing need not come before another."""
    inner = r.producer(op.operands[0], "cast")
    if inner is None:
        return None
    source, middle = r.type_of(inner.operands[0]).dtype, inner.type.dtype
    widens = source == BOOL or kind_of(source) == kind_of(middle) and source.itemsize < middle.itemsize
    return r.op("cast", inner.operands[0], **op.attributes) if widens else None


def merge_reindexings(r: Rewriter, op: Op) -> ir.Value | None:
    inner = r.producer(op.operands[0], op.name)
    if inner is None:
        return None
    first, merged = inner.attributes, dict(op.attributes)
    if op.name == "slice":
        merged["starts"] = slice_source(merged["starts"], first["starts"], first["steps"])
        merged["steps"] = tuple(a * b for a, b in zip(merged["steps"], first["steps"]))
    elif op.name == "transpose":
        merged["permutation"] = tuple(first["permutation"][axis] for axis in merged["permutation"])
    elif op.name == "broadcast":
        merged["axes"] = tuple(merged["axes"][axis] for axis in first["axes"])
    return r.op(op.name, inner.operands[0], **merged)


def read_what_was_written(r: Rewriter, op: Op) -> ir.Value | None:
    update = r.producer(op.operands[0], "update_slice")
    if update is None or r.type_of(update.operands[1]) != op.type:
        return None
    return update.operands[1] if all(update.attributes[k] == op.attributes[k] for k in ("starts", "steps")) else None


def read_one_of_joined(r: Rewriter, op: Op) -> ir.Value | None:
    """One number of a list such as a shape, which may be a constant even if the others are not."""
    joined = r.producer(op.operands[0], "concatenate") if op.type.shape == (1,) else None
    if joined is None or not isinstance(start := op.attributes["starts"][0], int):
        return None
    (length,) = r.type_of(joined.operands[0]).shape
    if not isinstance(length, int) or not isinstance(r.type_of(op.operands[0]).shape[0], int):
        return None
    part, start = (joined.operands[0], start) if start < length else (joined.operands[1], start - length)
    return r.op("slice", part, starts=(start,), steps=(1,), shape=(1,))


def skip_overwritten(r: Rewriter, op: Op) -> ir.Value | None:
    """Not if the earlier update has been read, as both could then not be made in place."""
    base, update = op.operands
    earlier = None if base in r.read else r.producer(base, "update_slice")
    if earlier is None or earlier.attributes != op.attributes or r.type_of(earlier.operands[1]) != r.type_of(update):
        return None
    return r.op("update_slice", earlier.operands[0], update, **op.attributes)


def scale_by_constant(r: Rewriter, op: Op) -> ir.Value | None:
    """A factor that is known to be finite cannot spoil the other's zero. The sign of that zero is of no account."""
    known = [r.constant_of(operand) for operand in op.operands]
    if any(constant is not None and constant == 0 for constant in known):
        return r.splat(0, op.type)
    is_finite = any(constant is not None and np.isfinite(constant) for constant in known)
    return r.op("multiply", *op.operands) if is_finite else None


def skip_clip(r: Rewriter, op: Op) -> ir.Value | None:
    """A gather or a scatter clamps its indices, so one that is clipped to the axis need not be."""
    axes = op.attributes["axes"]
    for number, axis in enumerate(axes, len(op.operands) - len(axes)):
        clip = r.producer(op.operands[number], "minimum") or r.producer(op.operands[number], "maximum")
        if clip is not None and (limit := _uniform_size(r, clip.operands[1])) is not None:
            last = r.type_of(op.operands[0]).shape[axis] - 1
            if is_nonnegative(limit - last if clip.name == "minimum" else -limit):
                operands = [*op.operands[:number], clip.operands[0], *op.operands[number + 1 :]]
                return r.op(op.name, *operands, **op.attributes)
    return None


def _uniform_size(r: Rewriter, value: ir.Value) -> Size | None:
    """What every element of an integer array is, if that is known."""
    if (constant := r.constant_of(value)) is not None:
        return int(constant)
    spread = r.producer(value, "broadcast")
    size = r.producer(spread.operands[0] if spread else value, "size")
    return None if size is None else size.attributes["value"]


def drop_passing_check(r: Rewriter, op: Op) -> ir.Value | None:
    failed = r.constant_of(op.operands[0])
    return op.operands[0] if failed is not None and not failed else None


def fold_known_size(r: Rewriter, op: Op) -> ir.Value | None:
    return r.splat(op.attributes["value"], op.type) if isinstance(op.attributes["value"], int) else None


_BY_NAME: list[tuple[str, Rule]] = [
    ("cast bitcast broadcast transpose reshape slice update_slice stop_gradient", drop_identity),
    ("add subtract multiply divide bitwise_and bitwise_or bitwise_xor", drop_neutral_operand),
    ("divide", multiply_by_exact_reciprocal),
    ("negative invert", cancel_involution),
    ("where", choose_known_branch),
    ("cast", skip_widening),
    ("broadcast transpose reshape slice", merge_reindexings),
    ("slice", read_what_was_written),
    ("slice", read_one_of_joined),
    ("update_slice", skip_overwritten),
    ("gather scatter", skip_clip),
    ("scale", scale_by_constant),
    ("check", drop_passing_check),
    ("size", fold_known_size),
]


def _rules_for(definition: OpDef) -> list[Rule]:
    rules: list[Rule] = [fold_empty] if definition.has_result and definition.name != "empty" else []
    if definition.role is Role.REINDEX or definition.name in _EXACT:
        rules.append(fold_constants)
    return rules + [rule for names, rule in _BY_NAME if definition.name in names.split()]


RULES = {name: _rules_for(definition) for name, definition in OPS.items()}

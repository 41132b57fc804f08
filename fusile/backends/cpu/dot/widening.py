"""The elementwise ops of a decoding, with narrow integers in lanes as wide as the floats that they become.

A vector of them is widened to int32 as soon as it is computed with, and stays so. Widening is then part of its load,
and no shift of bytes has to be made from those of wider lanes.
"""

from __future__ import annotations

import numpy as np

from fusile.backends.cpu import casts, elementwise
from fusile.backends.cpu.emit import Val
from fusile.dialects.elementwise import ELEMENTWISE
from fusile.dialects.reading import Op, type_of
from fusile.dialects.types import FLOAT16, INT32, DType, kind_of

_IN_RANGE = ("bitwise_and", "bitwise_or", "bitwise_xor", "right_shift", "maximum", "minimum")
_WRAPPING = ("add", "subtract", "multiply", "negative", "invert", "left_shift")


def apply(op: Op, operands: list[Val]) -> Val:
    """An operand or the result may be an int32 in the place of a narrower integer."""
    emit, dtype, source = operands[0].emit, op.type.dtype, type_of(op.operands[-1]).dtype
    is_vector = any(x.lanes > 1 for x in operands)
    if op.name == "where" and operands[0].known is not None:
        return operands[1 if operands[0].known else 2]
    if op.name == "cast":
        if is_vector and _is_narrow(dtype) and kind_of(source) in "iu":
            return _wrapped(emit.resize(operands[0], INT32), dtype)
        return casts.cast(operands[0], dtype)
    if op.name == "bitcast" and operands[0].dtype != source and _is_narrow(dtype):
        return _wrapped(operands[0], dtype)
    if is_vector and _is_narrow(dtype) and op.name in (*_IN_RANGE, *_WRAPPING, "where"):
        result = elementwise.apply(op.name, *(casts.cast(x, INT32) if _is_narrow(x.dtype) else x for x in operands))
        return _wrapped(result, dtype) if op.name in _WRAPPING else result
    operands = [casts.cast(x, type_of(declared).dtype) for x, declared in zip(operands, op.operands)]
    if op.name == "bitcast":
        return emit.bitcast(operands[0], dtype)
    if all(x.known is not None and kind_of(x.dtype) in "biu" for x in operands):
        with np.errstate(all="ignore"):
            return emit.constant(ELEMENTWISE[op.name].evaluate(*(np.asarray(x.known) for x in operands)), dtype)
    return elementwise.apply(op.name, *operands)


def spread_half(x: Val, lanes: int) -> Val:
    """A float16 in every lane. Converted alone, it would be put into a register that some sum may be busy with."""
    bits = x.emit.splat(x.emit.bitcast(x, np.dtype(np.uint16)), lanes)
    return x.emit.bitcast(x.emit.op("llvm.freeze", bits.dtype, lanes, bits), FLOAT16)


def _is_narrow(dtype: DType) -> bool:
    return kind_of(dtype) in "iu" and dtype.itemsize < INT32.itemsize


def _wrapped(x: Val, dtype: DType) -> Val:
    """An int32 brought into the range of `dtype`. LLVM drops this where it knows the bits."""
    spare = 8 * (INT32.itemsize - dtype.itemsize)
    return x << spare >> spare if dtype.kind == "i" else x & int(np.iinfo(dtype).max)

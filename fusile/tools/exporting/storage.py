"""Moving Python's numbers in and out of memory that has one of NumPy's dtypes."""

from __future__ import annotations

from typing import Any

import ml_dtypes
import numpy as np
from llvmlite import ir

from fusile.dialects import types
from fusile.dialects.types import BOOL, FLOAT32, FLOAT64, DType, part_dtype
from fusile.tools.exporting.arithmetic import Arithmetic
from fusile.tools.exporting.code import Complex, Native, value_of
from fusile.tools.exporting.emitting import DOUBLE, FLOAT, WORD

_FLOATS = {FLOAT32: FLOAT, FLOAT64: DOUBLE}


def load(code: Arithmetic, pointer: ir.Value, dtype: DType) -> Any:
    """What `item()` gives."""
    f = code.f
    if dtype.kind == "c":
        part = part_dtype(dtype)
        return Complex(load(code, pointer, part), load(code, f.moved(pointer, part.itemsize), part))
    if dtype in _FLOATS:
        return Native(float, f.fpext(f.load(pointer, align=1, typ=_FLOATS[dtype]), DOUBLE))
    stored = f.load(pointer, align=1, typ=ir.IntType(8 * dtype.itemsize))
    number = Native(int, (f.sext if dtype.kind == "i" else f.zext)(stored, WORD))
    if dtype == np.uint64:
        code.overflow_if(code.compare("lt", number, 0))
    if types.kind_of(dtype) == "f":
        return _widened(code, number, ml_dtypes.finfo(dtype))
    return code.truth(number) if dtype == BOOL else number


def store(code: Arithmetic, number: Any, pointer: ir.Value, dtype: DType) -> None:
    """Convert as NumPy does. An integer must already be known to fit."""
    f = code.f
    if dtype.kind == "c":
        part = part_dtype(dtype)
        for place, x in enumerate(code.parts(number)):
            store(code, x, f.moved(pointer, place * part.itemsize), part)
    elif dtype in _FLOATS:
        f.store(f.fptrunc(value_of(code.real(number)), _FLOATS[dtype]), pointer, align=1)
    else:
        whole = _narrowed(code, code.real(number), dtype) if types.kind_of(dtype) == "f" else code.integer(number)
        f.store(f.trunc(value_of(whole), ir.IntType(8 * dtype.itemsize)), pointer, align=1)


def _narrowed(code: Arithmetic, x: Any, dtype: DType) -> Any:
    """The bits of a float of 16. LLVM's own conversion would call a helper that only a C compiler's library has."""
    if dtype != np.float16:  # ml_dtypes rounds to float32 first.
        x = Native(float, code.f.fpext(code.f.fptrunc(value_of(x), FLOAT), DOUBLE))
    info, size = ml_dtypes.finfo(dtype), code.abs(x)
    infinity = (2**info.nexp - 1) << info.nmant
    exponent = code.sub(code.rshift(code.cast(int, "bitcast", size), 52), 1023)
    exponent = code.call(int, "llvm.smin.i64", code.call(int, "llvm.smax.i64", exponent, info.minexp), info.maxexp)
    # Adding a number whose last place is the narrow type's rounds to that place, and counts in it.
    large = code.lshift(code.add(exponent, 1023 + 52 - info.nmant), 52)
    places = code.sub(code.cast(int, "bitcast", code.add(size, code.cast(float, "bitcast", large))), large)
    bits = code.call(
        int, "llvm.smin.i64", code.add(code.lshift(code.sub(exponent, info.minexp), info.nmant), places), infinity
    )
    bits = code.select(code.compare("ne", x, x), infinity | 1 << (info.nmant - 1), bits)
    return code.or_(bits, code.and_(code.rshift(code.cast(int, "bitcast", x), 48), 0x8000))


def _widened(code: Arithmetic, bits: Native, info: Any) -> Any:
    """With its fields moved to a double's places, a narrow float is too small by the difference of the biases."""
    size = code.and_(bits, 0x7FFF)
    moved = code.lshift(size, 52 - info.nmant)
    finite = code.mul(code.cast(float, "bitcast", moved), 2.0 ** (1022 + info.minexp))
    is_special = code.compare("ge", size, (2**info.nexp - 1) << info.nmant)
    x = code.select(is_special, code.cast(float, "bitcast", code.or_(moved, 0x7FF << 52)), finite)
    return code.select(code.compare("gt", bits, 0x7FFF), code.neg(x), x)

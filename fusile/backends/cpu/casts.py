"""Conversions between dtypes, as `astype` does them. docs/math.md has the rule for floats that fit no integer."""

from __future__ import annotations

import numpy as np

from fusile.backends.cpu.emit import Val
from fusile.backends.cpu.math.floats import absolute, at_most, convert, from_bits, is_nan, select, unsigned
from fusile.dialects.types import (
    BFLOAT16,
    BFLOAT16_ROUNDS_ONCE,
    BOOL,
    FLOAT16,
    FLOAT32,
    FLOAT64,
    HALVES,
    INT32,
    INT64,
    DType,
    kind_of,
)

_UINT16, _UINT32, _UINT64 = np.dtype(np.uint16), np.dtype(np.uint32), np.dtype(np.uint64)


def cast(x: Val, dtype: DType) -> Val:
    emit, dtype = x.emit, np.dtype(dtype)
    if x.dtype == dtype:
        return x
    if x.known is not None and (kind_of(x.dtype) != "f" or kind_of(dtype) == "f"):
        return emit.constant(x.known, dtype, x.lanes)
    if x.dtype in HALVES:
        return cast(_from_half(x), dtype)
    if dtype == BOOL:
        return x.ne(0)
    if kind_of(dtype) != "f":
        return _float_to_integer(x, dtype) if x.dtype.kind == "f" else emit.resize(x, dtype)
    if x.dtype == BOOL:
        return emit.select(x, emit.constant(1, dtype), emit.constant(0, dtype))
    if dtype in HALVES:
        return _to_half(_on_the_way_to_half(x, dtype), dtype)
    return convert(x, dtype) if x.dtype.kind == "f" else _integer_to_float(x, dtype)


def _float_to_integer(x: Val, dtype: DType) -> Val:
    """Truncate to int32, or int64 if `dtype` has more values, then wrap. What does not fit becomes the minimum."""
    if dtype == _UINT64:
        upper = x >= 2.0**63
        wrapped = unsigned(_float_to_integer(select(upper, x - 2.0**63, x), INT64))
        return select(upper, wrapped ^ 2**63, wrapped)
    signed = INT32 if np.can_cast(dtype, INT32) else INT64
    limit = 2.0 ** (8 * signed.itemsize - 1)
    return x.emit.resize(x.emit.op("arith.fptosi", signed, x.lanes, select(absolute(x) < limit, x, -limit)), dtype)


def _integer_to_float(x: Val, dtype: DType) -> Val:
    emit = x.emit
    if x.dtype.itemsize < 4:
        x = emit.resize(x, INT32)
    if x.dtype == INT64 and dtype == FLOAT64 and x.lanes > 1 and _lacks_wide_conversions(x):
        # Each half goes into the fraction of a float. Taking those floats' leading ones away is exact.
        low = from_bits((x & (2**32 - 1)) | 0x43300000_00000000)
        high = from_bits((unsigned(x) >> 32) ^ 0x45300000_80000000)
        return (high - (2.0**84 + 2.0**63 + 2.0**52)) + low
    return emit.op("arith.sitofp" if x.dtype.kind == "i" else "arith.uitofp", dtype, x.lanes, x)


def _on_the_way_to_half(x: Val, dtype: DType) -> Val:
    """A float32 that rounds to the same `dtype` as `x` does."""
    if dtype == BFLOAT16 and not BFLOAT16_ROUNDS_ONCE:
        return cast(x, FLOAT32)
    if x.dtype.kind != "f":
        # An integer that float32 must round is infinite as a float16.
        if dtype == FLOAT16 or x.dtype.itemsize < 4:
            return cast(x, FLOAT32)
        if x.dtype.itemsize == 8:
            huge = x >= 2**53 if x.dtype == _UINT64 else unsigned(x + 2**53) >= 2**54
            x = select(huge, _round_to_odd(x, 11), x)
        x = cast(x, FLOAT64)
    if x.dtype == FLOAT32:
        return x
    # 13 digits are two more than float16 has, and few enough that float32 holds them even among its subnormals.
    return convert(from_bits(_round_to_odd(unsigned(x), 40)), FLOAT32)


def _round_to_odd(bits: Val, dropped: int) -> Val:
    """Clear the low bits, and set the next if any was set. Rounding off two more is then as good as rounding once."""
    mask = (1 << dropped) - 1
    return (bits | ((bits & mask) + mask)) & ~mask


def _from_half(x: Val) -> Val:
    if x.dtype == FLOAT16 and _converts_float16(x):
        return convert(x, FLOAT32)
    bits = x.emit.resize(unsigned(x), _UINT32)
    if x.dtype == BFLOAT16:
        return from_bits(bits << 16)
    magnitude = bits & 0x7FFF
    subnormal = unsigned(from_bits(magnitude | 0x3F000000) - 0.5)  # The last place of 0.5 is float16's least step.
    rebiased = (magnitude << 13) + ((127 - 15) << 23)
    wide = select(magnitude < 0x400, subnormal, select(magnitude < 0x7C00, rebiased, rebiased | 0x7F800000))
    return from_bits(wide | ((bits ^ magnitude) << 16))


def _to_half(x: Val, dtype: DType) -> Val:
    if dtype == FLOAT16 and _converts_float16(x):
        return convert(x, FLOAT16)
    if dtype == BFLOAT16:
        bits = select(is_nan(x), (unsigned(x) >> 16) | 0x40, _round_to_even(unsigned(x), 16))
    else:
        a = absolute(x)
        normal = _round_to_even(unsigned(at_most(a, 65536)) - ((127 - 15) << 23), 13)
        magnitude = select(is_nan(x), 0x7E00, select(a < 2.0**-14, unsigned(a + 0.5) & 0x7FF, normal))
        bits = magnitude | ((unsigned(x) >> 16) & 0x8000)
    return x.emit.bitcast(x.emit.resize(bits, _UINT16), dtype)


def _round_to_even(bits: Val, dropped: int) -> Val:
    return (bits + ((1 << (dropped - 1)) - 1) + ((bits >> dropped) & 1)) >> dropped


def _converts_float16(x: Val) -> bool:
    """Without an instruction for it, LLVM would call a library that may not be there."""
    return x.emit.target.has("f16c") or x.emit.target.has("neon")


def _lacks_wide_conversions(x: Val) -> bool:
    return not (x.emit.target.has("avx512dq") or x.emit.target.has("neon"))

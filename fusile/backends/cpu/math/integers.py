"""The integer ops that are not one instruction. None traps, whatever a lane holds."""

from __future__ import annotations

from fusile.backends.cpu.emit import Val
from fusile.backends.cpu.math.floats import at_least, at_most, like, select, trunc, unsigned
from fusile.dialects.types import FLOAT32, FLOAT64, INT32


def absolute(x: Val) -> Val:
    return x.emit.op("math.absi", x.dtype, x.lanes, x) if _is_signed(x) else x


def left_shift(x: Val, count: Val) -> Val:
    width = 8 * x.dtype.itemsize
    return select(unsigned(count) < width, x << (count & (width - 1)), 0)


def right_shift(x: Val, count: Val) -> Val:
    width = 8 * x.dtype.itemsize
    if _is_signed(x):
        return x >> x.emit.bitcast(at_most(unsigned(count), width - 1), x.dtype)
    return select(count < width, x >> (count & (width - 1)), 0)


def floor_divide(x: Val, y: Val) -> Val:
    return _floored(x, y)[0]


def remainder(x: Val, y: Val) -> Val:
    return _floored(x, y)[1]


def fmod(x: Val, y: Val) -> Val:
    return _truncated(x, y)[1]


def gcd(x: Val, y: Val) -> Val:
    def euclid(a: Val, b: Val) -> list[Val]:
        return [select(b.eq(0), a, b), fmod(a, b)]

    start = [unsigned(absolute(x)), unsigned(absolute(y))]
    return x.emit.bitcast(x.emit.repeat(start, lambda _, b: x.emit.any(b.ne(0)), euclid)[0], x.dtype)


def power(x: Val, y: Val) -> Val:
    """By repeated squaring. A negative exponent counts as 0."""
    if y.known is not None:
        result = x if y.known > 0 else like(x, 1)
        for bit in f"{max(int(y.known), 0):b}"[1:]:
            result = result * result * x if bit == "1" else result * result
        return result

    def square(result: Val, base: Val, exponent: Val) -> list[Val]:
        return [select((exponent & 1).ne(0), result * base, result), base * base, exponent >> 1]

    start = [like(x, 1), x, unsigned(at_least(y, 0))]
    return x.emit.repeat(start, lambda _, __, exponent: x.emit.any(exponent.ne(0)), square)[0]


def _floored(x: Val, y: Val) -> tuple[Val, Val]:
    if y.known is not None and y.known > 0:
        divisor = int(y.known)
        if divisor.bit_count() == 1:
            return x >> (divisor.bit_length() - 1), x & (divisor - 1)
        # For a negative x, x // y is ~(~x // y).
        sign = x >> (8 * x.dtype.itemsize - 1) if _is_signed(x) else 0
        quotient = x.emit.bitcast(unsigned(x ^ sign) / divisor, x.dtype) ^ sign
        return quotient, x - quotient * y
    quotient, rest = _truncated(x, y)
    if not _is_signed(x):
        return quotient, rest
    overshoots = rest.ne(0) & ((rest ^ y) < 0)
    return select(overshoots, quotient - 1, quotient), select(overshoots, rest + y, rest)


def _truncated(x: Val, y: Val) -> tuple[Val, Val]:
    """The quotient rounded towards zero, and its remainder. Both are 0 where `y` is."""
    if y.known is not None and int(y.known) not in (0, -1):
        quotient = x / y  # LLVM turns this into a multiplication.
        return quotient, x - quotient * y
    # Dividing by 0 traps, and so may dividing by -1. In both cases the quotient is the product.
    trapping = unsigned(y + 1) < 2 if _is_signed(x) else y.eq(0)
    divisor = select(trapping, 1, y)
    quotient = _divide(x, divisor)
    return select(trapping, x * y, quotient), x - quotient * divisor


def _divide(x: Val, y: Val) -> Val:
    """There is no vector instruction for it, but a float of twice the width has a quotient that truncates exactly."""
    emit = x.emit
    if x.lanes == 1:
        return x / y
    if x.dtype.itemsize == 8:
        return _divide_wide(x, y)
    whole, real = (x.dtype, FLOAT64) if x.dtype.itemsize == 4 else (INT32, FLOAT32)
    to_float, from_float = ("sitofp", "fptosi") if whole == INT32 else ("uitofp", "fptoui")
    a, b = (emit.op(f"arith.{to_float}", real, x.lanes, emit.resize(value, whole)) for value in (x, y))
    return emit.resize(emit.op(f"arith.{from_float}", whole, x.lanes, a / b), x.dtype)


def _divide_wide(x: Val, y: Val) -> Val:
    """Most 64-bit integers, such as indices, fit a float64. Adding them to a float's bits converts them."""
    emit, offset = x.emit, 2**51 if _is_signed(x) else 0
    base = emit.constant(2.0**52 + offset, FLOAT64, x.lanes)
    bits = emit.bitcast(base, x.dtype)

    def in_floats() -> list[Val]:
        a, b = (emit.bitcast(value + bits, FLOAT64) - base for value in (x, y))
        return [emit.bitcast(trunc(a / b) + base, x.dtype) - bits]

    is_large = (unsigned((x + offset) | (y + offset)) >> 52).ne(0)
    return emit.branch(emit.any(is_large), lambda: [x / y], in_floats, [x])[0]


def _is_signed(x: Val) -> bool:
    return x.dtype.kind == "i"

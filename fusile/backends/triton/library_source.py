# mypy: ignore-errors
"""The functions that generated kernels call. `library` copies their text; nothing imports this module."""

import triton
import triton.language as tl
from triton.language.extra import libdevice

IS_OLD_TRITON = tl.constexpr(triton.__version__.startswith(("3.6.", "3.7.", "3.8.")))


@triton.jit
def add(x, y):
    """LLVM makes it a plain addition, but only after Triton has looked for sums of products."""
    return tl.fma(x, 1.0, y)


@triton.jit
def float_sum(x, AXIS: tl.constexpr):
    """With three axes, Triton may turn a float32 sum of products into a `tl.dot`, and in 3.6 that is in TF32."""
    return tl.sum(x, AXIS) if len(x.shape) < 3 else tl.reduce(x, AXIS, add)


@triton.jit
def multiply(x, y):
    return x * y


@triton.jit
def bitwise_and(x, y):
    return x & y


@triton.jit
def bitwise_or(x, y):
    return x | y


@triton.jit
def bitwise_xor(x, y):
    return x ^ y


@triton.jit
def greatest(x, y):
    """Spreads NaN, and is the same either way round, so that every thread of a reduction gets the same zero."""
    return tl.maximum(x, y, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def least(x, y):
    """Spreads NaN, and is the same either way round, so that every thread of a reduction gets the same zero."""
    return tl.minimum(x, y, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def maximum(x, y):
    return tl.where((x >= y) | (x != x), x, y)


@triton.jit
def minimum(x, y):
    return tl.where((x <= y) | (x != x), x, y)


@triton.jit
def fmax(x, y):
    return tl.where((x >= y) | (y != y), x, y)


@triton.jit
def fmin(x, y):
    return tl.where((x <= y) | (y != y), x, y)


@triton.jit
def divide(x, y):
    """In float32, `/` is approximate."""
    return tl.div_rn(x, y) if x.dtype == tl.float32 else x / y


@triton.jit
def sqrt(x):
    """For float32. On AMD, Triton 3.6 takes no care of tiny numbers."""
    if IS_OLD_TRITON:
        is_tiny = x < 2.0**-64
        return tl.sqrt_rn(x * tl.where(is_tiny, 2.0**64, 1.0)) * tl.where(is_tiny, 2.0**-32, 1.0)
    else:
        return tl.sqrt_rn(x)


@triton.jit
def unsigned(x):
    return x.to(tl.core.get_int_dtype(x.dtype.primitive_bitwidth, False), bitcast=True)


@triton.jit
def left_shift(x, count):
    """Triton leaves a shift by the width or more undefined."""
    WIDTH: tl.constexpr = x.dtype.primitive_bitwidth
    return tl.where(unsigned(count) < WIDTH, x << (count & (WIDTH - 1)), 0)


@triton.jit
def right_shift(x, count):
    """Triton leaves a shift by the width or more undefined."""
    WIDTH: tl.constexpr = x.dtype.primitive_bitwidth
    sign = x >> (WIDTH - 1) if x.dtype.is_int_signed() else tl.full([], 0, x.dtype)
    return tl.where(unsigned(count) < WIDTH, x >> (count & (WIDTH - 1)), sign)


@triton.jit
def floor_index(a, b):
    """`a // b` as Python has it, for a positive `b`. Triton's is right only for an `a` that is not negative."""
    flip = tl.where(a < 0, a - a - 1, 0)
    return (a ^ flip) // b ^ flip


@triton.jit
def truncated_division(x, y):
    """By magnitudes: Triton takes a dividend that counts up to be positive, and copies results between its lanes."""
    size, divisor = unsigned(tl.abs(x)), unsigned(tl.abs(tl.where(y == 0, 1, y)))
    quotient, rest = (size // divisor).to(x.dtype), (size % divisor).to(x.dtype)
    return tl.where(y == 0, 0, tl.where((x < 0) != (y < 0), -quotient, quotient)), tl.where(x < 0, -rest, rest)


@triton.jit
def rounded_up(rest, y):
    """Whether the quotient that left `rest` was rounded up, to be nearer zero."""
    return (rest != 0) & ((rest < 0) != (y < 0))


@triton.jit
def fmod(x, y):
    _, rest = truncated_division(x, y)
    return rest


@triton.jit
def remainder(x, y):
    rest = fmod(x, y)
    return tl.where(rounded_up(rest, y), rest + y, rest)


@triton.jit
def floor_divide(x, y):
    quotient, rest = truncated_division(x, y)
    return quotient - rounded_up(rest, y).to(x.dtype)


@triton.jit
def float_remainder(x, y):
    rest = libdevice.fmod(x, y)
    return libdevice.copysign(tl.where(rounded_up(rest, y), rest + y, rest), y)


@triton.jit
def float_floor_divide(x, y):
    rest, ratio = libdevice.fmod(x, y), divide(x, y)
    quotient = divide(x - rest, y)
    quotient = tl.where(rounded_up(rest, y), quotient - 1, quotient)
    whole = tl.floor(quotient)
    whole = tl.where(quotient - whole > 0.5, whole + 1, whole)
    return tl.where(y == 0, ratio, libdevice.copysign(whole, ratio))


@triton.jit
def anywhere(condition):
    return condition if len(condition.shape) == 0 else tl.max(condition.to(tl.int32)) != 0


@triton.jit
def gcd(x, y):
    a, b = tl.broadcast(unsigned(tl.abs(x)), unsigned(tl.abs(y)))
    while anywhere(b != 0):
        a, b = tl.where(b == 0, a, b), fmod(a, b)
    return a.to(x.dtype)


@triton.jit
def power(x, y, BITS: tl.constexpr):
    """By repeated squaring, for an exponent below 2 ** BITS. A negative one counts as 0."""
    base, exponent = tl.broadcast(x, tl.where(y < 0, 0, y))
    result = tl.full(base.shape, 1, x.dtype)
    for _ in range(BITS):
        result = tl.where((exponent & 1) != 0, result * base, result)
        base, exponent = base * base, exponent >> 1
    return result


@triton.jit
def expm1(x):
    """AMD's loses the sign of a zero."""
    return tl.where(x == 0, x, libdevice.expm1(x))


@triton.jit
def log1p(x):
    """AMD's loses the sign of a zero, and takes the least float64 for one."""
    return tl.where(tl.abs(x) < 2.0**-60, x, libdevice.log1p(x))


@triton.jit
def cbrt(x):
    """Triton has none for AMD. This is one step of Newton's method, from an exact residual."""
    is_tiny = tl.abs(x) < 2.0**-60
    cube = tl.where(is_tiny, tl.abs(x) * 2.0**90, tl.abs(x))
    root = libdevice.exp2(libdevice.log2(cube) * (1 / 3))
    square = root * root
    residual = tl.fma(tl.fma(root, root, -square), root, tl.fma(square, root, -cube))
    root -= residual / (3 * square)
    root = libdevice.copysign(tl.where(is_tiny, root * 2.0**-30, root), x)
    return tl.where(root == root, root, x)


@triton.jit
def logaddexp(x, y):
    """Equal infinities have no difference."""
    excess = libdevice.log1p(libdevice.exp(-tl.abs(x - y)))
    return tl.maximum(x, y) + tl.where(x == y, 0.6931471805599453, excess)


@triton.jit
def logaddexp2(x, y):
    """Equal infinities have no difference."""
    excess = libdevice.log1p(libdevice.exp2(-tl.abs(x - y))) * 1.4426950408889634
    return tl.maximum(x, y) + tl.where(x == y, 1.0, excess)


@triton.jit
def to_integer(x, DTYPE: tl.constexpr):
    """Truncate to int32 or int64. What does not fit, which `.to` leaves undefined, becomes the minimum."""
    LIMIT: tl.constexpr = 2.0 ** (DTYPE.primitive_bitwidth - 1)
    return tl.where(tl.abs(x) < LIMIT, x, -LIMIT).to(DTYPE)


@triton.jit
def to_uint64(x):
    is_upper = x >= 2.0**63
    wrapped = to_integer(tl.where(is_upper, x - 2.0**63, x), tl.int64).to(tl.uint64)
    return tl.where(is_upper, wrapped ^ 2**63, wrapped)


@triton.jit
def to_float16(x):
    """From float32. On AMD, Triton 3.6 rounds a product by an instruction that adds 0.0, and so loses -0.0."""
    half = x.to(tl.float16)
    if IS_OLD_TRITON:
        half = (unsigned(half) | (unsigned(x) >> 31 << 15).to(tl.uint16)).to(tl.float16, bitcast=True)
    return half


@triton.jit
def round_to_odd(bits, DROPPED: tl.constexpr):
    """Clear the low bits, and set the next if any was set. Rounding off two more is then as good as rounding once."""
    MASK: tl.constexpr = 2**DROPPED - 1
    return (bits | ((bits & MASK) + MASK)) >> DROPPED << DROPPED


@triton.jit
def to_half(x, DTYPE: tl.constexpr):
    """Round a float64 or a wide integer once, though the hardware goes by way of float32."""
    wide = x.to(tl.float64)
    if x.dtype.is_int64() or x.dtype.is_uint64():
        wide = tl.where(tl.abs(wide) < 2.0**53, wide, round_to_odd(x, 11).to(tl.float64))
    return round_to_odd(unsigned(wide), 40).to(tl.float64, bitcast=True).to(tl.float32).to(DTYPE)


@triton.jit
def argsort(keys, order, length, BLOCK: tl.constexpr):
    """A stable merge sort by one program. Each pass goes from one half of `keys` and of `order` to the other half."""
    RUN: tl.constexpr = min(BLOCK, max(2048 // BLOCK, 4))
    size = length
    if size.dtype == tl.uint32:
        size = size.to(tl.int64)
    passes = 0
    while (size - 1) >> passes >= RUN:
        passes += 1
    keys_at, order_at = size, size * (passes & 1)
    tl.debug_barrier()
    for first in range(0, size, BLOCK):
        rank_runs(keys, keys + keys_at, order + order_at, first + tl.arange(0, BLOCK), size, RUN)
    tl.debug_barrier()
    for level in range(passes):
        width = tl.full([], RUN, size.dtype) << level
        for first in range(0, size, BLOCK):
            i = first + tl.arange(0, BLOCK)
            key = tl.load(keys + keys_at + i, i < size)
            place = merged_place(keys + keys_at, key, i, size, width)
            tl.store(keys + (size - keys_at) + place, key, i < size)
            tl.store(order + (size - order_at) + place, tl.load(order + order_at + i, i < size), i < size)
        keys_at, order_at = size - keys_at, size - order_at
        tl.debug_barrier()


@triton.jit
def rank_runs(keys, ranked, order, i, size, RUN: tl.constexpr):
    """Sort short runs, by counting the keys that go before each."""
    key, start = tl.load(keys + i, i < size), i & -RUN
    j = start[:, None] + tl.arange(0, RUN)[None, :]
    rival = tl.load(keys + j, j < size)
    is_before = (j < size) & tl.where(j < i[:, None], rival <= key[:, None], rival < key[:, None])
    place = start + tl.sum(is_before.to(tl.int32), 1)
    tl.store(ranked + place, key, i < size)
    tl.store(order + place, i, i < size)


@triton.jit
def merged_place(keys, key, i, size, width):
    """Where the `key` at `i` goes when its run merges with the one beside it, by binary search in that run."""
    start = (i & -width) ^ width
    is_second = start < i
    count = tl.where(i < size, tl.minimum(size - start, width), 0)
    before = tl.zeros_like(i)
    step = width
    while step > 0:
        probe = before + step
        is_inside = probe <= count
        rival = tl.load(keys + start + (probe - 1), is_inside)
        before = tl.where(is_inside & tl.where(is_second, rival <= key, rival < key), probe, before)
        step >>= 1
    return (i & ~width) + before

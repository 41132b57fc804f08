"""sin, cos and tan."""

from __future__ import annotations

import math

import numpy as np

from fusile.backends.cpu.emit import Emitter, Val, mlir_type
from fusile.backends.cpu.math import coefficients
from fusile.backends.cpu.math.floats import (
    FORMATS,
    PI,
    absolute,
    constant_pair,
    convert,
    exact_product,
    exact_sum,
    fitted,
    flip_sign,
    fma,
    nearest,
    pieces,
    rarely,
    select,
    to_bits,
    unsigned,
)
from fusile.dialects.types import FLOAT32, FLOAT64, INT64

_UINT64 = np.dtype(np.uint64)


def sin(x: Val) -> Val:
    quadrant, r = _reduce(absolute(x))
    top = FORMATS[x.dtype].bits - 1
    return flip_sign(select(quadrant << top < 0, _cos(r), _sin(r)), (quadrant << (top - 1)) ^ to_bits(x))


def cos(x: Val) -> Val:
    quadrant, r = _reduce(absolute(x))
    top = FORMATS[x.dtype].bits - 1
    return flip_sign(select(quadrant << top < 0, _sin(r), _cos(r)), (quadrant + 1) << (top - 1))


def tan(x: Val) -> Val:
    quadrant, r = _reduce(absolute(x), round_once=True)
    odd, sine, cosine = quadrant << (FORMATS[x.dtype].bits - 1), _sin(r), _cos(r)
    return flip_sign(select(odd < 0, cosine, sine) / select(odd < 0, sine, cosine), odd ^ to_bits(x))


def _sin(r: Val) -> Val:
    z = r * r
    return fma(r * z, fitted(z, coefficients.SIN), r)


def _cos(r: Val) -> Val:
    z = r * r
    return fma(z, fitted(z, coefficients.COS), 1)


def _reduce(a: Val, round_once: bool = False) -> list[Val]:
    """An integer that ends in the last two bits of `n`, and `r`, with `a = n pi/2 + r` and |r| about pi/4 at most."""
    has_fma, precision = a.emit.target.has_fma, FORMATS[a.dtype].fraction_bits + 1
    limit = 2.0**18 if a.dtype == FLOAT32 else 2.0**36 if has_fma else 2.0**20
    n, quadrant = nearest(a, float(2 / PI))
    # Each product of `n` and a piece of pi/2 must be exact. Without fused multiply-adds that takes short pieces.
    if has_fma:
        r, parts = a, pieces(PI / 2, precision, precision)
    else:
        r, n, parts = convert(a, FLOAT64), convert(n, FLOAT64), pieces(PI / 2, 33, 33, 33)
    r = fma(n, -parts[0], r)
    if r.dtype == a.dtype and (round_once or not has_fma):
        product, product_low = exact_product(n, -parts[1]) if has_fma else (n * -parts[1], 0)
        r, low = exact_sum(r, product)
        low = low + product_low
        for part in parts[2:]:
            low = fma(n, -part, low)
        r = r + low
    else:
        for part in parts[1:]:
            r = fma(n, -part, r)
    usual = [quadrant, convert(r, a.dtype)]
    return rarely(a > limit, usual, lambda: _reduce_huge_lanes(a, limit, usual))


def _reduce_huge_lanes(a: Val, limit: float, usual: list[Val]) -> list[Val]:
    """`usual`, with each lane above `limit` done again. The loop is a function of its own, to keep kernels small."""
    name, types = f"fusile.reduce_angles.{a.dtype}x{a.lanes}", [(value.dtype, value.lanes) for value in usual]
    if not a.emit.defines(name):
        emit = Emitter(a.emit.module, a.emit.target, name, [(a.dtype, a.lanes), *types], private=True, cold=True)
        angles, *given = emit.parameters

        def redo(lane: Val, quadrants: Val, remainders: Val) -> list[Val]:
            angle = emit.extract(angles, lane)

            def exactly() -> list[Val]:
                quadrant, r = _reduce_huge(convert(angle, FLOAT64))
                return [emit.resize(quadrant, quadrants.dtype), convert(r, a.dtype)]

            quadrant, r = rarely(
                angle > limit, [emit.extract(quadrants, lane), emit.extract(remainders, lane)], exactly
            )
            return [emit.insert(quadrants, quadrant, lane), emit.insert(remainders, r, lane)]

        emit.finish(*emit.loop(0, a.lanes, 1, given, redo))
    return a.emit.call(name, [a, *usual], types)


def _reduce_huge(a: Val) -> tuple[Val, Val]:
    """Payne and Hanek's reduction of one float64: its digits times just those of 2/pi that matter modulo 4."""
    emit, bits = a.emit, unsigned(a)
    digits = (bits & (2**52 - 1)) | 2**52
    # `a` is digits * 2**e. The window of 192 bits starts at the bit of 2/pi that is worth 2**(1 - e).
    start = (bits >> 52) - (1075 - 62)
    table = emit.constant(np.array(coefficients.TWO_OVER_PI, _UINT64), _UINT64, len(coefficients.TWO_OVER_PI))
    words, shift = [emit.extract(table, (start >> 6) + i) for i in range(4)], start & 63
    first, second, third = ((word << shift) | (after >> 1 >> (63 - shift)) for word, after in zip(words, words[1:]))

    carried = _high_product(digits, third)
    low = digits * second + carried
    high = digits * first + _high_product(digits, second) + emit.resize(low < carried, _UINT64)

    # The top two bits count quadrants. Read as signed, the rest is the distance from the nearest one.
    chunks = [emit.bitcast(high << 2, INT64) >> 22, ((high & (2**20 - 1)) << 22) | (low >> 42), low & (2**42 - 1)]
    coarse, middle, fine = (
        emit.op("arith.sitofp", FLOAT64, 1, chunk) * 2.0 ** (-42 * place) for place, chunk in enumerate(chunks, 1)
    )
    fraction, fraction_low = exact_sum(coarse, middle)
    fraction, fraction_low = exact_sum(fraction, fraction_low + fine)
    half_pi, half_pi_low = constant_pair(PI / 2, FLOAT64)
    r, r_low = exact_product(fraction, half_pi)
    r = r + fma(fraction, half_pi_low, fma(fraction_low, half_pi, r_low))
    return (high + 2**61) >> 62, select(a < math.inf, r, math.nan)


def _high_product(x: Val, y: Val) -> Val:
    product = x.emit.create("arith.mului_extended", [mlir_type(_UINT64)] * 2, [x, y])
    return Val(x.emit, product.results[1], _UINT64, 1)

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
    odd_series,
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
    t = odd_series(r, coefficients.TAN)
    return flip_sign(select(quadrant << (FORMATS[x.dtype].bits - 1) < 0, -1 / t, t), x)


def _sin(r: Val) -> Val:
    return odd_series(r, coefficients.SIN)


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
        # Otherwise each piece adds a rounding: too much with four pieces, or for `tan`, which magnifies it.
        product, product_low = exact_product(n, -parts[1]) if has_fma else (n * -parts[1], 0)
        r, low = exact_sum(r, product)
        r = r + _subtract_multiples(low + product_low, n, parts[2:])
    else:
        r = _subtract_multiples(r, n, parts[1:])
    usual = [quadrant, convert(r, a.dtype)]
    return rarely(a > limit, usual, lambda: _reduce_large(a, limit, usual))


def _subtract_multiples(r: Val, n: Val, parts: list[float]) -> Val:
    for part in parts:
        r = fma(n, -part, r)
    return r


def _reduce_large(a: Val, limit: float, usual: list[Val]) -> list[Val]:
    """`usual`, with each lane above `limit` done again. This is a function of its own, to keep kernels small."""
    name, types = f"fusile.reduce_angles.{a.dtype}x{a.lanes}", [(value.dtype, value.lanes) for value in usual]
    if not a.emit.defines(name):
        emit = Emitter(a.emit.module, a.emit.target, name, [(a.dtype, a.lanes), *types], private=True, cold=True)
        angle, quadrant, r = emit.parameters
        if a.dtype == FLOAT32:
            wide_quadrant, wide_r = _reduce(convert(angle, FLOAT64))
            again = [emit.resize(wide_quadrant, quadrant.dtype), convert(wide_r, FLOAT32)]
        else:
            again = _reduce_lane_by_lane(angle, limit)
        emit.finish(*(select(angle > limit, new, old) for new, old in zip(again, (quadrant, r))))
    return a.emit.call(name, [a, *usual], types)


def _reduce_lane_by_lane(a: Val, limit: float) -> list[Val]:
    """Only the lanes above `limit` mean anything in the result."""
    emit, words = a.emit, np.array(coefficients.TWO_OVER_PI, _UINT64)
    table, angles, quadrants = emit.stack(words.nbytes), emit.stack(8 * a.lanes), emit.stack(8 * a.lanes)
    emit.store(table, emit.constant(words, _UINT64, len(words)))
    emit.store(angles, a)
    emit.store(quadrants, to_bits(a))

    def visit(lane: Val) -> None:
        place = emit.address(angles, lane, FLOAT64)
        angle = emit.load(place, FLOAT64)

        def reduce() -> None:
            quadrant, r = _payne_hanek(angle, table)
            emit.store(emit.address(quadrants, lane, INT64), quadrant)
            emit.store(place, r)

        emit.branch(angle > limit, reduce)

    emit.loop(0, a.lanes, 1, [], visit)
    return [emit.load(quadrants, INT64, a.lanes), emit.load(angles, FLOAT64, a.lanes)]


def _payne_hanek(a: Val, table: Val) -> tuple[Val, Val]:
    """Reduce one large float64, by multiplying its digits by just those of 2/pi that matter modulo 4."""
    emit, bits = a.emit, unsigned(a)
    digits = (bits & (2**52 - 1)) | 2**52
    # `a` is digits * 2**e. The window of 192 bits starts at the bit of 2/pi that is worth 2**(1 - e).
    start = (bits >> 52) - (1075 - 62)
    words = [emit.load(emit.address(table, (start >> 6) + i, _UINT64), _UINT64) for i in range(4)]
    shift = start & 63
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

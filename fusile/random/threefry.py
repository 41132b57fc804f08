"""Threefry-2x32 with 20 rounds, from Salmon et al., "Parallel random numbers: as easy as 1, 2, 3" (2011)."""

from __future__ import annotations

import math
from typing import Any

import numpy as np


def threefry(key: Any, x: Any, y: Any) -> tuple[Any, Any]:
    """Encrypt the counters whose two uint32 words are `x` and `y`."""
    schedule = key[0], key[1], key[0] ^ key[1] ^ 0x1BD11BDA
    # On scalars `+` warns when it wraps, and np.add does not.
    x, y = np.add(x, schedule[0]), np.add(y, schedule[1])
    for turn in range(1, 6):
        for distance in (13, 15, 26, 6) if turn % 2 else (17, 29, 16, 24):
            x = np.add(x, y)
            y = x ^ (y << distance | y >> 32 - distance)
        x, y = np.add(x, schedule[turn % 3]), np.add(y, np.add(schedule[(turn + 1) % 3], turn))
    return x, y


def halves(number: Any) -> tuple[Any, Any]:
    """The high and low words of a uint64."""
    return (number >> 32).astype(np.uint32), number.astype(np.uint32)


def words(key: Any, shape: tuple[int, ...], spare: bool = False) -> tuple[Any, Any]:
    """The two words of each element, whose counter is its position in C order. `spare` sets that counter's top bit."""
    high, low = halves(np.arange(math.prod(shape), dtype=np.uint64).reshape(shape))
    return threefry(key, high | 0x80000000 if spare else high, low)


def unsigned(key: Any, shape: tuple[int, ...], width: int, spare: bool = False) -> Any:
    """Unsigned integers of 32 or 64 random bits."""
    x, y = words(key, shape, spare)
    return x ^ y if width == 32 else x.astype(np.uint64) << 32 | y.astype(np.uint64)


def unit(key: Any, shape: tuple[int, ...], width: int) -> Any:
    """Floats in [0, 1), evenly spaced by their epsilon."""
    if width == 32:
        return (unsigned(key, shape, 32) >> 9 | 0x3F800000).view(np.float32) - 1
    return (unsigned(key, shape, 64) >> 12 | 0x3FF0000000000000).view(np.float64) - 1


def odd(key: Any, shape: tuple[int, ...], width: int) -> Any:
    """Odd signed integers. They are symmetric about 0, and can be negated."""
    return (unsigned(key, shape, width) | 1).view(f"int{width}")


def scaled(number: Any, last: Any) -> tuple[Any, Any]:
    """The high and low halves of `number * (last + 1)`, of uint64s."""
    a, b, c, d = number >> 32, number & 0xFFFFFFFF, last >> 32, last & 0xFFFFFFFF
    # A product of two words and two more words just fit in 64 bits.
    lowest = b * d + b
    middle = a * d + a + (lowest >> 32)
    other = b * c + (middle & 0xFFFFFFFF)
    return a * c + (middle >> 32) + (other >> 32), other << 32 | lowest & 0xFFFFFFFF

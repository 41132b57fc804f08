"""Unsigned integers that sort as NumPy sorts the values they stand for."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from fusile.dialects.types import BOOL, kind_of

if TYPE_CHECKING:
    from fusile.passes.tiling.nest import NestBuilder, Node


def sort_key(nest: NestBuilder, x: Node) -> Node:
    """NaNs are equal and last, and so are the two zeros equal, so that a stable sort keeps them in order."""
    size, kind = max(x.dtype.itemsize, 4), kind_of(x.dtype)
    signed, unsigned = np.dtype(f"i{size}"), np.dtype(f"u{size}")
    if kind in "bu":
        return nest.apply("cast", x, dtype=unsigned)
    x = nest.apply("cast", x, dtype=np.dtype(f"{kind}{size}"))
    flip = nest.constant(signed.type(np.iinfo(signed).min))
    if kind == "i":
        return nest.apply("bitcast", nest.apply("bitwise_xor", x, flip), dtype=unsigned)
    bits = nest.apply("bitcast", nest.apply("add", x, nest.constant(x.dtype.type(0))), dtype=signed)
    flip = nest.apply("bitwise_or", nest.apply("right_shift", bits, nest.constant(signed.type(8 * size - 1))), flip)
    is_number = nest.apply("equal", x, x, dtype=BOOL)
    key = nest.apply("where", is_number, nest.apply("bitwise_xor", bits, flip), nest.constant(signed.type(-1)))
    return nest.apply("bitcast", key, dtype=unsigned)

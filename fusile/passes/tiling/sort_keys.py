"""What a kernel that sorts keeps in scratch memory."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from fusile.dialects.sizes import Size
from fusile.dialects.tile import SORT_PADDING
from fusile.dialects.types import BOOL, FLOAT32, INT32, INT64, DType, kind_of

if TYPE_CHECKING:
    from fusile.passes.tiling.nest import NestBuilder, Node


def sort_memory(nest: NestBuilder, name: str, x: Node, length: Size) -> tuple[Node, list[tuple[DType, Size]]]:
    """The key of `x` for the op `name`, and the buffers that this op takes."""
    if name != "sort":
        key = _unsigned_key(nest, x)
        return key, [(key.dtype, 2 * length), (INT64, (2 if name == "argsort" else 3) * length)]
    if x.dtype.itemsize < 4:
        x = nest.apply("cast", x, dtype=FLOAT32 if kind_of(x.dtype) == "f" else INT32)
    return x, [(x.dtype, length + SORT_PADDING), (x.dtype, 2 * (length + SORT_PADDING))]


def _unsigned_key(nest: NestBuilder, x: Node) -> Node:
    """It sorts as NumPy sorts `x`: NaNs are equal and last, and the two zeros are equal."""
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

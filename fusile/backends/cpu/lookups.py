"""Gathers from a table that fits in a few registers. Permuting those is much faster than loading lane by lane."""

from __future__ import annotations

from collections.abc import Mapping

from fusile.backends.cpu.access import Access, joined, pick
from fusile.backends.cpu.emit import Val
from fusile.backends.cpu.indices import Position
from fusile.dialects.sizes import Size, coefficient_of, symbol, symbols_of
from fusile.dialects.types import FLOAT32, INT32

_PERMUTES = {
    32: ("avx2", "llvm.x86.avx2.permps"),
    64: ("avx512f", "llvm.x86.avx512.permvar.sf.512"),
}
"""By a register's bytes: a feature, and its instruction that picks 32-bit lanes by the low bits of each index."""
_MOST_REGISTERS = 4


def look_up(memory: Access, at: Position, extents: Mapping[str, Size]) -> Val | None:
    """The load, if its lanes differ only in an index into one short run of 32-bit elements. Otherwise None.

    `extents` has the bound of each index that was computed from data.
    """
    emit, target = at.emit, at.emit.target
    feature, permute = _PERMUTES.get(target.vector_bytes, ("", ""))
    names = [name for name in extents if name in symbols_of(memory.offset) and at.values[name].lanes > 1]
    if len(names) != 1 or memory.guards or memory.dtype.itemsize != FLOAT32.itemsize or not target.has(feature):
        return None
    name, width = names[0], target.vector_bytes // FLOAT32.itemsize
    length, index = extents[name], at.values[name]
    table = Access(memory.pointer, memory.dtype, memory.offset - symbol(name), ())
    is_short = isinstance(length, int) and 1 < length <= _MOST_REGISTERS * width
    if not is_short or coefficient_of(memory.offset, name) != 1 or at.slope(table.offset) != 0:
        return None
    if index.lanes.bit_count() != 1:
        return None

    assert isinstance(length, int)
    whole = emit.load(table.address(at), FLOAT32, length)
    registers = [pick(whole, range(start, min(start + width, length)), width) for start in range(0, length, width)]

    def chosen(indices: Val) -> Val:
        """The bits of an index above those that a permute reads choose among the registers, one bit a round."""
        found = [emit.call(permute, [register, indices], [(FLOAT32, width)])[0] for register in registers]
        bit = width.bit_length() - 1
        while len(found) > 1:
            is_high = (indices << (31 - bit)) < 0  # A blend reads the sign.
            pairs = [emit.select(is_high, high, low) for low, high in zip(found[::2], found[1::2])]
            found, bit = pairs + found[2 * len(pairs) :], bit + 1
        return found[0]

    narrow, count = emit.resize(index, INT32), index.lanes
    parts = [chosen(pick(narrow, range(start, min(start + width, count)), width)) for start in range(0, count, width)]
    return emit.bitcast(pick(joined(parts), range(count), count), memory.dtype)

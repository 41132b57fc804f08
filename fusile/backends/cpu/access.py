"""Loads and stores of one vector, each by the cheapest means that its offsets and masks allow."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from fusile.backends.cpu.emit import Emitter, Val, attr
from fusile.backends.cpu.indices import Position, conjunction
from fusile.dialects.sizes import Size, constant_term, is_nonnegative
from fusile.dialects.types import BOOL, INT64, DType
from fusile.passes.target import CACHE_LINE

BYTE = np.dtype(np.uint8)
_SHUFFLED_BYTES = 16
_WIDEST_SKIP = 4
"""Up to this stride, loading the elements in between and dropping them is faster than loading lane by lane."""


@dataclass(frozen=True)
class Access:
    pointer: Val
    dtype: DType
    offset: Size
    guards: tuple[Size, ...]
    is_uncached: bool = False

    @property
    def stored(self) -> DType:
        return BYTE if self.dtype == BOOL else self.dtype

    def address(self, at: Position, ahead: int = 0) -> Val:
        """Of the first lane, or `ahead` elements on."""
        offset = at.fold(self.offset)
        constant = constant_term(offset)
        base = self.pointer
        if offset != constant:
            base = at.emit.address(base, Position(at.emit, at.values, {}).first(offset - constant), self.dtype)
        return at.emit.address(base, constant + ahead, self.dtype)

    def decode(self, value: Val) -> Val:
        return value.ne(0) if self.dtype == BOOL else value

    def encode(self, value: Val) -> Val:
        return value.emit.resize(value, BYTE) if self.dtype == BOOL else value


def load(access: Access, at: Position) -> Val:
    return access.decode(_load(access, at))


def store(access: Access, at: Position, value: Val) -> None:
    """Guards on a store are the same for every lane."""
    at.emit.branch(at.holds(access.guards), lambda: _store(access, at, access.encode(value)))


def prefetch(address: Val) -> None:
    levels = {"rw": attr("0 : i32"), "hint": attr("3 : i32"), "cache": attr("1 : i32")}
    address.emit.create("llvm.intr.prefetch", [], [address], 0, **levels)


def fence(emit: Emitter) -> None:
    """Stores that bypass the caches are ordered by nothing else."""
    emit.call("llvm.x86.sse.sfence", [])


def _load(access: Access, at: Position) -> Val:
    emit, lanes, dtype = at.emit, at.lanes, access.stored
    slopes = [at.slope(size) for size in (access.offset, *access.guards)]
    if lanes is None or all(slope == 0 for slope in slopes):
        if not access.guards:
            return emit.load(access.address(at), dtype)
        return emit.load(emit.select(at.holds(access.guards), access.address(at), emit.stack(8)), dtype)
    if not access.guards:
        return _load_unguarded(access, at)
    rises = [slope is not None and is_nonnegative(slope) for slope in slopes[1:]]
    if not all(up or slope is not None and is_nonnegative(-slope) for up, slope in zip(rises, slopes[1:])):
        return _load_lane_by_lane(access, at)
    # A guard that is linear is at its weakest in one end lane, and at its strongest in the other.
    first, last = at.at_lane(0), at.at_lane(lanes.live - 1)
    ends = [(first, last) if up else (last, first) for up in rises]
    like = [emit.constant(0, dtype, lanes.width)]

    def all_hold(end: int) -> Val:
        return conjunction(emit, (pair[end].holds([guard]) for pair, guard in zip(ends, access.guards)))

    def at_an_edge() -> list[Val]:
        return emit.branch(all_hold(1), lambda: [_load_lane_by_lane(access, at)], lambda: like, like)

    return emit.branch(all_hold(0), lambda: [emit.splat(_load_unguarded(access, at), lanes.width)], at_an_edge, like)[0]


def _load_unguarded(access: Access, at: Position) -> Val:
    assert at.lanes is not None
    emit, dtype, slope, width, live = at.emit, access.stored, at.slope(access.offset), at.lanes.width, at.lanes.live
    if slope == 0:
        return emit.load(access.address(at), dtype)
    if slope == 1 and not at.lanes.is_full and _prefers_mask(at, dtype):
        zeros = emit.constant(0, dtype, width)
        operands = access.address(at), at.live_mask(), zeros
        return emit.op("llvm.intr.masked.load", dtype, width, *operands, alignment=attr("1 : i32"))
    if not isinstance(live, int):
        return _load_lane_by_lane(access, at)
    if isinstance(slope, int) and abs(slope) <= _WIDEST_SKIP:
        lowest = min(0, slope * (live - 1))
        if slope == 2 and live == width > 1:
            # As the parts of complex numbers lie. Two whole vectors that overlap need far fewer shuffles.
            low, high = (emit.load(access.address(at, start), dtype, width) for start in (0, width - 1))
            return emit.shuffle(low, high, [2 * lane + (2 * lane >= width) for lane in range(width)])
        span = emit.load(access.address(at, lowest), dtype, abs(slope) * (live - 1) + 1)
        return pick(span, [lane * slope - lowest for lane in range(live)], width)
    result = emit.constant(0, dtype, width)
    for lane, address in enumerate(_lane_addresses(access, at, live)):
        result = emit.insert(result, emit.load(address, dtype), lane)
    return result


def _store(access: Access, at: Position, value: Val) -> None:
    emit, lanes, slope = at.emit, at.lanes, at.slope(access.offset)
    if lanes is None:
        return emit.store(access.address(at), value)
    value, live = emit.splat(value, lanes.width), lanes.live
    if slope == 1 and access.is_uncached and lanes.is_full and lanes.width * value.dtype.itemsize >= CACHE_LINE:
        _store_lines(access.address(at), value)
    elif slope == 1 and not lanes.is_full and _prefers_mask(at, value.dtype):
        emit.create(
            "llvm.intr.masked.store", [], [value, access.address(at), at.live_mask()], alignment=attr("1 : i32")
        )
    elif not isinstance(live, int):
        _lane_loop(at, lambda lane, one: emit.store(access.address(one), emit.extract(value, lane)))
    elif slope in (1, -1):
        order = range(live) if slope == 1 else range(live - 1, -1, -1)
        emit.store(access.address(at, -order[0]), pick(value, order, live))
    else:
        for lane, address in enumerate(_lane_addresses(access, at, live)):
            emit.store(address, emit.extract(value, lane))


def _store_lines(address: Val, value: Val) -> None:
    """Whole lines go to memory without first being read from it. A misaligned store must go through the cache."""
    emit = address.emit

    def bypass(alignment: int, otherwise: Callable[[], None]) -> None:
        def store() -> None:
            attributes = {"alignment": attr(f"{alignment} : i64"), "nontemporal": attr("unit")}
            emit.create("llvm.store", [], [value, address], **attributes)

        is_aligned = (emit.op("llvm.ptrtoint", INT64, 1, address) & (alignment - 1)).eq(0)
        emit.branch(is_aligned, store, otherwise)

    # A caller's buffer from `malloc` starts inside a line. The processor joins the pieces of neighbouring stores.
    bypass(CACHE_LINE, lambda: bypass(16, lambda: emit.store(address, value)))


def _prefers_mask(at: Position, dtype: DType) -> bool:
    """Before AVX-512 a masked access is slow, so a length that is known goes in plain pieces."""
    narrowest = at.emit.target.masked_bytes
    assert at.lanes is not None
    return 0 < narrowest <= dtype.itemsize and (narrowest == 1 or not isinstance(at.lanes.live, int))


def _lane_addresses(access: Access, at: Position, live: int) -> list[Val]:
    emit, slope = at.emit, at.slope(access.offset)
    if slope is None:
        offsets = at.each(access.offset)
        return [emit.address(access.pointer, emit.extract(offsets, lane), access.dtype) for lane in range(live)]
    addresses, step = [access.address(at)], slope if isinstance(slope, int) else at.first(slope)
    while len(addresses) < live:
        addresses.append(emit.address(addresses[-1], step, access.dtype))
    return addresses


def _load_lane_by_lane(access: Access, at: Position) -> Val:
    """Small code, for the edges."""
    assert at.lanes is not None
    emit, dtype, width = at.emit, access.stored, at.lanes.width
    slot = emit.stack(width * dtype.itemsize)
    emit.store(slot, emit.constant(0, dtype, width))
    _lane_loop(at, lambda lane, one: emit.store(emit.address(slot, lane, dtype), _load(access, one)))
    return emit.load(slot, dtype, width)


def _lane_loop(at: Position, body: Callable[[Val, Position], None]) -> None:
    assert at.lanes is not None
    at.emit.loop(0, at.lanes.live, 1, [], lambda lane: body(lane, at.at_lane(lane)))


def pick(x: Val, lanes: Sequence[int], width: int) -> Val:
    """Those lanes of `x`, padded with zeros to `width`."""
    emit: Emitter = x.emit
    if x.lanes == 1:
        return emit.splat(x, width)
    if width == 1:
        return emit.extract(x, lanes[0])
    if x.lanes == width and list(lanes) == list(range(width)):
        return x
    return emit.shuffle(x, emit.constant(0, x.dtype, x.lanes), [*lanes, *[x.lanes] * (width - len(lanes))])


def load_transposed(access: Access, at: Position, count: int) -> list[Val]:
    """`count` vectors at consecutive offsets, read as one short row for each lane."""
    assert at.lanes is not None and isinstance(at.lanes.live, int)
    emit, width = at.emit, at.lanes.width
    if _is_interleaved(access, at, count):
        whole = emit.load(access.address(at), access.stored, count * width)
        return [access.decode(pick(whole, range(first, whole.lanes, count), width)) for first in range(count)]
    addresses = _lane_addresses(access, at, at.lanes.live)
    side, starts = _squares(access, width, count)
    length, vectors = min(side, count), dict[int, Val]()
    for start in starts:
        loaded = (emit.load(emit.address(row, start, access.dtype), access.stored, length) for row in addresses)
        rows = [pick(row, range(length), side) for row in loaded]
        rows += rows[-1:] * (width - len(rows))
        vectors.update(enumerate(_transpose([joined(rows[first::side]) for first in range(side)]), start))
    return [access.decode(vectors[column]) for column in range(count)]


def store_transposed(access: Access, at: Position, values: list[Val]) -> None:
    """The inverse of `load_transposed`."""
    assert at.lanes is not None and isinstance(at.lanes.live, int)
    emit, width, count = at.emit, at.lanes.width, len(values)
    padded = 1 << (count - 1).bit_length()
    vectors = [emit.splat(access.encode(value), width) for value in values + values[-1:] * (padded - count)]
    if _is_interleaved(access, at, count):
        order = [step * width + lane for lane in range(width) for step in range(count)]
        return emit.store(access.address(at), pick(joined(vectors), order, len(order)))
    addresses = _lane_addresses(access, at, at.lanes.live)
    side, starts = _squares(access, width, count)
    length, squares = min(side, count), [_transpose(vectors[start : start + side]) for start in starts]
    for lane, row in enumerate(addresses):
        first = lane - lane % side
        for start, square in zip(starts, squares):
            part = pick(square[lane % side], range(first, first + length), length)
            emit.store(emit.address(row, start, access.dtype), part)


def _squares(access: Access, width: int, count: int) -> tuple[int, list[int]]:
    """The side of the squares in which rows of `count` are transposed, and where they start. The last may overlap.

    A shuffle is cheap, to run and to compile, only within 16 bytes. So loads and stores do the moves that are longer.
    """
    side = min(_SHUFFLED_BYTES // access.dtype.itemsize, width, 1 << (count - 1).bit_length())
    return side, [max(0, min(start, count - side)) for start in range(0, count, side)]


def _transpose(vectors: list[Val]) -> list[Val]:
    """Each square of `n` vectors by `n` lanes."""
    side, width, half = len(vectors), vectors[0].lanes, len(vectors) // 2
    low = [lane - lane % side + lane % side // 2 + lane % 2 * width for lane in range(width)]
    high = [source + half for source in low]
    for _ in range(side.bit_length() - 1):
        vectors = [a.emit.shuffle(a, b, picks) for a, b in zip(vectors[:half], vectors[half:]) for picks in (low, high)]
    return vectors


def _is_interleaved(access: Access, at: Position, count: int) -> bool:
    """Whether the rows are short and adjacent, like the channels of pixels. LLVM has good shuffles for those."""
    return at.lanes is not None and at.lanes.is_full and at.slope(access.offset) == count <= _WIDEST_SKIP


def joined(vectors: list[Val]) -> Val:
    """End to end. Their number is a power of two."""
    while len(vectors) > 1:
        vectors = [a.emit.shuffle(a, b, range(2 * a.lanes)) for a, b in zip(vectors[::2], vectors[1::2])]
    return vectors[0]

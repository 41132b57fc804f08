"""GGUF's block formats, byte for byte. A decoder maps (..., size) bytes to (..., length) float32."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from fusile.nn.module import Array
from fusile.nn.quantized.fields import grouped, half, half_bytes, merged, pack, unpack
from fusile.nn.quantized.fitting import as_half, fit_scale, fit_scale_and_offset, nearest, peak


class BlockFormat(NamedTuple):
    length: int
    """Weights in a block."""
    size: int
    """Bytes in a block."""
    decode: Callable[[Array], Array]
    encode: Callable[[Array], Array]
    otherwise: str
    """The scheme for a width that `length` does not divide. It is at least as precise."""


def _floats(codes: Array, zero: int = 0) -> Array:
    return (codes.view(np.int8) - zero).astype(np.float32)


def _joined(*parts: Array) -> Array:
    return np.concatenate(parts, -1)


def _five_bits(data: Array) -> Array:
    """32 codes, from a word of their highest bits and then 16 bytes of the rest."""
    highest = data[..., :4].view(np.uint32) >> np.arange(32, dtype=np.uint32) & 1
    return unpack(data[..., 4:], 4, 16) | highest.astype(np.uint8) << 4


def _packed_five_bits(codes: Array) -> Array:
    return _joined(pack(codes.astype(np.uint8) >> 4, 1, 1), pack(codes, 4, 16))


def _about_zero(x: Array, levels: int) -> tuple[Array, Array]:
    """The bytes of a scale, and codes to which `levels` was added."""
    scale = as_half(fit_scale(x, levels))
    return half_bytes(scale), nearest(x, scale, -levels, levels - 1) + levels


def _from_offset(x: Array, high: int) -> tuple[Array, Array]:
    """The bytes of a scale and an offset, and the codes."""
    scale, offset = map(as_half, fit_scale_and_offset(x, high))
    return _joined(half_bytes(scale), half_bytes(offset)), nearest(x - offset, scale, 0, high)


def _decode_q8_0(data: Array) -> Array:
    return half(data, 0) * _floats(data[..., 2:])


def _encode_q8_0(x: Array) -> Array:
    scale = as_half(np.abs(x).max(-1, keepdims=True) / 127)
    return _joined(half_bytes(scale), nearest(x, scale, -127, 127).astype(np.int8).view(np.uint8))


def _decode_q4_0(data: Array) -> Array:
    return half(data, 0) * _floats(unpack(data[..., 2:], 4, 16), 8)


def _encode_q4_0(x: Array) -> Array:
    header, codes = _about_zero(x, 8)
    return _joined(header, pack(codes, 4, 16))


def _decode_q4_1(data: Array) -> Array:
    return half(data, 0) * _floats(unpack(data[..., 4:], 4, 16)) + half(data, 2)


def _encode_q4_1(x: Array) -> Array:
    header, codes = _from_offset(x, 15)
    return _joined(header, pack(codes, 4, 16))


def _decode_q5_0(data: Array) -> Array:
    return half(data, 0) * _floats(_five_bits(data[..., 2:]), 16)


def _encode_q5_0(x: Array) -> Array:
    header, codes = _about_zero(x, 16)
    return _joined(header, _packed_five_bits(codes))


def _decode_q5_1(data: Array) -> Array:
    return half(data, 0) * _floats(_five_bits(data[..., 4:])) + half(data, 2)


def _encode_q5_1(x: Array) -> Array:
    header, codes = _from_offset(x, 31)
    return _joined(header, _packed_five_bits(codes))


def _decode_groups(header: Array, codes: Array) -> Array:
    """Eight groups of 32, each with a scale and a negated offset that are 6-bit multiples of the block's two float16.

    The first four groups have a byte for each. The others have a nibble, and the two spare bits of that byte.
    """

    def multiples(own: Array, nibbles: Array) -> Array:
        is_early = np.arange(2)[:, None] == 0
        return _floats(merged(np.where(is_early, (own & 63)[..., None, :], (nibbles | own >> 6 << 4)[..., None, :])))

    scales = half(header, 0) * multiples(header[..., 4:8], header[..., 12:16] & 15)
    depths = half(header, 2) * multiples(header[..., 8:12], header[..., 12:16] >> 4)
    return merged(scales[..., None] * grouped(_floats(codes), 32) - depths[..., None])


def _encode_groups(x: Array, high: int) -> tuple[Array, Array]:
    groups = grouped(x, 32)
    scales, offsets = fit_scale_and_offset(groups, high, spans_zero=True)
    wanted = np.stack([scales[..., 0], -offsets[..., 0]], -2)
    units = as_half(wanted.max(-1, keepdims=True) / 63)
    multiples = nearest(wanted, units, 0, 63).astype(np.uint8)
    early, late, held = multiples[..., :4], multiples[..., 4:], (units * multiples)[..., None]
    header = _joined(merged(half_bytes(units)), merged(early | late >> 4 << 6), pack(merged(late), 4, 4))
    return header, merged(nearest(groups + held[..., 1, :, :], held[..., 0, :, :], 0, high)).astype(np.uint8)


def _decode_q4_k(data: Array) -> Array:
    return _decode_groups(data, unpack(data[..., 16:], 4, 32))


def _encode_q4_k(x: Array) -> Array:
    header, codes = _encode_groups(x, 15)
    return _joined(header, pack(codes, 4, 32))


def _decode_q5_k(data: Array) -> Array:
    return _decode_groups(data, unpack(data[..., 48:], 4, 32) | unpack(data[..., 16:48], 1, 32) << 4)


def _encode_q5_k(x: Array) -> Array:
    header, codes = _encode_groups(x, 31)
    return _joined(header, pack(codes >> 4, 1, 32), pack(codes, 4, 32))


def _decode_q6_k(data: Array) -> Array:
    """Sixteen groups of 16, each with a scale that is a signed byte times the block's float16."""
    codes = unpack(data[..., :128], 4, 64) | unpack(data[..., 128:192], 2, 32) << 4
    scales = half(data, 208) * _floats(data[..., 192:208])
    return merged(scales[..., None] * grouped(_floats(codes, 32), 16))


def _encode_q6_k(x: Array) -> Array:
    groups = grouped(x, 16)
    scales = fit_scale(groups, 32)[..., 0]
    unit = as_half(peak(scales) / -128)
    multiples = nearest(scales, unit, -128, 127)
    codes = merged(nearest(groups, (unit * multiples)[..., None], -32, 31) + 32).astype(np.uint8)
    signed = multiples.astype(np.int8).view(np.uint8)
    return _joined(pack(codes, 4, 64), pack(codes >> 4, 2, 32), signed, half_bytes(unit))


BLOCK_FORMATS = {
    "q8_0": BlockFormat(32, 34, _decode_q8_0, _encode_q8_0, "int8"),
    "q6_k": BlockFormat(256, 210, _decode_q6_k, _encode_q6_k, "q8_0"),
    "q5_k": BlockFormat(256, 176, _decode_q5_k, _encode_q5_k, "q5_1"),
    "q5_1": BlockFormat(32, 24, _decode_q5_1, _encode_q5_1, "int8"),
    "q5_0": BlockFormat(32, 22, _decode_q5_0, _encode_q5_0, "int8"),
    "q4_k": BlockFormat(256, 144, _decode_q4_k, _encode_q4_k, "q4_1"),
    "q4_1": BlockFormat(32, 20, _decode_q4_1, _encode_q4_1, "int8"),
    "q4_0": BlockFormat(32, 18, _decode_q4_0, _encode_q4_0, "int8"),
}

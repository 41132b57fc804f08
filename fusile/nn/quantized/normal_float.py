"""NF4 with double quantisation, from "QLoRA: Efficient Finetuning of Quantized LLMs"."""

from __future__ import annotations

import math
import statistics
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

import fusile as fs
from fusile.nn.module import Array
from fusile.nn.quantized.fields import merged, pack, unpack
from fusile.nn.quantized.fitting import ratio
from fusile.nn.quantized.matrix import QuantizedMatrix

BLOCK = 64
"""Weights that share a scale."""
_GROUP = 256
"""The fewest scales that share a float32."""
_LEAST_RUN = 8
_DROPPED_BITS = 19
"""Of a float32's fraction, which leaves a scale four bits of it and four of exponent."""
_LEAST_SCALE = int(np.float32(1).view(np.int32)) - (255 << _DROPPED_BITS)
"""The bits of the float32 for the byte 0, such that the byte 255 is 1."""


def _levels() -> np.ndarray:
    """Evenly spaced quantiles of a normal distribution, seven below 0 and eight above, scaled to end at ±1."""
    last = 1 - (1 / 30 + 1 / 32) / 2
    chances = np.concatenate([np.linspace(1 - last, 0.5, 8)[:-1], np.linspace(0.5, last, 9)])
    quantiles = np.array([statistics.NormalDist().inv_cdf(chance) for chance in chances])
    return (quantiles / quantiles[-1]).astype(np.float32)


LEVELS = _levels()
_BOUNDARIES = (LEVELS[:-1] + LEVELS[1:]) / 2


class NormalFloatMatrix(QuantizedMatrix):
    """weight = LEVELS[code] * scale * peak, which takes 4 + 8 / 64 + 32 / (64 * 256) = 4.127 bits.

    Each 64 weights, in row-major order, have an 8-bit float for a scale. It is their greatest magnitude as a share of
    `peak`, which is the greatest in a group of lines with 256 blocks or a few more.

    A line is a row where blocks divide the width, and otherwise one block, with zeros after the last weight. `codes`
    has the shape (lines, blocks, 32), `scales` (lines, blocks), and `peaks` (groups,). The first half of each run of
    weights is in the low nibbles of its bytes, and the second in the high ones.
    """

    buffers = ("codes", "scales", "peaks")

    def __init__(self, codes: Array, scales: Array, peaks: Array, shape: tuple[int, int]) -> None:
        self.scheme, self.codes, self.scales, self.peaks, self._shape = "nf4", codes, scales, peaks, shape

    @property
    def shape(self) -> tuple[int, int]:
        return self._shape

    def _rows(self, index: Any) -> Array:
        if self.shape[1] % BLOCK == 0:
            return self._lines(index)
        if _run_length(self.shape[1]) < BLOCK:
            return self._runs(index)
        return self._lines(slice(None)).reshape(-1)[: math.prod(self.shape)].reshape(self.shape)[index]

    def _runs(self, index: Any) -> Array:
        """Rows that start inside blocks. Each run of a row looks up the scale of its block."""
        (rows, width), run = self.shape, _run_length(self.shape[1])
        scales: Array = self.scales
        codes = self.codes.reshape(-1)[: rows * width // 2].reshape(rows, width // run, run // 2)
        # Shifts and no range checks keep this cheap enough to compute inside a product.
        firsts = np.arange(rows)[index][..., None] * width + np.arange(width // run) * run
        shares = _share(np.take(scales, firsts >> _log2(BLOCK), mode="clip"))
        peaks = np.take(fs.stop_gradient(self.peaks), firsts >> _log2(BLOCK * _GROUP), mode="clip")
        return merged(np.take(LEVELS, unpack(codes[index], 4, run // 2)) * (shares * peaks)[..., None])

    def _lines(self, index: Any) -> Array:
        scales: Array = self.scales
        peaks = _for_each_line(fs.stop_gradient(self.peaks), scales.shape)
        levels = np.take(LEVELS, unpack(self.codes[index], 4, BLOCK // 2))
        return merged(levels * (_share(scales[index]) * peaks[index])[..., None])


def normal_float(shape: tuple[int, int], pieces: Callable[[], Iterable[np.ndarray]]) -> NormalFloatMatrix:
    """Encodes a matrix. `pieces()` gives its float32 rows in turn, and each piece but the last is of whole blocks."""
    blocks = 1 if shape[1] % BLOCK else shape[1] // BLOCK
    greatest = np.concatenate([_greatest(_in_blocks(piece)) for piece in pieces()]).reshape(-1, blocks)
    peaks = np.maximum.reduceat(greatest.max(1), np.arange(0, len(greatest), _lines_in_group(blocks)))
    spread = _for_each_line(peaks, greatest.shape)
    above_least = ratio(greatest, spread).view(np.int32) - _LEAST_SCALE
    scales = np.clip(above_least + (1 << _DROPPED_BITS - 1) >> _DROPPED_BITS, 0, 255).astype(np.uint8)

    # The codes are chosen for the scales as they were rounded, so that rounding those costs almost nothing.
    held, codes, start = (_share(scales) * spread).reshape(-1, 1), np.empty((scales.size, BLOCK // 2), np.uint8), 0
    for piece in map(_in_blocks, pieces()):
        part = slice(start, start := start + len(piece))
        codes[part] = _nearest_codes(piece, held[part], _run_length(shape[1]))
    return NormalFloatMatrix(codes.reshape(*scales.shape, -1), scales, peaks, shape)


def _run_length(width: int) -> int:
    """Weights whose codes share bytes. Where rows allow it, a run fills whole vectors and stays in one row."""
    return run if (run := math.gcd(width, BLOCK)) >= _LEAST_RUN else BLOCK


def _log2(power: int) -> int:
    return power.bit_length() - 1


def _lines_in_group(blocks: int) -> int:
    """Groups are of whole lines, so that a product reads one peak for each row."""
    return -(-_GROUP // blocks)


def _for_each_line(peaks: Array, shape: tuple[int, ...]) -> Array:
    return np.repeat(peaks, _lines_in_group(shape[1]))[: shape[0], None]


def _share(scales: Array) -> Array:
    return ((scales.astype(np.int32) << _DROPPED_BITS) + _LEAST_SCALE).view(np.float32)


def _in_blocks(piece: np.ndarray) -> np.ndarray:
    spare = -piece.size % BLOCK
    return (np.pad(piece.ravel(), (0, spare)) if spare else piece).reshape(-1, BLOCK)


@fs.jit(dynamic={"x": {0: "blocks"}})
def _greatest(x: Array) -> Array:
    return np.abs(x).max(-1)


@fs.jit(static="run", dynamic={"x": {0: "blocks"}, "scales": {0: "blocks"}})
def _nearest_codes(x: Array, scales: Array, run: int) -> Array:
    unit = ratio(x, scales)
    return pack(sum((unit > boundary).astype(np.int32) for boundary in _BOUNDARIES), 4, run // 2)

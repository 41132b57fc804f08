"""Quantising the matrices of a model."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import ml_dtypes
import numpy as np

import fusile as fs
from fusile.nn.embedding import Embedding
from fusile.nn.errors import bad_value
from fusile.nn.linear import Linear
from fusile.nn.module import Array
from fusile.nn.pages import release_pages
from fusile.nn.paths import KEEP, Model, chosen_paths, joined, map_parts, walk
from fusile.nn.quantized.blocks import BLOCK_FORMATS
from fusile.nn.quantized.fitting import nearest
from fusile.nn.quantized.matrix import QuantizedMatrix
from fusile.nn.quantized.normal_float import BLOCK, normal_float
from fusile.nn.spectral import SpectralNorm

_HALVES = {"bfloat16": ml_dtypes.bfloat16, "float16": np.float16}
_SCHEMES = (*_HALVES, "int8", *BLOCK_FORMATS, "nf4")
_PIECE = 1 << 20
"""Weights that are encoded at once. It bounds the memory that quantising takes."""


def quantize(model: Model, scheme: str, *patterns: str) -> Model:
    """A copy of `model` in which the weight of each `Linear` and `Embedding` is a `QuantizedMatrix`.

    `scheme` is bfloat16, float16, int8, q8_0, q6_k, q5_k, q5_1, q5_0, q4_k, q4_1, q4_0 or nf4. An `Embedding` gets no
    fewer bits than q8_0 has, since a head that is tied to it would suffer. With `patterns`, only the weights at or
    under those paths change, and embeddings are no exception. A weight that is quantised already stays as it is. One
    whose width the blocks of a `q` scheme do not divide gets a finer scheme with shorter blocks, or else int8.
    """
    if not isinstance(scheme, str) or scheme.lower() not in _SCHEMES:
        raise bad_value(f"There is no scheme {scheme!r}.", f"use one of {', '.join(_SCHEMES)}.")
    layers = [("", model), *((part.path, part.value) for part in walk(model))]
    weights = {joined(path, "weight") for path, layer in layers if isinstance(layer, Linear | Embedding)}
    if not weights:
        raise bad_value(f"The {type(model).__name__} has no Linear or Embedding layer to quantise.")
    # A SpectralNorm makes a new weight from the floats on each call.
    weights -= {joined(path, "layer.weight") for path, layer in layers if isinstance(layer, SpectralNorm)}
    weights &= chosen_paths(model, patterns)
    tables = {id(layer.weight) for _, layer in layers if isinstance(layer, Embedding)}
    spared = set() if patterns or scheme.lower() in _HALVES else tables
    done: dict[int, QuantizedMatrix] = {}

    def change(path: str, value: Any) -> Any:
        if path not in weights:
            return KEEP
        if id(value) not in done:
            done[id(value)] = _quantized(path, np.asarray(value), "q8_0" if id(value) in spared else scheme.lower())
        return done[id(value)]

    return map_parts(change, model)


def _quantized(path: str, weight: np.ndarray, scheme: str) -> QuantizedMatrix:
    rows, width = weight.shape
    if scheme == "nf4":
        return normal_float((rows, width), lambda: (piece for _, piece in _pieces(path, weight, scheme, BLOCK)))
    while scheme in BLOCK_FORMATS and width % BLOCK_FORMATS[scheme].length:
        scheme = BLOCK_FORMATS[scheme].otherwise
    scales = np.empty((rows, 1), np.float32) if scheme == "int8" else None
    if block := BLOCK_FORMATS.get(scheme):
        length, codes = block.length, np.empty((rows, width // block.length, block.size), np.uint8)
    else:
        length, codes = width, np.empty(weight.shape, _HALVES.get(scheme, np.int8))
    for part, piece in _pieces(path, weight, scheme):
        encoded, scale = _encode(piece.reshape(-1, length), scheme)
        codes[part] = encoded.reshape(codes[part].shape)
        if scales is not None:
            scales[part] = scale
    return QuantizedMatrix(scheme, codes, scales)


def _pieces(path: str, weight: np.ndarray, scheme: str, multiple: int = 1) -> Iterator[tuple[slice, np.ndarray]]:
    """A `multiple` of rows at a time, as float32 that `scheme` can hold."""
    rows, width = weight.shape
    # The scales of a block format are float16.
    limit = float(ml_dtypes.finfo(np.float16 if scheme in ("float16", *BLOCK_FORMATS) else ml_dtypes.bfloat16).max)
    step = max(_PIECE // (width * multiple), 1) * multiple
    for start in range(0, rows, step):
        part = slice(start, start + step)
        # With one layout and one dtype, every matrix is encoded by the same program.
        piece = np.require(weight[part], np.float32, ["C", "A"])
        if not -limit <= piece.min() <= piece.max() <= limit:
            cause = f"`{path}` has a value that is NaN or beyond ±{limit:g}, which {scheme} cannot hold."
            raise bad_value(cause, "name the other layers: fs.nn.quantize(model, scheme, *paths).")
        yield part, piece
        if weight.flags.c_contiguous:
            release_pages(weight[part])
    release_pages(weight)


@fs.jit(static="scheme", dynamic={"x": {0: "blocks"}})
def _encode(x: Array, scheme: str) -> tuple[Array, Array | None]:
    if scheme in _HALVES:
        return x.astype(_HALVES[scheme]), None
    if scheme in BLOCK_FORMATS:
        return BLOCK_FORMATS[scheme].encode(x), None
    scales = np.abs(x).max(-1, keepdims=True) / 127
    return nearest(x, scales, -127, 127).astype(np.int8), scales

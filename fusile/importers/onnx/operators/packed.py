"""Weights in GGUF's block formats."""

from __future__ import annotations

import math
from collections.abc import Sequence

import fusile as fs
from fusile.importers.onnx.operators.options import chosen
from fusile.importers.onnx.registry import operator
from fusile.importers.onnx.tensors import dtype_of
from fusile.nn.module import Array
from fusile.nn.quantized.blocks import BLOCK_FORMATS


@operator("DequantizePacked")
def dequantize_blocks(data: Array, *, format: str, shape: Sequence[int], output_dtype: int = 1) -> Array:
    block = chosen("format", format, {f"gguf:{name}": block for name, block in BLOCK_FORMATS.items()})
    count = math.prod(shape) // block.length
    fs.require(shape[-1] % block.length == 0, f"A row of {shape[-1]} is not made of blocks of {block.length}.")
    fs.require(data.shape == (count * block.size,), f"The shape {shape} takes {count * block.size} bytes in {format}.")
    return block.decode(data.reshape(count, block.size)).reshape(shape).astype(dtype_of(output_dtype))

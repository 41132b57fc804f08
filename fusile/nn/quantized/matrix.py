"""A matrix that is held in few bits, and stands in for the weight of a layer."""

from __future__ import annotations

from typing import Any, ClassVar

import numpy as np

import fusile as fs
from fusile.nn.errors import bad_type, bad_value
from fusile.nn.module import Array, Module
from fusile.nn.quantized.blocks import BLOCK_FORMATS
from fusile.nn.quantized.fields import grouped, merged


class QuantizedMatrix(Module):
    """Stands for a float32 matrix. Indexing it, `.T` and `dequantize()` give floats, by its scheme's formula.

    In a compiled function those floats exist only inside the product that reads them.
    """

    buffers: ClassVar[tuple[str, ...]] = ("codes", "scales")
    scheme: str
    codes: Array
    """Bytes of shape (rows, blocks, size) in a block format, and otherwise one number for each element."""
    scales: Array | None = None
    """For int8, of shape (rows, 1). Otherwise only nf4 has them."""

    @classmethod
    def from_gguf(cls, data: Array, scheme: str) -> QuantizedMatrix:
        """A view of a GGUF tensor of a type such as "Q4_K", given as uint8 with a row for each row of the matrix."""
        name = str(scheme).lower()
        if name not in BLOCK_FORMATS:
            known = ", ".join(BLOCK_FORMATS).upper()
            raise bad_value(f"fusile cannot decode the block format {scheme}.", f"use one of {known}.")
        if not isinstance(data, np.ndarray) or data.dtype != np.uint8 or data.ndim != 2:
            raise bad_type(f"A {scheme} matrix must be given as an array of uint8 with two axes.")
        size = BLOCK_FORMATS[name].size
        if data.shape[1] % size:
            raise bad_value(f"A row of {data.shape[1]} bytes is not made of {scheme} blocks, which have {size}.")
        return cls(name, grouped(np.ascontiguousarray(data), size))

    @property
    def shape(self) -> tuple[int, int]:
        rows, count = self.codes.shape[:2]
        return rows, count * (BLOCK_FORMATS[self.scheme].length if self.scheme in BLOCK_FORMATS else 1)

    @property
    def dtype(self) -> np.dtype:
        return np.dtype(np.float32)

    @property
    def T(self) -> Array:
        return self.dequantize().T

    def dequantize(self) -> Array:
        return self._rows(slice(None))

    def __getitem__(self, index: Any) -> Array:
        """An index of rows alone decodes only those."""
        return self.dequantize()[index] if isinstance(index, tuple) else self._rows(index)

    def __repr__(self) -> str:
        return f"{self.scheme}[{self.shape[0]}, {self.shape[1]}]"

    def _rows(self, index: Any) -> Array:
        codes = self.codes[index]
        if self.scheme in BLOCK_FORMATS:
            return merged(BLOCK_FORMATS[self.scheme].decode(codes))
        if self.scales is None:
            return fs.stop_gradient(codes).astype(np.float32)
        return codes.astype(np.float32) * fs.stop_gradient(self.scales[index])

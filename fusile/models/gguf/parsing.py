"""The header of a GGUF file, read with the gguf package's tables of types.

The package's own `GGUFReader` trusts every count and offset, and makes several NumPy arrays for each item of a list,
which takes seconds for a vocabulary. What is wrong with a bad file is a ValueError here.
"""

from __future__ import annotations

import itertools
import math
import struct
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np
from gguf import GGML_QUANT_SIZES, GGUF_DEFAULT_ALIGNMENT, GGMLQuantizationType, GGUFValueType

_LENGTH = struct.Struct("<Q")
_LEAST_ENTRY_BYTES = 13
_LEAST_TENSOR_BYTES = 24
_MOST_AXES = 64
_MOST_NESTING = 32
_PLAIN = dict(BF16=ml_dtypes.bfloat16, F16="<f2", F32="<f4", F64="<f8", I8="i1", I16="<i2", I32="<i4", I64="<i8")
"""The dtypes of the tensor types that have no blocks."""


class Stored(NamedTuple):
    """A tensor's entry in the header, with its shape in NumPy's order of axes."""

    name: str
    type: GGMLQuantizationType
    shape: tuple[int, ...]
    offset: int
    size: int


class Reader:
    """Goes through a little-endian file from `offset`, which is where its two counts are."""

    def __init__(self, data: Any, offset: int) -> None:
        self._data, self._bytes, self._offset = data, np.frombuffer(data, np.uint8), offset

    def read(self) -> tuple[dict[str, Any], list[tuple[Stored, np.ndarray]]]:
        """The metadata, and each tensor with a view of its data."""
        tensors, entries = self._unpack("<QQ")
        self._require(self._offset, entries * _LEAST_ENTRY_BYTES, f"its {entries:,} entries of metadata")
        metadata = self._named("entries", entries, lambda _: self._value(self._kind(), 0))
        self._require(self._offset, tensors * _LEAST_TENSOR_BYTES, f"the list of its {tensors:,} tensors")
        stored = self._named("tensors", tensors, self._tensor).values()

        alignment = metadata.get("general.alignment", GGUF_DEFAULT_ALIGNMENT)
        if type(alignment) is not int or alignment < 1 or alignment.bit_count() != 1:
            raise ValueError("`general.alignment` is not a power of two")
        start = self._offset + -self._offset % alignment
        found = [(tensor, self._view(tensor, start, alignment)) for tensor in stored]
        for first, second in itertools.pairwise(sorted(stored, key=lambda tensor: (tensor.offset, tensor.size))):
            if second.offset < first.offset + first.size:
                raise ValueError(f"the tensors `{first.name}` and `{second.name}` overlap")
        return metadata, found

    def _require(self, offset: int, size: int, what: str) -> None:
        if offset + size > len(self._data):
            raise ValueError(f"{what} would end at byte {offset + size:,}, but the file has {len(self._data):,} bytes")

    def _advance(self, size: int, what: str = "the header") -> int:
        """Steps over so many bytes, and gives where they start."""
        self._require(self._offset, size, what)
        self._offset += size
        return self._offset - size

    def _unpack(self, layout: str) -> tuple[int, ...]:
        return struct.unpack_from(layout, self._data, self._advance(struct.calcsize(layout)))

    def _kind(self) -> GGUFValueType:
        return GGUFValueType(*self._unpack("<I"))

    def _named(self, what: str, count: int, read: Any) -> dict[str, Any]:
        found: dict[str, Any] = {}
        for _ in range(count):
            (name,) = self._strings(1)
            if name in found:  # At once, since a run of zeros reads as any number of them with no name.
                raise ValueError(f"it has two {what} named `{name}`")
            found[name] = read(name)
        return found

    def _value(self, kind: GGUFValueType, depth: int) -> Any:
        if kind == GGUFValueType.STRING:
            return self._strings(1)[0]
        if kind != GGUFValueType.ARRAY:
            return self._numbers(kind, 1, "the header").item()
        kind, (count,) = self._kind(), self._unpack("<Q")
        what = f"a list of {count:,} items"
        if kind not in (GGUFValueType.STRING, GGUFValueType.ARRAY):
            return self._numbers(kind, count, what)
        self._require(self._offset, count * _LENGTH.size, what)
        if kind == GGUFValueType.STRING:
            return self._strings(count)
        if depth == _MOST_NESTING:
            raise ValueError(f"its lists are nested more than {_MOST_NESTING} deep")
        return [self._value(kind, depth + 1) for _ in range(count)]

    def _numbers(self, kind: GGUFValueType, count: int, what: str) -> np.ndarray:
        dtype = np.dtype(kind.name.lower()).newbyteorder("<")  # GGUF's names for numbers are NumPy's.
        return np.frombuffer(self._data, dtype, count, self._advance(count * dtype.itemsize, what))

    def _strings(self, count: int) -> list[str]:
        """A vocabulary has hundreds of thousands, so this loop calls none of the other methods."""
        data, size, end, strings = self._data, len(self._data), self._offset, []
        for _ in range(count):
            start = end + _LENGTH.size
            end = start + (_LENGTH.unpack_from(data, end)[0] if start <= size else 0)
            if end > size:
                self._require(start, end - start, "a string")
            strings.append(str(data[start:end], "utf-8", "replace"))
        self._offset = end
        return strings

    def _tensor(self, name: str) -> Stored:
        (axes,) = self._unpack("<I")
        if axes > _MOST_AXES:
            raise ValueError(f"the tensor `{name}` has {axes:,} axes")
        *sizes, code, offset = self._unpack(f"<{axes}QIQ")
        if code not in GGML_QUANT_SIZES:
            raise ValueError(f"the tensor `{name}` has the type number {code}, which the gguf package does not know")
        kind = GGMLQuantizationType(code)
        block, block_bytes = GGML_QUANT_SIZES[kind]
        if (row := sizes[0] if sizes else 1) % block:
            raise ValueError(f"the tensor `{name}` has rows of {row} numbers, but its type has blocks of {block}")
        return Stored(name, kind, tuple(reversed(sizes)), offset, math.prod(sizes) // block * block_bytes)

    def _view(self, tensor: Stored, start: int, alignment: int) -> np.ndarray:
        if tensor.offset % alignment:
            raise ValueError(f"the tensor `{tensor.name}` does not start at a multiple of {alignment} bytes")
        self._require(start + tensor.offset, tensor.size, f"the tensor `{tensor.name}`")
        data = self._bytes[start + tensor.offset :][: tensor.size]
        if tensor.type.name in _PLAIN:
            return data.view(_PLAIN[tensor.type.name]).reshape(tensor.shape)
        block, block_bytes = GGML_QUANT_SIZES[tensor.type]
        return data.reshape(*tensor.shape[:-1], tensor.shape[-1] // block * block_bytes)

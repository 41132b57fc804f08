"""The gguf package's reader, held to the file's bounds and made quick.

As it comes, it trusts every count and offset, and makes several NumPy arrays for each item of a list, which takes
seconds for a vocabulary. The methods that are replaced here are not public, so pyproject.toml bounds its version.
"""

from __future__ import annotations

import itertools
import math
import struct
from typing import Any

import numpy as np
from gguf import GGML_QUANT_SIZES, GGUFReader, GGUFValueType, ReaderField

_LENGTH = struct.Struct("<Q")
_LIST_HEAD = struct.Struct("<IQ")
_LEAST_ENTRY_BYTES = 13
_LEAST_TENSOR_BYTES = 24
_MOST_AXES = 64
_MOST_NESTING = 32


class Reader(GGUFReader):
    """Reads a little-endian file. Raises a ValueError or a KeyError that says what is wrong with a bad one."""

    def metadata(self) -> dict[str, Any]:
        fields = itertools.islice(self.fields.values(), 3, None)  # The version and the two counts come first.
        return {field.name: _value(field) for field in fields}

    def _require(self, offset: int, size: int, what: str) -> None:
        if offset + size > len(self.data):
            raise ValueError(f"{what} would end at byte {offset + size:,}, but the file has {len(self.data):,} bytes")

    def _get(self, offset: int, dtype: Any, count: int = 1, override_order: str | None = None) -> np.ndarray:
        dtype = np.dtype(dtype).newbyteorder("<")
        self._require(offset, int(count) * dtype.itemsize, "the header")
        return np.frombuffer(self.data, dtype, int(count), offset)

    def _build_fields(self, offset: int, count: int) -> int:
        self._require(offset, int(count) * _LEAST_ENTRY_BYTES, f"its {count:,} entries of metadata")
        return super()._build_fields(offset, count)

    def _get_field_parts(self, offset: int, kind: int) -> tuple[int, list[Any], list[int], list[Any]]:
        if kind != GGUFValueType.ARRAY:
            return super()._get_field_parts(offset, int(kind))
        items, end = self._list(offset, 0)
        return end - offset, [items], [0], [GGUFValueType.ARRAY]

    def _list(self, offset: int, depth: int) -> tuple[Any, int]:
        """The list that starts at `offset`, and where it ends."""
        self._require(offset, _LIST_HEAD.size, "the header")
        code, count = _LIST_HEAD.unpack_from(self.data, offset)
        kind, offset = GGUFValueType(code), offset + _LIST_HEAD.size
        dtype = self.gguf_scalar_to_np.get(kind)
        least = count * (_LENGTH.size if dtype is None else np.dtype(dtype).itemsize)
        self._require(offset, least, f"a list of {count:,} items")
        if dtype is not None:
            return self._get(offset, dtype, count), offset + least
        if kind == GGUFValueType.STRING:
            return self._strings(offset, count)
        if depth == _MOST_NESTING:
            raise ValueError(f"its lists are nested more than {_MOST_NESTING} deep")
        items = []
        for _ in range(count):
            item, offset = self._list(offset, depth + 1)
            items.append(item)
        return items, offset

    def _strings(self, offset: int, count: int) -> tuple[list[str], int]:
        data, size, strings = memoryview(self.data), len(self.data), []
        for _ in range(count):
            start = offset + _LENGTH.size
            offset = start + (_LENGTH.unpack_from(data, offset)[0] if start <= size else 0)
            if offset > size:
                self._require(start, offset - start, "a string")
            strings.append(str(data[start:offset], "utf-8", "replace"))
        return strings, offset

    def _build_tensor_info(self, offset: int, count: int) -> tuple[int, list[ReaderField]]:
        self._require(offset, int(count) * _LEAST_TENSOR_BYTES, f"the list of its {count:,} tensors")
        fields = {}
        for _ in range(count):
            field = self._get_tensor_info_field(offset)
            if field.name in fields:  # At once, since a run of zeros reads as any number of tensors with no name.
                raise ValueError(f"it has two tensors named `{field.name}`")
            fields[field.name] = field
            offset += sum(part.nbytes for part in field.parts)
        return offset, list(fields.values())

    def _build_tensors(self, start: int, fields: list[ReaderField]) -> None:
        spans = sorted(self._span(int(start), field) for field in fields)
        for (_, end, name), (following, _, other) in itertools.pairwise(spans):
            if following < end:
                raise ValueError(f"the tensors `{name}` and `{other}` overlap")
        super()._build_tensors(int(start), fields)

    def _span(self, start: int, field: ReaderField) -> tuple[int, int, str]:
        """Where a tensor starts and ends, in Python's integers, which cannot wrap, and its name."""
        *_, sizes, (code,), (offset,) = field.parts
        what = f"the tensor `{field.name}`"
        if len(sizes) > _MOST_AXES:
            raise ValueError(f"{what} has {len(sizes):,} axes")
        if code not in GGML_QUANT_SIZES:
            raise ValueError(f"{what} has the type number {code}, which the gguf package does not know")
        block, block_bytes = GGML_QUANT_SIZES[code]
        if (row := int(sizes[0]) if len(sizes) else 1) % block:
            raise ValueError(f"{what} has rows of {row} numbers, but its type has blocks of {block}")
        if int(offset) % int(self.alignment):
            raise ValueError(f"{what} does not start at a multiple of {self.alignment} bytes")
        first, size = start + int(offset), math.prod(sizes.tolist()) // block * block_bytes
        self._require(first, size, what)
        return first, first + size, field.name


def _value(field: ReaderField) -> Any:
    stored = field.parts[-1]
    if field.types == [GGUFValueType.ARRAY]:
        return stored
    return str(stored, "utf-8", "replace") if field.types == [GGUFValueType.STRING] else stored.item()

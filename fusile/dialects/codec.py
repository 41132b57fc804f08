"""Conversion between MLIR's types and attributes and their Python values."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from mlir import ir

from fusile.dialects import sizes
from fusile.dialects.context import per_context
from fusile.dialects.opdef import Kind
from fusile.dialects.types import (
    BOOL,
    DTYPES,
    INDEX,
    MOST_BYTES,
    TRUTH,
    BlockType,
    BufferType,
    DType,
    ScalarType,
    TensorType,
    Type,
    VariableType,
    complex_dtype,
    kind_of,
    part_dtype,
)
from fusile.errors import IRError

_DTYPES = {name: dtype for dtype, name in DTYPES.items()}


class TooLarge(IRError):
    def __init__(self, message: str, size: int) -> None:
        super().__init__(message)
        self.kind = MemoryError if size < 2**63 else ValueError
        """What NumPy raises for an array of `size` bytes."""


@per_context
def parse_type(text: str) -> ir.Type:
    return ir.Type.parse(text)


def encode_type(type_: Type) -> ir.Type:
    # Named tuples of different classes can be equal, so the class is part of the key.
    return _encode_type(type(type_), type_)


@per_context
def _encode_type(_: type, type_: Type) -> ir.Type:
    match type_:
        case ScalarType(name):
            return parse_type(name)
        case VariableType():
            return parse_type("!tile.variable")
        case BufferType(dtype):
            return parse_type(f"memref<?x{DTYPES[dtype]}>")
        case BlockType(axes, dtype):
            names = ir.StringAttr.get(" ".join(name for name, _ in axes))
            return ir.RankedTensorType.get([size for _, size in axes], parse_type(DTYPES[dtype]), names)
        case TensorType(shape, dtype):
            known = [size for size in shape if isinstance(size, int)]
            if min(known, default=0) < 0:
                raise IRError(f"an array of {type_} has a negative size")
            if (size := math.prod(filter(None, known)) * dtype.itemsize) > MOST_BYTES:
                raise TooLarge(f"an array of {type_} is too big for any machine's memory", size)
            symbolic = tuple(size for size in shape if not isinstance(size, int))
            dims = [size if isinstance(size, int) else ir.ShapedType.get_dynamic_size() for size in shape]
            encoding = encode(Kind.SIZES, symbolic) if symbolic else None
            return ir.RankedTensorType.get(dims, parse_type(DTYPES[dtype]), encoding)


@per_context
def decode_type(type_: ir.Type) -> Type | None:
    """None stands for `!tile.variable`, which only its defining op describes."""
    if isinstance(type_, ir.IndexType):
        return INDEX
    if type_ == parse_type("i1"):
        return TRUTH
    if isinstance(type_, ir.MemRefType):
        return BufferType(_decode_dtype(type_.element_type))
    if not isinstance(type_, ir.RankedTensorType):
        if type_ == parse_type("!tile.variable"):
            return None
        raise IRError(f"{type_} is not a type of the fusile or tile dialect")
    dtype, encoding = _decode_dtype(type_.element_type), type_.encoding
    if isinstance(encoding, ir.StringAttr):
        names = encoding.value.split()
        if len(names) != type_.rank:
            raise IRError(f"{type_} must name each of its axes")
        return BlockType(tuple(zip(names, type_.shape)), dtype)
    symbolic = [] if encoding is None else list(decode(Kind.SIZES, encoding))
    if len(symbolic) != sum(size < 0 for size in type_.shape):
        raise IRError(f'{type_} must spell each ? in its encoding, as in tensor<?x4xf32, ["B"]>')
    return TensorType(tuple(symbolic.pop(0) if size < 0 else size for size in type_.shape), dtype)


def _decode_dtype(type_: ir.Type) -> DType:
    try:
        return _DTYPES[str(type_)]
    except KeyError:
        raise IRError(f"{type_} is not a supported element type") from None


def encode(kind: Kind, value: Any) -> ir.Attribute:
    if kind is Kind.SCALAR:
        # Keyed on bytes, since 0.0 == -0.0.
        return _encode_scalar(value.dtype, value.tobytes())
    return _encode(kind, value)


@per_context
def _encode(kind: Kind, value: Any) -> ir.Attribute:
    if kind in (Kind.INTS, Kind.SIZES):
        return ir.ArrayAttr.get([_encode(Kind.SIZE, item) for item in value])
    if isinstance(value, int):
        if not -(2**63) <= value < 2**63:
            raise IRError(f"{value} does not fit in 64 bits")
        return ir.IntegerAttr.get(parse_type("i64"), value)
    return ir.StringAttr.get(str(value))


@per_context
def _encode_scalar(dtype: DType, data: bytes) -> ir.Attribute:
    if dtype == BOOL:
        return ir.BoolAttr.get(data != b"\0")
    if dtype.kind == "c":
        halves = data[: len(data) // 2], data[len(data) // 2 :]
        return ir.ArrayAttr.get([_encode_scalar(part_dtype(dtype), half) for half in halves])
    # A hexadecimal float literal is its bit pattern, so every NaN survives.
    bits = np.frombuffer(data, dtype if kind_of(dtype) != "f" else f"u{dtype.itemsize}")[0]
    return ir.Attribute.parse(f"{hex(bits) if kind_of(dtype) == 'f' else bits} : {DTYPES[dtype]}")


@per_context
def decode(kind: Kind, attribute: ir.Attribute) -> Any:
    if kind in (Kind.INTS, Kind.SIZES) and isinstance(attribute, ir.ArrayAttr):
        return tuple(decode(Kind.INT if kind is Kind.INTS else Kind.SIZE, item) for item in attribute)
    if kind in (Kind.INT, Kind.SIZE) and isinstance(attribute, ir.IntegerAttr):
        return attribute.value
    if kind in (Kind.TEXT, Kind.SIZE) and isinstance(attribute, ir.StringAttr):
        return attribute.value if kind is Kind.TEXT else sizes.parse(attribute.value)
    if kind is Kind.SCALAR and isinstance(attribute, ir.ArrayAttr) and len(attribute) == 2:
        parts = np.array([decode(kind, part) for part in attribute])
        if parts.dtype == part_dtype(complex_dtype(parts.dtype)):
            return parts.view(complex_dtype(parts.dtype))[0]
    if kind is Kind.SCALAR and isinstance(attribute, ir.BoolAttr):
        return np.bool_(attribute.value)
    if kind is Kind.SCALAR and isinstance(attribute, ir.IntegerAttr | ir.FloatAttr):
        dtype, literal = _decode_dtype(attribute.type), str(attribute).split(" : ")[0]
        if literal.startswith("0x"):
            return np.array(int(literal, 16), f"u{dtype.itemsize}").view(dtype)[()]
        return dtype.type(attribute.value if kind_of(dtype) == "f" else int(literal))
    raise IRError(f"expected {kind.value}, not {attribute}")


def encode_hints(hints: dict[str, int]) -> ir.Attribute:
    return ir.DictAttr.get({name: encode(Kind.INT, hint) for name, hint in hints.items()})


def decode_hints(attribute: ir.Attribute) -> dict[str, int]:
    if not isinstance(attribute, ir.DictAttr):
        raise IRError(f"expected a dictionary of symbols, not {attribute}")
    return {entry.name: decode(Kind.INT, entry.attr) for entry in attribute}

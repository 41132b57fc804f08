"""The types of both dialects, as Python values. `codec` converts them to and from MLIR's."""

from __future__ import annotations

from typing import Any, NamedTuple, TypeAlias

import ml_dtypes
import numpy as np

from fusile.dialects.sizes import Size, product, remembered

DType: TypeAlias = np.dtype[Any]
Shape: TypeAlias = tuple[Size, ...]

BOOL = np.dtype(np.bool_)
INT32, INT64 = np.dtype(np.int32), np.dtype(np.int64)
BFLOAT16 = np.dtype(ml_dtypes.bfloat16)
FLOAT16, FLOAT32, FLOAT64 = np.dtype(np.float16), np.dtype(np.float32), np.dtype(np.float64)
COMPLEX64, COMPLEX128 = np.dtype(np.complex64), np.dtype(np.complex128)
HALVES = (FLOAT16, BFLOAT16)
"""The floats that compute as float32."""

BFLOAT16_ROUNDS_ONCE = bool(np.array([1 + 2**-8 + 2**-40]).astype(BFLOAT16)[0] != 1)
"""Before version 0.7, ml_dtypes rounds to float32 first. We do what the installed version does."""

MOST_BYTES = 2**56
"""More than any machine addresses, and few enough that sums of sizes fit in 64 bits."""

ELEMENT_NAMES: dict[DType, str] = {
    BOOL: "i1",
    **{np.dtype(f"int{bits}"): f"i{bits}" for bits in (8, 16, 32, 64)},
    **{np.dtype(f"uint{bits}"): f"ui{bits}" for bits in (8, 16, 32, 64)},
    BFLOAT16: "bf16",
    FLOAT16: "f16",
    FLOAT32: "f32",
    FLOAT64: "f64",
}
"""Each dtype that kernels compute with, and its name in MLIR."""

DTYPES: dict[DType, str] = {**ELEMENT_NAMES, COMPLEX64: "complex<f32>", COMPLEX128: "complex<f64>"}
"""Each that an array may have. The complex ones last only until the pass `split-complex`."""


def kind_of(dtype: DType) -> str:
    """One of `b`, `i`, `u`, `f` and `c`. NumPy itself gives bfloat16 the kind `V`."""
    return "f" if dtype == BFLOAT16 else dtype.kind


def is_inexact(dtype: DType) -> bool:
    return kind_of(dtype) in "fc"


def part_dtype(dtype: DType) -> DType:
    """The dtype of `x.real`."""
    return np.finfo(dtype).dtype if dtype.kind == "c" else dtype


def complex_dtype(part: DType) -> DType:
    """The narrowest complex dtype that holds a float."""
    return COMPLEX128 if part == FLOAT64 else COMPLEX64


class TensorType(NamedTuple):
    """An immutable array: `tensor<?x19xf32, ["B"]>`, where the encoding spells each `?`."""

    shape: Shape
    dtype: DType

    @property
    def size(self) -> Size:
        return product(self.shape)

    def __str__(self) -> str:
        return f"{self.dtype.name}[{','.join(map(str, self.shape))}]"


def interleaved_type(type_: TensorType) -> TensorType:
    """The real array that lies in memory as a complex one does."""
    return TensorType((*type_.shape, 2), part_dtype(type_.dtype))


class BlockType(NamedTuple):
    """What one program holds at a time: `tensor<4x16xf32, "i j">`. It has only the named axes that it varies along."""

    axes: tuple[tuple[str, int], ...]
    dtype: DType


class BufferType(NamedTuple):
    """Memory that a kernel addresses by element offset: `memref<?xf32>`."""

    dtype: DType


class VariableType(NamedTuple):
    """A name for use in index expressions: `!tile.variable`. The op that defines it gives the name and the axes."""

    name: str
    axes: tuple[tuple[str, int], ...]


class ScalarType(NamedTuple):
    """A scalar that `scf` takes: a bound or the counter of a loop, or a condition."""

    name: str


INDEX, TRUTH = ScalarType("index"), ScalarType("i1")

Type: TypeAlias = TensorType | BlockType | BufferType | VariableType | ScalarType


def contiguous_strides(shape: Shape) -> Shape:
    """Element strides in C order."""
    return _contiguous_strides(*shape)


@remembered
def _contiguous_strides(*shape: Size) -> Shape:
    return tuple(product(shape[axis + 1 :]) for axis in range(len(shape)))

"""ONNX's element types and tensors, as NumPy's."""

from __future__ import annotations

import math
from typing import Any

import ml_dtypes
import numpy as np

from fusile.importers.onnx.errors import Unsupported, invalid
from fusile.importers.onnx.files import ExternalData

_DTYPES: dict[int, np.dtype] = {
    code: np.dtype(kind)
    for code, kind in {
        1: np.float32,
        2: np.uint8,
        3: np.int8,
        4: np.uint16,
        5: np.int16,
        6: np.int32,
        7: np.int64,
        9: np.bool_,
        10: np.float16,
        11: np.float64,
        12: np.uint32,
        13: np.uint64,
        14: np.complex64,
        15: np.complex128,
        16: ml_dtypes.bfloat16,
    }.items()
}
_CODES = {dtype: code for code, dtype in _DTYPES.items()}
_OTHER_TYPES = {8: "string"} | dict(
    enumerate(
        "float8e4m3fn float8e4m3fnuz float8e5m2 float8e5m2fnuz uint4 int4 float4e2m1 float8e8m0 uint2 int2 float6e2m3 "
        "float6e3m2".split(),
        17,
    )
)


def dtype_of(code: int) -> np.dtype:
    """The dtype for a value of `TensorProto.DataType`, if programs can compute in it."""
    if code not in _DTYPES:
        raise Unsupported(f"the element type {_OTHER_TYPES.get(code, code)}")
    return _DTYPES[code]


def code_of(dtype: np.dtype) -> int:
    return _CODES[dtype]


def is_compiled(dtype: np.dtype) -> bool:
    return dtype in _CODES


def is_float(dtype: np.dtype) -> bool:
    return dtype in _CODES and dtype.kind not in "biu"


def frozen(array: np.ndarray) -> np.ndarray:
    """An equal array that nothing can write. Over `bytes`, a matrix is packed once for the products that read it."""
    if not array.flags.writeable or not is_compiled(array.dtype):
        return array
    return np.frombuffer(array.tobytes(), array.dtype).reshape(array.shape)


def array_of(tensor: Any, external: ExternalData) -> np.ndarray:
    """The read-only contents of a `TensorProto`."""
    import onnx

    shape, dtype, what = tuple(tensor.dims), _DTYPES.get(tensor.data_type), f"the tensor {tensor.name!r}"
    if min(shape, default=0) < 0:
        raise invalid(f"{what} has the shape {shape}")
    if dtype is None and tensor.data_type not in _OTHER_TYPES:
        raise invalid(f"{what} has the unknown element type {tensor.data_type}")
    size = None if dtype is None else math.prod(shape) * dtype.itemsize
    data = None
    if tensor.data_location == onnx.TensorProto.EXTERNAL:
        data = external.bytes_of(tensor, size)
    elif tensor.HasField("raw_data"):
        data = tensor.raw_data
    try:
        if data is not None and dtype is not None:
            if len(data) != size:
                raise ValueError(f"it has {len(data):,} bytes, not {size:,}")
            return np.frombuffer(data, dtype).reshape(shape)
        if data is not None:  # Several elements may share a byte.
            tensor = onnx.TensorProto(dims=shape, data_type=tensor.data_type, raw_data=bytes(data))
        return frozen(onnx.numpy_helper.to_array(tensor))
    except (ValueError, TypeError, KeyError, OverflowError) as error:
        raise invalid(f"the data of {what} does not fill its shape {shape}: {error}") from error


def dense_array_of(sparse: Any, external: ExternalData) -> np.ndarray:
    """The read-only contents of a `SparseTensorProto`."""
    values, indices = array_of(sparse.values, external), array_of(sparse.indices, external)
    try:
        dense = np.zeros(tuple(sparse.dims), values.dtype)
        if (indices < 0).any() or len(indices) != len(values):
            raise IndexError("it needs one index, of 0 or more, for each value")
        dense.reshape(-1)[np.ravel_multi_index(indices.T, dense.shape) if indices.ndim == 2 else indices] = values
    except (ValueError, IndexError, TypeError, MemoryError) as error:
        raise invalid(f"the sparse tensor {sparse.values.name!r} cannot be made dense: {error}") from error
    return frozen(dense)

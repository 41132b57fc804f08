"""Operators that make a tensor from attributes, numbers or another's shape."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from fusile.importers.onnx.errors import NeedsValues, Unsupported
from fusile.importers.onnx.known import is_known
from fusile.importers.onnx.registry import operator
from fusile.importers.onnx.tensors import dtype_of
from fusile.nn.module import Array

_CONSTANT_DTYPES = {"value_float": "float32", "value_floats": "float32", "value_int": "int64", "value_ints": "int64"}


@operator("Constant")
def constant(**attributes: Any) -> Array:
    if len(attributes) != 1:
        raise ValueError(f"it must have one attribute, but has {len(attributes)}")
    ((name, value),) = attributes.items()
    if name.startswith("value_string"):
        raise Unsupported("the element type string")
    return np.asarray(value, _CONSTANT_DTYPES.get(name))


@operator("ConstantOfShape", since=9, known=("shape",))
def constant_of_shape(shape: list[int], *, value: Array | None = None) -> Array:
    return np.broadcast_to(np.zeros((), np.float32) if value is None else value.reshape(()), shape)


@operator("Shape")
def shape(data: Array, *, start: int = 0, end: int | None = None) -> Array:
    return np.array(data.shape[start:end], np.int64)


@operator("Size")
def size(data: Array) -> Array:
    return np.array(math.prod(data.shape), np.int64)


@operator("Range", since=11)
def range_(start: Array, limit: Array, delta: Array, *, stash_type: int = 1) -> Array:
    """Its inputs are not declared as known, because Python's numbers would lose their dtype."""
    if unknown := [position for position, x in enumerate((start, limit, delta)) if not is_known(x)]:
        raise NeedsValues("the length of its output depends on the values of arrays.", positions=unknown)
    first, end, step = start.item(), limit.item(), delta.item()
    if step == 0:
        raise ValueError("its step is 0")
    if start.dtype.kind in "iu":
        return np.arange(first, end, step).astype(start.dtype)
    wide = dtype_of(stash_type) if start.dtype.itemsize < 4 else start.dtype
    span = (limit.astype(wide) - start.astype(wide)).item()
    steps = np.arange(max(math.ceil(span / step), 0)).astype(wide)
    return (start.astype(wide).reshape(()) + steps * delta.astype(wide).reshape(())).astype(start.dtype)

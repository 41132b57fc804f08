"""Softmax as ONNX's function body defines it, in which each step is rounded to the input's dtype."""

from __future__ import annotations

import numpy as np

from fusile import nn
from fusile.nn.activations import peak_of
from fusile.nn.floats import narrowed, widened
from fusile.nn.module import Array
from fusile.nn.paths import is_float


def softmax(x: Array, axis: int) -> Array:
    if not is_float(x) or x.dtype.itemsize > 2:
        return nn.softmax(x, axis)
    with np.errstate(over="ignore"):
        terms = widened(np.exp(x - peak_of(x, axis)))[0]
        total = terms.sum(axis, keepdims=True)
        rounded = widened(total.astype(x.dtype))[0]
    # A vocabulary may have more terms than float16 can count.
    return narrowed(terms / np.where(np.isinf(rounded), total, rounded), x.dtype)

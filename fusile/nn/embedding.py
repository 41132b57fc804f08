"""A table of vectors."""

from __future__ import annotations

from typing import Any

import numpy as np

import fusile as fs
from fusile.nn import init
from fusile.nn.checks import layer_error, whole
from fusile.nn.errors import bad_value
from fusile.nn.floats import as_array
from fusile.nn.module import Array, Module
from fusile.nn.options import integer
from fusile.nn.quantized.matrix import QuantizedMatrix


class Embedding(Module):
    """y = weight[ids], for integer ids of any shape and weight of shape (num_embeddings, embedding_dim).

    The weight starts standard normal. The row at `padding_idx` starts as zeros, and gets no gradient.
    """

    weight: Array
    padding_idx: int | None

    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        padding_idx: int | None = None,
        *,
        dtype: Any = np.float32,
        key: Array,
    ) -> None:
        rows = whole("num_embeddings", num_embeddings)
        self.weight = init.normal(key, (rows, whole("embedding_dim", embedding_dim)), dtype=dtype)
        self.padding_idx = None
        if padding_idx is not None:
            if not -rows <= integer("padding_idx", padding_idx) < rows:
                raise bad_value(f"`padding_idx` must be from {-rows} to {rows - 1}, but is {padding_idx}.")
            self.padding_idx = int(padding_idx) % rows
            self.weight[self.padding_idx] = 0

    def __call__(self, x: Array, key: Array | None = None) -> Array:
        ids, rows = as_array("x", x), self.weight.shape[0]
        if ids.dtype.kind not in "iu":
            cause = f"takes integer ids, but its input has the dtype {ids.dtype}."
            raise layer_error(self, cause, "convert it with astype(int).")
        try:
            cause = f"takes ids from 0 to {rows - 1}, but was given {{}}."
            fs.require((ids >= 0) & (ids < rows), f"Embedding {cause}", ids)
        except ValueError as error:
            # Finding the path means searching the model, so it waits for an error. A compiled program raises its own.
            raise layer_error(self, str(error).partition("Embedding ")[2]) from None
        y = self.weight[ids] if isinstance(self.weight, QuantizedMatrix) else np.take(self.weight, ids, axis=0)
        return y if self.padding_idx is None else np.where(ids[..., None] == self.padding_idx, fs.stop_gradient(y), y)

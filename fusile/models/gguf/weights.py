"""A GGUF file's tensors, for an architecture that asks for them by transformers' names."""

from __future__ import annotations

import dataclasses
from typing import Any

import numpy as np

from fusile import nn
from fusile.models.gguf.files import GGUFFile, GGUFTensor, as_matrix
from fusile.models.weights import Weights
from fusile.nn.errors import optional
from fusile.nn.module import Array
from fusile.nn.pages import release_pages

DIVISORS = "rope_freqs.weight"
"""Llama 3's scaling of positions, as what each frequency is divided by."""


class GGUFWeights(Weights):
    """A matrix of blocks stays as it is stored, unless a `dtype` is given."""

    paired_width: int | None = None
    """The width of the heads, if the rotary pairs of queries and keys are to be parted into two halves."""

    def __init__(self, file: GGUFFile, architecture: str, dtype: Any) -> None:
        super().__init__(file.tensors, file.path, dtype)
        gguf = optional("gguf", "Reading a GGUF file", extra="models")
        # A model that claims more blocks than this misses a tensor before it runs out of names.
        self._names = gguf.get_tensor_name_map(gguf.MODEL_ARCH[architecture.upper()], len(file.tensors) // 4 + 1)

    def prefix(self, prefix: str) -> str:
        return prefix

    def take(self, name: str, shape: tuple[int, ...], **fresh: Any) -> Array:
        stored = self._names.get_name(name, (".weight", ".bias")) or name
        is_paired = name.split(".")[-2] in ("q_proj", "k_proj")
        if self.paired_width and is_paired and stored in self.tensors and self.tensors[stored].shape == shape:
            self.tensors[stored] = _parted(self.tensors[stored], self.paired_width)
        return super().take(stored, shape)

    def linear(self, name: str, inputs: int, outputs: int, *, bias: bool = True, **layout: Any) -> nn.Linear:
        """GGUF has a row for each output, even where the original files do not."""
        return super().linear(name, inputs, outputs, bias=bias)

    def _converted(self, name: str, tensor: GGUFTensor) -> Array:
        if name == DIVISORS:  # They are no weights, so `dtype` must not round them.
            return tensor.dequantize()
        if tensor.data.dtype != np.uint8:
            return super()._converted(name, tensor.data)
        if self.dtype is None and len(tensor.shape) == 2:
            return as_matrix(tensor)
        floats = tensor.dequantize()
        floats.flags.writeable = False
        release_pages(tensor.data)
        return super()._converted(name, floats)


def _parted(tensor: GGUFTensor, width: int) -> GGUFTensor:
    """With each head's even rows before its odd ones. No block spans two rows, so nothing is decoded."""
    rows = tensor.data[np.arange(len(tensor.data)).reshape(-1, width // 2, 2).swapaxes(1, 2).ravel()]
    rows.flags.writeable = False
    release_pages(tensor.data)
    return dataclasses.replace(tensor, data=rows)

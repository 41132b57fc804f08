"""Where an architecture gets its layers from: a checkpoint's tensors, or a random key."""

from __future__ import annotations

import difflib
import fnmatch
from collections.abc import Mapping
from typing import Any

import numpy as np

import fusile as fs
from fusile import nn
from fusile.nn.errors import bad_value
from fusile.nn.floats import float_dtype
from fusile.nn.module import Array, assembled
from fusile.nn.pages import release_pages
from fusile.nn.paths import is_float

_LARGE_BYTES = 32 << 20


def tied_head(embedding: Any, bias: Array | None = None) -> Any:
    """The `Linear` whose weight is the embedding's. An adapter on that serves both, and is never multiplied out."""
    if isinstance(embedding, nn.LoRA):
        return nn.replace(embedding, base=tied_head(embedding.base, bias))
    return assembled(nn.Linear, weight=embedding.weight, bias=bias)


def is_large(model: Any) -> bool:
    """Whether its weights add enough to the compiler's memory for `fs.trim_memory` to be worth its time."""
    return sum(array.nbytes for array in nn.arrays(model).values()) >= _LARGE_BYTES


class Weights:
    """Tensors by name. An architecture takes each once, and `finish` then refuses any that is left."""

    def __init__(self, tensors: Mapping[str, Any], origin: object, dtype: Any = None) -> None:
        self.tensors, self.origin = dict(tensors), origin
        self.dtype = None if dtype is None else float_dtype(dtype)

    def __contains__(self, name: str) -> bool:
        return name in self.tensors

    def prefix(self, prefix: str) -> str:
        """`prefix`, or "" if no name has it: a model that was saved without its head has shorter names."""
        return prefix if any(name.startswith(prefix) for name in self.tensors) else ""

    def take(self, name: str, shape: tuple[int, ...], *, fill: float | None = None, std: float | None = None) -> Array:
        """The floats of that name, which must have that shape. A fresh model's are `fill`, or normal with `std`."""
        if name not in self.tensors:
            close = difflib.get_close_matches(name, self.tensors, 1, 0.9)
            cause = f"{self.origin} lacks the tensor `{name}`, which its config calls for."
            raise bad_value(cause + (f" The nearest is `{close[0]}`." if close else ""), _SAME_MODEL)
        tensor = self.tensors.pop(name)
        if tuple(tensor.shape) != shape:
            cause = f"`{name}` in {self.origin} has the shape {tuple(tensor.shape)}, but its config calls for {shape}."
            raise bad_value(cause, _SAME_MODEL)
        return self._converted(name, tensor)

    def _converted(self, name: str, tensor: Any) -> Array:
        if not is_float(tensor):
            raise bad_value(f"`{name}` in {self.origin} must hold floats, but has the dtype {tensor.dtype}.")
        if self.dtype is None or tensor.dtype == self.dtype:
            return tensor
        with np.errstate(over="ignore"):
            result = tensor.astype(self.dtype)
        can_overflow = self.dtype.itemsize <= tensor.dtype.itemsize
        if can_overflow and not np.isfinite(result).all() and np.isfinite(tensor).all():
            raise bad_value(f"`{name}` in {self.origin} has values beyond {self.dtype}.", "choose a wider `dtype`.")
        result.flags.writeable = False
        release_pages(tensor)
        return result

    def skip(self, *patterns: str) -> None:
        """Pass over tensors that are no weights, such as a stored mask. `*` matches any text."""
        for pattern in patterns:
            for name in fnmatch.filter(list(self.tensors), pattern):
                del self.tensors[name]

    def tie(self, name: str, twin: str) -> bool:
        """Whether two tensors are one, which then goes by `name`. A file may hold either, or both."""
        if twin in self.tensors:
            if name in self.tensors and not _are_equal(self.tensors[name], self.tensors[twin]):
                return False
            self.tensors.setdefault(name, self.tensors.pop(twin))
        return True

    def finish(self) -> None:
        if left := sorted(self.tensors):
            names = ", ".join(f"`{name}`" for name in left[:3]) + (f" and {len(left) - 3} more" if left[3:] else "")
            raise bad_value(f"{self.origin} holds {names}, for which its config has no place.", _SAME_MODEL)

    def linear(
        self,
        name: str,
        inputs: int,
        outputs: int,
        *,
        bias: bool = True,
        transposed: bool = False,
        std: float | None = None,
    ) -> nn.Linear:
        """If `transposed`, the stored weight has the shape (inputs, outputs), and the layer gets a view of it."""
        weight = self.take(f"{name}.weight", (inputs, outputs) if transposed else (outputs, inputs), std=std)
        offsets = self.take(f"{name}.bias", (outputs,), fill=0) if bias else None
        return assembled(nn.Linear, weight=weight.T if transposed else weight, bias=offsets)

    def embedding(self, name: str, rows: int, width: int, padding_idx: int | None = None) -> nn.Embedding:
        padding_idx = padding_idx % rows if padding_idx is not None and -rows <= padding_idx < rows else None
        return assembled(nn.Embedding, weight=self.take(f"{name}.weight", (rows, width)), padding_idx=padding_idx)

    def layer_norm(self, name: str, width: int, eps: float) -> nn.LayerNorm:
        weight, bias = self.take(f"{name}.weight", (width,), fill=1), self.take(f"{name}.bias", (width,), fill=0)
        return assembled(nn.LayerNorm, weight=weight, bias=bias, normalized_shape=(width,), eps=eps)

    def rms_norm(self, name: str, width: int, eps: float) -> nn.RMSNorm:
        weight = self.take(f"{name}.weight", (width,), fill=1)
        return assembled(nn.RMSNorm, weight=weight, normalized_shape=(width,), eps=eps)


class FreshWeights(Weights):
    """Makes each tensor when it is asked for, unless it is among those that are `kept` from a trained model."""

    def __init__(self, key: Array, std: float, dtype: Any, kept: Mapping[str, Any] | None = None) -> None:
        super().__init__(kept or {}, "A fresh model", dtype)
        self.key, self.std = key, std

    def take(self, name: str, shape: tuple[int, ...], *, fill: float | None = None, std: float | None = None) -> Array:
        if name in self.tensors:
            return self.tensors.pop(name)
        if fill is not None:
            return np.full(shape, fill, self.dtype)
        self.key, own = fs.random.split(self.key)
        return nn.init.normal(own, shape, std=self.std if std is None else std, dtype=self.dtype)


_SAME_MODEL = "check that the config and the weights are of the same model."


def _are_equal(a: np.ndarray, b: np.ndarray) -> bool:
    """Bit for bit, and some rows at a time, which needs little memory and stops at the first difference."""
    if a.shape != b.shape or a.dtype != b.dtype or a.ndim == 0:
        return False
    are_equal = all(a[row : row + 256].tobytes() == b[row : row + 256].tobytes() for row in range(0, len(a), 256))
    release_pages(a)
    release_pages(b)
    return are_equal

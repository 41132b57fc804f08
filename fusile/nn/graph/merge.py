"""Layers that make one array of several. Each takes them as one list or tuple, and a lone array as a list of one."""

from __future__ import annotations

import abc
import functools
import numbers
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from fusile.nn.checks import layer_error
from fusile.nn.errors import bad_type
from fusile.nn.module import Array, Module
from fusile.nn.paths import is_float

Shape = tuple[int | None, ...]
"""None is a free size."""


def listed_arrays(layer: Module, inputs: Any) -> list[Array]:
    listed = list(inputs) if isinstance(inputs, list | tuple) else [inputs]
    for position, x in enumerate(listed):
        if not hasattr(x, "shape"):
            cause = f"takes arrays, but its input {position} is a {type(x).__name__}."
            raise layer_error(layer, cause, "pass a NumPy array, or a tuple with one for each input.")
    return listed


class Merge(Module, abc.ABC):
    """The rule for shapes allows free sizes, so that a builder and a call refuse the same things in the same words."""

    def __call__(self, inputs: Array | Sequence[Array], *others: Array, key: Array | None = None) -> Array:
        if others:  # A second input must not pass for the key, and be dropped.
            cause = f"takes its inputs as one list, but was given {1 + len(others)} arguments."
            raise layer_error(self, cause, "call it as layer([a, b]), and pass a key as key=.")
        listed = listed_arrays(self, inputs)
        self._shape([x.shape for x in listed])
        return self._merge(listed)

    @abc.abstractmethod
    def _shape(self, shapes: list[Shape]) -> Shape:
        """The shape of the result, or the error."""

    @abc.abstractmethod
    def _merge(self, inputs: list[Array]) -> Array: ...

    def _require_some(self, shapes: list[Shape]) -> None:
        if not shapes:
            raise layer_error(self, "takes one or more inputs, but was given none.")

    def _common(self, shapes: list[Shape], sizes: list[int | None], axis: int, rule: str, stretches: bool) -> Any:
        """The one size that the inputs have along `axis`. If it `stretches`, a size of 1 gives way to any other."""
        fixed = [(shape, size) for shape, size in zip(shapes, sizes) if size is not None]
        if not fixed:
            return None
        first, known = fixed[0]
        for shape, size in fixed[1:]:
            if size == known or stretches and size == 1:
                continue
            if not (stretches and known == 1):
                cause = f"cannot merge the shapes {first} and {shape}: axis {axis} is {known} and {size}. {rule}"
                raise layer_error(self, cause)
            first, known = shape, size
        return None if len(fixed) < len(sizes) and stretches and known == 1 else known


class _Elementwise(Merge):
    def _shape(self, shapes: list[Shape]) -> Shape:
        self._require_some(shapes)
        if not all(shapes):
            raise layer_error(self, "takes arrays with a batch axis, but was given one of the shape ().")
        rank = max(map(len, shapes))
        aligned = [(shape[0], *[1] * (rank - len(shape)), *shape[1:]) for shape in shapes]
        result = []
        for axis in range(rank):
            rule = "Sizes after the batch axis must be equal or 1." if axis else "The batch axis never broadcasts."
            result.append(self._common(shapes, [shape[axis] for shape in aligned], axis, rule, stretches=axis > 0))
        return tuple(result)


def _fold(operation: Callable[[Array, Array], Array], inputs: list[Array]) -> Array:
    """From the left, with the axes that an input lacks put right after its batch axis."""
    rank = max([x.ndim for x in inputs])
    aligned = [x if x.ndim == rank else np.expand_dims(x, tuple(range(1, 1 + rank - x.ndim))) for x in inputs]
    return functools.reduce(operation, aligned)


class Add(_Elementwise):
    """y = x₀ + x₁ + …"""

    def _merge(self, inputs: list[Array]) -> Array:
        return _fold(np.add, inputs)


class Subtract(_Elementwise):
    """y = x₀ - x₁"""

    def _shape(self, shapes: list[Shape]) -> Shape:
        if len(shapes) != 2:
            raise layer_error(self, f"takes exactly 2 inputs, but was given {len(shapes)}.")
        return super()._shape(shapes)

    def _merge(self, inputs: list[Array]) -> Array:
        return _fold(np.subtract, inputs)


class Multiply(_Elementwise):
    """y = x₀ · x₁ · …"""

    def _merge(self, inputs: list[Array]) -> Array:
        return _fold(np.multiply, inputs)


class Average(_Elementwise):
    """y = (x₀ + x₁ + …) / n. The sum is taken in float32 at least, where narrow types do not overflow."""

    def _merge(self, inputs: list[Array]) -> Array:
        dtype = np.result_type(*[x.dtype for x in inputs])
        wide = np.promote_types(dtype, np.float32)
        mean = _fold(np.add, [x.astype(wide, copy=False) for x in inputs]) / len(inputs)
        return mean.astype(dtype, copy=False) if any([is_float(x) for x in inputs]) else mean


class Maximum(_Elementwise):
    """y = max(x₀, x₁, …). A NaN wins, and the first of those that tie takes the whole gradient."""

    def _merge(self, inputs: list[Array]) -> Array:
        return _fold(np.maximum, inputs)


class Minimum(_Elementwise):
    """y = min(x₀, x₁, …). A NaN wins, and the first of those that tie takes the whole gradient."""

    def _merge(self, inputs: list[Array]) -> Array:
        return _fold(np.minimum, inputs)


class Concatenate(Merge):
    """The inputs joined along `axis`, which counts the batch axis too. Nothing broadcasts."""

    axis: int

    def __init__(self, axis: int = -1) -> None:
        if isinstance(axis, bool) or not isinstance(axis, numbers.Integral):
            raise bad_type(f"`axis` must be an integer, but is {axis!r}.")
        self.axis = int(axis)

    def _shape(self, shapes: list[Shape]) -> Shape:
        self._require_some(shapes)
        rank = len(shapes[0])
        for shape in shapes:
            if len(shape) != rank:
                cause = f"cannot merge the shapes {shapes[0]} and {shape}: axis {min(rank, len(shape))} is in only one."
                raise layer_error(self, cause, "give the inputs the same number of axes.")
        if not -rank <= self.axis < rank:
            raise layer_error(self, f"joins along axis {self.axis}, which the shape {shapes[0]} does not have.")
        result = []
        for axis in range(rank):
            sizes: list[Any] = [shape[axis] for shape in shapes]
            if axis == self.axis % rank:
                result.append(None if any([size is None for size in sizes]) else sum(sizes))
            else:
                result.append(self._common(shapes, sizes, axis, "Only the joined axis may differ.", stretches=False))
        return tuple(result)

    def _merge(self, inputs: list[Array]) -> Array:
        return np.concatenate(inputs, axis=self.axis)

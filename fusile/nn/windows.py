"""Windows that slide over the last axes of an array: what convolution and pooling share."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from fusile.nn.checks import layer_error, whole
from fusile.nn.errors import BadValue, bad_value
from fusile.nn.module import Array
from fusile.nn.paths import is_float

Sizes = int | Sequence[int]
"""One size for all the spatial axes, or one for each."""


def per_axis(name: str, value: Any, rank: int, least: int = 1) -> tuple[int, ...]:
    if not isinstance(value, tuple | list):
        return (whole(name, value, least),) * rank
    if len(value) != rank:
        raise bad_value(f"`{name}` must be an integer, or one for each spatial axis ({rank}), but is {value}.")
    return tuple(whole(name, size, least) for size in value)


def refusal(caller: Any, cause: str, fix: str | None = None) -> BadValue:
    """An error that starts with `caller`: a function's name, or a layer."""
    return bad_value(f"{caller} {cause}", fix) if isinstance(caller, str) else layer_error(caller, cause, fix)


def require_array(caller: Any, x: Any) -> None:
    if not isinstance(getattr(x, "dtype", None), np.dtype):
        raise refusal(caller, f"takes an array, but was given a {type(x).__name__}.", "convert it with np.asarray.")


def require_floats(caller: Any, x: Any) -> None:
    require_array(caller, x)
    if not is_float(x):
        raise refusal(caller, f"takes floats, but was given {x.dtype}.", "convert it with .astype(np.float32).")


def require_spatial(caller: Any, x: Array, rank: int) -> None:
    require_array(caller, x)
    if x.ndim not in (rank + 1, rank + 2):
        axes = "length" if rank == 1 else "height, width"
        wanted = f"(batch, channels, {axes}) or (channels, {axes})"
        raise refusal(caller, f"takes the shape {wanted}, but its input has the shape {x.shape}.")
    if any(size == 0 for size in x.shape[-rank:]):
        raise refusal(caller, f"takes no empty spatial axis, but its input has the shape {x.shape}.")


def padded(x: Array, padding: Sequence[tuple[int, int]], fill: Any = 0) -> Array:
    """`x` with `fill` before and after each of its last axes."""
    if not sum(before + after for before, after in padding):  # Symbolic padding then meets only one condition.
        return x
    return np.pad(x, [(0, 0)] * (x.ndim - len(padding)) + list(padding), constant_values=fill)


def spans(size: Sequence[int], dilation: Sequence[int]) -> tuple[int, ...]:
    """How far a window reaches along each axis, with its gaps."""
    return tuple((count - 1) * gap + 1 for count, gap in zip(size, dilation))


class Window(NamedTuple):
    """Each field has an entry for each spatial axis."""

    size: tuple[int, ...]
    stride: tuple[int, ...]
    dilation: tuple[int, ...]
    padding: tuple[tuple[int, int], ...]

    def require_fit(self, caller: Any, x: Array) -> None:
        reach = spans(self.size, self.dilation)
        least = tuple(max(span - before - after, 1) for span, (before, after) in zip(reach, self.padding))
        if any(size < needed for size, needed in zip(x.shape[-len(least) :], least)):
            cause = f"needs spatial sizes of at least {least}, but its input has the shape {x.shape}."
            raise refusal(caller, cause, "use a larger input, a smaller kernel or more padding.")

    def over(self, x: Array, fill: Any = 0) -> Array:
        """The windows of `x`, of shape (..., *spatial), as a view of shape (..., *positions, *size)."""
        axes = tuple(range(x.ndim - len(self.size), x.ndim))
        x, reach = padded(x, self.padding, fill), spans(self.size, self.dilation)
        windows: Array = sliding_window_view(x, reach, axes)
        return windows[(..., *[slice(None, None, step) for step in (*self.stride, *self.dilation)])]

"""What the layers with a state of fixed size share: checking it, a short convolution, and chunks of a sequence."""

from __future__ import annotations

from typing import Any

import numpy as np

from fusile.nn.checks import broadcasts_to, layer_error
from fusile.nn.floats import as_array, widened
from fusile.nn.module import Array


def require_state(layer: Any, state: Any, kind: type, *shapes: tuple[int, ...]) -> None:
    """`state` must be a `kind`, which is a tuple of arrays, with these shapes."""
    fix = "make one with layer.new_state(batch), and pass x as (*batch, T, width)."
    if not isinstance(state, kind):
        raise layer_error(layer, f"decodes with a {kind.__name__}, but was given a {type(state).__name__}.", fix)
    if (found := tuple(part.shape for part in state)) != shapes:  # type: ignore[attr-defined]
        raise layer_error(layer, f"needs a state with the shapes {shapes} for this input, but it has {found}.", fix)


def masked(layer: Any, x: Array, mask: Array | None) -> Array:
    """x, of shape (..., T, features), with zeros at the positions where `mask` is False or 0."""
    if mask is None:
        return x
    x, mask = as_array("x", x), as_array("mask", mask)
    if not broadcasts_to(mask.shape, x.shape[:-1]):
        raise layer_error(layer, f"takes a mask of shape {x.shape[:-1]}, but was given {mask.shape}.")
    return np.where((mask != 0)[..., None], x, np.zeros((), x.dtype))


def filtered(convolution: Any, x: Array, recent: Array) -> tuple[Array, Array]:
    """The causal convolution of each channel of x, which follows the positions `recent`, and the last of them all.

    x has the shape (..., T, channels), and `recent` one position fewer than the kernel. The result has 32 bits or more.
    A sum of shifted rows keeps the channels last, as the products on both sides have them.
    """
    length, inputs = x.shape[-2], np.concatenate([recent.astype(x.dtype, copy=False), x], axis=-2)
    wide, taps = widened(inputs)[0], convolution.weight[:, 0].T
    y = sum(tap * wide[..., start : start + length, :] for start, tap in enumerate(taps))
    return y if convolution.bias is None else y + convolution.bias, inputs[..., length:, :].astype(recent.dtype)


def in_chunks(x: Array, size: int) -> Array:
    """(..., T, D) as (..., chunks, size, D), with zeros to fill the last chunk."""
    *batch, length, features = x.shape
    count = (length + size - 1) // size
    x = np.pad(x, [(0, 0)] * len(batch) + [(0, count * size - length), (0, 0)])
    return x.reshape(*batch, count, size, features)


def from_chunks(x: Array, length: int) -> Array:
    """The inverse of `in_chunks`."""
    *batch, count, size, features = x.shape
    return x.reshape(*batch, count * size, features)[..., :length, :]

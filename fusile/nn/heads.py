"""What attention layers share: their heads, their masks and states, and cutting a sequence into chunks."""

from __future__ import annotations

from typing import Any

import numpy as np

from fusile.nn.attention import require_mask
from fusile.nn.checks import layer_error, require_axis, whole
from fusile.nn.errors import bad_value
from fusile.nn.module import Array


def width_of_heads(width: int, heads: int, head_width: int | None) -> int:
    if head_width is not None:
        return whole("head_width", head_width)
    if width % heads:
        raise bad_value(f"`width` must be a multiple of heads={heads}, but is {width}.", "or give `head_width`.")
    return width // heads


def groups_of(heads: int, name: str, groups: int | None) -> int:
    """A number of groups of heads. By default each head is its own."""
    groups = heads if groups is None else whole(name, groups)
    if heads % groups:
        raise bad_value(f"`heads` must be a multiple of {name}={groups}, but is {heads}.")
    return groups


def split_heads(layer: Any, x: Array, heads: int) -> Array:
    """(..., T, heads * D) as (..., heads, T, D)."""
    if x.ndim < 2:
        raise layer_error(layer, "takes the shape (..., positions, width), but its input has only one axis.")
    return x.reshape(*x.shape[:-1], heads, x.shape[-1] // heads).swapaxes(-2, -3)


def merge_heads(x: Array) -> Array:
    """(..., heads, T, D) as (..., T, heads * D)."""
    *batch, heads, length, size = x.shape
    return x.swapaxes(-2, -3).reshape(*batch, length, heads * size)


def positions_of(layer: Any, x: Array, positions: Any, start: Any) -> Array:
    """Those of x, of shape (..., T, width), as `rotary` takes them for its heads. The default counts from `start`."""
    if positions is None:
        positions = start + np.arange(x.shape[-2])
    require_axis(layer, positions, -1, x.shape[-2], "positions")
    return positions[..., None, :] if positions.ndim > 1 else positions


def require_clear_mask(layer: Any, mask: Array | None, q: Array, k: Array) -> None:
    # Broadcasting would take (batch, T, S) for (heads, T, S), and so hide the wrong keys where the two are equal.
    if mask is not None and 2 < np.ndim(mask) < q.ndim and any(size != 1 for size in np.shape(mask)[:-2]):
        cause = f"cannot tell whether a mask of shape {np.shape(mask)} is for each example or for each head."
        raise layer_error(layer, cause, "pass mask[..., None, :, :] for the first, or mask[None] for the second.")
    require_mask(layer, mask, q, k)


def require_causal(layer: Any) -> None:
    if not layer.causal:
        raise layer_error(layer, "is not causal, so it cannot decode step by step.", "build it with causal=True.")


def require_state(layer: Any, state: Any, kind: type, *shapes: tuple[int, ...]) -> None:
    """`state` must be a `kind`, which is a tuple of arrays, with these shapes."""
    fix = "make one with layer.new_state(batch)."
    if not isinstance(state, kind):
        raise layer_error(layer, f"decodes with a {kind.__name__}, but was given a {type(state).__name__}.", fix)
    if (found := tuple(part.shape for part in state)) != shapes:  # type: ignore[attr-defined]
        raise layer_error(layer, f"needs a state with the shapes {shapes} for this input, but it has {found}.", fix)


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

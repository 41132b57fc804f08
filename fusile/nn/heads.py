"""What attention layers share: their projections, their heads and their masks."""

from __future__ import annotations

from typing import Any

import numpy as np

import fusile as fs
from fusile.nn.attention import require_mask
from fusile.nn.checks import layer_error, require_axis, whole
from fusile.nn.errors import bad_value
from fusile.nn.linear import Linear
from fusile.nn.module import Array


def width_of_heads(width: int, heads: int, head_width: int | None) -> int:
    if head_width is not None:
        return whole("head_width", head_width)
    if width % heads:
        raise bad_value(
            f"`width` must be a multiple of heads={heads}, but is {width}.", "change one of them, or give `head_width`."
        )
    return width // heads


def groups_of(heads: int, name: str, groups: int | None) -> int:
    """A number of groups of heads. By default each head is its own."""
    groups = heads if groups is None else whole(name, groups)
    if heads % groups:
        raise bad_value(f"`heads` must be a multiple of {name}={groups}, but is {heads}.")
    return groups


def projections(
    width: int, context_width: int | None, queries: int, keys: int, *, bias: bool, dtype: Any, key: Array
) -> list[Linear]:
    """To that many features of queries, of keys and of values, and from the queries' features back."""
    context = width if context_width is None else whole("context_width", context_width)
    shapes = (width, queries), (context, keys), (context, keys), (queries, width)
    return [Linear(*shape, bias=bias, dtype=dtype, key=own) for shape, own in zip(shapes, fs.random.split(key, 4))]


def context_for(layer: Any, x: Array, context: Any) -> Array:
    """What the keys and values are made from."""
    if context is not None and getattr(context, "ndim", 0) < 2:
        raise layer_error(layer, "takes a context of shape (..., positions, width) after x.", "pass a key as key=.")
    return x if context is None else context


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

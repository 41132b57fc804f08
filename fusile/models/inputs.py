"""Checking the tokens that a model is called on, and their mask."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import fusile as fs
from fusile.nn.errors import bad_type, bad_value
from fusile.nn.floats import as_array
from fusile.nn.module import Array


def unpacked(tokens: Any, **others: Any) -> tuple[Any, ...]:
    """The tokens and then the others. `tokens` may be a dict of them all, in which it goes by "input_ids"."""
    if not isinstance(tokens, Mapping):
        return tokens, *others.values()
    names = "input_ids", *others
    if "input_ids" not in tokens or not set(tokens) <= set(names):
        raise bad_value(f"A dict of inputs has the first, and any others, of {names}, but has {tuple(tokens)}.")
    if beside := ", ".join(f"`{name}`" for name, value in others.items() if value is not None):
        raise bad_value(f"A dict of inputs was given beside other inputs: {beside}.", "put those in the dict too.")
    return tuple(map(tokens.get, names))


def unpadded(tokens: Any) -> Any:
    """A list of prompts for a dict of "input_ids" and their "attention_mask". Anything else stays as it is."""
    if not isinstance(tokens, Mapping):
        return tokens
    ids, mask = unpacked(tokens, attention_mask=None)
    if mask is None:
        return ids
    ids = integers("input_ids", ids)
    return [row[is_token] for row, is_token in zip(ids, like(ids, "attention_mask", flags(mask)))]


def like(tokens: Array, name: str, array: Array) -> Array:
    if array.shape != tokens.shape:
        raise bad_value(f"`{name}` has the shape {array.shape}, but the tokens have {tokens.shape}.")
    return array


def integers(name: str, value: Any) -> Array:
    if isinstance(value, str) or isinstance(value, list | tuple) and value and isinstance(value[0], str):
        raise bad_type(f"`{name}` must be integers, but is text.", "encode it with the model's tokenizer.")
    array = _rectangular(name, value)
    if array.dtype.kind not in "iu":
        raise bad_type(f"`{name}` must be integers, but has the dtype {array.dtype}.", "convert it with astype(int).")
    if array.ndim != 2:
        fix = f"pass {name}[None] for one sequence." if array.ndim == 1 else None
        raise bad_value(f"`{name}` must have the shape (batch, positions), but has {array.shape}.", fix)
    return array


def _rectangular(name: str, value: Any) -> Array:
    if isinstance(value, list | tuple) and len({len(row) for row in value if isinstance(row, list | tuple)}) > 1:
        raise bad_value(f"The rows of `{name}` differ in length.", "pad them, and pass an `attention_mask`.")
    return as_array(name, value)


def flags(attention_mask: Any) -> Array:
    """True at each token, and False at padding."""
    mask = _rectangular("attention_mask", attention_mask)
    if mask.dtype != bool:
        fs.require((mask == 0) | (mask == 1), "`attention_mask` must be 1 at each token and 0 at padding.")
    return mask != 0


def require_room(length: Array, context_length: int) -> None:
    cause = f"The model's context holds {context_length} tokens, but it was given {{}}."
    fs.require(length <= context_length, f"{cause}\nFix: shorten the text.", length)

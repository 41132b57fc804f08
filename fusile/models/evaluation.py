"""How well a language model predicts a text."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np

import fusile as fs
from fusile.nn.checks import target_name, whole
from fusile.nn.errors import bad_type, bad_value
from fusile.nn.losses import cross_entropy
from fusile.nn.module import Array

_WINDOW = 1024
_LOGIT_ROWS = 128
"""A whole window's logits can be larger than the model, so only this many rows exist at a time."""


def perplexity(
    model: Any, tokens: Any, *, window: int | None = None, stride: int | None = None, target: str = "cpu"
) -> float:
    """exp of the mean of -log p(token | those before it), over each token but the first.

    `tokens` is one text of any length, or a row for each of several. The model reads `window` tokens at a time: by
    default 1,024, or its context if that is shorter. Each window starts `stride` tokens after the last, by default
    where that ended, and scores only the tokens that are new. So a shorter stride gives them more context.
    """
    if not all(hasattr(model, name) for name in ("hidden", "head", "context_length")):
        raise bad_type(f"perplexity takes a language model, but was given a {type(model).__name__}.")
    texts = _texts(tokens)
    window = min(_WINDOW, model.context_length) if window is None else whole("window", window)
    if window > model.context_length:
        raise bad_value(f"`window` is {window:,}, but the model's context is {model.context_length:,} tokens.")
    stride = window if stride is None else whole("stride", stride)
    if stride > window:
        raise bad_value(f"`stride` is {stride:,}, which would skip tokens between windows of {window:,}.")

    states_of, surprise_at = _compiled(target_name(target))
    total, length = 0.0, texts.shape[1] - 1
    for text in texts:
        start = scored = 0
        while scored < length:
            end = min(start + window, length)
            states = np.asarray(states_of(model, text[start:end]))
            for first in range(scored, end, _LOGIT_ROWS):
                last = min(first + _LOGIT_ROWS, end)
                terms = surprise_at(model, states[first - start : last - start], text[first + 1 : last + 1])
                total += float(np.asarray(terms).sum(dtype=np.float64))
            start, scored = start + stride, end
    with np.errstate(over="ignore"):
        return float(np.exp(total / (len(texts) * length)))


def _texts(tokens: Any) -> np.ndarray:
    if isinstance(tokens, str):
        raise bad_type("`tokens` is a string, not token ids.", "encode it with the model's tokenizer.")
    try:
        texts = np.asarray(tokens)
    except ValueError:
        raise bad_value("The rows of `tokens` differ in length.", "measure each text by itself.") from None
    if texts.ndim not in (1, 2) or texts.shape[-1] < 2 or not texts.size:
        raise bad_value(f"`tokens` must be one or more rows of at least 2 tokens, but has the shape {texts.shape}.")
    if texts.dtype.kind not in "iu":
        raise bad_type(f"`tokens` must be integers, but has the dtype {texts.dtype}.")
    return np.ascontiguousarray(np.atleast_2d(texts), np.int64)


@functools.cache
def _compiled(target: str) -> tuple[Any, Any]:
    return (
        fs.jit(_states, target=target, dynamic={"tokens": {0: "T"}}),
        fs.jit(_surprise, target=target, dynamic={"states": {0: "T"}, "following": {0: "T"}}),
    )


def _states(model: Any, tokens: Array) -> Array:
    return model.hidden(tokens[None])[0][0]


def _surprise(model: Any, states: Array, following: Array) -> Array:
    return cross_entropy(model.head(states[None])[0], following, ignore_index=None, reduction="none")

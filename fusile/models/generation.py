"""Continuing prompts with a language model, a token at a time."""

from __future__ import annotations

import itertools
import math
import numbers
import secrets
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

import fusile as fs
from fusile.models.decoding import Decoder, decoder_of
from fusile.models.inputs import unpadded
from fusile.models.language import LanguageModel
from fusile.models.sampling import Sampling
from fusile.nn.checks import whole
from fusile.nn.errors import bad_type, bad_value
from fusile.nn.module import Array

_DRAWN_AT_ONCE = 256


def generate(
    model: LanguageModel,
    tokens: Any,
    max_new_tokens: int | None = 256,
    *,
    temperature: float = 0,
    top_k: int | None = None,
    top_p: float | None = None,
    repetition_penalty: float = 1,
    seed: int | None = None,
    key: Array | None = None,
    stop_tokens: int | Iterable[int] | None = None,
    target: str = "cpu",
) -> Any:
    """The new tokens that follow a prompt, as an array. A batch of prompts, of any lengths, gives a list of arrays.

    A sequence ends after `max_new_tokens`, when it fills the model's context, or with one of `stop_tokens`, which are
    the model's end-of-sequence ids unless given. At `temperature` 0 each token is the likeliest. Above that it is drawn
    from the `top_k` likeliest, and of those from the fewest that hold the share `top_p` of the probability.
    A `seed` or a `key` makes the draws repeatable.
    """
    tokens = unpadded(tokens)
    steps = stream(
        model,
        tokens,
        max_new_tokens,
        temperature=temperature,
        top_k=top_k,
        top_p=top_p,
        repetition_penalty=repetition_penalty,
        seed=seed,
        key=key,
        stop_tokens=stop_tokens,
        target=target,
    )
    if not _is_batch(tokens):
        return np.fromiter(steps, np.int64)
    table = list(steps)
    return [np.array([step[row] for step in table if step[row] is not None], np.int64) for row in range(len(tokens))]


def stream(
    model: LanguageModel,
    tokens: Any,
    max_new_tokens: int | None = 256,
    *,
    temperature: float = 0,
    top_k: int | None = None,
    top_p: float | None = None,
    repetition_penalty: float = 1,
    seed: int | None = None,
    key: Array | None = None,
    stop_tokens: int | Iterable[int] | None = None,
    target: str = "cpu",
) -> Iterator[Any]:
    """The tokens of `generate`, each computed when it is asked for.

    One prompt yields ints. A batch yields lists, with None for each sequence that has ended.
    """
    require_language_model(model)
    is_batch = _is_batch(tokens := unpadded(tokens))
    named = {f"Prompt {row}": own for row, own in enumerate(tokens)} if is_batch else {"The prompt": tokens}
    prompts = [_prompt(model, name, own) for name, own in named.items()]
    most = math.inf if max_new_tokens is None else whole("max_new_tokens", max_new_tokens, 0)
    sampling = Sampling.of(temperature, top_k, top_p, repetition_penalty)
    chances, stops = _chances(_key(seed, key), len(prompts)), _stops(model, stop_tokens)
    limits = [int(min(most, model.context_length - len(prompt))) for prompt in prompts]
    steps = _steps(decoder_of(model, target), prompts, limits, stops, sampling, chances, model.config.vocab_size)
    return steps if is_batch else (token for (token,) in steps)


def require_language_model(model: Any) -> None:
    if not isinstance(model, LanguageModel):
        cause = f"Generating text takes a language model, but this is a {type(model).__name__}."
        raise bad_type(cause, "use a GPT-2 or a model of the Llama family.")


def _steps(
    decoder: Decoder,
    prompts: list[np.ndarray],
    limits: list[int],
    stops: frozenset[int],
    sampling: Sampling,
    chances: Iterator[Array],
    vocabulary: int,
) -> Iterator[list[int | None]]:
    """A sequence that has ended stays in the batch, at its last position, and what is chosen for it is dropped."""
    running = [limit > 0 for limit in limits]
    if not any(running):
        return
    seen = np.zeros((len(prompts), vocabulary), bool)
    for marks, prompt in zip(seen, prompts):
        marks[prompt] = True
    most = max(map(len, prompts)) + max(limits) - 1
    chances = itertools.chain([next(chances)], chances)  # The first draw compiles, so it comes before `prepare`.
    decoder.prepare(len(prompts))
    states, history = decoder.read(prompts, most)
    rows, positions = np.arange(len(prompts)), np.array([len(prompt) - 1 for prompt in prompts])
    for count, chance in enumerate(chances, 1):
        tokens = decoder.choose(states, seen, chance, sampling)
        chosen = [token if is_on else None for token, is_on in zip(tokens.tolist(), running)]
        running = [token not in stops and token is not None and count < limit for token, limit in zip(chosen, limits)]
        yield chosen
        if not any(running):
            return
        seen[rows, tokens] = True
        positions += running
        states = decoder.step(tokens, positions, history, most)


def _is_batch(tokens: Any) -> bool:
    if isinstance(tokens, list | tuple):
        return bool(tokens) and (isinstance(tokens[0], list | tuple) or getattr(tokens[0], "ndim", 0) > 0)
    return getattr(tokens, "ndim", 0) > 1 and len(tokens) > 0


def _prompt(model: LanguageModel, name: str, tokens: Any) -> np.ndarray:
    try:
        prompt = np.asarray(tokens)
    except ValueError:
        raise bad_value(f"{name} mixes tokens with lists.", "pass a list of tokens, or a list of such lists.") from None
    if not prompt.size:
        raise bad_value(f"{name} is empty.", "pass at least one token, such as the model's start of a text.")
    if prompt.dtype.kind in "US":
        raise bad_type(f"{name} must be tokens, but is text.", "encode it with load_tokenizer(name).encode(text).")
    if prompt.dtype.kind not in "iu":
        raise bad_type(f"{name} must be integers, but has the dtype {prompt.dtype}.")
    if prompt.ndim != 1:
        raise bad_value(f"{name} must be a list of tokens, but has the shape {prompt.shape}.")
    if len(prompt) > model.context_length:
        cause = f"{name} has {len(prompt):,} tokens, but the model's context holds {model.context_length:,}."
        raise bad_value(cause, "shorten it.")
    if (strays := prompt[(prompt < 0) | (prompt >= model.config.vocab_size)]).size:
        cause = f"{name} has the token {strays[0]}, but the model's are from 0 to {model.config.vocab_size - 1}."
        raise bad_value(cause, "encode the text with this model's own tokenizer.")
    return prompt.astype(np.int64)


def end_tokens(model: Any) -> frozenset[int]:
    ids = getattr(model.config, "eos_token_id", None)
    return frozenset(() if ids is None else np.ravel(ids).tolist())


def _stops(model: LanguageModel, tokens: Any) -> frozenset[int]:
    if tokens is None:
        return end_tokens(model)
    tokens = np.ravel(tokens).tolist() if isinstance(tokens, np.ndarray) else tokens
    several = isinstance(tokens, Iterable) and not isinstance(tokens, str | bytes)
    return frozenset(whole("stop_tokens", token, 0) for token in (tokens if several else [tokens]))


def _key(seed: Any, key: Array | None) -> Array:
    if key is None:
        if isinstance(seed, bool) or not isinstance(seed, numbers.Integral | None):
            raise bad_type(f"`seed` must be an integer, but is {seed!r}.")
        return fs.random.key(secrets.randbits(64) if seed is None else seed)
    if seed is not None:
        raise bad_value("Both a `seed` and a `key` were given.", "pass only one.")
    fs.random.split(key)  # It refuses what is no key, before any work is done.
    return key


def _chances(key: Array, batch: int) -> Iterator[Array]:
    """For each step, a uniform number for each sequence. A sequence's own do not depend on how many others follow."""
    for number in itertools.count():
        yield from fs.random.uniform(fs.random.fold_in(key, number), (batch, _DRAWN_AT_ONCE)).T.copy()

"""A language model compiled for generation, and the keys and values that it has computed so far.

A block is a program of its own, which all blocks of its kind share. So a deep model compiles as fast as a shallow one.
"""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

import fusile as fs
from fusile import nn
from fusile.models.language import LanguageModel, Past
from fusile.models.sampling import Sampling, choose
from fusile.models.weights import is_large
from fusile.nn.checks import target_name
from fusile.nn.module import Array, assembled
from fusile.nn.training.programs import placed

_LONGEST_PIECE = 512
"""A prompt is read in pieces, so that its temporaries stay small beside the weights."""
_LEAST_ROOM = 256


def _embed(ends: LanguageModel, tokens: Array, positions: Array) -> tuple[Any, ...]:
    return ends._embed(tokens, positions)


def _advance(block: Any, x: Array, shared: Any, held: tuple[Array, Array], length: Array, padding: Any) -> Any:
    keys, values = held
    mask = None if padding is None else (np.arange(keys.shape[2]) >= padding[:, None])[:, None, None, :]
    x, cache = block(x, *shared, Past(assembled(nn.KVCache, keys=keys, values=values, length=length), mask))
    return x, (cache.keys, cache.values)


def _conclude(ends: LanguageModel, x: Array, seen: Array, chance: Array, sampling: Sampling) -> Array:
    return choose(ends.head(ends._norm(x[:, 0])), seen, chance, sampling)


@functools.lru_cache(maxsize=128)
def _slot(*_: Hashable) -> list[Callable[..., Any]]:
    """Where the program for these types is kept. It holds no weights, so a fine-tuned copy of a model shares it."""
    return []


@dataclass
class History:
    """For each block, keys and values of shape (batch, kv_heads, capacity, features).

    Sequences end together, at `length`, so a shorter one starts after some `padding`.
    """

    held: list[tuple[Array, Array]]
    length: int = 0
    padding: Array | None = None

    @property
    def capacity(self) -> int:
        return self.held[0][0].shape[2]


class Decoder:
    """Get one from `decoder_of`. It keeps nothing of a generation, so threads may share it."""

    def __init__(self, model: LanguageModel, target: str) -> None:
        self._target, self._dtype = target, model._dtype
        _, self._heads, self._features = model._cache_shape
        self._vocabulary = model.config.vocab_size
        self._is_large, self._should_trim = is_large(model), False
        self._ends, self._blocks = placed((model._without_blocks(), model._blocks), target)
        self._embed = self._compiled(_embed, self._ends, *[fs.Spec(("B", "T"), np.int64)] * 2)
        self._example = self._embed(self._ends, *np.zeros((2, 1, 1), np.int64))
        self._reading = self._advancing(1, "T")
        self._stepping: dict[int, tuple[list[Any], Any]] = {}
        self._for_batch(1)

    def prepare(self, batch: int) -> None:
        """Finish compiling, and give back the memory that it took, before the mapped weights are first read."""
        self._for_batch(batch)
        if self._should_trim:
            self._should_trim = False
            fs.trim_memory()

    def read(self, prompts: Sequence[np.ndarray], most: int) -> tuple[Array, History]:
        """The state at the end of each prompt, and their history, which will never be longer than `most`.

        Each prompt is read alone, so padding costs no work, and a new batch size no other program than its step.
        """
        longest = max(map(len, prompts))
        capacity = _capacity(longest, most)
        if len(prompts) == 1:
            return self._read(prompts[0], capacity)
        states, held = [], self._empty(len(prompts), capacity)
        for row, prompt in enumerate(prompts):
            state, own = self._read(prompt, len(prompt))
            states.append(state)
            for whole, part in zip(fs.tree.leaves(held), fs.tree.leaves(own.held)):
                whole[row, :, longest - len(prompt) : longest] = np.asarray(part)[0]
        padding = np.array([longest - len(prompt) for prompt in prompts])
        return np.concatenate(states), History(placed(held, self._target), longest, padding)

    def step(self, tokens: Array, positions: Array, history: History, most: int) -> Array:
        """The state after one more token of each sequence, which `history` gains in place."""
        if history.length == history.capacity:
            self._grow(history, _capacity(history.length, most))
        return self._run(self._for_batch(len(tokens))[0], tokens[:, None], positions[:, None], history)

    def choose(self, states: Array, seen: Array, chance: Array, sampling: Sampling) -> np.ndarray:
        return np.asarray(self._for_batch(len(seen))[1](self._ends, states, seen, chance, sampling))

    def _read(self, prompt: np.ndarray, capacity: int) -> tuple[Array, History]:
        history = History(placed(self._empty(1, capacity), self._target))
        for piece in np.array_split(prompt, -(-len(prompt) // _LONGEST_PIECE)):
            programs = self._reading if len(piece) > 1 else self._for_batch(1)[0]
            x = self._run(programs, piece[None], history.length + np.arange(len(piece))[None], history)
        return np.asarray(x)[:, -1:].copy(), history

    def _run(self, programs: list[Any], tokens: Array, positions: Array, history: History) -> Array:
        x, *shared = self._embed(self._ends, tokens, positions)
        held, length, padding = history.held, np.int64(history.length), history.padding
        for depth, (advance, block) in enumerate(zip(programs, self._blocks)):
            x, held[depth] = advance(block, x, shared, held[depth], length, padding)
        history.length += tokens.shape[1]
        return x

    def _empty(self, batch: int, capacity: int) -> list[tuple[Array, Array]]:
        shape = batch, self._heads, capacity, self._features
        return [(np.zeros(shape, self._dtype), np.zeros(shape, self._dtype)) for _ in self._blocks]

    def _grow(self, history: History, capacity: int) -> None:
        """A block at a time, so that the cache is never held twice."""
        room = (0, 0), (0, 0), (0, capacity - history.capacity), (0, 0)
        for depth, (keys, values) in enumerate(history.held):
            grown = np.pad(np.asarray(keys), room), np.pad(np.asarray(values), room)
            history.held[depth] = placed(grown, self._target)

    def _for_batch(self, batch: int) -> tuple[list[Any], Any]:
        """The batch size is fixed in these programs, since a product with a few rows has schedules of its own."""
        if batch not in self._stepping:
            seen, chance = fs.Spec((batch, self._vocabulary), bool), fs.Spec(batch, np.float64)
            x = self._specs(batch, 1)[0]
            conclude = self._compiled(_conclude, self._ends, x, seen, chance, Sampling.of())
            self._stepping[batch] = self._advancing(batch, 1), conclude
        return self._stepping[batch]

    def _advancing(self, batch: int, count: int | str) -> list[Any]:
        """The program of each block, for `count` new tokens and a cache of any capacity."""
        x, *shared = self._specs(batch, count)
        held = (fs.Spec((batch, self._heads, "S", self._features), self._dtype),) * 2
        rest = x, shared, held, np.int64(0), None if batch == 1 else fs.Spec(batch, np.int64)
        return [self._compiled(_advance, block, *rest, donate=["held"]) for block in self._blocks]

    def _compiled(self, function: Callable[..., Any], *arguments: Any, donate: Sequence[str] = ()) -> Any:
        """`function`, jitted for these arguments alone, so that no size of a weight ever becomes a symbol."""
        leaves, structure = fs.tree.flatten(arguments)
        types = tuple((leaf.shape, leaf.dtype, getattr(leaf, "strides", None)) for leaf in leaves)
        if not (slot := _slot(function, self._target, structure, types)):
            jitted = fs.jit(function, target=self._target, donate=donate)
            jitted.compile(*arguments)
            slot.append(jitted)
            self._should_trim = self._is_large
        return slot[0]

    def _specs(self, batch: int, count: int | str) -> Any:
        """The types of what `_embed` gives for so many tokens."""
        return fs.tree.map(lambda leaf: fs.Spec((batch, count, *leaf.shape[2:]), leaf.dtype), self._example)


def _capacity(length: int, most: int) -> int:
    """The cache grows with the text, since a model's whole context may take more memory than there is."""
    return min(most, length + max(_LEAST_ROOM, length // 4))


_decoders: weakref.WeakKeyDictionary[LanguageModel, dict[str, Decoder]] = weakref.WeakKeyDictionary()


def decoder_of(model: LanguageModel, target: str) -> Decoder:
    """It lasts as long as the model does."""
    known = _decoders.setdefault(model, {})
    if target_name(target) not in known:
        known[target] = Decoder(model, target)
    return known[target]

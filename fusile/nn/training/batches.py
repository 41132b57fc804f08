"""Data as batches: cut from arrays, or taken from an iterable."""

from __future__ import annotations

import inspect
import itertools
from collections.abc import Callable, Iterable, Iterator, Sized
from typing import Any, NamedTuple

import numpy as np

import fusile as fs
from fusile.nn.checks import whole
from fusile.nn.errors import bad_type, bad_value
from fusile.nn.module import Array


class Batch(NamedTuple):
    """A pytree of arrays with one row for each sample, held flat."""

    leaves: list[Array]
    structure: Any
    size: int

    def tree(self) -> Any:
        return self.structure.unflatten(self.leaves)

    def rows(self, chosen: Any, size: int) -> Batch:
        """Dense rows, so that every batch has the layout that the step was compiled for."""
        return Batch([np.ascontiguousarray(leaf[chosen]) for leaf in self.leaves], self.structure, size)


def samples(tree: Any, name: Callable[[tuple[Any, ...]], str]) -> Batch:
    """`tree` with its tensors as arrays, which share their memory. `name` spells a path for an error."""
    found, structure = fs.tree.flatten_with_path(tree)
    if not found:
        raise bad_type("The data holds no arrays.", "pass arrays with one row for each sample.")
    leaves = []
    for path, leaf in found:
        if isinstance(leaf, np.ma.MaskedArray):
            raise bad_type(f"`{name(path)}` is a masked array.", "fill it, or pass the mask as an array of its own.")
        array = leaf if isinstance(leaf, fs.DeviceArray) else np.asarray(leaf)
        if not array.ndim:
            cause = f"`{name(path)}` is a {type(leaf).__name__} with no axis of samples."
            raise bad_type(cause, "pass arrays with one row for each sample. Convert a nested list with np.asarray.")
        leaves.append(array)
        if len(array) != len(leaves[0]):
            cause = f"`{name(found[0][0])}` has {len(leaves[0])} samples, but `{name(path)}` has {len(array)}."
            raise bad_value(cause, "give every array one row for each sample.")
    return Batch(leaves, structure, len(leaves[0]))


def pair(batch: Any) -> Batch:
    if not isinstance(batch, tuple | list) or len(batch) != 2:
        found = type(batch).__name__ + (f" of {len(batch)}" if isinstance(batch, tuple | list) else "")
        raise bad_type(f"Expected a pair (x, y), but found a {found}.", "put several inputs in a tuple: ((a, b), y).")
    return samples(tuple(batch), lambda path: "xy"[path[0].idx] + "".join(map(str, path[1:])))


def pair_or_bare(batch: Any) -> Batch:
    """`(x, labels)`, or `x` alone. A DataLoader over one tensor puts that in a list."""
    if not isinstance(batch, tuple | list):
        return pair((batch, None))
    return pair((batch[0], None) if len(batch) == 1 else batch)


def _are_alike(items: list[Any]) -> bool:
    """Whether these are batches of `x`, and not `x` with its labels."""
    return len({(tuple(item.shape[1:]), item.dtype) if hasattr(item, "shape") else None for item in items}) == 1


def inputs(x: Any) -> Batch:
    return samples(x, lambda path: "x" + "".join(map(str, path)))


class Arrays:
    """Samples that are cut into batches. Of each batch, rank `rank` of `ranks` gets its share, which may be empty."""

    def __init__(self, data: Batch, batch_size: int | None, key: Array | None, rank: int = 0, ranks: int = 1) -> None:
        if not data.size:
            raise bad_value("The data has no samples.")
        self._data, self._key, self._rank, self._ranks = data, key, rank, ranks
        self._batch_size = data.size if batch_size is None else min(batch_size, data.size)
        self._is_whole = self._batch_size == data.size and ranks == 1
        if not self._is_whole and any(isinstance(leaf, fs.DeviceArray) for leaf in data.leaves):
            raise bad_type("Arrays on a device cannot be cut into batches.", "pass NumPy arrays, or a list of batches.")
        self.steps: int | None = -(-data.size // self._batch_size)
        self.settings: dict[str, Any] = {
            "number of samples": data.size,
            "batch_size": self._batch_size,
            "shuffle": key is not None and self.steps > 1,
        }

    def epoch(self, number: int, skipped: int = 0) -> Iterator[Batch]:
        data, order = self._data, None
        if self._is_whole:
            yield from [data][skipped:]
            return
        if self._key is not None and self.settings["shuffle"]:
            # NumPy promises that this stream never changes. It is linear in time, where a sort by random keys is not.
            order = np.random.RandomState([*self._key.tolist(), number]).permutation(data.size)
        for first in range(skipped * self._batch_size, data.size, self._batch_size):
            size = min(self._batch_size, data.size - first)
            start, stop = (first + size * rank // self._ranks for rank in (self._rank, self._rank + 1))
            yield data.rows(slice(start, stop) if order is None else order[start:stop], stop - start)


class Stream:
    """The user's own batches."""

    def __init__(self, data: Any, read: Callable[[Any], Batch], ranks: int = 1) -> None:
        self._data, self._read = data, read
        self.settings: dict[str, Any] = {"number of ranks that yield batches": ranks}
        try:
            self.steps = len(data) if isinstance(data, Sized) else None
        except TypeError:  # A DataLoader over a data set with no length.
            self.steps = None
        if ranks == 1:
            self.settings["number of batches"] = self.steps

    def epoch(self, number: int, skipped: int = 0) -> Iterator[Batch]:
        batches = self._data
        if not isinstance(batches, Iterable):
            batches = batches(number) if _needs_argument(batches) else batches()
            if not isinstance(batches, Iterable):
                raise bad_type(f"The data function returned a {type(batches).__name__}.", "return or yield batches.")
        return itertools.islice((batch for batch in map(self._read, batches) if batch.size), skipped, None)


def _needs_argument(function: Callable[..., Any]) -> bool:
    try:
        inspect.signature(function).bind()
    except TypeError:
        return True
    except ValueError:  # A built-in with no signature.
        pass
    return False


def batch_size_of(value: Any) -> int | None:
    return None if value is None else whole("batch_size", value)


def pairs(
    name: str,
    data: Any,
    batch_size: Any,
    passes: int,
    key: Array | None = None,
    rank: int = 0,
    ranks: int = 1,
    *,
    is_bare: bool = False,
) -> Arrays | Stream:
    """The batches of the argument `name`, which is read `passes` times. With a key, arrays are shuffled.

    With `is_bare`, `x` may come with no `y`.
    """
    batch_size, read = batch_size_of(batch_size), pair_or_bare if is_bare else pair
    if isinstance(data, list):
        is_whole = any(hasattr(item, "shape") for item in data[:2]) and not (is_bare and _are_alike(data[:2]))
    else:
        is_whole = isinstance(data, tuple) or is_bare and (hasattr(data, "shape") or isinstance(data, dict))
    if is_whole:
        return Arrays(read(data), batch_size, key, rank, ranks)
    if hasattr(data, "shape") or isinstance(data, dict | str) or not (isinstance(data, Iterable) or callable(data)):
        fix = "pass (x, y), an iterable of such pairs, or a function that returns one."
        raise bad_type(f"`{name}` is a {type(data).__name__}.", fix)
    if isinstance(data, Iterator) and passes > 1:
        cause = f"`{name}` is a {type(data).__name__}, which can be read only once, but there are {passes} epochs."
        raise bad_value(cause, "pass a list, or the function that makes it.")
    return Stream(data, read, ranks)

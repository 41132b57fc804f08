"""Training a GAN on batches that are drawn from a data set."""

from __future__ import annotations

from typing import Any

import numpy as np

import fusile as fs
from fusile.nn.checks import whole
from fusile.nn.errors import bad_value
from fusile.nn.floats import as_array
from fusile.nn.module import Array
from fusile.nn.training.programs import Programs, copied, placed
from fusile.optim.base import State


def fitted(
    gan: Any, state: State, data: Any, steps: int, batch_size: int, seed: int, target: str
) -> tuple[Any, State, dict[str, Array]]:
    """Copies of the GAN and its state after `steps`, and both losses at each."""
    arrays, both = placed(_samples(data), target), placed(copied((gan, state)), target)
    advance = Programs(_advance, target, both, donate=("both",)).suiting(arrays)
    key, places, history = fs.random.key(seed), np.arange(whole("batch_size", batch_size)), []
    for step in range(whole("steps", steps, 0)):
        both, losses = advance(both, arrays, places, key)
        history.append(np.asarray(losses))
        if not np.isfinite(history[-1]).all():
            raise bad_value(f"A loss is not finite at step {step}.", "look for a NaN in the data, or lower `lr`.")
    (gan, state), (critic, generator) = copied(both), np.reshape(history, (-1, 2)).T
    return gan, state, {"critic": critic, "generator": generator}


def _advance(both: tuple[Any, State], data: list[Array], places: Array, key: Array) -> tuple[Any, Array]:
    gan, state = both
    first, second = fs.random.split(fs.random.fold_in(key, state["step"]))
    rows = fs.random.randint(first, places.shape, 0, data[0].shape[0])
    gan, state, losses = gan.train_step(state, *(array[rows] for array in data), key=second)
    return (gan, state), np.stack([losses["critic"], losses["generator"]])


def _samples(data: Any) -> list[Array]:
    arrays = [as_array("data", part) for part in (data if isinstance(data, tuple) else [data])]
    lengths = {len(array) if array.ndim else 0 for array in arrays}
    if len(arrays) > 2 or len(lengths) != 1 or 0 in lengths:
        shapes = ", ".join(str(array.shape) for array in arrays)
        raise bad_value(f"`data` must be some samples, or those and a label for each, but has the shapes {shapes}.")
    return arrays

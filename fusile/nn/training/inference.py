"""Running a model over a data set, with nothing trained."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

import fusile as fs
from fusile.nn.errors import bad_value
from fusile.nn.module import Array
from fusile.nn.training import batches, steps
from fusile.nn.training.batches import Batch
from fusile.nn.training.models import require_measurable, require_model
from fusile.nn.training.objective import Losses, Metrics, objective
from fusile.nn.training.precision import half_dtype
from fusile.nn.training.programs import Programs, placed
from fusile.nn.training.ranks import Ranks


def means(measured: Iterable[tuple[Array, int]], names: Sequence[str], ranks: Ranks, what: str) -> dict[str, float]:
    """The mean over the samples of all ranks, from each batch's own means and size."""
    sums = np.zeros(len(names) + 1)
    for numbers, size in measured:
        sums += size * np.append(np.asarray(numbers), 1)
    sums = ranks.total(sums)
    if not sums[-1]:
        raise bad_value(f"`{what}` gave no samples.")
    return dict(zip(names, (sums[:-1] / sums[-1]).tolist()))


def evaluate(
    model: Any,
    data: Any,
    *,
    loss: Losses | None = None,
    loss_weights: Sequence[float] | None = None,
    metrics: Metrics | None = None,
    batch_size: int | None = 256,
    precision: Any = None,
    target: str = "cpu",
) -> dict[str, float]:
    """The mean of the loss and of each metric over `data`, with dropout off. The options are those of `fit`."""
    require_measurable(model, loss)
    goal, half = objective(loss, loss_weights, metrics), half_dtype(precision)
    source = batches.pairs("data", data, batch_size, passes=1, is_bare=goal.is_own)
    programs, model = Programs(steps.measure, target, model), _resident(model, target)
    measured = (
        (_program(programs, batch, batch_size)(model, goal, half, *batch.tree(), np.int64(number)), batch.size)
        for number, batch in enumerate(source.epoch(0))
    )
    return means(measured, goal.names, Ranks(None), "data")


def predict(model: Any, x: Any, *, batch_size: int | None = 256, precision: Any = None, target: str = "cpu") -> Any:
    """`model(x)`, compiled, and computed `batch_size` samples at a time.

    `x` is an array or a pytree of them. Any other iterable, or a function that returns one, gives batches of `x`.
    """
    require_model(model)
    half, batch_size = half_dtype(precision), batches.batch_size_of(batch_size)
    programs, model = Programs(steps.output, target, model), _resident(model, target)
    outputs = [
        (_program(programs, batch, batch_size)(model, half, batch.tree()), batch.size)
        for batch in _inputs(x, batch_size)
    ]
    if not outputs:
        raise bad_value("`x` gave no samples.")

    def joined(*parts: Array) -> Array:
        for part, (_, size) in zip(parts, outputs):
            if np.shape(part)[:1] != (size,) and len(parts) > 1:
                cause = (
                    f"The model gave an output of shape {np.shape(part)} for {size} samples, so it has no row for each."
                )
                raise bad_value(cause, "pass batch_size=None, or have the model return only what has such rows.")
        return np.concatenate([np.asarray(part) for part in parts]) if len(parts) > 1 else np.array(parts[0])

    return fs.tree.map(joined, *(output for output, _ in outputs))


def _inputs(x: Any, batch_size: int | None) -> Iterator[Batch]:
    is_leaf = fs.tree.structure(x) == fs.tree.structure(0)
    if callable(x) or is_leaf and isinstance(x, Iterable) and not hasattr(x, "shape"):
        return batches.Stream(x, _yielded).epoch(0)
    return batches.Arrays(batches.inputs(x), batch_size, None).epoch(0)


def _yielded(batch: Any) -> Batch:
    """A DataLoader over one tensor puts each batch in a list."""
    return batches.inputs(batch[0] if isinstance(batch, list) and len(batch) == 1 else batch)


def _program(programs: Programs, batch: Batch, batch_size: int | None) -> Any:
    """Data of any length comes here, so short batches share a function that learns to take every size."""
    return programs.suiting(batch.leaves) if batch.size == batch_size else programs.general


def _resident(model: Any, target: str) -> Any:
    return model if any(isinstance(leaf, fs.DeviceArray) for leaf in fs.tree.leaves(model)) else placed(model, target)

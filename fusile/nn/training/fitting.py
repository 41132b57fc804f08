"""`fit`: epochs of steps, with validation and checkpoints."""

from __future__ import annotations

import functools
import os
import zlib
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

import fusile as fs
from fusile.nn import checkpoints
from fusile.nn.checks import whole
from fusile.nn.errors import ExistingFile, bad_type, bad_value
from fusile.nn.paths import Model, parameters
from fusile.nn.training import batches, resuming, steps
from fusile.nn.training.batches import Arrays, Stream
from fusile.nn.training.history import History
from fusile.nn.training.inference import means
from fusile.nn.training.objective import Losses, Metrics
from fusile.nn.training.programs import Programs
from fusile.nn.training.progress import Bar, progress_bar
from fusile.nn.training.ranks import Diverged, Ranks
from fusile.nn.training.resuming import Tally
from fusile.nn.training.trainer import Trainer


def fit(
    model: Model,
    data: Any,
    *,
    loss: Losses | None = None,
    optimizer: Any,
    epochs: int = 1,
    batch_size: int | None = 64,
    seed: int = 0,
    shuffle: bool = True,
    loss_weights: Sequence[float] | None = None,
    metrics: Metrics | None = None,
    validation: Any = None,
    callback: Callable[[History], Any] | None = None,
    checkpoint: str | os.PathLike[str] | None = None,
    checkpoint_every: int | None = None,
    resume: bool = False,
    precision: Any = None,
    progress: bool = True,
    target: str = "cpu",
    comm: Any = None,
) -> tuple[Model, History]:
    """Train a copy of `model`, and return it with the history of the run.

    `data` and `validation` are `(x, y)`, an iterable of such batches, or a function that makes one for each epoch.
    With no `loss`, the model's own method `loss(x, labels=None, *, key)` is minimised, and `x` may come alone.
    `callback(history)` runs after each epoch, and stops the run by returning True. `checkpoint` is written after each
    epoch and every `checkpoint_every` steps. If it exists, the run goes on from it with `resume`, and is refused
    without. `precision` is "float16" or "bfloat16", and `comm` an mpi4py communicator. docs/training.md has the rest.
    """
    ranks = Ranks(comm)
    with ranks.ending_on_failure():
        epochs = whole("epochs", epochs, 0)
        if callback is not None and not callable(callback):
            raise bad_type(f"`callback` is a {type(callback).__name__}.", "pass one function of the history.")
        if checkpoint is None and (resume or checkpoint_every is not None):
            raise bad_value(f"`{'resume' if resume else 'checkpoint_every'}` needs a file.", "pass checkpoint=path.")
        every = None if checkpoint_every is None else whole("checkpoint_every", checkpoint_every)
        path = None if checkpoint is None else _checkpoint_path(checkpoint, resume, ranks)
        options: dict[str, Any] = {"loss_weights": loss_weights, "metrics": metrics, "precision": precision}
        trainer = Trainer(model, loss=loss, optimizer=optimizer, seed=seed, target=target, comm=comm, **options)
        key, share = np.array(trainer._current().key) if shuffle else None, (ranks.rank, ranks.size)
        read = functools.partial(batches.pairs, is_bare=loss is None)
        source = read("data", data, batch_size, epochs, key, *share)
        held_out = None if validation is None else read("validation", validation, batch_size, epochs, None, *share)
        run = _Run(trainer, source, held_out, int(seed), path, every)
        saving = {"use of `checkpoint`": path is not None, "`checkpoint_every`": every, "`resume`": bool(resume)}
        ranks.require_same({**run.settings, "number of epochs": epochs, **saving})
        if resume:
            run.resume(epochs)
        history = run.history
        with progress_bar(progress and ranks.rank == 0, epochs, history.epochs, source.steps) as bar:
            while history.epochs < epochs:
                run.epoch(bar)
                if callback is not None:
                    history.state = trainer.state
                if ranks.any(callback is not None and _means_stop(callback(history))):
                    break
        if history.epochs:
            run.require_finite(history.epochs - 1)
        history.state = trainer.state
        return trainer.model, history


def _means_stop(answer: Any) -> bool:
    """A lambda that plots or writes a log returns a figure or a count, and does not mean to stop the run."""
    return (isinstance(answer, bool) or getattr(answer, "dtype", None) == np.bool_) and bool(answer)


def _checkpoint_path(checkpoint: Any, resume: bool, ranks: Ranks) -> Path:
    """A path that cannot be written is refused now, not after an epoch's work."""
    if not isinstance(checkpoint, str | os.PathLike):
        raise bad_type(f"`checkpoint` is a {type(checkpoint).__name__}.", "pass the path of a file.")
    path = Path(checkpoint).expanduser()
    if ranks.rank != 0:
        return path
    if path.is_dir() or not path.parent.is_dir():
        cause = f"{path} is a folder." if path.is_dir() else f"The folder {path.parent} does not exist."
        raise bad_value(cause, "pass the path of a file in a folder that exists as `checkpoint`.")
    if not resume and path.exists() and path.stat().st_size:
        fix = "pass resume=True to go on from it. To start again, delete it or pass another path."
        raise ExistingFile(f"{path} exists, and a new run would overwrite it.\nFix: {fix}")
    return path


class _Run:
    def __init__(
        self,
        trainer: Trainer,
        source: Arrays | Stream,
        held_out: Arrays | Stream | None,
        seed: int,
        path: Path | None,
        every: int | None,
    ) -> None:
        self.trainer, self.source, self.held_out, self.path, self.every = trainer, source, held_out, path, every
        self.ranks, self.recipe, model = trainer._ranks, trainer._recipe, trainer._current().model
        names, trained = self.recipe.objective.names, sorted(parameters(model))
        self.history = History([*names, *(f"val_{name}" for name in names if held_out is not None)])
        self.tally = Tally([0.0] * len(names))
        self.measure = Programs(steps.measure, trainer._target, model)
        self.settings: dict[str, Any] = {
            "seed": seed,
            **source.settings,
            "precision": None if self.recipe.half is None else self.recipe.half.name,
            "history": ", ".join(self.history),
            "arrays that train": f"{len(trained)} (checksum {zlib.crc32(' '.join(trained).encode()):08x})",
        }
        if path is not None or self.ranks.size > 1:
            self.settings |= resuming.described(self.recipe.optimizer)

    def resume(self, epochs: int) -> None:
        assert self.path is not None
        is_read = self.ranks.rank == 0 and self.path.exists()
        contents = self.ranks.first(checkpoints.read(self.path) if is_read else None)
        if contents is not None:
            like = self.trainer.state
            self.trainer.state, self.tally = resuming.restored(self.path, contents, self.settings, like, self.history)
            if (begun := self.history.epochs + bool(self.tally.steps)) > epochs:
                cause = f"{self.path} has reached epoch {begun}, but `epochs` is {epochs}."
                raise bad_value(cause, "pass the number of epochs of the whole run, those before the checkpoint too.")

    def epoch(self, bar: Bar) -> None:
        trainer, history, tally, number = self.trainer, self.history, self.tally, self.history.epochs
        remaining = self.source.epoch(number, tally.steps)
        # A rank that runs out of batches keeps in step with those that have not.
        while (done := trainer._advance(next(remaining, None), number)) is not None:
            numbers, size = done
            tally.sums = [total + size * mean for total, mean in zip(tally.sums, numbers)]
            tally.samples += size
            tally.steps += 1
            history._step_losses.append(numbers[0])
            bar.step(tally.steps, numbers[0])
            if self.every is not None and trainer._count % self.every == 0:
                self.keep(number)
        if not tally.steps:
            fix = "pass batches that can be read again in each epoch, or a function that makes them anew."
            raise bad_value(f"`data` gave no samples in epoch {number + 1}.", fix)
        row = {name: total / tally.samples for name, total in zip(self.recipe.objective.names, tally.sums)}
        row |= {f"val_{name}": mean for name, mean in self.validated(number).items()}
        for name, mean in row.items():
            history._columns[name].append(mean)
        self.tally = Tally([0.0] * len(tally.sums))
        bar.epoch(tally.steps, row)
        self.keep(number)

    def validated(self, epoch: int) -> dict[str, float]:
        if self.held_out is None:
            return {}
        model, goal, half = self.trainer._current().model, self.recipe.objective, self.recipe.half
        measured = (
            (self.measure.suiting(batch.leaves)(model, goal, half, *batch.tree(), np.int64(number)), batch.size)
            for number, batch in enumerate(self.held_out.epoch(epoch))
            if batch.size
        )
        try:
            return means(measured, goal.names, self.ranks, "validation")
        except fs.Error as error:
            raise type(error)(f"Validation stopped after epoch {epoch + 1}.\n{error}") from error

    def keep(self, epoch: int) -> None:
        """Write the checkpoint. An update can overflow though its gradient was finite, so look at the weights first."""
        if self.path is not None:
            self.require_finite(epoch)
            if self.ranks.rank == 0:
                resuming.save(self.path, self.settings, self.trainer._current(), self.history, self.tally)

    def require_finite(self, epoch: int) -> None:
        for name, weight in parameters(self.trainer._current().model).items():
            if not np.isfinite(np.asarray(weight)).all():
                cause = f"`{name}` holds NaN or infinity after step {self.trainer._count}, in epoch {epoch + 1}."
                raise Diverged(f"{cause}\nFix: lower the learning rate.")

"""Training a step at a time."""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]
import contextlib
import dataclasses
import math
import threading
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

import fusile as fs
from fusile.nn.checks import whole
from fusile.nn.errors import bad_type, bad_value
from fusile.nn.module import Array
from fusile.nn.paths import arrays, is_float, parameters
from fusile.nn.training import steps
from fusile.nn.training.batches import Batch, pair
from fusile.nn.training.models import require_trainable
from fusile.nn.training.objective import Losses, Metrics, objective
from fusile.nn.training.precision import LEAST_SCALE, LossScale, half_dtype
from fusile.nn.training.programs import Programs, copied, placed, vendor_of
from fusile.nn.training.ranks import Diverged, Ranks
from fusile.nn.training.steps import Named, Recipe, TrainingState


class Trainer:
    """A copy of a model, with all that training it needs. The options are those of `fit`.

    Each step is one compiled program that updates the state in place.
    """

    def __init__(
        self,
        model: Any,
        *,
        loss: Losses | None = None,
        optimizer: Any,
        seed: int = 0,
        loss_weights: Sequence[float] | None = None,
        metrics: Metrics | None = None,
        precision: Any = None,
        target: str = "cpu",
        comm: Any = None,
    ) -> None:
        self._ranks = Ranks(comm)
        with self._ranks.ending_on_failure():
            require_trainable(model, loss)
            if isinstance(optimizer, type) or not (hasattr(optimizer, "init") and hasattr(optimizer, "update")):
                raise bad_type(f"`optimizer` is {optimizer!r}.", "pass one such as fs.optim.AdamW(1e-3).")
            self._recipe = Recipe(objective(loss, loss_weights, metrics), optimizer, half_dtype(precision))
            self._target, model = target, copied(model)
            key = fs.random.key(whole("seed", seed, -(2**63)))
            moments = fs.tree.map(np.asarray, optimizer.init(model))
            self.state = TrainingState(model, moments, np.array(0, np.int64), key, None)
            if self._ranks.size == 1:
                self._step = Programs(steps.step, target, model, ("state",))
            else:
                self._gradients = Programs(steps.gradients, target, model)
                self._update = Programs(steps.update, target, model, ("state",)).general
                self._trained = {path: np.zeros(w.shape, w.dtype) for path, w in parameters(model).items()}
                self._statistic_paths = list(steps.statistics_of(model))
                is_double = any(w.dtype == np.float64 for w in self._trained.values())
                self._sum_dtype = np.dtype(np.float64 if is_double else np.float32)

    @property
    def model(self) -> Any:
        """A copy of the model as it is now."""
        return copied(self._current().model)

    @property
    def state(self) -> TrainingState:
        """A copy of the state as it is now. Assign one to go on from there."""
        return copied(self._current())

    @state.setter
    def state(self, state: TrainingState) -> None:
        if not isinstance(state, TrainingState):
            raise bad_type(f"The state is a {type(state).__name__}.", "pass a trainer's or a history's `state`.")
        scale = None if self._recipe.half is None else state.loss_scale or LossScale()
        state = copied(dataclasses.replace(state, step=np.array(state.step, np.int64), loss_scale=scale))
        self._ranks.first_arrays(fs.tree.leaves(state))
        self._state: TrainingState | None = placed(state, self._target)
        self._count = int(state.step)

    def step(self, x: Any, y: Any = None) -> dict[str, float]:
        """Train on one batch. It returns the loss and the metrics, from before the update."""
        with self._ranks.ending_on_failure(), _interrupt_held():
            batch = pair((x, y))
            done = self._advance(batch, None) if batch.size or self._ranks.size > 1 else None
            if done is None:
                raise bad_value("The batch has no samples.")
        return dict(zip(self._recipe.objective.names, done[0]))

    def _current(self) -> TrainingState:
        if self._state is None:
            fix = "assign an earlier copy to `trainer.state`, or make a new Trainer."
            raise bad_value("A step failed as it ran, and may have overwritten part of the state.", fix)
        return self._state

    def _advance(self, batch: Batch | None, epoch: int | None) -> tuple[list[float], int] | None:
        """One step. It gives the loss with the metrics, and the samples on all ranks; or None if no rank has any."""
        state = self._current()
        scale = None if state.loss_scale is None else float(state.loss_scale.value)
        try:
            if self._ranks.size > 1:
                *means, size = self._averaged(state, batch)
                if not size:
                    return None
                numbers, is_made = self._donating(self._update, state, *means)
            elif batch is None:
                return None
            else:
                size = batch.size
                numbers, is_made = self._donating(self._step.suiting(batch.leaves), state, *batch.tree())
        except fs.Error as error:
            raise type(error)(f"Training stopped {self._place(epoch)}.\n{error}") from error
        numbers = np.asarray(numbers).tolist()
        if not is_made:
            self._require_overflow(numbers[0], scale, epoch)
        self._count += 1
        return numbers, size

    def _donating(self, program: Any, state: TrainingState, *given: Any) -> tuple[Array, Array]:
        self._state = None
        try:
            self._state, numbers, is_made = program(state, self._recipe, *given)
        except Exception as error:
            # `steps.update` stores nothing until every check has been made. The host stops at one that fails, but a GPU
            # goes on. What does not compile has not run at all.
            has_stopped = isinstance(error, fs.Error) and vendor_of(self._target) is None
            if has_stopped or not _compiles(program, state, self._recipe, *given):
                self._state = state
            raise
        return numbers, is_made

    def _averaged(self, state: TrainingState, batch: Batch | None) -> tuple[Named, Named, Array, int]:
        """What `steps.gradients` gives, as a mean over the samples of all ranks, and their number."""
        held = arrays(state.model) if self._statistic_paths else {}
        grads, before = self._trained, {path: np.asarray(held[path]) for path in self._statistic_paths}
        after, numbers = before, np.zeros(len(self._recipe.objective.names))
        if batch is not None and batch.size:
            program = self._gradients.suiting(batch.leaves)
            grads, after, numbers = program(state, self._recipe, *batch.tree(), np.int64(self._ranks.rank))
        parts = [*(grads[path] for path in self._trained), *(_change(before[path], after[path]) for path in before)]
        parts = [np.asarray(part) for part in (*parts, numbers)]
        (*means, numbers), size = self._ranks.mean(parts, batch.size if batch else 0, self._sum_dtype)
        grads = {path: mean.astype(w.dtype, copy=False) for (path, w), mean in zip(self._trained.items(), means)}
        after = {path: _changed(old, mean) for (path, old), mean in zip(before.items(), means[len(grads) :])}
        return grads, after, numbers.astype(np.float64), size

    def _require_overflow(self, loss: float, scale: float | None, epoch: int | None) -> None:
        """A step that made no update stops the run, unless a smaller loss scale may cure it."""
        if not math.isfinite(loss):
            cause, fix = f"The loss is {loss}", "look for NaN or infinity in the data, or lower the learning rate."
            if self._recipe.half == np.float16:
                fix += " If activations pass 65504, use precision='bfloat16'."
        elif scale is None or scale <= LEAST_SCALE:
            cause = "A gradient is NaN or infinite" + ("" if scale is None else " even with the least loss scale")
            fix = "look for a square root, a logarithm or a division at 0, or lower the learning rate."
        else:
            return
        raise Diverged(f"{cause} {self._place(epoch)}.\nFix: {fix}")

    def _place(self, epoch: int | None) -> str:
        return f"at step {self._count + 1}" + ("" if epoch is None else f", in epoch {epoch + 1}")


def _compiles(program: Any, *arguments: Any) -> bool:
    try:
        program.compile(*arguments)
    except Exception:
        return False
    return True


def _change(old: Array, new: Array) -> Array:
    """Ranks average changes, not values, so that what none has changed keeps its bits, infinite or not."""
    new = np.asarray(new)
    return np.subtract(new, old, out=np.zeros(old.shape), where=new != old, dtype=np.float64)


def _changed(old: Array, change: Array) -> Array:
    change = change.astype(np.float64)
    return np.where(change == 0, old, (old + (change if is_float(old) else np.rint(change))).astype(old.dtype))


@contextlib.contextmanager
def _interrupt_held() -> Iterator[None]:
    """Ctrl-C waits for the end of the step, so that the state is whole. A second one does not wait.

    The module `signal` wraps these functions in a search for an enum, which takes longer than a small step does.
    """
    is_main = threading.current_thread() is threading.main_thread()
    if not is_main or _signal.getsignal(_signal.SIGINT) is not _signal.default_int_handler:
        yield
        return
    held: list[int] = []

    def hold(number: int, frame: Any) -> None:
        if held:
            raise KeyboardInterrupt
        held.append(number)

    _signal.signal(_signal.SIGINT, hold)
    try:
        yield
    finally:
        _signal.signal(_signal.SIGINT, _signal.default_int_handler)
    if held:
        raise KeyboardInterrupt

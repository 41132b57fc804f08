"""The progress bar."""

from __future__ import annotations

import contextlib
import sys
import time
from collections.abc import Iterator
from typing import Any

_SECONDS_BETWEEN_DRAWS = 0.1


class Bar:
    """It counts epochs, and the part of one that is done where their length is known."""

    def __init__(self, display: Any, epochs: int, done: int, steps: int | None) -> None:
        self._display, self._epochs, self._done, self._steps = display, epochs, done, steps
        self._next_draw, self._summary = 0.0, ""
        if display is not None:
            self._task = display.add_task(f"epoch {done}/{epochs}", total=epochs, completed=done, numbers="")

    def step(self, position: int, loss: float) -> None:
        if self._display is not None and time.monotonic() >= self._next_draw:
            self._next_draw = time.monotonic() + _SECONDS_BETWEEN_DRAWS
            part = min(position / self._steps, 1) if self._steps else 0
            self._show(self._done + 1, self._done + part, f"loss {loss:#.4g}{self._summary}")

    def epoch(self, steps: int, means: dict[str, float]) -> None:
        if self._display is not None:
            self._done, self._steps = self._done + 1, steps
            self._summary = "".join(f"  {name} {mean:#.4g}" for name, mean in means.items() if name != "loss")
            self._show(self._done, self._done, f"loss {means['loss']:#.4g}{self._summary}")

    def _show(self, epoch: int, completed: float, numbers: str) -> None:
        self._display.update(
            self._task, description=f"epoch {epoch}/{self._epochs}", completed=completed, numbers=numbers
        )


@contextlib.contextmanager
def progress_bar(is_wanted: bool, epochs: int, done: int, steps: int | None) -> Iterator[Bar]:
    """A bar on stderr, if that is a terminal."""
    if not (is_wanted and sys.stderr is not None and sys.stderr.isatty()):
        yield Bar(None, epochs, done, steps)
        return
    from rich import console, progress  # It is slow to import.

    columns = (
        progress.TextColumn("{task.description}"),
        progress.BarColumn(bar_width=None),
        progress.TimeRemainingColumn(elapsed_when_finished=True),
        progress.TextColumn("{task.fields[numbers]}", markup=False),
    )
    # What a callback prints goes above the bar, unless it is meant for a file.
    shares_terminal = sys.stdout is not None and sys.stdout.isatty()
    with progress.Progress(*columns, console=console.Console(stderr=True), redirect_stdout=shares_terminal) as display:
        yield Bar(display, epochs, done, steps)

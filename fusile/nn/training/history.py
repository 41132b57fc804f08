"""The record of a run."""

from __future__ import annotations

import array
import os
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from fusile.nn.errors import MissingExtra
from fusile.nn.module import Array
from fusile.nn.training.steps import TrainingState

_ROWS_AT_EACH_END = 10


class History(Mapping[str, list[float]]):
    """What `fit` measured. It maps `loss`, each metric, and their `val_` forms to one mean for each epoch."""

    state: TrainingState
    """The state after the last finished epoch."""

    def __init__(self, names: Sequence[str]) -> None:
        self._columns: dict[str, list[float]] = {name: [] for name in names}
        self._step_losses = array.array("d")

    def __getitem__(self, name: str) -> list[float]:
        return list(self._columns[name])

    def __iter__(self) -> Iterator[str]:
        return iter(self._columns)

    def __len__(self) -> int:
        return len(self._columns)

    @property
    def epochs(self) -> int:
        """The number of finished epochs."""
        return len(self._columns["loss"])

    @property
    def step_losses(self) -> Array:
        """The loss of every step's batch, before its update."""
        return np.array(self._step_losses, np.float64)

    def __repr__(self) -> str:
        numbers: list[int | None] = list(range(self.epochs))
        if len(numbers) > 2 * _ROWS_AT_EACH_END + 1:
            numbers[_ROWS_AT_EACH_END:-_ROWS_AT_EACH_END] = [None]
        rows = [["epoch", *self]]
        for n in numbers:
            rows.append(["..."] if n is None else [str(n + 1), *(f"{c[n]:#.4g}" for c in self._columns.values())])
        widths = [max(len(row[n]) for row in rows if n < len(row)) for n in range(len(rows[0]))]
        return "\n".join("  ".join(cell.rjust(width) for cell, width in zip(row, widths)) for row in rows)

    def plot(self, path: str | os.PathLike[str] | None = None) -> Any:
        """A matplotlib figure with a panel for the loss and for each metric.

        With a path it is saved there, and needs no display. With none it is pyplot's, so `pyplot.show()` shows it.
        """
        try:
            from matplotlib.figure import Figure
            from matplotlib.ticker import MaxNLocator
        except ImportError:
            raise MissingExtra("Plotting needs matplotlib.\nFix: pip install 'fusile[plot]'.") from None
        names = [name for name in self if not name.startswith("val_")]
        options = {"figsize": (4.8 * len(names), 3.6), "layout": "constrained"}
        if path is None:
            from matplotlib import pyplot

            figure = pyplot.figure(**options)
        else:
            figure = Figure(**options)
        for axes, name in zip(figure.subplots(1, len(names), squeeze=False)[0], names):
            for column, label in ((name, "training"), (f"val_{name}", "validation")):
                if column in self:
                    axes.plot(range(1, self.epochs + 1), self[column], marker=".", label=label)
            axes.set(xlabel="epoch", ylabel=name)
            axes.xaxis.set_major_locator(MaxNLocator(integer=True))
            axes.grid(alpha=0.3)
            axes.legend()
        if path is not None:
            figure.savefig(path)
        return figure

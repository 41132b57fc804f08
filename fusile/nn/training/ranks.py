"""The processes of an MPI job."""

from __future__ import annotations

import contextlib
import sys
import time
import traceback
from collections.abc import Iterator
from typing import Any

import numpy as np

import fusile as fs
from fusile.nn.errors import bad_type, bad_value
from fusile.nn.module import Array

_TIME_TO_PRINT = 0.2
"""Seconds for the launcher to pass on a rank's last words, which an abort would cut off."""


class Diverged(fs.Error, ValueError):
    """Training met NaN or infinity. Every rank raises it at the same step."""


class Ranks:
    """An mpi4py communicator, or this process alone."""

    def __init__(self, comm: Any) -> None:
        if comm is not None and not hasattr(comm, "Allreduce"):
            raise bad_type(f"`comm` is a {type(comm).__name__}.", "pass a communicator, such as mpi4py.MPI.COMM_WORLD.")
        self._comm = comm
        self.rank: int = 0 if comm is None else comm.Get_rank()
        self.size: int = 1 if comm is None else comm.Get_size()

    @contextlib.contextmanager
    def ending_on_failure(self) -> Iterator[None]:
        """The other ranks would wait for this one forever, so its failure ends the job."""
        try:
            yield
        except BaseException as error:
            if self.size > 1 and not isinstance(error, Diverged):
                sys.stdout.flush()
                print(f"Rank {self.rank} failed:\n{traceback.format_exc()}", file=sys.stderr, flush=True)
                time.sleep(_TIME_TO_PRINT)
                self._comm.Abort(1)
            raise

    def first(self, value: Any) -> Any:
        """Rank 0's `value`."""
        return value if self.size == 1 else self._comm.bcast(value)

    def first_arrays(self, leaves: list[Array]) -> None:
        """Overwrite dense arrays with rank 0's."""
        if self.size > 1:
            self.require_same({"model and optimizer state": [f"{leaf.dtype}{list(leaf.shape)}" for leaf in leaves]})
            for leaf in leaves:
                self._comm.Bcast(leaf.reshape(-1).view(np.uint8))

    def require_same(self, settings: dict[str, Any]) -> None:
        first = self.first(settings)
        for name in {**first, **settings}:
            if first.get(name) != settings.get(name):
                cause = f"The {name} is {settings.get(name)} on rank {self.rank}, but {first.get(name)} on rank 0."
                raise bad_value(cause, "pass the same on every rank.")

    def any(self, flag: bool) -> bool:
        return flag if self.size == 1 else bool(self._comm.allreduce(int(flag)))

    def total(self, values: Array) -> Array:
        if self.size == 1:
            return values
        total = np.empty_like(values)
        self._comm.Allreduce(values, total)
        return total

    def mean(self, parts: list[Array], weight: int, dtype: np.dtype) -> tuple[list[Array], int]:
        """Each part's weighted mean over the ranks, in `dtype`, and the total weight. It takes one allreduce."""
        flat = np.concatenate([*map(np.ravel, parts), [1]], dtype=dtype, casting="unsafe")
        with np.errstate(over="ignore", invalid="ignore"):  # The step looks for what is not finite.
            flat *= weight
            flat = self.total(flat)
            total = int(flat[-1])
            flat /= max(total, 1)
        pieces = np.split(flat, np.cumsum([part.size for part in parts]))
        return [piece.reshape(part.shape) for piece, part in zip(pieces, parts)], total

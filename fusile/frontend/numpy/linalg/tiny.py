"""Factorisations of the smallest matrices, written out entry by entry.

They are elementwise over the stack, so they need no loop, fuse with what is around them, and have derivatives as is.
"""

from __future__ import annotations

from fusile.dialects.types import BOOL
from fusile.frontend.arrays import Tracer, values
from fusile.frontend.numpy.common import np_
from fusile.frontend.numpy.linalg.operands import magnitude

_LARGEST = 4


def is_tiny(a: Tracer) -> bool:
    return isinstance(size := a.sizes[-1], int) and 0 < size <= _LARGEST


class TinyLU:
    """Gaussian elimination in which a better pivot's row is exchanged by selecting."""

    def __init__(self, a: Tracer) -> None:
        self._rows = rows = _entries(a)
        self._exchanges: list[tuple[int, int, Tracer]] = []
        self.is_odd = Tracer.new(values.constant(False, BOOL, a.sizes[:-2]))
        for k in range(len(rows)):
            for i in range(k + 1, len(rows)):
                is_better = magnitude(rows[i][k]) > magnitude(rows[k][k])
                _exchange(rows, k, i, is_better)
                self._exchanges.append((k, i, is_better))
                self.is_odd = self.is_odd ^ is_better
            for row in rows[k + 1 :]:
                row[k] = row[k] / np_.where(rows[k][k] == 0, 1, rows[k][k])
                row[k + 1 :] = [x - row[k] * y for x, y in zip(row[k + 1 :], rows[k][k + 1 :])]

    @property
    def pivots(self) -> Tracer:
        return np_.stack([row[k] for k, row in enumerate(self._rows)], -1)

    def solve(self, b: Tracer) -> Tracer:
        x, size = [[b[..., i, :]] for i in range(len(self._rows))], len(self._rows)
        for k, i, is_better in self._exchanges:
            _exchange(x, k, i, is_better[..., None])
        found = [row for (row,) in x]
        for i in range(size):
            for j in range(i):
                found[i] = found[i] - self._rows[i][j][..., None] * found[j]
        for i in reversed(range(size)):
            for j in range(i + 1, size):
                found[i] = found[i] - self._rows[i][j][..., None] * found[j]
            found[i] = found[i] / self._rows[i][i][..., None]
        return np_.stack(found, -2)


def tiny_cholesky(a: Tracer) -> tuple[Tracer, Tracer]:
    """The upper factor, and the squares of its diagonal."""
    rows, squares = _entries(a), []
    for k, row in enumerate(rows):
        squares.append(row[k].real)
        root = np_.sqrt(squares[k])
        row[:] = [*[np_.zeros_like(row[k])] * k, root.astype(a.dtype), *(x / root for x in row[k + 1 :])]
        for i in range(k + 1, len(rows)):
            rows[i][i:] = [x - row[i].conj() * y for x, y in zip(rows[i][i:], row[i:])]
    return np_.stack([np_.stack(row, -1) for row in rows], -2), np_.stack(squares, -1)


def _entries(a: Tracer) -> list[list[Tracer]]:
    size = a.shape[-1]
    return [[a[..., i, j] for j in range(size)] for i in range(size)]


def _exchange(rows: list[list[Tracer]], k: int, i: int, where: Tracer) -> None:
    pairs = list(zip(rows[k], rows[i]))
    rows[k], rows[i] = [np_.where(where, y, x) for x, y in pairs], [np_.where(where, x, y) for x, y in pairs]

"""Elements in scratch memory."""

from __future__ import annotations

from dataclasses import dataclass

from fusile.backends.cpu.emit import Val
from fusile.dialects.types import DType


@dataclass(frozen=True)
class Row:
    start: Val
    dtype: DType

    def after(self, offset: int | Val) -> Row:
        return Row(self.start.emit.address(self.start, offset, self.dtype), self.dtype)

    def __getitem__(self, at: int | Val) -> Val:
        return self.start.emit.load(self.after(at).start, self.dtype)

    def __setitem__(self, at: int | Val, value: Val) -> None:
        """A vector fills as many places as it has lanes."""
        self.start.emit.store(self.after(at).start, value)

    def read(self, count: int, lanes: int) -> list[Val]:
        """The first `count` vectors."""
        return [self.start.emit.load(self.after(k * lanes).start, self.dtype, lanes) for k in range(count)]

    def write(self, vectors: list[Val]) -> None:
        for k, vector in enumerate(vectors):
            self[k * vector.lanes] = vector

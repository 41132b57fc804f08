"""What is wrong with a NeuralScript file, and how it is told."""

from __future__ import annotations

import difflib
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import fusile as fs
from fusile.importers.ns.syntax import Position

MAX_SUGGESTIONS = 50
"""Only so many faults get one, so that a file full of unknown names is still checked in linear time."""


class Fault(NamedTuple):
    at: Position
    message: str


class InvalidSource(fs.Error, ValueError):
    """A file that does not parse, or does not check. `faults` are in the order of the file."""

    def __init__(self, heading: str, faults: Iterable[Fault]) -> None:
        self.heading, self.faults = heading, tuple(sorted(dict.fromkeys(faults), key=lambda fault: fault.at))
        super().__init__(self.heading, self.faults)

    def __str__(self) -> str:
        return "\n".join([self.heading, *(f"  {at}  {message}" for at, message in self.faults)])


class Faults(list[Fault]):
    """Whoever adds a fault goes on with None, or a `Dynamic` size, about which nobody complains again."""

    def add(self, at: Position, message: str) -> None:
        self.append(Fault(at, message))

    def unknown(self, at: Position, kind: str, name: str, known: Iterable[str], *, listed: bool = False) -> None:
        """`listed` says that `known` is a fixed set, worth giving in full where none of it is close."""
        spellings = {other.lower(): other for other in known} if len(self) < MAX_SUGGESTIONS else {}
        if close := difflib.get_close_matches(name.lower()[:64], spellings, n=1):
            advice = f"; did you mean {spellings[close[0]]!r}?"
        else:
            advice = f"; expected {one_of(list(spellings.values()))}" if listed and spellings else ""
        self.add(at, f"Unknown {kind} {name!r}{advice}")


def one_of(choices: Sequence[str]) -> str:
    return choices[0] if len(choices) == 1 else f"{', '.join(choices[:-1])} or {choices[-1]}"

"""One call of a program, as the searches see it, and what they find."""

from __future__ import annotations

import contextlib
import itertools
import linecache
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, TypeAlias

from mlir import ir

from fusile.backends.stages import run_passes
from fusile.dialects import reading
from fusile.dialects.reading import Function
from fusile.frontend.program import Program, as_arguments
from fusile.tools.diagnosis.tracking import Tracked

Line: TypeAlias = tuple[str, int]


class Finding(NamedTuple):
    line: Line | None
    text: str
    """A sentence, which the line follows."""
    kernel: str | None = None
    values: tuple[Any, Any] | None = None
    """The two elements that differ at that line, if they are known."""

    @property
    def place(self) -> str | None:
        return self.line and "{}:{}".format(*self.line)

    def __str__(self) -> str:
        if self.line is None:
            return f"{self.text}."
        source = linecache.getline(*self.line).strip()
        return f"{self.text}:\n  {self.place}" + f"\n    {source}" * bool(source)


class Case:
    def __init__(self, program: Program, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.program = program
        self._operands = program._operands(args, kwargs) or ()
        self.symbols = program._sizes(self._operands)

    @contextlib.contextmanager
    def stage(self, name: str) -> Iterator[ir.Module]:
        """A stage's module with its source locations, which the stage's text leaves out."""
        compiled = self.program._compiled
        with compiled.stages._reopened() as traced:
            modules = itertools.chain([("traced", traced)], run_passes(traced, compiled.target))
            yield next(module for stage, module in modules if stage == name)

    def arguments(self, main: Function) -> list[Tracked]:
        return list(map(Tracked, as_arguments(self._operands, main)))

    def name_of(self, position: int) -> str | None:
        """What the user calls an argument of `main`. None for a table of constants."""
        return " or ".join(f"`{path}`" for path in self.program._paths_of(position)) or None


def line_of(location: ir.Location) -> Line | None:
    """An op that was parsed from text with no locations has its place in that text, which is nothing to the user."""
    line = reading.source_line(location)
    return None if line and line[0] == "-" else line


def main_of(module: ir.Module) -> Function:
    return reading.functions(module)["main"]


def most_like(results: Sequence[Tracked], wanted: Any) -> list[Tracked]:
    """The marked results that may be the array `wanted`, or if there are none, all that are marked."""
    marked = [result for result in results if result.marks is not None]
    kind = getattr(wanted, "size", None), getattr(wanted, "dtype", None)
    return [result for result in marked if (result.array.size, result.array.dtype) == kind] or marked


def on_turn(count: int) -> str:
    return f", when it has run {count - 1:,} time{'s' * (count > 2)} before" * (count > 1)

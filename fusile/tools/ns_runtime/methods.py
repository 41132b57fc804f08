"""Compiles a network's methods, and says where a call from C has each of their parameters."""

from __future__ import annotations

import enum
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import fusile as fs
from fusile.backends.cpu.launcher import Signature
from fusile.dialects.types import INT64, MOST_BYTES
from fusile.errors import make_error
from fusile.frontend.jit import compile_for
from fusile.frontend.program import Program
from fusile.importers.ns.definition import ROWS
from fusile.importers.ns.entries import Entries
from fusile.passes.target import CpuTarget
from fusile.tools.exporting import operands
from fusile.tools.exporting.operands import Operands
from fusile.tools.ns_runtime.memory import Memory

NAMES = ("infer", "loss", "train_step", "birth", "merge", "kill")
_SCALARS = {"train_step": [0], "birth": [0, 16], "merge": [0, 8], "kill": [0]}
"""Where `ns_runtime_train_step` and `change_experts` put those of each method."""
_SOURCES = {"infer": "forward", "loss": "train", "train_step": "train"}
"""The language's method whose batch each takes."""
_BATCHES = {"forward": ["an input"], "train": ["an input", "its labels"]}


class Base(enum.IntEnum):
    """A position in `%Bases`."""

    MODEL, INPUT, LABELS, SCALARS = range(4)


@dataclass(frozen=True)
class Method:
    name: str
    program: Program
    operands: Operands
    """Its one computed number is the bytes of the result."""
    places: list[tuple[Base, int]]
    """Of each of `operands.parameters`."""
    row_floats: int
    most_rows: int

    @property
    def symbol(self) -> str:
        return _symbol(self.name)


def compile_methods(entries: Entries, memory: Memory, target: CpuTarget) -> dict[str, Method]:
    """Those that the network has."""
    sources = entries.definition.methods
    for source in sources:
        _require_countable(entries, source)
    names = [name for name in NAMES if (_SOURCES[name] in sources if name in _SOURCES else entries.capacity)]
    return {name: _compile(entries, memory, target, name) for name in names}


def _compile(entries: Entries, memory: Memory, target: CpuTarget, name: str) -> Method:
    program = compile_for(target, _with_own_result(getattr(entries, name)), *entries.specs(name))
    with program._compiled.stages._reopened() as module:
        (result,) = Signature.of(module).results
    gathered = operands.translate(program, f"{_symbol(name)}.gather", [(result.size * result.dtype.itemsize, INT64)])

    batch = entries.inputs(_SOURCES[name]) if name in _SOURCES else []
    kept = [*memory.weights, *[memory.alive] * bool(entries.capacity), *memory.state * (name == "train_step")]
    places = [(Base.MODEL, place) for place in kept] + [(Base.SCALARS, offset) for offset in _SCALARS.get(name, [])]
    places += [(base, 0) for base, _ in zip((Base.INPUT, Base.LABELS), batch)]
    assert len(places) == len(gathered.parameters) and gathered.sizes in ([], [ROWS])

    widths = [math.prod(size for size in spec.shape if isinstance(size, int)) for spec in batch] or [1]
    most_rows = MOST_BYTES // (4 * max(widths)) if gathered.sizes else 1
    return Method(name, program, gathered, places, widths[0], most_rows)


def _with_own_result(method: Callable[..., Any]) -> Callable[..., Any]:
    """The result is then the program's one new array, in C order, even if `method` gives a view or its input."""
    inlined = fs.jit(method)

    def entry(*arguments: Any) -> Any:
        return inlined(*arguments).copy("C")

    entry.__name__ = entry.__qualname__ = method.__name__
    return entry


def _require_countable(entries: Entries, source: str) -> None:
    """A host gives one count of floats, from which every size must follow."""
    names, specs = list(entries.definition.parameters(source)), entries.inputs(source)
    at = entries.definition.methods[source].at
    where, python = f"{entries.definition.file}:{at.line}:{at.column}: `{source}`", "or run it with fusile.ns.load"
    if len(specs) > len(_BATCHES[source]):
        cause = f"{where} takes {len(specs)} tensors, but the C interface passes only {' and '.join(_BATCHES[source])}."
        raise make_error(cause, f"join them into one and use slice, {python}.", ValueError)
    for name, spec in zip(names, specs):
        if any(isinstance(size, str) and (size != ROWS or ROWS not in specs[0].shape) for size in spec.shape):
            cause = f"{where} takes `{name}` with a Dynamic size that does not follow from the input's count of floats."
            raise make_error(cause, f"leave only the number of rows Dynamic, {python}.", ValueError)


def _symbol(name: str) -> str:
    """No C name has a dot, so none of the C library's is taken."""
    return f"method.{name}"

"""The launch plan: all that running a program's Triton source takes, as plain data."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple, TypeAlias

import numpy as np

from fusile.dialects.sizes import Size, evaluate, product

ALIGNMENT = 16
"""Bytes in the widest load. A kernel is compiled for whether each pointer, and each size, is a multiple of this."""
INDEX = "INDEX"
"""The constexpr that holds the type of offsets, in a kernel whose sizes decide that."""


def storage_dtype(name: str) -> np.dtype:
    """A dtype of the same width that plain NumPy has."""
    return np.dtype("uint16" if name == "bfloat16" else name)


@dataclass(frozen=True)
class Array:
    """An argument or a result."""

    dtype: str
    shape: tuple[Size, ...]
    strides: tuple[Size, ...]
    """In elements. A result is in C order."""
    is_written: bool = False

    @property
    def bytes(self) -> Size:
        return product(self.shape) * storage_dtype(self.dtype).itemsize


class Place(NamedTuple):
    """`offset` bytes from the element at index 0 of an argument or a result, or from the start of a temporary."""

    space: Literal["argument", "result", "temporary"]
    number: int
    offset: Size = 0


@dataclass(frozen=True)
class Config:
    """One way to run a kernel."""

    blocks: tuple[tuple[str, int], ...]
    """The values of its constexprs, by name."""
    warps: int
    stages: int
    """How many steps of a loop have their loads in flight at once."""

    def __str__(self) -> str:
        settings = [*self.blocks, ("num_warps", self.warps), ("num_stages", self.stages)]
        return ", ".join(f"{name}={value}" for name, value in settings)


@dataclass(frozen=True)
class Kernel:
    """A function of the source. It takes a pointer for each buffer, an integer for each symbol, then constexprs."""

    name: str
    buffers: tuple[str, ...]
    """The dtype of each. A bool is a byte, so its pointer is to int8."""
    written: tuple[int, ...]
    """The positions of the buffers that it stores to."""
    symbols: tuple[str, ...]
    programs: Size
    """The length of its grid, which has one axis. It is in terms of symbols and of a config's blocks."""
    reach: Size | None
    """A bound on the integers in its index arithmetic, if that decides `INDEX`. Without one it has no `INDEX`."""
    configs: tuple[Config, ...]
    """Candidates, the likeliest first. Each computes the right answer, but may not fit a device."""

    def grid(self, config: Config, symbols: Mapping[str, int]) -> int:
        """Zero means that there is nothing to launch."""
        return max(0, evaluate(self.programs, {**symbols, **dict(config.blocks)}))

    def variant(self, config: Config, addresses: Sequence[int], symbols: Mapping[str, int]) -> Variant:
        sizes = [symbols[name] for name in self.symbols]
        is_wide = self.reach is None or max([evaluate(self.reach, symbols), *sizes]) >= 2**31
        return Variant(self, config, is_wide, tuple(number % ALIGNMENT == 0 for number in (*addresses, *sizes)))


@dataclass(frozen=True)
class Variant:
    """What one binary of a kernel is compiled for."""

    kernel: Kernel
    config: Config
    is_wide: bool
    """Whether each symbol is passed as an int64, and `INDEX` is `tl.int64`. Otherwise both are 32 bits wide."""
    aligned: tuple[bool, ...]
    """For each pointer and then each symbol, whether it is a multiple of `ALIGNMENT`."""


class Launch(NamedTuple):
    kernel: str
    buffers: tuple[Place, ...]


class Check(NamedTuple):
    """If the bool at `failed` is set when the plan gets here, the call fails with `number` and the int64 at `detail`.

    Later steps may reuse both places. They are safe to run even so, so a device need not wait here for the answer.
    """

    failed: Place
    detail: Place
    number: int


@dataclass(frozen=True)
class For:
    """Every turn of a loop launches the same kernels on the same memory, unless it has a `counter`."""

    turns: Size
    body: tuple[Step, ...]
    counter: str | None = None
    """A symbol that its body may use, which is the number of the turn."""


@dataclass(frozen=True)
class While:
    """It runs `test`, and then `body` and itself again if the bool at `holds` is set."""

    test: tuple[Step, ...]
    holds: Place
    body: tuple[Step, ...]


@dataclass(frozen=True)
class If:
    holds: Place
    then: tuple[Step, ...]
    otherwise: tuple[Step, ...]


Step: TypeAlias = Launch | Check | For | While | If


def walk(steps: Sequence[Step]) -> Iterator[Step]:
    """Each step at any depth, in the order of the text."""
    for step in steps:
        yield step
        if isinstance(step, For):
            yield from walk(step.body)
        elif isinstance(step, While):
            yield from walk(step.test + step.body)
        elif isinstance(step, If):
            yield from walk(step.then + step.otherwise)


def places_of(step: Step) -> tuple[Place, ...]:
    """Not those of the steps inside it."""
    if isinstance(step, Launch):
        return step.buffers
    if isinstance(step, Check):
        return step.failed, step.detail
    return () if isinstance(step, For) else (step.holds,)


@dataclass(frozen=True)
class Plan:
    source: str
    """A Python module that defines every kernel."""
    symbols: tuple[tuple[str, int], ...]
    """Each symbolic size, sorted by name, with the typical value that the kernels are scheduled for."""
    arguments: tuple[Array, ...]
    results: tuple[Array, ...]
    temporaries: tuple[Size, ...]
    """The bytes in each."""
    kernels: Mapping[str, Kernel]
    steps: tuple[Step, ...]

    @property
    def counters(self) -> set[str]:
        return {step.counter for step in walk(self.steps) if isinstance(step, For) and step.counter}

    @property
    def launches(self) -> list[Launch]:
        """In the order of the text, however often each runs."""
        return [step for step in walk(self.steps) if isinstance(step, Launch)]

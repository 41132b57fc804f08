"""The text of an LLVM function that computes with Python's numbers, and returns as soon as a requirement fails."""

from __future__ import annotations

import itertools
import struct
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from fusile.errors import Place

LEAST, GREATEST = -(2**63), 2**63 - 1
TYPES: dict[type, str] = {bool: "i1", int: "i64", float: "double"}
_LONG = 10_000
"""A loop's arithmetic is written out for each turn. Past this many lines, optimising it would take seconds."""


class Untranslatable(Exception):
    """Native code cannot do this as Python does. The argument says what it is."""


class Assumption(NamedTuple):
    """A reason to refuse a call. `kind` is the class that Python raises for it."""

    message: str
    kind: type[Exception]


class Native(NamedTuple):
    """A `bool`, an `int` of 64 bits or a `float` that only the call knows."""

    kind: type
    name: str


class Complex(NamedTuple):
    real: Any
    imag: Any


def kind_of(number: Any) -> type:
    return number.kind if type(number) is Native else complex if type(number) is Complex else type(number)


class Code:
    """Wherever a method takes a number, that may be a `Native` or one of Python's own."""

    def __init__(self) -> None:
        self.lines = ["entry:"]
        self.declarations: set[str] = set()
        self.assumptions: list[Assumption] = []
        self.place: Place | None = None
        """The user's line that is being translated."""
        self._numbers = itertools.count()
        self._block = "entry"

    def emit(self, instruction: str) -> str:
        self.lines.append(f"  {(name := f'%t{next(self._numbers)}')} = {instruction}")
        return name

    def op(self, kind: type, name: str, left: Any, right: Any) -> Native:
        """An instruction on two numbers of one type, with no check."""
        return Native(kind, self.emit(f"{name} {typed(left)}, {spelled(right)}"))

    def cast(self, kind: type, name: str, number: Any) -> Native:
        return Native(kind, self.emit(f"{name} {typed(number)} to {TYPES[kind]}"))

    def call(self, kind: type, function: str, *arguments: Any) -> Native:
        return Native(kind, self.call_as(TYPES[kind], function, *map(typed, arguments)))

    def call_as(self, result: str, function: str, *arguments: str) -> str:
        """Call an intrinsic, or a function of the C library. Each argument is a type and a value."""
        self.declarations.add(f"declare {result} @{function}({', '.join(x.partition(' ')[0] for x in arguments)})")
        return self.emit(f"call {result} @{function}({', '.join(arguments)})")

    def select(self, condition: Any, then: Any, otherwise: Any) -> Any:
        if type(condition) is bool:
            return then if condition else otherwise
        if (kind := kind_of(then)) is not kind_of(otherwise):
            raise Untranslatable("a number whose type depends on the call")
        return Native(kind, self.emit(f"select {typed(condition)}, {typed(then)}, {typed(otherwise)}"))

    def all(self, *conditions: Any) -> Any:
        return self._joined("and", True, conditions)

    def any(self, *conditions: Any) -> Any:
        return self._joined("or", False, conditions)

    def negated(self, condition: Any) -> Any:
        return not condition if type(condition) is bool else self.op(bool, "xor", condition, True)

    def require(self, condition: Any, message: str, kind: type[Exception]) -> None:
        """Unless `condition` holds, return 1 + the number of this assumption."""
        if condition is True:
            return
        assumption = Assumption(message, kind)
        if assumption not in self.assumptions:
            self.assumptions.append(assumption)
        passed = f"b{next(self._numbers)}"
        self.lines.append(f"  br {typed(condition)}, label %{passed}, label %no{self.assumptions.index(assumption)}")
        self._start(passed)

    def raise_if(self, condition: Any, cause: str, kind: type[Exception]) -> None:
        """An error of the user's arithmetic."""
        where = f" at {self.place.file}:{self.place.line}" if self.place else ""
        self.require(self.negated(condition), f"Arithmetic on Python scalars failed{where}: {cause}.", kind)

    def loop(self, test: Callable[..., Any], body: Callable[..., Sequence[Any]], *state: Any) -> list[Native]:
        """`while test(*state): state = body(*state)`."""
        head, turn, end = (f"b{next(self._numbers)}" for _ in range(3))
        before = self._block
        self.lines.append(f"  br label %{head}")
        self._start(head)
        first = len(self.lines)
        carried = [Native(kind_of(x), self.emit(f"phi {TYPES[kind_of(x)]} [{spelled(x)}, %{before}]")) for x in state]
        self.lines.append(f"  br {typed(test(*carried))}, label %{turn}, label %{end}")
        self._start(turn)
        for line, number in enumerate(body(*carried), first):
            self.lines[line] += f", [{spelled(number)}, %{self._block}]"
        self.lines.append(f"  br label %{head}")
        self._start(end)
        return carried

    def function(self, name: str, parameters: str) -> str:
        refusals = [f"no{number}:\n  ret i64 {number + 1}" for number in range(len(self.assumptions))]
        body = [*self.lines, "  ret i64 0", *refusals]
        head = f"define i64 @{name}({parameters}) nounwind{' noinline optnone' * (len(body) > _LONG)} {{"
        return "\n".join([*sorted(self.declarations), head, *body, "}", ""])

    def _start(self, block: str) -> None:
        self._block = block
        self.lines.append(f"{block}:")

    def _joined(self, name: str, neutral: bool, conditions: Sequence[Any]) -> Any:
        result: Any = neutral
        for condition in conditions:
            if condition is (not neutral):
                return condition
            if condition is not neutral:
                result = condition if result is neutral else self.op(bool, name, result, condition)
        return result


def spelled(number: Any) -> str:
    if type(number) is Native:
        return number.name
    if type(number) is float:
        return "0x" + struct.pack(">d", number).hex().upper()
    if type(number) is int and not LEAST <= number <= GREATEST:
        raise Untranslatable("arithmetic with an integer of more than 64 bits")
    return str(number).lower()


def typed(number: Any) -> str:
    if kind_of(number) not in TYPES:
        raise Untranslatable(f"this use of a {kind_of(number).__name__}")
    return f"{TYPES[kind_of(number)]} {spelled(number)}"

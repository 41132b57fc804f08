"""An LLVM function that computes with Python's numbers, and returns as soon as a requirement fails."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from llvmlite import ir

from fusile.errors import Place
from fusile.tools.exporting.emitting import DOUBLE, TRUTH, WORD, Function

LEAST, GREATEST = -(2**63), 2**63 - 1
TYPES: dict[type, ir.Type] = {bool: TRUTH, int: WORD, float: DOUBLE}
_LONG = 10_000
"""A loop's arithmetic is written out for each turn. Past this many instructions, optimising it would take seconds."""


class Untranslatable(Exception):
    """Native code cannot do this as Python does. The argument says what it is."""


class Assumption(NamedTuple):
    """A reason to refuse a call. `kind` is the class that Python raises for it."""

    message: str
    kind: type[Exception]


class Native(NamedTuple):
    """A `bool`, an `int` of 64 bits or a `float` that only the call knows."""

    kind: type
    value: ir.Value


class Complex(NamedTuple):
    real: Any
    imag: Any


def kind_of(number: Any) -> type:
    return number.kind if type(number) is Native else complex if type(number) is Complex else type(number)


class Code:
    """It writes into `f`. Wherever a method takes a number, that may be a `Native` or one of Python's own."""

    def __init__(self, f: Function) -> None:
        self.f = f
        self.place: Place | None = None
        """The user's line that is being translated."""
        self._refusals: dict[Assumption, ir.Block] = {}

    @property
    def assumptions(self) -> list[Assumption]:
        return list(self._refusals)

    def op(self, kind: type, name: str, left: Any, right: Any) -> Native:
        """An instruction on two numbers of one type, with no check. `name` is the builder's."""
        return Native(kind, getattr(self.f, name)(value_of(left), value_of(right)))

    def relate(self, sign: str, left: Any, right: Any) -> Native:
        """Compare two numbers of one type. Only `!=` holds of a NaN."""
        f = self.f
        compare = f.icmp_signed if kind_of(left) is not float else f.fcmp_unordered if sign == "!=" else f.fcmp_ordered
        return Native(bool, compare(sign, value_of(left), value_of(right)))

    def cast(self, kind: type, name: str, number: Any) -> Native:
        return Native(kind, getattr(self.f, name)(value_of(number), TYPES[kind]))

    def call(self, kind: type, function: str, *arguments: Any) -> Native:
        """Call an intrinsic, or a function of the C library."""
        return Native(kind, self.f.run(function, TYPES[kind], *map(value_of, arguments)))

    def select(self, condition: Any, then: Any, otherwise: Any) -> Any:
        if type(condition) is bool:
            return then if condition else otherwise
        if (kind := kind_of(then)) is not kind_of(otherwise):
            raise Untranslatable("a number whose type depends on the call")
        return Native(kind, self.f.select(*map(value_of, (condition, then, otherwise))))

    def all(self, *conditions: Any) -> Any:
        return self._joined("and_", True, conditions)

    def any(self, *conditions: Any) -> Any:
        return self._joined("or_", False, conditions)

    def negated(self, condition: Any) -> Any:
        return not condition if type(condition) is bool else self.op(bool, "xor", condition, True)

    def require(self, condition: Any, message: str, kind: type[Exception]) -> None:
        """Unless `condition` holds, return 1 + the number of this assumption."""
        if condition is True:
            return
        if (assumption := Assumption(message, kind)) not in self._refusals:
            self._refusals[assumption] = self.f.append_basic_block()
            ir.IRBuilder(self._refusals[assumption]).ret(WORD(len(self._refusals)))
        self.f.cbranch(value_of(condition), passed := self.f.append_basic_block(), self._refusals[assumption])
        self.f.position_at_end(passed)

    def raise_if(self, condition: Any, cause: str, kind: type[Exception]) -> None:
        """An error of the user's arithmetic."""
        where = f" at {self.place.file}:{self.place.line}" if self.place else ""
        self.require(self.negated(condition), f"Arithmetic on Python scalars failed{where}: {cause}.", kind)

    def loop(self, test: Callable[..., Any], body: Callable[..., Sequence[Any]], *state: Any) -> list[Native]:
        """`while test(*state): state = body(*state)`."""
        f, before = self.f, self.f.block
        head, turn, end = (f.append_basic_block() for _ in range(3))
        f.branch(head)
        f.position_at_end(head)
        carried = [Native(kind_of(x), f.phi(TYPES[kind_of(x)])) for x in state]
        f.cbranch(value_of(test(*carried)), turn, end)
        f.position_at_end(turn)
        for number, first, later in zip(carried, state, body(*carried), strict=True):
            number.value.add_incoming(value_of(first), before)
            number.value.add_incoming(value_of(later), f.block)
        f.branch(head)
        f.position_at_end(end)
        return carried

    def finish(self) -> None:
        self.f.ret(WORD(0))
        if sum(len(block.instructions) for block in self.f.function.blocks) > _LONG:
            self.f.function.attributes.update(["noinline", "optnone"])

    def _joined(self, name: str, neutral: bool, conditions: Sequence[Any]) -> Any:
        result: Any = neutral
        for condition in conditions:
            if condition is (not neutral):
                return condition
            if condition is not neutral:
                result = condition if result is neutral else self.op(bool, name, result, condition)
        return result


def value_of(number: Any) -> ir.Value:
    if type(number) is Native:
        return number.value
    if kind_of(number) not in TYPES:
        raise Untranslatable(f"this use of a {kind_of(number).__name__}")
    if type(number) is int and not LEAST <= number <= GREATEST:
        raise Untranslatable("arithmetic with an integer of more than 64 bits")
    return TYPES[type(number)](number)

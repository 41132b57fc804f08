"""The Python that runs on each call of a compiled function.

Tracing appends to it whatever it read and assumed, in order. Replaying those lines finds this call's operands, or
finds that the trace does not apply. Only names made here and literals made by `repr` enter the source; every other
object is reached through the namespace.
"""

from __future__ import annotations

import itertools
import keyword
from collections.abc import Callable, Iterable
from typing import Any

from fusile.backends.operands import out_of_memory
from fusile.dialects.sizes import Call, Size, terms_of
from fusile.errors import Place


class Miss:
    """What a script returns when an assumption of its trace does not hold."""

    def __init__(
        self, assumption: str, subject: object = None, kind: type[Exception] = ValueError, condition: str = ""
    ) -> None:
        self.assumption, self.kind, self.condition = assumption, kind, condition
        self.subject = subject
        """Set if the trace was specialised on a value that could change without end: equal for each such value."""


class Script:
    def __init__(self) -> None:
        self.lines: list[str] = []
        self.namespace: dict[str, Any] = {}
        self.leaves: dict[str, type] = {}
        """The class of each array and number that is read as a run-time value, by its variable."""
        self.computed: dict[str, tuple[type, Place | None]] = {}
        """The class of each result of the user's arithmetic, and its line. An export translates it by these."""
        self._constants: dict[int, str] = {}
        self._lists: dict[tuple[str, ...], list[str]] = {}
        self._variables: dict[str, str] = {}
        self._conditions: set[str] = set()
        self._numbers = itertools.count()

    def constant(self, value: object) -> str:
        """An expression for this very object."""
        if value is None or type(value) is bool or type(value) is int and 0 <= value < 2**64:
            return repr(value)
        if id(value) not in self._constants:
            name = self._constants[id(value)] = f"c{len(self._constants)}"
            self.namespace[name] = value
        return self._constants[id(value)]

    def names(self, names: list[str]) -> str:
        """An expression for an equal list. It is the same each time, so that a guard on it is made only once."""
        return self.constant(self._lists.setdefault(tuple(names), names))

    def fresh(self) -> str:
        return f"v{next(self._numbers)}"

    def unpack(self, expression: str, count: int) -> list[str]:
        """Variables for the items of a sequence, whose length must already be guarded."""
        names = [self.fresh() for _ in range(count)]
        self.lines += [f"{', '.join(names)}, = {expression}"] if names else []
        return names

    def let(self, expression: str) -> str:
        """A variable that holds `expression`, which must have no side effect."""
        if expression.isidentifier():
            return expression
        if expression not in self._variables:
            name = self._variables[expression] = self.fresh()
            self.lines.append(f"{name} = {expression}")
        return self._variables[expression]

    def variable_of(self, expression: str) -> str | None:
        return self._variables.get(expression)

    def definitions(self) -> dict[str, str]:
        """The expression that each variable from `let` holds."""
        return {variable: expression for expression, variable in self._variables.items()}

    def require(
        self, condition: str, assumption: str, subject: object = None, kind: type[Exception] = ValueError
    ) -> None:
        """Add a guard. `assumption` says in the user's words what it checks."""
        if condition not in self._conditions:
            self._conditions.add(condition)
            miss = self.constant(Miss(assumption, subject, kind, condition))
            self.lines.append(f"if not ({condition}): return {miss}")

    def require_call(self, condition: str, otherwise: str, assumption: str) -> None:
        """Unless `condition` holds, go on with the `args` and `kwargs` that `otherwise` gives, or miss on None."""
        self.lines += [
            f"if not ({condition}):",
            f"    if not (call := {otherwise}): return {self.constant(Miss(assumption, kind=TypeError))}",
            "    args, kwargs = call",
        ]

    def attribute(self, owner: str, name: str) -> str:
        if name.isascii() and name.isidentifier() and not keyword.iskeyword(name):
            return f"{owner}.{name}"
        return f"getattr({owner}, {self.constant(name)})"

    def call(self, function: Callable[..., Any], *arguments: str) -> str:
        return f"{self.constant(function)}({', '.join(arguments)})"

    def function(self, ending: list[str]) -> Callable[..., Any]:
        """A function of `(args, kwargs, launch)` that replays the lines so far, and then runs `ending`."""
        # A read that fails is a miss like any other: tracing again raises the error at the user's own line.
        failed = f"except Exception as error: return {self.call(_miss_for, 'error')}"
        body = ["try:", *(f"    {line}" for line in self.lines), failed, *ending]
        source = "\n    ".join(["def run(args, kwargs, launch):", *body])
        namespace = dict(self.namespace)
        exec(compile(source, "<frozen fusile call>", "exec"), namespace)
        return namespace.pop("run")

    def replay(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Miss | None, dict[str, Any]]:
        """Run the lines so far. It gives the miss, if there is one, and the value of each variable that was reached."""
        values: dict[str, Any] = {}
        return self.function(["finally: launch(locals())"])(args, kwargs, values.update), values


def _miss_for(error: Exception) -> Miss:
    if isinstance(error, MemoryError):  # An argument had to be copied, and would have to be for any other program.
        raise out_of_memory(str(error)) from None
    kind = type(error) if isinstance(error, ArithmeticError | ValueError) else TypeError
    return Miss(f"what it reads can be read and computed with ({type(error).__name__}: {error})", kind=kind)


def tuple_expression(items: Iterable[str]) -> str:
    return f"({''.join(f'{item}, ' for item in items)})"


def size_expression(size: Size, variables: dict[str, str]) -> str:
    """Python for `size`, given the variable that holds each symbol."""

    def spell(atom: str) -> str:
        if not isinstance(atom, Call):
            return variables[atom]
        left, right = size_expression(atom.left, variables), size_expression(atom.right, variables)
        return f"({left} // ({right} or 1))" if atom.function == "//" else f"{atom.function}({left}, {right})"

    terms = [
        " * ".join([str(coefficient)] * (coefficient != 1 or not atoms) + [spell(atom) for atom in atoms])
        for atoms, coefficient in terms_of(size)
    ]
    return terms[0] if len(terms) == 1 and terms[0].isalnum() else f"({' + '.join(terms)})"

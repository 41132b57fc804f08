"""Why a function compiled again: what a trace read, which of its assumptions a later call broke, and the record of it.

A call that finds its program runs none of this.
"""

from __future__ import annotations

import ast
import dis
import enum
import os
import re
from collections import deque
from collections.abc import Iterator
from types import CodeType, FunctionType
from typing import Any, NamedTuple

import numpy as np

from fusile.backends.triton.arrays import DeviceArray
from fusile.dialects.types import TensorType
from fusile.errors import Place
from fusile.frontend import trees
from fusile.frontend.places import user_place
from fusile.frontend.script import Miss, Script
from fusile.frontend.spec import Spec

_VARIABLE = re.compile(r"\bv\d+\b")
_SYMBOL = re.compile(r"`[^`]*`| at .*|\bn\d+\b")
"""A made-up symbol, unless it is in one of the user's names or in a path."""
_CONSTANT = re.compile(r"\bc\d+\b")
_LONGEST_FORMULA = 200
_FEW_ITEMS = 16
_MOST_RECORDS = 32


class _Read(NamedTuple):
    path: str
    summary: str
    is_static: bool
    reader: Place | CodeType | None
    """The line that read it first, or the function whose closure has it."""


class Reads:
    """What each of a script's variables is to the user, and what it held when the function was traced."""

    def __init__(self, script: Script) -> None:
        self._script, self._caller = script, user_place()
        self._reads: dict[str, _Read] = {}

    def note(self, variable: str, path: str, value: Any, is_static: bool, reader: CodeType | None) -> None:
        place = reader or user_place()
        self._reads[variable] = _Read(
            path, summary(value, is_static), is_static, None if place == self._caller else place
        )

    def paths(self, expression: str) -> list[str]:
        """The user's names for the values that an expression of the script is computed from."""
        return [self._reads[variable].path for variable in self._roots(expression)]

    def failure(self, args: tuple[Any, ...], kwargs: dict[str, Any], symbols: dict[str, str]) -> str | None:
        """The first guard that a call fails, in words. `symbols` has the variable of each size that we named."""
        miss, values = self._script.replay(args, kwargs)
        if not isinstance(miss, Miss):
            return None
        changes = []
        for variable in self._roots(miss.condition):
            path, old, is_static, reader = self._reads[variable]
            if variable in values and (new := summary(values[variable], is_static)) != old:
                line = _line_of(path, reader)
                changes.append(f"`{path}`{f', which {line} reads,' * bool(line)} was {old}, and is now {new}")
            elif not changes and miss.assumption.startswith(f"`{path}`") and (line := _line_of(path, reader)):
                changes.append(f"`{path}`, which {line} reads, has changed")
        assumption = self.assumption(miss, symbols)
        if not changes:
            return f"the last program assumed that {assumption}, which no longer holds"
        return f"{'; '.join(changes)}. The last program assumed that {assumption}"

    def assumption(self, miss: Miss, symbols: dict[str, str]) -> str:
        """What a guard checks, with the user's names in the place of the sizes that we named."""
        return _SYMBOL.sub(lambda found: self._in_users_terms(found[0], symbols), miss.assumption)

    def formula(self, condition: str, named: dict[str, str]) -> str | None:
        """A condition in the user's names, if it is short and plain. `named` has the sizes' names by variable."""
        names = {variable: read.path for variable, read in self._reads.items()} | named
        definitions = self._script.definitions()
        while inner := next((name for name in _VARIABLE.findall(condition) if name not in names), None):
            if inner not in definitions or len(condition) > _LONGEST_FORMULA:
                return None
            condition = f"({definitions[inner]})".join(re.split(rf"\b{inner}\b", condition))
        if _CONSTANT.search(condition):
            return None
        tidy = re.sub(r"\+ -(1 \* )?(?=\w)", "- ", ast.unparse(ast.parse(condition)))
        return _VARIABLE.sub(lambda found: names[found[0]], tidy)

    def _roots(self, expression: str) -> Iterator[str]:
        definitions, pending, seen = self._script.definitions(), _VARIABLE.findall(expression)[::-1], set()
        while pending:
            if (variable := pending.pop()) not in seen:
                seen.add(variable)
                if variable in self._reads:
                    yield variable
                else:
                    pending += _VARIABLE.findall(definitions.get(variable, ""))[::-1]

    def _in_users_terms(self, text: str, symbols: dict[str, str]) -> str:
        if text not in symbols:
            return text
        variable = symbols[text]
        expression = variable if variable in self._reads else self._script.definitions().get(variable, variable)
        if not self._reads.keys() >= set(_VARIABLE.findall(expression)):
            return "a size"
        return f"`{_VARIABLE.sub(lambda found: self._reads[found[0]].path, expression)}`"


class Recompiles:
    """The latest reasons for which one function compiled again. The function and its programs share it."""

    def __init__(self, name: str) -> None:
        self._name, self._count = name, 0
        self._records: deque[str] = deque(maxlen=_MOST_RECORDS)

    def add(self, reason: str) -> None:
        self._count += 1
        call = f"The call at {_short(*place[:2])}" if (place := user_place()) else "A call"
        self._records.append(f"  {self._count}. {call}: {reason}.")

    def __str__(self) -> str:
        """Empty if it has never recompiled."""
        if not self._count:
            return ""
        times = "once" if self._count == 1 else f"{self._count} times"
        latest = f", the last {_MOST_RECORDS} of them" * (self._count > _MOST_RECORDS)
        return "\n".join([f"`{self._name}` has recompiled {times}{latest} for:", *self._records])


def summary(value: Any, is_static: bool = False) -> str:
    """A few words for a value, found without running any of the user's code."""
    kind = type(value)
    if issubclass(kind, np.ndarray | DeviceArray | Spec):
        shown = is_static and kind is np.ndarray and value.size <= _FEW_ITEMS and not value.dtype.hasobject
        return f"{TensorType(value.shape, value.dtype)}" + (f" {trees.abridged(value.tolist())}" if shown else "")
    if kind is dict and all(type(key) is str for key in value):
        return f"a dict with the keys {trees.abridged(list(value))}"
    if kind in (tuple, list, dict, set):
        is_shown = kind is not dict and len(value) <= _FEW_ITEMS and all(map(trees.is_plain, value))
        return _abridged(value) if is_shown else f"a {kind.__name__} of length {len(value)}"
    if trees.is_plain(value):
        return _abridged(value)
    if issubclass(kind, enum.Enum):
        return f"{kind.__name__}.{value._name_}"
    if kind in (FunctionType, type, np.ufunc):
        return f"`{value.__name__}`"
    return f"a {kind.__name__}"


def _abridged(value: Any) -> str:
    try:
        return trees.abridged(value)
    except ValueError:
        return "a number too long to print"


def _line_of(path: str, reader: Place | CodeType | None) -> str:
    if not isinstance(reader, CodeType):
        return _short(*reader[:2]) if reader else ""
    uses = (each.positions for each in dis.get_instructions(reader) if each.argval == path and "LOAD" in each.opname)
    line = next((use.lineno for use in uses if use and use.lineno), reader.co_firstlineno)
    return _short(reader.co_filename, line)


def _short(file: str, line: int) -> str:
    return f"{os.path.basename(file)}:{line}"

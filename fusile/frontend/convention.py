"""Which arguments a traced call passed by position, which by keyword, and which it left to their defaults."""

from __future__ import annotations

import inspect
import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

from fusile.frontend import trees


class _Plan(NamedTuple):
    """Positions among a call's arguments, followed by its keywords' values and the function's defaults."""

    positional: list[int]
    keywords: list[tuple[str, int]]
    omitted: list[tuple[int, Any]]
    """What this call passes but the traced one left out, with the default that it must equal."""


class Convention:
    """Lets a program serve a call that binds the same parameters in another way."""

    def __init__(self, function: Callable[..., Any], count: int, keywords: list[str]) -> None:
        try:
            # A wrapper that takes `*args` can tell the spellings apart, whatever the function that it wraps takes.
            parameters = list(inspect.signature(function, follow_wrapped=False).parameters.values())
        except (TypeError, ValueError):
            parameters = []
        self._positional = [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
        self._only_positional = {p.name for p in parameters if p.kind is p.POSITIONAL_ONLY}
        self._named = {p.name for p in parameters if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)}
        self._defaults = {p.name: p.default for p in parameters if p.default is not p.empty}
        self._count, self._keywords = count, keywords
        self._extra_keywords = [key for key in keywords if key not in self._named]
        self._passed = {*self._positional[:count], *keywords}
        self._plans: dict[tuple[Any, ...], _Plan | None] = {}

    def respell(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[list[Any], dict[str, Any]] | None:
        """The same call, spelled as the traced one was. None if it cannot be."""
        spelling = len(args), *kwargs
        if spelling not in self._plans:
            self._plans[spelling] = self._plan(len(args), list(kwargs))
        if (plan := self._plans[spelling]) is None:
            return None
        values = *args, *kwargs.values(), *self._defaults.values()
        for position, default in plan.omitted:
            if values[position] is not default and not (
                trees.is_plain(default) and trees.same(values[position], default)
            ):
                return None
        keywords = {key: values[position] for key, position in plan.keywords} if plan.keywords else {}
        return list(map(values.__getitem__, plan.positional)), keywords

    def _plan(self, count: int, keywords: list[str]) -> _Plan | None:
        given, extra = dict(zip(self._positional, range(count))), range(len(self._positional), count)
        if (
            len(extra) != max(self._count - len(self._positional), 0)
            or [key for key in keywords if key not in self._named] != self._extra_keywords
            or any(key in given or key in self._only_positional for key in keywords)
        ):
            return None
        given.update(zip(keywords, itertools.count(count)))
        found = dict(zip(self._defaults, itertools.count(count + len(keywords)))) | given
        omitted = given.keys() - self._passed
        if not self._passed <= found.keys() or not omitted <= self._defaults.keys():
            return None
        return _Plan(
            [*(found[name] for name in self._positional[: self._count]), *extra],
            [(key, found[key]) for key in self._keywords],
            [(given[name], self._defaults[name]) for name in omitted],
        )

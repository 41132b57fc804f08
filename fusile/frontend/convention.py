"""Which arguments a traced call passed by position, which by keyword, and which it left to their defaults."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any

from fusile.frontend import trees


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

    def respell(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[tuple[Any, ...], dict[str, Any]] | None:
        """The same call, spelled as the traced one was. None if it cannot be."""
        given, extra = dict(zip(self._positional, args)), args[len(self._positional) :]
        if (
            len(extra) != max(self._count - len(self._positional), 0)
            or [key for key in kwargs if key not in self._named] != self._extra_keywords
            or any(key in given or key in self._only_positional for key in kwargs)
        ):
            return None
        given.update(kwargs)
        values = self._defaults | given
        if not self._passed <= values.keys() or not all(
            self._is_default(k, given[k]) for k in given.keys() - self._passed
        ):
            return None
        positional = [values[name] for name in self._positional[: self._count]]
        return (*positional, *extra), {key: values[key] for key in self._keywords}

    def _is_default(self, name: str, value: Any) -> bool:
        if name not in self._defaults:
            return False
        return value is self._defaults[name] or trees.is_plain(value) and trees.same(value, self._defaults[name])

"""Reading a file's metadata by the type that each entry must have."""

from __future__ import annotations

import math
import reprlib
from collections.abc import Callable
from typing import Any

import numpy as np

from fusile.models.gguf.files import GGUFFile
from fusile.nn.errors import BadValue, bad_value

REQUIRED: Any = object()


class Metadata:
    """The entries whose keys start with `prefix`. It remembers which were asked for, so the rest can be refused."""

    def __init__(self, file: GGUFFile, prefix: str) -> None:
        self._path, self._prefix = file.path, prefix
        self._values = {key.removeprefix(prefix): x for key, x in file.metadata.items() if key.startswith(prefix)}
        self._asked: set[str] = set()

    def get(self, key: str, default: Any, kind: str, fits: Callable[[Any], Any]) -> Any:
        self._asked.add(key)
        if key not in self._values:
            if default is REQUIRED:
                raise bad_value(f"{self._path} lacks the metadata `{self._prefix}{key}`.", "convert the model again.")
            return default
        if not fits(self._values[key]):
            raise self.error(key, f"it must be {kind}")
        return self._values[key]

    def count(self, key: str, default: Any = REQUIRED, least: int = 1) -> int:
        return self.get(key, default, f"an integer of at least {least}", lambda x: type(x) is int and x >= least)

    def number(self, key: str, default: Any = REQUIRED) -> float:
        return self.get(key, default, "a number of at least 0", lambda x: type(x) in (int, float) and 0 <= x < math.inf)

    def flag(self, key: str, default: bool) -> bool:
        return self.get(key, default, "true or false", lambda x: isinstance(x, bool))

    def text(self, key: str, default: Any = REQUIRED) -> str:
        return self.get(key, default, "a string", lambda x: isinstance(x, str))

    def choice(self, key: str, allowed: Any, default: Any = REQUIRED) -> str:
        if (value := self.text(key, default)) not in allowed:
            raise self.error(key, f"fusile has only {', '.join(sorted(allowed))}")
        return value

    def strings(self, key: str, default: Any = REQUIRED) -> list[str]:
        # All items of a list have one type.
        return self.get(key, default, "strings", lambda x: isinstance(x, list) and (not x or isinstance(x[0], str)))

    def numbers(self, key: str, length: int, default: Any = REQUIRED) -> np.ndarray:
        return self.get(key, default, f"{length:,} numbers", lambda x: isinstance(x, np.ndarray) and len(x) == length)

    def require(self, key: str, harmless: Any) -> None:
        """Refuse an option that is not built, unless its value changes nothing."""
        self._asked.add(key)
        value = self._values.get(key, harmless)
        if isinstance(value, np.ndarray | list) or value != harmless:
            raise self.error(key, f"fusile has built only {harmless!r}")

    def ignore(self, *keys: str) -> None:
        self._asked.update(keys)

    def refuse_the_rest(self) -> None:
        for key in sorted(self._values.keys() - self._asked):
            raise self.error(key, "fusile has not built that option, which may change the answer")

    def error(self, key: str, cause: str) -> BadValue:
        return bad_value(f"`{self._prefix}{key}` in {self._path} is {reprlib.repr(self._values[key])}, but {cause}.")

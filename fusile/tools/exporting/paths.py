"""Paths, which spell where a value is in the arguments or the result: `model.layers[0].w`."""

from __future__ import annotations

import re
from collections.abc import Iterable

_STEP = re.compile(r"""\.\w+|\[(?:'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*"|[^]])*\]""")


def is_under(path: str, root: str) -> bool:
    return path.startswith(root) and path[len(root) : len(root) + 1] in ("", ".", "[")


def root_of(path: str, roots: Iterable[str]) -> str | None:
    return max((root for root in roots if is_under(path, root)), key=len, default=None)


def steps(path: str, root: str) -> list[str]:
    return _STEP.findall(path[len(root) :])

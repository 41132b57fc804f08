"""Write docs/functions.md from what the frontend has registered. `make docs` runs this."""

from __future__ import annotations

import importlib
import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from fusile.frontend.arrays import Tracer
from fusile.frontend.arrays.dispatch import ATTRIBUTES, METHODS
from fusile.frontend.numpy import lookup

PAGE = Path(__file__).parents[1] / "docs" / "functions.md"
SERIES = ("polynomial", "chebyshev", "hermite", "hermite_e", "laguerre", "legendre")
MODULES = (
    "numpy",
    "numpy.fft",
    "numpy.lib.stride_tricks",
    "numpy.linalg",
    *(f"numpy.polynomial.{name}" for name in SERIES),
    "scipy.fft",
    "scipy.special",
)
REFUSED = (np.shares_memory, np.may_share_memory)
"""Registered only so as to say why not."""

INTRODUCTION = """\
# Supported functions

<!-- `make docs` writes this page. Each name has its own line, so that branches merge. -->

These take arrays that depend on a compiled function's arguments. So do all operators, and scalar types, as in
`np.float32(x)`. [NumPy in a compiled function](numpy.md) has the few keywords that are refused, and the differences.
"""


def entry_point(member: Any) -> Any:
    """What the frontend is asked for. An object such as `np.r_` is used by indexing it."""
    return member if callable(member) else getattr(type(member), "__getitem__", None)


def is_scalar_type(member: Any) -> bool:
    return isinstance(member, type) and issubclass(member, np.generic)


def supported(module: str) -> dict[str, Any]:
    members = vars(importlib.import_module(module))
    found = {name: entry_point(member) for name, member in members.items() if not is_scalar_type(member)}
    return {name: entry for name, entry in found.items() if name[0] != "_" and lookup(entry) and entry not in REFUSED}


def rows() -> Iterator[tuple[str, list[str]]]:
    for initial, names in itertools.groupby(sorted(supported("numpy")), key=lambda name: name[0]):
        yield f"numpy: {initial}", list(names)
    for module in MODULES[1:]:
        yield module, sorted(supported(module))
    own = [name for name in dir(Tracer) if hasattr(np.ndarray, name)]
    for title, names in (("Array attributes", [*ATTRIBUTES, *own]), ("Array methods", METHODS)):
        yield title, sorted(name for name in set(names) if name[0] != "_")


def page() -> str:
    lines = [INTRODUCTION, "<table>"]
    for title, names in rows():
        if names:
            lines += [f"<tr><th>{title}</th><td>", "", *(f"`{name}`" for name in names), "", "</td></tr>"]
    return "\n".join([*lines, "</table>", ""])


if __name__ == "__main__":
    PAGE.write_text(page(), "utf-8")

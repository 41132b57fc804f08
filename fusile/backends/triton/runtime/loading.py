"""Importing Triton, and turning generated source into its functions."""

from __future__ import annotations

import hashlib
import linecache
import os
import re
import threading
from types import ModuleType
from typing import Any

from fusile.errors import make_error

_OLDEST = 3, 6
_locks: dict[tuple[str, int], threading.RLock] = {}


def lock(subject: str) -> threading.RLock:
    """The lock on something that belongs to the whole process, such as the settings that a compile changes in Triton.

    A forked child gets its own, since a thread that it lacks may hold the parent's.
    """
    return _locks.setdefault((subject, os.getpid()), threading.RLock())


def import_triton() -> ModuleType:
    fix = "run `pip install '.[gpu]'` in fusile's folder, or `pip install 'triton>=3.6'`. Triton has wheels for Linux."
    try:
        import triton
    except ImportError as error:
        raise make_error(f"GPU targets need Triton, which cannot be imported: {error}.", fix, ImportError) from None
    if tuple(map(int, re.findall(r"\d+", triton.__version__)[:2])) < _OLDEST:
        raise make_error(f"GPU targets need Triton 3.6 or later, and this is {triton.__version__}.", fix, ImportError)
    return triton


def load(source: str) -> dict[str, Any]:
    """The globals of `source`, run as a module. Triton reads a function's text, so `linecache` is told of it."""
    import_triton()
    file = f"<fusile kernels {hashlib.sha256(source.encode()).hexdigest()[:12]}>"
    linecache.cache[file] = len(source), None, source.splitlines(keepends=True), file
    namespace: dict[str, Any] = {"__name__": "kernels"}
    exec(compile(source, file, "exec"), namespace)
    return namespace

"""Telling the user's code from the libraries that it calls."""

from __future__ import annotations

import functools
import os
import sys
import sysconfig
import traceback
from pathlib import PurePath
from types import FrameType

from fusile.errors import Place

_OWN = os.path.dirname(os.path.dirname(__file__)) + os.sep
_COMPILER = ("dialects", "passes", "backends", "frontend", "tools", "tree", "errors", "__init__", "__main__")
"""Any other part of fusile is written over its public interface, so is traced as the user's code is."""
_STANDARD = tuple({sysconfig.get_path("stdlib") + os.sep, os.path.dirname(os.__file__) + os.sep, "<frozen "})
_INSTALLED = ("site-packages", "dist-packages")
_NUMERIC = ("numpy", "scipy", "ml_dtypes")
_PORTABLE = frozenset({"array_api_compat", "array_api_extra"})
"""SciPy has copies of these. They are plain Python over any array, so are rewritten, but no error points into them."""


def is_own_file(file: str) -> bool:
    return file.startswith(_OWN)


@functools.lru_cache(maxsize=4096)
def is_library_file(file: str) -> bool:
    """Whether `file` belongs to the compiler, NumPy, SciPy or the standard library. Any other is the user's."""
    if is_own_file(file):
        return PurePath(PurePath(file.removeprefix(_OWN)).parts[0]).stem in _COMPILER
    parts = PurePath(file).parts
    packages = [package for folder, package in zip(parts, parts[1:]) if folder in _INSTALLED]
    if packages and not _PORTABLE.isdisjoint(parts):
        return False
    return packages[-1] in _NUMERIC if packages else file.startswith(_STANDARD)


def is_library_module(name: str | None) -> bool:
    package, _, rest = (name or "").partition(".")
    if package == "fusile":
        return not rest or rest.partition(".")[0] in _COMPILER
    if not _PORTABLE.isdisjoint(rest.split(".")):
        return False
    if package in _NUMERIC or package in sys.builtin_module_names:
        return package != "__main__"
    return package in sys.stdlib_module_names and is_library_file(
        getattr(sys.modules.get(package), "__file__", None) or _STANDARD[0]
    )


def is_library_class(kind: type) -> bool:
    # Before Python 3.12, what `dataclasses.make_dataclass` makes claims to be from `types`.
    is_made = kind.__module__ == "types" and hasattr(kind, "__dataclass_fields__")
    return not is_made and is_library_module(kind.__module__)


@functools.lru_cache(maxsize=4096)
def _is_hidden(file: str) -> bool:
    return is_own_file(file) or is_library_file(file) or not _PORTABLE.isdisjoint(PurePath(file).parts)


def user_frame() -> FrameType | None:
    frame: FrameType | None = sys._getframe(2)
    while frame is not None and _is_hidden(frame.f_code.co_filename):
        frame = frame.f_back
    return frame


def user_place() -> Place | None:
    """The innermost line of the user's code that is running."""
    frame = user_frame()
    return frame and Place(frame.f_code.co_filename, frame.f_lineno or 0, frame.f_code.co_name)


def user_place_of(error: BaseException) -> Place | None:
    """The innermost traced line of the user's that `error` has passed through, or else the one that is running."""
    for frame, line in reversed(list(traceback.walk_tb(error.__traceback__))):
        # Only a private copy has globals of another type. Cython and dataclasses make frames that no file gives away.
        if not _is_hidden(frame.f_code.co_filename) and type(frame.f_globals) is not dict:
            return Place(frame.f_code.co_filename, line, frame.f_code.co_name)
    return user_place()

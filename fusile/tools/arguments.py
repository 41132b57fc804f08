"""Functions and their arguments, as the command line spells them."""

from __future__ import annotations

import ast
import contextlib
import importlib.machinery
import importlib.util
import re
import sys
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from fusile.dialects.types import is_inexact
from fusile.errors import Error, TraceError
from fusile.frontend.spec import Spec

_KEYWORD = re.compile(r"(?:([^\W\d]\w*)=)?(.*)", re.DOTALL)
_TYPE = re.compile(r"\s*(\w+)\s*\[(.*)\]\s*")


def load_function(text: str) -> Callable[..., Any]:
    """Import the file of `file.py:name`, and find the function. The name may have dots."""
    file, _, name = text.rpartition(":")
    if not file or not name:
        raise Error(f"{text!r} does not name a function: write it as file.py:name")
    path = Path(file).expanduser().absolute()
    if not path.is_file():
        raise Error(f"there is no file {file}")
    module_name = path.stem if path.stem not in sys.modules else f"<{path.stem}>"
    loader = importlib.machinery.SourceFileLoader(module_name, str(path))
    spec = importlib.util.spec_from_file_location(module_name, path, loader=loader)
    assert spec is not None
    found: Any = importlib.util.module_from_spec(spec)
    sys.modules[module_name] = found
    sys.path.insert(0, str(path.parent))  # As Python does for a script.
    try:
        loader.exec_module(found)
    except SystemExit:
        raise Error(f'{file} exits when imported: put its script under `if __name__ == "__main__":`') from None
    functions = [
        key
        for key, value in vars(found).items()
        if callable(value) and getattr(value, "__module__", None) == module_name
    ]
    for part in name.split("."):
        if not hasattr(found, part):
            raise Error(f"{file} has no {name!r}; it defines {', '.join(functions) or 'no function'}")
        found = getattr(found, part)
    if not callable(found):
        raise Error(f"{name} in {file} is a {type(found).__name__}, not a function")
    return found


def parse_arguments(
    texts: Sequence[str], sizes: Sequence[str], filled: bool, period: int | None = None
) -> tuple[list[Any], dict[str, Any]]:
    """The positional and keyword arguments. A type gives a `Spec`, or if `filled`, an array of random values.

    Those repeat after `period` elements, if that is given.
    """
    values, rng = dict(map(_size, sizes)), np.random.default_rng(0)
    args: list[Any] = []
    kwargs: dict[str, Any] = {}
    unused = set(values)
    for text in texts:
        keyword, spelling = _KEYWORD.findall(text)[0]
        try:
            value = _value(spelling)
            if type(value) is Spec:
                unused -= set(value.shape)
                value = _with_sizes(value, values)
                value = _random_array(value, rng, period) if filled else value
        except TraceError as error:
            raise Error(f"--arg {text}: {error.cause} Fix: {error.fix}") from None
        except (Error, ValueError, MemoryError) as error:
            raise Error(f"--arg {text}: {' '.join(str(error).split())}") from None
        if keyword in kwargs:
            raise Error(f"--arg {text}: {keyword} is given twice")
        kwargs.update({keyword: value}) if keyword else args.append(value)
    if unused:
        raise Error(f"--size sets {', '.join(sorted(unused))}, which no --arg uses")
    return args, kwargs


def _size(text: str) -> tuple[str, int]:
    if not (match := re.fullmatch(r"\s*(\w+)\s*=\s*(\d+(?:_\d+)*)\s*", text)):
        raise Error(f"--size {text}: write a name and a whole number, as in B=64")
    return match[1], int(match[2])


def _value(text: str) -> Any:
    if text.lower().endswith(".npy"):
        return _read_array(text)
    if match := _TYPE.fullmatch(text):
        entries = [entry.strip() for entry in match[2].strip().removesuffix(",").split(",")] if match[2].strip() else []
        return Spec([int(entry) if re.fullmatch(r"-?\d+(_\d+)*", entry) else entry for entry in entries], match[1])
    for parse in (ast.literal_eval, float, complex):
        with contextlib.suppress(ValueError, SyntaxError, TypeError, RecursionError):
            return parse(text)
    raise Error("expected a type such as 'float32[B,19]', a .npy file, or a Python literal such as 0.5")


def _read_array(file: str) -> np.ndarray:
    try:
        with Path(file).expanduser().open("rb") as stream:
            return np.lib.format.read_array(stream, allow_pickle=False)
    except OSError as error:
        raise Error(error.strerror or str(error)) from None
    except Exception as error:  # A damaged header can fail in any of Python's parsers.
        raise Error(f"it is not a whole .npy file of numbers: {error}") from None


def _with_sizes(spec: Spec, values: Mapping[str, int]) -> Spec:
    return Spec([values.get(size, size) if isinstance(size, str) else size for size in spec.shape], spec.dtype)


def _random_array(spec: Spec, rng: np.random.Generator, period: int | None) -> np.ndarray:
    """Floats are in [0, 1), where most functions are defined. Integers are 0 or 1, which suits them as indices."""
    if unset := [size for size in spec.shape if isinstance(size, str)]:
        raise Error(f"a run needs the value of {unset[0]}: add --size {unset[0]}=64")
    shape = tuple(map(int, spec.shape))
    drawn = period or shape
    values = np.asarray(rng.random(drawn) if is_inexact(spec.dtype) else rng.integers(2, size=drawn), spec.dtype)
    if spec.dtype.kind == "c":
        values.imag = rng.random(drawn)
    return np.resize(values, shape) if period else values

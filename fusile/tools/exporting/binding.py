"""Finding an export's inputs in the arguments of a call from Python, and checking them as a `Program` would."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from fusile.backends.operands import PLAIN_ARRAYS
from fusile.dialects import sizes
from fusile.dialects.types import TensorType
from fusile.errors import Error, make_error
from fusile.frontend.donation import is_ours
from fusile.frontend.recompiles import summary
from fusile.tools.exporting import paths, structure
from fusile.tools.exporting.interface import NUMBER_DTYPES, Parameter, Role

_MISSING = object()
_NUMBER_TYPES = {dtype: kind for kind, dtype in NUMBER_DTYPES.items()}


class Binder:
    """Made from the manifest's entry `function`."""

    def __init__(self, function: dict[str, Any]) -> None:
        self._name, self._positional = function["name"], function["positional"]
        self._roots = [*self._positional, *function["keywords"]]
        self._root_set = frozenset(self._roots)
        self._constants, self._lengths = function["constants"], function["lengths"]
        inputs = [p["path"] for p in function["parameters"] if p["role"] not in (Role.OUTPUT, Role.SIZE)]
        self._steps: dict[str, tuple[str, str]] = {}
        """For the path of each part, after its owner's: that owner's path, and the step from there."""
        for path in (*inputs, *self._constants, *self._lengths, *_arguments_in(function["result"])):
            owner = paths.root_of(path, self._roots) or path
            for step in paths.steps(path, owner):
                self._steps[owner + step] = owner, step
                owner += step

    def parts(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
        """By path, each part of the arguments that the function reads."""
        parts = dict(zip(self._positional, args), **kwargs)
        if len(args) + len(kwargs) != len(self._roots) or parts.keys() != self._root_set:
            by_keyword = (f"{name}=" for name in self._roots[len(self._positional) :])
            cause = f"{self._name}() takes {', '.join([*self._positional, *by_keyword]) or 'no argument'}"
            raise make_error(f"{cause}, and nothing else.", "pass what it was compiled for.", TypeError)
        keyed: dict[str, dict[str, Any]] = {}
        for path, (owner, step) in self._steps.items():
            if step[0] == ".":
                parts[path] = getattr(parts[owner], step[1:], _MISSING)
            else:
                parts[path] = (keyed.get(owner) or keyed.setdefault(owner, _items(parts[owner]))).get(step, _MISSING)
            if parts[path] is _MISSING:
                raise _unfit(f"`{owner}` is {summary(parts[owner])}, and has no `{step}`", TypeError)
        for path, length in self._lengths.items():
            if not isinstance(parts[path], Sequence | Mapping) or len(parts[path]) != length:
                raise _unfit(f"`{path}` is {summary(parts[path])}, and not a container of {length}", ValueError)
        for path, expected in self._constants.items():
            if (found := structure.fingerprint(parts[path])) != expected:
                raise _unfit(f"`{path}` is {found}, not {expected}", ValueError)
        return parts


class Input:
    """Turns what is passed for a parameter into an array that C can take: the value itself, where that will do."""

    def __init__(self, parameter: Parameter) -> None:
        self._parameter, self.path, (self._shape, self._dtype) = parameter, parameter.path, parameter.type
        self._names = [sizes.name_of(size) for size in self._shape]
        self._named_axes = [(axis, name) for axis, name in enumerate(self._names) if name]
        self._number_type = _NUMBER_TYPES[self._dtype] if parameter.role is Role.NUMBER else None
        self._is_written = parameter.is_written

    def as_buffer(self, value: Any, known: dict[str, int]) -> np.ndarray:
        """`known` gains the sizes that `value` shows."""
        parameter, path, dtype = self._parameter, self.path, self._dtype
        if self._number_type:
            return self._number(value, self._number_type)
        if type(value) not in PLAIN_ARRAYS and not isinstance(value, np.generic):
            raise _unfit(f"`{path}` is a {type(value).__name__}, not a {parameter.type}", TypeError)
        shape, expected = value.shape, list(self._shape)
        for axis, name in self._named_axes:
            if axis < len(shape):
                expected[axis] = known.setdefault(name, shape[axis])
        has_dtype = value.dtype == dtype or not value.dtype.isnative and value.dtype.newbyteorder("=") == dtype
        if not has_dtype or shape != tuple(expected):
            bound = "".join(f", {name} = {known[name]}" for name in dict.fromkeys(self._names) if name in known)
            cause = f"`{path}` is a {TensorType(shape, value.dtype)}, not a {parameter.type}{bound}"
            raise _unfit(cause, ValueError if has_dtype else TypeError)
        if self._is_written:
            is_read_only = isinstance(value, np.generic) or not value.flags.writeable
            if parameter.is_donated and (is_read_only or not is_ours(value)):
                return np.array(value, dtype, order="C")
            if is_read_only:
                raise _unfit(f"`{path}`, which the function writes, is read-only", ValueError)
        return np.asarray(value, dtype, "C")

    def _number(self, value: Any, kind: type) -> np.ndarray:
        if type(value) is not kind:
            raise _unfit(f"`{self.path}` is of type {type(value).__name__}, not {kind.__name__}", TypeError)
        try:
            return np.array(value, self._dtype)
        except OverflowError:
            raise _unfit(f"`{self.path}` does not fit in 64 bits", OverflowError) from None


def _items(container: Any) -> dict[str, Any]:
    if isinstance(container, Mapping):
        return {f"[{key!r}]": item for key, item in container.items()}
    return {f"[{n}]": item for n, item in enumerate(container)} if isinstance(container, Sequence) else {}


def _arguments_in(entry: dict[str, Any]) -> Iterator[str]:
    if "argument" in entry:
        yield entry["argument"]
    for _, item in entry.get("items", ()):
        yield from _arguments_in(item)


def _unfit(cause: str, kind: type[Exception]) -> Error:
    fix = "pass what it was compiled for, or export one more program."
    return make_error(f"This program does not fit its arguments: {cause}.", fix, kind)

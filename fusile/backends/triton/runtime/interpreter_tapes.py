"""Running a builtin of Triton's language.

Triton's front end takes ten times as long to type an op as NumPy takes to do it. What it asks of the builder depends
only on the types of the operands, so those calls are recorded once, and played back from then on.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import triton.language as tl
from triton.language.semantic import TritonSemantic

from fusile.backends.triton.runtime.interpreter_ops import Builder

_MOST_TAPES = 2**14


class _Slot(int):
    """Stands for a handle. The operands' are numbered first, then the result of each step."""


class _Tape(NamedTuple):
    steps: list[tuple[Any, tuple[Any, ...]]]
    """Methods of the builder, and their arguments."""
    result: Any


class _Recorder:
    """A builder that makes types and constants, and only notes each op."""

    def __init__(self, builder: Builder, operands: int) -> None:
        self._builder, self._operands = builder, operands
        self.steps: list[tuple[Any, tuple[Any, ...]]] = []

    def __getattr__(self, name: str) -> Any:
        def record(*args: Any) -> _Slot:
            self.steps.append((getattr(Builder, name), args))
            return _Slot(self._operands + len(self.steps) - 1)

        return record if name.startswith("create_") else getattr(self._builder, name)


_tapes: dict[tuple[Any, ...], _Tape] = {}


def run_builtin(builder: Builder, function: Any, args: Sequence[Any], keywords: Mapping[str, Any]) -> Any:
    key, handles = [function, *keywords], []
    for value in (*args, *keywords.values()):
        if isinstance(value, tl.tensor):
            key.append(value.type.name)
            handles.append(value.handle)
        else:
            key.append(repr(value))
    if (tape := _tapes.get(tuple(key))) is None:
        if len(_tapes) >= _MOST_TAPES:
            _tapes.clear()
        tape = _tapes[tuple(key)] = _record(_Recorder(builder, len(handles)), function, args, keywords)
    for method, operands in tape.steps:
        handles.append(method(builder, *_filled(operands, handles)))
    return _rebuilt(tape.result, handles)


def _record(recorder: _Recorder, function: Any, args: Sequence[Any], keywords: Mapping[str, Any]) -> _Tape:
    slots = map(_Slot, range(len(args) + len(keywords)))

    def stand_in(value: Any) -> Any:
        return tl.tensor(next(slots), value.type) if isinstance(value, tl.tensor) else value

    args, keywords = [stand_in(arg) for arg in args], {name: stand_in(value) for name, value in keywords.items()}
    return _Tape(recorder.steps, function(*args, **keywords, _semantic=TritonSemantic(recorder)))


def _filled(args: Sequence[Any], handles: list[Any]) -> list[Any]:
    return [handles[x] if type(x) is _Slot else _filled(x, handles) if type(x) is list else x for x in args]


def _rebuilt(result: Any, handles: list[Any]) -> Any:
    if isinstance(result, tl.tensor):
        if type(result.handle) is not _Slot:
            return result
        tensor = object.__new__(tl.tensor)
        tensor.__dict__ = {**result.__dict__, "handle": handles[result.handle]}
        return tensor
    return tuple(_rebuilt(part, handles) for part in result) if isinstance(result, tuple | tl.tuple) else result

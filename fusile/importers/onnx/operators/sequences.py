"""Sequences, which are lists whose lengths are known while tracing, and optionals."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from fusile.importers.onnx.operators.slicing import parts_of
from fusile.importers.onnx.registry import operator
from fusile.nn.module import Array

_Position = int | list[int]


@operator("SequenceEmpty", since=11)
def sequence_empty(*, dtype: int = 1) -> list[Array]:
    return []


@operator("SequenceConstruct", since=11)
def sequence_construct(*tensors: Array) -> list[Array]:
    return list(tensors)


@operator("SequenceLength", since=11)
def sequence_length(sequence: list[Array]) -> Array:
    return np.array(len(sequence), np.int64)


@operator("SequenceAt", since=11, known=("position",))
def sequence_at(sequence: list[Array], position: _Position) -> Array:
    return sequence[_index(position, sequence)]


@operator("SequenceInsert", since=11, known=("position",))
def sequence_insert(sequence: list[Array], tensor: Array, position: _Position | None = None) -> list[Array]:
    if sequence and sequence[0].dtype != tensor.dtype:
        raise TypeError(f"a sequence of {sequence[0].dtype} cannot hold {tensor.dtype}")
    index = len(sequence) if position is None else _index(position, sequence, past_end=True)
    return [*sequence[:index], tensor, *sequence[index:]]


@operator("SequenceErase", since=11, known=("position",))
def sequence_erase(sequence: list[Array], position: _Position | None = None) -> list[Array]:
    index = _index(-1 if position is None else position, sequence)
    return [*sequence[:index], *sequence[index + 1 :]]


def _index(position: _Position, sequence: list[Array], past_end: bool = False) -> int:
    (index,) = position if isinstance(position, list) else (position,)
    if not -len(sequence) <= index < len(sequence) + past_end:
        raise IndexError(f"the position {index} is out of range for a sequence of {len(sequence)}")
    return index + len(sequence) if index < 0 else index


@operator("SplitToSequence", since=11, known=("split",))
def split_to_sequence(data: Array, split: _Position | None = None, *, axis: int = 0, keepdims: int = 1) -> list[Array]:
    length = data.shape[normalize_axis_index(axis, data.ndim)]
    if isinstance(split, list):
        return parts_of(data, split, axis)
    size = 1 if split is None else split
    if size < 1:
        raise ValueError(f"its parts cannot be {size} long")
    parts = parts_of(data, [min(size, length - start) for start in range(0, length, size)], axis)
    return parts if keepdims or split is not None else [np.squeeze(part, axis) for part in parts]


@operator("ConcatFromSequence", since=11)
def concat_from_sequence(sequence: list[Array], *, axis: int, new_axis: int = 0) -> Array:
    return np.stack(sequence, axis) if new_axis else np.concatenate(sequence, axis)


@operator("SequenceMap", since=17)
def sequence_map(sequence: list[Array], *others: Any, body: Callable[..., Any], outputs: int) -> tuple[Any, ...]:
    columns = [other if isinstance(other, list) else [other] * len(sequence) for other in others]
    if any(len(column) != len(sequence) for column in columns):
        raise ValueError("its sequences differ in length")
    results = [body(*row, turn=turn) for turn, row in enumerate(zip(sequence, *columns))]
    return tuple([result[number] for result in results] for number in range(outputs))


@operator("Optional", since=15)
def optional(value: Any = None, *, type: None = None) -> Any:
    return value


@operator("OptionalHasElement", since=15)
def optional_has_element(value: Any = None) -> Array:
    return np.array(value is not None)


@operator("OptionalGetElement", since=15)
def optional_get_element(value: Any) -> Any:
    if value is None:
        raise ValueError("the optional is empty")
    return value

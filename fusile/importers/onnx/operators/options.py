"""Reading the attributes and the known inputs of an operator."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, TypeVar

from fusile.importers.onnx.errors import Unsupported
from fusile.nn.errors import bad_value

T = TypeVar("T")


def chosen(attribute: str, value: str, meanings: Mapping[str, T]) -> T:
    """What a string attribute stands for."""
    if value not in meanings:
        raise Unsupported(f"the {attribute} {value!r}")
    return meanings[value]


def only(name: str, value: Any) -> Any:
    """The number in a known input, which exporters write either with no axes or with one."""
    while isinstance(value, list):
        if len(value) != 1:
            raise bad_value(f"The input `{name}` must hold one number, but holds {len(value)}.")
        (value,) = value
    return value

"""What a layer returns for inputs of some shapes, found by tracing it. No array is made, and nothing is compiled."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Callable
from typing import Any, NoReturn

import numpy as np

import fusile as fs
from fusile.nn.errors import bad_value
from fusile.nn.graph.merge import Merge, Shape, listed_arrays

_PROBES = (16, 32), (2, 4), (256, 512)
"""Pairs of values for the free sizes. The later ones are for a layer that has a greatest size, or a least one."""


class Type:
    """Stands for an array. It is no dataclass, so that it is a leaf of the tuple that a layer may return."""

    def __init__(self, shape: Shape, dtype: Any) -> None:
        self.shape, self.dtype = shape, dtype

    def __repr__(self) -> str:
        return str(self.shape)


class _Traced(Exception):
    """Ends a trace before the compiler gets it."""

    def __init__(self, arrays: list[tuple[Any, Any]], is_tuple: bool) -> None:
        self.arrays, self.is_tuple = arrays, is_tuple


def result_of(layer: Callable[..., Any], inputs: list[Any]) -> Any:
    """The `Type` of `layer(*inputs)`, or a tuple of them. Each input is one too."""
    if isinstance(layer, Merge):
        merged = listed_arrays(layer, inputs[0])
        shape = layer._shape([x.shape for x in merged])
        return Type(shape, layer._merge([np.zeros((0,) * len(x.shape), x.dtype) for x in merged]).dtype)
    if not any(None in x.shape for x in fs.tree.leaves(inputs)):
        return _traced(layer, inputs, None)
    # Symbols tell exactly which sizes are free. But they serve no Python loop, and no message that shows a shape.
    with contextlib.suppress(Exception):
        return _traced(layer, inputs, None)
    failures: list[tuple[int, Exception]] = []
    for probes in _PROBES:
        results = []
        try:
            for probe in probes:
                results.append(_traced(layer, inputs, probe))
            return fs.tree.map(_either, *results)
        except Exception as error:
            failures.append((probe, error))
    probe, failure = failures[0]
    raise bad_value(_without_probe(str(failure), inputs, probe)) from failure


def _traced(layer: Callable[..., Any], inputs: list[Any], probe: int | None) -> Any:
    """Each free size is `probe`, or with none a symbol that the inputs share by axis."""
    types, structure = fs.tree.flatten(inputs)
    specs = structure.unflatten([fs.Spec(_filled(x.shape, probe), x.dtype) for x in types])
    try:
        fs.jit(_trace).compile(layer, specs, target="cpu")
    except _Traced as traced:
        found = [Type(tuple(n if type(n) is int else None for n in shape), dtype) for shape, dtype in traced.arrays]
        return tuple(found) if traced.is_tuple else found[0]


def _trace(layer: Callable[..., Any], inputs: list[Any]) -> NoReturn:
    result = layer(*inputs)
    is_tuple = isinstance(result, tuple | list)
    results = list(result) if is_tuple else [result]
    for y in results:
        if not hasattr(y, "shape"):
            raise bad_value(f"It must return an array or a tuple of arrays, but gives a {type(y).__name__}.")
    raise _Traced([(y.shape, y.dtype) for y in results], is_tuple)


def _filled(shape: Shape, probe: int | None) -> tuple[int | str, ...]:
    return tuple((probe or f"axis{axis}") if size is None else size for axis, size in enumerate(shape))


def _either(a: Type, b: Type) -> Type:
    if len(a.shape) != len(b.shape):
        raise bad_value("The number of axes of its result depends on a free size.", "give that size a number.")
    return Type(tuple(m if m == n else None for m, n in zip(a.shape, b.shape)), a.dtype)


def _without_probe(message: str, inputs: list[Any], probe: int) -> str:
    """The message with the inputs' shapes as the user gave them."""
    for x in fs.tree.leaves(inputs):
        message = message.replace(str(_filled(x.shape, probe)), str(x.shape))
    return f"With {probe} for each free size: {message}" if re.search(rf"\b{probe}\b", message) else message

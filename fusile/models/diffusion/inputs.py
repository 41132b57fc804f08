"""Checking what diffusion models and their networks are called on."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from fusile.nn.checks import layer_error
from fusile.nn.errors import bad_value
from fusile.nn.floats import as_array
from fusile.nn.module import Array
from fusile.nn.options import sizes_of


def sample_shape(shape: int | Sequence[int]) -> tuple[int, ...]:
    if not (sizes := sizes_of("shape", shape)):
        raise bad_value("`shape` must be that of one sample, such as (features,) or (3, 32, 32), but is empty.")
    return sizes


def batch_for(layer: Any, x: Any) -> Array:
    x = as_array("x", x)
    if x.shape[1:] != layer.shape:
        raise layer_error(layer, f"takes a batch of samples of the shape {layer.shape}, but was given {x.shape}.")
    return x


def for_each(layer: Any, name: str, value: Any, x: Array) -> Array:
    """One value for each sample of x, or a scalar for all."""
    value = as_array(name, value)
    if value.ndim and value.shape != x.shape[:1]:
        cause = f"takes `{name}` as a scalar or in the shape {x.shape[:1]}, but was given the shape {value.shape}."
        raise layer_error(layer, cause)
    return value

"""The functions of `np.fft`."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np

from fusile.dialects.sizes import Size
from fusile.frontend.arrays import Tracer, values
from fusile.frontend.arrays.convert import as_tracer, is_sequence, to_shape, to_size, weak_type
from fusile.frontend.arrays.dispatch import implements
from fusile.frontend.numpy.common import (
    axis_index,
    deliver,
    destination,
    np_,
    positions,
    promoted,
    result_dtype,
    size_scalar,
)
from fusile.frontend.numpy.constants import implements_or_folds
from fusile.frontend.numpy.fft.axes import KINDS, along
from fusile.frontend.scalars import from_size


def _one(name: str, a: Any, n: Any = None, axis: Any = -1, norm: Any = None, out: Any = None) -> Tracer:
    kind, x = KINDS[name], as_tracer(a)
    axis = axis_index(axis, x.ndim)
    length = kind.length(x.sizes[axis], n)
    scale = kind.scale(length, norm, promoted(x.real, 1.0))
    result = along(kind, x, length, axis, scale, result_dtype(getattr(np.fft, name), x, n=2))
    if out is None or _ignores_out(name):
        return result
    shape = destination(out).sizes
    if len(shape) != x.ndim or not values.same_shape(shape[axis : axis + 1], result.sizes[axis : axis + 1]):
        raise ValueError("output array has wrong shape.")
    return deliver(Tracer.new(values.broadcast(result.load(), shape)), out, "same_kind")


def _several(name: str, a: Any, s: Any = None, axes: Any = None, norm: Any = None, out: Any = None) -> Tracer:
    x, last = as_tracer(a), name[:-1]
    x = x[...] if x.is_scalar else x
    steps = _steps(x, s, axes, KINDS[last].gives_real)
    out = None if out is None or _ignores_out(name) else out
    if last == "irfft":
        for n, axis in steps[:-1]:
            x = _one("ifft", x, n, axis, norm)
        return _one(last, x, *steps[-1], norm, out)
    if last == "rfft":
        x, last = _one(last, x, *steps.pop(), norm, out), "fft"
    for n, axis in reversed(steps):
        x = _one(last, x, n, axis, norm, out)
    return x


def _two(name: str, a: Any, s: Any = None, axes: Any = (-2, -1), norm: Any = None, out: Any = None) -> Tracer:
    return _several(name, a, s, axes, norm, out)


def _steps(x: Tracer, s: Any, axes: Any, gives_real: bool) -> list[tuple[Any, int]]:
    """Each length and axis."""
    if s is not None and (axes is None or any(n is None for n in s)):
        warnings.warn("NumPy 2 deprecates an `s` that has no `axes`, or that holds None.", DeprecationWarning, 2)
    axes = range(-(x.ndim if s is None else len(s)), 0) if axes is None else axes
    axes = [axis_index(axis, x.ndim) for axis in axes]
    if s is None:
        lengths: list[Size | None] = [x.sizes[axis] for axis in axes]
        if gives_real:
            lengths[-1] = 2 * (x.sizes[axes[-1]] - 1)
    elif len(s) != len(axes):
        raise ValueError("Shape and axes have different lengths.")
    else:
        lengths = [None if n is None else x.sizes[axis] if n == -1 else to_size(n) for n, axis in zip(s, axes)]
    return [(None if n is None else from_size(n), axis) for n, axis in zip(lengths, axes)]


def _ignores_out(name: str) -> bool:
    """Some releases of NumPy neither write nor return the `out` of `hfft`, `ifft2` and `irfft2`."""
    function, sample = getattr(np.fft, name), np.ones((2, 2))
    out = function(sample)
    return function(sample, out=out) is not out


def _register(name: str, implementation: Callable[..., Tracer]) -> None:
    implements_or_folds(getattr(np.fft, name))(functools.partial(implementation, name))


for _name in KINDS:
    _register(_name, _one)
for _name in ("fft", "ifft", "rfft", "irfft"):
    _register(f"{_name}2", _two)
    _register(f"{_name}n", _several)


def _shifted(x: Tracer, axes: Any, sign: int) -> Tracer:
    axes = range(x.ndim) if axes is None else axes if is_sequence(axes) else [axes]
    if not len(axes):
        raise ValueError("there is no axis to shift along")
    shifts = [from_size(sign * (x.sizes[axis_index(axis, x.ndim)] // 2)) for axis in axes]
    return np_.roll(x, shifts, list(axes))


@implements(np.fft.fftshift)
def fftshift(x: Any, axes: Any = None) -> Tracer:
    return _shifted(as_tracer(x), axes, 1)


@implements(np.fft.ifftshift)
def ifftshift(x: Any, axes: Any = None) -> Tracer:
    return _shifted(as_tracer(x), axes, -1)


def _sampling(n: Any, d: Any, device: Any) -> tuple[Size, Any]:
    """The number of samples, and the step between frequencies."""
    if weak_type(n) not in (int, bool) and not isinstance(n, np.integer):
        raise ValueError("n should be an integer")
    np.empty(0, device=device)
    return to_shape(n)[0], 1.0 / (n * d)


@implements_or_folds(np.fft.fftfreq)
def fftfreq(n: Any, d: Any = 1.0, device: Any = None) -> Tracer:
    size, step = _sampling(n, d, device)
    k = positions((size,), 0)
    return np_.where(k < size_scalar((size + 1) // 2), k, k - size_scalar(size)) * step


@implements_or_folds(np.fft.rfftfreq)
def rfftfreq(n: Any, d: Any = 1.0, device: Any = None) -> Tracer:
    size, step = _sampling(n, d, device)
    return positions((size // 2 + 1,), 0) * step

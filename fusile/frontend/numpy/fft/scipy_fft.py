"""`scipy.fft`'s Fourier transforms. As with `scipy.special`, the user has imported what is called."""

from __future__ import annotations

import functools
import operator
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

import numpy as np

from fusile.dialects.types import FLOAT64, complex_dtype, part_dtype
from fusile.frontend.arrays import Tracer
from fusile.frontend.arrays.convert import as_tracer, to_sizes
from fusile.frontend.arrays.dispatch import FUNCTIONS, Implementation, reporting, unsupported
from fusile.frontend.numpy.common import axis_index, axis_tuple, working
from fusile.frontend.numpy.fft.axes import KINDS, Kind, along
from fusile.frontend.numpy.protocols import FINDERS
from fusile.frontend.scalars import from_size
from fusile.frontend.trace import current


def _find(function: Any) -> Implementation | None:
    return _by_id(module).get(id(function)) if (module := sys.modules.get("scipy.fft")) else None


@functools.cache
def _by_id(module: ModuleType) -> dict[int, Implementation]:
    own = {name: reporting(implementation, name) for name, implementation in _FUNCTIONS.items()}
    shared = {name: FUNCTIONS[getattr(np.fft, name)] for name in _AS_IN_NUMPY}
    return {id(getattr(module, name)): implementation for name, implementation in (own | shared).items()}


def _step(kind: Kind, x: Tracer, n: Any, axis: int, norm: Any) -> Tracer:
    if kind.takes_real and x.kind == "c":
        raise TypeError("x must be a real sequence")
    real = working(part_dtype(x.dtype)) if x.dtype.kind in "fc" else FLOAT64
    length = kind.length(x.sizes[axis], n)
    result = along(
        kind, x, length, axis, kind.scale(length, norm, real), real if kind.gives_real else complex_dtype(real)
    )
    return Tracer.new(result.load())


def _one(
    kind: Kind,
    x: Any,
    n: Any = None,
    axis: Any = -1,
    norm: Any = None,
    overwrite_x: Any = False,
    workers: Any = None,
    *,
    plan: Any = None,
) -> Tracer:
    _check_options(workers, plan)
    x = as_tracer(x)
    return _step(kind, x, n, axis_index(axis, x.ndim), norm)


def _several(kind: Kind, default_axes: tuple[int, ...] | None) -> Callable[..., Tracer]:
    def transform(
        x: Any,
        s: Any = None,
        axes: Any = default_axes,
        norm: Any = None,
        overwrite_x: Any = False,
        workers: Any = None,
        *,
        plan: Any = None,
    ) -> Tracer:
        _check_options(workers, plan)
        x = as_tracer(x)
        steps = [(Kind(kind.sign), n, axis) for n, axis in _lengths_and_axes(x, s, axes)]
        if kind.takes_real or kind.gives_real:
            if not steps:
                raise ValueError("at least 1 axis must be transformed")
            _, n, axis = steps[-1]
            # Over several axes SciPy takes one coefficient for one point, which over one axis is an error.
            is_single = kind.gives_real and n is None and current().equal(x.sizes[axis], 1)
            steps[-1] = (kind, 1 if is_single else n, axis)
        for own, n, axis in steps if kind.gives_real else steps[::-1]:
            x = _step(own, x, n, axis, norm)
        return x[...] if x.is_scalar else x

    return transform


def _lengths_and_axes(x: Tracer, s: Any, axes: Any) -> list[tuple[Any, int]]:
    lengths = None if s is None else to_sizes(s)
    axes = axis_tuple(range(-len(lengths), 0) if axes is None and lengths is not None else axes, x.ndim)
    if lengths is None:
        return [(None, axis) for axis in axes]
    if len(lengths) != len(axes):
        raise ValueError("when given, axes and shape arguments have to be of the same length")
    return [(from_size(x.sizes[axis] if n == -1 else n), axis) for n, axis in zip(lengths, axes)]


def _check_options(workers: Any, plan: Any) -> None:
    """Compiled code uses every core, however many workers are asked for."""
    if plan is not None:
        raise unsupported("A precomputed plan", "leave it out, as each transform is planned when it is compiled.")
    if workers is not None and operator.index(workers) == 0:
        raise ValueError("workers must not be zero")


_AS_IN_NUMPY = ("fftshift", "ifftshift", "fftfreq", "rfftfreq")
_FUNCTIONS: dict[str, Implementation] = {
    **{name: functools.partial(_one, kind) for name, kind in KINDS.items()},
    **{f"{name}2": _several(kind, (-2, -1)) for name, kind in KINDS.items()},
    **{f"{name}n": _several(kind, None) for name, kind in KINDS.items()},
}
FINDERS.append(_find)

"""The complex transform of any length, along the middle axis of an array of rank 3."""

from __future__ import annotations

import functools
import itertools
import weakref
from collections.abc import Callable, Hashable
from typing import Any, ParamSpec, TypeVar

import numpy as np
from mlir import ir

from fusile.dialects.control import Body, Rule
from fusile.dialects.types import BOOL, DType, TensorType, part_dtype
from fusile.frontend.arrays import Tracer, known, values
from fusile.frontend.numpy.common import np_
from fusile.frontend.numpy.fft import stages
from fusile.frontend.numpy.fft.roots import roots
from fusile.frontend.trace import Trace, current

_P = ParamSpec("_P")
_T = TypeVar("_T")

_LONGEST_MATRIX = 64
"""Up to this length, a product with the transform's matrix is faster than Bluestein's two transforms."""

_MADE: weakref.WeakKeyDictionary[Trace, dict[Hashable, Any]] = weakref.WeakKeyDictionary()


def once_a_trace(make: Callable[_P, _T]) -> Callable[_P, _T]:
    """For what is good in any scope: tables, and functions that capture only tables."""

    @functools.wraps(make)
    def recall(*arguments: _P.args, **keywords: _P.kwargs) -> _T:
        made = _MADE.setdefault(current(), {})
        if (key := (make, *arguments)) not in made:
            made[key] = make(*arguments, **keywords)
        return made[key]

    return recall


def transform(z: Tracer, sign: int, scale: float) -> Tracer:
    """For each k, `scale` times the sum over j of z[:, j] exp(2πi sign j k / n)."""
    if z.sizes[1] == 1:
        return z if scale == 1 else z * scale
    return Tracer.new(_transformed(z.load(), sign, scale))


def _transformed(z: ir.Value, sign: int, scale: float) -> ir.Value:
    body, rule = _function(current().type_of(z), sign, scale)
    return current().builder.apply([z], body, rule=rule)[0]


@once_a_trace
def _function(type_: TensorType, sign: int, scale: float) -> tuple[Body, int]:
    """With the number of its rule. The transform is linear and its matrix is symmetric, so it is its own derivative."""
    b = current().builder
    body = b.body([type_], lambda z: [_compute(Tracer.new(z), sign, scale).load()], "fft")
    b.rules.append(Rule("vjp", lambda: [b.body([type_], lambda z: [_transformed(z, sign, scale)])] * 2, is_linear=True))
    return body, len(b.rules) - 1


def _compute(z: Tracer, sign: int, scale: float) -> Tracer:
    n = current().specialize(z.sizes[1])
    rough = stages.rough_part(n)
    if rough == 1:
        return _staged(z, n, sign, scale)
    if rough > _LONGEST_MATRIX:
        return _bluestein(z, n, sign, scale)
    rest = z if rough == n else _staged(z, n, sign, 1)
    rest = reshaped(rest, z.sizes[0], rough, n // rough * z.sizes[2])
    return reshaped(np_.einsum("bjs,jk->bks", rest, Tracer.new(_matrix(rough, sign, scale, z.dtype))), *z.sizes)


def _staged(z: Tracer, n: int, sign: int, scale: float) -> Tracer:
    rows, _, run = z.sizes
    plan, b = stages.stages_of(n, run), current().builder
    tables = [_twiddles(stage.radix, stage.rest, stage.tile, z.dtype) for stage in plan if stage.rest > 1]
    operands = [values.reshape(interleaved(z), (rows, 2 * n * run)), *tables]
    (result,) = b.apply(operands, _stages(tuple(plan), sign, scale, *map(b.type_of, operands)))
    return paired(values.reshape(result, (rows, n, run, 2)))


@once_a_trace
def _stages(plan: tuple[stages.Stage, ...], sign: int, scale: float, *types: TensorType) -> Body:
    return stages.write(plan, sign, scale, types)


@once_a_trace
def _twiddles(radix: int, rest: int, tile: int, dtype: DType) -> ir.Value:
    return known.table(stages.twiddles(radix, rest, tile, part_dtype(dtype)))


@once_a_trace
def _matrix(n: int, sign: int, scale: float, dtype: DType) -> ir.Value:
    return known.table((scale * roots(sign * np.outer(range(n), range(n)), n)).astype(dtype))


def _bluestein(z: Tracer, n: int, sign: int, scale: float) -> Tracer:
    """As 2jk = j² + k² - (k - j)², the transform is a convolution with a chirp, which two of a better length compute.

    Conjugates turn the second into a forward transform too, so that they share their code.
    """
    chirp, spectrum = map(Tracer.new, _chirp(n, sign, scale, z.dtype))
    length = current().specialize(spectrum.sizes[0])
    padded = np_.pad(z * chirp, ((0, 0), (0, length - n), (0, 0)))
    product = (_staged(padded, length, -1, 1) * spectrum).conj()
    return _staged(product, length, -1, 1)[:, :n].conj() * chirp


@once_a_trace
def _chirp(n: int, sign: int, scale: float, dtype: DType) -> tuple[ir.Value, ...]:
    """exp(πi sign j² / n), and the scaled spectrum of its conjugate over -n < j < n. Both are columns."""
    chirp = roots(sign * np.arange(n) ** 2, 2 * n)
    wrapped = np.zeros(_good_length(2 * n - 1), complex)
    wrapped[:n], wrapped[:-n:-1] = chirp.conj(), chirp[1:].conj()
    spectrum = np.fft.fft(wrapped) * (scale / len(wrapped))
    return tuple(known.table(column.astype(dtype)[:, None]) for column in (chirp, spectrum))


def _good_length(least: int) -> int:
    """A power of two times a small odd number."""
    return min(next(odd << n for n in itertools.count(3) if odd << n >= least) for odd in (1, 3, 5, 7, 9))


def reshaped(x: Tracer, *shape: Any) -> Tracer:
    """In C order, and with no guard on how `x` lies in memory."""
    return Tracer.new(values.reshape(x.load(), shape))


def interleaved(z: Tracer) -> ir.Value:
    """The parts, along a new last axis. With `paired`, this costs nothing where the numbers are in memory."""
    shape, axes = (*z.sizes, 2), tuple(range(z.ndim))
    parts = (values.spread(values.op(name, z.load()), shape, axes) for name in ("imag", "real"))
    return values.op("where", values.cast(values.positions(shape, z.ndim), BOOL), *parts)


def paired(x: ir.Value) -> Tracer:
    """The complex numbers whose parts lie along the last axis."""
    shape = values.shape_of(x)[:-1]
    region = {"steps": (1,) * (len(shape) + 1), "shape": (*shape, 1)}
    parts = (values.op("slice", x, starts=(0,) * len(shape) + (part,), **region) for part in range(2))
    return Tracer.new(values.op("complex", *(values.reshape(part, shape) for part in parts)))

"""Transforms between real sequences and half of their spectra, along the middle axis of an array of rank 3.

For an even length, neighbours make one complex number. The transform of those has half the length, and its terms k and
-k together give the terms of the even and of the odd elements, which one last butterfly combines.
"""

from __future__ import annotations

import numpy as np
from mlir import ir

from fusile.dialects.types import DType, complex_dtype
from fusile.frontend.arrays import Tracer, known, values
from fusile.frontend.numpy.common import converted, from_parts, np_, positions
from fusile.frontend.numpy.fft.roots import roots
from fusile.frontend.numpy.fft.transform import interleaved, once_a_trace, paired, transform


def forward(x: Tracer, n: int, scale: float) -> Tracer:
    rows, _, run = x.sizes
    if n % 2:
        return _first_real(transform(converted(x, complex_dtype(x.dtype)), -1, scale)[:, : n // 2 + 1])
    z = transform(paired(_swapped(values.reshape(x.load(), (rows, n // 2, 2, run)))), -1, scale / 2)
    z = np_.concatenate([z, z[:, :1]], axis=1)
    return _butterflies(z, z[:, ::-1], Tracer.new(_twiddles(n, z.dtype)).conj())


def backward(z: Tracer, n: int, scale: float) -> Tracer:
    """`z` has `n // 2 + 1` terms."""
    rows, _, run = z.sizes
    if n % 2:
        return transform(np_.concatenate([_first_real(z), z[:, :0:-1].conj()], axis=1), 1, scale).real
    halves = _butterflies(_first_real(z[:, :-1]), _first_real(z[:, :0:-1]), Tracer.new(_twiddles(n, z.dtype))[:-1])
    return Tracer.new(values.reshape(_swapped(interleaved(transform(halves, 1, scale))), (rows, n, run)))


def _swapped(x: ir.Value) -> ir.Value:
    """With its last two axes exchanged. If one has length 1, nothing has to be copied."""
    *outer, first, second = values.shape_of(x)
    return values.reshape(x, (*outer, second, first)) if 1 in (first, second) else values.transpose(x, (0, 1, 3, 2))


def _butterflies(z: Tracer, mirrored: Tracer, twiddles: Tracer) -> Tracer:
    return (z + mirrored.conj()) + (z - mirrored.conj()) * twiddles


@once_a_trace
def _twiddles(n: int, dtype: DType) -> ir.Value:
    return known.table((1j * roots(np.arange(n // 2 + 1), n)).astype(dtype)[:, None])


def _first_real(z: Tracer) -> Tracer:
    """Symmetry leaves the terms 0 and n / 2 no imaginary part."""
    return from_parts(z.real, np_.where(positions(z.sizes, 1) == 0, 0, z.imag))

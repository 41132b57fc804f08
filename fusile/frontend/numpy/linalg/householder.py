"""Householder reflections, with LAPACK's signs: the QR factorisation, and reduction to two or three diagonals."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.linalg._linalg import QRResult

from fusile.dialects.sizes import Size, minimum
from fusile.frontend.arrays import Tracer, values
from fusile.frontend.arrays.dispatch import unsupported
from fusile.frontend.numpy.algorithms import filled, pick, scan, stored
from fusile.frontend.numpy.common import cut, np_, size_scalar, squared_size
from fusile.frontend.numpy.constants import implements_or_folds
from fusile.frontend.numpy.linalg.operands import (
    columns_of,
    identity_like,
    in_double,
    matrices,
    offsets,
    power_of_two_near,
    result,
)


@implements_or_folds(np.linalg.qr)
def qr(a: Any, mode: str = "reduced") -> Any:
    if mode in ("raw", "f", "full", "e", "economic"):
        raise unsupported(f"`qr` with mode={mode!r}", "use 'reduced', 'complete' or 'r'.")
    if mode not in ("reduced", "complete", "r"):
        raise ValueError(f"Unrecognized mode '{mode}'")
    dtype, (a,) = in_double(matrices(a))
    q, r = orthogonalized(a, a.sizes[-2] if mode == "complete" else minimum(*a.sizes[-2:]))
    return result(r, dtype) if mode == "r" else QRResult(result(q, dtype), result(r, dtype))  # type: ignore[arg-type]


def orthogonalized(a: Tracer, width: Size) -> tuple[Tracer, Tracer]:
    """The first `width` columns of Q, and as many rows of R. It works on columns that lie along the last axis."""
    count = minimum(*a.sizes[-2:])

    def reduce(k: Tracer, columns: Tracer) -> list[Tracer]:
        v, tau, _ = _reflector(pick(columns, -2, k), k)
        return [_reflected(columns, v, tau.conj()), v, tau]

    def accumulate(turn: Tracer, columns: Tracer) -> list[Tracer]:
        k = size_scalar(count - 1) - turn
        return [_reflected(columns, pick(vs, 0, k), pick(taus, 0, k))]

    columns, vs, taus = scan(count, reduce, a.mT)
    zeros = filled(0, a, (*a.sizes[:-2], width, a.sizes[-2]))
    r = cut(columns.mT, a.ndim - 2, 0, width)
    r = np_.where(offsets(r) > 0, r, np_.where(offsets(r) == 0, r.real, 0))
    return scan(count, accumulate, zeros + identity_like(zeros))[0].mT, r


def tridiagonal(a: Tracer) -> list[Tracer]:
    """A real matrix with the eigenvalues of a Hermitian one: along axis 0, its diagonal and what follows each entry."""

    def reduce(k: Tracer, a: Tracer) -> list[Tracer]:
        row = pick(a, -2, k)
        v, tau, beside = _reflector(np_.where(columns_of(a) > k, row.conj(), 0), k + 1)
        image = stored(tau * (a * v[..., None, :]).sum(-1))
        w = stored(image - tau.conj() / 2 * (v.conj() * image).sum(-1, keepdims=True) * v)
        outer = v[..., :, None] * w.conj()[..., None, :] + w[..., :, None] * v.conj()[..., None, :]
        return [a - outer, stored(pick(row, -1, k).real), beside[..., 0]]

    return scan(a.sizes[-1], reduce, a)[1:]


def bidiagonal(a: Tracer) -> Tracer:
    """A real matrix with the singular values of a tall one: along axis 0, each diagonal entry and then the next."""

    def reduce(k: Tracer, columns: Tracer) -> list[Tracer]:
        v, tau, on = _reflector(pick(columns, -2, k), k)
        rows = stored(_reflected(columns, v, tau.conj())).mT
        v, tau, beside = _reflector(np_.where(columns_of(rows) > k, pick(rows, -2, k), 0), k + 1)
        return [_reflected(rows, v, tau.conj()).mT, np_.stack([on[..., 0], beside[..., 0]])]

    pairs = scan(a.sizes[-1], reduce, a.mT)[1]
    return Tracer.new(values.reshape(pairs.load(), (2 * a.sizes[-1], *a.sizes[:-2])))


def _reflector(x: Tracer, k: Tracer) -> tuple[Tracer, Tracer, Tracer]:
    """`v`, `tau` and `beta`: the adjoint of I - tau v v* leaves a real `beta` at `x[k]`, and zeros after it."""
    side = columns_of(x) - k
    head, tail = pick(x, -1, k)[..., None], np_.where(side > 0, x, 0)
    scale = power_of_two_near(np_.where(side < 0, 0, x), (-1,))
    rest = squared_size(tail / scale).sum(-1, keepdims=True)
    is_done = (rest == 0) & (head.imag == 0)
    beta = np_.where(is_done, head.real, -np_.copysign(scale * np_.sqrt(squared_size(head / scale) + rest), head.real))
    v = np_.where(side == 0, 1, np_.where(is_done, 0, tail / (head - beta)))
    return stored(v), stored(np_.where(is_done, 0, (beta - head) / beta)), beta


def _reflected(columns: Tracer, v: Tracer, tau: Tracer) -> Tracer:
    shares = stored(tau * (columns * v.conj()[..., None, :]).sum(-1))
    return columns - shares[..., :, None] * v[..., None, :]

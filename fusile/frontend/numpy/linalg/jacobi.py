"""The singular value decomposition, by one-sided Jacobi rotations. Its vectors have other signs than LAPACK's."""

from __future__ import annotations

import numpy as np

from fusile.frontend.arrays import Tracer
from fusile.frontend.numpy.algorithms import iterate, pick, pick_each, scan, stored
from fusile.frontend.numpy.common import cut, np_, positions, size_scalar, squared_size, without_derivative
from fusile.frontend.numpy.linalg.householder import orthogonalized
from fusile.frontend.numpy.linalg.operands import adjoint, identity_like, power_of_two_near, stacked_like
from fusile.frontend.trace import current

_MOST_SWEEPS = 60
"""Far more than any matrix is known to need."""
_NEGLIGIBLE = 1e-80
"""For an inner product, beside elements near 1. What is left of a dependent column would else shrink for ever."""


def decomposed(a: Tracer) -> tuple[Tracer, Tracer, Tracer]:
    """`u`, `s` and `v`, with no derivative: `a == u * s @ adjoint(v)`, and `s` falls. A zero may have no vector."""
    rows, columns = a.sizes[-2:]
    if not current().holds(rows - columns):
        return decomposed(adjoint(a))[::-1]
    a, scale = without_derivative(a), power_of_two_near(a, (-2, -1))
    q, r = orthogonalized(a / scale, columns)
    # The rows of R are nearer to orthogonal than its columns.
    both = _rotated(np_.concatenate([r.conj(), stacked_like(identity_like(r), r.sizes[:-2])], -1))
    both = pick_each(both, -2, (-squared_size(cut(both, a.ndim - 1, 0, columns)).sum(-1)).argsort())
    scaled, turned = (cut(both, a.ndim - 1, start, columns).mT for start in (0, columns))
    s = np_.sqrt(squared_size(scaled).sum(-2, keepdims=True))
    return q @ turned, (s * scale)[..., 0, :], scaled / np_.where(s == 0, 1, s)


def _rotated(rows: Tracer) -> Tracer:
    """Rotate pairs of rows until their first halves are orthogonal. Each round takes disjoint pairs all at once."""
    size = rows.sizes[-2]
    own, tolerance = positions((size,), 0), np.finfo(float).eps * np_.sqrt(size_scalar(size))

    def one_round(turn: Tracer, rows: Tracer, has_turned: Tracer) -> list[Tracer]:
        partner = (turn - own) % size_scalar(size)
        others = stored(pick(rows, -2, partner))
        x, y = (cut(item, rows.ndim - 1, 0, size) for item in (rows, others))
        xx, yy, xy = squared_size(x).sum(-1), squared_size(y).sum(-1), (y.conj() * x).sum(-1)
        turns = (abs(xy) > tolerance * np_.sqrt(xx * yy) + _NEGLIGIBLE) & (partner != own)
        ratio = (xx - yy) / (2 * abs(xy))
        sign = np_.where(xx == yy, np_.sign(partner - own), np_.sign(ratio))
        tangent = np_.where(turns, sign / (abs(ratio) + np_.sqrt(1 + ratio * ratio)), 0)
        cosine = 1 / np_.sqrt(1 + tangent * tangent)
        sine = np_.where(turns, cosine * tangent * (xy / abs(xy)), 0)
        return [stored(cosine)[..., None] * rows + stored(sine)[..., None] * others, has_turned | turns.any()]

    def sweep(rows: Tracer, _: Tracer, count: Tracer) -> list[Tracer]:
        return [*scan(size, one_round, rows, count < 0), count + 1]

    start = size_scalar(0)
    return iterate(lambda _, has_turned, count: has_turned & (count < _MOST_SWEEPS), sweep, rows, start == 0, start)[0]

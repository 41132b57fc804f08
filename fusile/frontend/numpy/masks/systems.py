"""Linear systems. The empty places hold equations that stand apart, or that every solution satisfies."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from fusile.frontend.arrays import Tracer
from fusile.frontend.arrays.convert import as_tracer
from fusile.frontend.arrays.dispatch import Implementation
from fusile.frontend.numpy.common import np_, positions, promoted, size_scalar
from fusile.frontend.numpy.masks.alignment import aligned, common_extent, fitted
from fusile.frontend.numpy.masks.mask import Extent, Mask, count_of, flags_of
from fusile.frontend.numpy.masks.reductions import require_elements
from fusile.frontend.numpy.masks.selection import inside, keyword_rule, parts, rule, selected, selections_in


def _completed(a: Any, batch: Sequence[Extent], side: Extent) -> Tracer:
    """A full form of square matrices, with those of the identity for its missing entries."""
    own = parts(a)[1]
    square = selected(fitted(a, [*own[:-2], side, side], stretches=False), [*own[:-2], side, side])
    extents = [*batch, side, side]
    full = fitted(square, extents)
    identity = positions(full.sizes[-2:], 0) == positions(full.sizes[-2:], 1)
    flags = inside(extents)
    return full if flags is True else np_.where(flags, full, identity)


@rule("linalg.inv linalg.cholesky linalg.det linalg.slogdet")
def _of_matrices(plain: Implementation, a: Any, /, **keywords: Any) -> Any:
    if a.ndim < 2:
        return plain(a.full, **keywords)
    batch, side = a.extents[:-2], common_extent(a.extents[-2:], stretches=False)
    result, extents = plain(_completed(a, batch, side), **keywords), [*batch, side, side]
    if isinstance(result, tuple):
        return result._make(selected(x, extents) for x in result)  # type: ignore[attr-defined]
    return selected(result, extents)


@rule("linalg.solve")
def _solve(plain: Implementation, a: Any, b: Any) -> Tracer:
    a, b = as_tracer(a), as_tracer(b)
    if a.ndim < 2 or not b.ndim:
        return plain(parts(a)[0], parts(b)[0])
    left, right = parts(a)[1], parts(b)[1]
    batches, columns = (left[:-2], right[:-2]), right[-1:] if b.ndim > 1 else ()
    rank = max(map(len, batches))
    batch = [common_extent([own[axis] for own in batches if len(own) >= -axis]) for axis in range(-rank, 0)]
    side = common_extent([*left[-2:], right[-1 - len(columns)]], stretches=False)
    extents = [*batch, side, *columns]
    sides = selected(aligned(b, [*right[:-2], side, *columns]), [*right[:-2], side, *columns])
    return selected(plain(_completed(a, batch, side), fitted(sides, extents)), extents)


def _equations(a: Any, *others: Any) -> tuple[Extent, list[Any]]:
    """The extent of the rows, and full forms with zeros in the other rows. None passes through."""
    arrays = [x for x in (a, *others) if x is not None]
    if any(not parts(x)[1] or any(isinstance(extent, Mask) for extent in parts(x)[1][1:]) for x in arrays):
        raise selections_in(arrays)[0].error
    rows = common_extent([parts(x)[1][0] for x in arrays], stretches=False)
    return rows, [None if x is None else aligned(x, [rows, *parts(x)[1][1:]]) for x in (a, *others)]


@keyword_rule("linalg.lstsq")
def _least_squares(plain: Implementation, a: Any, b: Any, rcond: Any = None) -> tuple[Tracer, ...]:
    rows, (a, b) = _equations(a, b)
    count, columns = count_of(rows), size_scalar(a.sizes[-1])
    x, residuals, rank, s = plain(a, b, np_.maximum(count, columns) * np.finfo(float).eps if rcond is None else rcond)
    return x, residuals[: np_.where(count > columns, residuals.size, 0)[()]], rank, s[:count]


@keyword_rule("polyfit")
def _polyfit(plain: Implementation, x: Any, y: Any, w: Any = None, rcond: Any = None, **rest: Any) -> Any:
    if rest.get("full") or rest.get("cov", False) not in (False, "unscaled"):
        raise selections_in([x, y, w])[0].error
    rows, (x, y, w) = _equations(x, y, w)
    require_elements([rows], [0], TypeError, "expected a non-empty 1D vector for x")
    rcond = count_of(rows) * np.finfo(promoted(x, 0.0)).eps if rcond is None else rcond
    return plain(x, y, w=flags_of(rows) if w is None else w, rcond=rcond, **rest)

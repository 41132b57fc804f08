"""A ufunc's `reduceat`, as a scatter that folds each row into its segment."""

from __future__ import annotations

from typing import Any

import numpy as np

from fusile.dialects.elementwise import REDUCIBLE, neutral
from fusile.dialects.segments import OWNERS
from fusile.dialects.types import INT64
from fusile.errors import make_error
from fusile.frontend.arrays import Tracer, known, values, wrap_known
from fusile.frontend.arrays.convert import as_tracer
from fusile.frontend.numpy import bounds
from fusile.frontend.numpy.common import axis_index, check_cast, converted, deliver, np_, positions
from fusile.frontend.numpy.ufunc_methods import prepare_fold
from fusile.frontend.trace import current


def reduceat(ufunc: np.ufunc, /, array: Any, indices: Any, axis: Any = 0, dtype: Any = None, out: Any = None) -> Tracer:
    x, starts = as_tracer(array), as_tracer(indices, INT64)
    if not x.ndim:
        raise TypeError("cannot reduceat on a scalar")
    if starts.ndim != 1:
        raise ValueError("the indices of reduceat must have one axis")
    check_cast(starts.dtype, INT64, "safe")
    axis, starts = axis_index(axis, x.ndim), converted(starts, INT64)
    value, combine, result = prepare_fold(ufunc, x, dtype, out)
    rows, message = np_.moveaxis(Tracer.new(value), axis, 0), f"index {{}} out-of-bounds in {ufunc.__name__}.reduceat"
    bounds.require_within(starts.load(), 0, rows.sizes[0] - 1, IndexError, message.format)
    totals = Tracer.new(values.op("gather", rows.load(), starts.load(), axes=(0,)))
    if combine in REDUCIBLE and (step := _even_step(starts)):
        first, last = (int(start) for start in starts.contents()[[0, -1]])
        whole = rows[first:last].reshape(starts.shape[0] - 1, step, *rows.shape[1:])
        parts = (values.op("reduce", part.load(), combine=combine, axes=(1,)) for part in (whole, rows[None, last:]))
        totals = np_.concatenate(list(map(Tracer.new, parts)))
    elif current().holds(starts.sizes[0] - 1):
        # A complex 1 is not neutral beside an infinity.
        has_neutral = combine == "add" or combine in REDUCIBLE and rows.kind != "c"
        fold = _from_neutral if has_neutral and not _falls(starts) else _from_firsts
        totals = fold(totals, rows, starts, combine)
    return deliver(np_.moveaxis(totals, 0, axis).astype(result, order="C"), out)


def _from_neutral(firsts: Tracer, rows: Tracer, starts: Tracer, combine: str) -> Tracer:
    """Whole segments, which `decompose` can share among threads. An empty one gives the row at its start."""
    _require_rising(starts)
    nothing, spread = Tracer.new(values.constant(neutral(combine, rows.dtype), rows.dtype)), (1,) * (rows.ndim - 1)
    is_empty = np_.concatenate([starts[1:] == starts[:-1], np_.zeros_like(starts[:1], bool)])
    base = np_.where(is_empty.reshape(*is_empty.shape, *spread), firsts, nothing)
    rows = np_.where(positions((rows.sizes[0], *spread), 0) >= starts[0], rows, nothing)
    owners = values.op(OWNERS, starts[1:].load(), length=rows.sizes[0])
    return Tracer.new(values.op("scatter", base.load(), rows.load(), owners, axes=(0,), combine=combine))


def _from_firsts(firsts: Tracer, rows: Tracer, starts: Tracer, combine: str) -> Tracer:
    rest, owners = _overlapping(rows, starts) if _falls(starts) else (rows, _owners(rows, starts))
    spared = np_.concatenate([firsts, firsts[:1]]).load()
    return Tracer.new(values.op("scatter", spared, rest.load(), owners.load(), axes=(0,), combine=combine))[:-1]


def _even_step(starts: Tracer) -> int:
    """The one length of all segments but the last, if that is known, and else 0."""
    if not known.is_known(starts.load()):
        return 0
    steps = np.unique(np.diff(starts.contents()))
    return max(int(steps[0]), 0) if len(steps) == 1 else 0


def _falls(starts: Tracer) -> bool:
    return known.is_known(starts.load()) and bool((np.diff(starts.contents()) < 0).any())


def _require_rising(starts: Tracer) -> None:
    cause = "The indices of `reduceat` decrease, so the amount of work depends on their values."
    fix = "sort them, or make them inside the function or a static argument."
    current().check(
        (starts[1:] < starts[:-1]).any().load(), values.constant(0, INT64), lambda _: make_error(cause, fix)
    )


def _owners(rows: Tracer, starts: Tracer) -> Tracer:
    """The segment that each row is folded into, or one past the last for a row that starts one or is in none."""
    _require_rising(starts)
    marks = np_.zeros_like(rows, INT64, shape=rows.shape[:1])
    np_.add.at(marks, starts, 1)
    begun = marks.cumsum()
    return np_.where((marks > 0) | (begun == 0), starts.shape[0], begun - 1)


def _overlapping(rows: Tracer, starts: Tracer) -> tuple[Tracer, Tracer]:
    """The rows after each segment's first, with their segments, when the starts are known."""
    firsts = starts.contents()
    counts = np.maximum(np.diff(firsts, append=len(rows)) - 1, 0)
    owners = np.repeat(np.arange(len(firsts)), counts)
    taken = np.arange(len(owners)) + (firsts + 1 - np.cumsum(counts) + counts)[owners]
    return rows[wrap_known(taken)], wrap_known(owners)

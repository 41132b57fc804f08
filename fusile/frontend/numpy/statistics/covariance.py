"""Covariance and correlation: one product of the centred observations."""

from __future__ import annotations

from typing import Any

import numpy as np

from fusile.dialects.types import FLOAT64
from fusile.frontend.arrays import Tracer, values
from fusile.frontend.arrays.convert import as_dtype, as_tracer
from fusile.frontend.numpy import bounds
from fusile.frontend.numpy.common import converted, from_parts, np_, promoted
from fusile.frontend.numpy.constants import implements_or_folds
from fusile.frontend.trace import fail


@implements_or_folds(np.cov)
def cov(
    m: Any,
    y: Any = None,
    rowvar: Any = True,
    bias: Any = False,
    ddof: Any = None,
    fweights: Any = None,
    aweights: Any = None,
    *,
    dtype: Any = None,
) -> Tracer:
    if ddof is not None and ddof != int(ddof):
        raise ValueError("ddof must be integer")
    ddof = int(not bias) if ddof is None else ddof
    parts = [as_tracer(part) for part in (m, y) if part is not None]
    for name, part in zip("my", parts):
        if part.ndim > 2:
            raise ValueError(f"{name} has more than 2 dimensions")
    dtype = promoted(*parts, as_tracer(0.0)) if dtype is None else as_dtype(dtype)
    x, *others = (np_.atleast_2d(converted(part, dtype)) for part in parts)
    x = x if rowvar or parts[0].ndim == 1 else x.T
    if x.sizes[0] == 0:
        return Tracer.new(values.constant(0, FLOAT64, (0, 0)))
    for other in others:
        x = np_.concatenate([x, other if rowvar or other.shape[0] == 1 else other.T])

    counts, trust = _weights(fweights, "fweights", x), _weights(aweights, "aweights", x)
    if counts is not None:
        bounds.require((counts != np_.rint(counts)).any(), TypeError, lambda _: "fweights must be integer")
    weights = counts if trust is None else trust if counts is None else counts * trust
    x = converted(x - np_.average(x, 1, weights, keepdims=True), dtype)
    total = as_tracer(x.shape[1]) if weights is None else weights.sum()
    freedom = total - (ddof if trust is None else ddof * (weights * trust).sum() / total)
    products = x @ (x if weights is None else x * weights).T.conj()
    return converted(products * (1 / np_.maximum(freedom, 0)), products.dtype).squeeze()


def _weights(item: Any, name: str, x: Tracer) -> Any:
    if item is None:
        return None
    weights = converted(item, FLOAT64)
    if not values.same_shape(weights.sizes, x.sizes[1:]):
        raise fail(f"incompatible numbers of samples and {name}", "give one weight for each sample.", RuntimeError)
    bounds.require((weights < 0).any(), ValueError, lambda _: f"{name} cannot be negative")
    return weights


@implements_or_folds(np.corrcoef)
def corrcoef(x: Any, y: Any = None, rowvar: Any = True, *, dtype: Any = None) -> Tracer:
    c = np_.cov(as_tracer(x), y, rowvar, dtype=dtype)
    if not c.ndim:
        return c / c
    spread = np_.sqrt(c.diagonal().real)
    c = c / spread[:, None] / spread
    return from_parts(c.real.clip(-1, 1), c.imag.clip(-1, 1)) if c.kind == "c" else c.clip(-1, 1)

"""A sparse matrix of 10,000 by 10,000 times a dense one or a vector, beside SciPy's CSR."""

from __future__ import annotations

import operator
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

SIDE = 10_000


def _operands(per_row: int, is_skewed: bool, columns: int | None) -> tuple[tuple[Any, ...], np.ndarray]:
    """Skewed rows have Zipf's lengths, so that the longest holds a tenth of the entries."""
    rng, entries = np.random.default_rng(0), SIDE * per_row
    shares = 1 / rng.permutation(np.arange(1, SIDE + 1)) if is_skewed else np.ones(SIDE)
    indptr = np.cumsum([0, *rng.multinomial(entries, shares / shares.sum())], dtype=np.int32)
    arrays = rng.standard_normal(entries, np.float32), rng.integers(SIDE, size=entries, dtype=np.int32), indptr
    return arrays, rng.standard_normal((SIDE, columns) if columns else SIDE, np.float32)


def _with_scipy(*sizes: Any, transposed: bool) -> Callable[[], Any]:
    from scipy import sparse

    arrays, x = _operands(*sizes)
    matrix = sparse.csr_array(arrays, shape=(SIDE, SIDE))
    return partial(operator.matmul, matrix.T if transposed else matrix, x)


def _with_fusile(*sizes: Any, transposed: bool) -> Callable[[], Any]:
    import fusile as fs

    (data, indices, indptr), x = _operands(*sizes)
    matrix = fs.nn.CSRMatrix(data, indices, indptr, (SIDE, SIDE))
    return partial(operator.matmul, matrix.T if transposed else matrix, x)


CASES: dict[str, dict[str, Callable[[], Callable[[], Any]]]] = {
    name: {
        library: partial(build, *sizes, transposed="transposed" in name)
        for library, build in (("scipy", _with_scipy), ("fusile", _with_fusile))
    }
    for name, sizes in {
        "sparse-0.1%-by-16": (10, False, 16),
        "sparse-1%-by-128": (100, False, 128),
        "sparse-power-law-by-64": (30, True, 64),
        "sparse-1%-by-vector": (100, False, None),
        "sparse-1%-transposed-by-vector": (100, False, None),
    }.items()
}

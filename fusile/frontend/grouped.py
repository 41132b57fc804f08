"""The product of groups of rows with a matrix each, for code that runs with or without a trace."""

from __future__ import annotations

from typing import Any

import numpy as np

from fusile.frontend.calls import call


def grouped_matmul(x: Any, w: Any, group_sizes: Any) -> Any:
    """The first `group_sizes[0]` rows of `x` times `w[0]`, the next `group_sizes[1]` times `w[1]`, and so on.

    `x` has the shape (N, K), `w` (G, K, M), `group_sizes` (G,) and the result (N, M). Rows past the last group are 0.
    """
    x, w, group_sizes = (call(np.asarray, operand) for operand in (x, w, group_sizes))
    groups = (call(np.arange, x.shape[0])[:, None] >= group_sizes.cumsum()).sum(1)
    y = (x[:, None, :] @ call(np.take, w, groups, 0, mode="clip"))[:, 0]
    return call(np.where, groups[:, None] < w.shape[0], y, 0).astype(np.result_type(x.dtype, w.dtype))

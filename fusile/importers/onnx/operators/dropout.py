"""Dropout at inference. A model is a function of its inputs alone, so it draws no random numbers."""

from __future__ import annotations

from typing import Any

import numpy as np

from fusile.importers.onnx.errors import Unsupported
from fusile.importers.onnx.operators.options import only
from fusile.importers.onnx.registry import operator
from fusile.nn.module import Array


@operator("Dropout", since=12, known=("ratio", "training"))
def dropout(x: Array, ratio: Any = None, training: Any = False, *, seed: int = 0) -> tuple[Array, Array]:
    if only("training_mode", training) and only("ratio", ratio) != 0:
        raise Unsupported("in training mode it draws random numbers.\nFix: export the model for inference.")
    return x, np.ones(x.shape, bool)


@operator("Dropout", since=10)
def dropout_with_fixed_ratio(x: Array, *, ratio: float = 0.5) -> tuple[Array, Array]:
    return dropout(x)


@operator("Dropout", since=7)
def dropout_with_float_mask(x: Array, *, ratio: float = 0.5) -> tuple[Array, Array]:
    return x, np.ones_like(x)


@operator("Dropout")
def dropout_with_test_flag(x: Array, *, is_test: int = 0, ratio: float = 0.5) -> tuple[Array, Array]:
    return dropout(x, ratio, not is_test)[0], np.ones_like(x)

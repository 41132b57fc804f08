"""The error function, which NumPy lacks, for code that runs with or without a trace."""

from __future__ import annotations

from typing import Any

import numpy as np

from fusile.dialects.elementwise import ELEMENTWISE
from fusile.dialects.types import ELEMENT_NAMES, FLOAT64, kind_of
from fusile.frontend.arrays import Tracer, values
from fusile.frontend.calls import call
from fusile.frontend.numpy.common import order_for
from fusile.frontend.numpy.masks.selection import Selection
from fusile.frontend.trace import fail


def erf(x: Any) -> Any:
    """The error function of each element. Floats keep their dtype, and integers give float64."""
    x = call(np.asarray, x)
    dtype = x.dtype.newbyteorder("=")
    if dtype not in ELEMENT_NAMES:
        raise fail(f"erf is not defined for the dtype {dtype}.", "pass real numbers.", TypeError)
    x = x.astype(dtype if kind_of(dtype) == "f" else FLOAT64, copy=False)
    if type(x) is Selection:
        return x.mapped(lambda value: values.op("erf", value))
    if type(x) is Tracer:
        return Tracer.new(values.op("erf", x.load()), order_for("K", x.ndim, [x]), scalar=True)
    with np.errstate(all="ignore"):
        return ELEMENTWISE["erf"].evaluate(x)[()]

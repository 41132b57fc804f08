"""What the Array API standard has beyond functions of arrays: devices, exchange, and the limits of dtypes."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np

from fusile.frontend.arrays import Tracer
from fusile.frontend.arrays.convert import as_tracer
from fusile.frontend.arrays.dispatch import implements, unsupported
from fusile.frontend.numpy.common import stand_in
from fusile.frontend.numpy.creation import check_placement
from fusile.frontend.scalars import Scalar


@implements(method="to_device")
def to_device(x: Tracer, device: Any, /, *, stream: Any = None) -> Tracer:
    """While it is traced an array is NumPy's, whatever the target."""
    np.empty(0).to_device(device, stream=stream)
    return x


implements(method="__array_namespace__")(lambda x, **version: np.empty(0).__array_namespace__(**version))
implements(method="__dlpack_device__")(lambda x: np.empty(0).__dlpack_device__())


@implements(method="__dlpack__")
def export(x: Tracer, **keywords: Any) -> Any:
    raise unsupported("Handing an array to another library", "return the array, and convert it after the call.")


@implements(np.from_dlpack)
def from_dlpack(x: Any, /, *, device: Any = None, copy: bool | None = None) -> Tracer:
    check_placement(device, None)
    if not isinstance(x, np.ndarray):
        raise unsupported(f"`from_dlpack` of a {x.__class__.__name__}", "convert it before the call, and pass it in.")
    return as_tracer(x).copy("K") if copy else as_tracer(x)[...]


def _ask_of_model(function: Any, /, *arguments: Any, **keywords: Any) -> Any:
    """NumPy takes a scalar for its dtype, and refuses an array with an error that libraries rely on."""

    def model(item: Any) -> Any:
        is_number = type(item) is Scalar or isinstance(item, Tracer) and item.is_scalar and not item.is_weak
        return np.asarray(stand_in(item))[()] if is_number else stand_in(item)

    return function(*map(model, arguments), **keywords)


for _function in (np.finfo, np.iinfo):
    implements(_function)(functools.partial(_ask_of_model, _function))

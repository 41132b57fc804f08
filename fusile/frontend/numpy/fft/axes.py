"""One transform along any axis of any array: what NumPy's functions and SciPy's share."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from fusile.dialects.sizes import Size, product
from fusile.dialects.types import DType, complex_dtype, part_dtype
from fusile.frontend.arrays import Tracer, values
from fusile.frontend.arrays.convert import to_size
from fusile.frontend.numpy.common import converted, cut, np_, resized, working
from fusile.frontend.numpy.fft import real
from fusile.frontend.numpy.fft.transform import reshaped, transform
from fusile.frontend.trace import current


class Kind(NamedTuple):
    sign: int
    """Of the exponent. It is positive in the transforms that are called inverse."""
    takes_real: bool = False
    gives_real: bool = False

    def length(self, size: Size, n: Any) -> int:
        """The transform's, on which the function is specialised. `size` is the axis's."""
        default = 2 * (size - 1) if self.gives_real else size
        length = current().specialize(default if n is None else to_size(n))
        if length < 1:
            raise ValueError(f"Invalid number of FFT data points ({length}) specified.")
        return length

    def scale(self, n: int, norm: Any, dtype: DType) -> float:
        if norm not in (None, "backward", "ortho", "forward"):
            raise ValueError(f'Invalid norm value {norm}; should be "backward", "ortho" or "forward".')
        if norm == "ortho":
            return float(1 / np.sqrt(dtype.type(n)))
        return float(1 / dtype.type(n)) if (norm == "forward") == (self.sign < 0) else 1


KINDS = {
    "fft": Kind(-1),
    "ifft": Kind(1),
    "rfft": Kind(-1, takes_real=True),
    "ihfft": Kind(1, takes_real=True),
    "hfft": Kind(-1, gives_real=True),
    "irfft": Kind(1, gives_real=True),
}


def along(kind: Kind, x: Tracer, n: int, axis: int, scale: float, dtype: DType) -> Tracer:
    """The result has `dtype`, and the memory order of `x`, in which the work is done too."""
    order, wide = x.order, working(part_dtype(dtype))
    taken, given = (n // 2 + 1 if is_half else n for is_half in (kind.gives_real, kind.takes_real))
    shape = resized(x.sizes, axis, given)
    if 0 in x.sizes:
        return Tracer.new(values.constant(0, dtype, shape), order)
    x = converted(_fitted(x, axis, taken), wide if kind.takes_real else complex_dtype(wide))
    x, place = x.transpose(order), order.index(axis)
    x = reshaped(x, product(x.sizes[:place]), taken, product(x.sizes[place + 1 :]))
    if kind.takes_real:
        result = real.forward(x, n, scale)
        result = result if kind.sign < 0 else result.conj()
    elif kind.gives_real:
        result = real.backward(x if kind.sign > 0 else x.conj(), n, scale)
    else:
        result = transform(x, kind.sign, scale)
    value = values.reshape(values.cast(result.load(), dtype), tuple(shape[k] for k in order))
    return Tracer.new(values.transpose(value, values.inverse(order)), order)


def _fitted(x: Tracer, axis: int, length: int) -> Tracer:
    """Cut short, or padded with zeros."""
    if x.sizes[axis] != length and not current().holds(x.sizes[axis] - length):
        widths = [(0, length - current().specialize(size) if k == axis else 0) for k, size in enumerate(x.sizes)]
        x = np_.pad(x, widths)
    return x if x.sizes[axis] == length else cut(x, axis, 0, length)

"""One transform along any axis of any array: what NumPy's functions and SciPy's share."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
from mlir import ir

from fusile.dialects.control import Body
from fusile.dialects.sizes import Size, minimum, product
from fusile.dialects.types import DType, TensorType, complex_dtype, part_dtype
from fusile.frontend.arrays import Tracer, values
from fusile.frontend.arrays.convert import to_size
from fusile.frontend.arrays.layout import Order
from fusile.frontend.numpy.common import converted, cut, np_, resized, working
from fusile.frontend.numpy.fft import real
from fusile.frontend.numpy.fft.transform import once_a_trace, reshaped, transform
from fusile.frontend.scalars import from_size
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
    trace, value = current(), x.load()
    body = _function(kind, trace.type_of(value), tuple(x.order), n, axis, scale, dtype)
    trace.budget.count_op()
    trace.locate()
    return Tracer.new(trace.builder.apply([value], body)[0], x.order)


@once_a_trace
def _function(kind: Kind, type_: TensorType, order: Order, n: int, axis: int, scale: float, dtype: DType) -> Body:
    """A time-stepping loop has thousands of transforms, each of which is then one step of its trace."""
    return current().builder.body(
        [type_], lambda x: [_compute(kind, Tracer.new(x), order, n, axis, scale, dtype)], "fft"
    )


def _compute(kind: Kind, x: Tracer, order: Order, n: int, axis: int, scale: float, dtype: DType) -> ir.Value:
    wide = working(part_dtype(dtype))
    taken, given = (n // 2 + 1 if is_half else n for is_half in (kind.gives_real, kind.takes_real))
    shape = resized(x.sizes, axis, given)
    if 0 in x.sizes:
        return values.constant(0, dtype, shape)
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
    return values.transpose(value, values.inverse(order))


def _fitted(x: Tracer, axis: int, length: int) -> Tracer:
    """Cut short, or padded with zeros. A symbolic size is guarded only if that spares a copy."""
    trace, size = current(), x.sizes[axis]
    kept = length if trace.hint(size) == length and trace.equal(size, length) else minimum(size, length)
    x = x if kept == size else cut(x, axis, 0, kept)
    padding = [(0, from_size(length - kept) if k == axis else 0) for k in range(x.ndim)]
    return x if kept == length else np_.pad(x, padding)

"""What an array tells about itself, and its small methods."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from typing import Any

import numpy as np

from fusile.dialects.sizes import Size, product
from fusile.dialects.types import Shape, part_dtype
from fusile.frontend.arrays import Tracer, layout, values
from fusile.frontend.arrays.convert import as_dtype, as_tracer, as_value, is_sequence, to_shape, weak_type
from fusile.frontend.arrays.dispatch import implements, unsupported
from fusile.frontend.arrays.views import Bitcast, Interleaving, Regrouping
from fusile.frontend.numpy.common import axis_tuple, np_, stand_in
from fusile.frontend.scalars import from_size
from fusile.frontend.trace import current

implements(attribute="itemsize")(lambda x: x.dtype.itemsize)
implements(attribute="nbytes")(lambda x: from_size(product(x.sizes) * x.dtype.itemsize))
implements(attribute="strides")(lambda x: tuple(map(from_size, x.strides_in_bytes)))
implements(attribute="device")(lambda x: "cpu")
implements(np.shape)(lambda a: () if weak_type(a) else as_tracer(a).shape)
implements(np.ndim)(lambda a: 0 if weak_type(a) else as_tracer(a).ndim)
implements(np.isscalar)(lambda element: bool(weak_type(element)) or np.isscalar(element))
implements(np.iterable)(lambda y: y.ndim > 0 if isinstance(y, Tracer) else np.iterable(y))


@implements(np.size)
def size(a: Any, axis: Any = None) -> Any:
    x = as_tracer(a)
    return from_size(product(x.sizes[k] for k in axis_tuple(axis, x.ndim)))


@implements(np.broadcast_shapes)
def broadcast_shapes(*shapes: Any) -> tuple[Any, ...]:
    return tuple(map(from_size, values.common_shape(*map(to_shape, shapes))))


def _ask_of_stand_ins(function: Any, /, *arguments: Any, **keywords: Any) -> Any:
    return function(*map(stand_in, arguments), **keywords)


for _function in (np.result_type, np.can_cast, np.common_type):
    implements(_function)(functools.partial(_ask_of_stand_ins, _function))


@implements(np.shares_memory, np.may_share_memory)
def shares_memory(a: Any, b: Any, /, max_work: Any = None) -> bool:
    raise unsupported("Asking whether arrays share memory", "ask before the call.")


@implements(method="fill")
def fill(x: Tracer, value: Any) -> None:
    if is_sequence(value):
        raise ValueError("setting an array element with a sequence.")
    x.store(as_value(value, x.dtype, x.sizes))


@implements(method="view")
def view(x: Tracer, dtype: Any = None, type: Any = None) -> Tracer:
    if type not in (None, np.ndarray):
        raise unsupported(f"A view as a {type.__name__}")
    dtype = x.dtype if dtype is None or dtype is np.ndarray else as_dtype(dtype)
    if dtype != x.dtype and "c" in (dtype.kind, x.kind):
        return _through_parts(x, dtype)
    if dtype.itemsize != x.dtype.itemsize:
        return _regrouped(x, dtype)
    result = x[...] if dtype == x.dtype else x.derive(Bitcast(dtype), x.sizes, x.spacing)
    result.dtype = dtype
    return result[()] if x.is_scalar else result


def _rows_to_regroup(x: Tracer, dtype: np.dtype) -> tuple[Shape, Size, Shape]:
    """The outer sizes, the last size and the outer strides in bytes, if NumPy allows a view with that item size."""
    if not x.ndim:
        raise ValueError("Changing the dtype of a 0d array is only supported if the itemsize is unchanged")
    length, equal = x.sizes[-1], current().equal
    if not equal(x.strides_in_bytes[-1], x.dtype.itemsize) and not equal(length, 1) and 0 not in x.sizes:
        raise ValueError("To change to a dtype of a different size, the last axis must be contiguous")
    if not equal(length * x.dtype.itemsize % dtype.itemsize, 0):
        raise ValueError("When changing to a larger dtype, its size must divide that of the last axis, in bytes.")
    return x.sizes[:-1], length, x.strides_in_bytes[:-1]


def _regrouped(x: Tracer, dtype: np.dtype) -> Tracer:
    if any(a.tracer.buffer is x.buffer and not a.example.dtype.isnative for a in current().outside.inputs.arrays):
        raise unsupported("A view of a byte-swapped array with another item size", "take that view before the call.")
    if "b" in (x.kind, dtype.kind):
        raise unsupported(f"A view of {x.dtype} as {dtype}", "convert it with astype first.")
    outer, length, steps = _rows_to_regroup(x, dtype)
    shape = (*outer, length * x.dtype.itemsize // dtype.itemsize)
    return x.reinterpreted(Regrouping(dtype), dtype, shape, (*steps, dtype.itemsize))


def _through_parts(x: Tracer, dtype: np.dtype) -> Tracer:
    """A view between complex numbers and their parts."""
    if part_dtype(dtype).itemsize != part_dtype(x.dtype).itemsize:
        raise unsupported(f"A view of {x.dtype} as {dtype}", "take `x.real` and `x.imag`, or build `a + 1j * b`.")
    outer, length, steps = _rows_to_regroup(x, dtype)
    if x.kind == "c":
        part = part_dtype(x.dtype)
        return view(x.reinterpreted(Interleaving(), part, (*outer, 2 * length), (*steps, part.itemsize)), dtype)
    return view(x, part_dtype(dtype)).reinterpreted(
        Interleaving(), dtype, (*outer, length // 2), (*steps, dtype.itemsize)
    )


@implements(attribute="flags")
class Flags:
    def __init__(self, x: Tracer) -> None:
        self._array = x

    @property
    def c_contiguous(self) -> bool:
        return self._is_dense(range(self._array.ndim))

    @property
    def f_contiguous(self) -> bool:
        return self._is_dense(range(self._array.ndim)[::-1])

    contiguous, fortran = c_contiguous, f_contiguous

    def _is_dense(self, order: range) -> bool:
        """A symbolic size of 0 or 1 can make it so, which takes a guard."""
        x, equal = self._array, current().equal
        return layout.is_dense(x.sizes, x.spacing, order, equal) or any(equal(size, 0) for size in x.sizes)

    @property
    def writeable(self) -> bool:
        return self._array.writeable

    @writeable.setter
    def writeable(self, allowed: bool) -> None:
        x = self._array
        if x.is_argument:
            raise unsupported("Changing an argument's flags", "change them before the call.")
        if allowed and not x.writeable and x.steps:
            raise unsupported("Making a read-only view writeable", "write to a copy.")
        x.writeable = bool(allowed)

    def __getitem__(self, key: str) -> bool:
        return getattr(self, {"C": "contiguous", "F": "fortran", "W": "writeable"}.get(key, key.lower()))

    def __getattr__(self, name: str) -> Any:
        raise (
            AttributeError(name)
            if name.startswith("_")
            else unsupported(f"The flag `{name}`", "read it before the call.")
        )


@implements(method="setflags")
def setflags(x: Tracer, write: bool | None = None) -> None:
    if write is not None:
        Flags(x).writeable = write


@implements(attribute="flat")
class Flat:
    """`x.flat`: the elements in C order, whatever the layout."""

    def __init__(self, x: Tracer) -> None:
        self._array = x

    def __len__(self) -> int:
        return len(self._array.ravel())

    def __iter__(self) -> Iterator[Tracer]:
        return iter(self._array.ravel())

    def __getitem__(self, key: Any) -> Tracer:
        return self._array.flatten()[key]

    def __setitem__(self, key: Any, item: Any) -> None:
        x = self._array
        elements, source = x.flatten(), as_tracer(item, x.dtype)
        # Unlike an array, this repeats a short right side.
        elements[key] = np_.resize(source, elements[key].shape) if source.ndim else source
        x.store(values.reshape(elements.load(), x.sizes))

"""The object that stands for an array, or a NumPy scalar, while a function is traced."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from mlir import ir

from fusile.dialects.sizes import Size, exact_quotient, product
from fusile.dialects.types import DType, Shape, TensorType, kind_of
from fusile.errors import Error
from fusile.frontend.arrays import known, layout, views
from fusile.frontend.arrays.dispatch import ATTRIBUTES, METHODS, misuse, unsupported
from fusile.frontend.scalars import from_size
from fusile.frontend.trace import Scope, Trace, active, current, escaped, fail

_ABOUT_MEMORY = ("base", "ctypes", "data", "resize")
"""Attributes that a copy of the contents would answer wrongly."""


@dataclass(slots=True, eq=False)
class Buffer:
    """One allocation. A write through any of its views replaces `value`."""

    trace: Trace
    scope: Scope
    """The only one that may write to it."""
    value: ir.Value
    strides: Shape
    argument: ir.Value | None = None
    """The argument whose memory this is, if the caller owns it."""
    twins: Twins | None = None


@dataclass(eq=False)
class Twins:
    """Buffers that NumPy would have made one, had some symbolic sizes been equal.

    That shows only when one is written and another is then read, so the guard waits until then.
    """

    unequal: set[tuple[Size, Size]] = field(default_factory=set)
    last_written: Buffer | None = None
    has_argument: bool = False
    returned: Buffer | None = None

    def note_use(self, buffer: Buffer, is_write: bool) -> None:
        if self.last_written not in (None, buffer) or (is_write and self.has_argument and buffer.argument is None):
            for a, b in sorted(self.unequal, key=str):
                current().wants_views |= current().equal(a, b)
            self.unequal.clear()
        if is_write:
            self.last_written = buffer

    def note_return(self, buffer: Buffer) -> None:
        """The caller would see that it shares memory with an argument, or with another result."""
        if self.returned not in (None, buffer) or self.has_argument and buffer.argument is None:
            trace = current()
            trace.wants_views |= any(trace.hint(a) == trace.hint(b) for a, b in self.unequal)
        self.returned = buffer


def _forward(name: str) -> Callable[..., Any]:
    return lambda self, *arguments, **keywords: METHODS[name](self, *arguments, **keywords)


def _settable(name: str) -> Any:
    return property(lambda self: ATTRIBUTES[name](self), _forward(f"__set_{name}__"))


def _unary(ufunc: np.ufunc) -> Callable[..., Any]:
    return lambda self: ufunc(self)


def _defers(x: Tracer, ufunc: np.ufunc, other: Any) -> bool:
    """Whether an operator is the other operand's business. `[0] * np.int64(3)` repeats the list."""
    repeats = ufunc is np.multiply and x.is_scalar and isinstance(other, list | tuple | str)
    return repeats or getattr(other, "__array_ufunc__", True) is None


def _binary(ufunc: np.ufunc) -> Callable[..., Any]:
    def apply(self: Tracer, other: Any) -> Any:
        if _defers(self, ufunc, other):
            return NotImplemented
        return self.__array_ufunc__(ufunc, "__call__", self, other)

    return apply


def _arithmetic(ufunc: np.ufunc) -> tuple[Callable[..., Any], ...]:
    """The operator, and its reflected and in-place forms."""

    def reflected(self: Tracer, other: Any) -> Any:
        if _defers(self, ufunc, other):
            return NotImplemented
        return self.__array_ufunc__(ufunc, "__call__", other, self)

    def in_place(self: Tracer, other: Any) -> Any:
        return self.__array_ufunc__(ufunc, "__call__", self, other, out=None if self.is_scalar else (self,))

    return _binary(ufunc), reflected, in_place


class Tracer:
    """A view of a buffer. `sizes` is NumPy's shape, and `spacing` its strides, in steps of `unit` bytes.

    That is an element, unless the strides are not whole elements.
    `offset` is in bytes, and is None for a view that was chosen by an index known only at run time.
    """

    __slots__ = (
        *("buffer", "steps", "sizes", "dtype", "spacing", "unit", "offset", "writeable", "is_scalar", "is_weak"),
        *("is_strict", "_loaded", "__weakref__"),
    )
    __array_priority__ = 100

    def __init__(self, buffer: Buffer, *, writeable: bool = True, is_scalar: bool = False) -> None:
        """The whole of `buffer`."""
        type_ = buffer.trace.type_of(buffer.value)
        self.buffer = buffer
        self.steps: tuple[views.Step, ...] = ()
        self.sizes: Shape = type_.shape
        self.dtype: DType = type_.dtype
        self.spacing: Shape = buffer.strides
        self.unit = type_.dtype.itemsize
        self.offset: Size | None = 0
        self.writeable, self.is_scalar = writeable and not is_scalar, is_scalar
        self.is_weak = False
        """Whether it stands for a Python number, and so takes the dtype of an array that it meets."""
        self.is_strict = False
        """Whether that number also raises, and leaves the function, as Python's does. A loop's own numbers do not."""
        self._loaded = (buffer.value, buffer.value)

    @staticmethod
    def new(value: ir.Value, order: Sequence[int] | None = None, *, scalar: bool = False) -> Tracer:
        """A new array with its axes in memory `order`. With `scalar`, rank 0 gives a NumPy scalar, as from a ufunc."""
        trace = current()
        shape = trace.type_of(value).shape
        buffer = Buffer(trace, trace.scope, value, layout.dense_strides(shape, order))
        return Tracer(buffer, is_scalar=scalar and not shape)

    def derive(self, step: views.Step, shape: Shape, strides: Shape, moved: Size | None = 0) -> Tracer:
        """A view of this view, which starts `moved` elements further on."""
        if self.is_scalar:
            return Tracer.new(self.load()).derive(step, shape, strides, moved)
        view = Tracer(self.buffer, writeable=self.writeable)
        view.steps, view._loaded = views.extend(self.steps, step), (None, None)
        view.sizes, view.dtype, view.spacing, view.unit = shape, self.dtype, strides, self.unit
        view.offset = None if self.offset is None or moved is None else self.offset + moved * self.unit
        return view

    @property
    def strides_in_bytes(self) -> Shape:
        return tuple(stride * self.unit for stride in self.spacing)

    def reinterpreted(self, step: views.Step, dtype: DType, shape: Shape, strides: Shape, moved: int = 0) -> Tracer:
        """A view with another item size. `strides` and `moved` are in bytes."""
        unit = 1 if any(exact_quotient(stride, dtype.itemsize) is None for stride in strides) else dtype.itemsize
        view = self.derive(step, shape, tuple(stride // unit for stride in strides))
        view.dtype, view.unit, view.offset = dtype, unit, None if view.offset is None else view.offset + moved
        return view

    def region(self, region: views.Region) -> Tracer:
        return self.derive(region, region.shape, region.strides(self.spacing), region.offset(self.spacing))

    def mapped(self, function: Callable[[ir.Value], ir.Value]) -> Tracer:
        """A new array, from a function of the contents that treats each element alone."""
        return Tracer.new(function(self.load()), self.order, scalar=self.is_scalar)

    def load(self) -> ir.Value:
        """The present contents."""
        self._require_trace()
        if self.buffer.twins:
            self.buffer.twins.note_use(self.buffer, is_write=False)
        if self._loaded[0] is not self.buffer.value or not self.buffer.trace.is_live(self._loaded[1]):
            self._loaded = (self.buffer.value, views.read(self.buffer.value, self.steps))
        return self._loaded[1]

    def store(self, value: ir.Value) -> None:
        """Replace the contents by `value`, which has exactly this shape and dtype."""
        self._require_trace()
        if not self.writeable:
            raise fail("assignment destination is read-only", "write to a copy: `x = x.copy()`.", ValueError)
        self.buffer.trace.require_own(self.buffer.scope)
        if self.buffer.twins:
            self.buffer.twins.note_use(self.buffer, is_write=True)
        if 0 not in self.sizes:
            self.buffer.value = views.write(self.buffer.value, self.steps, value)

    def _require_trace(self) -> None:
        if self.buffer.trace is not current():
            raise escaped()
        self.buffer.trace.require_live(self.buffer.value)

    def contents(self, user: str = "This call", fix: str = "make the call outside the function.") -> Any:
        """The value for Python's use, which only an array that does not depend on the arguments has."""
        value = known_value(self)
        if value is None:
            what = TensorType(self.sizes, self.dtype)
            raise fail(
                f"{user} needs the value of a traced {what}, which is unknown until the compiled function runs.", fix
            )
        return value[()] if self.is_scalar else value

    def _example(self) -> Any:
        """In eager mode, the contents in this call, if there is only one such value."""
        trace = self.buffer.trace
        if not trace.examples or trace is not active() or not trace.is_live(self.buffer.value):
            return None
        value = known.example(self.load())
        return value[()] if self.is_scalar and value is not None else value

    def _discrete(self, user: str, fix: str) -> Any:
        """The contents for a truth value or an integer. Those have no slope, so eager mode can give them."""
        return self.contents(user, fix) if (value := self._example()) is None else value

    @property
    def order(self) -> layout.Order:
        return layout.memory_order(self.sizes, self.spacing)

    @property
    def is_argument(self) -> bool:
        """Whether this is the caller's own array object, and not a view of it."""
        return self.buffer.argument is not None and not self.steps

    @property
    def kind(self) -> str:
        return kind_of(self.dtype)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """Makes `isinstance(x, np.ndarray)` and `np.isscalar(x)` answer as they would for the real thing."""
        return self.dtype.type if self.is_scalar else np.ndarray

    @property
    def shape(self) -> tuple[Any, ...]:
        return tuple(map(from_size, self.sizes))

    @shape.setter
    def shape(self, shape: Any) -> None:
        if self.is_argument:
            raise unsupported("Changing an argument's shape in place", "use `x = x.reshape(...)`.")
        current().require_own(self.buffer.scope)
        view = self.reshape(shape)
        if view.buffer is not self.buffer:
            raise fail("Incompatible shape for in-place modification.", "use `x.reshape(...)`.", AttributeError)
        self.steps, self.sizes, self.spacing, self._loaded = view.steps, view.sizes, view.spacing, view._loaded

    real, imag = _settable("real"), _settable("imag")

    @property
    def ndim(self) -> int:
        return len(self.sizes)

    @property
    def size(self) -> Any:
        return from_size(product(self.sizes))

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        if not hasattr(self.__class__, name):
            raise misuse(AttributeError, f"'numpy.{self.__class__.__name__}' object has no attribute '{name}'")
        if name in ATTRIBUTES:
            return ATTRIBUTES[name](self)
        if name in METHODS:
            return functools.partial(METHODS[name], self)
        if name in _ABOUT_MEMORY or known_value(self) is None:
            raise unsupported(f"The array attribute `{name}`")
        return getattr(self.contents(), name)

    def __hash__(self) -> int:
        if not self.is_scalar:
            raise misuse(TypeError, "unhashable type: 'numpy.ndarray'")
        return hash(self.contents("A key of a dict or set", "keep the table in an array, and index that."))

    def __repr__(self) -> str:
        value = self._example()
        return f"traced {TensorType(self.sizes, self.dtype) if value is None else repr(value)}"

    def __str__(self) -> str:
        """Printing must not specialise the function, so it shows only contents that are the same on every call."""
        if (value := self._example()) is not None:
            return str(value)
        is_fixed = self.buffer.trace is active() and known.is_fixed(self.load())
        return str(self.contents()) if is_fixed else repr(self)

    def __format__(self, specification: str) -> str:
        value = known_value(self) if (example := self._example()) is None else example
        return repr(self) if value is None else format(value, specification)

    def __len__(self) -> int:
        if not self.sizes:
            raise misuse(TypeError, "len() of unsized object")
        return current().specialize(self.sizes[0])

    def __iter__(self) -> Iterator[Any]:
        return map(self.__getitem__, range(len(self)))

    def __contains__(self, item: Any) -> bool:
        return bool((self == item).any())

    def __bool__(self) -> bool:
        if not current().equal(product(self.sizes), 1):
            raise fail(
                "The truth value of an array that does not have exactly one element is ambiguous.",
                "select element by element with np.where(condition, a, b).",
                ValueError,
            )
        fix = (
            "compute both results and select one with np.where(condition, a, b), run only one with fs.cond, or loop "
            "with fs.while_loop. In place of an assert, call fs.require."
        )
        return bool(self._discrete("This condition", fix))

    def _number(self, convert: Callable[[Any], Any], user: str, fix: str) -> Any:
        try:
            return convert((self.contents if convert in (float, complex) else self._discrete)(user, fix))
        except (TypeError, ValueError, OverflowError) as error:
            raise error if isinstance(error, Error) else misuse(type(error), str(error)) from None

    def __index__(self) -> int:
        fix = (
            "a shape, an axis or a count cannot depend on array values. Pass it as a Python int. To index a list, make "
            "it an array; to loop that many times, use fs.fori_loop."
        )
        return self._number(operator.index, "This use as a Python int", fix)

    def __int__(self) -> int:
        return self._number(int, "int()", "keep it a NumPy value, with `x.astype(int)`.")

    def __float__(self) -> float:
        return self._number(float, "float()", "keep it a NumPy value, and use NumPy's functions on it, not `math`'s.")

    def __complex__(self) -> complex:
        return self._number(complex, "complex()", "keep it a NumPy value: write `x + 1j * y` for `complex(x, y)`.")

    def __round__(self, digits: int | None = None) -> Any:
        if digits is None:
            return self._number(round, "round()", "keep it a NumPy value, with `np.rint(x)`.")
        return self.round(digits)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        fix = "only NumPy's own functions, called from Python code, can take a traced array. See docs/numpy.md."
        return np.array(self.contents("Code outside NumPy's Python interface", fix), dtype, copy=copy or None)

    def __copy__(self) -> Tracer:
        return self.copy("K")

    def __deepcopy__(self, memo: Any) -> Tracer:
        return self.copy("K")

    def __reduce__(self) -> Any:
        raise unsupported("Pickling an array")

    __array_ufunc__ = _forward("__array_ufunc__")
    __array_function__ = _forward("__array_function__")
    __array_namespace__ = _forward("__array_namespace__")
    __dlpack__, __dlpack_device__ = _forward("__dlpack__"), _forward("__dlpack_device__")
    __getitem__ = _forward("__getitem__")
    __setitem__ = _forward("__setitem__")
    __pow__ = _forward("__pow__")
    __add__, __radd__, __iadd__ = _arithmetic(np.add)
    __sub__, __rsub__, __isub__ = _arithmetic(np.subtract)
    __mul__, __rmul__, __imul__ = _arithmetic(np.multiply)
    __matmul__, __rmatmul__, __imatmul__ = _arithmetic(np.matmul)
    __truediv__, __rtruediv__, __itruediv__ = _arithmetic(np.divide)
    __floordiv__, __rfloordiv__, __ifloordiv__ = _arithmetic(np.floor_divide)
    __mod__, __rmod__, __imod__ = _arithmetic(np.remainder)
    __divmod__, __rdivmod__ = _arithmetic(np.divmod)[:2]
    __rpow__, __ipow__ = _arithmetic(np.power)[1:]
    __lshift__, __rlshift__, __ilshift__ = _arithmetic(np.left_shift)
    __rshift__, __rrshift__, __irshift__ = _arithmetic(np.right_shift)
    __and__, __rand__, __iand__ = _arithmetic(np.bitwise_and)
    __or__, __ror__, __ior__ = _arithmetic(np.bitwise_or)
    __xor__, __rxor__, __ixor__ = _arithmetic(np.bitwise_xor)
    __lt__, __le__ = _binary(np.less), _binary(np.less_equal)
    __gt__, __ge__ = _binary(np.greater), _binary(np.greater_equal)
    __eq__ = _forward("__eq__")
    __ne__ = _forward("__ne__")
    __neg__, __pos__ = _unary(np.negative), _unary(np.positive)
    __abs__, __invert__ = _unary(np.absolute), _unary(np.invert)


def known_value(tracer: Tracer) -> np.ndarray | None:
    """A read-only array with the tracer's contents, or None if they depend on an array argument.

    Whatever symbolic sizes and Python scalars the contents depend on are specialised. A NumPy scalar has rank 0.
    """
    value = tracer.load()
    return known.compute(value) if known.is_known(value) else None

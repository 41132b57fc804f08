"""Python's numbers as run-time values. Python itself replays their arithmetic on each call."""

from __future__ import annotations

import math
import operator
import weakref
from collections.abc import Callable
from typing import Any

import ml_dtypes
import numpy as np
from mlir import ir

from fusile.dialects import sizes
from fusile.dialects.sizes import Size
from fusile.dialects.types import BOOL, FLOAT64, INT64, DType, TensorType, kind_of, part_dtype
from fusile.errors import TraceError
from fusile.frontend.places import user_place
from fusile.frontend.trace import Trace, active, current, escaped, fail

NUMBERS = (bool, int, float, complex)

_SIZE_RULES: dict[Callable[..., Any], Callable[..., Size]] = {
    **{rule: rule for rule in (operator.add, operator.sub, operator.mul, operator.floordiv, operator.mod)},
    operator.neg: operator.neg,
    operator.pos: lambda size: size,
    min: sizes.minimum,
    max: sizes.maximum,
}


class Scalar:
    """A Python number that may differ on each call. `value` is the example's; using it unguarded freezes it."""

    __slots__ = ("_operands", "_recipe", "_size", "_trace", "_variable", "is_size", "uses", "value")

    def __init__(self, value: Any, variable: str | None, size: Size | None = None) -> None:
        self.value, self._variable, self._size = value, variable, size
        self.is_size = size is not None
        self.uses = 0
        """How often the script refers to it."""
        self._trace = weakref.ref(current())
        self._recipe: tuple[Callable[..., Any], tuple[Any, ...]] | None = None
        self._operands: dict[DType, ir.Value] = {}

    @property
    def python_type(self) -> type:
        return type(self.value)

    @property
    def trace(self) -> Trace:
        trace = current()
        if self._trace() is not trace:
            raise escaped()
        return trace

    @property
    def variable(self) -> str:
        """The variable that holds it in the script."""
        trace = self.trace
        self.uses += 1
        if self._variable is None:
            assert self._size is not None
            self._variable = trace.script.let(trace.expression(self._size))
        return self._variable

    def inspected_type(self) -> type:
        """Its type, for the user's code to see. An export then requires that type even where arithmetic would not."""
        script, kind = self.trace.script, self.python_type
        if self._variable in script.computed:
            script.require(f"isinstance({self._variable}, {kind.__name__})", f"a Python scalar is a {kind.__name__}")
        return kind

    def operand(self, dtype: DType) -> ir.Value:
        """A value of rank 0, converted on each call as NumPy converts a Python number."""
        trace = self.trace
        if dtype not in self._operands:
            if self._size is not None and dtype == INT64:
                self._operands[dtype] = trace.op("size", value=self._size)
            elif dtype.kind == "c":
                number = replay(complex, self)
                parts = (part.operand(part_dtype(dtype)) for part in (number.real, number.imag))
                return trace.op("complex", *parts)  # Not kept, as it belongs to the body that is being traced.
            else:
                self._operands[dtype] = trace.builder.operand(TensorType((), dtype), self._converted(dtype))
        return self._operands[dtype]

    def _converted(self, dtype: DType) -> str:
        script = self.trace.script
        if dtype == BOOL:
            return replay(bool, self).variable
        if kind_of(dtype) == "f":
            number = replay(float, self).variable
            if dtype == FLOAT64:
                return number
            limit = float(ml_dtypes.finfo(dtype).max)
            narrow = script.call(rounded, number, script.constant(dtype))
            return script.let(f"{number} if {-limit} <= {number} <= {limit} else {narrow}")
        whole, limits = replay(int, self), np.iinfo(dtype)
        if not limits.min <= whole.value <= limits.max:
            cause = f"Python integer {whole.value} out of bounds for {dtype}"
            raise fail(cause, "convert the array to a wider dtype first, with astype.", OverflowError)
        self.trace.assume(
            f"{limits.min} <= {whole.variable} <= {limits.max}", f"a Python integer fits {dtype}", kind=OverflowError
        )
        return whole.variable

    def specialize(self) -> Any:
        """The example's value, which the trace is then good for alone."""
        trace = self.trace
        if self._size is not None:
            return trace.specialize(self._size)
        trace.assume(same_number(self.variable, self.value), f"a Python scalar is {self.value!r}", specializes=True)
        return self.value

    def __bool__(self) -> bool:
        truth = bool(self.value)
        self.trace.assume(self.variable if truth else f"not {self.variable}", f"a condition is {truth}")
        return truth

    def __index__(self) -> int:
        if self.python_type in (float, complex):
            cause = f"{self.python_type.__name__!r} object cannot be interpreted as an integer"
            raise fail(cause, "convert it with int().", TypeError)
        return int(self.specialize())

    def __int__(self) -> int:
        return replay(int, self).specialize()

    def __float__(self) -> float:
        return float(self.specialize())

    def __complex__(self) -> complex:
        return complex(self.specialize())

    def __hash__(self) -> int:
        return hash(self.specialize())

    def __format__(self, spec: str) -> str:
        return self._shown(lambda value: format(value, spec))

    def __repr__(self) -> str:
        if active() is None or self._trace() is not active():
            return f"<traced {self.python_type.__name__}>"
        return self._shown(repr)

    def _shown(self, show: Callable[[Any], str]) -> str:
        """A size that a Spec leaves open shows its name, but only an error that ends the trace may use that text."""
        trace = self.trace
        try:
            return show(self.specialize())
        except TraceError as error:
            trace.swallowed = trace.swallowed or error
            return str(self._size)

    def __round__(self, digits: int | None = None) -> Any:
        return replay(round, self) if digits is None else replay(round, self, digits)

    def __copy__(self) -> Scalar:
        return self

    def __deepcopy__(self, memo: object) -> Scalar:
        return self

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(self.python_type, name):
            raise AttributeError(f"{self.python_type.__name__!r} object has no attribute {name!r}")
        member = getattr(self.python_type, name)
        if callable(member):
            return lambda *arguments: replay(member, self, *arguments)
        return replay(operator.attrgetter(name), self)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **keywords: Any) -> Any:
        """Reached by an operator between this and a NumPy scalar."""
        from fusile.frontend.numpy import lookup  # It is built on this module.

        function = ufunc if method == "__call__" else getattr(ufunc, method)
        implementation = lookup(function)
        return implementation(*inputs, **keywords) if implementation else function(*map(concrete, inputs), **keywords)


def rounded(number: float, dtype: DType) -> Any:
    with np.errstate(all="ignore"):
        return dtype.type(number)


def same_number(variable: str, value: Any) -> str:
    """A condition that a number of the same type is `value`. It tells the zeros apart, and matches NaN."""
    if type(value) is complex:
        return f"{same_number(f'{variable}.real', value.real)} and {same_number(f'{variable}.imag', value.imag)}"
    if type(value) is not float:
        return f"{variable} == {hex(value)}"
    if value == 0 or not math.isfinite(value):
        return f"repr({variable}) == '{value!r}'"
    return f"{variable} == {value!r}"


def replay(function: Callable[..., Any], *arguments: Any, spelling: str | None = None) -> Any:
    """`function(*arguments)`, computed anew on each call. The function must be pure."""
    if len(arguments) == 1 and type(arguments[0]) is Scalar and arguments[0].python_type is function:
        return arguments[0]
    trace = current()
    trace.budget.count_op()
    values = [argument.value if type(argument) is Scalar else argument for argument in arguments]
    try:
        value = function(*values)
    except (ArithmeticError, ValueError, TypeError) as error:
        # A caller that catches the error takes a path that is right for these values only.
        for argument in arguments:
            if type(argument) is Scalar and argument._size is None:
                argument.specialize()
            elif type(argument) is Scalar:
                trace.equal(as_size(argument), argument.value)
        raise fail(str(error), "check the Python numbers that this line computes with.", type(error)) from None
    script = trace.script
    texts = [argument.variable if type(argument) is Scalar else script.constant(argument) for argument in arguments]
    variable = script.let(spelling.format(*texts) if spelling else script.call(function, *texts))
    if variable not in script.computed:
        script.computed[variable] = type(value), user_place()
    result = _result(value, variable)
    if type(result) is Scalar and (spelling is None or function is operator.pow):
        name = result.python_type.__name__
        script.require(f"type({result.variable}) is {name}", f"arithmetic on Python scalars gives a {name}")
    if function in _SIZE_RULES and len(values) <= 2 and all(type(value) is int for value in values):
        result._recipe = function, arguments
    return result


def _result(value: Any, variable: str) -> Any:
    script = current().script
    if type(value) is tuple:
        return tuple(_result(item, script.let(f"{variable}[{n}]")) for n, item in enumerate(value))
    if type(value) in NUMBERS:
        return Scalar(value, variable)
    script.require(f"{variable} == {script.constant(value)}", f"arithmetic on Python scalars gives {value!r}")
    return value


def _unary(function: Callable[[Any], Any], spelling: str | None) -> Callable[[Scalar], Any]:
    return lambda self: replay(function, self, spelling=spelling)


def _binary(function: Callable[[Any, Any], Any], spelling: str, reflected: bool) -> Callable[[Scalar, Any], Any]:
    def method(self: Scalar, other: Any) -> Any:
        if type(other) is np.float64 and self.python_type is complex and not reflected:
            other = float(other)  # It is a float, so Python's complex number takes it before NumPy is asked.
        if type(other) is not Scalar and (not isinstance(other, NUMBERS) or isinstance(other, np.generic)):
            return NotImplemented
        return replay(function, *((other, self) if reflected else (self, other)), spelling=spelling)

    return method


def _define_operators() -> None:
    arithmetic = "add + sub - mul * truediv / floordiv // mod % pow ** lshift << rshift >> and & or | xor ^".split()
    comparisons = "lt < le <= eq == ne != gt > ge >=".split()
    for words, prefixes in ((arithmetic, ("", "r")), (comparisons, ("",))):
        for name, sign in zip(words[::2], words[1::2]):
            for prefix in prefixes:
                method = _binary(getattr(operator, f"__{name}__"), f"{{}} {sign} {{}}", reflected=bool(prefix))
                setattr(Scalar, f"__{prefix}{name}__", method)
    for prefix in ("", "r"):
        setattr(Scalar, f"__{prefix}divmod__", _binary(divmod, "divmod({}, {})", reflected=bool(prefix)))
    for name, spelling in {"neg": "-{}", "pos": "+{}", "invert": "~{}", "abs": "abs({})"}.items():
        setattr(Scalar, f"__{name}__", _unary(getattr(operator, name), spelling))
    for name in ("floor", "ceil", "trunc"):
        setattr(Scalar, f"__{name}__", _unary(getattr(math, name), None))


_define_operators()


def as_size(number: Any) -> Size:
    """An integer as a size expression. One that only run time knows becomes a symbol, guarded to keep its sign."""
    if type(number) is sizes.Expr:
        return number
    if type(number) is not Scalar or number.python_type is not int:
        try:
            return operator.index(number)
        except TypeError as error:
            raise error if hasattr(error, "fix") else fail(str(error), "pass an integer.", TypeError) from None
    trace = number.trace
    if number._size is None and number._recipe is not None:
        function, arguments = number._recipe
        operands = [as_size(argument) for argument in arguments]
        if function not in (operator.floordiv, operator.mod) or trace.holds(operands[1] - 1):
            number._size = _SIZE_RULES[function](*operands)
    if number._size is None:
        # Symbols are never negative. The bound keeps index arithmetic within 64 bits.
        magnitude = number.variable if number.value >= 0 else f"-1 - {number.variable}"
        if abs(number.value) >= 2**48:
            return number.specialize()
        trace.assume(f"0 <= {magnitude} < {2**48}", "an integer that is used as a size keeps its sign")
        symbol = trace.symbol(magnitude, max(number.value, -1 - number.value))
        trace.integers |= sizes.symbols_of(symbol)
        number._size = symbol if number.value >= 0 else -1 - symbol
    return number._size


def only_counts(last: Any, first: Any) -> bool:
    """Whether `last` is `first` plus constants, and the trace has used none of these sums for anything else."""
    uses = 0
    while type(last) is Scalar and last.uses == uses:
        if last is first:
            return uses > 0
        if last._recipe is None or last._recipe[0] is not operator.add or type(last._recipe[1][1]) is not int:
            break
        last, uses = last._recipe[1][0], 1
    return False


def from_size(size: Size) -> Any:
    """A size as the user's code sees it: an `int`, or a `Scalar` if it is symbolic."""
    return size if isinstance(size, int) else Scalar(current().hint(size), None, size)


def in_example(value: Any, sizes_only: bool = False) -> Any:
    """`value` with this trace's numbers filled in and nothing guarded, for a side effect that only tracing has."""
    if type(value) is tuple:
        return tuple(in_example(item, sizes_only) for item in value)
    return value.value if type(value) is Scalar and (value.is_size or not sizes_only) else value


def concrete(value: Any) -> Any:
    """A `Scalar`'s Python value, on which the trace is specialised. Any other object passes through."""
    return value.specialize() if type(value) is Scalar else value

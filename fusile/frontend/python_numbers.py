"""Python's functions of numbers, such as `float`, `max` and `math.sqrt`, on values that only the program knows.

What Python would return as its own number is a weak tracer, and what it would raise is checked when the program runs.
"""

from __future__ import annotations

import cmath
import functools
import math
from collections.abc import Callable
from types import GeneratorType
from typing import Any

import numpy as np

from fusile.dialects.types import BOOL, COMPLEX128, FLOAT64, INT64
from fusile.frontend import calls, operands
from fusile.frontend.arrays import Tracer, known, values
from fusile.frontend.arrays.convert import as_tracer, as_value, weak_type
from fusile.frontend.arrays.dispatch import implements, misuse
from fusile.frontend.arrays.weak import raise_if, weakened
from fusile.frontend.numpy.common import from_parts, np_, promoted
from fusile.frontend.trace import current

_LONGEST_LIST = 10_000
_WIDEST = {"b": BOOL, "i": INT64, "u": INT64, "f": FLOAT64, "c": COMPLEX128}


def apply(function: Any, arguments: tuple[Any, ...]) -> Any:
    """Our result for a call with no keywords, or NotImplemented if Python itself should make it."""
    if (implementation := _BY_ID.get(id(function))) is None:
        return NotImplemented
    if function is min or function is max:
        if len(arguments) == 1 and type(arguments[0]) in (GeneratorType, map):
            return calls.call(function, list(operands.operand(arguments[0])))
        arguments = _candidates(function, arguments)
    if not all(map(_is_number, arguments)) or not any(map(_is_unknown, arguments)):
        return NotImplemented
    return implementation(*arguments) if len(arguments) in _ARITIES.get(function, (1,)) else NotImplemented


def _is_number(item: Any) -> bool:
    return bool(weak_type(item)) or type(item) is Tracer and not item.ndim or isinstance(item, np.number | np.bool_)


def _is_unknown(item: Any) -> bool:
    if type(item) is not Tracer or item.is_weak:
        return type(item) is Tracer
    outside = current().outside
    # A refusal brings another trace, which reads NumPy's scalars as Python's. Those can be sizes and conditions too.
    if outside.has_numpy_scalars and not outside.history.reads_numpy_scalars:
        return False
    return not known.is_known(item.load())


def _real(item: Any) -> Tracer:
    if (x := as_tracer(item)).kind == "c":
        if weak_type(item):
            raise misuse(TypeError, "must be real number, not complex")
        return x.real  # NumPy's scalars only warn.
    return x


def _number(x: Any, dtype: np.dtype) -> Tracer:
    """A new scalar, so that the one that it is made from stays strongly typed."""
    return weakened(Tracer.new(values.cast(as_tracer(x).load(), dtype), scalar=True))


def _in_eager_mode(convert: Callable[[Any], Any], item: Any) -> Any:
    """What has no slope can be this call's own value."""
    example = item._example() if type(item) is Tracer else None
    return None if example is None else convert(example[()])


def _integer(convert: Callable[[Any], Any], rounding: Any, item: Any) -> Any:
    if (number := _in_eager_mode(convert, item)) is not None:
        return number
    x = _real(item)
    if x.kind == "f":
        x = rounding(x.astype(FLOAT64))
        raise_if(x != x, ValueError, "cannot convert float NaN to integer")
        raise_if((x < -(2.0**63)) | (x >= 2.0**63), OverflowError, "cannot convert this float to an integer of 64 bits")
    elif x.dtype == np.uint64:
        raise_if(x >= 2**63, OverflowError, "this integer does not fit in 64 bits with a sign")
    return _number(x, INT64)


def _truth(item: Any) -> Any:
    return _number(item, BOOL) if (truth := _in_eager_mode(bool, item)) is None else truth


def _complex(real: Any, *imag: Any) -> Any:
    if not imag:
        return _number(real, COMPLEX128)
    parts = [as_tracer(part) for part in (real, *imag)]
    if any(x.kind == "c" for x in parts):
        return NotImplemented
    return weakened(from_parts(*(x.astype(FLOAT64)[()] for x in parts)))


def _candidates(function: Any, arguments: tuple[Any, ...]) -> tuple[Any, ...]:
    if len(arguments) != 1:
        return arguments
    (items,) = arguments
    if type(items) is Tracer and items.ndim == 1 and items.kind != "c" and _is_unknown(items):
        if current().holds(items.sizes[0] - 1):
            # Only a NaN that comes first is ever kept.
            return items[0], (np.fmin if function is min else np.fmax).reduce(items)
    return tuple(items) if type(items) in (list, tuple) else ()


def _extreme(function: Any, *items: Any) -> Any:
    """A later item wins only if it compares as beyond the best so far."""
    if all(type(item) is not Tracer or item._example() is not None for item in items):
        return function(*items)
    if complex in map(weak_type, items):
        raise misuse(TypeError, f"{function.__name__}() cannot order complex numbers")

    def better(best: Any, item: Any) -> Any:
        wins, dtype = item < best if function is min else item > best, promoted(best, item)
        chosen = Tracer.new(values.op("where", as_value(wins, BOOL), *(as_value(x, dtype) for x in (item, best))))[()]
        return weakened(chosen) if weak_type(best) and weak_type(item) else chosen

    return functools.reduce(better, items)


def _math(ufunc: Any, *items: Any, at_infinity: type[Exception] = OverflowError) -> Tracer:
    """`math` raises where finite numbers give none, and where a NaN is made."""
    wide = [_real(item).astype(FLOAT64)[()] for item in items]
    result = ufunc(*wide)
    given = functools.reduce(np_.maximum, map(abs, wide))
    raise_if((result != result) & (given == given), ValueError, "math domain error")
    cause = "math domain error" if at_infinity is ValueError else "math range error"
    raise_if(np_.isinf(result) & (given < math.inf), at_infinity, cause)
    return weakened(result)


def _log(x: Any, *base: Any) -> Tracer:
    natural = functools.partial(_math, np.log, at_infinity=ValueError)
    return natural(x) / natural(*base) if base else natural(x)


def _power(x: Any, y: Any) -> Tracer:
    raise_if((as_tracer(x) == 0) & (as_tracer(y) < 0) & np_.isfinite(as_tracer(y)), ValueError, "math domain error")
    return _math(np.power, x, y)


def _total(ufunc: Any, *items: Any) -> Tracer:
    """A function that is defined everywhere, and never overflows."""
    result = ufunc(*(_real(item).astype(FLOAT64)[()] for item in items))
    return _number(result, result.dtype)


def _special(name: str) -> Callable[[Tracer], Tracer]:
    return lambda x: Tracer.new(values.op(name, x.load()), scalar=True)


def _own_number(x: Tracer) -> Any:
    return _integer(int, None, x) if x.kind in "iu" else _truth(x) if x.kind == "b" else _number(x, _WIDEST[x.kind])


@implements(method="item")
def item(x: Tracer, *index: Any) -> Any:
    if not _is_unknown(x):
        return x.contents("`item()`", "keep it a NumPy value.").item(*index)
    index = index[0] if len(index) == 1 and type(index[0]) is tuple else index
    if not index and not all(current().equal(size, 1) for size in x.sizes):
        raise ValueError("can only convert an array of size 1 to a Python scalar")
    if len(index) > 1 and len(index) != x.ndim:
        raise ValueError("incorrect number of indices for array")
    return _own_number(x[index] if len(index) > 1 else x.ravel()[index or 0])


@implements(method="tolist")
def tolist(x: Tracer) -> Any:
    if not _is_unknown(x) or current().hint(math.prod(x.sizes)) > _LONGEST_LIST:
        user = f"`tolist()` of over {_LONGEST_LIST:,} elements"
        return x.contents(user, "keep it an array, or convert it after the call.").tolist()
    return list(map(tolist, x)) if x.ndim else _own_number(x)


def _by_names(module: Any, names: str, implementation: Callable[..., Any], **options: Any) -> dict[Any, Any]:
    """Functions that NumPy has under the same names."""
    return {getattr(module, n): functools.partial(implementation, getattr(np, n), **options) for n in names.split()}


_IMPLEMENTATIONS: dict[Any, Callable[..., Any]] = {
    float: lambda x: _number(_real(x), FLOAT64),
    complex: _complex,
    bool: _truth,
    int: functools.partial(_integer, int, np.trunc),
    round: functools.partial(_integer, round, np.rint),
    math.floor: functools.partial(_integer, math.floor, np.floor),
    math.ceil: functools.partial(_integer, math.ceil, np.ceil),
    math.trunc: functools.partial(_integer, math.trunc, np.trunc),
    min: functools.partial(_extreme, min),
    max: functools.partial(_extreme, max),
    math.log: _log,
    math.pow: _power,
    math.erf: functools.partial(_total, _special("erf")),
    math.erfc: functools.partial(_total, _special("erfc")),
    **_by_names(math, "fabs tanh atan asinh cbrt isnan isinf isfinite degrees radians atan2 copysign hypot", _total),
    **_by_names(math, "sqrt exp exp2 expm1 sin cos tan asin acos sinh cosh acosh fmod", _math),
    **_by_names(math, "log2 log10 log1p atanh", _math, at_infinity=ValueError),
    **_by_names(
        cmath, "sqrt exp log log10 sin cos tan sinh cosh tanh", lambda f, x: weakened(f(as_tracer(x, COMPLEX128)))
    ),
}
_BY_ID = {id(function): implementation for function, implementation in _IMPLEMENTATIONS.items()}
"""A callable need not be hashable."""
_ARITIES: dict[Any, Any] = {
    **dict.fromkeys((min, max), range(1, 1 << 62)),
    **dict.fromkeys((complex, math.log), (1, 2)),
    **dict.fromkeys((math.pow, math.atan2, math.copysign, math.hypot, math.fmod), (2,)),
}

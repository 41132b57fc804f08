"""Python's functions of numbers, such as `float`, `max` and `math.sqrt`, on values that only the program knows.

What Python would return as its own number is a weak tracer, and what it would raise is checked when the program runs.
"""

from __future__ import annotations

import cmath
import functools
import math
import operator
from collections.abc import Callable
from types import GeneratorType
from typing import Any

import numpy as np

from fusile.dialects.types import BOOL, COMPLEX128, FLOAT64, INT64
from fusile.frontend import calls, operands
from fusile.frontend.arrays import Tracer, known, symbolic, values
from fusile.frontend.arrays.convert import as_tracer, as_value, weak_type
from fusile.frontend.arrays.dispatch import implements, misuse, reporting, unsupported
from fusile.frontend.arrays.weak import is_strict, raise_if, weakened
from fusile.frontend.numpy.common import from_parts, np_, promoted
from fusile.frontend.numpy.masks.selection import Selection
from fusile.frontend.trace import current

_LONGEST_LIST = 10_000
_MOST_DIGITS = 11
"""Half of a float's bits, times a power of ten up to this one, is exact."""


def apply(function: Any, arguments: tuple[Any, ...]) -> Any:
    """Our result for a call with no keywords, or NotImplemented if Python itself should make it."""
    if (implementation := _BY_ID.get(id(function))) is None:
        return NotImplemented
    if function is min or function is max:
        if len(arguments) == 1 and type(arguments[0]) in (GeneratorType, map):
            return calls.call(function, list(operands.operand(arguments[0])))
        arguments = _candidates(function, arguments)
    elif function is any or function is all:
        arguments = _truths(function, arguments)
    elif function is math.dist:
        arguments = _differences(arguments)
    if not all(map(_is_number, arguments)) or not any(map(_is_unknown, arguments)):
        return NotImplemented
    if len(arguments) not in _ARITIES.get(function, (1,)):
        return NotImplemented
    return _made_from(reporting(implementation, function.__name__)(*arguments), *arguments)


def _made_from(result: Any, *arguments: Any) -> Any:
    for number in result if type(result) is tuple else (result,):
        if type(number) is Tracer and number.is_weak and all(number is not given for given in arguments):
            number.is_strict = is_strict(*arguments)
    return result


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
    if x.kind == "f" and not is_strict(item):
        x = rounding(x)
    elif x.kind == "f":
        x = rounding(x.astype(FLOAT64))
        raise_if(x != x, ValueError, "cannot convert float NaN to integer")
        raise_if((x < -(2.0**63)) | (x >= 2.0**63), OverflowError, "cannot convert this float to an integer of 64 bits")
    elif x.dtype == np.uint64:
        raise_if(x >= 2**63, OverflowError, "this integer does not fit in 64 bits with a sign")
    return _number(x, INT64)


def _round(item: Any, *digits: Any) -> Any:
    if not digits or digits[0] is None:
        return _integer(round, np.rint, item)
    if weak_type(item) is float:
        return weakened(_rounded_exactly(as_tracer(item), operator.index(digits[0])))
    if weak_type(item) in (int, bool):
        scale = 10 ** max(-operator.index(digits[0]), 0)
        quotient, rest = divmod(item, scale)
        return (quotient + (2 * rest + quotient % 2 > scale)) * scale
    return NotImplemented


def _rounded_exactly(x: Tracer, digits: int) -> Tracer:
    """Python rounds x itself, and NumPy a rounded product. They part only where that product lands on a half."""
    if not 0 <= digits <= _MOST_DIGITS:
        raise unsupported(f"Rounding a Python float to {digits} digits", "use np.round.")
    scale = 10.0**digits
    scaled, high = x * scale, (x.view(INT64) >> 27 << 27).view(FLOAT64)
    lost = (high * scale - scaled) + (x - high) * scale
    is_half = abs(scaled - np_.rint(scaled)) == 0.5
    whole = np_.copysign(np_.rint(np_.where(is_half, scaled + np_.sign(lost) / 2, scaled)), x)
    return np_.where(abs(scaled) < 2.0**53, whole / scale, x)[()]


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
    if type(items) is Selection and items.ndim == 1 and items.kind != "c":
        best = (np.fmin if function is min else np.fmax).reduce(items)  # Of nothing, it is a ValueError.
        return items[0], best
    return tuple(items) if type(items) in (list, tuple) else ()


def _truths(function: Any, arguments: tuple[Any, ...]) -> tuple[Any, ...]:
    """A generator is left to Python, since its later items may have effects that must not happen."""
    items: Any = operands.operand(arguments[0]) if len(arguments) == 1 else None
    if isinstance(items, Tracer) and items.ndim == 1:
        return (getattr(items, function.__name__)(),)
    return tuple(items) if type(items) in (list, tuple) else ()


def _quantified(ufunc: Any, *items: Any) -> Any:
    return _truth(functools.reduce(ufunc, map(as_tracer, items)))


def _differences(points: tuple[Any, ...]) -> tuple[Any, ...]:
    if len(points) != 2 or not all(isinstance(point, list | tuple | Tracer) for point in points):
        return ()
    p, q = (_real(operands.listed(point)).astype(FLOAT64) for point in points)
    if len(p) != len(q):
        raise misuse(ValueError, "both points must have the same number of dimensions")
    return tuple(p - q)


def _extreme(function: Any, *items: Any) -> Any:
    """A later item wins only if it compares as beyond the best so far."""
    if all(type(item) is not Tracer or item._example() is not None for item in items):
        return function(*items)
    if complex in map(weak_type, items):
        raise misuse(TypeError, f"{function.__name__}() cannot order complex numbers")

    def better(best: Any, item: Any) -> Any:
        wins, dtype = item < best if function is min else item > best, promoted(best, item)
        for number, other in ((best, item), (item, best)):
            if type(number) is int and dtype.kind in "iu" and not np.iinfo(dtype).min <= number <= np.iinfo(dtype).max:
                return number if (number < 0) == (function is min) else other
        chosen = Tracer.new(values.op("where", as_value(wins, BOOL), *(as_value(x, dtype) for x in (item, best))))[()]
        return weakened(chosen) if weak_type(best) and weak_type(item) else chosen

    return functools.reduce(better, items)


def _math(ufunc: Any, *items: Any, at_infinity: type[Exception] = OverflowError) -> Tracer:
    """`math` raises where finite numbers give none, and where a NaN is made."""
    wide = [_real(item).astype(FLOAT64)[()] for item in items]
    result = ufunc(*wide)
    if not is_strict(*items):
        return weakened(result)
    given = functools.reduce(np_.maximum, map(abs, wide))
    raise_if((result != result) & (given == given), ValueError, "math domain error")
    cause = "math domain error" if at_infinity is ValueError else "math range error"
    raise_if(np_.isinf(result) & (given < math.inf), at_infinity, cause)
    return weakened(result, strict=True)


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


def _length(*items: Any) -> Tracer:
    return _total(lambda *sides: functools.reduce(np_.hypot, sides[1:], abs(sides[0])), *items)


def _is_close(a: Any, b: Any) -> Tracer:
    return _total(lambda x, y: (x == y) | np_.isfinite(x - y) & (abs(x - y) <= 1e-9 * np_.fmax(abs(x), abs(y))), a, b)


def _wide_complex(item: Any) -> Tracer:
    return as_tracer(item).astype(COMPLEX128)[()]


def _of_complex(function: Any, item: Any) -> Tracer:
    return weakened(function(_wide_complex(item)))


def _cmath(ufunc: Any, item: Any, at_infinity: type[Exception] = OverflowError) -> Tracer:
    """`cmath` raises where a finite number gives none."""
    result = ufunc(z := _wide_complex(item))
    cause = "math domain error" if at_infinity is ValueError else "math range error"
    raise_if(np_.isfinite(z) & ~np_.isfinite(result), at_infinity, cause)
    return weakened(result)


def _rectangular(radius: Any, angle: Any) -> Tracer:
    r, cosine, sine = _real(radius).astype(FLOAT64)[()], _math(np.cos, angle), _math(np.sin, angle)
    return weakened(from_parts(r * cosine, np_.where(sine == 0, np_.sign(r) * sine, r * sine)[()]))


def _special(name: str) -> Callable[[Tracer], Tracer]:
    return lambda x: Tracer.new(values.op(name, x.load()), scalar=True)


def _own_number(x: Tracer) -> Any:
    if x.kind in "biu":
        return _made_from(_truth(x) if x.kind == "b" else _integer(int, None, x), x)
    return _made_from(_number(x, COMPLEX128 if x.kind == "c" else FLOAT64), x)


@implements(method="item")
def item(x: Tracer, *index: Any) -> Any:
    if not _is_unknown(x):
        return _contents(x, "`item()`", "keep it a NumPy value.").item(*index)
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
        return _contents(x, user, "keep it an array, or convert it after the call.").tolist()
    return list(map(tolist, x)) if x.ndim else _own_number(x)


def _contents(x: Tracer, user: str, fix: str) -> Any:
    """Its elements for Python's use. Those that are computed from sizes stay symbolic."""
    return symbolic.numbers_of(x.load()) if known.is_known(x.load()) else x.contents(user, fix)


def _by_names(module: Any, names: str, implementation: Callable[..., Any], **options: Any) -> dict[Any, Any]:
    """Functions that NumPy has under the same names."""
    return {getattr(module, n): functools.partial(implementation, getattr(np, n), **options) for n in names.split()}


_IMPLEMENTATIONS: dict[Any, Callable[..., Any]] = {
    float: lambda x: _number(_real(x), FLOAT64),
    complex: _complex,
    bool: _truth,
    int: functools.partial(_integer, int, np.trunc),
    round: _round,
    any: functools.partial(_quantified, np.logical_or),
    all: functools.partial(_quantified, np.logical_and),
    math.floor: functools.partial(_integer, math.floor, np.floor),
    math.ceil: functools.partial(_integer, math.ceil, np.ceil),
    math.trunc: functools.partial(_integer, math.trunc, np.trunc),
    min: functools.partial(_extreme, min),
    max: functools.partial(_extreme, max),
    math.log: _log,
    math.pow: _power,
    math.hypot: _length,
    math.dist: _length,
    math.isclose: _is_close,
    math.erf: functools.partial(_total, _special("erf")),
    math.erfc: functools.partial(_total, _special("erfc")),
    **_by_names(math, "fabs tanh atan asinh cbrt isnan isinf isfinite degrees radians atan2 copysign", _total),
    **_by_names(math, "sqrt exp exp2 expm1 sin cos tan asin acos sinh cosh acosh fmod", _math),
    **_by_names(math, "log2 log10 log1p atanh", _math, at_infinity=ValueError),
    **_by_names(cmath, "sqrt exp sin cos tan sinh cosh tanh asin acos asinh acosh", _cmath),
    **_by_names(cmath, "log log10 atan atanh", _cmath, at_infinity=ValueError),
    **_by_names(cmath, "isnan isinf isfinite", _of_complex),
    cmath.phase: functools.partial(_of_complex, np.angle),
    cmath.polar: lambda z: (_cmath(abs, z), _of_complex(np.angle, z)),
    cmath.rect: _rectangular,
}
_BY_ID = {id(function): implementation for function, implementation in _IMPLEMENTATIONS.items()}
"""A callable need not be hashable."""
_ARITIES: dict[Any, Any] = {
    **dict.fromkeys((min, max, any, all, math.hypot, math.dist), range(1, 1 << 62)),
    **dict.fromkeys((complex, round, math.log), (1, 2)),
    **dict.fromkeys((math.pow, math.atan2, math.copysign, math.fmod, math.isclose, cmath.rect), (2,)),
}

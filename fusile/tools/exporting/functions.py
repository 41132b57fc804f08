"""Python's functions of its own numbers, in native code: the built-in ones, `math`, and the numbers' methods."""

from __future__ import annotations

import cmath
import functools
import math
import operator
import sys
from collections.abc import Callable
from typing import Any

from fusile.frontend.replacements import sum_of
from fusile.tools.exporting.arithmetic import Arithmetic, is_known
from fusile.tools.exporting.choices import extreme
from fusile.tools.exporting.code import Complex, Native, Untranslatable, kind_of, value_of
from fusile.tools.exporting.emitting import DOUBLE, INT, NULL, WORD

_OF_COMPLEX = "sqrt exp log sin cos tan asin acos atan sinh cosh tanh asinh acosh atanh".split()
_MOST_DIGITS = 323
"""Rounding to more changes no float."""


def apply(code: Arithmetic, function: Any, arguments: list[Any], kind: type | None) -> Any:
    """`function(*arguments)`. The trace is good for a result of the type `kind` alone."""
    if function is min or function is max:
        return extreme(code, "lt" if function is min else "gt", arguments, kind or int)
    if function is pow and len(arguments) == 2:
        return code.pow(arguments[0], arguments[1], kind or float)
    if function is cmath.log and len(arguments) == 2:
        return code.truediv(*(code.of_complex(z, name="log") for z in arguments))
    if type(function) is operator.attrgetter:
        return attribute(code, arguments[0], function.__reduce__()[1][0])
    if (formula := _FORMULAS.get(function)) is None:
        package = getattr(function, "__module__", None)
        name = f"{package}." * (package in ("math", "cmath")) + getattr(function, "__qualname__", repr(function))
        raise Untranslatable(f"this call of `{name}`")
    return formula(code, *arguments)


def attribute(code: Arithmetic, x: Any, name: str) -> Any:
    if kind_of(x) is complex:
        return getattr(x, name)
    return {"imag": 0.0 if kind_of(x) is float else 0, "denominator": 1}.get(name, code.pos(x))


def _libm(name: str, code: Arithmetic, *arguments: Any, at_infinity: type[Exception] = OverflowError) -> Any:
    reals = [code.real(x) for x in arguments]
    return code.checked(code.call(float, name, *reals), *reals, at_infinity=at_infinity)


def _log(code: Arithmetic, *arguments: Any) -> Any:
    logs = [math.log(x) if is_known(x) else _libm("log", code, x, at_infinity=ValueError) for x in arguments]
    return functools.reduce(code.truediv, logs)


def _power(code: Arithmetic, x: Any, y: Any) -> Any:
    is_pole = code.all(code.compare("eq", x, 0), code.compare("lt", y, 0), code.is_finite(code.real(y)))
    code.raise_if(is_pole, "math domain error", ValueError)
    return _libm("pow", code, x, y)


def _gamma(code: Arithmetic, x: Any, is_log: bool = False) -> Any:
    x = code.real(x)
    code.raise_if(code.all(code.compare("le", x, 0), _is_integer(code, x)), "math domain error", ValueError)
    if not is_log:
        return _libm("tgamma", code, x)
    sign = code.f.room(1)  # Plain `lgamma` writes it to a global, which threads could not share.
    return code.checked(Native(float, code.f.run("lgamma_r", DOUBLE, value_of(x), sign)), x)


def _hypot(code: Arithmetic, *sides: Any) -> Any:
    length: Any = 0.0
    for side in sides:
        length = code.call(float, "hypot", length, code.real(side))
    return length


def _ldexp(code: Arithmetic, x: Any, power: Any) -> Any:
    bounded = extreme(code, "lt", [extreme(code, "gt", [code.integer(power), -9999], int), 9999], int)
    narrow, x = code.f.trunc(value_of(bounded), INT), code.real(x)
    return code.checked(Native(float, code.f.run("ldexp", DOUBLE, value_of(x), narrow)), x)


def _is_close(code: Arithmetic, a: Any, b: Any) -> Any:
    a, b = code.real(a), code.real(b)
    gap = code.abs(code.sub(a, b))
    is_near = code.any(*(code.compare("le", gap, code.abs(code.mul(1e-9, x))) for x in (a, b)))
    return code.any(code.compare("eq", a, b), code.all(code.is_finite(a, b), is_near))


def _round(code: Arithmetic, x: Any, digits: Any = None) -> Any:
    if digits is None:
        return code.integer(x, "rint")
    if not is_known(digits) or kind_of(x) is float and not 0 <= digits <= _MOST_DIGITS:
        raise Untranslatable("rounding to this number of digits")
    if kind_of(x) is not float:
        quotient, rest = code.divmod(x, scale := 10 ** max(-digits, 0))
        is_up = code.compare("gt", code.add(code.mul(rest, 2), code.and_(quotient, 1)), scale)
        return code.mul(code.add(quotient, is_up), scale)
    # Python rounds the exact decimal value, as printing does.
    text = code.f.room(words := 2 * _MOST_DIGITS // 8)
    code.f.print(text, WORD(8 * words), f"%.{+digits}f", value_of(x))
    return Native(float, code.f.run("strtod", DOUBLE, text, NULL))


def _require_natural(code: Arithmetic, *numbers: Any) -> None:
    code.raise_if(code.any(*(code.compare("lt", n, 0) for n in numbers)), "an argument is negative", ValueError)


def _gcd(code: Arithmetic, *numbers: Any) -> Any:
    def euclid(a: Any, b: Any) -> Any:
        return code.loop(lambda _, y: code.truth(y), lambda x, y: (y, code.mod(x, y)), a, b)[0]

    return functools.reduce(euclid, [code.abs(code.integer(n)) for n in numbers])


def _lcm(code: Arithmetic, *numbers: Any) -> Any:
    def multiple(a: Any, b: Any) -> Any:
        return code.abs(code.mul(code.floordiv(a, extreme(code, "gt", [_gcd(code, a, b), 1], int)), b))

    return functools.reduce(multiple, numbers, 1)


def _choices(code: Arithmetic, n: Any, k: Any = None, is_ordered: bool = True) -> Any:
    """`math.perm`, or `math.comb`."""
    n, k = code.integer(n), code.integer(n if k is None else k)
    _require_natural(code, n, k)
    is_possible = code.compare("le", k, n)
    count = code.select(is_possible, k if is_ordered else extreme(code, "lt", [k, code.sub(n, k)], int), 0)

    def turn(ways: Any, done: Any) -> tuple[Any, Any]:
        ways, done = code.mul(ways, code.sub(n, done)), code.add(done, 1)
        return ways if is_ordered else code.floordiv(ways, done), done

    return code.loop(lambda _, done: code.compare("lt", done, count), turn, code.integer(is_possible), 0)[0]


def _integer_root(code: Arithmetic, n: Any) -> Any:
    """The float's root is never too small, and at most 1 too large."""
    _require_natural(code, n)
    root = code.cast(int, "fptosi", code.call(float, "llvm.sqrt.f64", code.real(n)))
    return code.sub(root, code.compare("gt", code.mul(root, root), n))


def _bit_length(code: Arithmetic, n: Any) -> Any:
    return code.sub(64, code.call(int, "llvm.ctlz.i64", code.abs(n), False))


def _is_integer(code: Arithmetic, x: Any) -> Any:
    return code.all(code.is_finite(x), code.compare("eq", code.call(float, "llvm.trunc.f64", x), x))


def _complex(code: Arithmetic, real: Any, imag: Any = None) -> Any:
    if imag is not None and complex in (kind_of(real), kind_of(imag)):
        raise Untranslatable("`complex` of two complex numbers")
    return code.parts(real) if imag is None else Complex(code.real(real), code.real(imag))


def _rectangular(code: Arithmetic, radius: Any, angle: Any) -> Complex:
    radius, angle = code.real(radius), code.real(angle)
    code.require_finite(radius, angle)
    return Complex(*(code.mul(radius, code.call(float, name, angle)) for name in ("cos", "sin")))


def _sum(code: Arithmetic, *numbers: Any) -> Any:
    """Since 3.12, Python adds in at the end what rounding has taken from a sum of floats."""
    total, lost = numbers[0], 0.0
    for number in numbers[1:]:
        before, total = total, code.add(total, number)
        if sys.version_info >= (3, 12) and kind_of(before) is kind_of(number) is float:
            share = code.sub(total, before)
            lost = code.add(lost, code.add(code.sub(before, code.sub(total, share)), code.sub(number, share)))
    return code.add(total, code.select(code.all(code.truth(lost), code.is_finite(lost)), lost, -0.0))


def _through_libm(names: str, **options: Any) -> dict[Any, Callable[..., Any]]:
    return {getattr(math, name): functools.partial(_libm, name, **options) for name in names.split()}


_FORMULAS: dict[Any, Callable[..., Any]] = {
    bool: Arithmetic.truth,
    int: Arithmetic.integer,
    float: Arithmetic.real,
    complex: _complex,
    abs: Arithmetic.abs,
    divmod: Arithmetic.divmod,
    round: _round,
    sum_of: _sum,
    math.trunc: Arithmetic.integer,
    math.floor: functools.partial(Arithmetic.integer, rounding="floor"),
    math.ceil: functools.partial(Arithmetic.integer, rounding="ceil"),
    math.log: _log,
    math.gamma: _gamma,
    math.lgamma: functools.partial(_gamma, is_log=True),
    math.pow: _power,
    math.hypot: _hypot,
    math.ldexp: _ldexp,
    math.degrees: lambda code, x: code.mul(x, 180 / math.pi),
    math.radians: lambda code, x: code.mul(x, math.pi / 180),
    math.isfinite: lambda code, x: code.is_finite(code.real(x)),
    math.isinf: lambda code, x: code.compare("eq", code.abs(code.real(x)), math.inf),
    math.isnan: lambda code, x: code.compare("ne", x, x),
    math.isclose: _is_close,
    math.nextafter: lambda code, x, y: code.call(float, "nextafter", code.real(x), code.real(y)),
    math.gcd: _gcd,
    math.lcm: _lcm,
    math.isqrt: _integer_root,
    math.factorial: _choices,
    math.perm: _choices,
    math.comb: functools.partial(_choices, is_ordered=False),
    **_through_libm("sqrt cbrt exp exp2 expm1 fabs copysign fmod remainder erf erfc"),
    **_through_libm("sin cos tan asin acos atan atan2 sinh cosh tanh asinh acosh"),
    **_through_libm("log2 log10 log1p atanh", at_infinity=ValueError),
    **{getattr(cmath, name): functools.partial(Arithmetic.of_complex, name=name) for name in _OF_COMPLEX},
    cmath.rect: _rectangular,
    cmath.phase: lambda code, z: code.call(float, "atan2", *reversed(code.parts(z))),
    int.bit_length: _bit_length,
    int.bit_count: lambda code, n: code.call(int, "llvm.ctpop.i64", code.abs(n)),
    int.conjugate: Arithmetic.pos,
    float.conjugate: Arithmetic.pos,
    float.is_integer: _is_integer,
    complex.conjugate: lambda code, z: Complex(z.real, code.neg(z.imag)),
}

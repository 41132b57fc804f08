"""Python's operators on its own numbers, in native code. What Python raises, and an `int` past 64 bits, is refused."""

from __future__ import annotations

import math
import operator
from typing import Any

from llvmlite import ir

from fusile.tools.exporting.code import GREATEST, LEAST, Code, Complex, Native, kind_of, value_of
from fusile.tools.exporting.emitting import DOUBLE

_SIGNS = {"lt": "<", "le": "<=", "gt": ">", "ge": ">=", "eq": "==", "ne": "!="}
_MIRRORED = {"lt": "gt", "le": "ge", "gt": "lt", "ge": "le", "eq": "eq", "ne": "ne"}


def is_known(*numbers: Any) -> bool:
    return not any(type(number) in (Native, Complex) for number in numbers)


def _is_huge(number: Any) -> bool:
    return type(number) is int and not LEAST <= number <= GREATEST


class Arithmetic(Code):
    """The methods that stand for operators have the names that `operator` gives those."""

    def truth(self, x: Any) -> Any:
        return bool(x) if is_known(x) else x if kind_of(x) is bool else self.compare("ne", x, 0)

    def integer(self, x: Any, rounding: str = "trunc") -> Any:
        if is_known(x):
            return int(x)
        if kind_of(x) is not float:
            return self.cast(int, "zext", x) if kind_of(x) is bool else x
        self.raise_if(self.compare("ne", x, x), "cannot convert float NaN to integer", ValueError)
        whole = x if rounding == "trunc" else self.call(float, f"llvm.{rounding}.f64", x)
        self.overflow_if(self.any(self.compare("lt", whole, -(2.0**63)), self.compare("ge", whole, 2.0**63)))
        return self.cast(int, "fptosi", whole)

    def real(self, x: Any) -> Any:
        if is_known(x):
            return float(x)
        return x if kind_of(x) is float else self.cast(float, "sitofp", self.integer(x))

    def exactly_real(self, x: Any) -> Any:
        real = self.real(x)
        if kind_of(x) is int:
            self.raise_if(self.compare("ne", real, x), "an integer has more digits than a float", OverflowError)
        return real

    def parts(self, x: Any) -> Complex:
        return Complex(x.real, x.imag) if kind_of(x) is complex else Complex(self.real(x), 0.0)

    def overflow_if(self, condition: Any) -> None:
        self.raise_if(condition, "an integer does not fit in 64 bits", OverflowError)

    def is_finite(self, *numbers: Any) -> Any:
        return self.all(*(self.compare("lt", self.abs(x), math.inf) for x in numbers))

    def compare(self, relation: str, a: Any, b: Any) -> Any:
        if is_known(a, b):
            return getattr(operator, relation)(a, b)
        kinds = kind_of(a), kind_of(b)
        if complex in kinds:
            p, q = ((x.real, x.imag) if kind_of(x) is complex else (x, 0) for x in (a, b))
            return (self.all if relation == "eq" else self.any)(*map(self.compare, [relation] * 2, p, q))
        if float not in kinds:
            if _is_huge(a) or _is_huge(b):
                return getattr(operator, relation)(*(x if is_known(x) else 0 for x in (a, b)))
            return self.relate(_SIGNS[relation], self.integer(a), self.integer(b))
        if kinds == (int, float):
            return self.compare(_MIRRORED[relation], b, a)
        roughly = self.relate(_SIGNS[relation], self.real(a), rounded := self.real(b))
        if kinds[1] is not int or is_known(b) and rounded == b:
            return roughly
        # Rounding keeps the order, so only a tie needs the integer's last digits.
        if is_known(b):
            exactly = getattr(operator, relation)(rounded, b)
        else:
            whole = self.compare(relation, self.call(int, "llvm.fptosi.sat.i64.f64", a), b)
            exactly = self.select(self.compare("eq", a, 2.0**63), getattr(operator, relation)(1, 0), whole)
        return self.select(self.compare("eq", a, rounded), exactly, roughly)

    def pos(self, x: Any) -> Any:
        return self.integer(x) if kind_of(x) is bool else x

    def neg(self, x: Any) -> Any:
        if is_known(x):
            return -x
        if kind_of(x) is complex:
            return Complex(self.neg(x.real), self.neg(x.imag))
        return Native(float, self.f.fneg(x.value)) if kind_of(x) is float else self.sub(0, x)

    def invert(self, x: Any) -> Any:
        return self.op(int, "xor", self.integer(x), -1)

    def abs(self, x: Any) -> Any:
        if is_known(x):
            return abs(x)
        if kind_of(x) is complex:
            return self.checked(self.call(float, "hypot", *x), *x)
        if kind_of(x) is float:
            return self.call(float, "llvm.fabs.f64", x)
        return self.select(self.compare("lt", x, 0), self.neg(x), self.integer(x))

    def add(self, a: Any, b: Any) -> Any:
        return self._ring("add", a, b)

    def sub(self, a: Any, b: Any) -> Any:
        return self._ring("sub", a, b)

    def mul(self, a: Any, b: Any) -> Any:
        return self._ring("mul", a, b)

    def truediv(self, a: Any, b: Any) -> Any:
        self._require_divisor(b)
        if complex in (kind_of(a), kind_of(b)):
            return self._complex_quotient(self.parts(a), self.parts(b))
        if float not in (kind_of(a), kind_of(b)):
            # Python rounds the exact quotient once, which dividing two rounded integers would not.
            a, b = self.exactly_real(a), self.exactly_real(b)
        return self.op(float, "fdiv", self.real(a), self.real(b))

    def floordiv(self, a: Any, b: Any) -> Any:
        return self.divmod(a, b)[0]

    def mod(self, a: Any, b: Any) -> Any:
        if _is_huge(b) and b > 0 and kind_of(a) is not float:
            self.overflow_if(self.compare("lt", a, 0))
            return self.integer(a)
        return self.divmod(a, b)[1]

    def divmod(self, a: Any, b: Any) -> tuple[Any, Any]:
        self._require_divisor(b)
        if float in (kind_of(a), kind_of(b)):
            return self._float_divmod(self.real(a), self.real(b))
        a, b = self.integer(a), self.integer(b)
        self.overflow_if(self.all(self.compare("eq", b, -1), self.compare("eq", a, LEAST)))
        quotient, rest = self.op(int, "sdiv", a, b), self.op(int, "srem", a, b)
        is_over = self._has_other_sign(rest, b)
        floor = self.op(int, "sub", quotient, self.integer(is_over))
        return floor, self.op(int, "add", rest, self.select(is_over, b, 0))

    def pow(self, a: Any, b: Any, kind: type) -> Any:
        """`kind` is the type of the result that the trace is good for."""
        if kind is complex:
            return self._complex_power(a, b)
        if float not in (kind_of(a), kind_of(b)):
            self.require_kind(self.compare("ge" if kind is int else "lt", b, 0), kind)
        if kind is float:
            a, b = self.real(a), self.real(b)
            is_pole = self.all(self.compare("eq", a, 0), self.compare("lt", b, 0), self.is_finite(b))
            self.raise_if(is_pole, "0.0 cannot be raised to a negative power", ZeroDivisionError)
            return self.checked(self.call(float, "pow", a, b), a, b)

        def square(power: Any, base: Any, bits: Any) -> tuple[Any, Any, Any]:
            power, bits = self.mul(power, self.select(self.truth(self.and_(bits, 1)), base, 1)), self.rshift(bits, 1)
            return power, self.mul(base, self.select(self.truth(bits), base, 1)), bits

        return self.loop(lambda *state: self.truth(state[2]), square, 1, self.integer(a), self.integer(b))[0]

    def lshift(self, a: Any, b: Any) -> Any:
        a, count = self.integer(a), self._count(b)
        shifted = self.op(int, "shl", a, count)
        is_far = self.all(self.compare("gt", b, 63), self.truth(a))
        self.overflow_if(self.any(is_far, self.compare("ne", self.op(int, "ashr", shifted, count), a)))
        return shifted

    def rshift(self, a: Any, b: Any) -> Any:
        return self.op(int, "ashr", self.integer(a), self._count(b))

    def and_(self, a: Any, b: Any) -> Any:
        if _is_huge(a) or _is_huge(b):
            mask, x = (a, b) if _is_huge(a) else (b, a)
            self.overflow_if(self.compare("lt", x, 0))
            return self.and_(x, mask & GREATEST)
        return self._bitwise("and_", a, b)

    def or_(self, a: Any, b: Any) -> Any:
        return self._bitwise("or_", a, b)

    def xor(self, a: Any, b: Any) -> Any:
        return self._bitwise("xor", a, b)

    def checked(self, result: Any, *arguments: Any, at_infinity: type[Exception] = OverflowError) -> Any:
        """Python raises where a function of the C library makes a NaN, or an infinity from finite numbers."""
        are_numbers = self.all(*(self.compare("eq", x, x) for x in arguments))
        self.raise_if(self.all(self.compare("ne", result, result), are_numbers), "math domain error", ValueError)
        cause = "math domain error" if at_infinity is ValueError else "math range error"
        self.raise_if(self.all(self.negated(self.is_finite(result)), self.is_finite(*arguments)), cause, at_infinity)
        return result

    def of_complex(self, *arguments: Any, name: str) -> Complex:
        """A function of `complex.h`. On x86-64 and Arm, a complex number is passed as its two parts are."""
        parts = [part for z in arguments for part in self.parts(z)]
        pair = self.f.run(f"c{name}", ir.LiteralStructType([DOUBLE] * 2), *map(value_of, parts))
        result = Complex(*(Native(float, self.f.extract_value(pair, n)) for n in (0, 1)))
        self.require_finite(*parts, *result)
        return result

    def require_finite(self, *parts: Any) -> None:
        """Python and C differ on the complex numbers that are not."""
        self.raise_if(self.negated(self.is_finite(*parts)), "a complex number is not finite", OverflowError)

    def require_kind(self, condition: Any, kind: type) -> None:
        cause = f"the program was compiled for a result of type {kind.__name__}, so write the numbers as floats"
        self.raise_if(self.negated(condition), cause, ValueError)

    def _ring(self, name: str, a: Any, b: Any) -> Any:
        kinds = kind_of(a), kind_of(b)
        if is_known(a, b):
            return getattr(operator, name)(a, b)
        if complex in kinds:
            (p, q), (r, s) = self.parts(a), self.parts(b)
            if name != "mul":
                return Complex(self._ring(name, p, r), self._ring(name, q, s))
            return Complex(self.sub(self.mul(p, r), self.mul(q, s)), self.add(self.mul(p, s), self.mul(q, r)))
        if float in kinds:
            return self.op(float, f"f{name}", self.real(a), self.real(b))
        pair = getattr(self.f, f"s{name}_with_overflow")(*(value_of(self.integer(x)) for x in (a, b)))
        self.overflow_if(Native(bool, self.f.extract_value(pair, 1)))
        return Native(int, self.f.extract_value(pair, 0))

    def _bitwise(self, name: str, a: Any, b: Any) -> Any:
        if kind_of(a) is kind_of(b) is bool:
            return self.op(bool, name, a, b)
        return self.op(int, name, self.integer(a), self.integer(b))

    def _count(self, count: Any) -> Any:
        self.raise_if(self.compare("lt", count, 0), "negative shift count", ValueError)
        return self.select(self.compare("gt", count, 63), 63, self.integer(count))

    def _require_divisor(self, divisor: Any) -> None:
        self.raise_if(self.compare("eq", divisor, 0), "division by zero", ZeroDivisionError)

    def _has_other_sign(self, rest: Any, divisor: Any) -> Any:
        return self.all(self.truth(rest), self.xor(self.compare("lt", rest, 0), self.compare("lt", divisor, 0)))

    def _float_divmod(self, a: Any, b: Any) -> tuple[Any, Any]:
        rest = self.call(float, "fmod", a, b)
        is_over = self._has_other_sign(rest, b)
        quotient = self.sub(self.op(float, "fdiv", self.sub(a, rest), b), self.real(is_over))
        rest = self.select(is_over, self.add(rest, b), rest)
        # The quotient is a whole number, but for the rounding of the division.
        floor = self.call(float, "llvm.floor.f64", quotient)
        floor = self.add(floor, self.real(self.compare("gt", self.sub(quotient, floor), 0.5)))
        signs = (floor, quotient, self.op(float, "fdiv", a, b)), (rest, rest, b)
        floor, rest = (
            self.select(self.truth(test), x, self.call(float, "llvm.copysign.f64", 0.0, sign))
            for x, test, sign in signs
        )
        return floor, rest

    def _complex_quotient(self, a: Complex, b: Complex) -> Complex:
        """Smith's method: scale by the divisor's larger part."""
        is_flat = self.compare("ge", self.abs(b.real), self.abs(b.imag))
        (p, q), (large, small) = ((self.select(is_flat, x, y), self.select(is_flat, y, x)) for x, y in (a, b))
        ratio = self.op(float, "fdiv", small, large)
        scale, turned = self.add(large, self.mul(small, ratio)), self.mul(p, ratio)
        imag = self.select(is_flat, self.sub(q, turned), self.sub(turned, q))
        return Complex(*(self.op(float, "fdiv", x, scale) for x in (self.add(p, self.mul(q, ratio)), imag)))

    def _complex_power(self, base: Any, exponent: Any) -> Any:
        if complex not in (kind_of(base), kind_of(exponent)):
            self.require_kind(self.all(self.compare("lt", base, 0), self.truth(self.mod(exponent, 1.0))), complex)
        if type(exponent) is not int or abs(exponent) > 100:
            self.raise_if(self.compare("eq", base, 0), "0 is raised to a complex power", ZeroDivisionError)
            return self.of_complex(base, exponent, name="pow")
        power, square = Complex(1.0, 0.0), base
        for bit in reversed(f"{abs(exponent):b}"):
            power, square = self.mul(power, square) if bit == "1" else power, self.mul(square, square)
        power = self.truediv(1.0, power) if exponent < 0 else power
        self.raise_if(self.any(*(self.compare("eq", self.abs(x), math.inf) for x in power)), "overflow", OverflowError)
        return power

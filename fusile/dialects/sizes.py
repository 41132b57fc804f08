"""Integer expressions over symbols: array sizes, and the indices and offsets inside a kernel.

An expression is a polynomial in canonical form, so equal polynomials compare equal and print alike. Its atoms are
symbols and the calls `//`, `min` and `max`. A remainder is spelled `a - b*(a//b)`, which lets an index that was taken
apart by a reshape cancel back to the original. Whatever reduces to a constant is a plain `int`.

Symbols and divisors are never negative, and a divisor of 0 counts as 1, so that evaluation cannot trap.
"""

from __future__ import annotations

import ast
import functools
import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, TypeAlias, TypeVar, cast

from fusile.errors import IRError

Size: TypeAlias = "int | Expr"
Monomial: TypeAlias = tuple[str, ...]
Extents: TypeAlias = Mapping[str, Size]
"""Loop variables: each name runs over `range(extent)`."""

_Pure = TypeVar("_Pure", bound=Callable[..., Any])


def remembered(function: _Pure) -> _Pure:
    """Memoise a pure function of sizes. Every pass, and every layer of a model, asks about the same few."""
    return cast(_Pure, functools.lru_cache(maxsize=4096, typed=True)(function))


class Call(str):
    """An atom that is not a symbol. It is its own text, and so hashes and sorts beside the symbols."""

    function: str
    left: Size
    right: Size

    def __new__(cls, function: str, left: Size, right: Size) -> Call:
        text = f"({_factor(left)}//{_factor(right)})" if function == "//" else f"{function}({left}, {right})"
        call = super().__new__(cls, text)
        call.function, call.left, call.right = function, left, right
        return call

    def __reduce__(self) -> tuple[type, tuple[str, Size, Size]]:
        return Call, (self.function, self.left, self.right)


class Expr:
    """A polynomial that is not a constant. `==` compares form; use `is_nonnegative` to reason about values."""

    __slots__ = ("_hash", "symbols", "terms")

    def __init__(self, terms: tuple[tuple[Monomial, int], ...]) -> None:
        self.terms = terms
        self._hash = hash(terms)
        self.symbols: frozenset[str] = frozenset().union(
            *(symbols_of(a.left, a.right) if isinstance(a, Call) else (a,) for atoms, _ in terms for a in atoms)
        )

    def __reduce__(self) -> tuple[type, tuple[object, ...]]:
        return Expr, (self.terms,)

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Expr) and self.terms == other.terms

    @remembered
    def __add__(self, other: Size) -> Size:
        if isinstance(other, int) and other == 0:
            return self
        return _collect((*self.terms, *terms_of(other)))

    @remembered
    def __mul__(self, other: Size) -> Size:
        if isinstance(other, int) and other == 1:
            return self
        return _collect((tuple(sorted(a + b)), x * y) for a, x in self.terms for b, y in terms_of(other))

    __radd__ = __add__
    __rmul__ = __mul__

    def __neg__(self) -> Size:
        return self * -1

    @remembered
    def __sub__(self, other: Size) -> Size:
        return self + -other

    def __rsub__(self, other: Size) -> Size:
        return -self + other

    def __floordiv__(self, other: Size) -> Size:
        return floor_divide(self, other)

    def __rfloordiv__(self, other: Size) -> Size:
        return floor_divide(other, self)

    def __mod__(self, other: Size) -> Size:
        return self - other * floor_divide(self, other)

    def __rmod__(self, other: Size) -> Size:
        return other - self * floor_divide(other, self)

    @remembered
    def __repr__(self) -> str:
        text = ""
        for atoms, coefficient in self.terms:
            factors = atoms if atoms and abs(coefficient) == 1 else (str(abs(coefficient)), *atoms)
            text += (" - " if coefficient < 0 else " + ") + "*".join(factors)
        return text[3:] if text.startswith(" +") else "-" + text[3:]


@remembered
def symbol(name: str) -> Expr:
    return _expression((((name,), 1),))


def name_of(size: Size) -> str | None:
    """The symbol's name, if `size` is nothing but a symbol."""
    if isinstance(size, Expr) and len(size.terms) == 1:
        atoms, coefficient = size.terms[0]
        if coefficient == 1 and len(atoms) == 1 and not isinstance(atoms[0], Call):
            return atoms[0]
    return None


def terms_of(size: Size) -> tuple[tuple[Monomial, int], ...]:
    return size.terms if isinstance(size, Expr) else (((), int(size)),)


def constant_term(size: Size) -> int:
    atoms, coefficient = terms_of(size)[-1]
    return 0 if atoms else coefficient


def symbols_of(*sizes: Size) -> frozenset[str]:
    found: frozenset[str] = frozenset()
    for size in sizes:
        if isinstance(size, Expr):
            found |= size.symbols
    return found


def calls_in(size: Size) -> Iterator[Call]:
    """Every call in `size`, each before the calls in its arguments."""
    for atoms, _ in terms_of(size):
        for atom in atoms:
            if isinstance(atom, Call):
                yield atom
                yield from calls_in(atom.left)
                yield from calls_in(atom.right)


def product(sizes: Iterable[Size]) -> Size:
    result: Size = 1
    for size in sizes:
        result = result * size
    return result


def total(sizes: Iterable[Size]) -> Size:
    return _total(*sizes)


@remembered
def _total(*sizes: Size) -> Size:
    return _collect(term for size in sizes for term in terms_of(size))


def minimum(a: Size, b: Size) -> Size:
    return a if is_nonnegative(b - a) else b if is_nonnegative(a - b) else _call("min", *sorted((a, b), key=str))


def maximum(a: Size, b: Size) -> Size:
    return b if is_nonnegative(b - a) else a if is_nonnegative(a - b) else _call("max", *sorted((a, b), key=str))


def ceil_divide(a: Size, b: Size) -> Size:
    return floor_divide(a + b - 1, b)


def floor_divide(a: Size, b: Size, extents: Extents | None = None) -> Size:
    """`a // b`, reduced as far as the ranges of the loop variables allow."""
    if isinstance(b, int):
        if b < 0:
            return floor_divide(-a, -b, extents)
        if b <= 1:
            return a
        if isinstance(a, int):
            return a // b
    quotient, rest = _long_divide(a, b)
    if is_nonnegative(rest, extents) and is_nonnegative(b - 1 - rest, extents) or rest == 0:
        return quotient
    if isinstance(b, int):
        # (8*i + j)//16 is i//2 when j < 8.
        for factor in sorted({math.gcd(c, b) for atoms, c in terms_of(rest) if atoms} - {1}, reverse=True):
            high, low = _long_divide(rest, factor)
            if is_nonnegative(low, extents) and is_nonnegative(factor - 1 - low, extents):
                return quotient + floor_divide(high, b // factor, extents)
    (atoms, coefficient), *others = terms_of(rest)
    inner = atoms[0] if len(atoms) == 1 and coefficient == 1 and not others else None
    if isinstance(inner, Call) and inner.function == "//":
        return quotient + floor_divide(inner.left, inner.right * b, extents)
    return quotient + _call("//", rest, b)


@remembered
def exact_quotient(a: Size, b: Size) -> Size | None:
    """`a / b`, if `b` divides `a` whatever the symbols are."""
    if b == 0:
        return None
    quotient, rest = _long_divide(a, b)
    return quotient if rest == 0 else None


@remembered
def coefficient_of(size: Size, name: str) -> Size | None:
    """How much `size` grows when the symbol grows by one, or None if it is not linear in the symbol."""
    if name not in symbols_of(size):
        return 0
    slope, rest = _split(size, name)
    return None if name in symbols_of(slope, rest) else slope


def substitute(size: Size, values: Mapping[str, Size], extents: Extents | None = None) -> Size:
    if isinstance(size, int) or size.symbols.isdisjoint(values):
        return size

    def replace(atom: str) -> Size:
        if not isinstance(atom, Call):
            return values[atom] if atom in values else symbol(atom)
        left, right = substitute(atom.left, values, extents), substitute(atom.right, values, extents)
        if atom.function == "//":
            return floor_divide(left, right, extents)
        return (minimum if atom.function == "min" else maximum)(left, right)

    return total(product(map(replace, atoms)) * coefficient for atoms, coefficient in size.terms)


def evaluate(size: Size, values: Mapping[str, int]) -> int:
    if isinstance(size, int):
        return size

    def value(atom: str) -> int:
        if not isinstance(atom, Call):
            return values[atom]
        left, right = evaluate(atom.left, values), evaluate(atom.right, values)
        return left // max(right, 1) if atom.function == "//" else (min if atom.function == "min" else max)(left, right)

    return sum(coefficient * math.prod(map(value, atoms)) for atoms, coefficient in size.terms)


def typical(size: Size, hints: Mapping[str, int]) -> int:
    """A positive value for cost models. Hints are rounded, so a difference of them may come out as no length at all."""
    value = evaluate(size, hints)
    return value if value > 0 else 1 if isinstance(size, int) else 256


@remembered
def division_depth(size: Size) -> int:
    calls = (atom for atoms, _ in terms_of(size) for atom in atoms if isinstance(atom, Call))
    return max(((call.function == "//") + division_depth(call.left) for call in calls), default=0)


def is_nonnegative(size: Size, extents: Extents | None = None) -> bool:
    """Whether `size >= 0` can be proved. False means only that no proof was found."""
    if isinstance(size, int):
        return size >= 0
    return _proves(size, tuple(extents.items()) if extents else (), 0)


@remembered
def _proves(size: Expr, ranges: tuple[tuple[str, Size], ...], depth: int) -> bool:
    if depth > 10:
        return False
    extents = dict(ranges)

    def holds(claim: Size) -> bool:
        return claim >= 0 if isinstance(claim, int) else _proves(claim, ranges, depth + 1)

    call = max((atom for atoms, _ in size.terms for atom in atoms if isinstance(atom, Call)), key=len, default=None)
    if call is None and all(coefficient > 0 for _, coefficient in size.terms):
        return True
    atom = call or min(size.symbols.intersection(extents), default=None)
    if atom is None:
        return False
    # Replace one atom by whichever of its bounds makes the expression smallest.
    slope, rest = _split(size, atom)
    rising = holds(slope)
    if not rising and not holds(-slope):
        return False
    if call is None:
        return holds(rest if rising else rest + slope * (extents[atom] - 1))
    a, b = call.left, call.right
    if call.function != "//":
        either = (call.function == "max") == rising
        return (any if either else all)(holds(rest + slope * bound) for bound in (a, b))
    if rising and holds(a) and holds(rest):
        return True
    # b*size is a multiple of b, so it is enough that it exceeds -b.
    return holds(b * rest + slope * (a - b + 1 if rising else a) + b - 1)


def differ(a: Size, b: Size) -> bool:
    """Whether `a` and `b` are unequal whatever the symbols are."""
    return is_nonnegative(a - b - 1) or is_nonnegative(b - a - 1)


@functools.lru_cache(maxsize=4096)
def parse(text: str) -> Size:
    """The inverse of `str`."""

    def convert(node: ast.expr) -> Size:
        match node:
            case ast.Constant(value=int(value)):
                return value
            case ast.Name(id=name):
                return symbol(name)
            case ast.UnaryOp(op=ast.USub(), operand=operand):
                return -convert(operand)
            case ast.BinOp(left=left, op=ast.Add(), right=right):
                return convert(left) + convert(right)
            case ast.BinOp(left=left, op=ast.Sub(), right=right):
                return convert(left) - convert(right)
            case ast.BinOp(left=left, op=ast.Mult(), right=right):
                return convert(left) * convert(right)
            case ast.BinOp(left=left, op=ast.FloorDiv(), right=right):
                return floor_divide(convert(left), convert(right))
            case ast.Call(func=ast.Name(id="min" | "max" as function), args=[left, right]):
                return (minimum if function == "min" else maximum)(convert(left), convert(right))
        raise SyntaxError

    try:
        return convert(ast.parse(text.strip(), mode="eval").body)
    except (SyntaxError, ValueError):
        raise IRError(f"{text!r} is not a size: use integers, names, +, -, *, //, min and max") from None


def _order(term: tuple[Monomial, int]) -> tuple[int, Monomial]:
    return -len(term[0]), term[0]


def _collect(terms: Iterable[tuple[Monomial, int]]) -> Size:
    sums: dict[Monomial, int] = {}
    for atoms, coefficient in terms:
        sums[atoms] = sums.get(atoms, 0) + coefficient
    kept = sorted((term for term in sums.items() if term[1]), key=_order)
    if not kept:
        return 0
    return _expression(tuple(kept)) if kept[0][0] else kept[0][1]


_expression = remembered(Expr)
"""Equal expressions are then mostly one object, which a dictionary need not compare."""


def _call(function: str, left: Size, right: Size) -> Expr:
    return symbol(Call(function, left, right))


def _factor(size: Size) -> str:
    return str(size) if isinstance(size, int) or name_of(size) else f"({size})"


@remembered
def _split(size: Size, atom: str) -> tuple[Size, Size]:
    """`(slope, rest)` with `size == slope*atom + rest`."""
    slope, rest = [], []
    for atoms, coefficient in terms_of(size):
        if atom in atoms:
            at = atoms.index(atom)
            slope.append((atoms[:at] + atoms[at + 1 :], coefficient))
        else:
            rest.append((atoms, coefficient))
    return _collect(slope), _collect(rest)


@remembered
def _long_divide(a: Size, b: Size) -> tuple[Size, Size]:
    """`(quotient, rest)` with `a == quotient*b + rest`, dividing by the leading term of `b`."""
    lead, lead_coefficient = terms_of(b)[0]
    needed = Counter(lead)
    quotient: Size = 0
    while True:
        for atoms, coefficient in terms_of(a):
            times = coefficient // lead_coefficient
            if times and (not atoms or coefficient % lead_coefficient == 0) and needed <= Counter(atoms):
                step = _collect([(tuple(sorted((Counter(atoms) - needed).elements())), times)])
                quotient, a = quotient + step, a - step * b
                break
        else:
            return quotient, a

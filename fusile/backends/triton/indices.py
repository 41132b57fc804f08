"""Index arithmetic as Triton text, and how large it can get."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from fusile.dialects.sizes import (
    Call,
    Monomial,
    Size,
    calls_in,
    constant_term,
    is_nonnegative,
    name_of,
    product,
    symbol,
    symbols_of,
    terms_of,
    total,
)


@dataclass(frozen=True)
class Speller:
    """Prints sizes, in one place of one kernel."""

    names: Mapping[str, str]
    """The text of each symbol and variable."""
    depths: Mapping[str, int]
    """For each variable, how far in it is. Outer terms come first, so that a sum is a scalar for as long as it can."""
    extents: Mapping[str, Size]
    positive: frozenset[str]

    def size(self, size: Size) -> str:
        text = ""
        for atoms, coefficient in sorted(terms_of(size), key=self._order):
            factors = [str(abs(coefficient))] * (abs(coefficient) != 1 or not atoms)
            factors += [
                self._atom(atom, len(factors) + len(atoms) > 1 or not text and coefficient < 0) for atom in atoms
            ]
            text += (" - " if coefficient < 0 else " + ") + " * ".join(factors)
        return text[3:] if text.startswith(" +") else "-" + text[3:]

    def factor(self, size: Size) -> str:
        """Text that binds as tightly as a name does."""
        text = self.size(size)
        return text if text.isdigit() or text in self.names.values() else f"({text})"

    def count(self, size: Size) -> str:
        """The same, for a length of the grid, which is positive if a program runs at all."""
        (atoms, coefficient), *rest = terms_of(size - 1)
        call = atoms[0] if len(atoms) == 1 and coefficient == 1 and not rest else None
        if isinstance(call, Call) and call.function == "//" and symbols_of(call.right) & self.positive:
            return f"tl.cdiv({self.size(call.left + 1)}, {self.size(call.right)})"
        return self.factor(size)

    def guard(self, guard: Size) -> str:
        """`guard >= 0`, with the variables alone on the left: only then does Triton see which lanes agree."""
        moving = total(_term(*term) for term in terms_of(guard) if self._depth(term[0]))
        moving = moving or guard - constant_term(guard)
        if moving == 0:
            return f"tl.full([], {guard == abs(constant_term(guard))}, tl.int1)"
        if all(coefficient < 0 for _, coefficient in terms_of(moving)):
            return f"{self.size(-moving)} < {self.size(guard - moving + 1)}"
        return f"{self.size(moving)} >= {self.size(moving - guard)}"

    def _depth(self, atoms: Monomial) -> int:
        return max((self.depths.get(name, 0) for name in symbols_of(*map(symbol, atoms))), default=0)

    def _order(self, term: tuple[Monomial, int]) -> tuple[bool, int]:
        return not term[0], self._depth(term[0])

    def _atom(self, atom: str, is_factor: bool) -> str:
        if not isinstance(atom, Call):
            return self.names[atom]
        left, right = atom.left, atom.right
        if atom.function != "//":
            return f"tl.{atom.function}imum({self.size(left)}, {self.size(right)})"
        can_be_zero = not is_nonnegative(right - 1) and name_of(right) not in self.positive
        divisor = f"tl.maximum({self.size(right)}, 1)" if can_be_zero else self.factor(right)
        if not is_nonnegative(left, self.extents):  # Triton's own division rounds toward zero.
            return f"floor_index({self.size(left)}, {divisor})"
        text = f"{self.factor(left)} // {divisor}"
        return f"({text})" if is_factor else text


def bound(size: Size, limits: Mapping[str, Size]) -> Size:
    """No partial sum of `size` is larger in magnitude, if each name in `limits` is at most its limit."""

    def atom_bound(atom: str) -> Size:
        if not isinstance(atom, Call):
            return limits.get(atom, symbol(atom))
        left = bound(atom.left, limits)
        if atom.function != "//":
            return left + bound(atom.right, limits)
        return left // atom.right + 1 if isinstance(atom.right, int) else left

    return total(product(map(atom_bound, atoms)) * abs(coefficient) for atoms, coefficient in terms_of(size))


def reach(sizes: Iterable[Size], limits: Mapping[str, Size]) -> Size:
    """A bound on every integer that computing any of `sizes` makes."""
    largest: dict[Monomial, int] = {}
    for size in sizes:
        for part in (size, *(side for call in calls_in(size) for side in (call.left, call.right))):
            for atoms, coefficient in terms_of(bound(part, limits)):
                largest[atoms] = max(largest.get(atoms, 0), coefficient)
    return total(_term(*term) for term in largest.items())


def _term(atoms: Monomial, coefficient: int) -> Size:
    return product(map(symbol, atoms)) * coefficient

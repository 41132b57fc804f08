"""Filling the holes of a form. Each method is the hole of its name in capitals, and returns text."""

import math
import re

import numpy as np

from tests.fuzz.arguments import random_dtype
from tests.fuzz.rules import Unfit
from tests.fuzz.vocabulary import CHOICE

_HOLE = re.compile(r"(?<![\w.])(?:[A-Z]{2,}|(?<!')[A-Z])\b")


class Holes:
    """An array that a form needs, and that no variable is, gets a statement of its own. So rules see it as it is."""

    def __init__(self, writer):
        self.writer, self.rng, self.filled = writer, writer.rng, {}

    def fill(self, template):
        chosen = CHOICE.sub(lambda choice: self.rng.choice(choice[1].split("|")), template)
        return _HOLE.sub(lambda hole: self[hole[0]], chosen)

    def __getitem__(self, hole):
        if hole not in self.filled:
            self.filled[hole] = str(getattr(self, hole.lower())())
        return self.filled[hole]

    def value(self, hole):
        name = self[hole]  # This may add a variable.
        return self.writer.variables[name]

    def _some(self, fits):
        names = [name for name, x in self.writer.arrays().items() if fits(x)]
        return self.rng.choice(names) if names else None

    def _derived(self, template, rules=""):
        return self.writer.assign(self.fill(template), rules)

    # Operands

    def x(self):
        """The subject, which is most often recent."""
        names = list(self.writer.arrays())
        return self.rng.choice(names[-self.rng.choice([1, 1, 2, 3, len(names)]) :])

    def a(self):
        return self._some(lambda x: True)

    def w(self):
        """An array with the subject's shape."""
        return self._some(lambda x: x.shape == self.value("X").shape)

    def y(self):
        """An array or a number that broadcasts with the subject."""
        shape = self.value("X").shape[::-1]
        if self.rng.random() < 0.3:
            return self.s()
        return self._some(lambda x: all(m == n or 1 in (m, n) for m, n in zip(x.shape[::-1], shape)))

    z = y

    def s(self):
        numbers = [name for name, x in self.writer.variables.items() if type(x) in (bool, int, float)]
        return self.rng.choice([*numbers * 4, "0", "1", "2", "3", "(-1)", "0.5", "0.1", "True"])

    def b(self):
        """A mask with the subject's shape."""
        known = self._some(lambda x: x.dtype == bool and x.shape == self.value("X").shape)
        return known or self._derived("W {>|<|!=} {0|1}")

    def i(self):
        """Integers from 0 to 4, with the subject's shape."""
        if self.value("W").dtype.kind in "iu":
            return self._derived("W.astype('{i8|i8|i4|u1}') % 5")
        return self._derived("(W > 0) + 3 * (W < {-1|1})")

    def indices(self):
        """From -1 to 1, so that they are most often in range."""
        return self._derived("I.ravel()[:{1|3|9|40}].astype('{i8|i8|i4|i1}') % {2|2|3} - 1")

    def picked(self):
        """Elements of the subject, whose number is known only at run time."""
        return self.fill(
            "{X[B]|X[B]|X[B]|X[B][1:]|X[B][::-2]|X[np.nonzero(B)]|X.ravel()[:B.sum()]"
            "|X[B.reshape(len(X), -1).any(1)]|np.concatenate([X[B], X[~B][:2]])}"
        )

    def v(self):
        return self["X"] if self.value("X").ndim == 1 else self._derived("X.ravel()")

    def u(self):
        """A short vector."""
        return self._some(lambda x: x.ndim == 1 and x.size < 34) or self._derived("A.ravel()[:{2|5|17}]")

    def sorted(self):
        return self._derived("np.sort(U, stable=True)", "ordered")

    def m(self):
        """The subject as a matrix, or a stack of them."""
        return self["X"] if self.value("X").ndim > 1 else self._derived("X.reshape({1, -1|-1, 1|2, -1|-1, 3})")

    def square(self):
        rows, columns = self.value("M").shape[-2:]
        return self["M"] if rows == columns else self._derived("M[..., :min(M.shape[-2:]), :min(M.shape[-2:])]")

    def regular(self):
        """Square, with a lower triangle that is positive definite."""
        return self._derived("SQUARE + (np.eye(SQUARE.shape[-1], dtype='u1') * 32).astype(SQUARE.dtype)", "regular")

    def right(self):
        """What the subject can be multiplied by."""
        if not (inner := self.value("X").shape[-1:]):
            raise Unfit
        known = self._some(lambda x: x.shape[-2:][:1] == inner)
        return (
            known if known and self.rng.random() < 0.6 else self._derived("W.mT" if self.value("X").ndim > 1 else "W")
        )

    # Options

    def n(self):
        return self.rng.choice([0, 1, 1, 2, 2, 3, 4])

    def k(self):
        return self.rng.choice([-3, -1, 0, 0, 1, 2])

    def bool(self):
        return self.rng.random() < 0.4

    def dtype(self):
        return random_dtype(self.rng).name

    def order(self):
        return self.rng.choice("CCFFAK")

    def axis(self):
        return self.rng.randrange(-1, max(self.value("X").ndim, 1))

    def axes(self):
        rank = self.value("X").ndim
        some = tuple(self.rng.sample(range(rank), self.rng.randint(0, rank)))
        return self.rng.choice([self.axis(), self.axis(), None, some])

    def permutation(self):
        return self.rng.sample(range(self.value("X").ndim), self.value("X").ndim)

    def shape(self):
        """Another for as many elements."""
        sizes = [math.gcd(self.value("X").size, self.rng.choice([2, 3, 4, 8, 15])), -1, 1][: self.rng.randint(2, 3)]
        return tuple(self.rng.sample(sizes, len(sizes)))

    def key(self):
        rng, parts = self.rng, []
        for size in self.value("X").shape[: rng.randint(1, 4)]:
            bounds = ["", "", "", "", 1, -1, rng.randint(-size - 1, size + 1)]
            sliced = f"{rng.choice(bounds)}:{rng.choice(bounds)}{rng.choice(['', '', '', ':2', ':-1', ':-3'])}"
            place = self.s() if rng.random() < 0.3 else rng.randint(-size, size)
            parts.append(rng.choice([":", ":", sliced, sliced, f"None, {sliced}", str(place).replace("True", "0")]))
        return ", ".join(["..."] * (rng.random() < 0.1 or not parts) + parts)

    def fancy(self):
        parts = self.key().split(", ")
        for _ in range(self.rng.randint(1, 2)):
            parts[self.rng.randrange(len(parts))] = self.fill(
                "{[0, -1, 0]|[[1], [0]]|INDICES|INDICES|INDICES[:, None]}"
            )
        return ", ".join(parts)

    # Blocks. Naming a parameter gives it a first value, for the body to be written against.

    def f(self):
        return self.writer.new_name("f")

    def carry(self):
        return self.writer.parameter("c", self.value("X").copy()[()])

    def rows(self):
        if not (name := self._some(lambda x: x.ndim and 0 < len(x) < 18)):
            raise Unfit
        return name

    def row(self):
        return self.writer.parameter("c", self.value("ROWS")[0].copy())

    def index(self):
        return self.writer.parameter("i", 1)

    def turns(self):
        """Enough to be rolled, but for an inner loop: each turn is traced."""
        return self.rng.choice([2, 3] if self.writer.depth else [2, 3, 9, 70, 130])

    def last(self):
        return list(self.writer.body.arrays())[-1]

    def next(self):
        """One of the body's values that can be carried."""
        carry = self.value("X")
        fitting = [name for name, x in self.writer.body.arrays().items() if x.shape == carry.shape]
        name = fitting[-1]
        if self.writer.body.variables[name].dtype == carry.dtype:
            return name
        if np.dtype(carry.dtype).kind in "iu":
            return self.writer.body.assign(f"{name}.astype('{carry.dtype.name}')", "casts")
        return f"{name}.astype('{carry.dtype.name}')"

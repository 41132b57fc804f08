"""Seeded random programs over shapes, dtypes, layouts, views and writes, compared with NumPy.

A program is grown one statement at a time while NumPy runs it, so every statement fits the arrays before it. All its
arithmetic is exact, so that a comparison or a cast further on cannot turn a rounding into a different answer.
`FUSILE_TEST_SEEDS=start:stop` runs other seeds.
"""

import os
import random
import warnings

import numpy as np
import pytest

import fusile as fs
from tests.oracle import DTYPES, FLOATS, NAMESPACE, check, clone, define, sample

pytestmark = pytest.mark.usefixtures("target")

SEEDS = range(*map(int, os.environ.get("FUSILE_TEST_SEEDS", "0:100").split(":")))
SIZES = [0, 1, 1, 2, 2, 3, 3, 4, 4, 5, 7, 8, 9, 17, 33]


def random_array(rng, shape):
    """An array in C order, or permuted, strided, reversed or broadcast."""
    dtype, kind = rng.choice(DTYPES + FLOATS[2:] * 3), rng.choice(["dense"] * 3 + ["permuted", "strided", "broadcast"])
    order = rng.sample(range(len(shape)), len(shape)) if kind != "dense" else range(len(shape))
    steps = [rng.choice([1, 2, -1, -2]) if kind == "strided" else 1 for _ in shape]
    memory = sample([shape[axis] * abs(steps[axis]) for axis in order], dtype, rng.randrange(1000))
    array = memory.transpose(np.argsort(order).tolist())[(*(slice(None, None, step) for step in steps), ...)]
    return np.broadcast_to(array[:1], shape) if kind == "broadcast" and shape else array


class Writer:
    """Writes statements about the variables that NumPy has computed so far."""

    def __init__(self, rng, arguments):
        self.rng, self.lines = rng, []
        self.variables = {f"a{number}": array for number, array in enumerate(clone(arguments))}

    def grow(self, count):
        while len(self.lines) < count:
            name = self.rng.choice(list(self.variables)[-5:] if self.rng.random() < 0.7 else list(self.variables))
            kind = self.rng.choice([self.view] * 2 + [self.elementwise] * 2 + [self.structured] * 2 + [self.write] * 2)
            text = kind(name)
            self.attempt(text if kind == self.write else f"v{len(self.lines)} = {text}")

    def attempt(self, line):
        trial = clone(self.variables)
        try:
            with warnings.catch_warnings(action="error"):
                exec(line, dict(NAMESPACE), trial)
        except (ValueError, TypeError, IndexError, OverflowError, NameError, AttributeError, Warning):
            return
        if all(map(self.is_exact, trial.values())):
            self.variables = trial
            self.lines.append(line)

    @staticmethod
    def is_exact(x):
        """Whether sums and products of a few such values need no rounding in float32, nor any in their own dtype."""
        if x.size > 20_000 or x.dtype not in FLOATS:
            return x.size <= 20_000
        sixteenths = np.asarray(x, np.float64) * 16
        return bool(np.all((abs(sixteenths) < (128 if x.dtype.itemsize == 2 else 1024)) & (sixteenths % 1 == 0)))

    def other(self):
        return self.rng.choice([*self.variables, *self.variables, "2", "-1", "0.5", "True"])

    def axis(self, name):
        return self.rng.randrange(-1, max(self.variables[name].ndim, 1))

    def basic_key(self, name):
        rng, parts = self.rng, []
        for size in self.variables[name].shape[: rng.randint(1, 4)]:
            start, stop = (rng.choice(["", "", "", rng.randint(-size - 1, size + 1)]) for _ in range(2))
            sliced = f"{start}:{stop}:{rng.choice([1, 1, 1, 2, -1, -3])}"
            parts.append(rng.choice([":", ":", sliced, sliced, f"None, {sliced}", str(rng.randint(-size, size))]))
        return ", ".join(parts) or "..."

    def array_key(self, name):
        parts = self.basic_key(name).split(", ")
        integers = [other for other, x in self.variables.items() if x.dtype.kind == "i" and x.ndim]
        for _ in range(self.rng.randint(1, 2)):
            choices = ["[0, -1, 0]", "[[1], [0]]", *(f"{other} % 2 - 1" for other in integers)]
            parts[self.rng.randrange(len(parts))] = self.rng.choice(choices)
        return ", ".join(parts)

    def view(self, x):
        rng, array, order = self.rng, self.variables[x], self.rng.choice("CCF")
        return rng.choice(
            [
                *[f"{x}[{self.basic_key(x)}]"] * 4,
                f"{x}.T",
                f"{x}.transpose({rng.sample(range(array.ndim), array.ndim)})",
                f"{x}.reshape({rng.sample([-1, rng.choice(SIZES), rng.choice(SIZES)], 3)}, order='{order}')",
                f"{x}.reshape({x}.shape[0], -1)",
                f"{x}.ravel('{order}')",
                f"{x}.diagonal({rng.randint(-1, 1)})",
                f"np.flip({x}, {self.axis(x)})",
                f"np.broadcast_to({x}, (2, *{x}.shape))",
                f"np.lib.stride_tricks.sliding_window_view({x}, 2, {self.axis(x)})",
            ]
        )

    def elementwise(self, x):
        rng, y = self.rng, self.other()
        binary = "add add subtract multiply multiply maximum fmin floor_divide remainder less not_equal bitwise_xor"
        return rng.choice(
            [
                *[f"np.{rng.choice(binary.split())}({x}, {y})"] * 5,
                f"np.{rng.choice('negative abs sign square floor rint logical_not'.split())}({x})",
                f"np.where({x} > 0, {y}, {self.other()})",
                f"np.clip({x}, 0, 1)",
                f"abs({x}).astype('{rng.choice(DTYPES)}')",
                f"np.arange({x}.size).reshape({x}.shape) % 5",
                f"np.zeros_like({x})",
                f"{x} - {x}.max({self.axis(x)}, keepdims=True)",
            ]
        )

    def structured(self, x):
        rng, y, axis = self.rng, self.rng.choice(list(self.variables)), self.axis(x)
        # NumPy rounds each partial sum of a half-precision array, and we round once.
        wide = f"{x}.astype('f4')" if self.variables[x].dtype in FLOATS[:2] else x
        return rng.choice(
            [
                *[f"{wide}.{rng.choice('sum sum max min argmax any'.split())}({rng.choice([axis, axis, None])})"] * 4,
                *[f"{x}[{self.array_key(x)}]"] * 2,
                f"{wide}.cumsum({axis})",
                f"np.sort({x}, {axis})",
                f"np.diff({x}, axis={axis})",
                f"np.concatenate([{x}, {y}], {axis})",
                f"np.stack([{x}, {y}], {axis})",
                f"np.roll({x}, {rng.randint(-3, 3)}, {axis})",
                f"np.repeat({x}, 2, {axis})",
                f"np.pad({x}, (1, 2), '{rng.choice(['constant', 'edge', 'reflect', 'wrap'])}')",
                f"np.tril({x})",
                f"({wide} @ {y}).copy()",
                f"({wide} @ {y}.mT).copy()",
            ]
        )

    def write(self, x):
        rng, y = self.rng, self.other()
        # The magnitude, since casting a negative float to an unsigned integer depends on the machine.
        value = rng.choice([f"abs({y})", f"abs({y})", f"abs(np.ravel({y})[0])"])
        key, is_writeable = self.basic_key(x), self.variables[x].flags.writeable
        return rng.choice(
            [
                f"{x}[{key}] = {value}",
                f"{x}[{key}] = np.flip({x}[{key}])",
                f"{x}[{key}] {rng.choice('+-*')}= {y}",
                f"{x}[{self.array_key(x)}] = {rng.randint(0, 1)}",
                f"{x}[{self.array_key(x)}] += 1",
                f"{x}[{x} > 0] {rng.choice(['=', '*='])} 2",
                f"np.add({x}, {y}, out={x}, where={x} < 1)",
                # NumPy's `at` does not notice that an array is read-only.
                f"np.add.at({x}, np.s_[{self.array_key(x)}], True)" if is_writeable else f"{x} += 1",
            ]
        )


def random_case(seed):
    rng = random.Random(seed)
    shape = [rng.choice(SIZES) for _ in range(rng.randint(1, 3))]
    shapes = [shape, *(rng.choice([shape, shape[1:], shape[::-1], [*shape[:-1], 1]]) for _ in range(2))]
    arguments = [random_array(rng, shape) for shape in shapes]
    writer = Writer(rng, arguments)
    writer.grow(rng.randint(3, 14))
    names = list(writer.variables)
    results = [name for name in names if rng.random() < 0.3] + names[-1:]
    return "\n".join([*writer.lines, f"[{', '.join(results)}]"]), arguments


@pytest.mark.parametrize("seed", SEEDS)
def test_random_program(seed):
    source, arguments = random_case(seed)
    check(define(source, ["a0", "a1", "a2"]), *arguments, layout=False, label=source)


@pytest.mark.parametrize("seed", SEEDS[::2])
def test_random_program_with_symbolic_sizes(seed):
    """One jitted function sees several sizes, so a missing guard shows as a wrong answer."""
    source, arguments = random_case(seed)
    function, rng = define(source, ["a0", "a1", "a2"]), random.Random(seed)
    dynamic = {number: {axis: f"N{size}" for axis, size in enumerate(x.shape)} for number, x in enumerate(arguments)}
    jitted = fs.jit(function, dynamic=dynamic)
    for shrink in (0, 1, 0, 2):
        smaller = {size: max(size - shrink * rng.randint(0, 1), 0) for size in SIZES}
        cut = [x[(*(slice(smaller[size]) for size in x.shape), ...)].copy("K") for x in arguments]
        writer = Writer(rng, cut)
        for line in source.splitlines()[:-1]:
            writer.attempt(line)
        if len(writer.lines) == source.count("\n"):
            check(function, *cut, layout=False, jitted=jitted, label=source)

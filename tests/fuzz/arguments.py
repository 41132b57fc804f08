"""The arguments of a random program: their values, and how they lie in memory."""

import dataclasses
import math

import numpy as np

from tests.fuzz.fences import fenced
from tests.oracle import COMPLEX, FLOATS, INTEGERS, edge_values, sample

DTYPES = [np.dtype(bool), *INTEGERS, *FLOATS, *COMPLEX]
_USUAL_DTYPES = [*DTYPES, *FLOATS[2:] * 5, np.dtype(np.int32), np.dtype(np.int64)]

_SMALL = [1, 2, 2, 3, 3, 3, 4, 4, 5, 6, 7]
_AROUND_VECTORS = [8, 9, 15, 16, 17, 31, 32, 33, 63, 64, 65]
_LARGE_SHAPES = [(70_001,), (33_000, 2), (3, 20_011), (257, 130), (130, 130), (1100, 33), (17, 2050), (40, 33, 31)]
"""Enough for threads, tiles and split reductions."""


@dataclasses.dataclass(frozen=True, eq=False)
class Array:
    """How to make an argument. Each run gets its own, against a guard page."""

    values: np.ndarray
    order: tuple = ()
    """The axes from the slowest to the fastest, if that is not C's order."""
    steps: tuple = ()
    """Along each axis. A step of 0 repeats the first element."""
    misaligned: bool = False
    swapped: bool = False
    read_only: bool = False

    def build(self):
        shape, dtype = self.values.shape, self.values.dtype
        steps, strides, stride = self.steps or (1,) * len(shape), [0] * len(shape), dtype.itemsize
        for axis in reversed(self.order or range(len(shape))):
            strides[axis] = stride * steps[axis]
            stride *= max(1, abs(steps[axis]) * shape[axis])
        reach = [(size - 1) * stride for size, stride in zip(shape, strides)] if self.values.size else []
        count = sum(map(abs, reach)) + dtype.itemsize + self.misaligned
        at_end = not self.misaligned and sum(shape) % 4 > 0
        first = self.misaligned - sum(min(0, distance) for distance in reach)
        dtype = dtype.newbyteorder() if self.swapped else dtype
        array = np.ndarray(shape, dtype, fenced(count, np.dtype(np.uint8), at_end), first, strides)
        array[...] = self.values[(*(slice(None if step else 1) for step in steps), ...)]
        array.flags.writeable = all(steps) and not self.read_only
        return array

    def __repr__(self):
        x = self.values
        values = f"np.array({_literal(x.tolist())}, '{x.dtype}')" if x.size else f"np.zeros({x.shape}, '{x.dtype}')"
        if x.size > 4 and x.tobytes() == x.flat[0].tobytes() * x.size:
            values = f"np.full({x.shape}, {_literal(x.flat[0].item())}, '{x.dtype}')"
        options = [f"{name}={value}" for name, value in vars(self).items() if name != "values" and value]
        return f"Array({', '.join([values, *options])})"


def _literal(item):
    if isinstance(item, list):
        return f"[{', '.join(map(_literal, item))}]"
    return f"complex({item.real}, {item.imag})" if isinstance(item, complex) else repr(item)


def build(call):
    """A call's arguments by name. A string is an expression for a view of earlier ones."""
    built = {}
    for name, item in call.items():
        built[name] = item.build() if isinstance(item, Array) else eval(item, {}, built) if type(item) is str else item
    return built


def random_shape(rng, allows_large):
    if allows_large and rng.random() < 0.02:
        return rng.choice(_LARGE_SHAPES)
    while True:
        rank = rng.choice([1, 1, 1, 2, 2, 2, 2, 2, 3, 3, 4])
        shape = [0 if rng.random() < 0.02 else rng.choice(rng.choice([_SMALL, _AROUND_VECTORS])) for _ in range(rank)]
        if rank > 1 and rng.random() < 0.2:
            shape[-2] = shape[-1]
        if math.prod(shape) <= 1200:
            return tuple(shape)


def related_shape(rng, shape):
    """One that can be broadcast, joined or multiplied with `shape`."""
    return rng.choice([shape, shape, shape, shape[1:], shape[-1:], shape[::-1], (*shape[:-1], 1), ()])


def random_dtype(rng):
    return rng.choice(_USUAL_DTYPES)


def random_values(rng, shape, dtype, kind):
    """`coarse` values have exact sums, `fine` ones use every bit, and the other kinds are strewn with special ones."""
    if dtype in COMPLEX:
        values = np.empty(shape, dtype)
        values.real, values.imag = (random_values(rng, shape, values.real.dtype, kind) for _ in range(2))
        return values
    seed = rng.randrange(2**32)
    generator, values = np.random.default_rng(seed + 1), sample(shape, dtype, seed)
    if kind == "fine" and dtype in FLOATS:
        values = np.asarray(generator.normal(0, rng.choice([0.5, 1, 4]), shape)).astype(dtype)
    elif kind == "extreme" and dtype in INTEGERS:
        values = np.asarray(generator.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype, True))
    if kind in ("special", "extreme"):
        is_ieee = kind == "special" and dtype in FLOATS
        specials = np.array([np.nan, np.inf, -np.inf, -0.0, 0.0], dtype) if is_ieee else edge_values(dtype)
        chosen = generator.random(shape) < rng.choice([0.02, 0.2, 0.8])
        values = np.where(chosen, generator.choice(specials, shape), values)
    return values


def random_kind(rng):
    return rng.choice(["coarse", "coarse", "coarse", "fine", "fine", "special", "extreme"])


def random_layout(rng, rank, dtype):
    """Options for an `Array`."""
    layout = {}
    if rng.random() < 0.3:
        layout["order"] = tuple(rng.choice([range(rank)[::-1], rng.sample(range(rank), rank)]))
    if rng.random() < 0.25:
        layout["steps"] = tuple(rng.choice([1, 1, 1, -1, -1, 2, -3, 0]) for _ in range(rank))
    oddities = ["misaligned", "read_only"] + ["swapped"] * (dtype != FLOATS[1])  # ml_dtypes cannot swap bytes.
    return layout | {oddity: True for oddity in oddities if rng.random() < 0.05}


def random_number(rng, kind):
    if kind is float:
        return rng.choice([0.5, -1.25, 2.0, 3.0, 0.1, -0.0, 1e-3, 1e30, np.inf, np.nan, rng.uniform(-2, 2)])
    return rng.choice([0, 1, 1, 2, 2, 3, -1, -2, 7, 200, 2**31, -(2**40)]) if kind is int else rng.random() < 0.5

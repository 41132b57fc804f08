"""Python's own constructs, run through the rewritten copy of a function."""

import contextlib
import copy
import dataclasses
import enum
import functools
import itertools
import math
import operator
from collections import defaultdict, namedtuple
from typing import NamedTuple

import numpy as np
import pytest
from numpy import zeros

import fusile as fs
from tests.frontend.calling import X, agrees, assert_same, programs

TABLE = np.linspace(0, 1, 7)
WEIGHTS = [np.ones(3), np.full(3, 2.0)]
OPTIONS = {"axis": 1, "keepdims": True}
Pair = namedtuple("Pair", "low high")


class Span(NamedTuple):
    low: object
    high: object = 9.0

    @property
    def width(self):
        return self.high - self.low


class Mode(enum.Enum):
    UP = 1
    DOWN = 2


@dataclasses.dataclass(frozen=True)
class Affine:
    gain: object
    bias: float = 0.5

    def __post_init__(self):
        object.__setattr__(self, "gain", np.asarray(self.gain))


class Base:
    scale = 3.0

    def __init__(self, x):
        self.x = zeros(x.shape)
        self.x[:] = x

    def value(self):
        return self.x * self.scale

    @staticmethod
    def double(x):
        return x * 2

    @classmethod
    def of(cls, x):
        return cls(x)


class Derived(Base):
    def __init__(self, x):
        super().__init__(x + 1)

    def value(self):
        return super().value() + super().scale

    @functools.cached_property
    def total(self):
        return np.array([self.x.sum(), 1.0])

    def __add__(self, other):
        return Derived(np.asarray(self.x) + other.x)

    def __getitem__(self, index):
        return np.asarray(self.x)[index]

    def __iter__(self):
        yield from np.asarray(self.x)

    def __len__(self):
        return 2

    def __enter__(self):
        return np.asarray(self.x)

    def __exit__(self, *error):
        return False


class Rows(list):
    def total(self):
        return np.asarray(sum(self))


AFFINE = Affine(np.ones(3))


def twice(function):
    @functools.wraps(function)
    def wrapper(*args, **kwargs):
        return np.asarray(function(*args, **kwargs)) * 2

    return wrapper


@twice
def shifted(x, /, by=1.0, *, times=2):
    return np.asarray(x) * times + by


@contextlib.contextmanager
def scratch(x):
    buffer = np.zeros(x.shape)
    yield buffer
    buffer += x


@functools.cache
def ramp(n):
    return np.arange(n) * 2.0


@functools.singledispatch
def describe(value):
    return np.asarray(value)


@describe.register
def _(value: float):
    return value * 2


@np.errstate(all="ignore")
def quiet(x):
    return np.asarray(x) / 2


def nested_functions(x, s):
    total = 0

    def add(y):
        nonlocal total
        total = total + np.asarray(y) * s

    @twice
    def last():
        return total

    for row in x:
        add(row)
    return last()


def comprehensions(x, s):
    rows = [np.array([a * s for a in row]) for row in x if row.ndim]
    return (
        rows,
        {n: zeros(3) + row for n, row in enumerate(rows)},
        sum(np.asarray(row) for row in x),
        any(n for n in [0]),
    )


def generators(x, s):
    def rows():
        sent = yield zeros(3)
        yield from (np.asarray(row) * sent for row in x)

    running = rows()
    return next(running), running.send(s), *running


def higher_order(x, s):
    halve = functools.partial(np.multiply, 0.5)
    ordered = sorted([x, x[0]], key=lambda a: a.ndim)
    sums = list(itertools.accumulate(x, np.add))
    return list(map(np.asarray, x)), functools.reduce(operator.add, x), halve(x), ordered, sums, list(map(float, [s]))


def star_calls(x, s):
    return shifted(*[x], **{"by": s}), shifted(*(x, s)), shifted(x, times=3), np.sum(x, **OPTIONS), x.sum(*[0])


def classes(x, s):
    a = Derived.of(x)
    a += a
    with a as inside:
        first, second = a
    return a.value(), a.total, a[0], a[:1], Base.double(first), second, inside, len(a), list(a)


def local_class(x, s):
    class Local:
        table = TABLE[:3]
        factor = s

        def apply(self, y):
            return y * self.table * self.factor

    return Local().apply(x)


def records(x, s):
    span = Span(x)._replace(high=s)
    changed = dataclasses.replace(AFFINE, bias=s)
    return Pair(x, high=s), span, span.width, Affine([s, 1.0]), changed, dataclasses.asdict(AFFINE), copy.copy(AFFINE)


def what_protocols_miss(x, s):
    index = x.astype(int)
    made = np.zeros((2, 3))
    alias = made[0]
    made[:] = x
    made += x
    return TABLE[index], np.take(TABLE, index), alias, np.float32(x[0, 0]), np.array([x[0], x[1]]), np.stack(WEIGHTS)


def type_tests(x, s):
    tests = [type(x) is np.ndarray, type(s) is float, isinstance(s, float), isinstance(x.shape[0], int)]
    tests += [type(WEIGHTS) is list, isinstance(OPTIONS, dict), s.__class__ is float, (s > 0) is True, s is None]
    return tests, np.isscalar(s), type(x.sum()) is np.float64, hasattr(s, "shape"), hasattr(x, "shape"), callable(x)


def patterns(x, s):
    found = []
    for subject in (s, x, Span(x), WEIGHTS, OPTIONS, Mode.UP):
        match subject:
            case float(number):
                found.append(number)
            case np.ndarray(ndim=2):
                found.append("matrix")
            case Span(low, high=high):
                found.append(low + high)
            case [_, last]:
                found.append(last * 2)
            case {"axis": axis}:
                found.append(axis)
            case Mode.UP:
                found.append(Mode(2))
    return found


def handlers(x, s):
    try:
        x = x + np.ones(5)
    except ValueError:
        x = np.zeros(2) + 1
    finally:
        x = x * s
    with contextlib.suppress(KeyError), np.errstate(all="ignore"), scratch(x) as buffer:
        buffer += 1
    assert x.ndim == 1, "a vector"
    return buffer


def loops(x, s):
    n = 0
    while True:
        n += 1
        if n % 2:
            continue
        x = x + n
        if n > 4 or not x.ndim:
            break
    while n:
        n -= 2
    groups = defaultdict(list)
    groups[f"{n:02}{x.ndim!r}"].append(x)
    return groups, [*WEIGHTS, x], WEIGHTS + [x], WEIGHTS[::-1], {**OPTIONS}


def imports(x, s):
    from math import sqrt

    import numpy.linalg

    return numpy.linalg.norm(x) * sqrt(s) * math.pi, math.prod(x.shape), locals()["s"], globals()["TABLE"] * 1


def libraries_on_known_values(x, s):
    grid = np.mgrid[0:2, 0:3][1]
    noise = np.random.default_rng(0).normal(size=3)
    order = np.arange(3)
    np.random.default_rng(1).shuffle(order)
    return x * np.hanning(3), grid * x, np.r_[1.0, 2:4] + x, noise * x, x[:, order], x + ramp(3), np.finfo(x.dtype).eps


def unbound_methods(x, s):
    return np.ndarray.sum(x), (2.0).__mul__(s), s.is_integer(), Rows([x]), Rows([x, x]).total()


def decorated_helpers(x, s):
    return describe(x), describe(s), quiet(x), fs.jit(lambda y: y * s + x)(x)


CASES = [
    *(nested_functions, comprehensions, generators, higher_order, star_calls, classes, local_class, records),
    *(what_protocols_miss, type_tests, patterns, handlers, loops, imports, libraries_on_known_values),
    *(unbound_methods, decorated_helpers),
]


@pytest.mark.parametrize("function", CASES)
def test_construct(function):
    jitted = fs.jit(function)
    agrees(jitted, X.copy(), 1.5)
    agrees(jitted, X[::-1].copy(), 1.5)
    assert programs(jitted) == 1
    agrees(jitted, X, 2.5)


def test_a_function_with_no_source():
    namespace = {"np": np, "K": 2}
    exec("def f(x):\n    y = np.zeros(3)\n    y[:] = x[0]\n    return y * K", namespace)
    agrees(fs.jit(namespace["f"]), X)


def test_the_function_itself_is_left_alone():
    def function(x):
        return np.zeros(3) + x

    code = function.__code__
    fs.jit(function)(X)
    assert function.__code__ is code
    assert_same(function(X), X.copy())

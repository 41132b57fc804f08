"""The ops whose results are NumPy's to the last bit, and what holds for every op."""

import itertools
import re

import numpy as np
import pytest

from fusile.backends.cpu import llvm
from fusile.backends.cpu.elementwise import apply
from fusile.dialects.elementwise import ELEMENTWISE
from fusile.dialects.types import BOOL, ELEMENT_NAMES, kind_of
from fusile.passes.target import NAMED_TARGETS
from tests.backends.cpu.accuracy import BOUNDS, assert_same, samples
from tests.backends.cpu.harness import RUNNABLE, Loop, loop_ir, undefined_symbols
from tests.oracle import check

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")
every_dtype = pytest.mark.parametrize("dtype", ELEMENT_NAMES, ids=str)
every_target = pytest.mark.parametrize("target", RUNNABLE, ids=lambda target: target.name)
INTEGERS = [dtype for dtype in ELEMENT_NAMES if dtype.kind in "iu"]
EXTREMA = ("maximum", "minimum", "fmax", "fmin")


def rows_for(dtype, exact_only=False):
    rows = [row for row in ELEMENTWISE.values() if kind_of(dtype) in row.kinds]
    return [row for row in rows if not (exact_only and kind_of(dtype) == "f" and row.name in BOUNDS)]


def applying(rows):
    return lambda condition, x, y: [apply(row.name, *pick(row, condition, x, y)) for row in rows]


def pick(row, condition, x, y):
    return {1: [x], 2: [x, y], 3: [condition, x, y]}[row.arity]


def operands(dtype):
    rng = np.random.default_rng(0)
    specials, randoms = samples(dtype, 4000, rng)
    x = np.concatenate([np.repeat(specials, len(specials)), randoms, randoms])
    y = np.concatenate([np.tile(specials, len(specials)), rng.permutation(randoms), np.roll(randoms, 1)])
    return rng.random(len(x)) < 0.5, x, y


def check_against_numpy(dtype, target, lanes):
    rows, arrays = rows_for(dtype, exact_only=True), operands(dtype)
    for row, actual in zip(rows, Loop(applying(rows), [BOOL, dtype, dtype], target, lanes)(*arrays)):
        given = pick(row, *arrays)
        expected = row.evaluate(*given)
        if row.name in EXTREMA:  # NumPy leaves the choice between two zeros to the machine. Ours is the first.
            expected = np.where(given[0] == given[1], given[0], expected)
        assert_same(actual, expected, row.name, given)


@every_target
@every_dtype
def test_exact_ops_match_numpy(dtype, target):
    check_against_numpy(dtype, target, target.vector_bytes // 4)
    check_against_numpy(dtype, target, 1)


@pytest.mark.parametrize("lanes", [2, 128])
@pytest.mark.parametrize("dtype", [np.dtype(name) for name in ("bool", "int8", "uint32", "float32")], ids=str)
def test_exact_ops_at_extreme_widths(dtype, lanes):
    check_against_numpy(dtype, RUNNABLE[-1], lanes)


@pytest.mark.parametrize("dtype", INTEGERS, ids=str)
def test_integer_ops_with_a_constant_operand(dtype):
    limits, x = np.iinfo(dtype), np.concatenate(samples(dtype, 2000, np.random.default_rng(0)))
    constants = [c for c in (0, 1, 3, 7, 8, 100, -1, -7, -8, limits.min, limits.max) if c >= limits.min]
    cases = list(itertools.product(["floor_divide", "remainder", "fmod", "power", "right_shift"], constants))
    cases = [(name, c) for name, c in cases if name != "power" or c <= 100]

    def function(value):
        return [apply(name, value, value.emit.constant(c, dtype)) for name, c in cases]

    for (name, c), actual in zip(cases, Loop(function, [dtype], RUNNABLE[-1], 4)(x)):
        assert_same(actual, ELEMENTWISE[name].evaluate(x, np.full_like(x, c)), f"{name} by {c}", [x])


@pytest.mark.parametrize("dtype", ["int16", "int32", "uint64", "int64"])
def test_division_by_a_constant_has_no_division(dtype):
    def function(x):
        return [apply(name, x, x.emit.constant(7, x.dtype)) for name in ("floor_divide", "remainder", "fmod")]

    target = NAMED_TARGETS["cpu:avx2"]
    assert not re.search(r"\s(v?div|idiv)", llvm.to_assembly(loop_ir(function, [dtype], target, 8)[0], target))


@pytest.mark.parametrize("constant", [0.0, np.nan, -np.inf])
def test_extrema_with_a_constant_operand(constant):
    x = np.array([1, -1, np.nan, np.inf, -np.inf], np.float32)

    def function(value):
        other = value.emit.constant(constant, x.dtype)
        return [apply(name, *pair) for name in EXTREMA for pair in ((value, other), (other, value))]

    for name, actual in zip(np.repeat(EXTREMA, 2), Loop(function, [x.dtype], RUNNABLE[-1])(x)):
        assert_same(actual, getattr(np, name)(x, constant), name, [x])


def test_scalars_mix_with_vectors():
    x = np.arange(1, 9, dtype=np.float32)

    def function(value):
        first = value.emit.extract(value, 0)
        return [
            apply("subtract", first, value),
            apply("where", first > 0, first, value),
            apply("fmod", value, first + 2),
        ]

    np.testing.assert_array_equal(Loop(function, [x.dtype], RUNNABLE[-1], 8)(x), [1 - x, np.ones(8), x % 3])


@pytest.mark.parametrize("target", NAMED_TARGETS.values(), ids=NAMED_TARGETS)
@every_dtype
def test_every_op_is_lowered_and_calls_no_library(dtype, target):
    rows = rows_for(dtype, exact_only=kind_of(dtype) == "f" and dtype.itemsize == 2)
    text, dtypes = loop_ir(applying(rows), [BOOL, dtype, dtype], target, 4)
    assert dtypes == [BOOL if row.is_predicate else dtype for row in rows]
    assert undefined_symbols(text, target) == []


@pytest.mark.parametrize("dtype", [np.int64, np.uint64])
def test_wide_division_is_exact_on_both_sides_of_what_a_float_holds(dtype):
    sizes = [n + step for n in (1, 4, 2**26, 2**50, 2**51, 2**52, 2**53) for step in (-2, -1, 0, 1)]
    numbers = np.array(sizes + [-n for n in sizes]).astype(dtype)
    x, y = (grid.ravel().repeat(32) for grid in np.meshgrid(numbers, numbers))
    check(lambda x, y: (x // y, x % y, np.fmod(x, y)), x, y)

import numpy as np
import pytest

from fusile.backends.cpu import casts
from fusile.backends.cpu.casts import cast
from fusile.dialects.types import BFLOAT16, ELEMENT_NAMES, FLOAT16, HALVES, kind_of
from fusile.passes.target import NAMED_TARGETS
from tests.backends.cpu.accuracy import assert_same, samples
from tests.backends.cpu.harness import RUNNABLE, Loop, loop_ir, undefined_symbols

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")
every_source = pytest.mark.parametrize("source", ELEMENT_NAMES, ids=str)


def to_every_dtype(x):
    return [cast(x, dtype) for dtype in ELEMENT_NAMES]


def near_ties(dtype):
    """Each midpoint of two neighbouring 16-bit floats, and the values next to it, where rounding twice goes wrong."""
    grids = [np.arange(2**15, dtype=np.uint16).view(half).astype(np.float64) for half in (FLOAT16, BFLOAT16)]
    ties = np.concatenate([*((grid[1:] + grid[:-1]) / 2 for grid in grids), [65520, 2.0**128 - 2.0**119]])
    ties = np.concatenate([ties, -ties])
    if dtype.kind == "f":
        ties = ties.astype(dtype)
        return np.concatenate([ties, np.nextafter(ties, np.inf), np.nextafter(ties, -np.inf)])
    ties = ties[(ties > np.iinfo(dtype).min) & (ties < np.iinfo(dtype).max)].astype(dtype)
    return np.concatenate([ties, ties + 1, ties - 1])


def values(dtype):
    if dtype in HALVES:
        return np.arange(2**16, dtype=np.uint16).view(dtype)
    parts = list(samples(dtype, 4000, np.random.default_rng(0)))
    if dtype.kind == "f":
        edges = np.array([sign * 2.0**bits for sign in (1, -1) for bits in (7, 8, 15, 16, 31, 32, 63, 64)], dtype)
        parts += [edges, edges + 0.5, edges - 0.5, np.nextafter(edges, 0), np.nextafter(edges, 2 * edges)]
    return np.concatenate(parts + [near_ties(dtype)] if dtype.kind != "b" else parts)


def by_the_rule(x, dtype):
    """The documented cast of floats to integers, with no conversion that is out of range."""
    x = np.trunc(x.astype(np.float64))
    if dtype == np.uint64:
        upper = x >= 2.0**63
        return by_the_rule(np.where(upper, x - 2.0**63, x), np.dtype(np.int64)).view(dtype) ^ (upper * np.uint64(2**63))
    limit = 2.0**31 if np.can_cast(dtype, np.int32) else 2.0**63
    return np.where(abs(x) < limit, x, -limit).astype(np.int64).astype(dtype)


@pytest.mark.parametrize("target", RUNNABLE, ids=lambda target: target.name)
@every_source
def test_casts_match_numpy(source, target):
    x = values(source)
    loops = [Loop(to_every_dtype, [source], target, lanes) for lanes in (1, target.vector_bytes // 2)]
    for dtype, *results in zip(ELEMENT_NAMES, *(loop(x) for loop in loops)):
        expected = x.astype(dtype)
        if kind_of(source) == "f" and dtype.kind in "iu":
            wide = x.astype(np.float64)
            fits = (wide > np.iinfo(dtype).min) & (wide < np.iinfo(dtype).max)
            expected = np.where(fits, expected, by_the_rule(x, dtype))
        for actual in results:
            assert_same(actual, expected, f"cast to {dtype}", [x])


@pytest.mark.skipif(np.finfo(np.longdouble).nmant < 63, reason="the reference needs a long double that holds an int64")
@pytest.mark.parametrize("rounds_once", [False, True])
@pytest.mark.parametrize("source", ["int32", "uint32", "int64", "uint64", "float64"])
def test_both_roundings_to_bfloat16(source, rounds_once, monkeypatch):
    monkeypatch.setattr(casts, "BFLOAT16_ROUNDS_ONCE", rounds_once)
    x = values(np.dtype(source))
    wide = x.astype(np.longdouble)
    last_place = np.maximum(np.frexp(wide)[1] - 8, -133)
    expected = (np.ldexp(np.rint(np.ldexp(wide, -last_place)), last_place) if rounds_once else x).astype(np.float32)
    [actual] = Loop(lambda value: cast(value, BFLOAT16), [source], RUNNABLE[-1])(x)
    assert_same(actual, expected.astype(BFLOAT16), "cast to bfloat16", [x])


@every_source
def test_a_constant_casts_like_any_value(source):
    x = samples(source, 8, np.random.default_rng(0))[0][::5]

    def function(value):
        return [result for number in x for result in to_every_dtype(value.emit.constant(number, source))]

    folded = Loop(function, [source], RUNNABLE[-1], 1)(x[:1])
    for position, expected in enumerate(Loop(to_every_dtype, [source], RUNNABLE[-1])(x)):
        assert_same(np.concatenate(folded[position :: len(ELEMENT_NAMES)]), expected, f"cast to {expected.dtype}", [x])


@pytest.mark.parametrize("target", NAMED_TARGETS.values(), ids=NAMED_TARGETS)
@every_source
def test_casts_call_no_library(source, target):
    for lanes in (1, 2, 8):
        assert undefined_symbols(loop_ir(to_every_dtype, [source], target, lanes)[0], target) == []

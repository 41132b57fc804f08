"""The math functions: their errors, their exact cases and their ranges."""

import functools

import mpmath
import numpy as np
import pytest

from fusile.backends.cpu.elementwise import apply
from fusile.dialects.elementwise import ELEMENTWISE
from fusile.dialects.types import BFLOAT16, FLOAT16, FLOAT32, FLOAT64
from scripts import measure_ulp
from tests.backends.cpu import accuracy
from tests.backends.cpu.accuracy import BOUNDS, assert_same
from tests.backends.cpu.harness import RUNNABLE, Loop

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")
every_function = pytest.mark.parametrize("name", sorted(BOUNDS))
every_dtype = pytest.mark.parametrize("dtype", [FLOAT32, FLOAT64], ids=str)
every_target = pytest.mark.parametrize("target", RUNNABLE, ids=lambda target: target.name)

RANGES = {
    **dict.fromkeys(["sin", "cos", "tanh", "erf"], (-1, 1)),
    **dict.fromkeys(["arcsin", "arctan"], (-np.pi / 2, np.pi / 2)),
    **dict.fromkeys(["exp", "exp2", "arccosh", "hypot"], (0, np.inf)),
    "arccos": (0, np.pi),
    "arctan2": (-np.pi, np.pi),
    "cosh": (1, np.inf),
    "erfc": (0, 2),
    "expm1": (-1, np.inf),
}


@functools.cache
def compiled(name, dtype, target, lanes=None):
    loop = Loop(functools.partial(apply, name), [dtype] * ELEMENTWISE[name].arity, target, lanes)
    return lambda *arrays: loop(*np.broadcast_arrays(*arrays))[0]


def arguments(name, dtype, count):
    return accuracy.arguments(name, dtype, count, np.random.default_rng(1))


@every_dtype
@every_function
def test_error_is_within_bound_and_result_within_range(name, dtype):
    if dtype == FLOAT64 and np.finfo(np.longdouble).nmant < 63:
        pytest.skip("the reference needs a long double that is wider than float64")
    is_slow = dtype == FLOAT64 and "erf" in name
    arrays = arguments(name, dtype, 4000 if is_slow else 40_000)
    if not is_slow:
        arrays = list(map(np.append, arrays, accuracy.whole_range(name, dtype, 1, np.random.default_rng(2))))
    exact = accuracy.reference(name, *arrays)
    low, high = np.array(RANGES.get(name, (-np.inf, np.inf)), dtype)
    for target in RUNNABLE:
        actual = compiled(name, dtype, target)(*arrays)
        errors = accuracy.ulp_errors(name, arrays, actual, exact)
        assert errors.max() <= BOUNDS[name], (target.name, [array[errors.argmax()] for array in arrays])
        assert not np.any((actual < low) | (actual > high))


@pytest.mark.slow
def test_the_sweep_finds_every_function_within_its_bound():
    """That is, the formulas, half floats and complex numbers too."""
    assert measure_ulp.main(["--count", "20000"]) == 0


@every_dtype
@every_function
def test_result_depends_on_neither_width_nor_neighbours(name, dtype):
    arrays, widest = arguments(name, dtype, 4000), RUNNABLE[-1]
    expected = compiled(name, dtype, widest, 1)(*arrays)
    order = np.random.default_rng(0).permutation(len(expected))
    shuffled = [array[order] for array in arrays]
    for target in RUNNABLE:
        if target.has_fma == widest.has_fma:
            assert_same(compiled(name, dtype, target)(*shuffled), expected[order], name, shuffled)


@pytest.mark.parametrize("lanes", [2, 128])
@pytest.mark.parametrize("name", ["sin", "log"])
def test_rare_paths_at_extreme_widths(name, lanes):
    [x], target = arguments(name, FLOAT64, 4000), RUNNABLE[0]
    assert_same(compiled(name, FLOAT64, target, lanes)(x), compiled(name, FLOAT64, target)(x), name, [x])


@every_dtype
@every_function
def test_limits_and_zeros_are_exact(name, dtype):
    """Where an argument is zero or infinite, the result is a constant such as 1 or pi/2, or the other argument."""
    values = accuracy.special_floats(dtype)
    arrays = [grid.ravel() for grid in np.meshgrid(*[values] * ELEMENTWISE[name].arity)]
    chosen = np.any([np.isinf(array) | ((array == 0) & (not name.startswith("logadd"))) for array in arrays], axis=0)
    arrays = [array[chosen] for array in arrays]
    expected = accuracy.reference(name, *arrays).astype(dtype)
    for target in RUNNABLE:
        assert_same(compiled(name, dtype, target)(*arrays), expected, name, arrays)


@every_target
@every_dtype
def test_exact_cases(dtype, target):
    def check(name, *arrays, gives):
        np.testing.assert_array_equal(compiled(name, dtype, target)(*arrays), np.asarray(gives, dtype), name)

    info = np.finfo(dtype)
    k = np.arange(info.minexp - info.nmant, info.maxexp)
    check("exp2", k, gives=np.ldexp(1.0, k))
    check("power", 2, k, gives=np.ldexp(1.0, k))
    check("log2", np.ldexp(1.0, k), gives=k)
    k = range(int(np.log10(info.tiny)), int(np.log10(info.max)) + 1)
    check("log10", [float(f"1e{n}") for n in k], gives=k)

    cases = [(b, n, b**n) for b in range(-300, 300) for n in range(54) if abs(b**n) <= 2 ** (info.nmant + 1)]
    bases, exponents, powers = np.array(cases).T
    check("power", bases, exponents, gives=powers)
    roots = np.arange(1, int(2 ** (info.nmant / 3)))
    check("cbrt", -(roots**3), gives=-roots)
    check("power", roots**2, 0.5, gives=roots)
    x = accuracy.random_floats(dtype, 4000, np.random.default_rng(0))
    check("power", x, 1, gives=x)

    check("hypot", [3, 5, 8], [4, 12, 15], gives=[5, 13, 17])
    for name in ("log", "arccos", "arccosh"):
        check(name, [1], gives=[0])
    check("log", [np.e], gives=[1])
    check("sin", [np.pi / 2], gives=[1])
    check("cos", [np.pi], gives=[-1])
    check("arcsin", [1], gives=[np.pi / 2])
    check("arccos", [-1], gives=[np.pi])
    check("arctan", [1], gives=[np.pi / 4])


@every_target
def test_angles_closest_to_a_right_angle(target):
    for dtype, x in [(FLOAT64, 6381956970095103 * 2.0**797), (FLOAT32, 16367173 * 2.0**72)]:
        with mpmath.workprec(1200):
            expected = dtype.type(float(mpmath.cos(x)))
        assert abs(expected) < 1e-8
        np.testing.assert_array_max_ulp(compiled("cos", dtype, target)([x])[0], expected, 1)


@every_dtype
def test_power_of_a_constant_base_is_the_same(dtype):
    bases, target = [2, 10, 0.9, 1, 0, -3, np.finfo(dtype).smallest_subnormal], RUNNABLE[-1]
    y = np.concatenate(accuracy.samples(dtype, 4000, np.random.default_rng(0)))
    loop = Loop(lambda value: [apply("power", value.emit.constant(b, dtype), value) for b in bases], [dtype], target, 4)
    for base, actual in zip(bases, loop(y)):
        assert_same(actual, compiled("power", dtype, target)(base, y), f"power of {base}", [y])


@pytest.mark.parametrize("dtype", [FLOAT16, BFLOAT16], ids=str)
@every_function
def test_half_floats_compute_in_float32_and_round_once(name, dtype):
    target, x = RUNNABLE[-1], np.arange(2**16, dtype=np.uint16).view(dtype)
    arrays = [x, np.random.default_rng(0).permutation(x)][: ELEMENTWISE[name].arity]
    expected = compiled(name, FLOAT32, target)(*arrays).astype(dtype)
    assert_same(compiled(name, dtype, target)(*arrays), expected, name, arrays)

"""The spelling of each op: NumPy's answer on the interpreter, and the right instructions once compiled."""

import itertools
import re

import numpy as np
import pytest

from fusile.backends.triton.elementwise import Term, apply, bitcast, cast, filled, reduce, scan, triton_type
from fusile.dialects.elementwise import ELEMENTWISE, REDUCIBLE
from fusile.dialects.types import BFLOAT16, BFLOAT16_ROUNDS_ONCE, BOOL, FLOAT16, FLOAT32, FLOAT64, INT32, INT64, kind_of
from tests.backends.triton.one_kernel import OneKernel
from tests.oracle import DTYPES, FLOATS, edge_values, sample

pytest.importorskip("triton")
pytestmark = pytest.mark.filterwarnings("error")

TARGETS = ["cuda:sm_90", "rocm:gfx942"]
INEXACT = {name for name, row in ELEMENTWISE.items() if row.cost >= 20} - {"floor_divide", "remainder", "fmod"}
every_dtype = pytest.mark.parametrize("dtype", DTYPES, ids=str)


class Cases:
    """A kernel that loads the blocks `x`, `y` and so on, and stores some expressions of them."""

    def __init__(self, **blocks):
        self.lines, self.inputs, self.cases = [], {}, []
        for name, block in blocks.items():
            self.inputs[f"in_{name}"] = np.ascontiguousarray(block).reshape(block.shape)
            self.lines.append(f"{name} = tl.load(in_{name} + {offsets(block.shape)}){' != 0' * (block.dtype == BOOL)}")

    def expect(self, text, expected, is_exact=True):
        expected, number = np.asarray(expected), len(self.cases)
        self.cases.append((text, expected, is_exact))
        self.lines += [
            f"v{number} = {text}",
            f"tl.static_assert(v{number}.dtype == {triton_type(expected.dtype)})",
            f"tl.store(out{number} + {offsets(expected.shape)}, v{number})",
        ]

    def kernel(self):
        outputs = {f"out{number}": np.ones_like(case[1], order="C") for number, case in enumerate(self.cases)}
        return OneKernel("\n".join(self.lines), **self.inputs, **outputs)

    def check(self, is_old=None):
        kernel = self.kernel()
        if is_old is not None:
            kernel.source, count = re.subn("IS_OLD_TRITON = .*", f"IS_OLD_TRITON = {is_old}", kernel.source)
            assert count == 1
        kernel.run()
        for number, (text, expected, is_exact) in enumerate(self.cases):
            assert_same(kernel.arrays[f"out{number}"], expected, is_exact, text)


def offsets(shape):
    if len(shape) == 2:
        return f"(tl.arange(0, {shape[0]})[:, None] * {shape[1]} + tl.arange(0, {shape[1]})[None, :])"
    return f"tl.arange(0, {shape[0]})" if shape else "0"


@np.errstate(all="ignore")
def assert_same(actual, expected, is_exact, text):
    if kind_of(expected.dtype) != "f":
        return np.testing.assert_array_equal(actual, expected, text)
    got, wanted = (array.astype(FLOAT64) for array in (actual, expected))
    np.testing.assert_array_equal(np.isnan(got), np.isnan(wanted), text)
    np.testing.assert_array_equal(np.signbit(got) | np.isnan(got), np.signbit(wanted) | np.isnan(wanted), text)
    places = [array.view(f"i{array.itemsize}")[~np.isnan(wanted)].astype(INT64) for array in (actual, expected)]
    assert np.abs(places[0] - places[1]).max(initial=0) <= (0 if is_exact else 1 if actual.itemsize == 2 else 4), text


def padded(values):
    return np.resize(values, 1 << (len(values) - 1).bit_length())


@np.errstate(all="ignore")
def evaluate(name, *arrays):
    """NumPy, with the rules of docs/math.md where its answer depends on the machine."""
    arrays = np.broadcast_arrays(*arrays)
    # Two copies of each, since NumPy takes a square root for a power whose one exponent is 0.5.
    result = ELEMENTWISE[name].evaluate(*(np.stack([array, array]) for array in arrays))[0]
    if name in ("maximum", "minimum", "fmax", "fmin"):
        return np.where(arrays[0] == arrays[1], arrays[0], result)
    return result


def rows_for(dtype, arity):
    return [row.name for row in ELEMENTWISE.values() if kind_of(dtype) in row.kinds and row.arity == arity]


def is_exact(name, dtype):
    return name not in INEXACT or kind_of(dtype) != "f"


def constant(value):
    return Term("", value.dtype, value)


def op_cases(dtype, names=ELEMENTWISE):
    values = padded(edge_values(dtype))
    flags = np.resize([True, False, False], len(values))
    cases = Cases(x=values, y=values, c=flags)
    operands = {
        1: [(Term("x", dtype), values)],
        2: [(Term("x[:, None]", dtype), values[:, None]), (Term("y[None, :]", dtype), values[None, :])],
    }
    operands[3] = [(Term("c[:, None]", BOOL), flags[:, None]), *operands[2]]
    for arity, pairs in operands.items():
        terms, arrays = zip(*pairs)
        for name in rows_for(dtype, arity):
            if name in names:
                cases.expect(apply(name, *terms), evaluate(name, *arrays), is_exact(name, dtype))
    return cases


def constant_cases(dtype, constants):
    values = padded(edge_values(dtype))
    flags = np.resize([True, False, False], len(values))
    cases = Cases(x=values, s=values[1:2].reshape(()), c=flags)
    block, scalar = (Term("x", dtype), values), (Term("s", dtype), values[1])
    for value in constants:
        known = constant(value), value
        for name in rows_for(dtype, 1):
            cases.expect(apply(name, known[0]), evaluate(name, value), is_exact(name, dtype))
        for pair in (block, known), (known, block), (scalar, known), (known, known):
            terms, arrays = zip(*pair)
            for name in rows_for(dtype, 2):
                cases.expect(apply(name, *terms), evaluate(name, *arrays), is_exact(name, dtype))
            cases.expect(apply("where", Term("c", BOOL), *terms), np.where(flags, *arrays))
            cases.expect(apply("where", constant(np.False_), *terms), np.where(False, *arrays))
    return cases


@np.errstate(all="ignore")
def converted(values, dtype):
    """`astype`, with the rule of docs/math.md for floats that fit no integer."""
    if kind_of(values.dtype) != "f" or kind_of(dtype) in "bf":
        return values.astype(FLOAT32 if values.dtype in (FLOAT16, BFLOAT16) else values.dtype).astype(dtype)
    limit = 2**31 if np.can_cast(dtype, INT32) else 2**63

    def whole(value):
        if dtype == np.uint64 and value >= limit:
            return int(value) if value < 2**64 else 0
        return int(value) if abs(value) < limit else -limit

    return np.array([whole(value) % 2**64 for value in values.astype(FLOAT64).tolist()], np.uint64).astype(dtype)


@np.errstate(all="ignore")
def cast_cases(dtype):
    """Beside the edges are the limits of the integers, and numbers just off a tie between two halves."""
    wholes = [sign * (2**top + 2 ** (top - 8) + off) for top in (30, 62) for off in (-1, 0, 1) for sign in (1, -1)]
    reals = [1 + 2.0**-last + off for last in (8, 11) for off in (-(2.0**-40), 0, 2.0**-40)]
    reals += [sign * (2.0**top + off) for top in (8, 31, 32, 63, 64) for off in (-0.5, 0) for sign in (1, -1)]
    reals += [2.0**-25 + 2.0**-70, 2.0**-134 + 2.0**-170, 1.5 * 2.0**63]
    values = padded(np.append(edge_values(dtype), np.array(reals if dtype in FLOATS else wholes).astype(dtype)))
    cases = Cases(x=values)
    for target in DTYPES:
        cases.expect(cast(Term("x", dtype), target), converted(values, target))
        cases.expect(cast(constant(values[1]), target), converted(values, target)[1])
        if target.itemsize == dtype.itemsize and BOOL not in (dtype, target):
            cases.expect(bitcast(Term("x", dtype), target), values.view(target))
    return cases


@np.errstate(all="ignore")
def combining_cases(dtype, axes=(0, 1)):
    """Floats are powers of two, so that their sums and products are exact in any order."""
    x = np.resize(edge_values(dtype), (8, 8))
    if dtype in FLOATS:
        x = (2.0 ** (sample((8, 8), INT32) % 3) * np.sign(sample((8, 8), INT32, 1) + 0.5)).astype(dtype)
        x[0], x[1, 3], x[2, 5], x[3, 5], x[7, 0] = -0.0, np.nan, np.inf, -np.inf, np.nan
    cases = Cases(x=x)
    for name, axis in itertools.product(REDUCIBLE, axes):
        if name in rows_for(dtype, 2):
            wide = x.astype(FLOAT64 if dtype in FLOATS else dtype)
            expected = getattr(np, name).accumulate(wide, axis, wide.dtype).astype(dtype)
            cases.expect(scan(name, Term("x", dtype), axis), expected)
            cases.expect(reduce(name, Term("x", dtype), axis), expected.take(-1, axis))
    return cases


def filled_cases(dtype):
    values, cases = edge_values(dtype), Cases()
    if dtype in FLOATS:
        values = np.concatenate([values, np.array([0.1, 1 / 3, 1e-7, -np.nan]).astype(dtype)])
    for value, (shape, text) in zip(values, itertools.cycle([((), "[]"), ((2, 4), "[2, 4]")])):
        bits = dtype if dtype == BOOL else np.dtype(f"u{dtype.itemsize}")
        tensor = filled(value, text)
        cases.expect(tensor, np.full(shape, value))
        cases.expect(bitcast(Term(tensor, dtype), bits), np.full(shape, value).view(bits))
    return cases


@every_dtype
def test_ops_give_what_numpy_gives(dtype):
    op_cases(dtype).check()


@pytest.mark.parametrize("is_old", [False, True])
def test_the_detours_for_an_old_triton_give_the_same(is_old):
    op_cases(FLOAT32, ["sqrt"]).check(is_old)
    cast_cases(FLOAT32).check(is_old)


@every_dtype
def test_operands_may_be_constants(dtype):
    values = edge_values(dtype)
    constant_cases(dtype, values[[1, 2, -1]] if dtype in FLOATS else values[[0, len(values) // 4, -1]]).check()


@pytest.mark.slow
@every_dtype
def test_operands_may_be_any_constant(dtype):
    constant_cases(dtype, edge_values(dtype)).check()


@every_dtype
def test_casts_round_once_and_define_every_float(dtype):
    cast_cases(dtype).check()


def test_a_cast_to_bfloat16_rounds_as_ml_dtypes_does():
    assert ("to_half" in cast(Term("x", INT64), BFLOAT16)) == BFLOAT16_ROUNDS_ONCE


@every_dtype
def test_reductions_and_scans_keep_their_dtype_nan_and_zeros(dtype):
    combining_cases(dtype).check()


@every_dtype
def test_constants_are_exact(dtype):
    filled_cases(dtype).check()


@pytest.mark.parametrize("dtype", [FLOAT32, FLOAT64], ids=str)
def test_cube_roots_of_cubes_are_exact(dtype):
    roots = np.arange(-128, 128) * 2.0 ** np.resize([0, -49, 35], 256)
    cases = Cases(x=(roots**3).astype(dtype))
    cases.expect(apply("cbrt", Term("x", dtype)), roots.astype(dtype))
    cases.check()


@pytest.mark.parametrize(
    "name, value, text",
    [
        ("multiply", np.float32(0.1), "v1 * 0.1"),
        ("multiply", np.float64(0.1), "v1 * 0.1"),
        ("less", np.float64(0.5), "v1 < 0.5"),
        ("less", np.float64(0.1), "v1 < tl.full([], 0.1, tl.float64)"),
        ("maximum", np.float32(0), "maximum(v1, 0.0)"),
        ("maximum", np.int8(0), "tl.maximum(v1, tl.full([], 0, tl.int8))"),
        ("divide", np.float32(3), "tl.div_rn(v1, 3.0)"),
        ("floor_divide", np.uint8(3), "v1 // 3"),
        ("left_shift", np.int64(3), "v1 << 3"),
    ],
)
def test_a_constant_is_bare_where_that_is_exact(name, value, text):
    assert apply(name, Term("v1", value.dtype), constant(value)) == text


def test_ptx_rounds_as_ieee_does_and_keeps_subnormals():
    exact = set(ELEMENTWISE) - INEXACT - {"floor_divide", "remainder", "fmod"}
    ptx = op_cases(FLOAT32, exact).kernel().compile("cuda:sm_90")["ptx"]
    assert set(re.findall(r"\b(?:div|sqrt|rcp)\.\S*f32", ptx)) == {"div.rn.f32", "sqrt.rn.f32"}
    assert ".ftz" not in ptx and "fma." not in ptx


def test_amdgcn_rounds_as_ieee_does_and_keeps_subnormals():
    texts = op_cases(FLOAT32, ("divide", "sqrt")).kernel().compile("rocm:gfx942")
    assert "v_div_fixup_f32" in texts["amdgcn"] and ".amdhsa_float_denorm_mode_32 3" in texts["amdgcn"]
    # A correct root scales tiny numbers, and then mends the hardware's estimate by its residual.
    assert re.search(r"v_cmp_\w+_f32.*v_(sqrt|rsq)_f32.*v_fma_f32", texts["amdgcn"], re.DOTALL)
    assert not re.search(r"fpmath|\b(afn|arcp|fast|contract)\b", texts["llvm-ir"])


def test_a_product_that_becomes_a_float16_keeps_the_sign_of_its_zero():
    x = np.array([-0.0, 0.0], FLOAT32)
    cases = Cases(x=x)
    cases.expect(cast(Term("x * 3.0", FLOAT32), FLOAT16), x.astype(FLOAT16))
    cases.check()
    amdgcn = cases.kernel().compile("rocm:gfx942")["amdgcn"]
    adds_zero = re.search(r"v_fma_mix.*, 0$", amdgcn, re.MULTILINE)
    assert not adds_zero or "0x8000" in amdgcn.split("s_endpgm")[0].split()


def test_a_sum_of_products_does_not_become_a_dot():
    x = sample((16, 16), FLOAT32)
    cases = Cases(x=x)
    products = Term("x[:, :, None] * x[None, :, :]", FLOAT32)
    cases.expect(reduce("add", products, 1), (x[:, :, None] * x).sum(1))
    cases.check()
    texts = cases.kernel().compile("cuda:sm_90")
    assert "tt.dot" not in texts["ttir"] and "fma." not in texts["ptx"]


@pytest.mark.parametrize("target", TARGETS)
def test_the_front_end_of_each_vendor_takes_every_op(target):
    for dtype in FLOAT32, np.dtype(np.int8):
        op_cases(dtype).kernel().check_source(target)


@pytest.mark.slow
@pytest.mark.parametrize("target", TARGETS)
@every_dtype
def test_everything_compiles(dtype, target):
    for make in op_cases, cast_cases, combining_cases, filled_cases:
        texts = make(dtype).kernel().compile(target)
        assert not re.search(r"store .* (poison|undef),|unreachable", texts["llvm-ir"])
    constant_cases(dtype, edge_values(dtype)[[1, -1]]).kernel().check_source(target)

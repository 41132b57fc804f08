import numpy as np
import pytest

import fusile as fs

SYMBOLIC = [
    "s[::-1]",
    "np.concatenate([s[:1] * s[1], s[[2]]]) + 1",
    "np.where(s == -1, 1, s) // 2",
    "np.minimum(s, 4) % 3 - np.maximum(s, 2**62) // 2**62",
    "np.stack([s.prod(), s.sum(), s.max()])",
    "np.abs(-s).astype(np.int32)",
    "np.sqrt(s[2:] + 1.0).astype(int) * s[0]",
    "s.astype(np.float32)[::-1] - 9",
    "(s.astype(float) + s[0]).astype(int)",
]
SPECIALISED = ["(s * 0.5).astype(int)", "(s * 100).astype(np.int8)", "s * 2**62", "s // (s - 5)", "np.cumsum(s)"]
SPECIALISED += ["s + 0.5", "(s * 1000 + 1).astype(np.float16).astype(int)", "s.astype(np.float32) + 2**24"]


def function_of(formula):
    compute = eval(f"lambda s: {formula}")
    return lambda x: compute(np.array(x.shape)).tolist()


@pytest.mark.parametrize("formula", SYMBOLIC)
def test_numbers_from_sizes_stay_symbolic(formula):
    function = function_of(formula)
    program = fs.jit(function).compile(fs.Spec(("B", "T", 3), "float32"))
    for shape in [(2, 7, 3), (9, 1, 3)]:
        assert program(x := np.zeros(shape, np.float32)) == function(x)


@pytest.mark.filterwarnings("ignore:divide by zero")
@pytest.mark.parametrize("formula", SPECIALISED)
def test_what_is_no_size_expression_is_specialised(formula):
    function = function_of(formula)
    jitted = fs.jit(function, dynamic={"x": {0: "B", 1: "T"}})
    for shape in [(1, 1), (7, 6), (2, 5)]:
        assert jitted(x := np.zeros(shape)) == function(x)


def test_a_fixed_size_among_symbols_folds():
    program = fs.jit(lambda x: x / np.sqrt(np.array(x.shape)[-1:])).compile(fs.Spec(("B", "T", 3), "float64"))
    assert "sqrt" not in program.stages["optimized"]
    np.testing.assert_allclose(program(np.ones((2, 1, 3))), np.full((2, 1, 3), 3**-0.5))


def test_a_number_computed_from_a_size_wraps_once_the_size_has_grown():
    def scaled(x):
        return (np.array(x.shape) * 2**44).item()

    jitted = fs.jit(scaled, dynamic={"x": {0: "N"}})
    for length in (3, 2**19 + 1):
        assert jitted(np.zeros(length, bool)) == scaled(np.zeros(length, bool))

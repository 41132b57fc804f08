import functools
import re

import ml_dtypes
import numpy as np
import pytest

import fusile as fs
from fusile import nn

FORMULAS = {
    nn.Add: np.add,
    nn.Subtract: np.subtract,
    nn.Multiply: np.multiply,
    nn.Average: lambda a, b: (a + b) / 2,
    nn.Maximum: np.maximum,
    nn.Minimum: np.minimum,
}
elementwise = pytest.mark.parametrize("kind", FORMULAS)
both_ways = pytest.mark.parametrize("wrap", [lambda f: f, fs.jit], ids=["plain", "compiled"])


def draw(*shapes):
    rng = np.random.default_rng(0)
    return [rng.normal(size=shape).astype(np.float32) for shape in shapes]


def gradients(layer, *inputs):
    inputs = [np.array(x, float) for x in inputs]
    return [gradient.tolist() for gradient in fs.grad(lambda inputs: layer(inputs).sum())(inputs)]


def test_missing_axes_go_after_the_batch_axis(target):
    a, b, c = draw((2, 4), (2, 3, 4), (2, 3, 1))
    layers = [kind() for kind in FORMULAS]

    def run(a, b, c):
        return [(layer([a, b]), layer((c, a))) for layer in layers]

    expected = [(formula(a[:, None], b), formula(c, a[:, None])) for formula in FORMULAS.values()]
    for results in (run(a, b, c), fs.jit(run)(a, b, c)):
        for got, want in zip(fs.tree.leaves(results), fs.tree.leaves(expected), strict=True):
            np.testing.assert_array_equal(got, want, strict=True)


@elementwise
@both_ways
def test_shapes_that_do_not_merge(kind, wrap):
    for shapes, message in [
        ([(2, 3), (1, 3)], r"\(2, 3\) and \(1, 3\): axis 0 is 2 and 1. The batch axis never"),
        ([(2, 3), (2, 3, 4)], r"\(2, 3\) and \(2, 3, 4\): axis 2 is 3 and 4"),
        ([(2,), ()], "with a batch axis"),
    ]:
        with pytest.raises(fs.Error, match=f"{kind.__name__} .*{message}"):
            wrap(kind())(draw(*shapes))


def test_the_number_of_inputs():
    a, b, c = draw((2, 3), (2, 1), (2,))
    for kind in {*FORMULAS, nn.Concatenate} - {nn.Subtract}:
        np.testing.assert_array_equal(kind()([a]), a, strict=True)
        np.testing.assert_array_equal(kind()(a), a, strict=True)
        with pytest.raises(ValueError, match="one or more inputs"):
            kind()([])
    np.testing.assert_allclose(nn.Average()([a, b, c]), (a + b + c[:, None]) / 3)
    for inputs in ([a], [a, a, a]):
        with pytest.raises(ValueError, match=f"exactly 2 inputs, but was given {len(inputs)}"):
            nn.Subtract()(inputs)
    with pytest.raises(fs.Error, match="input 1 is a list"):
        nn.Add()([a, [1, 2]])
    with pytest.raises(fs.Error, match=r"\(2, 3\) and \(2, 4\): axis 1"):
        nn.Add()(draw((2, 1), (2, 3), (2, 4)))


def test_the_first_of_a_tie_takes_the_gradient_and_a_nan_wins():
    a, b, c = [1, 0, 0, np.nan, 5], [1, 2, np.nan, np.nan, 5], [1, 2, 9, 9, 6]
    expected = [[1, 0, 0, 1, 0], [0, 1, 1, 0, 0], [0, 0, 0, 0, 1]]
    inputs = np.array([a, b, c])
    assert gradients(nn.Maximum(), *inputs) == gradients(nn.Minimum(), *-inputs) == expected
    for wrap in (lambda f: f, fs.jit):
        np.testing.assert_array_equal(wrap(nn.Maximum())(list(inputs)), [1, 2, np.nan, np.nan, 6])
        np.testing.assert_array_equal(wrap(nn.Minimum())(list(inputs)), [1, 0, np.nan, np.nan, 5])


def test_zeros_are_safe_in_a_product():
    assert gradients(nn.Multiply(), [0, 0, 2], [3, 0, 3], [4, 4, 4]) == [[12, 0, 12], [0, 0, 8], [0, 0, 6]]


def test_a_broadcast_input_sums_its_gradient():
    assert gradients(nn.Subtract(), np.ones((2, 3, 1)), np.ones((2, 1)))[1] == [[-3], [-3]]


@both_ways
@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16, np.int8])
def test_an_average_does_not_overflow(wrap, dtype):
    x = np.full((2, 1), 127 if dtype is np.int8 else 60000, dtype)
    np.testing.assert_array_equal(wrap(nn.Average())([x, x]), x.astype("f" if dtype is np.int8 else dtype), strict=True)


@both_ways
def test_concatenate(wrap):
    a, b, c = draw((2, 3), (1, 3), (2, 1))
    np.testing.assert_array_equal(wrap(nn.Concatenate(0))([a, b]), np.vstack([a, b]))
    np.testing.assert_array_equal(wrap(nn.Concatenate())([a, c, a]), np.hstack([a, c, a]))
    for axis, inputs, message in [
        (-1, [a, b], r"\(2, 3\) and \(1, 3\): axis 0 is 2 and 1"),
        (0, [a, c], "axis 1 is 3 and 1"),
        (0, [a, a[:, None]], r"\(2, 3\) and \(2, 1, 3\): axis 2 is in only one"),
        (2, [a, a], "joins along axis 2"),
        (-3, [a, a], "joins along axis -3"),
    ]:
        with pytest.raises(fs.Error, match=message):
            wrap(nn.Concatenate(axis))(inputs)
    with pytest.raises(TypeError, match="`axis` must be an integer"):
        nn.Concatenate(1.0)


def test_a_layer_is_its_formula():
    def text(function):
        specs = [fs.Spec(("B", 4), "float32")] * 3
        return re.sub(r" loc\(.*|#loc.*", "", fs.jit(function).compile(specs).stages["optimized"]).strip()

    assert text(lambda xs: nn.Maximum()(xs)) == text(lambda xs: functools.reduce(np.maximum, xs))
    assert text(lambda xs: nn.Average()(xs)) == text(lambda xs: (xs[0] + xs[1] + xs[2]) / 3)


@pytest.mark.parametrize("kind", [*FORMULAS, nn.Concatenate])
def test_a_second_argument_is_not_taken_for_the_key(kind):
    x = np.ones((2, 3))
    with pytest.raises(fs.Error, match=re.escape("layer([a, b])")):
        kind()(x, x)

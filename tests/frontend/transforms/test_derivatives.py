"""`grad` and its kin, as a user sees them. tests/passes/test_differentiate.py has the rule of each op."""

import contextlib
import dataclasses
import pickle
import re

import numpy as np
import pytest
import scipy.special

import fusile as fs
from tests.oracle import bfloat16, define, sample

inf, nan = np.inf, np.nan
X = np.array([0.5, -1.5, 2.0])


def close(actual, expected, tolerance=1e-12):
    for found, wanted in zip(fs.tree.leaves(actual), fs.tree.leaves(expected), strict=True):
        assert np.shape(found) == np.shape(wanted)
        np.testing.assert_allclose(np.float64(found), np.float64(wanted), tolerance, tolerance, equal_nan=False)


def both_modes(function):
    return lambda *x: (fs.jacrev(function)(*x), fs.jacfwd(function)(*x))


CONVENTIONS = [
    ("abs(x)", [0, -0.0, -2, 3], [0, 0, -1, 1]),
    ("np.floor(x) + np.ceil(x) + np.round(x) + np.trunc(x) + np.sign(x) + x // 2", [0, 0.5, 1, -2], [0] * 4),
    ("x**2 + x**3 + x**7 + x**0 + x**1", [0, -1, -2], [1, 9, 457]),
    ("x**-1 + x**-6", [-1], [5]),
    ("x**1.5 + x**2.3", [0], [0]),
    ("x**0.5 + x[0]**0.5", [0], [inf]),
    ("0.0**x", [0, 1, 2.5], [0, 0, 0]),
    ("np.maximum(x, 0)", [0, -1, nan], [1, 0, 1]),
    ("np.maximum(0, x)", [0, 1, nan], [0, 1, 1]),
    ("np.minimum(x, nan) + np.fmin(nan, x) * 2", [1], [2]),
    ("np.clip(x, 0, 1)", [0, 1, 2], [1, 1, 0]),
    ("x.max() + 2 * x.reshape(2, 2).min()", [1, 3, 3, 1], [2, 1, 0, 0]),
    ("x.max() + 2 * np.nanmax(x)", [1, nan, 3, nan], [0, 1, 2, 0]),
    ("np.maximum.accumulate(x)", [1, 3, 3], [1, 2, 0]),
    ("np.sort(x) * np.arange(3)", [2, 1, 2], [1, 0, 2]),
    ("x.prod()", [2, 0, 3], [0, 6, 0]),
    ("x.cumprod()", [2, 0, 3, 0], [1, 8, 0, 0]),
    ("np.linalg.norm(x) + np.hypot(x[0], x[1]) + np.arctan2(x[0], x[1])", [0, 0], [0, 0]),
    ("np.where(x > 0, np.log(x), 0)", [0, -1, 2], [0, 0, 0.5]),
    ("np.where(x != 0, 1 / x, 0)", [0, 2], [0, -0.25]),
    ("np.where(x > 0, np.sqrt(x) * np.log(x), x)", [0, -1, 1], [1, 1, 1]),
    ("np.sqrt(np.where(x > 0, x, 0)) + np.sqrt(np.maximum(x, 0))", [-1, 4], [0, 0.5]),
    ("1 / (1 + np.exp(-x)) + special.expit(x) + np.tanh(x)", [-1000, 1000, inf, -inf], [0] * 4),
    ("np.tanh(x)", [20], [4 * np.exp(-40)]),
    ("np.expm1(x)", [-50], [np.exp(-50)]),
    ("np.logaddexp(x, 1e300)", [1e300, -inf, inf], [0.5, 0, 1]),
    ("np.arcsinh(x)", [1e300, 1e-300], [1e-300, 1]),
    ("np.arccosh(x)", [1e300], [1e-300]),
    ("np.hypot(x[::2], x[1::2])", [3e200, 4e200, 3e-200, 4e-200], [0.6, 0.8] * 2),
    ("np.hypot(x[::2], x[1::2])", [inf, 1, 2, -inf, -inf, inf], [1, 0, 0, -1, -(0.5**0.5), 0.5**0.5]),
    ("np.arctan2(x[::2], x[1::2])", [inf, 1, 2, -inf, -inf, inf], [0] * 6),
    ("np.arctan2(x[::2], x[1::2])", [1e200, 1e200, 1e-200, 1e-200], [5e-201, -5e-201, 5e199, -5e199]),
    ("x[::2] / x[1::2]", [1e200, 1e200, 1e-200, 1e-200], [1e-200, -1e-200, 1e200, -1e200]),
    ("special.logsumexp(x)", [1, 1, -inf], [0.5, 0.5, 0]),
    ("special.xlogy(x[0], x[1])", [0, np.e], [1, 0]),
    ("np.sinc(x)", [0, 1e-9], [0, -1e-9 * np.pi**2 / 3]),
    ("np.ldexp(x, 4)", [0, 1e-310, 3], [16] * 3),
]


def check_conventions(jit):
    def total(function):
        return both_modes(lambda x: function(x).sum())

    functions = [total(define(line, "x")) for line, _, _ in CONVENTIONS]
    combined = jit(lambda points: [function(x) for function, x in zip(functions, points)])
    for (line, _, expected), found in zip(CONVENTIONS, combined([np.float64(x) for _, x, _ in CONVENTIONS])):
        np.testing.assert_allclose(found, [expected] * 2, 1e-13, err_msg=line)


def test_conventions(target):
    check_conventions(fs.jit)


@pytest.mark.slow
def test_conventions_in_eager_mode():
    with fs.eager():
        check_conventions(lambda function: function)


def hessians(function):
    modes = (fs.jacfwd, fs.jacrev)
    return fs.jit(lambda *x: [outer(inner(function))(*x) for outer in modes for inner in modes])


def test_hessians_where_a_cotangent_or_a_slope_is_zero():
    def function(x):
        guarded = np.where(x > 0, x * np.log(x), 0).sum()
        return np.sin(x[0]) ** 2 + x[0] * x[1] + (np.exp(x[1]) - 1) ** 2 + x.prod() + guarded + np.sinc(x[1])

    close(hessians(function)(np.array([0, 0, 2.0])), [np.array([[2, 3, 0], [3, 2 - np.pi**2 / 3, 0], [0, 0, 0.5]])] * 4)


@pytest.mark.parametrize("inner", [np.log, np.sqrt])
def test_rows_that_where_hides_do_not_spoil_a_product(inner):
    x, w = np.array([[1.0, 2], [0, -1], [3, 4], [0, 0]]), np.array([[0.5, 1], [-1, 0.25]])
    valid = (x > 0).all(axis=1)

    def guarded(p, valid):
        return (np.where(valid[:, None], inner(p["x"]) @ p["w"], 0) ** 2).sum()

    def plain(p, valid):
        return ((inner(p["x"][[0, 2]]) @ p["w"]) ** 2).sum()

    def in_a_loop(p, valid):
        def turn(total, row):
            return total + (np.where(row[1], inner(row[0]) @ p["w"], 0) ** 2).sum(), None

        return fs.scan(turn, 0.0, (p["x"], valid))[0]

    arguments = {"x": x, "w": w}, valid
    with fs.eager():
        first, second = fs.grad(plain)(*arguments), fs.hessian(plain)(*arguments)
        for function in (guarded, in_a_loop):
            close(hessians(function)(*arguments), [second] * 4)
    close(fs.jit(lambda *given: [fs.grad(f)(*given) for f in (guarded, in_a_loop)])(*arguments), [first] * 2)


def test_a_branch_that_is_not_taken_does_not_spoil_a_product():
    def function(w, x):
        y = np.log(x) @ w
        return fs.cond(x.min() > 0, lambda: y.sum(), lambda: w.sum())

    close(fs.grad(function)(np.ones((3, 2)), X), np.ones((3, 2)))


def test_a_zero_derivative_that_is_passed_in_keeps_a_branch_hidden():
    ones, zeros, shown, matrix = np.ones(2), np.zeros(2), np.array([True, False]), np.array([[1, 1], [np.inf, np.nan]])

    def forward(x, bias):
        return (np.where(shown, x, 0) + bias) @ matrix

    def both(w):
        return (y := matrix @ w), np.where(shown, y, 0)

    assert fs.jit(lambda *t: fs.jvp(forward, (ones, ones), t)[1])(ones, zeros).tolist() == [1, 1]
    assert fs.jit(lambda *g: fs.vjp(both, ones)[1](g)[0])(zeros, ones).tolist() == [1, 1]


@pytest.mark.parametrize(
    ("formula", "is_guarded"),
    [
        ("np.where(y > 0, y, 0.1 * y)", False),
        ("y + np.where(y > 0, y, 0)", False),
        ("np.where(y > 0, y, 0) * np.where(y > 0, y, 1)", True),
        ("np.where(y > 0, y, 0) + np.where(y > 1, 0, y)", True),
        ("np.where(y > 0, y, -y.T)", True),
        ("np.where(y > 0, np.where(y > 1, y, 0), -y)", True),
        ("np.where(y > 0, y, 0) + np.exp(np.where(x > 0, x, -inf)) @ y", True),
    ],
)
def test_a_product_looks_for_hidden_rows_only_if_its_cotangent_may_miss_some(formula, is_guarded):
    after = eval(f"lambda x, y: {formula}")
    step = fs.jit(fs.grad(lambda w, x: after(x, x @ w).sum()))
    assert ("bitwise_or" in step.compile(np.ones((4, 4)), np.ones((4, 4))).stages["traced"]) == is_guarded


@pytest.mark.parametrize("dynamic", [None, {"others": {0: "N"}}])
@pytest.mark.parametrize("pair", [lambda y, others: y[:, None] * others, lambda y, others: y @ others.T])
def test_an_empty_term_of_a_loss_keeps_a_row_hidden(pair, dynamic):
    def gradient(w, x, others):
        return fs.grad(lambda w: np.where(x > 0, y := x @ w, 0).sum() + pair(y, others).sum())(w)

    found = fs.jit(gradient, dynamic=dynamic)(np.eye(2), np.array([[1, 2], [np.nan, np.nan]]), np.ones((0, 2)))
    assert found.tolist() == [[1, 1], [2, 2]]


def test_a_product_with_no_where_pays_nothing_for_that():
    step = fs.jit(fs.grad(lambda w, x: (np.maximum(x @ w, 0) @ w).sum()))
    assert step.compile(np.ones((4, 4)), np.ones((2, 4))).stages["traced"].count("fusile.reduce") == 1


@dataclasses.dataclass(frozen=True)
class Layer:
    weight: np.ndarray
    power: int = 2

    def __call__(self, x):
        return (self.weight * x) ** self.power


def layer_loss(layer, x, scale=1.0):
    return layer(x).sum() * scale


def test_structures():
    gradient, dx = fs.grad(layer_loss, (0, -1))(Layer(X), X, scale=3.0)
    assert type(gradient) is Layer and gradient.power == 2
    close((gradient.weight, dx), (6 * X**3,) * 2)
    (value, aux), gradient = fs.value_and_grad(lambda p: (p["a"] * 3, {"n": p["b"] > 0}), has_aux=True)(
        {"a": 2.0, "b": X}
    )
    assert type(value) is type(gradient["a"]) is np.float64 and aux["n"].tolist() == [True, False, True]
    close((value, gradient), (6, {"a": 3, "b": 0 * X}))
    close(pickle.loads(pickle.dumps(fs.grad(layer_loss, 1)))(Layer(X), X), 2 * X**3)


@pytest.mark.parametrize("jacobian", [fs.jacfwd, fs.jacrev])
def test_jacobians(jacobian):
    def function(m, s):
        return {"rows": m.sum(axis=1) * s, "s": s * s}, m.shape[0] + m[0, 0]

    found, aux = jacobian(function, (0, 1), has_aux=True)(np.ones((2, 3)), 4.0)
    by_m = np.eye(2)[:, :, None] * np.full(3, 4)
    close((found, aux), ({"rows": (by_m, np.full(2, 3)), "s": (np.zeros((2, 3)), 8)}, 3))


def test_jvp():
    result, tangent, aux = fs.jvp(lambda x, s: ((x * s, x.argmax()), x), (X, 2.0), (X, 1), has_aux=True)
    close((result, tangent, aux), ((2 * X, 2), (3 * X, 0), X))
    assert tangent[1].dtype == np.int64


def test_a_pullback_keeps_its_own_primals():
    x = np.float32(X)
    result, pullback, aux = fs.vjp(lambda x, s: (x * x * s, x.argmax()), x, 2.0, has_aux=True)
    x[:] = 0
    for scale in (1, 3):
        close(pullback(np.full(3, scale, np.float32)), (4 * X * scale, (X * X).sum() * scale))
    assert result.dtype == np.float32 and aux == 2
    close(pickle.loads(pickle.dumps(fs.vjp(np.sin, X)[1]))(X), X * np.cos(X))


@pytest.mark.parametrize("mode", [contextlib.nullcontext, fs.eager])
def test_a_pullback_is_unaffected_by_what_changes_later(mode):
    x, w = np.linspace(0, 1, 40_000), np.ones(40_000)
    state = {"w": w, "scale": 2.0, "function": np.exp}
    expected = 2 * np.exp(x)
    with mode():
        (_, inner), pullback = fs.vjp(lambda x: ((y := state["function"](x)) * state["w"] * state["scale"], y), x)
        w[1] = x[2] = inner[3] = 7
        state.update(scale=3.0, function=np.cos)
        close(pullback((np.ones_like(x), np.zeros_like(x))), expected)
        rows = fs.vmap(pullback)((np.ones((2, len(x))), np.zeros((2, len(x)))))
        close(rows, np.stack([expected] * 2))


def test_a_pullback_repeats_no_store():
    class Model:
        n = 0

        def __call__(self, x):
            self.n += 1
            return x * self.n

    model = Model()
    pullbacks = [fs.vjp(model, X)[1] for _ in range(3)]
    close([pullback(X) for pullback in pullbacks], [X, 2 * X, 3 * X])
    assert model.n == 3


def test_a_pullback_through_control_flow_at_many_sizes():
    def function(x):
        def step(c, v):
            return fs.cond(v > 0.4, lambda: np.sin(c) * x[np.argmax(x) - 1], lambda: c * v), c

        return fs.scan(fs.checkpoint(step), x[0], x[::-1])[1][1:], np.argmax(x)

    inside = fs.jit(lambda x: fs.vjp(function, x)[1]((x[1:], 0)))
    for n in (3, 4, 5, 6):
        x = np.linspace(0.2, 1, n)
        close(fs.vjp(function, x)[1]((x[1:], 0)), inside(x))


def test_a_pullback_has_derivatives_unless_it_calls_a_custom_function():
    close(fs.jacfwd(fs.vjp(np.sin, X)[1])(X), np.diag(np.cos(X)))
    double = fs.custom_vjp(lambda x: 2 * x)
    double.defvjp(lambda x: (2 * x, None), lambda _, g: (double(g),))
    pullback = fs.vjp(double, X)[1]
    close(fs.jit(pullback)(X), 2 * X)
    with pytest.raises(fs.Error, match="made outside jit"):
        fs.jacfwd(pullback)(X)


def test_a_dataclass_of_python_floats_is_not_returned_as_its_own_gradient():
    @dataclasses.dataclass
    class Rates:
        birth: float
        death: float

    gradient = fs.grad(lambda rates: rates.birth * rates.death)
    with pytest.raises(TypeError, match=r"`rates.birth` is a Python float in a dataclass"):
        gradient(Rates(3.0, 2.0))
    close(gradient(Rates(np.float64(3), np.float64(2))), (2, 3))


def test_a_numpy_integer_counts_a_loop():
    gradient = fs.grad(lambda x, n: fs.fori_loop(0, n, lambda _, y: y * x, x))
    close([gradient(2.0, np.int64(n)) for n in (3, 1, 0)], [32, 4, 1])


def test_the_hints_of_jax_are_accepted():
    power = fs.checkpoint(lambda x, n: x**n, static_argnums=(1,), prevent_cse=False)

    def function(x):
        x = fs.fori_loop(0, 2, lambda _, y: power(y, 2), x, unroll=True)
        return fs.scan(lambda y, _: (2 * y, None), x, length=2, unroll=2)[0]

    close(fs.grad(function)(1.0), 16)


def test_a_pullback_inside_a_loop():
    @fs.jit
    def twice(x):
        _, pullback = fs.vjp(np.sin, x)
        return fs.fori_loop(0, 2, lambda _, g: pullback(g)[0], np.ones(3))

    close(twice(X), np.cos(X) ** 2)


def test_nested_derivatives_do_not_confuse_their_variables():
    assert fs.grad(lambda x: x * fs.grad(lambda y: x + y)(x))(5.0) == 1
    assert fs.grad(lambda x: x * fs.stop_gradient(x))(5.0) == 5


def test_the_function_does_not_write_to_its_arguments():
    def function(x, y):
        x *= x
        y += 1
        return (x * y).sum()

    x, y = X.copy(), X.copy()
    close((fs.grad(function)(x, y), x, y), (2 * X * (X + 1), X, X))


@pytest.mark.parametrize("dtype", [np.float16, bfloat16, np.float32])
def test_narrow_floats_round_once(dtype):
    x = np.array([0.25, 3, -4], dtype)
    gradient = fs.grad(lambda x: np.tanh(x).sum())(x)
    assert gradient.dtype == dtype
    close(gradient / np.cosh(np.float64(x)) ** -2, np.ones(3), 2.0 ** (-8 if x.itemsize == 2 else -21))


def counted(turn, first):
    return fs.fori_loop(0, 3072, turn, first)


@fs.custom_vjp
def passed_on(x):
    return x


passed_on.defvjp(lambda x: (x, None), lambda _, g: (g,))
MANY_TERMS = [
    lambda x: x[np.zeros(3072, int)].sum(),
    lambda x: passed_on(x[:1] @ np.ones((1, 1), x.dtype))[np.zeros(3072, int)].sum(),
    lambda x: np.lib.stride_tricks.sliding_window_view(np.pad(x[:1], 3071), 3072).sum(),
    lambda x: fs.scan(lambda c, v: (c, v * x[0]), 0, np.ones(3072, x.dtype))[1].sum(),
    lambda x: counted(lambda i, c: c + x[i // 3072], x[1] * 0),
    lambda x: counted(lambda i, c: (c[0] + c[1][0], c[1]), (x[1] * 0, x))[0],
    lambda x: counted(lambda i, c: fs.cond(i >= 0, lambda: c + x[0], lambda: c), x[1] * 0),
    lambda x: fs.scan(lambda c, v: (c, v @ x.reshape(3, 3)), 0, np.eye(3, dtype=x.dtype)[[0] * 3072])[1][:, 0].sum(),
]


@pytest.mark.parametrize("dtype", [np.float16, bfloat16])
def test_many_terms_of_a_half_cotangent_add_in_float32(dtype):
    for gradient in fs.jit(lambda x: [fs.grad(function)(x) for function in MANY_TERMS])(np.ones(9, dtype)):
        assert gradient.dtype == dtype
        assert gradient.tolist() == [3072] + [0] * 8


def test_a_turn_does_not_convert_the_whole_of_a_half_cotangent():
    def function(x):
        def turn(i, y):
            y[i] = np.sin(y[i - 1]) * x[i] + y[0]
            return y

        return fs.fori_loop(1, len(x), turn, x).sum()

    bodies = fs.jit(fs.grad(function)).compile(np.ones(777, np.float16)).stages["optimized"].partition("private")[2]
    assert "fusile.cast" in bodies
    assert not re.search(r"fusile\.cast.*777", bodies)


def test_symbolic_sizes(target):
    def function(x):
        walked = fs.scan(lambda total, row: (np.sin(total + row), None), 0.0, x)[0]
        return (x[1:] * x[:-1]).sum() + x.prod() + x.max(initial=0) + np.sort(x).cumsum().sum() + walked

    def derivatives(x):
        return fs.grad(function)(x), fs.jacrev(np.cumsum)(x)

    program = fs.jit(derivatives).compile(fs.Spec(("N",), "float64"))
    for length in (0, 1, 5):
        x = sample(length)
        with fs.eager():
            expected = fs.grad(function)(x), np.tri(length)
        close(program(x), expected)


def test_gradient_ops_keep_the_users_line():
    def function(x):
        y = np.sin(x)
        return y.sum()

    explained = fs.jit(fs.grad(function)).compile(X).stages["traced"]
    (line,) = (line for line in explained.splitlines() if "fusile.cos" in line)
    assert f":{function.__code__.co_firstlineno + 1}" in line.partition("loc")[2]


def scratch_bytes(function, *arguments):
    text = fs.jit(fs.grad(function)).compile(*arguments).stages["fused"]
    return sum(map(int, re.search(r"fusile\.temporaries = \[(.*?)\]", text)[1].split(",")))


def test_checkpoint_lowers_memory():
    def block(x, weights):
        for w in weights:
            x = np.tanh(x @ w)
        return x

    def network(wrap):
        def loss(blocks, x):
            for weights in blocks:
                x = wrap(block)(x, weights)
            return x.sum()

        return loss

    arguments = [[sample((16, 16), seed=n) / 4 for n in range(2)] for _ in range(6)], sample((512, 16))
    plain, lean = network(lambda f: f), network(fs.checkpoint)
    assert scratch_bytes(lean, *arguments) < 0.6 * scratch_bytes(plain, *arguments)
    close(fs.grad(lean)(*arguments), fs.grad(plain)(*arguments), 1e-10)


def test_a_loop_over_elements_does_not_stack_the_array():
    def function(x):
        def turn(i, y):
            y[i] = np.sin(y[i - 1]) * x[::-1][i]
            return y

        return fs.fori_loop(1, len(x), turn, x).sum()

    x = sample(1000) + 0.1
    assert scratch_bytes(function, x) < 16 * x.nbytes
    close(fs.grad(function)(x) @ x, fs.jvp(function, (x,), (x,))[1], 1e-10)


def test_a_recurrent_loop_stacks_each_value_once():
    def function(weights, xs):
        def turn(h, x):
            h = fs.nn.sigmoid(x + h @ weights) * h
            return h, None

        return fs.scan(turn, np.ones(xs.shape[1:]), xs)[0].sum()

    arguments, gradient = (sample((16, 16)) / 4, sample((3, 2, 16))), fs.grad(function, (0, 1))
    # The state, the sigmoid's operand, and its cotangent, which is both that of `x` and a factor of the weights'.
    assert fs.jit(gradient).compile(*arguments).stages["optimized"].count("fusile.stack") == 3
    slope = sum(np.vdot(*pair) for pair in zip(gradient(*arguments), arguments))
    close(slope, fs.jvp(function, arguments, arguments)[1], 1e-10)


def test_a_branch_in_a_loop_over_elements_does_not_stack_the_array():
    def function(x):
        def turn(i, y):
            def product(y):
                y[i] *= np.sin(y[i - 1])
                y[i] += y[i] * y[0]
                return y

            def nested(y):
                return fs.cond(y[i - 1] > 0, product, lambda y: y, y)

            return fs.cond(y[i] > 0, product, nested, y)

        return (fs.fori_loop(1, len(x), turn, x) ** 2).sum()

    x = np.cos(np.arange(1000.0) ** 2) / 2
    assert scratch_bytes(function, x) < 32 * x.nbytes
    close(fs.grad(function)(x) @ x, fs.jvp(function, (x,), (x,))[1], 1e-10)
    twice = fs.grad(lambda y: fs.grad(function)(y) @ x)(x) @ x
    close(twice, fs.jvp(lambda y: fs.jvp(function, (y,), (x,))[1], (x,), (x,))[1], 1e-10)


@pytest.mark.parametrize("dtype", [np.float16, np.float64])
def test_the_gradient_of_cumprod_is_one_loop(dtype):
    x, gradient = np.array([2, 3, 0, 5], dtype), fs.jit(fs.grad(lambda x: x.cumprod().sum()))
    assert gradient.compile(x).stages["optimized"].count("scf.for") == 1
    close(gradient(x), np.array([4, 2, 36, 0]))
    close(fs.jvp(np.cumprod, (x,), (np.ones_like(x),))[1], np.array([1, 5, 6, 30]))


def test_a_loops_weight_has_one_product_after_it():
    def function(w, xs):
        return fs.scan(lambda h, x: (np.tanh(h @ w + x), None), xs[0], xs)[0].sum()

    w, xs = sample((16, 16)) / 8, sample((5, 2, 16))
    main = fs.jit(fs.grad(function)).compile(w, xs).stages["optimized"].partition("func.func private")[0]
    assert main.count("fusile.contract") == 1
    close(np.vdot(fs.grad(function)(w, xs), w), fs.jvp(lambda w: function(w, xs), (w,), (w,))[1])


def test_a_cotangent_survives_a_body_that_adds_nothing_to_it():
    def function(x, y):
        inner = fs.checkpoint(lambda y: fs.fori_loop(0, 2, lambda _, c: c * np.floor(x), y))(y)
        return inner + 3 * x

    close(fs.grad(function, (0, 1))(2.5, 1.0), (3, 4))


def halved(x):
    return fs.while_loop(lambda y: y > 1, lambda y: y * y / 8, x)


def test_while_loop():
    close(fs.jvp(halved, (4.0,), (1.0,)), (0.5, 0.5))
    assert fs.jacfwd(fs.jacfwd(halved))(4.0) == 0.375
    assert fs.grad(lambda x: x * (halved(x) < 1) + halved(fs.stop_gradient(x)))(4.0) == 1
    assert fs.grad(lambda x: fs.scan(lambda c, _: ((c[0] * 2, halved(c[0])), None), (x, x), None, 2)[0][0])(4.0) == 4


def test_checks_are_made_once():
    def function(x, indices):
        return fs.scan(lambda total, i: (total + fs.cond(i > 0, lambda: x[i] ** 2, lambda: x[0]), None), 0.0, indices)[
            0
        ]

    close(fs.grad(function)(X, np.array([0, 2, 2])), np.array([1, 0, 8]))
    with pytest.raises(IndexError):
        fs.grad(function)(X, np.array([0, 3, 2]))
    assert fs.jit(fs.grad(function)).compile(X, np.arange(3)).stages["optimized"].count("fusile.check") == 1


def test_a_custom_rule_may_apply_its_function_to_the_tangent():
    @fs.custom_jvp
    def doubled(x):
        return 2 * x[::-1]

    doubled.defjvp(lambda primals, tangents: (doubled(*primals), doubled(*tangents)))
    close(both_modes(doubled)(X), [2 * np.eye(3)[::-1]] * 2)


def test_a_custom_vjp_gives_both_modes():
    rounded = fs.custom_vjp(lambda x: np.round(x))
    rounded.defvjp(lambda x: (rounded(x), x), lambda x, g: (g * x,))
    close(both_modes(rounded)(X), [np.diag(X)] * 2)


def escaping_pullback(x):
    kept = []
    fs.grad(lambda y: kept.append(fs.vjp(np.sin, y)[1]) or y.sum())(x)
    return kept[0](x)


def closing_over(x):
    scaled = fs.custom_jvp(lambda y: y * x)
    scaled.defjvp(lambda primals, tangents: (primals[0], tangents[0]))
    return scaled(x).sum()


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda: fs.grad(lambda x: x)(X), "`result` is float64[3]"),
        (lambda: fs.grad(lambda x: (x.sum(), x))(X), "`result` is a tuple of 2"),
        (lambda: fs.grad(lambda x: None)(X), "returns a scalar"),
        (lambda: fs.grad(lambda x: x.argmax())(X), "`result` is int64[]"),
        (lambda: fs.jacrev(lambda x: [x, x > 0])(X), "`result[1]` is bool[3]"),
        (lambda: fs.grad(lambda params: 1.0)({"w": X, "n": np.arange(2)}), "`params['n']` is int64[2]"),
        (lambda: fs.grad(lambda x: x * x)(3), "`x` is int64[]"),
        (lambda: fs.grad(lambda x: x.sum(), has_aux=True)(X), "must return a pair"),
        (lambda: fs.grad(lambda x: x, argnums=1)(1.0), "argument 1, but the call has 1"),
        (lambda: fs.grad(lambda x: x)(x=1.0), "argument 0, but the call has 0"),
        (lambda: fs.grad(lambda x: x, argnums=(0, -1))(1.0), "twice"),
        (lambda: fs.grad(lambda x: x, argnums="x"), "must be an integer"),
        (lambda: fs.grad(X), "takes a function"),
        (lambda: fs.jvp(X, (X,), (X,)), "takes a function"),
        (lambda: fs.jvp(np.sin, X, X), "must be tuples or lists"),
        (lambda: fs.jvp(np.sin, (X,), (X[:2],)), "`tangents[0]` is float64[2]"),
        (lambda: fs.jvp(np.sin, (X,), (np.float32(X),)), "`tangents[0]` is float32[3]"),
        (lambda: fs.jvp(lambda p: p, ({"a": X},), ({"a": [X]},)), "`tangents[0]['a']` is a list"),
        (lambda: fs.vjp(lambda x: {"y": x}, X)[1]({"y": X[:1]}), "`cotangent['y']` is float64[1]"),
        (lambda: fs.vjp(lambda x: (x, x), X)[1](X, X), "one positional argument"),
        (lambda: fs.jit(escaping_pullback)(X), "escaped"),
        (lambda: fs.grad(halved)(4.0), "fs.fori_loop"),
        (lambda: fs.grad(lambda x: counted(lambda i, y: fs.fori_loop(0, i, lambda _, z: z * x, y), x))(1.0), "mask"),
        (lambda: fs.grad(lambda x: (x.view(np.int64) + 1).view(float).sum())(X), "bits have no derivative"),
        (lambda: fs.jvp(lambda x: np.nextafter(x, 9), (X,), (X,)), "bits have no derivative"),
        (lambda: fs.grad(closing_over)(X), "closes over"),
    ],
)
def test_bad_input(call, words):
    with pytest.raises(fs.Error) as caught:
        call()
    assert words in str(caught.value) and __file__ in str(caught.value) and "Fix: " in str(caught.value)


def test_softmax_has_no_search_for_its_peak():
    step = fs.jit(fs.grad(lambda x: scipy.special.log_softmax(x)[0] + scipy.special.softmax(x)[1]))
    assert "argreduce" not in step.compile(X).stages["traced"]

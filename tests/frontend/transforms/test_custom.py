import functools
import pickle

import numpy as np
import pytest

import fusile as fs
from tests.frontend.calling import assert_same, refusal

X = np.array([0.5, -1.0, 2.0])
SLOPE = 3.0


def slope(function, *arguments):
    return fs.grad(lambda *arguments: function(*arguments).sum())(*arguments)


@fs.custom_jvp
def softplus(x):
    return np.log(1 + np.exp(x))


@softplus.defjvp
def softplus_jvp(primals, tangents):
    return softplus(*primals), tangents[0] * (1 - 1 / (1 + np.exp(primals[0])))


@fs.custom_vjp(nondiff_argnums=(0,))
def clip_gradient(limit, x):
    return x


clip_gradient.defvjp(lambda limit, x: (x, None), lambda limit, _, g: (np.clip(g, -limit, limit),))


def test_a_rule_replaces_the_derivative(target):
    def f(x):
        return fs.grad(softplus)(x * 1000), fs.grad(fs.grad(softplus))(x * 0), fs.jvp(softplus, (x * 0,), (x,))

    assert_same(fs.jit(f)(np.float64(1)), tuple(map(np.float64, (1, 0.25))) + ((np.log(2), np.float64(0.5)),))


@pytest.mark.parametrize("dtype", [np.float16, np.float64])
def test_the_other_direction_of_a_rule_that_treats_zero_apart(dtype):
    forward, reverse = fs.custom_jvp(lambda x: x * x), fs.custom_vjp(lambda x: x * x)
    forward.defjvp(lambda xs, ts: (xs[0] * xs[0], np.where(ts[0] != 0, 2 * xs[0] * ts[0], 0)))
    reverse.defvjp(lambda x: (x * x, x), lambda x, g: (np.where(g != 0, 2 * x * g, 0),))

    def slopes(x):
        return fs.grad(forward)(x), *(fs.jvp(f, (x,), (x,))[1] for f in (reverse, lambda x: clip_gradient(1e-3, x)))

    assert fs.jit(slopes)(dtype(3)) == (6, 18, 3)


def test_forward_mode_passes_over_a_rule_that_is_for_reverse_only():
    square = fs.custom_vjp(reverse_only=True)(lambda x: x * x)
    square.defvjp(lambda x: (square(x), None), lambda _, g: (7 * g,))
    assert fs.jit(lambda x: (fs.grad(square)(x), fs.jvp(square, (x,), (x,))[1]))(np.float64(3)) == (7, 18)


def test_outside_a_trace_each_is_the_plain_function():
    anything = object()
    for transform in (fs.custom_jvp, fs.custom_vjp, fs.checkpoint):
        assert transform(lambda x, k=None: (x, k))(anything, k=1) == (anything, 1)
    assert softplus.__name__ == "softplus" and pickle.loads(pickle.dumps(softplus)) is softplus
    assert pickle.loads(pickle.dumps(fs.checkpoint(abs)))(-1) == 1


def test_fixed_arguments_may_be_numbers_or_traced_arrays():
    def f(x):
        each = fs.vmap(lambda x: clip_gradient(np.abs(x), x) * 1.5)(x)
        return clip_gradient(0.25, x) * 9 + each

    assert_same(slope(f, X), 0.25 + np.minimum(np.abs(X), 1.5))


def test_pytrees_keywords_defaults_and_none():
    @functools.partial(fs.custom_vjp, nondiff_argnums=(1,))
    def f(tree, function, count, scale=2.0):
        return {"y": function(tree["a"] * tree["b"][0]) * scale, "count": count + 1}

    def forward(tree, function, count, scale):
        return f(tree, function, count, scale), (tree["a"], tree["a"].shape, "label")

    def backward(function, residuals, g):
        return {"a": g["y"] * function(residuals[0]) * np.ones(residuals[1]), "b": None}, None, 7.0

    f.defvjp(forward, backward)
    tree = {"a": X, "b": [X, X]}
    got = fs.grad(lambda tree, s: (f(tree, count=3, function=np.cos)["y"] + f(tree, np.sin, 1, s)["y"]).sum(), (0, 1))
    assert_same(got(tree, np.float64(1)), ({"a": np.cos(X) + np.sin(X), "b": [X * 0, X * 0]}, np.float64(7)))


def test_a_shared_argument_gets_the_sum_of_the_running_members_cotangents():
    f = fs.custom_vjp(lambda w, x: w * np.sqrt(x))
    f.defvjp(lambda w, x: (f(w, x), x), lambda x, g: (g * np.sqrt(x), None))

    def total(w):
        return fs.vmap(lambda x: fs.cond(x > 0, lambda: f(w, x), lambda: w * 0))(X).sum()

    assert_same(fs.grad(total)(np.float64(1)), np.sqrt(0.5) + np.sqrt(2))


@pytest.mark.parametrize("kind", ["jvp", "vjp"])
def test_a_rule_sees_its_closure_as_it_was_at_the_call(kind):
    def f(x):
        total = 0
        for power in (1, 2):
            weights = np.abs(x) ** power
            g = fs.custom_jvp(lambda y: y) if kind == "jvp" else fs.custom_vjp(lambda y: y)
            if kind == "jvp":
                g.defjvp(lambda y, t: (y[0], t[0] * weights * power))  # noqa: B023
            else:
                g.defvjp(lambda y: (y, None), lambda _, t: (t * weights * power,))  # noqa: B023
            total = total + g(x)
            weights *= 0
        return total

    assert_same(slope(f, X), np.abs(X) + 2 * X**2)
    assert_same(slope(fs.vmap(f), X), np.abs(X) + 2 * X**2)
    assert_same(slope(lambda x: slope(f, x), X), np.sign(X) + 4 * X)


def test_a_function_cannot_be_differentiated_through_its_closure():
    def f(x, hold):
        factor = hold(x)
        g = fs.custom_jvp(lambda y: factor * y)
        g.defjvp(lambda y, t: (g(*y), factor * t[0]))
        return g(x)

    assert "pass the value as an argument" in refusal(slope, f, X, lambda x: x, line="g(x)")
    assert_same(slope(f, X, fs.stop_gradient), X)


def test_a_reverse_rule_gives_a_forward_derivative_through_a_batch():
    f = fs.custom_vjp(lambda w, x: w * x)
    f.defvjp(lambda w, x: (f(w, x), x), lambda x, g: (3 * g * x, None))
    mapped = fs.vmap(lambda w, x: fs.cond(x > 0, f, lambda w, x: w, w, x), (None, 0))
    assert_same(fs.jacfwd(mapped)(np.float64(1), X), np.where(X > 0, 3 * X, 1))


def test_in_eager_mode_a_rule_sees_its_primals_and_residuals():
    f, g = fs.custom_jvp(abs), fs.custom_vjp(abs)
    f.defjvp(lambda x, t: (f(*x), t[0] if x[0] > 0 else -t[0]))
    g.defvjp(lambda x: (g(x), x * 2), lambda x, t: (t if x > 0 else -t,))
    with fs.eager():
        assert [fs.grad(h)(x) for h in (f, g) for x in X[:2]] == [1, -1, 1, -1]


def test_a_rule_never_goes_stale(monkeypatch):
    f = fs.custom_jvp(lambda x: x)
    f.defjvp(lambda x, t: (x[0], SLOPE * t[0]))
    gradient = fs.jit(fs.grad(f))
    assert gradient(X[0]) == 3
    monkeypatch.setitem(globals(), "SLOPE", 4.0)
    assert gradient(X[0]) == 4
    f.defjvp(lambda x, t: (x[0], -t[0]))
    assert gradient(X[0]) == fs.grad(f)(X[0]) == -1


@pytest.mark.parametrize("transform", [fs.custom_jvp, fs.custom_vjp])
def test_a_missing_rule_matters_only_to_a_derivative(transform):
    f = transform(np.sin)
    assert_same(fs.vmap(f)(X), np.sin(X))
    assert "with no rule" in refusal(slope, lambda x: f(x) * 2, X, line="f(x) * 2")


@pytest.mark.parametrize(
    ("rules", "kind", "words"),
    [
        ([lambda x: x], TypeError, "give it the parameters (*nondiff_arguments, primals, tangents)"),
        ([lambda x, t: t[0]], TypeError, "must return a tuple of 2, but it returns a ndarray"),
        ([lambda x, t: ([x[0]], t[0])], TypeError, "`primal_out` is a list of 1, but `result` is a leaf"),
        ([lambda x, t: (x[0], t[0][:2])], ValueError, "`tangent_out` is a float64[2], but `result` is a float64[3]"),
        ([lambda x, t: (x[0], t[0].astype("f4"))], TypeError, "`tangent_out` is a float32[3]"),
        ([lambda x: x, np.add], TypeError, "The fwd rule of `<lambda>` must return a tuple of 2"),
        ([lambda x: (x[0], ()), np.add], ValueError, "`primal_out` is a float64[]"),
        ([lambda x: (x, ()), lambda _, g: g], TypeError, "must return a tuple of 1"),
        ([lambda x: (x, ()), lambda _, g: ({"x": g},)], ValueError, "`cotangents[0]` is a dict"),
        ([lambda x: (x, ()), lambda _, g: (g.sum(),)], ValueError, "is a float64[], but `x` is a float64[3]"),
    ],
)
def test_a_wrong_rule(rules, kind, words):
    f = (fs.custom_jvp if len(rules) == 1 else fs.custom_vjp)(lambda x: x)
    (f.defjvp if len(rules) == 1 else f.defvjp)(*rules)
    assert words in refusal(slope, f, X, kind=kind, line=words)


def test_bad_input():
    assert "takes a function" in refusal(fs.custom_jvp, 3, kind=TypeError)
    assert "takes a function" in refusal(softplus.defjvp, None, kind=TypeError)
    assert "tuple of positions" in refusal(fs.custom_vjp, abs, 0, kind=TypeError)
    assert "position 1" in refusal(fs.jit(fs.custom_jvp(lambda x: x, (1,))), X, kind=ValueError)
    assert "keyword argument `k`" in refusal(fs.jit(fs.custom_jvp(lambda x, *, k: x)), X, k=1, kind=TypeError)


def test_a_checkpoint_is_computed_again_and_changes_no_answer():
    def block(x, axis, *, scale):
        return np.tanh(np.exp(x) * scale).sum(axis), axis + 1

    def loss(block):
        def f(x):
            y, count = block(x, 0, scale=0.5)
            return sum(y**2 for _ in range(count + 1))

        return fs.jit(fs.grad(f))

    plain, marked = loss(block), loss(fs.checkpoint(block))
    assert_same(marked(X), plain(X))
    assert [f.compile(X).stages["optimized"].count('"fusile.exp"') for f in (plain, marked)] == [1, 2]

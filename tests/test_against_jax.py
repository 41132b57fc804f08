"""Transforms nested in every order, against JAX in float64.

Each layer takes a function from a vector of two to a vector of two, and gives another, so any layer goes around any.
A layer is written once, over `t`, which is fusile or JAX, and `xp`, which is NumPy or `jax.numpy`.
"""

import itertools
import random
from collections import namedtuple
from types import SimpleNamespace

import numpy as np
import pytest

import fusile as fs

jax = pytest.importorskip("jax")

TRANSFORMS = "jit grad value_and_grad jvp vjp vmap jacfwd jacrev hessian checkpoint custom_jvp custom_vjp"
JAX = SimpleNamespace(
    **{name: getattr(jax, name) for name in TRANSFORMS.split()},
    **{name: getattr(jax.lax, name) for name in "scan cond while_loop fori_loop stop_gradient".split()},
)
X = np.array([0.3, -0.7])


def core(t, xp):
    return lambda x: xp.sin(x * x[::-1]) + xp.tanh(x) / 2


def jit(t, xp, f):
    return t.jit(f)


def grad(t, xp, f):
    return t.grad(lambda x: xp.sin(f(x)).sum())


def jvp(t, xp, f):
    return lambda x: sum(t.jvp(f, (x,), (xp.cos(x),)))


def vjp(t, xp, f):
    def pulled(x):
        y, pull = t.vjp(f, x)
        return pull(y)[0] + pull(x)[0]

    return pulled


def vmap(t, xp, f):
    return lambda x: t.vmap(f, in_axes=1, out_axes=-1)(xp.stack([x, -x, 3 * x], 1)) @ xp.array([0.5, 0.25, -0.125])


def jacfwd(t, xp, f):
    return lambda x: t.jacfwd(f)(x) @ x


def jacrev(t, xp, f):
    return lambda x: x @ t.jacrev(f)(x)


def hessian(t, xp, f):
    return lambda x: t.hessian(lambda x: xp.sin(f(x)).sum())(x) @ x


def scan(t, xp, f):
    def scanned(x):
        last, rows = t.scan(lambda carry, row: (f(carry) / 2 + row * x, carry * row), x, x, reverse=True)
        return last + rows[0] - rows[1] / 2

    return scanned


def cond(t, xp, f):
    return lambda x: t.cond(x[0] > 0, f, lambda y: y * f(-x), x)


def while_loop(t, xp, f):
    def looped(x):
        return t.while_loop(lambda c: c[0] < 1, lambda c: (c[0] + 0.45, f(c[1]) / 2 + x), (x[0], x))[1]

    return looped


def fori_loop(t, xp, f):
    return lambda x: t.fori_loop(1, 3, lambda turn, y: f(y) / turn + x, x)


def checkpoint(t, xp, f):
    return t.checkpoint(f)


def custom_jvp(t, xp, f):
    """The rule is not the true derivative, so one that is ignored shows."""
    g = t.custom_jvp(lambda x: f(x))
    g.defjvp(lambda primals, tangents: (g(*primals), tangents[0][::-1] * f(primals[0] / 2)))
    return g


def custom_vjp(t, xp, f):
    g = t.custom_vjp(lambda x: f(x))
    g.defvjp(lambda x: (g(x), {"x": x}), lambda saved, cotangent: (cotangent[::-1] * f(saved["x"] / 2),))
    return g


FORWARD, REVERSE = [jvp, jacfwd, hessian], [grad, vjp, jacrev, hessian]
LAYERS = [jit, grad, jvp, vjp, vmap, jacfwd, jacrev, hessian, scan, cond, while_loop, fori_loop, checkpoint]
LAYERS += [custom_jvp, custom_vjp]


def is_defined(layers):
    """A while loop has no reverse derivative, and in JAX a custom_vjp has no forward one."""
    return not any(
        inner is while_loop and outer in REVERSE or inner is custom_vjp and outer in FORWARD
        for outer, inner in itertools.combinations(layers, 2)
    )


def nested(layers):
    def build(t, xp):
        f = core(t, xp)
        for layer in reversed(layers):
            f = layer(t, xp, f)
        return f

    return build


def reference(build, *arguments):
    with jax.enable_x64(True):
        return jax.tree.map(np.asarray, jax.jit(build(JAX, jax.numpy))(*arguments))


def assert_close(actual, expected):
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    for got, want in zip(jax.tree.leaves(actual), jax.tree.leaves(expected)):
        np.testing.assert_allclose(np.asarray(got), want, 1e-11, 1e-13, strict=True)


def check(build, *arguments, is_eager_too=True):
    expected = reference(build, *arguments)
    assert_close(fs.jit(build(fs, np))(*arguments), expected)
    if is_eager_too:
        with fs.eager():
            assert_close(build(fs, np)(*arguments), expected)


def cases(nestings):
    return [pytest.param(layers, id="-".join(layer.__name__ for layer in layers)) for layers in nestings]


PAIRS = list(filter(is_defined, itertools.product(LAYERS, repeat=2)))
_draw = random.Random(0).choices
DEEP = [
    layers
    for layers in (_draw(LAYERS, k=count) for count in [3] * 150 + [4] * 50)
    if is_defined(layers) and sum(map((FORWARD + REVERSE).count, layers)) <= 3
]
CHOSEN = [
    (jacfwd, vmap, while_loop),
    (vmap, while_loop, cond),
    (grad, vmap, cond, custom_vjp),
    (hessian, vmap, custom_jvp),
    (jacrev, fori_loop, checkpoint),
    (scan, jvp, jit, vjp),
    (grad, grad, custom_vjp),
]


@pytest.mark.parametrize("layers", cases(CHOSEN))
def test_chosen_nestings(layers):
    check(nested(layers), X)


@pytest.mark.slow
@pytest.mark.parametrize("layers", cases(PAIRS + DEEP))
def test_every_pair_and_random_deeper_nestings(layers):
    check(nested(layers), X)


@pytest.mark.parametrize("layers", cases([(vmap, while_loop), (grad, vmap, scan)]))
def test_on_each_target(layers, target):
    check(nested(layers), X, is_eager_too=False)


Cell = namedtuple("Cell", "w b")


def recurrent(t, xp):
    """Each sequence's loss and gradient, and then a product with the Hessian of their sum."""

    def loss(model, sequence, label):
        def step(h, x):
            return xp.tanh(h @ model["cell"].w + x + model["cell"].b), h.max()

        h, peaks = t.scan(t.checkpoint(step), xp.zeros(3), sequence)
        logits = h @ model["out"][0] + t.stop_gradient(peaks.sum()) * model["out"][1]
        return xp.log(xp.exp(logits).sum()) - logits[label], {"h": h}

    def run(model, sequences, labels):
        each = t.vmap(t.value_and_grad(loss, has_aux=True), (None, 1, 0))(model, sequences, labels)
        total = t.grad(lambda model: t.vmap(loss, (None, 1, 0))(model, sequences, labels)[0].sum())
        return each, t.jvp(total, (model,), (model,))

    return run


@pytest.mark.parametrize("shapes", [[(4, 5)], pytest.param([(1, 1), (2, 0)], marks=pytest.mark.slow)])
def test_pytrees_and_symbolic_sizes(shapes):
    rng = np.random.default_rng(0)
    model = {"cell": Cell(rng.normal(size=(3, 3)), rng.normal(size=3)), "out": [rng.normal(size=(3, 4)), rng.random(4)]}
    program = fs.jit(recurrent(fs, np)).compile(model, fs.Spec(("T", "B", 3), "float64"), fs.Spec(("B",), "int64"))
    for length, size in shapes:
        arguments = model, rng.normal(size=(length, size, 3)), rng.integers(0, 4, size)
        expected = reference(recurrent, *arguments)
        assert_close(program(*arguments), expected)
        with fs.eager():
            assert_close(recurrent(fs, np)(*arguments), expected)

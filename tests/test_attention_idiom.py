"""Attention that is written as a formula becomes chain kernels, and keeps NumPy's answers."""

import inspect
import math
import re

import numpy as np
import pytest
import scipy.special
from ml_dtypes import bfloat16, finfo

import fusile as fs

T, S, D, E = 37, 70, 12, 9


def softmax(s, axis=-1):
    e = np.exp(s - s.max(axis, keepdims=True))
    return e / e.sum(axis, keepdims=True)


def distance(q, k):
    return np.arange(q.shape[-2])[:, None] - np.arange(k.shape[-2])


def plain(q, k, v):
    return softmax(q @ k.swapaxes(-1, -2) / math.sqrt(q.shape[-1])) @ v


def causal(q, k, v):
    return softmax(np.where(distance(q, k) >= 0, q @ k.mT * 0.3, -np.inf)) @ v


def unbatched(q, k, v):
    return softmax((q[0, 0] * 0.3) @ k[0, 0].T) @ v[0, 0]


def heads_inside(q, k, v):
    q, k, v = (x.swapaxes(1, 2) for x in (q, k, v))
    return np.einsum("bqkh,bkhd->bqhd", softmax(np.einsum("bqhd,bkhd->bqkh", q, k), 2), v)


def keys_first(q, k, v):
    return (v.mT @ softmax(k @ q.mT, -2)).mT


def promoted(q, k, v):
    return softmax(q @ k.mT / np.sqrt(q.shape[-1])) @ v


def in_place(q, k, v, scale):
    s = q @ k.mT
    s *= scale
    s[..., np.triu(np.ones((T, S), bool), 1)] = -np.inf
    s -= s.max(-1, initial=-np.inf)[..., None]
    np.exp(s, out=s)
    s /= s.sum(-1)[..., None]
    return s @ v


def no_maximum(q, k, v):
    e = np.exp(q @ k.mT)
    return e / e.sum(-1, keepdims=True) @ v


def divided_after(q, k, v, mask):
    s = np.where(mask, q @ k.mT, -np.inf)
    e = np.exp(s - s.max(-1, keepdims=True))
    return (e @ v) * (1 / e.sum(-1, keepdims=True))


def by_logsumexp(q, k, v):
    s = q @ k.mT
    top = s.max(-1, keepdims=True)
    logsumexp = top + np.log(np.exp(s - top).sum(-1, keepdims=True))
    return np.exp(s - logsumexp) @ v, logsumexp


def by_scipy(q, k, v):
    return scipy.special.softmax(q @ k.mT, axis=-1) @ v, np.exp(scipy.special.log_softmax(-q @ k.mT, axis=-1)) @ v


def by_scipys_logsumexp(q, k, v, mask):
    s = np.where(mask, q @ k.mT, -np.inf)
    return np.exp(s - scipy.special.logsumexp(s, axis=-1, keepdims=True)) @ v


def scaled_after_maximum(q, k, v):
    s = q @ k.mT
    e = np.exp((s - s.max(-1, keepdims=True)) / 3)
    return e / e.sum(-1, keepdims=True) @ v


def guarded(q, k, v, mask):
    s = np.where(mask, q @ k.mT, -np.inf)
    e = np.exp(s - np.maximum(s.max(-1, keepdims=True), -1e30))
    return e / (e.sum(-1, keepdims=True) + 1e-9) @ v


def zeroed_after(q, k, v, mask):
    return np.where(mask, softmax(np.where(mask, q @ k.mT, -np.inf)), 0) @ v


def multiplied_mask(q, k, v, mask):
    s = q @ k.mT
    e = np.exp(s - s.max(-1, keepdims=True)) * mask
    return e / e.sum(-1, keepdims=True) @ v


def multiplied_numbers(q, k, v, bias):
    s = q @ k.mT
    e = np.exp(s - fs.stop_gradient(s.max(-1, keepdims=True))) * abs(bias)
    return e / (e.sum(-1, keepdims=True) + 0.5) @ v


def one_maximum(q, k, v):
    s = q @ k.mT
    e = np.exp(s - s.max())
    return e / e.sum(-1, keepdims=True) @ v


def finite_mask(q, k, v, mask):
    return softmax(np.where(mask, q @ k.mT, float(finfo(q.dtype).min))) @ v


def finite_causal(q, k, v):
    return softmax(np.where(np.tri(T, S) == 0, -1e9, q @ k.mT)) @ v


def finite_with_empty_rows(q, k, v):
    return softmax(np.where(distance(q, k) >= 3, q @ k.mT, -1e9)) @ v


def added_infinity(q, k, v):
    return softmax(q @ k.mT + np.triu(np.full((T, S), -np.inf, q.dtype), 1)) @ v


def added_finite(q, k, v):
    return softmax(q @ k.mT / 4 + (1 - np.tri(T, S, dtype=q.dtype)) * -1e10) @ v


def biased(q, k, v, bias):
    return softmax(q @ k.mT + bias) @ v


def alibi_capped_window(q, k, v, each):
    far = distance(q, k)
    s = 5 * np.tanh(q @ k.mT / 5) - each * far.astype(q.dtype)
    return softmax(np.where((far >= 0) & (far < 9), s, -np.inf)) @ v


def with_sink(q, k, v, each):
    s = q @ k.mT
    top = np.maximum(s.max(-1, keepdims=True), each)
    e = np.exp(s - top)
    return e / (e.sum(-1, keepdims=True) + np.exp(each - top)) @ v


def two_products(q, k, v):
    return softmax(q[..., :8] @ k[..., :8].mT + q[..., 8:] @ k[:, :1, :, 8:].mT) @ v


def repeated_heads(q, k, v):
    return causal(q, *(np.repeat(x[:, :2], 2, axis=1) for x in (k, v)))


def regrouped_heads(q, k, v, bias):
    s = (q.reshape(2, 2, 2, T, D) @ k[:, :2, None].mT).reshape(2, 4, T, S) + bias
    return softmax(s).reshape(2, 2, 2, T, S) @ v[:, :2, None]


def one_key_head(q, k, v):
    return causal(q, k[:, :1], v[:, :1])


def library(q, k, v, mask, length):
    return fs.nn.attention(q, k[:, :2], v[:, :2], mask=mask, causal=True, window=40, length=length)


def with_dropout(q, k, v, key):
    return fs.nn.attention(q, k, v, causal=True, dropout=0.25, key=key)


def mapped(q, k, v):
    return fs.vmap(fs.vmap(causal), in_axes=(0, None, None))(q, k[0], v[0])


def scanned(q, k, v):
    hidden = distance(q, k) < 0
    return fs.scan(lambda c, x: (c, softmax(np.where(hidden, -np.inf, x[0] @ x[1].mT)) @ x[2]), 0, (q, k, v))[1]


def merged_halves(q, k, v):
    def part(k, v):
        s = q @ k.mT
        top = fs.stop_gradient(s.max(-1, keepdims=True))
        e = np.exp(s - top)
        return e @ v, e.sum(-1, keepdims=True), top

    (a, l, m), (b, n, p) = part(k[..., :35, :], v[..., :35, :]), part(k[..., 35:, :], v[..., 35:, :])  # noqa: E741
    return (a + b * np.exp(p - m)) / (l + n * np.exp(p - m))


COMMON = [in_place, added_finite]
SPELLINGS = [
    *(*COMMON, causal, library),
    *(plain, unbatched, heads_inside, keys_first, promoted, no_maximum, divided_after, by_logsumexp, by_scipy),
    *(by_scipys_logsumexp, scaled_after_maximum, guarded, zeroed_after, multiplied_mask, finite_mask, finite_causal),
    *(finite_with_empty_rows, added_infinity, biased, alibi_capped_window, with_sink, two_products, repeated_heads),
    *(regrouped_heads, one_key_head, with_dropout, mapped, scanned, merged_halves),
    *(multiplied_numbers, one_maximum),
]


def arguments_for(function, dtype=np.float32):
    rng = np.random.default_rng(0)
    shapes = {"q": (2, 4, T, D), "k": (2, 4, S, D), "v": (2, 4, S, E), "bias": (4, T, S), "each": (4, 1, 1)}
    named = {name: rng.standard_normal(shape).astype(dtype) for name, shape in shapes.items()}
    mask = rng.random((2, 1, T, S)) < 0.7
    mask[0, 0, T // 7] = False
    named |= {"mask": mask, "scale": 0.4, "length": 61, "key": fs.random.key(1)}
    return [named[name] for name in inspect.signature(function).parameters]


def assert_close(actual, expected, tolerance=2e-5):
    for x, y in zip(fs.tree.leaves(actual), fs.tree.leaves(expected), strict=True):
        assert (x.dtype, x.shape) == (y.dtype, y.shape)
        np.testing.assert_allclose(x.astype(float), y.astype(float), rtol=tolerance, atol=tolerance)


def with_numpy(function, *arguments):
    with fs.eager(), np.errstate(all="ignore"):
        return function(*arguments)


def chains(program):
    return [kernel for kernel in program.kernels if kernel.kind == "chain"]


def assert_stores_no_scores(program):
    assert chains(program), program.explain()
    for output in (output for kernel in program.kernels for output in kernel.outputs):
        sizes = re.search(r"\[(.*)\]", output)[1].split(",")
        assert not ({str(T), str(S)} <= set(sizes) and output.startswith("float")), program.explain()


def gradient_of(function):
    def gradient(q, k, v, *rest):
        def loss(q, k, v):
            return sum(np.where(np.isfinite(y), np.sin(y), 0).sum() for y in fs.tree.leaves(function(q, k, v, *rest)))

        return fs.grad(loss, (0, 1, 2))(q, k, v)

    return gradient


@pytest.fixture(autouse=True)
def short_rows_count_as_long(monkeypatch):
    monkeypatch.setattr("fusile.passes.idioms.attention.search._WORTH_SKIPPING", T)


@pytest.fixture
def by_ordinary_rules(monkeypatch):
    """Runs a function on NumPy, with no rule for attention's gradient."""

    def run(function, *arguments):
        with monkeypatch.context() as patch:
            patch.setattr("fusile.passes.differentiate.checkpoint_attention", lambda w, body: body)
            return with_numpy(function, *arguments)

    return run


def mostly_slow(quick, functions=SPELLINGS):
    return [pytest.param(f, marks=() if f in quick else pytest.mark.slow, id=f.__name__) for f in functions]


@pytest.mark.parametrize("function", mostly_slow(COMMON))
def test_a_spelling_gives_numpys_answer(function, target):
    arguments, jitted = arguments_for(function), fs.jit(function)
    assert_close(jitted(*arguments), with_numpy(function, *arguments))
    assert_stores_no_scores(jitted.compile(*arguments))


@pytest.mark.parametrize("function", mostly_slow([]))
def test_a_spelling_for_one_query(function, target, monkeypatch):
    monkeypatch.setitem(globals(), "T", 1)
    monkeypatch.setattr("fusile.passes.idioms.attention.chains._CPU_PIECE", 32)
    arguments = arguments_for(function)
    assert_close(fs.jit(function)(*arguments), with_numpy(function, *arguments))


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("heads", "groups", "queries", "keys", "width", "dtype"),
    [
        (3, 1, 1, 2100, 12, np.float32),
        slow(2, 2, 1, 2100, 72, np.float16),
        slow(4, 2, 2, 333, 5, np.float64),
        slow(8, 1, 1, 2500, 16, bfloat16),
        slow(1, 1, 20, 4100, 130, np.float32),
    ],
)
def test_decoding_reads_only_the_filled_part_of_a_cache(heads, groups, queries, keys, width, dtype, target):
    def attend(q, k, v, length):
        return fs.nn.attention(q, k, v, causal=True, length=length)

    rng, jitted = np.random.default_rng(0), fs.jit(attend)
    q = rng.standard_normal((heads, queries, width)).astype(dtype)
    k, v = rng.standard_normal((2, groups, keys, width)).astype(dtype)
    for length in (0, keys - 1):
        expected = with_numpy(attend, q, k, v, length)
        assert_close(jitted(q, k, v, length), expected, max(2e-5, 2 * float(finfo(dtype).eps)))
    k[:, 1024:], v[:, 1024:] = np.nan, np.nan
    assert np.isfinite(jitted(q, k, v, 300).astype(float)).all()
    assert ("pieces of the keys" in jitted.compile(q, k, v, 1).explain()) == (keys > 2048)


@pytest.mark.parametrize("order", ["C", slow("F"), slow("transposed")])
def test_few_queries_in_any_layout_and_for_any_number_of_keys(order):
    jitted, rng = fs.jit(plain, dynamic={"q": {1: "T"}, "k": {1: "S"}, "v": {1: "S"}}), np.random.default_rng(0)
    for queries, keys in [(3, 300), (1, 1), (9, 77)]:
        q, k, v = (rng.standard_normal((2, n, 19), np.float32) for n in (queries, keys, keys))
        k, v = (x.mT.copy().mT if order == "transposed" else x.copy(order) for x in (k, v))
        assert_close(jitted(q, k, v), plain(q, k, v))


@pytest.mark.parametrize("function", mostly_slow([library]))
def test_a_gradient_stores_no_scores(function, target, by_ordinary_rules):
    arguments, jitted = arguments_for(function), fs.jit(gradient_of(function))
    assert_close(jitted(*arguments), by_ordinary_rules(gradient_of(function), *arguments), 2e-4)
    assert_stores_no_scores(jitted.compile(*arguments))


@pytest.mark.parametrize("function", mostly_slow([causal], [causal, plain, no_maximum, library, added_finite]))
def test_scores_that_are_not_finite_or_are_huge(function, target):
    q, k, *rest = arguments_for(function)
    q[0, 0, 30, 0], q[0, 1, 31, 0], q[0, 2, 32], k[1, 0, 0, 0] = np.nan, np.inf, 0, -np.inf
    q[1, 2, 33] *= 1e12  # No finite mask hides anything from this query.
    assert_close(fs.jit(function)(q, k, *rest), with_numpy(function, q, k, *rest), 1e-4)


@pytest.mark.parametrize("dtype", [np.float16, slow(bfloat16)])
@pytest.mark.parametrize("function", mostly_slow([], [causal, library, finite_mask, divided_after]))
def test_halves(function, dtype, target):
    arguments, tolerance = arguments_for(function, dtype), 30 * float(finfo(dtype).eps)
    for each in (function, gradient_of(function)):
        assert_close(fs.jit(each)(*arguments), with_numpy(each, *arguments), tolerance)
        assert_stores_no_scores(fs.jit(each).compile(*arguments))


@pytest.mark.parametrize("function", mostly_slow([], [causal, library, repeated_heads, finite_mask]))
def test_symbolic_sizes(function, target):
    q, k, v, *rest = arguments_for(function)
    dynamic = {0: {0: "B", 2: "T"}, 1: {0: "B", 2: "S"}, 2: {0: "C", 2: "R"}}
    for each in (function, gradient_of(function)):
        jitted = fs.jit(each, dynamic=dynamic)
        for queries in (T, 1, 0):
            given = q[:, :, :queries], k, v, *(x[:, :, :queries] if np.ndim(x) == 4 else x for x in rest)
            given = [np.ascontiguousarray(x) if np.ndim(x) else x for x in given]
            assert_close(jitted(*given), with_numpy(each, *given), 2e-4)
        assert len(chains(jitted.compile(q, k, v, *rest))) >= (1 if each is function else 2)


def test_a_zero_cotangent_wins_over_a_row_of_nan(by_ordinary_rules):
    q, k, v = arguments_for(causal)
    q[0, 0, 7], k[1, 1, 50] = np.nan, np.inf
    gradient = gradient_of(causal)
    found = fs.jit(gradient)(q, k, v)
    assert all(np.isfinite(x).all() for x in found)
    assert_close(found, by_ordinary_rules(gradient, q, k, v), 2e-4)


def test_rows_that_a_test_of_their_maximum_drops_beside_a_gate_of_zero(by_ordinary_rules):
    def gated(q, k, v, gate):
        s = q @ k.mT
        return (np.where(np.isfinite(s.max(-1, keepdims=True)), softmax(s), 0) * gate) @ v

    q, k, v = arguments_for(plain)
    q[0, 0, 7], gate = np.nan, np.arange(T, dtype=np.float32)[:, None] % 2
    assert_close(fs.jit(gated)(q, k, v, gate), with_numpy(gated, q, k, v, gate))
    assert_stores_no_scores(fs.jit(gated).compile(q, k, v, gate))
    gradient = fs.grad(lambda gate: gated(q, k, v, gate).sum())
    assert_close(fs.jit(gradient)(gate), by_ordinary_rules(gradient, gate), 2e-4)


def loss(q, k, v, bias=0, scale=0.3):
    return np.sin(softmax(np.where(distance(q, k) >= 0, q @ k.mT * scale + bias, -np.inf)) @ v).sum()


def leaky(q, k, v):
    s = q @ k.mT
    e = np.exp(s - s.max(-1, keepdims=True))
    return np.sin(e / (e.sum(-1, keepdims=True) + 1) @ v).sum()


DERIVATIVES = {
    "bias and scale": lambda q, k, v, bias: fs.grad(loss, (0, 3, 4))(q, k, v, bias, 0.3),
    "only values": lambda q, k, v: fs.grad(loss, 2)(q, k, v),
    "reverse twice": lambda q, k, v: fs.grad(lambda k: (fs.grad(loss)(q, k, v) ** 2).sum())(k),
    "forward over reverse": lambda q, k, v: fs.jvp(lambda q: fs.grad(loss, 1)(q, k, v), (q,), (q,)),
    "forward": lambda q, k, v: fs.jvp(causal, (q, k, v), (q, k, v)),
    "mapped": lambda q, k, v: fs.vmap(fs.grad(loss, (0, 1, 2)), in_axes=(0, None, 0))(q, k[0], v),
    "checkpoint": lambda q, k, v: fs.grad(fs.checkpoint(loss), (0, 1, 2))(q, k, v),
    "in a branch": lambda q, k, v: fs.grad(lambda q: fs.cond(q[0, 0, 0, 0] < 9, loss, leaky, q, k, v))(q),
    "through the maximum": lambda q, k, v: fs.grad(leaky, (0, 1))(q, k, v),
}


@pytest.mark.parametrize("name", [name if name == "through the maximum" else slow(name) for name in DERIVATIVES])
def test_other_derivatives(name, by_ordinary_rules):
    function = DERIVATIVES[name]
    arguments = arguments_for(function, np.float64)
    expected = by_ordinary_rules(function, *arguments)
    assert_close(fs.jit(function)(*arguments), expected, 1e-10)
    assert_close(with_numpy(function, *arguments), expected, 1e-10)


CHOICES = {
    "sum": lambda a, total, top: a / np.where(total > 4, 2, total),
    "least sum": lambda a, total, top: a / total * np.maximum(total, 3),
    "maximum": lambda a, total, top: a / total + (np.maximum(top, 7) - top),
    "either": lambda a, total, top: np.where(top > 7, a / total, -a / total),
}


@pytest.mark.parametrize("name", CHOICES)
def test_a_choice_that_depends_on_the_maximum_is_no_guard(name, by_ordinary_rules):
    def function(q, k, v):
        s = q @ k.mT
        top = s.max(-1, keepdims=True)
        e = np.exp(s - top) * (distance(q, k) >= -40)
        return CHOICES[name](e @ v, e.sum(-1, keepdims=True), top)

    arguments = arguments_for(function, np.float64)
    for each in (function, gradient_of(function)):
        assert_close(with_numpy(each, *arguments), by_ordinary_rules(each, *arguments), 1e-10)
    assert_close(fs.jit(function)(*arguments), function(*arguments), 1e-10)


@pytest.mark.slow
def test_a_long_sequence_needs_no_array_of_queries_by_keys():
    def step(layer, x, key):
        return fs.grad(lambda layer: (fs.nn.apply(layer, x, key=key)[0] ** 2).sum())(layer)

    key, x = fs.random.key(0), np.zeros((1, 16384, 32), np.float32)
    program = fs.jit(step).compile(fs.nn.MultiHeadAttention(32, 2, causal=True, dropout=0.1, key=key), x, key)
    shapes = (re.search(r"\[(.*)\]", output)[1] for kernel in program.kernels for output in kernel.outputs)
    assert max(math.prod(map(int, filter(None, shape.split(",")))) for shape in shapes) <= 3 * x.size


def weights_too(q, k, v):
    weights = softmax(q @ k.mT)
    return weights @ v, weights


NEAR_MISSES = {
    "also used elsewhere": weights_too,
    "not along the axis of the keys": lambda q, k, v: softmax(q @ k.mT, -2) @ v,
    "`sqrt` after `exp`": lambda q, k, v: np.sqrt(softmax(q @ k.mT)) @ v,
    "one element": lambda q, k, v: softmax(q @ k.mT) @ v[0, 0, :, 0],
    "so few": lambda q, k, v: plain(q, k[:, :, :8], v[:, :, :8]),
    "wider than": lambda q, k, v: plain(q, k, np.concatenate([v] * 30, -1)),
}


@pytest.mark.parametrize("reason", NEAR_MISSES)
def test_a_near_miss_is_explained(reason):
    program = fs.jit(NEAR_MISSES[reason]).compile(*arguments_for(plain), target="cpu")
    assert not chains(program)
    assert re.search(rf"not matched as attention at test_attention_idiom.py:\d+: .*{reason}", program.explain())


def test_a_gated_activation_is_no_attention():
    x = np.ones((64, 64), np.float32)
    assert not chains(fs.jit(lambda x, w, u: fs.nn.silu(x @ w) @ u).compile(x, x, x))


def test_a_classifier_is_no_near_miss():
    def step(w, u, x, y):
        return fs.grad(lambda w, u: fs.nn.cross_entropy(fs.nn.silu(x @ w) @ u, y), (0, 1))(w, u)

    x = np.ones((64, 64), np.float32)
    assert "attention" not in fs.jit(step).compile(x, x, x, np.zeros(64, int)).explain().replace("test_attention", "")


def test_a_finite_mask_over_scores_that_pass_through_integers():
    def rectified(q):
        s = q @ q.mT
        return softmax(np.where(np.tri(256, dtype=bool), s * (s > 0).astype(np.int8), -1e9)) @ q

    q = np.random.default_rng(0).standard_normal((256, 8), np.float32)
    np.testing.assert_allclose(fs.jit(rectified)(q), rectified(q), atol=1e-4)

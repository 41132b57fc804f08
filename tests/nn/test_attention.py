import numpy as np
import pytest

import fusile as fs
from fusile import nn
from tests.nn import pytorch
from tests.nn.pytorch import assert_close, both_ways, check_against, load_torch, seeds, slow
from tests.oracle import assert_same, bfloat16

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")
KEY = fs.random.key(0)
Q, K, V = np.random.default_rng(0).normal(size=(3, 2, 4, 5, 6)).astype(np.float32)


def check_case(seed, compiled):
    rng, torch = np.random.default_rng(seed), load_torch()
    kv_heads, share, queries, keys, depth, width = rng.integers(1, [4, 4, 7, 7, 6, 6]).tolist()
    batch, dtype = [(), (2,), (2, 3)][rng.integers(3)], rng.choice(["float32", "float64"])
    shapes = (kv_heads * share, queries, depth), (kv_heads, keys, depth), (kv_heads, keys, width)
    arrays = [rng.normal(size=batch + shape).astype(dtype) for shape in shapes]
    drawn = {"causal": True, "window": int(rng.integers(1, 4)), "length": int(rng.integers(keys + 1)), "scale": 0.7}
    options = {name: value for name, value in drawn.items() if rng.random() < 0.4}
    end, visible = options.get("length", keys), np.zeros((queries, keys), bool)
    for i, place in enumerate(range(end - queries, end)):
        for j in range(end):
            visible[i, j] = abs(place - j) < options.get("window", 99) and (j <= place or "causal" not in options)
    shape = [size if rng.random() < 0.6 else 1 for size in (*batch, kv_heads * share, queries, keys)]
    kept, kind = np.asarray(rng.random(shape[rng.integers(len(shape)) :]) < 0.7), rng.integers(3)
    if kind == 1:
        options["mask"], visible = kept, visible & kept
    elif kind == 2:
        arrays.append(np.where(kept, rng.normal(size=kept.shape), -np.inf).astype(dtype))

    def ours(q, k, v, added=None):
        return nn.attention(q, k, v, **{"mask": added, **options})

    def theirs(q, k, v, added=0):
        mask = torch.tensor(np.where(visible, 0, -np.inf).astype(dtype)) + added
        sdpa = torch.nn.functional.scaled_dot_product_attention
        return sdpa(q, k, v, mask, scale=options.get("scale"), enable_gqa=True)

    check_against(ours, theirs, arrays, compiled, f"{batch} {shapes} {options}")


def test_values():
    for seed in range(200):
        check_case(seed, compiled=False)


@seeds(1, 60)
def test_gradients(seed):
    check_case(seed, compiled=True)


def test_a_query_that_sees_no_key():
    def loss(q, k, v):
        y = nn.attention(q, k[..., :3, :], v[..., :3, :], causal=True)
        return y.sum(), y

    (dq, dk, dv), y = fs.grad(loss, (0, 1, 2), has_aux=True)(Q, K, V)
    assert not y[..., :2, :].any() and not dq[..., :2, :].any() and y[..., 2:, :].all()
    assert all(np.isfinite(gradient).all() for gradient in (dq, dk, dv))


@both_ways
def test_no_keys_at_all(wrap):
    assert_same(wrap(nn.attention)(Q, K[..., :0, :], V[..., :0, :]), np.zeros_like(Q))


@both_ways
def test_a_nan_spreads_only_from_a_visible_key(wrap):
    k = K.copy()
    k[..., 3, :] = np.nan
    y = wrap(nn.attention)(Q, k, V, causal=True)
    assert np.isnan(y[..., 3:, :]).all() and np.isfinite(y[..., :3, :]).all()


@both_ways
@pytest.mark.parametrize("dtype", [np.float16, slow(bfloat16)])
def test_scores_beyond_float16(wrap, dtype):
    q, k, v = (300 * Q).astype(dtype), (300 * K).astype(dtype), V.astype(dtype)
    expected = nn.attention(*[x.astype(np.float64) for x in (q, k, v)], causal=True)
    assert_same(wrap(nn.attention)(q, k, v, causal=True), expected.astype(dtype))


@both_ways
def test_dropout(wrap):
    v, run = np.broadcast_to(np.eye(5, dtype=np.float32), (2, 2, 5, 5)), wrap(nn.attention)
    weights, kept = nn.attention(Q, K[:, :2], v, dropout=0.25), fs.random.bernoulli(KEY, 0.75, (2, 4, 5, 5))
    assert_close(weights.sum(-1), np.ones((2, 4, 5), np.float32))
    assert_close(run(Q, K[:, :2], v, dropout=0.25, key=KEY), weights * kept / 0.75)
    assert not nn.attention(Q, K, V, dropout=1, key=KEY).any()


def test_a_length_is_a_run_time_value():
    program = fs.jit(lambda q, length: nn.attention(q, K, V, causal=True, length=length)).compile(Q[..., :2, :], 5)
    for length in (0, 1, 4):
        expected = nn.attention(Q[..., :2, :], K[..., :length, :], V[..., :length, :], causal=True)
        assert_close(program(Q[..., :2, :], length), expected)
    with pytest.raises(fs.Error, match="`length` must be from 0 to the number of keys, but is 6"):
        program(Q[..., :2, :], 6)


def test_attention_is_its_formula():
    def by_hand(q, k, v):
        scores = q @ k.mT * 0.5
        rows = np.arange(5)[:, None]
        scores = np.where(np.arange(5) <= rows, scores, -np.inf)
        top = fs.stop_gradient(scores.max(-1, keepdims=True))
        e = np.exp(scores - np.where(top == -np.inf, 0, top))
        total = e.sum(-1, keepdims=True)
        return e / np.where(total == 0, 1, total) @ v

    ours = pytorch.optimized(lambda q, k, v: nn.attention(q, k, v, causal=True, scale=0.5), Q, K, V)
    assert ours == pytorch.optimized(by_hand, Q, K, V)


@both_ways
@pytest.mark.parametrize(
    "changed, words",
    [
        ({"q": Q[0, 0]}, "arrays of shape"),
        ({"q": Q[..., :2]}, "as many features"),
        ({"v": V[..., :2, :]}, "differ only in their last axis"),
        ({"q": Q[:, :3]}, "a multiple of that in k"),
        ({"q": Q[[0, 0, 0]]}, "batch axes that broadcast"),
        ({"k": K > 0}, "takes floats"),
        ({"mask": np.ones((5, 5), int)}, "mask of bools or floats"),
        ({"mask": np.ones((2, 5), bool)}, r"mask that broadcasts to the scores' shape \(2, 4, 5, 5\)"),
        ({"window": 0}, "`window` must be at least 1"),
        ({"length": np.array([1, 2])}, "one integer as `length`"),
        ({"length": -1}, "`length` must be from 0"),
        ({"dropout": 1.5}, "`dropout` must be from 0 to 1"),
    ],
)
def test_misuse(wrap, changed, words):
    with pytest.raises(fs.Error, match=words):
        wrap(nn.attention)(**{"q": Q, "k": K, "v": V, **changed})


def test_a_mask_that_broadcasts_leaves_a_symbolic_size_free_to_be_1():
    def padded(x, mask):
        return fs.nn.attention(x, x, x, mask=mask[None, None, None, :])

    program = fs.jit(padded).compile(fs.Spec(("B", 2, "T", 4), "float32"), fs.Spec(("T",), "bool"))
    x = np.arange(8, dtype=np.float32).reshape(1, 2, 1, 4)
    assert np.array_equal(program(x, np.ones(1, bool)), x)

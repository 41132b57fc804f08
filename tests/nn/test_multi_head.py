import numpy as np
import pytest

import fusile as fs
from fusile import nn
from tests.nn import pytorch
from tests.nn.pytorch import assert_close, both_ways, check_against, load_torch, slow
from tests.oracle import bfloat16

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")
KEY = fs.random.key(0)
X = np.random.default_rng(0).normal(size=(3, 7, 8)).astype(np.float32)
DECODER = nn.MultiHeadAttention(8, 4, kv_heads=2, head_width=4, causal=True, window=4, rotary=True, key=KEY)
decode = nn.MultiHeadAttention.decode


def test_cross_attention_against_pytorch():
    torch, kept = load_torch(), np.arange(5) < np.array([[5], [2], [4]])
    layer = nn.MultiHeadAttention(8, 2, context_width=6, causal=True, key=KEY)
    reference, paths = torch.nn.MultiheadAttention(8, 2, kdim=6, vdim=6, batch_first=True), list(nn.parameters(layer))

    def ours(x, context, *arrays):
        return nn.replace(layer, dict(zip(paths, arrays)))(x, context, mask=kept[:, None, None, :])

    def theirs(x, context, *tensors):
        given = dict(zip(paths, tensors))
        state = {f"{name}_proj_weight": given.pop(f"{name}_proj.weight") for name in "qkv"}
        state["in_proj_bias"] = torch.cat([given.pop(f"{name}_proj.bias") for name in "qkv"])
        masks = {"key_padding_mask": torch.tensor(~kept), "attn_mask": torch.tensor(~np.tri(3, 5, 2, bool))}
        return torch.func.functional_call(reference, state | given, (x, context, context), masks)[0]

    check_against(ours, theirs, [X[:, :3], X[:, 2:, :6], *nn.parameters(layer).values()])


@pytest.mark.slow
def test_the_layer_is_its_formula():
    def by_hand(layer, x):
        q, k, v = (p(x).reshape(3, 7, -1, 4).swapaxes(1, 2) for p in (layer.q_proj, layer.k_proj, layer.v_proj))
        positions = np.arange(7)
        y = nn.attention(nn.rotary(q, positions), nn.rotary(k, positions), v, causal=True, window=4)
        return layer.out_proj(y.swapaxes(1, 2).reshape(3, 7, 16))

    assert pytorch.optimized(lambda layer, x: layer(x), DECODER, X) == pytorch.optimized(by_hand, DECODER, X)


@pytest.mark.parametrize("check", [slow(pytorch.check_every_way), slow(pytorch.check_interpreted)])
def test_ways_to_run(check):
    check(DECODER, X)


@pytest.mark.slow
def test_a_symbolic_length():
    program = fs.jit(DECODER).compile(fs.Spec(("B", "T", 8), "float32"))
    for length in (1, 2, 7):
        assert_close(program(X[:, :length]), DECODER(X[:, :length]))


@both_ways
@pytest.mark.parametrize("dtype", [np.float16, slow(bfloat16)])
def test_halves(wrap, dtype):
    layer, x = fs.tree.map(lambda array: array.astype(dtype), (DECODER, X))
    assert_close(wrap(decode)(layer, x, layer.new_cache(8, 3))[0], DECODER(X).astype(dtype))


def test_dropout_needs_a_key():
    layer = nn.replace(DECODER, dropout=0.5)
    assert_close(layer(X), DECODER(X))
    assert np.abs(nn.apply(layer, X, key=KEY)[0] - layer(X)).max() > 0.1


def test_decoding_in_chunks_leaves_each_cache_as_it_was():
    empty = DECODER.new_cache(7)
    first, cache = DECODER.decode(X[0, :3], empty)
    rest, full = DECODER.decode(X[0, 3:], cache)
    assert_close(np.concatenate([first, rest]), DECODER(X)[0])
    assert (empty.length, cache.length, full.length, full.capacity) == (0, 3, 7, 7)
    assert not empty.keys.any() and not cache.values[:, 3:].any() and not nn.parameters(full)


@pytest.mark.parametrize("target", ["cpu", slow("triton-interpreter")])
def test_one_program_decodes_every_token_in_place(target):
    traces = []

    @fs.jit(donate="cache", target=target)
    def step(layer, x, cache):
        traces.append(None)
        return layer.decode(x, cache)

    cache = first = DECODER.new_cache(7, 3)
    for t in range(7):
        y, cache = step(DECODER, X[:, t : t + 1], cache)
        assert_close(y[:, 0], DECODER(X)[:, t])
    assert len(traces) == 1 and cache.keys is first.keys and cache.values is first.values
    assert "writes  float32[3,2,7,4] in result" not in step.compile(DECODER, X[:, :1], cache).explain()
    with pytest.raises(ValueError, match="KVCache has no room for 8 positions.\nFix: give it more capacity"):
        step(DECODER, X[:, :1], cache)


@pytest.mark.slow
def test_decoding_in_a_loop():
    def run(x):
        return fs.scan(lambda cache, token: DECODER.decode(token[None], cache)[::-1], DECODER.new_cache(9), x)[1][:, 0]

    assert_close(fs.vmap(run)(X), DECODER(X))


def test_left_padding():
    starts = np.array([[0], [2], [5]])
    mask, positions = (np.arange(9) >= starts)[:, None, None], np.arange(7) - starts
    y, _ = DECODER.decode(X, DECODER.new_cache(9, 3), mask=mask, positions=positions)
    for row, (start,) in enumerate(starts):
        assert_close(y[row, start:], DECODER(X[row, start:]))


@pytest.mark.parametrize(
    "options, words",
    [
        ({"heads": 3}, "`width` must be a multiple of heads=3"),
        ({"heads": 0}, "`heads` must be at least 1"),
        ({"kv_heads": 3}, "`heads` must be a multiple of kv_heads=3"),
        ({"heads": 8, "rotary": True}, "even width"),
        ({"rotary": 500}, "rotary_base"),
        ({"window": 0}, "`window` must be at least 1"),
        ({"dropout": -0.1}, "`dropout` must be from 0 to 1"),
    ],
)
def test_bad_options(options, words):
    with pytest.raises(fs.Error, match=words):
        nn.MultiHeadAttention(**{"width": 8, "heads": 4, **options}, key=KEY)


@both_ways
def test_bad_input(wrap):
    plain = nn.MultiHeadAttention(8, 2, key=KEY)
    for function, words in [
        (lambda x: nn.Sequential(plain)(x[..., :5]), "Linear at `0.q_proj` takes 8 features"),
        (lambda x: nn.Sequential(plain)(x[0, 0]), "MultiHeadAttention at `0` takes the shape"),
        (lambda x: plain(x, KEY), "pass a key as key="),
        (lambda x: plain(x, x[:2]), "cannot match the batch"),
        (lambda x: plain(x, mask=x[..., 0] > 0), "MultiHeadAttention takes a mask that broadcasts"),
        (lambda x: plain(x, positions=np.arange(7)), "no use for `positions`"),
        (lambda x: plain.decode(x, plain.new_cache(9, 3)), "is not causal"),
        (lambda x: DECODER(x, x), "takes no context"),
        (lambda x: DECODER(x, positions=np.arange(6)), "takes 7 positions"),
        (lambda x: DECODER.decode(x, None), "new_cache"),
        (lambda x: DECODER.decode(x, DECODER.new_cache(9)), r"shape \(2, 9, 4\) cannot take keys"),
        (lambda x: DECODER.decode(x, DECODER.new_cache(6, 3)), "no room for 7 positions"),
    ]:
        with pytest.raises(fs.Error, match=words):
            wrap(function)(X)


def test_a_mask_for_each_example_is_not_taken_for_one_for_each_head():
    layer, mask = nn.MultiHeadAttention(8, 3, head_width=2, key=KEY), X[..., :7] > 0
    with pytest.raises(fs.Error, match="for each example or for each head"):
        layer(X, mask=mask)
    each = np.stack([layer(x, mask=own) for x, own in zip(X, mask)])
    assert_close(layer(X, mask=mask[..., None, :, :]), each)
    assert_close(layer(X, mask=mask[None])[0], layer(X[0], mask=mask))
    assert_close(layer(X, mask=mask[:1])[0], each[0])


def test_the_least_float_hides_a_key():
    layer, seen = nn.MultiHeadAttention(8, 2, key=KEY), np.tri(7, dtype=bool)
    assert_close(layer(X, mask=np.where(seen, 0, np.finfo(np.float64).min)), layer(X, mask=seen))

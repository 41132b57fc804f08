"""Each variant of attention against a loop over positions in float64."""

import re
import runpy
from pathlib import Path

import numpy as np
import pytest
from scipy.special import expit, softmax

import fusile as fs
from fusile import nn
from fusile.passes.report import traffic
from tests.nn.layer_checks import KEY, normal
from tests.nn.pytorch import assert_close, check_every_way, check_interpreted, load_torch, slow
from tests.oracle import bfloat16
from tests.test_decoding import temporary_bytes

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")
WIDE = {"dtype": np.float64, "key": KEY}
LATENT = {"head_width": 3, "value_width": 5, "rotary_width": 2, "causal": True}
CAUSAL = {
    "gated": lambda **given: nn.GatedAttention(8, 4, kv_heads=2, causal=True, rotary=True, **given),
    "linear": lambda **given: nn.LinearAttention(8, 2, causal=True, **given),
    "latent": lambda **given: nn.MultiHeadLatentAttention(8, 8, 4, kv_heads=4, latents=2, q_rank=6, **LATENT, **given),
    "delta": lambda **given: nn.GatedDeltaNet(8, 4, key_heads=2, head_width=3, value_width=5, **given),
}
LAYERS = CAUSAL | {"window": lambda **given: nn.ShiftedWindowAttention(8, 2, (4,), 1, **given)}


@pytest.fixture
def eagerly():
    with fs.eager():
        yield


def close(actual, expected, tolerance=1e-11):
    assert actual.shape == expected.shape
    np.testing.assert_allclose(actual.astype(float), expected, rtol=0, atol=tolerance * np.abs(expected).max())


def heads_of(x, heads):
    return x.reshape(*x.shape[:-1], heads, -1)


def attended(q, k, v, bias=0):
    return softmax(k @ q / np.sqrt(len(q)) + bias) @ v


def rms(x, norm):
    return x / np.sqrt(np.mean(x * x, -1, keepdims=True) + norm.eps) * norm.weight


def start_of(layer, batch):
    return layer.new_state(batch) if hasattr(layer, "new_state") else layer.new_cache(80, batch)


@pytest.mark.parametrize("headwise", [False, True])
def test_gated_attention(headwise):
    layer, x = nn.GatedAttention(12, 4, kv_heads=2, causal=True, headwise=headwise, **WIDE), normal(5, 12)
    q, k, v = heads_of(layer.q_proj(x), 4), heads_of(layer.k_proj(x), 2), heads_of(layer.v_proj(x), 2)
    gate, y = expit(heads_of(layer.gate_proj(x), 4)), np.zeros((5, 4, 3))
    for t, h in np.ndindex(5, 4):
        y[t, h] = gate[t, h] * attended(q[t, h], k[: t + 1, h // 2], v[: t + 1, h // 2])
    assert gate.shape[-1] == (1 if headwise else 3)
    close(layer(x), layer.out_proj(y.reshape(5, 12)))


def linear_loop(q, k, v, causal, mask):
    q, k = (np.where(x > 0, x + 1, np.exp(x)) for x in (q, k))
    y, group = np.zeros((*q.shape[:-1], v.shape[-1])), len(q) // len(k)
    for h, t in np.ndindex(q.shape[:-1]):
        weights = k[h // group] @ q[h, t] * mask * (np.arange(len(mask)) <= t if causal else 1)
        y[h, t] = weights @ v[h // group] / (weights.sum() or 1)
    return y


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize(("length", "kv_heads"), [(1, 4), (5, 1), (64, 2), (131, 2)])
def test_linear_attention(causal, length, kv_heads):
    q, k, v = normal(4, length, 3), normal(kv_heads, length, 3, seed=1), normal(kv_heads, length, 5, seed=2)
    close(nn.linear_attention(q, k, v, causal=causal), linear_loop(q, k, v, causal, np.ones(length)))
    mask = np.arange(length) % 3 > 0
    hidden = np.where(mask[:, None], v, np.nan)
    close(nn.linear_attention(q, k, hidden, causal=causal, mask=mask), linear_loop(q, k, v, causal, mask))


def test_linear_attention_keeps_small_features():
    q, k, v = normal(3, 1, 9, 4)
    narrow = [x.astype(np.float32) for x in (q - 20, k - 20, v)]
    close(nn.linear_attention(*narrow), linear_loop(q - 20, k - 20, v, False, np.ones(9)), 1e-5)


def test_linear_attention_masks_each_examples_context():
    layer, x, context = nn.LinearAttention(8, 2, context_width=6, **WIDE), normal(2, 3, 8), normal(2, 5, 6)
    y = layer(x, context, mask=np.arange(5) < np.array([[5], [2]]))
    close(y, np.stack([layer(x[0], context[0]), layer(x[1], context[1, :2])]))


def summed_gradient(function):
    return fs.grad(lambda *operands: function(*operands).sum(), (0, 1, 2))


def causal_linear(q, k, v):
    return nn.linear_attention(q, k, v, causal=True)


def delta(q, k, v):
    return nn.gated_delta_rule(q, k, v, -np.abs(v[..., 0]), nn.sigmoid(v[..., 1]))[0]


@pytest.mark.parametrize(
    "function",
    [causal_linear, slow(nn.linear_attention), *(slow(summed_gradient(f)) for f in (causal_linear, delta))],
)
def test_memory_and_work_grow_linearly_with_length(function):
    specs = (fs.Spec((2, length, 16), "float32") for length in (2**15, 2**18))
    programs = [fs.jit(function).compile(x, x, x) for x in specs]
    short, long = map(temporary_bytes, programs)
    # The scores of the long one would take 16,384 times an operand's bytes.
    assert long <= 9 * short and long < 40 * (2 * 2**18 * 16 * 4)
    short, long = (np.sum([traffic(kernel, {}) for kernel in program.kernels], axis=0) for program in programs)
    # Bytes and operations. The two lengths may be fused apart, but scores would make these 64 times as many.
    assert np.all((0 < long) & (long <= 12 * short))


def delta_loop(q, k, v, g, beta, state):
    y, state = np.zeros(v.shape), state.copy()
    for h, t in np.ndindex(g.shape):
        forget = np.eye(k.shape[-1]) - beta[h, t] * np.outer(k[h, t], k[h, t])
        state[h] = np.exp(g[h, t]) * forget @ state[h] + beta[h, t] * np.outer(k[h, t], v[h, t])
        y[h, t] = q[h, t] @ state[h] / np.sqrt(q.shape[-1])
    return y, state


def delta_operands(length):
    q, k, v = normal(2, length, 4), normal(2, length, 4, seed=1), normal(2, length, 3, seed=2)
    g, beta = -expit(normal(2, length, seed=3)) / 8, expit(normal(2, length, seed=4))
    return [q, k / np.linalg.norm(k, axis=-1, keepdims=True), v, g, beta, normal(2, 4, 3, seed=5)]


@pytest.mark.parametrize("length", [1, 2, 7, 32, 75])
def test_the_gated_delta_rule(length):
    operands = delta_operands(length)
    with fs.eager():
        for pair in zip(nn.gated_delta_rule(*operands), delta_loop(*operands)):
            close(*pair)


@pytest.mark.parametrize("reset", [0, -1e6, -np.inf])
def test_the_delta_rule_is_accurate_for_one_repeated_key_and_after_a_reset(reset):
    q, k, v, g, beta, state = delta_operands(64)
    k[:], beta[:], g[:, 3] = k[:, :1], 1, reset
    operands = q, k, v, g / 100, beta, state
    with fs.eager():
        close(nn.gated_delta_rule(*(x.astype(np.float32) for x in operands))[0], delta_loop(*operands)[0], 1e-5)


@pytest.mark.parametrize("conv_kernel", [1, 4])
def test_gated_delta_net(conv_kernel):
    layer, x = CAUSAL["delta"](conv_kernel=conv_kernel, **WIDE), normal(9, 8)
    columns = zip(layer.in_proj_qkv(x).T, layer.conv1d.weight[:, 0])
    mixed = np.stack([np.convolve(column, taps[::-1])[:9] for column, taps in columns], -1)
    q, k, v = np.split(mixed * expit(mixed), [6, 12], -1)
    q, k = (heads_of(y, 2)[:, [0, 0, 1, 1]] for y in (q, k))
    q, k = (y / np.sqrt((y * y).sum(-1, keepdims=True) + 1e-6) for y in (q, k))
    g = -np.exp(layer.A_log) * np.logaddexp(0, layer.in_proj_a(x) + layer.dt_bias)
    operands = (y.swapaxes(0, 1) for y in (q, k, heads_of(v, 4), g, expit(layer.in_proj_b(x))))
    y, z = delta_loop(*operands, np.zeros((4, 3, 5)))[0].swapaxes(0, 1), layer.in_proj_z(x)
    with fs.eager():
        close(layer(x), layer.out_proj(rms(y, layer.norm).reshape(9, 20) * z * expit(z)))


def test_a_gated_delta_net_ignores_masked_padding():
    layer, x = CAUSAL["delta"](**WIDE), normal(2, 7, 8)
    mask = np.arange(7) >= np.array([[0], [3]])
    with fs.eager():
        for y in layer(x, mask=mask), layer.decode(x, layer.new_state(2), mask=mask)[0]:
            close(y[0], layer(x[0]))
            close(y[1, 3:], layer(x[1, 3:]))


@pytest.mark.parametrize(("kv_heads", "latents", "q_rank"), [(4, 1, None), (2, 1, 6), (4, 2, None), (2, 2, 6)])
@pytest.mark.parametrize("turned", [0, 4])
def test_latent_attention(kv_heads, latents, q_rank, turned):
    options = LATENT | {"kv_heads": kv_heads, "latents": latents, "q_rank": q_rank, "rotary_width": turned}
    layer, x = nn.MultiHeadLatentAttention(8, 4, 3, **options, **WIDE), normal(6, 8)

    def rotated(y):
        angles = np.arange(6)[:, None] * 10000 ** (-np.arange(0, turned, 2) / 4)
        return ((y[:, ::2] + 1j * y[:, 1::2]) * np.exp(1j * angles)).view(float)

    queries = heads_of(layer.q_b_proj(rms(layer.q_a_proj(x), layer.q_a_layernorm)) if q_rank else layer.q_proj(x), 4)
    c, r = np.split(layer.kv_a_proj_with_mqa(x), [3 * latents], -1)
    c, y = rms(heads_of(c, latents), layer.kv_a_layernorm), np.zeros((6, 4, 5))
    for t, h in np.ndindex(6, 4):
        k, v = np.split(heads_of(layer.kv_b_proj(c[:, h * latents // 4]), kv_heads)[:, h * kv_heads // 4], [3], -1)
        q, k = np.hstack([queries[:, h, :3], rotated(queries[:, h, 3:])]), np.hstack([k, rotated(r)])
        y[t, h] = attended(q[t], k[: t + 1], v[: t + 1])
    expected = layer.o_proj(y.reshape(6, 20))
    decoded, cache = layer.decode(x, layer.new_cache(10))
    close(layer(x), expected)
    close(decoded, expected)
    assert cache.latents.shape == (latents, 10, 3 + turned)


@pytest.mark.parametrize("relative_bias", [False, True])
@pytest.mark.parametrize(
    ("grid", "window", "shift"),
    [((4, 6), 2, 0), ((8, 8), 4, 2), ((7, 5), 3, 0), ((7, 10), (3, 4), (1, 3)), ((2, 9), 4, 2), ((11,), (4,), 1)]
    + [((3, 4, 5), (2, 2, 3), 1)],
)
def test_shifted_windows(grid, window, shift, relative_bias):
    layer = nn.ShiftedWindowAttention(6, 2, window, shift, relative_bias=relative_bias, **WIDE)
    inner, x, places = layer.attention, normal(2, *grid, 6), np.array(list(np.ndindex(grid)))
    window = np.broadcast_to(window, len(grid))
    cells = (places - np.where(grid > window, shift, 0)) // window
    q, k, v = (heads_of(project(x.reshape(2, -1, 6)), 2) for project in (inner.q_proj, inner.k_proj, inner.v_proj))
    y = np.zeros(q.shape)
    for b, i, h in np.ndindex(q.shape[:-1]):
        seen = (cells == cells[i]).all(-1)
        rows = np.ravel_multi_index((places[i] - places[seen] + window - 1).T, 2 * window - 1)
        bias = layer.relative_position_bias_table[rows, h] if relative_bias else 0
        y[b, i, h] = attended(q[b, i, h], k[b, seen, h], v[b, seen, h], bias)
    close(layer(x), inner.out_proj(y.reshape(x.shape)))
    close(layer(x[0]), layer(x)[0])


@pytest.mark.parametrize("name", CAUSAL)
def test_decoding_in_pieces_equals_the_whole(name):
    layer, x = CAUSAL[name](**WIDE), normal(2, 77, 8)
    state, pieces = start_of(layer, 2), []
    with fs.eager():
        for piece in np.split(x, [3, 3, 4, 5, 75], axis=1):
            y, state = layer.decode(piece, state)
            pieces.append(y)
        close(np.concatenate(pieces, axis=1), layer(x))
    assert [a.shape for a in fs.tree.leaves(state)] == [a.shape for a in fs.tree.leaves(start_of(layer, 2))]


@pytest.mark.parametrize("name", ["latent", *map(slow, ["gated", "linear", "delta"])])
def test_one_program_decodes_every_token(name):
    layer, x = CAUSAL[name](key=KEY), normal(2, 5, 8, dtype=np.float32)
    state, expected = start_of(layer, 2), layer(x)
    step = fs.jit(layer.decode, donate=1).compile(x[:, :1].copy(), state)
    for t in range(5):
        y, state = step(x[:, t : t + 1].copy(), state)
        assert_close(y[:, 0], expected[:, t])


@pytest.mark.slow
@pytest.mark.parametrize("name", LAYERS)
def test_compiled_gradients_match_finite_differences(name):
    layer, x = LAYERS[name](**WIDE), normal(2, 70, 8)
    direction = fs.tree.map(lambda array: normal(*array.shape, seed=array.size), (layer, x))

    def loss(layer, x):
        return np.sin(layer(x)).sum()

    def along(step):
        with fs.eager():
            return loss(*fs.tree.map(lambda array, change: array + step * change, (layer, x), direction))

    value, gradients = fs.jit(fs.value_and_grad(loss, (0, 1)))(layer, x)
    slope = sum(map(np.vdot, fs.tree.leaves(gradients), fs.tree.leaves(direction)))
    np.testing.assert_allclose([value, slope], [along(0), (along(1e-7) - along(-1e-7)) / 2e-7], rtol=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("name", LAYERS)
def test_every_way_of_running(name):
    layer, x = LAYERS[name](key=KEY), normal(3, 70, 8, dtype=np.float32)
    check_every_way(layer, x)
    program = fs.jit(layer).compile(fs.Spec((3, "T", 8), "float32"))
    for length in (5, 64, 70):
        with fs.eager():
            expected = layer(x[:, :length])
        assert_close(program(x[:, :length]), expected)


@pytest.mark.slow
@pytest.mark.parametrize("name", LAYERS)
def test_on_the_triton_interpreter(name):
    check_interpreted(LAYERS[name](key=KEY), normal(1, 66 if name in ("linear", "delta") else 6, 8, dtype=np.float32))


@pytest.mark.parametrize("name", LAYERS)
@pytest.mark.usefixtures("eagerly")
def test_halves_and_checkpoints(name, tmp_path):
    layer, x = LAYERS[name](dtype=bfloat16, key=KEY), normal(2, 6, 8, dtype=bfloat16)
    wide_layer, wide_x = fs.tree.map(lambda array: array.astype(np.float64), (layer, x))
    assert layer(x).dtype == bfloat16
    close(layer(x), wide_layer(wide_x), 0.05)
    nn.save(layer, tmp_path / "layer")
    assert np.array_equal(nn.load(LAYERS[name](dtype=bfloat16, key=fs.random.key(1)), tmp_path / "layer")(x), layer(x))


@pytest.mark.slow
def test_the_arrays_are_those_of_deepseek_and_qwen():
    from transformers import DeepseekV3Config, Qwen3_5TextConfig
    from transformers.models.deepseek_v3.modeling_deepseek_v3 import DeepseekV3Attention, DeepseekV3RotaryEmbedding
    from transformers.models.qwen3_5.modeling_qwen3_5 import Qwen3_5GatedDeltaNet

    torch, x = load_torch(), normal(2, 20, 8, dtype=np.float32)

    def loaded(theirs, ours):
        theirs.load_state_dict({path: torch.tensor(array) for path, array in nn.arrays(ours).items()})
        return theirs.requires_grad_(False)

    heads = {"num_attention_heads": 2, "num_key_value_heads": 2, "qk_nope_head_dim": 3, "qk_rope_head_dim": 4}
    config = DeepseekV3Config(hidden_size=8, q_lora_rank=6, kv_lora_rank=4, v_head_dim=5, **heads)
    config._attn_implementation = "sdpa"
    latent = nn.MultiHeadLatentAttention(8, 2, 4, q_rank=6, **LATENT | {"rotary_width": 4}, key=KEY)
    angles = DeepseekV3RotaryEmbedding(config)(torch.tensor(x), torch.arange(20)[None])
    close(latent(x), loaded(DeepseekV3Attention(config, 0), latent)(torch.tensor(x), angles, None)[0].numpy(), 1e-5)

    sizes = {"num_value_heads": 4, "num_key_heads": 2, "key_head_dim": 3, "value_head_dim": 5}
    config = Qwen3_5TextConfig(hidden_size=8, **{f"linear_{name}": size for name, size in sizes.items()})
    layer = CAUSAL["delta"](key=KEY)
    close(layer(x), loaded(Qwen3_5GatedDeltaNet(config, 0), layer)(torch.tensor(x)).numpy(), 1e-5)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: nn.GatedAttention(8, 3, key=KEY), "`width` .* heads=3"),
        (lambda: nn.LinearAttention(8, 3, key=KEY), "`width` .* heads=3"),
        (lambda: nn.GatedDeltaNet(8, 4, key_heads=3, key=KEY), "key_heads=3"),
        (lambda: nn.GatedDeltaNet(8, 4, conv_kernel=0, key=KEY), "`conv_kernel`"),
        (lambda: nn.MultiHeadLatentAttention(8, 2, 9, key=KEY), "`rank` must be at most"),
        (lambda: nn.MultiHeadLatentAttention(8, 2, 4, q_rank=9, key=KEY), "`q_rank`"),
        (lambda: nn.MultiHeadLatentAttention(8, 4, 4, kv_heads=2, latents=4, key=KEY), "`latents`"),
        (lambda: nn.MultiHeadLatentAttention(8, 2, 4, rotary_width=3, key=KEY), "`rotary_width`"),
        (lambda: nn.ShiftedWindowAttention(8, 2, 4, 4, key=KEY), "`shift`"),
        (lambda: nn.ShiftedWindowAttention(8, 2, 0, key=KEY), "`window`"),
        (lambda: nn.ShiftedWindowAttention(8, 2, 4, key=KEY)(normal(5, 8)), "a grid of 2 axes"),
        (lambda: causal_linear(normal(1, 2, 4), normal(1, 3, 4), normal(1, 3, 4)), "as many queries as keys"),
        (lambda: nn.linear_attention(*normal(3, 2, 2, 5, 4), mask=np.ones((2, 5), bool)), "mask of bools"),
        (lambda: nn.gated_delta_rule(*normal(3, 5, 4), normal(5), normal(4)), r"`beta` of shape \(5,\)"),
        (lambda: nn.LinearAttention(8, 2, key=KEY).decode(normal(1, 8), None), "not causal"),
        (lambda: (layer := CAUSAL["latent"](key=KEY)).decode(normal(3, 8), layer.new_cache(2)), "no room for 3"),
    ],
)
def test_refusals(build, message):
    with pytest.raises(fs.Error, match=message):
        build()


@pytest.mark.parametrize("name", CAUSAL)
def test_a_state_for_another_batch_is_refused(name):
    layer = CAUSAL[name](key=KEY)
    for state in (start_of(layer, 1), None):
        with pytest.raises(fs.Error, match="Fix: make"):
            layer.decode(normal(2, 1, 8), state)


@pytest.mark.slow
def test_the_example(capsys, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    runpy.run_path(str(Path(__file__).parents[2] / "examples" / "attention.py"), run_name="__main__")
    scores = [float(score) for score in re.findall(r"recalls ([\d.]+)%", capsys.readouterr().out)]
    assert len(scores) == 3 and min(scores) > 95 and (tmp_path / "attention.png").exists()

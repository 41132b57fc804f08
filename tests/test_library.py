"""What every module of the architecture library promises, from one table. Each family's own tests prove its formula."""

import re
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import pytest

import fusile as fs
from fusile import models, nn
from tests.nn.layer_checks import normal
from tests.nn.pytorch import assert_close
from tests.oracle import bfloat16

KEY, OTHER = fs.random.split(fs.random.key(0))


class Case(NamedTuple):
    make: Callable
    """From the sizes, a dtype and a key."""
    sizes: dict
    shape: tuple
    """Of one sample, where None is a length."""
    call: Callable = lambda layer, x: layer(x)
    impossible: dict = {}
    """Values that cannot work beside the other sizes."""

    def build(self, dtype=np.float32, key=KEY, **changes):
        with fs.eager():
            return self.make(**self.sizes | changes, dtype=dtype, key=key)

    def stirred(self, dtype=np.float32):
        """Many parts start as zeros, which would hide what follows them."""
        layer = self.build(dtype)
        stirred = {path: w + (0.1 * normal(*w.shape)).astype(w.dtype) for path, w in nn.parameters(layer).items()}
        return nn.replace(layer, stirred)

    def batch(self, count, length=5, dtype=np.float32):
        return normal(count, *(size or length for size in self.shape), dtype=dtype)

    def output(self, layer, x):
        return fs.tree.leaves(self.call(layer, x))[0]


def keyless(kind):
    return lambda key, **options: kind(**options)


def coder(kind, encoded=3):
    def make(dtype, key, **options):
        first, second, third = fs.random.split(key, 3)
        extra = max(0, int(options.get("classes") or 0))
        sizes = ([5 + extra, 7, encoded], first), ([3 + extra, 7, 5], second)
        networks = [nn.MLP(widths, dtype=dtype, key=own) for widths, own in sizes]
        if kind is models.VQVAE:
            networks.append(nn.VectorQuantizer(7, 3, dtype=dtype, key=third))
        return kind(*networks, **options)

    return make


def gan(dtype, key, **options):
    first, second = fs.random.split(key)
    networks = nn.MLP([5, 7, 5], dtype=dtype, key=first), nn.MLP([5, 7, 1], dtype=dtype, key=second)
    return models.GAN(*networks, objective="wgan_gp", **options)


def diffusion(dtype, key, **options):
    return models.Diffusion(nn.MLP([8, 7, 5], dtype=dtype, key=key), **options)


def lora(dtype, key, **options):
    return nn.LoRA(nn.Conv1d(3, 5, 3, padding=1, dtype=dtype, key=key), key=key, **options)


def sparse(dtype, key):
    return nn.CSRMatrix.from_dense(np.triu(fs.random.normal(key, (3, 5), dtype)))


def with_condition(layer, x):
    return layer(x, x[:, 0])


def twice(cell, x):
    return cell(x, cell(x))


def with_time(layer, x):
    return layer(x, 3.0)


def recurrent(kind, **impossible):
    sizes = {"input_size": 3, "hidden_size": 5, "num_layers": 2, "batch_first": True, "bidirectional": True}
    return Case(kind, sizes, (None, 3), impossible=impossible)


HEADS, CELL, TOKENS = {"width": 9, "heads": 3}, {"input_size": 3, "hidden_size": 5}, (None, 9)
PATCHES = {"shape": (1, 3, 9), "patch_size": 3, "depth": 1, "classes": 3, **HEADS}
CASES = {
    nn.GatedAttention: Case(nn.GatedAttention, HEADS | {"kv_heads": 1}, TOKENS, impossible={"kv_heads": 2}),
    nn.LinearAttention: Case(nn.LinearAttention, HEADS | {"causal": True}, TOKENS),
    nn.MultiHeadLatentAttention: Case(
        nn.MultiHeadLatentAttention, HEADS | {"rank": 5, "q_rank": 3, "latents": 1}, TOKENS, impossible={"rank": 10}
    ),
    nn.ShiftedWindowAttention: Case(
        nn.ShiftedWindowAttention, HEADS | {"window": 3, "shift": 1}, (None, 4, 9), impossible={"shift": 3}
    ),
    nn.GatedDeltaNet: Case(nn.GatedDeltaNet, HEADS | {"key_heads": 1, "value_width": 5, "conv_kernel": 3}, TOKENS),
    nn.RNN: recurrent(nn.RNN),
    nn.GRU: recurrent(nn.GRU),
    nn.LSTM: recurrent(nn.LSTM, proj_size=5),
    nn.SLSTM: recurrent(nn.SLSTM, heads=2),
    **{kind: Case(kind, CELL, (3,), twice) for kind in (nn.RNNCell, nn.GRUCell, nn.LSTMCell, nn.SLSTMCell)},
    nn.Mamba: Case(
        nn.Mamba,
        {"width": 9, "state_size": 3, "conv_kernel": 3, "expand": 1},
        TOKENS,
        impossible={"time_step_rank": 10},
    ),
    nn.ResidualBlock: Case(nn.ResidualBlock, {"in_channels": 3, "out_channels": 5, "stride": 2}, (3, None, 7)),
    models.UNet: Case(models.UNet, {"in_channels": 1, "out_channels": 3, "widths": (3, 5)}, (1, 5, 7)),
    nn.AdaLN: Case(keyless(nn.AdaLN), {"width": 9, "condition_width": 9}, TOKENS, with_condition),
    nn.AdaLNZero: Case(keyless(nn.AdaLNZero), {"width": 9}, TOKENS, with_condition),
    nn.DiTBlock: Case(nn.DiTBlock, HEADS | {"condition_width": 9}, TOKENS, with_condition),
    nn.JiTBlock: Case(nn.JiTBlock, HEADS, TOKENS),
    nn.TimeEmbedding: Case(nn.TimeEmbedding, {"width": 9, "features": 5}, ()),
    **{kind: Case(kind, PATCHES, (1, 3, 9), with_time, {"patch_size": 2}) for kind in (models.DiT, models.JiT)},
    models.Diffusion: Case(
        diffusion, {"shape": 5, "time_features": 3}, (5,), with_time, {"time_features": 4, "schedule": [1, 2, 0]}
    ),
    nn.LoRA: Case(lora, {"rank": 3}, (3, None), impossible={"rank": 6}),
    nn.VectorQuantizer: Case(nn.VectorQuantizer, {"num_embeddings": 7, "embedding_dim": 3}, (3, None)),
    models.Autoencoder: Case(
        coder(models.Autoencoder), {"noise": 0.1, "sparsity": 0.1}, (5,), impossible={"masking": 2}
    ),
    models.VAE: Case(coder(models.VAE, 6), {"latent": 3}, (5,), impossible={"latent": 4}),
    models.VQVAE: Case(coder(models.VQVAE), {}, (5,), impossible={"classes": 0}),
    models.GAN: Case(gan, {"latent": 5, "critic_steps": 2}, (5,), impossible={"latent": 4}),
    models.DCGAN: Case(
        models.DCGAN,
        {"channels": 1, "size": 10, "latent": 3, "width": 3},
        (1, 10, 10),
        lambda gan, x: gan(x[:, 0, 0, :3]),
        {"size": 9},
    ),
    nn.CSRMatrix: Case(sparse, {}, (None, 5)),
}
each_case = pytest.mark.parametrize("case", CASES.values(), ids=[kind.__name__ for kind in CASES])


def assert_equal_trees(first, second):
    fs.tree.map(np.testing.assert_array_equal, first, second)


@pytest.mark.parametrize("kind", [kind for kind in CASES if kind is not nn.CSRMatrix])
def test_its_docstring_has_an_equation_shapes_and_a_paper(kind):
    assert "= " in kind.__doc__ and re.search(r"\((\.\.\.|batch|steps|rank),", kind.__doc__)
    assert re.search(r'"x?[A-Z][^"]+"|\bpaper\b', kind.__doc__)


@each_case
def test_an_impossible_size_is_refused_by_name(case):
    sizes = [name for name, value in case.sizes.items() if type(value) is int]
    changes = [*((name, value) for name in sizes for value in (-1, 2.5)), *case.impossible.items()]
    for name, value in changes + [("heads", 2)] * ("heads" in sizes):
        with pytest.raises(fs.Error, match=rf"\b{name}\b"):
            case.build(**{name: value})


@each_case
def test_its_key_decides_it_and_a_file_holds_it_whole(case, tmp_path):
    layer = case.build()
    assert_equal_trees(case.build(), layer)
    nn.save(stirred := case.stirred(), tmp_path / "layer")
    assert_equal_trees(nn.load(other := case.build(key=OTHER), tmp_path / "layer"), stirred)
    is_same = all(map(np.array_equal, fs.tree.leaves(layer), fs.tree.leaves(other)))
    assert is_same == isinstance(layer, nn.AdaLN)


@pytest.mark.slow
@each_case
def test_plain_and_compiled_calls_agree_on_any_batch(case):
    layer = case.stirred()
    for length in (5, 1)[: 1 + (None in case.shape)]:
        x = case.batch(3, length)
        program = fs.jit(case.output).compile(layer, fs.Spec(("B", *x.shape[1:]), x.dtype))
        with fs.eager():
            expected = case.output(layer, x)
        assert expected.dtype == np.float32 and np.isfinite(expected).all()
        for count in (0, 1, 3):
            assert_close(program(layer, x[:count]), expected[:count])
            with fs.eager():
                assert_close(case.output(layer, x[:count]), expected[:count])


@pytest.mark.slow
@each_case
def test_float64_and_bfloat16_are_kept(case):
    narrow = case.stirred(bfloat16), case.batch(3, dtype=bfloat16)
    wide = fs.tree.map(lambda x: x if x.dtype.kind == "i" else x.astype(np.float64), narrow)
    assert {w.dtype for w in nn.parameters(case.build(np.float64)).values()} == {np.dtype(np.float64)}
    with fs.eager():
        plain, expected = case.output(*narrow), case.output(*wide)
    rounded, exact = fs.jit(lambda *pairs: [case.output(*pair) for pair in pairs])(narrow, wide)
    assert plain.dtype == rounded.dtype == bfloat16 and expected.dtype == exact.dtype == np.float64
    np.testing.assert_allclose(exact, expected, atol=1e-11 * np.abs(expected).max())
    for found in plain, rounded:
        np.testing.assert_allclose(found.astype(float), expected, atol=0.03 * np.abs(expected).max())


class Called(nn.Module):
    layer: nn.Module
    call: Callable

    def __call__(self, x):
        return self.call(self.layer, x)


def trained(case, layer, x):
    """After a few steps, and whether its loss fell."""
    options = {"optimizer": fs.optim.Adam(1e-2), "batch_size": len(x)}
    if isinstance(layer, models.GAN):
        after, history = layer.fit(x, steps=4, **options)
        return after, np.isfinite(history["critic"].astype(float)).all()
    if hasattr(layer, "loss"):
        after = nn.fit(layer, x, epochs=20, **options)[0]
        with fs.eager():
            return after, after.loss(x, key=KEY) < layer.loss(x, key=KEY)
    call = (lambda layer, x: layer(x)[2] + 0 * x) if isinstance(layer, nn.VectorQuantizer) else case.output
    with fs.eager():
        y = np.zeros_like(call(layer, x))
    after, history = nn.fit(Called(layer, call), (x, y), loss=nn.mse, epochs=20, **options)
    return after.layer, history["loss"][-1] < history["loss"][0]


@pytest.mark.slow
@each_case
def test_it_trains_even_in_bfloat16(case):
    layer = case.stirred(bfloat16)
    after, has_improved = trained(case, layer, case.batch(7, dtype=bfloat16))
    before, after = nn.parameters(layer), nn.parameters(after)
    assert has_improved and all(after[path].dtype == w.dtype for path, w in before.items())
    # A bias that a softmax or a difference cancels has no gradient.
    assert not [path for path, w in before.items() if w.ndim > 1 and np.array_equal(after[path], w)]


def networks(dtype):
    with fs.eager():
        return nn.MLP([3, 5, 3], dtype=dtype, key=KEY), nn.MLP([3, 5, 1], dtype=dtype, key=OTHER)


AGENTS = {
    **{kind: lambda _, kind=kind: kind(3) for kind in (models.EpsilonGreedy, models.UCB1, models.GradientBandit)},
    **{kind: lambda _, kind=kind: kind(3) for kind in (models.GaussianThompson, models.BernoulliThompson)},
    **{
        kind: lambda _, kind=kind: kind((2, 2, 2), 3) for kind in (models.QLearning, models.SARSA, models.ExpectedSARSA)
    },
    **{kind: lambda dtype, kind=kind: kind(*networks(dtype)) for kind in (models.REINFORCE, models.A2C)},
    models.PPO: lambda dtype: models.PPO(*networks(dtype), epochs=2, minibatches=1),
    models.DQN: lambda dtype: models.DQN(networks(dtype)[0], 3, capacity=5, warmup=0, gradient_period=1),
}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "dtype"),
    [(kind, dtype) for kind in AGENTS for dtype in [np.float64, bfloat16][: 1 + ("optimizer" in kind.buffers)]],
)
def test_an_agent_learns_alike_plain_and_compiled_and_is_saved_whole(kind, dtype, tmp_path):
    agent, rng = AGENTS[kind](dtype), np.random.default_rng(0)
    update = fs.jit(lambda agent, steps: agent.update(steps, KEY), dynamic={"steps": {0: "T"}})
    for length in (7, 1):
        (before, after), (action, later) = rng.integers(2, size=(2, length, 1, 3)), rng.integers(3, size=(2, length, 1))
        before, after = (x.astype(dtype) if "optimizer" in kind.buffers else x for x in (before, after))
        steps = models.Transitions(before, action, rng.random((length, 1)), after, next_action=later)
        with fs.eager():
            expected = agent.update(steps, KEY)
        found, tolerance = update(agent, steps), 1e-9 if dtype is np.float64 else 0.02
        for path, array in nn.parameters(expected).items():
            assert nn.arrays(found)[path].dtype == nn.arrays(agent)[path].dtype
            np.testing.assert_allclose(nn.arrays(found)[path].astype(float), array.astype(float), atol=tolerance)
        assert not np.array_equal(found.scores(before[:, 0]), agent.scores(before[:, 0])) or length == 1
        nn.save(found, tmp_path / "agent")
        assert_equal_trees(nn.load(agent, tmp_path / "agent"), found)


@pytest.mark.parametrize("target", [["cpu"], None, "tpu"])
def test_whatever_takes_a_target_refuses_a_wrong_one(target):
    gymnasium = pytest.importorskip("gymnasium")
    with fs.eager():
        layer = nn.Linear(4, 2, key=KEY)
        language = models.GPT2(models.GPT2Config(vocab_size=4, n_positions=4, n_embd=2, n_layer=1, n_head=1), key=KEY)
    x, y = normal(3, 4, dtype=np.float32), normal(3, 2, dtype=np.float32)
    for call in (
        lambda: nn.fit(layer, (x, y), loss=nn.mse, optimizer=fs.optim.SGD(0.1), target=target),
        lambda: nn.evaluate(layer, (x, y), loss=nn.mse, target=target),
        lambda: nn.predict(layer, x, target=target),
        lambda: models.generate(language, [1], target=target),
        lambda: models.perplexity(language, [1, 2], target=target),
        lambda: models.train_agent(models.REINFORCE(layer), gymnasium.make("CartPole-v1"), 1, key=KEY, target=target),
    ):
        with pytest.raises(fs.Error, match="There is no target"):
            call()

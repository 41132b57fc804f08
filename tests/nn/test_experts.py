import numpy as np
import pytest

import fusile as fs
from fusile import nn
from tests.nn.layer_checks import KEY, close, normal, quietly


def layer_of(**options):
    return nn.MixtureOfExperts(6, 5, 9, **{"initial_experts": 3, "dtype": np.float64, "key": KEY} | options)


def densely(layer, x, live=(0, 1, 2)):
    """Every live expert on every row."""
    shares = nn.softmax(x @ layer.gate[:, list(live)])
    is_chosen = (shares[..., None, :] > shares[..., None]).sum(-1) < layer.top_k
    outputs = np.stack([nn.gelu(x @ layer.up[e]) @ layer.down[e] for e in live], -1)
    return (outputs * np.where(is_chosen, shares, 0)[..., None, :]).sum(-1)


def with_gradients(layer, x, run=nn.MixtureOfExperts.__call__):
    y, pull = fs.vjp(lambda parameters, x: run(nn.replace(layer, parameters), x), nn.parameters(layer), x)
    return y, pull(np.cos(x))


def same(first, second):
    return all(np.array_equal(a, b) for a, b in zip(fs.tree.leaves(first), fs.tree.leaves(second), strict=True))


@pytest.mark.parametrize("top_k", [1, 2, 4])
def test_it_is_the_dense_formula(top_k):
    layer, x = layer_of(top_k=top_k), normal(2, 7, 6)
    close(quietly(layer, x), densely(layer, x))
    close(layer(x[0, 0]), densely(layer, x[0, 0]))


@pytest.mark.parametrize("top_k", [1, pytest.param(4, marks=pytest.mark.slow)])
def test_gradients_for_any_rows_ignore_the_dead(target, top_k):
    layer = layer_of(top_k=top_k).kill(1)
    dead = ~layer.alive
    spoilt = {name: np.where(dead[:, None, None], np.nan, getattr(layer, name)) for name in ("up", "down")}
    spoilt = nn.replace(layer, gate=np.where(dead, np.nan, layer.gate), **spoilt)
    program = fs.jit(with_gradients).compile(layer, fs.Spec(("N", 6), "float64"))
    for x in (normal(rows, 6) for rows in (0, 1, 30)):
        with fs.eager():
            wanted = with_gradients(layer, x, lambda now, x: densely(now, x, (0, 2)))
        for ours, theirs in zip(fs.tree.leaves(program(spoilt, x)), fs.tree.leaves(wanted), strict=True):
            close(np.asarray(ours), theirs, scale=10)


def test_a_tie_goes_to_the_first_live_expert():
    layer = nn.replace(layer_of().kill(0), gate=np.zeros((6, 5)))
    experts, shares = layer.route(normal(2, 6))
    assert (experts.tolist(), shares.tolist()) == ([[1], [1]], [[0.5], [0.5]])


def test_birth_copies_a_live_expert_with_noise():
    old = layer_of().kill(0)
    new = old.birth(2, KEY)
    assert new.alive.tolist() == [True, True, True, True, False]

    def expert(layer, slot):
        return np.concatenate([layer.gate[:, slot], layer.up[slot].ravel(), layer.down[slot].ravel()])

    for slot in (0, 3):
        assert 0.009 < min(np.abs(expert(new, slot) - expert(old, parent)).max() for parent in (1, 2)) <= 0.01
    assert all(np.array_equal(expert(new, slot), expert(old, slot)) for slot in (1, 2, 4))


def test_merge_averages_and_kill_only_marks():
    old = layer_of()
    new = old.merge(2, 0)
    assert new.alive.tolist() == [False, True, True, False, False]
    for ours, theirs in [(new.gate.T, old.gate.T), (new.up, old.up), (new.down, old.down)]:
        close(ours, np.concatenate([theirs[:2], (theirs[:1] + theirs[2]) / 2, theirs[3:]]))
    assert same(old.kill(0), nn.replace(old, alive=new.alive))


def changed(layer, n, a, b, k, strict):
    return layer.birth(n, KEY, strict=strict).merge(a, b, strict=strict).kill(k, strict=strict)


def test_one_program_makes_every_change():
    layer = layer_of()
    program = fs.jit(changed).compile(layer, *np.zeros(4, np.int32), False)
    for numbers in [(2, 4, 0, 1), (0, 0, 1, 2)]:
        ours, theirs = program(layer, *np.int32(numbers), False), changed(layer, *numbers, True)
        for actual, wanted in zip(fs.tree.leaves(ours), fs.tree.leaves(theirs), strict=True):
            np.testing.assert_allclose(actual, wanted, atol=1e-8)
    for numbers in [(3, 1, 1, 3), (-1, 0, 3, -1), (9, -1, 0, 5)]:
        assert same(program(layer, *np.int32(numbers), False), layer)


@pytest.mark.parametrize(
    ("misuse", "message"),
    [
        (lambda layer: layer.birth(3, KEY), "Cannot wake 3"),
        (lambda layer: layer.birth(1.0, KEY), "one integer"),
        (lambda layer: layer.merge(1, 1), "with itself"),
        (lambda layer: layer.merge(0, 4), "expert 4, which is not alive"),
        (lambda layer: layer.kill(-1), "expert -1, which is not alive"),
        (lambda layer: fs.jit(lambda layer, k: layer.kill(k).alive)(layer, np.int64(7)), "expert 7, which is not"),
        (lambda layer: layer.kill(0).kill(1).kill(2), "the last alive"),
        (lambda layer: layer(normal(2, 5)), "takes 6 features"),
        (lambda layer: layer_of(top_k=6), "at most `num_experts`"),
        (lambda layer: layer_of(initial_experts=0), "at least 1"),
    ],
)
def test_misuse(misuse, message):
    with pytest.raises(fs.Error, match=message):
        misuse(layer_of())


@pytest.mark.slow
def test_it_trains_grows_and_is_saved(tmp_path):
    x = normal(256, 6, dtype=np.float32)
    model, y = layer_of(initial_experts=1, dtype=np.float32), np.abs(x)
    for _ in range(2):
        model, _ = nn.fit(model, (x, y), loss=nn.mse, optimizer=fs.optim.AdamW(2e-2), epochs=40, batch_size=64)
        model = model.birth(1, KEY)
    nn.save(model, tmp_path / "experts.safetensors")
    assert same(nn.load(layer_of(dtype=np.float32), tmp_path / "experts.safetensors"), model)
    model = model.kill(2)
    assert nn.mse(model(x), y) < 0.15
    close(fs.vmap(model)(x.reshape(4, 64, 6)).reshape(x.shape), model(x), scale=10)


def test_a_model_that_holds_it_is_differentiated_whole():
    model, x = nn.Sequential(layer_of(), np.tanh), normal(7, 6)
    whole = fs.grad(lambda model: model(x).sum())(model)
    by_path = fs.grad(lambda parameters: nn.replace(model, parameters)(x).sum())(nn.parameters(model))
    assert same(nn.parameters(whole), by_path)
    assert whole[0].alive.tolist() == [False] * 5
    with pytest.raises(fs.Error, match=r"`pair\[1\]` is int64"):
        fs.grad(lambda pair: pair[0](x).sum())((model, np.arange(2)))
    for jacobian in fs.jacfwd, fs.jacrev:
        with pytest.raises(fs.Error, match=r"alive` is bool"):
            jacobian(lambda model: model.gate.sum())(model[0])

import numpy as np
import pytest

import fusile as fs
from fusile import nn
from tests.nn.layer_checks import KEY, close, matches_torch, normal, quietly
from tests.nn.pytorch import both_ways, load_torch, optimized
from tests.oracle import bfloat16

X = normal(5, 3, dtype=np.float32)


def test_an_mlp_is_its_formula():
    def by_hand(model, x):
        first, second = model.layers
        return np.maximum(0, x @ first.weight.T + first.bias) @ second.weight.T + second.bias

    model, x = nn.MLP([3, 8, 2], dropout=0.5, key=KEY), fs.Spec(("B", 3), "float32")
    assert list(nn.parameters(model)) == ["layers.0.weight", "layers.0.bias", "layers.1.weight", "layers.1.bias"]
    assert optimized(lambda model, x: model(x), model, x) == optimized(by_hand, model, x)
    np.testing.assert_array_equal(model(X), by_hand(model, X))


@both_ways
def test_the_options_of_an_mlp(wrap):
    model = nn.MLP(np.array([3, 8, 2]), nn.tanh, final_activation=nn.sigmoid, dropout=1, dtype=float, key=KEY)
    close(wrap(model)(X), nn.sigmoid(model.layers[1](np.tanh(model.layers[0](X)))))
    close(wrap(model)(X, key=KEY), np.tile(nn.sigmoid(model.layers[1].bias), (5, 1)))
    with pytest.raises(fs.Error, match="Linear at `layers.0` takes 3 features"):
        wrap(model)(X.T)


def test_swiglu():
    layer = nn.SwiGLU(3, 8, key=KEY)
    gate, up, down = (nn.arrays(layer)[f"{name}_proj.weight"].astype(float) for name in ("gate", "up", "down"))
    close(fs.jit(layer)(X), (X @ gate.T / (1 + np.exp(-X @ gate.T)) * (X @ up.T)) @ down.T)


def test_flatten():
    program = fs.jit(nn.Flatten()).compile(fs.Spec(("B", 2, 3), "float64"))
    for size in (0, 4):
        x = normal(size, 2, 3)
        np.testing.assert_array_equal(program(x), x.reshape(size, 6), strict=True)
    assert nn.Flatten(0, -2)(x).shape == (8, 3)
    with pytest.raises(fs.Error, match=r"Flatten at `0` .* shape \(3,\)"):
        nn.Sequential(nn.Flatten())(np.ones(3))


@pytest.mark.parametrize("padding_idx", [pytest.param(None, marks=pytest.mark.slow), -2])
def test_an_embedding_is_pytorchs(target, padding_idx):
    torch, layer = load_torch(), nn.Embedding(5, 3, padding_idx, key=KEY)
    ids = np.array([[0, 3, 3], [4, 0, 1]], np.uint8)
    assert layer.weight[3].any() == (padding_idx is None)
    matches_torch(
        lambda weight: nn.replace(layer, weight=weight)(ids),
        lambda weight: torch.nn.functional.embedding(torch.tensor(ids).long(), weight, padding_idx),
        X,
    )


@both_ways
def test_bad_ids(wrap):
    model = wrap(nn.Sequential(nn.Embedding(5, 3, key=KEY)))
    for bad in (5, -1):
        with pytest.raises(fs.Error, match=f"takes ids from 0 to 4, but was given {bad}.") as raised:
            model(np.array([0, bad]))
        assert wrap is fs.jit or "Embedding at `0`" in str(raised.value)
    with pytest.raises(fs.Error, match="Embedding at `0` takes integer ids"):
        model(X)


def test_dropout(target):
    x = np.ones((40, 50), np.float32)
    y = nn.Dropout(0.2)(x, KEY)
    assert y.dtype == np.float32 and set(y.ravel()) == {0, 1.25} and abs((y == 0).mean() - 0.2) < 0.03
    assert not np.array_equal(y, nn.dropout(x, 0.2, fs.random.key(1)))
    compiled = fs.jit(nn.dropout, dynamic={"x": {0: "B"}})
    for p, expected in [(0.2, y), (0.0, x), (1.0, 0 * x)]:
        np.testing.assert_array_equal(compiled(x, p, KEY), expected, strict=True)
        np.testing.assert_array_equal(quietly(nn.dropout, x, p, KEY), expected, strict=True)
    np.testing.assert_array_equal(fs.jit(fs.grad(lambda x: nn.dropout(x, 0.2, KEY).sum()))(x), y)
    assert nn.Dropout(0.2)(x) is x


@both_ways
@pytest.mark.parametrize("dtype", [np.float16, bfloat16])
def test_channel_dropout(wrap, dtype):
    y = wrap(nn.ChannelDropout(0.5))(np.ones((6, 8, 2, 3), dtype), KEY)
    assert y.dtype == dtype and set(y.ravel().tolist()) == {0, 2}
    assert (y == y[:, :, :1, :1]).all() and (y != y[:1]).any() and (y != y[:, :1]).any()
    with pytest.raises(fs.Error, match="ChannelDropout at `0` takes"):
        wrap(nn.Sequential(nn.ChannelDropout()))(np.ones(3))


@pytest.mark.slow
def test_layers_are_built_and_run_under_vmap():
    def build(key):
        mlp = nn.MLP([3, 4, 2], nn.gelu, dropout=0.5, key=key)
        return nn.Sequential(nn.Embedding(5, 3, 0, key=key), nn.BatchNorm(3), mlp)

    keys, ids = fs.random.split(KEY), np.arange(5)
    actual = fs.vmap(lambda key: nn.apply(build(key), ids, key=key))(keys)
    fs.tree.map(lambda many, one: close(many[1], one), actual, nn.apply(build(keys[1]), ids, key=keys[1]))


@pytest.mark.parametrize(
    "name, options",
    [
        ("uniform", {"a": -1, "b": 3}),
        ("normal", {"mean": 2, "std": 3}),
        ("xavier_uniform", {"gain": 2}),
        ("xavier_normal", {}),
        ("kaiming_uniform", {"a": 5**0.5}),
        ("kaiming_normal", {}),
        ("kaiming_normal", {"mode": "fan_out", "nonlinearity": "tanh"}),
    ],
)
def test_initialisers_have_pytorchs_distributions(name, options):
    torch, shape = load_torch(), (200, 50, 2, 3)
    theirs = getattr(torch.nn.init, f"{name}_")(torch.empty(shape), **options, generator=torch.Generator()).numpy()
    ours = getattr(nn.init, name)(KEY, shape, **options)
    assert ours.dtype == np.float32 and ours.shape == shape
    # Five standard errors of the difference between two samples' quantiles.
    levels = [0.05, 0.25, 0.5, 0.75, 0.95]
    np.testing.assert_allclose(np.quantile(ours, levels), np.quantile(theirs, levels), atol=0.06 * theirs.std())
    assert getattr(nn.init, name)(KEY, (0, 3), dtype=bfloat16).dtype == bfloat16


def test_gains_are_pytorchs():
    for name in ("linear", "conv2d", "sigmoid", "tanh", "relu", "selu", "leaky_relu"):
        assert nn.init.calculate_gain(name) == load_torch().nn.init.calculate_gain(name)


@pytest.mark.parametrize(
    "make, message",
    [
        (lambda: nn.MLP([3], key=KEY), "two widths or more"),
        (lambda: nn.MLP(3, key=KEY), "`sizes` is 3"),
        (lambda: nn.MLP([3, 0, 2], key=KEY), r"`sizes\[1\]` must be at least 1"),
        (lambda: nn.MLP([3, 2], "relu", key=KEY), "`activation` is 'relu'"),
        (lambda: nn.MLP([3, 2], dropout=2, key=KEY), "`dropout` must be from 0 to 1"),
        (lambda: nn.SwiGLU(3, 2.5, key=KEY), "`hidden_features` must be an integer"),
        (lambda: nn.Embedding(3, 2, 3, key=KEY), "`padding_idx` must be from -3 to 2"),
        (lambda: nn.Dropout(-0.1), "`p` must be from 0 to 1"),
        (lambda: nn.channel_dropout(np.ones(3)), "batch, channels"),
        (lambda: nn.init.xavier_normal(KEY, (3,)), "no fan in"),
        (lambda: nn.init.kaiming_normal(KEY, (3, 2), mode="in"), "`mode` must be one of"),
        (lambda: nn.init.uniform(KEY, 3, 1, 0), "`b` must be"),
        (lambda: nn.init.normal(KEY, 3, dtype=int), "`dtype` must be"),
    ],
)
def test_bad_arguments(make, message):
    with pytest.raises(fs.Error, match=message):
        make()


WEIGHTED = {
    "Linear": lambda **options: nn.Linear(3, 2, key=KEY, **options),
    "Dense": lambda **options: nn.Dense(2, "relu", in_features=3, key=KEY, **options),
    "Conv1d": lambda **options: nn.Conv1d(5, 2, 2, key=KEY, **options),
    "ConvTranspose1d": lambda **options: nn.ConvTranspose1d(5, 2, 2, key=KEY, **options),
    "MultiHeadAttention": lambda **options: nn.MultiHeadAttention(3, 1, key=KEY, **options),
}


@both_ways
@pytest.mark.parametrize("kind", WEIGHTED)
def test_a_product_keeps_bfloat16(kind, wrap):
    assert wrap(WEIGHTED[kind](dtype=bfloat16))(X.astype(bfloat16)).dtype == bfloat16


@pytest.mark.parametrize("kind", WEIGHTED)
def test_what_a_layer_with_weights_refuses(kind):
    with pytest.raises(fs.Error, match="`dtype` must be"):
        WEIGHTED[kind](dtype=None)
    for x in (X.astype(str), X.astype(object), np.ma.masked_less(X, 0)):
        with pytest.raises(fs.Error):
            WEIGHTED[kind]()(x)


def test_a_tensor_is_converted_or_refused():
    x, linear = load_torch().tensor(X), WEIGHTED["Linear"]()
    y = quietly(linear, x)
    assert type(y) is np.ndarray and np.array_equal(y, linear(X))
    for layer in (WEIGHTED["Conv1d"](), nn.MaxPool1d(2)):
        with pytest.raises(fs.Error, match="given a Tensor"):
            layer(x)


def test_a_state_dict_with_batch_norm_crosses_both_ways(tmp_path):
    import safetensors.torch

    torch, path = load_torch(), tmp_path / "model.safetensors"
    twin = torch.nn.Sequential(torch.nn.Linear(3, 4), torch.nn.BatchNorm1d(4))
    twin(torch.tensor(X))
    safetensors.torch.save_file(twin.state_dict(), path)
    model = nn.load(nn.Sequential(nn.Linear(3, 4, key=KEY), nn.BatchNorm(4)), path)
    close(model(X), twin.eval()(torch.tensor(X)).detach().numpy())

    model = nn.apply(model, X)[1]
    nn.save(model, path)
    twin.load_state_dict(safetensors.torch.load_file(path))
    close(model(X), twin(torch.tensor(X)).detach().numpy())

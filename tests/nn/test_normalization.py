import numpy as np
import pytest

import fusile as fs
from fusile import nn
from tests.nn.layer_checks import KEY, close, matches_torch, normal, quietly
from tests.nn.pytorch import both_ways, load_torch, optimized
from tests.oracle import bfloat16

X = normal(3, 4, 2, 5) * 2 + 1


def compare(layer, twin, x, training=False):
    """Gives both the same random arrays, by name, and compares the gradient for each."""
    torch, names = load_torch(), list(nn.parameters(layer))
    assert names == [name for name, _ in twin.named_parameters()]

    def ours(x, *arrays):
        model = nn.replace(layer, dict(zip(names, arrays)))
        return nn.apply(model, x)[0] if training else model(x)

    def theirs(x, *arrays):
        return torch.func.functional_call(twin.double().train(training), dict(zip(names, arrays)), x)

    arrays = [normal(*old.shape, dtype=x.dtype, seed=n + 1) for n, old in enumerate(nn.parameters(layer).values())]
    matches_torch(ours, theirs, x, *arrays, scale=4)


@pytest.mark.parametrize(
    "name, args, options",
    [
        ("LayerNorm", [(2, 5), 0.1], {}),
        pytest.param("LayerNorm", [5], {"bias": False}, marks=pytest.mark.slow),
        ("RMSNorm", [5], {}),
        pytest.param("RMSNorm", [(2, 5), 0.1], {"elementwise_affine": False}, marks=pytest.mark.slow),
        ("GroupNorm", [2, 4], {}),
    ],
)
def test_layers_are_pytorchs(name, args, options):
    compare(getattr(nn, name)(*args, **options), getattr(load_torch().nn, name)(*args, **options), X)


def test_batch_norm_is_pytorchs():
    torch = load_torch()
    compare(nn.BatchNorm(4), torch.nn.BatchNorm2d(4), X.astype(np.float32), training=True)
    for x, kind in [(X[:, :, 0, 0], "1d"), (X[:1, :, 0], "1d"), (X[..., None], "3d")]:
        layer, twin = (
            nn.BatchNorm(4, 1e-3, 0.3, dtype=float),
            getattr(torch.nn, f"BatchNorm{kind}")(4, 1e-3, 0.3).double(),
        )
        for batch in (x, x * x):
            y, layer = nn.apply(layer, batch)
            close(y, twin(torch.tensor(batch)).detach().numpy())
        for name, array in nn.arrays(layer).items():
            close(array, twin.state_dict()[name].numpy())
    compare(layer, twin, x)


def test_statistics_with_any_batch_size(target):
    model, x = nn.Sequential(nn.GroupNorm(2, 4), nn.BatchNorm(4), nn.LayerNorm(5), nn.RMSNorm(5)), X.astype(np.float32)
    program = fs.jit(nn.apply).compile(model, fs.Spec(("B", 4, 2, 5), "float32"))
    for size in (1, 3):
        actual, expected = program(model, x[:size]), nn.apply(model, x[:size])
        assert fs.tree.structure(actual[1]) == fs.tree.structure(model)
        fs.tree.map(close, actual, expected)


@pytest.mark.parametrize("dtype", [np.float16, pytest.param(bfloat16, marks=pytest.mark.slow)])
def test_half_precision_has_wide_statistics(dtype):
    def run(layers, x):
        return [nn.apply(layer, x) for layer in layers]

    x = (normal(2, 4, 600) * 400 + 1000).astype(dtype)
    kinds = [(nn.LayerNorm, 600), (nn.RMSNorm, 600), (nn.GroupNorm, 2, 4), (nn.BatchNorm, 4, 1e-5, 1)]
    expected = run([kind(*args, dtype=float) for kind, *args in kinds], x.astype(float))
    for function in (run, fs.jit(run)):
        actual = quietly(function, [kind(*args, dtype=dtype) for kind, *args in kinds], x)
        assert all(y.dtype == dtype for y, _ in actual) and actual[-1][1].running_var.dtype == np.float32
        fs.tree.map(close, actual, expected)


def test_the_ir_is_the_formulas():
    def layer_norm(layer, x):
        centred = x - x.mean(-1, keepdims=True)
        return centred * (1 / np.sqrt(np.square(centred).mean(-1, keepdims=True) + 1e-5)) * layer.weight + layer.bias

    def rms_norm(layer, x):
        return x * (1 / np.sqrt(np.square(x).mean(-1, keepdims=True) + 1e-6)) * layer.weight

    x = fs.Spec(("B", 5), "float32")
    for layer, by_hand in [(nn.LayerNorm(5), layer_norm), (nn.RMSNorm(5, 1e-6), rms_norm)]:
        assert optimized(lambda layer, x: layer(x), layer, x) == optimized(by_hand, layer, x)


@both_ways
@pytest.mark.parametrize(
    "layer, shape, message",
    [
        (nn.LayerNorm((2, 5)), (5,), r"ends in \(2, 5\), but was given \(5,\)"),
        (nn.RMSNorm(5), (5, 1), r"ends in \(5,\)"),
        (nn.GroupNorm(2, 4), (4, 2), "takes 4 channels on axis 1"),
        (nn.SpectralNorm(nn.Linear(4, 2, key=KEY), key=KEY), (3,), "takes 4 features"),
        (nn.BatchNorm(4), (4,), "takes 4 channels on axis 1"),
        (nn.BatchNorm(4), (1, 4, 1), "two values or more for each channel"),
    ],
)
def test_a_wrong_shape_names_the_path(wrap, layer, shape, message):
    with pytest.raises(fs.Error, match=f"{type(layer).__name__} at `1` .*{message}"):
        wrap(nn.apply)(nn.Sequential(nn.relu, layer), np.ones(shape))


@pytest.mark.parametrize(
    "make, message",
    [
        (lambda: nn.LayerNorm(0), "`normalized_shape` must be at least 1"),
        (lambda: nn.RMSNorm(()), "`normalized_shape` must have one size"),
        (lambda: nn.LayerNorm(3, -1), "`eps`"),
        (lambda: nn.LayerNorm(3, dtype=int), "`dtype`"),
        (lambda: nn.GroupNorm(3, 4), "`num_groups` must divide the 4 channels"),
        (lambda: nn.BatchNorm(4, momentum=2), "`momentum`"),
        (lambda: nn.layer_norm(X, 5, np.ones(1)), r"`weight` has the shape \(1,\)"),
        (lambda: nn.rms_norm(X, 4), r"ends in \(4,\)"),
        (lambda: nn.group_norm(np.ones(4), 2), "batch, channels"),
        (lambda: nn.SpectralNorm(nn.relu, key=KEY), "no `weight`"),
    ],
)
def test_bad_arguments(make, message):
    with pytest.raises(fs.Error, match=message):
        make()


def test_spectral_norm_is_pytorchs():
    torch, x = load_torch(), normal(3, 6)
    layer = nn.SpectralNorm(nn.Linear(6, 4, dtype=float, key=KEY), 2, key=KEY)
    layer = nn.replace(layer, {"layer.weight": normal(4, 6, seed=1)})
    twin = torch.nn.utils.parametrizations.spectral_norm(torch.nn.Linear(6, 4).double(), n_power_iterations=2)
    own = twin.parametrizations.weight
    tensors = {"layer.weight": own.original, "layer.bias": twin.bias, "u": own[0]._u, "v": own[0]._v}
    for path, array in nn.arrays(layer).items():
        tensors[path].data.copy_(torch.tensor(array))
    expected = twin(torch.tensor(x))
    expected.square().sum().backward()

    def loss(layer):
        y, layer = nn.apply(layer, x)
        return np.square(y).sum(), layer

    gradient, after = fs.grad(loss, has_aux=True)(layer)
    assert list(nn.parameters(layer)) == ["layer.weight", "layer.bias"]
    close(after(x), expected.detach().numpy())
    for path, tensor in tensors.items():
        close(nn.arrays(after)[path], tensor.detach().numpy())
        close(nn.arrays(gradient)[path], np.zeros(tensor.shape) if tensor.grad is None else tensor.grad.numpy(), 4)


@pytest.mark.parametrize("wrap", [lambda f: f, pytest.param(fs.jit, marks=pytest.mark.slow)], ids=["plain", "compiled"])
def test_spectral_norm_of_any_layer(wrap):
    class Probe(nn.Module):
        weight: np.ndarray
        norm: nn.BatchNorm

        def __call__(self, x):
            return self.weight + 0 * self.norm(x).sum()

    weight = (normal(2, 3, 4) + 3).astype(np.float16)
    layer = nn.SpectralNorm(Probe(0 * weight, nn.BatchNorm(4)), 6, axis=1, key=KEY)
    step = wrap(nn.apply)
    y, layer = quietly(step, layer, X.astype(np.float32))
    assert not y.any() and layer.layer.norm.running_mean.all()
    y, _ = step(nn.replace(layer, {"layer.weight": weight}), X.astype(np.float32))
    close(y.astype(np.float16), weight / np.linalg.norm(weight.swapaxes(0, 1).reshape(3, 8).astype(float), 2))

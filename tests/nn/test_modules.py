import dataclasses
import functools
import pickle

import numpy as np
import pytest

import fusile as fs
from fusile import nn

KEY = fs.random.key(0)
X = np.linspace(-1, 1, 12, dtype=np.float32).reshape(4, 3)


class Centre(nn.Module):
    buffers = ("mean",)
    mean: np.ndarray
    gain: np.ndarray

    def __call__(self, x):
        return (x - self.mean) * self.gain

    def training_pass(self, x):
        return (x - x.mean(0)) * self.gain, nn.replace(self, mean=(self.mean + x.mean(0)) / 2)


@dataclasses.dataclass(frozen=True)
class Plain:
    blocks: list
    centre: Centre

    def __call__(self, x):
        return self.centre(self.blocks[0](x))


class Net(nn.Module):
    def __init__(self, key, width=2):
        first, second = fs.random.split(key)
        self.body = Plain([nn.Sequential(np.tanh, nn.Linear(3, 2, key=first))], Centre(np.zeros(2), np.ones(2)))
        self.head = None
        self.head = nn.Linear(width, 1, key=second)
        self.count = np.array(0)

    def __call__(self, x, key=None):
        return self.head(self.body(x))


TRAINED = ["body.blocks.0.1.weight", "body.blocks.0.1.bias", "body.centre.gain", "head.weight", "head.bias"]
both_ways = pytest.mark.parametrize("wrap", [lambda f: f, fs.jit], ids=["plain", "compiled"])


@both_ways
def test_paths(wrap):
    assert list(wrap(nn.parameters)(Net(KEY))) == TRAINED
    assert set(wrap(nn.arrays)(Net(KEY))) == {*TRAINED, "body.centre.mean", "count"}


def test_a_path_is_used_once():
    with pytest.raises(fs.Error, match="Two arrays have the path `a.b`"):
        nn.arrays({"a.b": X, "a": {"b": X}})


def test_a_module_cannot_change():
    model = Net(KEY)
    for change in (lambda: setattr(model, "head", 1), lambda: setattr(model, "new", 1), lambda: delattr(model, "head")):
        with pytest.raises(fs.Error, match="fs.nn.replace"):
            change()


def test_a_module_is_built_compiled_and_pickled():
    model = Net(KEY)
    for other in (fs.jit(Net)(KEY), pickle.loads(pickle.dumps(model))):
        assert fs.tree.structure(other) == fs.tree.structure(model)
        np.testing.assert_array_equal(other(X), model(X))
    np.testing.assert_allclose(fs.jit(model)(X), model(X), rtol=1e-5)
    ensemble = fs.vmap(Net)(fs.random.split(KEY, 5))
    assert fs.vmap(lambda member: member(X))(ensemble).shape == (5, 4, 1)


def test_a_module_may_be_decorated_or_inherited_from():
    @dataclasses.dataclass(frozen=True)
    class Decorated(nn.Module):
        gain: np.ndarray
        power: int = 2

    class Doubled(nn.Linear):
        def __call__(self, x):
            return 2 * super().__call__(x)

    assert list(nn.parameters(Decorated(X))) == ["gain"]
    np.testing.assert_array_equal(Doubled(3, 2, key=KEY)(X), 2 * nn.Linear(3, 2, key=KEY)(X))


def test_repr():
    layers = nn.Sequential(nn.Linear(3, 2, bias=False, key=KEY), np.tanh)
    assert repr(layers) == "Sequential([Linear(weight=float32[2, 3], bias=None), tanh])"


@both_ways
def test_replace(wrap):
    model = Net(KEY)
    changed = wrap(lambda m: nn.replace(m, {"body.centre.gain": np.full(2, 3.0)}, head=np.negative))(model)
    np.testing.assert_allclose(changed(X), -3 * model.body(X))
    assert model.body.centre.gain.tolist() == [1, 1]
    with pytest.raises(ValueError, match="nothing at `head.wieght`.\nFix: did you mean `head.weight`"):
        wrap(lambda m: nn.replace(m, {"head.wieght": X}))(model)
    with pytest.raises(ValueError, match="no attribute `tail`"):
        nn.replace(model, tail=1)


@both_ways
def test_freezing(wrap):
    model = Net(KEY)
    frozen = wrap(lambda m: nn.freeze(m, "body", "*.bias"))(model)
    assert list(nn.parameters(frozen)) == ["head.weight"]
    assert nn.arrays(frozen).keys() == nn.arrays(model).keys()
    assert list(nn.parameters(nn.Sequential(frozen.head))) == ["0.weight"]
    assert not nn.parameters(nn.freeze(model))
    assert fs.tree.structure(wrap(nn.unfreeze)(frozen)) == fs.tree.structure(model)
    with pytest.raises(ValueError, match="nothing at `tail`"):
        nn.freeze(model, "tail")
    with pytest.raises(TypeError, match="held by a dict"):
        nn.freeze({"w": X})


@both_ways
def test_a_training_pass_reaches_every_layer(wrap):
    model = Net(KEY)
    hidden = model.body.blocks[0](X)
    y, after = wrap(nn.apply)(model, X, key=KEY)
    np.testing.assert_allclose(y, model.head(hidden - hidden.mean(0)), rtol=1e-5)
    np.testing.assert_allclose(after.body.centre.mean, hidden.mean(0) / 2, rtol=1e-5)
    assert fs.tree.structure(after) == fs.tree.structure(model) and not model.body.centre.mean.any()


def test_a_layer_that_is_called_twice_advances_twice():
    class Twice(nn.Module):
        centre: Centre

        def __call__(self, x):
            return self.centre(x) + self.centre(x) + self.centre.gain

    def loss(model):
        y, model = nn.apply(model, X)
        return y.sum(), model

    gradient, after = fs.grad(loss, has_aux=True)(Twice(Centre(np.zeros(3), np.ones(3))))
    np.testing.assert_allclose(after.centre.mean, 0.75 * X.mean(0), atol=1e-7)
    np.testing.assert_allclose(gradient.centre.gain, 4, rtol=1e-6)


def test_statistics_are_not_lost_in_a_loop():
    class Stack(nn.Module):
        centres: Centre

        def __call__(self, x):
            return fs.scan(lambda h, centre: (centre(h), None), x, self.centres)[0]

    class Mended(Stack):
        def training_pass(self, x):
            y, centres = fs.scan(lambda h, centre: nn.apply(centre, h), x, self.centres)
            return y, nn.replace(self, centres=centres)

    centres, x = Centre(np.zeros((2, 3)), np.ones((2, 3))), X.astype(float)
    with pytest.raises(fs.Error, match="`centres` ran as a copy"):
        nn.apply(Stack(centres), x)
    np.testing.assert_allclose(nn.apply(Mended(centres), x)[1].centres.mean, [x.mean(0) / 2, [0] * 3], atol=1e-12)


@both_ways
def test_keys_go_to_the_layers_that_take_them(wrap):
    def noise(x, key=None, size=1):
        return x if key is None else x + size * fs.random.uniform(key, x.shape, x.dtype)

    model = nn.Sequential(noise, np.negative, functools.partial(noise, size=2), fs.jit(noise), lambda x: x)
    draws = [fs.random.uniform(key, X.shape, X.dtype) for key in fs.random.split(KEY, 5)]
    np.testing.assert_allclose(wrap(model)(X, key=KEY), -(X + draws[0]) + 2 * draws[2] + draws[3], atol=1e-6)
    np.testing.assert_array_equal(wrap(model)(X), -X)


@both_ways
@pytest.mark.parametrize("run", [lambda model, x: model(x), nn.apply], ids=["call", "apply"])
def test_a_wrong_shape_names_the_path(wrap, run):
    with pytest.raises(ValueError, match=r"Linear at `body.blocks.0.1` takes 3 features .* \(4, 2\)") as raised:
        wrap(run)(Net(KEY), X[:, :2])
    assert isinstance(raised.value, fs.Error)
    with pytest.raises(fs.Error, match="Linear at `head` takes 5 features"):
        wrap(run)(Net(KEY, width=5), X)
    with pytest.raises(fs.Error, match="Linear at `head` takes 5 features"):
        wrap(Net(KEY, width=5))(X)


def test_a_number_in_the_place_of_a_scalar_array_stays_a_leaf():
    optimizer = fs.optim.Clipped(fs.optim.SGD(0.5), 1.0)
    for changed in (nn.replace(optimizer, {"optimizer.lr": 0.1}).optimizer, nn.replace(optimizer.optimizer, lr=0.1)):
        assert fs.tree.structure(changed) == fs.tree.structure(optimizer.optimizer)
        assert type(changed.lr) is np.ndarray and changed.lr == 0.1
    layer = Centre(np.array(1), np.float32(1))

    def change(layer, value):
        return nn.replace(layer, mean=value, gain=value)

    for changed in (change(layer, 2.5), fs.jit(change)(layer, 2.5)):
        assert (changed.mean, changed.gain, changed.gain.dtype) == (2.5, 2.5, np.float32)


def test_replace_drops_cached_properties_and_refuses_attributes_of_containers():
    @dataclasses.dataclass(frozen=True)
    class Summed:
        weight: np.ndarray

        @functools.cached_property
        def total(self):
            return self.weight.sum()

    layer = Summed(np.ones(2))
    assert (layer.total, nn.replace(layer, weight=np.ones(3)).total) == (2, 3)
    with pytest.raises(fs.Error, match="A dict .* has no attributes to replace"):
        nn.replace({"weight": X}, weight=X)


@pytest.mark.parametrize("wrap", [lambda function: function, fs.jit], ids=["plain", "jit"])
def test_an_error_in_a_copy_names_the_nearest_layer_with_a_path(wrap):
    class Doubled(nn.Module):
        layer: nn.Linear

        def __call__(self, x):
            return nn.replace(self.layer, weight=2 * self.layer.weight)(x)

    linear = nn.Linear(5, 2, key=KEY)
    for holder in (Doubled(linear), nn.SpectralNorm(linear, key=KEY)):
        for run in (lambda model, x: model(x), lambda model, x: nn.apply(model, x)):
            with pytest.raises(fs.Error, match=f"The Linear in the {type(holder).__name__} at `1.0` takes 5 features"):
                wrap(run)(nn.Sequential(np.tanh, nn.Sequential(holder)), X)


@pytest.mark.parametrize("names, message", [("mean", "is a string"), (("maen",), "names `maen`")])
def test_buffers_that_would_train_are_refused(names, message):
    class Misspelt(Centre):
        buffers = names

    with pytest.raises(fs.Error, match=message):
        Misspelt(X, X)


def test_post_init_may_assign():
    class Twice(nn.Module):
        weight: np.ndarray

        def __post_init__(self):
            self.weight = 2 * self.weight

    layer = Twice(np.ones(()))
    assert vars(layer) == {"weight": 2}
    with pytest.raises(dataclasses.FrozenInstanceError):
        layer.weight = X


def test_a_traced_setting_is_refused_by_name():
    leaky = fs.jit(lambda slope: nn.leaky_relu(X, slope).sum())
    np.testing.assert_allclose(leaky(0.5), nn.leaky_relu(X, 0.5).sum(), rtol=1e-6)
    for function in (leaky, fs.grad(leaky)):
        with pytest.raises(fs.Error, match="`negative_slope` must be a Python number"):
            function(np.float32(0.5))

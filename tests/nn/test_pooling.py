import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view

import fusile as fs
from fusile import nn
from tests.nn import pytorch
from tests.nn.pytorch import assert_close, both_ways, check_against, load_torch, seeds, slow

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")
X = np.random.default_rng(0).normal(size=(3, 2, 6, 5)).astype(np.float32)
LAYERS = [nn.MaxPool2d(3, 2, 1, ceil_mode=True), nn.AvgPool2d(3, 2, 1, ceil_mode=True, count_include_pad=False)]


def check_case(seed, kind, compiled):
    rng, rank = np.random.default_rng(seed), 2 - seed % 2

    def sizes(least, most):
        return tuple(rng.integers(least, np.add(most, 1), rank).tolist())

    size, dilation = sizes(1, 4), sizes(1, 3)
    options = {"kernel_size": size, "padding": sizes(0, np.array(size) // 2), "ceil_mode": rng.random() < 0.5}
    options |= {"stride": sizes(1, 4)} if rng.random() < 0.8 else {}
    options |= {"dilation": dilation} if kind == "max" else {"count_include_pad": rng.random() < 0.5}
    # Where a window holds only padding, PyTorch's gradient is written out of bounds.
    shape = (*[(), (1,), (2,)][rng.integers(3)], 2, *sizes(dilation if compiled else 1, 9))
    x = rng.choice([-np.inf, 0, 1, np.nan], shape, p=[0.5, 0.2, 0.2, 0.1]) if kind == "max" else rng.normal(size=shape)
    x = x.astype(rng.choice(["float32", "float64"]))
    ours, theirs = (getattr(library, f"{kind}_pool{rank}d") for library in (nn, load_torch().nn.functional))
    check_against(lambda x: ours(x, **options), lambda x: theirs(x, **options), [x], compiled, f"{shape} {options}")


@pytest.mark.parametrize("kind", ["max", "avg"])
def test_values(kind):
    for seed in range(200):
        check_case(seed, kind, compiled=False)


@seeds(1, 50)
@pytest.mark.parametrize("kind", ["max", "avg"])
def test_gradients(seed, kind):
    check_case(seed, kind, compiled=True)


@pytest.mark.parametrize("kind, rank", [("max", 1), ("max", 2), ("avg", 1), ("avg", 2)])
def test_global_pooling(kind, rank):
    x = np.round(X if rank == 2 else X[0])
    x[0, 0, :2] = np.nan
    ours = getattr(nn, f"global_{kind}_pool{rank}d")
    theirs = getattr(load_torch().nn.functional, f"adaptive_{kind}_pool{rank}d")
    check_against(ours, lambda x: theirs(x, 1).flatten(1), [x])
    assert_close(getattr(nn, f"Global{kind.title()}Pool{rank}d")()(x[1]), ours(x)[1])


@pytest.mark.parametrize("rank", [1, 2])
@pytest.mark.parametrize("name, options", [("MaxPool", {"dilation": 2}), ("AvgPool", {"count_include_pad": False})])
def test_layers(name, options, rank):
    torch = load_torch()
    ours, theirs = (getattr(home, f"{name}{rank}d")(3, 2, 1, ceil_mode=True, **options) for home in (nn, torch.nn))
    assert_close(ours(X[0]), theirs(torch.tensor(X[0])).numpy())


@pytest.mark.parametrize("check", [pytorch.check_every_way, pytorch.check_halves, slow(pytorch.check_interpreted)])
@pytest.mark.parametrize("layer", [LAYERS[0], slow(LAYERS[1])], ids=["max", "avg"])
def test_ways_to_run(check, layer):
    check(layer, X)


@pytest.mark.slow
@pytest.mark.parametrize("layer", [*LAYERS, nn.GlobalMaxPool2d()], ids=["max", "avg", "global"])
def test_symbolic_sizes(layer):
    step = fs.value_and_grad(lambda x: np.sin(layer(x)).sum())
    program = fs.jit(step).compile(fs.Spec((2, "H", 5), "float32"))
    for height in (5, 6):
        with fs.eager():
            expected = step(X[0, :, :height])
        for pair in zip(program(X[0, :, :height]), expected):
            assert_close(*pair)


def test_a_second_derivative():
    x = np.array([[1.0, 3, 2, 2]])
    hessian = fs.hessian(lambda x: (nn.max_pool1d(x, 2) ** 3).sum())(x)
    np.testing.assert_array_equal(hessian.reshape(4, 4), np.diag([0, 18, 12, 0]))


@both_ways
def test_integers(wrap):
    x = np.array([[-128, -100, 100, 127]], np.int8)
    top, mean, any_ = wrap(lambda x: (nn.max_pool1d(x, 2, 2, 1), nn.avg_pool1d(x, 2), nn.max_pool1d(x > 0, 2, 2, 1)))(x)
    assert (top.dtype, top.tolist(), mean.tolist()) == (np.int8, [[-128, 100, 127]], [[-114, 113.5]])
    assert any_.tolist() == [[False, True, True]]


@pytest.mark.parametrize("layer, reduce", [(nn.MaxPool2d(2), np.max), (nn.AvgPool2d(2), np.mean)])
def test_the_layer_is_its_formula(layer, reduce):
    def by_hand(x):
        return reduce(sliding_window_view(x, (2, 2), (2, 3))[:, :, ::2, ::2], axis=(4, 5))

    assert pytorch.optimized(lambda x: layer(x), X) == pytorch.optimized(by_hand, X)


@both_ways
def test_misuse(wrap):
    with pytest.raises(fs.Error, match="`padding` must be at most half"):
        nn.AvgPool2d(3, padding=2)
    with pytest.raises(fs.Error, match="`stride` must be at least 1"):
        nn.MaxPool1d(2, 0)
    with pytest.raises(fs.Error, match=r"MaxPool2d at `1` needs spatial sizes of at least \(3, 3\)"):
        wrap(nn.Sequential(nn.MaxPool2d(2), nn.MaxPool2d(3)))(X)
    with pytest.raises(fs.Error, match=r"global_avg_pool1d takes the shape \(batch, channels, length\)"):
        wrap(nn.global_avg_pool1d)(X)

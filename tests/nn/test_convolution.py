import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view

import fusile as fs
from fusile import nn
from tests.nn import pytorch
from tests.nn.pytorch import assert_close, both_ways, check_against, load_torch, seeds, slow

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning", "ignore:Using padding='same'")
KEY = fs.random.key(0)
X = np.random.default_rng(0).normal(size=(3, 4, 6, 5)).astype(np.float32)


def check_case(seed, is_transposed, compiled):
    rng = np.random.default_rng(seed)
    rank, groups = 2 - seed % 2, int(rng.integers(1, 4))

    def sizes(least, most):
        return tuple(rng.integers(least, most + 1, rank).tolist())

    inputs, outputs = rng.integers(1, 4, 2)
    options = {"stride": sizes(1, 3), "padding": sizes(0, 4), "dilation": sizes(1, 3), "groups": groups}
    if is_transposed:
        options["padding"], options["output_padding"] = sizes(0, 2), sizes(0, 1)
    elif rng.random() < 0.3:
        options.update([{"padding": "same", "stride": 1}, {"padding": "valid"}][rng.integers(2)])
    channels = (groups * inputs, outputs) if is_transposed else (groups * outputs, inputs)
    shapes = [(*[(), (1,), (2,)][rng.integers(3)], groups * inputs, *sizes(1, 9)), (*channels, *sizes(1, 4))]
    dtype = rng.choice(["float32", "float64"])
    arrays = [rng.normal(size=shape).astype(dtype) for shape in shapes + [groups * outputs] * rng.integers(2)]
    name = f"conv{'_transpose' * is_transposed}{rank}d"
    ours, theirs = getattr(nn, name), getattr(load_torch().nn.functional, name)

    def reference(*tensors):
        y = theirs(*tensors, **options)
        if not y.numel():
            raise RuntimeError("PyTorch refuses only some of the empty outputs.")
        return y

    check_against(lambda *arrays: ours(*arrays, **options), reference, arrays, compiled, f"{name} {shapes} {options}")


@pytest.mark.parametrize("is_transposed", [False, True])
def test_values(is_transposed):
    for seed in range(150):
        check_case(seed, is_transposed, compiled=False)


@seeds(1, 50)
@pytest.mark.parametrize("is_transposed", [False, True])
def test_gradients(seed, is_transposed):
    check_case(seed, is_transposed, compiled=True)


@pytest.mark.parametrize(
    "name, arguments, options",
    [
        ("Conv1d", (4, 6, 2), {"padding": "same", "dilation": 3, "bias": False}),
        ("Conv2d", (4, 6, (3, 2), 2, (4, 1)), {"groups": 2}),
        ("ConvTranspose1d", (4, 6, 3, 2, 1), {"output_padding": 1}),
        ("ConvTranspose2d", (4, 6, (2, 3), (3, 1)), {"groups": 2, "dilation": 2}),
    ],
)
def test_a_layer_takes_pytorchs_weights(name, arguments, options):
    torch, x = load_torch(), X if name.endswith("2d") else X[:, :, 0]
    layer, reference = getattr(nn, name)(*arguments, **options, key=KEY), getattr(torch.nn, name)(*arguments, **options)
    reference.load_state_dict({path: torch.tensor(array) for path, array in nn.parameters(layer).items()})
    assert_close(layer(x), reference(torch.tensor(x)).detach().numpy())
    assert 0.8 < np.abs(layer.weight).max() * np.sqrt(layer.weight[0].size) <= 1


@pytest.mark.parametrize("check", [pytorch.check_every_way, pytorch.check_halves, slow(pytorch.check_interpreted)])
@pytest.mark.parametrize("kind", [nn.Conv2d, slow(nn.ConvTranspose2d)])
def test_ways_to_run(check, kind):
    check(kind(4, 2, 3, 2, 1, groups=2, key=KEY), X)


@pytest.mark.parametrize("kind", [nn.Conv1d, slow(nn.ConvTranspose1d)])
def test_a_symbolic_length(kind):
    layer = kind(4, 2, 3, 2, 1, key=KEY)
    program = fs.jit(layer).compile(fs.Spec((3, 4, "T"), "float32"))
    for length in (3, 4, 6):
        assert_close(program(X[:, :, :length, 0]), layer(X[:, :, :length, 0]))


@pytest.mark.parametrize(("size", "stride", "padding", "contractions"), [(4, 2, 1, 2), (16, 8, 4, 2), (3, 3, 0, 1)])
def test_a_transposed_convolution_has_a_product_for_each_band_of_phases_and_gradient(
    size, stride, padding, contractions
):
    layer, x = nn.ConvTranspose1d(4, 2, size, stride, padding, key=KEY), X[..., 0]
    both = fs.jit(fs.value_and_grad(lambda layer, x: (layer(x) ** 2).sum(), (0, 1)))
    assert both.compile(layer, x).stages["optimized"].count('"fusile.contract"') == contractions + 2


def test_a_masked_result_hides_a_nan_from_the_gradient_of_a_transposed_convolution():
    weight, x = X[0, :, :2, :4], X[..., 0]
    holed = x.copy()
    holed[1, 2, 3] = np.nan
    is_kept = ~np.isnan(nn.conv_transpose1d(holed, weight, None, 2, 1))
    assert (~is_kept).sum() == 2 * 4
    gradient = fs.jit(fs.grad(lambda w, x: np.where(is_kept, nn.conv_transpose1d(x, w, None, 2, 1), 0).sum()))
    assert_close(gradient(weight, holed), gradient(weight, x))
    holed[0, 0, 0] = np.nan
    assert np.isnan(gradient(weight, holed)).any()


def test_a_nan_reaches_the_tangent_of_a_transposed_convolution():
    weight, holed = X[0, :, :2, :4], X[..., 0].copy()
    holed[1, 2, 3] = np.nan
    value, tangent = fs.jvp(lambda w: nn.conv_transpose1d(holed, w, None, 2, 1), (weight,), (weight,))
    assert np.isnan(value).any()
    np.testing.assert_allclose(tangent, value, atol=1e-5)


def test_integer_pixels():
    layer, pixels = nn.Conv2d(4, 2, 3, key=KEY), (40 * np.abs(X)).astype(np.uint8)
    assert_close(layer(pixels), layer(pixels.astype(np.float32)))


def test_the_layer_is_its_formula():
    def by_hand(layer, x):
        x = np.pad(x.reshape(3, 2, 2, 6, 5), [(0, 0)] * 3 + [(1, 1)] * 2)
        windows = sliding_window_view(x, (3, 3), (3, 4))[..., ::2, ::2, :, :]
        y = np.einsum("ngcHWhw,gochw->ngoHW", windows, layer.weight.reshape(2, 3, 2, 3, 3))
        return y.reshape(3, 6, 3, 3) + layer.bias.reshape(6, 1, 1)

    layer = nn.Conv2d(4, 6, 3, 2, 1, groups=2, key=KEY)
    assert pytorch.optimized(lambda layer, x: layer(x), layer, X) == pytorch.optimized(by_hand, layer, X)


@pytest.mark.parametrize(
    "kind, options, words",
    [
        (nn.Conv2d, {"kernel_size": 0}, "`kernel_size` must be at least 1"),
        (nn.Conv2d, {"stride": (1, 2, 3)}, "`stride` must be an integer, or one for each"),
        (nn.Conv2d, {"dilation": 1.5}, "`dilation` must be an integer"),
        (nn.Conv2d, {"padding": -1}, "`padding` must be at least 0"),
        (nn.Conv2d, {"padding": "full"}, '"same" or "valid"'),
        (nn.Conv1d, {"padding": "same", "stride": 2}, "needs a stride of 1"),
        (nn.Conv1d, {"groups": 4}, "`out_channels` must be a multiple of groups=4"),
        (nn.ConvTranspose1d, {"groups": 3}, "`in_channels` must be a multiple of groups=3"),
        (nn.ConvTranspose2d, {"output_padding": 1}, "`output_padding` must be under"),
    ],
)
def test_bad_options(kind, options, words):
    with pytest.raises(fs.Error, match=words):
        kind(4, 6, **{"kernel_size": 3, **options}, key=KEY)


@both_ways
def test_bad_input(wrap):
    model, weight = nn.Sequential(np.tanh, nn.Conv2d(4, 2, 3, key=KEY)), np.ones((4, 4, 1, 1))
    for function, x, words in [
        (model, X.transpose(0, 2, 3, 1), "Conv2d at `1` takes 4 channels on axis 1.*\nFix: put the channels before"),
        (model, X[0, 0], r"Conv2d at `1` takes the shape \(batch, channels, height, width\)"),
        (model, X[..., :2], r"Conv2d at `1` needs spatial sizes of at least \(3, 3\)"),
        (model, X[..., :0], "no empty spatial axis"),
        (lambda x: nn.conv2d(x, weight[0]), X, "conv2d takes a weight of shape"),
        (lambda x: nn.conv2d(x, weight, groups=3), X, "with groups=3"),
        (lambda x: nn.conv2d(x, weight, 2), X, r"takes a bias of shape \(4,\), but was given 2"),
        (lambda x: nn.conv_transpose2d(x, weight, padding=3), X, "has no output"),
    ]:
        with pytest.raises(fs.Error, match=words):
            wrap(function)(x)

import numpy as np
import pytest

import fusile as fs
from fusile import nn
from tests.nn import pytorch
from tests.nn.pytorch import assert_close, both_ways, check_against, load_torch, seeds, slow

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")
X = np.random.default_rng(0).normal(size=(3, 2, 4, 5)).astype(np.float32)
MODES = ["nearest", "linear", "bilinear", "bicubic"]


def check_case(seed, mode, compiled):
    rng = np.random.default_rng(seed)
    rank = {"nearest": rng.integers(1, 4), "linear": 1}.get(mode, 2)
    # In float64, the places read agree to the last bits. "nearest" follows PyTorch's choice for float32.
    x = rng.normal(size=(2, 2, *rng.integers(1, 10, rank))).astype(np.float32 if mode == "nearest" else np.float64)
    size, scale = tuple(rng.integers(1, 16, rank).tolist()), None
    if rng.random() < 0.5:
        size, scale = None, tuple(rng.choice([0.3, 0.5, 0.75, 1, 1.1, 1.5, 2, 2.2, 7 / 3, 3], rank).tolist())
        sizes = [(old, int(old * factor)) for old, factor in zip(x.shape[2:], scale) if factor % 1]
        if mode == "nearest" and any(new in (old, 2 * old) for old, new in sizes):
            scale = 3.0  # Here PyTorch's kernels disagree with each other, and with their own gradients.
    aligned = None if mode == "nearest" else rng.random() < 0.5
    interpolate = load_torch().nn.functional.interpolate
    check_against(
        lambda x: nn.resize(x, size, scale, mode, bool(aligned)),
        lambda x: interpolate(x, size, scale, mode, aligned),
        [x],
        compiled,
        f"{x.shape} {size} {scale} {aligned}",
    )


@pytest.mark.parametrize("mode", MODES)
def test_values(mode):
    for seed in range(200):
        check_case(seed, mode, compiled=False)


@seeds(1, 20)
@pytest.mark.parametrize("mode", MODES)
def test_gradients(seed, mode):
    check_case(seed, mode, compiled=True)


def test_nearest_rounds_as_pytorch_does():
    torch = load_torch()
    for old in range(1, 60):
        x = np.arange(old, dtype=np.float32).reshape(1, 1, old)
        for new in range(1, 90):
            expected = torch.nn.functional.interpolate(torch.tensor(x), new)
            assert nn.resize(x, new).tolist() == expected.tolist(), (old, new)


@pytest.mark.parametrize("check", [pytorch.check_every_way, pytorch.check_halves, slow(pytorch.check_interpreted)])
@pytest.mark.parametrize("mode", ["bilinear", *[slow(m) for m in MODES[::3]]])
def test_ways_to_run(check, mode):
    check(nn.Resize((8, 3), mode=mode), X)


@pytest.mark.parametrize(
    "options", [{"scale": 2}, {"size": 7}, {"scale": 1.5, "mode": "linear", "align_corners": True}]
)
def test_a_symbolic_length(options):
    layer = nn.Resize(**options)
    program = fs.jit(layer).compile(fs.Spec((2, 4, "T"), "float32"))
    for length in (3, 4, 5):
        assert_close(program(X[0, ..., :length]), layer(X[0, ..., :length]))


@both_ways
def test_nearest_keeps_integers(wrap):
    labels = wrap(nn.Resize(scale=1.5))(np.array([[[3, 255]]], np.uint8))
    assert (labels.dtype, labels.tolist()) == (np.uint8, [[[3, 3, 255]]])


@pytest.mark.parametrize(
    "options, words",
    [
        ({}, "Exactly one of"),
        ({"size": 2, "scale": 2}, "Exactly one of"),
        ({"size": 2.5}, "`size` must be an integer"),
        ({"scale": 0}, "`scale` must be above 0"),
        ({"scale": (2,), "mode": "bicubic"}, "`scale` must have an entry for each"),
        ({"size": 2, "mode": "area"}, "`mode` must be one of"),
        ({"size": 2, "align_corners": True}, "`align_corners` has no meaning"),
    ],
)
def test_bad_options(options, words):
    with pytest.raises(fs.Error, match=words):
        nn.Resize(**options)


@both_ways
def test_bad_input(wrap):
    model = wrap(nn.Sequential(nn.Resize(scale=0.3, mode="bilinear")))
    for x, words in [
        (X[0], "takes batch, channel and 2 spatial"),
        (X > 0, "takes floats"),
        (X[..., :3], "cannot take"),
    ]:
        with pytest.raises(fs.Error, match=f"Resize at `0` {words}"):
            model(x)

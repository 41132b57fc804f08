"""Residual blocks, the U-Net, and folding batch norms."""

import functools
import re
import runpy
from pathlib import Path

import numpy as np
import pytest

import fusile as fs
from fusile import models, nn
from fusile.nn.paths import walk
from tests.nn.layer_checks import KEY, normal
from tests.nn.pytorch import assert_close, check_every_way, check_interpreted, load_torch

X = normal(3, 4, 9, 10, dtype=np.float32)
CONDITION, LABELS = normal(3, 5, dtype=np.float32), np.array([2, 0, 1])


def used(model):
    """The model with norms and statistics that are far from the identity."""
    rng, paths = np.random.default_rng(0), [path for path, part, _ in walk(model) if isinstance(part, nn.BatchNorm)]
    arrays = {path: array for path, array in nn.arrays(model).items() if path.rpartition(".")[0] in paths}
    return nn.replace(model, {path: rng.uniform(0.5, 1.5, a.shape).astype(a.dtype) for path, a in arrays.items()})


def norms_in(model):
    return sum(isinstance(part.value, nn.BatchNorm) for part in walk(model))


def check_folding(model, *inputs, left=0, pairs=()):
    model = used(model)
    before, folded = model(*inputs), nn.fold_batch_norm(model, *pairs)
    assert norms_in(folded) == left and folded(*inputs).dtype == before.dtype
    assert np.abs(folded(*inputs) - before).max() < 1e-4 and np.array_equal(model(*inputs), before)
    return folded


class Twin:
    """PyTorch's functions over a model's arrays, in a training pass."""

    def __init__(self, model):
        self.torch = load_torch()
        self.f = self.torch.nn.functional
        self.arrays = {path: self.torch.tensor(array) for path, array in nn.arrays(model).items()}

    def of(self, path):
        return self.arrays[f"{path}.weight"], self.arrays.get(f"{path}.bias")

    def stage(self, x, conv, norm, stride=1):
        weight = self.arrays[f"{conv}.weight"]
        y = self.f.conv2d(x, weight, None, stride, weight.shape[-1] // 2)
        return self.f.batch_norm(y, None, None, *self.of(norm), training=True)


@pytest.mark.parametrize(("outputs", "stride"), [(4, 1), (8, 1), (4, 2)])
@pytest.mark.parametrize("bottleneck", [False, True])
def test_a_residual_block_against_pytorch(outputs, stride, bottleneck):
    block, x = (
        used(nn.ResidualBlock(4, outputs, stride, bottleneck=bottleneck, dtype=np.float64, key=KEY)),
        normal(*X.shape),
    )
    twin = Twin(block)
    y = skip = twin.torch.tensor(x)
    for n, step in enumerate((1, stride, 1) if bottleneck else (stride, 1), 1):
        y = twin.stage(y.relu() if n > 1 else y, f"conv{n}", f"bn{n}", step)
    if (outputs, stride) != (4, 1):
        skip = twin.stage(skip, "downsample.0", "downsample.1", stride)
    actual, after = nn.apply(block, x)
    assert_close(actual, (y + skip).relu().numpy())
    assert not np.allclose(after.bn2.running_mean, block.bn2.running_mean)
    check_folding(block, x)


def test_a_unet_against_pytorch():
    model, x = (
        used(models.UNet(4, 2, (3, 5, 6), condition_width=5, classes=3, dtype=np.float64, key=KEY)),
        normal(*X.shape),
    )
    twin = Twin(model)
    torch, f = twin.torch, twin.f

    def level(x, path):
        a, b = f.linear(torch.tensor(CONDITION).double(), *twin.of(f"{path}.modulation"))[..., None, None].chunk(2, 1)
        x = (twin.stage(x, f"{path}.conv1", f"{path}.norm1") * (1 + a) + b).relu()
        return twin.stage(x, f"{path}.conv2", f"{path}.norm2").relu()

    fine = level(torch.tensor(nn.conditioned(x, LABELS, 3)), "down.0")
    middle = level(f.max_pool2d(fine, 2), "down.1")
    y = level(f.max_pool2d(middle, 2), "down.2")
    for n, skip in enumerate((middle, fine)):
        y = f.conv_transpose2d(y, *twin.of(f"upsample.{n}"), stride=2)
        y = level(torch.cat([skip, f.pad(y, (0, skip.shape[3] % 2, 0, skip.shape[2] % 2))], 1), f"up.{n}")
    assert_close(nn.apply(model, x, CONDITION, LABELS)[0], f.conv2d(y, *twin.of("head")).numpy())
    check_folding(model, x, CONDITION, LABELS)


def test_a_unet_embeds_its_condition():
    norm = functools.partial(nn.GroupNorm, 2)
    model = models.UNet(4, 1, (2, 4), condition_width=6, embedding=nn.TimeEmbedding(6, key=KEY), norm=norm, key=KEY)
    y = model(X, np.array([0.0, 5.0, 90.0]))
    assert y.shape == (3, 1, 9, 10) and y.dtype == np.float32
    assert_close(model(X, 5.0)[1], y[1])
    assert np.abs(model(X, 5.0)[2] - y[2]).max() > 1e-3


@pytest.mark.parametrize("affine", [False, True])
@pytest.mark.parametrize("bias", [False, True])
@pytest.mark.parametrize(
    ("build", "x"),
    [
        (functools.partial(nn.Linear, 4, 6), X[:, :, 0, 0]),
        (functools.partial(nn.Conv1d, 4, 6, 3, groups=2), X[..., 0]),
        (functools.partial(nn.Conv2d, 4, 6, (3, 2), 2, 1), X),
        (functools.partial(nn.ConvTranspose1d, 4, 6, 3, 2), X[..., 0]),
        (functools.partial(nn.ConvTranspose2d, 4, 6, 3, 2, groups=2), X),
    ],
)
def test_folding_each_kind_of_layer(build, x, bias, affine):
    check_folding(nn.Sequential(build(bias=bias, key=KEY), nn.BatchNorm(6, eps=0.1, affine=affine), nn.relu), x)


def test_folding_a_published_resnet():
    config = models.ResNetConfig(num_channels=4, embedding_size=8, hidden_sizes=(8, 16), depths=(2, 1))
    check_folding(models.ResNetForImageClassification(config, key=KEY), X)


def test_only_a_norm_that_alone_reads_a_plain_layer_is_folded():
    class Squared(nn.Linear):
        def __call__(self, x):
            return super().__call__(x) ** 2

    linear, norm, x = nn.Linear(4, 4, key=KEY), nn.BatchNorm(4), X[:, :, 0, 0]
    check_folding(nn.Sequential(nn.Sequential(nn.relu, linear), nn.Sequential(norm, norm)), x, left=1)
    spectral, quantized = nn.SpectralNorm(linear, key=KEY), nn.quantize(linear, "float16")
    adapted = nn.replace(nn.LoRA(linear, 2, key=KEY), lora_B=np.ones((4, 2), np.float32))
    for layer in (nn.relu, Squared(4, 4, key=KEY), spectral, quantized, adapted):
        check_folding(nn.Sequential(layer, norm), x, left=1)


def test_folding_a_graph():
    builder = nn.GraphBuilder()
    x = builder.input((None, 4))
    for activation in (None, "relu"):
        x = builder.add(nn.BatchNorm(5), builder.add(nn.Dense(5, activation), x))
    shared = builder.add(nn.Dense(5), x)
    check_folding(
        builder.build(builder.add(nn.Add(), [shared, builder.add(nn.BatchNorm(5), shared)])), X[:, :, 0, 0], left=2
    )


def test_folding_by_paths_keeps_what_is_frozen():
    class Own(nn.Module):
        conv: nn.Conv2d
        norm: nn.BatchNorm

        def __call__(self, x):
            return self.norm(self.conv(x))

    model = nn.freeze(Own(nn.Conv2d(4, 2, 3, bias=False, key=KEY), nn.BatchNorm(2)))
    check_folding(model, X, left=1)
    assert not nn.parameters(check_folding(model, X, pairs=[("conv", "norm")]))


CHAIN = nn.Sequential(nn.Linear(4, 4, key=KEY), nn.BatchNorm(4))


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: nn.ResidualBlock(4, 6, bottleneck=True, key=KEY), "`out_channels`"),
        (lambda: nn.ResidualBlock(4, 4, 0, key=KEY), "`stride`"),
        (lambda: nn.ResidualBlock(4, 4, norm=nn.BatchNorm(4), key=KEY), "`norm`"),
        (lambda: nn.ResidualBlock(4, 4, key=KEY)(X[0]), r"x\[None\]"),
        (lambda: models.UNet(4, 1, (), key=KEY), "`widths`"),
        (lambda: models.UNet(4, 1, embedding=np.sin, key=KEY), "`condition_width`"),
        (lambda: models.UNet(4, 1, condition_width=5, embedding=nn.TimeEmbedding(4, key=KEY), key=KEY), "5 outputs"),
        (lambda: models.UNet(4, 1, (2,) * 5, key=KEY)(X), "16 or more"),
        (lambda: models.UNet(4, 1, (2,), key=KEY)(X, CONDITION), "no use for"),
        (lambda: models.UNet(4, 1, (2,), condition_width=5, key=KEY)(X), "no `condition`"),
        (lambda: models.UNet(4, 1, (2,), condition_width=5, key=KEY)(X, CONDITION[:2]), r"of shape \(3, 5\)"),
        (lambda: nn.fold_batch_norm(CHAIN, ("1", "0")), "Cannot fold the Linear at `0`"),
        (lambda: nn.fold_batch_norm(CHAIN, ("0", "2")), "nothing at `2`"),
        (lambda: nn.fold_batch_norm(CHAIN, "0", "1"), "two paths"),
        (lambda: nn.fold_batch_norm(CHAIN)(normal(2, 4, 4)), "batch norm of 2 axes"),
    ],
)
def test_refusals(build, message):
    with pytest.raises(fs.Error, match=message):
        build()


def test_a_small_residual_net_learns_the_shapes_and_folds():
    first, second, third = fs.random.split(KEY, 3)
    stem = nn.Conv2d(1, 16, 4, 2, key=first), nn.relu
    model = nn.Sequential(
        *stem, nn.ResidualBlock(16, 16, key=second), nn.GlobalAvgPool2d(), nn.Linear(16, 4, key=third)
    )
    options = {"loss": nn.cross_entropy, "optimizer": fs.optim.AdamW(1e-2), "batch_size": 32}
    model, _ = nn.fit(model, fs.data.shapes(1024), epochs=8, **options)
    x, y = fs.data.shapes(400, seed=1)
    logits = model(x)
    assert np.mean(logits.argmax(-1) == y) > 0.9
    assert np.abs(nn.fold_batch_norm(model)(x) - logits).max() < 1e-4


@pytest.mark.slow
@pytest.mark.parametrize("check", [check_every_way, check_interpreted])
@pytest.mark.parametrize("is_unet", [False, True])
def test_every_way_of_running(check, is_unet):
    model = models.UNet(4, 1, (2, 3), key=KEY) if is_unet else nn.ResidualBlock(4, 8, 2, key=KEY)
    check(used(model), X[..., :5, :4].copy())


@pytest.mark.slow
def test_the_example(capsys, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    runpy.run_path(str(Path(__file__).parents[2] / "examples" / "vision.py"), run_name="__main__")
    scores, changes = np.array(re.findall(r"([\d.]+)%, folding .* by (\S+)", capsys.readouterr().out), float).T
    assert len(scores) == 2 and min(scores) > 90 and max(changes) < 1e-4 and (tmp_path / "vision.png").exists()

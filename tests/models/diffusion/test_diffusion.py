import re
import runpy
from pathlib import Path

import numpy as np
import pytest

import fusile as fs
from fusile import nn
from fusile.models import Diffusion, DiT, JiT, UNet, ddim, ddpm, ddpm_schedule, dpm_solver, karras_schedule
from tests.nn.layer_checks import KEY, normal

LEVELS = ddpm_schedule()[-2::-1]
CENTRES = np.array([-1.0, 2.0, 0.5])


def ideal(prediction):
    """The best network for data that is the one point CENTRES[label]."""

    def network(x, t, labels):
        sigma = np.exp(np.interp(t, np.arange(1000), np.log(LEVELS)))[:, None]
        a, data = 1 / np.sqrt(1 + sigma**2), CENTRES[labels][:, None]
        noise = (x - a * data) / (a * sigma)
        return {"noise": noise, "data": data + 0 * x, "velocity": a * noise - a * sigma * data}[prediction]

    return network


def modes_of(points):
    """The nearest mode of the ring, and whether it is within 0.3."""
    distances = np.abs((points @ [1, 1j])[:, None] - 2 * np.exp(2j * np.pi * np.arange(8) / 8))
    return distances.argmin(axis=1), distances.min(axis=1) < 0.3


@pytest.mark.parametrize("prediction", ["noise", "data", "velocity"])
def test_an_ideal_network_has_no_loss_and_finds_the_data(prediction):
    model, labels = Diffusion(ideal(prediction), 2, prediction=prediction, classes=2), np.arange(6) % 2
    data, sigma = np.repeat(CENTRES[labels][:, None], 2, axis=1), np.geomspace(0.02, 100, 6)
    assert model.loss(data, labels, key=KEY) < 1e-20 and model.loss(data, 1 - labels, key=KEY) > 1e-3
    np.testing.assert_allclose(model(data + sigma[:, None] * normal(6, 2), sigma, labels), data, atol=1e-9)


@pytest.mark.parametrize("options", [{}, {"solver": ddpm}, {"solver": ddim, "eta": 0.5}, {"solver": dpm_solver}])
def test_guidance_goes_on_past_the_label(options):
    model = Diffusion(ideal("data"), 1, prediction="data", classes=2, label_dropout=0.1)
    with fs.eager():
        guided = model.sample(2, [0, 1], key=KEY, steps=3, guidance=3, **options)
        unlabelled = model.sample(1, key=KEY, schedule=karras_schedule(3), **options)
    np.testing.assert_allclose(guided[:, 0], 0.5 + 3 * (CENTRES[:2] - 0.5), atol=1e-5)
    np.testing.assert_allclose(unlabelled, 0.5, atol=1e-5)


def test_a_plain_network_gets_the_time_and_the_label_as_planes():
    seen = []

    def network(x):
        seen.append(x)
        return x[:, :1]

    model, x = Diffusion(network, (1, 2, 3), time_features=4, classes=2, label_dropout=0.25), normal(400, 1, 2, 3)
    model(x, LEVELS[40], 1)
    np.testing.assert_allclose(seen[0][:, :1], x / np.hypot(1, LEVELS[40]))
    np.testing.assert_allclose(seen[0][7, 1:, 1, 2], [*nn.sinusoidal_embedding(40.0, 4), 0, 1])
    model.loss(x, 0, key=KEY)
    assert 0.7 < seen[1][:, -2].mean() < 0.8 and not seen[1][:, -1].any()


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_dit_gives_its_shape_and_dtype_to_the_samples(dtype):
    with fs.eager():
        network = DiT((1, 4), 2, 4, 1, 2, dtype=dtype, key=fs.random.key(0))
        samples = Diffusion(network).sample(3, key=fs.random.key(1), steps=1)
    assert (samples.shape, samples.dtype) == ((3, 1, 4), dtype)


def test_a_unet_keeps_a_class_for_the_hidden_label():
    first, second = fs.random.split(KEY)
    unet = UNet(1, 1, (4,), condition_width=4, embedding=nn.TimeEmbedding(4, key=first), classes=3, key=second)
    with pytest.raises(fs.Error, match="build the UNet with classes=4"):
        Diffusion(unet, (1, 4, 4), label_dropout=0.5)
    with pytest.raises(fs.Error, match="maps images of 1 channels"):
        Diffusion(unet, (3, 4, 4))
    with pytest.raises(fs.Error, match="no `embedding` for the time"):
        Diffusion(nn.replace(unet, embedding=None), (1, 4, 4))
    with pytest.raises(fs.Error, match="does not tell the `shape`"):
        Diffusion(unet)
    model, x = Diffusion(unet, (1, 4, 4), classes=2, label_dropout=0.5, prediction="data"), normal(2, 1, 4, 4)
    np.testing.assert_allclose(model(x, LEVELS[7]), unet(x / np.hypot(1, LEVELS[7]), np.full(2, 7.0), 2), atol=1e-6)


def test_a_trained_model_covers_the_rings_modes(tmp_path):
    start = Diffusion(
        nn.MLP([18, 64, 64, 64, 2], nn.silu, key=KEY), 2, time_features=16, schedule=karras_schedule(40, 0.02, 20)
    )
    optimizer = fs.optim.Adam(fs.optim.cosine_schedule(1e-2, 1600))
    model, _ = nn.fit(start, fs.data.ring(4096)[0], optimizer=optimizer, epochs=100, batch_size=256)
    nn.save(model, tmp_path / "ring.safetensors")
    modes, is_near = modes_of(nn.load(start, tmp_path / "ring.safetensors").sample(1000, key=KEY, steps=20))
    assert is_near.mean() > 0.9 and np.bincount(modes[is_near], minlength=8).min() > 70


@pytest.mark.slow
@pytest.mark.parametrize("kind", [DiT, JiT])
def test_transformers_learn_each_labels_mode(kind):
    start = Diffusion(kind(2, 1, 32, 1, 2, classes=8, key=KEY), 2, label_dropout=0.1)
    model, _ = nn.fit(start, fs.data.ring(2048), optimizer=fs.optim.Adam(3e-3), epochs=40, batch_size=128)
    labels = np.arange(400) % 8
    modes, is_near = modes_of(model.sample(400, labels, key=KEY, solver=ddim, guidance=1.2))
    assert np.mean(is_near & (modes == labels)) > 0.9


@pytest.mark.slow
def test_the_loss_and_the_samples_compile_for_any_batch_and_the_interpreter():
    model = Diffusion(nn.MLP([9, 8, 2], key=KEY), 2, time_features=4, classes=3, label_dropout=0.5)

    def both(x, labels, key):
        return model.loss(x, labels, key=key), model.sample(x.shape[0], labels, key=key, steps=3, solver=ddpm)

    inputs = normal(5, 2, dtype=np.float32), np.arange(5) % 3, KEY
    with fs.eager():
        expected = both(*inputs)
    program = fs.jit(both).compile(fs.Spec(("B", 2), "float32"), fs.Spec(("B",), "int64"), KEY)
    for run in (program, fs.jit(both, target="triton-interpreter")):
        for ours, wanted in zip(run(*inputs), expected):
            np.testing.assert_allclose(ours, wanted, atol=1e-4)
    assert program(inputs[0][:2], inputs[1][:2], KEY)[1].shape == (2, 2)


@pytest.mark.slow
def test_the_example_draws_what_it_is_asked_for(capsys, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    runpy.run_path(str(Path(__file__).parents[3] / "examples" / "diffusion.py"), run_name="__main__")
    shares = re.findall(r"8 of 8 modes, ([\d.]+)%", capsys.readouterr().out)
    assert len(shares) == 3 and min(map(float, shares)) > 85 and (tmp_path / "diffusion.png").exists()


@pytest.mark.parametrize(
    ("attempt", "message"),
    [
        (lambda: Diffusion(ideal("data"), 2, schedule=[0.1, 1, 10]), "`schedule` is out of order"),
        (lambda: Diffusion(ideal("data"), 2, schedule=[1, 0]), "`schedule` must have two levels"),
        (lambda: Diffusion(ideal("data"), 2, prediction="score"), "`prediction` must be one of"),
        (lambda: Diffusion(ideal("data"), 2, label_dropout=0.1), "`label_dropout`"),
        (lambda: Diffusion(nn.Linear(2, 2, key=KEY), 2), "takes no time"),
        (lambda: Diffusion(lambda x: x, 2), "takes no time"),
        (lambda: Diffusion(DiT(2, 1, 8, 1, 2, classes=3, key=KEY), 2, classes=4), "the network has 3"),
        (lambda: Diffusion(DiT(2, 1, 8, 1, 2, key=KEY), 2, classes=4), "the network has none"),
        (lambda: Diffusion(DiT(2, 1, 8, 1, 2, key=KEY), 3), "`shape` is"),
        (lambda: Diffusion(nn.Linear(6, 2, key=KEY), 2, time_features=4, classes=3), "`network` with 9 inputs"),
        (lambda: Diffusion(nn.Conv2d(5, 2, 1, key=KEY), (1, 4, 4), time_features=4), "`network` with 1 outputs"),
        (lambda: Diffusion(lambda x, t: t, 2)(np.ones((2, 2)), 1), "from its `network`"),
        (lambda: Diffusion(lambda x, t: x, 2).loss(np.ones((2, 2)), [0, 1], key=KEY), "no use for `labels`"),
        (lambda: Diffusion(ideal("data"), 2, classes=2).sample(3, key=KEY), "needs `labels`"),
        (lambda: Diffusion(ideal("data"), 2, classes=2).sample(3, 0, key=KEY, guidance=2), "`guidance`"),
        (lambda: Diffusion(ideal("data"), 2, classes=2)(np.ones((1, 2)), 1, 2), "from 0 to 1, but one is 2"),
    ],
)
def test_what_cannot_work_is_refused(attempt, message):
    with pytest.raises(fs.Error, match=message):
        attempt()


def test_a_rho_whose_powers_underflow_is_refused():
    with pytest.raises(fs.Error, match="`rho`"):
        karras_schedule(5, rho=1e-3)

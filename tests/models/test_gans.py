import re
import runpy
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

import fusile as fs
from fusile import models, nn, optim

KEY = fs.random.key(0)
MEAN = np.float32([1.5, -1])
slow = pytest.mark.slow
OBJECTIVES = ["wgan_gp", *(pytest.param(x, marks=slow) for x in ("standard", "least_squares", "wasserstein", "hinge"))]


def dense(classes=None, width=32, **options):
    (first, second), extra = fs.random.split(KEY), classes or 0
    generator, critic = nn.MLP([4 + extra, width, 2], key=first), nn.MLP([2 + extra, width, width, 1], key=second)
    return models.GAN(generator, critic, 4, classes=classes, **options)


def gaussian(count, seed):
    return fs.data.blobs(count, centers=[MEAN], noise=0.3, seed=seed)[0]


def adam(lr):
    return optim.Adam(lr, betas=(0.5, 0.9))


@pytest.mark.parametrize("objective", OBJECTIVES)
def test_each_objective_finds_a_gaussians_mean(objective):
    gan = dense(objective=objective, clip=0.1)
    optimizers = {"optimizer": optim.Averaged(adam(2e-3), 0.99), "critic_optimizer": adam(2e-3)}
    trained, history = gan.fit(gaussian(2000, 0), steps=1500 * gan.critic_steps, **optimizers)
    real, fake = gaussian(1000, 1), trained.sample(1000, key=KEY)
    assert np.linalg.norm(gan.sample(1000, key=KEY).mean(0) - MEAN) > 1
    assert np.linalg.norm(fake.mean(0) - MEAN) < 0.25
    assert history["critic"].shape == history["generator"].shape == (1500 * gan.critic_steps,)
    if objective == "wgan_gp":
        slopes = fs.grad(lambda x: trained.score(x).sum())(fake + np.linspace(0, 1, 1000)[:, None] * (real - fake))
        assert 0.6 < np.linalg.norm(slopes, axis=1).mean() < 1.4
    if objective == "wasserstein":
        assert max(np.abs(w).max() for w in nn.parameters(trained.critic).values()) == np.float32(0.1)


@slow
def test_conditional_samples_lie_on_their_modes():
    optimizers = {"optimizer": optim.Averaged(adam(2e-3), 0.99), "critic_optimizer": adam(2e-3)}
    gan, _ = dense(classes=4).fit(fs.data.ring(2000, modes=4, noise=0.1), steps=2000, **optimizers)
    centres, labels = fs.data.ring(1000, modes=4, noise=0, seed=1)
    assert np.mean(np.linalg.norm(gan.sample(1000, labels, key=KEY) - centres, axis=1) < 0.5) > 0.75


@slow
def test_a_classifier_recognises_the_shapes_of_a_conditional_dcgan():
    (x, y), keys = fs.data.shapes(3000), fs.random.split(KEY, 3)
    x, layers = 2 * x - 1, [nn.Conv2d(1, 16, 3, key=keys[0]), nn.relu, nn.Conv2d(16, 32, 3, 2, key=keys[1]), nn.relu]
    judge = nn.Sequential(*layers, nn.GlobalMaxPool2d(), nn.Linear(32, 4, key=keys[2]))
    judge, _ = nn.fit(judge, (x, y), loss=nn.cross_entropy, optimizer=optim.Adam(1e-2), epochs=6)
    gan = models.DCGAN(1, 16, 16, width=16, classes=4, key=KEY)
    gan, _ = gan.fit((x, y), steps=1500, optimizer=optim.Adam(2e-3, betas=(0.5, 0.999)), batch_size=32)
    labels = np.arange(400) % 4
    assert np.mean(judge(gan.sample(400, labels, key=KEY)).argmax(1) == labels) > 0.55


@slow
@pytest.mark.parametrize("objective", OBJECTIVES)
def test_a_step_is_pytorchs(objective, target):
    import torch
    from torch.nn import functional

    gan, x = dense(width=8, objective=objective, critic_steps=1, clip=0.3), gaussian(6, 0)
    after, _, losses = fs.jit(lambda *given: gan.train_step(*given, key=KEY), target=target)(
        gan.initial_state(optim.SGD(0.1)), x
    )
    weights = {path: torch.tensor(w, requires_grad=True) for path, w in nn.parameters(gan).items()}

    def run(name, h, depth):
        for n in range(depth):
            h = functional.linear(
                h.relu() if n else h, *(weights[f"{name}.layers.{n}.{p}"] for p in ("weight", "bias"))
            )
        return h

    def descend(name, loss):
        own = [w for path, w in weights.items() if path.startswith(name)]
        for w, gradient in zip(own, torch.autograd.grad(loss, own)):
            w.data -= 0.1 * gradient
            if name == "critic" and objective == "wasserstein":
                w.data.clamp_(-0.3, 0.3)

    def standard(scores, label):
        return functional.binary_cross_entropy_with_logits(scores, torch.full_like(scores, label))

    keys, real = fs.random.split(KEY, 6), torch.tensor(x)
    fake = run("generator", torch.tensor(fs.random.normal(keys[0], (6, 4), np.float32)), 2)
    r, f = run("critic", real, 3), run("critic", fake.detach(), 3)
    named = {
        "standard": standard(r, 1) + standard(f, 0),
        "least_squares": ((r - 1) ** 2 + f**2).mean() / 2,
        "hinge": ((1 - r).relu() + (1 + f).relu()).mean(),
    }
    loss = named.get(objective, (f - r).mean())
    if objective == "wgan_gp":
        mixed = fake.detach().lerp(real, torch.tensor(fs.random.uniform(keys[5], (6, 1), np.float32))).requires_grad_()
        (slope,) = torch.autograd.grad(run("critic", mixed, 3).sum(), mixed, create_graph=True)
        loss = loss + 10 * ((slope.norm(dim=1) - 1) ** 2).mean()
    descend("critic", loss)
    f = run("critic", fake, 3)
    descend(
        "generator", {"standard": standard(f, 1), "least_squares": ((f - 1) ** 2).mean() / 2}.get(objective, -f.mean())
    )
    np.testing.assert_allclose(losses["critic"], loss.item(), rtol=1e-5)
    for path, w in nn.parameters(after).items():
        np.testing.assert_allclose(w, weights[path].detach(), atol=1e-5, err_msg=path)


@slow
def test_the_generator_waits_for_the_critics_steps_and_statistics_move():
    gan = first = models.DCGAN(1, 8, 4, width=4, objective="wgan_gp", critic_steps=2, key=KEY)
    state, x = gan.initial_state(optim.SGD(0.1)), fs.data.shapes(4, size=8)[0]
    for has_moved in (False, True):
        gan, state, _ = gan.train_step(state, x, key=KEY)
        assert np.any(gan.generator[0].weight != first.generator[0].weight) == has_moved
        assert np.any(gan.generator[2].running_mean != 0) and np.any(gan.critic[0].weight != first.critic[0].weight)


@pytest.mark.parametrize("size", [8, 28])
def test_a_dcgan_has_its_shapes_and_is_saved(size, tmp_path):
    gan, other = (models.DCGAN(3, size, 5, width=2, classes=2, key=key) for key in fs.random.split(KEY))
    labels = np.array([0, 1])
    images = gan.sample(2, labels, key=KEY)
    assert images.shape == (2, 3, size, size) and gan.score(images, labels).shape == (2,)
    nn.save(gan, tmp_path / "gan.safetensors")
    np.testing.assert_array_equal(nn.load(other, tmp_path / "gan.safetensors").sample(2, labels, key=KEY), images)


def test_a_dcgan_has_the_dtype_that_it_was_asked_for():
    gan = models.DCGAN(1, 8, 3, width=2, dtype=ml_dtypes.bfloat16, key=KEY)
    assert {array.dtype.name for array in nn.parameters(gan).values()} == {gan.sample(2, key=KEY).dtype.name}
    assert gan.generator[0].weight.dtype == ml_dtypes.bfloat16


@pytest.mark.parametrize(
    "attempt, words",
    [
        (lambda: nn.fit(dense(), gaussian(8, 0), optimizer=adam(1)), "its own method: model.fit"),
        (lambda: dense(objective="wgan"), "`objective` must be one of"),
        (lambda: dense(critic_steps=0), "`critic_steps`"),
        (lambda: dense().sample(-1, key=KEY), "`count`"),
        (lambda: models.GAN(nn.relu, nn.relu, 4), "`generator`"),
        (lambda: dense(clip=0), "`clip`"),
        (lambda: models.GAN(dense().generator, dense().critic, 99), "`latent` of 99 needs a `generator`"),
        (lambda: models.GAN(nn.Linear(7, 2, key=KEY), dense().critic, 4, classes=3), "need a `critic` with 5 inputs"),
        (lambda: models.DCGAN(1, 18, key=KEY), "`size`"),
        (lambda: dense(classes=3).sample(2, key=KEY), "labels"),
        (lambda: dense().fit((gaussian(5, 0), np.zeros(4, int)), steps=1), "`data`"),
        (lambda: dense().fit(np.zeros((5, 3), np.float32), steps=1), "generator makes the shape"),
    ],
)
def test_what_is_refused(attempt, words):
    with pytest.raises(fs.Error, match=words):
        attempt()


@slow
def test_the_example(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    runpy.run_path(str(Path(__file__).parents[2] / "examples" / "gans.py"), run_name="__main__")
    ours, theirs = map(float, re.findall(r"0\.\d+", capsys.readouterr().out.splitlines()[-1]))
    assert abs(ours - theirs) < 0.05 and (tmp_path / "gans.png").exists()

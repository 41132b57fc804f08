"""Autoencoders: their losses against the papers' equations, and what they learn, on digits that were held out."""

import re
import runpy
from pathlib import Path

import numpy as np
import pytest

import fusile as fs
from fusile import nn
from fusile.models import VAE, VQVAE, Autoencoder
from tests.nn.layer_checks import close, normal

KEY, FIRST, SECOND, THIRD, FOURTH = fs.random.split(fs.random.key(0), 5)
X, LABELS = np.random.default_rng(0).random((5, 6)), np.arange(5) % 3
slow = pytest.mark.slow


def dense(inputs, given, taken, outputs, hidden=(), final=None, dtype=np.float32):
    encoder = nn.MLP([inputs, *hidden, given], final_activation=final, dtype=dtype, key=FIRST)
    return encoder, nn.MLP([taken, *hidden, outputs], dtype=dtype, key=SECOND)


def convolutional(given, taken, classes=0, hidden=16):
    """Between (batch, 1, 8, 8) and (batch, channels, 2, 2)."""
    down = nn.Conv2d(1 + classes, hidden, 4, 2, 1, key=FIRST), nn.Conv2d(hidden, given, 4, 2, 1, key=SECOND)
    up = (
        nn.ConvTranspose2d(taken + classes, hidden, 4, 2, 1, key=THIRD),
        nn.ConvTranspose2d(hidden, 1, 4, 2, 1, key=FOURTH),
    )
    return nn.Sequential(down[0], nn.relu, down[1]), nn.Sequential(up[0], nn.relu, up[1])


def quantizer(count=4, size=2, **options):
    return nn.VectorQuantizer(count, size, key=KEY, **options)


def test_the_sparse_penalties():
    encoder, decoder = dense(6, 4, 4, 6, final=nn.sigmoid, dtype=float)
    z = encoder(X)
    error, found = np.mean(np.abs(decoder(z) - X)), z.mean(0)
    divergence = np.mean(0.1 * np.log(0.1 / found) + 0.9 * np.log(0.9 / (1 - found)))
    for activity, penalty in ((None, z.mean()), (0.1, divergence)):
        model = Autoencoder(encoder, decoder, sparsity=2, activity=activity, likelihood="laplace")
        close(model.loss(X, key=KEY), error + 2 * penalty)


def test_only_the_input_is_corrupted_and_only_with_a_key():
    ones, same = np.ones((200, 100), np.float32), nn.Sequential()
    model = Autoencoder(same, same, noise=0.5, masking=0.25)
    noisy = model.corrupt(ones, key=KEY)
    assert noisy.dtype == np.float32 and np.array_equal(model(ones), ones)
    assert (np.mean(noisy == 0), noisy[noisy != 0].std()) == pytest.approx((0.25, 0.5), abs=0.01)
    assert model.loss(ones, key=KEY) == pytest.approx(0.25 + 0.75 * 0.25, abs=0.01)


def test_the_vae_loss_is_the_negative_bound():
    encoder, decoder = dense(9, 4, 5, 6, dtype=float)
    model, hot = VAE(encoder, decoder, 2, beta=3, classes=3, likelihood="bernoulli"), np.eye(3)[LABELS]
    mean, log_variance = np.split(encoder(np.c_[X, hot]), 2, axis=1)
    z = mean + np.exp(log_variance) ** 0.5 * fs.random.normal(fs.random.split(KEY, 3)[1], (5, 2))
    p = 1 / (1 + np.exp(-decoder(np.c_[z, hot])))
    likelihood = np.sum(X * np.log(p) + (1 - X) * np.log(1 - p))
    divergence = -0.5 * np.sum(1 + log_variance - mean**2 - np.exp(log_variance))
    close(model.loss(X, LABELS, key=KEY), (3 * divergence - likelihood) / 5)
    close(model(X, LABELS, key=KEY), p)
    close(model(X, LABELS), model.decode(mean, LABELS))
    pair = VAE(nn.Sequential(encoder, lambda h: np.split(h, 2, axis=1)), decoder, 2, classes=3)
    close(pair.encode(X, LABELS)[1], log_variance)
    assert model.sample(7, 1, key=KEY).shape == (7, 6)


def test_the_quantizers_value_and_gradients():
    layer, z, pull = nn.replace(quantizer(), weight=normal(4, 2)), normal(3, 2, 5, seed=1), normal(3, 2, 5, seed=2)
    codes = np.argmin(((z[:, None] - layer.weight[..., None]) ** 2).sum(2), axis=1)
    e = layer.weight[codes].transpose(0, 2, 1)
    for found, expected in zip(layer(z)[:2], (e, codes)):
        np.testing.assert_array_equal(found, expected)
    close(layer(z)[2], 1.25 * np.mean((z - e) ** 2))
    to_layer, to_z = fs.grad(lambda layer, z: np.sum(layer(z)[0] * pull) + layer(z)[2], (0, 1))(layer, z)
    close(to_z, pull + 0.25 * 2 * (z - e) / z.size)
    close(to_layer.weight, np.einsum("btk,bdt->kd", np.eye(4)[codes], 2 * (e - z) / z.size))


def test_the_nearest_code_is_found_far_from_the_origin():
    book, z = normal(4, 2, dtype=np.float32) + 10000, normal(50, 2, dtype=np.float32, seed=1) + 10000
    codes = np.argmin(((z[:, None] - book) ** 2).sum(2), axis=1)
    np.testing.assert_array_equal(nn.replace(quantizer(), weight=book).nearest(z), codes)


def test_the_running_codebook_is_the_ratio_of_running_sums():
    layer, counts, sums = quantizer(decay=0.9, dtype=float), 0, 0
    for seed in range(3):
        z = normal(50, 2, seed=seed)
        (_, codes, _), layer = nn.apply(layer, z)
        counts, sums = 0.9 * counts + np.eye(4)[codes].sum(0), 0.9 * sums + np.eye(4)[codes].T @ z
    close(layer.codebook[counts > 0], sums[counts > 0] / counts[counts > 0, None])
    assert not nn.parameters(layer)


def test_unused_codes_move_to_the_data():
    z = normal(50, 2) + 100
    _, layer = nn.apply(quantizer(decay=0.9), z, key=KEY)
    assert layer.codebook.min() > 90


MODELS = {
    "plain": lambda: Autoencoder(*convolutional(3, 3, 3, 4), noise=0.1, masking=0.1, sparsity=0.1, classes=3),
    "vae": lambda: VAE(*convolutional(6, 3, 3, 4), (3, 2, 2), classes=3, likelihood="bernoulli"),
    "vq": lambda: VQVAE(*convolutional(2, 2, 3, 4), quantizer(), classes=3),
    "running vq": lambda: VQVAE(*convolutional(2, 2, 3, 4), quantizer(decay=0.9), classes=3),
}
IMAGES = np.random.default_rng(0).random((5, 1, 8, 8), np.float32)


@pytest.mark.parametrize("name", MODELS)
def test_saving_and_loading(name, tmp_path):
    model = MODELS[name]()
    nn.save(model, tmp_path / "model.safetensors")
    loaded = nn.load(fs.tree.map(np.zeros_like, model), tmp_path / "model.safetensors")
    np.testing.assert_array_equal(loaded(IMAGES, LABELS), model(IMAGES, LABELS))
    code = model.encode(IMAGES, LABELS)
    close(model.decode(code[0] if name == "vae" else code, LABELS), model(IMAGES, LABELS))


@slow
@pytest.mark.parametrize("name", MODELS)
def test_a_symbolic_batch_and_the_interpreter(name):
    model = MODELS[name]()
    gradient = fs.value_and_grad(lambda model, x, labels: model.loss(x, labels, key=KEY))
    with fs.eager():
        expected = gradient(model, IMAGES, LABELS)
    symbolic = fs.jit(gradient).compile(model, fs.Spec(("B", 1, 8, 8), "float32"), fs.Spec(("B",), "int64"))
    for program in (symbolic, fs.jit(gradient, target="triton-interpreter")):
        fs.tree.map(close, program(model, IMAGES, LABELS), expected)


@slow
@pytest.mark.parametrize("name", MODELS)
def test_a_step_in_mixed_precision_and_on_the_interpreter(name):
    model, optimizer = MODELS[name](), fs.optim.SGD(0.1)
    expected = nn.evaluate(model, (IMAGES, LABELS))["loss"]
    for options in ({"precision": "bfloat16"}, {"target": "triton-interpreter"}):
        loss = nn.Trainer(model, optimizer=optimizer, **options).step(IMAGES, LABELS)["loss"]
        assert loss == pytest.approx(expected, rel=0.1)  # The two draw other noise.


@pytest.mark.parametrize(
    ("misuse", "message"),
    [
        (lambda: Autoencoder(nn.Linear, nn.relu), "`encoder` is"),
        (lambda: Autoencoder(*dense(6, 3, 4, 6)), "`decoder` with 3 inputs, but it has 4"),
        (lambda: Autoencoder(*dense(6, 3, 3, 6), noise=-1), "`noise`"),
        (lambda: Autoencoder(*dense(6, 3, 3, 6), masking=2), "`masking`"),
        (lambda: Autoencoder(*dense(6, 3, 3, 6), activity=0.1), "`sparsity` is 0"),
        (lambda: Autoencoder(*dense(6, 3, 3, 6), sparsity=1, activity=1), "`activity` must be above 0"),
        (lambda: Autoencoder(*dense(6, 3, 3, 6), sparsity=1, activity=0.1).loss(X, key=KEY), "codes from 0 to 1"),
        (lambda: Autoencoder(*dense(6, 3, 3, 6), likelihood="mse"), "`likelihood`"),
        (lambda: Autoencoder(*dense(6, 3, 3, 5)).loss(X, key=KEY), r"`decoder` gives the shape \(5, 5\)"),
        (lambda: VAE(*dense(6, 3, 3, 6), 3), "`latent` of 3 needs an `encoder` with 6 outputs, but it has 3"),
        (lambda: VAE(*convolutional(6, 3), (3, 2, 2), classes=2), "2 `classes` need a `decoder` with 5 inputs"),
        (lambda: VAE(*convolutional(6, 3), 3)(IMAGES), r"`encoder` gives \(6, 2, 2\)"),
        (lambda: VAE(*dense(6, 6, 3, 6), 0), "`latent`"),
        (lambda: VAE(*dense(6, 6, 3, 6), 3, beta=-1), "`beta`"),
        (lambda: VAE(*dense(8, 6, 5, 6), 3, classes=2).sample(2, key=KEY), "no `labels`"),
        (lambda: VQVAE(*dense(6, 3, 3, 6), quantizer()), "`embedding_dim` of 2"),
        (lambda: VQVAE(*dense(6, 2, 2, 6), 16), "`quantizer` is 16"),
        (lambda: quantizer(0), "`num_embeddings`"),
        (lambda: quantizer(decay=1), "`decay`"),
        (lambda: quantizer().lookup([-1]), "from 0 to 3, but one is -1"),
        (lambda: nn.Unflatten(1, (2, 2))(X), "takes 4 features on axis 1"),
    ],
)
def test_misuses(misuse, message):
    with pytest.raises(fs.Error, match=message):
        misuse()


def test_unflatten():
    np.testing.assert_array_equal(nn.Unflatten(-1, (2, 3))(X), X.reshape(5, 2, 3))


@pytest.fixture(scope="module")
def digits():
    from sklearn.datasets import load_digits

    x, labels = load_digits(return_X_y=True)
    (x, labels), held_out = fs.data.split(((x / 16).astype(np.float32), labels))
    return (x[: 22 * 64], labels[: 22 * 64]), held_out


def trained(model, data, epochs=20):
    return nn.fit(model, data, optimizer=fs.optim.Adam(5e-3), epochs=epochs)[0]


def require_learning(start, model, x, *labels):
    error = nn.mse(model(x, *labels), x)
    # The mean image alone would come near the first bound.
    assert error < 0.3 * nn.mse(start(x, *labels), x) and error < 0.6 * x.var(axis=0).mean()


@pytest.mark.parametrize("is_dense", [True, pytest.param(False, marks=slow)])
def test_a_plain_autoencoder_learns(digits, is_dense):
    x, held_out = (part[0] if is_dense else part[0].reshape(-1, 1, 8, 8) for part in digits)
    start = Autoencoder(*(dense(64, 8, 8, 64, [64]) if is_dense else convolutional(4, 4)))
    require_learning(start, trained(start, x), held_out)


@slow
def test_a_denoising_autoencoder_removes_noise(digits):
    (x, _), (held_out, _) = digits
    start = Autoencoder(*dense(64, 32, 32, 64, [128]), noise=0.3, masking=0.1)
    model, plain = trained(start, x), trained(nn.replace(start, noise=0.0, masking=0.0), x)
    require_learning(start, model, held_out)
    noisy = model.corrupt(held_out, key=KEY)
    assert nn.mse(model(noisy), held_out) < min(0.3 * nn.mse(noisy, held_out), 0.8 * nn.mse(plain(noisy), held_out))


@slow
def test_a_sparse_autoencoder_uses_few_units(digits):
    (x, _), (held_out, _) = digits
    start = Autoencoder(*dense(64, 96, 96, 64, final=nn.relu), sparsity=0.1)
    model, plain = trained(start, x), trained(nn.replace(start, sparsity=0.0), x)
    require_learning(start, model, held_out)
    assert np.mean(model.encode(held_out) > 0) < 0.7 * np.mean(plain.encode(held_out) > 0)
    start = Autoencoder(*dense(64, 96, 96, 64, final=nn.sigmoid), sparsity=1, activity=0.05)
    model = trained(start, x, 60)
    require_learning(start, model, held_out)
    assert model.encode(held_out).mean() == pytest.approx(0.05, abs=0.01)


@pytest.mark.parametrize("is_dense", [True, pytest.param(False, marks=slow)])
def test_a_classifier_recognises_a_vaes_samples(digits, is_dense):
    (x, labels), (held_out, answers) = digits
    if is_dense:
        start = VAE(*dense(74, 16, 18, 64, [64]), 8, beta=0.2, classes=10)
    else:
        start = VAE(*convolutional(4, 2, 10, 32), (2, 2, 2), beta=0.2, classes=10)
        x, held_out = x.reshape(-1, 1, 8, 8), held_out.reshape(-1, 1, 8, 8)
    model, wanted = trained(start, (x, labels)), np.arange(200) % 10
    require_learning(start, model, held_out, answers)
    samples = model.sample(200, wanted, key=KEY).reshape(200, 1, 64)
    nearest = np.argmin(((samples - held_out.reshape(-1, 64)) ** 2).sum(-1), axis=1)
    assert np.mean(answers[nearest] == wanted) > 0.7 and len(set(nearest)) > 50


@pytest.mark.parametrize(
    ("is_dense", "decay"),
    [(True, 0.99), *(pytest.param(*case, marks=slow) for case in [(True, None), (False, None), (False, 0.99)])],
)
def test_a_vqvae_learns_with_many_codes(digits, is_dense, decay):
    x, held_out = (part[0] if is_dense else part[0].reshape(-1, 1, 8, 8) for part in digits)
    start = VQVAE(*(dense(64, 8, 8, 64, [64]) if is_dense else convolutional(8, 8)), quantizer(32, 8, decay=decay))
    model = trained(start, x, 30)
    require_learning(start, model, held_out)
    assert len(np.unique(model.encode(held_out))) > 4


@slow
def test_the_example(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    runpy.run_path(str(Path(__file__).parents[2] / "examples" / "autoencoders.py"), run_name="__main__")
    printed = capsys.readouterr().out
    shares = [int(share) for share in re.findall(r"(\d+)% of the untrained", printed)]
    assert len(shares) == 3 and max(shares) < 30
    assert int(re.search(r"(\d+) of 32 codes", printed)[1]) > 4
    assert int(re.search(r"recognises (\d+)%", printed)[1]) > 70
    assert (tmp_path / "autoencoders.png").stat().st_size

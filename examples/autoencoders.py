"""Train three autoencoders on scikit-learn's 8 × 8 digits: to remove noise, to code as integers, and to draw digits."""

import matplotlib.pyplot as plt
import numpy as np
from sklearn.datasets import load_digits
from sklearn.neighbors import KNeighborsClassifier

import fusile as fs
from fusile import nn
from fusile.models import VAE, VQVAE, Autoencoder

TRAINING = 22 * 64  # Of 1,797, in whole batches.
SHOWN = 14


def dense(inputs, given, taken, key):
    """An encoder of `inputs` planes with `given` outputs, and a decoder with `taken` inputs."""
    first, second = fs.random.split(key)
    encoder = nn.Sequential(nn.Flatten(), nn.MLP([inputs * 64, 128, given], key=first))
    return encoder, nn.Sequential(nn.MLP([taken, 128, 64], key=second), nn.Unflatten(1, (1, 8, 8)))


def convolutional(channels, key):
    """An encoder that gives (channels, 4, 4), and its decoder."""
    a, b, c, d = fs.random.split(key, 4)
    encoder = nn.Sequential(nn.Conv2d(1, 32, 4, 2, 1, key=a), nn.relu, nn.Conv2d(32, channels, 1, key=b))
    decoder = nn.Sequential(nn.Conv2d(channels, 32, 1, key=c), nn.relu, nn.ConvTranspose2d(32, 1, 4, 2, 1, key=d))
    return encoder, decoder


def trained(name, start, data, held_out):
    model, _ = nn.fit(start, data, optimizer=fs.optim.Adam(5e-3), epochs=30)
    before, after = (nn.mse(each(*held_out), held_out[0]) for each in (start, model))
    print(f"{name}: held-out error {after:.4f}, which is {after / before:.0%} of the untrained one")
    return model


def draw(rows):
    figure, panels = plt.subplots(len(rows), figsize=(6, 3), layout="constrained")
    for panel, (title, images) in zip(panels, rows.items()):
        panel.imshow(np.hstack(images[:SHOWN, 0]), cmap="gray_r", vmin=0, vmax=1)
        panel.set_ylabel(title, rotation=0, ha="right", va="center")
        panel.set(xticks=[], yticks=[])
    figure.savefig("autoencoders.png", dpi=90)


def main():
    digits, keys = load_digits(), iter(fs.random.split(fs.random.key(0), 6))
    order = np.random.default_rng(0).permutation(len(digits.target))
    x, x_test = np.split((digits.images[order, None] / 16).astype(np.float32), [TRAINING])
    y, y_test = np.split(digits.target[order], [TRAINING])

    denoiser = trained("Denoising", Autoencoder(*dense(1, 32, 32, next(keys)), noise=0.3), x, [x_test])
    noisy = denoiser.corrupt(x_test, key=next(keys))

    quantizer = nn.VectorQuantizer(32, 8, decay=0.99, key=next(keys))
    vqvae = trained("VQ-VAE", VQVAE(*convolutional(8, next(keys)), quantizer), x, [x_test])
    codes = vqvae.encode(x_test)
    print(f"{len(np.unique(codes))} of 32 codes are in use")

    start = VAE(*dense(1 + 10, 2 * 8, 8 + 10, next(keys)), 8, beta=0.5, classes=10, likelihood="bernoulli")
    vae, wanted = trained("VAE", start, (x, y), [x_test, y_test]), np.arange(500) % 10
    samples = vae.sample(500, wanted, key=next(keys))
    classifier = KNeighborsClassifier().fit(x_test.reshape(-1, 64), y_test)
    print(f"A classifier recognises {classifier.score(samples.reshape(-1, 64), wanted):.0%} of its samples")

    rows = {"Held out": x_test, "Noisy": noisy, "Denoised": denoiser(noisy), "VQ-VAE": vqvae.decode(codes)}
    draw(rows | {"VAE samples": samples})


if __name__ == "__main__":
    main()

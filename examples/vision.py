"""Name noisy shapes with a residual net, outline them with a U-Net, and fold the batch norms of both."""

import matplotlib.pyplot as plt
import numpy as np

import fusile as fs
from fusile import models, nn

NAMES = "disc", "square", "triangle", "cross"
NOISE = 0.25


def images(count, seed):
    """Noisy pictures, their classes, and which of their pixels lie in the shape."""
    clean, labels = fs.data.shapes(count, noise=0, seed=seed)
    noisy = clean + NOISE * fs.random.normal(fs.random.key(seed), clean.shape, np.float32)
    return noisy, labels, (clean > clean.max((1, 2, 3), keepdims=True) / 2).astype(np.float32)


def residual_net(key):
    keys = fs.random.split(key, 3)
    blocks = nn.ResidualBlock(1, 16, 2, key=keys[0]), nn.ResidualBlock(16, 16, key=keys[1])
    return nn.Sequential(*blocks, nn.GlobalAvgPool2d(), nn.Linear(16, len(NAMES), key=keys[2]))


def trained(model, data, loss, epochs, held_out):
    """The folded model's output for the held-out pictures, and how far folding moved it."""
    model, _ = nn.fit(model, data, loss=loss, optimizer=fs.optim.AdamW(5e-3), epochs=epochs, batch_size=32)
    output = nn.fold_batch_norm(model)(held_out)
    return output, np.abs(output - model(held_out)).max()


def main():
    (x, labels, masks), (x_test, labels_test, masks_test) = images(4096, 0), images(400, 1)
    first, second = fs.random.split(fs.random.key(0))

    logits, change = trained(residual_net(first), (x, labels), nn.cross_entropy, 6, x_test)
    guesses = logits.argmax(axis=-1)
    print(f"ResNet: held-out accuracy {np.mean(guesses == labels_test):.1%}, folding changes outputs by {change:.1e}")

    logits, change = trained(models.UNet(1, 1, (8, 16), key=second), (x, masks), nn.binary_cross_entropy, 2, x_test)
    found, wanted = logits > 0, masks_test > 0
    overlap = (found & wanted).sum() / (found | wanted).sum()
    print(f"U-Net: held-out overlap {overlap:.1%}, folding changes outputs by {change:.1e}")

    figure, axes = plt.subplots(2, 7, figsize=(6, 2.2), layout="constrained")
    for (above, below), picture, guess, mask in zip(axes.T, x_test, guesses, found):
        above.imshow(picture[0], cmap="gray")
        above.set_title(NAMES[guess], fontsize=9)
        below.imshow(mask[0], cmap="gray")
    plt.setp(axes, xticks=[], yticks=[])
    axes[0, 0].set_ylabel("input")
    axes[1, 0].set_ylabel("U-Net")
    figure.savefig("vision.png", dpi=90)


if __name__ == "__main__":
    main()

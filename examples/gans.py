"""Train a conditional DCGAN on four shapes, and draw its samples beside some real ones."""

import matplotlib.pyplot as plt
import numpy as np

import fusile as fs
from fusile import models, optim


def main():
    key, (images, labels) = fs.random.key(0), fs.data.shapes(3000)
    gan = models.DCGAN(1, 16, 16, width=16, classes=4, key=key)
    adam = optim.Adam(2e-3, betas=(0.5, 0.999))
    gan, history = gan.fit((2 * images - 1, labels), steps=2500, optimizer=adam, batch_size=32)
    print(f"The critic's loss ends at {history['critic'][-100:].mean():.2f}; a fooled one has {2 * np.log(2):.2f}.")

    samples = (fs.jit(gan.sample, static="count")(40, np.arange(40) // 10, key=key) + 1) / 2
    print(f"The samples' mean brightness is {samples.mean():.2f}, and the data's {images.mean():.2f}.")
    rows = [
        np.hstack([*images[labels == shape][:2, 0], np.ones((16, 2)), *samples[10 * shape :][:10, 0]])
        for shape in range(4)
    ]
    figure, axes = plt.subplots(figsize=(6, 2.3), layout="constrained")
    axes.imshow(np.vstack(rows), cmap="gray")
    axes.set(title="Two real images of each label, and ten generated", xticks=[], yticks=[])
    figure.savefig("gans.png", dpi=90)


if __name__ == "__main__":
    main()

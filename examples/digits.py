"""Train an MLP and a convolutional network on scikit-learn's 8 × 8 handwritten digits, and test them on others."""

import functools

import numpy as np
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import fusile as fs
from fusile import nn

BATCH = 64
TRAINING = 22 * BATCH  # Of 1,797. A short last batch would work too, for one more program to compile.


def mlp(key):
    return nn.Sequential(nn.Flatten(), nn.MLP([64, 256, 10], activation=nn.relu, key=key))


def cnn(key):
    first, second, last = fs.random.split(key, 3)
    return nn.Sequential(
        nn.Conv2d(1, 16, 3, padding=1, key=first),
        nn.relu,
        nn.Conv2d(16, 32, 3, key=second),
        nn.relu,
        nn.MaxPool2d(2),
        nn.Flatten(),
        nn.Dropout(0.2),
        nn.Linear(32 * 3 * 3, 10, key=last),
    )


def main(seed=0):
    digits = load_digits()
    images = (digits.images[:, None] / 16).astype(np.float32)
    x, x_test, y, y_test = train_test_split(
        images, digits.target, train_size=TRAINING, stratify=digits.target, random_state=seed
    )
    for name, make, epochs in (("MLP", mlp, 30), ("CNN", cnn, 8)):
        model, history = nn.fit(
            make(fs.random.key(seed)),
            (x, y),
            loss=functools.partial(nn.cross_entropy, label_smoothing=0.1),
            optimizer=fs.optim.AdamW(5e-3),
            epochs=epochs,
            batch_size=BATCH,
            seed=seed,
        )
        accuracy = np.mean(nn.predict(model, x_test).argmax(axis=-1) == y_test)
        print(f"{name}: training loss {history['loss'][-1]:.4f}, held-out accuracy {accuracy:.1%}")


if __name__ == "__main__":
    main()

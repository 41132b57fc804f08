"""Small models and data that the tests share, so that they share compiled steps too."""

import dataclasses

import numpy as np

import fusile as fs
from fusile import nn

_random = np.random.RandomState(0)
X = _random.normal(size=(22, 3)).astype(np.float32)
Y = X @ np.array([[1], [-2], [0.5]], np.float32)
LABELS = np.argmax(X, axis=1)
SGD = fs.optim.SGD(0.05)


@dataclasses.dataclass(frozen=True)
class Line:
    w: np.ndarray

    def __call__(self, x):
        return x @ self.w


def line():
    return Line(np.full((3, 1), 0.25, np.float32))


def squared(prediction, y):
    return np.mean((prediction - y) ** 2)


def fit_line(data=(X, Y), model=None, **options):
    return nn.fit(model or line(), data, **{"loss": squared, "optimizer": SGD, "batch_size": 8, **options})


def batches(size=8):
    return [(X[n : n + size], Y[n : n + size]) for n in range(0, len(X), size)]


def descend(pairs, w=None):
    """The weights, and each batch's loss, by the derivative worked out on paper."""
    w, losses = line().w if w is None else w, []
    for x, y in pairs:
        losses.append(np.mean((x @ w - y) ** 2))
        w = w - 0.05 * 2 * x.T @ (x @ w - y) / len(x)
    return w, losses


class Centred(nn.Module):
    """A line with all that has state or draws: a running mean, a counter, a mask and dropout."""

    buffers = ("mean", "count", "floor")
    w: np.ndarray
    mean: np.ndarray
    count: np.ndarray
    floor: np.ndarray
    rate: float

    def __call__(self, x, key=None):
        if key is not None and self.rate:
            x = x * fs.random.bernoulli(key, 1 - self.rate, x.shape)
        return np.maximum((x - self.mean) @ self.w, self.floor)

    def training_pass(self, x, key=None):
        return self(x, key), nn.replace(self, mean=0.9 * self.mean + 0.1 * x.mean(axis=0), count=self.count + 1)


def centred(rate=0.25):
    return Centred(line().w, np.zeros(3, np.float32), np.array(0), np.full(1, -np.inf, np.float32), rate)


def bits(tree):
    return {path: (array.dtype, array.tobytes()) for path, array in nn.arrays(tree).items()}

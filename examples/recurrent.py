"""Four recurrent networks learn the adding problem: to recall two marked numbers of a sequence, and give their sum."""

import matplotlib.pyplot as plt
import numpy as np

import fusile as fs
from fusile import nn

STEPS, WIDTH, EPOCHS = 50, 32, 20


class Adder(nn.Module):
    def __init__(self, kind, *, key):
        first, second = fs.random.split(key)
        self.memory = kind(2, WIDTH, batch_first=True, key=first)
        self.head = nn.Linear(WIDTH, 1, key=second)

    def __call__(self, x):
        outputs, _ = self.memory(x)
        return self.head(outputs[:, -1])[:, 0]


def sequences(count, rng):
    """Each step has a number and a mark. One step in each half is marked."""
    numbers, marks = rng.random((count, STEPS), np.float32), np.zeros((count, STEPS), np.float32)
    for start in (0, STEPS // 2):
        marks[np.arange(count), start + rng.integers(STEPS // 2, size=count)] = 1
    return np.stack([numbers, marks], -1), (numbers * marks).sum(1)


def main():
    rng = np.random.default_rng(0)
    data, held_out = sequences(3200, rng), sequences(512, rng)
    print(f"Guessing the mean: error {held_out[1].var():.4f}")
    figure, axes = plt.subplots(figsize=(6, 3), layout="constrained")
    for kind in (nn.RNN, nn.GRU, nn.LSTM, nn.SLSTM):
        options = {"loss": nn.mse, "optimizer": fs.optim.Adam(1e-2), "epochs": EPOCHS, "batch_size": 32}
        _, history = nn.fit(Adder(kind, key=fs.random.key(0)), data, validation=held_out, **options)
        print(f"{kind.__name__}: error {history['val_loss'][-1]:.4f}")
        axes.semilogy(range(1, EPOCHS + 1), history["val_loss"], label=kind.__name__)
    axes.set(xlabel="epoch", ylabel="held-out squared error", xticks=range(0, EPOCHS + 1, 5))
    axes.legend()
    figure.savefig("recurrent.png", dpi=90)


if __name__ == "__main__":
    main()

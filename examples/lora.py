"""Adapts a trained classifier to shifted data with LoRA, and with QLoRA on a 4-bit copy."""

import matplotlib.pyplot as plt
import numpy as np

import fusile as fs
from fusile import nn

random = np.random.default_rng(0)
CENTRES = random.normal(size=(8, 64))
ROTATION = np.linalg.qr(random.normal(size=(64, 64)))[0]


def samples(count, centres):
    labels = random.integers(len(centres), size=count)
    return (centres[labels] + 1.5 * random.normal(size=(count, 64))).astype(np.float32), labels


options = {"loss": nn.cross_entropy, "optimizer": fs.optim.Adam(3e-3), "metrics": nn.accuracy, "progress": False}
base, _ = nn.fit(nn.MLP([64, 256, 256, 8], key=fs.random.key(0)), samples(2048, CENTRES), epochs=3, **options)
shifted, (x, labels) = samples(2048, CENTRES @ ROTATION), samples(1024, CENTRES @ ROTATION)

figure, axes = plt.subplots(figsize=(6, 3), layout="constrained")
for name, start in {"LoRA": base, "QLoRA": nn.quantize(base, "nf4")}.items():
    model = nn.attach_lora(start, rank=4, key=fs.random.key(1))
    before = nn.accuracy(model(x), labels)
    model, history = nn.fit(model, shifted, epochs=15, validation=(x, labels), **options)
    gap = np.abs(nn.merge_lora(model)(x) - model(x)).max()
    trained = sum(array.size for array in nn.parameters(model).values())
    size = sum(array.nbytes for array in nn.arrays(start).values())
    print(
        f"{name}: accuracy {before:.1%} -> {history['val_accuracy'][-1]:.1%}, merged within {gap:.0e}; "
        f"{trained:,} numbers trained on a base of {size:,} bytes"
    )
    axes.plot([before, *history["val_accuracy"]], marker=".", label=name)

axes.set(xlabel="epoch", ylabel="held-out accuracy", ylim=(0, 1.03))
axes.legend()
figure.savefig("lora.png", dpi=90)

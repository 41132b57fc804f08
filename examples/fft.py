"""Recover a blurred, noisy signal of a prime length, by gradient descent through `np.fft`."""

import matplotlib.pyplot as plt
import numpy as np

import fusile as fs

LENGTH, BLUR, NOISE, PENALTY, STEPS = 1009, 12, 0.02, 0.03, 1500


def blurred(signal):
    """A circular convolution with a Gaussian."""
    response = np.exp(-2 * (np.pi * BLUR * np.fft.rfftfreq(LENGTH)) ** 2)
    return np.fft.irfft(np.fft.rfft(signal) * response, LENGTH)


def loss(signal, observed):
    """The total variation favours a signal that is flat between a few jumps."""
    variation = np.sqrt((signal - np.roll(signal, 1)) ** 2 + 1e-5).sum()
    return ((blurred(signal) - observed) ** 2).sum() / 2 + PENALTY * variation


@fs.jit
def recovered(observed):
    def step(_, carry):
        signal, velocity = carry
        velocity = 0.99 * velocity - 0.02 * fs.grad(loss)(signal + 0.99 * velocity, observed)
        return signal + velocity, velocity

    return fs.fori_loop(0, STEPS, step, (observed, np.zeros(LENGTH)))[0]


def main():
    rng = np.random.default_rng(0)
    true = rng.uniform(-1, 1, 12)[np.arange(LENGTH) * 12 // LENGTH]
    observed = blurred(true) + NOISE * rng.standard_normal(LENGTH)
    signal = recovered(observed)
    print(f"Greatest difference from NumPy's blur: {abs(fs.jit(blurred)(true) - blurred(true)).max():.1e}")
    print(f"Mean error: observed {abs(observed - true).mean():.4f}, recovered {abs(signal - true).mean():.4f}")

    figure, axes = plt.subplots(figsize=(6, 3), layout="constrained")
    axes.plot(observed, color="silver", label="observed")
    axes.plot(true, "k:", label="true")
    axes.plot(signal, linewidth=1, label="recovered")
    figure.legend(loc="outside upper center", ncols=3)
    figure.savefig("fft.png", dpi=90)


if __name__ == "__main__":
    main()

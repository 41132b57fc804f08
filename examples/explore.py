"""Write a page that follows each line of a transformer's feed-forward block through the compiler."""

import sys

import numpy as np

import fusile as fs


def rms_norm(x, gain):
    square = (x * x).mean(axis=-1, keepdims=True)
    return gain * x / np.sqrt(square + 1e-6)


def silu(x):
    return x / (1 + np.exp(-x))


@fs.jit
def feed_forward(x, gain, up, down):
    """A residual block."""
    normed = rms_norm(x, gain)
    hidden = silu(normed @ up)
    return x + hidden @ down


def main(path="feed_forward.html"):
    rng = np.random.default_rng(0)
    arrays = [rng.standard_normal(shape, np.float32) / 8 for shape in [(2048, 512), 512, (512, 2048), (2048, 512)]]
    return feed_forward.compile(*arrays).report(path, *arrays)


if __name__ == "__main__":
    print(f"Wrote {main(*sys.argv[1:2])}. Open it in a browser.")

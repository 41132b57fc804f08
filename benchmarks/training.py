"""An epoch of `fs.nn.fit` beside the usual PyTorch loop. Each of these runs in its library's process."""

from __future__ import annotations

import itertools
import mmap
import statistics
import time
from pathlib import Path
from typing import NamedTuple

import numpy as np

RATE, EPOCHS = 1e-3, 6
MEMORY_STEPS = (100, 1_000, 5_000, 10_000)


class Case(NamedTuple):
    sizes: tuple[int, int, int]
    batch_size: int
    samples: int | None
    """How many to generate, or None for scikit-learn's 1,797 digits."""

    def data(self, scale: float) -> tuple[np.ndarray, np.ndarray]:
        if self.samples is None:
            from sklearn.datasets import load_digits

            x, y = load_digits(return_X_y=True)
            return (x / 16).astype(np.float32), y.astype(np.int64)
        rng, (features, _, classes) = np.random.default_rng(0), self.sizes
        x = rng.standard_normal((max(round(self.samples * scale), self.batch_size), features), np.float32)
        return x, (x @ rng.standard_normal((features, classes), np.float32)).argmax(axis=1)


CASES = {"digits": Case((64, 128, 10), 64, None), "generated": Case((784, 512, 10), 128, 10_000)}


class Epochs(NamedTuple):
    first: float
    """Seconds from the start of the run to the end of its first epoch, so with any compiling."""
    later: float
    """The median seconds of the others."""


def _epochs(moments: list[float], losses: list[float]) -> Epochs:
    if not losses[-1] < losses[0]:
        raise AssertionError(f"the loss did not fall: {losses}")
    first, *later = (end - start for start, end in itertools.pairwise(moments))
    return Epochs(first, statistics.median(later))


def _fit(case: Case, data: tuple[np.ndarray, np.ndarray], epochs: int, callback):
    import fusile as fs

    model = fs.nn.MLP(case.sizes, key=fs.random.key(0))
    options = {"loss": fs.nn.cross_entropy, "optimizer": fs.optim.AdamW(RATE), "batch_size": case.batch_size}
    return fs.nn.fit(model, data, epochs=epochs, callback=callback, progress=False, **options)[1]


def with_fit(name: str, scale: float) -> Epochs:
    data = CASES[name].data(scale)
    moments = [time.perf_counter()]
    history = _fit(CASES[name], data, EPOCHS, lambda _: moments.append(time.perf_counter()))
    return _epochs(moments, history["loss"])


def with_torch(name: str, scale: float, has_loader: bool) -> Epochs:
    """It does what `fit` does: shuffles, keeps the short last batch, and takes the epoch's mean loss."""
    import torch
    from torch.utils.data import DataLoader, TensorDataset

    (features, hidden, classes), batch_size, _ = CASES[name]
    x, y = map(torch.from_numpy, CASES[name].data(scale))
    moments, losses = [time.perf_counter()], []
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(features, hidden), torch.nn.ReLU(), torch.nn.Linear(hidden, classes))
    optimizer = torch.optim.AdamW(model.parameters(), RATE)
    loader = DataLoader(TensorDataset(x, y), batch_size, shuffle=True)
    with torch.enable_grad():
        for _ in range(EPOCHS):
            total = 0.0
            batches = loader if has_loader else ((x[i], y[i]) for i in torch.randperm(len(x)).split(batch_size))
            for inputs, labels in batches:
                optimizer.zero_grad()
                loss = torch.nn.functional.cross_entropy(model(inputs), labels)
                loss.backward()
                optimizer.step()
                total += loss.item() * len(labels)
            losses.append(total / len(x))
            moments.append(time.perf_counter())
    return _epochs(moments, losses)


LOOPS = {
    "torch, DataLoader": ("torch", with_torch, True),
    "torch, slicing": ("torch", with_torch, False),
    "fit": ("fusile", with_fit),
}
"""The contender whose process runs each, the function, and its last arguments."""


def resident_bytes() -> list[int]:
    """The process's resident memory after each of `MEMORY_STEPS`, in one run of the smaller MLP."""
    per_epoch, small = MEMORY_STEPS[0], CASES["digits"]
    case, readings = small._replace(samples=per_epoch * small.batch_size), []

    def read(_):
        readings.append(int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE)

    _fit(case, case.data(1), MEMORY_STEPS[-1] // per_epoch, read)
    return [readings[steps // per_epoch - 1] for steps in MEMORY_STEPS]

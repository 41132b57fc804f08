"""Random numbers that are a function of a key. They fuse, and have the same bits on every target and in plain NumPy."""

from fusile.random.samplers import (
    bernoulli,
    bits,
    categorical,
    fold_in,
    integers,
    key,
    normal,
    permutation,
    randint,
    split,
    truncated_normal,
    uniform,
)

__all__ = [
    "bernoulli",
    "bits",
    "categorical",
    "fold_in",
    "integers",
    "key",
    "normal",
    "permutation",
    "randint",
    "split",
    "truncated_normal",
    "uniform",
]


def __dir__() -> list[str]:
    return __all__

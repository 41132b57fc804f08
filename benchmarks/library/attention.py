"""Causal linear attention at two lengths, between which its time should grow as they do."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

HEADS, WIDTH, CHUNK = 4, 64, 64


def _operands(length: int) -> np.ndarray:
    return np.random.default_rng(0).standard_normal((3, HEADS, length, WIDTH), np.float32)


def with_torch(length: int) -> Callable[[], Any]:
    import torch

    operands = torch.from_numpy(_operands(length)).unflatten(2, (-1, CHUNK))

    def run() -> Any:
        (q, k), v = torch.nn.functional.elu(operands[:2]) + 1, operands[2]
        values, keys, scores = k.mT @ v, k.sum(-2)[..., None], (q @ k.mT).tril()
        total = q @ (keys.cumsum(1) - keys) + scores.sum(-1, keepdim=True)
        return ((q @ (values.cumsum(1) - values) + scores @ v) / total).flatten(1, 2)

    return run


def with_fusile(length: int) -> Callable[[], Any]:
    import fusile as fs

    return functools.partial(fs.jit(fs.nn.linear_attention, static="causal"), *_operands(length), causal=True)


CASES: dict[str, dict[str, Callable[[], Callable[[], Any]]]] = {
    f"linear_attention_{HEADS}x{length}x{WIDTH}": {
        "torch": functools.partial(with_torch, length),
        "fusile": functools.partial(with_fusile, length),
    }
    for length in (2048, 16384)
}

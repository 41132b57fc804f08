"""A training step of a DiT with labels: drawing times and noise, the loss, its gradient, and AdamW."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

CLASSES, RATE = 10, 1e-4


class Sizes(NamedTuple):
    batch: int
    shape: tuple[int, int, int]
    patch: int
    width: int
    depth: int
    heads: int


def _batch(sizes: Sizes) -> tuple[np.ndarray, np.ndarray]:
    x = np.random.default_rng(0).standard_normal((sizes.batch, *sizes.shape), np.float32)
    return x, np.arange(sizes.batch) % CLASSES


def with_fusile(sizes: Sizes) -> Callable[[], None]:
    import fusile as fs
    from fusile.models import Diffusion, DiT

    model = Diffusion(DiT(*sizes[1:], classes=CLASSES, key=fs.random.key(0)), sizes.shape, prediction="noise")
    trainer, batch = fs.nn.Trainer(model, optimizer=fs.optim.AdamW(RATE)), _batch(sizes)

    def step() -> None:
        trainer.step(*batch)

    return step


def with_torch(sizes: Sizes) -> Callable[[], None]:
    import torch
    from torch import nn
    from torch.nn import functional

    batch, (channels, rows, columns), patch, width, depth, heads = sizes

    def zeroed(outputs: int) -> nn.Linear:
        layer = nn.Linear(width, outputs)
        nn.init.zeros_(layer.weight), nn.init.zeros_(layer.bias)
        return layer

    def modulated(x: torch.Tensor, shift: torch.Tensor, scale: torch.Tensor) -> torch.Tensor:
        return torch.addcmul(shift, functional.layer_norm(x, (width,), eps=1e-6), 1 + scale)

    class Block(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.modulation, self.qkv, self.out = (
                zeroed(6 * width),
                nn.Linear(width, 3 * width),
                nn.Linear(width, width),
            )
            self.mlp = nn.Sequential(nn.Linear(width, 4 * width), nn.GELU("tanh"), nn.Linear(4 * width, width))

        def forward(self, x: torch.Tensor, condition: torch.Tensor) -> torch.Tensor:
            shift, scale, gate, *second = self.modulation(condition).chunk(6, -1)
            q, k, v = self.qkv(modulated(x, shift, scale)).unflatten(-1, (3, heads, -1)).permute(2, 0, 3, 1, 4)
            x = x.addcmul(gate, self.out(functional.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2)))
            shift, scale, gate = second
            return x.addcmul(gate, self.mlp(modulated(x, shift, scale)))

    embed, labels = nn.Linear(channels * patch**2, width), nn.Embedding(CLASSES + 1, width)
    times = nn.Sequential(nn.Linear(256, width), nn.SiLU(), nn.Linear(width, width))
    blocks, final, head = [Block() for _ in range(depth)], zeroed(2 * width), zeroed(channels * patch**2)
    positions, frequencies = torch.randn(rows * columns // patch**2, width), 10000 ** (-torch.arange(128) / 128)
    kept = torch.cumprod(1 - torch.linspace(1e-4, 0.02, 1000), 0)[:, None, None, None]
    optimizer = torch.optim.AdamW(
        nn.ModuleList([embed, labels, times, *blocks, final, head]).parameters(), RATE, fused=True
    )
    x, y = map(torch.from_numpy, _batch(sizes))

    @torch.enable_grad()
    def step() -> None:
        t, noise = torch.randint(1000, (batch,)), torch.randn_like(x)
        angles, noisy = t[:, None] * frequencies, kept[t].sqrt() * x + (1 - kept[t]).sqrt() * noise
        condition = functional.silu(times(torch.cat([angles.cos(), angles.sin()], -1)) + labels(y))[:, None]
        tokens = embed(functional.pixel_unshuffle(noisy, patch).flatten(2).mT) + positions
        for block in blocks:
            tokens = block(tokens, condition)
        tokens = head(modulated(tokens, *final(condition).chunk(2, -1)))
        prediction = functional.pixel_shuffle(tokens.mT.unflatten(2, (rows // patch, -1)), patch)
        optimizer.zero_grad()
        functional.mse_loss(prediction, noise).backward()
        optimizer.step()

    return step


SIZES = {
    "dit-step-32x16x64-depth2": Sizes(32, (1, 16, 16), 4, 64, 2, 4),
    "dit-step-16x64x128-depth4": Sizes(16, (3, 32, 32), 4, 128, 4, 4),
}
"""Named by the batch, the tokens and the width."""
CASES = {
    name: {"torch": functools.partial(with_torch, sizes), "fusile": functools.partial(with_fusile, sizes)}
    for name, sizes in SIZES.items()
}

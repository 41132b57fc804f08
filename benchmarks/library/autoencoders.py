"""A training step of a VAE on images of 28 × 28, with a Bernoulli likelihood and Adam. The two draw other noise."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

Step = Callable[[], None]
_LATENT = 20


def _images(batch: int, is_dense: bool) -> np.ndarray:
    return np.random.default_rng(0).random((batch, 784) if is_dense else (batch, 1, 28, 28), np.float32)


def _networks(layers: Any, is_dense: bool) -> tuple[list[Any], list[Any]]:
    """The encoder's layers and the decoder's. `layers` makes them, by PyTorch's names."""
    if is_dense:
        encoder = [layers.Linear(784, 400), layers.ReLU(), layers.Linear(400, 2 * _LATENT)]
        return encoder, [layers.Linear(_LATENT, 400), layers.ReLU(), layers.Linear(400, 784)]
    encoder = [layers.Conv2d(1, 32, 4, 2, 1), layers.ReLU(), layers.Conv2d(32, 64, 4, 2, 1), layers.ReLU()]
    encoder += [layers.Flatten(), layers.Linear(64 * 7 * 7, 2 * _LATENT)]
    decoder = [layers.Linear(_LATENT, 64 * 7 * 7), layers.ReLU(), layers.Unflatten(1, (64, 7, 7))]
    decoder += [layers.ConvTranspose2d(64, 32, 4, 2, 1), layers.ReLU(), layers.ConvTranspose2d(32, 1, 4, 2, 1)]
    return encoder, decoder


def with_torch(batch: int, is_dense: bool) -> Step:
    import torch

    encoder, decoder = (torch.nn.Sequential(*layers) for layers in _networks(torch.nn, is_dense))
    optimizer = torch.optim.Adam([*encoder.parameters(), *decoder.parameters()], 1e-3, fused=True)
    x = torch.from_numpy(_images(batch, is_dense))

    @torch.enable_grad()
    def step() -> None:
        optimizer.zero_grad()
        mean, log_variance = encoder(x).chunk(2, dim=1)
        logits = decoder(mean + torch.exp(log_variance / 2) * torch.randn_like(mean))
        error = torch.nn.functional.binary_cross_entropy_with_logits(logits, x, reduction="sum")
        divergence = 0.5 * torch.sum(mean**2 + log_variance.exp() - 1 - log_variance)
        ((error + divergence) / batch).backward()
        optimizer.step()

    return step


def with_fusile(batch: int, is_dense: bool) -> Step:
    import fusile as fs
    from fusile import nn

    keys = iter(fs.random.split(fs.random.key(0), 6))

    class Layers:
        ReLU, Flatten, Unflatten = staticmethod(lambda: nn.relu), nn.Flatten, nn.Unflatten

        def __getattr__(self, name: str) -> Any:
            return functools.partial(getattr(nn, name), key=next(keys))

    encoder, decoder = map(nn.Sequential, _networks(Layers(), is_dense))
    model = fs.models.VAE(encoder, decoder, _LATENT, likelihood="bernoulli")
    trainer, x = nn.Trainer(model, optimizer=fs.optim.Adam(1e-3)), _images(batch, is_dense)

    def step() -> None:
        trainer.step(x)

    return step


CASES: dict[str, dict[str, Callable[[], Callable[[], Any]]]] = {
    f"vae/{name}, batch {batch}": {
        "torch": functools.partial(with_torch, batch, is_dense),
        "fusile": functools.partial(with_fusile, batch, is_dense),
    }
    for name, batch, is_dense in (("784-400-20", 128, True), ("784-400-20", 32, True), ("conv 32-64-20", 64, False))
}

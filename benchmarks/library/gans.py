"""A step of a GAN's critic and then of its generator, each with Adam."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

_LATENT, _RATE, _BETAS = 64, 2e-4, (0.5, 0.999)


def _samples(shape: tuple[int, ...]) -> np.ndarray:
    return np.random.default_rng(0).uniform(-1, 1, shape).astype(np.float32)


def with_fusile(shape: tuple[int, ...], width: int, objective: str) -> Callable[[], None]:
    import fusile as fs
    from fusile import models, nn

    key, x, options = fs.random.key(0), _samples(shape), {"objective": objective, "critic_steps": 1}
    if x.ndim == 4:
        gan = models.DCGAN(*shape[1:3], _LATENT, width=width, key=key, **options)
    else:
        generator = nn.MLP([_LATENT, width, width, shape[1]], final_activation=nn.tanh, key=key)
        gan = models.GAN(generator, nn.MLP([shape[1], width, width, 1], key=key), _LATENT, **options)
    both = [(gan, gan.initial_state(fs.optim.Adam(_RATE, betas=_BETAS)))]

    @fs.jit(donate="both")
    def advance(both: Any, x: Any) -> Any:
        gan, state = both
        return gan.train_step(state, x, key=fs.random.fold_in(key, state["step"]))[:2]

    def step() -> None:
        both[0] = advance(both[0], x)

    return step


def with_torch(shape: tuple[int, ...], width: int, objective: str) -> Callable[[], None]:
    import torch
    from torch.nn.functional import softplus

    x = torch.tensor(_samples(shape))
    generator, critic = networks = (_convolutional if x.ndim == 4 else _dense)(shape[1], width)
    optimizers = {each: torch.optim.Adam(each.parameters(), _RATE, _BETAS, fused=True) for each in networks}

    def descend(network: Any, loss: Any) -> None:
        optimizers[network].zero_grad()
        loss.backward(inputs=list(network.parameters()))
        optimizers[network].step()

    @torch.enable_grad()
    def step() -> None:
        fake = generator(torch.randn(len(x), _LATENT))
        of_real, of_fake = critic(x), critic(fake.detach())
        if objective == "standard":
            descend(critic, (softplus(-of_real) + softplus(of_fake)).mean())
            return descend(generator, softplus(-critic(fake)).mean())
        mixed = fake.detach().lerp(x, torch.rand(len(x), 1)).requires_grad_()
        (slope,) = torch.autograd.grad(critic(mixed).sum(), mixed, create_graph=True)
        descend(critic, (of_fake - of_real).mean() + 10 * ((slope.norm(dim=1) - 1) ** 2).mean())
        descend(generator, -critic(fake).mean())

    return step


def _dense(features: int, width: int) -> tuple[Any, Any]:
    from torch import nn

    def layers(first: int, last: int) -> list[Any]:
        return [nn.Linear(first, width), nn.ReLU(True), nn.Linear(width, width), nn.ReLU(True), nn.Linear(width, last)]

    return nn.Sequential(*layers(_LATENT, features), nn.Tanh()), nn.Sequential(*layers(features, 1))


def _convolutional(channels: int, width: int) -> tuple[Any, Any]:
    """For images of 32 pixels a side."""
    from torch import nn

    up = [nn.Linear(_LATENT, 64 * width, bias=False), nn.Unflatten(1, (4 * width, 4, 4))]
    for wide, narrow in ((4 * width, 2 * width), (2 * width, width), (width, channels)):
        up += [nn.BatchNorm2d(wide), nn.ReLU(True), nn.ConvTranspose2d(wide, narrow, 4, 2, 1, bias=False)]
    down = [nn.Conv2d(channels, width, 4, 2, 1), nn.LeakyReLU(0.2, True)]
    for narrow in (width, 2 * width):
        down += [
            nn.Conv2d(narrow, 2 * narrow, 4, 2, 1, bias=False),
            nn.BatchNorm2d(2 * narrow),
            nn.LeakyReLU(0.2, True),
        ]
    return nn.Sequential(*up, nn.Tanh()), nn.Sequential(*down, nn.Flatten(), nn.Linear(64 * width, 1))


CASES = {
    name: {"torch": partial(with_torch, *sizes), "fusile": partial(with_fusile, *sizes)}
    for name, *sizes in [
        ("gan/128x2", (128, 2), 64, "standard"),
        ("gan/128x784", (128, 784), 256, "standard"),
        ("wgan_gp/128x784", (128, 784), 256, "wgan_gp"),
        ("dcgan/32x3x32x32", (32, 3, 32, 32), 32, "standard"),
    ]
}

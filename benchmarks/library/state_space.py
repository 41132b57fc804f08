"""The Mamba block beside transformers' `MambaMixer`, with the same weights."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

_RATE = 1e-3


def _arrays(width: int, batch: int, tokens: int) -> tuple[dict[str, np.ndarray], np.ndarray]:
    """Weights on the scale of a new block's, and an input."""
    rng, channels, rank = np.random.default_rng(0), 2 * width, width // 16
    shapes = {
        "in_proj.weight": (2 * channels, width),
        "conv1d.weight": (channels, 1, 4),
        "conv1d.bias": (channels,),
        "x_proj.weight": (rank + 32, channels),
        "dt_proj.weight": (channels, rank),
        "out_proj.weight": (width, channels),
    }
    weights = {name: rng.uniform(-1, 1, shape) / np.sqrt(shape[-1]) for name, shape in shapes.items()}
    weights["dt_proj.bias"], weights["D"] = rng.uniform(np.log(0.001), np.log(0.1), channels), np.ones(channels)
    weights["A_log"] = np.tile(np.log(np.arange(1, 17)), (channels, 1))
    x = rng.standard_normal((batch, tokens, width), np.float32)
    return {name: weight.astype(np.float32) for name, weight in weights.items()}, x


def with_torch(width: int, batch: int, tokens: int, *, trains: bool) -> Callable[[], Any]:
    import torch
    from transformers.models.mamba.modeling_mamba import MambaConfig, MambaMixer

    weights, x = _arrays(width, batch, tokens)
    block, inputs = MambaMixer(MambaConfig(hidden_size=width), 0).train(trains), torch.from_numpy(x)
    block.load_state_dict({name: torch.from_numpy(weight) for name, weight in weights.items()})
    optimizer = torch.optim.Adam(block.parameters(), _RATE, fused=True)

    @torch.enable_grad()
    def step() -> Any:
        optimizer.zero_grad()
        loss = torch.nn.functional.mse_loss(block(inputs), inputs)
        loss.backward()
        optimizer.step()
        return loss

    return step if trains else partial(torch.inference_mode()(block.forward), inputs)


def with_fusile(width: int, batch: int, tokens: int, *, trains: bool) -> Callable[[], Any]:
    import fusile as fs
    from fusile.nn import descend

    weights, x = _arrays(width, batch, tokens)
    block, optimizer = fs.nn.replace(fs.nn.Mamba(width, key=fs.random.key(0)), weights), fs.optim.Adam(_RATE)
    if not trains:
        return partial(fs.jit(block), x)
    state = optimizer.init(fs.nn.parameters(block))

    @fs.jit(donate=(0, 1))
    def update(block: Any, state: Any, x: np.ndarray) -> Any:
        return descend(lambda block: (fs.nn.mse(block(x), x), None), block, optimizer, state)[:3]

    def step() -> Any:
        nonlocal block, state
        block, state, loss = update(block, state, x)
        return loss

    return step


CASES: dict[str, dict[str, Callable[[], Callable[[], Any]]]] = {
    f"mamba{'-step' * trains}/{batch}x{tokens}x{width}": {
        "torch": partial(with_torch, width, batch, tokens, trains=trains),
        "fusile": partial(with_fusile, width, batch, tokens, trains=trains),
    }
    for batch, tokens, width, trains in [(1, 1024, 256, False), (1, 256, 768, False), (4, 64, 128, True)]
}

"""A training step of an LSTM and of a GRU: the squared error of every output, its gradients, and Adam's update."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

_GATES = {"LSTM": 4, "GRU": 3}
_SIZES = [(100, 32, 128, 256), (50, 16, 32, 64)]
"""Steps, batch, inputs and hidden features."""


def _data(kind: str, steps: int, batch: int, inputs: int, hidden: int) -> tuple[dict[str, Any], Any, Any]:
    rng, rows = np.random.default_rng(0), _GATES[kind] * hidden
    shapes = {"weight_ih": (rows, inputs), "weight_hh": (rows, hidden), "bias_ih": rows, "bias_hh": rows}
    weights = {f"{name}_l0": rng.uniform(-1, 1, shape).astype("f") / hidden**0.5 for name, shape in shapes.items()}
    x, y = (rng.standard_normal((steps, batch, features), np.float32) for features in (inputs, hidden))
    return weights, x, y / 4


def with_torch(kind: str, *sizes: int) -> Callable[[], Any]:
    import torch

    weights, x, y = _data(kind, *sizes)
    model, x, y = getattr(torch.nn, kind)(*sizes[2:]), torch.from_numpy(x), torch.from_numpy(y)
    model.load_state_dict({name: torch.from_numpy(array) for name, array in weights.items()})
    optimizer = torch.optim.Adam(model.parameters(), 1e-3, fused=True)

    @torch.enable_grad()
    def step() -> Any:
        optimizer.zero_grad()
        loss = torch.nn.functional.mse_loss(model(x)[0], y)
        loss.backward()
        optimizer.step()
        return loss

    return step


def with_fusile(kind: str, *sizes: int) -> Callable[[], Any]:
    import fusile as fs
    from fusile.nn import descend

    weights, x, y = _data(kind, *sizes)
    model = fs.nn.replace(getattr(fs.nn, kind)(*sizes[2:], key=fs.random.key(0)), weights)
    optimizer = fs.optim.Adam(1e-3)
    state = optimizer.init(model)

    @fs.jit(donate=("model", "state"))
    def update(model: Any, state: Any, x: Any, y: Any) -> Any:
        return descend(lambda model: (fs.nn.mse(model(x)[0], y), None), model, optimizer, state)

    def step() -> Any:
        nonlocal model, state
        model, state, loss, _ = update(model, state, x, y)
        return loss

    return step


CASES: dict[str, dict[str, Callable[[], Callable[[], Any]]]] = {
    f"{kind.lower()} step {'x'.join(map(str, sizes))}": {
        "torch": partial(with_torch, kind, *sizes),
        "fusile": partial(with_fusile, kind, *sizes),
    }
    for kind in _GATES
    for sizes in _SIZES
}

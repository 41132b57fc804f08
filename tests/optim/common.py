"""Small models, and ways to run an optimizer on them."""

import numpy as np
import pytest

import fusile as fs

both_ways = pytest.mark.parametrize("wrap", [lambda f: f, fs.jit], ids=["plain", "compiled"])


def draws(count, dtype=np.float64, **shapes):
    """A model, and then gradients for it."""
    generator = np.random.default_rng(0)
    shapes = shapes or {"w": (5, 3)}
    return [{name: generator.normal(size=shape).astype(dtype) for name, shape in shapes.items()} for _ in range(count)]


def run(optimizer, model, gradients, wrap=lambda f: f):
    state, update = optimizer.init(model), wrap(optimizer.update)
    for grads in gradients:
        model, state = update(model, grads, state)
    return model, state


def torch_on_one_thread():
    import torch

    torch.set_num_threads(1)
    return torch


def run_torch(name, options, model, gradients):
    torch = torch_on_one_thread()
    tensors = {path: torch.tensor(p, requires_grad=True) for path, p in model.items()}
    optimizer = getattr(torch.optim, name)(tensors.values(), **options)
    for grads in gradients:
        for path, tensor in tensors.items():
            tensor.grad = torch.tensor(grads[path])
        optimizer.step()
    return {path: tensor.detach().numpy() for path, tensor in tensors.items()}


def assert_close(ours, theirs, tolerance=1e-12):
    ours, theirs = fs.nn.arrays(ours), fs.nn.arrays(theirs)
    assert ours.keys() == theirs.keys()
    for path in ours:
        np.testing.assert_allclose(ours[path], theirs[path], rtol=tolerance, atol=tolerance, err_msg=path, strict=True)

"""A NeuralScript transformer's training step through its C interface, beside the same step in PyTorch."""

from __future__ import annotations

import ctypes
import math
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from benchmarks import worker

RATE, _CHECKED_STEPS = 1e-3, 3


class Case(NamedTuple):
    tokens: int
    width: int
    heads: int
    blocks: int
    vocabulary: int

    def source(self) -> str:
        layers = "".join(
            f"""
    layer look{n} = Attention(d_model: {self.width}, num_heads: {self.heads}, causal: true)
    layer up{n} = Dense(in: {self.width}, out: {4 * self.width}, activation: GELU)
    layer down{n} = Dense(in: {4 * self.width}, out: {self.width}, activation: Identity)"""
            for n in range(self.blocks)
        )
        blocks = "".join(
            f"let a{n} = x{n} + (x{n} -> norm -> look{n})\nlet x{n + 1} = a{n} + (a{n} -> norm -> up{n} -> down{n})\n"
            for n in range(self.blocks)
        )
        body = f"let x0 = ids -> words\n{blocks}let logits = x{self.blocks} -> norm -> head"
        return f"""type Rows = Dynamic
network Transformer {{
    input: Tensor[Rows] float32
    output: Tensor[Rows, {self.vocabulary}] float32
    layer words = Embedding(vocab_size: {self.vocabulary}, d_model: {self.width}){layers}
    layer norm = LayerNorm()
    layer head = Dense(in: {self.width}, out: {self.vocabulary}, activation: Identity)
    forward(ids) {{ {body}\nreturn logits }}
    train(ids: Tensor[Rows], gold: Tensor[Rows, {self.vocabulary}]) -> float32 {{
        grad {{ {body}\nlet loss = cross_entropy(logits, gold) }}
        return loss
    }}
}}
"""

    def weights(self) -> list[np.ndarray]:
        rng, width = np.random.default_rng(0), self.width
        block = [(width, width)] * 4 + [(width, 4 * width), (4 * width, width)]
        shapes = [(self.vocabulary, width), *block * self.blocks, (width, self.vocabulary)]
        return [rng.standard_normal(shape, np.float32) / math.sqrt(shape[0]) for shape in shapes]

    def batch(self) -> np.ndarray:
        """The tokens, and each one's label."""
        return np.random.default_rng(1).integers(0, self.vocabulary, (2, self.tokens))


CASES = {"small": Case(64, 32, 4, 1, 32), "middle": Case(256, 128, 4, 2, 256), "large": Case(512, 256, 8, 2, 1024)}


def load(build: Callable[[Case, Path], Callable[[], float]], name: str, folder: Path) -> list[float]:
    """Make the step that `worker.time_round` times, and give its first losses."""
    step = build(CASES[name], folder)
    worker.functions[:], worker.arguments[:] = [step], []
    return [step() for _ in range(_CHECKED_STEPS)]


def from_c(case: Case, folder: Path) -> Callable[[], float]:
    (folder / "net.ns").write_text(case.source())
    command = [sys.executable, "-m", "fusile", "ns", "net.ns", "--runtime", "-o", "out"]
    subprocess.run(command, cwd=folder, check=True, capture_output=True)
    library, pointer, size = ctypes.CDLL(folder / "out" / "libmodel.so"), ctypes.c_void_p, ctypes.c_size_t
    start = ctypes.CFUNCTYPE(pointer, pointer, size)(("ns_runtime_init", library))
    train = ctypes.CFUNCTYPE(ctypes.c_int, *[pointer] * 3, size, pointer, ctypes.c_float)
    train = train(("ns_runtime_train_step", library))
    flat, (tokens, labels) = np.concatenate(case.weights(), axis=None), case.batch()
    model, loss = start(flat.ctypes, flat.size), ctypes.c_float()
    ids, gold = tokens.astype(np.float32).ctypes, np.eye(case.vocabulary, dtype=np.float32)[labels].ctypes

    def step() -> float:
        if status := train(model, ids, gold, case.tokens, ctypes.byref(loss), RATE):
            raise RuntimeError(f"ns_runtime_train_step returned {status}")
        return loss.value

    return step


def with_torch(case: Case, folder: Path) -> Callable[[], float]:
    import torch
    from torch.nn import functional

    weights = [torch.tensor(weight, requires_grad=True) for weight in case.weights()]
    momenta, (tokens, labels) = list(map(torch.zeros_like, weights)), torch.tensor(case.batch())

    def norm(x: Any) -> Any:
        return functional.layer_norm(x, (case.width,))

    def loss_now() -> Any:
        x = functional.embedding(tokens, weights[0])
        for first in range(1, len(weights) - 1, 6):
            *projections, out, up, down = weights[first : first + 6]
            h = norm(x)
            q, k, v = ((h @ w).view(1, case.tokens, case.heads, -1).transpose(1, 2) for w in projections)
            seen = functional.scaled_dot_product_attention(q, k, v, is_causal=True)
            x = torch.addmm(x, seen.transpose(1, 2).reshape(x.shape), out)
            x = torch.addmm(x, functional.gelu(norm(x) @ up), down)
        return functional.cross_entropy(norm(x) @ weights[-1], labels)

    def update(weight: Any, gradient: Any, momentum: Any) -> None:
        """Muon in float32, since `torch.optim.Muon` works in bfloat16, which most CPUs multiply far more slowly."""
        x = gradient.lerp_(momentum.lerp_(gradient, 0.05), 0.95)
        is_tall = x.shape[0] > x.shape[1]
        x = (x.T if is_tall else x).div_(x.norm().clamp(min=1e-7))
        for _ in range(5):
            gram = x @ x.T
            x = torch.addmm(x, torch.addmm(gram, gram, gram, beta=-4.775, alpha=2.0315), x, beta=3.4445)
        weight.mul_(1 - RATE * 0.01).add_(x.T if is_tall else x, alpha=-8 * RATE / (1 + 160 * RATE))

    def step() -> float:
        with torch.enable_grad():
            gradients = torch.autograd.grad(loss := loss_now(), weights)
        for parts in zip(weights, gradients, momenta):
            update(*parts)
        return loss.item()

    return step


BUILDERS = {"torch": with_torch, "fusile": from_c}

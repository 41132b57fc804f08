"""Each workload's function, sizes and inputs."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

GROUPS = ("fused", "matmul", "attention", "convolution", "fft", "step", "recurrent", "experts", "call")

Inputs = Callable[..., list[Any]]


@dataclass(frozen=True)
class Workload:
    group: str
    name: str
    function: str
    """Its name in `with_numpy`, `with_torch`, `with_jax` and `with_fusile`."""
    sizes: tuple[int, ...]
    inputs: Inputs
    """From a generator and the sizes to the arguments."""
    grows: tuple[int, ...] = (0,)
    """The sizes that share a change of scale."""
    flops_per_point: int = 0
    """The multiplies and adds that no algorithm avoids, for each point of `sizes`."""
    work: Callable[..., int] | None = None
    """The same from the sizes, where it is not a multiple of their product."""
    bytes_read: Callable[..., int] | None = None
    """From the arguments, if the function need not read all of them."""

    def scaled(self, scale: float) -> tuple[int, ...]:
        """Sizes that make `scale` times the work."""
        factor = scale ** (1 / len(self.grows)) if self.grows else 1
        return tuple(max(1, round(n * factor)) if axis in self.grows else n for axis, n in enumerate(self.sizes))

    def arguments(self, scale: float) -> list[Any]:
        return self.inputs(np.random.default_rng(0), *self.scaled(scale))

    def flops(self, scale: float) -> int:
        sizes = self.scaled(scale)
        return self.work(*sizes) if self.work else self.flops_per_point * math.prod(sizes)


def _normal(*axes: str, dtype: type = np.float32) -> Inputs:
    """One array for each string, whose digits pick its sizes: "01", "1" is a matrix and a row."""
    return lambda rng, *sizes: [rng.standard_normal([sizes[int(n)] for n in shape], dtype) for shape in axes]


def _uniform(*ranges: tuple[float, float], dtype: type = np.float64) -> Inputs:
    return lambda rng, size: [rng.uniform(low, high, size).astype(dtype) for low, high in ranges]


def _clusters(rng: np.random.Generator, count: int, width: int, clusters: int) -> list[Any]:
    """Points lie near a centroid, so that rounding cannot change which is nearest."""
    centroids = rng.standard_normal((clusters, width), np.float32)
    noise = rng.standard_normal((count, width), np.float32)
    return [centroids[rng.integers(clusters, size=count)] + 0.3 * noise, centroids]


def _lookups(rng: np.random.Generator, count: int, rows: int, width: int) -> list[Any]:
    return [rng.standard_normal((rows, width), np.float32), rng.integers(rows, size=count)]


def _rows_looked_up(table: np.ndarray, tokens: np.ndarray) -> int:
    return len(np.unique(tokens)) * table[0].nbytes + tokens.nbytes


def _classifier(rng: np.random.Generator, batch: int, inputs: int, hidden: int, classes: int) -> list[Any]:
    shapes = {"w1": (inputs, hidden), "b1": (hidden,), "w2": (hidden, classes), "b2": (classes,)}
    weights = {name: rng.standard_normal(shape, np.float32) / shape[0] ** 0.5 for name, shape in shapes.items()}
    return [weights, rng.standard_normal((batch, inputs), np.float32), rng.integers(classes, size=batch)]


def _sequence(rng: np.random.Generator, steps: int, batch: int, inputs: int, hidden: int) -> list[Any]:
    """The weights are laid out as PyTorch's are."""
    shapes = (4 * hidden, inputs), (4 * hidden, hidden), (4 * hidden,)
    weights = [rng.standard_normal(shape, np.float32) / hidden**0.5 for shape in shapes]
    return [rng.standard_normal((steps, batch, inputs), np.float32), *weights]


def _block(rng: np.random.Generator, batch: int, length: int, width: int) -> list[Any]:
    weights = {
        f"{kind}{n}": 1 + 0.1 * rng.standard_normal(width, np.float32) for kind in ("gain", "shift") for n in "12"
    }
    for name, (rows, columns) in {"qkv": (1, 3), "out": (1, 1), "up": (1, 4), "down": (4, 1)}.items():
        weights[f"w_{name}"] = rng.standard_normal((rows * width, columns * width), np.float32) / (rows * width) ** 0.5
        weights[f"b_{name}"] = 0.1 * rng.standard_normal(columns * width, np.float32)
    return [weights, *rng.standard_normal((2, batch, length, width), np.float32)]


def _block_flops(batch: int, length: int, width: int) -> int:
    return 6 * batch * length * width * (12 * width + length)


def _tree(rng: np.random.Generator, count: int, size: int) -> list[Any]:
    return [{f"w{number:03}": rng.standard_normal(size, np.float32) for number in range(count)}]


def _mlp_step_flops(batch: int, inputs: int, hidden: int, classes: int) -> int:
    return batch * hidden * (4 * inputs + 6 * classes)


def _lstm_flops(steps: int, batch: int, inputs: int, hidden: int) -> int:
    return 8 * steps * batch * hidden * (inputs + hidden)


def _fused(name: str, sizes: tuple[int, ...], inputs: Inputs, **options: Any) -> Workload:
    return Workload("fused", name, name.partition("/")[0], sizes, inputs, **options)


def _matmul(name: str, sizes: tuple[int, ...], inputs: Inputs, grows: tuple[int, ...] = (0, 1, 2)) -> Workload:
    return Workload("matmul", name, name.partition("/")[0], sizes, inputs, grows, flops_per_point=2)


def _attention(name: str, sizes: tuple[int, ...], flops: int, arrays: int = 3) -> Workload:
    """The sizes are the batch, heads, queries, keys and a head's width."""
    inputs = _normal(*("0124", "0134", "0134", "0124")[:arrays])
    grows = (3,) if sizes[2] == 1 else (2, 3)
    return Workload("attention", name, name.partition("/")[0], sizes, inputs, grows, flops)


def _convolution(name: str, sizes: tuple[int, ...], *axes: str, share: float = 1) -> Workload:
    """The sizes are the batch, channels, filters, the image's side and the filter's. `share` scales the work."""

    def work(batch: int, channels: int, filters: int, side: int, window: int) -> int:
        return int(2 * share * batch * channels * filters * (side * window) ** 2)

    return Workload("convolution", name, name.partition("/")[0], sizes, _normal("0133", *axes), work=work)


def _fft(name: str, sizes: tuple[int, ...], dtype: type = np.complex128) -> Workload:
    """The first size is the batch, which alone grows, since the factors of a length decide its speed."""

    def inputs(rng: np.random.Generator, *shape: int) -> list[Any]:
        real, imag = rng.standard_normal((2, *shape))
        return [(real + 1j * imag if np.dtype(dtype).kind == "c" else real).astype(dtype)]

    return Workload("fft", name, name.partition("/")[0], sizes, inputs)


def _experts(slots: int, live: int) -> Workload:
    """The same rows and work, whatever the number of experts. The sizes are the rows and the two widths."""

    def inputs(rng: np.random.Generator, rows: int, width: int, hidden: int) -> list[Any]:
        shapes = (width, slots), (slots, width, hidden), (slots, hidden, width)
        weights = [rng.standard_normal(shape, np.float32) / shape[-2] ** 0.5 for shape in shapes]
        return [rng.standard_normal((rows, width), np.float32), *weights, np.arange(slots) < live]

    def bytes_read(x: np.ndarray, gate: np.ndarray, up: np.ndarray, down: np.ndarray, alive: np.ndarray) -> int:
        return x.nbytes + gate.nbytes + up[:live].nbytes + down[:live].nbytes

    name = f"experts/{live}_of_{slots}"
    return Workload("experts", name, "experts", (256, 128, 512), inputs, flops_per_point=4, bytes_read=bytes_read)


_UNIT, _LATITUDE, _LONGITUDE = (-1, 1), (-1.5, 1.5), (-3.1, 3.1)
_PRODUCT = _normal("01", "12")

WORKLOADS = {
    workload.name: workload
    for workload in [
        _fused("gelu", (4 << 20,), _normal("0")),
        _fused("swiglu", (2048, 2048), _normal("01", "01")),
        _fused("adam", (2 << 20,), _uniform(_UNIT, _UNIT, _UNIT, (0, 1), dtype=np.float32)),
        _fused("black_scholes", (1 << 20,), _uniform((10, 50), (10, 50), (0.25, 5))),
        _fused("haversine", (1 << 20,), _uniform(_LATITUDE, _LONGITUDE, _LATITUDE, _LONGITUDE)),
        _fused("softmax", (4096, 1024), _normal("01")),
        _fused("softmax/short", (100_000, 10), _normal("01")),
        _fused("softmax/odd", (3001, 1013), _normal("01")),
        _fused("layer_norm", (4096, 768), _normal("01", "1", "1")),
        _fused("layer_norm/odd", (9973, 301), _normal("01", "1", "1")),
        _fused("rms_norm_residual", (4096, 768), _normal("01", "01", "1")),
        _fused("column_stats", (50_000, 100), _normal("01")),
        _fused("stencil", (1500, 1500), _normal("01", dtype=np.float64), grows=(0, 1)),
        _fused("nearest_centroid", (10_000, 32, 64), _clusters, flops_per_point=2),
        _fused("full_sum", (4 << 20,), _uniform((0, 1), dtype=np.float32)),
        _fused("full_max", (4 << 20,), _normal("0")),
        _fused("transpose_add", (2048, 2048), _normal("10", "01"), grows=(0, 1)),
        _fused("transpose_add/odd", (1531, 2039), _normal("10", "01"), grows=(0, 1)),
        _fused("embedding", (16_384, 50_000, 256), _lookups, bytes_read=_rows_looked_up),
        _matmul("matmul/square", (1024, 1024, 1024), _PRODUCT),
        _matmul("dense_gelu", (512, 768, 3072), _normal("01", "12", "2")),
        _matmul("matmul_at", (1024, 1024, 1024), _normal("10", "12")),
        _matmul("matmul_bt", (1024, 1024, 1024), _normal("01", "21")),
        _matmul("matmul/batched", (96, 128, 64, 128), _normal("012", "023"), grows=(0,)),
        _matmul("matmul/vector", (1, 768, 3072), _PRODUCT, grows=(1, 2)),
        _matmul("matmul/skinny", (8, 2048, 2048), _PRODUCT, grows=(1, 2)),
        _matmul("matmul/float64", (768, 768, 768), _normal("01", "12", dtype=np.float64)),
        _matmul("matmul/small_odd", (257, 513, 129), _PRODUCT),
        _matmul("matmul/odd", (1001, 997, 1003), _PRODUCT),
        _attention("causal_attention", (1, 12, 1024, 1024, 64), 2),
        _attention("causal_attention/odd", (2, 5, 617, 617, 80), 2),
        _attention("attention/short", (8, 12, 128, 128, 64), 4),
        _attention("attention/one_token", (1, 12, 1, 2048, 64), 4),
        _attention("attention_gradient", (1, 12, 1024, 1024, 64), 6, arrays=4),
        _convolution("conv_relu/3x3", (16, 64, 64, 56, 3), "2144"),
        _convolution("conv_relu/odd", (5, 35, 77, 41, 5), "2144"),
        _convolution("conv_relu/1x1", (16, 256, 64, 56, 1), "2144"),
        _convolution("conv_strided", (16, 64, 128, 56, 3), "2144", share=1 / 4),
        _convolution("conv_depthwise", (16, 128, 1, 56, 3), "144"),
        _convolution("conv_gradient", (16, 64, 64, 28, 3), "2144", "0233", share=2),
        _fft("fft/rows", (256, 1024)),
        _fft("fft/single", (64, 4096), np.complex64),
        _fft("fft/1000", (256, 1000)),
        _fft("fft/prime", (16, 10_007)),
        _fft("fft/long", (1, 1 << 20)),
        _fft("rfft", (256, 1024), np.float64),
        _fft("fft2", (1, 512, 512)),
        Workload("step", "transformer_step", "transformer_step", (8, 128, 256), _block, work=_block_flops),
        Workload("step", "mlp_step", "mlp_step", (128, 784, 512, 10), _classifier, work=_mlp_step_flops),
        Workload("recurrent", "lstm", "lstm", (200, 32, 128, 256), _sequence, work=_lstm_flops),
        Workload("recurrent", "lstm/small", "lstm", (200, 16, 64, 128), _sequence, work=_lstm_flops),
        Workload("recurrent", "lstm/single", "lstm", (200, 1, 128, 256), _sequence, work=_lstm_flops),
        *(_experts(slots, live) for slots, live in [(4, 4), (16, 16), (64, 64), (64, 4), (64, 1)]),
        Workload("call", "tiny_call", "multiply_add", (8,), _normal("0", "0"), grows=()),
        Workload("call", "pytree_call", "halve_all", (100, 8), _tree, grows=()),
    ]
}

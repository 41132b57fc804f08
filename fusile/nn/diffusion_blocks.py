"""The blocks of diffusion transformers, and the adaptive normalisation that conditions them."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

import fusile as fs
from fusile.nn.activations import gelu, silu
from fusile.nn.checks import broadcasts_to, layer_error, require_axis, whole
from fusile.nn.errors import bad_value
from fusile.nn.floats import float_dtype
from fusile.nn.linear import Linear
from fusile.nn.mlp import MLP
from fusile.nn.module import Array, Module, assembled
from fusile.nn.multi_head import MultiHeadAttention
from fusile.nn.normalization import LayerNorm, layer_norm
from fusile.nn.options import positive

EPS = 1e-6


class AdaLN(Module):
    """y = layer_norm(x) * (1 + scale) + shift, where [shift, scale] = modulation(silu(condition)).

    x has the shape (..., tokens, width) and the condition (..., condition_width). The `Linear` starts at 0.
    From "Scalable Diffusion Models with Transformers".
    """

    _parts = 2
    modulation: Linear
    eps: float

    def __init__(
        self, width: int, condition_width: int | None = None, *, eps: float = EPS, dtype: Any = np.float32
    ) -> None:
        rows = self._parts * whole("width", width)
        columns = width if condition_width is None else whole("condition_width", condition_width)
        weight = np.zeros((rows, columns), float_dtype(dtype))
        self.modulation = assembled(Linear, weight=weight, bias=np.zeros(rows, dtype))
        self.eps = positive("eps", eps)

    def __call__(self, x: Array, condition: Array, key: Array | None = None) -> Array:
        return self._modulate(x, condition)[0]

    def _modulate(self, x: Array, condition: Array) -> tuple[Array, ...]:
        rows, columns = self.modulation.weight.shape
        width = rows // self._parts
        require_axis(self, x, -1, width, "features")
        require_axis(self, condition, -1, columns, "features of the condition")
        if x.ndim < 2 or not broadcasts_to(condition.shape[:-1], x.shape[:-2]):
            cause = f"takes (..., tokens, width) and a condition for each sequence, but was given {x.shape} and "
            raise layer_error(self, f"{cause}{condition.shape}.", "for x with no tokens, pass x[:, None].")
        shift, scale, *gate = np.split(self.modulation(silu(condition))[..., None, :], self._parts, axis=-1)
        return layer_norm(x, width, eps=self.eps) * (1 + scale) + shift, *gate


class AdaLNZero(AdaLN):
    """y, gate = norm(x, condition), for x + gate * f(y): an `AdaLN` whose projection gives [shift, scale, gate].

    The gate has the shape (..., 1, width). It starts at 0, so the branch starts as the identity. From "Scalable
    Diffusion Models with Transformers".
    """

    _parts = 3
    if TYPE_CHECKING:  # A checker would make one from the annotations.
        __init__ = AdaLN.__init__

    def __call__(self, x: Array, condition: Array, key: Array | None = None) -> tuple[Array, ...]:
        return self._modulate(x, condition)


def _tanh_gelu(x: Array) -> Array:
    return gelu(x, "tanh")


def _branches(width: int, heads: int, mlp_ratio: float, dtype: Any, key: Array) -> tuple[MultiHeadAttention, MLP]:
    first, second = fs.random.split(key)
    if whole("width", width) % whole("heads", heads):
        raise bad_value(f"`heads` must divide width={width}, but is {heads}.")
    hidden = int(width * positive("mlp_ratio", mlp_ratio))
    if hidden < 1:
        raise bad_value(f"`mlp_ratio` must be at least 1 / width, but is {mlp_ratio}.")
    attention = MultiHeadAttention(width, heads, dtype=dtype, key=first)
    return attention, MLP([width, hidden, width], _tanh_gelu, dtype=dtype, key=second)


class DiTBlock(Module):
    """x += gate * f(y) with (y, gate) = AdaLNZero(x, condition), for f = attention and then f = mlp.

    x has the shape (..., tokens, width) and the condition (..., condition_width). A fresh block is the identity.
    From "Scalable Diffusion Models with Transformers".
    """

    norm1: AdaLNZero
    attn: MultiHeadAttention
    norm2: AdaLNZero
    mlp: MLP

    def __init__(
        self,
        width: int,
        heads: int,
        *,
        mlp_ratio: float = 4,
        condition_width: int | None = None,
        dtype: Any = np.float32,
        key: Array,
    ) -> None:
        self.attn, self.mlp = _branches(width, heads, mlp_ratio, dtype, key)
        self.norm1, self.norm2 = (AdaLNZero(width, condition_width, dtype=dtype) for _ in range(2))

    def __call__(self, x: Array, condition: Array, key: Array | None = None) -> Array:
        y, gate = self.norm1(x, condition)
        x = x + gate * self.attn(y)
        y, gate = self.norm2(x, condition)
        return x + gate * self.mlp(y)


class JiTBlock(Module):
    """x += attention(layer_norm(x)), then x += mlp(layer_norm(x)), for x of shape (..., tokens, width).

    It is the pre-norm block of "An Image is Worth 16x16 Words", and takes no condition.
    """

    norm1: LayerNorm
    attn: MultiHeadAttention
    norm2: LayerNorm
    mlp: MLP

    def __init__(self, width: int, heads: int, *, mlp_ratio: float = 4, dtype: Any = np.float32, key: Array) -> None:
        self.attn, self.mlp = _branches(width, heads, mlp_ratio, dtype, key)
        self.norm1, self.norm2 = (LayerNorm(width, EPS, dtype=dtype) for _ in range(2))

    def __call__(self, x: Array, key: Array | None = None) -> Array:
        x = x + self.attn(self.norm1(x))
        return x + self.mlp(self.norm2(x))

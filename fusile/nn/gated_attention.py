"""Attention with a gate on its output."""

from __future__ import annotations

from typing import Any

import fusile as fs
from fusile.nn.activations import sigmoid
from fusile.nn.heads import split_heads
from fusile.nn.linear import Linear
from fusile.nn.module import Array
from fusile.nn.multi_head import MultiHeadAttention


class GatedAttention(MultiHeadAttention):
    """y = out_proj(sigmoid(gate_proj(x)) * attention(q, k, v)), for x of shape (..., T, width).

    From "Gated Attention for Large Language Models". There is a gate for each feature of each head, or with `headwise`
    one for each head. The other options, the call and decoding are those of `MultiHeadAttention`.
    """

    gate_proj: Linear

    def __init__(self, width: int, heads: int, *, headwise: bool = False, key: Array, **options: Any) -> None:
        first, second = fs.random.split(key)
        super().__init__(width, heads, key=first, **options)
        gates, like = self.heads * (1 if headwise else self.head_width), self.q_proj
        self.gate_proj = Linear(width, gates, bias=like.bias is not None, dtype=like.weight.dtype, key=second)

    def _output(self, x: Array, y: Array) -> Array:
        return super()._output(x, sigmoid(split_heads(self, self.gate_proj(x), self.heads)) * y)

"""The Llama family: rotary positions, grouped queries, RMS normalisation and a gated network in each block."""

from __future__ import annotations

from typing import Any

import numpy as np

from fusile import nn
from fusile.models.activations import Activation, activate
from fusile.models.configs import require_config
from fusile.models.language import LanguageModel, Past, head_of
from fusile.models.llama_config import LlamaConfig
from fusile.models.rope import Rope, Turn
from fusile.models.weights import Weights, given_or_fresh
from fusile.nn.module import Array


class Attention(nn.Module):
    q_proj: nn.Linear
    k_proj: nn.Linear
    v_proj: nn.Linear
    o_proj: nn.Linear
    q_norm: nn.RMSNorm | None
    k_norm: nn.RMSNorm | None
    head_width: int
    window: int | None
    dropout: float

    def __init__(self, config: LlamaConfig, weights: Weights, name: str, depth: int) -> None:
        width, size, is_qwen2 = config.hidden_size, config.head_width, config.model_type == "qwen2"
        self.q_proj, self.k_proj, self.v_proj = (
            weights.linear(f"{name}.{part}_proj", width, heads * size, bias=config.attention_bias or is_qwen2)
            for part, heads in zip("qkv", (config.num_attention_heads, config.kv_heads, config.kv_heads))
        )
        has_bias = config.attention_bias and not is_qwen2
        self.o_proj = weights.linear(f"{name}.o_proj", config.num_attention_heads * size, width, bias=has_bias)
        self.q_norm, self.k_norm = (
            weights.rms_norm(f"{name}.{part}_norm", size, config.rms_norm_eps) if config.model_type == "qwen3" else None
            for part in "qk"
        )
        self.head_width, self.window, self.dropout = size, config.window_of(depth), config.attention_dropout

    def __call__(self, x: Array, turn: Turn, past: Past, key: Array | None = None) -> tuple[Array, Any]:
        q, k, v = (self._split(project(x)) for project in (self.q_proj, self.k_proj, self.v_proj))
        if self.q_norm is not None and self.k_norm is not None:
            q, k = self.q_norm(q), self.k_norm(k)
        y, cache = past.attend(turn(q), turn(k), v, window=self.window, dropout=self.dropout, key=key)
        return self.o_proj(y), cache

    def _split(self, x: Array) -> Array:
        return x.reshape(*x.shape[:2], x.shape[2] // self.head_width, self.head_width)


class FeedForward(nn.Module):
    gate_proj: nn.Linear
    up_proj: nn.Linear
    down_proj: nn.Linear
    activation: Activation

    def __init__(self, config: LlamaConfig, weights: Weights, name: str) -> None:
        width, inner = config.hidden_size, config.intermediate_size
        self.gate_proj = weights.linear(f"{name}.gate_proj", width, inner, bias=config.mlp_bias)
        self.up_proj = weights.linear(f"{name}.up_proj", width, inner, bias=config.mlp_bias)
        self.down_proj = weights.linear(f"{name}.down_proj", inner, width, bias=config.mlp_bias)
        self.activation = config.hidden_act

    def __call__(self, x: Array) -> Array:
        return self.down_proj(activate(self.activation, self.gate_proj(x)) * self.up_proj(x))


class Block(nn.Module):
    input_layernorm: nn.RMSNorm
    self_attn: Attention
    post_attention_layernorm: nn.RMSNorm
    mlp: FeedForward

    def __init__(self, config: LlamaConfig, weights: Weights, name: str, depth: int) -> None:
        width, eps = config.hidden_size, config.rms_norm_eps
        self.input_layernorm = weights.rms_norm(f"{name}.input_layernorm", width, eps)
        self.self_attn = Attention(config, weights, f"{name}.self_attn", depth)
        self.post_attention_layernorm = weights.rms_norm(f"{name}.post_attention_layernorm", width, eps)
        self.mlp = FeedForward(config, weights, f"{name}.mlp")

    def __call__(self, x: Array, turn: Turn, past: Past, key: Array | None = None) -> tuple[Array, Any]:
        y, cache = self.self_attn(self.input_layernorm(x), turn, past, key)
        x = x + y
        return x + self.mlp(self.post_attention_layernorm(x)), cache


class Trunk(nn.Module):
    embed_tokens: nn.Embedding
    layers: tuple[Block, ...]
    norm: nn.RMSNorm
    rotary_emb: Rope

    def __init__(self, config: LlamaConfig, weights: Weights, prefix: str) -> None:
        width, depths = config.hidden_size, range(config.num_hidden_layers)
        self.embed_tokens = weights.embedding(f"{prefix}embed_tokens", config.vocab_size, width, config.pad_token_id)
        self.layers = tuple(Block(config, weights, f"{prefix}layers.{depth}", depth) for depth in depths)
        self.norm = weights.rms_norm(f"{prefix}norm", width, config.rms_norm_eps)
        self.rotary_emb = Rope(config.rope_parameters, config.head_width)


class Llama(LanguageModel):
    """A Llama, a Mistral, a Qwen2 or a Qwen3, as its config says. `Llama(config, key=key)` has random weights."""

    config: LlamaConfig
    model: Trunk

    def __init__(
        self, config: LlamaConfig, weights: Weights | None = None, *, dtype: Any = np.float32, key: Array | None = None
    ) -> None:
        require_config(config, LlamaConfig)
        weights = given_or_fresh(weights, key, config.initializer_range, dtype)
        prefix = weights.prefix("model.")
        weights.skip("*rotary_emb.inv_freq")  # Older files store what follows from the config.
        self.lm_head = head_of(weights, f"{prefix}embed_tokens", config.hidden_size, config)
        self.config = nn.replace(config, tie_word_embeddings=self.lm_head is None)
        self.model = Trunk(config, weights, prefix)

    @property
    def context_length(self) -> int:
        return self.config.max_position_embeddings

    @property
    def _embedding(self) -> nn.Embedding:
        return self.model.embed_tokens

    @property
    def _cache_shape(self) -> tuple[int, int, int]:
        return len(self.model.layers), self.config.kv_heads, self.config.head_width

    @property
    def _dtype(self) -> np.dtype:
        weight: Array = self.model.norm.weight
        return np.promote_types(weight.dtype, np.float32)

    def _embed(self, tokens: Array, positions: Array, key: Array | None = None) -> tuple[Any, ...]:
        return self.model.embed_tokens(tokens).astype(self._dtype), self.model.rotary_emb(positions, self._dtype)

    @property
    def _blocks(self) -> tuple[Block, ...]:
        return self.model.layers

    def _norm(self, x: Array) -> Array:
        return self.model.norm(x)

    def _without_blocks(self) -> Llama:
        return nn.replace(self, model=nn.replace(self.model, layers=()))

"""The Llama family: rotary positions, grouped queries, RMS normalisation and a gated network in each block."""

from __future__ import annotations

from typing import Any

from fusile import nn
from fusile.models.activations import Activation, activate
from fusile.models.language import LanguageModel, Layout, Past
from fusile.models.llama_config import LlamaConfig
from fusile.models.rope import Rope, Turn
from fusile.models.weights import Weights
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


class Llama(LanguageModel, init=False):
    """A Llama, a Mistral, a Qwen2 or a Qwen3, as its config says. `Llama(config, key=key)` has random weights."""

    _config_type = LlamaConfig
    _layout = Layout(trunk="model", embedding="embed_tokens", blocks="layers", norm="norm")
    config: LlamaConfig
    model: Trunk

    def _build(self, weights: Weights) -> None:
        prefix = weights.prefix("model.")
        weights.skip("*rotary_emb.inv_freq")  # Older files store what follows from the config.
        self._take_head(weights, prefix, self.config.hidden_size)
        self.model = Trunk(self.config, weights, prefix)

    @property
    def context_length(self) -> int:
        rope = self.config.rope_parameters
        # A model is switched to YaRN by adding only that option, which says how far it then reaches.
        reach = (rope.factor or 1) * (rope.original_max_position_embeddings or 1) if rope.rope_type == "yarn" else 0
        return max(self.config.max_position_embeddings, int(min(reach, 2**31)))

    @property
    def _cache_shape(self) -> tuple[int, int, int]:
        return len(self.model.layers), self.config.kv_heads, self.config.head_width

    def _embed(self, tokens: Array, positions: Array, key: Array | None = None) -> tuple[Any, ...]:
        return self.model.embed_tokens(tokens).astype(self._dtype), self.model.rotary_emb(positions, self._dtype)

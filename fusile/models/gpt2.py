"""GPT-2: learned positions, and blocks that normalise before attention and before a two-layer network."""

from __future__ import annotations

import math
from typing import Any

from fusile import nn
from fusile.models.activations import Activation, activate
from fusile.models.configs import Config, Depth, Probability, Size, TokenIds
from fusile.models.language import LanguageModel, Layout, Past
from fusile.models.weights import Weights
from fusile.nn.module import Array
from fusile.nn.sequential import keys_for


class GPT2Config(Config):
    """The options of a GPT-2. The defaults are those of the smallest published one."""

    # The scores are computed in float32 whatever `reorder_and_upcast_attn` says. The summary is another head's.
    # `n_ctx` and `n_vocab` repeat sizes under OpenAI's names.
    _ignored = (
        *("n_ctx", "n_vocab", "reorder_and_upcast_attn", "is_decoder", "predict_special_tokens"),
        *("summary_type", "summary_use_proj", "summary_activation", "summary_proj_to_labels", "summary_first_dropout"),
    )
    _fixed = {"n_special": 0, "is_causal": True}
    _aliases = {
        "hidden_size": "n_embd",
        "max_position_embeddings": "n_positions",
        "num_attention_heads": "n_head",
        "num_hidden_layers": "n_layer",
    }

    vocab_size: Size = 50257
    n_positions: Size = 1024
    n_embd: Size = 768
    n_layer: Depth = 12
    n_head: Size = 12
    n_inner: Size | None = None
    activation_function: Activation = "gelu_new"
    layer_norm_epsilon: Probability = 1e-5
    scale_attn_weights: bool = True
    scale_attn_by_inverse_layer_idx: bool = False
    tie_word_embeddings: bool = True
    embd_pdrop: Probability = 0.1
    attn_pdrop: Probability = 0.1
    resid_pdrop: Probability = 0.1
    initializer_range: Probability = 0.02
    bos_token_id: int | None = 50256
    eos_token_id: TokenIds = 50256
    pad_token_id: int | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        self._require_multiple("n_embd", "n_head")


def _projection_back(config: GPT2Config, weights: Weights, name: str, inputs: int) -> nn.Linear:
    """Fresh ones start smaller in a deeper model, since each adds to the same states."""
    std = config.initializer_range / math.sqrt(2 * config.n_layer)
    return weights.linear(f"{name}.c_proj", inputs, config.n_embd, transposed=True, std=std)


class Attention(nn.Module):
    c_attn: nn.Linear
    c_proj: nn.Linear
    heads: int
    scale: float
    dropout: float

    def __init__(self, config: GPT2Config, weights: Weights, name: str, depth: int) -> None:
        self.c_attn = weights.linear(f"{name}.c_attn", config.n_embd, 3 * config.n_embd, transposed=True)
        self.c_proj = _projection_back(config, weights, name, config.n_embd)
        self.heads, self.dropout = config.n_head, config.attn_pdrop
        scale = math.sqrt(config.n_head / config.n_embd) if config.scale_attn_weights else 1.0
        self.scale = scale / (depth + 1) if config.scale_attn_by_inverse_layer_idx else scale

    def __call__(self, x: Array, past: Past, key: Array | None = None) -> tuple[Array, Any]:
        qkv = self.c_attn(x).reshape(*x.shape[:2], 3, self.heads, x.shape[2] // self.heads)
        q, k, v = (qkv[:, :, part] for part in range(3))
        y, cache = past.attend(q, k, v, scale=self.scale, dropout=self.dropout, key=key)
        return self.c_proj(y), cache


class FeedForward(nn.Module):
    c_fc: nn.Linear
    c_proj: nn.Linear
    activation: Activation

    def __init__(self, config: GPT2Config, weights: Weights, name: str) -> None:
        inner = config.n_inner or 4 * config.n_embd
        self.c_fc = weights.linear(f"{name}.c_fc", config.n_embd, inner, transposed=True)
        self.c_proj = _projection_back(config, weights, name, inner)
        self.activation = config.activation_function

    def __call__(self, x: Array) -> Array:
        return self.c_proj(activate(self.activation, self.c_fc(x)))


class Block(nn.Module):
    ln_1: nn.LayerNorm
    attn: Attention
    ln_2: nn.LayerNorm
    mlp: FeedForward
    dropout: float

    def __init__(self, config: GPT2Config, weights: Weights, name: str, depth: int) -> None:
        self.ln_1 = weights.layer_norm(f"{name}.ln_1", config.n_embd, config.layer_norm_epsilon)
        self.attn = Attention(config, weights, f"{name}.attn", depth)
        self.ln_2 = weights.layer_norm(f"{name}.ln_2", config.n_embd, config.layer_norm_epsilon)
        self.mlp = FeedForward(config, weights, f"{name}.mlp")
        self.dropout = config.resid_pdrop

    def __call__(self, x: Array, past: Past, key: Array | None = None) -> tuple[Array, Any]:
        first, second, third = keys_for(key, 3)
        y, cache = self.attn(self.ln_1(x), past, first)
        x = x + nn.dropout(y, self.dropout, second)
        return x + nn.dropout(self.mlp(self.ln_2(x)), self.dropout, third), cache


class Trunk(nn.Module):
    wte: nn.Embedding
    wpe: nn.Embedding
    h: tuple[Block, ...]
    ln_f: nn.LayerNorm

    def __init__(self, config: GPT2Config, weights: Weights, prefix: str) -> None:
        self.wte = weights.embedding(f"{prefix}wte", config.vocab_size, config.n_embd)
        self.wpe = weights.embedding(f"{prefix}wpe", config.n_positions, config.n_embd)
        self.h = tuple(Block(config, weights, f"{prefix}h.{depth}", depth) for depth in range(config.n_layer))
        self.ln_f = weights.layer_norm(f"{prefix}ln_f", config.n_embd, config.layer_norm_epsilon)


class GPT2(LanguageModel, init=False):
    """`GPT2(config, key=key)` has random weights.

    Its files store a block's matrices as (inputs, outputs). Here each is a `Linear`, whose weight is the transpose.
    """

    _config_type = GPT2Config
    _layout = Layout(trunk="transformer", embedding="wte", blocks="h", norm="ln_f")
    config: GPT2Config
    transformer: Trunk

    def _build(self, weights: Weights) -> None:
        prefix = weights.prefix("transformer.")
        weights.skip(f"{prefix}h.*.attn.bias", f"{prefix}h.*.attn.masked_bias")  # The causal mask, in older files.
        self._take_head(weights, prefix, self.config.n_embd)
        self.transformer = Trunk(self.config, weights, prefix)

    def _stored(self, arrays: dict[str, Array]) -> dict[str, Array]:
        return {path: array.T if ".c_" in path else array for path, array in arrays.items()}

    @property
    def context_length(self) -> int:
        return self.config.n_positions

    @property
    def _cache_shape(self) -> tuple[int, int, int]:
        return len(self.transformer.h), self.config.n_head, self.config.n_embd // self.config.n_head

    def _embed(self, tokens: Array, positions: Array, key: Array | None = None) -> tuple[Any, ...]:
        x = self.transformer.wte(tokens).astype(self._dtype) + self.transformer.wpe(positions).astype(self._dtype)
        return (nn.dropout(x, self.config.embd_pdrop, key),)

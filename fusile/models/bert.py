"""BERT: every token attends to every other, and a block normalises after each of its two sums."""

from __future__ import annotations

import re
from typing import Any

import numpy as np

from fusile import nn
from fusile.models.activations import Activation, activate
from fusile.models.architecture import Architecture
from fusile.models.configs import Depth, Probability, Size
from fusile.models.inputs import flags, integers, like, require_room, unpacked
from fusile.models.labels import Labelled
from fusile.models.weights import FreshWeights, Weights
from fusile.nn.errors import bad_value
from fusile.nn.module import Array
from fusile.nn.options import choice
from fusile.nn.sequential import keys_for

_TENSORFLOW_NAMES = {"gamma": "weight", "beta": "bias"}
_LEAST_NORM = 1e-12


class BertConfig(Labelled):
    """The options of a BERT. The defaults are those of BERT-base."""

    # Google's first files describe a pooler that was never built. The third line is for sentence-transformers.
    # The last is left by TinyBERT's and ELECTRA's trainers, and a tensor's shape would show if it mattered.
    _ignored = (
        *("directionality", "pooler_type", "pooler_fc_size", "pooler_num_fc_layers"),
        *("pooler_num_attention_heads", "pooler_size_per_head"),
        *("sbert_ce_default_activation_function", "sentence_transformers"),
        *("cell", "structure", "pre_trained", "emb_size", "embedding_size"),
    )
    _fixed = {"position_embedding_type": "absolute"}

    vocab_size: Size = 30522
    hidden_size: Size = 768
    num_hidden_layers: Depth = 12
    num_attention_heads: Size = 12
    intermediate_size: Size = 3072
    hidden_act: Activation = "gelu"
    max_position_embeddings: Size = 512
    type_vocab_size: Size = 2
    layer_norm_eps: Probability = 1e-12
    is_decoder: bool = False
    tie_word_embeddings: bool = True
    hidden_dropout_prob: Probability = 0.1
    attention_probs_dropout_prob: Probability = 0.1
    classifier_dropout: Probability | None = None
    initializer_range: Probability = 0.02
    pad_token_id: int | None = 0

    def __post_init__(self) -> None:
        super().__post_init__()
        self._require_multiple("hidden_size", "num_attention_heads")


class Embeddings(nn.Module):
    word_embeddings: nn.Embedding
    position_embeddings: nn.Embedding
    token_type_embeddings: nn.Embedding
    LayerNorm: nn.LayerNorm
    dropout: float

    def __init__(self, config: BertConfig, weights: Weights, name: str) -> None:
        def table(kind: str, rows: int, padding_idx: int | None = None) -> nn.Embedding:
            return weights.embedding(f"{name}.{kind}_embeddings", rows, config.hidden_size, padding_idx)

        weights.skip(f"{name}.position_ids", f"{name}.token_type_ids")
        self.word_embeddings = table("word", config.vocab_size, config.pad_token_id)
        self.position_embeddings = table("position", config.max_position_embeddings)
        self.token_type_embeddings = table("token_type", config.type_vocab_size)
        self.LayerNorm = weights.layer_norm(f"{name}.LayerNorm", config.hidden_size, config.layer_norm_eps)
        self.dropout = config.hidden_dropout_prob

    def __call__(self, tokens: Array, types: Array, key: Array | None = None) -> Array:
        gain: Array = self.LayerNorm.weight
        dtype = np.promote_types(gain.dtype, np.float32)
        x = self.word_embeddings(tokens).astype(dtype) + self.token_type_embeddings(types).astype(dtype)
        x = x + self.position_embeddings(np.arange(tokens.shape[1])).astype(dtype)
        return nn.dropout(self.LayerNorm(x), self.dropout, key)


class Attention(nn.Module):
    query: nn.Linear
    key: nn.Linear
    value: nn.Linear
    heads: int
    is_causal: bool
    dropout: float

    def __init__(self, config: BertConfig, weights: Weights, name: str) -> None:
        self.query, self.key, self.value = (
            weights.linear(f"{name}.{part}", config.hidden_size, config.hidden_size)
            for part in ("query", "key", "value")
        )
        self.heads, self.is_causal = config.num_attention_heads, config.is_decoder
        self.dropout = config.attention_probs_dropout_prob

    def __call__(self, x: Array, mask: Array | None, key: Array | None = None) -> Array:
        split = *x.shape[:2], self.heads, x.shape[2] // self.heads
        q, k, v = (layer(x).reshape(split).swapaxes(1, 2) for layer in (self.query, self.key, self.value))
        y = nn.attention(q, k, v, mask=mask, causal=self.is_causal, dropout=self.dropout, key=key)
        return y.swapaxes(1, 2).reshape(x.shape)


class Output(nn.Module):
    """LayerNorm(states + dense(x))."""

    dense: nn.Linear
    LayerNorm: nn.LayerNorm
    dropout: float

    def __init__(self, config: BertConfig, weights: Weights, name: str, inputs: int) -> None:
        self.dense = weights.linear(f"{name}.dense", inputs, config.hidden_size)
        self.LayerNorm = weights.layer_norm(f"{name}.LayerNorm", config.hidden_size, config.layer_norm_eps)
        self.dropout = config.hidden_dropout_prob

    def __call__(self, x: Array, states: Array, key: Array | None = None) -> Array:
        return self.LayerNorm(states + nn.dropout(self.dense(x), self.dropout, key))


class Dense(nn.Module):
    dense: nn.Linear
    activation: Activation

    def __call__(self, x: Array) -> Array:
        return activate(self.activation, self.dense(x))


class Block(nn.Module):
    attention: dict[str, Any]
    intermediate: Dense
    output: Output

    def __init__(self, config: BertConfig, weights: Weights, name: str) -> None:
        width, inner = config.hidden_size, config.intermediate_size
        self.attention = {
            "self": Attention(config, weights, f"{name}.attention.self"),
            "output": Output(config, weights, f"{name}.attention.output", width),
        }
        self.intermediate = Dense(weights.linear(f"{name}.intermediate.dense", width, inner), config.hidden_act)
        self.output = Output(config, weights, f"{name}.output", inner)

    def __call__(self, x: Array, mask: Array | None, key: Array | None = None) -> Array:
        first, second, third = keys_for(key, 3)
        x = self.attention["output"](self.attention["self"](x, mask, first), x, second)
        return self.output(self.intermediate(x), x, third)


def has_pooler(weights: Weights) -> bool:
    return isinstance(weights, FreshWeights) or f"{weights.prefix('bert.')}pooler.dense.weight" in weights


class Encoder(Architecture, init=False):
    """BERT, with a head or without."""

    _config_type = BertConfig
    config: BertConfig

    @property
    def context_length(self) -> int:
        """The most tokens that a sequence may have."""
        return self.config.max_position_embeddings

    def __call__(
        self,
        tokens: Array,
        attention_mask: Array | None = None,
        token_type_ids: Array | None = None,
        key: Array | None = None,
    ) -> Any:
        """`attention_mask` is 0 at padding, and `token_type_ids` is 0 unless given. A key turns dropout on.

        `tokens` may also be a dict of all three, with the tokens as "input_ids", which is how `fs.nn.fit` passes them.
        """
        return self._outputs(*_inputs(tokens, attention_mask, token_type_ids), key)

    def _outputs(self, tokens: Array, mask: Array | None, types: Array | None, key: Array | None) -> Any:
        raise NotImplementedError

    def _build(self, weights: Weights) -> None:
        """Gives the tensors today's names, and drops the head that tells whether one sentence follows another."""
        for name in list(weights.tensors):
            if old := re.fullmatch(r"(.*LayerNorm\.)(gamma|beta)", name):
                weights.tie(old[1] + _TENSORFLOW_NAMES[old[2]], name)
        weights.skip("cls.seq_relationship.*")


class Bert(Encoder, init=False):
    """Maps tokens of shape (batch, T) to states of shape (batch, T, width). `Bert(config, key=key)` is random."""

    embeddings: Embeddings
    encoder: dict[str, tuple[Block, ...]]
    pooler: Dense | None

    def _build(self, weights: Weights) -> None:
        super()._build(weights)
        weights.skip("cls.predictions.*")
        config, prefix = self.config, weights.prefix("bert.")
        width, depths = config.hidden_size, range(config.num_hidden_layers)
        self.embeddings = Embeddings(config, weights, f"{prefix}embeddings")
        self.encoder = {"layer": tuple(Block(config, weights, f"{prefix}encoder.layer.{depth}") for depth in depths)}
        self.pooler = None
        if has_pooler(weights):
            self.pooler = Dense(weights.linear(f"{prefix}pooler.dense", width, width), "tanh")

    def _outputs(self, tokens: Array, mask: Array | None, types: Array | None, key: Array | None) -> Array:
        require_room(np.asarray(tokens.shape[1]), self.context_length)
        first, *keys = keys_for(key, 1 + len(self.encoder["layer"]))
        x = self.embeddings(tokens, np.zeros((1, 1), np.int64) if types is None else types, first)
        for block, own in zip(self.encoder["layer"], keys):
            x = block(x, None if mask is None else mask[:, None, None, :], own)
        return x

    def pool(self, states: Array) -> Array:
        """tanh(dense(states[:, 0])), which is what transformers calls `pooler_output`."""
        if self.pooler is None:
            raise bad_value("This model was saved without a pooler.", "use states[:, 0], or model.embed.")
        return self.pooler(states[:, 0])

    def embed(
        self,
        tokens: Array,
        attention_mask: Array | None = None,
        token_type_ids: Array | None = None,
        *,
        pooling: str = "mean",
        normalize: bool = True,
        key: Array | None = None,
    ) -> Array:
        """A vector for each text: the "mean" or "max" of its states without the padding, or the first, for "cls".

        If `normalize`, each has length 1, so that the product of two is their cosine.
        """
        pooling = choice("pooling", pooling, "mean", "max", "cls")
        tokens, mask, types = _inputs(tokens, attention_mask, token_type_ids)
        states, is_token = self(tokens, mask, types, key), np.ones(tokens.shape, bool) if mask is None else mask
        count = is_token.sum(axis=1, keepdims=True).astype(states.dtype)
        if pooling == "mean":
            vectors = np.where(is_token[..., None], states, 0).sum(axis=1) / np.maximum(count, 1)
        elif pooling == "max":
            vectors = np.where(count > 0, np.where(is_token[..., None], states, -np.inf).max(axis=1), 0)
        else:
            vectors = states[:, 0]
        if not normalize:
            return vectors
        return vectors / np.sqrt(np.maximum(np.square(vectors).sum(axis=1, keepdims=True), _LEAST_NORM**2))


def _inputs(tokens: Any, mask: Array | None, types: Array | None) -> tuple[Array, Array | None, Array | None]:
    tokens, mask, types = unpacked(tokens, attention_mask=mask, token_type_ids=types)
    tokens = integers("tokens", tokens)
    mask = None if mask is None else like(tokens, "attention_mask", flags(mask))
    return tokens, mask, None if types is None else like(tokens, "token_type_ids", integers("token_type_ids", types))

"""BERT with a head. Each takes what `Bert` does, gives logits, and holds the plain model as `bert`."""

from __future__ import annotations

from typing import Any

from fusile import nn
from fusile.models.activations import Activation, activate
from fusile.models.bert import Bert, BertConfig, Encoder, has_pooler
from fusile.models.weights import Weights, tied_head
from fusile.nn.errors import bad_value
from fusile.nn.module import Array
from fusile.nn.sequential import keys_for


class _Headed(Encoder, init=False):
    bert: Bert

    def _build(self, weights: Weights) -> None:
        super()._build(weights)
        self._take_head(weights)
        self.bert = Bert(self.config, weights)

    def _outputs(self, tokens: Array, mask: Array | None, types: Array | None, key: Array | None) -> Any:
        first, second = keys_for(key, 2)
        return self._head(self.bert(tokens, mask, types, first), second)

    def _take_head(self, weights: Weights) -> None:
        raise NotImplementedError

    def _head(self, states: Array, key: Array | None) -> Any:
        raise NotImplementedError


class _Classifier(_Headed, init=False):
    classifier: nn.Linear

    def _take_head(self, weights: Weights) -> None:
        self.classifier = weights.linear("classifier", self.config.hidden_size, self.config.num_labels)

    def _head(self, states: Array, key: Array | None) -> Any:
        share = self.config.classifier_dropout
        return self.classifier(nn.dropout(states, self.config.hidden_dropout_prob if share is None else share, key))


class BertForTokenClassification(_Classifier, init=False):
    """Its logits have the shape (batch, T, num_labels)."""


class BertForSequenceClassification(_Classifier, init=False):
    """Its logits have the shape (batch, num_labels)."""

    def _take_head(self, weights: Weights) -> None:
        super()._take_head(weights)
        if not has_pooler(weights):
            raise bad_value(f"{weights.origin} lacks the tensor `bert.pooler.dense.weight`, which its head reads.")

    def _head(self, states: Array, key: Array | None) -> Any:
        return super()._head(self.bert.pool(states), key)


class BertForQuestionAnswering(_Headed, init=False):
    """Gives the logits of where the answer starts, and of where it ends, each of shape (batch, T)."""

    qa_outputs: nn.Linear

    def _take_head(self, weights: Weights) -> None:
        self.qa_outputs = weights.linear("qa_outputs", self.config.hidden_size, 2)

    def _head(self, states: Array, key: Array | None) -> Any:
        logits = self.qa_outputs(states)
        return logits[..., 0], logits[..., 1]


class Predictions(nn.Module):
    transform: dict[str, Any]
    activation: Activation
    decoder: nn.Linear | None
    """None where it is tied to the embedding."""
    bias: Array | None
    """That of a tied decoder."""

    def __init__(self, config: BertConfig, weights: Weights, name: str) -> None:
        width, words = config.hidden_size, f"{weights.prefix('bert.')}embeddings.word_embeddings.weight"
        self.transform = {
            "dense": weights.linear(f"{name}.transform.dense", width, width),
            "LayerNorm": weights.layer_norm(f"{name}.transform.LayerNorm", width, config.layer_norm_eps),
        }
        self.activation = config.hidden_act
        # A file may hold the bias under two names. Where they differ, the decoder's is the one that was trained.
        if not weights.tie(f"{name}.decoder.bias", f"{name}.bias"):
            weights.skip(f"{name}.bias")
        if config.tie_word_embeddings and weights.tie(words, f"{name}.decoder.weight"):
            self.decoder, self.bias = None, weights.take(f"{name}.decoder.bias", (config.vocab_size,), fill=0)
        else:
            self.decoder, self.bias = weights.linear(f"{name}.decoder", width, config.vocab_size), None

    def __call__(self, states: Array, words: nn.Embedding) -> Array:
        x = self.transform["LayerNorm"](activate(self.activation, self.transform["dense"](states)))
        decoder = tied_head(words, self.bias) if self.decoder is None else self.decoder
        return decoder(x)


class BertForMaskedLM(_Headed, init=False):
    """Its logits, for the token that belongs at each position, have the shape (batch, T, vocabulary)."""

    cls: dict[str, Predictions]

    def _take_head(self, weights: Weights) -> None:
        self.cls = {"predictions": Predictions(self.config, weights, "cls.predictions")}

    def _stored(self, arrays: dict[str, Array]) -> dict[str, Array]:
        """transformers wants an untied decoder's bias under both names."""
        return {"cls.predictions.bias": arrays.get("cls.predictions.decoder.bias"), **arrays}

    def _head(self, states: Array, key: Array | None) -> Any:
        return self.cls["predictions"](states, self.bert.embeddings.word_embeddings)


HEADS = {
    "BertForMaskedLM": BertForMaskedLM,
    "BertForPreTraining": BertForMaskedLM,
    "BertForQuestionAnswering": BertForQuestionAnswering,
    "BertForSequenceClassification": BertForSequenceClassification,
    "BertForTokenClassification": BertForTokenClassification,
}
"""By their names in a config's `architectures`."""

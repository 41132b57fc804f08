"""The language model in a GGUF file: its metadata becomes a config, and its tensors the weights."""

from __future__ import annotations

from typing import Any

import numpy as np

from fusile import nn
from fusile.models.gguf.files import GGUFFile
from fusile.models.gguf.metadata import Metadata
from fusile.models.gguf.weights import DIVISORS, GGUFWeights
from fusile.models.gpt2 import GPT2, GPT2Config
from fusile.models.llama import Llama
from fusile.models.llama_config import LlamaConfig
from fusile.nn.errors import bad_value

_ARCHITECTURES = ("gpt2", "llama", "qwen2", "qwen3")
_NEUTRAL = {
    "attention.causal": True,
    "attention.clamp_kqv": 0,
    "attention.max_alibi_bias": 0,
    "expert_count": 0,
    "expert_used_count": 0,
    "pooling_type": 0,
    "rope.scaling.attn_factor": 1,
    "use_parallel_residual": False,
}
"""Options that are not built, and the values at which they change nothing."""


def model_of(file: GGUFFile, dtype: Any) -> GPT2 | Llama:
    general = Metadata(file, "general.")
    general.require("type", "model")
    architecture = general.choice("architecture", _ARCHITECTURES)
    metadata, weights = Metadata(file, f"{architecture}."), GGUFWeights(file, architecture, dtype)
    options = _common_options(file, metadata)
    if architecture == "gpt2":
        model: GPT2 | Llama = _gpt2(options, metadata, weights)
    else:
        model = _llama(options | {"model_type": architecture}, metadata, weights)
    weights.finish()
    return model


def _common_options(file: GGUFFile, metadata: Metadata) -> dict[str, Any]:
    for key, value in _NEUTRAL.items():
        metadata.require(key, value)
    metadata.ignore("tensor_data_layout")
    context, vocabulary = metadata.count("context_length"), Metadata(file, "tokenizer.ggml.")
    if 0 < metadata.count("attention.sliding_window", 0, least=0) < context:
        raise metadata.error("attention.sliding_window", "the file does not say which layers have that window")
    if (table := file.tensors.get("token_embd.weight")) is None:
        raise bad_value(f"{file.path} lacks the tensor `token_embd.weight`.", "convert the model again.")
    ends = [vocabulary.count(f"{name}_token_id", None, least=0) for name in ("eos", "eot", "eom")]
    ends = [token for token in dict.fromkeys(ends) if token is not None]
    return {
        "vocab_size": metadata.count("vocab_size", table.shape[0] if table.shape else 1),
        "max_position_embeddings": context,
        "hidden_size": metadata.count("embedding_length"),
        "num_hidden_layers": metadata.count("block_count"),
        "num_attention_heads": metadata.count("attention.head_count"),
        "tie_word_embeddings": "output.weight" not in file.tensors,
        "bos_token_id": vocabulary.count("bos_token_id", None, least=0),
        "eos_token_id": ends[0] if len(ends) == 1 else ends or None,
    }


def _gpt2(options: dict[str, Any], metadata: Metadata, weights: GGUFWeights) -> GPT2:
    heads = options["num_attention_heads"]
    metadata.require("attention.head_count_kv", heads)
    for key in ("attention.key_length", "attention.value_length"):
        metadata.require(key, options["hidden_size"] // heads)
    options["n_inner"] = metadata.count("feed_forward_length", None)
    options["layer_norm_epsilon"] = metadata.number("attention.layer_norm_epsilon")
    metadata.ignore("attention.layer_norm_rms_epsilon", "rope.dimension_count", "rope.freq_base")  # It has neither.
    metadata.refuse_the_rest()
    return GPT2(GPT2Config.from_dict(options, weights.origin), weights)


def _llama(options: dict[str, Any], metadata: Metadata, weights: GGUFWeights) -> Llama:
    heads = options["num_attention_heads"]
    width = metadata.count("attention.key_length", options["hidden_size"] // heads)
    for key in ("attention.value_length", "rope.dimension_count"):
        metadata.require(key, width)
    options |= {
        "head_dim": width,
        "num_key_value_heads": metadata.count("attention.head_count_kv", heads),
        "intermediate_size": metadata.count("feed_forward_length"),
        "rms_norm_eps": metadata.number("attention.layer_norm_rms_epsilon"),
        "rope_parameters": _rope(metadata, options["max_position_embeddings"]),
        "attention_bias": "blk.0.attn_q.bias" in weights and options["model_type"] != "qwen2",
        "mlp_bias": "blk.0.ffn_up.bias" in weights,
    }
    metadata.ignore("attention.layer_norm_epsilon")  # It has no such layer.
    metadata.refuse_the_rest()
    config = LlamaConfig.from_dict(options, weights.origin)

    # llama.cpp puts each rotary pair of a Llama's query and key rows side by side. With transformers' order restored,
    # adapters and saved weights mean the same in both.
    weights.paired_width = width if config.model_type == "llama" else None
    model = Llama(config, weights)
    if DIVISORS not in weights:
        return model
    rope, divisors = model.model.rotary_emb, weights.take(DIVISORS, (width // 2,))
    if not (divisors > 0).all():
        raise bad_value(f"`{DIVISORS}` in {weights.origin} must hold positive numbers.")
    rope = nn.replace(rope, frequencies=tuple((np.array(rope.frequencies) / divisors).tolist()))
    return nn.replace(model, model=nn.replace(model.model, rotary_emb=rope))


def _rope(metadata: Metadata, context: int) -> dict[str, Any]:
    kind = metadata.choice("rope.scaling.type", ("none", "linear", "yarn"), "linear")
    factor = metadata.number("rope.scaling.factor", metadata.number("rope.scale_linear", 0)) or 1
    original = metadata.count("rope.scaling.original_context_length", context)
    metadata.ignore("rope.scaling.finetuned")
    rope: dict[str, Any] = {"rope_theta": metadata.number("rope.freq_base", 10000.0)}
    if kind == "yarn":
        rope |= {name: metadata.number(f"rope.scaling.yarn_{name}", None) for name in ("beta_fast", "beta_slow")}
        rope["original_max_position_embeddings"] = original
    return rope if kind == "none" or factor == 1 else rope | {"rope_type": kind, "factor": factor}

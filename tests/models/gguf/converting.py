"""Tiny models of transformers, laid out as llama.cpp's converter lays them out."""

import re

import gguf
import numpy as np

from tests.models import tiny
from tests.models.gguf.writing import decoded, encoded, write


def converted(folder, architecture, types=None, **options):
    """transformers' model, whose matrices are rounded to `types`, with the metadata and tensors of its GGUF file."""
    reference = tiny.saved(folder / "original", architecture, **options)
    config, tensors = reference.config, {}
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH[architecture.upper()], config.num_hidden_layers)
    for path, parameter in reference.named_parameters():
        name, values = names.get_name(path, (".weight", ".bias")), parameter.detach().numpy()
        if architecture == "gpt2" and name.startswith("blk"):
            values = values.T
        rows = np.arange(len(values))
        if architecture == "llama" and re.search("attn_[qk]", name):
            rows = rows.reshape(-1, 2, config.head_dim // 2).swapaxes(1, 2).ravel()
        kinds = [kind for pattern, kind in (types or {}).items() if re.search(pattern, name) and values.ndim == 2]
        kind = kinds[0] if kinds else "F32"
        tensors[name] = encoded(np.ascontiguousarray(values[rows]), kind), kind
        values[rows] = decoded(*tensors[name])
    metadata = {
        "context_length": config.max_position_embeddings,
        "embedding_length": config.hidden_size,
        "block_count": config.num_hidden_layers,
        "attention.head_count": config.num_attention_heads,
    }
    if architecture == "gpt2":
        metadata["attention.layer_norm_epsilon"] = config.layer_norm_epsilon
    else:
        metadata |= {
            "feed_forward_length": config.intermediate_size,
            "attention.head_count_kv": config.num_key_value_heads,
            "attention.key_length": getattr(config, "head_dim", None),
            "attention.layer_norm_rms_epsilon": config.rms_norm_eps,
            "rope.freq_base": config.rope_parameters["rope_theta"],
        }
    return reference, metadata, tensors


def written(folder, architecture, metadata, tensors, **others):
    metadata = {f"{architecture}.{key}": value for key, value in metadata.items()}
    return write(folder / "model.gguf", architecture, metadata | others, tensors)

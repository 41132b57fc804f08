"""GPT-2 and the Llama family give transformers' logits."""

import numpy as np
import pytest
import torch

import fusile as fs
from fusile.models import from_pretrained
from tests.models import tiny

LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
YARN = {"rope_type": "yarn", "factor": 3.0, "original_max_position_embeddings": 16, "rope_theta": 50.0}
OPTIONS = [
    *((kind, {}) for kind in tiny.SIZES),
    ("gpt2", {"n_inner": 24, "tie_word_embeddings": False, "layer_norm_epsilon": 0.01}),
    ("gpt2", {"scale_attn_by_inverse_layer_idx": True, "reorder_and_upcast_attn": True}),
    ("gpt2", {"scale_attn_weights": False, "activation_function": "relu"}),
    ("gpt2", {"dtype": torch.float16, "max_shard_size": "20KB"}),
    ("llama", {"dtype": torch.bfloat16, "tie_word_embeddings": True}),
    ("llama", {"head_dim": 6, "num_key_value_heads": 1, "attention_bias": True, "mlp_bias": True}),
    ("llama", {"num_key_value_heads": 4, "hidden_act": "gelu", "rms_norm_eps": 0.01}),
    ("llama", {"rope_parameters": {"rope_type": "linear", "factor": 2.5, "rope_theta": 500.0}}),
    ("llama", {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0}}),
    ("llama", {"rope_parameters": {**LLAMA3, "original_max_position_embeddings": 32, "rope_theta": 30.0}}),
    ("llama", {"rope_parameters": YARN}),
    ("llama", {"rope_parameters": {**YARN, "beta_fast": 2.0, "beta_slow": 0.5, "truncate": False}}),
    ("llama", {"rope_parameters": {**YARN, "mscale": 2.0, "mscale_all_dim": 0.5}}),
    ("qwen2", {"rope_parameters": {**YARN, "attention_factor": 1.5}}),
    ("mistral", {"sliding_window": None}),
    ("qwen2", {"use_sliding_window": True, "sliding_window": 3, "max_window_layers": 1}),
    ("qwen3", {"attention_bias": True, "tie_word_embeddings": True}),
]


@pytest.mark.parametrize(("kind", "options"), OPTIONS, ids=str)
def test_each_option_gives_transformers_logits(kind, options, tmp_path):
    reference, tokens = tiny.saved(tmp_path, kind, **options), tiny.tokens(2, tiny.CONTEXT)
    tiny.assert_close(from_pretrained(tmp_path)(tokens), tiny.logits(reference, tokens))


@pytest.mark.parametrize(("kind", "dtype"), [("gpt2", torch.float32), ("mistral", torch.bfloat16)])
def test_one_program_decodes_any_number_of_tokens(kind, dtype, tmp_path):
    reference, tokens = tiny.saved(tmp_path, kind, dtype=dtype), tiny.tokens()
    model = from_pretrained(tmp_path)
    cache, found = model.new_cache(16, 2), []
    decode = fs.jit(model.decode, donate="cache").compile(fs.Spec((2, "T"), "int64"), cache)
    for part in np.split(tokens, [6, 7, 8], axis=1):
        logits, cache = decode(part.copy(), cache)
        found.append(logits)
    tiny.assert_close(np.concatenate(found, axis=1), tiny.logits(reference, tokens))
    assert cache.length == 11

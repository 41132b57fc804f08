"""Tiny random models that transformers builds and saves, and its answers for them."""

import json
from pathlib import Path

import numpy as np
import torch
import transformers

VOCABULARY, CONTEXT = 67, 48

_LLAMA = {
    "vocab_size": VOCABULARY,
    "hidden_size": 32,
    "intermediate_size": 40,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": CONTEXT,
}
SIZES = {
    "gpt2": {
        "vocab_size": VOCABULARY,
        "n_embd": 32,
        "n_layer": 2,
        "n_head": 4,
        "n_positions": CONTEXT,
        "bos_token_id": 1,
        "eos_token_id": 2,
    },
    "llama": _LLAMA,
    "mistral": {**_LLAMA, "sliding_window": 5},
    "qwen2": _LLAMA,
    "qwen3": {**_LLAMA, "head_dim": 16},
}


def randomised(model, seed=0):
    """With every parameter moved, since biases of 0 and gains of 1 would hide a mistake."""
    generator = torch.Generator().manual_seed(seed)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter += 0.2 * torch.randn(parameter.shape, generator=generator)
    return model.eval()


def saved(folder, model_type, *, dtype=torch.float32, max_shard_size="1GB", **options):
    """Write a language model into `folder`, and return transformers' own, with the stored values as float32."""
    transformers.logging.disable_progress_bar()
    config = transformers.AutoConfig.for_model(model_type, **{**SIZES[model_type], **options})
    torch.manual_seed(0)
    model = randomised(transformers.AutoModelForCausalLM.from_config(config))
    for parameter in model.parameters():  # `model.to` would round the rotary frequencies too.
        parameter.data = parameter.data.to(dtype)
    model.save_pretrained(folder, max_shard_size=max_shard_size)
    return model.float()


def tokens(batch=2, length=11, seed=0):
    return np.random.default_rng(seed).integers(0, VOCABULARY, (batch, length))


def logits(reference, tokens, **arrays):
    with torch.no_grad():
        return reference(torch.tensor(tokens), **{name: torch.tensor(x) for name, x in arrays.items()}).logits.numpy()


def assert_close(found, expected, tolerance=2e-5):
    """Within `tolerance` of the greatest value: a logit near 0 is a sum of terms of that size."""
    assert (found.shape, found.dtype) == (expected.shape, expected.dtype)
    np.testing.assert_allclose(found, expected, rtol=0, atol=tolerance * np.abs(expected).max())


def edit_config(folder, *removed, **options):
    path = Path(folder, "config.json")
    kept = {name: value for name, value in json.loads(path.read_text()).items() if name not in removed}
    path.write_text(json.dumps(kept | options))

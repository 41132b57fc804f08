"""A saved folder is the same model to us and to transformers."""

import numpy as np
import pytest
import torch
import transformers

import fusile as fs
from fusile import nn
from fusile.models import from_pretrained, save_pretrained
from tests.models import tiny

YARN = {"rope_type": "yarn", "factor": 3.0, "original_max_position_embeddings": 16, "rope_theta": 50.0}


def reloaded(folder, kind=transformers.AutoModelForCausalLM):
    reference, report = kind.from_pretrained(folder, dtype=torch.float32, output_loading_info=True)
    assert not any(report.values())
    return reference


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("gpt2", {"scale_attn_by_inverse_layer_idx": True}),
        ("llama", {"dtype": torch.bfloat16, "rope_parameters": {**YARN, "truncate": False}, "mlp_bias": True}),
        ("mistral", {"sliding_window": None, "max_shard_size": "30KB"}),
        ("qwen2", {"use_sliding_window": True, "sliding_window": 3, "max_window_layers": 1}),
        ("qwen3", {"tie_word_embeddings": True, "rope_parameters": {"rope_type": "default", "rope_theta": 20.0}}),
    ],
)
def test_a_changed_model_replaces_the_one_that_it_came_from(kind, options, tmp_path):
    tiny.saved(tmp_path, kind, **options)
    start, tokens = from_pretrained(tmp_path), tiny.tokens()
    before, model = start(tokens), nn.freeze(fs.tree.map(lambda array: array + array, start), "*.0.*")
    save_pretrained(model, tmp_path)
    tiny.assert_close(from_pretrained(tmp_path)(tokens), model(tokens))
    tiny.assert_close(tiny.logits(reloaded(tmp_path), tokens), model(tokens), 1e-4)
    assert np.array_equal(start(tokens), before)


def test_a_trunk_with_no_head_is_saved_as_one(tmp_path):
    tiny.saved(tmp_path / "whole", "qwen2").model.save_pretrained(tmp_path / "trunk")
    save_pretrained(model := from_pretrained(tmp_path / "trunk"), tmp_path)
    states = model.hidden(tiny.tokens())[0]
    assert np.array_equal(from_pretrained(tmp_path).hidden(tiny.tokens())[0], states)
    tiny.assert_close(
        states, reloaded(tmp_path, transformers.AutoModel)(torch.tensor(tiny.tokens()))[0].detach().numpy()
    )


BERT = {"vocab_size": 67, "hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 8}
RESNET = {"embedding_size": 4, "hidden_sizes": [8, 8], "depths": [1, 1]}


@pytest.mark.parametrize(
    ("head", "options"),
    [
        ("BertModel", BERT),
        ("BertForMaskedLM", BERT),
        ("BertForMaskedLM", {**BERT, "tie_word_embeddings": False}),
        ("BertForTokenClassification", {**BERT, "id2label": {0: "O", 1: "PER", 2: "LOC"}}),
        ("ResNetModel", RESNET),
        ("ResNetForImageClassification", {**RESNET, "num_labels": 3}),
    ],
)
def test_an_encoder_comes_back_as_it_was(head, options, tmp_path):
    kind = getattr(transformers, head)
    start = tiny.randomised(kind(kind.config_class(**options)))
    start.save_pretrained(tmp_path / "start")
    save_pretrained(model := from_pretrained(tmp_path / "start"), tmp_path / "new")
    assert from_pretrained(tmp_path / "new").config == model.config
    again = reloaded(tmp_path / "new", kind)
    assert again.config.id2label == start.config.id2label
    x = torch.tensor(tiny.tokens()) if "Bert" in head else torch.rand(1, 3, 16, 16)
    assert torch.allclose(again(x)[0], start(x)[0], atol=1e-5)


@pytest.fixture
def model(tmp_path):
    tiny.saved(tmp_path / "start", "llama")
    return from_pretrained(tmp_path / "start")


def test_the_tokenizer_comes_along(model, tmp_path):
    with pytest.raises(fs.Error, match="has no tokenizer.json"):
        save_pretrained(model, tmp_path / "new", tokenizer_from=tmp_path / "start")
    (tmp_path / "start" / "tokenizer.json").write_text("{}")
    save_pretrained(model, folder := tmp_path / "new" / "deeper", tokenizer_from=tmp_path / "start")
    names = {"config.json", "generation_config.json", "model.safetensors", "tokenizer.json"}
    assert {path.name for path in folder.iterdir()} == names
    assert (folder / "tokenizer.json").read_text() == "{}"


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda model: model.lm_head, "was given a Linear"),
        (lambda model: nn.replace(model, lm_head=nn.Sequential(model.lm_head)), "lacks the tensor `lm_head.weight`"),
        (lambda model: nn.replace(model, {"model.norm": nn.RMSNorm(32, 0.5)}), "its config does not describe"),
        (lambda model: nn.quantize(model, "int8"), "is quantised"),
    ],
)
def test_what_would_load_as_another_model_is_refused(model, change, message, tmp_path):
    with fs.eager(), pytest.raises(fs.Error, match=f"{message}.*\nFix: .*fs.nn.save"):
        save_pretrained(change(model), tmp_path / "new")
    assert not (tmp_path / "new").exists()


def test_a_folder_that_cannot_be_made(model, tmp_path):
    with pytest.raises(fs.Error, match="Cannot save the model in .*config.json"):
        save_pretrained(model, tmp_path / "start" / "config.json")

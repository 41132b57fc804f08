"""Reading a model's folder: what is accepted, and that each fault is named."""

import json
import mmap
import os
import shutil

import ml_dtypes
import numpy as np
import pytest
import safetensors.numpy
import torch

import fusile as fs
from fusile.models import from_pretrained, generate
from tests.models import tiny

INDEX = "model.safetensors.index.json"


@pytest.fixture(scope="module")
def originals(tmp_path_factory):
    root = tmp_path_factory.mktemp("originals")
    tiny.saved(root / "gpt2", "gpt2")
    tiny.saved(root / "llama", "llama")
    tiny.saved(root / "sharded", "llama", max_shard_size="30KB")
    return root


@pytest.fixture
def gpt2(originals, tmp_path):
    return shutil.copytree(originals / "gpt2", tmp_path / "gpt2")


@pytest.fixture
def llama(originals, tmp_path):
    return shutil.copytree(originals / "llama", tmp_path / "llama")


@pytest.fixture
def sharded(originals, tmp_path):
    return shutil.copytree(originals / "sharded", tmp_path / "sharded")


def refused(folder, message, **options):
    with pytest.raises(fs.Error, match=message) as caught:
        from_pretrained(folder, **options)
    return caught.value


def logits(folder):
    return from_pretrained(folder)(tiny.tokens())


def edit_tensors(folder, change):
    path = folder / "model.safetensors"
    tensors = safetensors.numpy.load(path.read_bytes())
    path.unlink()
    safetensors.numpy.save_file(change(tensors), path)


def edit_header(folder, change, padding=b""):
    path = folder / "model.safetensors"
    data = path.read_bytes()
    end = 8 + int.from_bytes(data[:8], "little")
    change(header := json.loads(data[8:end]))
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8) + padding
    path.write_bytes(len(text).to_bytes(8, "little") + text + data[end:])


def test_weights_are_read_only_views_of_the_files(gpt2, sharded):
    for folder in (gpt2, sharded):
        for array in fs.nn.arrays(from_pretrained(folder)).values():
            assert not array.flags.writeable
            while isinstance(array, np.ndarray):
                array = array.base
            assert isinstance(array.obj, mmap.mmap)


def test_shards_hold_the_same_model(llama, sharded):
    assert len(list(sharded.glob("*.safetensors"))) > 2
    assert np.array_equal(logits(sharded), logits(llama))


def test_tensors_may_start_at_any_byte(gpt2):
    expected = logits(gpt2)
    edit_header(gpt2, lambda header: None, b" ")
    assert not from_pretrained(gpt2).transformer.wte.weight.flags.aligned
    tiny.assert_close(logits(gpt2), expected)


@pytest.mark.parametrize(("dtype", "tolerance"), [("float64", 2e-5), (np.float16, 0.01), (ml_dtypes.bfloat16, 0.05)])
def test_dtype_converts_the_weights(llama, dtype, tolerance):
    model = from_pretrained(llama, dtype=dtype)
    assert {array.dtype for array in fs.nn.arrays(model).values()} == {np.dtype(dtype)}
    tiny.assert_close(model(tiny.tokens()), logits(llama).astype(np.promote_types(dtype, np.float32)), tolerance)


def test_a_dtype_that_cannot_hold_the_weights(llama):
    refused(llama, "`dtype` must be float16, bfloat16, float32 or float64, but is 'int8'", dtype="int8")
    edit_tensors(llama, lambda tensors: tensors | {"model.norm.weight": np.full(32, 1e6, np.float32)})
    refused(llama, "`model.norm.weight` in .* has values beyond float16", dtype="float16")


def test_names_without_the_prefix_and_a_stored_mask(gpt2):
    expected, mask = logits(gpt2), {"h.0.attn.bias": np.ones((1, 1, 4, 4), bool), "h.1.attn.masked_bias": np.ones(())}
    edit_tensors(gpt2, lambda tensors: {name.removeprefix("transformer."): x for name, x in tensors.items()} | mask)
    assert np.array_equal(logits(gpt2), expected)


def test_a_tied_embedding_may_be_stored_under_either_name_or_both(gpt2):
    expected, name = logits(gpt2), "transformer.wte.weight"
    edit_tensors(gpt2, lambda tensors: tensors | {"lm_head.weight": tensors[name]})
    assert from_pretrained(gpt2).lm_head is None
    edit_tensors(gpt2, lambda tensors: {own: x for own, x in tensors.items() if own != name})
    assert np.array_equal(logits(gpt2), expected)


def test_inputs_may_come_as_one_dict(gpt2):
    model, tokens = from_pretrained(gpt2), tiny.tokens()
    mask = np.arange(tokens.shape[1]) >= np.array([[0], [3]])
    others = {"attention_mask": mask, "position_ids": np.maximum(mask.cumsum(1) - 1, 0)}
    assert np.array_equal(model({"input_ids": tokens, **others}), model(tokens, **others))
    with pytest.raises(fs.Error, match="beside other inputs: `attention_mask`"):
        model({"input_ids": tokens}, mask)


def test_a_trunk_that_was_saved_without_its_head(tmp_path):
    trunk = tiny.saved(tmp_path / "whole", "llama").model
    trunk.save_pretrained(tmp_path)
    model = from_pretrained(tmp_path)
    tiny.assert_close(model.hidden(tiny.tokens())[0], trunk(torch.tensor(tiny.tokens()))[0].detach().numpy())
    for call in model, fs.jit(model), lambda tokens: generate(model, tokens):
        with pytest.raises(fs.Error, match="saved without its head"):
            call(tiny.tokens())
    tiny.edit_config(tmp_path, architectures=["LlamaForCausalLM"])
    refused(tmp_path, "lacks the tensor `lm_head.weight`")


def test_a_head_with_values_of_its_own_is_not_tied(gpt2):
    expected = logits(gpt2)
    edit_tensors(gpt2, lambda tensors: tensors | {"lm_head.weight": 2 * tensors["transformer.wte.weight"]})
    tiny.assert_close(logits(gpt2), 2 * expected)
    assert not from_pretrained(gpt2).config.tie_word_embeddings


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_that_windows_saved(llama, encoding):
    path, expected = llama / "config.json", from_pretrained(llama).config
    path.write_text(path.read_text(), encoding, newline="\r\n")
    assert from_pretrained(llama).config == expected


def test_bookkeeping_changes_nothing(llama):
    expected = from_pretrained(llama).config
    harmless = {
        "_name_or_path": "x",
        "top_k": 5,
        "attention_dropout": None,
        "unsloth_fixed": True,
        "quantization_config": None,
        "pruned_heads": {},
        "license": "mit",
        "xla_device": True,
        "pad_token": "<pad>",
        "tokenizer_padding_side": "right",
        "model_max_length": 4096,
        "hidden_dropout": 0.0,
    }
    tiny.edit_config(llama, "architectures", **harmless, sliding_window=None, rope_interleaved=False, hidden_size=32.0)
    assert from_pretrained(llama).config == expected


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"model_type": "t5"}, "`model_type` 't5', which is not supported. The architectures are .*llama"),
        ({"model_type": ["llama"]}, "which is not supported"),
        ({"model_type": None}, "has no `model_type`"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "is of a LlamaForSequenceClassification, but"),
        ({"architectures": "LlamaForCausalLM"}, "must be a list of names"),
        ({"auto_map": {"AutoModel": "own.Model"}, "model_type": "own"}, "asks to run the model's own code"),
        ({"quantization_config": {"quant_method": "gptq"}}, "`quantization_config`.*\nFix: .*fs.nn.quantize"),
        ({"attn_logit_softcapping": 50}, "config.json: The option `attn_logit_softcapping` is unknown"),
        ({"rms_norm_esp": 0.1}, "did you mean `rms_norm_eps`"),
        ({"rope_interleaved": True}, "`rope_interleaved` is True, but only False is supported"),
        ({"add_cross_attention": True}, "`add_cross_attention` is True"),
        ({"partial_rotary_factor": 0.5}, "`partial_rotary_factor` is 0.5, but only 1.0"),
        ({"sliding_window": 4}, "`sliding_window` is an option of mistral.*, but not of llama"),
        ({"rope_scaling": {"type": "longrope"}}, "`rope_type` must be one of .* but is 'longrope'"),
        ({"rope_scaling": {"type": "longrope", "long_factor": [1]}}, "`rope_type` must be one of"),
        ({"rope_scaling": {"type": "linear"}}, "'linear' need `factor`"),
        ({"rope_scaling": {"type": "linear", "factor": 0}}, "`factor` must be a number from"),
        ({"rope_scaling": "linear"}, "`rope_scaling` must be an object"),
        ({"hidden_act": "xielu"}, "`hidden_act` must be one of 'gelu'"),
        ({"num_hidden_layers": 10**9}, "must be an integer from 1 to 10,000, but is 1000000000"),
        ({"num_hidden_layers": True}, "but is True"),
        ({"hidden_size": "32"}, "`hidden_size` must be an integer .* but is '32'"),
        ({"hidden_size": 32.5}, "but is 32.5"),
        ({"hidden_size": None}, "but is None"),
        ({"vocab_size": 10**400}, "`vocab_size` must be an integer"),
        ({"rms_norm_eps": float("nan")}, "but is nan"),
        ({"mlp_bias": "false"}, "must be true or false"),
        ({"eos_token_id": [1, "2"]}, "`eos_token_id` must be an integer, or a list"),
        ({"num_attention_heads": 0}, "but is 0"),
        ({"num_key_value_heads": 3}, "must be a multiple of num_key_value_heads=3"),
        ({"head_dim": 7}, "heads of an even width"),
        ({"layer_types": ["full_attention"]}, "lists 1 of 2 layers"),
        ({"layer_types": ["sliding_attention"] * 2}, "no sliding window is in use"),
        ({"vocab_size": 2**31}, r"has the shape \(67, 32\), but its config calls for \(2147483648, 32\)"),
        ({"num_hidden_layers": 9999}, "lacks the tensor `model.layers.2.input_layernorm.weight`"),
        ({"num_hidden_layers": 1}, "holds `model.layers.1.input_layernorm.weight`, .* and 6 more, for which"),
        ({"mlp_bias": True}, "lacks the tensor `model.layers.0.mlp.gate_proj.bias`"),
    ],
    ids=lambda value: ",".join(value) if isinstance(value, dict) else "",
)
def test_a_config_that_cannot_be_followed(llama, options, message):
    tiny.edit_config(llama, **options)
    assert isinstance(refused(llama, message), ValueError)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (b"", "not valid JSON"),
        (b'{"a": 1,}', "line 1 column"),
        (b"[]", "holds a list"),
        (b"[" * 10**5, "not valid JSON"),
    ],
    ids=["empty", "comma", "list", "deep"],
)
def test_a_config_that_is_no_json_object(llama, text, message):
    (llama / "config.json").write_bytes(text)
    refused(llama, message)


def test_a_tensor_of_integers(llama):
    edit_tensors(llama, lambda tensors: tensors | {"model.norm.weight": np.ones(32, np.int8)})
    refused(llama, "`model.norm.weight` in .* must hold floats, but has the dtype int8")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda data: b"", "is empty"),
        (lambda data: data[:5], "not a safetensors file, or is truncated"),
        (lambda data: data[:100], "it has 100 bytes, but claims .* for its header alone"),
        (lambda data: data[:-1], "truncated or damaged .its tensors do not add up"),
        (lambda data: data + b"\0", "its tensors do not add up"),
        (lambda data: b"\xff" * 8 + data[8:], "claims 18,446,744,073,709,551,615 for its header"),
        (lambda data: data[:20] + b"\xff" + data[21:], "truncated or damaged"),
        (lambda data: b"PK\x03\x04" + bytes(99), "a zip archive or a pickle"),
        (lambda data: b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer.*\nFix: run `git lfs pull`"),
    ],
)
def test_a_damaged_file(llama, change, message):
    path = llama / "model.safetensors"
    path.write_bytes(change(path.read_bytes()))
    refused(llama, f"model.safetensors .*{message}")


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        ({"data_offsets": [0, 128]}, "overlaps another"),
        ({"data_offsets": [2**40, 2**40 + 128]}, "leaves a gap"),
        ({"data_offsets": [-128, 0]}, "damaged"),
        ({"shape": [2**40]}, "damaged"),
        ({"shape": [2**62, 2**62]}, "damaged"),
        ({"shape": [32] + [1] * 99}, "cannot have the shape"),
        ({"dtype": "F128"}, "damaged"),
        ({"dtype": "F8_E4M3", "shape": [128]}, "is F8_E4M3, which fusile cannot read"),
    ],
)
def test_a_header_that_is_untrue(llama, entry, message):
    edit_header(llama, lambda header: header["model.norm.weight"].update(entry))
    refused(llama, message)


@pytest.mark.parametrize(
    ("place", "message"),
    [
        ("../llama/model.safetensors", "outside the model's folder"),
        ("{llama}/model.safetensors", "outside the model's folder"),
        ("..\\llama\\model.safetensors", "outside the model's folder"),
        ("gone.safetensors", "has no gone.safetensors.\nFix: .* lists that shard"),
        ("config.json", "not a safetensors file"),
        (7, "must have a `weight_map`"),
    ],
)
def test_an_index_that_points_astray(sharded, llama, place, message):
    index = json.loads((sharded / INDEX).read_text())
    index["weight_map"]["model.norm.weight"] = place.format(llama=llama) if isinstance(place, str) else place
    (sharded / INDEX).write_text(json.dumps(index))
    refused(sharded, message)


def test_an_index_that_disagrees_with_its_shards(sharded):
    places = json.loads((sharded / INDEX).read_text())["weight_map"]
    for changed, message in [
        (places | {"extra": places["lm_head.weight"]}, "puts `extra` in .*, which lacks it"),
        ({name: shard for name, shard in places.items() if name != "model.norm.weight"}, "does not list it"),
    ]:
        (sharded / INDEX).write_text(json.dumps({"weight_map": changed}))
        refused(sharded, message)


def test_a_pickle_is_never_read(llama):
    (llama / "model.safetensors").rename(llama / "pytorch_model.bin")
    assert isinstance(refused(llama, "has no model.safetensors .*\nFix: fusile reads no pytorch_model.bin"), OSError)


def test_what_is_no_folder_of_a_model(llama):
    assert isinstance(refused(str(llama)[:-1], "There is no folder .* Did you mean .*llama"), FileNotFoundError)
    refused(llama / "model.safetensors", "is a file.\nFix: pass the folder")
    refused(llama.parent, "has no config.json")
    refused(llama, "is a folder, so it has no revision", revision="main")
    refused("https://example.org/lab/model", "is an address.\nFix: pass only the model's name")
    refused("", "name is empty")
    refused(None, "string or a Path, but this is a NoneType")


@pytest.mark.parametrize("file", ["config.json", "model.safetensors"])
def test_a_pipe_is_not_waited_for(llama, file):
    (llama / file).unlink()
    os.mkfifo(llama / file)
    refused(llama, "not a regular file")

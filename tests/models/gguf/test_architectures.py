import numpy as np
import pytest
import torch
import transformers

import fusile as fs
from fusile import nn
from fusile.models import from_pretrained, load_tokenizer, save_pretrained
from fusile.tools.cli import main
from tests.models import tiny
from tests.models.gguf.converting import converted, written
from tests.models.gguf.writing import write

WIDE = {"hidden_size": 256, "intermediate_size": 64, "num_hidden_layers": 1}
MIXED = {"embd": "Q6_K", "attn_q": "Q4_K", "attn_k": "Q8_0", "attn_v": "BF16", "gate": "F16", "up|down": "Q4_0"}


def assert_agrees(model, reference):
    tiny.assert_close(model(tiny.tokens()), tiny.logits(reference, tiny.tokens()))


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return converted(tmp_path_factory.mktemp("llama"), "llama")


@pytest.fixture(scope="module")
def mixed(tmp_path_factory):
    folder = tmp_path_factory.mktemp("mixed")
    reference, *contents = converted(folder, "llama", MIXED, tie_word_embeddings=True, **WIDE)
    return reference, written(folder, "llama", *contents)


@pytest.mark.parametrize(
    ("architecture", "types", "options"),
    [
        ("gpt2", {"qkv|position": "Q8_0", "token": "Q4_0", "up": "F16"}, {}),
        ("gpt2", {}, {"tie_word_embeddings": False}),
        ("llama", {"": "F16"}, {"attention_bias": True, "mlp_bias": True, "head_dim": 12}),
        ("qwen2", {"": "BF16"}, {"rope_theta": 50.0}),
        ("qwen3", {"attn": "Q8_0"}, {"tie_word_embeddings": True}),
    ],
)
def test_each_architecture_agrees_with_transformers(tmp_path, architecture, types, options):
    reference, *contents = converted(tmp_path, architecture, types, **options)
    model = from_pretrained(written(tmp_path, architecture, *contents))
    assert_agrees(model, reference)
    assert (model.lm_head is None) == reference.config.tie_word_embeddings


def test_a_mix_of_types_compiles_and_is_never_decoded(mixed):
    reference, path = mixed
    model = from_pretrained(path)
    assert_agrees(fs.jit(model), reference)
    for name, array in nn.arrays(model).items():
        while isinstance(array.base, np.ndarray):
            array = array.base
        is_reordered = "q_proj" in name or "k_proj" in name
        assert array.dtype == np.uint8 and not array.flags.writeable
        assert (array.nbytes == path.stat().st_size) != is_reordered


def test_queries_and_keys_have_transformers_order_as_adapters_expect(mixed):
    ours, theirs = from_pretrained(mixed[1]).model.layers[0].self_attn, mixed[0].model.layers[0].self_attn
    for name in ("q_proj", "k_proj"):
        assert np.array_equal(getattr(ours, name).weight.dequantize(), getattr(theirs, name).weight.detach())


@pytest.mark.slow
def test_a_mix_of_types_runs_with_symbolic_sizes_and_under_grad(mixed, target):
    reference, model, tokens = mixed[0], from_pretrained(mixed[1]), tiny.tokens()
    assert_agrees(fs.jit(model, dynamic={"tokens": {0: "B", 1: "T"}}), reference)
    loss = fs.grad(lambda parameters: np.square(nn.replace(model, parameters)(tokens)).mean())
    found, name = fs.jit(loss)(nn.parameters(model)), "model.layers.0.input_layernorm.weight"
    reference.zero_grad()
    reference(torch.tensor(tokens)).logits.square().mean().backward()
    tiny.assert_close(found[name], reference.get_parameter(name).grad.numpy())


@pytest.mark.slow
def test_the_command_line_continues_a_prompt_from_the_file_alone(tmp_path, llama, capsys):
    words = ["<unk>", "<s>", "</s>", "▁", *map(chr, range(48, 111))]
    vocabulary = {"tokenizer.ggml.model": "llama", "tokenizer.ggml.tokens": words}
    path, tokens = written(tmp_path, "llama", *llama[1:], **vocabulary), [1, 3, *map(words.index, "abc")]
    for _ in range(6):
        tokens.append(int(tiny.logits(llama[0], [tokens])[0, -1].argmax()))
    with fs.eager():
        main(["generate", str(path), "abc", "-n", "6"])
    assert capsys.readouterr().out == "abc" + load_tokenizer(path).decode(tokens[4:])[1:] + "\n"


def test_a_files_tokenizer_is_saved_beside_a_model(tmp_path, llama):
    words = ["<unk>", "<s>", "</s>", "▁", "a"]
    others = {"tokenizer.ggml.model": "llama", "tokenizer.ggml.tokens": words, "tokenizer.chat_template": "{{ x }}"}
    path, folder = written(tmp_path, "llama", *llama[1:], **others), tmp_path / "saved"
    save_pretrained(from_pretrained(path, dtype="float32"), folder, tokenizer_from=path)
    assert load_tokenizer(folder).encode("aa") == [1, 3, 4, 4]
    assert (folder / "chat_template.jinja").read_text() == "{{ x }}"


def test_decoding_with_a_cache_agrees(tmp_path, llama):
    model, tokens = from_pretrained(written(tmp_path, "llama", *llama[1:])), tiny.tokens()
    _, cache = model.decode(tokens[:, :7], model.new_cache(16, 2))
    tiny.assert_close(model.decode(tokens[:, 7:], cache)[0], tiny.logits(llama[0], tokens)[:, 7:])


def test_a_dtype_decodes_the_blocks_so_that_they_can_train(mixed):
    model = from_pretrained(mixed[1], dtype=np.float32)
    assert {array.dtype.name for array in nn.arrays(model).values()} == {"float32"}
    assert set(nn.parameters(model)) == set(dict(mixed[0].named_parameters()))
    assert_agrees(model, mixed[0])


YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 12}
LLAMA3 = YARN | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}


@pytest.mark.parametrize(
    ("rope", "keys"),
    [
        ({"rope_type": "linear", "factor": 3.0}, {"scaling.type": "linear", "scaling.factor": 3.0}),
        ({"rope_type": "linear", "factor": 3.0}, {"scale_linear": 3.0}),
        ({"rope_type": "default"}, {"scaling.type": "none", "scaling.factor": 3.0}),
        (YARN, {"scaling.type": "yarn", "scaling.factor": 4.0, "scaling.original_context_length": 12}),
        (LLAMA3, {}),
    ],
)
def test_scaled_positions_agree(tmp_path, rope, keys):
    reference, metadata, tensors = converted(tmp_path, "llama", rope_parameters=rope | {"rope_theta": 100.0})
    if not keys:
        plain = 100.0 ** (-torch.arange(4) / 4)
        tensors["rope_freqs.weight"] = (plain / reference.model.rotary_emb.inv_freq).numpy()
    metadata |= {f"rope.{key}": value for key, value in keys.items()}
    assert_agrees(from_pretrained(written(tmp_path, "llama", metadata, tensors)), reference)


def test_a_split_model_is_found_by_any_of_its_parts(tmp_path, llama):
    metadata = {f"llama.{key}": value for key, value in llama[1].items()}
    write(tmp_path / "model.gguf", "llama", metadata, llama[2], split_max_tensors=8)
    first, second, third = sorted(tmp_path.iterdir())
    for model in from_pretrained(second), from_pretrained(tmp_path), from_pretrained(tmp_path, gguf_file=first.name):
        assert_agrees(model, llama[0])
    second.unlink()
    with pytest.raises(fs.Error, match=f"{second.name}.*No such file"):
        from_pretrained(first)
    second.write_bytes(third.read_bytes())
    with pytest.raises(fs.Error, match="is number 3 of the 3 parts"):
        from_pretrained(first)


def test_a_decoded_llama_saves_for_transformers(tmp_path):
    reference, *contents = converted(tmp_path, "llama", {"attn_q": "Q8_0", "gate": "MXFP4"}, attention_bias=True)
    model = from_pretrained(written(tmp_path, "llama", *contents), dtype="float32")
    assert_agrees(model, reference)
    save_pretrained(model, tmp_path / "saved")
    assert_agrees(model, transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "saved"))


def test_every_token_that_ends_a_text_is_in_the_config(tmp_path, llama):
    ends = {f"tokenizer.ggml.{name}_token_id": token for name, token in (("eos", 5), ("eot", 9), ("eom", 5))}
    assert from_pretrained(written(tmp_path, "llama", *llama[1:], **ends)).config.eos_token_id == (5, 9)


def test_a_file_is_found_in_a_folder_by_name_or_by_its_contents(tmp_path, llama):
    path = written(tmp_path, "llama", *llama[1:])
    config = from_pretrained(str(path)).config
    assert from_pretrained(tmp_path).config == config
    for name in ("other.GGUF", "sha256-1f"):
        (tmp_path / name).write_bytes(path.read_bytes())
        assert from_pretrained(tmp_path / name).config == from_pretrained(tmp_path, gguf_file=name).config == config
    for name, options, message in [
        (tmp_path, {}, "several GGUF files: model.gguf, other.GGUF"),
        (tmp_path, {"gguf_file": "none.gguf"}, "has no none.gguf"),
        (tmp_path, {"gguf_file": "../model.gguf"}, "outside"),
        (tmp_path / "none.gguf", {}, "No such file"),
        (path, {"revision": "main"}, "no revision"),
    ]:
        with pytest.raises(fs.Error, match=message):
            from_pretrained(name, **options)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"expert_count": 8}, "`llama.expert_count` .* is 8"),
        ({"logit_scale": 0.5}, "`llama.logit_scale` .* may change the answer"),
        ({"rope.dimension_count": 4}, "rope.dimension_count"),
        ({"rope.scaling.type": "longrope"}, "longrope"),
        ({"attention.sliding_window": 4}, "sliding_window"),
        ({"attention.head_count": 0}, "at least 1"),
        ({"attention.head_count": [4, 2]}, "must be an integer"),
        ({"attention.head_count_kv": 3}, "multiple"),
        ({"embedding_length": None}, "lacks the metadata `llama.embedding_length`"),
        ({"block_count": 9000}, "lacks the tensor `blk.2.attn_norm.weight`"),
        ({"block_count": 1}, "holds `blk.1."),
        ({"attention.key_length": 2**30}, "`blk.0.attn_q.weight` .* has the shape"),
    ],
)
def test_metadata_that_would_change_the_answer_is_refused(tmp_path, llama, changes, message):
    with pytest.raises(fs.Error, match=message):
        from_pretrained(written(tmp_path, "llama", llama[1] | changes, llama[2]))


@pytest.mark.parametrize(
    ("name", "tensor", "message"),
    [
        ("token_embd.weight", None, "lacks the tensor"),
        ("blk.1.ffn_up.weight", None, "lacks the tensor"),
        ("blk.1.ffn_up.weight", np.ones((32, 40), np.float32), r"\(32, 40\), but .* \(40, 32\)"),
        ("blk.1.ffn_up.weight", np.ones((40, 32), np.int8), "must hold floats"),
        ("blk.1.ffn_up.weight", (np.ones((40, 18), np.uint8), "IQ4_NL"), "the type IQ4_NL"),
        ("blk.1.ffn_norm.bias", np.ones(32, np.float32), "no place"),
        ("rope_freqs.weight", np.zeros(4, np.float32), "positive"),
    ],
)
def test_a_bad_tensor_is_named(tmp_path, llama, name, tensor, message):
    with pytest.raises(fs.Error, match=message) as caught:
        from_pretrained(written(tmp_path, "llama", llama[1], llama[2] | {name: tensor}))
    assert f"`{name}`" in str(caught.value)


@pytest.mark.parametrize(
    ("architecture", "others", "message"),
    [
        ("mamba", {}, "'mamba', but fusile has only gpt2, llama, qwen2, qwen3"),
        ("llama", {"split.count": 3}, "3 parts of a split model"),
        ("llama", {"general.type": "adapter"}, "adapter"),
    ],
)
def test_a_file_that_is_no_whole_known_model_is_refused(tmp_path, llama, architecture, others, message):
    with pytest.raises(fs.Error, match=message):
        from_pretrained(written(tmp_path, architecture, *llama[1:], **others))

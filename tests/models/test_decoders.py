"""GPT-2 and the Llama family give transformers' logits."""

import typing

import numpy as np
import pytest
import torch
import transformers
from transformers.activations import ACT2FN

import fusile as fs
from fusile.models import from_pretrained
from fusile.models.activations import Activation, activate
from fusile.models.loading import FAMILIES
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


@pytest.mark.parametrize(
    ("kind", "dtype"), [pytest.param("gpt2", torch.float32, marks=pytest.mark.slow), ("mistral", torch.bfloat16)]
)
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


@pytest.fixture(scope="module", params=["gpt2", "qwen3"])
def pair(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp(request.param)
    reference = tiny.saved(folder, request.param)
    return from_pretrained(folder), reference


@pytest.mark.parametrize("name", typing.get_args(Activation))
def test_each_activation_is_transformers(name):
    x = np.linspace(-9, 9, 73, dtype=np.float32)
    tiny.assert_close(activate(name, x), ACT2FN[name](torch.tensor(x)).numpy(), 1e-6)


@pytest.mark.parametrize("scaling", [{"type": "linear", "factor": 2}, LLAMA3, {"type": "yarn", "factor": 4}, None])
def test_the_older_spelling_of_rotary_positions(scaling, tmp_path):
    tiny.saved(tmp_path, "llama")
    tiny.edit_config(tmp_path, "rope_parameters", "head_dim", rope_scaling=scaling, rope_theta=40)
    reference = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    tiny.assert_close(from_pretrained(tmp_path)(tiny.tokens()), tiny.logits(reference, tiny.tokens()))


@pytest.mark.parametrize("kind", tiny.SIZES)
def test_an_option_that_is_left_out_means_what_it_does_to_transformers(kind):
    ours, theirs = FAMILIES[kind].config.from_dict({"model_type": kind}), transformers.AutoConfig.for_model(kind)
    assert {name: value for name, value in vars(ours).items() if value != getattr(theirs, name, value)}.keys() <= {
        *("head_dim", "num_key_value_heads", "layer_types", "rope_parameters", "sliding_window")
    }
    if kind != "gpt2":
        assert ours.head_width == getattr(theirs, "head_dim", 128)
        assert ours.kv_heads == theirs.num_key_value_heads
        assert ours.window_of(31) == getattr(theirs, "sliding_window", None)
        assert ours.rope_parameters.rope_theta == theirs.rope_parameters["rope_theta"]


def test_yarn_lengthens_the_context(tmp_path):
    reference, tokens = (
        tiny.saved(tmp_path, "qwen2", rope_parameters=YARN, max_position_embeddings=16),
        tiny.tokens(1, 48),
    )
    model = from_pretrained(tmp_path)
    assert model.context_length == 48
    tiny.assert_close(model(tokens), tiny.logits(reference, tokens))


def test_a_config_takes_its_rotary_options_as_a_dict():
    kind = FAMILIES["llama"].config
    assert kind(rope_parameters=YARN) == kind.from_dict({"rope_parameters": YARN}) != kind()


def padded():
    mask = np.ones((3, 11), np.int64)
    mask[0, :4] = mask[1, 8:] = 0
    return tiny.tokens(3), mask, np.maximum(mask.cumsum(1) - 1, 0)


def test_a_padded_batch(pair):
    (model, reference), (tokens, mask, positions) = pair, padded()
    for arrays in ({"attention_mask": mask}, {"attention_mask": mask == 1, "position_ids": positions}):
        found = model(tokens, **arrays)
        tiny.assert_close(found[mask == 1], tiny.logits(reference, tokens, **arrays)[mask == 1])
        assert np.isfinite(found).all()


def test_a_padded_batch_decodes(pair):
    (model, _), (tokens, mask, positions) = pair, padded()
    _, cache = model.decode(
        tokens[:, :6], model.new_cache(12, 3), attention_mask=mask[:, :6], position_ids=positions[:, :6]
    )
    found, _ = model.decode(tokens[:, 6:], cache, attention_mask=mask, position_ids=positions[:, 6:])
    tiny.assert_close(found, model(tokens, mask, positions)[:, 6:])


@pytest.mark.parametrize("pair", ["gpt2", pytest.param("qwen3", marks=pytest.mark.slow)], indirect=True)
def test_one_program_takes_any_batch_and_length(pair):
    model, reference = pair
    program = fs.jit(model).compile(fs.Spec(("B", "T"), "int64"), fs.Spec(("B", "T"), "int64"))
    for shape in [(1, 1), (3, 17), (1, tiny.CONTEXT)]:
        tokens = tiny.tokens(*shape)
        tiny.assert_close(program(tokens, np.ones_like(tokens)), tiny.logits(reference, tokens))
    assert program(*np.ones((2, 0, 3), np.int64)).shape == (0, 3, tiny.VOCABULARY)
    assert model(np.ones((2, 0), np.int64)).shape == (2, 0, tiny.VOCABULARY)
    for tokens, message in [
        (tiny.tokens(1, tiny.CONTEXT + 1), "context holds 48 tokens, but it was given 49"),
        (np.array([[1, 67]]), "ids from 0 to 66, but was given 67"),
        (np.array([[-1, 6]]), "ids from 0 to 66, but was given -1"),
    ]:
        for run in (model, program):
            with pytest.raises(fs.Error, match=message):
                run(tokens, np.ones_like(tokens))


@pytest.mark.slow
def test_each_back_end_runs_a_model(pair, target):
    (model, _), (tokens, mask, positions) = pair, padded()
    tiny.assert_close(fs.jit(model)(tokens, mask, positions), model(tokens, mask, positions))
    found, _ = fs.jit(model.decode)(tokens, model.new_cache(13, 3))
    tiny.assert_close(found, model(tokens))


@pytest.mark.slow
def test_one_function_takes_models_with_other_options(tmp_path):
    run = fs.jit(lambda model, tokens: model(tokens))
    scaled = {"scale_attn_by_inverse_layer_idx": True, "layer_norm_epsilon": 0.01}
    stretched = {"rope_parameters": YARN, "sliding_window": 3}
    for number, (kind, options) in enumerate([("gpt2", {}), ("gpt2", scaled), ("mistral", {}), ("mistral", stretched)]):
        reference = tiny.saved(tmp_path / str(number), kind, **options)
        found = run(from_pretrained(tmp_path / str(number)), tiny.tokens())
        tiny.assert_close(found, tiny.logits(reference, tiny.tokens()))


def test_tokens_of_any_integer_type(pair):
    model, tokens = pair[0], tiny.tokens()
    for same in (tokens.tolist(), tokens.astype(np.uint8), torch.tensor(tokens)):
        assert np.array_equal(model(same), model(tokens))


TWO = np.ones((1, 2), np.int64)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda model: model("Hello"), "is text.\nFix: encode it"),
        (lambda model: model([1, 2]), r"but has \(2,\).\nFix: pass tokens\[None\]"),
        (lambda model: model([[1, 2], [3]]), "differ in length.\nFix: pad them"),
        (lambda model: model(TWO * 1.0), "must be integers, but has the dtype float64"),
        (lambda model: model(TWO, np.ones((1, 3))), r"`attention_mask` must have the shape \(1, 2\)"),
        (lambda model: model(TWO, np.array([[0, -np.inf]])), "1 at each token and 0 at padding"),
        (lambda model: model(TWO, position_ids=[[0, 48]]), "from 0 to 47, but one is 48"),
        (lambda model: model(TWO, position_ids=[[0]]), r"`position_ids` has the shape \(1, 1\)"),
        (lambda model: model.decode(TWO, None), "was given a NoneType.\nFix: make one with model.new_cache"),
        (lambda model: model.decode(TWO, model.new_cache(1)), "no room for 2 positions"),
        (lambda model: model.decode(TWO, model.new_cache(4, 3)), "for this layer and this batch size"),
        (lambda model: model.decode(TWO, model.new_cache(4), attention_mask=[[1]]), "new tokens, 2 in all"),
        (lambda model: model.decode(TWO, fs.nn.replace(model.new_cache(64), length=47)), "was given 49"),
        (lambda model: model.new_cache(0), "`capacity` must be at least 1"),
        (lambda model: type(model)(model.config), "takes a config, and a key"),
        (lambda model: type(model)({}, key=fs.random.key(0)), "Config, but was given a dict"),
    ],
)
def test_a_bad_call_is_explained(pair, call, message):
    with pytest.raises(fs.Error, match=message):
        call(pair[0])


@pytest.mark.pretrained
@pytest.mark.parametrize(
    "name", ["openai-community/gpt2", "distilbert/distilgpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"]
)
def test_a_published_model_gives_transformers_logits(name):
    tokens = transformers.AutoTokenizer.from_pretrained(name)(["A compiler turns formulas into loops, and"])[
        "input_ids"
    ]
    reference = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    tiny.assert_close(fs.jit(from_pretrained(name))(np.array(tokens)), tiny.logits(reference, tokens))

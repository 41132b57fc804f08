"""Generation beside transformers', and what it compiles, copies and keeps."""

import gc
import json
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import transformers

import fusile as fs
from fusile import models
from fusile.frontend.program import Program
from fusile.models import decoding
from tests.backends.triton.simulated import simulated
from tests.models import tiny

PROMPT = [5, 9, 60, 3, 3, 41, 17]


def expected(reference, prompt, count, **options):
    tokens = torch.tensor([list(prompt)])
    options = {"do_sample": False, "eos_token_id": None, "pad_token_id": 0} | options
    found = reference.generate(tokens, attention_mask=torch.ones_like(tokens), max_new_tokens=count, **options)
    return found[0, len(prompt) :].tolist()


def generated(model, tokens, count, **options):
    found = models.generate(model, tokens, count, **{"stop_tokens": ()} | options)
    return [row.tolist() for row in found] if isinstance(found, list) else found.tolist()


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    folder = tmp_path_factory.mktemp("llama")
    reference = tiny.saved(folder, "llama")
    return models.from_pretrained(folder), reference


@pytest.fixture
def compiles(monkeypatch):
    made, initialise = [], Program.__init__
    monkeypatch.setattr(Program, "__init__", lambda self, *rest: (made.append(rest[-1]), initialise(self, *rest))[1])
    return made


@pytest.mark.parametrize(
    "kind, options",
    [
        ("gpt2", {}),
        *(
            pytest.param(*case, marks=pytest.mark.slow)
            for case in [
                ("gpt2", {"scale_attn_by_inverse_layer_idx": True}),
                ("llama", {"dtype": torch.bfloat16}),
                ("mistral", {}),
                ("qwen2", {"use_sliding_window": True, "sliding_window": 4, "max_window_layers": 1}),
                ("qwen3", {}),
            ]
        ),
    ],
)
def test_greedy_tokens_are_those_of_transformers(tmp_path, kind, options):
    reference, model = tiny.saved(tmp_path, kind, **options), models.from_pretrained(tmp_path)
    assert generated(model, PROMPT, 30) == expected(reference, PROMPT, 30)
    if kind != "gpt2":
        assert generated(model, [[4], PROMPT], 12) == [expected(reference, row, 12) for row in ([4], PROMPT)]


def test_nothing_compiles_after_the_first_generation(llama, compiles):
    model, reference = llama
    generated(model, [1], 1)
    compiles.clear()
    for length, count in [(1, 20), (2, 1), (3, 2), (16, 16), (17, 5), (47, 1)]:
        prompt = tiny.tokens(1, length, length)[0].astype(np.uint8)
        assert generated(model, prompt, count) == expected(reference, prompt.tolist(), count)
    for options in [{"temperature": 1}, {"temperature": 0.5, "top_k": 3}, {"temperature": 2, "top_p": 0.5, "seed": 1}]:
        assert len(generated(model, [PROMPT], 4, **options)[0]) == 4
    assert generated(fs.tree.map(np.copy, model), PROMPT, 5) == expected(reference, PROMPT, 5)
    assert not compiles


def test_a_long_prompt_is_read_in_pieces_and_the_cache_grows(llama, monkeypatch):
    model, reference = llama
    monkeypatch.setattr(decoding, "_LONGEST_PIECE", 3)
    monkeypatch.setattr(decoding, "_LEAST_ROOM", 1)
    assert generated(model, PROMPT, 30) == expected(reference, PROMPT, 30)


def test_each_prompt_of_a_batch_gets_its_own_tokens_and_its_own_end(llama, monkeypatch):
    model, reference = llama
    monkeypatch.setattr(decoding, "_LEAST_ROOM", 4)
    prompts = [[8], tiny.tokens(1, 40)[0].tolist(), PROMPT]
    alone = [expected(reference, prompt, tiny.CONTEXT - len(prompt)) for prompt in prompts]
    assert generated(model, prompts, None) == alone
    stop = alone[0][3]
    cut = [row[: row.index(stop) + 1] if stop in row else row for row in alone]
    assert generated(model, prompts, None, stop_tokens=stop) == cut
    steps = list(models.stream(model, prompts, 10, stop_tokens=()))
    assert steps[0] == [row[0] for row in alone] and steps[-1] == [alone[0][9], None, alone[2][9]]
    assert generated(model, tiny.tokens(3, 4), 3) == [expected(reference, row, 3) for row in tiny.tokens(3, 4).tolist()]


def test_it_ends_with_the_context(llama):
    model, _ = llama
    for room in (0, 1, 2):
        assert len(generated(model, [3] * (tiny.CONTEXT - room), 100)) == room
    assert generated(model, PROMPT, 0) == [] and generated(model, [PROMPT], 0) == [[]]


def test_the_end_of_a_sequence_comes_from_the_generation_config_or_else_the_config(llama, tmp_path):
    tokens = expected(llama[1], PROMPT, 12)
    first, second = list(dict.fromkeys(tokens))[1:3]
    tiny.saved(tmp_path, "llama", eos_token_id=first)
    path = tmp_path / "generation_config.json"
    path.write_text(json.dumps({"eos_token_id": [66, second]}))
    assert models.generate(models.from_pretrained(tmp_path), PROMPT).tolist() == tokens[: tokens.index(second) + 1]
    path.write_text(json.dumps({"eos_token_id": "</s>"}))
    with pytest.raises(fs.Error, match="generation_config.json: `eos_token_id` must be"):
        models.from_pretrained(tmp_path)
    path.unlink()
    assert models.generate(models.from_pretrained(tmp_path), PROMPT).tolist() == tokens[: tokens.index(first) + 1]


def test_the_repetition_penalty_is_that_of_transformers(llama):
    model, reference = llama
    found = generated(model, PROMPT, 30, repetition_penalty=1.7)
    assert found == expected(reference, PROMPT, 30, repetition_penalty=1.7) != expected(reference, PROMPT, 30)


def test_a_seed_repeats_the_draws(llama):
    model, _ = llama

    def drawn(**options):
        return generated(model, PROMPT, 30, temperature=5, **options)

    assert drawn(seed=3) == drawn(seed=3) == drawn(key=fs.random.key(3)) != drawn(seed=4)
    assert drawn() != drawn()
    assert drawn(top_k=1) == drawn(top_p=0) == generated(model, PROMPT, 30)
    rows = generated(model, [PROMPT] * 3, 30, temperature=5, seed=3)
    assert rows[0] == drawn(seed=3) and rows[0] != rows[1] != rows[2]


def test_the_cache_is_updated_in_place(llama):
    decoder = decoding.decoder_of(llama[0], "cpu")
    _, history = decoder.read([np.array(PROMPT)], 40)
    before = fs.tree.leaves(history.held)
    decoder.step(np.array([1]), np.array([len(PROMPT)]), history, 40)
    assert all(old is new for old, new in zip(before, fs.tree.leaves(history.held), strict=True))
    for programs in (decoder._reading, decoder._for_batch(1)[0]):
        (jitted,) = set(programs)
        (program,) = jitted._programs
        assert "@copy" not in program.stages["fused"]
        (temporaries,) = (line for line in program.stages["fused"].splitlines() if "temporaries" in line)
        assert "S" not in temporaries.partition("temporaries")[2]


def test_a_step_does_not_read_the_empty_part_of_the_cache(llama):
    decoder = decoding.decoder_of(llama[0], "cpu")
    states = []
    for filler in (0, np.nan):
        _, history = decoder.read([np.array(PROMPT)], 8)
        decoder._grow(history, 4096)
        for held in fs.tree.leaves(history.held):
            held[:, :, 512:] = filler
        states.append(decoder.step(np.array([1]), np.array([len(PROMPT)]), history, 4096))
    np.testing.assert_array_equal(*states)
    assert np.isfinite(states).all()


def test_all_compiling_ends_and_is_given_back_before_the_weights_are_read(llama, compiles, monkeypatch):
    read = decoding.Decoder.read
    monkeypatch.setattr(decoding, "is_large", lambda model: True)
    monkeypatch.setattr(fs, "trim_memory", lambda: compiles.append("trim"))
    monkeypatch.setattr(decoding.Decoder, "read", lambda *arguments: (compiles.append("read"), read(*arguments))[1])
    for _ in range(2):
        generated(fs.nn.replace(llama[0], config=llama[0].config), [PROMPT] * 7, 3, temperature=1)
    assert compiles[compiles.index("trim") :] == ["trim", "read", "read"]


def test_a_long_context_costs_no_memory_until_it_is_used(llama):
    _, history = decoding.decoder_of(llama[0], "cpu").read([np.array(PROMPT)], 131072)
    assert history.capacity < 300


def test_it_keeps_no_model_alive(tmp_path):
    tiny.saved(tmp_path, "llama", rms_norm_eps=1e-4, num_hidden_layers=1)
    model = models.from_pretrained(tmp_path)
    generated(model, PROMPT, 2)
    held = [weakref.ref(part) for part in (model, *fs.tree.leaves(model))]
    del model
    gc.collect()
    assert [part() for part in held] == [None] * len(held)


def test_threads_and_interleaved_streams_share_a_model(llama):
    model, _ = llama
    prompts = [tiny.tokens(1, length, length)[0] for length in range(1, 9)]
    alone = [generated(model, prompt, 30) for prompt in prompts]
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(lambda prompt: generated(model, prompt, 30), prompts)) == alone
    streams = [models.stream(model, prompt, 30, stop_tokens=()) for prompt in prompts]
    assert [list(row) for row in zip(*zip(*streams))] == alone


def test_eager_mode(llama):
    model, reference = llama
    drawn = generated(model, PROMPT, 4, temperature=2, top_k=9, top_p=0.9, seed=0)
    with fs.eager():
        assert generated(model, PROMPT, 4) == expected(reference, PROMPT, 4)
        assert generated(model, PROMPT, 4, temperature=2, top_k=9, top_p=0.9, seed=0) == drawn


@pytest.mark.slow
def test_the_gpu_back_end(llama):
    model, _ = llama
    for options in ({}, {"temperature": 2, "top_k": 9, "top_p": 0.9, "seed": 0}):
        found = generated(model, [PROMPT, [4]], 3, **options, target="triton-interpreter")
        assert found == generated(model, [PROMPT, [4]], 3, **options)


@pytest.mark.slow
def test_weights_and_a_growing_cache_on_a_device(llama, monkeypatch):
    model = fs.tree.map(np.copy, llama[0])
    monkeypatch.setattr(decoding, "_LEAST_ROOM", 1)
    with simulated(compiles=False):
        for tokens in (PROMPT, [PROMPT, [4]]):
            assert generated(model, tokens, 4, target="cuda") == generated(model, tokens, 4)


@pytest.mark.slow
@pytest.mark.parametrize("scheme", ["int8", "q4_0"])
def test_a_quantised_model_follows_its_own_logits(llama, scheme):
    model = fs.nn.quantize(llama[0], scheme)
    found = generated(model, PROMPT, 10)
    assert model(np.array([PROMPT + found]))[0, len(PROMPT) - 1 : -1].argmax(-1).tolist() == found


@pytest.mark.parametrize(
    "tokens, options, message",
    [
        ([], {}, "The prompt is empty"),
        ([[1], []], {}, "Prompt 1 is empty"),
        (np.zeros((0, 3), int), {}, "The prompt is empty"),
        ([1] * 49, {}, "has 49 tokens, but the model's context holds 48"),
        ("Hello", {}, "is text"),
        (["Hello", "there"], {}, "is text"),
        ([1.0], {}, "must be integers"),
        (3, {}, "must be a list of tokens"),
        ([[[1]]], {}, r"has the shape \(1, 1\)"),
        ([1, [2]], {}, "mixes tokens with lists"),
        ([1, 67], {}, "the token 67, but the model's are from 0 to 66"),
        ([-1], {}, "the token -1"),
        ([1], {"max_new_tokens": -1}, "`max_new_tokens` must be at least 0"),
        ([1], {"max_new_tokens": 2.5}, "`max_new_tokens` must be an integer"),
        ([1], {"temperature": -1}, "`temperature` must be finite and at least 0"),
        ([1], {"temperature": float("nan")}, "`temperature` must be finite"),
        ([1], {"top_k": -1}, "`top_k` must be at least 0"),
        ([1], {"top_k": 0.5}, "`top_k` must be an integer"),
        ([1], {"top_p": 1.5}, "`top_p` must be from 0 to 1"),
        ([1], {"repetition_penalty": 0}, "`repetition_penalty` must be above 0"),
        ([1], {"seed": 1.5}, "`seed` must be an integer"),
        ([1], {"key": 3}, "A key is a uint32 array"),
        ([1], {"seed": 1, "key": fs.random.key(1)}, "Both a `seed` and a `key`"),
        ([1], {"stop_tokens": "\n"}, "`stop_tokens` must be an integer"),
        ([1], {"target": "tpu"}, "There is no target 'tpu'"),
    ],
)
def test_a_mistake_is_refused_before_the_first_token(llama, tokens, options, message):
    with pytest.raises(fs.Error, match=message):
        models.stream(llama[0], tokens, **options)


def test_what_is_no_language_model_or_gives_nan_is_refused(llama):
    with pytest.raises(fs.Error, match="takes a language model, but this is a str"):
        models.generate("gpt2", PROMPT)
    broken = fs.nn.replace(llama[0], {"model.norm.weight": np.full(32, np.nan, np.float32)})
    with pytest.raises(fs.Error, match="logits are not finite"):
        models.generate(broken, PROMPT)


@pytest.mark.pretrained
@pytest.mark.parametrize("name", ["openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"])
def test_published_models(name):
    text = "Émile's 3 rules for a good compiler 🙂 are:"
    prompt = models.load_tokenizer(name).encode(text)
    assert prompt == transformers.AutoTokenizer.from_pretrained(name).encode(text)
    reference = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    assert generated(models.from_pretrained(name), prompt, 32) == expected(reference, prompt, 32)

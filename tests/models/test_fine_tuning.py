"""A loaded language model trains, saves and pickles like any module."""

import pickle

import numpy as np
import pytest
import torch
import transformers

import fusile as fs
from fusile import nn
from fusile.models import GPT2, GPT2Config, Llama, LlamaConfig, from_pretrained
from tests.models import tiny

ONE_LAYER = {"gpt2": {"n_layer": 1}, "qwen3": {"num_hidden_layers": 1, "pad_token_id": 3, "attention_dropout": 0.2}}


def loss(model, tokens):
    return nn.cross_entropy(model(tokens[:, :-1]), tokens[:, 1:])


@pytest.fixture(params=ONE_LAYER)
def kind(request):
    return request.param


@pytest.mark.parametrize("kind", ["gpt2", pytest.param("qwen3", marks=pytest.mark.slow)])
def test_gradients_are_pytorchs_and_a_tied_embedding_gets_their_sum(kind, tmp_path):
    reference, tokens = tiny.saved(tmp_path, kind, tie_word_embeddings=True, **ONE_LAYER[kind]), tiny.tokens()
    tokens[0, 2] = 3
    reference(torch.tensor(tokens), labels=torch.tensor(tokens)).loss.backward()
    found = nn.arrays(fs.grad(loss)(from_pretrained(tmp_path), tokens))
    expected = {name: parameter.grad.numpy() for name, parameter in reference.named_parameters()}
    assert found.keys() == expected.keys()
    for name, gradient in expected.items():
        tiny.assert_close(found[name], gradient.T if ".c_" in name else gradient, 1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "dtype", "precision"),
    [
        ("gpt2", torch.float32, None),
        ("gpt2", torch.float16, None),
        ("qwen3", torch.bfloat16, None),
        ("qwen3", torch.float32, "bfloat16"),
    ],
)
def test_fit_trains_a_copy_and_leaves_the_file(kind, dtype, precision, tmp_path):
    tiny.saved(tmp_path, kind, dtype=dtype, **ONE_LAYER[kind])
    before, start, tokens = (tmp_path / "model.safetensors").read_bytes(), from_pretrained(tmp_path), tiny.tokens()
    options = {"loss": nn.cross_entropy, "optimizer": fs.optim.AdamW(1e-2), "epochs": 30, "precision": precision}
    model, _ = nn.fit(start, (tokens[:, :-1], tokens[:, 1:]), **options)
    assert loss(model, tokens) < 0.2 * loss(start, tokens)
    assert (tmp_path / "model.safetensors").read_bytes() == before
    assert fs.tree.structure(model) == fs.tree.structure(start)

    nn.save(model, tmp_path / "tuned.safetensors")
    tiny.assert_close(nn.load(start, tmp_path / "tuned.safetensors")(tokens), model(tokens))


def test_a_key_turns_dropout_on(kind, tmp_path):
    tiny.saved(tmp_path, kind, **ONE_LAYER[kind])
    model, tokens = from_pretrained(tmp_path), tiny.tokens()
    first, again, other = (nn.apply(model, tokens, key=fs.random.key(seed))[0] for seed in (0, 0, 1))
    assert np.array_equal(first, again)
    assert not np.allclose(first, other) and not np.allclose(first, model(tokens))


def test_a_model_pickles_without_its_file(kind, tmp_path):
    tiny.saved(tmp_path, kind, dtype=torch.bfloat16)
    model = from_pretrained(tmp_path)
    data = pickle.dumps(model)
    (tmp_path / "model.safetensors").unlink()
    assert pickle.loads(data).config == model.config
    tiny.assert_close(pickle.loads(data)(tiny.tokens()), model(tiny.tokens()))


@pytest.mark.parametrize(
    ("build", "config"), [(GPT2, GPT2Config(**tiny.SIZES["gpt2"])), (Llama, LlamaConfig(**tiny.SIZES["llama"]))]
)
def test_a_fresh_model_knows_nothing(build, config):
    with fs.eager():
        model = build(config, key=fs.random.key(0))
    assert loss(model, tiny.tokens()) == pytest.approx(np.log(tiny.VOCABULARY), abs=0.1)
    matrices = [array for array in nn.arrays(model).values() if array.ndim == 2]
    assert len({array.flat[0] for array in matrices}) == len(matrices)
    assert all(0.008 < array.std() < 0.024 for array in matrices)


class Undropped(nn.Module):
    model: GPT2

    def __call__(self, tokens):
        return self.model(tokens)


@pytest.mark.pretrained
def test_a_published_model_takes_pytorchs_steps():
    name, tokens = "distilbert/distilgpt2", np.array([[464, 3139, 286, 4881, 318, 6342, 13]])
    reference = transformers.AutoModelForCausalLM.from_pretrained(name)
    optimizer, expected = torch.optim.SGD(reference.parameters(), 1e-4), []
    for _ in range(3):
        optimizer.zero_grad()
        (value := reference(torch.tensor(tokens), labels=torch.tensor(tokens)).loss).backward()
        optimizer.step()
        expected.append(value.item())
    start, pair = Undropped(from_pretrained(name)), (tokens[:, :-1], tokens[:, 1:])
    _, history = nn.fit(start, pair, loss=nn.cross_entropy, optimizer=fs.optim.SGD(1e-4), epochs=3)
    assert history["loss"] == pytest.approx(expected, rel=1e-4)
    assert expected[2] < 0.95 * expected[0]

import json
import re
import subprocess
import sys
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
import safetensors.numpy

import fusile as fs
from fusile import models, nn
from fusile.nn.training import objective, steps
from tests.nn.test_quantized import normal, quantized

KEY = fs.random.key(0)
FIXTURE = Path(__file__).with_name("lora_v1.safetensors")


def mlp(*sizes, **options):
    with fs.eager():
        return nn.MLP(sizes, key=fs.random.key(0), **options)


def attached(model, *patterns, **options):
    with fs.eager():
        return nn.attach_lora(model, *patterns, key=fs.random.key(1), **options)


def moved(model):
    """As if it had been trained."""
    return nn.replace(model, {path: w + 0.1 * normal(*w.shape) for path, w in nn.parameters(model).items()})


def assert_holds(model, base):
    held = nn.arrays(model)
    assert all(held[path].tobytes() == array.tobytes() for path, array in nn.arrays(base).items())


def test_it_starts_as_the_base_and_only_adapters_train():
    base, x = mlp(6, 10, 12, 3), normal(5, 6)
    model = attached(attached(base, "layers.1", rank=5), "*.0", "*.weight", rank=2)
    np.testing.assert_array_equal(model(x), base(x))
    assert [layer.rank for layer in model.layers] == [2, 5, 2]
    assert list(nn.parameters(model)) == [f"layers.{n}.lora_{name}" for n in range(3) for name in "AB"]
    assert all(nn.arrays(model)[path] is array for path, array in nn.arrays(base).items())


def test_the_equation_with_a_symbolic_batch(target):
    layer, x = moved(attached(mlp(6, 10).layers[0], rank=2, alpha=5)), normal(4, 3, 6)
    weight = layer.base.weight + 2.5 * layer.lora_B @ layer.lora_A
    np.testing.assert_allclose(layer.weight, weight, atol=1e-6)
    np.testing.assert_allclose(fs.jit(layer, dynamic={"x": {0: "batch"}})(x), x @ weight.T + layer.bias, atol=1e-5)


IDS = np.array([[1, 4, 4], [0, 6, 2]])
OTHERS = {
    "Embedding": (lambda **given: nn.Embedding(7, 5, **given), None),
    "Conv1d": (lambda **given: nn.Conv1d(4, 6, 3, 2, groups=2, **given), (2, 4, 7)),
    "Conv2d": (lambda **given: nn.Conv2d(3, 5, (3, 2), padding="same", **given), (2, 3, 5, 4)),
    "ConvTranspose2d": (lambda **given: nn.ConvTranspose2d(3, 5, 3, 2, 1, **given), (2, 3, 3, 2)),
    "Dense": (lambda **given: nn.Dense(5, "tanh", in_features=3, **given), (2, 3)),
}


@pytest.mark.parametrize("dtype", [np.float32, ml_dtypes.bfloat16])
@pytest.mark.parametrize("name", OTHERS)
def test_other_kinds_of_layer_add_the_update_to_their_weight(name, dtype, tmp_path):
    (build, shape), path = OTHERS[name], "kernel" if name == "Dense" else "weight"
    with fs.eager():
        base, x = build(dtype=dtype, key=KEY), IDS if shape is None else normal(*shape).astype(dtype)
        start = attached(base, rank=2, alpha=5)
        nn.save_lora(layer := moved(start), tmp_path / "adapters")
        loaded = nn.load_lora(base, tmp_path / "adapters")
    assert start(x).tobytes() == base(x).tobytes() and layer.weight.dtype == dtype
    weight = getattr(base, path) + 2.5 * (layer.lora_B @ layer.lora_A).reshape(layer.weight.shape)
    expected = nn.replace(base, {path: weight})(x)
    np.testing.assert_allclose(loaded(x).astype(float), expected, atol=1e-5 if dtype == np.float32 else 0.02)
    np.testing.assert_allclose(nn.merge_lora(layer)(x), expected, atol=1e-5)


def test_an_embeddings_padding_gets_no_gradient():
    with fs.eager():
        layer = attached(nn.Embedding(7, 5, 4, key=KEY), rank=2)
        gradient = fs.grad(lambda layer: layer(IDS).sum())(layer)
    assert np.flatnonzero(gradient.lora_B.any(axis=1)).tolist() == [0, 1, 2, 6]


def test_embeddings_and_filters_of_one_channel_must_be_named():
    def adapted(model):
        return {path.removesuffix(".lora_A") for path in nn.parameters(model) if path.endswith("A")}

    with fs.eager():
        base = nn.Sequential(nn.Embedding(9, 32, key=KEY), nn.Mamba(32, key=KEY))
    model = attached(base, rank=2)
    assert adapted(model) == {f"1.{name}_proj" for name in ("in", "x", "dt", "out")}
    assert adapted(attached(model, "0", "*.conv1d", rank=2)) == adapted(model) | {"0", "1.conv1d"}
    with pytest.raises(fs.Error, match="no adapter yet"):
        attached(model, rank=2)


def test_a_graphs_layers_take_adapters():
    with fs.eager():
        builder = nn.GraphBuilder(seed=0)
        base = builder.build(builder.add(nn.Dense(3), builder.add(nn.Dense(8, "relu"), builder.input((None, 4)))))
    model, x = moved(attached(base, rank=2)), normal(5, 4)
    np.testing.assert_allclose(nn.merge_lora(model)(x), model(x), atol=1e-5)
    assert len(nn.parameters(model)) == 4 and "LoRA" in str(model.summary())


def published(name):
    sizes = {"hidden_size": 8, "intermediate_size": 12, "num_hidden_layers": 1, "num_attention_heads": 2}
    if name == "resnet":
        config = models.ResNetConfig(embedding_size=8, hidden_sizes=(8, 16), depths=(1, 1))
        return models.ResNetForImageClassification(config, key=KEY), (), normal(2, 3, 16, 16)
    if name == "gpt2":
        config = models.GPT2Config(vocab_size=7, n_embd=8, n_layer=1, n_head=2, n_positions=4)
        return models.GPT2(config, key=KEY), ("*.wte", "*.wpe"), IDS
    if name == "llama":
        return models.Llama(models.LlamaConfig(vocab_size=7, **sizes), key=KEY), ("*.embed_tokens",), IDS
    return models.BertForMaskedLM(models.BertConfig(vocab_size=7, **sizes), key=KEY), ("bert.embeddings",), IDS


@pytest.mark.parametrize(
    "name", ["gpt2", *(pytest.param(x, marks=pytest.mark.slow) for x in ("llama", "bert", "resnet"))]
)
def test_every_matrix_of_a_published_model_takes_an_adapter(name):
    with fs.eager():
        base, tables, x = published(name)
        start = attached(base, "*", *tables, rank=2)
        model = moved(start)
        np.testing.assert_allclose(start(x), base(x), atol=1e-6)
        np.testing.assert_allclose(nn.merge_lora(model)(x), model(x), atol=1e-4)
    matrices = {path.removesuffix("weight") for path, array in nn.arrays(base).items() if array.ndim > 1}
    assert set(nn.parameters(model)) == {f"{path}lora_{factor}" for path in matrices for factor in "AB"}


@pytest.mark.slow
def test_adapted_convolutions_learn_inverted_images():
    (x, y), (first, second, third) = fs.data.shapes(1500), fs.random.split(KEY, 3)
    layers = nn.Conv2d(1, 16, 3, key=first), nn.relu, nn.Conv2d(16, 32, 5, 2, key=second), nn.relu, nn.GlobalMaxPool2d()
    options = {"loss": nn.cross_entropy, "optimizer": fs.optim.Adam(1e-2), "epochs": 20}
    base, _ = nn.fit(nn.Sequential(*layers, nn.Linear(32, 4, key=third)), (x[:1200], y[:1200]), **options)
    model, _ = nn.fit(attached(base, "0", "2", rank=8), (1 - x[:1200], y[:1200]), **options)
    before, after = (nn.accuracy(each(1 - x[1200:]), y[1200:]) for each in (base, model))
    assert before < 0.6 and after > 0.95
    assert_holds(model, base)


@pytest.mark.parametrize("scheme", [pytest.param(None, marks=pytest.mark.slow), "nf4"])
def test_it_learns_a_shifted_task_and_the_base_never_changes(scheme):
    """The base is the best classifier of the first task, whose classes then move."""
    random = np.random.default_rng(0)
    centres, labels = random.standard_normal((4, 64), np.float32), random.integers(4, size=768)
    x, noise = np.roll(centres, 1, 0)[labels] + 0.5, random.standard_normal((768, 64), np.float32)
    base = nn.replace(mlp(64, 4), {"layers.0.weight": centres / 8})
    base, held_out = quantized(base, scheme) if scheme else base, ((x + noise)[512:], labels[512:])
    assert (
        nn.accuracy(base(centres[labels] + noise), labels) > 0.95 and nn.accuracy(base(held_out[0]), held_out[1]) < 0.3
    )

    options = {"loss": nn.cross_entropy, "optimizer": fs.optim.AdamW(3e-2), "epochs": 10}
    model, _ = nn.fit(attached(base, rank=4), ((x + noise)[:512], labels[:512]), **options)
    assert nn.accuracy(model(held_out[0]), held_out[1]) > 0.95
    assert_holds(model, base)
    np.testing.assert_allclose(nn.merge_lora(model)(x), model(x), atol=1e-3)


def test_a_step_makes_nothing_of_a_base_weights_shape():
    model, optimizer = attached(mlp(40, 56, 24), rank=3), fs.optim.SGD(0.1)
    with fs.eager():
        state = nn.TrainingState(model, optimizer.init(model), np.array(0), fs.random.key(0), None)
    recipe = steps.Recipe(objective.objective(nn.mse, None, None), optimizer, None)
    text = fs.jit(steps.gradients).compile(state, recipe, normal(7, 40), normal(7, 24)).stages["traced"]
    products = {
        frozenset(re.findall(r"(\d+)x", line.rpartition("->")[2])) for line in text.splitlines() if "contract" in line
    }
    assert {"3", "40"} in products and {"40", "56"} not in products and {"56", "24"} not in products


def test_running_statistics_stay_and_are_used():
    base, x = nn.Sequential(mlp(6, 8), nn.BatchNorm(8)), normal(5, 6)
    model = attached(base, rank=2)
    y, after = nn.apply(model, x)
    np.testing.assert_array_equal(y, base(x))
    assert_holds(after, base)
    assert fs.tree.structure(nn.merge_lora(after)) == fs.tree.structure(base)


def test_a_narrow_base_has_wide_adapters_and_merges_without_rounding():
    half, x = ml_dtypes.bfloat16, normal(5, 6)
    model = moved(attached(mlp(6, 8, dtype=half), rank=2))
    assert model.layers[0].lora_A.dtype == np.float32 and model(x.astype(half)).dtype == half
    np.testing.assert_allclose(nn.merge_lora(model)(x), model(x), atol=1e-5)
    assert nn.merge_lora(model, dtype=half).layers[0].weight.dtype == half


def test_quantising_and_attaching_commute():
    base, x = mlp(64, 20, 8), normal(5, 64)
    first, second = moved(attached(quantized(base, "nf4"))), moved(quantized(attached(base), "nf4"))
    np.testing.assert_array_equal(first(x), second(x))


def test_a_file_has_the_adapters_and_what_was_unfrozen(tmp_path):
    base, x, path = mlp(6, 10, 3), normal(5, 6), tmp_path / "adapters"
    model = moved(nn.unfreeze(attached(base, "layers.0", rank=2, alpha=7), "layers.1.bias"))
    nn.save_lora(model, path)
    assert safetensors.numpy.load_file(path).keys() == {"layers.0.lora_A", "layers.0.lora_B", "layers.1.bias"}
    for start in (base, moved(attached(base, rank=3))):
        loaded = nn.load_lora(start, path)
        np.testing.assert_array_equal(loaded(x), model(x))
        assert fs.tree.structure(loaded) == fs.tree.structure(model)


def test_the_first_version_of_the_file_still_loads():
    base = nn.replace(mlp(3, 2, bias=False), {"layers.0.weight": np.ones((2, 3), np.float32)})
    np.testing.assert_array_equal(nn.load_lora(base, FIXTURE).layers[0].weight, [[3, 5, 7], [-1, -3, -5]])


@pytest.mark.parametrize(
    ("header", "dropped", "message"),
    [
        (None, "", "was not written by fs.nn.save_lora"),
        ({"version": 2}, "", "version 2, but this fusile reads only up to 1"),
        ({"version": 1, "alpha": [2]}, "", "is damaged"),
        ({"version": 1, "alpha": {"layers.0": 2}}, "layers.0.lora_B", "lacks a matrix"),
        ({"version": 1, "alpha": {"layers.4": 2}}, "", "`layers.4`, where the model has no layer"),
    ],
)
def test_a_bad_file_is_refused(header, dropped, message, tmp_path):
    tensors = {name: array for name, array in safetensors.numpy.load_file(FIXTURE).items() if name != dropped}
    safetensors.numpy.save_file(tensors, tmp_path / "bad", header and {"fusile.lora": json.dumps(header)})
    with pytest.raises(fs.Error, match=message):
        nn.load_lora(mlp(3, 2), tmp_path / "bad")


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: attached(mlp(9, 9, 3), rank=4), "`rank` must be at most 3 for the Linear at `layers.1`"),
        (lambda: nn.LoRA(mlp(2, 9).layers[0], 3, key=None), "`rank` must be at most 2"),
        (lambda: attached(mlp(9, 9), rank=0), "`rank` must be at least 1"),
        (lambda: attached(mlp(9, 9), alpha=0), "`alpha` must be above 0"),
        (lambda: attached(mlp(9, 9), "layer.0"), "did you mean `layers.0`"),
        (lambda: attached(nn.Sequential(mlp(9, 9), nn.LayerNorm(9)), "1"), "no layer at `1`"),
        (lambda: attached(attached(mlp(9, 9))), "no adapter yet"),
        (lambda: nn.LoRA(mlp(9, 9), key=None), "`base` must be a Linear"),
        (lambda: nn.LoRA(nn.Dense(9), key=None), "a sized Dense"),
        (lambda: attached(nn.Conv2d(1, 9, 2, key=KEY)), r"at most 4 for the layer, whose weight is \(9, 1, 2, 2\)"),
        (lambda: nn.SpectralNorm(attached(mlp(9, 9).layers[0]), key=KEY), "`weight` is computed"),
        (lambda: nn.merge_lora(mlp(9, 9)), "no adapters to merge"),
        (lambda: nn.save_lora(mlp(9, 9), "unwritten"), "no adapters to save"),
        (lambda: nn.load_lora(mlp(4, 2), FIXTURE), r"shape \(2, 3\) at `layers.0`, but the model's has \(2, 4\)"),
    ],
)
def test_misuse(call, message):
    with pytest.raises(fs.Error, match=message):
        call()


@pytest.mark.slow
@pytest.mark.parametrize("family", ["gpt2", "llama"])
def test_a_language_model_is_tuned_and_generates(family, tmp_path):
    with fs.eager():
        if family == "gpt2":
            config = models.GPT2Config(vocab_size=16, n_embd=64, n_layer=1, n_head=2, n_positions=32)
        else:
            sizes = {"hidden_size": 64, "intermediate_size": 80, "num_hidden_layers": 1, "num_attention_heads": 2}
            config = models.LlamaConfig(vocab_size=16, **sizes)
        base = (models.GPT2 if family == "gpt2" else models.Llama)(config, key=fs.random.key(0))
    tokens, start = (np.arange(16)[:, None] + np.arange(9)) % 16, quantized(base, "nf4") if family == "llama" else base
    options = {"loss": nn.cross_entropy, "optimizer": fs.optim.AdamW(1e-2), "epochs": 100}
    model, _ = nn.fit(
        attached(start, "*", "*.wte" if family == "gpt2" else "*.embed_tokens"),
        (tokens[:, :-1], tokens[:, 1:]),
        **options,
    )
    assert models.generate(model, [3, 4, 5], 4).tolist() == [6, 7, 8, 9]
    assert_holds(model, start)

    nn.save_lora(model, tmp_path / "adapters")
    tuned = nn.load_lora(base, tmp_path / "adapters")
    models.save_pretrained(nn.merge_lora(tuned), tmp_path)
    np.testing.assert_allclose(models.from_pretrained(tmp_path)(tokens), tuned(tokens), atol=1e-3)


@pytest.mark.slow
def test_the_example(tmp_path):
    script = Path(__file__).parents[2] / "examples" / "lora.py"
    output = subprocess.run([sys.executable, script], cwd=tmp_path, capture_output=True, text=True, check=True).stdout
    found = re.findall(r"accuracy ([\d.]+)% -> ([\d.]+)%, merged within (\S+);", output)
    assert len(found) == 2 and (tmp_path / "lora.png").exists()
    assert all(float(before) < 50 and float(after) > 95 and float(gap) < 1e-3 for before, after, gap in found)

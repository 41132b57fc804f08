"""ResNet gives transformers' answers, gradients and running statistics."""

import numpy as np
import pytest
import torch
import transformers

import fusile as fs
from fusile import models, nn
from fusile.models import from_pretrained
from tests.models import tiny

SIZES = {"embedding_size": 8, "hidden_sizes": [12, 20], "depths": [2, 1], "num_labels": 5}
SMALLEST = {"hidden_sizes": [16], "depths": [1], "downsample_in_first_stage": True}


def saved(folder, architecture="ResNetForImageClassification", dtype=torch.float32, **options):
    transformers.logging.disable_progress_bar()
    torch.manual_seed(0)
    model = tiny.randomised(getattr(transformers, architecture)(transformers.ResNetConfig(**SIZES | options)))
    for name, statistic in model.named_buffers():
        if "running" in name:
            statistic += torch.rand(statistic.shape) - 0.5
    model.to(dtype).save_pretrained(folder)
    return model.float()


def pixels(*shape):
    return np.random.default_rng(0).standard_normal(shape, np.float32)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"hidden_act": "silu", "downsample_in_bottleneck": True, "num_channels": 1},
        {"layer_type": "basic", "hidden_act": "gelu", "hidden_sizes": [8, 8]},
        {"downsample_in_first_stage": True, "hidden_sizes": [8, 10], "dtype": torch.bfloat16},
        {"num_labels": 0, "dtype": torch.float16},
    ],
    ids=str,
)
def test_each_option_gives_transformers_logits(options, tmp_path):
    reference, x = saved(tmp_path, **options), pixels(2, options.get("num_channels", 3), 29, 36)
    tiny.assert_close(from_pretrained(tmp_path)(x), tiny.logits(reference, x))


def test_a_model_without_a_head_gives_features(tmp_path):
    x = pixels(2, 3, 29, 36)
    expected, model = saved(tmp_path, "ResNetModel")(torch.tensor(x)), from_pretrained(tmp_path)
    tiny.assert_close(model(x.astype(np.float64)), expected.last_hidden_state.detach().numpy())
    tiny.assert_close(model.pool(model(x)), expected.pooler_output.detach().numpy()[..., 0, 0])


def test_compiled(target, tmp_path):
    reference, x = saved(tmp_path, **SMALLEST), pixels(2, 3, 18, 13)
    tiny.assert_close(np.asarray(fs.jit(from_pretrained(tmp_path))(x)), tiny.logits(reference, x))


@pytest.mark.slow
def test_one_program_serves_every_batch_and_size(tmp_path):
    reference = saved(tmp_path, hidden_sizes=[12, 64])
    program = fs.jit(from_pretrained(tmp_path)).compile(fs.Spec(("B", 3, "H", "W"), "float32"))
    for x in pixels(2, 3, 29, 36), pixels(1, 3, 1, 1), pixels(3, 3, 64, 7):
        tiny.assert_close(program(x), tiny.logits(reference, x))


@pytest.mark.parametrize(
    "options", [{**SMALLEST, "layer_type": "basic"}, pytest.param({}, marks=pytest.mark.slow)], ids=str
)
def test_a_training_pass_gives_transformers_gradients_and_statistics(options, tmp_path):
    reference, x = saved(tmp_path, **options).train(), pixels(3, 3, 20, 24)
    reference(torch.tensor(x)).logits.sin().sum().backward()

    def loss(model):
        logits, model = nn.apply(model, x)
        return np.sin(logits).sum(), model

    gradients, after = fs.grad(loss, has_aux=True)(from_pretrained(tmp_path))
    found, expected = nn.parameters(gradients), {path: p.grad.numpy() for path, p in reference.named_parameters()}
    assert found.keys() == expected.keys()
    tiny.assert_close(*(np.concatenate([each[path].ravel() for path in found]) for each in (found, expected)))
    for path, array in nn.arrays(after).items():
        tiny.assert_close(array, reference.state_dict()[path].numpy())


def test_a_fresh_model_has_the_paths_of_a_loaded_one(tmp_path):
    saved(tmp_path)
    loaded = from_pretrained(tmp_path)
    fresh = models.ResNetForImageClassification(loaded.config, key=fs.random.key(0))
    assert fs.tree.structure(fresh) == fs.tree.structure(loaded)
    assert 0 < fresh(pixels(1, 3, 16, 16)).std() < 1


def test_bad_input():
    model = models.ResNet(models.ResNetConfig(**SIZES), key=fs.random.key(0))
    for call, message in [
        (lambda: model(np.zeros((1, 3, 8, 8), np.uint8)), "must be floats"),
        (lambda: model(pixels(1, 8, 8, 3)), "moveaxis"),
        (lambda: model(pixels(3, 8, 8)), r"pixels\[None\]"),
        (lambda: model(pixels(1, 3, 0, 8)), "empty"),
        (lambda: models.ResNetConfig(depths=(1, 2)), "one number for each stage"),
        (lambda: models.ResNetConfig(depths=(1,), hidden_sizes=(3,)), "4 or more"),
        (lambda: models.ResNetConfig(layer_type="wide"), "`layer_type` must be one of"),
    ]:
        with pytest.raises(fs.Error, match=message):
            call()


@pytest.mark.pretrained
def test_resnet_50():
    name, x = "microsoft/resnet-50", pixels(1, 3, 224, 224)
    model, reference = from_pretrained(name), transformers.AutoModelForImageClassification.from_pretrained(name)
    tiny.assert_close(fs.jit(model)(x), tiny.logits(reference, x))
    assert model.config.id2label[281] == "tabby, tabby cat"

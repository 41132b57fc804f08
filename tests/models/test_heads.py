"""A trained encoder takes a new head, and then saves."""

import dataclasses

import numpy as np
import pytest
import torch
import transformers

import fusile as fs
from fusile import models, nn
from tests.models import tiny
from tests.models.test_saving import BERT, RESNET

KEY = fs.random.key(0)


def loaded(folder, head, **options):
    kind = getattr(transformers, head)
    tiny.randomised(kind(kind.config_class(**BERT if "Bert" in head else RESNET))).save_pretrained(folder)
    return models.from_pretrained(folder, **options)


@pytest.mark.parametrize(
    ("old", "new", "trunk"),
    [
        ("BertModel", "BertForTokenClassification", "bert"),
        ("BertForMaskedLM", "BertForSequenceClassification", "bert"),  # It has no pooler.
        ("BertForSequenceClassification", "BertForSequenceClassification", "bert"),
        ("ResNetForImageClassification", "ResNetForImageClassification", "resnet"),
    ],
)
def test_the_trunk_is_kept_and_transformers_reads_the_result(old, new, trunk, tmp_path):
    start = loaded(tmp_path / "old", old)
    model = models.with_head(start, getattr(models, new), ["a", "b", "c"], key=KEY)
    kept = nn.arrays(getattr(model, trunk))
    assert all(kept[path] is array for path, array in nn.arrays(getattr(start, trunk, start)).items())
    models.save_pretrained(model, tmp_path / "new")
    reference, report = getattr(transformers, new).from_pretrained(tmp_path / "new", output_loading_info=True)
    assert not report["missing_keys"] and reference.config.id2label == {0: "a", 1: "b", 2: "c"}
    x = tiny.tokens() if trunk == "bert" else np.ones((1, 3, 16, 16), np.float32)
    tiny.assert_close(model(x), reference(torch.tensor(x)).logits.detach().numpy())


def test_the_head_has_the_dtype_of_the_trunk(tmp_path):
    model = models.with_head(loaded(tmp_path, "BertModel", dtype="float16"), models.BertForMaskedLM, key=KEY)
    assert {array.dtype.name for array in nn.arrays(model).values()} == {"float16"}


def test_a_trunk_that_was_put_under_other_labels_saves(tmp_path):
    bert = loaded(tmp_path, "BertModel")
    fresh = models.BertForSequenceClassification(dataclasses.replace(bert.config, num_labels=5), key=KEY)
    models.save_pretrained(model := nn.replace(fresh, bert=bert), tmp_path)
    assert np.array_equal(models.from_pretrained(tmp_path)(tiny.tokens()), model(tiny.tokens()))


def test_mistakes(tmp_path):
    bert, head = loaded(tmp_path, "BertModel"), models.BertForSequenceClassification
    for arguments, message in [
        ((bert.pooler, head), "takes a BERT or a ResNet"),
        ((bert, models.ResNet), "A Bert cannot become ResNet"),
        ((bert, "classifier"), "cannot become 'classifier'"),
        ((bert, head, "ab"), "number of classes or a list of their names"),
        ((bert, head, -1), "`num_labels` must be an integer from 0"),
        ((nn.replace(bert, {"embeddings.LayerNorm": nn.LayerNorm(8, 0.5)}), head), "change the head first"),
    ]:
        with pytest.raises(fs.Error, match=message):
            models.with_head(*arguments, key=KEY)


@pytest.mark.parametrize("kind", [models.Bert, models.BertForMaskedLM, models.ResNetForImageClassification])
def test_an_encoder_is_built_only_from_its_own_config(kind):
    with pytest.raises(fs.Error, match="Config, but was given a GPT2Config"):
        kind(models.GPT2Config(), key=KEY)

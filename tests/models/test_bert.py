"""BERT and its heads give transformers' answers and gradients."""

import numpy as np
import pytest
import torch
import transformers
from safetensors.numpy import load_file, save_file

import fusile as fs
from fusile import models, nn
from fusile.models import from_pretrained
from tests.models import tiny

SIZES = {
    "vocab_size": tiny.VOCABULARY,
    "hidden_size": 24,
    "intermediate_size": 40,
    "num_hidden_layers": 2,
    "num_attention_heads": 3,
    "max_position_embeddings": 16,
}
TOKENS = tiny.tokens(3) * (np.arange(11) != 2)  # The padding token's embedding gets no gradient.
MASK = (np.arange(11) < np.array([[11], [4], [8]])).astype(np.int64)
TYPES = np.tile(np.arange(11) // 6, (3, 1))


def saved(folder, architecture="BertModel", dtype=torch.float32, **options):
    transformers.logging.disable_progress_bar()
    torch.manual_seed(0)
    model = tiny.randomised(getattr(transformers, architecture)(transformers.BertConfig(**SIZES | options)))
    model.to(dtype).save_pretrained(folder)
    return model.to(torch.promote_types(dtype, torch.float32))


def answers(reference, *arrays):
    with torch.no_grad():
        return [x.numpy() for x in reference(*map(torch.tensor, arrays)).to_tuple() if isinstance(x, torch.Tensor)]


def edit_tensors(folder, change):
    save_file(change(load_file(folder / "model.safetensors")), folder / "model.safetensors")


@pytest.mark.parametrize(
    ("architecture", "options"),
    [
        ("BertModel", {}),
        ("BertModel", {"hidden_act": "relu", "layer_norm_eps": 0.01, "type_vocab_size": 5, "pad_token_id": None}),
        ("BertModel", {"is_decoder": True}),
        ("BertModel", {"dtype": torch.bfloat16}),
        ("BertModel", {"dtype": torch.float64}),
        ("BertForMaskedLM", {"dtype": torch.float16}),
        ("BertForMaskedLM", {"tie_word_embeddings": False, "hidden_act": "gelu_new"}),
        ("BertForPreTraining", {}),
        ("BertForSequenceClassification", {}),
        ("BertForSequenceClassification", {"num_labels": 1}),
        ("BertForTokenClassification", {"num_labels": 12}),
    ],
    ids=str,
)
def test_each_head_and_option_gives_transformers_answer(architecture, options, tmp_path):
    reference, model = saved(tmp_path, architecture, **options), from_pretrained(tmp_path)
    for arrays in (TOKENS,), (TOKENS, MASK, TYPES):
        tiny.assert_close(model(*arrays), answers(reference, *arrays)[0])


def test_the_inputs_may_be_one_dict(tmp_path):
    saved(tmp_path)
    model, batch = from_pretrained(tmp_path), {"token_type_ids": TYPES, "input_ids": TOKENS, "attention_mask": MASK}
    for call in model, model.embed:
        np.testing.assert_array_equal(call(batch), call(TOKENS, MASK, TYPES))


def test_question_answering_gives_starts_and_ends(tmp_path):
    reference = saved(tmp_path, "BertForQuestionAnswering")
    for found, expected in zip(from_pretrained(tmp_path)(TOKENS, MASK), answers(reference, TOKENS, MASK), strict=True):
        tiny.assert_close(found, expected)


def test_one_program_serves_every_batch_and_length(target, tmp_path):
    reference, spec = saved(tmp_path, num_hidden_layers=1), fs.Spec(("B", "T"), "int64")
    program = fs.jit(from_pretrained(tmp_path)).compile(spec, spec, spec)
    for batch, length in (3, 11), (1, 1):
        arrays = [x[:batch, :length].copy() for x in (TOKENS, MASK, TYPES)]
        tiny.assert_close(np.asarray(program(*arrays)), answers(reference, *arrays)[0])
    with pytest.raises(fs.Error, match="context holds 16 tokens, but it was given 17"):
        program(*[np.ones((1, 17), np.int64)] * 3)


def test_pooling(tmp_path):
    reference, model = saved(tmp_path), from_pretrained(tmp_path)
    states, pooled = answers(reference, TOKENS, MASK)
    tiny.assert_close(model.pool(model(TOKENS, MASK)), pooled)
    texts = [rows[mask == 1] for rows, mask in zip(states, MASK)]
    for pooling, formula in {"mean": lambda x: x.mean(0), "max": lambda x: x.max(0), "cls": lambda x: x[0]}.items():
        expected = np.stack(list(map(formula, texts)))
        tiny.assert_close(model.embed(TOKENS, MASK, pooling=pooling, normalize=False), expected)
        unit = expected / np.linalg.norm(expected, axis=1, keepdims=True)
        tiny.assert_close(model.embed(TOKENS, MASK, pooling=pooling), unit)
    assert not model.embed(TOKENS, 0 * MASK).any()
    tiny.assert_close(model.embed(TOKENS), model.embed(TOKENS, np.ones_like(MASK)))


@pytest.mark.slow
@pytest.mark.parametrize("architecture", ["BertForMaskedLM", "BertForSequenceClassification"])
def test_gradients(architecture, tmp_path):
    reference = saved(tmp_path, architecture, num_hidden_layers=1)
    reference(*map(torch.tensor, (TOKENS, MASK, TYPES))).logits.sin().sum().backward()
    expected = {path: parameter.grad.numpy() for path, parameter in reference.named_parameters()}
    found = nn.arrays(fs.grad(lambda model: np.sin(model(TOKENS, MASK, TYPES)).sum())(from_pretrained(tmp_path)))
    assert found.keys() == expected.keys()
    tiny.assert_close(*(np.concatenate([each[path].ravel() for path in found]) for each in (found, expected)))


def test_the_first_published_files_load(tmp_path):
    """They have TensorFlow's names, both pretraining heads, the tied matrix twice, and the positions."""
    reference = saved(tmp_path, "BertForPreTraining")

    def age(tensors):
        tensors["cls.predictions.decoder.weight"] = tensors["bert.embeddings.word_embeddings.weight"]
        tensors["bert.embeddings.position_ids"] = np.arange(16)[None]
        return {k.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta"): x for k, x in tensors.items()}

    edit_tensors(tmp_path, age)
    tiny.edit_config(tmp_path, architectures=["BertForMaskedLM"], directionality="bidi", pooler_fc_size=768)
    model = from_pretrained(tmp_path)
    tiny.assert_close(model(TOKENS), answers(reference, TOKENS)[0])
    assert "cls.predictions.decoder.weight" not in nn.arrays(model)
    tiny.edit_config(tmp_path, "architectures")
    tiny.assert_close(from_pretrained(tmp_path)(TOKENS), answers(reference.bert, TOKENS)[0])


def test_classes_are_named_by_their_numbers(tmp_path):
    saved(tmp_path, "BertForTokenClassification", id2label={n: f"class {n}" for n in range(12)})
    assert from_pretrained(tmp_path).config.id2label == tuple(f"class {n}" for n in range(12))


def test_an_early_config_with_two_placeholders_for_any_number_of_classes(tmp_path):
    reference = saved(tmp_path, "BertForTokenClassification", num_labels=3)
    tiny.edit_config(tmp_path, num_labels=3, id2label={"0": "LABEL_0", "1": "LABEL_1"}, language="english", cell={})
    model = from_pretrained(tmp_path)
    assert model.config.id2label is None
    tiny.assert_close(model(TOKENS), answers(reference, TOKENS)[0])


def test_a_fresh_head_takes_a_trained_model_and_drops_out_with_a_key(tmp_path):
    saved(tmp_path)
    bert, key = from_pretrained(tmp_path), fs.random.key(0)
    model = nn.replace(models.BertForSequenceClassification(bert.config, key=key), bert=bert)
    tiny.assert_close(model(TOKENS), model.classifier(bert.pool(bert(TOKENS))))
    assert not np.allclose(nn.apply(model, TOKENS, key=key)[0], model(TOKENS))


def test_a_quantised_model_is_near(tmp_path):
    saved(tmp_path, "BertForMaskedLM", hidden_size=96, intermediate_size=64)
    model = from_pretrained(tmp_path)
    tiny.assert_close(nn.quantize(model, "int8")(TOKENS), model(TOKENS), 0.2)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"position_embedding_type": "relative_key"}, "`position_embedding_type` is 'relative_key'"),
        ({"add_cross_attention": True}, "`add_cross_attention`"),
        ({"num_attention_heads": 5}, "multiple of num_attention_heads"),
        ({"id2label": {"0": "a", "2": "b"}}, "not the class 1"),
        ({"id2label": {"0": "a"}, "num_labels": 2}, "names 1 classes"),
        ({"architectures": ["BertForMultipleChoice"]}, "BertForMultipleChoice"),
        ({"architectures": ["BertForSequenceClassification"]}, "lacks the tensor `bert.pooler.dense.weight`"),
    ],
    ids=str,
)
def test_bad_configs(options, message, tmp_path):
    saved(tmp_path, "BertForTokenClassification")
    tiny.edit_config(tmp_path, **options)
    with pytest.raises(fs.Error, match=message):
        from_pretrained(tmp_path)


def test_bad_calls(tmp_path):
    saved(tmp_path, "BertForTokenClassification")
    model = from_pretrained(tmp_path).bert
    for call, message in [
        (lambda: model(TOKENS[0]), r"tokens\[None\]"),
        (lambda: model(TOKENS + tiny.VOCABULARY), "word_embeddings.*ids from 0 to 66"),
        (lambda: model(TOKENS, MASK[:, 1:]), "`attention_mask` has the shape"),
        (lambda: model(TOKENS, 2 * MASK), "1 at each token"),
        (lambda: model(TOKENS, MASK, TYPES[:2]), "`token_type_ids` has the shape"),
        (lambda: model(TOKENS, MASK, 2 * TYPES), "token_type_embeddings.*ids from 0 to 1"),
        (lambda: model({"input_ids": TOKENS, "mask": MASK}), "but has .'input_ids', 'mask'"),
        (lambda: model({"input_ids": TOKENS}, MASK), "put those in the dict"),
        (lambda: model.embed(TOKENS, pooling="sum"), "`pooling` must be one of"),
        (lambda: model.pool(model(TOKENS)), "without a pooler"),
    ]:
        with pytest.raises(fs.Error, match=message):
            call()


@pytest.mark.pretrained
def test_minilm():
    name = "sentence-transformers/all-MiniLM-L6-v2"
    texts = ["A cat sits on the mat.", "A kitten is resting on a small rug by the door.", "Interest rates rose."]
    batch = transformers.AutoTokenizer.from_pretrained(name)(texts, padding=True, return_tensors="np")
    arrays, model = (batch["input_ids"], batch["attention_mask"]), from_pretrained(name)
    tiny.assert_close(fs.jit(model)(*arrays), answers(transformers.AutoModel.from_pretrained(name), *arrays)[0])
    cat, kitten, rates = fs.jit(model.embed)(*arrays)
    assert cat @ kitten > 0.4 > 0.2 > cat @ rates

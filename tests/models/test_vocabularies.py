"""Tokenizers from the files that came before tokenizer.json, against transformers'."""

import json
import string

import pytest
import transformers
from tokenizers import pre_tokenizers

import fusile as fs
from fusile import models

TEXTS = ["Ab naïve 日本 ab, <new> x<pad>!", " ab[MASK] <|endoftext|>\n", ""]
WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "日", "ab", "Ab", ",", *string.ascii_lowercase]
WORDS += [f"##{letter}" for letter in string.ascii_lowercase]
BYTES = [*sorted(pre_tokenizers.ByteLevel.alphabet()), "ab", "Ġab", "<|endoftext|>"]


def write(folder, kind, **files):
    files |= {"config": {"model_type": kind}}
    if kind == "bert":
        (folder / "vocab.txt").write_text("\n".join(WORDS) + "\n", "utf-8", newline="\r\n")
    else:
        files["vocab"] = {token: number for number, token in enumerate(BYTES)}
        (folder / "merges.txt").write_text("#version: 0.2\na b\nĠ ab\n", "utf-8")
    for name, contents in files.items():
        (folder / f"{name}.json").write_text(json.dumps(contents))


@pytest.mark.parametrize(
    ("kind", "files"),
    [
        ("bert", {}),
        ("bert", {"tokenizer_config": {"do_lower_case": False}, "added_tokens": {"<new>": len(WORDS)}}),
        ("bert", {"tokenizer_config": {"strip_accents": False, "tokenize_chinese_chars": False}}),
        ("gpt2", {}),
        ("gpt2", {"tokenizer_config": {"add_prefix_space": True, "add_bos_token": True}}),
        ("gpt2", {"added_tokens": {"<pad>": 260, "<new>": 259}, "special_tokens_map": {"pad_token": "<pad>"}}),
        ("gpt2", {"tokenizer_config": {"added_tokens_decoder": {"259": {"content": "<new>", "lstrip": True}}}}),
    ],
)
def test_a_vocabulary_gives_transformers_tokens(kind, files, tmp_path):
    write(tmp_path, kind, **files)
    tokenizer, reference = models.load_tokenizer(tmp_path), transformers.AutoTokenizer.from_pretrained(tmp_path)
    for text in TEXTS:
        tokens = reference.encode(text)
        assert tokenizer.encode(text) == tokens
        assert tokenizer.decode(tokens) == reference.backend_tokenizer.decode(tokens)
    if kind == "bert":
        pair, expected = tokenizer.backend.encode("a", "b c"), reference("a", "b c")
        assert (pair.ids, pair.type_ids) == (expected["input_ids"], expected["token_type_ids"])


@pytest.mark.parametrize(
    ("kind", "files", "message"),
    [
        ("qwen2", {}, "has no tokenizer.json"),
        ("bert", {"tokenizer_config": {"tokenizer_class": "BertJapaneseTokenizer"}}, "has no tokenizer.json"),
        ("bert", {"tokenizer_config": {"do_basic_tokenize": False}}, "`do_basic_tokenize` are not supported"),
        ("gpt2", {"added_tokens": {"<new>": 300}}, "'<new>' cannot have the id 300"),
    ],
)
def test_a_vocabulary_that_does_not_say_enough(kind, files, message, tmp_path):
    write(tmp_path, kind, **files)
    with pytest.raises(fs.Error, match=message):
        models.load_tokenizer(tmp_path)


@pytest.mark.parametrize(
    ("kind", "file", "text", "message"),
    [
        ("gpt2", "merges.txt", "", "merges.txt is empty"),
        ("gpt2", "vocab.json", '{"a": "1"}', "the id of 'a' in vocab.json is not an integer"),
        ("bert", "vocab.txt", "[UNK] \n", r"vocab.txt has no line \[UNK\]"),
    ],
)
def test_a_damaged_vocabulary(kind, file, text, message, tmp_path):
    write(tmp_path, kind)
    (tmp_path / file).write_text(text)
    with pytest.raises(fs.Error, match=message):
        models.load_tokenizer(tmp_path)


def test_a_vocabulary_is_saved_beside_a_model(tmp_path):
    write(tmp_path, "gpt2")
    model = models.GPT2(models.GPT2Config(vocab_size=259, n_embd=4, n_head=1, n_layer=1), key=fs.random.key(0))
    models.save_pretrained(model, tmp_path / "new", tokenizer_from=tmp_path)
    assert models.load_tokenizer(tmp_path / "new").encode(" ab<|endoftext|>") == [257, 258]

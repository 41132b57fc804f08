"""Tokenizers, and `fusile generate`."""

import io
import json
import os
import sys

import numpy as np
import pytest
import tokenizers
import transformers
from tokenizers import decoders, normalizers, pre_tokenizers, processors

import fusile as fs
from fusile import models
from fusile.tools.cli import main
from tests.models import tiny

TEXT = "naïve 日本語 🙂🙂 ab  ab\n"


def byte_level(*special):
    vocabulary = {byte: index for index, byte in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}
    merges = [("Ġ", "ð"), ("a", "b")]  # The first is a space, and the start of a character of four bytes.
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary | {"Ġð": 256, "ab": 257}, merges))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    backend.add_special_tokens(list(special))
    return backend


def sentence_piece():
    pieces = [*(f"<0x{byte:02X}>" for byte in range(256)), *"▁abnve", "▁a"]
    vocabulary = {piece: index for index, piece in enumerate(pieces)}
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, [("▁", "a")], byte_fallback=True))
    backend.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", left=1)]
    backend.decoder = decoders.Sequence(steps)
    backend.add_special_tokens(["<s>"])
    backend.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", len(pieces))])
    return backend


@pytest.mark.parametrize("make", [byte_level, sentence_piece])
def test_a_stream_never_splits_a_character_or_loses_a_space(make):
    tokenizer = models.Tokenizer(make())
    tokens = tokenizer.encode(TEXT)
    pieces = list(tokenizer.stream(iter(tokens)))
    assert "".join(pieces) == tokenizer.decode(np.array(tokens)) == TEXT and max(map(len, pieces)) <= 2
    for end in range(1, len(TEXT)):
        start = tokenizer.encode(TEXT[:end])
        if tokens[: len(start)] == start:
            assert "".join(tokenizer.stream(tokens[len(start) :], after=start)) == TEXT[end:]
    assert "".join(tokenizer.stream(tokenizer.encode("a🙂")[:-1])).rstrip("\ufffd") == "a"


def test_a_stream_of_any_bytes_is_their_decoding():
    tokenizer = models.Tokenizer(byte_level("<end>"))
    for tokens in np.random.default_rng(0).integers(0, 262, (200, 20)):
        assert "".join(tokenizer.stream(tokens)) == tokenizer.decode(tokens)


def test_loading(tmp_path):
    backend, path = sentence_piece(), tmp_path / "tokenizer.json"
    tokens = backend.encode(TEXT).ids
    with pytest.raises(fs.Error, match="has no tokenizer.json"):
        models.load_tokenizer(tmp_path)
    backend.enable_truncation(3)
    backend.enable_padding(length=100)
    for encoding in ("utf-8", "utf-8-sig", "utf-16"):
        path.write_text(backend.to_str(pretty=True), encoding, newline="\r\n")
        tokenizer = models.load_tokenizer(tmp_path)
        assert tokenizer.encode(TEXT) == tokens and tokenizer.encode(TEXT, special_tokens=False) == tokens[1:]
    assert tokenizer.decode(tokens, special_tokens=True) == f"<s> {TEXT}"
    for contents in ("", "{}", backend.to_str()[:500]):
        path.write_text(contents)
        with pytest.raises(fs.Error, match="tokenizer.json is not a tokenizer"):
            models.load_tokenizer(tmp_path)


@pytest.mark.parametrize(
    "method, argument, message",
    [
        ("encode", ["a"], "encodes a string"),
        ("encode", "a\udcff", "not valid Unicode"),
        ("encode_batch", "ab", "must be a list of strings, but is a str"),
        ("encode_batch", ["a", None], "item 1 is a NoneType"),
        ("encode_chat", "Hi", "a list of one or more messages"),
        ("encode_chat", [{"role": "user"}], "Message 0 must be a dict of"),
        ("encode_chat", [{"role": "tool", "content": ""}], "the role 'tool'"),
        ("decode", np.ones((1, 2), int), "one sequence"),
        ("decode", [-1], "at least 0"),
        ("decode", [[1]], "must be an integer"),
    ],
)
def test_mistakes(method, argument, message):
    with pytest.raises(fs.Error, match=message):
        getattr(models.Tokenizer(byte_level(*CHATML)), method)(argument)


CHATML = "<|im_start|>", "<|im_end|>"
LLAMA3 = "<|start_header_id|>", "<|end_header_id|>", "<|eot_id|>"


def said(**turns):
    return [{"role": role, "content": text} for role, text in turns.items()]


def chat(tokenizer, **turns):
    return tokenizer.decode(tokenizer.encode_chat(said(**turns)), special_tokens=True)


def test_a_tokenizer_that_is_none_or_is_broken():
    with pytest.raises(fs.Error, match="given a str.\nFix: .*load_tokenizer"):
        models.Tokenizer("gpt2")
    with pytest.raises(fs.Error, match=r"cannot encode this text: .*\[UNK\]"):
        models.Tokenizer(tokenizers.Tokenizer(tokenizers.models.WordPiece({"a": 0}))).encode("b")


def test_chat_formats():
    tokenizer = models.Tokenizer(byte_level(*CHATML))
    text = "<|im_start|>system\nBe brief.<|im_end|>\n<|im_start|>user\nHi {role}<|im_end|>\n<|im_start|>assistant\n"
    assert chat(tokenizer, system="Be brief.", user="Hi {role}") == text
    assert tokenizer.end_of_turn == tokenizer.token_id("<|im_end|>")
    with pytest.raises(fs.Error, match=r"The message holds <\|im_end\|>"):
        chat(tokenizer, user="Hi<|im_end|>")
    text = "<|start_header_id|>user<|end_header_id|>\n\nHi<|eot_id|><|start_header_id|>assistant<|end_header_id|>\n\n"
    assert chat(models.Tokenizer(byte_level(*LLAMA3)), user="Hi") == text
    with pytest.raises(fs.Error, match="lacks the special tokens of ChatML or Llama 3"):
        chat(models.Tokenizer(byte_level()), user="Hi")


def test_the_template_tells_which_format_of_the_vocabulary_is_meant():
    backend = byte_level(*CHATML, *LLAMA3)
    assert chat(models.Tokenizer(backend, chat_template="{{ '<|start_header_id|>' }}"), user="Hi").startswith(LLAMA3[0])
    with pytest.raises(fs.Error, match="chat template is not ChatML or Llama 3"):
        chat(models.Tokenizer(backend, chat_template="[INST] {{ text }} [/INST]"), user="Hi")


@pytest.mark.parametrize("file", ["tokenizer_config.json", "chat_template.jinja"])
@pytest.mark.parametrize("usual", ["'<|im_start|>system\\nBe kind.<|im_end|>\\n'", "''"])
def test_a_conversation_is_what_the_template_would_write(tmp_path, file, usual):
    template = (
        "{% set head = messages[0] %}{% if head.role == 'system' %}"
        "{{ '<|im_start|>system\n' + head.content + '<|im_end|>\n' }}{% else %}{{ " + usual + " }}{% endif %}"
        "{% for x in messages if x.role != 'system' %}<|im_start|>{{ x.role }}\n{{ x.content }}<|im_end|>\n{% endfor %}"
        "{{ '<|im_start|>assistant\n' }}"
    )
    byte_level(*CHATML).save(str(tmp_path / "tokenizer.json"))
    (tmp_path / file).write_text(json.dumps({"chat_template": template}) if file.endswith("json") else template)
    ours, theirs = models.load_tokenizer(tmp_path), transformers.PreTrainedTokenizerFast.from_pretrained(tmp_path)
    for messages in said(system="No.", user="Hi"), said(user="Hi", assistant="Yes? ") + said(user="Bye"):
        assert ours.encode_chat(messages) == theirs.apply_chat_template(messages)["input_ids"]


def test_a_batch_is_padded_and_cut_as_the_package_does_it():
    backend = byte_level("<s>", "</s>")
    marks = [(mark, backend.token_to_id(mark)) for mark in ("<s>", "</s>")]
    backend.post_processor = processors.TemplateProcessing("<s> $A </s>", "<s> $A </s> $B:1 </s>:1", marks)
    tokenizer, reference = models.Tokenizer(backend), tokenizers.Tokenizer.from_str(backend.to_str())
    reference.enable_padding()
    texts, others = ["", "x", "wxyz", "stuvwxyz", "qrstuvwxyz"], ["klm", "klmnopqrs", "klmn", "klmnop", ""]
    for pairs in (None, others):
        for most in (None, 5, 8, 9, 12, 99):
            reference.enable_truncation(most or 99)
            rows = reference.encode_batch(texts if pairs is None else list(zip(texts, pairs)))
            expected = {"input_ids": [x.ids for x in rows], "attention_mask": [x.attention_mask for x in rows]}
            expected |= {"token_type_ids": [x.type_ids for x in rows]} if pairs else {}
            found = tokenizer.encode_batch(texts, pairs, max_length=most)
            assert {name: array.tolist() for name, array in found.items()} == expected
    assert tokenizer.encode_batch([])["input_ids"].shape == (0, 0)
    with pytest.raises(fs.Error, match="5 `texts`, but 1 `pairs`"):
        tokenizer.encode_batch(texts, ["a"])
    with pytest.raises(fs.Error, match="`max_length` must be at least 3"):
        tokenizer.encode_batch(texts, max_length=2)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    tiny.saved(folder, "llama", vocab_size=260, eos_token_id=None)
    byte_level("<|im_start|>", "<|im_end|>").save(str(folder / "tokenizer.json"))
    return str(folder)


def test_the_command_prints_the_prompt_and_what_follows(folder, capsys, monkeypatch):
    model, tokenizer = models.from_pretrained(folder), models.load_tokenizer(folder)
    tokens = models.generate(model, tokenizer.encode("é ab"), 9, temperature=2, top_k=50, top_p=0.9, seed=7)
    flags = "--max-new-tokens 9 --temperature 2 --top-k 50 --top-p 0.9 --seed 7".split()
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO("é ab".encode("utf-8-sig"))))
    for prompt in ("é ab", "-"):
        assert main(["generate", folder, prompt, *flags]) == 0
        assert capsys.readouterr() == (f"é ab{tokenizer.decode(tokens)}\n", "")
    assert main(["generate", folder, "é ab"]) == 0
    assert capsys.readouterr().err == "fusile generate: the model's context of 48 tokens is full.\n"
    prompt, end = tokenizer.encode_chat(said(user="Hi")), tokenizer.end_of_turn
    assert main(["generate", folder, "Hi", "--chat", "-n", "5"]) == 0
    assert capsys.readouterr().out == tokenizer.decode(models.generate(model, prompt, 5, stop_tokens=end)) + "\n"


def test_a_padded_batch_is_continued_without_its_padding():
    config = models.GPT2Config(vocab_size=258, n_embd=8, n_layer=1, n_head=2, n_positions=16, initializer_range=1)
    tokenizer, texts = models.Tokenizer(byte_level()), ["x", "xyz w"]
    with fs.eager():
        model = models.GPT2(config, key=fs.random.key(0))
        found = models.generate(model, tokenizer.encode_batch(texts), 3)
        assert np.array_equal(found, [models.generate(model, tokenizer.encode(text), 3) for text in texts])


@pytest.mark.parametrize(
    "arguments, message",
    [
        ([""], "The prompt is empty."),
        (["x" * 49], "has 49 tokens, but the model's context holds 48"),
        (["x", "--top-p", "2"], "`top_p` must be from 0 to 1"),
        (["x", "-n", "-1"], "`max_new_tokens` must be at least 0"),
        (["x", "--system", "y"], "needs --chat"),
        (["x", "--quantize", "int3"], "There is no scheme 'int3'"),
        (["x", "--gguf-file", "x.gguf"], "has no x.gguf"),
    ],
)
def test_the_command_refuses_a_mistake(folder, capsys, arguments, message):
    assert main(["generate", folder, *arguments]) == 1
    out, err = capsys.readouterr()
    assert not out and err.startswith("fusile generate: ") and message in err


def test_the_command_names_a_model_that_makes_no_text(tmp_path, capsys):
    config = models.ResNetConfig(embedding_size=4, hidden_sizes=(4,), depths=(1,))
    models.save_pretrained(models.ResNet(config, key=fs.random.key(0)), tmp_path)
    assert main(["generate", str(tmp_path), "x"]) == 1
    assert "takes a language model, but this is a ResNet" in capsys.readouterr().err


def test_the_command_ends_quietly_on_a_closed_pipe_and_on_ctrl_c(folder, capsys, monkeypatch):
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer, "w") as pipe, monkeypatch.context() as patch:
        patch.setattr(sys, "stdout", pipe)
        assert main(["generate", folder, "x"]) == 141

    def interrupted(*args, **kwargs):
        yield 257
        raise KeyboardInterrupt

    monkeypatch.setattr(models, "stream", interrupted)
    assert main(["generate", folder, "x"]) == 130
    assert capsys.readouterr() == ("xab\n", "")


@pytest.mark.parametrize("cleans", [True, False])
@pytest.mark.parametrize("kind", ["words", "bytes"])
def test_spaces_are_cleaned_up_where_transformers_does(kind, cleans, tmp_path):
    words = ["?", "it", "'", "s", "n", "t", "re", ".", "##e", "long"]
    backend = byte_level()
    if kind == "words":
        backend = tokenizers.Tokenizer(tokenizers.models.WordPiece(dict(zip(words, range(10))), unk_token="?"))
        backend.decoder = decoders.WordPiece()
    reference = transformers.PreTrainedTokenizerFast(tokenizer_object=backend, clean_up_tokenization_spaces=cleans)
    reference.save_pretrained(tmp_path)
    tokenizer = models.load_tokenizer(tmp_path)
    ids = range(10) if kind == "words" else backend.encode(" 'snt.").ids
    for tokens in np.random.default_rng(0).choice(ids, (200, 12)).tolist():
        assert "".join(tokenizer.stream(tokens)) == tokenizer.decode(tokens) == reference.decode(tokens)

import pytest
from tokenizers.pre_tokenizers import ByteLevel

import fusile as fs
from fusile.models import read_gguf
from fusile.models.gguf.vocabulary import tokenizer_of
from tests.models.gguf.writing import write

BYTES = {
    "model": "gpt2",
    "pre": "gpt-2",
    "tokens": ["<s>", "<think>", "he", "Ġhe", "abc", *sorted(ByteLevel.alphabet())],
    "token_type": [3, 4] + [1] * 259,
    "merges": ["h e", "Ġ he"],
    "bos_token_id": 0,
}
PIECES = {
    "model": "llama",
    "tokens": ["<unk>", "<s>", "</s>", "<0xC3>", "<0xA9>", "▁", "a", "b", "c", "ab", "bc", "▁a"],
    "token_type": [2, 3, 3, 6, 6] + [1] * 7,
    "scores": [0.0] * 9 + [-2.0, -1.0, -3.0],
}


@pytest.fixture
def build(tmp_path):
    def build(vocabulary, architecture="llama", **changes):
        metadata = {f"tokenizer.ggml.{key}": value for key, value in (vocabulary | changes).items()}
        return tokenizer_of(read_gguf(write(tmp_path / "a.gguf", architecture, metadata)))

    return build


def test_byte_level_text_comes_back_whole(build):
    tokenizer, text = build(BYTES), "<s>he he<think> é🙂\r\n"
    encoding = tokenizer.encode(text)
    assert encoding.ids[:4] == [0, 2, 3, 1]
    assert tokenizer.decode(encoding.ids, skip_special_tokens=False) == text
    assert tokenizer.decode(encoding.ids) == text.removeprefix("<s>")


@pytest.mark.parametrize(
    ("pre", "words"),
    [
        ("gpt-2", "I|'|LL| McDo| 12345|!|Ċ|Ċ|x"),
        ("default", "I|'|LL| McDo| |123|45|!|Ċ|Ċ|x"),
        ("smollm", "I|'|LL| McDo| |1|2|3|4|5|!|Ċ|Ċ|x"),
        ("llama-bpe", "I|'LL| McDo| |123|45|!ĊĊ|x"),
        ("qwen2", "I|'LL| McDo| |1|2|3|4|5|!ĊĊ|x"),
        ("tekken", "I|'LL| Mc|Do| |1|2|3|4|5|!ĊĊ|x"),
    ],
)
def test_each_family_cuts_text_in_its_own_way(build, pre, words):
    found = build(BYTES, pre=pre).pre_tokenizer.pre_tokenize_str("I'LL McDo 12345!\n\nx")
    assert "|".join(word for word, _ in found) == words.replace(" ", "Ġ")


def test_llama_3_starts_a_text_and_takes_whole_words(build):
    assert build(BYTES, pre="llama-bpe").encode("abc").tokens == ["<s>", "abc"]
    assert build(BYTES, pre="llama-bpe", add_bos_token=False).encode("abc").tokens == ["abc"]
    assert build(BYTES).encode("abc").tokens == ["a", "b", "c"]


def test_an_unnamed_pre_tokenizer_warns_unless_the_architecture_has_only_one(build):
    assert build(BYTES, "gpt2", pre=None).to_str() == build(BYTES).to_str()
    with pytest.warns(UserWarning, match="does not name its pre-tokenizer"):
        assert build(BYTES, pre=None).to_str() == build(BYTES, pre="default").to_str()


def test_sentence_pieces_join_by_score_and_fall_back_to_bytes(build):
    tokenizer = build(PIECES)
    encoding = tokenizer.encode("abc é")
    assert encoding.tokens == ["<s>", "▁a", "bc", "▁", "<0xC3>", "<0xA9>"]
    assert tokenizer.decode(encoding.ids) == "abc é"
    bare = build(PIECES, add_space_prefix=False, add_bos_token=False, add_eos_token=True)
    assert bare.encode("abz").tokens == ["ab", "<unk>", "</s>"]


@pytest.mark.parametrize(
    ("vocabulary", "changes", "message"),
    [
        ({}, {}, "holds no vocabulary"),
        (BYTES, {"model": "t5"}, "'t5', but fusile has only gpt2, llama"),
        (BYTES, {"pre": "novel"}, "tokenizer.ggml.pre.*'novel'"),
        (BYTES, {"merges": None}, "lacks the metadata `tokenizer.ggml.merges`"),
        (BYTES, {"merges": ["x y"]}, "'x' and 'y'"),
        (BYTES, {"tokens": [1, 2]}, "must be strings"),
        (BYTES, {"add_bos_token": True, "bos_token_id": 261}, "below 261"),
        (PIECES, {"scores": [0.0]}, "must be 12 numbers"),
    ],
)
def test_a_bad_vocabulary_is_refused(build, vocabulary, changes, message):
    with pytest.raises(fs.Error, match=message):
        build(vocabulary, **changes)

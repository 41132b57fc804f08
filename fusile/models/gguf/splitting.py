"""How each family of byte-level vocabularies cuts text into words. A GGUF file gives only a name for this."""

from __future__ import annotations

from typing import NamedTuple


class Splitting(NamedTuple):
    patterns: tuple[str, ...]
    """Each cuts, around its matches, the pieces that the one before it left."""
    takes_whole_words: bool = False
    """A word that is in the vocabulary is one token, wherever the merges would lead."""
    starts_with_bos: bool = False
    composes: bool = False
    """Text is first put in Unicode's composed form."""


_SPACES = r"\s+(?!\S)|\s+"
_GPT2 = r"'(?:[stmd]|re|ve|ll)| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|" + _SPACES
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_WORDS = r"'(?i:[stmd]|re|ve|ll)|" + _LEAD + r"\p{L}+"
_CASED_WORDS = f"{_LEAD}{_UPPER}*{_LOWER}+|{_LEAD}{_UPPER}+{_LOWER}*"


def _by_lines(words: str, most_digits: int, after_marks: str = r"\r\n") -> tuple[str]:
    """Words, groups of digits, punctuation with the line breaks after it, other line breaks, and spaces."""
    return (rf"{words}|\p{{N}}{{1,{most_digits}}}| ?[^\s\p{{L}}\p{{N}}]+[{after_marks}]*|\s*[\r\n]+|{_SPACES}",)


_FAMILIES = {
    "default": Splitting((r"[\p{P}$+<=>^~|]+", _GPT2, r"\p{N}+", "[0-9]{3}")),
    "gpt-2 phi-2": Splitting((_GPT2,)),
    "mpt olmo": Splitting((_GPT2,), composes=True),
    "smollm starcoder refact codeshell": Splitting((r"\p{N}", _GPT2)),
    "llama-bpe llama3 llama-v3 falcon3": Splitting(_by_lines(_WORDS, 3), takes_whole_words=True, starts_with_bos=True),
    "dbrx smaug-bpe": Splitting(_by_lines(_WORDS, 3)),
    "qwen2 deepseek-r1-qwen": Splitting(_by_lines(_WORDS, 1), composes=True),
    "stablelm2": Splitting(_by_lines(_WORDS, 1)),
    "tekken": Splitting(_by_lines(_CASED_WORDS, 1, r"\r\n/"), takes_whole_words=True, starts_with_bos=True),
}

SPLITTINGS = {name: splitting for names, splitting in _FAMILIES.items() for name in names.split()}

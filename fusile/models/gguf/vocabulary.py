"""A tokenizer from the vocabulary in a GGUF file: byte-level BPE, or SentencePiece's."""

from __future__ import annotations

import warnings

import numpy as np
from gguf import TokenType
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

from fusile.models.gguf.files import GGUFFile
from fusile.models.gguf.metadata import REQUIRED, Metadata
from fusile.models.gguf.splitting import SPLITTINGS, Splitting
from fusile.nn.errors import bad_value

_SPACE = "\N{LOWER ONE EIGHTH BLOCK}"
_SPLITTING_OF_ARCHITECTURE = {"gpt2": "gpt-2", "qwen2": "qwen2", "qwen3": "qwen2"}


def tokenizer_of(file: GGUFFile) -> Tokenizer:
    metadata = Metadata(file, "tokenizer.ggml.")
    if not metadata.strings("tokens", []):
        raise bad_value(f"{file.path} holds no vocabulary.", "load the tokenizer of the model that it was made from.")
    tokens = metadata.strings("tokens")
    types = metadata.numbers("token_type", len(tokens), np.full(len(tokens), TokenType.NORMAL))
    ids = {token: index for index, token in enumerate(tokens)}
    if metadata.choice("model", ("gpt2", "llama")) == "gpt2":
        splitting = _splitting(file, metadata)
        tokenizer = _byte_level(metadata, ids, splitting)
        starts, usual = splitting.starts_with_bos, {}
    else:
        tokenizer = _sentence_piece(metadata, tokens, ids)
        starts, usual = True, {"bos": 1, "eos": 2}

    for kind in (TokenType.UNKNOWN, TokenType.CONTROL, TokenType.USER_DEFINED):
        whole = [tokens[index] for index in np.flatnonzero(types == kind)]
        tokenizer.add_tokens([AddedToken(x, normalized=False, special=kind != TokenType.USER_DEFINED) for x in whole])
    marks = {
        name: _token_id(metadata, name, tokens, usual.get(name, REQUIRED))
        for name, default in (("bos", starts), ("eos", False))
        if metadata.flag(f"add_{name}_token", default)
    }
    tokenizer.post_processor = processors.TemplateProcessing(
        single=[part for part in ("bos", "$A", "eos") if part in marks or part == "$A"],
        special_tokens=[{"id": name, "ids": [index], "tokens": [tokens[index]]} for name, index in marks.items()],
    )
    return tokenizer


def _token_id(metadata: Metadata, name: str, tokens: list[str], usual: int) -> int:
    key, kind = f"{name}_token_id", f"an integer below {len(tokens):,}"
    default = usual if usual is REQUIRED or usual < len(tokens) else REQUIRED
    return metadata.get(key, default, kind, lambda x: type(x) is int and 0 <= x < len(tokens))


def _splitting(file: GGUFFile, metadata: Metadata) -> Splitting:
    usual = _SPLITTING_OF_ARCHITECTURE.get(Metadata(file, "general.").text("architecture", ""), "default")
    if usual == "default" and metadata.text("pre", None) is None:
        cause = f"{file.path} does not name its pre-tokenizer, so text may be cut otherwise than in training."
        warnings.warn(f"{cause}\nFix: convert the model again.", stacklevel=2)
    return SPLITTINGS[metadata.choice("pre", SPLITTINGS, usual)]


def _byte_level(metadata: Metadata, ids: dict[str, int], splitting: Splitting) -> Tokenizer:
    metadata.require("add_space_prefix", False)
    merges = [merge.partition(" ")[::2] for merge in metadata.strings("merges")]
    for left, right in merges:
        if left not in ids or right not in ids or left + right not in ids:
            raise metadata.error("merges", f"{left!r} and {right!r}, or what they make, are not in the vocabulary")
    tokenizer = Tokenizer(models.BPE(ids, merges, ignore_merges=splitting.takes_whole_words))
    if splitting.composes:
        tokenizer.normalizer = normalizers.NFC()
    cuts = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in splitting.patterns]
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.Sequence([*cuts, to_bytes]), decoders.ByteLevel()
    return tokenizer


def _sentence_piece(metadata: Metadata, tokens: list[str], ids: dict[str, int]) -> Tokenizer:
    """SentencePiece joins the neighbours that make the token of the best score, so the scores order the merges."""
    scores = metadata.numbers("scores", len(tokens), np.zeros(len(tokens)))
    ranked = [tokens[index] for index in np.argsort(-scores.astype(np.float64), kind="stable").tolist()]
    merges = [(x[:cut], x[cut:]) for x in ranked for cut in range(1, len(x)) if x[:cut] in ids and x[cut:] in ids]
    unknown = tokens[_token_id(metadata, "unknown", tokens, 0)]
    tokenizer = Tokenizer(models.BPE(ids, merges, unk_token=unknown, fuse_unk=True, byte_fallback=True))
    inward = [normalizers.Replace(" ", _SPACE)]
    outward = [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    if metadata.flag("add_space_prefix", True):
        inward.append(normalizers.Prepend(_SPACE))
        outward.append(decoders.Strip(" ", left=1))
    tokenizer.normalizer, tokenizer.decoder = normalizers.Sequence(inward), decoders.Sequence(outward)
    return tokenizer

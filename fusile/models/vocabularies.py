"""The tokenizers of GPT-2 and BERT from their plain vocabularies, for a model that is older than tokenizer.json."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from tokenizers import AddedToken, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

import fusile as fs
from fusile.models.sources import Source, read_json, read_text
from fusile.nn.errors import bad_value

_SPECIAL = {
    "gpt2": dict.fromkeys(("bos_token", "eos_token", "unk_token"), "<|endoftext|>"),
    "bert": {f"{role}_token": f"[{role.upper()}]" for role in ("unk", "sep", "pad", "cls", "mask")},
}
_ROLES = "bos", "eos", "unk", "sep", "pad", "cls", "mask"
_EDGES = "single_word", "lstrip", "rstrip", "normalized"


def tokenizer_in(source: Source, fix: str) -> Tokenizer | None:
    """None for any other kind: such files alone do not say how a text is cut."""
    config = _options(source, "config.json")
    if str(config.get("model_type")) not in _SPECIAL:
        return None
    settings = _options(source, "tokenizer_config.json")
    name = settings.get("tokenizer_class") or config.get("tokenizer_class") or config["model_type"]
    if (kind := str(name).removesuffix("Fast").removesuffix("Tokenizer").lower()) not in _SPECIAL:
        return None
    if "added_tokens_decoder" not in settings:  # It took the place of two files.
        added = {number: {"content": token} for token, number in _options(source, "added_tokens.json").items()}
        settings |= _options(source, "special_tokens_map.json") | {"added_tokens_decoder": added}
    files = ("vocab.json", "merges.txt") if kind == "gpt2" else ("vocab.txt",)
    if len(paths := [path for path in map(source.find, files) if path is not None]) < len(files):
        return None
    settings = _SPECIAL[kind] | settings
    try:
        tokenizer = (_byte_level if kind == "gpt2" else _word_piece)(settings, *paths)
        _add_tokens(tokenizer, settings)
        before, after = ("cls", "sep") if kind == "bert" else (_if_added(settings, "bos"), _if_added(settings, "eos"))
        _surround(tokenizer, *(role and _token(settings[f"{role}_token"]).content for role in (before, after)))
    except fs.Error:
        raise
    except Exception as error:  # The package raises no narrower class.
        raise bad_value(f"The vocabulary of {source} makes no tokenizer: {error}.", fix) from None
    return tokenizer


def _options(source: Source, file: str) -> dict[str, Any]:
    return {} if (path := source.find(file)) is None else read_json(path)


def _byte_level(settings: dict[str, Any], vocabulary: Path, merges: Path) -> Tokenizer:
    lines = [line for line in read_text(merges).split("\n") if not line.startswith("#version")]
    ids, pairs = read_json(vocabulary), [tuple(line.split()) for line in lines if line.strip()]
    if not pairs:
        raise ValueError(f"{merges.name} is empty")
    if strays := [token for token, number in ids.items() if type(number) is not int]:
        raise ValueError(f"the id of {strays[0]!r} in {vocabulary.name} is not an integer")
    tokenizer = Tokenizer(models.BPE(ids, pairs))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=settings.get("add_prefix_space", False))
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer


def _word_piece(settings: dict[str, Any], vocabulary: Path) -> Tokenizer:
    if settings.get("never_split") or not settings.get("do_basic_tokenize", True):
        raise ValueError("`never_split` and `do_basic_tokenize` are not supported")
    ids = {line: number for number, line in enumerate(read_text(vocabulary).removesuffix("\n").split("\n"))}
    if (unknown := _token(settings["unk_token"]).content) not in ids:
        raise ValueError(f"{vocabulary.name} has no line {unknown}")
    tokenizer = Tokenizer(models.WordPiece(ids, unk_token=unknown))
    tokenizer.normalizer = normalizers.BertNormalizer(
        handle_chinese_chars=settings.get("tokenize_chinese_chars", True),
        strip_accents=settings.get("strip_accents"),
        lowercase=settings.get("do_lower_case", True),
    )
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.BertPreTokenizer(), decoders.WordPiece()
    return tokenizer


def _token(entry: str | dict[str, Any], special: bool = True) -> AddedToken:
    fields: dict[str, Any] = {"content": entry} if isinstance(entry, str) else entry
    return AddedToken(fields["content"], special=special, **{name: fields[name] for name in _EDGES if name in fields})


def _add_tokens(tokenizer: Tokenizer, settings: dict[str, Any]) -> None:
    named = [settings.get(f"{role}_token") for role in _ROLES] + (settings.get("additional_special_tokens") or [])
    special = {token.content: token for token in map(_token, filter(None, named))}
    for number, entry in sorted(settings["added_tokens_decoder"].items(), key=lambda item: int(item[0])):
        token = _token(entry, bool(special.pop(entry["content"], None) or entry.get("special")))
        tokenizer.add_tokens([token])
        if tokenizer.token_to_id(token.content) != int(number):
            raise ValueError(f"the added token {token.content!r} cannot have the id {number}")
    tokenizer.add_tokens(list(special.values()))


def _if_added(settings: dict[str, Any], role: str) -> str | None:
    return role if settings.get(f"add_{role}_token") else None


def _surround(tokenizer: Tokenizer, before: str | None, after: str | None) -> None:
    """Put these tokens around each text. The second of a pair has the token type 1, and only the one after it."""
    marks = {name: token for name, token in (("before", before), ("after", after)) if token}
    start, end = (["before"] if before else []), (["after"] if after else [])
    tokenizer.post_processor = processors.TemplateProcessing(
        single=[*start, "$A", *end],
        pair=[*start, "$A", *end, *(f"{part}:1" for part in ("$B", *end))],
        special_tokens=[{"id": name, "ids": [tokenizer.token_to_id(x)], "tokens": [x]} for name, x in marks.items()],
    )

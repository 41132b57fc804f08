"""From text to a model's tokens, and back."""

from __future__ import annotations

import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from fusile.models.chat import format_of, formats_in
from fusile.models.gguf.files import read_gguf
from fusile.models.gguf.locating import gguf_paths
from fusile.models.gguf.metadata import Metadata
from fusile.models.sources import Source, read_json, read_text, source_of
from fusile.models.spacing import closed_up, closed_up_pieces
from fusile.nn.checks import whole
from fusile.nn.errors import bad_type, bad_value, optional
from fusile.nn.tensor_files import Location

_CLEAN_UP = "clean_up_tokenization_spaces"
_UNFINISHED = "\N{REPLACEMENT CHARACTER}"


def load_tokenizer(
    name_or_folder: Location, *, revision: str | None = None, gguf_file: Location | None = None
) -> Tokenizer:
    """That of the model which `from_pretrained` gives for these arguments, from tokenizer.json or a vocabulary."""
    tokenizers = optional("tokenizers", "A tokenizer", extra="models")
    if paths := gguf_paths(name_or_folder, revision, gguf_file):
        file = read_gguf(next(paths))
        from fusile.models.gguf.vocabulary import tokenizer_of  # It needs both optional packages.

        return Tokenizer(tokenizer_of(file), chat_template=Metadata(file, "tokenizer.").text("chat_template", None))
    source = source_of(name_or_folder, revision)
    backend = _backend_in(source, tokenizers)
    # As in transformers, BPE keeps its spaces whatever the settings say, since it has those of the text itself.
    cleans = not isinstance(backend.model, tokenizers.models.BPE) and _settings(source).get(_CLEAN_UP)
    template = _template_in(source) if formats_in(backend) else None
    return Tokenizer(backend, chat_template=template, clean_up_spaces=bool(cleans))


def _backend_in(source: Source, tokenizers: Any) -> Any:
    fix = "write one with transformers: AutoTokenizer.from_pretrained(name).save_pretrained(folder)."
    if (path := source.find("tokenizer.json")) is None:
        from fusile.models.vocabularies import tokenizer_in  # It needs the optional package.

        if (backend := tokenizer_in(source, fix)) is not None:
            return backend
        path = source.require("tokenizer.json", fix=fix)  # It tells a missing file from a missing network.
    text = read_text(path)
    try:
        return tokenizers.Tokenizer.from_buffer(text.encode())
    except ValueError as error:
        raise bad_value(f"{path} is not a tokenizer: {error}.", "correct it, or download it again.") from None


def _settings(source: Source) -> dict[str, Any]:
    return {} if (path := source.find("tokenizer_config.json")) is None else read_json(path)


def _template_in(source: Source) -> str | None:
    """Older folders keep it among the tokenizer's settings, alone or in a list of several."""
    template = _settings(source).get("chat_template")
    if isinstance(template, list):
        template = next(
            (x.get("template") for x in template if isinstance(x, dict) and x.get("name") == "default"), None
        )
    if isinstance(template, str):
        return template
    return None if (path := source.find("chat_template.jinja")) is None else read_text(path)


class Tokenizer:
    """A tokenizer of the `tokenizers` package, which is its `backend`, set neither to cut nor to pad a text.

    With `clean_up_spaces`, decoded text has no space before a full stop, around an apostrophe, and the like.
    """

    def __init__(self, backend: Any, *, chat_template: str | None = None, clean_up_spaces: bool = False) -> None:
        if not hasattr(backend, "no_truncation"):
            cause = f"A Tokenizer wraps a tokenizers.Tokenizer, but was given a {type(backend).__name__}."
            raise bad_type(cause, "for a model's own, call fusile.models.load_tokenizer.")
        backend.no_truncation()
        backend.no_padding()
        self.backend, self.chat_template, self._cleans = backend, chat_template, clean_up_spaces

    def encode(self, text: str, *, special_tokens: bool = True) -> list[int]:
        """With `special_tokens`, it adds those that the model expects around a text, such as one that starts it."""
        return self._encoded([_text(text)], special_tokens)[0].ids

    def encode_batch(
        self, texts: Iterable[str], pairs: Iterable[str] | None = None, *, max_length: int | None = None
    ) -> dict[str, np.ndarray]:
        """A model's inputs: "input_ids", padded on the right, and "attention_mask", each of shape (batch, T).

        `pairs` has a second text for each, which "token_type_ids" then marks. A row that would have more than
        `max_length` tokens loses the end of its text, or of the longer of its two.
        """
        columns = [_texts("texts", texts)] if pairs is None else [_texts("texts", texts), _texts("pairs", pairs)]
        if len(columns[0]) != len(columns[-1]):
            raise bad_value(f"There are {len(columns[0])} `texts`, but {len(columns[-1])} `pairs`.")
        room = sys.maxsize
        if max_length is not None:
            special = self.backend.num_special_tokens_to_add(pairs is not None)
            room = whole("max_length", max_length, special + len(columns)) - special
        encoded = (self._encoded(column, False) for column in columns)
        rows = [self.backend.post_process(*_shortened(parts, room)) for parts in zip(*encoded)]
        fields = {"input_ids": "ids", "attention_mask": "attention_mask", "token_type_ids": "type_ids"}
        arrays = {name: _padded([getattr(row, field) for row in rows]) for name, field in fields.items()}
        if pairs is None:  # A language model takes none.
            del arrays["token_type_ids"]
        return arrays

    def encode_chat(self, messages: Sequence[Mapping[str, str]]) -> list[int]:
        """The prompt that asks for the next answer. Each message has a "role" and its "content"."""
        return self.encode(format_of(self.backend, self.chat_template).text_of(messages))

    @property
    def end_of_turn(self) -> int:
        """The token that ends an answer in a conversation."""
        return self.backend.token_to_id(format_of(self.backend, self.chat_template).marks[-1])

    def decode(self, tokens: Iterable[int], *, special_tokens: bool = False) -> str:
        """The text, which shows the special tokens only if asked to. An id beyond the vocabulary has none."""
        text = self.backend.decode(list(_ids(tokens)), skip_special_tokens=not special_tokens)
        return closed_up(text) if self._cleans else text

    def stream(self, tokens: Iterable[int], *, after: Iterable[int] = ()) -> Iterator[str]:
        """The text of `tokens` in pieces, each as soon as its characters are whole.

        `after` is the tokens that come before, which decide whether the first word starts with a space.
        """
        pieces = self._pieces(tokens, after)
        return closed_up_pieces(pieces) if self._cleans else pieces

    def token_id(self, token: str) -> int | None:
        """The id of an entry in the vocabulary, such as "<|im_end|>", or None."""
        return self.backend.token_to_id(_text(token))

    def _encoded(self, texts: list[str], special_tokens: bool) -> list[Any]:
        """One at a time, since the backend's `encode_batch` starts threads that make it warn at every later fork."""
        try:
            return [self.backend.encode(text, add_special_tokens=special_tokens) for text in texts]
        except Exception as error:  # The package raises no narrower class.
            raise bad_value(f"The tokenizer cannot encode this text: {error}.", "check its files.") from None

    def _pieces(self, tokens: Iterable[int], after: Iterable[int]) -> Iterator[str]:
        # The last piece's tokens are decoded again with the new ones, since a token alone may lose its space.
        window = list(_ids(after))
        settled, shown = len(window), self.backend.decode(window).rstrip(_UNFINISHED)
        for token in _ids(tokens):
            window.append(token)
            text = self.backend.decode(window)
            if piece := text.rstrip(_UNFINISHED)[len(shown) :]:
                yield piece
                shown += piece
                if not text.endswith(_UNFINISHED):
                    window = self._context(window, settled)
                    settled, shown = len(window), self.backend.decode(window)
        if rest := self.backend.decode(window)[len(shown) :]:
            yield rest

    def _context(self, window: list[int], settled: int) -> list[int]:
        """The tokens from `settled` on, unless they start in the middle of a character that the prompt began."""
        return window if self.decode(window[settled:]).startswith(_UNFINISHED) else window[settled:]


def _text(text: Any) -> str:
    if not isinstance(text, str):
        fix = "for several, call encode_batch." if isinstance(text, list | tuple) else None
        raise bad_type(f"A tokenizer encodes a string, but this is a {type(text).__name__}.", fix)
    try:
        text.encode()
    except UnicodeEncodeError as error:
        cause = f"The text is not valid Unicode: it has {text[error.start]!a} at position {error.start}."
        raise bad_value(cause, "convert it to UTF-8.") from None
    return text


def _texts(name: str, texts: Any) -> list[str]:
    if isinstance(texts, str) or not isinstance(texts, Iterable):
        raise bad_type(f"`{name}` must be a list of strings, but is a {type(texts).__name__}.")
    found = list(texts)
    for number, text in enumerate(found):
        if not isinstance(text, str):
            raise bad_type(f"`{name}` must be a list of strings, but item {number} is a {type(text).__name__}.")
    return [_text(text) for text in found]


def _shortened(parts: Sequence[Any], room: int) -> Sequence[Any]:
    """One or two encodings, cut to so many tokens in all. The backend's own setting would reach other threads."""
    for number, part in enumerate(sorted(parts, key=len)):
        part.truncate(room // (len(parts) - number))
        room -= len(part)
    return parts


def _padded(rows: list[list[int]]) -> np.ndarray:
    array = np.zeros((len(rows), max(map(len, rows), default=0)), np.int64)
    for line, row in zip(array, rows):
        line[: len(row)] = row
    return array


def _ids(tokens: Any) -> Iterator[int]:
    if not isinstance(tokens, Iterable) or isinstance(tokens, str) or getattr(tokens, "ndim", 1) != 1:
        raise bad_type("A tokenizer decodes one sequence of tokens.", "pass a list of integers, or one row of a batch.")
    return (min(whole("token", token, 0), 2**32 - 1) for token in tokens)

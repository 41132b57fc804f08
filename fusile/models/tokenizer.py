"""From text to a model's tokens, and back."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any

from fusile.models.gguf.files import read_gguf
from fusile.models.gguf.locating import gguf_path
from fusile.models.sources import read_bytes, source_of
from fusile.nn.checks import whole
from fusile.nn.errors import bad_type, bad_value, optional
from fusile.nn.tensor_files import Location

_UNFINISHED = "\N{REPLACEMENT CHARACTER}"


def load_tokenizer(
    name_or_folder: Location, *, revision: str | None = None, gguf_file: Location | None = None
) -> Tokenizer:
    """That of the model which `from_pretrained` gives for these arguments, from tokenizer.json or a vocabulary."""
    tokenizers = optional("tokenizers", "A tokenizer", extra="models")
    if gguf := gguf_path(name_or_folder, revision, gguf_file):
        file = read_gguf(gguf)
        from fusile.models.gguf.vocabulary import tokenizer_of  # It needs both optional packages.

        return Tokenizer(tokenizer_of(file))
    fix = "write one with transformers: AutoTokenizer.from_pretrained(name).save_pretrained(folder)."
    source = source_of(name_or_folder, revision)
    if (path := source.find("tokenizer.json")) is None:
        from fusile.models.vocabularies import tokenizer_in  # It needs the optional package.

        if (backend := tokenizer_in(source, fix)) is not None:
            return Tokenizer(backend)
        path = source.require("tokenizer.json", fix=fix)  # It tells a missing file from a missing network.
    try:
        return Tokenizer(tokenizers.Tokenizer.from_buffer(read_bytes(path).removeprefix(b"\xef\xbb\xbf")))
    except ValueError as error:
        raise bad_value(f"{path} is not a tokenizer: {error}.", "correct it, or download it again.") from None


class Tokenizer:
    """A tokenizer of the `tokenizers` package, which is its `backend`, set neither to cut nor to pad a text."""

    def __init__(self, backend: Any) -> None:
        backend.no_truncation()
        backend.no_padding()
        self.backend = backend

    def encode(self, text: str, *, special_tokens: bool = True) -> list[int]:
        """With `special_tokens`, it adds those that the model expects around a text, such as one that starts it."""
        if not isinstance(text, str):
            raise bad_type(f"A tokenizer encodes a string, but this is a {type(text).__name__}.")
        try:
            text.encode()
        except UnicodeEncodeError as error:
            cause = f"The text is not valid Unicode: it has {text[error.start]!a} at position {error.start}."
            raise bad_value(cause, "convert it to UTF-8.") from None
        return self.backend.encode(text, add_special_tokens=special_tokens).ids

    def decode(self, tokens: Iterable[int], *, special_tokens: bool = False) -> str:
        """The text, which shows the special tokens only if asked to. An id beyond the vocabulary has none."""
        return self.backend.decode(list(_ids(tokens)), skip_special_tokens=not special_tokens)

    def stream(self, tokens: Iterable[int], *, after: Iterable[int] = ()) -> Iterator[str]:
        """The text of `tokens` in pieces, each as soon as its characters are whole.

        `after` is the tokens that come before, which decide whether the first word starts with a space.
        """
        # The last piece's tokens are decoded again with the new ones, since a token alone may lose its space.
        window = list(_ids(after))
        settled, shown = len(window), self.decode(window).rstrip(_UNFINISHED)
        for token in _ids(tokens):
            window.append(token)
            text = self.decode(window)
            if piece := text.rstrip(_UNFINISHED)[len(shown) :]:
                yield piece
                shown += piece
                if not text.endswith(_UNFINISHED):
                    window = self._context(window, settled)
                    settled, shown = len(window), self.decode(window)
        if rest := self.decode(window)[len(shown) :]:
            yield rest

    def token_id(self, token: str) -> int | None:
        """The id of an entry in the vocabulary, such as "<|im_end|>", or None."""
        return self.backend.token_to_id(token)

    def _context(self, window: list[int], settled: int) -> list[int]:
        """The tokens from `settled` on, unless they start in the middle of a character that the prompt began."""
        return window if self.decode(window[settled:]).startswith(_UNFINISHED) else window[settled:]


def _ids(tokens: Any) -> Iterator[int]:
    if not isinstance(tokens, Iterable) or isinstance(tokens, str) or getattr(tokens, "ndim", 1) != 1:
        raise bad_type("A tokenizer decodes one sequence of tokens.", "pass a list of integers, or one row of a batch.")
    return (min(whole("token", token, 0), 2**32 - 1) for token in tokens)

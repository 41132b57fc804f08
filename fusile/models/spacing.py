"""Closing the gaps that a vocabulary of words leaves in decoded text, as `clean_up_tokenization_spaces` asks."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator

_GAPS = " .", " ?", " !", " ,", " ' ", " n't", " 'm", " 's", " 've", " 're"
_SETTLED = re.compile(r".*[^ ]{3}", re.DOTALL)
"""Each gap starts with a space and has at most four characters, so none reaches past the end of this."""


def closed_up(text: str) -> str:
    for gap in _GAPS:
        text = text.replace(gap, gap.strip())
    return text


def closed_up_pieces(pieces: Iterable[str]) -> Iterator[str]:
    """`closed_up` of the whole text. What the next piece could still change waits for it."""
    waiting = ""
    for piece in pieces:
        waiting += piece
        if settled := _SETTLED.match(waiting):
            yield closed_up(settled[0])
            waiting = waiting[settled.end() :]
    if waiting:
        yield closed_up(waiting)

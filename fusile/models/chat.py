"""The common formats of a conversation. A model's own template is code, so a format is known by its special tokens."""

from __future__ import annotations

from typing import NamedTuple

from fusile.models.tokenizer import Tokenizer
from fusile.nn.errors import bad_value


class _Format(NamedTuple):
    name: str
    marks: tuple[str, ...]
    """Its special tokens. The last one ends a turn."""
    turn: str
    opening: str
    """What the model's answer follows."""


_FORMATS = (
    _Format(
        "ChatML", ("<|im_start|>", "<|im_end|>"), "<|im_start|>{role}\n{text}<|im_end|>\n", "<|im_start|>assistant\n"
    ),
    _Format(
        "Llama 3",
        ("<|start_header_id|>", "<|end_header_id|>", "<|eot_id|>"),
        "<|start_header_id|>{role}<|end_header_id|>\n\n{text}<|eot_id|>",
        "<|start_header_id|>assistant<|end_header_id|>\n\n",
    ),
)


def chat_prompt(tokenizer: Tokenizer, message: str, system: str | None = None) -> tuple[list[int], int]:
    """The tokens that ask a model for its answer to `message`, and the token that ends that answer."""
    known = [each for each in _FORMATS if all(tokenizer.token_id(mark) is not None for mark in each.marks)]
    if not known:
        names = " or ".join(each.name for each in _FORMATS)
        cause = f"The vocabulary lacks the special tokens of {names}, and a model's own chat template is never run."
        raise bad_value(cause, "write the conversation out in the model's format, and pass that as a plain prompt.")
    form, turns = known[0], {"user": message} if system is None else {"system": system, "user": message}
    for mark in form.marks:
        if any(mark in text for text in turns.values()):
            cause = f"The message holds {mark}, which the model would take for part of the conversation's structure."
            raise bad_value(cause, "leave it out, or write the whole conversation as a plain prompt.")
    text = "".join(form.turn.format(role=role, text=text) for role, text in turns.items()) + form.opening
    return tokenizer.encode(text), tokenizer.encode(form.marks[-1], special_tokens=False)[-1]

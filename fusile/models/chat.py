"""The common formats of a conversation. A model's own template is code, so it is searched as text and never run."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from fusile.nn.errors import bad_type, bad_value

_ROLES = "system", "user", "assistant"
_BY_HAND = "write the conversation out in the model's format, and pass that as a plain prompt."


class Format(NamedTuple):
    name: str
    marks: tuple[str, ...]
    """Its special tokens. The last one ends a turn."""
    opening: str
    """What a turn's text follows."""
    between: str
    """What follows the end of a turn."""
    tidy: Callable[[str], str] = str
    system: str | None = None
    """The model's instructions, for a conversation that brings none."""

    def text_of(self, messages: Any) -> str:
        """The conversation, and the opening of the model's answer."""
        turns = _turns(messages)
        for mark in self.marks:
            if any(mark in text for _, text in turns):
                cause = (
                    f"The message holds {mark}, which the model would take for part of the conversation's structure."
                )
                raise bad_value(cause, "leave it out, or write the whole conversation as a plain prompt.")
        if self.system is not None and turns[0][0] != "system":
            turns.insert(0, ("system", self.system))
        said = (self.opening.format(role) + self.tidy(text) + self.marks[-1] + self.between for role, text in turns)
        return "".join(said) + self.opening.format("assistant")


_FORMATS = (
    Format("ChatML", ("<|im_start|>", "<|im_end|>"), "<|im_start|>{}\n", "\n"),
    Format(
        "Llama 3",
        ("<|start_header_id|>", "<|end_header_id|>", "<|eot_id|>"),
        "<|start_header_id|>{}<|end_header_id|>\n\n",
        "",
        str.strip,
    ),
)


def formats_in(vocabulary: Any) -> list[Format]:
    """Those whose special tokens this `tokenizers.Tokenizer` has."""
    return [form for form in _FORMATS if all(vocabulary.token_to_id(mark) is not None for mark in form.marks)]


def format_of(vocabulary: Any, template: str | None) -> Format:
    """The one that the template uses, with the system message that it spells out, if it does."""
    names = " or ".join(form.name for form in _FORMATS)
    if not (possible := formats_in(vocabulary)):
        cause = f"The vocabulary lacks the special tokens of {names}, and a model's own chat template is never run."
        raise bad_value(cause, _BY_HAND)
    if template is None:
        return possible[0]
    for form in possible:
        if form.marks[0] in template:
            # A quote or a brace would mean that the template computes the message.
            plain = re.escape(form.opening.format("system")) + r"""([^'"{}\\<]+)""" + re.escape(form.marks[-1])
            found = re.search(plain, template.replace("\\n", "\n"))
            return form._replace(system=found[1] if found else None)
    raise bad_value(f"The model's chat template is not {names}, and a template is never run.", _BY_HAND)


def _turns(messages: Any) -> list[tuple[str, str]]:
    fix = """pass a list such as [{"role": "user", "content": "Hello"}]."""
    if not isinstance(messages, Sequence) or isinstance(messages, str) or not messages:
        raise bad_type("A conversation is a list of one or more messages.", fix)
    for number, message in enumerate(messages):
        is_plain = isinstance(message, Mapping) and message.keys() == {"role", "content"}
        if not (is_plain and isinstance(message["content"], str)):
            raise bad_type(f"Message {number} must be a dict of only a `role` and a string as its `content`.", fix)
        if message["role"] not in _ROLES:
            raise bad_value(f"Message {number} has the role {message['role']!r}, which is not one of {_ROLES}.")
    return [(message["role"], message["content"]) for message in messages]

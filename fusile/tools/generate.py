"""`fusile generate`: a model's continuation of a prompt, printed as it is made."""

from __future__ import annotations

import argparse
import contextlib
import logging
import sys
from collections.abc import Iterator

from fusile.errors import Error


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", metavar="MODEL", help="a name on the Hugging Face hub, a folder, or a .gguf file")
    add("prompt", metavar="PROMPT", help="the text to continue, or - to read it from standard input")
    add("-n", "--max-new-tokens", type=int, default=256, metavar="N", help="default: 256")
    add("--temperature", type=float, default=0, metavar="T", help="default: 0, which takes the likeliest token")
    add("--top-k", type=int, metavar="K", help="draw from only the K likeliest tokens")
    add("--top-p", type=float, metavar="P", help="draw from only the likeliest tokens that hold this share")
    add("--repetition-penalty", type=float, default=1, metavar="R", help="above 1, it lowers the tokens already used")
    add("--seed", type=int, help="make the draws repeatable")
    add("--chat", action="store_true", help="send the prompt as a message, and print only the answer")
    add("--system", metavar="TEXT", help="with --chat, the instructions that come before the message")
    add("--quantize", metavar="FORMAT", help="convert the weights first, as to int8, bfloat16, q8_0 or q4_0")
    add("--gguf-file", metavar="FILE", help="the GGUF file to load, among those of the folder or the hub's model")
    add("--revision", help="a branch, tag or commit on the hub")
    add("--target", default="cpu", help="such as cuda (default: cpu)")


def run(options: argparse.Namespace) -> None:
    from fusile import models, nn
    from fusile.models.generation import end_tokens, require_language_model
    from fusile.models.sampling import Sampling
    from fusile.nn.checks import whole

    # Mistakes that need no model are found before one is downloaded.
    sampling = {name: getattr(options, name) for name in Sampling._fields}
    Sampling.of(**sampling)
    whole("max_new_tokens", options.max_new_tokens, 0)
    if options.system is not None and not options.chat:
        raise Error("--system is part of a conversation, so it needs --chat.")
    if not (text := _read_prompt() if options.prompt == "-" else options.prompt):
        raise Error("The prompt is empty.")

    origin = {"revision": options.revision, "gguf_file": options.gguf_file}
    with _naming_downloads():
        model = models.from_pretrained(options.model, **origin)
        require_language_model(model)
        tokenizer = models.load_tokenizer(options.model, **origin)
    if options.quantize:
        model = nn.quantize(model, options.quantize)
    prompt, stops = tokenizer.encode(text), None
    if options.chat:
        turns = {"system": options.system, "user": text}
        prompt = tokenizer.encode_chat([{"role": role, "content": x} for role, x in turns.items() if x is not None])
        stops = tokenizer.end_of_turn, *end_tokens(model)
    tokens = models.stream(
        model, prompt, options.max_new_tokens, **sampling, seed=options.seed, stop_tokens=stops, target=options.target
    )
    made: list[int] = []

    def noted() -> Iterator[int]:
        for token in tokens:
            made.append(token)
            yield token

    unprinted = "" if options.chat else text  # It waits for the first token, so that an error comes alone.
    try:
        for piece in tokenizer.stream(noted(), after=() if options.chat else prompt):
            print(unprinted + piece, end="", flush=True)
            unprinted = ""
    except KeyboardInterrupt:
        print()
        raise
    print(unprinted, flush=True)
    if len(prompt) + len(made) == model.context_length:
        print(f"fusile generate: the model's context of {model.context_length:,} tokens is full.", file=sys.stderr)


@contextlib.contextmanager
def _naming_downloads() -> Iterator[None]:
    """The hub's client draws its progress bars only on a terminal. A log gets a line for each file instead."""
    logger, handler = logging.getLogger("fusile.models.sources"), logging.StreamHandler(sys.stderr)
    level = logger.level
    logger.setLevel(level if sys.stderr.isatty() else logging.INFO)
    logger.addHandler(handler)
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)


def _read_prompt() -> str:
    try:
        return sys.stdin.buffer.read().decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise Error(f"Standard input is not UTF-8: {error}.") from None

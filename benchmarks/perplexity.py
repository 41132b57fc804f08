"""How much each quantisation scheme, or a GGUF file, changes a language model's perplexity."""

from __future__ import annotations

import argparse
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import fusile as fs
from fusile.models import from_pretrained, load_tokenizer, perplexity

MODELS = ("openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct")
SCHEMES = ("bfloat16", "float16", "int8", "q8_0", "q6_k", "q5_k", "q5_1", "q5_0", "q4_k", "q4_1", "q4_0", "nf4")


def default_text() -> str:
    """The chapter on types in Python's own help, as running text."""
    return " ".join(topics["types"].split())


def variants(model: Any, schemes: Sequence[str], files: Sequence[Path]) -> Iterator[tuple[str, Any]]:
    yield "as published", model
    for scheme in schemes:
        yield scheme, fs.nn.quantize(model, scheme)
    for file in files:
        yield file.name, from_pretrained(file)


def report(name: str, tokens: Sequence[int], schemes: Sequence[str], files: Sequence[Path]) -> None:
    print(f"\n{name}, on {len(tokens):,} tokens\n\n| Weights | MiB | Perplexity | Change |\n|---|--:|--:|--:|")
    original = None
    for label, model in variants(from_pretrained(name), schemes, files):
        found, size = perplexity(model, tokens), sum(array.nbytes for array in fs.nn.arrays(model).values())
        original = original or found
        print(f"| {label} | {size / 2**20:.0f} | {found:.3f} | {found / original - 1:+.2%} |", flush=True)


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.perplexity", description=__doc__)
    parser.add_argument("models", nargs="*", default=MODELS, metavar="MODEL", help=f"default: {' and '.join(MODELS)}")
    parser.add_argument("--schemes", nargs="*", default=SCHEMES, choices=SCHEMES, help="default: all")
    parser.add_argument("--gguf", nargs="+", default=(), type=Path, metavar="FILE", help="files made from one MODEL")
    parser.add_argument("--text", type=Path, metavar="FILE", help="in UTF-8 (default: a chapter of Python's help)")
    parser.add_argument("--tokens", type=int, default=2049, help="the most to read (default: %(default)s)")
    options = parser.parse_args(arguments)
    if options.gguf and len(options.models) != 1:
        parser.error("--gguf needs the one MODEL that the files were made from")
    if options.tokens < 2:
        parser.error("--tokens must be at least 2")
    try:
        text = options.text.read_text("utf-8-sig") if options.text else default_text()
    except (OSError, UnicodeError) as error:
        parser.error(f"cannot read {options.text} as UTF-8: {error}")
    try:
        for name in options.models:
            report(name, load_tokenizer(name).encode(text)[: options.tokens], options.schemes, options.gguf)
    except fs.Error as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main()

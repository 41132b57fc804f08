"""Printing IR, in colour on a terminal. One set of patterns serves MLIR, LLVM IR and assembly."""

from __future__ import annotations

import re
import sys

from rich.console import Console
from rich.text import Text

_TOKENS = {
    "dim": r"//.*|^\s*[;#] .*|\bloc\(.*\)$",
    "bold blue": r'"(?:fusile|tile)\.\w+"|\b(?:func|scf|cf|arith|math|vector|llvm|ub)\.[\w.]+|^\t[a-z]\w*',
    "green": r'"(?:[^"\\\n]|\\.)*"',
    "cyan": r"%[\w.#]+",
    "bold": r"@[\w.]+|^[\w.]+:",
    "yellow": r"\b(?:tensor|vector|memref)<[^>\n]*>|![a-z][\w.]+|\b(?:u?i\d+|b?f\d+|index|ptr|float|double)\b",
    "magenta": r"(?<![\w.])-?\d[\w.+-]*",
}
"""By style. The first that matches wins."""
_TOKEN = re.compile("|".join(f"({pattern})" for pattern in _TOKENS.values()), re.MULTILINE)


def print_ir(text: str) -> None:
    text = text.rstrip("\n")
    if not sys.stdout.isatty():
        print(text)
        return
    styled, styles = Text(text), list(_TOKENS)
    for token in _TOKEN.finditer(text):
        styled.stylize(styles[(token.lastindex or 1) - 1], *token.span())
    Console().print(styled, soft_wrap=True)

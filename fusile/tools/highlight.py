"""Printing IR, in colour on a terminal. One set of patterns serves MLIR, LLVM IR and every assembly."""

from __future__ import annotations

import re
import sys

_TOKENS = {
    "dim": r"//.*|^\s*# .*|(?:^|(?<=\s)); .*|\bloc\(.*\)$",
    "bold blue": r'"(?:fusile|tile)\.\w+"|\b(?:func|scf|cf|arith|math|vector|llvm|ub|tt|ttg|ttng|amdg)\.[\w.]+'
    r"|^\t[a-z][\w.]*",
    "green": r'"(?:[^"\\\n]|\\.)*"',
    "cyan": r"%[\w.#]+",
    "bold": r"@[\w.]+|^[\w.]+:",
    "yellow": r"\b(?:tensor|vector|memref)<[^>\n]*>|![a-z][\w.]+|\b(?:u?i\d+|b?f\d+|index|ptr|float|double)\b",
    "magenta": r"(?<![\w.])-?\d[\w.+-]*",
}
"""By style. The first that matches wins."""
_TOKEN = re.compile("|".join(f"({pattern})" for pattern in _TOKENS.values()), re.MULTILINE)


def print_ir(text: str, is_python: bool = False) -> None:
    text = text.rstrip("\n")
    if not sys.stdout.isatty():
        print(text)
        return
    from rich.console import Console
    from rich.text import Text

    if is_python:
        from rich.syntax import Syntax  # Pygments is slow to import.

        heading = re.match(r"// .*\n", text)
        code = Syntax("", "python", theme="ansi_dark").highlight(text[heading.end() :] if heading else text)
        Console().print(Text.assemble((heading[0] if heading else "", "dim"), code), soft_wrap=True, end="")
        return
    styled, styles = Text(text), list(_TOKENS)
    for token in _TOKEN.finditer(text):
        styled.stylize(styles[(token.lastindex or 1) - 1], *token.span())
    Console().print(styled, soft_wrap=True)

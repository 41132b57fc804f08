"""Figures as text for people."""

from __future__ import annotations

import io
from collections.abc import Iterable, Sequence


def duration(seconds: float) -> str:
    value, unit = (
        (seconds, "s") if seconds >= 1 else (seconds * 1e3, "ms") if seconds >= 1e-3 else (seconds * 1e6, "µs")
    )
    return f"{figure(value)} {unit}"


def figure(value: float) -> str:
    """About three significant digits."""
    return f"{value:.{2 if value < 10 else 1 if value < 100 else 0}f}"


def table(columns: Sequence[str], rows: Iterable[Sequence[str]], words: int = 1, markdown: bool = False) -> str:
    """The first `words` columns are aligned to the left, and the figures after them to the right."""
    from rich import box  # Every command imports this module, and few draw a table.
    from rich.console import Console
    from rich.table import Table

    drawn = Table(box=box.MARKDOWN if markdown else box.SIMPLE_HEAD, show_edge=markdown, pad_edge=markdown)
    for number, column in enumerate(columns):
        drawn.add_column(column, justify="left" if number < words else "right")
    for row in rows:
        drawn.add_row(*row)
    text = io.StringIO()
    Console(file=text, width=1000, color_system=None, markup=False, emoji=False, force_jupyter=False).print(drawn)
    return "\n".join(line.rstrip() for line in text.getvalue().splitlines() if line.strip())

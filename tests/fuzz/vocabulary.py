"""Reads vocabulary.txt."""

import dataclasses
import re
from pathlib import Path

CHOICE = re.compile(r"\{([^{}]*)\}")


@dataclasses.dataclass(frozen=True)
class Form:
    template: str
    rules: str
    kind: str


def _read():
    """Each form, and how often it is drawn."""
    sections = re.split(r"^\[(\d+) (\w+):.*\]$", Path(__file__).with_suffix(".txt").read_text(), flags=re.MULTILINE)
    forms, weights = [], []
    for share, kind, rows in zip(sections[1::3], sections[2::3], sections[3::3]):
        for row in rows.strip().splitlines():
            template, _, rules = row.partition("  # ")
            first = CHOICE.search(template)
            options = first[1].split("|") if first else [""]
            forms += [Form(_as_call(CHOICE.sub(option, template, 1)), rules, kind) for option in options]
        count = len(forms) - len(weights)
        weights += [int(share) / count] * count
    return forms, weights


def _as_call(template):
    """`SELF` is the first argument of a function, which a method has before its dot."""
    return template.replace("SELF ", "" if template.startswith("X.") else "X, ")


FORMS, WEIGHTS = _read()

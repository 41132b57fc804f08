"""Rewrite the lists of operators at the end of docs/onnx.md from the code."""

import textwrap
from pathlib import Path

import onnx

from fusile.importers.onnx import operators, schemas  # noqa: F401
from fusile.importers.onnx.registry import OPERATORS

PAGE = Path(__file__).parents[1] / "docs" / "onnx.md"
MARK = "<!-- `make docs` writes the rest. -->"


def page() -> str:
    newest = {(schema.domain, schema.name): schema for schema in onnx.defs.get_all_schemas()}
    expanded = {key for key, schema in newest.items() if key not in OPERATORS and schemas.has_body(schema)}
    expanded.discard(("", "Bernoulli"))  # Its body draws random numbers.
    groups = {
        "Built as formulas": set(OPERATORS),
        "Expanded from ONNX's own function bodies": expanded,
        "Missing": newest.keys() - OPERATORS.keys() - expanded,
    }
    parts = [PAGE.read_text("utf-8").partition(MARK)[0] + MARK]
    for title, keys in groups.items():
        names = ", ".join(".".join(filter(None, key)) for key in sorted(keys))
        parts.append(textwrap.fill(f"**{title}:** {names}.", 120))
    return "\n\n".join(parts) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page(), "utf-8")

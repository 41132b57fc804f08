"""Putting text into HTML and SVG so that it stays text."""

from __future__ import annotations

import html
import json
import re
from importlib import resources
from typing import Any

_UNWRITABLE = re.compile("[\x00-\x08\x0b-\x1f\x7f\ud800-\udfff\ufffe\uffff]")
"""What XML forbids, or UTF-8 cannot encode. A path that is not UTF-8 has such characters."""


def escaped(text: str) -> str:
    return html.escape(_UNWRITABLE.sub("\ufffd", text))


def as_script(value: Any) -> str:
    """JSON with no `<`, which alone could end a script element."""
    return json.dumps(value, separators=(",", ":")).replace("<", "\\u003c")


def asset(name: str) -> str:
    return resources.files("fusile.tools.explorer").joinpath(name).read_text("utf-8")

"""What goes before the kernels of a generated module: its imports, and the library functions that they call."""

from __future__ import annotations

import re
from pathlib import Path

_SOURCE = Path(__file__).with_name("library_source.py").read_text()
_DEFINITIONS = {
    match[1] or match[2]: match[0].rstrip()
    for match in re.finditer(r"^(?:@triton\.jit\ndef (\w+)|(\w+) = ).*\n(?:(?: .*)?\n)*", _SOURCE, re.MULTILINE)
}

RESERVED = frozenset({"triton", "tl", "libdevice", *_DEFINITIONS})
"""Every global name that a preamble may define."""


def preamble(body: str) -> str:
    """It ends with two blank lines, so the module is `preamble(body) + body`."""
    used: set[str] = set()
    pending = [body]
    while pending:
        found = _globals_in(pending.pop()) - used
        used |= found
        pending += [_DEFINITIONS[name] for name in found if name in _DEFINITIONS]
    imports = "import triton\nimport triton.language as tl"
    if "libdevice" in used:
        imports += "\nfrom triton.language.extra import libdevice"
    return "\n\n\n".join([imports, *(text for name, text in _DEFINITIONS.items() if name in used), ""])


def _globals_in(code: str) -> frozenset[str]:
    """Comments, docstrings and attributes match too, but outside the group."""
    return RESERVED.intersection(re.findall(r'#.*|"""[\s\S]*?"""|\.\w+|(\w+)', code))

"""What the catalog says of a formula."""

from __future__ import annotations

from typing import NamedTuple

from mlir import ir


class Finding(NamedTuple):
    idiom: str
    """Such as "attention"."""
    location: ir.Location
    is_match: bool
    detail: str
    """The schedule that a match gets, or why a near miss is none."""

"""Lowers a contraction's tile, with its prologues and epilogue."""

from __future__ import annotations

from collections.abc import Sequence

from fusile.backends.cpu.blocks import Scope
from fusile.backends.cpu.dot.inner import InnerProducts
from fusile.backends.cpu.dot.outer import OuterProducts
from fusile.backends.cpu.dot.tile import RIGHT, Tile
from fusile.backends.cpu.loops import Loop, ScratchPlan
from fusile.dialects.reading import Op
from fusile.dialects.sizes import Size

_UNROLL = 4
"""A loop's own instructions cost little alone, but a twelfth of the time when another thread shares the core."""
_WORTH_UNROLLING = 1 << 23
"""Multiply-adds. Fewer would take thousands of calls to repay the longer compile."""


def lower_dot(body: Sequence[Op | Loop], scope: Scope, scratch: ScratchPlan, work: Size) -> None:
    """`body` starts at the range of the tile's first axis. `work` counts the whole kernel's multiply-adds."""
    tile = Tile(body, scope, scratch)
    if tile.dot.attributes["streams"] and not tile.runs_along(RIGHT, tile.n):
        InnerProducts(tile).lower()
    else:
        OuterProducts(tile, 1 if isinstance(work, int) and work < _WORTH_UNROLLING else _UNROLL).lower()

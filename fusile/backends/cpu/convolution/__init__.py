"""Lowers the tiles of contractions that have several loops on a side, as convolutions do."""

from __future__ import annotations

from collections.abc import Sequence

from fusile.backends.cpu.blocks import Scope
from fusile.backends.cpu.convolution.direct import DirectTile
from fusile.backends.cpu.convolution.places import PlaceTile
from fusile.backends.cpu.convolution.tile import Tile
from fusile.backends.cpu.convolution.winograd import WinogradTile
from fusile.backends.cpu.convolution.winograd_sum import WinogradSumTile
from fusile.backends.cpu.loops import Loop, ScratchPlan, flattened
from fusile.dialects.reading import Op

_TILES: dict[str, type[Tile]] = {
    "direct_dot": DirectTile,
    "place_dot": PlaceTile,
    "winograd_dot": WinogradTile,
    "winograd_sum": WinogradSumTile,
}


def find_convolution(body: Sequence[Op | Loop]) -> Op | None:
    return next((op for op in flattened(body) if op.name in _TILES), None)


def lower_convolution(dot: Op, body: Sequence[Op | Loop], scope: Scope, scratch: ScratchPlan) -> None:
    """`body` starts at the range of the tile's columns."""
    _TILES[dot.name](dot, body, scope, scratch).lower()

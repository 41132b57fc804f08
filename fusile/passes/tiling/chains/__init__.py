"""Tiling of chained contractions, such as attention: the inner product is made a tile at a time, and never stored."""

from __future__ import annotations

from fusile.passes.tiling.chains.chain import Chain, find_chain
from fusile.passes.tiling.chains.crossing import share_weights
from fusile.passes.tiling.chains.schedules import schedule_for_cpu, schedule_for_gpu
from fusile.passes.tiling.chains.writer import ChainWriter

__all__ = ["Chain", "ChainWriter", "find_chain", "schedule_for_cpu", "schedule_for_gpu", "share_weights"]

"""What must be known about a whole kernel before its first line is printed."""

from __future__ import annotations

from collections.abc import Collection

from mlir import ir

from fusile.backends.triton.indices import bound, reach
from fusile.dialects import reading, tile
from fusile.dialects.opdef import Kind, require
from fusile.dialects.reading import Function
from fusile.dialects.sizes import Size, product, substitute, symbol, symbols_of


class Survey:
    def __init__(self, kernel: Function, symbols: Collection[str]) -> None:
        self.configs = reading.configs(kernel)
        require(self.configs, f"{kernel.name} is not tiled for a GPU: run tile with such a target first")
        self.grid: tuple[Size, ...] = reading.attribute(kernel.operation, tile.GRID, Kind.SIZES)
        self.group: int = reading.attribute(kernel.operation, tile.GROUP, Kind.INT, 1)
        self.tuned = [name for name in self.configs[0] if name not in (tile.WARPS, tile.STAGES)]
        """The symbols that stand for the sizes of blocks."""
        ops = list(reading.walk(kernel.block))

        def buffers(*names: str) -> set[ir.Value]:
            return {op.operands[0] for op in ops if op.name in names}

        self.loaded, self.stored = buffers("load"), buffers("store", "atomic")
        self.multiplied = {operand for op in ops if op.name == "dot" for operand in op.operands[:2]}
        self.scratch = [op for op in ops if op.name == "scratch"]

        ranges = {op.attributes["name"]: op.attributes for op in ops if op.name == "range"}
        inner = {op.attributes["axis"]: number for number, op in enumerate(ops) if op.name == "dot"}
        self.axes = sorted(ranges, key=lambda name: (ranges[name]["simd"], inner.get(name, -1), name))
        """The order that they have in a Triton tensor: a matrix product's, or else the contiguous last."""
        self.blocks: dict[str, Size] = {}
        for name, loop in ranges.items():
            tuned = tile.block_symbol(name, symbols)
            self.blocks[name] = symbol(tuned) if tuned in self.tuned else loop["block"]
        self.extents = {op.attributes["name"]: op.attributes["extent"] for op in ops if "extent" in op.attributes}

        largest = {name: max(config[name] for config in self.configs) for name in self.tuned}
        self.largest = {name: substitute(block, largest) for name, block in self.blocks.items()}
        defined = {op.attributes["name"]: op.attributes["extent"] for op in ops if op.name == "let"}
        limits = {name: bound(extent, defined) + self.largest.get(name, 1) for name, extent in self.extents.items()}
        programs = {op.attributes["name"] for op in ops if op.name == "program_id"}
        sizes = [size for op in ops for size in op.sizes]
        # What a program's number multiplies is the start of a range, which has a limit of its own.
        checked = [size for size in sizes if programs.isdisjoint(symbols_of(size))] + list(map(symbol, limits))
        checked += [product(self.grid) * op.attributes["length"] for op in self.scratch]
        self.reach = reach(checked, limits | largest)
        self.symbols = sorted(symbols_of(*sizes, *self.grid).intersection(symbols))
